// A user's checkpoint as a workload. It is only ever read.
import { realpathSync, statSync } from 'node:fs';
import { basename, dirname, isAbsolute, join, resolve, sep } from 'node:path';
import { blockOf } from '../lib/base/dtype.js';
import { byteSize } from '../lib/base/shape.js';
import { formatBytes, printable } from '../lib/base/text.js';
import {
  CheckpointError,
  type CheckpointInfo,
  openCheckpoint,
  restore,
  type Tensor,
  tensor,
} from '../lib/index.js';
import type { Contender } from './contender.js';
import { timeColdRestore } from './node-contenders.js';
import { note } from './progress.js';
import type { State, Workload } from './workloads.js';

/** Resolves the links in a path whose last parts need not exist. */
function realPathOf(path: string): string {
  try {
    return realpathSync(path);
  } catch {
    return dirname(path) === path ? path : join(realPathOf(dirname(path)), basename(path));
  }
}

/** Refuses an option that names a place in the checkpoint to write to. */
export function checkOutside({ path }: CheckpointInfo, option: string, place: string): void {
  if (
    isAbsolute(path) &&
    join(realPathOf(resolve(place)), sep).startsWith(join(realPathOf(path), sep))
  )
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      `The benchmark would write into the checkpoint ${printable(path)}; give ${option} a place outside it`,
    );
}

/** Cold restores of a local checkpoint where it lies, in its own format. */
function originalContender({ path, format, storedBytes }: CheckpointInfo, state: State): Contender {
  const stats = statSync(path);
  // A file that is smaller than its checkpoint, such as an index of shards, has the rest beside it.
  const files = stats.isFile() && stats.size < storedBytes ? dirname(path) : path;
  return {
    name: `the original (${format})`,
    async round() {
      const [restoreMs] = await timeColdRestore(files, state, () => restore(path));
      return { restoreMs, storedBytes };
    },
  };
}

/** Gives false if the tree holds what only its own program can restore, such as an instance of a class. */
async function canRestore(path: string): Promise<boolean> {
  try {
    await restore(path);
    return true;
  } catch (error) {
    if ((error as CheckpointError).code !== 'UNSUPPORTED') throw error;
    note(`the original is not timed. ${(error as Error).message}`);
    return false;
  }
}

/** Reads each of a checkpoint's tensors that still fits into `limit` bytes. Tied ones count once. */
export async function loadCheckpoint(source: string, limit: number): Promise<Workload> {
  await using handle = await openCheckpoint(source);
  const all = new Map(handle.keys().map((name) => [handle.get(name), name]));
  const leaves: [string, Tensor][] = [];
  let room = limit;
  for (const [stored, name] of all) {
    if (byteSize(stored) > room) continue;
    room -= byteSize(stored);
    const leaf = await stored.read();
    // GGUF's blocks cannot be saved as such, so their bytes are.
    leaves.push([name, blockOf(leaf.dtype) ? tensor(leaf.data) : leaf]);
  }
  const isWhole = leaves.length === all.size;
  if (room === limit)
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      `${printable(handle.path)} has no tensor to time${isWhole ? '' : ` that fits into ${formatBytes(limit)}`}`,
    );
  if (!isWhole)
    note(
      `only ${leaves.length} of ${all.size} tensors are timed, to fit into ${formatBytes(limit)}`,
    );
  const state = Object.fromEntries(leaves);
  const timesOriginal = isWhole && isAbsolute(handle.path) && (await canRestore(handle.path));
  return { state, contenders: timesOriginal ? [originalContender(handle, state)] : [] };
}
