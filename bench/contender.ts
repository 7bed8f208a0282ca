export const peerNames = ['orbax', 'flax', 'safetensors', 'pytorch'] as const;
export type PeerName = (typeof peerNames)[number];

/** What one round measured. Times are in milliseconds. */
export interface Sample {
  /** The time until the caller may go on. */
  readonly blockedMs?: number;
  /** The processor time of a save, on all threads of the process. */
  readonly processorMs?: number;
  /** What a loop on a GPU loses to a save, background work included. */
  readonly lostMs?: number;
  /** The blocked time of a save into memory that `configure({ reserveBytes })` has just allocated. */
  readonly reservedMs?: number;
  /** The time until the checkpoint is synced to the disk. */
  readonly durableMs?: number;
  /** The time until all tensors are in new memory, from a cold page cache. */
  readonly restoreMs?: number;
  /** The time of a cold restore into tensors that exist. */
  readonly restoreIntoMs?: number;
  readonly storedBytes?: number;
  /** How far resident memory rose during the save. */
  readonly extraMemoryBytes?: number;
  /** The flag is 1 if a peer found a GPU, and 0 if not. Only peers that look for one set it. */
  readonly onGpu?: number;
}

/** A way to save and restore the workload, or a limit of the machine. */
export interface Contender {
  readonly name: string;
  /** Goes through one save and restore at `path`, which does not exist yet. */
  round(path: string, isFirst: boolean): Promise<Sample>;
  close?(): void;
}

/** A measurement with a report of its own. `size` scales its data. */
export type Scenario = (options: {
  /** An empty directory, which is removed after the case. */
  directory: string;
  runs: number;
  size?: number;
  /** The peers that `--peers` asks for. */
  peers: readonly PeerName[];
}) => Promise<{ figures: Record<string, number>; summary: string }>;
