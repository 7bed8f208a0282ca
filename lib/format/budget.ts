import { CheckpointError } from '../base/error.js';

/** An object stands for this much of the heap. */
export const OBJECT_BYTES = 64;

/** Any source may have this many objects, and one more for each of its bytes, up to the maximum. */
const FREE_OBJECTS = 1_000_000;
const MAX_OBJECTS = 10_000_000;
const MAX_BRIEF_OBJECTS = 100_000;
const MAX_TEXT = 256 * 2 ** 20;

/** V8 hashes a longer string by its length alone, so a look-up compares it with all of that length. */
export const MAX_HASHED_LENGTH = 16_383;

/**
 * A Budget bounds what all parsers build for one source, so that no file can fill the heap or take
 * long to be refused. Costs are in objects: 64 bytes of the heap, or about 100 ns of work that keeps
 * nothing. They may be fractions.
 */
export class Budget {
  readonly #files = new Set<string>();
  readonly #most: number;
  #allowed: number;
  #spent = 0;
  #text = 0;
  #longKeys = 0;

  constructor(most = MAX_OBJECTS) {
    this.#most = most;
    this.#allowed = Math.min(FREE_OBJECTS, most);
  }

  get spent(): number {
    return this.#spent;
  }

  /** Raises the budget in proportion to a file of the source, once for each name. */
  allowFor({ name, size }: { readonly name: string; readonly size: number }): void {
    if (this.#allowed === this.#most || this.#files.has(name)) return;
    this.#files.add(name);
    this.#allowed = Math.min(this.#allowed + size, this.#most);
  }

  /** Call before making objects: containers, entries, tensors' records. */
  spend(objects = 1): void {
    this.#spent += objects;
    if (this.#spent <= this.#allowed) return;
    const whose = this.#allowed < this.#most ? ' for a source of its size' : '';
    throw new CheckpointError(
      'LIMIT',
      `Its structure and text are past the budget of ${this.#allowed} objects${whose}; keep bulk data in tensors`,
    );
  }

  /** Call before making, copying or comparing text, each time that it is used. */
  spendText(characters: number): void {
    this.#text += characters;
    if (this.#text > MAX_TEXT)
      throw new CheckpointError(
        'LIMIT',
        `Its names and text are past the budget of ${MAX_TEXT / 2 ** 20} MiB`,
      );
    this.spend(characters / OBJECT_BYTES);
  }

  /**
   * Parses something small of which almost nothing is kept, such as the header of one tensor. A source
   * may have one for each tensor, so only a tenth of its cost stays spent.
   */
  async briefly<T>(parse: (budget: Budget) => Promise<T>): Promise<T> {
    const own = new Budget(MAX_BRIEF_OBJECTS);
    const result = await parse(own);
    this.spend(own.spent / 10);
    return result;
  }

  /** Call before text that is paid for becomes a key of a Map, a Set or an object. */
  spendKey({ length }: string): void {
    if (length > MAX_HASHED_LENGTH) this.spend((length * this.#longKeys++) / 1024);
  }
}
