import { type DType, itemSizeOf } from '../base/dtype.js';
import { type Box, byteSize, elementCount, type Shape, sameShape } from '../base/shape.js';
import type { Checkpoint } from '../checkpoint/checkpoint.js';
import type { Target } from '../checkpoint/open.js';
import { engine } from '../engine/engine.js';
import type { Progress } from '../engine/operation.js';
import type { IndexedLeaf } from '../tree/table.js';

/** Enough to keep the disk and the engine's threads busy. A larger window only costs its pages. */
const WINDOW_BYTES_PER_THREAD = 8 * 2 ** 20;
const MAX_WINDOW_BYTES = 64 * 2 ** 20;

/** Some elements of a stored array. */
export interface Piece {
  readonly dtype: DType;
  readonly data: DataView;
}

/** Arrays of one shape that are read side by side, one from each checkpoint. */
export interface Reading {
  readonly leaves: readonly IndexedLeaf[];
  /** The only parts to read, which begin and end with chunks. By default, all is read. */
  boxes?: readonly Box[];
  /** Gets each part once, in no set order. The pieces are valid only during the call. */
  take(pieces: readonly Piece[]): void;
}

interface Part {
  readonly reading: Reading;
  readonly box: Box;
  /** The piece's offset in each checkpoint's window. */
  readonly offset: number;
}

const sizeOf = ({ leaves }: Reading, { shape }: Box): number =>
  leaves.reduce((sum, { dtype }) => sum + byteSize({ dtype, shape }), 0);

const boxesOf = ({ boxes, leaves: [{ shape }] }: Reading): readonly Box[] =>
  boxes ?? [{ start: shape.map(() => 0), shape }];

/** Groups of parts that fit a window together, or else are one chunk. */
function* planBatches(
  checkpoints: readonly Checkpoint[],
  readings: readonly Reading[],
): Generator<{ parts: Part[]; size: number }> {
  const { memoryBudget, threads } = engine().status().settings;
  const window = Math.min(memoryBudget / 4, threads * WINDOW_BYTES_PER_THREAD, MAX_WINDOW_BYTES);
  let batch = { parts: [] as Part[], size: 0 };
  for (const reading of readings) {
    const { leaves } = reading;
    const itemSize = Math.max(...leaves.map(({ dtype }) => itemSizeOf(dtype)));
    const chunk = leaves
      .map(({ index }, side) => checkpoints[side].chunkShapeOf(index))
      .reduce((a, b) => (elementCount(a) >= elementCount(b) ? a : b));
    for (const box of cutIntoPieces(boxesOf(reading), chunk, window / itemSize)) {
      const size = 8 * Math.ceil((elementCount(box.shape) * itemSize) / 8);
      if (batch.size > 0 && batch.size + size > window) {
        yield batch;
        batch = { parts: [], size: 0 };
      }
      batch.parts.push({ reading, box, offset: batch.size });
      batch.size += size;
    }
  }
  if (batch.size > 0) yield batch;
}

/** Passes arrays of any size through one window of memory for each checkpoint. Throws on damage. */
export async function readInPieces(
  checkpoints: readonly Checkpoint[],
  readings: readonly Reading[],
  onProgress: (progress: Progress) => void,
): Promise<void> {
  const unread = readings.filter(({ boxes }) => boxes?.length !== 0);
  let [bytes, totalBytes] = [0, 0];
  for (const reading of unread)
    for (const box of boxesOf(reading)) totalBytes += sizeOf(reading, box);
  let windows = checkpoints.map(() => new ArrayBuffer(0));
  for (const { parts, size } of planBatches(checkpoints, unread)) {
    const freshTargets = windows[0].byteLength < size;
    if (freshTargets) windows = checkpoints.map(() => new ArrayBuffer(size));
    const pieces = parts.map(({ reading, box, offset }) =>
      reading.leaves.map(({ dtype }, side) => ({
        dtype,
        data: new DataView(windows[side], offset, byteSize({ dtype, shape: box.shape })),
      })),
    );
    for (const [side, checkpoint] of checkpoints.entries()) {
      const targets = parts.map(({ reading, box: { start, shape } }, i): Target => {
        const [leaf, memory] = [reading.leaves[side], pieces[i][side].data];
        return [leaf.index, sameShape(shape, leaf.shape) ? memory : [{ start, shape, memory }]];
      });
      await checkpoint.read([targets], { onlyTargets: true, freshTargets });
    }
    parts.forEach(({ reading, box }, i) => {
      reading.take(pieces[i]);
      bytes += sizeOf(reading, box);
    });
    onProgress({ bytes, totalBytes });
  }
}

/**
 * Cuts boxes into smaller ones of whole chunks, so that reading them in turn reads no chunk twice. Each
 * has at most `maxElements`, unless it is a single chunk.
 */
function cutIntoPieces(boxes: readonly Box[], chunk: Shape, maxElements: number): Box[] {
  const pieces: Box[] = [];
  for (const { start: corner, shape } of boxes) {
    if (elementCount(shape) === 0) continue;
    const piece = shape.map((length, axis) => Math.min(length, chunk[axis]));
    for (let axis = shape.length - 1; axis >= 0; axis--) {
      const times = Math.max(Math.floor(maxElements / elementCount(piece)), 1);
      piece[axis] = Math.min(piece[axis] * times, shape[axis]);
    }
    const start = shape.map(() => 0);
    for (let axis = 0; axis >= 0; ) {
      pieces.push({
        start: start.map((at, axis) => corner[axis] + at),
        shape: piece.map((length, i) => Math.min(length, shape[i] - start[i])),
      });
      for (axis = shape.length - 1; axis >= 0; axis--) {
        start[axis] += piece[axis];
        if (start[axis] < shape[axis]) break;
        start[axis] = 0;
      }
    }
  }
  return pieces;
}
