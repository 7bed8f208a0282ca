import { DeviceTensor } from '../device/device-tensor.js';
import type { ArrayLeaf } from '../tree/array-leaf.js';

/** Targets that share bytes, as tied weights do. Threads must not decode into those at once. */
export function findOverlapping(targets: ReadonlyMap<number, ArrayLeaf>): Set<number> {
  const byBuffer = new Map<object, { index: number; start: number; end: number }[]>();
  const add = (buffer: object, index: number, start: number, size: number): void => {
    if (size === 0) return;
    const ranges = byBuffer.get(buffer) ?? [];
    ranges.push({ index, start, end: start + size });
    byBuffer.set(buffer, ranges);
  };
  for (const [index, { contents }] of targets) {
    if (contents instanceof DeviceTensor) add(contents, index, 0, 1);
    for (const { memory } of contents instanceof DeviceTensor ? contents.memoryShards() : [])
      if (memory.range) add(memory.range.buffer, index, memory.range.offset, memory.range.size);
    for (const view of contents instanceof DeviceTensor ? contents.existingViews() : [contents]) {
      add(view.buffer, index, view.byteOffset, view.byteLength);
    }
  }
  const overlapping = new Set<number>();
  for (const ranges of byBuffer.values()) {
    let furthest = ranges.sort((a, b) => a.start - b.start)[0];
    for (const range of ranges.slice(1)) {
      // Replicas of one tensor may be the same array.
      const isReplica = range.index === furthest.index && range.start === furthest.start;
      if (range.start < furthest.end && !isReplica)
        overlapping.add(range.index).add(furthest.index);
      if (range.end > furthest.end) furthest = range;
    }
  }
  return overlapping;
}
