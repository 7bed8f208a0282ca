/** Gets a rank's text when it is first found or has changed, and `undefined` when it has lapsed. */
export type Listener = (rank: number, text: string | undefined) => void;

/**
 * Where each process keeps one text for the others to read. A text lapses when its process has been
 * silent for the lease. Readers may miss a text that is soon replaced, and may find old ones.
 */
export interface Coordinator {
  /** For messages. */
  readonly name: string;
  /** Comes first. Throws a CheckpointError if trying again would not help. */
  watch(ranks: readonly number[], listener: Listener): Promise<void>;
  /** Replaces this process's text. Calls never overlap. */
  publish(text: string): Promise<void>;
  /** The heartbeat: keeps the text from lapsing, or puts it back. */
  renew(text: string): Promise<void>;
  /** Leaves the text to lapse. */
  close(): void;
}
