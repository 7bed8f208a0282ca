import { runOperation } from '../engine/operation.js';
import { allocateOnDevices, DeviceTensor } from '../sharding/device-tensor.js';
import { type Contents, isOnGpuQueues } from '../tree/array-leaf.js';
import { transferWithGpus } from './gpu-transfer.js';
import { type Move, shardsOf, startMoves } from './native-transfer.js';

const isOutOfReach = (contents: Contents): boolean =>
  contents instanceof DeviceTensor && !contents.sharding.isAddressable;

function start(moves: readonly Move[]): Promise<void> {
  return runOperation(
    ...startMoves(
      moves.map(({ spec, from, to }) => ({
        spec,
        from: shardsOf(from, spec),
        to: shardsOf(to, spec),
      })),
    ),
  );
}

/** Queues the copies on their devices before it returns. */
export async function transfer(all: readonly Move[]): Promise<void> {
  const usesGpu = ({ from, to }: Move): boolean => isOnGpuQueues(from) || isOnGpuQueues(to);
  const moves = all.filter((move) => !usesGpu(move));
  const needsStop = (move: Move): boolean => isOutOfReach(move.from) && isOutOfReach(move.to);
  const started = [start(moves.filter((move) => !needsStop(move)))];
  if (moves.length < all.length) started.push(transferWithGpus(all.filter(usesGpu)));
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
