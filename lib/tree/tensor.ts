// A Tensor is an array of any dtype in host memory. Its elements convert to and from numbers.

import { type InspectOptions, inspect, types } from 'node:util';
import {
  arrayClassOf,
  type BlockDType,
  blockDTypeNames,
  blockOf,
  castProblem,
  copyBytes,
  type DataOf,
  type DType,
  dtypeNames,
  dtypeOfClass,
  itemSizeOf,
  partsOf,
  type TypedArray,
  type TypedArrayName,
} from '../base/dtype.js';
import { CheckpointError, invalidArgument } from '../base/error.js';
import {
  aBoolean,
  anInteger,
  anything,
  checkArgument,
  checkOptions,
  isRecord,
  oneOf,
} from '../base/options.js';
import {
  checkShape,
  dataLengthOf,
  elementCount,
  formatSpec,
  type Shape,
  shapeProblem,
} from '../base/shape.js';
import { callEngine } from '../engine/engine.js';

/**
 * A Tensor is a row-major array with a shape and a dtype. Make one with {@link tensor}.
 *
 * @example
 * const matrix = tensor(new Float32Array(6), { shape: [2, 3] });
 * matrix instanceof Tensor; // => true
 * [matrix.shape, matrix.dtype, matrix.data.length]; // => [[2, 3], 'float32', 6]
 */
export class Tensor<D extends DType = DType> {
  /** The length of each dimension. */
  readonly shape: Shape;
  /** The type of the elements. */
  readonly dtype: D;
  /**
   * The elements in row-major order, in the [typed array of the
   * dtype](docs/dtypes.md#typed-arrays).
   */
  readonly data: DataOf<D>;

  /** @internal Checks nothing. */
  constructor(data: DataOf<D>, shape: Shape, dtype: D) {
    this.shape = Object.isFrozen(shape) ? shape : Object.freeze([...shape]);
    this.dtype = dtype;
    this.data = data;
    Object.freeze(this);
  }

  /** @internal */
  [inspect.custom](depth: number, options: InspectOptions): unknown {
    return show(this, depth, options);
  }
}

/** These are the options of {@link tensor}. */
export interface TensorOptions<D extends DType = DType> {
  /** The shape. By default, one dimension. */
  readonly shape?: Shape;
  /** The dtype. By default, that of the typed array. */
  readonly dtype?: D;
}

/** The dtype that a class of typed array has by default. */
type DefaultDType<A extends TypedArray> = (typeof dtypeOfClass)[A[typeof Symbol.toStringTag]];

const rules = { shape: anything, dtype: oneOf(...dtypeNames, ...blockDTypeNames) };

/**
 * Gives a typed array a shape, and perhaps another dtype. The tensor is a view: nothing is copied.
 *
 * @throws `INVALID_ARGUMENT` The array's length does not fit the shape, or its class does not fit
 *   the dtype.
 * @example
 * tensor(new Float32Array(6), { shape: [2, 3] }).dtype; // => 'float32'
 * tensor(new Uint16Array(4), { dtype: 'bfloat16' }).shape; // => [4]
 */
export function tensor<D extends DType>(
  data: DataOf<D>,
  options: TensorOptions<D> & { readonly dtype: D },
): Tensor<D>;
export function tensor<A extends TypedArray>(
  data: A,
  options?: TensorOptions<DefaultDType<A>>,
): Tensor<DefaultDType<A>>;
/** Gives its class back to a Tensor that has come through `postMessage` or `structuredClone`. */
export function tensor<D extends DType>(cloned: Tensor<D>): Tensor<D>;
export function tensor(data: TypedArray | Tensor, options: TensorOptions = {}): Tensor {
  if (
    isRecord(data) &&
    'data' in data &&
    data.shape &&
    data.dtype &&
    Object.keys(Object(options)).length === 0
  )
    return tensor(data.data, { shape: data.shape, dtype: data.dtype });
  if (!types.isTypedArray(data))
    throw invalidArgument('The data of a tensor', 'a typed array', data);
  checkOptions('tensor()', options, rules);
  const className: TypedArrayName = data[Symbol.toStringTag];
  const dtype = options.dtype ?? dtypeOfClass[className];
  const ArrayClass = arrayClassOf(dtype);
  if (arrayClassOf(dtypeOfClass[className]) !== ArrayClass) {
    throw invalidArgument(`The data of a ${dtype} tensor`, `a ${ArrayClass.name}`, data);
  }
  if (hasLostBuffer(data)) {
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      'The buffer of a tensor has been transferred or shrunk',
    );
  }
  const shape = options.shape ?? [Math.ceil(data.byteLength / itemSizeOf(dtype))];
  checkShape('The shape of a tensor', shape);
  const problem = shapeProblem({ shape, dtype });
  if (problem) throw new CheckpointError('INVALID_ARGUMENT', `Cannot make a tensor: ${problem}`);
  const length = dataLengthOf({ shape, dtype });
  if (length !== data.length) {
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      `A tensor of ${formatSpec({ shape, dtype })} needs a ${ArrayClass.name} of length ${length}, but the data has length ${data.length}`,
    );
  }
  const view =
    className === ArrayClass.name ? data : new ArrayClass(data.buffer, data.byteOffset, length);
  return new Tensor(view as DataOf<DType>, shape, dtype);
}

/** A typed array that has lost its buffer looks empty, and must not pass for an empty one. */
export function hasLostBuffer(array: TypedArray): boolean {
  try {
    array.at(0);
    return false;
  } catch {
    return true;
  }
}

/** Refuses a dtype that is known not to be real, and lets through one that may be. */
type MaybeReal<D> = [D] extends ['complex64' | 'complex128' | BlockDType] ? never : unknown;
/** The floats of up to 32 bits, and the quantized blocks. */
type SmallFloat = Exclude<DType, 'float64'> & (`${'b' | ''}float${string}` | BlockDType);

const realDTypes = dtypeNames.filter((dtype) => partsOf(dtype) === 1);
const aRealDType = oneOf(...realDTypes);
const aRealDTypeOrBlock = oneOf(...realDTypes, ...blockDTypeNames);

/** Casts the elements of one view into another, which holds equally many. */
export function castView(
  from: DType,
  source: ArrayBufferView,
  { dtype: to, saturates }: { readonly dtype: DType; readonly saturates?: boolean },
  target: ArrayBufferView,
  context = 'Cannot cast',
): void {
  const problem = castProblem(from, to);
  if (problem) throw new CheckpointError('UNSUPPORTED', problem);
  callEngine(context, (addon) => addon.view.cast({ from, to, saturates }, source, target));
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
  if (isList) {
    const floats = new Float64Array(numbers.length);
    let count = 0;
    for (; count < floats.length && typeof numbers[count] === 'number'; count++)
      floats[count] = numbers[count];
    if (count === floats.length) return floats;
  }
  throw invalidArgument(
    `The numbers of ${functionName}`,
    'a flat array or typed array of numbers',
    numbers,
  );
}

/**
 * Gives a copy of a tensor's elements as numbers, also where its `data` is raw bits. The copy is a
 * `Float32Array` for floats of up to 32 bits and for blocks, which is exact, and a `Float64Array`
 * for the other real dtypes, in which an integer past 2^53 is rounded.
 *
 * @throws `INVALID_ARGUMENT` The tensor is complex.
 * @example
 * toNumbers(tensor(Uint16Array.of(0x3f80), { dtype: 'bfloat16' })); // => Float32Array.of(1)
 */
export function toNumbers<D extends DType>(
  source: Tensor<D>,
): D extends SmallFloat ? Float32Array : Float64Array;
export function toNumbers(source: Tensor): Float32Array | Float64Array {
  checkTensor('toNumbers()', source, aRealDTypeOrBlock);
  const isSmallFloat = /float(?!64)/.test(source.dtype) || blockOf(source.dtype);
  const dtype = isSmallFloat ? 'float32' : 'float64';
  const numbers = new (arrayClassOf(dtype))(elementCount(source.shape));
  castView(source.dtype, source.data, { dtype }, numbers);
  return numbers as Float32Array | Float64Array;
}

/**
 * Writes numbers into a tensor of any real dtype, from the element at `offset` on. They are
 * [rounded as in a cast](docs/api.md#cast).
 *
 * @throws `INVALID_ARGUMENT` The numbers reach past the end of the tensor.
 * @throws `LIMIT` A number is outside the dtype's range.
 * @example
 * const half = fromNumbers([1, 2], { dtype: 'bfloat16' });
 * setNumbers(half, [Math.PI], 1);
 * [...toNumbers(half)]; // => [1, 3.140625]
 */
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
  // The target stays as it is if a number does not fit.
  const { data } = fromNumbers(floats, { dtype: target.dtype as 'float32' });
  copyBytes(data, target.data.subarray(offset, offset + floats.length));
}

/**
 * Makes a tensor of any real dtype from numbers, which are [rounded as in a
 * cast](docs/api.md#cast).
 *
 * @throws `LIMIT` A number is outside the dtype's range, and `saturate` is not set.
 * @example
 * fromNumbers([1, 300], { dtype: 'int8', saturate: true }).data; // => Int8Array.of(1, 127)
 */
export function fromNumbers<D extends DType>(
  numbers: ArrayLike<number>,
  options: {
    /** The tensor's dtype. */
    readonly dtype: D & MaybeReal<D>;
    /** The tensor's shape. By default it has one dimension. */
    readonly shape?: Shape;
    /**
     * Turns a number that is out of range into the nearest end of the range, instead of failing.
     */
    readonly saturate?: boolean;
  },
): Tensor<D> {
  checkOptions('fromNumbers()', options, { dtype: anything, shape: anything, saturate: aBoolean });
  checkArgument('The option dtype of fromNumbers()', options.dtype, aRealDType);
  const floats = asFloats('fromNumbers()', numbers);
  const { saturate: saturates, ...spec } = options;
  const made = tensor(
    new (arrayClassOf(spec.dtype))(floats.length) as DataOf<D>,
    spec as { dtype: D },
  );
  const from = types.isFloat32Array(floats) ? 'float32' : 'float64';
  castView(from, floats, { dtype: spec.dtype, saturates }, made.data, 'Cannot take the numbers');
  return made;
}

/** Has `console.log` show the numbers of a dtype that is held as raw bits. */
export function show(given: Tensor, depth: number, options: InspectOptions): unknown {
  const { shape, dtype, data } = given;
  if (!/float(?!32|64)|int[24]$/.test(dtype) || depth < 0 || hasLostBuffer(data)) return given;
  const shown = data.subarray(0, Math.max(options.maxArrayLength ?? data.length, 0));
  // The rest is a hole, which is only counted.
  const values = Object.assign([...toNumbers(tensor(shown as never, { dtype }))], {
    length: data.length,
  });
  return `Tensor ${inspect({ shape, dtype, values }, { ...options, depth: 1 })}`;
}
