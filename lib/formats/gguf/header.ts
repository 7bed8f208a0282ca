import { CheckpointError } from '../../base/error.js';
import { limits } from '../../base/limits.js';
import { describe } from '../../base/text.js';
import { tooManyNodes } from '../../tree/container.js';
import { Cursor } from '../cursor.js';
import { cutShort, type Files, type FoundFile } from '../files.js';
import { malformed } from '../json.js';
import { tooDeep, toSafeNumber } from '../stored-tree.js';

export interface TensorEntry {
  readonly name: string;
  /** Row-major, which is the reverse of GGUF's order. */
  readonly shape: number[];
  /** A number of ggml's `ggml_type`. */
  readonly type: number;
  /** From the start of the data. */
  readonly offset: number;
}

export interface Header {
  readonly isBigEndian: boolean;
  readonly metadata: Map<string, unknown>;
  readonly tensors: readonly TensorEntry[];
  /** Where the data starts. */
  readonly end: number;
}

type Read = (view: DataView, at: number, isLittleEndian: boolean) => unknown;

const [UINT32, STRING, ARRAY, UINT64] = [4, 8, 9, 10];

/** The types of values that have a fixed size, by their number. */
const SCALARS: readonly (readonly [size: number, read: Read] | undefined)[] = [
  [1, (view, at) => view.getUint8(at)],
  [1, (view, at) => view.getInt8(at)],
  [2, (view, at, little) => view.getUint16(at, little)],
  [2, (view, at, little) => view.getInt16(at, little)],
  [4, (view, at, little) => view.getUint32(at, little)],
  [4, (view, at, little) => view.getInt32(at, little)],
  [4, (view, at, little) => view.getFloat32(at, little)],
  [1, (view, at) => view.getUint8(at) !== 0],
  undefined,
  undefined,
  [8, (view, at, little) => toSafeNumber(view.getBigUint64(at, little))],
  [8, (view, at, little) => toSafeNumber(view.getBigInt64(at, little))],
  [8, (view, at, little) => view.getFloat64(at, little)],
];

/** What follows a tensor's name: its rank, its shape, its type and its offset. */
const LONGEST_ENTRY = 4 + 8 * limits.rank + 4 + 8;

export const readHeader = (files: Files, file: FoundFile): Promise<Header> =>
  new HeaderReader(new Cursor(files, file)).read();

class HeaderReader {
  readonly #cursor: Cursor;
  #view = new DataView<ArrayBufferLike>(new ArrayBuffer(0));
  #viewed: Buffer | undefined;
  #isLittleEndian = true;
  /** Version 1 has counts of 32 bits. */
  #countType = UINT64;
  #items = 0;

  constructor(cursor: Cursor) {
    this.#cursor = cursor;
  }

  async read(): Promise<Header> {
    const cursor = this.#cursor;
    const { name: fileName } = cursor.file;
    await cursor.load(24);
    // A file for a big-endian machine is told by its version.
    this.#isLittleEndian = cursor.take(8).readUInt16LE(4) !== 0;
    cursor.position = 4;
    const version = this.#number(UINT32);
    if (version < 1 || version > 3) {
      throw new CheckpointError(
        'UNSUPPORTED',
        `${fileName} has version ${version} of GGUF, and only 1 to 3 are known`,
      );
    }
    if (version === 1) this.#countType = UINT32;
    const [tensorCount, keyCount] = [this.#count(), this.#count()];

    const metadata = new Map<string, unknown>();
    while (metadata.size < keyCount) {
      const key = (await this.#value(STRING, 0)) as string;
      if (metadata.has(key)) throw malformed(fileName, `it has the key ${describe(key)} twice`);
      metadata.set(key, await this.#value(Number(await this.#value(UINT32, 0)), 0));
    }
    const tensors: TensorEntry[] = [];
    while (tensors.length < tensorCount) {
      const name = (await this.#value(STRING, 0)) as string;
      if (!cursor.holds(LONGEST_ENTRY)) await cursor.load(LONGEST_ENTRY);
      const rank = this.#number(UINT32);
      if (rank > limits.rank) throw malformed(fileName, `${describe(name)} has the rank ${rank}`);
      const shape = Array.from({ length: rank }, () => this.#number(this.#countType)).reverse();
      tensors.push({ name, shape, type: this.#number(UINT32), offset: this.#number(UINT64) });
    }

    const alignment = metadata.get('general.alignment') ?? 32;
    if (typeof alignment !== 'number' || !Number.isInteger(alignment) || alignment < 1)
      throw malformed(fileName, `its alignment is ${describe(alignment)}`);
    const end = Math.ceil(cursor.position / alignment) * alignment;
    return { isBigEndian: !this.#isLittleEndian, metadata, tensors, end };
  }

  /** A promise only if something has to be read, since a vocabulary has many values. */
  #value(type: number, depth: number): unknown {
    const cursor = this.#cursor;
    if (!cursor.holds(12)) return cursor.load(12).then(() => this.#value(type, depth));
    if (type === STRING) return cursor.text(this.#number(this.#countType));
    return type === ARRAY ? this.#array(depth + 1) : this.#scalar(type);
  }

  async #array(depth: number): Promise<unknown[]> {
    if (depth > limits.depth) throw tooDeep();
    const [type, length] = [this.#number(UINT32), this.#count()];
    const items: unknown[] = [];
    while (items.length < length) {
      const item = this.#value(type, depth);
      items.push(item instanceof Promise ? await item : item);
    }
    return items;
  }

  /** A number of things that follow, each of at least a byte. */
  #count(): number {
    const count = this.#number(this.#countType);
    if (count > this.#cursor.remaining) throw cutShort(this.#cursor.file);
    this.#items += count;
    if (this.#items > limits.nodes) throw tooManyNodes();
    return count;
  }

  #number(type: number): number {
    const value = this.#scalar(type);
    if (typeof value === 'number') return value;
    throw malformed(this.#cursor.file.name, `it declares a size of ${value}`);
  }

  #scalar(type: number): unknown {
    const cursor = this.#cursor;
    const scalar = SCALARS[type];
    if (scalar === undefined)
      throw malformed(
        cursor.file.name,
        `the value at byte ${cursor.position} has the unknown type ${type}`,
      );
    if (this.#viewed !== cursor.window) {
      this.#viewed = cursor.window;
      this.#view = new DataView(
        cursor.window.buffer,
        cursor.window.byteOffset,
        cursor.window.length,
      );
    }
    return scalar[1](this.#view, cursor.step(scalar[0]), this.#isLittleEndian);
  }
}
