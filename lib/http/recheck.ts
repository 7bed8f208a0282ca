import { createHash } from 'node:crypto';
import { severalAtOnce } from './remote.js';

interface Fetched {
  readonly start: number;
  readonly end: number;
  readonly digest: string;
  /** The last round of checks that found it unchanged. */
  round?: number;
}

/** Fetches a range, and gives its pieces in order. */
type Fetch = (start: number, end: number, take: (bytes: Uint8Array) => void) => Promise<void>;

async function digestOf(fetch: Fetch, start: number, end: number): Promise<string> {
  const hash = createHash('sha1');
  await fetch(start, end, (bytes) => hash.update(bytes));
  return hash.digest('base64');
}

/**
 * A Recheck tells whether ranges are of one version of a file whose server names no versions. They
 * are, if a second fetch that begins after the last of them has arrived finds them all unchanged.
 */
export class Recheck {
  readonly #fetch: Fetch;
  readonly #head: Fetched;
  readonly #fetched = new Map<string, Fetched>();

  constructor(head: Buffer, fetch: Fetch) {
    const digest = createHash('sha1').update(head).digest('base64');
    this.#head = { start: 0, end: head.length, digest };
    this.#fetch = fetch;
  }

  /** Fetches a range, and remembers it. */
  async read(start: number, end: number, take: (bytes: Uint8Array) => void): Promise<void> {
    const digest = await digestOf(
      (from, to, hash) =>
        this.#fetch(from, to, (bytes) => {
          hash(bytes);
          take(bytes);
        }),
      start,
      end,
    );
    this.#fetched.set(`${start} ${end} ${digest}`, { start, end, digest });
  }

  /** Whether a range has not been checked yet. */
  get hasNews(): boolean {
    for (const { round } of this.#fetched.values()) if (round === undefined) return true;
    return false;
  }

  async isHeadUnchanged(): Promise<boolean> {
    return (await digestOf(this.#fetch, 0, this.#head.end)) === this.#head.digest;
  }

  /** Checks the new ranges, and with `isAll` also those that rounds before this one have checked. */
  async isUnchanged(round: number, isAll: boolean): Promise<boolean> {
    const due = [...this.#fetched.values()].filter(
      (one) => one.round === undefined || (isAll && one.round < round),
    );
    let isSame = true;
    await severalAtOnce(due.length > 0 ? [this.#head, ...due] : [], async (one) => {
      if (isSame && (await digestOf(this.#fetch, one.start, one.end)) !== one.digest)
        isSame = false;
    });
    if (isSame) for (const one of due) one.round = round;
    return isSame;
  }
}
