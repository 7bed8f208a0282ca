import type { DType } from '../base/dtype.js';
import { checkOptions } from '../base/options.js';
import type { Tensor } from '../base/tensor.js';
import type { Source } from '../storage/source.js';
import {
  readSlice,
  type SliceRange,
  type TensorReadOptions,
  tensorReadRules,
} from './read-tensors.js';
import { CheckpointReader } from './reader.js';
import { checkTensorPath, TensorIndex } from './tensor-index.js';

export type { SliceRange };

/**
 * Restores part of one tensor, and reads only the chunks that it touches. `leafPath` is as `select`
 * takes it. Dimensions without a range are whole. For many slices, use `openCheckpoint`.
 *
 * @example
 * const rows = await restoreSlice('runs/a', 'params.embedding', [[100, 200]]);
 */
export async function restoreSlice<D extends DType = DType>(
  source: Source,
  leafPath: string,
  ranges: readonly SliceRange[] = [],
  options: TensorReadOptions<D> = {},
): Promise<Tensor<D>> {
  checkTensorPath(leafPath);
  checkOptions('restoreSlice()', options, tensorReadRules);
  return CheckpointReader.use(source, 'restore', options.signal, (reader) => {
    reader.checkWhole();
    const node = new TensorIndex(reader.tree.root).find(leafPath, reader.context);
    return readSlice(reader, node, ranges, options) as Promise<Tensor<D>>;
  });
}
