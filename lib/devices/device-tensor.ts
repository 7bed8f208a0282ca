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
import { callEngine } from '../engine/engine.js';
import type { Held, NativeShard } from '../engine/records.js';
import {
  isAwaitingRestore,
  type Memory,
  type MemoryShard,
  ShardedTensor,
} from '../tree/sharded.js';
import { type Device, type MemoryKind, warnThatPinningWasRefused } from './device.js';
import type { Sharding } from './mesh.js';

/** A Shard is one device's part of a tensor. */
export interface Shard<D extends DType = DType> extends Box {
  /** The device that holds the shard. */
  readonly device: Device;
  /**
   * The device's own memory, until the tensor is disposed. Using it is outside the device's order
   * of work, so await that work first.
   */
  readonly data: DataOf<D>;
}

/** A shard's memory, or nothing for a shard of another process. */
type ShardMemory = Memory | undefined;

function free(memories: readonly ShardMemory[], revoke: boolean): void {
  for (const memory of memories) memory?.free(revoke);
}

/** Frees what was never disposed. Views of its shards keep their own memory. */
const forgotten = new FinalizationRegistry<readonly ShardMemory[]>((memories) =>
  free(memories, false),
);

declare module '../tree/sharded.js' {
  interface DeviceTypes<D> {
    readonly tensor: DeviceTensor<D>;
    readonly place: Sharding | Device;
  }
}

/**
 * A DeviceTensor is a tensor on the devices of a mesh. {@link devicePut} makes one. Its memory is
 * native, so dispose of it, or declare it with `using`.
 *
 * @example
 * const sharding = new Mesh(cpuDevices(2), { data: 2 }).sharding('data');
 * const w = await devicePut(new Float32Array(8), sharding);
 * w instanceof DeviceTensor; // => true
 * w.shards.map(({ start }) => start); // => [[0], [4]]
 * w.dispose();
 */
export class DeviceTensor<D extends DType = DType> extends ShardedTensor implements Disposable {
  /** The shape of the whole tensor. */
  readonly shape: Shape;
  /** The type of the elements. */
  readonly dtype: D;
  /** How the tensor lies on its mesh. */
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
    super();
    this.shape = Object.freeze([...shape]);
    this.dtype = dtype as D;
    this.sharding = sharding;
    this.#views = views;
    this.#boxes = sharding.boxes(shape);
    this.#memories = memories;
    forgotten.register(this, memories, this);
    Object.freeze(this);
  }

  /** The kind of memory that holds the shards. */
  get memoryKind(): MemoryKind {
    return this.sharding.memoryKind;
  }

  /** Whether the tensor has been disposed. Any use of it then fails with `INVALID_ARGUMENT`. */
  get disposed(): boolean {
    return this.#memories === undefined;
  }

  /** The shards: one for each of this process's devices in the mesh, in the mesh's order. */
  get shards(): readonly Shard<D>[] {
    const memories = this.#liveMemories();
    this.#shards ??= this.#boxes.flatMap(({ start, shape }, i) => {
      if (memories[i] === undefined) return [];
      const data = (): DataOf<D> => {
        const memory = this.#liveMemories()[i]?.handle as Held<'memory'>;
        this.#views[i] ??= this.#viewOf(memory, shape);
        return this.#views[i];
      };
      const shard = { device: this.sharding.mesh.devices[i], start: [...start], shape: [...shape] };
      return Object.defineProperty(shard, 'data', { get: data }) as typeof shard &
        Pick<Shard<D>, 'data'>;
    });
    return this.#shards;
  }

  /** Frees the tensor's memory, as soon as the work that is already queued is done with it. */
  dispose(): void {
    forgotten.unregister(this);
    free(this.#memories ?? [], true);
    this.#memories = undefined;
  }

  /** Disposes of the tensor at the end of a `using` block. */
  [Symbol.dispose](): void {
    this.dispose();
  }

  /** @internal Throws if it can no longer be used. */
  check(use: 'read' | 'write' = 'read'): void {
    const memories = this.#liveMemories();
    if (isAwaitingRestore(this)) {
      throw new CheckpointError(
        'INVALID_ARGUMENT',
        `The tensor of ${formatSpec(this)} is being restored into; await that first`,
      );
    }
    for (const memory of memories) memory?.check?.(use);
    this.#views.forEach((view, i) => {
      if (
        view &&
        view.byteLength !== byteSize({ shape: this.#boxes[i].shape, dtype: this.dtype })
      ) {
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
      const { start, shape } = this.#boxes[i];
      if (memory?.handle !== undefined) shards.push({ start, shape, memory: memory.handle });
    });
    return shards;
  }

  /** @internal The engine's memory on the device in a slot of the mesh, if any. Checks the tensor first. */
  handleAt(slot: number): Held<'memory'> | undefined {
    this.check();
    return this.#liveMemories()[slot]?.handle;
  }

  /** @internal Each device's part, in the mesh's order. */
  get boxes(): readonly Box[] {
    return this.#boxes;
  }

  /** @internal This process's shards, whatever their backend. */
  memoryShards(): MemoryShard[] {
    const shards: MemoryShard[] = [];
    for (const [i, memory] of this.#liveMemories().entries()) {
      const { start, shape } = this.#boxes[i];
      if (memory) shards.push({ memory, start, shape });
    }
    return shards;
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

  #viewOf(memory: Held<'memory'>, shape: Shape): DataOf<D> {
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
        : callEngine('Cannot view the shard', (addon) => addon.device.bufferOf(memory));
    return new (arrayClassOf(this.dtype))(buffer, 0, length) as DataOf<D>;
  }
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
