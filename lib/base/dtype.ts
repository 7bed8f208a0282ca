// Every entry point's types lead here, and TypeScript no longer finds those of Node by itself.
/// <reference types="node" preserve="true" />
/// <reference lib="esnext.disposable" preserve="true" />

const DTYPES = {
  bool: { array: Uint8Array },
  int8: { array: Int8Array },
  int16: { array: Int16Array },
  int32: { array: Int32Array },
  int64: { array: BigInt64Array },
  uint8: { array: Uint8Array },
  uint16: { array: Uint16Array },
  uint32: { array: Uint32Array },
  uint64: { array: BigUint64Array },
  float16: { array: Uint16Array },
  bfloat16: { array: Uint16Array },
  float32: { array: Float32Array },
  float64: { array: Float64Array },
  complex64: { array: Float32Array, complex: true },
  complex128: { array: Float64Array, complex: true },
  float8_e4m3fn: { array: Uint8Array },
  float8_e5m2: { array: Uint8Array },
  float8_e3m4: { array: Uint8Array },
  float8_e4m3: { array: Uint8Array },
  float8_e4m3fnuz: { array: Uint8Array },
  float8_e4m3b11fnuz: { array: Uint8Array },
  float8_e5m2fnuz: { array: Uint8Array },
  float8_e8m0fnu: { array: Uint8Array },
  float6_e2m3fn: { array: Uint8Array, bits: 6 },
  float6_e3m2fn: { array: Uint8Array, bits: 6 },
  float4_e2m1fn: { array: Uint8Array, bits: 4 },
  int4: { array: Uint8Array, bits: 4 },
  uint4: { array: Uint8Array, bits: 4 },
  int2: { array: Uint8Array, bits: 2 },
  uint2: { array: Uint8Array, bits: 2 },
} as const;

/**
 * A Block is the unit of GGUF's quantized dtypes: `bytes` hold `length` elements of the last axis
 * and their scales.
 */
interface Block {
  readonly length: number;
  readonly bytes: number;
  /** Set if native/codec/ggml_blocks.cc cannot give its values. */
  readonly isOpaque?: true;
}

const BLOCKS = {
  q4_0: { length: 32, bytes: 18 },
  q4_1: { length: 32, bytes: 20 },
  q5_0: { length: 32, bytes: 22 },
  q5_1: { length: 32, bytes: 24 },
  q8_0: { length: 32, bytes: 34 },
  q2_k: { length: 256, bytes: 84 },
  q3_k: { length: 256, bytes: 110 },
  q4_k: { length: 256, bytes: 144 },
  q5_k: { length: 256, bytes: 176 },
  q6_k: { length: 256, bytes: 210 },
  q8_k: { length: 256, bytes: 292 },
  tq1_0: { length: 256, bytes: 54 },
  tq2_0: { length: 256, bytes: 66 },
  mxfp4: { length: 32, bytes: 17 },
  nvfp4: { length: 64, bytes: 36 },
  q1_0: { length: 128, bytes: 18 },
  q2_0: { length: 64, bytes: 18 },
  iq4_nl: { length: 32, bytes: 18 },
  iq4_xs: { length: 256, bytes: 136 },
  iq1_s: { length: 256, bytes: 50, isOpaque: true },
  iq1_m: { length: 256, bytes: 56, isOpaque: true },
  iq2_xxs: { length: 256, bytes: 66, isOpaque: true },
  iq2_xs: { length: 256, bytes: 74, isOpaque: true },
  iq2_s: { length: 256, bytes: 82, isOpaque: true },
  iq3_xxs: { length: 256, bytes: 98, isOpaque: true },
  iq3_s: { length: 256, bytes: 110, isOpaque: true },
} as const satisfies Record<string, Block>;

type ElementDType = keyof typeof DTYPES;
export type BlockDType = keyof typeof BLOCKS;

/**
 * A [dtype](docs/dtypes.md) is an element type, by its name in Zarr, or a kind of block, by its
 * name in GGUF in lower case.
 */
export type DType = ElementDType | BlockDType;

/**
 * The typed array that holds a dtype. Numbers that JavaScript lacks are held as their raw bits, those
 * of less than a byte in the low bits of one. Complex numbers are pairs of a real and an imaginary
 * part, and blocks are their bytes.
 */
export type DataOf<D extends DType> = (typeof DTYPES &
  Record<BlockDType, typeof DTYPES.uint8>)[D]['array']['prototype'];

/** Any typed array that can hold a tensor's data. */
export type TypedArray = DataOf<DType> | Uint8ClampedArray;

/** The dtypes that can be saved, cast to and put on devices: all but blocks. */
export const dtypeNames = Object.keys(DTYPES) as readonly DType[];

export const blockDTypeNames = Object.keys(BLOCKS) as readonly BlockDType[];

/** Whether it is one of `dtypeNames`. */
export function isDType(name: unknown): name is DType {
  return typeof name === 'string' && Object.hasOwn(DTYPES, name);
}

const blocks: ReadonlyMap<unknown, Block> = new Map(Object.entries(BLOCKS));

export const blockOf = (dtype: unknown): Block | undefined => blocks.get(dtype);

/** How many elements of the last axis are stored together: 1 unless the dtype is one of blocks. */
export const blockLengthOf = (dtype: DType): number => blockOf(dtype)?.length ?? 1;

export const isDTypeOrBlock = (name: unknown): name is DType => isDType(name) || blocks.has(name);

export interface TypedArrayClass {
  new (length: number): TypedArray;
  new (buffer: ArrayBufferLike, byteOffset?: number, length?: number): TypedArray;
  readonly name: string;
  readonly BYTES_PER_ELEMENT: number;
}

interface Traits {
  readonly array: TypedArrayClass;
  readonly complex?: true;
  readonly bits?: number;
}

const traitsOf = (dtype: DType): Traits => DTYPES[dtype as ElementDType] ?? DTYPES.uint8;

export function arrayClassOf(dtype: DType): TypedArrayClass {
  return traitsOf(dtype).array;
}

/** A view's bytes in the typed array of a dtype. They must be aligned for that. */
export function viewAs(
  dtype: DType,
  { buffer, byteOffset, byteLength }: ArrayBufferView,
): TypedArray {
  const ArrayClass = arrayClassOf(dtype);
  return new ArrayClass(buffer, byteOffset, byteLength / ArrayClass.BYTES_PER_ELEMENT);
}

/** How many numbers make up one element. */
export function partsOf(dtype: DType): number {
  return traitsOf(dtype).complex ? 2 : 1;
}

/** The bytes of memory for one element. For a block that is a fraction, which a double holds exactly. */
export function itemSizeOf(dtype: DType): number {
  const block = blockOf(dtype);
  return block
    ? block.bytes / block.length
    : arrayClassOf(dtype).BYTES_PER_ELEMENT * partsOf(dtype);
}

/** The number of bits of a dtype that is smaller than a byte. Some formats pack such elements. */
export function subByteBitsOf(dtype: DType): number | undefined {
  return traitsOf(dtype).bits;
}

/** Why a cast is refused, if it is. */
export function castProblem(from: DType, to: DType): string | undefined {
  if (from === to) return undefined;
  if (blockOf(to)) return `${from} cannot be cast to ${to}, since tensorkeep does not quantize`;
  if (blockOf(from)?.isOpaque)
    return `${from} cannot be cast: only its stored bytes are read, and not their values`;
  return partsOf(from) === partsOf(to)
    ? undefined
    : `${from} cannot be cast to ${to}, since only one of them is complex`;
}

/** The dtype that each class of typed array has when nothing else is said. */
export const dtypeOfClass = {
  Int8Array: 'int8',
  Int16Array: 'int16',
  Int32Array: 'int32',
  BigInt64Array: 'int64',
  Uint8Array: 'uint8',
  Uint8ClampedArray: 'uint8',
  Uint16Array: 'uint16',
  Uint32Array: 'uint32',
  BigUint64Array: 'uint64',
  Float16Array: 'float16',
  Float32Array: 'float32',
  Float64Array: 'float64',
} as const satisfies Record<string, DType>;

export type TypedArrayName = keyof typeof dtypeOfClass;

/** A DataView throws where a typed array is merely empty. */
export function byteLengthOf(view: ArrayBufferView): number {
  try {
    return view.byteLength;
  } catch {
    return 0;
  }
}

/** A view's bytes in slices, since a Uint8Array ends at 4 GiB in Node 20. */
export function slicesOf({ buffer, byteOffset, byteLength }: ArrayBufferView): Uint8Array[] {
  const slice = 2 ** 30;
  const slices: Uint8Array[] = [];
  for (let at = 0; at < byteLength; at += slice)
    slices.push(new Uint8Array(buffer, byteOffset + at, Math.min(slice, byteLength - at)));
  return slices;
}

/** Copies between views of one size. */
export function copyBytes(from: ArrayBufferView, to: ArrayBufferView): void {
  const [sources, targets] = [slicesOf(from), slicesOf(to)];
  for (let i = 0; i < sources.length; i++) targets[i].set(sources[i]);
}

export function sameBytes(a: ArrayBufferView, b: ArrayBufferView): boolean {
  const others = slicesOf(b);
  return (
    a.byteLength === b.byteLength &&
    slicesOf(a).every((slice, i) => Buffer.compare(slice, others[i]) === 0)
  );
}
