// What trees and checkpoints know of tensors on devices. lib/devices implements it.

import type { DType } from '../base/dtype.js';
import { groupBy } from '../base/group.js';
import { Plugin } from '../base/plugin.js';
import { type Box, byteSize, type Shape, type TensorSpec } from '../base/shape.js';
import type { Held, NativeArray, NativeShard, ReplicaPolicy } from '../engine/records.js';

/** An AxisSpec names the mesh axes that cut one dimension. Of several, the first changes slowest. */
export type AxisSpec = string | readonly string[] | null;

export function isAxisSpec(value: unknown): value is AxisSpec {
  return (
    value === null ||
    typeof value === 'string' ||
    (Array.isArray(value) && [...value].every((axis) => typeof axis === 'string'))
  );
}

/** A sharding as a checkpoint records it, without the devices. */
export interface ShardingInfo {
  /** The size of each axis of the mesh. */
  readonly axes: Readonly<Record<string, number>>;
  /** The mesh axes that cut each dimension. */
  readonly spec: readonly AxisSpec[];
}

/** A MeshDevice is the part of a `Device` that a checkpoint goes by. */
export interface MeshDevice {
  readonly id: string;
  readonly platform: string;
  readonly ordinal: number;
  readonly rank?: number;
  readonly isRemote?: boolean;
}

/** A ShardLayout is the part of a `Sharding` that a checkpoint goes by. That class explains it. */
export interface ShardLayout {
  readonly mesh: { readonly devices: readonly MeshDevice[] };
  readonly backend: { readonly name: string; readonly relay?: Relay };
  readonly memoryKind: string;
  readonly key: string;
  readonly info: ShardingInfo;
  readonly isInCluster: boolean;
  readonly isAddressable: boolean;
  readonly replicaCount: number;
  slotsOfReplica(replica: number): number[];
  partsOf(dimension: number): number;
  boxes(shape: Shape): readonly Box[];
}

/** A Memory is one device's part of a tensor. */
export interface Memory {
  /** The engine's handle, if the engine can reach the memory. */
  readonly handle?: Held<'memory'>;
  /** The place of its bytes, if another tensor could have the same ones. */
  readonly range?: { readonly buffer: object; readonly offset: number; readonly size: number };
  /** Throws if it is known that the memory cannot be used so. */
  check?(use: 'read' | 'write'): void;
  /** Work that was already given goes on. With `revoke`, views of the memory stop working. */
  free(revoke: boolean): void;
}

export interface MemoryShard extends Box {
  readonly memory: Memory;
}

/** A ShardedTensor is the part of a `DeviceTensor` that a checkpoint goes by. That class explains it. */
export abstract class ShardedTensor implements TensorSpec {
  abstract readonly shape: Shape;
  abstract readonly dtype: DType;
  /** @internal */
  abstract readonly sharding: ShardLayout;
  abstract dispose(): void;
  /** @internal */
  abstract check(use?: 'read' | 'write'): void;
  /** @internal */
  abstract nativeShards(): NativeShard[];
  /** @internal */
  abstract memoryShards(): MemoryShard[];
  /** @internal */
  abstract existingViews(): ArrayBufferView[];
}

/** DeviceTypes gives public signatures the devices' own classes. lib/devices merges those in. */
export interface DeviceTypes<D extends DType = DType> {
  readonly dtype: D;
}

/** The class `DeviceTensor`, under the name by which the core knows it. */
export type TensorOnDevices<D extends DType = DType> =
  DeviceTypes<D> extends { readonly tensor: infer T } ? T : never;

export type PlaceOnDevices = DeviceTypes extends { readonly place: infer P } ? P : never;

/** A tensor's bytes: in a view that the addon takes, or on devices. */
export type TensorData = ArrayBufferView | ShardedTensor;

/** A Move is one tensor's bytes, to be copied. At least one side is on devices. */
export interface Move {
  readonly spec: TensorSpec;
  readonly from: TensorData;
  /** A target on the host is one that the user does not have yet, and so cannot transfer meanwhile. */
  readonly to: TensorData;
}

/** A Relay carries bytes between the host and devices that only JavaScript can reach. */
export interface Relay {
  /** Makes a function for one plan. That gives, for each tensor in turn, the slots that a save reads. */
  slotChooser(policy: ReplicaPolicy): (tensor: TensorSpec, sharding: ShardLayout) => number[];
  /** Submits copies to the host before it returns. `onLoss` must end all use of their views. */
  read(memories: readonly Memory[], onLoss: () => void): Readback;
  /** The bytes may change once the promise has resolved. */
  write(parts: readonly PartWrite[]): Promise<void>;
  /** Carries out moves that each have at least one side on this relay's devices. */
  transfer(moves: readonly Move[]): Promise<void>;
}

/** A PartWrite has bytes for a part of a shard. Unless they end with the shard, they end at a multiple of 4. */
interface PartWrite {
  readonly memory: Memory;
  readonly offset: number;
  readonly bytes: Uint8Array;
}

export interface Readback {
  /** A view for each memory. */
  readonly views: Promise<Uint8Array[]>;
  /** Gives the buffers back. Call it once, whether or not the views have arrived. */
  release(): void;
}

/** Joins the readbacks of several readers, each for its own memories. */
export function readEach<Item, Reader>(
  items: readonly Item[],
  readerOf: (item: Item) => Reader,
  read: (reader: Reader, own: Item[]) => Readback,
): Readback {
  const groups = groupBy(items, readerOf);
  const parts: Readback[] = [];
  const release = (): void => {
    for (const part of parts) part.release();
  };
  try {
    for (const [reader, own] of groups) parts.push(read(reader, own));
  } catch (error) {
    release();
    throw error;
  }
  const views = Promise.all(parts.map((part) => part.views)).then((lists) => {
    const rests = new Map([...groups.keys()].map((reader, i) => [reader, lists[i].values()]));
    return items.map((item) => rests.get(readerOf(item))?.next().value as Uint8Array);
  });
  views.catch(() => {}); // The readback may be released before anyone has asked.
  return { views, release };
}

/** DeviceSupport is what devices do for trees and checkpoints. */
interface DeviceSupport {
  isInUse(): boolean;
  /** The layout that a sharding or a device stands for. Nothing for any other value. */
  layoutOf(place: unknown): ShardLayout | undefined;
  allocate(spec: TensorSpec, sharding: ShardLayout): ShardedTensor;
  transfer(moves: readonly Move[]): Promise<void>;
  warnThatPinningWasRefused(): void;
}

export const deviceSupport = new Plugin<DeviceSupport>();

/** The relay that carries the bytes, if the engine cannot reach them. */
export function relayOf(contents: TensorData | undefined): Relay | undefined {
  return contents instanceof ShardedTensor ? contents.sharding.backend.relay : undefined;
}

export function toNativeArray(contents: TensorData): NativeArray {
  return contents instanceof ShardedTensor ? contents.nativeShards() : contents;
}

/** The shards that the engine writes to. A view is one shard. */
export const targetShardsOf = (contents: TensorData, spec: TensorSpec): NativeShard[] =>
  contents instanceof ShardedTensor ? contents.nativeShards() : [wholeShardOf(spec, contents)];

export function wholeShardOf({ shape }: TensorSpec, memory: NativeShard['memory']): NativeShard {
  return { start: shape.map(() => 0), shape, memory };
}

/** The bytes of this process's main memory that a tensor takes with all its replicas. */
export function residentBytes(spec: TensorSpec, sharding: ShardLayout | undefined): number {
  if (sharding === undefined) return byteSize(spec);
  if (!sharding.isAddressable) return 0;
  const { devices } = sharding.mesh;
  const share = devices.filter(({ isRemote }) => !isRemote).length / devices.length;
  return byteSize(spec) * sharding.replicaCount * share;
}

const awaitingRestore = new Set<unknown>();

export const isAwaitingRestore = (tensor: ShardedTensor): boolean => awaitingRestore.has(tensor);

/** Refuses work on the device tensors among `leaves`, until the result is called. */
export function reserveForRestore(leaves: readonly unknown[]): () => void {
  const reserved = leaves.filter(
    (leaf) => leaf instanceof ShardedTensor && !awaitingRestore.has(leaf),
  );
  for (const leaf of reserved) awaitingRestore.add(leaf);
  return () => {
    for (const leaf of reserved.splice(0)) awaitingRestore.delete(leaf);
  };
}
