import { itemSizeOf } from '../base/dtype.js';
import type { TensorSpec } from '../base/shape.js';
import type { NativeShard } from '../engine/binding.js';
import { canLend } from '../engine/engine.js';
import type { OperationOptions, Start } from '../engine/operation.js';
import type { Contents } from '../tree/array-leaf.js';
import { DeviceTensor } from './device-tensor.js';

/** One tensor's bytes, to be copied. At least one side is on devices. */
export interface Move {
  readonly spec: TensorSpec;
  readonly from: Contents;
  readonly to: Contents;
}

export interface ShardMove {
  readonly spec: TensorSpec;
  readonly from: readonly NativeShard[];
  readonly to: readonly NativeShard[];
}

export function shardsOf(contents: Contents, { shape }: TensorSpec): NativeShard[] {
  if (contents instanceof DeviceTensor) return contents.nativeShards();
  const { buffer, byteOffset, byteLength } = contents;
  const memory = canLend(contents)
    ? contents
    : new DataView(buffer.slice(byteOffset, byteOffset + byteLength));
  return [{ start: shape.map(() => 0), shape, memory }];
}

/** The arguments of the operation that makes the copies. */
export function startMoves(moves: readonly ShardMove[]): [OperationOptions, Start<void>] {
  const native = moves.map(({ spec, from, to }) => ({
    rank: spec.shape.length,
    itemSize: itemSizeOf(spec.dtype),
    from,
    to,
  }));
  return [{ context: 'Cannot move the tensors' }, (addon) => addon.transfer(native)];
}
