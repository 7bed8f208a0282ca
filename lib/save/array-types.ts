import { type DType, itemSizeOf } from '../base/dtype.js';
import { CheckpointError } from '../base/error.js';
import { byteSize, checkNoBlocks } from '../base/shape.js';
import type { Relay } from '../device/backend.js';
import type { Device } from '../device/device.js';
import type { ReplicaPolicy, SavedType, Slot } from '../engine/binding.js';
import { engine } from '../engine/engine.js';
import type { NamedSpec } from '../formats/orbax/layout.js';
import { planArrayType } from '../formats/zarr/plan.js';

/** The options of a save on which its plan depends. */
export interface PlanOptions {
  readonly compress: boolean;
  readonly replicas: ReplicaPolicy;
  /** The size of its batches follows from it. */
  readonly threads: number;
  /** The processes that save together, and this one. */
  readonly ranks: readonly number[];
  readonly rank: number;
  /** With a cast, the dtype that each array has in memory. */
  readonly castFrom?: readonly DType[];
}

export interface ArrayTypes {
  readonly types: SavedType[];
  /** For each type, its shards and their devices, if it is on devices. */
  readonly placements: (Slot[] | undefined)[];
  /** For each array, its type. */
  readonly typeOf: Uint32Array;
  /** By the numbers that the slots give them. */
  readonly devices: readonly Device[];
  /** For each array behind a relay, the places in its mesh that are read. */
  readonly relayedSlots: ReadonlyMap<number, readonly number[]>;
}

type PlannedType = ReturnType<typeof planArrayType>;

const MIN_DEALT_CHUNK_BYTES = 1024;

/** A chunk that lies in two processes goes through the primary's memory, so it is kept small. */
const MAX_CROSSING_CHUNK_BYTES = 256 * 1024;

/** Whether each process of a cluster has all of an array, so that they share the writing. */
function isCommon({ sharding }: NamedSpec, { ranks }: PlanOptions): boolean {
  return ranks.length > 1 && !sharding?.isInCluster;
}

/**
 * Replicas share the work by whole chunks, so none is further from its fair share than one chunk.
 * With 16 chunks for each device that is 6%, and only a small tree needs smaller chunks for it.
 */
function dealtChunkBytes(arrays: readonly NamedSpec[], options: PlanOptions): number {
  const { parallel, replicaId, minBytesPerSlice } = options.replicas;
  let bytesPerDevice = 0;
  let maxReplicaCount = 0;
  for (const spec of arrays) {
    const { sharding } = spec;
    maxReplicaCount = Math.max(maxReplicaCount, sharding?.replicaCount ?? 0);
    if (isCommon(spec, options)) bytesPerDevice += byteSize(spec) / options.ranks.length;
    else if (sharding && sharding.replicaCount > 1)
      bytesPerDevice += byteSize(spec) / sharding.mesh.devices.length;
  }
  if (maxReplicaCount > 0 && replicaId >= maxReplicaCount) {
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      `replicaId is ${replicaId}, but no tensor has more than ${maxReplicaCount} replicas`,
    );
  }
  if (!parallel) return engine().maxChunkBytes;
  return Math.min(
    Math.max(bytesPerDevice / 16, minBytesPerSlice, MIN_DEALT_CHUNK_BYTES),
    engine().maxChunkBytes,
  );
}

function cut(array: NamedSpec, from: DType, dealtBytes: number, options: PlanOptions): PlannedType {
  const { shape, dtype, sharding } = array;
  checkNoBlocks(from, `Cannot save ${array.name}: it`, 'a checkpoint');
  const isDealt = isCommon(array, options) || (sharding?.replicaCount ?? 1) > 1;

  // A cast needs room for a chunk in both dtypes.
  const room =
    from === dtype
      ? engine().maxChunkBytes
      : engine().maxCastChunkBytes * Math.min(1, itemSizeOf(dtype) / itemSizeOf(from));
  const shardShape = sharding?.boxes(shape)[0].shape ?? shape;
  const within = (maxBytes: number): PlannedType =>
    planArrayType(array, options.compress, { shardShape, maxBytes });
  const maxBytes = Math.min(room, isDealt ? dealtBytes : room);
  const type = within(maxBytes);
  const crosses = shardShape.some(
    (length, axis) => length < shape[axis] && length % type.chunkShape[axis] !== 0,
  );
  return crosses && sharding?.isInCluster
    ? within(Math.min(maxBytes, MAX_CROSSING_CHUNK_BYTES))
    : type;
}

/** Decides how each array is cut and encoded. Arrays that are alike share a type. */
export function planArrayTypes(arrays: readonly NamedSpec[], options: PlanOptions): ArrayTypes {
  const dealtBytes = dealtChunkBytes(arrays, options);
  const choosers = new Map<Relay, ReturnType<Relay['slotChooser']>>();
  const chooserOf = (relay: Relay) =>
    choosers.get(relay) ?? choosers.set(relay, relay.slotChooser(options.replicas)).get(relay);
  const types: ArrayTypes['types'] = [];
  const placements: ArrayTypes['placements'] = [];
  const relayedSlots = new Map<number, number[]>();
  const typeNumbers = new Map<string, number>();
  const shardingNumbers = new Map<string | undefined, number>(); // Their keys are long in a large mesh.
  const deviceNumbers = new Map<Device, number>();
  const numberOf = <Key>(numbers: Map<Key, number>, key: Key): number =>
    numbers.get(key) ?? numbers.set(key, numbers.size).size - 1;

  const typeOf = Uint32Array.from(arrays, (array, index) => {
    const { dtype, shape, sharding } = array;
    const from = options.castFrom?.[index] ?? dtype;
    const slots = sharding?.backend.relay && chooserOf(sharding.backend.relay)?.(array, sharding);
    if (slots) relayedSlots.set(index, slots);
    const access = slots ? 'late' : array.held ? 'inPlace' : 'copy';
    const number = numberOf(
      typeNumbers,
      `${from}:${dtype}:${shape}:${numberOf(shardingNumbers, sharding?.key)}:${access}:${slots}`,
    );
    if (number < types.length) return number;
    types.push({
      ...cut(array, from, dealtBytes, options),
      access,
      cast: from === dtype ? undefined : { from, to: dtype },
    });
    const shards = sharding?.boxes(shape).map((box, i) => {
      const device = sharding.mesh.devices[i];
      return { ...box, device: numberOf(deviceNumbers, device), rank: device.rank };
    });
    placements.push(shards && (slots?.map((slot) => shards[slot]) ?? shards));
    return number;
  });
  return { types, placements, typeOf, devices: [...deviceNumbers.keys()], relayedSlots };
}
