import { CheckpointError } from '../../base/error.js';
import { byteSize, sameShape } from '../../base/shape.js';
import type { NativeShard } from '../../engine/binding.js';
import { engine } from '../../engine/engine.js';
import { Operation } from '../../engine/operation.js';
import { isOnGpuQueues } from '../../tree/array-leaf.js';
import type { DeviceTensor } from '../device-tensor.js';
import { type GpuMemory, readFromGpus } from '../gpu-queue.js';
import { type Move, type ShardMove, shardsOf, startMoves } from '../native-transfer.js';

type Write = readonly [GpuMemory, ArrayBufferView];

/** The engine cuts and joins shards, and needs a device to do it on. */
const CPU = 0;

/**
 * Moves to, from and between GPU queues. What a GPU holds is read back first, and what it is to
 * hold is cut on the host and then uploaded.
 */
export async function transferWithGpus(moves: readonly Move[]): Promise<void> {
  const sources = moves.map(({ from }) => (isOnGpuQueues(from) ? distinctShards(from) : []));
  let copying: Operation<void> | undefined;
  let lost = false;
  const readback = readFromGpus(
    sources.flat().map(({ memory }) => memory),
    () => {
      lost = true;
      copying?.blockUntilDone();
    },
  );
  const wrapped: number[] = [];
  const wrap = (view: ArrayBufferView): number =>
    wrapped[wrapped.push(engine().wrap(CPU, view)) - 1];
  try {
    // Without a readback, the copies take their place in the devices' order at once.
    const views = sources.some(({ length }) => length > 0)
      ? (await readback.views).values()
      : undefined;
    if (lost)
      throw new CheckpointError('IO', 'Cannot move the tensors: their device was destroyed');
    const writes: Write[] = [];
    const shardMoves = moves.flatMap(({ spec, from, to }, i): ShardMove[] => {
      const read = (): NativeShard[] =>
        isOnGpuQueues(from)
          ? sources[i].map((box) => ({ ...box, memory: wrap(views?.next().value as Uint8Array) }))
          : shardsOf(from, spec);
      if (!isOnGpuQueues(to)) return [{ spec, from: read(), to: shardsOf(to, spec) }];
      const cuts = new Map<string, NativeShard & { view: ArrayBufferView }>();
      for (const { memory, ...box } of to.gpuShards()) {
        if (ArrayBuffer.isView(from) && sameShape(box.shape, spec.shape)) {
          writes.push([memory, from]);
          continue;
        }
        const key = `${box.start}:${box.shape}`;
        if (!cuts.has(key)) {
          const view = new DataView(new ArrayBuffer(byteSize({ ...box, dtype: spec.dtype })));
          cuts.set(key, { ...box, view, memory: wrap(view) });
        }
        writes.push([memory, cuts.get(key)?.view as ArrayBufferView]);
      }
      return cuts.size === 0 ? [] : [{ spec, from: read(), to: [...cuts.values()] }];
    });
    await new Promise<void>((resolve, reject) => {
      copying = new Operation(...startMoves(shardMoves), ({ error }) =>
        error ? reject(error) : resolve(),
      );
    });
    const queues = new Set(writes.map(([{ queue }]) => queue));
    await Promise.all(
      [...queues].map((queue) => queue.write(writes.filter(([to]) => to.queue === queue))),
    );
  } finally {
    for (const memory of wrapped) engine().free(memory, false);
    readback.release();
  }
}

/** One replica of each shard. */
function distinctShards(tensor: DeviceTensor): ReturnType<DeviceTensor['gpuShards']> {
  const shards = tensor.gpuShards();
  return tensor.sharding.slotsOfReplica(0).map((slot) => shards[slot]);
}
