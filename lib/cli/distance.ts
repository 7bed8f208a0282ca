import { blockOf, partsOf, sameBytes } from '../base/dtype.js';
import { elementCount } from '../base/shape.js';
import { callEngine } from '../engine/engine.js';
import type { IndexedLeaf } from '../tree/table.js';
import type { Piece, Reading } from './read-pieces.js';

/** Two numbers count as equal if they are no further apart than `atol + rtol * |second|`. */
export interface Tolerance {
  readonly atol: number;
  readonly rtol: number;
}

export interface Figures {
  /** The largest absolute difference. */
  largest: number;
  /** How many numbers differ by more than the tolerance, and of how many. */
  differing: number;
  of: number;
}

function asBigInts({ dtype, data }: Piece): BigInt64Array | BigUint64Array | undefined {
  const Class = dtype === 'int64' ? BigInt64Array : dtype === 'uint64' ? BigUint64Array : undefined;
  return Class && new Class(data.buffer as ArrayBuffer, data.byteOffset, data.byteLength / 8);
}

/** Compares two arrays of one shape. NaN equals NaN, and is infinitely far from all else. */
export class Distance implements Reading {
  readonly leaves: readonly IndexedLeaf[];
  readonly #tolerance: Tolerance;
  /** Some of ggml's blocks cannot be turned into numbers, so only their bytes are compared. */
  readonly #isOpaque: boolean;
  #bytesDiffer = false;
  #largest = 0;
  #count = 0;

  constructor(a: IndexedLeaf, b: IndexedLeaf, tolerance: Tolerance) {
    this.leaves = [a, b];
    this.#tolerance = tolerance;
    this.#isOpaque = this.leaves.some(({ dtype }) => blockOf(dtype)?.isOpaque);
  }

  get differs(): boolean {
    return this.#isOpaque ? this.#bytesDiffer : this.#count > 0;
  }

  /** The figures, or nothing if only bytes were compared. */
  get figures(): Figures | undefined {
    if (this.#isOpaque) return undefined;
    const [{ shape, dtype }] = this.leaves;
    const of = elementCount(shape) * partsOf(dtype);
    return { largest: this.#largest, differing: this.#count, of };
  }

  take(pieces: readonly Piece[]): void {
    const [a, b] = pieces;
    if (a.dtype === b.dtype && sameBytes(a.data, b.data)) return;
    this.#bytesDiffer = true;
    if (this.#isOpaque) return;
    const [first, second] = pieces.map(asBigInts);
    if (first && second) this.#compareIntegers(first, second);
    else this.#compare(a, b);
  }

  #compare(a: Piece, b: Piece): void {
    const { atol, rtol } = this.#tolerance;
    const [largest, count] = callEngine('Cannot compare', (addon) =>
      addon.view.distance(a, b, atol, rtol),
    );
    this.#largest = Math.max(this.#largest, largest);
    this.#count += count;
  }

  /** Compares 64-bit integers as they are, since large neighbours would be equal as doubles. */
  #compareIntegers(a: ArrayLike<bigint>, b: ArrayLike<bigint>): void {
    const { atol, rtol } = this.#tolerance;
    for (let i = 0; i < a.length; i++) {
      const difference = Math.abs(Number(a[i] - b[i]));
      this.#largest = Math.max(this.#largest, difference);
      if (difference > atol + rtol * Math.abs(Number(b[i]))) this.#count++;
    }
  }
}
