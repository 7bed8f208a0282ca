// Finds the data that two checkpoints have in common, so that `diff` need not decode it.

import { isDeepStrictEqual } from 'node:util';
import { blockOf } from '../base/dtype.js';
import { groupBy, memoize } from '../base/group.js';
import { type Box, byteSize } from '../base/shape.js';
import type { Checkpoint } from '../checkpoint/checkpoint.js';
import type { Store } from '../checkpoint/open.js';
import { type Progress, runOperation } from '../engine/operation.js';
import type { ArrayType } from '../engine/records.js';
import { chunkCountOf } from '../format/array-type.js';
import type { Reading } from './read-pieces.js';

interface Side {
  readonly store: Store;
  /** The array's number in its store. */
  readonly array: number;
  readonly type: ArrayType;
}

function sideOf(checkpoint: Checkpoint, index: number): Side {
  const store = checkpoint.storeOf(index);
  const array = index - store.first;
  return { store, array, type: store.types[store.typeOf[array]] };
}

function boxOfChunk({ shape, chunkShape }: ArrayType, chunk: number): Box {
  const start = shape.map(() => 0);
  for (let axis = shape.length - 1, rest = chunk; axis >= 0; axis--) {
    const along = Math.ceil(shape[axis] / chunkShape[axis]);
    start[axis] = (rest % along) * chunkShape[axis];
    rest = Math.floor(rest / along);
  }
  return { start, shape: start.map((at, axis) => Math.min(chunkShape[axis], shape[axis] - at)) };
}

/** The parts of an array that hold these chunks, or nothing for all of it. */
function boxesOf(type: ArrayType, chunks: readonly number[]): Box[] | undefined {
  if (chunks.length === 0) return [];
  if (type.tiles || blockOf(type.dtype) || chunks.length === chunkCountOf(type)) return undefined;
  return chunks.map((chunk) => boxOfChunk(type, chunk));
}

/** Sets the `boxes` of the readings whose arrays are stored alike to the parts that may differ. */
export async function leaveOutCommon(
  [a, b]: readonly Checkpoint[],
  readings: readonly Reading[],
  onProgress: (progress: Progress) => void,
): Promise<void> {
  const areAlike = memoize((one: ArrayType) =>
    memoize((other: ArrayType) => isDeepStrictEqual(one, other)),
  );
  const pairs = readings
    .map((reading) => ({
      reading,
      one: sideOf(a, reading.leaves[0].index),
      other: sideOf(b, reading.leaves[1].index),
    }))
    .filter(({ one, other }) => areAlike(one.type)(other.type))
    // A checksum that covers several arrays is checked only by reads of those.
    .filter(({ one, other }) => ![one, other].some((s) => s.store.checksums?.isGrouped(s.array)));
  for (const group of groupBy(
    pairs,
    ({ one, other }) => `${one.store.first} ${other.store.first}`,
  ).values()) {
    const [{ one, other }] = group;
    const arrays = Uint32Array.from(group.flatMap((pair) => [pair.one.array, pair.other.array]));
    const totalBytes = group.reduce((sum, { reading }) => sum + byteSize(reading.leaves[0]), 0);
    const differing = await runOperation({ context: a.context, totalBytes, onProgress }, (addon) =>
      addon.checkpoint.compare(one.store.handle, other.store.handle, arrays),
    );
    for (const [i, pair] of group.entries())
      pair.reading.boxes = boxesOf(pair.one.type, differing[i]);
  }
}
