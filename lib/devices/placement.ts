// Moves trees between the host, devices and their kinds of memory.

import { traced } from '../base/diagnostics.js';
import type { DType, dtypeOfClass, TypedArray } from '../base/dtype.js';
import { copyBytes } from '../base/dtype.js';
import { CheckpointError, callerError, invalidArgument } from '../base/error.js';
import { aBoolean, aFunction, anInteger, checkArgument, checkOptions } from '../base/options.js';
import type { TensorSpec } from '../base/shape.js';
import { describe } from '../base/text.js';
import { callEngine } from '../engine/engine.js';
import { Forecast } from '../engine/forecast.js';
import { checkFitsInMemory } from '../engine/machine.js';
import { Loans } from '../tree/adapters.js';
import { codecNamed } from '../tree/classes.js';
import { type FlatTree, type FlattenOptions, flatten, unflatten } from '../tree/flatten.js';
import { allocateTensor, contentsOf } from '../tree/leaves.js';
import { type AxisSpec, isAxisSpec, type Move, relayOf, residentBytes } from '../tree/sharded.js';
import { formatPath, type LeafType, type Primitive } from '../tree/table.js';
import type { Tensor } from '../tree/tensor.js';
import { Device, type MemoryKind, memoryKinds } from './device.js';
import { allocateOnDevices, DeviceTensor } from './device-tensor.js';
import { Dispatcher } from './dispatch.js';
import { Mesh, Sharding, shardingOn } from './mesh.js';
import { transfer } from './transfer.js';

/**
 * A sharding, a device, or a memory kind. With a memory kind alone, each tensor keeps its sharding.
 */
type Place = Sharding | Device | MemoryKind;

/**
 * A Placement says where {@link devicePut} puts tensors. It is one of these:
 *
 * - A sharding or a device, for every tensor.
 * - A memory kind, in which each tensor keeps its sharding.
 * - A tree of those, each of which applies to all tensors below it.
 * - A function that is asked about each tensor.
 * - The arguments of `mesh.sharding()` as an array, such as `[null, 'model']`, for the mesh that
 *   was given to {@link setMesh}. With no placement at all, tensors are replicated on that mesh.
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
 *
 * @example
 * const before = setMesh(new Mesh(cpuDevices(2), { data: 2 }));
 * (await devicePut(new Float32Array(8), ['data'])).shards.length; // => 2
 * setMesh(before);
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

function shardingFor(type: LeafType, keys: readonly Primitive[], placement: unknown): Sharding {
  if (
    Array.isArray(placement) &&
    placement.every((entry) => isAxisSpec(entry) && !isMemoryKind(entry))
  )
    return onDefaultMesh(placement);
  let place =
    typeof placement === 'function'
      ? placement({ path: formatPath(keys), shape: type.shape, dtype: type.dtype })
      : placement;
  for (const key of keys) {
    if (isPlace(place) || typeof place !== 'object' || place === null) break;
    place = place instanceof Map ? place.get(key) : place[key as string];
  }
  if (isMemoryKind(place))
    return ((type.sharding as Sharding) ?? onDefaultMesh([])).withMemoryKind(place);
  if (place instanceof Device) return shardingOn(place);
  if (place instanceof Sharding) return place;
  throw new Error(
    `its place must be a sharding, a device or one of ${memoryKinds.join(', ')}, but is ${describe(place)}`,
  );
}

const sum = (sizes: readonly number[]): number => sizes.reduce((a, b) => a + b, 0);

/**
 * Moves the arrays for which `allocate` makes a new leaf, and gives the tree with those in it. `sizes`
 * has the memory that each array's new leaf takes.
 */
async function moveTree(
  { tree, contents, ...flat }: FlatTree,
  sizes: readonly number[],
  allocate: (type: LeafType, nth: number) => Tensor | DeviceTensor | undefined,
): Promise<unknown> {
  const objects = [...flat.objects];
  const moves: Move[] = [];
  let blocks = false;
  const forecast = new Forecast(sum(sizes));
  try {
    for (const [i, row] of tree.arrays.entries()) {
      const [spec, from] = [tree.leafAt(row), contents[i]];
      try {
        if (from instanceof DeviceTensor) from.check();
      } catch (error) {
        throw callerError(`Cannot move ${tree.pathOf(row)}`, error);
      }
      forecast.beforeAllocating(sizes[i]);
      const leaf = allocate(spec, i);
      if (!leaf) continue;
      objects[i] = leaf;
      const to = contentsOf('Tensor', leaf);
      // A wait for a dispatched function could be long, and one for a relay would never end.
      const copiesFirst = ArrayBuffer.isView(from) && (Dispatcher.isAnyBusy() || relayOf(to));
      const copy = copiesFirst ? allocateTensor(spec).data : undefined;
      if (copy) copyBytes(from as ArrayBufferView, copy);
      else blocks ||= ArrayBuffer.isView(from);
      moves.push({ spec, from: copy ?? from, to });
    }
    forecast.end();
    await transfer(moves, blocks);
  } catch (error) {
    forecast.end();
    for (const { to } of moves) if (to instanceof DeviceTensor) to.dispose();
    throw error;
  }
  return unflatten(tree, {
    array: (row) => objects[tree.indices[row]],
    instance: ({ name, template }, state) => template ?? codecNamed(name)?.restore(state),
  });
}

/**
 * Copies every tensor of a tree to devices, into new tensors. The copies take their place in each
 * device's order at once, and host tensors may change as soon as this returns.
 *
 * @throws `INVALID_ARGUMENT` The placement names no mesh and {@link setMesh} has set none, or a
 *   tensor has been disposed.
 * @throws `LIMIT` A device is out of memory.
 * @example
 * const mesh = new Mesh(cpuDevices(4), { data: 2, model: 2 });
 * const kernel = tensor(new Float32Array(16), { shape: [4, 4] });
 * const { w } = await devicePut({ w: kernel }, mesh.sharding(null, 'model'));
 * w.shards[0].shape; // => [4, 2]
 * (await devicePut(w, 'disk')).memoryKind; // => 'disk'
 */
export function devicePut<T>(tree: T, placement: Placement = []): Promise<OnDevices<T>> {
  return traced(async () => {
    const loans = new Loans(false);
    try {
      return (await placeTree(
        flatten(tree, 'Cannot place the tree', { loans }),
        placement,
      )) as OnDevices<T>;
    } finally {
      loans.end();
    }
  });
}

function placeTree(flat: FlatTree, placement: Placement): Promise<unknown> {
  const { tree } = flat;
  const sizes: number[] = [];
  const shardings = tree.arrays.map((row) => {
    const type = tree.leafAt(row);
    try {
      const sharding = shardingFor(type, tree.keysOf(row), placement);
      sharding.boxes(type.shape); // This checks that the two fit.
      sizes.push(residentBytes(type, sharding));
      return sharding;
    } catch (error) {
      throw callerError(`Cannot place ${tree.pathOf(row)}`, error);
    }
  });
  checkFitsInMemory(sum(sizes), 'Cannot place the tree');
  return moveTree(flat, sizes, (type, nth) => allocateOnDevices(type, shardings[nth]));
}

/**
 * Copies a tree's device tensors to the host, after the work that their devices were given before.
 *
 * @throws `INVALID_ARGUMENT` A tensor has been disposed.
 * @throws `UNSUPPORTED` Other processes hold parts of a tensor.
 * @example
 * const [device] = cpuDevices(1);
 * const state = await devicePut({ w: Float32Array.of(1, 2) }, device);
 * (await deviceGet(state)).w.data; // => Float32Array.of(1, 2)
 */
export function deviceGet<T>(tree: T): Promise<OnHost<T>> {
  return traced(async () => {
    const flat = flatten(tree, 'Cannot get the tree');
    const types = flat.tree.arrays.map((row) => flat.tree.leafAt(row));
    const sizes = types.map(({ sharding, bytes }) => (sharding ? bytes : 0));
    const moved = await moveTree(flat, sizes, (type) => type.sharding && allocateTensor(type));
    return moved as OnHost<T>;
  });
}

/**
 * Frees every device tensor in a tree, and unmaps every tensor that `mmap` has mapped.
 *
 * @example
 * const [device] = cpuDevices(1);
 * const state = await devicePut({ w: new Float32Array(4) }, device);
 * dispose(state);
 * state.w.disposed; // => true
 */
export function dispose(tree: unknown): void {
  const buffers: ArrayBufferLike[] = [];
  const takeView: FlattenOptions['takeView'] = (leaf, kind) => {
    const view = kind === 'Tensor' ? (leaf as Tensor).data : leaf;
    buffers.push(ArrayBuffer.isView(view) ? view.buffer : (view as ArrayBufferLike));
  };
  for (const contents of flatten(tree, 'Cannot dispose of the tree', { takeView }).contents) {
    if (contents instanceof DeviceTensor) contents.dispose();
  }
  if (buffers.length > 0) callEngine('', (addon) => addon.mapping.unmap(buffers));
}

/** These are the options of {@link walkOffloaded}. */
export interface WalkOptions {
  /** How many paths are brought in ahead of the one being visited. By default 1. */
  readonly prefetch?: number;
  /** Whether changes are written back to the offloaded tensors. By default they are. */
  readonly writeBack?: boolean;
}

type LeafOf<T, Depth extends unknown[] = []> = T extends DeviceTensor
  ? T
  : Depth['length'] extends 8
    ? DeviceTensor
    : T extends Iterable<infer Item> & object
      ? LeafOf<Item, [...Depth, 0]>
      : T extends object
        ? LeafOf<T[keyof T], [...Depth, 0]>
        : never;

/** An array with a `DeviceTensor` for each tree, of that tree's dtype if it is known. */
type Leaves<Trees> = {
  -readonly [I in keyof Trees]: [LeafOf<Trees[I]>] extends [never]
    ? DeviceTensor
    : LeafOf<Trees[I]>;
};

/** The tensors of each tree, by path. */
function zip(trees: readonly unknown[]): [path: string, leaves: DeviceTensor[]][] {
  const byPath = new Map<string, DeviceTensor[]>();
  const parked = new Set<DeviceTensor>();
  for (const tree of trees) {
    const { tree: table, objects } = flatten(tree, 'Cannot walk the tree');
    for (const [i, leaf] of objects.entries()) {
      const path = table.pathOf(table.arrays[i]);
      if (!(leaf instanceof DeviceTensor))
        throw invalidArgument(`The leaf ${path}`, 'on devices', leaf);
      leaf.check();
      // Its second copy would be fetched before the first is written back.
      if (parked.has(leaf))
        throw new CheckpointError(
          'INVALID_ARGUMENT',
          `The offloaded tensor at ${path} is in the trees twice`,
        );
      if (leaf.memoryKind !== 'device') parked.add(leaf);
      byPath.set(path, [...(byPath.get(path) ?? []), leaf]);
    }
  }
  const lonely = [...byPath].find(([, leaves]) => leaves.length < trees.length);
  if (lonely)
    throw new CheckpointError(
      'MISMATCH',
      `Cannot walk the trees: not all have a tensor at ${lonely[0]}`,
    );
  return [...byPath];
}

/** The tensors of one path, with copies in device memory of those that are parked elsewhere. */
class Fetched {
  readonly leaves: DeviceTensor[] = [];
  readonly arrived: Promise<void>;
  readonly #moves: (Move & { readonly to: DeviceTensor })[] = [];

  constructor(parked: readonly DeviceTensor[]) {
    this.arrived = this.#fetch(parked);
    this.arrived.catch(() => {}); // Awaited when its turn comes, unless the walk has failed by then.
  }

  writeBack(): Promise<void> {
    return transfer(this.#moves.map(({ spec, from, to }) => ({ spec, from: to, to: from })));
  }

  dispose(): void {
    for (const { to } of this.#moves) to.dispose();
  }

  async #fetch(parked: readonly DeviceTensor[]): Promise<void> {
    for (const from of parked) {
      const to =
        from.memoryKind === 'device'
          ? from
          : allocateOnDevices(from, from.sharding.withMemoryKind('device'));
      this.leaves.push(to);
      if (to !== from) this.#moves.push({ spec: from, from, to });
    }
    await transfer(this.#moves);
  }
}

/**
 * Walks trees of one structure together, path by path, so that only a few of their offloaded
 * tensors are in device memory at a time. `visit` gets each tree's tensor in device memory, where
 * it stays until `visit` has ended.
 *
 * Meanwhile the next path is brought in, and the one before is written back. Those copies overlap
 * with what `visit` computes on the calling thread, but take turns with its `runOn` calls.
 *
 * @throws `MISMATCH` The trees do not all have tensors at the same paths.
 * @example
 * const onDisk = new Mesh(cpuDevices(1), { data: 1 }).sharding().withMemoryKind('disk');
 * const moments = await devicePut({ a: new Float32Array(2), b: new Float32Array(2) }, onDisk);
 * await walkOffloaded([moments], ([moment]) => moment.shards[0].data.fill(1));
 * (await deviceGet(moments)).b.data; // => Float32Array.of(1, 1)
 */
export function walkOffloaded<const Trees extends readonly unknown[]>(
  trees: Trees,
  visit: (leaves: Leaves<Trees>, path: string) => unknown,
  options: WalkOptions = {},
): Promise<void> {
  return traced(async () => {
    checkArgument('The trees of walkOffloaded()', trees, ['an array of trees', Array.isArray]);
    checkArgument('The visitor of walkOffloaded()', visit, aFunction);
    checkOptions('walkOffloaded()', options, { prefetch: anInteger(0), writeBack: aBoolean });
    const { prefetch = 1, writeBack = true } = options;
    const entries = zip(trees);
    const ahead: Fetched[] = [];
    let written: Promise<void> = Promise.resolve();
    try {
      for (const [i, [path]] of entries.entries()) {
        for (const [, parked] of entries.slice(i + ahead.length, i + prefetch + 1))
          ahead.push(new Fetched(parked));
        await ahead[0].arrived;
        await visit([...ahead[0].leaves] as Leaves<Trees>, path);
        await written;
        if (writeBack) written = ahead[0].writeBack();
        written.catch(() => {}); // Awaited in the next round, or below.
        ahead.shift()?.dispose();
      }
    } finally {
      for (const fetched of ahead) fetched.dispose();
      await Promise.allSettled([written, ...ahead.map(({ arrived }) => arrived)]);
    }
    await written;
  });
}
