// What the service needs of a server, whichever kind it is.

/** Takes bytes of a file, with their offset in it. They come in any order. */
export type Deliver = (offset: number, bytes: Uint8Array) => void;

export interface RemoteFile {
  readonly size: number;
  /** A whole copy on this machine, which the engine then reads by itself. */
  readonly localPath?: string;
  /**
   * Reads from `start` up to but not including `end`, both within the file. Reads may overlap in
   * time.
   */
  read(start: number, end: number, deliver: Deliver): Promise<void>;
}

export type Entry = RemoteFile | 'directory' | undefined;

/** Files by name, each as it was when it was first looked at. The top directory is ''. */
export interface Remote {
  find(name: string): Promise<Entry>;
  /** Like `find`, for what is being opened. Throws if that is absent, or has been replaced. */
  locate(name: string): Promise<Entry>;
  list(directory: string): Promise<string[]>;
  /** Takes the relative URLs that a manifest gives for its files, by name. */
  nameUrls?(urls: Iterable<[string, string]>): void;
  /** A handle has been opened. Gives true if its files can change without their server saying so. */
  endOpening(): Promise<boolean>;
  /** All tensors are about to be read, or unless that `isSure`, perhaps only some. */
  expectWholeRead?(isSure: boolean): Promise<void>;
  /** Throws if what was fetched `since` that `performance.now()` may be of two versions. */
  confirm?(since: number): Promise<void>;
  /** Makes the last checks of a call or a whole read that began at `since`, and gives warnings. */
  finish(since: number): Promise<string[]>;
  /** A handle's read has ended. No other began before `oldest`, and with `isLast` none is under way. */
  endRead(oldest: number, isLast: boolean): void;
  close(): Promise<void>;
}

/** Remembers a result by its key, unless it fails: the next call then tries again. */
export function once<K, V>(known: Map<K, Promise<V>>, key: K, make: () => Promise<V>): Promise<V> {
  let result = known.get(key);
  if (result === undefined) {
    result = make();
    known.set(key, result);
    result.catch(() => known.delete(key));
  }
  return result;
}

/** Works on up to 16 items at a time. After a failure it begins no more, and waits for the others. */
export async function severalAtOnce<T>(
  items: readonly T[],
  work: (item: T) => Promise<void>,
): Promise<void> {
  const failures: unknown[] = [];
  let next = 0;
  const workOn = async (): Promise<void> => {
    while (next < items.length && failures.length === 0)
      await work(items[next++]).catch((error) => failures.push(error));
  };
  await Promise.all(Array.from({ length: Math.min(items.length, 16) }, workOn));
  if (failures.length > 0) throw failures[0];
}
