// Reading many ranges of the ranks' files in few requests, and expanding those that are compressed.

import { CheckpointError } from '../../base/error.js';
import { callEngine } from '../../engine/engine.js';
import { inRealFile } from '../../format/catalog.js';
import type { Files, FoundFile, Span } from '../../format/files.js';

/** Spans that are no further apart are read as one. */
const MAX_GAP = 4096;
const BATCH_BYTES = 8 * 2 ** 20;

export const firstBytesOf = ({ file, offset, length }: Span, most: number): Span => ({
  file,
  offset,
  length: Math.min(length, most),
});

export function lastBytesOf({ file, offset, length }: Span, most: number): Span {
  const skipped = Math.max(length - most, 0);
  return { file, offset: offset + skipped, length: length - skipped };
}

/** Reads spans that come in the order of their files and offsets. */
async function readMerged(files: Files, spans: readonly Span[]): Promise<Buffer[]> {
  const merged: { file: FoundFile; offset: number; length: number }[] = [];
  const places = spans.map(({ file, offset, length }) => {
    const last = merged.at(-1);
    if (
      last?.file === file &&
      offset >= last.offset &&
      offset <= last.offset + last.length + MAX_GAP
    )
      last.length = Math.max(last.length, offset + length - last.offset);
    else merged.push({ file, offset, length });
    return merged.length - 1;
  });
  const buffers = await files.read(merged);
  return spans.map(({ offset, length }, i) => {
    const at = offset - merged[places[i]].offset;
    return buffers[places[i]].subarray(at, at + length);
  });
}

/** Gives each item the bytes of its spans, in the order of the files and a batch at a time. */
export async function forEachRead<T extends Span>(
  files: Files,
  items: readonly T[],
  spansOf: (item: T) => Span[],
  take: (item: T, bytes: Buffer[]) => Promise<void>,
): Promise<void> {
  const sorted = items.toSorted((a, b) => a.file.number - b.file.number || a.offset - b.offset);
  for (let next = 0; next < sorted.length; ) {
    const batch: [T, Span[]][] = [];
    for (let size = 0; size < BATCH_BYTES && next < sorted.length; next++) {
      const spans = spansOf(sorted[next]);
      batch.push([sorted[next], spans]);
      size += spans.reduce((sum, { length }) => sum + length, 0);
    }
    const buffers = await readMerged(
      files,
      batch.flatMap(([, spans]) => spans),
    );
    let at = 0;
    for (const [item, { length }] of batch) {
      await take(item, buffers.slice(at, at + length));
      at += length;
    }
  }
}

export async function haveSameBytes(files: Files, a: Span, b: Span): Promise<boolean> {
  if (a.length !== b.length) return false;
  for (let left = a.length; left > 0; left -= BATCH_BYTES) {
    const [one, other] = await files.read(
      [a, b].map((span) => firstBytesOf(lastBytesOf(span, left), BATCH_BYTES)),
    );
    if (!one.equals(other)) return false;
  }
  return true;
}

/** At most the first `most` bytes of what a zstd stream expands to. */
export function expand(file: FoundFile, stream: Buffer, most: number): Buffer {
  const bytes = Buffer.allocUnsafe(most);
  const size = callEngine(file.name, (addon) => addon.checkpoint.expandZstd(stream, bytes));
  return bytes.subarray(0, size);
}

/** Files for a parser of a `partOfFile`. If `bytes` are given, they are all of `part`, and spare its reads. */
export function filesFor(files: Files, part: FoundFile, bytes?: Buffer): Files {
  const isAtHand = ({ file }: Span): boolean => file.number === part.number;
  const refuse = (): never => {
    throw new CheckpointError('CORRUPT', `${part.name}: a part of it refers to other files`);
  };
  return {
    read: async (spans) =>
      bytes && spans.every(isAtHand)
        ? spans.map(({ offset, length }) => bytes.subarray(offset, offset + length))
        : files.read(spans.map(inRealFile)),
    addContents: (name, contents) => files.addContents(name, contents),
    find: refuse,
    list: refuse,
    listOcdbt: refuse,
  };
}
