import type { DType } from '../base/dtype.js';
import { CheckpointError, invalidArgument } from '../base/error.js';
import { aFunction, aSignal, checkOptions, isIntegerIn } from '../base/options.js';
import { type Box, byteSize, formatSpec } from '../base/shape.js';
import type { Tensor } from '../base/tensor.js';
import { checkFitsInMemory } from '../device/device-tensor.js';
import type { Watch } from '../engine/operation.js';
import type { Source } from '../storage/source.js';
import { allocateLeaf } from '../tree/array-leaf.js';
import { type ArrayNode, formatPath, walk } from '../tree/node.js';
import { CheckpointReader } from './reader.js';

/** Part of a dimension, from `start` up to but not including `stop`; or `null` for all of it. */
export type SliceRange = readonly [start: number, stop: number] | null;

function findLeaf({ tree, context }: CheckpointReader, leafPath: string): ArrayNode {
  let found: ArrayNode | undefined;
  walk(tree.root, (node, keys) => {
    const leaf = node.type === 'ref' ? node.target : node;
    if (leaf.type === 'array' && found === undefined && formatPath(keys) === leafPath) found = leaf;
  });
  if (found) return found;
  throw new CheckpointError(
    'NOT_FOUND',
    `${context}: it has no tensor at ${leafPath}; inspect() lists the paths`,
  );
}

function boxOf(node: ArrayNode, ranges: readonly SliceRange[]): Box {
  if (!Array.isArray(ranges) || ranges.length > node.shape.length) {
    throw invalidArgument(
      `The ranges for ${formatSpec(node)}`,
      `an array of at most ${node.shape.length}`,
      ranges,
    );
  }
  const bounds = node.shape.map((length, axis) => {
    const range: unknown = ranges[axis] ?? [0, length];
    if (
      Array.isArray(range) &&
      range.length === 2 &&
      isIntegerIn(range[0], 0) &&
      isIntegerIn(range[1], range[0], length)
    )
      return range;
    throw invalidArgument(
      `The range for dimension ${axis} of ${formatSpec(node)}`,
      `null or [start, stop] within 0 to ${length}`,
      range,
    );
  });
  return {
    start: bounds.map(([start]) => start),
    shape: bounds.map(([start, stop]) => stop - start),
  };
}

/**
 * Restores part of one tensor, and reads only the chunks that it touches. `leafPath` is as
 * `inspect` gives it. Dimensions without a range are whole.
 *
 * @example
 * const rows = await restoreSlice('runs/a', 'params.embedding', [[100, 200]]);
 */
export async function restoreSlice<D extends DType = DType>(
  source: Source,
  leafPath: string,
  ranges: readonly SliceRange[] = [],
  options: Watch = {},
): Promise<Tensor<D>> {
  if (typeof leafPath !== 'string')
    throw invalidArgument('The path of the leaf', "a string such as 'params.w'", leafPath);
  checkOptions('restoreSlice()', options, { signal: aSignal, onProgress: aFunction });
  return CheckpointReader.use(source, 'restore', options.signal, async (reader) => {
    reader.checkWhole();
    const node = findLeaf(reader, leafPath);
    const box = boxOf(node, ranges);
    const spec = { shape: box.shape, dtype: node.dtype };
    checkFitsInMemory(byteSize(spec), reader.context);
    const slice = allocateLeaf('Tensor', spec).object as Tensor<D>;
    const targets = [[node.index, [{ ...box, memory: slice.data }]]] as const;
    await reader.read({ ...options, targets, onlyTargets: true, totalBytes: byteSize(spec) });
    reader.checkWhole();
    return slice;
  });
}
