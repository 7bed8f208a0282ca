import { CheckpointError } from '../base/error.js';
import { groupBy } from '../base/group.js';
import { byteSize, sameShape } from '../base/shape.js';
import type { DeviceTensor } from '../devices/device-tensor.js';
import { type ShardMove, shardsOf, startMoves } from '../devices/transfer.js';
import { engine } from '../engine/engine.js';
import { Operation } from '../engine/operation.js';
import type { Held, NativeShard } from '../engine/records.js';
import {
  type MemoryShard,
  type Move,
  type Relay,
  readEach,
  relayOf,
  type TensorData,
  targetShardsOf,
} from '../tree/sharded.js';
import type { BufferRange } from './range.js';

/** The relay for GPUBuffers, which only JavaScript can reach, and only through the event loop. */
export const webgpuRelay: Relay = {
  // A queue copies whole shards, so replicas take turns by tensor, unless all are compared.
  slotChooser({ parallel, replicaId, maxReplicas, check }) {
    const loadsByKey = new Map<string, number[]>();
    return (tensor, sharding) => {
      const { key, replicaCount } = sharding;
      if (check !== 'none') return sharding.mesh.devices.map((_, slot) => slot);
      if (!parallel) return sharding.slotsOfReplica(Math.min(replicaId, replicaCount - 1));
      const loads = loadsByKey.get(key) ?? new Array(Math.min(replicaCount, maxReplicas)).fill(0);
      loadsByKey.set(key, loads);
      const replica = loads.indexOf(Math.min(...loads));
      loads[replica] += byteSize(tensor);
      return sharding.slotsOfReplica(replica);
    };
  },
  read: (memories, onLoss) =>
    readEach(
      memories as BufferRange[],
      ({ queue }) => queue,
      (queue, own) => queue.read(own, onLoss),
    ),
  write: (parts) =>
    writeAll(
      parts.map(({ memory, offset, bytes }) => [
        (memory as BufferRange).part(offset, bytes.length),
        bytes,
      ]),
    ),
  transfer,
};

const isOnWebGpu = (contents: TensorData): contents is DeviceTensor =>
  relayOf(contents) === webgpuRelay;

type Write = readonly [BufferRange, ArrayBufferView];

async function writeAll(writes: readonly Write[]): Promise<void> {
  const byQueue = groupBy(writes, ([{ queue }]) => queue);
  await Promise.all([...byQueue].map(([queue, own]) => queue.write(own)));
}

/** The engine cuts and joins shards, and needs a device to do it on. */
const CPU = 'cpu:0';

/**
 * Moves to, from and between GPU queues. What a GPU holds is read back first, and what it is to
 * hold is cut on the host and then uploaded.
 */
async function transfer(moves: readonly Move[]): Promise<void> {
  const sources = moves.map(({ from }) => (isOnWebGpu(from) ? distinctShards(from) : []));
  let copying: Operation<void> | undefined;
  let lost = false;
  const readback = webgpuRelay.read(
    sources.flat().map(({ memory }) => memory),
    () => {
      lost = true;
      copying?.blockUntil('done');
    },
  );
  const wrapped: Held<'memory'>[] = [];
  const wrap = (view: ArrayBufferView): Held<'memory'> =>
    wrapped[wrapped.push(engine().device.wrap(CPU, view)) - 1];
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
        isOnWebGpu(from)
          ? sources[i].map((box) => ({ ...box, memory: wrap(views?.next().value as Uint8Array) }))
          : shardsOf(from, spec);
      if (!isOnWebGpu(to)) return [{ spec, from: read(), to: targetShardsOf(to, spec) }];
      const cuts = new Map<string, NativeShard & { view: ArrayBufferView }>();
      for (const { memory, ...box } of to.memoryShards()) {
        if (ArrayBuffer.isView(from) && sameShape(box.shape, spec.shape)) {
          writes.push([memory as BufferRange, from]);
          continue;
        }
        const key = `${box.start}:${box.shape}`;
        if (!cuts.has(key)) {
          const view = new DataView(new ArrayBuffer(byteSize({ ...box, dtype: spec.dtype })));
          cuts.set(key, { ...box, view, memory: wrap(view) });
        }
        writes.push([memory as BufferRange, cuts.get(key)?.view as ArrayBufferView]);
      }
      return cuts.size === 0 ? [] : [{ spec, from: read(), to: [...cuts.values()] }];
    });
    copying = new Operation(...startMoves(shardMoves));
    const { error } = await copying.ended();
    if (error) throw error;
    await writeAll(writes);
  } finally {
    for (const memory of wrapped) engine().release(memory);
    readback.release();
  }
}

/** A tensor's shards, with one replica of each. */
function distinctShards(tensor: DeviceTensor): MemoryShard[] {
  const shards = tensor.memoryShards();
  return tensor.sharding.slotsOfReplica(0).map((slot) => shards[slot]);
}
