import type { Handle, NativeShard } from './binding.js';

/** The part of the addon that holds and moves device memory. A device goes by its id. */
export interface DeviceBinding {
  /** Options that are not given stay as they are. The defaults count if none ever was. */
  configureDevice(
    device: string,
    options: {
      cores?: readonly number[];
      spillDirectory?: string;
      defaultThreads: number;
      defaultSpillDirectory: string;
    },
  ): void;
  allocate(device: string, size: number, kind: string): { handle: number; asAsked: boolean };
  /** Operations keep `owner` alive until they have released the memory; the handle does not. */
  wrap(
    device: string,
    memory: ArrayBufferView | { pointer: bigint; size: number; stream: bigint; owner?: object },
  ): number;
  /** Loads the driver once. `problem` is empty unless there is a driver that cannot be used. */
  openCuda(spillDirectory: string, isDefault: boolean): { count: number; problem: string };
  /** At most once for a handle. */
  bufferOf(memory: number): ArrayBuffer;
  transfer(
    moves: readonly {
      rank: number;
      itemSize: number;
      from: readonly NativeShard[];
      to: readonly NativeShard[];
    }[],
  ): Handle<void>;

  /** Takes a place in a device's order for a worker thread. The operation ends with the turn. */
  reserveTurn(
    device: string,
    memories: readonly number[],
    threadId: number,
  ): { token: number; handle: Handle<void> };
  /** Moves this thread to `cores`, and blocks for at most `ms`. Once the turn has come, gives handles of its memories. */
  awaitTurn(token: number, cores: readonly number[], ms: number): number[] | undefined;
  endTurn(token: number): void;
}
