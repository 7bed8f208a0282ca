import type { MemoryUse } from '../engine/binding.js';
import { engine } from '../engine/engine.js';
import type { MemoryKind } from './backend.js';
import { knownDevices } from './device.js';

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
  /** The spare memory of each GPU that `snapshot: 'device'` has been asked of. */
  readonly deviceSnapshots: Readonly<Record<string, Pick<MemoryStats, 'used' | 'pooled'>>>;
}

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
