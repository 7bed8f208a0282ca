// As much of WebGPU as is used here, so that neither its types nor its globals are needed.

import { CheckpointError, type ErrorCode } from '../base/error.js';

/**
 * A GpuBuffer is WebGPU's `GPUBuffer`, as far as tensorkeep uses it.
 *
 * @opaque
 */
export interface GpuBuffer {
  readonly size: number;
  readonly usage: number;
  readonly mapState: string;
  mapAsync(mode: number, offset?: number, size?: number): Promise<unknown>;
  getMappedRange(offset?: number, size?: number): ArrayBuffer;
  unmap(): void;
  destroy(): void;
}

/**
 * A GpuDevice is WebGPU's `GPUDevice`, as far as tensorkeep uses it.
 *
 * @opaque
 */
export interface GpuDevice {
  readonly limits: { readonly maxBufferSize: number };
  readonly queue: {
    submit(commands: object[]): void;
    writeBuffer(buffer: GpuBuffer, offset: number, data: Uint8Array<ArrayBuffer>): void;
  };
  createBuffer(descriptor: { label?: string; size: number; usage: number }): GpuBuffer;
  createCommandEncoder(): {
    copyBufferToBuffer(
      from: GpuBuffer,
      fromOffset: number,
      to: GpuBuffer,
      toOffset: number,
      size: number,
    ): void;
    finish(): object;
  };
  pushErrorScope(filter: 'validation' | 'out-of-memory' | 'internal'): void;
  popErrorScope(): Promise<{ readonly message: string } | null>;
  destroy(): void;
}

/** GPUBufferUsage. */
export const usage = { MAP_READ: 0x1, COPY_SRC: 0x4, COPY_DST: 0x8, STORAGE: 0x80 } as const;

/** GPUMapMode.READ. */
export const MAP_MODE_READ = 0x1;

/** Copies and writes start and end on multiples of this. */
export const WORD = 4;

export const roundUp = (value: number, unit: number): number => Math.ceil(value / unit) * unit;
export const roundDown = (value: number, unit: number): number => value - (value % unit);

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
