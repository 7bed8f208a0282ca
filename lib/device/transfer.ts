import { CheckpointError } from '../base/error.js';
import { type Box, elementCount, formatSpec } from '../base/shape.js';
import { runOperation } from '../engine/operation.js';
import { type Contents, isOnGpuQueues } from '../tree/array-leaf.js';
import { allocateOnDevices, DeviceTensor } from './device-tensor.js';
import { type Move, shardsOf, startMoves } from './native-transfer.js';
import { transferWithGpus } from './webgpu/transfer.js';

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

/** No tensor travels between processes but through a checkpoint. */
function checkIsHere({ spec, from, to }: Move): void {
  if (!(from instanceof DeviceTensor && from.sharding.isInCluster)) return;
  const held = [
    ...new Map(from.nativeShards().map((box) => [`${box.start}:${box.shape}`, box])).values(),
  ];
  const wanted = isOnGpuQueues(to) ? to.gpuShards() : shardsOf(to, spec);
  const shared = (a: Box, b: Box): number =>
    elementCount(
      a.start.map((start, axis) =>
        Math.max(
          0,
          Math.min(start + a.shape[axis], b.start[axis] + b.shape[axis]) -
            Math.max(start, b.start[axis]),
        ),
      ),
    );
  if (
    wanted.every(
      (box) => held.reduce((sum, part) => sum + shared(box, part), 0) === elementCount(box.shape),
    )
  )
    return;
  throw new CheckpointError(
    'UNSUPPORTED',
    `Cannot move a tensor of ${formatSpec(spec)}: other processes hold parts of it. Use its shards, or save it and restore it with another sharding`,
  );
}

/** Queues the copies on their devices before it returns. */
export async function transfer(all: readonly Move[]): Promise<void> {
  for (const move of all) checkIsHere(move);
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
