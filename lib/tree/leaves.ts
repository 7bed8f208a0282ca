// The objects that hold tensors: their classes, their types, and new ones of a type.

import { types } from 'node:util';
import {
  arrayClassOf,
  type DataOf,
  type DType,
  dtypeOfClass,
  isDTypeOrBlock,
  type TypedArray,
  type TypedArrayClass,
  viewAs,
} from '../base/dtype.js';
import { CheckpointError } from '../base/error.js';
import {
  byteSize,
  formatSpec,
  isShape,
  type Shape,
  sameShape,
  type TensorSpec,
} from '../base/shape.js';
import { formatBytes } from '../base/text.js';
import { deviceSupport, ShardedTensor, type ShardLayout, type TensorData } from './sharded.js';
import { type ArrayKind, type LeafType, leafType, type Primitive } from './table.js';
import { hasLostBuffer, Tensor } from './tensor.js';

/** The classes that are saved without being registered. */
export type BuiltInKind = ArrayKind | 'Object' | 'BareObject' | 'Array' | 'Map' | 'Set' | 'Date';

const byteKinds: readonly unknown[] = ['Buffer', 'ArrayBuffer', 'SharedArrayBuffer', 'DataView'];

/** The dtype of each kind of array but Tensor. */
const dtypeOfKind = new Map<unknown, DType>([
  ...Object.entries(dtypeOfClass),
  ...byteKinds.map((kind) => [kind, 'uint8'] as const),
]);

const globalNames = [
  ...Object.keys(dtypeOfClass),
  ...['ArrayBuffer', 'SharedArrayBuffer', 'DataView', 'Object', 'Array', 'Map', 'Set', 'Date'],
] as BuiltInKind[];

const kinds = new Map<unknown, BuiltInKind>([
  [null, 'BareObject'],
  [Tensor.prototype, 'Tensor'],
  [Buffer.prototype, 'Buffer'],
]);
for (const name of globalNames) {
  const type = Reflect.get(globalThis, name);
  if (type !== undefined) kinds.set(type.prototype, name);
}

/** The kind of the objects that have this prototype. A subclass has none: it would lose its class. */
export function builtInKindOf(prototype: object | null): BuiltInKind | undefined {
  return (
    kinds.get(prototype) ??
    (Object.getPrototypeOf(prototype) === ShardedTensor.prototype
      ? 'Tensor'
      : kindInOtherRealm(prototype as object))
  );
}

/** Jest and `node:vm` have classes of their own under the same names. */
function kindInOtherRealm(prototype: object): BuiltInKind | undefined {
  const type = prototype.constructor;
  if (typeof type !== 'function' || type.prototype !== prototype) return undefined;
  const name = globalNames.find((candidate) => candidate === type.name);
  return name && Function.prototype.toString.call(type).endsWith('{ [native code] }')
    ? name
    : undefined;
}

export const isObject = (item: unknown): item is object =>
  typeof item === 'object' && item !== null;

export function isPrimitive(value: unknown): value is Primitive {
  const type = typeof value;
  return value === null || (type !== 'object' && type !== 'function' && type !== 'symbol');
}

export function kindOf(item: unknown): BuiltInKind | undefined {
  return isObject(item) ? builtInKindOf(Object.getPrototypeOf(item)) : undefined;
}

export const isArrayKind = (kind: unknown): kind is ArrayKind =>
  kind === 'Tensor' || dtypeOfKind.has(kind);

/** Whether a leaf of this kind can have that shape and dtype. */
export const kindFits = (kind: ArrayKind, { shape, dtype }: TensorSpec): boolean =>
  kind === 'Tensor' || (shape.length === 1 && dtype === dtypeOfKind.get(kind));

/**
 * Whether a plain object is what `postMessage` and `structuredClone` make of a Tensor: its three fields
 * in their order, without its class. Taken for a container, it would lose its shape and dtype.
 */
export function isClonedTensor(keys: readonly Primitive[], items: readonly unknown[]): boolean {
  if (keys.length !== 3 || keys[0] !== 'shape' || keys[1] !== 'dtype' || keys[2] !== 'data')
    return false;
  const [shape, dtype, data] = items as [unknown, DType, unknown];
  return (
    isShape(shape) &&
    isDTypeOrBlock(dtype) &&
    types.isTypedArray(data) &&
    data[Symbol.toStringTag] === arrayClassOf(dtype).name &&
    data.byteLength === byteSize({ shape, dtype })
  );
}

/** The bytes of a leaf. */
export function contentsOf(kind: ArrayKind, leaf: object): TensorData {
  switch (kind) {
    case 'Tensor':
      return leaf instanceof ShardedTensor ? leaf : (leaf as Tensor).data;
    case 'ArrayBuffer':
    case 'SharedArrayBuffer':
      return new DataView(leaf as ArrayBuffer);
    case 'Float16Array':
      // Older versions of Node-API do not know this class.
      return viewAs('float16', leaf as TypedArray);
    default:
      return leaf as ArrayBufferView;
  }
}

/**
 * Makes a function that gives the type of a leaf, and the same object for leaves that are alike. That
 * throws a plain error, to which the caller adds the path, if the leaf has lost its buffer.
 */
export function leafTyper(): (kind: ArrayKind, leaf: object) => LeafType {
  const byHash = new Map<number, LeafType[]>();
  const find = (kind: ArrayKind, shape: Shape, dtype: DType, sharding?: ShardLayout): LeafType => {
    let hash = 0;
    for (let axis = 0; axis < shape.length; axis++)
      hash = (Math.imul(hash, 0x9e3779b1) + shape[axis]) & 0x3fffffff;
    const alike = byHash.get(hash) ?? [];
    for (const type of alike) {
      const isSame = type.kind === kind && type.dtype === dtype && sameShape(type.shape, shape);
      if (isSame && sameSharding(type.sharding, sharding)) return type;
    }
    byHash.set(hash, alike);
    return alike[alike.push(leafType({ kind, shape, dtype, sharding })) - 1];
  };
  return (kind, leaf) => {
    if (kind !== 'Tensor') {
      const length = (leaf as TypedArray).length ?? (leaf as ArrayBuffer).byteLength;
      if (length === 0 && types.isTypedArray(leaf) && hasLostBuffer(leaf as TypedArray))
        throw new Error('its buffer was transferred or shrunk');
      return find(kind, [length], dtypeOfKind.get(kind) as DType);
    }
    if (leaf instanceof ShardedTensor) return find(kind, leaf.shape, leaf.dtype, leaf.sharding);
    const { shape, dtype, data } = leaf as Tensor;
    const type = find(kind, shape, dtype);
    if (data.byteLength === type.bytes) return type;
    throw new Error(
      `its buffer was transferred or resized, and no longer holds ${formatSpec(type)}`,
    );
  };
}

const sameSharding = (a: ShardLayout | undefined, b: ShardLayout | undefined): boolean =>
  a === b || (a?.key === b?.key && a?.memoryKind === b?.memoryKind);

/** An Allocator makes leaves of one type that are yet to be filled. */
export interface Allocator {
  /** The kind that the leaves have, which may not be the type's. */
  readonly kind: ArrayKind;
  allocate(): object;
  /** A leaf on the host over memory that exists. */
  over(buffer: ArrayBufferLike, offset: number): object;
}

/** SharedMemory says whether new leaves are in shared memory. A function gives that memory. */
export type SharedMemory = boolean | ((bytes: number) => SharedArrayBuffer);

export function newBuffer(bytes: number, shared: SharedMemory): ArrayBufferLike {
  if (typeof shared === 'function') return shared(bytes);
  return shared ? new SharedArrayBuffer(bytes) : new ArrayBuffer(bytes);
}

/**
 * The allocator for a type. With `shared`, each leaf on the host has a SharedArrayBuffer of its
 * own, so that posting one posts no other.
 */
export function allocatorOf(type: LeafType, shared: SharedMemory = false): Allocator {
  const { shape, dtype, bytes, sharding } = type;
  let kind = sharding ? 'Tensor' : type.kind;
  if (kind === 'Float16Array' && !(kind in globalThis)) kind = 'Tensor';
  if (kind === 'ArrayBuffer' && shared) kind = 'SharedArrayBuffer';
  const View: TypedArrayClass =
    kind in dtypeOfClass ? Reflect.get(globalThis, kind) : arrayClassOf(dtype);
  const length = bytes / View.BYTES_PER_ELEMENT;
  const wrap = (view: TypedArray): object =>
    kind === 'Tensor' ? new Tensor(view as DataOf<DType>, shape, dtype) : view;
  const over: Allocator['over'] = (buffer, offset) => {
    if (kind === 'ArrayBuffer' || kind === 'SharedArrayBuffer') return buffer;
    if (kind === 'Buffer') return Buffer.from(buffer, offset, bytes);
    return kind === 'DataView'
      ? new DataView(buffer, offset, bytes)
      : wrap(new View(buffer, offset, length));
  };
  // This is faster than a view of a new buffer.
  const isTypedArray = !shared && (kind === 'Tensor' || kind in dtypeOfClass);
  return {
    kind,
    over,
    allocate() {
      if (sharding) return deviceSupport.get().allocate(type, sharding);
      try {
        return isTypedArray
          ? wrap(new View(length))
          : over(newBuffer(bytes, shared || kind === 'SharedArrayBuffer'), 0);
      } catch (cause) {
        const what = `${formatSpec(type)} (${formatBytes(bytes)})${shared ? ' in shared memory' : ''}`;
        const message = `Cannot allocate ${what}: ${(cause as Error).message}`;
        throw new CheckpointError('LIMIT', message, { cause });
      }
    },
  };
}

/** A Tensor on the host that is yet to be filled. */
export const allocateTensor = ({ shape, dtype }: TensorSpec, isShared = false): Tensor =>
  allocatorOf(leafType({ kind: 'Tensor', shape, dtype }), isShared).allocate() as Tensor;

/**
 * JAX stores a typed PRNG key as its uint32 data and the name of its implementation, such as
 * `threefry2x32`. Here it is an ordinary tensor, and this remembers the name for the way back.
 */
export const keyImplementations = new WeakMap<object, string>();

const KEY_LENGTHS = new Map([
  ['threefry2x32', 2],
  ['rbg', 4],
  ['unsafe_rbg', 4],
]);

/** The type as that of PRNG keys, if JAX can make keys of that implementation from it. */
export function asPrngKeys(type: LeafType, keyImplementation: string | undefined): LeafType {
  const length = type.shape.at(-1) ?? 0;
  const fits =
    keyImplementation !== undefined &&
    type.dtype === 'uint32' &&
    length > 0 &&
    length === (KEY_LENGTHS.get(keyImplementation) ?? length);
  if (!fits && type.keyImplementation === undefined) return type;
  return leafType({ ...type, keyImplementation: fits ? keyImplementation : undefined });
}
