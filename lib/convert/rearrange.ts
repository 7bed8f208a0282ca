// Transposing, joining and splitting. A Tensor gives a Tensor at once, and a lazy one gives a lazy one.

import { blockOf, type DType, itemSizeOf } from '../base/dtype.js';
import { CheckpointError, invalidArgument } from '../base/error.js';
import { anInteger, checkArgument, isIntegerIn } from '../base/options.js';
import { formatSpec, isShape, type Shape, type TensorSpec } from '../base/shape.js';
import { callEngine } from '../engine/engine.js';
import { LazyTensor } from '../tree/lazy-tensor.js';
import { allocateTensor } from '../tree/leaves.js';
import { Tensor, tensor } from '../tree/tensor.js';
import { resultFrom } from './computed.js';

/**
 * A `LazyTensor` of the dtype `D`. Only `dtype` carries the type, since a `StoredTensor` can be
 * read as any dtype, which would widen `D`.
 */
type LazyOf<D extends DType> = LazyTensor & { readonly dtype: D };
/** A `Tensor` or a `LazyTensor`. */
export type AnyTensor<D extends DType = DType> = Tensor<D> | LazyOf<D>;

export function checkTensor(functionName: string, given: AnyTensor): void {
  if (given instanceof Tensor) tensor(given.data, { shape: given.shape, dtype: given.dtype });
  else if (!(given instanceof LazyTensor))
    throw invalidArgument(`The tensor of ${functionName}`, 'a Tensor or a lazy tensor', given);
  if (given instanceof LazyTensor && given.type.unreadable)
    throw new CheckpointError('UNSUPPORTED', `${functionName}: ${given.type.unreadable.reason}`);
  if (!blockOf(given.dtype)) return;
  throw new CheckpointError(
    'UNSUPPORTED',
    `${functionName} cannot take ${given.dtype}, whose elements are in blocks; read it with cast: 'float32'`,
  );
}

/** A negative axis counts from the last. */
function axisOf(functionName: string, spec: TensorSpec, axis: number): number {
  const rank = spec.shape.length;
  if (rank === 0) throw invalidArgument(`The shape for ${functionName}`, 'of rank 1 or more', []);
  checkArgument(`The axis of ${functionName}`, axis, anInteger(-rank, rank - 1));
  return (axis + rank) % rank;
}

const read = async (source: AnyTensor): Promise<Tensor> =>
  source instanceof LazyTensor ? source.read() : source;

/** Copies what two pieces of one tensor have in common. They begin at `from` and `to` of the axis. */
function copyAlong(axis: number, source: Tensor, from: number, target: Tensor, to: number): void {
  const boxOf = ({ shape, data }: Tensor, offset: number) => ({
    start: shape.map((_, i) => (i === axis ? offset : 0)),
    shape,
    memory: data,
  });
  callEngine('Cannot copy the tensor', (addon) =>
    addon.view.copyOverlap(boxOf(source, from), boxOf(target, to), itemSizeOf(source.dtype)),
  );
}

/**
 * Makes a copy whose axis `i` is axis `axes[i]` of the source. By default the axes are reversed. A
 * lazy source gives a lazy result.
 *
 * @throws `INVALID_ARGUMENT` `axes` does not name each axis once.
 * @example
 * const kernel = tensor(new Float32Array(8 * 3 * 5 * 5), { shape: [8, 3, 5, 5] });
 * transpose(kernel, [2, 3, 1, 0]).shape; // => [5, 5, 3, 8]
 */
export function transpose<D extends DType>(source: Tensor<D>, axes?: Shape): Tensor<D>;
export function transpose<D extends DType>(source: LazyOf<D>, axes?: Shape): LazyTensor<D>;
export function transpose(source: AnyTensor, axes?: Shape): AnyTensor {
  checkTensor('transpose()', source);
  const { shape, dtype } = source;
  const rank = shape.length;
  const given = axes ?? shape.map((_, i) => rank - 1 - i);
  const order = Array.isArray(given)
    ? Array.from(given, (axis) => (isIntegerIn(axis, -rank, rank - 1) ? (axis + rank) % rank : -1))
    : [-1];
  if (order.length !== rank || !shape.every((_, axis) => order.includes(axis)))
    throw invalidArgument(`The axes for ${formatSpec(source)}`, 'each of its axes once', axes);
  const spec = { shape: order.map((axis) => shape[axis]), dtype };
  return resultFrom(spec, [source], ([{ data }], result) =>
    callEngine('Cannot transpose', (addon) =>
      addon.view.transpose(shape, order, itemSizeOf(dtype), data, result),
    ),
  );
}

/**
 * Joins tensors along an axis, by default the first. If any of them is lazy, so is the result.
 *
 * @throws `INVALID_ARGUMENT` The parts differ in dtype or in another axis.
 * @example
 * const part = tensor(new Float32Array(6), { shape: [2, 3] });
 * concatenate([part, part], -1).shape; // => [2, 6]
 */
export function concatenate<D extends DType>(parts: readonly Tensor<D>[], axis?: number): Tensor<D>;
export function concatenate<D extends DType>(
  parts: readonly AnyTensor<D>[],
  axis?: number,
): LazyTensor<D>;
export function concatenate(given: readonly AnyTensor[], givenAxis = 0): AnyTensor {
  if (!Array.isArray(given) || given.length === 0)
    throw invalidArgument('The tensors of concatenate()', 'an array of at least one', given);
  const parts: AnyTensor[] = [...given];
  for (const part of parts) checkTensor('concatenate()', part);
  const [first] = parts;
  const axis = axisOf('concatenate()', first, givenAxis);
  const starts = [0];
  for (const [i, part] of parts.entries()) {
    const wanted = { ...first, shape: first.shape.with(axis, part.shape[axis]) };
    if (formatSpec(part) !== formatSpec(wanted)) {
      throw new CheckpointError(
        'INVALID_ARGUMENT',
        `Cannot concatenate ${formatSpec(first)} and ${formatSpec(part)} along axis ${axis}`,
      );
    }
    starts.push(starts[i] + part.shape[axis]);
  }
  const spec = { shape: first.shape.with(axis, starts[parts.length]), dtype: first.dtype };
  if (parts.every((part) => part instanceof Tensor)) {
    const whole = allocateTensor(spec);
    for (const [i, part] of parts.entries()) copyAlong(axis, part, starts[i], whole, 0);
    return whole;
  }
  return new LazyTensor(spec, async () => {
    const whole = allocateTensor(spec);
    for (const [i, part] of parts.entries()) copyAlong(axis, await read(part), starts[i], whole, 0);
    return whole;
  });
}

/**
 * Cuts a tensor along an axis, by default the first, into a number of equal copies, or into copies
 * of the given lengths. Each part of a stored tensor reads only its own slice. Each part of another
 * lazy tensor makes the whole anew.
 *
 * @throws `INVALID_ARGUMENT` The number does not divide the axis, or the lengths do not add up to
 *   it.
 * @example
 * const [q, k, v] = split(tensor(new Float32Array(24), { shape: [6, 4] }), 3);
 * [q.shape, k.shape, v.shape]; // => [[2, 4], [2, 4], [2, 4]]
 */
export function split<D extends DType>(
  source: Tensor<D>,
  lengths: number | Shape,
  axis?: number,
): Tensor<D>[];
export function split<D extends DType>(
  source: LazyOf<D>,
  lengths: number | Shape,
  axis?: number,
): LazyTensor<D>[];
export function split(source: AnyTensor, given: number | Shape, givenAxis = 0): AnyTensor[] {
  checkTensor('split()', source);
  const axis = axisOf('split()', source, givenAxis);
  const total = source.shape[axis];
  const isCount = isIntegerIn(given, 1, Math.max(total, 1));
  const lengths = isCount ? Array.from({ length: given }, () => total / given) : given;
  if (!isShape(lengths) || lengths.reduce((sum, length) => sum + length, 0) !== total) {
    throw invalidArgument(
      `The second argument of split() for ${formatSpec(source)}`,
      `a number that divides ${total}, or lengths that add up to it`,
      given,
    );
  }
  let next = 0;
  return lengths.map((length) => {
    const start = next;
    next += length;
    const spec = { shape: source.shape.with(axis, length), dtype: source.dtype };
    const cut = (whole: Tensor): Tensor => {
      const piece = allocateTensor(spec);
      copyAlong(axis, whole, 0, piece, start);
      return piece;
    };
    if (source instanceof Tensor) return cut(source);
    const ranges = spec.shape.map((_, i) =>
      i === axis ? ([start, start + length] as const) : null,
    );
    return new LazyTensor(spec, async () =>
      source.slice ? source.slice(ranges) : cut(await source.read()),
    );
  });
}
