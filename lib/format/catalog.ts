import { CheckpointError } from '../base/error.js';
import { memoize } from '../base/group.js';
import { limits } from '../base/options.js';
import { byteSize, isShape, type Shape, type TensorSpec } from '../base/shape.js';
import type { ArrayType, Damage } from '../engine/records.js';
import { tooManyNodes } from '../tree/table.js';
import { arrayTypeOf, chunkCountOf, type Layout } from './array-type.js';
import { Budget } from './budget.js';
import { Checksums } from './checksums.js';
import { describeCut, type FoundFile, isInItsFile, type Span } from './files.js';
import { StoredArray } from './stored-tree.js';

/** Where a chunk belongs in its array. */
interface ChunkPlace {
  /** The chunk's number, in row-major order of the grid. */
  readonly number?: number;
  /** The byte at which this part starts. Set for part of a chunk that is not compressed. */
  readonly first?: number;
  readonly crc32?: number;
}

/** A Stored is how and where the elements of an array lie. */
export interface Stored {
  readonly type: ArrayType;
  readonly chunks: readonly (Span & ChunkPlace)[];
}

/** A Tile is a box of an array that is stored like an array of its own. */
export interface Tile extends Stored {
  readonly start: Shape;
}

interface FilePart extends FoundFile {
  readonly within: Span;
}

/** A range of a file as a file of its own, for a parser. A catalog accepts spans of it. */
export const partOfFile = (within: Span): FilePart => ({
  ...within.file,
  size: within.length,
  within,
});

/** The same bytes in the real file, if the span is of a `partOfFile`. */
export function inRealFile(span: Span): Span {
  const { within } = span.file as Partial<FilePart>;
  return within ? { ...within, offset: within.offset + span.offset, length: span.length } : span;
}

const MAX_CHUNKS = 4_000_000;
/** Stands for a file in the row of a chunk that is all zeros. */
const ZEROS = 2 ** 32 - 1;

/** The arrays of another program's checkpoint, as the engine is told of them. */
export class Catalog {
  readonly budget: Budget;
  readonly checksums = new Checksums((array) => this.types[this.typeOf[array]]);
  readonly types: ArrayType[] = [];
  /** The number of each array's type. `storedSizes` also has an entry for each array. */
  readonly typeOf: number[] = [];
  readonly storedSizes: number[] = [];
  /** The chunks, in rows as `setArrays` takes them. */
  readonly chunkRows: number[] = [];
  readonly damage: Damage[] = [];
  /** The shape and dtype that the arrays of each type have for their users. */
  readonly #specs: TensorSpec[] = [];
  readonly #typeNumbers = new Map<string, number>();
  readonly #fileSizes = new Map<string, number>();
  readonly #unclaimed = new Map<string, number>();
  readonly #lost = new Set<number>();
  readonly #cutFiles = new Set<string>();
  #expectedChunks = 0;
  #unstoredBytes = 0;
  /** Tiles' types are numbered by value, since each may come from a catalog of its own. */
  readonly #tileIds = new Map<string, number>();
  readonly #idOfTile = memoize((type: ArrayType): number => {
    const key = JSON.stringify(type);
    if (!this.#tileIds.has(key)) this.#tileIds.set(key, this.#tileIds.size);
    return this.#tileIds.get(key) as number;
  });

  constructor(budget = new Budget()) {
    this.budget = budget;
  }

  /** The size of the files that were counted, or that hold a chunk. */
  get storedBytes(): number {
    return [...this.#fileSizes.values()].reduce((sum, size) => sum + size, 0);
  }

  /** The names of those files, but for absent and empty ones. */
  get fileNames(): string[] {
    return [...this.#fileSizes].flatMap(([name, size]) => (size > 0 ? name : []));
  }

  countFile(file: FoundFile): void {
    const { name, size } = (file as Partial<FilePart>).within?.file ?? file;
    this.#fileSizes.set(name, size);
    this.budget.allowFor({ name, size });
  }

  /** Call before work that grows with the number of chunks that a file declares. */
  expectChunks(count: number): void {
    this.#expectedChunks += count;
    if (this.#expectedChunks > MAX_CHUNKS)
      throw new CheckpointError('LIMIT', `It has more than ${MAX_CHUNKS} chunks`);
  }

  /** The caller then adds each of its chunks, or loses it. */
  addArray(layout: Layout): StoredArray {
    // Most layouts are a shape and a dtype alone, and thousands of those should be quick.
    const isPlain = Object.keys(layout).length === 2;
    const key = isPlain ? `${layout.dtype} ${layout.shape.join()}` : JSON.stringify(layout);
    return this.#add(key, layout, arrayTypeOf);
  }

  /** An array whose tiles cover it exactly, in any arrangement. There is at least one. */
  addTiled({ shape, dtype }: TensorSpec, tiles: readonly Tile[]): StoredArray {
    const places = tiles.map(({ type, start }) => `${this.#idOfTile(type)}@${start}`);
    const key = `tiles ${shape} ${places.join(' ')}`;
    const array = this.#add(key, { shape, dtype }, (spec) => {
      if (tiles.length === 1) return tiles[0].type;
      // The first tile's codec and chunks tell readers of pieces how much to ask for at a time.
      const { codec, chunkShape } = tiles[0].type;
      const placed = tiles.map(({ type, start }) => ({ ...type, start }));
      return { ...arrayTypeOf(spec), codec, chunkShape, tiles: placed };
    });
    let firstNumber = 0;
    for (const { type, chunks } of tiles) {
      this.expectChunks(chunks.length);
      if (type.codec.strides) this.expectUnstored(byteSize(type));
      for (const chunk of chunks)
        this.addChunk(array, chunk, { ...chunk, number: firstNumber + (chunk.number ?? 0) });
      firstNumber += chunkCountOf(type);
    }
    return array;
  }

  /** How each array is stored, by its index, if all of them lie in `file`. */
  storedIn(file: FoundFile): Stored[] {
    const all = this.typeOf.map((type) => ({
      type: this.types[type],
      chunks: [] as (Span & ChunkPlace)[],
    }));
    for (let at = 0; at < this.chunkRows.length; at += 7) {
      const [array, number, first, , offset, length, crc32] = this.chunkRows.slice(at, at + 7);
      all[array].chunks.push({ file, offset, length, number, first, crc32 });
    }
    return all;
  }

  /** Arrays with one key share a type. */
  #add(key: string, layout: Layout, makeType: (layout: Layout) => ArrayType): StoredArray {
    if (this.typeOf.length === limits.nodes) throw tooManyNodes();
    let type = this.#typeNumbers.get(key);
    if (type === undefined) {
      this.budget.spend(40 + 2 * layout.shape.length); // A type also crosses into the engine.
      type = this.types.push(makeType(layout)) - 1;
      Object.freeze(layout.shape); // So that the tensors of a type can share it.
      this.#specs[type] = layout;
      this.#typeNumbers.set(key, type);
    }
    this.storedSizes.push(0);
    return new StoredArray(this.#specs[type], this.typeOf.push(type) - 1);
  }

  /** An array of one chunk. */
  addWhole(layout: Layout, span: Span, place?: ChunkPlace): StoredArray {
    const array = this.addArray(layout);
    this.addChunk(array, span, place);
    return array;
  }

  /** Bytes that come back as a Buffer. `storage` and `place` are for a member of a zip. */
  addBuffer(size: number, span: Span, storage?: Partial<Layout>, place?: ChunkPlace): StoredArray {
    const array = this.addWhole({ shape: [size], dtype: 'uint8', ...storage }, span, place);
    array.kind = 'Buffer';
    return array;
  }

  /** A leaf that is listed but cannot be read, with its dtype and shape as the file has them. */
  addUnreadable(reason: string, dtype: unknown, shape?: unknown): StoredArray {
    this.budget.spend(40); // It has a type of its own.
    const array = this.addArray({ shape: [0], dtype: 'uint8' });
    this.typeOf[array.index] =
      this.types.push({ ...this.types[this.typeOf[array.index]], unreadable: reason }) - 1;
    array.unreadable = {
      dtype: typeof dtype === 'string' ? dtype.slice(0, 60) : 'unknown',
      ...(isShape(shape) && shape.length <= limits.rank && { shape }),
      reason,
    };
    return array;
  }

  /** What `add` gives; or, if that throws `UNSUPPORTED`, a leaf that cannot be read for that reason. */
  addIfSupported<T>(add: () => T, dtype?: unknown, shape?: unknown): T | StoredArray {
    try {
      return add();
    } catch (error) {
      if (!(error instanceof CheckpointError) || error.code !== 'UNSUPPORTED') throw error;
      return this.addUnreadable(error.message, dtype, shape);
    }
  }

  /** Call for bytes of tensors that no file holds, since a small file could stand for any amount of work. */
  expectUnstored(bytes: number): void {
    this.#unstoredBytes += bytes;
    if (this.#unstoredBytes > 2 ** 40)
      throw new CheckpointError(
        'LIMIT',
        'It stands for more than 1 TiB of zeros or repeated elements',
      );
  }

  addChunk(
    array: StoredArray,
    given: Span,
    { number = 0, first = 0, crc32 = 0 }: ChunkPlace = {},
  ): void {
    if (!this.check(array, given)) return;
    const span = inRealFile(given);
    this.storedSizes[array.index] += span.length;
    // Views and external data may overlap, so chunks can have more bytes than their file.
    const unclaimed = (this.#unclaimed.get(span.file.name) ?? span.file.size) - span.length;
    this.#unclaimed.set(span.file.name, Math.max(unclaimed, 0));
    if (unclaimed < 0) this.expectUnstored(-unclaimed);
    if (byteSize(array) > 0)
      this.chunkRows.push(
        array.index,
        number,
        first,
        span.file.number,
        span.offset,
        span.length,
        crc32,
      );
  }

  addZeros(array: StoredArray, number: number): void {
    const { chunkShape: shape, dtype } = this.types[this.typeOf[array.index]];
    const size = byteSize({ shape, dtype });
    this.expectUnstored(size);
    this.chunkRows.push(array.index, number, 0, ZEROS, 0, size, 0);
  }

  /** Whether the bytes are there. If not, the array is lost. */
  check(array: StoredArray, span: Span): boolean {
    const { file } = span;
    this.countFile(file);
    if (isInItsFile(span)) return true;
    if (file.kind === 'file' && !this.#cutFiles.has(file.name)) {
      this.#cutFiles.add(file.name);
      this.lose(array, file.name, describeCut(file));
    }
    this.lose(
      array,
      file.name,
      file.kind === 'file' ? 'the file is cut short' : 'the file is missing',
    );
    return false;
  }

  /** Damage that costs one array, and leaves the others to be rescued. */
  lose({ index }: StoredArray, file: string, message: string): void {
    if (this.#lost.has(index)) return;
    this.#lost.add(index);
    this.damage.push({ file, array: index, failure: { code: 'CORRUPT', message, errno: 0 } });
  }
}
