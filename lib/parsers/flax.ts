// Flax's msgpack files.

import { isDType, itemSizeOf } from '../base/dtype.js';
import type { CheckpointError } from '../base/error.js';
import { limits } from '../base/options.js';
import { byteSize, isShape } from '../base/shape.js';
import { type Layout, unknownDtype } from '../format/array-type.js';
import type { Catalog } from '../format/catalog.js';
import type { Files, FoundFile, Span } from '../format/files.js';
import { malformed } from '../format/json.js';
import {
  type Parsed,
  PythonValue,
  StoredArray,
  tooDeep,
  toSafeNumber,
} from '../format/stored-tree.js';
import { Cursor } from './cursor.js';
import { oldOrbaxLayout } from './orbax.js';

/** Binary data, which is skipped and not read. */
class Binary {
  readonly span: Span;

  constructor(span: Span) {
    this.span = span;
  }
}

/** Makes the value of an extension. `contents` reads its bytes as one more value. */
type ReadExtension = (
  type: number,
  span: Span,
  contents: () => Promise<unknown>,
) => Promise<unknown>;

/** A marker, a length and an extension's type; or a marker and a number. */
const LONGEST_HEAD = 9;

/** Costs in a budget's objects. Containers are built twice: as read, and with their arrays unpacked. */
const COST = { value: 1, float: 2, list: 1, entry: 2, map: 7, binary: 2, buffer: 10, extension: 4 };

/** Reads MessagePack through a small window, since the arrays in it may take any number of gigabytes. */
class MsgpackReader {
  readonly #cursor: Cursor;
  readonly #readExtension: ReadExtension;

  constructor(cursor: Cursor, readExtension: ReadExtension) {
    this.#cursor = cursor;
    this.#readExtension = readExtension;
  }

  /** Maps come as Maps with strings for keys. */
  async readAll(): Promise<unknown> {
    const value = await this.#value(0);
    if (this.#cursor.remaining > 0)
      throw this.#malformed(`${this.#cursor.remaining} stray bytes follow its tree`);
    return value;
  }

  /** Gives a promise only for a container, or if something has to be read. */
  #value(depth: number): unknown {
    // A chunked array takes a few more levels than it has in the tree.
    if (depth > limits.depth + 8) throw tooDeep();
    if (!this.#cursor.holds(LONGEST_HEAD))
      return this.#cursor.load(LONGEST_HEAD).then(() => this.#value(depth));
    this.#cursor.budget.spend(COST.value);
    const marker = this.#unsigned(1);
    if (marker < 0x80) return marker;
    if (marker < 0x90) return this.#map(marker - 0x80, depth);
    if (marker < 0xa0) return this.#list(marker - 0x90, depth);
    if (marker < 0xc0) return this.#cursor.text(marker - 0xa0);
    if (marker === 0xc0) return null;
    if (marker === 0xc1) throw this.#malformed(`byte ${this.#cursor.position - 1} starts no value`);
    if (marker < 0xc4) return marker === 0xc3;
    if (marker < 0xc7) return this.#binary(this.#unsigned(2 ** (marker - 0xc4)));
    if (marker < 0xca) return this.#extension(this.#unsigned(2 ** (marker - 0xc7)), depth);
    if (marker === 0xca) return this.#float(4);
    if (marker === 0xcb) return this.#float(8);
    if (marker < 0xcf) return this.#unsigned(2 ** (marker - 0xcc));
    if (marker === 0xcf) return toSafeNumber(this.#cursor.take(8).readBigUInt64BE());
    if (marker < 0xd3)
      return this.#cursor.take(2 ** (marker - 0xd0)).readIntBE(0, 2 ** (marker - 0xd0));
    if (marker === 0xd3) return toSafeNumber(this.#cursor.take(8).readBigInt64BE());
    if (marker < 0xd9) return this.#extension(2 ** (marker - 0xd4), depth);
    if (marker < 0xdc) return this.#cursor.text(this.#unsigned(2 ** (marker - 0xd9)));
    if (marker < 0xde) return this.#list(this.#unsigned(2 * 2 ** (marker - 0xdc)), depth);
    if (marker < 0xe0) return this.#map(this.#unsigned(2 * 2 ** (marker - 0xde)), depth);
    return marker - 0x100;
  }

  #float(width: 4 | 8): PythonValue {
    const { budget, window } = this.#cursor;
    budget.spend(COST.float);
    const at = this.#cursor.step(width);
    return new PythonValue(width === 4 ? window.readFloatBE(at) : window.readDoubleBE(at), 'float');
  }

  #binary(length: number): Binary {
    this.#cursor.budget.spend(COST.binary);
    return new Binary(this.#cursor.skip(length));
  }

  async #list(length: number, depth: number): Promise<unknown[]> {
    this.#cursor.budget.spend(COST.list);
    const items: unknown[] = [];
    while (items.length < length) {
      const item = this.#value(depth + 1);
      items.push(item instanceof Promise ? await item : item);
    }
    return items;
  }

  async #map(size: number, depth: number): Promise<Map<string, unknown>> {
    const { budget } = this.#cursor;
    budget.spend(COST.map);
    const map = new Map<string, unknown>();
    while (map.size < size) {
      const key = await this.#value(depth + 1);
      budget.spend(COST.entry);
      if (typeof key === 'string') budget.spendKey(key);
      if (typeof key === 'object' || map.has(String(key)))
        throw this.#malformed(
          `the key before byte ${this.#cursor.position} is no text, or comes twice`,
        );
      map.set(String(key), await this.#value(depth + 1));
    }
    return map;
  }

  async #extension(length: number, depth: number): Promise<unknown> {
    this.#cursor.budget.spend(COST.extension);
    const type = this.#unsigned(1);
    const span = this.#cursor.skip(length);
    const value = await this.#readExtension(type, span, async () => {
      this.#cursor.position = span.offset;
      return this.#value(depth + 1);
    });
    if (this.#cursor.position !== span.offset + length)
      throw this.#malformed(
        `the value at byte ${span.offset} does not have the length that it declares`,
      );
    return value;
  }

  #unsigned(width: number): number {
    const at = this.#cursor.step(width);
    return width === 1 ? this.#cursor.window[at] : this.#cursor.window.readUIntBE(at, width);
  }

  #malformed(what: string): CheckpointError {
    return malformed(this.#cursor.file.name, what);
  }
}

// Flax's extensions of MessagePack. Tuples are Orbax's addition to them.
const ARRAY = 1;
const COMPLEX = 2;
const SCALAR = 3;
const TUPLE = 4;

/** The key that marks a map as one large array, flattened and cut into parts. */
const CHUNKED = '__msgpack_chunked_array__';

/** An array's bytes, which may lie in several places. */
class Packed {
  readonly layout: Layout;
  readonly parts: readonly Span[];

  constructor(layout: Layout, parts: readonly Span[]) {
    const sizes = parts.map(({ length }) => length);
    const total = sizes.reduce((sum, size) => sum + size, 0);
    if (total !== byteSize(layout) || sizes.some((size) => size % itemSizeOf(layout.dtype) !== 0))
      throw malformed(
        parts[0].file.name,
        `the array at byte ${parts[0].offset} does not fit its shape`,
      );
    this.layout = layout;
    this.parts = parts;
  }
}

const isNumber = (item: unknown): boolean =>
  typeof item === 'number' || item instanceof PythonValue;

/** Flax writes a tuple as a map from '0', '1' and so on. */
function itemsOf(map: unknown): unknown[] | undefined {
  return map instanceof Map ? Array.from(map, (_, i) => map.get(String(i))) : undefined;
}

function joinChunks(file: FoundFile, map: Map<string, unknown>): Packed {
  const shape = itemsOf(map.get('shape'));
  const chunks = itemsOf(map.get('chunks')) ?? [];
  const [first] = chunks;
  const isAlike = (chunk: unknown): chunk is Packed =>
    chunk instanceof Packed && chunk.layout.dtype === (first as Packed).layout.dtype;
  if (!isShape(shape) || !(first instanceof Packed) || !chunks.every(isAlike))
    throw malformed(file.name, 'a chunked array lacks its shape or its chunks');
  return new Packed(
    { shape, dtype: first.layout.dtype },
    chunks.flatMap(({ parts }) => parts),
  );
}

/** What flax.serialization writes, and so flax.training.checkpoints without Orbax. */
export async function readFlax(files: Files, file: FoundFile, catalog: Catalog): Promise<Parsed> {
  const cursor = new Cursor(files, file, catalog.budget);
  const reader = new MsgpackReader(cursor, async (type, { offset }, contents) => {
    if (type < ARRAY || type > TUPLE)
      return catalog.addUnreadable(
        `it is of the MessagePack extension ${type}, which is not Flax's`,
        `extension ${type}`,
      );
    const items = await contents();
    if (type === TUPLE) return items;
    const isWhole = Array.isArray(items) && items.length === (type === COMPLEX ? 2 : 3);
    const [first, second, bytes] = isWhole ? items : [];
    if (type === COMPLEX && [first, second].every(isNumber)) return { real: first, imag: second };
    if (type === COMPLEX || !isShape(first) || !(bytes instanceof Binary))
      throw malformed(
        file.name,
        `the ${type === SCALAR ? 'scalar' : 'array'} at byte ${offset} is damaged`,
      );
    if (!isDType(second))
      return catalog.addUnreadable(
        unknownDtype(`the array at byte ${offset}`, second).message,
        second,
        first,
      );
    return new Packed({ shape: first, dtype: second }, [bytes.span]);
  });

  const add = ({ layout, parts }: Packed): StoredArray => {
    const array = catalog.addArray(layout);
    let first = 0;
    for (const part of parts) {
      catalog.addChunk(array, part, { first });
      first += part.length;
    }
    return array;
  };
  const unpack = (item: unknown): unknown => {
    if (item instanceof Packed) return add(item);
    if (item instanceof Binary) {
      catalog.budget.spend(COST.buffer);
      return catalog.addBuffer(item.span.length, item.span);
    }
    if (typeof item === 'string' && item.startsWith('PLACEHOLDER://')) throw oldOrbaxLayout();
    if (Array.isArray(item)) return item.map(unpack);
    if (!(item instanceof Map)) return item;
    if (!item.has(CHUNKED))
      return new Map(Array.from(item, ([key, child]) => [key, unpack(child)]));
    if (item.size > 3)
      throw malformed(file.name, 'a chunked array has more than its shape and its chunks');
    const [first] = itemsOf(item.get('chunks')) ?? [];
    const odd = first instanceof StoredArray && first.unreadable;
    return odd
      ? catalog.addUnreadable(odd.reason, odd.dtype, itemsOf(item.get('shape')))
      : add(joinChunks(file, item));
  };
  catalog.countFile(file);
  return { format: 'flax', tree: unpack(await reader.readAll()) };
}
