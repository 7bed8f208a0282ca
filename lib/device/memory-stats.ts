import { engine } from '../engine/engine.js';
import { knownDevices, type MemoryKind, memoryKinds } from './device.js';

export interface MemoryUse {
  readonly used: number;
  readonly peak: number;
}

/** Native memory in bytes, over all threads of the process. */
export interface MemoryStats {
  /** The engine's, for snapshots and chunks. */
  readonly budget: number;
  /** How much of it is in use now. */
  readonly used: number;
  /** The most that was in use since the settings last changed. */
  readonly peak: number;
  /** Taken from the system, whether in use or kept for the next save. */
  readonly pooled: number;
  /** The tensors that each device has allocated, which are outside the budget. */
  readonly devices: Readonly<Record<string, Readonly<Record<MemoryKind, MemoryUse>>>>;
}

export function memoryStats(): MemoryStats {
  const devices = [...knownDevices.values()].map(({ id, index, gpu }) => {
    const numbers = gpu?.usage() ?? engine().deviceUsage(index);
    return [
      id,
      Object.fromEntries(
        memoryKinds.map((kind, i) => [kind, { used: numbers[2 * i], peak: numbers[2 * i + 1] }]),
      ),
    ];
  });
  const { used, peak, pooled } = engine().memoryStats();
  return {
    budget: engine().settings().memoryBudget,
    used,
    peak,
    pooled,
    devices: Object.fromEntries(devices),
  };
}
