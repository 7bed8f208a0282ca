import { type DType, itemSizeOf } from '../../base/dtype.js';
import { byteSize, type Shape, type TensorSpec } from '../../base/shape.js';
import type { ArrayType } from '../../engine/binding.js';
import { engine } from '../../engine/engine.js';
import { arrayTypeOf } from '../array-type.js';

/** Below this, blosc's header costs more than it can save. */
const MIN_COMPRESSED_BYTES = 256;

/** What chunks should fit. */
export interface ChunkHints {
  /** Of a full shard. */
  readonly shardShape?: Shape;
  readonly maxBytes?: number;
}

export function planArrayType(
  { shape, dtype }: TensorSpec,
  compress: boolean,
  hints: ChunkHints = {},
): ArrayType & { readonly document: string } {
  const itemSize = itemSizeOf(dtype);
  const chunkShape = chooseChunkShape(shape, itemSize, hints);
  const blosc = compress && byteSize({ shape, dtype }) >= MIN_COMPRESSED_BYTES;
  const type = arrayTypeOf({
    shape,
    dtype,
    chunkShape,
    compression: blosc ? 'blosc' : 'none',
    check: 'crc32c',
  });
  const bloscCodec = {
    name: 'blosc',
    configuration: {
      cname: 'zstd',
      clevel: 1,
      shuffle: 'shuffle',
      typesize: type.codec.width,
      blocksize: 0,
    },
  };
  const document = JSON.stringify({
    zarr_format: 3,
    node_type: 'array',
    shape,
    data_type: dtype,
    chunk_grid: { name: 'regular', configuration: { chunk_shape: chunkShape } },
    chunk_key_encoding: { name: 'default' },
    fill_value: zeroOf(dtype),
    codecs: [
      { name: 'bytes', configuration: { endian: 'little' } },
      ...(blosc ? [bloscCodec] : []),
      { name: 'crc32c' },
    ],
  });
  return { ...type, document };
}

function zeroOf(dtype: DType): unknown {
  if (dtype === 'bool') return false;
  if (dtype === 'float8_e8m0fnu') return '0x00'; // It has no zero, so this gives its bits.
  return dtype.startsWith('complex') ? [0, 0] : 0;
}

/** Whole trailing axes and part of one more, so that every chunk is one range of the array or shard. */
function chooseChunkShape(
  shape: Shape,
  itemSize: number,
  { shardShape = shape, maxBytes = engine().maxChunkBytes }: ChunkHints,
): Shape {
  const chunkShape = shape.map(() => 1);
  if (shape.includes(0)) return chunkShape;
  let room = maxBytes / itemSize;
  for (let axis = shape.length - 1; axis >= 0; axis--) {
    const length = shardShape[axis];
    // A chunk that crosses into the next shard has to be put together from two devices.
    chunkShape[axis] = evenPart(length, Math.floor(room), length < shape[axis] ? 8 : 1.5);
    if (chunkShape[axis] < length) break;
    room /= length;
  }
  return chunkShape;
}

/**
 * Zarr pads the last chunk to full size, so a part that divides the length is preferred, even if
 * that takes `slack` times as many parts.
 */
function evenPart(length: number, most: number, slack: number): number {
  const fewest = Math.ceil(length / most);
  for (let parts = fewest; parts <= Math.min(slack * fewest, fewest + 1000); parts++) {
    if (length % parts === 0) return length / parts;
  }
  return Math.ceil(length / fewest);
}
