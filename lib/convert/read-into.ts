import { itemSizeOf } from '../base/dtype.js';
import { byteSize, elementCount } from '../base/shape.js';
import type { NativeArray } from '../engine/binding.js';
import type { Progress, Watch } from '../engine/operation.js';
import type { CheckpointReader } from '../restore/reader.js';
import type { ArrayNode } from '../tree/node.js';

/** Reads only these arrays, each cast to its node's dtype. Progress is in bytes after the cast. */
export async function readInto(
  reader: CheckpointReader,
  parts: readonly { readonly node: ArrayNode; readonly to: NativeArray }[],
  { signal, onProgress }: Watch,
): Promise<void> {
  let [before, after] = [0, 0];
  for (const { node } of parts) {
    before +=
      elementCount(node.shape) * itemSizeOf(reader.locate(node.source ?? node.index).type.dtype);
    after += byteSize(node);
  }
  const report = ({ bytes }: Progress): void =>
    onProgress?.({ bytes: Math.floor((bytes / Math.max(before, 1)) * after), totalBytes: after });
  await reader.read({
    targets: parts.map(({ node, to }) => [node.source ?? node.index, to, node.dtype]),
    onlyTargets: true,
    totalBytes: before,
    signal,
    onProgress: onProgress && report,
  });
  reader.checkWhole();
}
