import { type Device, deviceAt, MOST_DEVICES_PER_PLATFORM } from '../device/device.js';
import { DeviceTensor } from '../sharding/device-tensor.js';
import { shardingOn } from '../sharding/mesh.js';
import { Sharding } from '../sharding/sharding.js';
import { CheckpointError, invalidArgument } from '../support/error.js';
import {
  aBoolean,
  anInteger,
  anything,
  checkArgument,
  checkOptions,
  oneOf,
} from '../support/options.js';
import { type DType, dtypeNames } from '../tensor/dtype.js';
import { byteSize, checkShape, formatSpec, type Shape } from '../tensor/shape.js';
import { type GpuBuffer, type GpuDevice, WORD } from './api.js';
import { WebGpuQueue } from './queue.js';
import { BufferRange } from './range.js';

export interface WebGpuDeviceOptions {
  /** The most bytes of staging buffers that are kept between saves. By default, the engine's `memoryBudget`. */
  readonly stagingBudget?: number;
}

const known = new WeakMap<GpuDevice, Sharding>();
let count = 0;

function wholeOn(gpu: GpuDevice): Sharding {
  if (!known.has(gpu)) {
    if (typeof gpu?.createCommandEncoder !== 'function')
      throw invalidArgument('The device', 'a GPUDevice, as from adapter.requestDevice()', gpu);
    if (count === MOST_DEVICES_PER_PLATFORM)
      throw new CheckpointError('LIMIT', `A thread can use at most ${count} WebGPU devices`);
    known.set(
      gpu,
      shardingOn(Object.assign(deviceAt('webgpu', count++), { gpu: new WebGpuQueue(gpu) })),
    );
  }
  return known.get(gpu) as Sharding;
}

/**
 * The device for a GPUDevice, to be used in a `Mesh`, with `devicePut` or in a template. Every call
 * gives the same one.
 */
export function webgpuDevice(gpu: GpuDevice, options: WebGpuDeviceOptions = {}): Device {
  checkOptions('webgpuDevice()', options, { stagingBudget: anInteger(0) });
  const [device] = wholeOn(gpu).mesh.devices;
  if (options.stagingBudget !== undefined)
    (device.gpu as WebGpuQueue).staging.budget = options.stagingBudget;
  return device;
}

export interface GpuTensorOptions<D extends DType = DType> {
  /** Of the whole tensor. */
  readonly shape: Shape;
  readonly dtype: D;
  /** Where it starts in each buffer, in bytes. By default 0. */
  readonly offset?: number;
  /** Each bool takes 32 bits, as in WGSL. */
  readonly wideBools?: boolean;
}

/**
 * A tensor over the caller's own GPUBuffer, or over one for each device of a sharding. Nothing is
 * copied, and disposing of the tensor leaves the buffers alone.
 *
 * @example
 * save(path, { w: gpuTensor(device, buffer, { shape: [768, 768], dtype: 'float32' }) });
 */
export function gpuTensor<D extends DType>(
  device: GpuDevice,
  buffer: GpuBuffer,
  options: GpuTensorOptions<D>,
): DeviceTensor<D>;
export function gpuTensor<D extends DType>(
  sharding: Sharding,
  buffers: readonly GpuBuffer[],
  options: GpuTensorOptions<D>,
): DeviceTensor<D>;
export function gpuTensor(
  place: GpuDevice | Sharding,
  given: GpuBuffer | readonly GpuBuffer[],
  options: GpuTensorOptions,
): DeviceTensor {
  checkOptions('gpuTensor()', options, {
    shape: anything,
    dtype: anything,
    offset: anInteger(0),
    wideBools: aBoolean,
  });
  const { shape, dtype, offset = 0 } = options;
  checkShape('The shape of gpuTensor()', shape);
  checkArgument('The dtype of gpuTensor()', dtype, oneOf(...dtypeNames));
  const sharding = place instanceof Sharding ? place : wholeOn(place);
  if (!sharding.isOnGpuQueues)
    throw invalidArgument('The sharding of gpuTensor()', 'on WebGPU devices', sharding);
  const { devices } = sharding.mesh;
  const buffers = [given].flat();
  if (
    buffers.length !== devices.length ||
    buffers.some((buffer) => typeof buffer?.mapAsync !== 'function')
  )
    throw invalidArgument(
      'The buffers of gpuTensor()',
      `one GPUBuffer for each of ${devices.length} devices`,
      given,
    );

  const wideBools = options.wideBools && dtype === 'bool';
  const ranges = sharding.boxes(shape).map((box, i) => {
    const size = byteSize({ ...box, dtype }) * (wideBools ? WORD : 1);
    const range = new BufferRange(devices[i].gpu as WebGpuQueue, {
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
  return new DeviceTensor({ shape, dtype }, sharding, ranges);
}

/** The GPUBuffer of each shard of a tensor, in the order of its mesh, until it is disposed. */
export function gpuBuffersOf<B extends GpuBuffer = GpuBuffer>(tensor: DeviceTensor): B[] {
  if (!(tensor instanceof DeviceTensor && tensor.sharding.isOnGpuQueues))
    throw invalidArgument('The argument of gpuBuffersOf()', 'a tensor on WebGPU devices', tensor);
  return tensor.gpuShards().map(({ memory }) => (memory as BufferRange).facts.buffer as B);
}
