import type { TypedArray } from '../../base/dtype.js';
import { isDType } from '../../base/dtype.js';
import { limits } from '../../base/limits.js';
import { byteSize, formatSpec, isShape } from '../../base/shape.js';
import { columnMajor } from '../array-type.js';
import type { Catalog } from '../catalog.js';
import { parseNumpyDtype } from '../dtypes.js';
import type { Span } from '../files.js';
import { malformed } from '../json.js';
import { type StoredArray, toSafeNumber } from '../stored-tree.js';
import { Call } from './pickle.js';
import { nameOf, textOf } from './values.js';

/** A pickled `numpy.dtype` has its code as an argument, and its byte order in its state. */
function parsePickledDtype(dtype: unknown): ReturnType<typeof parseNumpyDtype> {
  if (!(dtype instanceof Call) || nameOf(dtype.callee) !== 'numpy.dtype') return undefined;
  const [, order, subarray, fields] = Array.isArray(dtype.state) ? dtype.state : [];
  if (subarray || fields) return undefined;
  const extension = /^(?:ml_dtypes|jax\.numpy)\.(\w+)$/.exec(nameOf(dtype.args[0]) ?? '')?.[1];
  if (isDType(extension)) return { dtype: extension, isBigEndian: textOf(order) === '>' };
  return parseNumpyDtype(`${textOf(order)}${textOf(dtype.args[0])}`);
}

/** An array of numbers, as NumPy pickles it. Nothing if it has another dtype. */
export function addNumpyArray(
  catalog: Catalog,
  parts: { dtype: unknown; shape: unknown; isFortran: boolean; data: Span | undefined },
): StoredArray | undefined {
  const { shape, isFortran, data } = parts;
  const type = parsePickledDtype(parts.dtype);
  if (!type || !data || !Array.isArray(shape) || shape.length > 2 * limits.rank || !isShape(shape))
    return undefined;
  const layout = { ...type, shape, order: isFortran ? columnMajor(shape) : [] };
  if (byteSize(layout) !== data.length)
    throw malformed(data.file.name, `an array of ${formatSpec(layout)} has ${data.length} bytes`);
  return catalog.addWhole(layout, data);
}

/** How a scalar of NumPy's becomes a plain value, if JavaScript has one for it. */
export function scalarReader({ dtype }: StoredArray): ((data: TypedArray) => unknown) | undefined {
  if (dtype === 'bool') return ([value]) => value !== 0;
  if (/^float(32|64)$/.test(dtype)) return ([value]) => value;
  return /int(8|16|32|64)$/.test(dtype) ? ([value]) => toSafeNumber(value) : undefined;
}
