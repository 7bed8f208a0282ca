import { engine } from './engine.js';

/** V8 starts a full collection whenever its count of bytes outside its heap has grown by this much. */
const COLLECTION_BYTES = 64 * 2 ** 20;
/** With half of the heap's limit at once, V8 would collect in one long pause. That is 1 GiB or more by default. */
const MAX_ANNOUNCED_BYTES = 896 * 2 ** 20;

/**
 * A Forecast tells V8 of many new buffers in advance, so that it collects garbage once for all of them.
 * Each buffer then takes the place of its share, and V8's count is never below the truth.
 */
export class Forecast {
  /** The bytes that are yet to be allocated. */
  #left: number;
  /** The bytes that V8 counts, though no buffer has them or their buffer is counted too. */
  #announced = 0;
  /** The bytes that have been allocated since V8 was last told. */
  #allocated = 0;

  constructor(bytes: number) {
    this.#left = bytes;
  }

  /** Call before each buffer is allocated. */
  beforeAllocating(bytes: number): void {
    if (this.#announced > 0 && this.#allocated + bytes > COLLECTION_BYTES / 2) {
      this.#announce(Math.max(this.#announced - this.#allocated, 0));
    }
    if (this.#announced === 0 && this.#left - bytes > COLLECTION_BYTES)
      this.#announce(Math.min(this.#left, MAX_ANNOUNCED_BYTES));
    this.#left -= bytes;
    this.#allocated += bytes;
  }

  end(): void {
    if (this.#announced > 0) this.#announce(0);
  }

  #announce(bytes: number): void {
    engine().view.adjustExternalMemory(bytes - this.#announced);
    [this.#announced, this.#allocated] = [bytes, 0];
  }
}
