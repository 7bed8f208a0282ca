import { type DType, itemSizeOf } from './dtype.js';
import { CheckpointError, invalidArgument } from './error.js';
import { limits } from './limits.js';
import { isIntegerIn } from './options.js';

export type Shape = readonly number[];

/** The shape and dtype of a tensor, without its data. */
export interface TensorSpec {
  readonly shape: Shape;
  readonly dtype: DType;
}

/** A rectangular part of a tensor. */
export interface Box {
  readonly start: Shape;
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

export function sameShape(a: Shape, b: Shape): boolean {
  if (a.length !== b.length) return false;
  for (let axis = 0; axis < a.length; axis++) if (a[axis] !== b[axis]) return false;
  return true;
}

/** Such as `float32[2, 3]`. */
export function formatSpec({ shape, dtype }: TensorSpec): string {
  return `${dtype}[${shape.join(', ')}]`;
}
