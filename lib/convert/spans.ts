// Joins many small tensors that follow each other in a file, so that the engine takes them as one.

import { subByteBitsOf } from '../base/dtype.js';
import { startMoves } from '../devices/transfer.js';
import { engine } from '../engine/engine.js';
import { runOperation, type Watch } from '../engine/operation.js';
import type { Held } from '../engine/records.js';
import { packedSizeOf } from '../format/array-type.js';
import { wholeShardOf } from '../tree/sharded.js';
import type { IndexedLeaf } from '../tree/table.js';
import type { Fill, Part } from './fill.js';
import { SMALL_BYTES } from './snapshot.js';

/** A Span is a range of a file: one tensor, or small ones that are put together in memory first. */
export interface Span {
  readonly leaves: readonly IndexedLeaf[];
  readonly size: number;
}

/** Joined tensors are written last, and each gap that they leave until then costs a write. */
const MIN_JOINED = 32;
const MAX_JOINED_BYTES = 64 * 2 ** 20;

const isSmall = ({ bytes, dtype, sharding }: IndexedLeaf): boolean =>
  bytes < SMALL_BYTES && !sharding && !subByteBitsOf(dtype);

/** The spans of each file, given its tensors in their order. */
export function spansOf(files: readonly (readonly IndexedLeaf[])[]): Span[][] {
  let room = Math.min(MAX_JOINED_BYTES, engine().status().settings.memoryBudget / 16);
  return files.map((leaves) => {
    const spans: Span[] = [];
    for (let first = 0; first < leaves.length; ) {
      let [end, size] = [first, 0];
      while (end < leaves.length && isSmall(leaves[end]) && size + leaves[end].bytes <= room)
        size += leaves[end++].bytes;
      const run = leaves.slice(first, Math.max(end, first + 1));
      first += run.length;
      if (run.length < MIN_JOINED || size === 0) {
        for (const leaf of run) spans.push({ leaves: [leaf], size: packedSizeOf(leaf) });
      } else {
        spans.push({ leaves: run, size });
        room -= size;
      }
    }
    return spans;
  });
}

/** Lets `fill` write the spans. `places` has the memory of each, and gets any more that is to be released. */
export async function fillSpans(
  spans: readonly Span[],
  places: Held<'memory'>[],
  fill: Fill,
  watch: Watch,
  context: string,
): Promise<void> {
  const parts: Part[] = [];
  const joined = spans.flatMap(({ leaves, size }, i) => {
    if (leaves.length === 1) {
      const [leaf] = leaves;
      const bits = subByteBitsOf(leaf.dtype);
      if (bits) places.push(engine().output.packInto(places[i], bits));
      parts.push({ leaf, to: [wholeShardOf(leaf, places[bits ? places.length - 1 : i])] });
      return [];
    }
    const buffer = new ArrayBuffer(size);
    let offset = 0;
    for (const leaf of leaves) {
      parts.push({ leaf, to: new Uint8Array(buffer, offset, leaf.bytes) });
      offset += leaf.bytes;
    }
    const spec = { shape: [size], dtype: 'uint8' } as const;
    return {
      spec,
      from: [wholeShardOf(spec, new Uint8Array(buffer))],
      to: [wholeShardOf(spec, places[i])],
    };
  });
  await fill(
    parts.filter(({ leaf }) => leaf.bytes > 0),
    watch,
    context,
  );
  if (joined.length > 0)
    await runOperation({ context, signal: watch.signal }, startMoves(joined)[1]);
}
