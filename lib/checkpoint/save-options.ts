import { CheckpointError } from '../base/error.js';
import {
  aBoolean,
  aFunction,
  anInteger,
  aSignal,
  isIntegerIn,
  oneOf,
  type Rule,
} from '../base/options.js';
import { formatSpec } from '../base/shape.js';
import type { Watch } from '../engine/operation.js';
import type { ReplicaPolicy } from '../engine/records.js';
import type { Location } from '../storage/location.js';
import { builtInKindOf } from '../tree/leaves.js';
import { aCast, type Cast } from '../tree/reshape.js';
import type { Tree } from '../tree/table.js';
import { aCluster, type ProcessGroup } from './process-group.js';

/**
 * These options say how a shard that several devices hold is saved. It is always copied and written
 * once.
 */
export interface ReplicaOptions {
  /** Whether the replicas of a shard split the copying among them. By default they do. */
  readonly replicaParallel?: boolean;
  /**
   * The replica that copies a shard that is not split, counted in the order of the mesh; the last
   * one if there are too few. By default 0.
   */
  readonly replicaId?: number;
  /** A shard is split only if each replica gets at least this many bytes of it. By default 0. */
  readonly minBytesPerSlice?: number;
  /** The most replicas to split one shard among. By default all. */
  readonly maxReplicas?: number;
  /**
   * Whether replicas are [compared](docs/devices.md#saving), so that a difference fails with
   * `MISMATCH`. By default they are, unless `replicaParallel` is off, and on CUDA devices only a
   * sample of each chunk is. `true` compares every byte.
   */
  readonly checkReplicas?: boolean;
  /** Pins the host's buffers while devices copy into them. By default `false`. */
  readonly pinnedTransfer?: boolean;
}

const replicaRules: Record<keyof ReplicaOptions, Rule> = {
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
    checkReplicas,
  } = options;
  const check = (checkReplicas ?? replicaParallel) ? (checkReplicas ? 'all' : 'auto') : 'none';
  return { parallel: replicaParallel, replicaId, minBytesPerSlice, maxReplicas, check };
}

/** Refuses tensors that this save cannot reach all of. */
export function checkShardings(tree: Tree, cluster: ProcessGroup | undefined): void {
  for (const type of tree.types) {
    if (type.tag !== 'array' || type.sharding === undefined) continue;
    const { isInCluster, mesh } = type.sharding;
    if (isInCluster && !cluster?.has(mesh.devices[0])) {
      throw new CheckpointError(
        'INVALID_ARGUMENT',
        `The tree holds a perRank() value or a tensor of ${formatSpec(type.source ?? type)} on cluster.devices; save it with { cluster }, from every process of that cluster`,
      );
    }
  }
}

/** These are the options of {@link save}. */
export interface SaveOptions extends Watch, ReplicaOptions {
  /**
   * Replaces a checkpoint that is already there, atomically, with one that is [no more
   * readable](docs/durability.md#permissions). A directory with other contents is never replaced,
   * and an empty one needs no option. By default `false`.
   */
  readonly overwrite?: boolean;
  /**
   * `'copy'`, the default, takes the snapshot before `save` returns. `'borrow'` returns at once:
   * [leave the tensors alone](docs/api.md#saving-without-blocking) until `await commit.released`.
   * `'device'` is like `'copy'`, but [a GPU copies its own
   * tensors](docs/cuda.md#a-save-that-does-not-wait-for-the-gpu), and `save` does not wait for it.
   * Containers and values are taken at the call in every mode.
   */
  readonly snapshot?: 'copy' | 'borrow' | 'device';
  /**
   * `'auto'`, the default, compresses what is worth it. A zstd level from 1 to 22 is many times
   * slower, and [gains on some data](docs/format.md#chunks). Checksums are written also with
   * `'none'`.
   */
  readonly compression?: 'auto' | 'none' | number;
  /** Stores tensors in [other dtypes](docs/api.md#cast), such as `'bfloat16'`. */
  readonly cast?: Cast;
  /**
   * Makes a cast turn a number that is out of range into the nearest end of the range, instead of
   * failing.
   */
  readonly saturate?: boolean;
  /**
   * A checkpoint or a step on the same file system, whose data is [hard-linked and not written
   * again](docs/manager.md#sharing-a-base). The new checkpoint is whole without it.
   */
  readonly base?: Location;
  /**
   * Saves together with the [other processes](docs/cluster.md), which must all make the same call.
   */
  readonly cluster?: ProcessGroup;
  /**
   * Notes that {@link inspect} returns and Orbax shows. They are a tree without tensors or
   * instances of classes.
   */
  readonly metadata?: Readonly<Record<string, unknown>>;
  /**
   * The first save that takes longer than this [warns, and says
   * why](docs/manager.md#why-a-save-is-slow). By default 30,000. `false` turns that off, and also
   * the warning about a tree that is mostly plain numbers.
   */
  readonly warnAfterMs?: number | false;
}

export const aLocation: Rule = [
  'a path or a URL',
  (value) => typeof value === 'string' || value instanceof URL,
];

export const saveRules: Record<keyof SaveOptions, Rule> = {
  overwrite: aBoolean,
  snapshot: oneOf('copy', 'borrow', 'device'),
  compression: [
    "'auto', 'none' or a zstd level from 1 to 22",
    (value) => value === 'auto' || value === 'none' || isIntegerIn(value, 1, 22),
  ],
  metadata: [
    'a plain object',
    (value) =>
      value !== null && /^(Bare)?Object$/.test(builtInKindOf(Object.getPrototypeOf(value)) ?? ''),
  ],
  warnAfterMs: [
    'a number of milliseconds, or false',
    (value) => value === false || (typeof value === 'number' && value >= 0),
  ],
  cast: aCast,
  saturate: aBoolean,
  base: aLocation,
  cluster: aCluster,
  signal: aSignal,
  onProgress: aFunction,
  ...replicaRules,
};

export function checkBase({ base, cluster }: SaveOptions, incremental = true): void {
  if (base === undefined || (!cluster && incremental)) return;
  throw new CheckpointError(
    'UNSUPPORTED',
    `A save ${cluster ? 'in a cluster' : 'with incremental: false'} takes no base`,
  );
}
