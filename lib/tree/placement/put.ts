import type { DType, dtypeOfClass, TypedArray } from '../../base/dtype.js';
import { callerError, invalidArgument } from '../../base/error.js';
import type { TensorSpec } from '../../base/shape.js';
import type { Tensor } from '../../base/tensor.js';
import { describe } from '../../base/text.js';
import type { MemoryKind } from '../../device/backend.js';
import { memoryKinds } from '../../device/backend.js';
import { Device } from '../../device/device.js';
import { checkFitsInMemory, DeviceTensor, residentBytes } from '../../device/device-tensor.js';
import { Mesh, shardingOn } from '../../device/mesh.js';
import { type AxisSpec, isAxisSpec, Sharding } from '../../device/sharding.js';
import type { Move } from '../../device/transfer.js';
import { transfer } from '../../device/transfer.js';
import { type ArrayLeaf, allocateLeaf } from '../array-leaf.js';
import { codecNamed } from '../classes.js';
import { type FlatTree, flatten } from '../flatten.js';
import { Loans } from '../loans.js';
import { type ArrayNode, formatPath, type Primitive, walk } from '../node.js';
import { unflatten } from '../unflatten.js';

/** A memory kind alone keeps each tensor's sharding. */
type Place = Sharding | Device | MemoryKind;

/**
 * Where tensors go: one place for all; a tree with places at or above its tensors; a function of
 * each tensor; or the arguments of `sharding()` for the default mesh.
 */
export type Placement =
  Place | readonly AxisSpec[] | ((leaf: TensorSpec & { readonly path: string }) => Place) | object;

type Opaque = Date | ((...args: never) => unknown);

/** The tree `T` with its tensors on devices. */
export type OnDevices<T> = T extends Tensor<infer D> | DeviceTensor<infer D>
  ? DeviceTensor<D>
  : T extends TypedArray
    ? DeviceTensor<(typeof dtypeOfClass)[T[typeof Symbol.toStringTag]]>
    : T extends Opaque
      ? T
      : T extends Map<infer K, infer V>
        ? Map<K, OnDevices<V>>
        : { [K in keyof T]: OnDevices<T[K]> };

/** The tree `T` with its tensors on the host. */
export type OnHost<T> =
  T extends DeviceTensor<infer D extends DType>
    ? Tensor<D>
    : T extends Tensor | ArrayBufferView | Opaque
      ? T
      : T extends Map<infer K, infer V>
        ? Map<K, OnHost<V>>
        : { [K in keyof T]: OnHost<T[K]> };

let defaultMesh: Mesh | undefined;

/**
 * Sets the mesh for placements that name none, and returns the one before. It never affects a
 * tensor that exists, or a save.
 */
export function setMesh(mesh: Mesh | undefined): Mesh | undefined {
  if (mesh !== undefined && !(mesh instanceof Mesh))
    throw invalidArgument('The default mesh', 'a Mesh or undefined', mesh);
  const before = defaultMesh;
  defaultMesh = mesh;
  return before;
}

function onDefaultMesh(spec: readonly AxisSpec[]): Sharding {
  if (defaultMesh) return defaultMesh.sharding(...spec);
  throw new Error('no mesh is known for it; pass a sharding, or call setMesh() first');
}

const isMemoryKind = (value: unknown): value is MemoryKind =>
  memoryKinds.includes(value as MemoryKind);
const isPlace = (value: unknown): value is Place =>
  value instanceof Sharding || value instanceof Device || isMemoryKind(value);

function shardingFor(node: ArrayNode, keys: readonly Primitive[], placement: unknown): Sharding {
  if (
    Array.isArray(placement) &&
    placement.every((entry) => isAxisSpec(entry) && !isMemoryKind(entry))
  )
    return onDefaultMesh(placement);
  let place =
    typeof placement === 'function'
      ? placement({ path: formatPath(keys), shape: node.shape, dtype: node.dtype })
      : placement;
  for (const key of keys) {
    if (isPlace(place) || typeof place !== 'object' || place === null) break;
    place = place instanceof Map ? place.get(key) : place[key as string];
  }
  if (isMemoryKind(place)) return (node.sharding ?? onDefaultMesh([])).withMemoryKind(place);
  if (place instanceof Device) return shardingOn(place);
  if (place instanceof Sharding) return place;
  throw new Error(
    `its place must be a sharding, a device or one of ${memoryKinds.join(', ')}, but is ${describe(place)}`,
  );
}

/** Moves the arrays for which `allocate` makes a new leaf, and gives the tree with those in it. */
async function moveTree(
  flat: FlatTree,
  allocate: (node: ArrayNode) => ArrayLeaf | undefined,
): Promise<unknown> {
  const objects = [...flat.objects];
  const moves: Move[] = [];
  try {
    walk(flat.root, (node, keys) => {
      try {
        const contents = node.type === 'array' && flat.contents[node.index];
        if (contents instanceof DeviceTensor) contents.check();
      } catch (error) {
        throw callerError(`Cannot move ${formatPath(keys)}`, error);
      }
      const leaf = node.type === 'array' && allocate(node);
      if (!leaf) return;
      objects[node.index] = leaf.object;
      moves.push({ spec: node, from: flat.contents[node.index], to: leaf.contents });
    });
    await transfer(moves);
  } catch (error) {
    for (const { to } of moves) if (to instanceof DeviceTensor) to.dispose();
    throw error;
  }
  return unflatten(flat, {
    array: ({ index }) => objects[index],
    instance: ({ name, template }, state) => template ?? codecNamed(name)?.restore(state),
  });
}

/**
 * Copies every tensor of a tree to devices, into new tensors. The copies take their place in each
 * device's order at once; host tensors must be left alone until the promise resolves.
 *
 * @example
 * const w = await devicePut(hostTensor, mesh.sharding(null, 'model'));
 * const parked = await devicePut(w, 'disk');
 */
export async function devicePut<T>(tree: T, placement: Placement = []): Promise<OnDevices<T>> {
  const loans = new Loans(false);
  try {
    return (await placeTree(
      flatten(tree, 'Cannot place the tree', false, loans),
      placement,
    )) as OnDevices<T>;
  } finally {
    loans.end();
  }
}

function placeTree(flat: FlatTree, placement: Placement): Promise<unknown> {
  const shardings: Sharding[] = [];
  let bytes = 0;
  walk(flat.root, (node, keys) => {
    if (node.type !== 'array') return;
    try {
      shardings[node.index] = shardingFor(node, keys, placement);
      shardings[node.index].boxes(node.shape);
    } catch (error) {
      throw callerError(`Cannot place ${formatPath(keys)}`, error);
    }
    bytes += residentBytes(node, shardings[node.index]);
  });
  checkFitsInMemory(bytes, 'Cannot place the tree');
  return moveTree(flat, (node) => allocateLeaf('Tensor', node, shardings[node.index]));
}

/** Copies a tree's device tensors to the host, after the work that their devices were given before. */
export async function deviceGet<T>(tree: T): Promise<OnHost<T>> {
  const flat = flatten(tree, 'Cannot get the tree');
  return (await moveTree(
    flat,
    (node) => node.sharding && allocateLeaf('Tensor', node),
  )) as OnHost<T>;
}

/** Disposes of every device tensor in a tree. */
export function dispose(tree: unknown): void {
  for (const contents of flatten(tree, 'Cannot dispose of the tree').contents) {
    if (contents instanceof DeviceTensor) contents.dispose();
  }
}
