import { callEngine } from '../engine/engine.js';
import type { IndexedLeaf } from '../tree/table.js';
import type { Piece, Reading } from './read-pieces.js';

/** `min`, `max` and `mean` are of the finite elements, and absent if there are none. */
export interface Statistics {
  readonly min?: number;
  readonly max?: number;
  readonly mean?: number;
  readonly nans: number;
  readonly infinities: number;
}

/** Gathers the statistics of one array. */
export class Tally implements Reading {
  readonly leaves: readonly IndexedLeaf[];
  #min = Infinity;
  #max = -Infinity;
  #sum = 0;
  #finite = 0;
  #nans = 0;
  #infinities = 0;

  constructor(leaf: IndexedLeaf) {
    this.leaves = [leaf];
  }

  take([piece]: readonly Piece[]): void {
    const [min, max, sum, finite, nans, infinities] = callEngine('Cannot measure', (addon) =>
      addon.view.statistics(piece),
    );
    this.#min = Math.min(this.#min, min);
    this.#max = Math.max(this.#max, max);
    this.#sum += sum;
    this.#finite += finite;
    this.#nans += nans;
    this.#infinities += infinities;
  }

  result(): Statistics {
    return {
      ...(this.#finite > 0 && { min: this.#min, max: this.#max, mean: this.#sum / this.#finite }),
      nans: this.#nans,
      infinities: this.#infinities,
    };
  }
}
