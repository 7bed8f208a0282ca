import { engine } from './engine.js';

/** V8 starts a full collection whenever its count of bytes outside its heap has grown by this much. */
const COLLECTION_BYTES = 64 * 2 ** 20;

/** The most bytes to announce at once. V8 makes one long pause if its count grows by half of the heap's limit. */
const mostAtOnce = (): number =>
  process.getBuiltinModule('node:v8').getHeapStatistics().heap_size_limit / 4;

/**
 * A Forecast tells V8 of many new buffers in advance, so that it collects garbage once for all of them.
 * Each buffer then takes the place of its share, and V8's count is never below the truth.
 */
export class Forecast {
  /** The bytes that are yet to be allocated. */
  #left: number;
  /** The bytes by which this has raised V8's count. */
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
      this.#announce(Math.min(this.#left, mostAtOnce()));
    this.#left -= bytes;
    this.#allocated += bytes;
  }

  end(): void {
    if (this.#announced > 0) this.#announce(0);
  }

  #announce(share: number): void {
    const bytes = Math.round(share);
    engine().view.adjustExternalMemory(bytes - this.#announced);
    [this.#announced, this.#allocated] = [bytes, 0];
  }
}
