import { createHash, type Hash, randomUUID } from 'node:crypto';
import * as fs from 'node:fs';
import { dirname } from 'node:path';
import { promisify } from 'node:util';
import { CheckpointError } from '../base/error.js';
import { openNameless, readAt, writeAt } from './local-files.js';

/** A Blob is a file of a repository. */
export interface Blob {
  readonly name: string;
  readonly size: number;
  /** The SHA-256 of a file in Git LFS, or Git's own id of any other. */
  readonly hash: string;
  /** False if the hash is only an ETag, which a mirror may have made up. */
  readonly isHashSure: boolean;
}

type Range = [start: number, end: number];

const HASHED_AT_ONCE = 2 ** 20;

export const temporaryFor = (path: string): string => `${path}.${randomUUID()}.tensorkeep`;

/**
 * A PartialBlob puts a blob together from the ranges that a restore fetches anyway, and hashes it
 * meanwhile. Ranges that overlap are compared, so the hash vouches for every copy of a byte.
 */
export class PartialBlob {
  /** Set once bytes are known to have arrived damaged. */
  damage: CheckpointError | undefined;
  /** Set if the blob cannot be stored. That must not fail the read. */
  writeError: Error | undefined;
  readonly #blob: Blob;
  readonly #path: string;
  readonly #digest: Hash;
  /** The copy's path in the cache. Unset if the copy is a nameless file elsewhere. */
  readonly #temporary: string | undefined;
  #descriptor: number | undefined;
  /** The ranges that are written, in order. None touches another. */
  readonly #ranges: Range[] = [];
  #hashed = 0;
  /** The queue of work that uses the descriptor across turns of the event loop. */
  #turn: Promise<void> = Promise.resolve();
  #hasEnded = false;

  constructor(blob: Blob, path: string) {
    this.#blob = blob;
    this.#path = path;
    this.#digest =
      blob.hash.length === 64
        ? createHash('sha256')
        : createHash('sha1').update(`blob ${blob.size}\0`);
    try {
      fs.mkdirSync(dirname(path), { recursive: true });
      const temporary = temporaryFor(path);
      this.#descriptor = fs.openSync(temporary, 'wx+');
      this.#temporary = temporary;
    } catch (error) {
      // A cache that is read-only is no reason to go without the hash.
      this.writeError = error as Error;
      this.#guard(() => (this.#descriptor = openNameless()));
    }
  }

  /** The ranges that are still wanted. */
  gaps(): Range[] {
    if (this.#hasEnded) return [];
    const edges = [0, ...this.#ranges.flat(), this.#blob.size];
    return Array.from(
      { length: edges.length / 2 },
      (_, i): Range => [edges[2 * i], edges[2 * i + 1]],
    ).filter(([start, end]) => start < end);
  }

  /** The bytes of a range, if all of them are here. */
  read(start: number, end: number): Buffer | undefined {
    if (!this.#ranges.some(([from, to]) => from <= start && end <= to)) return undefined;
    return this.#guard(() => readAt(this.#descriptor as number, start, end));
  }

  write(start: number, bytes: Uint8Array): void {
    this.#guard(() => {
      const [descriptor, end] = [this.#descriptor as number, start + bytes.length];
      const touched = this.#ranges.filter(([from, to]) => from <= end && start <= to);
      for (const range of touched) {
        const [from, to] = [Math.max(range[0], start), Math.min(range[1], end)];
        if (from === to) continue;
        if (!readAt(descriptor, from, to).equals(bytes.subarray(from - start, to - start)))
          this.#noteDamage('two copies of the same bytes differ');
      }
      writeAt(descriptor, bytes, start);
      const index = this.#ranges.findLastIndex(([, to]) => to < start) + 1;
      const edges = [start, end, ...touched.flat()];
      this.#ranges.splice(index, touched.length, [Math.min(...edges), Math.max(...edges)]);
      if (this.#ranges[0][1] - this.#hashed >= HASHED_AT_ONCE) this.#enqueue(() => this.#hashOn());
    });
  }

  /** Checks the blob, and moves it into the cache if it is sound. Call it when it has no gaps. */
  seal(): Promise<void> {
    this.#enqueue(async () => {
      await this.#hashOn();
      if (this.#blob.isHashSure && this.#digest.digest('hex') !== this.#blob.hash)
        this.#noteDamage("its hash is not the Hub's");
      if (this.damage || this.#temporary === undefined) return;
      await promisify(fs.fsync)(this.#descriptor as number);
      fs.renameSync(this.#temporary, this.#path);
    });
    return this.#enqueue(async () => void this.discard());
  }

  /** Removes the temporary file. It never rejects. */
  discard(): Promise<void> {
    this.#hasEnded = true;
    this.#turn = this.#turn
      .then(() => {
        const descriptor = this.#descriptor;
        this.#descriptor = undefined;
        if (descriptor === undefined) return;
        fs.closeSync(descriptor);
        if (this.#temporary) fs.rmSync(this.#temporary, { force: true });
      })
      .catch(() => {});
    return this.#turn;
  }

  #noteDamage(sign: string): void {
    this.damage ??= new CheckpointError('CORRUPT', `${this.#blob.name} arrived damaged: ${sign}`);
  }

  /** Hashes as far as the file has no gap. */
  async #hashOn(): Promise<void> {
    const [start, end] = this.#ranges[0] ?? [0, 0];
    if (start > 0 || end === this.#hashed) return;
    const buffer = Buffer.allocUnsafe(Math.min(HASHED_AT_ONCE, end - this.#hashed));
    while (this.#hashed < end && !this.#hasEnded) {
      const length = Math.min(buffer.length, end - this.#hashed);
      const descriptor = this.#descriptor as number;
      const { bytesRead } = await promisify(fs.read)(descriptor, buffer, 0, length, this.#hashed);
      if (bytesRead === 0) throw new Error('the local copy was cut short');
      this.#digest.update(buffer.subarray(0, bytesRead));
      this.#hashed += bytesRead;
    }
    if (this.#hasEnded) throw new Error('the connection has ended');
  }

  #enqueue(work: () => Promise<void>): Promise<void> {
    this.#turn = this.#turn
      .then(() => (this.#hasEnded ? undefined : work()))
      .catch((error) => this.#giveUp(error));
    return this.#turn;
  }

  #guard<T>(work: () => T): T | undefined {
    try {
      return this.#hasEnded ? undefined : work();
    } catch (error) {
      this.#giveUp(error as Error);
      return undefined;
    }
  }

  #giveUp(error: Error): void {
    this.writeError ??= error;
    void this.discard();
  }
}
