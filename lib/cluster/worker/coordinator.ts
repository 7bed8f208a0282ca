/** Gets a rank's text when the text is first found or changes, and `undefined` when its lease expires. */
export type Listener = (rank: number, text: string | undefined) => void;

/**
 * Where each process keeps one text for the others to read. A text expires when its process has been
 * silent for the lease. Readers may miss a text that is soon replaced, and may find old ones.
 */
export interface Coordinator {
  /** Names the coordinator in error messages. */
  readonly name: string;
  /** Must be called first. Throws a CheckpointError if trying again would not help. */
  watch(ranks: readonly number[], listener: Listener): Promise<void>;
  /** Replaces this process's text. Calls never overlap. */
  publish(text: string): Promise<void>;
  /** The heartbeat: renews the lease, and publishes the text again if it has expired. */
  renew(text: string): Promise<void>;
  /** Disconnects, and leaves the text to expire. */
  close(): void;
}
