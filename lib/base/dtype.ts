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
} as const;

/** An element type, by its name in Zarr. */
export type DType = keyof typeof DTYPES;

/**
 * The typed array that holds a dtype. Floats that JavaScript lacks are held as their raw bits, and
 * complex numbers as pairs of a real and an imaginary part.
 */
export type DataOf<D extends DType> = (typeof DTYPES)[D]['array']['prototype'];

export type TypedArray = DataOf<DType> | Uint8ClampedArray;

export const dtypeNames = Object.keys(DTYPES) as readonly DType[];

export function isDType(name: unknown): name is DType {
  return typeof name === 'string' && Object.hasOwn(DTYPES, name);
}

export interface TypedArrayClass {
  new (length: number): TypedArray;
  new (buffer: ArrayBufferLike, byteOffset: number, length: number): TypedArray;
  readonly name: string;
  readonly BYTES_PER_ELEMENT: number;
}

export function arrayClassOf(dtype: DType): TypedArrayClass {
  return DTYPES[dtype].array;
}

/** How many entries of the typed array make up one element. */
export function partsOf(dtype: DType): number {
  return 'complex' in DTYPES[dtype] ? 2 : 1;
}

export function itemSizeOf(dtype: DType): number {
  return DTYPES[dtype].array.BYTES_PER_ELEMENT * partsOf(dtype);
}

/** Why a cast is refused, if it is. */
export function castProblem(from: DType, to: DType): string | undefined {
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
