import { arrayClassOf, blockLengthOf, blockOf, type DType, itemSizeOf } from './dtype.js';
import { CheckpointError, invalidArgument } from './error.js';
import { isIntegerIn, limits } from './options.js';

/** The length of each dimension, outermost first. A scalar has the shape `[]`. */
export type Shape = readonly number[];

/** The shape and dtype of a tensor, without its data. */
export interface TensorSpec {
  /** The length of each dimension. */
  readonly shape: Shape;
  /** The type of the elements. */
  readonly dtype: DType;
}

/** What is known of a leaf that a file lists, but that cannot be read. */
export interface Unreadable {
  /** The dtype as the file names it. */
  readonly dtype: string;
  /** The shape, if the file gives one. */
  readonly shape?: Shape;
  /** Why the leaf cannot be read. */
  readonly reason: string;
}

/** A rectangular part of a tensor. */
export interface Box {
  /** Where the part starts in the whole tensor. */
  readonly start: Shape;
  /** The shape of the part. */
  readonly shape: Shape;
}

export function isShape(value: unknown): value is Shape {
  return Array.isArray(value) && value.findIndex((length) => !isIntegerIn(length, 0)) === -1;
}

export function checkShape(name: string, shape: unknown): asserts shape is Shape {
  if (Array.isArray(shape) && shape.length > limits.rank) {
    throw new CheckpointError(
      'LIMIT',
      `${name} has rank ${shape.length}; the limit is ${limits.rank}`,
    );
  }
  if (!isShape(shape)) throw invalidArgument(name, 'an array of non-negative integers', shape);
}

export function elementCount(shape: Shape): number {
  let count = 1;
  // Array methods are slow on frozen arrays. The test keeps an overflow from making 0 a NaN.
  for (let axis = 0; axis < shape.length; axis++)
    count = shape[axis] === 0 ? 0 : count * shape[axis];
  return count;
}

export function byteSize({ shape, dtype }: TensorSpec): number {
  return elementCount(shape) * itemSizeOf(dtype);
}

/** The length of the typed array that holds a tensor. */
export function dataLengthOf(spec: TensorSpec): number {
  return byteSize(spec) / arrayClassOf(spec.dtype).BYTES_PER_ELEMENT;
}

/** Why a tensor cannot have a shape, if it cannot: a block never reaches into the next row. */
export function shapeProblem({ shape, dtype }: TensorSpec): string | undefined {
  const length = blockLengthOf(dtype);
  if ((shape.at(-1) ?? 1) % length === 0) return undefined;
  return `the last dimension of ${formatSpec({ shape, dtype })} must be a multiple of ${length}, the length of its blocks`;
}

/** Blocks are kept only in memory. `place` is where else they were to go, such as `a checkpoint`. */
export function checkNoBlocks(dtype: DType, subject: string, place: string): void {
  if (!blockOf(dtype)) return;
  throw new CheckpointError(
    'UNSUPPORTED',
    `${subject} is ${dtype}, which ${place} cannot hold; read it with a cast, such as cast: 'float32'`,
  );
}

export function sameShape(a: Shape, b: Shape): boolean {
  if (a.length !== b.length) return false;
  for (let axis = 0; axis < a.length; axis++) if (a[axis] !== b[axis]) return false;
  return true;
}

/** A dtype and a shape as text, such as `float32[2, 3]`. */
export function formatSpec({ shape, dtype }: { shape: Shape; dtype: string }): string {
  return `${dtype}[${shape.join(', ')}]`;
}
