import { arrayClassOf, type DType, isDType, itemSizeOf } from '../../base/dtype.js';
import { CheckpointError } from '../../base/error.js';
import { limits } from '../../base/limits.js';
import { byteSize, elementCount, isShape, type Shape, type TensorSpec } from '../../base/shape.js';
import { describe } from '../../base/text.js';
import { malformed, parseJson } from '../json.js';

/** How another program stored an array's chunks. native/codec/foreign_codec.h explains the fields. */
export interface ForeignCodec {
  readonly compression: 'none' | 'zstd' | 'deflate';
  readonly hasCrc32: boolean;
  readonly headerBytes: number;
  readonly swapWidth: number;
  readonly order: readonly number[];
}

/** How an array is cut and encoded. */
export interface ArrayType extends TensorSpec {
  readonly chunkShape: Shape;
  readonly itemSize: number;
  /** The element size by which blosc shuffles, or 0 without blosc. */
  readonly shuffleWidth: number;
  /** Set if another program wrote it. */
  readonly foreign?: ForeignCodec;
  /** The array's zarr.json, which says all of this. */
  readonly document: string;
}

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
): ArrayType {
  const itemSize = itemSizeOf(dtype);
  const chunkShape = chooseChunkShape(shape, itemSize, hints);
  const blosc = compress && byteSize({ shape, dtype }) >= MIN_COMPRESSED_BYTES;
  const shuffleWidth = blosc ? arrayClassOf(dtype).BYTES_PER_ELEMENT : 0;
  const bloscCodec = {
    name: 'blosc',
    configuration: {
      cname: 'zstd',
      clevel: 1,
      shuffle: 'shuffle',
      typesize: shuffleWidth,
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
  return { shape, dtype, chunkShape, itemSize, shuffleWidth, document };
}

function zeroOf(dtype: DType): unknown {
  if (dtype === 'bool') return false;
  return dtype.startsWith('complex') ? [0, 0] : 0;
}

/** Whole trailing axes and part of one more, so that every chunk is one range of the array or shard. */
function chooseChunkShape(
  shape: Shape,
  itemSize: number,
  { shardShape = shape, maxBytes = limits.chunkBytes }: ChunkHints,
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

export function chunkCountOf({ shape, chunkShape }: ArrayType): number {
  return elementCount(shape.map((length, axis) => Math.ceil(length / chunkShape[axis])));
}

interface Named {
  readonly name?: unknown;
  readonly configuration?: Readonly<Record<string, unknown>>;
}

/** Reads a zarr.json from a file that may be hostile. */
export function parseArrayType(document: string): ArrayType {
  const json = parseJson('zarr.json', document);
  const { shape, data_type: dtype, codecs } = json;
  const grid = json.chunk_grid as Named | undefined;
  const chunkShape = grid?.configuration?.chunk_shape;
  if (
    !isShape(shape) ||
    !isShape(chunkShape) ||
    shape.length !== chunkShape.length ||
    chunkShape.includes(0)
  ) {
    throw malformed('zarr.json', 'its shape or chunk shape is invalid');
  }
  if (!isDType(dtype))
    throw new CheckpointError('UNSUPPORTED', `The dtype ${describe(dtype)} is not known`);
  const chain = Array.isArray(codecs) ? (codecs as (Named | null)[]) : [];
  const names = chain
    .map((codec) => (typeof codec?.name === 'string' ? codec.name : '?'))
    .join(', ');
  if (
    json.zarr_format !== 3 ||
    grid?.name !== 'regular' ||
    (names !== 'bytes, crc32c' && names !== 'bytes, blosc, crc32c') ||
    chain[0]?.configuration?.endian !== 'little'
  ) {
    throw new CheckpointError(
      'UNSUPPORTED',
      `An array has a layout that tensorkeep does not write (codecs: ${names})`,
    );
  }
  if (
    shape.length > limits.rank ||
    byteSize({ shape: chunkShape, dtype }) > limits.chunkBytes ||
    byteSize({ shape, dtype }) > Number.MAX_SAFE_INTEGER
  ) {
    throw new CheckpointError(
      'LIMIT',
      `An array is past the limits of rank ${limits.rank}, ${limits.chunkBytes} bytes a chunk, or 2^53 bytes`,
    );
  }
  const shuffleWidth = chain.length === 3 ? arrayClassOf(dtype).BYTES_PER_ELEMENT : 0;
  return { shape, dtype, chunkShape, itemSize: itemSizeOf(dtype), shuffleWidth, document };
}
