import { traced } from '../base/diagnostics.js';
import { aFunction, aSignal, checkOptions } from '../base/options.js';
import type { TensorSpec, Unreadable } from '../base/shape.js';
import type { Watch } from '../engine/operation.js';
import type { Source } from '../storage/location.js';
import { unflatten } from '../tree/flatten.js';
import type { ShardingInfo } from '../tree/sharded.js';
import { type ArrayKind, checkReadable, type Tree } from '../tree/table.js';
import { Checkpoint } from './checkpoint.js';
import type { Format } from './open.js';

/** A TensorInfo describes a stored tensor. It also serves as a leaf of a `like` template. */
export interface TensorInfo extends TensorSpec {
  /** The leaf's path, such as `params.layers[3].w`. */
  readonly path: string;
  /** The class that it was saved as, such as `Tensor` or `Float32Array`. */
  readonly kind: ArrayKind;
  /** How the tensor was sharded, if it was saved from devices. */
  readonly savedSharding?: ShardingInfo;
  /** The tensor's size in memory. */
  readonly bytes: number;
  /** The tensor's size in the files. */
  readonly storedBytes: number;
}

/**
 * An UnreadableInfo describes a leaf that the file lists, but that [cannot be
 * read](docs/dtypes.md#leaves-that-cannot-be-read).
 */
export interface UnreadableInfo extends Unreadable {
  /** The leaf's path. */
  readonly path: string;
}

/** A CheckpointInfo describes a checkpoint. */
export interface CheckpointInfo {
  /** The checkpoint's absolute path, or its URL without credentials. */
  readonly path: string;
  /** The format, which is told by the contents and not by the name. */
  readonly format: Format;
  /** When the checkpoint was saved, if its format records that. */
  readonly committedAt: Date | undefined;
  /** The size of the tensors in memory. */
  readonly bytes: number;
  /** The size of the checkpoint's files. */
  readonly storedBytes: number;
  /**
   * Whether a checksum covers every tensor. If not, `verify` can only check that all data is there
   * and decodes.
   */
  readonly hasChecksums: boolean;
  /** The `metadata` option of the save, or another format's notes. */
  readonly metadata: Record<string, unknown>;
  /** The saved tree, with a TensorInfo for each tensor and plain data for each instance of a class. */
  readonly tree: unknown;
  /** A description of each tensor, as a list. */
  readonly tensors: readonly TensorInfo[];
  /** The leaves that `restore` refuses unless `select` leaves them out. They are in `tree` too. */
  readonly unreadable: readonly UnreadableInfo[];
}

/**
 * Describes a checkpoint without reading its tensors. Its metadata files are checked.
 *
 * @throws `NOT_FOUND` There is no checkpoint at the source.
 * @throws `CORRUPT` Its metadata is damaged.
 * @throws `UNSUPPORTED` Its format, or its version of that, cannot be read.
 * @example
 * await save('checkpoint', { bias: new Float32Array(4) }, { metadata: { epoch: 3 } });
 * const { tensors, metadata } = await inspect('checkpoint');
 * [tensors[0].path, tensors[0].shape, metadata]; // => ['bias', [4], { epoch: 3 }]
 */
export function inspect(
  source: Source,
  options: Pick<Watch, 'signal'> = {},
): Promise<CheckpointInfo> {
  return traced(async () => {
    checkOptions('inspect()', options, { signal: aSignal });
    return Checkpoint.use(source, 'inspect', options, describeCheckpoint);
  });
}

/**
 * Reads and decodes every byte of a checkpoint, within the memory budget. If all is well, it
 * resolves as {@link inspect} does.
 *
 * @throws `NOT_FOUND` There is no checkpoint at the source.
 * @throws `CORRUPT` Something is damaged. `problems` lists every damaged leaf.
 * @throws `UNSUPPORTED` The format or a leaf cannot be read.
 * @example
 * await save('checkpoint', { bias: new Float32Array(4) });
 * (await verify('checkpoint')).hasChecksums; // => true
 */
export function verify(source: Source, options: Watch = {}): Promise<CheckpointInfo> {
  return verifyWith(source, options, describeCheckpoint);
}

/** Verifies a checkpoint, and gives what `describe` says of it. */
export function verifyWith<T>(
  source: Source,
  options: Watch,
  describe: (checkpoint: Checkpoint) => T,
): Promise<T> {
  return traced(async () => {
    checkOptions('verify()', options, { signal: aSignal, onProgress: aFunction });
    const pastDamage = { ...options, rescue: true };
    return Checkpoint.use(source, 'verify', pastDamage, async (checkpoint) => {
      checkReadable(checkpoint.tree, checkpoint.context);
      checkpoint.checkSound(await checkpoint.read([], pastDamage));
      return describe(checkpoint);
    });
  });
}

/** `tree` is the checkpoint's, or has been made of that. */
export function describeTensor(checkpoint: Checkpoint, tree: Tree, row: number): TensorInfo {
  const { kind, dtype, shape, bytes, savedSharding } = tree.leafAt(row);
  const storedBytes = checkpoint.storedSizeOf(tree.indices[row]);
  const info = { path: tree.pathOf(row), kind, dtype, shape: [...shape], bytes, storedBytes };
  return savedSharding ? { ...info, savedSharding } : info;
}

/** A Summary is the part of a description that does not grow with the number of tensors. */
export type Summary = Omit<CheckpointInfo, 'tree' | 'tensors' | 'unreadable'>;

export function summarize({ path, bytes, contents }: Checkpoint): Summary {
  const { format, committedAt, storedBytes, hasChecksums } = contents;
  const metadata = unflatten(contents.metadata) as Record<string, unknown>;
  return { path, format, committedAt, bytes, storedBytes, hasChecksums, metadata };
}

export function describeUnreadable(tree: Tree, row: number): UnreadableInfo {
  return { path: tree.pathOf(row), ...(tree.leafAt(row).unreadable as Unreadable) };
}

export function describeCheckpoint(checkpoint: Checkpoint): CheckpointInfo {
  const stored = checkpoint.contents.tree;
  const tensors: TensorInfo[] = [];
  const unreadable: UnreadableInfo[] = [];
  const tree = unflatten(stored, {
    array(row) {
      const isReadable = !stored.leafAt(row).unreadable;
      if (isReadable) tensors.push(describeTensor(checkpoint, stored, row));
      else unreadable.push(describeUnreadable(stored, row));
      return (isReadable ? tensors : unreadable).at(-1);
    },
  });
  return { ...summarize(checkpoint), tree, tensors, unreadable };
}
