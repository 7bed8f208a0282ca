import { setTimeout as sleep } from 'node:timers/promises';
import { CheckpointError } from '../base/error.js';
import type { Exchange, HttpRequest } from './exchange.js';
import {
  isTimeout,
  mayHaveHappened,
  pauseAskedBy,
  remedyOf,
  Stalled,
  StatusError,
} from './failures.js';
import { Pool } from './pool.js';
import type { Proxies } from './proxies.js';
import type { Reply } from './reply.js';

export interface TransportOptions {
  readonly proxies: Proxies;
  readonly maxConnections?: number;
  readonly maxAttempts?: number;
  readonly timeoutMs?: number;
  readonly throttleMs?: number;
  /** Whether to wait for a server that has never answered. Otherwise its address is taken as wrong. */
  readonly expectsServer?: boolean;
}

/** An Attempt is one try at a piece of work. */
export interface Attempt {
  /** Whether an earlier try may have taken effect. */
  readonly repeated: boolean;
  /** Sends a request that ends with the attempt, at the latest. Any status is a reply. */
  send(request: HttpRequest): Promise<Reply>;
  /** Puts other work, such as finding credentials, under the time limit. */
  limit<T>(work: Promise<T>): Promise<T>;
  /** Says that the attempt has gained something that the next keeps, so it counts as no failure. */
  progressed(): void;
}

export interface RetryOptions {
  /** Makes the error to throw from the last failure. A CheckpointError is thrown as it is, at once. */
  explain(error: Error, tries: number): Error;
  /** Multiplies the time limit. */
  readonly patience?: number;
  /** Ends the waiting. A request that is under way is left to finish, so that its effect is known. */
  readonly signal?: AbortSignal;
}

const MAX_STALLS = 3;
const MAX_SIGNINGS = 3;
const MAX_PAUSE_MS = 60_000;
/** The tries that are left to work that was aborted, or whose server is known to be down. */
const FEW_ATTEMPTS = 2;

/**
 * A Transport makes the requests to one bucket or one web site. It has the policy for retries,
 * throttling and time-outs, and remembers an outage so that not every request waits it out.
 */
export class Transport {
  readonly #pool: Pool;
  readonly #maxAttempts: number;
  readonly #timeoutMs: number;
  readonly #throttleMs: number;
  readonly #exchanges = new Set<Exchange>();
  #isAddressRight: boolean;
  #isClosed = false;
  /** The time until which the server counts as down, unless it answers first. */
  #downUntil = 0;
  /** The time until which throttling is not waited for, since a request has just waited in vain. */
  #throttledOutUntil = 0;

  constructor(options: TransportOptions) {
    this.#pool = Pool.of(options.proxies, options.maxConnections);
    this.#maxAttempts = options.maxAttempts ?? 8;
    this.#timeoutMs = options.timeoutMs ?? 20_000;
    this.#throttleMs = options.throttleMs ?? (options.maxAttempts === undefined ? 300_000 : 0);
    this.#isAddressRight = options.expectsServer ?? false;
  }

  /** Sends a request whose reply may outlive an attempt. Call it within `retry`. */
  async send(request: HttpRequest): Promise<Reply> {
    return this.#start(request, this.#timeoutMs).reply;
  }

  /** Tries `work` until it succeeds or is given up. */
  async retry<T>(
    work: (attempt: Attempt) => Promise<T>,
    { explain, patience = 1, signal }: RetryOptions,
  ): Promise<T> {
    const startedAt = performance.now();
    const waitsForThrottling = startedAt >= this.#throttledOutUntil;
    let deadline = startedAt + (waitsForThrottling ? this.#throttleMs : 0);
    let wasDown = startedAt < this.#downUntil;
    let [tries, failures, stalls, signings, repeated] = [0, 0, 0, 0, false];
    const progressed = (): void => {
      [tries, failures, stalls, wasDown, this.#downUntil] = [0, -1, 0, false, 0];
      if (waitsForThrottling) deadline = performance.now() + this.#throttleMs;
    };
    for (;;) {
      const sent: Exchange[] = [];
      try {
        tries++;
        const result = await this.#try(work, patience * this.#timeoutMs, sent, {
          repeated,
          progressed,
        });
        this.#downUntil = 0;
        return result;
      } catch (thrown) {
        if (thrown instanceof CheckpointError) throw thrown;
        const [error, now] = [thrown as Error, performance.now()];
        const remedy = remedyOf(error, this.#isAddressRight);
        if (remedy === 'sign' && ++signings < MAX_SIGNINGS) continue;
        if (remedy === 'sign' || remedy === 'none') throw explain(error, tries);

        const isDown = (wasDown && this.#downUntil > 0) || now < this.#downUntil;
        const givesUpEarly = isDown || signal?.aborted;
        if (remedy === 'retry') failures++;
        else if (now >= deadline || signal?.aborted) failures = tries;
        if (isTimeout(error)) stalls += givesUpEarly ? MAX_STALLS : 1;
        const most = Math.min(this.#maxAttempts, givesUpEarly ? FEW_ATTEMPTS : this.#maxAttempts);
        if (failures >= most || stalls >= MAX_STALLS) {
          const until = now + this.#timeoutMs;
          if (signal?.aborted) throw explain(error, tries);
          if (remedy === 'wait' && waitsForThrottling) this.#throttledOutUntil = until;
          // A request that gave up early prolongs the outage only if it timed out. The outage
          // therefore expires, and a later request gets all its tries.
          if (!isDown || isTimeout(error)) this.#downUntil = until;
          throw explain(error, tries);
        }
        repeated ||= sent.some(({ mayHaveEffect }) => mayHaveEffect) && mayHaveHappened(error);
        const pause = pauseAfter(error, tries, deadline - now);
        await sleep(pause, 0, { signal }).catch(() => sleep(backoff(1)));
      }
    }
  }

  /** Fails the requests that are under way, and all later ones. */
  close(): void {
    this.#isClosed = true;
    for (const exchange of this.#exchanges) exchange.cancel();
  }

  /** Makes one attempt, and adds its exchanges to `sent`. */
  async #try<T>(
    work: (attempt: Attempt) => Promise<T>,
    limitMs: number,
    sent: Exchange[],
    history: Pick<Attempt, 'repeated' | 'progressed'>,
  ): Promise<T> {
    let hasEnded = false;
    const send = async (request: HttpRequest): Promise<Reply> => {
      if (hasEnded) throw new Error('the attempt has ended');
      const exchange = this.#start(request, limitMs);
      sent.push(exchange);
      return exchange.reply;
    };
    try {
      return await work({ ...history, send, limit: (other) => within(limitMs, other) });
    } finally {
      // A server can answer before it has read the body, which must then stop.
      const ends = sent.map((exchange) => {
        exchange.cancel();
        return exchange.ended;
      });
      hasEnded = true;
      await Promise.all(ends);
    }
  }

  #start(request: HttpRequest, limitMs: number): Exchange {
    if (this.#isClosed) throw new Error('the connection has ended');
    const exchange = this.#pool.send(request, limitMs);
    this.#exchanges.add(exchange);
    void exchange.ended.then(() => this.#exchanges.delete(exchange));
    exchange.reply.then(
      () => (this.#isAddressRight = true),
      () => {},
    );
    return exchange;
  }
}

function within<T>(ms: number, work: Promise<T>): Promise<T> {
  return new Promise((resolve, reject) => {
    const timer = setTimeout(() => reject(new Stalled(ms)), ms);
    work.then(resolve, reject).finally(() => clearTimeout(timer));
  });
}

/** Doubles up to about 5 s. */
const backoff = (tries: number): number => 25 * 2 ** Math.min(tries, 7) * (1 + Math.random());

/**
 * The pause before the next try. A server can lengthen the backoff, but not shorten it. `leftMs` is
 * how much longer throttling may be waited for.
 */
export function pauseAfter(error: Error, tries: number, leftMs: number): number {
  if (!(error instanceof StatusError)) return backoff(tries);
  // A throttled pause may pass the deadline by a second, since a quota's window may be just as long as the wait.
  const most = error.remedy === 'wait' ? Math.max(leftMs + 1000, 20_000) : MAX_PAUSE_MS;
  return Math.max(Math.min(pauseAskedBy(error.reply) ?? 0, most), backoff(tries));
}
