import { itemSizeOf } from '../base/dtype.js';
import { groupBy } from '../base/group.js';
import { type Box, byteSize, elementCount, type TensorSpec } from '../base/shape.js';
import { engine } from '../engine/engine.js';
import type { Damage, NativeShard } from '../engine/records.js';
import { type Memory, type Relay, relayOf, type ShardedTensor } from '../tree/sharded.js';
import type { Checkpoint, ReadOptions } from './checkpoint.js';
import type { CastTo, Target } from './open.js';

/** A tensor that the engine cannot write to, and the index of its stored array. */
export type RelayedTarget = readonly [array: number, tensor: ShardedTensor, to: CastTo];

/** Consecutive elements of a shard, on their way to all its replicas. */
interface Part {
  readonly target: RelayedTarget;
  readonly box: Box;
  readonly replicas: readonly Memory[];
  readonly first: number;
  readonly count: number;
  readonly bytes: Uint8Array;
}

/** A larger window would only be more memory: its reads are already long. */
const MAX_WINDOW_BYTES = 256 * 2 ** 20;

/** A multiple of every item size, and of a GPU's word. */
const ALIGNMENT = 16;

const aligned = (bytes: number): number => Math.ceil(bytes / ALIGNMENT) * ALIGNMENT;

/** A target's shards, each with all its replicas. */
function distinctShardsOf(target: RelayedTarget): Pick<Part, 'target' | 'box' | 'replicas'>[] {
  const all = target[1].memoryShards();
  const groups =
    all.length === 1
      ? [all]
      : [...groupBy(all, ({ start, shape }) => `${start}:${shape}`).values()];
  return groups.map((own) => ({ target, box: own[0], replicas: own.map(({ memory }) => memory) }));
}

/** Cuts the targets' shards into lists of parts, each of which fills one and the same window. */
function cutIntoWindows(targets: readonly RelayedTarget[]): Part[][] {
  const shards = targets.flatMap(distinctShardsOf);
  const needed = shards.reduce(
    (sum, { target, box }) => sum + aligned(byteSize({ shape: box.shape, dtype: target[1].dtype })),
    0,
  );
  // The engine's buffers for reading take at most about the other half.
  const half = engine().status().settings.memoryBudget / 2;
  const window = new Uint8Array(aligned(Math.min(needed, half, MAX_WINDOW_BYTES)));

  const windows: Part[][] = [[]];
  let filled = 0;
  for (const { target, box, replicas } of shards) {
    const itemSize = itemSizeOf(target[1].dtype);
    for (let first = 0, left = elementCount(box.shape); left > 0; ) {
      if (filled === window.length) {
        windows.push([]);
        filled = 0;
      }
      const count = Math.min(left, (window.length - filled) / itemSize);
      const bytes = window.subarray(filled, filled + count * itemSize);
      windows[windows.length - 1].push({ target, box, replicas, first, count, bytes });
      filled += aligned(bytes.length);
      first += count;
      left -= count;
    }
  }
  return windows;
}

/** The boxes that a part's elements make up, each with its share of the part's bytes. */
function shardsOfPart({ box, first, count, bytes }: Part): NativeShard[] {
  if (count === elementCount(box.shape))
    return [{ start: box.start, shape: box.shape, memory: bytes }];
  const strides = box.shape.map((_, axis) => elementCount(box.shape.slice(axis + 1)));
  const itemSize = bytes.length / count;
  const shards: NativeShard[] = [];
  for (let done = 0; done < count; ) {
    const at = strides.map((stride, i) => Math.floor((first + done) / stride) % box.shape[i]);
    const axis = strides.findIndex(
      (stride) => (first + done) % stride === 0 && stride <= count - done,
    );
    const length = Math.min(box.shape[axis] - at[axis], Math.floor((count - done) / strides[axis]));
    const end = done + length * strides[axis];
    shards.push({
      start: box.start.map((start, i) => start + at[i]),
      shape: box.shape.map((whole, i) => (i < axis ? 1 : i === axis ? length : whole)),
      memory: bytes.subarray(done * itemSize, end * itemSize),
    });
    done = end;
  }
  return shards;
}

function shardsByTarget(parts: readonly Part[]): Map<RelayedTarget, NativeShard[]> {
  const byTarget = groupBy(parts, ({ target }) => target);
  return new Map([...byTarget].map(([target, own]) => [target, own.flatMap(shardsOfPart)]));
}

async function upload(parts: readonly Part[]): Promise<void> {
  for (const tensor of new Set(parts.map(({ target }) => target[1])))
    for (const { memory } of tensor.memoryShards()) memory.check?.('write');
  for (const [relay, own] of groupBy(parts, ({ target }) => relayOf(target[1]) as Relay)) {
    await relay.write(
      own.flatMap(({ replicas, first, count, bytes }) =>
        replicas.map((memory) => ({ memory, offset: (first * bytes.length) / count, bytes })),
      ),
    );
  }
}

/** A shard for which the engine reads nothing. */
export function emptyShardOf({ shape }: TensorSpec): NativeShard {
  const origin = shape.map(() => 0);
  return { start: origin, shape: origin, memory: new Uint8Array(0) };
}

/**
 * Reads as `checkpoint.read` does, and also fills tensors behind a relay. Their bytes pass through
 * one window of the host's memory, so a state of any size stays within the budget.
 */
export async function readWithRelayed(
  checkpoint: Checkpoint,
  batches: Iterable<readonly Target[]>,
  relayed: readonly RelayedTarget[],
  options: ReadOptions & { readonly totalBytes: number },
): Promise<Damage[]> {
  if (relayed.length === 0) return checkpoint.read(batches, options);
  const { totalBytes, rescue, signal, onProgress } = options;
  const windows = cutIntoWindows(relayed).map((parts) => ({
    parts,
    shards: shardsByTarget(parts),
  }));

  // The first read also has the other targets, and checks the arrays that have none. It must leave
  // out what comes later, but for an array whose checksum holds only if it is read at once.
  const later = new Set(windows.slice(1).flatMap(({ shards }) => [...shards.keys()]));
  const { format, hasChecksums } = checkpoint.contents;
  const isCheckedInParts = format === 'tensorkeep' || !hasChecksums;
  const placeholders = [...later].map(
    ([array, tensor]): Target => [
      array,
      isCheckedInParts && tensor.shape.length > 0 ? [emptyShardOf(tensor)] : [],
    ],
  );

  let bytes = 0;
  let damage: Damage[] = [];
  for (const [nth, { parts, shards }] of windows.entries()) {
    const own = [...shards].map(([[array, , type], to]): Target => [array, to, type]);
    const before = bytes;
    const report: ReadOptions['onProgress'] = (progress) => {
      if (bytes === totalBytes) return; // A chunk that lies in two windows counts twice.
      bytes = Math.min(before + progress.bytes, totalBytes);
      onProgress?.({ bytes, totalBytes });
    };
    const found = await (nth === 0
      ? checkpoint.read([[...batches, placeholders, own].flat()], {
          ...options,
          onProgress: report,
        })
      : checkpoint.read([own], {
          onlyTargets: true,
          totalBytes,
          rescue,
          signal,
          onProgress: report,
        }));
    damage = damage.concat(found);
    const damaged = checkpoint.reportDamage(damage).leaves;
    await upload(parts.filter(({ target }) => !damaged.has(target[0])));
  }
  return damage;
}
