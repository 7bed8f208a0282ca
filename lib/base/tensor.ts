import { types } from 'node:util';
import {
  arrayClassOf,
  blockDTypeNames,
  type DataOf,
  type DType,
  dtypeNames,
  dtypeOfClass,
  itemSizeOf,
  type TypedArray,
  type TypedArrayName,
} from './dtype.js';
import { CheckpointError, invalidArgument } from './error.js';
import { anything, checkOptions, isRecord, oneOf } from './options.js';
import { checkShape, dataLengthOf, formatSpec, type Shape, shapeProblem } from './shape.js';

/** A row-major array with a shape and a dtype. Make one with {@link tensor}. */
export class Tensor<D extends DType = DType> {
  readonly shape: Shape;
  readonly dtype: D;
  readonly data: DataOf<D>;

  /** @internal Checks nothing. */
  constructor(data: DataOf<D>, shape: Shape, dtype: D) {
    this.shape = Object.isFrozen(shape) ? shape : Object.freeze([...shape]);
    this.dtype = dtype;
    this.data = data;
    Object.freeze(this);
  }
}

export interface TensorOptions<D extends DType = DType> {
  /** By default, one dimension. */
  readonly shape?: Shape;
  /** By default, that of the typed array. */
  readonly dtype?: D;
}

type DefaultDType<A extends TypedArray> = (typeof dtypeOfClass)[A[typeof Symbol.toStringTag]];

const rules = { shape: anything, dtype: oneOf(...dtypeNames, ...blockDTypeNames) };

/**
 * Gives a typed array a shape, and perhaps another dtype. The tensor is a view: nothing is copied.
 *
 * @example
 * tensor(new Float32Array(6), { shape: [2, 3] });
 * tensor(new Uint16Array(4), { dtype: 'bfloat16' }); // raw bits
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
