import { tmpdir } from 'node:os';
import { resolve } from 'node:path';
import { CheckpointError } from '../base/error.js';
import { anInteger, checkArgument, checkOptions, type Rule } from '../base/options.js';
import { aCoreList, checkCores } from '../engine/configure.js';
import { engine, refuseOnDeviceThread } from '../engine/engine.js';
import { machineLimits } from '../engine/machine.js';
import type { GpuQueue } from './gpu-queue.js';

/** In the order of the engine's own numbering. */
export const memoryKinds = ['device', 'pinned_host', 'unpinned_host', 'disk'] as const;

/** Where a device keeps a tensor. `disk` is a file that goes away with the tensor or the process. */
export type MemoryKind = (typeof memoryKinds)[number];

/** In the order of the engine's own numbering. */
const platforms = ['cpu', 'cuda', 'webgpu'] as const;

export type Platform = (typeof platforms)[number];

/** The engine numbers the devices of one platform after those of the one before. */
export const MAX_DEVICES_PER_PLATFORM = 1024;

/** Something that holds tensors and works on them, in the order in which the work was given. */
export class Device {
  /** Such as `cpu:0`. */
  readonly id: string;
  readonly platform: Platform;
  /** @internal Its number among the devices of its platform. */
  readonly ordinal: number;
  /** @internal The engine's number for it. */
  readonly index: number;
  /** For one of `cluster.devices`, the process that has it. */
  readonly rank?: number;
  /** @internal Whether that is another process. */
  readonly isRemote?: boolean;
  /** @internal If it is not, the device that this one stands for. */
  readonly local?: Device;
  /** @internal Set for a device that the engine cannot reach by itself. */
  gpu?: GpuQueue;
  /** The cores that its work is kept on, or none for any. */
  readonly cores: readonly number[] = [];

  /** @internal */
  constructor(platform: Platform, ordinal: number) {
    this.id = `${platform}:${ordinal}`;
    this.platform = platform;
    this.ordinal = ordinal;
    this.index = platforms.indexOf(platform) * MAX_DEVICES_PER_PLATFORM + ordinal;
  }
}

export interface CpuDeviceOptions {
  /** A list of cores for each device, or one list to be dealt out among them (Linux). */
  readonly cores?: readonly number[] | readonly (readonly number[])[];
  /** Where tensors of the kind `disk` go: by default the temporary directory. It should not be a tmpfs. */
  readonly spillDirectory?: string;
}

const rules: Record<keyof CpuDeviceOptions, Rule> = {
  cores: [
    'an array of core numbers, or one such array for each device',
    (value) => aCoreList[1](value) || (Array.isArray(value) && [...value].every(aCoreList[1])),
  ],
  spillDirectory: [
    'a path',
    (value) => typeof value === 'string' && value !== '' && !value.includes('\0'),
  ],
};

/** Those that have been asked for, by index. */
export const knownDevices = new Map<number, Device>();

/** The same object each time. */
export function deviceAt(platform: Platform, ordinal: number): Device {
  const device = new Device(platform, ordinal);
  if (!knownDevices.has(device.index)) knownDevices.set(device.index, device);
  return knownDevices.get(device.index) as Device;
}

/** One of `cluster.devices`. Its `position` among them is what JAX would call its id. */
export function deviceInCluster(
  id: string,
  rank: number,
  position: number,
  local?: Device,
): Device {
  const device = new Device(id.split(':')[0] as Platform, position);
  return Object.assign(
    device,
    { id: `${id}@${rank}`, rank, isRemote: !local, local },
    local && { index: local.index, cores: local.cores },
  );
}

function dealCores(
  count: number,
  cores: NonNullable<CpuDeviceOptions['cores']>,
): (readonly number[])[] {
  if (cores.some(Array.isArray)) {
    if (cores.length === count) return cores as number[][];
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      `cpuDevices() got ${cores.length} lists of cores for ${count} devices`,
    );
  }
  return Array.from({ length: count }, (_, i) => {
    const first = Math.floor((i * cores.length) / count);
    return (cores as number[]).slice(
      first,
      Math.max(first + 1, Math.floor(((i + 1) * cores.length) / count)),
    );
  });
}

/**
 * The devices `cpu:0` to `cpu:<count - 1>`. Every call gives the same ones, and options that it
 * leaves out stay as they are.
 *
 * @example
 * const [first, second] = cpuDevices(2, { cores: [[0, 1], [2, 3]] });
 */
export function cpuDevices(count: number, options: CpuDeviceOptions = {}): Device[] {
  checkArgument('The count of cpuDevices()', count, anInteger(1, MAX_DEVICES_PER_PLATFORM));
  checkOptions('cpuDevices()', options, rules);
  refuseOnDeviceThread('cpuDevices()');
  const dealt = options.cores && dealCores(count, options.cores);
  checkCores(dealt?.flat() ?? []);
  return Array.from({ length: count }, (_, index) => {
    const device = Object.assign(
      deviceAt('cpu', index),
      dealt && { cores: Object.freeze([...dealt[index]]) },
    );
    engine().configureDevice(index, {
      cores: dealt?.[index],
      spillDirectory: options.spillDirectory && resolve(options.spillDirectory),
      defaultThreads: Math.ceil(machineLimits().cores / count),
      defaultSpillDirectory: tmpdir(),
    });
    return device;
  });
}

let warnedOfPinning = false;

export function warnThatPinningWasRefused(): void {
  if (!warnedOfPinning) {
    process.emitWarning(
      'The system refuses to pin memory, so unpinned memory is used. Raise `ulimit -l` to allow it.',
      {
        code: 'TENSORKEEP_UNPINNED',
      },
    );
  }
  warnedOfPinning = true;
}
