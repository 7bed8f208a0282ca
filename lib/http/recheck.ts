import { createHash } from 'node:crypto';
import { changedError } from './client.js';
import { severalAtOnce } from './remote.js';

/** An UnversionedFile is a file whose server does not tell one version from another. */
export interface UnversionedFile {
  readonly url: URL;
  /** The file's first bytes, as they were on opening. */
  readonly head: Buffer;
  /** Fetches a range, and gives its pieces in order. */
  fetch(start: number, end: number, take: (bytes: Uint8Array) => void): Promise<void>;
}

/** A Fetched is a range that has arrived. Its times are those of `performance.now()`. */
interface Fetched {
  readonly file: UnversionedFile;
  readonly start: number;
  readonly end: number;
  readonly digest: string;
  readonly askedAt: number;
  readonly arrivedAt: number;
  /** The start of the last check that found the range unchanged. */
  checkedAt: number;
}

async function digestOf(
  { file, start, end }: Pick<Fetched, 'file' | 'start' | 'end'>,
  take?: (bytes: Uint8Array) => void,
): Promise<string> {
  const hash = createHash('sha1');
  await file.fetch(start, end, (bytes) => {
    hash.update(bytes);
    take?.(bytes);
  });
  return hash.digest('base64');
}

/** Throws if the file begins with other bytes by now. */
export async function checkHead(file: UnversionedFile): Promise<void> {
  const digest = createHash('sha1').update(file.head).digest('base64');
  if ((await digestOf({ file, start: 0, end: file.head.length })) !== digest)
    throw changedError(file.url);
}

/**
 * A Recheck tells whether ranges are of one version of files whose server names no versions. They
 * are, if a second fetch that begins after the last of them has arrived finds them all unchanged.
 * The engine does not say which read a range is for, so a read answers for all since its start.
 */
export class Recheck {
  /** The ranges that the files' layout was read from. */
  #opening: Fetched[] = [];
  /** The ranges that a read under way may have used, in the order of their arrival. */
  #recent: Fetched[] = [];
  /** The queue of checks. They take turns, so that one serves all the reads that have waited for it. */
  #turn: Promise<unknown> = Promise.resolve();

  /** Fetches a range, and remembers it. */
  async read(
    file: UnversionedFile,
    start: number,
    end: number,
    take: (bytes: Uint8Array) => void,
  ): Promise<void> {
    const range = { file, start, end, askedAt: performance.now(), checkedAt: 0 };
    const digest = await digestOf(range, take);
    this.#recent.push({ ...range, digest, arrivedAt: performance.now() });
  }

  /** Throws unless the ranges asked for `since` then, and with `isWhole` those of the opening, agree. */
  async confirm(since: number, isWhole: boolean): Promise<void> {
    const first = this.#recent.findLastIndex(({ arrivedAt }) => arrivedAt < since) + 1;
    const own = this.#recent.slice(first).filter(({ askedAt }) => askedAt >= since);
    const lastArrival = own.at(-1)?.arrivedAt;
    if (lastArrival === undefined) return;
    const ranges = isWhole ? [...this.#opening, ...own] : own;
    const checking = this.#turn.then(async () => {
      const due = ranges.filter(({ checkedAt }) => checkedAt <= lastArrival);
      const startedAt = performance.now();
      const checks = [
        ...[...new Set(due.map(({ file }) => file))].map((file) => () => checkHead(file)),
        ...due.map((range) => async () => {
          if ((await digestOf(range)) !== range.digest) throw changedError(range.file.url);
        }),
      ];
      await severalAtOnce(checks, (check) => check());
      for (const range of due) range.checkedAt = startedAt;
    });
    this.#turn = checking.catch(() => {});
    await checking;
  }

  /** Keeps the ranges so far for good, as those of the opening. */
  endOpening(): void {
    this.#opening = this.#recent.splice(0);
  }

  /** Forgets the ranges that arrived before a time. */
  forget(before: number): void {
    if (this.#recent[0]?.arrivedAt < before)
      this.#recent = this.#recent.filter(({ arrivedAt }) => arrivedAt >= before);
  }
}
