import { closeSync, openSync } from 'node:fs';
import { SNIFFED_BYTES } from '../format/sniff.js';
import type { HubCache } from './hub-cache.js';
import { readAt } from './local-files.js';
import { type Blob, PartialBlob } from './partial-blob.js';
import { type Deliver, type RemoteFile, severalAtOnce } from './remote.js';
import { HEAD_BYTES, type WebFile } from './web-file.js';

/** A read that fills the cache takes this much more, so that padding needs no request of its own. */
const PADDING_BYTES = 4096;

/** A Filling is the state that the files of one connection share. */
export interface Filling {
  /** Whether a read of all tensors is under way, whose files go to the cache. */
  isOn: boolean;
  /** Whether that read is sure to need all of each file, as a conversion of a part is not. */
  isSure: boolean;
  /** How much more may be kept of what is read before that. */
  spareBytes: number;
}

/** An Origin is the file on the Hub. */
export interface Origin {
  open(): Promise<WebFile>;
  /** Drops the bytes that an earlier `open` has fetched. */
  forget(): void;
}

function readCachedRange(path: string, start: number, end: number): Buffer | undefined {
  let descriptor: number | undefined;
  try {
    descriptor = openSync(path, 'r');
    return readAt(descriptor, start, end);
  } catch {
    return undefined;
  } finally {
    if (descriptor !== undefined) closeSync(descriptor);
  }
}

/**
 * A HubFile is read from the cache if that has it, and otherwise from the Hub. It enters the cache as
 * soon as all of it has arrived, whatever becomes of the other files.
 */
export class HubFile implements RemoteFile {
  readonly size: number;
  localPath: string | undefined;
  /**
   * Whether the URL names this file. Its first bytes are then fetched, since the copy of them that the
   * cache keeps for telling formats apart is covered by no hash.
   */
  isNamed = false;
  readonly #blob: Blob;
  readonly #origin: Origin;
  readonly #cache: HubCache;
  readonly #filling: Filling;
  /** The bytes that were read on opening, such as a header. The hash has to vouch for these too. */
  readonly #early: [offset: number, bytes: Buffer][] = [];
  #bytesRead = 0;
  #partial: PartialBlob | undefined;
  readonly #fetches = new Set<Promise<void>>();
  #sealing: Promise<void> | undefined;

  constructor(blob: Blob, origin: Origin, cache: HubCache, filling: Filling) {
    this.size = blob.size;
    this.localPath = cache.find(blob);
    this.#blob = blob;
    this.#origin = origin;
    this.#cache = cache;
    this.#filling = filling;
  }

  async read(start: number, end: number, deliver: Deliver): Promise<void> {
    await this.#sealing;
    const held = this.localPath
      ? readCachedRange(this.localPath, start, end)
      : this.#partial?.read(start, end);
    if (held) return deliver(start, held);
    const { isOn, isSure } = this.#filling;
    if (isOn && isSure && this.#partial?.checkError) throw this.#partial.checkError;
    if (isOn && !this.#sealing && this.#begin()) return this.#fetchPadded(start, end, deliver);

    const keep: Deliver = (offset, bytes) => {
      deliver(offset, bytes);
      if (bytes.length > this.#filling.spareBytes) return;
      this.#filling.spareBytes -= bytes.length;
      this.#early.push([offset, Buffer.from(bytes)]);
    };
    const startPath = !this.isNamed && end <= SNIFFED_BYTES && this.#cache.startPathOf(this.#blob);
    const known = startPath && readCachedRange(startPath, start, end);
    if (known) return keep(start, known);
    await (await this.#origin.open()).read(start, end, keep);
    this.#bytesRead += end - start;
  }

  /** Drops a copy that is damaged or cannot enter the cache, so that a new whole read tries again. */
  reset(): void {
    const { damage, writeError } = this.#partial ?? {};
    if (!damage && !writeError) return;
    void this.#partial?.discard();
    this.#partial = this.#sealing = undefined;
    if (damage) this.#origin.forget();
  }

  /**
   * Fetches the rest of a file that is part of the model, or small. Throws if it arrived damaged or
   * cannot be checked, and gives the error if it cannot be stored. Without `isNeeded`, a file that
   * lacks much is left.
   */
  async complete(isNeeded: boolean): Promise<Error | undefined> {
    const isWanted = this.#bytesRead > 0 && this.size <= Math.max(HEAD_BYTES, 2 * this.#bytesRead);
    const partial = this.#partial ?? (isWanted && !this.localPath ? this.#begin() : undefined);
    if (partial === undefined) return undefined;
    const gaps = partial.gaps();
    const missing = gaps.reduce((sum, [start, end]) => sum + end - start, 0);
    if (!isNeeded && !partial.damage && missing > this.size / 16) return undefined;
    await severalAtOnce(partial.isOpen ? gaps : [], (gap) => this.#fetch(...gap, () => {}));
    await Promise.allSettled(this.#fetches);
    this.#sealIfWhole();
    await this.#sealing;
    if (partial.damage) this.#cache.forgetStart(this.#blob);
    const failure = partial.damage ?? partial.checkError;
    if (failure) throw failure;
    return partial.writeError;
  }

  /** Adds the file to the snapshot. If it is not cached, keeps its first bytes, which show its format. */
  publish(): void {
    const [, start] = this.#early.find(([offset]) => offset === 0) ?? [];
    if (this.localPath) this.#cache.link(this.#blob);
    else if (start) this.#cache.keepStart(this.#blob, start.subarray(0, SNIFFED_BYTES));
  }

  async close(): Promise<void> {
    await Promise.allSettled(this.#fetches);
    await this.#sealing;
    await this.#partial?.discard();
  }

  #begin(): PartialBlob | undefined {
    const path = this.#cache.pathOf(this.#blob);
    if (this.#partial || path === undefined) return this.#partial;
    this.#partial = new PartialBlob(this.#blob, path);
    for (const piece of this.#early) this.#partial.write(...piece);
    return this.#partial;
  }

  #fetchPadded(start: number, end: number, deliver: Deliver): Promise<void> {
    const from = start <= HEAD_BYTES ? 0 : start;
    return this.#fetch(from, Math.min(end + PADDING_BYTES, this.size), (offset, bytes) => {
      const [first, last] = [Math.max(offset, start), Math.min(offset + bytes.length, end)];
      if (first < last) deliver(first, bytes.subarray(first - offset, last - offset));
    });
  }

  async #fetch(start: number, end: number, deliver: Deliver): Promise<void> {
    const partial = this.#partial as PartialBlob;
    const fetching = this.#origin.open().then((file) =>
      file.read(start, end, (offset, bytes) => {
        deliver(offset, bytes);
        partial.write(offset, bytes);
      }),
    );
    this.#fetches.add(fetching);
    try {
      await fetching;
    } finally {
      this.#fetches.delete(fetching);
      this.#sealIfWhole();
    }
  }

  #sealIfWhole(): void {
    const partial = this.#partial;
    if (!partial || this.#fetches.size > 0 || partial.gaps().length > 0) return;
    this.#sealing ??= partial.seal().then(() => {
      this.localPath = this.#cache.find(this.#blob);
    });
  }
}
