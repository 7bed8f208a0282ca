import { aFunction, aSignal, checkOptions } from '../base/options.js';
import { byteSize, type TensorSpec, type Unreadable } from '../base/shape.js';
import type { ShardingInfo } from '../device/sharding.js';
import type { Watch } from '../engine/operation.js';
import type { Source } from '../storage/source.js';
import { type ArrayKind, formatPath, walk } from '../tree/node.js';
import { unflatten } from '../tree/unflatten.js';
import { checkReadable } from '../tree/unreadable.js';
import type { Format } from './contents.js';
import { CheckpointReader } from './reader.js';

/** A stored tensor. It also serves as a leaf of a `like` template. */
export interface TensorInfo extends TensorSpec {
  /** Such as `params.layers[3].w`. */
  readonly path: string;
  /** The class that it was saved as, such as `Tensor` or `Float32Array`. */
  readonly kind: ArrayKind;
  /** How it lay on devices, if it did. */
  readonly savedSharding?: ShardingInfo;
  readonly bytes: number;
  readonly storedBytes: number;
}

/** A leaf that the file lists, but that cannot be read. */
export interface UnreadableInfo extends Unreadable {
  readonly path: string;
}

export interface CheckpointInfo {
  /** The checkpoint's absolute path, or its URL without credentials. */
  readonly path: string;
  /** What it is stored as, which is told by its contents. */
  readonly format: Format;
  readonly committedAt: Date | undefined;
  /** The size of the tensors in memory. */
  readonly bytes: number;
  /** The size of the checkpoint's files. */
  readonly storedBytes: number;
  /** Whether a checksum covers every tensor, as in ours and in .npz. Otherwise `verify` can only check that all data is there and decodes. */
  readonly hasChecksums: boolean;
  /** The `metadata` option of the save, or another format's notes. */
  readonly metadata: Record<string, unknown>;
  /** The saved tree, with a TensorInfo for each tensor and plain data for each instance of a class. */
  readonly tree: unknown;
  /** The same TensorInfos, as a list. */
  readonly tensors: readonly TensorInfo[];
  /** The leaves that `restore` refuses unless `select` leaves them out. They are in `tree` too. */
  readonly unreadable: readonly UnreadableInfo[];
}

/** Describes a checkpoint without reading its tensors. Its metadata files are checked. */
export async function inspect(
  source: Source,
  options: Pick<Watch, 'signal'> = {},
): Promise<CheckpointInfo> {
  checkOptions('inspect()', options, { signal: aSignal });
  return CheckpointReader.use(source, 'inspect', options.signal, (reader) => {
    reader.checkWhole();
    return describeCheckpoint(reader);
  });
}

/**
 * Reads every byte of a checkpoint, within the memory budget, and resolves like {@link inspect} if
 * all is well. Otherwise it rejects with `CORRUPT`, whose `problems` list every damaged leaf.
 */
export async function verify(source: Source, options: Watch = {}): Promise<CheckpointInfo> {
  checkOptions('verify()', options, { signal: aSignal, onProgress: aFunction });
  return CheckpointReader.use(source, 'verify', options.signal, async (reader) => {
    checkReadable(reader.tree.root, reader.context);
    await reader.read({ ...options, pastDamage: true });
    reader.checkWhole();
    return describeCheckpoint(reader);
  });
}

export function describeCheckpoint(reader: CheckpointReader): CheckpointInfo {
  const tensors = new Map<number, TensorInfo>();
  const unreadable = new Map<number, UnreadableInfo>();
  walk(reader.tree.root, (node, keys) => {
    if (node.type !== 'array') return;
    if (node.unreadable) {
      unreadable.set(node.index, { path: formatPath(keys), ...node.unreadable });
      return;
    }
    const { kind, dtype, shape, savedSharding, index } = node;
    const sizes = { bytes: byteSize(node), storedBytes: reader.storedSizeOf(index) };
    tensors.set(index, {
      path: formatPath(keys),
      kind,
      dtype,
      shape: [...shape],
      ...sizes,
      ...(savedSharding && { savedSharding }),
    });
  });
  return {
    path: reader.path,
    format: reader.format,
    committedAt: reader.committedAt,
    bytes: reader.bytes,
    storedBytes: reader.storedBytes,
    hasChecksums: reader.hasChecksums,
    metadata: unflatten(reader.metadata) as Record<string, unknown>,
    tree: unflatten(reader.tree, {
      array: ({ index }) => tensors.get(index) ?? unreadable.get(index),
    }),
    tensors: [...tensors.values()],
    unreadable: [...unreadable.values()],
  };
}
