import { arrayClassOf, isDType } from '../../base/dtype.js';
import { limits } from '../../base/limits.js';
import { byteSize, elementCount, formatSpec, isShape, type Shape } from '../../base/shape.js';
import { columnMajor, type Layout } from '../array-type.js';
import type { Catalog } from '../catalog.js';
import { parseNumpyDtype } from '../dtypes.js';
import type { Span } from '../files.js';
import { malformed } from '../json.js';
import { NpyArrays, textLayoutOf, toStrings } from '../numpy/npy.js';
import { type StoredArray, toSafeNumber } from '../stored-tree.js';
import { Call } from './pickle.js';
import { nameOf, shortBytesOf, textOf } from './values.js';

/** NumPy 2 renamed the module `core`. */
export const numpyNameOf = (callee: unknown): string | undefined =>
  nameOf(callee)?.replace(/^numpy\._?core\./, 'numpy.');

/** A pickled `numpy.dtype` has its code as an argument, and its byte order in its state. */
function layoutOf(
  dtype: unknown,
  shape: Shape,
  isFortran: boolean,
): { layout: Layout; isText: boolean } | undefined {
  if (!(dtype instanceof Call) || nameOf(dtype.callee) !== 'numpy.dtype') return undefined;
  const [, endian, subarray, fields] = Array.isArray(dtype.state) ? dtype.state : [];
  if (subarray || fields) return undefined;
  const order = isFortran ? columnMajor(shape) : shape.map((_, axis) => axis);
  const code = `${textOf(endian)}${textOf(dtype.args[0])}`;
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
  const [found, bytes] = [layoutOf(value.args[0], [], false), shortBytesOf(value.args[1])];
  if (!found || bytes?.length !== byteSize(found.layout)) return undefined;
  const { dtype, shape, isBigEndian } = found.layout;
  if (isBigEndian || !/^(bool|float(32|64)|u?int(8|16|32|64))$/.test(dtype)) return undefined;
  const elements = new (arrayClassOf(dtype))(elementCount(shape));
  new Uint8Array(elements.buffer).set(bytes);
  if (found.isText) return toStrings('its pickle', shape, elements) as string;
  if (dtype === 'bool') return elements[0] !== 0;
  return dtype.endsWith('int64') ? toSafeNumber(elements[0]) : elements[0];
}

/** Adds the arrays of numbers and of text that NumPy pickles. */
export class PickledArrays {
  readonly #catalog: Catalog;
  readonly #arrays: NpyArrays;

  constructor(catalog: Catalog) {
    this.#catalog = catalog;
    this.#arrays = new NpyArrays(catalog);
  }

  get dataArrays(): readonly StoredArray[] {
    return this.#arrays.dataArrays;
  }

  /** Nothing if it has another dtype, or more text than a tree may hold. */
  add(dtype: unknown, shape: unknown, isFortran: boolean, data?: Span): StoredArray | undefined {
    if (!data || !Array.isArray(shape) || shape.length > 2 * limits.rank || !isShape(shape))
      return undefined;
    const found = layoutOf(dtype, shape, isFortran);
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
