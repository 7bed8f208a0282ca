/** What one round measured. Times are in milliseconds. */
export interface Sample {
  /** Until the caller may go on. */
  readonly blockedMs?: number;
  /** What a loop on one thread loses to a save, background work included. */
  readonly lostMs?: number;
  /** The part of a save, and of a restore into tensors, in which fewer tasks ran than there are threads. */
  readonly serialShare?: number;
  readonly restoreSerialShare?: number;
  /** Blocked, for a first save after `configure({ reserveBytes })`. */
  readonly announcedMs?: number;
  /** Until the checkpoint is synced to the disk. */
  readonly durableMs?: number;
  /** Until all tensors are in new memory, from a cold page cache. */
  readonly restoreMs?: number;
  /** The same, into tensors that exist. */
  readonly restoreIntoMs?: number;
  readonly storedBytes?: number;
  /** The bytes that the busiest device copied, over its fair share. */
  readonly busiestShare?: number;
  /** How far resident memory rose during the save. */
  readonly extraMemoryBytes?: number;
}

/** A way to save and restore the workload, or a limit of the machine. */
export interface Contender {
  readonly name: string;
  /** Goes through one save and restore at `path`, which does not exist yet. */
  round(path: string, isFirst: boolean): Promise<Sample>;
  close?(): void;
}

/** A measurement that has no peers. `size` scales its data. */
export type Scenario = (options: {
  directory: string;
  runs: number;
  size?: number;
}) => Promise<{ figures: Record<string, number>; summary: string }>;

export function median(values: readonly number[]): number {
  const sorted = values.toSorted((a, b) => a - b);
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
}

export async function timed<T>(work: () => T | Promise<T>): Promise<[ms: number, result: T]> {
  const start = performance.now();
  const result = await work();
  return [performance.now() - start, result];
}
