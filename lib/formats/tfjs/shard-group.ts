import { itemSizeOf } from '../../base/dtype.js';
import { CheckpointError } from '../../base/error.js';
import type { Catalog } from '../catalog.js';
import { type Files, type FoundFile, type Span, wholeOf } from '../files.js';
import { checkNoPlaceholders } from '../shards.js';
import type { StoredArray } from '../stored-tree.js';

type Range = Omit<Span, 'file'>;

/** The shards of a group of weights, which are one run of bytes that was cut anywhere. */
export class ShardGroup {
  readonly size: number = 0;
  readonly #files: Files;
  readonly #catalog: Catalog;
  readonly #shards: readonly FoundFile[];
  readonly #starts: number[] = [];
  /** The elements that a cut goes through. */
  readonly #splits: (Range & { readonly array: StoredArray; readonly first: number })[] = [];

  constructor(files: Files, catalog: Catalog, shards: readonly FoundFile[]) {
    this.#files = files;
    this.#catalog = catalog;
    this.#shards = shards;
    for (const shard of shards) {
      this.#starts.push(this.size);
      this.size += shard.size;
    }
  }

  /** As `Files.read`, with offsets into the group. */
  async read(ranges: readonly Range[]): Promise<Buffer[]> {
    const parts = ranges.map((range) => this.#spansOf(range));
    const bytes = await this.#files.read(parts.flat());
    let next = 0;
    return parts.map((part) => Buffer.concat(part.map(() => bytes[next++])));
  }

  /** Gives an array its chunks: the whole elements, of `width` bytes, that each shard has of it. */
  place(array: StoredArray, range: Range, width: number): void {
    const firstOf = (element: number): number => element * itemSizeOf(array.dtype);
    let at = 0;
    for (const { file, offset, length } of this.#spansOf(range)) {
      const [start, end] = [Math.ceil(at / width), Math.floor((at + length) / width)];
      if (end > start) {
        const span = { file, offset: offset + start * width - at, length: (end - start) * width };
        this.#catalog.addChunk(array, span, { first: firstOf(start) });
      }
      at += length;
      if (at % width !== 0 && end >= start)
        this.#splits.push({
          array,
          first: firstOf(end),
          offset: range.offset + end * width,
          length: width,
        });
    }
  }

  /** Joins the elements that lie in two shards, in memory. */
  async finish(): Promise<void> {
    for (const [i, bytes] of (await this.read(this.#splits)).entries()) {
      const { array, first } = this.#splits[i];
      const joined = this.#files.addContents('an element in two shards', bytes);
      this.#catalog.addChunk(array, wholeOf(joined), { first });
    }
  }

  /** A shard of the wrong size shifts all that follows it, so none of the group can be trusted. */
  async wrongSize(expected: string): Promise<CheckpointError> {
    const shards = this.#shards;
    await checkNoPlaceholders(this.#files, shards);
    // The converter gives all shards but the last one size.
    const most = shards.reduce((size, shard) => Math.max(size, shard.size), 0);
    const suspect = shards.find(({ size }) => size < most) ?? shards.at(-1);
    return new CheckpointError(
      'CORRUPT',
      `the shards of a group of weights have ${this.size} bytes, and should have ${expected}; one is cut short or of another model${suspect ? `, most likely ${suspect.name}` : ''}`,
    );
  }

  #spansOf({ offset, length }: Range): Span[] {
    let [low, high] = [0, this.#starts.length];
    while (high - low > 1) {
      const middle = (low + high) >> 1;
      if (this.#starts[middle] <= offset) low = middle;
      else high = middle;
    }
    const spans: Span[] = [];
    for (let i = low, at = offset; at < offset + length; i++) {
      const file = this.#shards[i];
      const part = Math.min(this.#starts[i] + file.size, offset + length) - at;
      if (part > 0) spans.push({ file, offset: at - this.#starts[i], length: part });
      at += part;
    }
    return spans;
  }
}
