import { type DType, dtypeNames } from '../base/dtype.js';
import { CheckpointError, invalidArgument } from '../base/error.js';
import {
  aBoolean,
  anInteger,
  anything,
  checkArgument,
  checkOptions,
  oneOf,
} from '../base/options.js';
import { byteSize, checkShape, formatSpec, type Shape } from '../base/shape.js';
import { Device, deviceAt, MAX_DEVICES_PER_PLATFORM } from '../devices/device.js';
import { DeviceTensor } from '../devices/device-tensor.js';
import { Sharding, shardingOn } from '../devices/mesh.js';
import { type GpuBuffer, type GpuDevice, WORD } from './api.js';
import { WebGpuQueue } from './queue.js';
import { BufferRange } from './range.js';

export type { GpuBuffer, GpuDevice };

/** These are the options of {@link webgpuDevice}. */
export interface WebGpuDeviceOptions {
  /** The most bytes of staging buffers that are kept between saves. By default, the engine's `memoryBudget`. */
  readonly stagingBudget?: number;
}

const known = new WeakMap<GpuDevice, Device>();
let count = 0;

/** Adapters wrap every tensor at every save, so each device's is made once. */
const shardings = new WeakMap<Device, Sharding>();

function shardingOf(device: Device): Sharding {
  if (!shardings.has(device)) shardings.set(device, shardingOn(device));
  return shardings.get(device) as Sharding;
}

function deviceOf(gpu: GpuDevice): Device {
  if (!known.has(gpu)) {
    if (typeof gpu?.createCommandEncoder !== 'function')
      throw invalidArgument('The device', 'a GPUDevice, as from adapter.requestDevice()', gpu);
    if (count === MAX_DEVICES_PER_PLATFORM)
      throw new CheckpointError('LIMIT', `A thread can use at most ${count} WebGPU devices`);
    known.set(gpu, deviceAt('webgpu', count++, new WebGpuQueue(gpu)));
  }
  return known.get(gpu) as Device;
}

/**
 * Gives the device for a `GPUDevice`, to be used in a `Mesh`, with `devicePut` or in a template.
 * Every call gives the same one. It has only the memory kind `device`.
 *
 * @throws `INVALID_ARGUMENT` The argument is not a `GPUDevice`.
 * @throws `LIMIT` This thread uses too many WebGPU devices.
 * @example
 * async function upload(gpu, weights) {
 *   return devicePut(weights, webgpuDevice(gpu));
 * }
 */
export function webgpuDevice(gpu: GpuDevice, options: WebGpuDeviceOptions = {}): Device {
  checkOptions('webgpuDevice()', options, { stagingBudget: anInteger(0) });
  const device = deviceOf(gpu);
  if (options.stagingBudget !== undefined)
    (device.backend as WebGpuQueue).staging.budget = options.stagingBudget;
  return device;
}

/** These are the options of {@link tensorFromWebGpu}. */
export interface FromWebGpuOptions<D extends DType = DType> {
  /** A device from `webgpuDevice`, or a sharding over such devices. */
  readonly sharding: Sharding | Device;
  /** The shape of the whole tensor. */
  readonly shape: Shape;
  /** The type of the elements. */
  readonly dtype: D;
  /** Where the shard starts in each buffer, in bytes. By default 0. */
  readonly offset?: number;
  /** Whether each bool takes 32 bits, as in WGSL. */
  readonly wideBools?: boolean;
}

/**
 * Makes a tensor over your own `GPUBuffer`s, one for each device of the mesh, in its order. Nothing
 * is copied, and disposing of the tensor leaves the buffers alone.
 * [WebGPU](docs/webgpu.md#limits-and-errors) lists what a save or a restore needs of them.
 *
 * @throws `INVALID_ARGUMENT` The number of buffers does not fit the sharding, or a buffer is too
 *   small.
 * @example
 * function saveBuffer(path, gpu, buffer) {
 *   const sharding = webgpuDevice(gpu);
 *   const w = tensorFromWebGpu([buffer], { shape: [8, 4], dtype: 'float32', sharding });
 *   return save(path, { w });
 * }
 */
export function tensorFromWebGpu<D extends DType>(
  buffers: readonly GpuBuffer[],
  options: FromWebGpuOptions<D>,
): DeviceTensor<D> {
  checkOptions('tensorFromWebGpu()', options, {
    shape: anything,
    dtype: anything,
    sharding: anything,
    offset: anInteger(0),
    wideBools: aBoolean,
  });
  const { shape, dtype, sharding: place, offset = 0 } = options;
  checkShape('The shape of tensorFromWebGpu()', shape);
  checkArgument('The dtype of tensorFromWebGpu()', dtype, oneOf(...dtypeNames));
  const sharding = place instanceof Device ? shardingOf(place) : place;
  if (!(sharding instanceof Sharding && sharding.backend instanceof WebGpuQueue))
    throw invalidArgument(
      'The sharding of tensorFromWebGpu()',
      'a device from webgpuDevice(), or a sharding over such devices',
      place,
    );
  const { devices } = sharding.mesh;
  if (
    !Array.isArray(buffers) ||
    buffers.length !== devices.length ||
    buffers.some((buffer) => typeof buffer?.mapAsync !== 'function')
  )
    throw invalidArgument(
      'The buffers of tensorFromWebGpu()',
      `one GPUBuffer for each of ${devices.length} devices`,
      buffers,
    );

  const wideBools = options.wideBools && dtype === 'bool';
  const ranges = sharding.boxes(shape).map((box, i) => {
    const size = byteSize({ ...box, dtype }) * (wideBools ? WORD : 1);
    const range = new BufferRange(devices[i].backend as WebGpuQueue, {
      buffer: buffers[i],
      offset,
      size,
      wideBools,
    });
    if (range.end <= buffers[i].size) return range;
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      `A GPUBuffer of ${buffers[i].size} bytes is too small for ${formatSpec({ ...box, dtype })} at offset ${offset}: ` +
        `it needs ${range.end}, since WebGPU copies multiples of ${WORD} bytes`,
    );
  });
  return new DeviceTensor<D>({ shape, dtype }, sharding, ranges);
}

/**
 * Gives the `GPUBuffer` of each shard of a tensor, in the order of its mesh. They are valid until
 * the tensor is disposed. Those that tensorkeep allocates have the usages `STORAGE`, `COPY_SRC` and
 * `COPY_DST`.
 *
 * @throws `INVALID_ARGUMENT` The tensor is not on WebGPU devices.
 * @example
 * async function bufferWith(gpu, numbers) {
 *   const placed = await devicePut(Float32Array.from(numbers), webgpuDevice(gpu));
 *   return gpuBuffersOf(placed)[0];
 * }
 */
export function gpuBuffersOf<B extends GpuBuffer = GpuBuffer>(tensor: DeviceTensor): B[] {
  if (!(tensor instanceof DeviceTensor && tensor.sharding.backend instanceof WebGpuQueue))
    throw invalidArgument('The argument of gpuBuffersOf()', 'a tensor on WebGPU devices', tensor);
  return tensor.memoryShards().map(({ memory }) => (memory as BufferRange).facts.buffer as B);
}
