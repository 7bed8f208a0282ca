import { CheckpointError } from '../base/error.js';
import { aBoolean, anInteger, type Rule } from '../base/options.js';
import { formatSpec } from '../base/shape.js';
import type { Cluster } from '../cluster/cluster.js';
import { DeviceTensor } from '../device/device-tensor.js';
import type { ReplicaPolicy } from '../engine/binding.js';
import type { FlatTree } from '../tree/flatten.js';

/** How a shard that several devices hold is saved. It is always copied and written once. */
export interface ReplicaOptions {
  /** Whether its replicas share the copying. By default they do. */
  readonly replicaParallel?: boolean;
  /** Which replica copies a shard that is not shared, in the order of the mesh. By default 0. */
  readonly replicaId?: number;
  /** A shard is shared only if each replica gets at least this much of it. By default 0. */
  readonly minBytesPerSlice?: number;
  /** The most replicas that share one shard. By default all. */
  readonly maxReplicas?: number;
  /** Read all replicas, and fail with `MISMATCH` unless they are equal. */
  readonly checkReplicas?: boolean;
  /** Pin the host buffers while devices copy into them. */
  readonly pinnedTransfer?: boolean;
}

export const replicaRules: Record<keyof ReplicaOptions, Rule> = {
  replicaParallel: aBoolean,
  replicaId: anInteger(0),
  minBytesPerSlice: anInteger(0),
  maxReplicas: anInteger(1),
  checkReplicas: aBoolean,
  pinnedTransfer: aBoolean,
};

export function replicaPolicy(options: ReplicaOptions): ReplicaPolicy {
  const {
    replicaParallel = true,
    replicaId = 0,
    minBytesPerSlice = 0,
    maxReplicas = Number.MAX_SAFE_INTEGER,
  } = options;
  return { parallel: replicaParallel, replicaId, minBytesPerSlice, maxReplicas };
}

const isOnDevices = (data: unknown): data is DeviceTensor => data instanceof DeviceTensor;

/** Refuses tensors that this save cannot reach all of, or cannot compare as it was asked to. */
export function checkShardings(
  { contents }: FlatTree,
  { checkReplicas, cluster }: ReplicaOptions & { readonly cluster?: Cluster },
): void {
  for (const tensor of contents.filter(isOnDevices)) {
    const { isInCluster, backend, replicaCount, mesh } = tensor.sharding;
    if (isInCluster && !cluster?.has(mesh.devices[0])) {
      throw new CheckpointError(
        'INVALID_ARGUMENT',
        `The tree holds a perRank() value or a tensor of ${formatSpec(tensor)} on cluster.devices; save it with { cluster }, from every process of that cluster`,
      );
    }
    if (checkReplicas && (isInCluster || backend.relay) && replicaCount > 1) {
      throw new CheckpointError(
        'UNSUPPORTED',
        `checkReplicas cannot compare replicas ${isInCluster ? 'on cluster.devices' : `on ${backend.name} devices`}`,
      );
    }
  }
}
