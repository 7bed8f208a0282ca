import { arrayClassOf, type DataOf, type DType, partsOf } from '../base/dtype.js';
import { CheckpointError } from '../base/error.js';
import {
  type Box,
  byteSize,
  checkNoBlocks,
  elementCount,
  formatSpec,
  type Shape,
  type TensorSpec,
} from '../base/shape.js';
import { formatBytes } from '../base/text.js';
import type { NativeShard } from '../engine/binding.js';
import { callEngine } from '../engine/engine.js';
import { machineLimits } from '../engine/machine.js';
import type { Memory, MemoryKind, MemoryShard, Relay } from './backend.js';
import { type Device, warnThatPinningWasRefused } from './device.js';
import type { Sharding } from './sharding.js';

/** One device's part of a tensor. */
export interface Shard<D extends DType = DType> extends Box {
  readonly device: Device;
  /**
   * The device's own memory, until the tensor is disposed. Using it is outside the device's order
   * of work, so await that work first.
   */
  readonly data: DataOf<D>;
}

/** Nothing for a shard of another process. */
type ShardMemory = Memory | undefined;

function free(memories: readonly ShardMemory[], revoke: boolean): void {
  for (const memory of memories) memory?.free(revoke);
}

/** Frees what was never disposed. Views of its shards keep their own memory. */
const forgotten = new FinalizationRegistry<readonly ShardMemory[]>((memories) =>
  free(memories, false),
);

const awaitingRestore = new Set<object>();

/** Refuses work on the device tensors among `leaves`, until the result is called. */
export function reserveForRestore(leaves: readonly object[]): () => void {
  const reserved = leaves.filter(
    (leaf) => leaf instanceof DeviceTensor && !awaitingRestore.has(leaf),
  );
  for (const leaf of reserved) awaitingRestore.add(leaf);
  return () => {
    for (const leaf of reserved.splice(0)) awaitingRestore.delete(leaf);
  };
}

/** A tensor on the devices of a mesh. Its memory is native: dispose of it, or declare it with `using`. */
export class DeviceTensor<D extends DType = DType> implements Disposable {
  readonly shape: Shape;
  readonly dtype: D;
  readonly sharding: Sharding;
  readonly #boxes: readonly Box[];
  /** The caller's own buffers, or views that are made when they are asked for. */
  readonly #views: (DataOf<D> | undefined)[];
  #memories: readonly ShardMemory[] | undefined;
  #shards: readonly Shard<D>[] | undefined;

  /** @internal Takes over the memories, one for each device. */
  constructor(
    { shape, dtype }: TensorSpec,
    sharding: Sharding,
    memories: readonly ShardMemory[],
    views: (DataOf<D> | undefined)[] = [],
  ) {
    this.shape = Object.freeze([...shape]);
    this.dtype = dtype as D;
    this.sharding = sharding;
    this.#views = views;
    this.#boxes = sharding.boxes(shape);
    this.#memories = memories;
    forgotten.register(this, memories, this);
    Object.freeze(this);
  }

  get memoryKind(): MemoryKind {
    return this.sharding.memoryKind;
  }

  get disposed(): boolean {
    return this.#memories === undefined;
  }

  /** One for each device of the mesh that is this process's, in the mesh's order. */
  get shards(): readonly Shard<D>[] {
    const memories = this.#liveMemories();
    this.#shards ??= this.#boxes.flatMap(({ start, shape }, i) => {
      if (memories[i] === undefined) return [];
      const data = (): DataOf<D> => {
        const memory = this.#liveMemories()[i]?.handle as number;
        this.#views[i] ??= this.#viewOf(memory, shape);
        return this.#views[i];
      };
      const shard = { device: this.sharding.mesh.devices[i], start: [...start], shape: [...shape] };
      return Object.defineProperty(shard, 'data', { get: data }) as typeof shard &
        Pick<Shard<D>, 'data'>;
    });
    return this.#shards;
  }

  /** Frees its memory, as soon as the work that was already given is done with it. */
  dispose(): void {
    forgotten.unregister(this);
    free(this.#memories ?? [], true);
    this.#memories = undefined;
  }

  [Symbol.dispose](): void {
    this.dispose();
  }

  /** @internal Throws if it can no longer be used. */
  check(use: 'read' | 'write' = 'read'): void {
    const memories = this.#liveMemories();
    if (awaitingRestore.has(this)) {
      throw new CheckpointError(
        'INVALID_ARGUMENT',
        `The tensor of ${formatSpec(this)} is being restored into; await that first`,
      );
    }
    for (const memory of memories) memory?.check?.(use);
    this.#views.forEach((view, i) => {
      if (view && view.byteLength !== byteSize({ ...this.#boxes[i], dtype: this.dtype })) {
        throw new CheckpointError(
          'INVALID_ARGUMENT',
          `The buffer of a shard of ${formatSpec(this)} has been transferred`,
        );
      }
    });
  }

  /** @internal This process's shards, if the engine can reach them. Checks it first. */
  nativeShards(): NativeShard[] {
    this.check();
    const shards: NativeShard[] = [];
    this.#liveMemories().forEach((memory, i) => {
      if (memory?.handle !== undefined) shards.push({ ...this.#boxes[i], memory: memory.handle });
    });
    return shards;
  }

  /** @internal This process's shards, whatever their backend. */
  memoryShards(): MemoryShard[] {
    return this.#liveMemories().flatMap((memory, i) =>
      memory ? { ...this.#boxes[i], memory } : [],
    );
  }

  /** @internal The typed arrays through which its memory can be reached. */
  existingViews(): ArrayBufferView[] {
    return this.#views.filter((view) => view !== undefined);
  }

  #liveMemories(): readonly ShardMemory[] {
    if (this.#memories) return this.#memories;
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      `The tensor of ${formatSpec(this)} has been disposed`,
    );
  }

  #viewOf(memory: number, shape: Shape): DataOf<D> {
    if (this.memoryKind === 'disk') {
      throw new CheckpointError(
        'INVALID_ARGUMENT',
        "The tensor is on disk; bring it back with devicePut(tensor, 'device')",
      );
    }
    if (!this.sharding.isAddressable) {
      throw new CheckpointError(
        'INVALID_ARGUMENT',
        'The tensor is in the memory of a GPU; copy it with deviceGet()',
      );
    }
    const length = elementCount(shape) * partsOf(this.dtype);
    const buffer =
      length === 0
        ? new ArrayBuffer(0)
        : callEngine('Cannot view the shard', (addon) => addon.bufferOf(memory));
    return new (arrayClassOf(this.dtype))(buffer, 0, length) as DataOf<D>;
  }
}

/** A tensor's bytes: in a view that the addon takes, or on devices. */
export type TensorData = ArrayBufferView | DeviceTensor;

/** What carries the bytes, if the engine cannot reach them. */
export function relayOf(contents: TensorData | undefined): Relay | undefined {
  return contents instanceof DeviceTensor ? contents.sharding.backend.relay : undefined;
}

/** The bytes of this process's main memory that a tensor takes with all its replicas. */
export function residentBytes(spec: TensorSpec, sharding: Sharding | undefined): number {
  if (sharding === undefined) return byteSize(spec);
  if (!sharding.isAddressable) return 0;
  const { devices } = sharding.mesh;
  const share = devices.filter(({ isRemote }) => !isRemote).length / devices.length;
  return byteSize(spec) * sharding.replicaCount * share;
}

/** Memory is taken as it is touched, so too much of it would end in the process being killed. */
export function checkFitsInMemory(bytes: number, context: string): void {
  const { memory } = machineLimits();
  if (bytes <= memory) return;
  throw new CheckpointError(
    'LIMIT',
    `${context}: the tensors need ${formatBytes(bytes)}, and this process can have ${formatBytes(memory)}`,
  );
}

/** A tensor that is yet to be filled. */
export function allocateOnDevices(spec: TensorSpec, sharding: Sharding): DeviceTensor {
  checkNoBlocks(spec.dtype, 'A tensor', 'a device');
  const memories: ShardMemory[] = [];
  let placed = sharding;
  try {
    sharding.boxes(spec.shape).forEach(({ shape }, i) => {
      const device = sharding.mesh.devices[i];
      const size = byteSize({ shape, dtype: spec.dtype });
      const given = device.isRemote
        ? undefined
        : device.backend.allocate(device, size, sharding.memoryKind);
      memories.push(given?.memory);
      if (given && !given.asAsked) placed = sharding.withMemoryKind('unpinned_host');
    });
  } catch (error) {
    free(memories, true);
    throw error;
  }
  if (placed !== sharding) warnThatPinningWasRefused();
  return new DeviceTensor(spec, placed, memories);
}
