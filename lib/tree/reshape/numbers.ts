import { type InspectOptions, inspect, types } from 'node:util';
import {
  arrayClassOf,
  type BlockDType,
  blockDTypeNames,
  blockOf,
  castProblem,
  type DataOf,
  type DType,
  dtypeNames,
  partsOf,
} from '../../base/dtype.js';
import { CheckpointError, invalidArgument } from '../../base/error.js';
import { anInteger, anything, checkArgument, checkOptions, oneOf } from '../../base/options.js';
import { elementCount, type Shape } from '../../base/shape.js';
import { hasLostBuffer, Tensor, tensor } from '../../base/tensor.js';
import { callEngine } from '../../engine/engine.js';

/** Refuses a dtype that is known not to be real, and lets through one that may be. */
type MaybeReal<D> = [D] extends ['complex64' | 'complex128' | BlockDType] ? never : unknown;
type SmallFloat = Exclude<DType, 'float64'> & (`${'b' | ''}float${string}` | BlockDType);

const realDTypes = dtypeNames.filter((dtype) => partsOf(dtype) === 1);
const aRealDType = oneOf(...realDTypes);
const aRealDTypeOrBlock = oneOf(...realDTypes, ...blockDTypeNames);

/** Both views hold equally many elements. */
export function castView(
  from: DType,
  source: ArrayBufferView,
  to: DType,
  target: ArrayBufferView,
): void {
  const problem = castProblem(from, to);
  if (problem) throw new CheckpointError('UNSUPPORTED', problem);
  callEngine('Cannot cast', (addon) => addon.cast({ from, to }, source, target));
}

function checkTensor(functionName: string, given: Tensor, aDType = aRealDType): void {
  if (!(given instanceof Tensor))
    throw invalidArgument(`The tensor of ${functionName}`, 'a Tensor in ordinary memory', given);
  checkArgument(`The dtype of the tensor of ${functionName}`, given.dtype, aDType);
  tensor(given.data, { shape: given.shape, dtype: given.dtype }); // Its buffer may be lost.
}

function asFloats(functionName: string, numbers: ArrayLike<number>): Float32Array | Float64Array {
  if (types.isFloat32Array(numbers) || types.isFloat64Array(numbers)) return numbers;
  const isList = Array.isArray(numbers) || types.isTypedArray(numbers);
  if (isList && (numbers as unknown[]).findIndex((one) => typeof one !== 'number') === -1)
    return Float64Array.from(numbers);
  throw invalidArgument(
    `The numbers of ${functionName}`,
    'a flat array or typed array of numbers',
    numbers,
  );
}

/**
 * A copy of a tensor's elements as numbers: a Float32Array for floats of up to 32 bits and for
 * blocks, which is exact, and a Float64Array for the other real dtypes.
 *
 * @example
 * toNumbers(tensor(new Uint16Array([0x3f80]), { dtype: 'bfloat16' })); // Float32Array [1]
 */
export function toNumbers<D extends DType>(
  source: Tensor<D>,
): D extends SmallFloat ? Float32Array : Float64Array;
export function toNumbers(source: Tensor): Float32Array | Float64Array {
  checkTensor('toNumbers()', source, aRealDTypeOrBlock);
  const isSmallFloat = /float(?!64)/.test(source.dtype) || blockOf(source.dtype);
  const dtype = isSmallFloat ? 'float32' : 'float64';
  const numbers = new (arrayClassOf(dtype))(elementCount(source.shape));
  castView(source.dtype, source.data, dtype, numbers);
  return numbers as Float32Array | Float64Array;
}

/** Writes numbers into a tensor, from the element at `offset` on, rounding to nearest even. */
export function setNumbers(target: Tensor, numbers: ArrayLike<number>, offset = 0): void {
  checkTensor('setNumbers()', target);
  checkArgument('The offset of setNumbers()', offset, anInteger(0));
  const floats = asFloats('setNumbers()', numbers);
  if (offset + floats.length > target.data.length) {
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      `${floats.length} numbers at offset ${offset} do not fit a tensor of ${target.data.length} elements`,
    );
  }
  const from = types.isFloat32Array(floats) ? 'float32' : 'float64';
  castView(from, floats, target.dtype, target.data.subarray(offset, offset + floats.length));
}

/**
 * A new tensor that holds these numbers, rounded to nearest even.
 *
 * @example
 * fromNumbers([1, 0.5, -2, 0], { dtype: 'bfloat16', shape: [2, 2] });
 */
export function fromNumbers<D extends DType>(
  numbers: ArrayLike<number>,
  options: { readonly dtype: D & MaybeReal<D>; readonly shape?: Shape },
): Tensor<D> {
  checkOptions('fromNumbers()', options, { dtype: anything, shape: anything });
  checkArgument('The option dtype of fromNumbers()', options.dtype, aRealDType);
  const floats = asFloats('fromNumbers()', numbers);
  const made = tensor(
    new (arrayClassOf(options.dtype))(floats.length) as DataOf<D>,
    options as { dtype: D },
  );
  setNumbers(made, floats);
  return made;
}

/** Has `console.log` show the numbers of a dtype that is held as raw bits. */
function show(this: Tensor, depth: number, options: InspectOptions): unknown {
  const { shape, dtype, data } = this;
  if (!/float(?!32|64)|int[24]$/.test(dtype) || depth < 0 || hasLostBuffer(data)) return this;
  const shown = data.subarray(0, Math.max(options.maxArrayLength ?? data.length, 0));
  // The rest is a hole, which is only counted.
  const values = Object.assign([...toNumbers(tensor(shown as never, { dtype }))], {
    length: data.length,
  });
  return `Tensor ${inspect({ shape, dtype, values }, { ...options, depth: 1 })}`;
}
Object.defineProperty(Tensor.prototype, inspect.custom, { value: show });
