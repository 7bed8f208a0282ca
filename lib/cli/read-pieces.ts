import { type DType, itemSizeOf, partsOf } from '../base/dtype.js';
import { type Box, byteSize, elementCount, type Shape } from '../base/shape.js';
import type { Checkpoint } from '../checkpoint/checkpoint.js';
import { engine } from '../engine/engine.js';
import type { Progress } from '../engine/operation.js';
import type { IndexedLeaf } from '../tree/table.js';
import { castView } from '../tree/tensor.js';

/** Enough to keep the disk and the engine's threads busy. */
const MAX_WINDOW_BYTES = 64 * 2 ** 20;
/** The length of a block, chosen so that a block of doubles stays in the cache. */
const BLOCK_LENGTH = 16_384;

/** Some elements of a stored array. */
export interface Piece {
  readonly dtype: DType;
  readonly bytes: DataView;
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

const sum = (numbers: readonly number[]): number => numbers.reduce((a, b) => a + b, 0);

const boxesOf = ({ boxes, leaves: [{ shape }] }: Reading): readonly Box[] =>
  boxes ?? [{ start: shape.map(() => 0), shape }];

/** Groups of parts that fit a window together, or else are one chunk. */
function* planBatches(
  checkpoints: readonly Checkpoint[],
  readings: readonly Reading[],
): Generator<{ parts: Part[]; size: number }> {
  const window = Math.min(engine().status().settings.memoryBudget / 4, MAX_WINDOW_BYTES);
  let batch = { parts: [] as Part[], size: 0 };
  for (const reading of readings) {
    const { leaves } = reading;
    const itemSize = Math.max(...leaves.map(({ dtype }) => itemSizeOf(dtype)));
    const chunk = leaves
      .map(({ index }, side) => checkpoints[side].chunkShapeOf(index))
      .reduce((a, b) => (elementCount(a) >= elementCount(b) ? a : b));
    for (const box of boxesOf(reading).flatMap((one) => [
      ...cutIntoPieces(one, chunk, window / itemSize),
    ])) {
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
  const totalBytes = sum(
    readings.flatMap((reading) =>
      boxesOf(reading).flatMap(({ shape }) =>
        reading.leaves.map(({ dtype }) => byteSize({ dtype, shape })),
      ),
    ),
  );
  let bytes = 0;
  let windows = checkpoints.map(() => new ArrayBuffer(0));
  for (const { parts, size } of planBatches(checkpoints, readings)) {
    if (windows[0].byteLength < size) windows = checkpoints.map(() => new ArrayBuffer(size));
    const pieces = parts.map(({ reading, box, offset }) =>
      reading.leaves.map(({ dtype }, side) => ({
        dtype,
        bytes: new DataView(windows[side], offset, byteSize({ dtype, shape: box.shape })),
      })),
    );
    for (const [side, checkpoint] of checkpoints.entries()) {
      const targets = parts.map(
        ({ reading, box }, i) =>
          [reading.leaves[side].index, [{ ...box, memory: pieces[i][side].bytes }]] as const,
      );
      await checkpoint.read([targets], { onlyTargets: true });
    }
    for (const [i, { reading }] of parts.entries()) reading.take(pieces[i]);
    bytes += sum(pieces.flat().map((piece) => piece.bytes.byteLength));
    onProgress({ bytes, totalBytes });
  }
}

const blocks: Float64Array[] = [];

/** The pieces as doubles, a block at a time. A complex number is two of them. */
export function* blocksOf(pieces: readonly Piece[]): Generator<Float64Array[]> {
  const length =
    (pieces[0].bytes.byteLength / itemSizeOf(pieces[0].dtype)) * partsOf(pieces[0].dtype);
  for (let start = 0; start < length; start += BLOCK_LENGTH) {
    const count = Math.min(BLOCK_LENGTH, length - start);
    yield pieces.map(({ dtype, bytes }, side) => {
      const size = itemSizeOf(dtype) / partsOf(dtype);
      blocks[side] ??= new Float64Array(BLOCK_LENGTH);
      const block = blocks[side].subarray(0, count);
      const source = new DataView(bytes.buffer, bytes.byteOffset + start * size, count * size);
      castView(dtype, source, { dtype: partsOf(dtype) === 2 ? 'complex128' : 'float64' }, block);
      return block;
    });
  }
}

/**
 * Cuts a box into smaller ones of whole chunks, so that reading them in turn reads no chunk twice. Each
 * has at most `maxElements`, unless it is a single chunk.
 */
function* cutIntoPieces(
  { start: corner, shape }: Box,
  chunk: Shape,
  maxElements: number,
): Generator<Box> {
  if (elementCount(shape) === 0) return;
  const piece = shape.map((length, axis) => Math.min(length, chunk[axis]));
  for (let axis = shape.length - 1; axis >= 0; axis--) {
    const times = Math.max(Math.floor(maxElements / elementCount(piece)), 1);
    piece[axis] = Math.min(piece[axis] * times, shape[axis]);
  }
  const start = shape.map(() => 0);
  for (let axis = 0; axis >= 0; ) {
    yield {
      start: start.map((at, axis) => corner[axis] + at),
      shape: piece.map((length, i) => Math.min(length, shape[i] - start[i])),
    };
    for (axis = shape.length - 1; axis >= 0; axis--) {
      start[axis] += piece[axis];
      if (start[axis] < shape[axis]) break;
      start[axis] = 0;
    }
  }
}
