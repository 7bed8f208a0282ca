import { markAsUntransferable } from 'node:worker_threads';
import type { DataOf, DType, TypedArray } from '../base/dtype.js';
import { CheckpointError, callerError, invalidArgument } from '../base/error.js';
import { anything, checkOptions } from '../base/options.js';
import { checkShape, type Shape } from '../base/shape.js';
import { canLend, engine } from '../engine/engine.js';
import { tensor } from '../tree/tensor.js';
import { type Device, EngineMemory } from './device.js';
import { DeviceTensor } from './device-tensor.js';
import { Sharding } from './mesh.js';

/** These are the options of {@link tensorFromShards}. */
export interface AssembleOptions<D extends DType = DType> {
  /** The shape of the whole tensor. */
  readonly shape: Shape;
  /** How the tensor is cut into the shards. */
  readonly sharding: Sharding;
  /** The dtype. By default, that of the typed arrays. */
  readonly dtype?: D;
}

function refuseTransfer(): never {
  throw new TypeError('This buffer belongs to a tensor, and cannot be transferred in this runtime');
}

/**
 * The caller's own array. It cannot be copied instead, so where the engine cannot hold on to a
 * transferred buffer, transfers are refused.
 */
class CallerMemory extends EngineMemory {
  readonly #view: ArrayBufferView;
  readonly #size: number;

  constructor(device: Device, view: ArrayBufferView) {
    super(engine().device.wrap(device.localId, view));
    this.#view = view;
    this.#size = view.byteLength;
    if (canLend(view)) return;
    markAsUntransferable(view.buffer);
    // Node 22 and Bun let these pass over that mark.
    for (const method of ['transfer', 'transferToFixedLength'].filter((key) => key in view.buffer))
      Reflect.defineProperty(view.buffer, method, { value: refuseTransfer });
  }

  /** A byte stream takes a buffer in spite of all that. */
  check(): void {
    if (this.#view.byteLength === this.#size || canLend(this.#view)) return;
    throw new CheckpointError('INVALID_ARGUMENT', 'The buffer of a shard has been transferred');
  }
}

/**
 * Makes a sharded tensor over your own typed arrays, without a copy. Give one array for each of
 * this process's devices in the mesh, in the mesh's order. Replicas may be the same array.
 *
 * @throws `INVALID_ARGUMENT` The number of arrays or the length of one does not fit the sharding.
 * @example
 * const sharding = new Mesh(cpuDevices(2), { data: 2 }).sharding('data');
 * const halves = [Float32Array.of(1, 2), Float32Array.of(3, 4)];
 * const whole = tensorFromShards(halves, { shape: [4], sharding });
 * (await deviceGet(whole)).data; // => Float32Array.of(1, 2, 3, 4)
 */
export function tensorFromShards<D extends DType>(
  buffers: readonly DataOf<D>[],
  options: AssembleOptions<D>,
): DeviceTensor<D> {
  checkOptions('tensorFromShards()', options, {
    shape: anything,
    sharding: anything,
    dtype: anything,
  });
  const { shape, sharding } = options;
  checkShape('The shape of a sharded tensor', shape);
  if (
    !(sharding instanceof Sharding) ||
    !sharding.isAddressable ||
    sharding.memoryKind === 'pinned_host'
  ) {
    throw invalidArgument(
      'The option sharding of tensorFromShards()',
      "a sharding of the kind 'unpinned_host', or 'device' on CPU devices",
      sharding,
    );
  }
  const { devices } = sharding.mesh;
  const own = devices.filter(({ isRemote }) => !isRemote);
  if (!Array.isArray(buffers) || buffers.length !== own.length) {
    throw invalidArgument(
      'The shards',
      `an array of ${own.length} typed arrays, one for each device${sharding.isInCluster ? ' of this process' : ''}`,
      buffers,
    );
  }
  let dtype: DType | undefined = options.dtype;
  let next = 0;
  const views = sharding.boxes(shape).map((box, i) => {
    if (devices[i].isRemote) return undefined;
    try {
      const shard = tensor(buffers[next++] as TypedArray, { shape: box.shape, dtype } as object);
      if ((shard.data.buffer as ArrayBuffer).resizable)
        throw new CheckpointError('INVALID_ARGUMENT', 'its buffer could shrink while in use');
      dtype = shard.dtype;
      return shard.data as DataOf<D>;
    } catch (error) {
      throw callerError(`Cannot use the shard for ${devices[i].id}`, error);
    }
  });
  if (dtype === undefined)
    throw invalidArgument('With no shard in this process, the option dtype', 'given', dtype);
  const memories = views.map((view, i) => view && new CallerMemory(devices[i], view));
  return new DeviceTensor({ shape, dtype }, sharding, memories, views);
}
