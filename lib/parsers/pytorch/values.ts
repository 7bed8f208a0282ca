// The strings, bytes and NumPy values in a pickle.

import { arrayClassOf, isDType } from '../../base/dtype.js';
import { CheckpointError } from '../../base/error.js';
import { limits } from '../../base/options.js';
import { byteSize, elementCount, formatSpec, isShape, type Shape } from '../../base/shape.js';
import { engine } from '../../engine/engine.js';
import { columnMajor, type Layout, parseNumpyDtype } from '../../format/array-type.js';
import type { Catalog } from '../../format/catalog.js';
import { type Files, type FoundFile, type Span, wholeOf } from '../../format/files.js';
import { malformed } from '../../format/json.js';
import { type StoredArray, toSafeNumber } from '../../format/stored-tree.js';
import { type NpyArrays, textLayoutOf, toStrings } from '../npy.js';
import { Bytes, Call, Global, Persistent } from './pickle.js';

/** Text, of Python 2 or 3. */
export function textOf(value: unknown): string | undefined {
  if (value instanceof Bytes) return value.text;
  return typeof value === 'string' ? value : undefined;
}

/** The name of a class or a function. PyTorch's older layouts wrap a module's class with its source. */
export function nameOf(value: unknown): string | undefined {
  const id = value instanceof Persistent && Array.isArray(value.id) ? value.id : [value];
  const inner = textOf(id[0]) === 'module' ? id[1] : id[0];
  return inner instanceof Global ? inner.name : undefined;
}

/** The value of a key in a dict. */
export function entryOf(dict: unknown, key: string): unknown {
  const entries = dict instanceof Call ? dict.entries : [];
  for (let i = 0; i < Math.min(entries.length, 64); i += 2)
    if (textOf(entries[i]) === key) return entries[i + 1];
  return undefined;
}

/** The bytes of a `bytes` that is short enough to have been kept while parsing. */
export function shortBytesOf(value: unknown): Buffer | undefined {
  if (value instanceof Bytes) return value.copy;
  const isEncoded = value instanceof Call && nameOf(value.callee) === '_codecs.encode';
  const text = isEncoded ? value.args[0] : value;
  return typeof text === 'string' && text.length < 256 ? Buffer.from(text, 'latin1') : undefined;
}

/** Finds where each `bytes` lies. Up to protocol 2, Python 3 writes one as text, which is decoded in memory. */
export class ByteStrings {
  readonly #files: Files;
  readonly #file: FoundFile;
  /** The spans by their call, or by a short string: V8 hashes a long one by its length alone. */
  readonly #decoded = new Map<Call | string, Span>();
  #decodedBytes = 0;

  constructor(files: Files, file: FoundFile) {
    this.#files = files;
    this.#file = file;
  }

  spanOf(value: unknown): Span | undefined {
    if (value instanceof Bytes) return value.span;
    if (typeof value === 'string') return this.#decode(value);
    if (!(value instanceof Call)) return undefined;
    const [first, encoding] = value.args;
    const name = nameOf(value.callee);
    if (name === 'builtins.bytes' || name === 'builtins.bytearray') {
      if (value.args.length === 0) return this.#decode('');
      if (
        first instanceof Bytes ||
        (first instanceof Call && nameOf(first.callee) === '_codecs.encode')
      )
        return this.spanOf(first);
    } else if (name !== '_codecs.encode') return undefined;
    const isLatin1 = typeof first === 'string' && /^latin-?1$/.test(textOf(encoding) ?? '');
    return isLatin1 ? this.#decode(first, value) : undefined;
  }

  /** Decodes a text once for each object, however often the pickle refers to it. */
  #decode(text: string, object: Call | string = text): Span {
    const known = this.#decoded.get(object);
    if (known) return known;
    const [{ name }, most] = [this.#file, engine().maxTreeFileBytes];
    this.#decodedBytes += text.length;
    if (this.#decodedBytes > most)
      throw new CheckpointError(
        'LIMIT',
        `${name} has more than ${most} bytes that are written as text`,
      );
    const span = wholeOf(this.#files.addContents(name, Buffer.from(text, 'latin1')));
    if (object !== text || text.length < 4096) this.#decoded.set(object, span);
    return span;
  }
}

/** NumPy 2 renamed the module `core`. */
export const numpyNameOf = (callee: unknown): string | undefined =>
  nameOf(callee)?.replace(/^numpy\._?core\./, 'numpy.');

/** A pickled `numpy.dtype` has its code as an argument, and its byte order in its state. */
function layoutOf(
  dtype: unknown,
  shape: Shape,
  order: readonly number[],
): { layout: Layout; isText: boolean } | undefined {
  if (!(dtype instanceof Call) || nameOf(dtype.callee) !== 'numpy.dtype') return undefined;
  const [, endian, subarray, fields] = Array.isArray(dtype.state) ? dtype.state : [];
  if (subarray || fields) return undefined;
  const code = `${textOf(endian)?.slice(0, 2)}${textOf(dtype.args[0])?.slice(0, 32)}`;
  const text = textLayoutOf(code, shape, order);
  if (text) return { layout: text, isText: true };
  const extension = /^(?:ml_dtypes|jax\.numpy)\.(\w+)$/.exec(nameOf(dtype.args[0]) ?? '')?.[1];
  const type = isDType(extension)
    ? { dtype: extension, isBigEndian: textOf(endian) === '>' }
    : parseNumpyDtype(code);
  return type && { layout: { ...type, shape, order }, isText: false };
}

/** A scalar of NumPy's as a plain value, if JavaScript has one for it. */
export function scalarOf(value: unknown): boolean | number | bigint | string | undefined {
  if (!(value instanceof Call) || numpyNameOf(value.callee) !== 'numpy.multiarray.scalar')
    return undefined;
  const [found, bytes] = [layoutOf(value.args[0], [], []), shortBytesOf(value.args[1])];
  if (!found || bytes?.length !== byteSize(found.layout)) return undefined;
  const { dtype, shape, isBigEndian } = found.layout;
  if (isBigEndian || !/^(bool|float(32|64)|u?int(8|16|32|64))$/.test(dtype)) return undefined;
  const elements = new (arrayClassOf(dtype))(elementCount(shape));
  new Uint8Array(elements.buffer).set(bytes);
  if (found.isText) return toStrings('its pickle', shape, elements) as string | undefined;
  if (dtype === 'bool') return elements[0] !== 0;
  return dtype.endsWith('int64') ? toSafeNumber(elements[0]) : elements[0];
}

export const isPickledShape = (shape: unknown): shape is Shape =>
  Array.isArray(shape) && shape.length <= 2 * limits.rank && isShape(shape);

/** The shape of a NumPy array of Python's objects, and those in row-major order. */
export function objectArrayOf({
  callee,
  state,
}: Call): { shape: Shape; items: unknown[] } | undefined {
  if (!Array.isArray(state) || numpyNameOf(callee) !== 'numpy.multiarray._reconstruct')
    return undefined;
  const [, shape, dtype, , items] = state;
  const isOfObjects = dtype instanceof Call && /^O\d?$/.test(textOf(dtype.args[0]) ?? '');
  return isOfObjects &&
    isPickledShape(shape) &&
    Array.isArray(items) &&
    items.length === elementCount(shape)
    ? { shape, items }
    : undefined;
}

/** An array's shape, and its axes from the slowest in memory to the fastest. */
function arrange(stored: Shape, order: unknown): [Shape, number[]] | undefined {
  const axes = stored.map((_, axis) => axis);
  if (order === 'C' || order === 'F') return [stored, order === 'F' ? columnMajor(stored) : axes];
  if (!Array.isArray(order) || order.length !== axes.length) return undefined;
  const places = axes.map((axis) => order.indexOf(axis));
  return places.includes(-1) ? undefined : [order.map((axis) => stored[axis]), places];
}

/** Adds the arrays of numbers and of text that NumPy pickles. */
export class PickledArrays {
  readonly #catalog: Catalog;
  readonly #arrays: NpyArrays;

  constructor(catalog: Catalog, arrays: NpyArrays) {
    this.#catalog = catalog;
    this.#arrays = arrays;
  }

  /**
   * Nothing if it has another dtype, or more text than a tree may hold. `order` is `'C'` or `'F'`, or
   * else the axes by which a row-major array of `shape` is transposed.
   */
  add(dtype: unknown, shape: unknown, order: unknown, data?: Span): StoredArray | undefined {
    if (!data || !isPickledShape(shape)) return undefined;
    const arranged = arrange(shape, order);
    const found = arranged && layoutOf(dtype, ...arranged);
    if (!found) return undefined;
    const { layout, isText } = found;
    if (byteSize(layout) !== data.length)
      throw malformed(data.file.name, `an array of ${formatSpec(layout)} has ${data.length} bytes`);
    if (!isText) return this.#catalog.addWhole(layout, data);
    if (!this.#arrays.hasRoomForText(layout)) return undefined;
    const array = this.#arrays.add(data.file.name, found);
    this.#catalog.addChunk(array, data);
    return array;
  }
}
