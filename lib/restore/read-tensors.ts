import { castProblem, type DType, dtypeNames } from '../base/dtype.js';
import { CheckpointError, invalidArgument } from '../base/error.js';
import { aBoolean, aFunction, aSignal, isIntegerIn, oneOf } from '../base/options.js';
import { type Box, byteSize, formatSpec, sameShape, shapeProblem } from '../base/shape.js';
import type { Tensor } from '../base/tensor.js';
import { checkFitsInMemory } from '../device/device-tensor.js';
import type { Watch } from '../engine/operation.js';
import { allocateLeaf } from '../tree/array-leaf.js';
import type { ArrayNode } from '../tree/node.js';
import type { CheckpointReader } from './reader.js';
import { allocateShared } from './shared-memory.js';

/** Part of a dimension, from `start` up to but not including `stop`; or `null` for all of it. */
export type SliceRange = readonly [start: number, stop: number] | null;

/** For reading one tensor, or a part of it. */
export interface TensorReadOptions<D extends DType = DType> extends Watch {
  /** The dtype to give it, of any family. */
  readonly cast?: D;
  /** Puts it in a SharedArrayBuffer, so that a worker gets it without a copy. */
  readonly shared?: boolean;
}

export const tensorReadRules = {
  cast: oneOf(...dtypeNames),
  shared: aBoolean,
  signal: aSignal,
  onProgress: aFunction,
};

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

/** Reads a box of each node, by default all of it, into a new Tensor of the node's dtype. */
export async function readTensors(
  reader: CheckpointReader,
  wanted: readonly { readonly node: ArrayNode; readonly box?: Box }[],
  { shared, signal, onProgress }: Omit<TensorReadOptions, 'cast'>,
): Promise<Tensor[]> {
  const specs = wanted.map(({ node, box }) => ({ shape: (box ?? node).shape, dtype: node.dtype }));
  const problem = specs.map(shapeProblem).find(Boolean);
  if (problem) throw new CheckpointError('INVALID_ARGUMENT', `${reader.context}: ${problem}`);
  const totalBytes = specs.reduce((sum, spec) => sum + byteSize(spec), 0);
  checkFitsInMemory(totalBytes, reader.context);
  const allocate = shared ? allocateShared : allocateLeaf;
  const tensors = specs.map((spec) => allocate('Tensor', spec).object as Tensor);
  const targets = wanted.map(({ node, box }, i) => {
    const memory = tensors[i].data;
    const isWhole = box === undefined || sameShape(box.shape, node.shape);
    return [node.index, isWhole ? memory : [{ ...box, memory }], node.dtype] as const;
  });
  const watch = { totalBytes, signal, onProgress };
  await reader.read({ ...watch, targets, onlyTargets: true, freshTargets: true });
  reader.checkWhole();
  return tensors;
}

export async function readSlice(
  reader: CheckpointReader,
  node: ArrayNode,
  ranges: readonly SliceRange[],
  { cast: dtype = node.dtype, ...options }: TensorReadOptions,
): Promise<Tensor> {
  const problem = castProblem(node.dtype, dtype);
  if (problem) throw new CheckpointError('INVALID_ARGUMENT', `${reader.context}: ${problem}`);
  const wanted = { node: { ...node, dtype }, box: boxOf(node, ranges) };
  return (await readTensors(reader, [wanted], options))[0];
}
