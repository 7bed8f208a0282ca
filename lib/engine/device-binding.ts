import type { Handle, NativeShard } from './binding.js';

/** The part of the addon that holds and moves device memory. */
export interface DeviceBinding {
  /** Options that are not given stay as they are. The defaults count if none ever was. */
  configureDevice(
    device: number,
    options: {
      cores?: readonly number[];
      spillDirectory?: string;
      defaultThreads: number;
      defaultSpillDirectory: string;
    },
  ): void;
  /** The bytes in use and their peak, for each memory kind in turn. */
  deviceUsage(device: number): number[];
  allocate(device: number, size: number, kind: number): { handle: number; asAsked: boolean };
  wrap(device: number, view: ArrayBufferView): number;
  /** Loads the driver once. `problem` is empty unless there is a driver that cannot be used. */
  openCuda(spillDirectory: string, isDefault: boolean): { count: number; problem: string };
  /** Operations keep `owner` alive until they have released the memory; the handle does not. */
  wrapCuda(
    ordinal: number,
    buffer: { pointer: bigint; size: number; stream: bigint },
    owner: object | undefined,
  ): number;
  /** At most once for a handle. */
  bufferOf(memory: number): ArrayBuffer;
  /** Work that uses the memory goes on. With `revoke`, its buffer is detached. */
  free(memory: number, revoke: boolean): void;
  transfer(
    moves: readonly {
      rank: number;
      itemSize: number;
      from: readonly NativeShard[];
      to: readonly NativeShard[];
    }[],
  ): Handle<void>;

  /** Takes a place in a device's order. Any thread may use the token; the operation ends with the turn. */
  reserveTurn(device: number, memories: readonly number[]): { token: number; handle: Handle<void> };
  /** Blocks for at most `ms`. Once the turn has come, gives this thread's handles of its memories. */
  awaitTurn(token: number, ms: number): number[] | undefined;
  endTurn(token: number): void;
  keepThreadOn(cores: readonly number[]): void;
  /** Sets the first element to 1 when this thread has run its last JavaScript, however it ends. */
  raiseAtExit(flag: Int32Array): void;
}
