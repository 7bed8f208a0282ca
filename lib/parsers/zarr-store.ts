import { CheckpointError } from '../base/error.js';
import { byteSize, elementCount, type Shape } from '../base/shape.js';
import { describe } from '../base/text.js';
import { engine } from '../engine/engine.js';
import type { Layout } from '../format/array-type.js';
import type { Catalog } from '../format/catalog.js';
import {
  decodeJson,
  type Files,
  fieldsOf,
  inBatches,
  isInItsFile,
  joinName,
  type Span,
  wholeOf,
} from '../format/files.js';
import { malformed } from '../format/json.js';
import { StoredArray } from '../format/stored-tree.js';
import { parseZarrDocument, type ZarrArray } from '../format/zarr.js';

const MAX_DOCUMENT_BYTES = 64 * 1024;

/** The files that describe an array, in versions 2 and 3. */
export const ZARR_DOCUMENTS = ['.zarray', 'zarr.json'];

/** Where the values of keys lie. */
export type Locate = (keys: readonly string[]) => Promise<(Span | undefined)[]>;

/** A file for each key. */
export function locateFiles(files: Files): Locate {
  return async (keys) =>
    (await files.find(keys)).map((file) => (file.kind === 'file' ? wholeOf(file) : undefined));
}

interface Described {
  readonly name: string;
  readonly zarr: ZarrArray;
  readonly array: StoredArray;
}

/** What one key of an array holds. */
interface Part extends Described {
  readonly key: string;
  readonly coordinates: readonly number[];
}

const divide = (shape: Shape, unit: Shape): number[] =>
  shape.map((length, axis) => Math.ceil(length / unit[axis]));

function* coordinatesIn(grid: Shape): Generator<number[]> {
  for (let i = 0, count = elementCount(grid); i < count; i++) {
    const coordinates = [...grid];
    for (let axis = grid.length - 1, rest = i; axis >= 0; rest = Math.floor(rest / grid[axis--]))
      coordinates[axis] = rest % grid[axis];
    yield coordinates;
  }
}

function* partsOf(arrays: readonly Described[]): Generator<Part> {
  for (const described of arrays) {
    const { name, zarr } = described;
    for (const coordinates of coordinatesIn(divide(zarr.layout.shape, zarr.keyShape)))
      yield { ...described, key: joinName(name, zarr.keyOf(coordinates)), coordinates };
  }
}

const subchunkCount = ({ keyShape, layout }: ZarrArray): number =>
  elementCount(divide(keyShape, layout.chunkShape));

/** The number of each of a part's chunks in the array's grid, or nothing for one outside the array. */
function* chunksOf({
  zarr: { layout, keyShape },
  coordinates,
}: Part): Generator<number | undefined> {
  const grid = divide(layout.shape, layout.chunkShape);
  const within = divide(keyShape, layout.chunkShape);
  for (const inner of coordinatesIn(within)) {
    const at = inner.map((step, axis) => coordinates[axis] * within[axis] + step);
    yield at.every((step, axis) => step < grid[axis])
      ? at.reduce((number, step, axis) => number * grid[axis] + step, 0)
      : undefined;
  }
}

/** Finds Zarr arrays and their chunks among the keys of a store. */
export class ZarrStore {
  readonly #files: Files;
  readonly #catalog: Catalog;
  readonly #locate: Locate;
  readonly #mayOmitChunks: boolean;
  /** Parsed documents by their text, since most arrays have the same one as others. */
  readonly #documents = new Map<string, unknown>();

  /** Unless the writer `mayOmitChunks` that equal the fill value, a missing one is damage. */
  constructor(files: Files, catalog: Catalog, locate: Locate, mayOmitChunks: boolean) {
    this.#files = files;
    this.#catalog = catalog;
    this.#locate = locate;
    this.#mayOmitChunks = mayOmitChunks;
  }

  async addArrays(names: readonly string[]): Promise<StoredArray[]> {
    const arrays: (Described | StoredArray)[] = [];
    for (const batch of inBatches(names)) arrays.push(...(await this.#describe(batch)));
    const readable = arrays.filter((one) => 'zarr' in one);
    for (const parts of inBatches(partsOf(readable))) await this.#addParts(parts);
    return arrays.map((one) => ('zarr' in one ? one.array : one));
  }

  async #describe(names: readonly string[]): Promise<(Described | StoredArray)[]> {
    const keys = names.flatMap((name) => ZARR_DOCUMENTS.map((one) => joinName(name, one)));
    const located = await this.#locate(keys);
    const found = names.map((name, i) => {
      const at = located[2 * i] ? 2 * i : 2 * i + 1;
      const span = located[at];
      if (span === undefined || !isInItsFile(span)) {
        throw new CheckpointError(
          'CORRUPT',
          `The array ${describe(name)} has lost its .zarray or zarr.json; copy the directory again, with its hidden files`,
        );
      }
      if (span.length > MAX_DOCUMENT_BYTES) throw malformed(keys[at], 'it is too large');
      this.#catalog.budget.spend(span.length / 256);
      return { key: keys[at], span };
    });
    const documents = await this.#files.read(found.map(({ span }) => span));
    return found.map(({ key }, i) => {
      const json = fieldsOf(this.#decode(key, documents[i]));
      const parse = (): ZarrArray => parseZarrDocument(key, json);
      const zarr = this.#catalog.addIfSupported(parse, json.data_type ?? json.dtype, json.shape);
      if (zarr instanceof StoredArray) return zarr;
      this.#catalog.expectChunks(
        elementCount(divide(zarr.layout.shape, zarr.keyShape)) * subchunkCount(zarr),
      );
      return { name: names[i], zarr, array: this.#catalog.addArray(zarr.layout) };
    });
  }

  #decode(key: string, document: Buffer): unknown {
    const { budget } = this.#catalog;
    const text = document.toString('latin1');
    budget.spendKey(text);
    if (!this.#documents.has(text)) this.#documents.set(text, decodeJson(key, document, budget));
    return this.#documents.get(text);
  }

  async #addParts(parts: readonly Part[]): Promise<void> {
    const spans = await this.#locate(parts.map(({ key }) => key));
    const indexed: { part: Part; span: Span; indexSpan: Span }[] = [];
    for (const [i, part] of parts.entries()) {
      const [span, { index }] = [spans[i], part.zarr];
      if (span === undefined || index === undefined) {
        this.#addChunks(part, () => span);
      } else if (this.#catalog.check(part.array, span)) {
        const length = 16 * subchunkCount(part.zarr) + (index.hasChecksum ? 4 : 0);
        const offset = span.offset + (index.isAtStart ? 0 : span.length - length);
        if (length <= span.length)
          indexed.push({ part, span, indexSpan: { file: span.file, offset, length } });
        else this.#catalog.lose(part.array, span.file.name, `the chunk ${part.key} is cut short`);
      }
    }
    const indexes = await this.#files.read(indexed.map(({ indexSpan }) => indexSpan));
    for (const [i, { part, span }] of indexed.entries()) this.#addSubchunks(part, span, indexes[i]);
  }

  /** The index has an offset and a length for each subchunk, or all ones for one that is left out. */
  #addSubchunks(part: Part, span: Span, index: Buffer): void {
    const count = subchunkCount(part.zarr);
    const spans = Array.from({ length: count }, (_, i) => {
      if (index.readBigInt64LE(16 * i) === -1n && index.readBigInt64LE(16 * i + 8) === -1n)
        return undefined;
      const [offset, length] = [0, 8].map((at) => Number(index.readBigUInt64LE(16 * i + at)));
      return { file: span.file, offset: span.offset + offset, length };
    });
    const isWhole =
      spans.every((one) => !one || one.offset + one.length <= span.offset + span.length) &&
      (!part.zarr.index?.hasChecksum ||
        index.readUInt32LE(16 * count) === engine().view.crc32c(index.subarray(0, 16 * count)));
    if (isWhole) this.#addChunks(part, (i) => spans[i]);
    else
      this.#catalog.lose(
        part.array,
        span.file.name,
        `the index of the chunk ${part.key} is damaged`,
      );
  }

  #addChunks(part: Part, spanOf: (subchunk: number) => Span | undefined): void {
    const { array, key, zarr } = part;
    const size = byteSize({ shape: zarr.layout.chunkShape, dtype: array.dtype });
    let subchunk = 0;
    for (const number of chunksOf(part)) {
      const span = spanOf(subchunk++);
      if (number === undefined) continue;
      if (span === undefined) {
        if (this.#mayOmitChunks && zarr.fillsWithZeros) this.#catalog.addZeros(array, number);
        else this.#catalog.lose(array, key, 'the chunk is missing');
      } else if (!canHaveLength(zarr.layout, size, span.length)) {
        this.#catalog.lose(
          array,
          span.file.name,
          `the chunk ${key} should have ${size} bytes but has ${span.length}`,
        );
      } else {
        this.#catalog.addChunk(array, span, { number });
      }
    }
  }
}

/** Whether a chunk of `size` bytes can be stored in `length`. Some codecs are decoded only whole. */
function canHaveLength({ compression, check }: Layout, size: number, length: number): boolean {
  if (compression === 'blosc' || check === 'crc32c') return length <= engine().maxEncodedChunkBytes;
  return compression !== 'none' || length === size;
}
