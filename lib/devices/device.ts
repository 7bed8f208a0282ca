// Devices, the backends that allocate on them, and the memory that they hold.

import { tmpdir } from 'node:os';
import { warn } from '../base/diagnostics.js';
import { CheckpointError } from '../base/error.js';
import { anInteger, aPath, checkArgument, checkOptions, type Rule } from '../base/options.js';
import { aCoreList, checkCores } from '../engine/configure.js';
import { callEngine, engine, refuseOnDeviceThread } from '../engine/engine.js';
import { machineLimits } from '../engine/machine.js';
import type { Held, MemoryUse } from '../engine/records.js';
import { enginePath, resolveLocalPath } from '../storage/local-path.js';
import type { Memory, Relay } from '../tree/sharded.js';

export const memoryKinds = ['device', 'pinned_host', 'unpinned_host', 'disk'] as const;

/** The [kind of memory](docs/devices.md#offloading) in which a device keeps a tensor. */
export type MemoryKind = (typeof memoryKinds)[number];

/** What a kind of device does for the rest of the library. */
export interface Backend {
  readonly name: string;
  readonly memoryKinds: readonly MemoryKind[];
  /** The relay. Set if the engine cannot reach the devices' memory. */
  readonly relay?: Relay;
  /** Pinned memory comes as unpinned, and not `asAsked`, if the system refuses to pin it. */
  allocate(device: Device, size: number, kind: MemoryKind): { memory: Memory; asAsked: boolean };
  usage(device: Device): Record<MemoryKind, MemoryUse>;
}

export class EngineMemory implements Memory {
  readonly handle: Held<'memory'>;
  readonly range: Memory['range'];

  constructor(handle: Held<'memory'>, range?: Memory['range']) {
    this.handle = handle;
    this.range = range;
  }

  free(revoke: boolean): void {
    engine().release(this.handle, revoke);
  }
}

/** The backend of the devices that native/device implements: CPUs and CUDA. */
const engineBackend: Backend = {
  name: 'native',
  memoryKinds,
  allocate({ id, localId }, size, kind) {
    const { handle, asAsked } = callEngine(`Cannot allocate on ${id}`, (addon) =>
      addon.device.allocate(localId, size, kind),
    );
    return { memory: new EngineMemory(handle), asAsked };
  },
  usage: ({ localId }) => engine().status(localId).device,
};

/** The kind of a device. */
export type Platform = 'cpu' | 'cuda' | 'webgpu';

export const MAX_DEVICES_PER_PLATFORM = 1024;

/** A Device holds tensors and works on them, in the order in which the work was given. */
export class Device {
  /** The device's name, such as `cpu:0`. */
  readonly id: string;
  /** The kind of the device. */
  readonly platform: Platform;
  /** @internal Its number among the devices of its platform. */
  readonly ordinal: number;
  /** @internal Its id within its own process. */
  readonly localId: string;
  /** The rank of the process that has the device. Set only on `cluster.devices`. */
  readonly rank?: number;
  /** @internal Whether that is another process. */
  readonly isRemote?: boolean;
  /** @internal If it is not, the device that this one stands for. */
  readonly local?: Device;
  /** Private, so that a device can be cloned for another thread. */
  readonly #backend: Backend;
  /** The cores that its work is kept on, or none for any. */
  readonly cores: readonly number[] = [];

  /** @internal */
  constructor(platform: Platform, ordinal: number, backend = engineBackend) {
    this.id = `${platform}:${ordinal}`;
    this.platform = platform;
    this.ordinal = ordinal;
    this.localId = this.id;
    this.#backend = backend;
  }

  /** @internal */
  get backend(): Backend {
    return this.#backend;
  }
}

/** These are the options of {@link cpuDevices}. */
export interface CpuDeviceOptions {
  /** A list of cores for each device, or one list to be divided among them (Linux and Windows). */
  readonly cores?: readonly number[] | readonly (readonly number[])[];
  /** Where tensors of the kind `disk` go: by default the temporary directory. It should not be a tmpfs. */
  readonly spillDirectory?: string;
}

const rules: Record<keyof CpuDeviceOptions, Rule> = {
  cores: [
    'an array of core numbers, or one such array for each device',
    (value) => aCoreList[1](value) || (Array.isArray(value) && [...value].every(aCoreList[1])),
  ],
  spillDirectory: aPath,
};

/** The devices that have been asked for, by id. */
export const knownDevices = new Map<string, Device>();

/** Gives the device, which is the same object each time. */
export function deviceAt(platform: Platform, ordinal: number, backend?: Backend): Device {
  const device = new Device(platform, ordinal, backend);
  if (!knownDevices.has(device.id)) knownDevices.set(device.id, device);
  return knownDevices.get(device.id) as Device;
}

/** A device for `cluster.devices`. Its `position` among them is what JAX would call its id. */
export function deviceInCluster(
  id: string,
  rank: number,
  position: number,
  local?: Device,
): Device {
  const device = new Device(id.split(':')[0] as Platform, position);
  return Object.assign(
    device,
    { id: `${id}@${rank}`, localId: id, rank, isRemote: !local, local },
    local && { cores: local.cores },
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
 * Gives the devices `cpu:0` to `cpu:<count - 1>`. Every call gives the same ones, and options that
 * it leaves out stay as they are.
 *
 * @throws `INVALID_ARGUMENT` `count` is not from 1 to 1,024, or the caller is a function that
 *   {@link runOn} has dispatched.
 * @example
 * cpuDevices(2).map(({ id }) => id); // => ['cpu:0', 'cpu:1']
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
    engine().device.configure(device.id, {
      cores: dealt?.[index],
      spillDirectory: options.spillDirectory && resolveLocalPath(options.spillDirectory),
      defaultThreads: Math.ceil(machineLimits().cores / count),
      defaultSpillDirectory: enginePath(tmpdir()),
    });
    return device;
  });
}

let warnedOfPinning = false;

export function warnThatPinningWasRefused(): void {
  if (!warnedOfPinning) {
    warn(
      'TENSORKEEP_UNPINNED',
      'The system refuses to pin memory, so unpinned memory is used. Raise `ulimit -l` to allow it.',
    );
  }
  warnedOfPinning = true;
}

/** These figures count native memory in bytes, over all threads of the process. */
export interface MemoryStats {
  /** The engine's `memoryBudget`, for snapshots and chunks. */
  readonly budget: number;
  /** How much of the budget is in use now. */
  readonly used: number;
  /** The most that was in use since the settings last changed. */
  readonly peak: number;
  /** How much has been taken from the system, whether it is in use or kept for the next save. */
  readonly pooled: number;
  /** The memory of each device's tensors, by device and kind. It is outside the budget. */
  readonly devices: Readonly<Record<string, Readonly<Record<MemoryKind, MemoryUse>>>>;
  /** The spare memory of each GPU that `snapshot: 'device'` has been asked of. */
  readonly deviceSnapshots: Readonly<Record<string, Pick<MemoryStats, 'used' | 'pooled'>>>;
}

/**
 * Tells how much [native memory](docs/api.md#memory) the engine and the devices use.
 *
 * @example
 * await save('checkpoint', { weights: new Float32Array(1_000_000) });
 * const { peak, budget } = memoryStats();
 * peak <= budget; // => true
 */
export function memoryStats(): MemoryStats {
  const devices = [...knownDevices].map(([id, device]) => [id, device.backend.usage(device)]);
  const { settings, used, peak, pooled } = engine().status();
  return {
    budget: settings.memoryBudget,
    used,
    peak,
    pooled,
    devices: Object.fromEntries(devices),
    deviceSnapshots: engine().spareMemory(),
  };
}
