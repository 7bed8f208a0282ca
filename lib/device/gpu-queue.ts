/**
 * What the library needs of a device that only JavaScript can reach, through the event loop.
 * lib/webgpu implements it.
 */
export interface GpuQueue {
  /** If the device has no room, the first write fails. */
  allocate(size: number): GpuMemory;
  /** Submits copies to the host before it returns. `onLoss` must end all use of their views. */
  read(memories: readonly GpuMemory[], onLoss: () => void): Readback;
  /** The views may change again once this has resolved. */
  write(writes: readonly (readonly [GpuMemory, ArrayBufferView])[]): Promise<void>;
  /** The bytes in use and their peak, for each memory kind in turn. */
  usage(): number[];
}

export interface GpuMemory {
  readonly queue: GpuQueue;
  /** Where its bytes are. */
  readonly facts: { readonly buffer: object; readonly offset: number; readonly size: number };
  /** Throws if it is known that it cannot be used so. */
  check(use: 'read' | 'write'): void;
  /** Work that was submitted goes on. */
  free(): void;
}

export interface Readback {
  /** One for each memory, in place in the device's staging buffers. */
  readonly views: Promise<Uint8Array[]>;
  /** Gives the staging buffers back. Call it once, whether or not the views have arrived. */
  release(): void;
}

/** {@link GpuQueue.read} for memories of any devices. */
export function readFromGpus(memories: readonly GpuMemory[], onLoss: () => void): Readback {
  const queues = [...new Set(memories.map(({ queue }) => queue))];
  const parts: Readback[] = [];
  const release = (): void => {
    for (const part of parts) part.release();
  };
  try {
    for (const queue of queues)
      parts.push(
        queue.read(
          memories.filter((memory) => memory.queue === queue),
          onLoss,
        ),
      );
  } catch (error) {
    release();
    throw error;
  }
  const views = Promise.all(parts.map((part) => part.views)).then((lists) => {
    const next = lists.map(() => 0);
    return memories.map(({ queue }) => lists[queues.indexOf(queue)][next[queues.indexOf(queue)]++]);
  });
  views.catch(() => {}); // It may be released before anyone has asked.
  return { views, release };
}
