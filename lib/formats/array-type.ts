import { arrayClassOf, itemSizeOf } from '../base/dtype.js';
import { CheckpointError } from '../base/error.js';
import { limits } from '../base/limits.js';
import { byteSize, type Shape, type TensorSpec } from '../base/shape.js';
import type { ArrayType, Codec } from '../engine/binding.js';

/** How an array is stored. By default as one chunk, just as it lies in memory. */
export interface Layout extends TensorSpec, Partial<Omit<Codec, 'width'>> {
  readonly chunkShape?: Shape;
}

export const columnMajor = (shape: Shape): number[] =>
  shape.map((_, axis) => shape.length - 1 - axis);

export function checkSize(spec: TensorSpec): void {
  const lengths = { ...spec, shape: spec.shape.map((length) => Math.max(length, 1)) };
  if (spec.shape.length > limits.rank || byteSize(lengths) > Number.MAX_SAFE_INTEGER) {
    throw new CheckpointError(
      'LIMIT',
      `An array is past the limits of rank ${limits.rank} or 2^53 bytes`,
    );
  }
}

/** A layout with its defaults filled in, as the engine takes it. */
export function arrayTypeOf(layout: Layout): ArrayType {
  const {
    shape,
    dtype,
    compression = 'none',
    check = 'none',
    headerBytes = 0,
    order = [],
  } = layout;
  const { chunkShape = shape.map((length) => Math.max(length, 1)) } = layout;
  checkSize(layout);
  checkSize({ shape: chunkShape, dtype });
  const width = arrayClassOf(dtype).BYTES_PER_ELEMENT;
  const codec = {
    ...{ compression, check, width, headerBytes },
    isBigEndian: layout.isBigEndian === true && width > 1,
    order: order.every((axis, place) => axis === place) ? [] : order,
  };
  return { shape, dtype, chunkShape, itemSize: itemSizeOf(dtype), codec };
}

/** Reading less than this of an array costs as much as reading all of it. */
export function readUnitOf({ chunkShape, codec }: ArrayType): Shape {
  const isSeekable = codec.compression === 'none' && codec.check === 'none';
  return isSeekable && codec.order.length === 0 ? chunkShape.map(() => 1) : chunkShape;
}
