// The arithmetic that merges models. Tensors give a Tensor at once, and a lazy one gives a lazy one.

import { CheckpointError, invalidArgument } from '../base/error.js';
import { formatSpec, sameShape } from '../base/shape.js';
import { callEngine } from '../engine/engine.js';
import { type LazyTensor, lazyTypeOf } from '../tree/lazy-tensor.js';
import type { Tensor } from '../tree/tensor.js';
import { resultFrom } from './computed.js';
import { type AnyTensor, checkTensor } from './rearrange.js';

function checkFloats(functionName: string, given: AnyTensor): void {
  checkTensor(functionName, given);
  if (!given.dtype.includes('float'))
    throw invalidArgument(`The dtype for ${functionName}`, 'one of real floats', given.dtype);
}

/**
 * Multiplies each tensor by its weight, and adds them up. The tensors are floats of one shape, and may
 * differ in dtype. The sum is taken in float64, and rounded once to the dtype of the first. If any
 * tensor is lazy, so is the result, and reading it holds all of them in memory. It is then stored as
 * the same kind of leaf as the first, such as a bare `Float32Array`.
 *
 * @throws `INVALID_ARGUMENT` The shapes differ, a dtype is no real float, or there is not one finite
 * weight for each tensor.
 * @throws `LIMIT` A sum is out of the dtype's range.
 * @throws `UNSUPPORTED` A tensor is in GGUF's blocks.
 * @example
 * const [a, b] = [tensor(Float32Array.of(1, 2)), tensor(Float32Array.of(3, 6))];
 * weightedSum([a, b], [0.5, 0.5]).data; // => Float32Array.of(2, 4)
 */
export function weightedSum<const T extends readonly Tensor[]>(
  tensors: T,
  weights: readonly number[],
): Tensor<T[0]['dtype']>;
export function weightedSum<const T extends readonly AnyTensor[]>(
  tensors: T,
  weights: readonly number[],
): LazyTensor<T[0]['dtype']>;
export function weightedSum(
  given: readonly AnyTensor[],
  givenWeights: readonly number[],
): AnyTensor {
  if (!Array.isArray(given) || given.length === 0)
    throw invalidArgument('The tensors of weightedSum()', 'an array of at least one', given);
  const terms: AnyTensor[] = [...given];
  const [first] = terms;
  for (const term of terms) {
    checkFloats('weightedSum()', term);
    if (sameShape(term.shape, first.shape)) continue;
    const message = `Cannot add ${formatSpec(first)} and ${formatSpec(term)}: their shapes differ`;
    throw new CheckpointError('INVALID_ARGUMENT', message);
  }
  const weights: number[] = Array.isArray(givenWeights) ? [...givenWeights] : [];
  if (weights.length !== terms.length || !weights.every(Number.isFinite)) {
    const wanted = 'an array of one finite number for each tensor';
    throw invalidArgument('The weights of weightedSum()', wanted, givenWeights);
  }
  return resultFrom(lazyTypeOf(first), terms, (tensors, data) =>
    callEngine('Cannot take the sum', (addon) => addon.view.weightedSum(tensors, weights, data)),
  );
}

/**
 * Multiplies two matrices of floats, in float32, or in float64 if either is. It runs on
 * the calling thread, and is meant for a short inner axis, such as a LoRA's rank. Its last bits may
 * depend on the processor. If either matrix is lazy, so is the result.
 *
 * @throws `INVALID_ARGUMENT` The shapes are not `[m, k]` and `[k, n]`, or a dtype is no real float.
 * @throws `UNSUPPORTED` A matrix is in GGUF's blocks.
 * @example
 * const up = tensor(Float32Array.of(1, 2), { shape: [2, 1] });
 * const down = tensor(Float32Array.of(3, 4), { shape: [1, 2] });
 * matmul(up, down).data; // => Float32Array.of(3, 4, 6, 8)
 */
export function matmul(left: Tensor, right: Tensor): Tensor<'float32' | 'float64'>;
export function matmul(left: AnyTensor, right: AnyTensor): LazyTensor<'float32' | 'float64'>;
export function matmul(left: AnyTensor, right: AnyTensor): AnyTensor {
  const both = [left, right];
  for (const matrix of both) checkFloats('matmul()', matrix);
  const [[rows, inner], [otherInner, columns]] = [left.shape, right.shape];
  if (both.some(({ shape }) => shape.length !== 2) || inner !== otherInner) {
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      `Cannot multiply ${formatSpec(left)} by ${formatSpec(right)}: the shapes must be [m, k] and [k, n]`,
    );
  }
  const dtype = both.some((matrix) => matrix.dtype === 'float64') ? 'float64' : 'float32';
  const spec = { shape: [rows, columns], dtype } as const;
  return resultFrom(spec, both, ([a, b], data) =>
    callEngine('Cannot multiply', (addon) => addon.view.matmul(a, b, { ...spec, data }, inner)),
  );
}
