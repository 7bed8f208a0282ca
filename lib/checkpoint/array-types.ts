import type { ReplicaPolicy } from '../engine/binding.js';
import type { NamedSpec } from '../format/orbax.js';
import { type ArrayType, planArrayType } from '../format/zarr.js';
import { CheckpointError } from '../support/error.js';
import { limits } from '../support/limits.js';
import { type Box, byteSize } from '../tensor/shape.js';

/** The options of a save on which its plan depends. */
export interface PlanOptions {
  readonly compress: boolean;
  readonly replicas: ReplicaPolicy;
}

export interface ArrayTypes {
  readonly types: ArrayType[];
  /** For each type, its shards and their devices, if it is on devices. */
  readonly placements: ((Box & { device: number })[] | undefined)[];
  /** For each array, its type. */
  readonly typeOf: Uint32Array;
}

const LEAST_DEALT_CHUNK_BYTES = 1024;

/**
 * Replicas share the work by whole chunks, so none is further from its fair share than one chunk.
 * With 16 chunks for each device that is 6%, and only a small tree needs smaller chunks for it.
 */
function dealtChunkBytes(
  arrays: readonly NamedSpec[],
  { parallel, replicaId, minBytesPerSlice }: ReplicaPolicy,
): number {
  let bytesPerDevice = 0;
  let mostReplicas = 0;
  for (const { sharding, ...spec } of arrays) {
    mostReplicas = Math.max(mostReplicas, sharding?.replicaCount ?? 0);
    if (sharding && sharding.replicaCount > 1)
      bytesPerDevice += byteSize(spec) / sharding.mesh.devices.length;
  }
  if (mostReplicas > 0 && replicaId >= mostReplicas) {
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      `replicaId is ${replicaId}, but no tensor has more than ${mostReplicas} replicas`,
    );
  }
  if (!parallel) return limits.chunkBytes;
  return Math.min(
    Math.max(bytesPerDevice / 16, minBytesPerSlice, LEAST_DEALT_CHUNK_BYTES),
    limits.chunkBytes,
  );
}

/** Decides how each array is cut and encoded. Arrays that are alike share a type. */
export function planArrayTypes(
  arrays: readonly NamedSpec[],
  { compress, replicas }: PlanOptions,
): ArrayTypes {
  const dealtBytes = dealtChunkBytes(arrays, replicas);
  const types: ArrayTypes['types'] = [];
  const placements: ArrayTypes['placements'] = [];
  const numbers = new Map<string, number>();
  const typeOf = Uint32Array.from(arrays, (array) => {
    const { dtype, shape, sharding } = array;
    const key = `${dtype}:${shape}:${sharding?.key}`;
    const known = numbers.get(key);
    if (known !== undefined) return known;
    const shards = sharding
      ?.boxes(shape)
      .map((box, i) => ({ ...box, device: sharding.mesh.devices[i].index }));
    const mostBytes = sharding && sharding.replicaCount > 1 ? dealtBytes : undefined;
    numbers.set(key, types.length);
    placements.push(shards);
    return (
      types.push(planArrayType(array, compress, { shardShape: shards?.[0].shape, mostBytes })) - 1
    );
  });
  return { types, placements, typeOf };
}
