import { createHash, type Hash, randomUUID } from 'node:crypto';
import * as fs from 'node:fs';
import { tmpdir } from 'node:os';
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
  /** Set if the blob cannot enter the cache. That alone must not fail the read. */
  writeError: Error | undefined;
  /** Set if the copy was lost, so that the Hub's hash cannot be checked. */
  checkError: CheckpointError | undefined;
  readonly #blob: Blob;
  readonly #path: string;
  readonly #digest: Hash;
  /** The copy's path in the cache. Unset if the copy is a nameless file elsewhere. */
  readonly #temporary: string | undefined;
  #descriptor: number | undefined;
  /** The ranges that have arrived, in order. None touches another. */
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

  /** Whether more bytes are of any use. */
  get isOpen(): boolean {
    return !this.#hasEnded && !this.damage;
  }

  /** The ranges that have not arrived. */
  gaps(): Range[] {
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
    const end = start + bytes.length;
    const touched = this.#ranges.filter(([from, to]) => from <= end && start <= to);
    this.#guard(() => {
      const descriptor = this.#descriptor as number;
      for (const range of touched) {
        const [from, to] = [Math.max(range[0], start), Math.min(range[1], end)];
        if (from === to) continue;
        if (!readAt(descriptor, from, to).equals(bytes.subarray(from - start, to - start)))
          this.#noteDamage('two copies of the same bytes differ');
      }
      writeAt(descriptor, bytes, start);
    });
    const index = this.#ranges.findLastIndex(([, to]) => to < start) + 1;
    const edges = [start, end, ...touched.flat()];
    this.#ranges.splice(index, touched.length, [Math.min(...edges), Math.max(...edges)]);
    if (this.#ranges[0][1] - this.#hashed >= HASHED_AT_ONCE) this.#enqueue(() => this.#hashOn());
  }

  /**
   * Checks the blob, and moves it into the cache if it is sound. Call it when it has no gaps. A sound
   * copy that cannot be moved stays until `discard`, since bytes that are fetched again go unchecked.
   */
  seal(): Promise<void> {
    return this.#enqueue(async () => {
      await this.#hashOn();
      if (this.#blob.isHashSure && this.#digest.digest('hex') !== this.#blob.hash)
        this.#noteDamage("its hash is not the Hub's");
      if (this.damage) return void this.discard();
      if (this.#temporary === undefined) return;
      await promisify(fs.fsync)(this.#descriptor as number);
      try {
        fs.renameSync(this.#temporary, this.#path);
        void this.discard();
      } catch (error) {
        this.writeError = error as Error;
      }
    });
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

  #giveUp(cause: Error): void {
    this.writeError ??= cause;
    const place = this.#temporary ? 'the cache' : `the cache or in ${tmpdir()}`;
    const message = `${this.#blob.name} cannot be checked against the Hub's hash, for lack of a copy in ${place}: ${cause.message}. Make room, or set HF_HUB_CACHE to another directory`;
    if (this.#blob.isHashSure) this.checkError ??= new CheckpointError('IO', message, { cause });
    void this.discard();
  }
}
