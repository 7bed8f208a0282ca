import { engine } from '../engine/engine.js';
import type { CacheUse } from '../engine/records.js';

/** Slices count as neighbours if at most this much of their tensor lies between their starts. */
const NEIGHBOUR_BYTES = 64 * 2 ** 10;

/** A SliceCache is one handle's share of the engine's cache of decoded chunks. */
export class SliceCache {
  readonly #owner = engine().checkpoint.newCacheOwner();
  /** Where the last slice of each array began, in bytes. */
  readonly #lastOffsets = new Map<number, number>();

  /** The use for a read. Only a slice, which has an `offset`, reads ahead: if it is near the last. */
  useFor(array: number, offset: number | undefined): CacheUse {
    if (offset === undefined) return { owner: this.#owner, readsAhead: false };
    const last = this.#lastOffsets.get(array) ?? Number.POSITIVE_INFINITY;
    this.#lastOffsets.set(array, offset);
    return { owner: this.#owner, readsAhead: Math.abs(offset - last) <= NEIGHBOUR_BYTES };
  }

  release(): void {
    engine().release(this.#owner);
  }
}
