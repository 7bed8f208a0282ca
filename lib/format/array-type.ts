// How an array is stored, and the names that other programs give to dtypes.

import {
  arrayClassOf,
  blockLengthOf,
  type DType,
  isDType,
  itemSizeOf,
  subByteBitsOf,
} from '../base/dtype.js';
import { CheckpointError } from '../base/error.js';
import { limits } from '../base/options.js';
import { byteSize, formatSpec, type Shape, type TensorSpec } from '../base/shape.js';
import { describe } from '../base/text.js';
import type { ArrayType, Codec, NativeArray, NativeShard } from '../engine/records.js';

/** How an array is stored. By default as one chunk, just as it lies in memory. */
export interface Layout extends TensorSpec, Partial<Omit<Codec, 'width'>> {
  readonly chunkShape?: Shape;
}

export const columnMajor = (shape: Shape): number[] =>
  shape.map((_, axis) => shape.length - 1 - axis);

/** An array's layout in the formats that pack elements of less than a byte. */
export function packedLayout(shape: Shape, dtype: DType): Layout {
  const bits = subByteBitsOf(dtype);
  return bits ? { shape, dtype, packing: { kind: 'bits', bits } } : { shape, dtype };
}

/** The size in such a format. It is a fraction if the last byte is not full. */
export const packedSizeOf = (spec: TensorSpec): number =>
  (byteSize(spec) * (subByteBitsOf(spec.dtype) ?? 8)) / 8;

export function checkSize(spec: TensorSpec): void {
  const lengths = { dtype: spec.dtype, shape: spec.shape.map((length) => Math.max(length, 1)) };
  if (spec.shape.length > limits.rank || byteSize(lengths) > Number.MAX_SAFE_INTEGER) {
    throw new CheckpointError(
      'LIMIT',
      `An array is past the limits of rank ${limits.rank} or 2^53 bytes`,
    );
  }
}

const scaleLastAxis = (shape: Shape, factor: number): Shape =>
  factor === 1 ? shape : shape.with(-1, (shape.at(-1) as number) * factor);

/** A layout with its defaults filled in, as the engine takes it. To the engine, a block is one item. */
export function arrayTypeOf(layout: Layout): ArrayType {
  const { dtype, compression = 'none', check = 'none', headerBytes = 0, order = [] } = layout;
  const shape = scaleLastAxis(layout.shape, 1 / blockLengthOf(dtype));
  const { chunkShape = shape.map((length) => Math.max(length, 1)), strides, packing } = layout;
  checkSize(layout);
  checkSize({ shape: chunkShape, dtype });
  const width = arrayClassOf(dtype).BYTES_PER_ELEMENT;
  const codec = {
    compression,
    check,
    width,
    headerBytes,
    strides,
    packing,
    isBigEndian: layout.isBigEndian === true && width > 1,
    order: order.every((axis, place) => axis === place) ? [] : order,
  };
  return { shape, dtype, chunkShape, itemSize: itemSizeOf(dtype) * blockLengthOf(dtype), codec };
}

export const chunkCountOf = ({ shape, chunkShape }: ArrayType): number =>
  shape.reduce((count, length, axis) => count * Math.ceil(length / chunkShape[axis]), 1);

/** A target of a read, with its boxes in the engine's items. Throws if one would split a block. */
export function inItems(type: ArrayType, target: NativeArray | undefined): NativeArray | undefined {
  const length = Array.isArray(target) ? blockLengthOf(type.dtype) : 1;
  if (length === 1) return target;
  return (target as NativeShard[]).map((shard) => {
    const [start, shape] = [shard.start, shard.shape].map((box) => scaleLastAxis(box, 1 / length));
    if ([...start, ...shape].every(Number.isInteger)) return { ...shard, start, shape };
    const spec = formatSpec({ ...type, shape: scaleLastAxis(type.shape, length) });
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      `The last dimension of ${spec} can be cut only at multiples of ${length}, the length of its blocks`,
    );
  });
}

/** Reading less than this of an array costs as much as reading all of it. */
export function readUnitOf(type: ArrayType): Shape {
  const { compression, check, headerBytes, order, strides } = type.codec;
  const isSeekable = compression === 'none' && check !== 'crc32c' && headerBytes === 0 && !strides;
  const unit = isSeekable && order.length === 0 ? type.shape.map(() => 1) : type.chunkShape;
  return scaleLastAxis(unit, blockLengthOf(type.dtype));
}

const STEMS = { b: 'bool', i: 'int', u: 'uint', f: 'float', c: 'complex' };

/** Parses NumPy's code for a dtype, such as `<f4`. The dtypes that NumPy lacks go by name. */
export function parseNumpyDtype(code: unknown): { dtype: DType; isBigEndian: boolean } | undefined {
  if (isDType(code)) return { dtype: code, isBigEndian: false };
  const match = /^([<>|=]?)([biufc])(\d+)$/.exec(typeof code === 'string' ? code : '');
  if (!match) return undefined;
  const [, order, letter, size] = match;
  const name = `${STEMS[letter as keyof typeof STEMS]}${8 * Number(size)}`;
  const dtype = name === 'bool8' ? 'bool' : name;
  return isDType(dtype) ? { dtype, isBigEndian: order === '>' } : undefined;
}

/** The dtypes that safetensors has. It packs those of less than a byte. */
export const safetensorsDtypes: ReadonlyMap<DType, string> = new Map([
  ['bool', 'BOOL'],
  ['int8', 'I8'],
  ['int16', 'I16'],
  ['int32', 'I32'],
  ['int64', 'I64'],
  ['uint8', 'U8'],
  ['uint16', 'U16'],
  ['uint32', 'U32'],
  ['uint64', 'U64'],
  ['float16', 'F16'],
  ['bfloat16', 'BF16'],
  ['float32', 'F32'],
  ['float64', 'F64'],
  ['complex64', 'C64'],
  ['float4_e2m1fn', 'F4'],
  ['float6_e2m3fn', 'F6_E2M3'],
  ['float6_e3m2fn', 'F6_E3M2'],
  ['float8_e4m3fn', 'F8_E4M3'],
  ['float8_e4m3fnuz', 'F8_E4M3FNUZ'],
  ['float8_e5m2', 'F8_E5M2'],
  ['float8_e5m2fnuz', 'F8_E5M2FNUZ'],
  ['float8_e8m0fnu', 'F8_E8M0'],
]);

export function unknownDtype(name: string, code: unknown): CheckpointError {
  return new CheckpointError(
    'UNSUPPORTED',
    `${describe(name)} has the dtype ${describe(code)}, which is not known; cast it in Python to a common one`,
  );
}
