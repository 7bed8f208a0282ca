import type { NativeShard } from '../engine/binding.js';
import { canLend } from '../engine/engine.js';
import { runOperation } from '../engine/operation.js';
import { allocateOnDevices, DeviceTensor } from '../sharding/device-tensor.js';
import { itemSizeOf } from '../tensor/dtype.js';
import type { TensorSpec } from '../tensor/shape.js';
import type { Contents } from '../tree/array-leaf.js';

/** One tensor's bytes, to be copied. At least one side is on devices. */
export interface Move {
  readonly spec: TensorSpec;
  readonly from: Contents;
  readonly to: Contents;
}

function shardsOf(contents: Contents, { shape }: TensorSpec): NativeShard[] {
  if (contents instanceof DeviceTensor) return contents.nativeShards();
  const { buffer, byteOffset, byteLength } = contents;
  const memory = canLend(contents)
    ? contents
    : new DataView(buffer.slice(byteOffset, byteOffset + byteLength));
  return [{ start: shape.map(() => 0), shape, memory }];
}

const isOutOfReach = (contents: Contents): boolean =>
  contents instanceof DeviceTensor && !contents.sharding.isAddressable;

function start(moves: readonly Move[]): Promise<void> {
  const native = moves.map(({ spec, from, to }) => ({
    rank: spec.shape.length,
    itemSize: itemSizeOf(spec.dtype),
    from: shardsOf(from, spec),
    to: shardsOf(to, spec),
  }));
  return runOperation({ context: 'Cannot move the tensors' }, (addon) => addon.transfer(native));
}

/** Queues the copies on their devices before it returns. */
export async function transfer(moves: readonly Move[]): Promise<void> {
  const needsStop = (move: Move): boolean => isOutOfReach(move.from) && isOutOfReach(move.to);
  const started = [start(moves.filter((move) => !needsStop(move)))];
  try {
    for (const { spec, from, to } of moves.filter(needsStop)) {
      // Its pages are taken when the first copy runs, and freed when the second has.
      using stop = allocateOnDevices(
        spec,
        (to as DeviceTensor).sharding.withMemoryKind('unpinned_host'),
      );
      started.push(start([{ spec, from, to: stop }]), start([{ spec, from: stop, to }]));
    }
  } finally {
    await Promise.allSettled(started);
  }
  await Promise.all(started);
}
