// The `into` of the read of one tensor.

import { byteLengthOf, castProblem, copyBytes, type DType } from '../base/dtype.js';
import { CheckpointError, callerError, invalidArgument, withNote } from '../base/error.js';
import { byteSize, formatSpec, sameShape, type TensorSpec } from '../base/shape.js';
import { canLend } from '../engine/engine.js';
import { allocateTensor } from '../tree/leaves.js';
import { Tensor, tensor } from '../tree/tensor.js';

/** What `into` is as a Tensor. A typed array has one dimension, as in a template. */
export function asTensor(into: unknown, context: string): Tensor {
  if (!ArrayBuffer.isView(Object(into).data ?? into) || into instanceof DataView) {
    const expected =
      "a Tensor or a typed array (for a device's or a framework's tensor, use restore())";
    throw invalidArgument('The option into', expected, into);
  }
  try {
    const checked = tensor(into as Tensor); // Its buffer may be lost.
    return into instanceof Tensor ? into : checked;
  } catch (error) {
    throw callerError(`${context}: into cannot be used`, error);
  }
}

/** Throws unless `into` has the shape and dtype of what is read. */
export function checkFits(into: Tensor, spec: TensorSpec, stored: DType, context: string): void {
  const hasShape = sameShape(into.shape, spec.shape);
  if (hasShape && into.dtype === spec.dtype) return;
  const message = `the read gives ${formatSpec(spec)}, and into is ${formatSpec(into)}`;
  const advice =
    hasShape && !castProblem(stored, into.dtype)
      ? ' To convert to its dtype, pass cast: true.'
      : '';
  throw new CheckpointError('MISMATCH', `${context}: ${message}; it was not touched.${advice}`, {
    problems: [{ message }],
  });
}

/** Has `read` write to the tensor, through a bounce buffer if the engine cannot hold its memory. */
export async function fill(
  into: Tensor,
  context: string,
  read: (to: Tensor) => Promise<unknown>,
): Promise<Tensor> {
  const to = canLend(into.data) ? into : allocateTensor(into);
  try {
    await read(to);
  } catch (error) {
    throw to === into ? withNote(error, 'The tensor in into may be partly overwritten.') : error;
  }
  if (byteLengthOf(into.data) !== byteSize(into)) {
    const message = `${context}: the buffer of into was transferred or resized meanwhile`;
    throw new CheckpointError('INVALID_ARGUMENT', message);
  }
  if (to !== into) copyBytes(to.data, into.data);
  return into;
}
