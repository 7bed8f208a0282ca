import { CheckpointError, type ErrorCode } from '../../base/error.js';
import type { GpuDevice } from './api.js';

const scopes: readonly [Parameters<GpuDevice['pushErrorScope']>[0], ErrorCode, string][] = [
  ['out-of-memory', 'LIMIT', 'the WebGPU device is out of memory'],
  ['internal', 'IO', 'the WebGPU device has failed'],
  [
    'validation',
    'INVALID_ARGUMENT',
    'WebGPU refused a buffer, which may have been destroyed or be of another device',
  ],
];

/**
 * Makes calls on a device, and also gives the promise that it has accepted them. A command that is
 * refused does nothing and says nothing otherwise: its destination would read as zeros.
 */
export function checked<T>(
  device: GpuDevice,
  calls: () => T,
): [result: T, accepted: Promise<void>] {
  for (const [filter] of scopes.toReversed()) device.pushErrorScope(filter);
  const close = async (): Promise<void> => {
    // Scopes of a lost device may reject. Mapping shows that loss.
    const errors = await Promise.all(scopes.map(() => device.popErrorScope().catch(() => null)));
    const first = errors.findIndex((error) => error);
    if (first !== -1)
      throw new CheckpointError(
        scopes[first][1],
        `${scopes[first][2]}: ${errors[first]?.message.trim()}`,
      );
  };
  let result: T;
  try {
    result = calls();
  } catch (error) {
    close().catch(() => {});
    throw error;
  }
  const accepted = close();
  accepted.catch(() => {}); // It may be awaited only much later.
  return [result, accepted];
}
