// What a save works out once for each structure: chunks, names, and the files that describe them.

import { isDeepStrictEqual } from 'node:util';
import { blockOf, itemSizeOf } from '../base/dtype.js';
import { CheckpointError, callerError } from '../base/error.js';
import { memoize } from '../base/group.js';
import { checkNoBlocks, sameShape } from '../base/shape.js';
import { callEngine, engine, fileNames } from '../engine/engine.js';
import type { Operation } from '../engine/operation.js';
import type {
  Document,
  Held,
  NamedRow,
  NativeArray,
  NativeShard,
  ReplicaPolicy,
  Saved,
  SavedType,
  Slot,
} from '../engine/records.js';
import { failureOf } from '../engine/service.js';
import {
  encodeScalars,
  layOutForOrbax,
  type OrbaxLayout,
  type OrbaxValueType,
  orbaxValueType,
  prngKeysDocument,
  type Scalar,
  stringsDocument,
} from '../format/orbax-layout.js';
import { JSON_FILE } from '../format/orbax-step.js';
import { encodePythonJson } from '../format/python-json.js';
import type { PythonView } from '../format/python-view.js';
import { encodeTreeFileEnd } from '../format/tree-file.js';
import { planArrayType } from '../format/zarr.js';
import { unflatten } from '../tree/flatten.js';
import { overlappingGroups } from '../tree/overlaps.js';
import {
  type Memory,
  type MeshDevice,
  type Relay,
  readEach,
  relayOf,
  ShardedTensor,
  type TensorData,
} from '../tree/sharded.js';
import { type LeafType, type RowType, Tree, type Value } from '../tree/table.js';

export interface LateShard {
  readonly relay: Relay;
  readonly memory: Memory;
}

/** Has relays copy the shards now, hands the copies to the save when they arrive, and keeps them until it ends. */
export function supplyLater(save: Operation<Saved>, shards: readonly LateShard[]): void {
  if (shards.length === 0 || save.outcome) return;
  let hasArrived = false;
  // Destroying a device unmaps its copies. If the engine has them, the save must end first; if not, it fails.
  const beforeLoss = (): void => {
    if (hasArrived) save.blockUntil('done');
    else
      save.abort({
        code: 'IO',
        message: 'the GPU device was destroyed before its tensors were read',
      });
  };
  const readback = readEach(
    shards,
    ({ relay }) => relay,
    (relay, own) =>
      relay.read(
        own.map(({ memory }) => memory),
        beforeLoss,
      ),
  );
  save.whenDone(readback.release);
  readback.views.then(
    (views) => {
      hasArrived = true;
      if (save.handle !== undefined) engine().save.supply(save.handle, views);
    },
    (error) => save.abort(failureOf(error)),
  );
}

/** The options of a save on which its plan depends. */
export interface PlanOptions {
  readonly compress: boolean;
  readonly replicas: ReplicaPolicy;
  /** The number of threads, from which the size of the batches follows. */
  readonly threads: number;
  /** The processes that save together, and this one. */
  readonly ranks: readonly number[];
  readonly rank: number;
  readonly python?: PythonView;
  /** Set for a save that compares the replicas, and writes nothing. */
  readonly onlyCompares?: true;
}

const MIN_REPLICATED_CHUNK_BYTES = 1024;

/** A chunk that lies in two processes goes through the primary's memory, so it is kept small. */
const MAX_CROSSING_CHUNK_BYTES = 256 * 1024;

/** Whether each process of a cluster has all of an array, so that they divide the writing. */
const isInEveryRank = ({ sharding }: LeafType, { ranks }: PlanOptions): boolean =>
  ranks.length > 1 && !sharding?.isInCluster;

/**
 * Replicas divide the work by whole chunks, so none is further from its fair share than one chunk.
 * With 16 chunks for each device that is 6%, and only a small tree needs smaller chunks for it.
 */
function replicatedChunkBytes(tree: Tree, options: PlanOptions): number {
  const { parallel, replicaId, minBytesPerSlice } = options.replicas;
  let bytesPerDevice = 0;
  let maxReplicaCount = 0;
  for (const row of tree.arrays) {
    const type = tree.leafAt(row);
    const replicaCount = type.sharding?.replicaCount ?? 0;
    maxReplicaCount = Math.max(maxReplicaCount, replicaCount);
    if (isInEveryRank(type, options)) bytesPerDevice += type.bytes / options.ranks.length;
    else if (type.sharding && replicaCount > 1)
      bytesPerDevice += type.bytes / type.sharding.mesh.devices.length;
  }
  if (maxReplicaCount > 0 && replicaId >= maxReplicaCount) {
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      `replicaId is ${replicaId}, but no tensor has more than ${maxReplicaCount} replicas`,
    );
  }
  if (!parallel) return engine().maxChunkBytes;
  return Math.min(
    Math.max(bytesPerDevice / 16, minBytesPerSlice, MIN_REPLICATED_CHUNK_BYTES),
    engine().maxChunkBytes,
  );
}

/** The engine reads a GPU's memory only by copying it over the bus, which replicas are meant to share. */
const GPU_SAMPLE_BYTES = 4096;

function comparedBytesOf({ sharding }: LeafType, { check }: ReplicaPolicy): number {
  if (check === 'none' || sharding === undefined) return 0;
  const isOnGpu = sharding.memoryKind === 'device' && sharding.mesh.devices[0].platform === 'cuda';
  return check === 'auto' && isOnGpu ? GPU_SAMPLE_BYTES : engine().maxChunkBytes;
}

/** ArrayTypes decides how each array is cut and encoded. Arrays that are alike get one type. */
class ArrayTypes {
  readonly types: SavedType[] = [];
  /** The shards and devices of each type, or nothing for a type in the host's memory. */
  readonly placements: (Slot[] | undefined)[] = [];
  /** The devices, by the numbers that the slots give them. */
  readonly devices: MeshDevice[] = [];
  /** The mesh's slots that are read, by the row of each array behind a relay. */
  readonly relayedSlots = new Map<number, readonly number[]>();
  readonly #tree: Tree;
  readonly #options: PlanOptions;
  readonly #replicatedChunkBytes: number;
  readonly #numbersByType = new Map<LeafType, number>();
  readonly #numbersByKey = new Map<string, number>();
  /** A sharding's key is long in a large mesh. */
  readonly #numberOfSharding = memoize((_key: string | undefined) => this.types.length);
  readonly #numberOfDevice = memoize((device: MeshDevice) => this.devices.push(device) - 1);
  readonly #chooserOf = memoize((relay: Relay) => relay.slotChooser(this.#options.replicas));

  constructor(tree: Tree, options: PlanOptions) {
    this.#tree = tree;
    this.#options = options;
    this.#replicatedChunkBytes = replicatedChunkBytes(tree, options);
  }

  numberOf(type: LeafType, row: number): number {
    const known = this.#numbersByType.get(type);
    if (known !== undefined) return known;
    const { dtype, shape, sharding, source = type, residence } = type;
    const relay = sharding?.backend.relay;
    const slots = relay && this.#chooserOf(relay)(type, sharding);
    const key = `${source.dtype}:${dtype}:${type.saturates}:${shape}:${this.#numberOfSharding(sharding?.key)}:${residence}:${slots}`;
    const number = this.#numbersByKey.get(key) ?? this.#add(type, row, slots);
    this.#numbersByKey.set(key, number);
    if (slots) this.relayedSlots.set(row, slots);
    else this.#numbersByType.set(type, number);
    return number;
  }

  #add(type: LeafType, row: number, slots: readonly number[] | undefined): number {
    const { dtype, shape, sharding, source = type, residence } = type;
    if (blockOf(source.dtype))
      checkNoBlocks(source.dtype, `Cannot save ${this.#tree.pathOf(row)}: it`, 'a checkpoint');
    let shards: Slot[] | undefined = sharding?.boxes(shape).map((box, i) => {
      const device = sharding.mesh.devices[i];
      return { ...box, device: this.#numberOfDevice(device), rank: device.rank };
    });
    if (residence === 'spilled') shards = [{ start: shape.map(() => 0), shape, device: 0 }];
    this.placements.push(slots ? slots.map((slot) => shards?.[slot] as Slot) : shards);
    const access = slots ? 'late' : residence === 'held' ? 'inPlace' : 'copy';
    const cast =
      source.dtype === dtype
        ? undefined
        : { from: source.dtype, to: dtype, saturates: type.saturates };
    const comparedBytes = comparedBytesOf(type, this.#options.replicas);
    return this.types.push({ ...this.#cut(type), access, cast, comparedBytes }) - 1;
  }

  #cut(type: LeafType): ReturnType<typeof planArrayType> {
    const { shape, dtype, sharding, source = type } = type;
    const isReplicated = isInEveryRank(type, this.#options) || (sharding?.replicaCount ?? 1) > 1;
    // A cast needs room for a chunk in both dtypes.
    const room =
      source.dtype === dtype
        ? engine().maxChunkBytes
        : engine().maxCastChunkBytes * Math.min(1, itemSizeOf(dtype) / itemSizeOf(source.dtype));
    const shardShape = sharding?.boxes(shape)[0].shape ?? shape;
    const within = (maxBytes: number): ReturnType<typeof planArrayType> =>
      planArrayType(type, this.#options.compress, { shardShape, maxBytes });
    const maxBytes = Math.min(room, isReplicated ? this.#replicatedChunkBytes : room);
    const planned = within(maxBytes);
    const crosses = shardShape.some(
      (length, axis) => length < shape[axis] && length % planned.chunkShape[axis] !== 0,
    );
    return crosses && sharding?.isInCluster
      ? within(Math.min(maxBytes, MAX_CROSSING_CHUNK_BYTES))
      : planned;
  }
}

/** The bytes of a tensor for a save. A tensor that is `spilled` has one shard, in a file. */
export type SourceData = TensorData | readonly NativeShard[];

/** A Plan is all about a save that follows from the tree's structure. It holds none of the caller's data. */
export class Plan {
  readonly handle: Held<'plan'>;
  /** The tree without its values. */
  readonly tree: Tree;
  readonly options: PlanOptions;
  /** The size of the tensors, before any cast. */
  readonly bytes: number;
  readonly bytesByDevice: Readonly<Record<string, number>>;
  readonly usesDevices: boolean;
  readonly valueTypes: readonly OrbaxValueType[];
  readonly #structureBytes: number;
  readonly #scalars: readonly Scalar[];
  /** The leaves that Orbax keeps as strings, and the PRNG keys. */
  readonly #strings: readonly NamedRow[];
  readonly #prngKeys: readonly NamedRow[];
  readonly #notes: OrbaxLayout['notes'];
  readonly #relayedSlots: ArrayTypes['relayedSlots'];

  constructor(given: Tree, valueTypes: readonly OrbaxValueType[], options: PlanOptions) {
    const tree = new Tree({ ...given, values: [] });
    const arrayTypes = new ArrayTypes(tree, options);
    const layout = layOutForOrbax(tree, valueTypes, options.python, (type, row) =>
      arrayTypes.numberOf(type, row),
    );
    const { types, placements, devices } = arrayTypes;
    const { handle, bytesByDevice, structureBytes, scalarRows, names } = callEngine(
      'Cannot save the tree',
      (addon) => addon.save.plan({ ...options, tree: layout.tree, types, placements }),
    );
    this.handle = handle;
    this.tree = tree;
    this.options = options;
    this.valueTypes = valueTypes;
    this.#structureBytes = structureBytes;
    this.#scalars = Array.from(scalarRows, (row) => ({
      dtype: layout.dtypeAt(row),
      index: tree.indices[row],
    }));
    this.#strings = names.filter(({ row }) => tree.types[row].tag !== 'array');
    this.#prngKeys = names.filter(({ row }) => tree.types[row].tag === 'array');
    this.#notes = layout.notes;
    this.#relayedSlots = arrayTypes.relayedSlots;

    this.bytes = tree.sourceBytes;
    this.usesDevices = devices.length > 0;
    const onDevices = this.usesDevices ? bytesByDevice : [];
    const hostBytes = onDevices.reduce((rest, [, bytes]) => rest - bytes, this.bytes);
    this.bytesByDevice = Object.fromEntries([
      ...(hostBytes > 0 || !this.usesDevices ? [['host', hostBytes]] : []),
      ...devices.map(({ id }) => [id, 0]),
      ...onDevices.map(([index, bytes]) => [devices[index].id, bytes]),
    ]);
  }

  fits(tree: Tree, valueTypes: readonly OrbaxValueType[], options: PlanOptions): boolean {
    return (
      isDeepStrictEqual(options, this.options) &&
      sameStructure(tree, this.tree) &&
      valueTypes.every((type, i) => type === this.valueTypes[i])
    );
  }

  /** The bytes of each array of the plan. What a relay has to bring is appended to `late`. */
  sourcesOf(
    contents: readonly SourceData[],
    values: readonly Value[],
    late: LateShard[],
  ): NativeArray[] {
    const sources = this.usesDevices
      ? contents.map((data, i) => this.#sourceOf(data, this.tree.arrays[i], late))
      : (contents as NativeArray[]);
    return sources.concat(encodeScalars(this.#scalars, values));
  }

  /** The files that depend on the tree's values. The engine puts the structure before the first. */
  documentsOf(tree: Tree, metadata: Tree): Document[] {
    const keys = this.#prngKeys.map(({ name, row }) => [name, tree.leafAt(row)] as const);
    const implementations = keys.map(
      ([name, type]) => [name, `${type.keyImplementation}`] as const,
    );
    const end = encodeTreeFileEnd(
      this.#structureBytes,
      tree.values,
      metadata,
      implementations,
      overlappingGroups(tree),
    );
    const documents: Document[] = [{ name: fileNames().tree, parts: end }];
    if (keys.length > 0) documents.push(prngKeysDocument(keys));
    if (this.options.python?.isJson) {
      const options = { subject: 'the item', maxBytes: engine().maxTreeFileBytes };
      documents.push({ name: JSON_FILE, parts: encodePythonJson(unflatten(tree), options).parts });
    } else if (this.#strings.length > 0) {
      const strings = this.#strings.map(
        ({ name, row }) => [name, this.#notes.get(row) ?? tree.valueAt(row)] as const,
      );
      documents.push(stringsDocument(strings));
    }
    return documents;
  }

  #sourceOf(data: SourceData, row: number, late: LateShard[]): NativeArray {
    if (!(data instanceof ShardedTensor)) return data;
    try {
      const source = data.nativeShards();
      const shards = this.#relayedSlots.has(row) ? data.memoryShards() : [];
      for (const slot of this.#relayedSlots.get(row) ?? [])
        late.push({ relay: relayOf(data) as Relay, memory: shards[slot].memory });
      return source;
    } catch (error) {
      throw callerError(`Cannot save the tree at ${this.tree.pathOf(row)}`, error);
    }
  }
}

function sameType(a: RowType, b: RowType): boolean {
  if (a.tag === 'instance') return b.tag === 'instance' && a.name === b.name;
  return (
    a.tag === 'array' &&
    b.tag === 'array' &&
    a.kind === b.kind &&
    a.dtype === b.dtype &&
    a.source?.dtype === b.source?.dtype &&
    a.saturates === b.saturates &&
    a.residence === b.residence &&
    a.keyImplementation === b.keyImplementation &&
    a.sharding?.key === b.sharding?.key &&
    sameShape(a.shape, b.shape)
  );
}

function sameStructure(a: Tree, b: Tree): boolean {
  if (a.length !== b.length) return false;
  for (let row = 0; row < a.length; row++) {
    const isSame =
      a.ends[row] === b.ends[row] &&
      a.indices[row] === b.indices[row] &&
      Object.is(a.keys[row], b.keys[row]) &&
      (a.types[row] === b.types[row] || sameType(a.types[row], b.types[row]));
    if (!isSame) return false;
  }
  return true;
}

const MAX_CACHED_PLANS = 8;
const MAX_CACHED_ROWS = 200_000;

/** The plans, newest first. A training run saves one structure over and over, and planning blocks it. */
const cache: Plan[] = [];

/** A plan for the tree, valid until {@link trimPlans}. */
export function planFor(tree: Tree, options: PlanOptions): Plan {
  const valueTypes = tree.values.map(orbaxValueType);
  const at = cache.findIndex((cached) => cached.fits(tree, valueTypes, options));
  cache.unshift(at === -1 ? new Plan(tree, valueTypes, options) : cache.splice(at, 1)[0]);
  return cache[0];
}

/** Keeps the newest `count` plans whatever their size, and older ones within the limits. */
export function trimPlans(count: number): void {
  let rows = 0;
  const firstExcess = cache.findIndex(({ tree }, i) => {
    if (i < count) return false;
    rows += tree.length;
    return i >= MAX_CACHED_PLANS || rows > MAX_CACHED_ROWS;
  });
  if (firstExcess !== -1)
    for (const { handle } of cache.splice(firstExcess)) engine().release(handle);
}
