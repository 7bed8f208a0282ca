import { types } from 'node:util';
import { type DataOf, type DType, dtypeNames } from '../base/dtype.js';
import { CheckpointError, invalidArgument } from '../base/error.js';
import { aFunction, checkArgument, oneOf } from '../base/options.js';
import { checkShape, formatSpec, type Shape, type TensorSpec } from '../base/shape.js';
import { isArrayKind, kindFits } from './leaves.js';
import { type LeafType, leafType } from './table.js';
import { Tensor, tensor } from './tensor.js';

/** A `Tensor`, or a bare typed array, which is given the declared shape and dtype. */
type Made<D extends DType> = Tensor<D> | DataOf<D>;

/**
 * A tensor whose shape and dtype are known, and whose values are made only when they are read. Make
 * one with {@link lazyTensor}.
 */
export class LazyTensor<D extends DType = DType> implements TensorSpec {
  /** The length of each dimension. */
  readonly shape: Shape;
  /** The type of the elements. */
  readonly dtype: D;
  /** @internal The type that it is stored with. */
  readonly type: LeafType;
  readonly #make: () => Made<D> | Promise<Made<D>>;

  /** @internal Checks nothing. */
  constructor(spec: TensorSpec | LeafType, make: () => Made<D> | Promise<Made<D>>) {
    this.type = 'tag' in spec ? spec : leafType({ ...spec, kind: 'Tensor' });
    this.shape = this.type.shape;
    this.dtype = spec.dtype as D;
    this.#make = make;
  }

  /** @internal Exists if a part costs less than the whole. */
  slice?(ranges: readonly (readonly [number, number] | null)[]): Promise<Tensor<D>>;

  /** Makes the values. Nothing is kept, so each call makes them anew. */
  async read(): Promise<Tensor<D>> {
    const { shape, dtype } = this;
    const made: unknown = await this.#make();
    if (types.isTypedArray(made)) return tensor(made as DataOf<D>, { shape, dtype });
    if (!(made instanceof Tensor))
      throw invalidArgument('What a lazy tensor makes', 'a Tensor or a typed array', made);
    // Its buffer may be lost, which this finds.
    if (formatSpec(made) === formatSpec(this)) return tensor(made.data, { shape, dtype });
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      `A lazy tensor was declared as ${formatSpec(this)}, but its function made ${formatSpec(made)}`,
    );
  }
}

/**
 * Makes a leaf for {@link exportSafetensors}, or for the `transform` of {@link convert}. They call
 * `make` when [the leaf's turn comes](docs/surgery.md#lazy-tensors), and write its result before
 * they call the next, so the tree may be larger than memory.
 *
 * @throws `INVALID_ARGUMENT` When the tensor is read: `make` has given another shape or dtype than
 *   was declared.
 * @example
 * const ones = lazyTensor({ shape: [2, 2], dtype: 'float32' }, () => new Float32Array(4).fill(1));
 * (await exportSafetensors('model.safetensors', { ones })).bytes; // => 16
 */
export function lazyTensor<D extends DType>(
  spec: { readonly shape: Shape; readonly dtype: D },
  make: () => Made<D> | Promise<Made<D>>,
): LazyTensor<D> {
  const { shape, dtype } = Object(spec);
  checkShape('The shape of lazyTensor()', shape);
  checkArgument('The dtype of lazyTensor()', dtype, oneOf(...dtypeNames));
  checkArgument('The second argument of lazyTensor()', make, aFunction);
  return new LazyTensor(lazyTypeOf(spec), make);
}

/** The type of a lazy tensor that takes the place of `spec`, whose kind it keeps. */
export function lazyTypeOf(spec: TensorSpec): LeafType {
  const { shape, dtype } = spec;
  const kind = spec instanceof LazyTensor ? spec.type.kind : Object(spec).kind;
  const keepsKind = isArrayKind(kind) && kindFits(kind, { shape, dtype });
  return leafType({ shape, dtype, kind: keepsKind ? kind : 'Tensor' });
}
