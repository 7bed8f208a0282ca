import type { Box, TensorSpec } from '../base/shape.js';
import type { MemoryUse, ReplicaPolicy } from '../engine/binding.js';
import { callEngine, engine } from '../engine/engine.js';
import type { Device } from './device.js';
import type { Sharding } from './sharding.js';
import type { Move } from './transfer.js';

export const memoryKinds = ['device', 'pinned_host', 'unpinned_host', 'disk'] as const;

/** Where a device keeps a tensor. `disk` is a file that goes away with the tensor or the process. */
export type MemoryKind = (typeof memoryKinds)[number];

/** One device's part of a tensor. */
export interface Memory {
  /** What the engine knows it by, if the engine can reach it. */
  readonly handle?: number;
  /** Where its bytes are, if another tensor could have the same ones. */
  readonly range?: { readonly buffer: object; readonly offset: number; readonly size: number };
  /** Throws if it is known that it cannot be used so. */
  check?(use: 'read' | 'write'): void;
  /** Work that was already given goes on. With `revoke`, views of it stop working. */
  free(revoke: boolean): void;
}

export interface MemoryShard extends Box {
  readonly memory: Memory;
}

/** What a kind of device does for the rest of the library. */
export interface Backend {
  readonly name: string;
  readonly memoryKinds: readonly MemoryKind[];
  /** Set if the engine cannot reach its memory. */
  readonly relay?: Relay;
  /** Pinned memory comes as unpinned, and not `asAsked`, if the system refuses to pin it. */
  allocate(device: Device, size: number, kind: MemoryKind): { memory: Memory; asAsked: boolean };
  usage(device: Device): Record<MemoryKind, MemoryUse>;
}

/** Carries bytes between the host and devices that keep their own order of work. */
export interface Relay {
  /** For one plan: gives, for each tensor in turn, the places in its mesh that a save reads. */
  slotChooser(policy: ReplicaPolicy): (tensor: TensorSpec, sharding: Sharding) => number[];
  /** Submits copies to the host before it returns. `onLoss` must end all use of their views. */
  read(memories: readonly Memory[], onLoss: () => void): Readback;
  /** The bytes may change once it has resolved. */
  write(parts: readonly PartWrite[]): Promise<void>;
  /** At least one side of each move is on this relay's devices. */
  transfer(moves: readonly Move[]): Promise<void>;
}

/** Bytes for a part of a shard. Unless they end with the shard, they end at a multiple of 4. */
export interface PartWrite {
  readonly memory: Memory;
  readonly offset: number;
  readonly bytes: Uint8Array;
}

export interface Readback {
  /** One for each memory. */
  readonly views: Promise<Uint8Array[]>;
  /** Gives their buffers back. Call it once, whether or not the views have arrived. */
  release(): void;
}

/** One readback out of those of several readers, each for its own memories. */
export function readEach<Item, Reader>(
  items: readonly Item[],
  readerOf: (item: Item) => Reader,
  read: (reader: Reader, own: Item[]) => Readback,
): Readback {
  const readers = [...new Set(items.map(readerOf))];
  const parts: Readback[] = [];
  const release = (): void => {
    for (const part of parts) part.release();
  };
  try {
    for (const reader of readers)
      parts.push(
        read(
          reader,
          items.filter((item) => readerOf(item) === reader),
        ),
      );
  } catch (error) {
    release();
    throw error;
  }
  const views = Promise.all(parts.map((part) => part.views)).then((lists) => {
    const rests = lists.map((list) => list.values());
    return items.map((item) => rests[readers.indexOf(readerOf(item))].next().value as Uint8Array);
  });
  views.catch(() => {}); // It may be released before anyone has asked.
  return { views, release };
}

export class EngineMemory implements Memory {
  readonly handle: number;

  constructor(handle: number) {
    this.handle = handle;
  }

  free(revoke: boolean): void {
    engine().release(this.handle, revoke);
  }
}

/** For the devices that native/device implements: CPUs and CUDA. */
export const engineBackend: Backend = {
  name: 'native',
  memoryKinds,
  allocate({ id, localId }, size, kind) {
    const { handle, asAsked } = callEngine(`Cannot allocate on ${id}`, (addon) =>
      addon.allocate(localId, size, kind),
    );
    return { memory: new EngineMemory(handle), asAsked };
  },
  usage: ({ localId }) => engine().status(localId).device,
};
