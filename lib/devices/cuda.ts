// CUDA devices, and tensors in memory that another library has allocated on them.

import { tmpdir } from 'node:os';
import { warn } from '../base/diagnostics.js';
import { type DType, dtypeNames } from '../base/dtype.js';
import { CheckpointError, callerError, invalidArgument } from '../base/error.js';
import { anything, aPath, checkArgument, checkOptions, oneOf, type Rule } from '../base/options.js';
import { byteSize, checkShape, formatSpec, type Shape } from '../base/shape.js';
import { callEngine, engine, refuseOnDeviceThread } from '../engine/engine.js';
import { enginePath, resolveLocalPath } from '../storage/local-path.js';
import { Device, deviceAt, EngineMemory } from './device.js';
import { DeviceTensor } from './device-tensor.js';
import { Sharding, shardingOn } from './mesh.js';

/** These are the options of {@link cudaDevices}. */
export interface CudaDeviceOptions {
  /** Where tensors of the kind `disk` go: by default the temporary directory. It should not be a tmpfs. */
  readonly spillDirectory?: string;
}

let warnedOfDriver = false;

/**
 * Gives the [GPUs](docs/cuda.md) `cuda:0` and on, numbered as CUDA does. Every call gives the same
 * ones. Without a driver or a GPU the array is empty, and a driver that is there but fails also
 * causes one warning. A device takes no memory of its GPU until it is first used.
 *
 * @throws `INVALID_ARGUMENT` The caller is a function that {@link runOn} has dispatched.
 * @example
 * const gpus = cudaDevices();
 * const devices = gpus.length > 0 ? gpus : cpuDevices(1);
 * const mesh = new Mesh(devices, { data: devices.length });
 */
export function cudaDevices(options: CudaDeviceOptions = {}): Device[] {
  checkOptions('cudaDevices()', options, {
    spillDirectory: aPath,
  });
  refuseOnDeviceThread('cudaDevices()');
  const { spillDirectory } = options;
  const { count, problem } = engine().device.openCuda(
    spillDirectory === undefined ? enginePath(tmpdir()) : resolveLocalPath(spillDirectory),
    spillDirectory === undefined,
  );
  if (problem !== '' && !warnedOfDriver) {
    warnedOfDriver = true;
    warn(
      'TENSORKEEP_CUDA_DRIVER',
      `There are no CUDA devices, since the driver cannot be used: ${problem}. See what nvidia-smi says.`,
    );
  }
  return Array.from({ length: count }, (_, ordinal) => deviceAt('cuda', ordinal));
}

/**
 * A CudaBuffer is GPU memory that a framework has allocated. It holds one shard densely, in
 * row-major order.
 */
export interface CudaBuffer {
  /** A `CUdeviceptr`, anywhere in an allocation. */
  readonly pointer: bigint;
  /** The `CUstream` or `cudaStream_t` that works on it. `0n` is the legacy default stream. */
  readonly stream: bigint;
  /**
   * The object that frees the memory when it is collected. It is kept alive while the tensor exists
   * or has queued work.
   */
  readonly owner?: object;
}

/** These are the options of {@link tensorFromCuda}. */
export interface FromCudaOptions<D extends DType = DType> {
  /** The shape of the whole tensor. */
  readonly shape: Shape;
  /** The type of the elements. */
  readonly dtype: D;
  /** How the tensor is cut into the buffers, or the one device that holds all of it. */
  readonly sharding: Sharding | Device;
}

const anAddress: Rule = [
  'a bigint of 64 bits with no sign',
  (value) => typeof value === 'bigint' && BigInt.asUintN(64, value) === value,
];

const anObject: Rule = ['an object', (value) => Object(value) === value];

// Weakly, so that an owner may hold its own tensor and both still be collected.
const owners = new WeakMap<DeviceTensor, readonly CudaBuffer[]>();

const cannotUse = ({ id }: Device): string => `Cannot use the shard for ${id}`;

function checkedCopy(buffer: CudaBuffer, device: Device): CudaBuffer {
  try {
    checkArgument('it', buffer, ['an object such as { pointer, stream }', anObject[1]]);
    const { pointer, stream, owner } = buffer;
    checkArgument('its pointer', pointer, anAddress);
    checkArgument('its stream', stream, anAddress);
    checkOptions('it', { ...buffer }, { pointer: anything, stream: anything, owner: anObject });
    return { pointer, stream, owner };
  } catch (error) {
    throw callerError(cannotUse(device), error);
  }
}

/**
 * Makes a tensor over [GPU memory that a framework has
 * allocated](docs/cuda.md#a-frameworks-memory). Give one buffer for each of this process's devices
 * in the mesh, in the mesh's order. Nothing is copied, and disposing of the tensor frees nothing.
 *
 * @throws `INVALID_ARGUMENT` A pointer is to the host, to another GPU or into too short an
 *   allocation, or a pointer or a stream belongs to another context.
 * @example
 * function saveFromGpu(path, pointer, stream) {
 *   const [gpu] = cudaDevices();
 *   const buffers = [{ pointer, stream }];
 *   const w = tensorFromCuda(buffers, { shape: [8, 4], dtype: 'float32', sharding: gpu });
 *   return save(path, { w });
 * }
 */
export function tensorFromCuda<D extends DType>(
  buffers: readonly CudaBuffer[],
  options: FromCudaOptions<D>,
): DeviceTensor<D> {
  checkOptions('tensorFromCuda()', options, {
    shape: anything,
    dtype: anything,
    sharding: anything,
  });
  const { shape, dtype, sharding: place } = options;
  checkShape('The option shape of tensorFromCuda()', shape);
  checkArgument('The option dtype of tensorFromCuda()', dtype, oneOf(...dtypeNames));
  if (!Number.isSafeInteger(byteSize({ shape, dtype })))
    throw new CheckpointError('LIMIT', `No GPU holds a tensor of ${formatSpec({ shape, dtype })}`);
  const sharding = place instanceof Device ? shardingOn(place) : place;
  if (
    !(sharding instanceof Sharding) ||
    sharding.memoryKind !== 'device' ||
    sharding.mesh.devices[0].platform !== 'cuda'
  ) {
    throw invalidArgument(
      'The option sharding of tensorFromCuda()',
      "a CUDA device, or a sharding of the kind 'device' over such devices",
      place,
    );
  }
  const devices = sharding.mesh.devices.filter(({ isRemote }) => !isRemote);
  if (!Array.isArray(buffers) || buffers.length !== devices.length) {
    throw invalidArgument(
      'The buffers of tensorFromCuda()',
      `an array of ${devices.length} of { pointer, stream }, one for each device`,
      buffers,
    );
  }

  const checked = devices.map((device, i) => checkedCopy(buffers[i], device));
  const memories: (EngineMemory | undefined)[] = [];
  try {
    for (const [i, box] of sharding.boxes(shape).entries()) {
      const device = sharding.mesh.devices[i];
      const wrap = (): EngineMemory => {
        const buffer = {
          ...checked[devices.indexOf(device)],
          size: byteSize({ shape: box.shape, dtype }),
        };
        return new EngineMemory(
          callEngine(cannotUse(device), (addon) => addon.device.wrap(device.localId, buffer)),
          { buffer: device.local ?? device, offset: Number(buffer.pointer), size: buffer.size },
        );
      };
      memories.push(device.isRemote ? undefined : wrap());
    }
  } catch (error) {
    for (const memory of memories) memory?.free(true);
    throw error;
  }
  const tensor = new DeviceTensor<D>({ shape, dtype }, sharding, memories);
  owners.set(tensor, checked);
  return tensor;
}
