import { setMaxListeners } from 'node:events';
import { STATUS_CODES } from 'node:http';
import { CheckpointError } from '../base/error.js';
import { redactLocation } from '../base/text.js';
import { isTimeout, remedyFor, StatusError } from '../transport/failures.js';
import { discard, type Reply as HttpReply } from '../transport/reply.js';
import { Transport } from '../transport/transport.js';
import type { Access } from './address.js';
import { reasonFor } from './reason.js';

const MAX_REDIRECTS = 20;
const REDIRECTS = [301, 302, 303, 307, 308];

/** A URL, and whether the way to it has stayed within the origin that the headers are for. */
export interface Target {
  readonly url: URL;
  readonly isTrusted: boolean;
}

export interface Reply extends HttpReply {
  /** The target that answered, after redirects. */
  readonly from: Target;
  /** The redirects that led to it, in order. */
  readonly redirects: readonly Reply[];
  /** The server's own words, if it refuses. */
  readonly reason?: string;
}

export function describeStatus({ status, from, reason }: Reply): string {
  const answer = `${redactLocation(from.url)} answered ${status} ${STATUS_CODES[status] ?? ''}`;
  return answer.trim() + (reason ? `: ${reason}` : '');
}

export const changedError = (url: URL): CheckpointError =>
  new CheckpointError('IO', `${redactLocation(url)} changed while it was being read; try again`);

function follow({ url: from, isTrusted }: Target, location: string): Target {
  const url = URL.canParse(location, from.href) ? new URL(location, from) : undefined;
  if (url?.protocol === 'https:' || url?.protocol === from.protocol)
    return { url, isTrusted: isTrusted && url.origin === from.origin };
  const to = url ? `a URL of the scheme ${url.protocol}` : 'no valid URL';
  throw new CheckpointError(
    'IO',
    `${redactLocation(from)} redirects to ${to}, which is not followed`,
  );
}

/** The requests of one connection: their credentials and redirects. */
export class HttpClient {
  readonly #headers: Access['headers'];
  readonly #transport: Transport;
  readonly #closing = new AbortController();

  constructor({ headers, proxies }: Access) {
    this.#headers = headers;
    this.#transport = new Transport({ proxies });
    setMaxListeners(0, this.#closing.signal);
  }

  /** Aborted by `close`. */
  get closing(): AbortSignal {
    return this.#closing.signal;
  }

  /**
   * Makes one attempt, through any redirects. Call it within `retry`. The first `unranged` requests
   * are expected to redirect, and are not told the range: a server may sign it into the next URL.
   */
  async get(
    first: Target,
    range?: readonly [start: number, end: number],
    unranged = 0,
  ): Promise<Reply> {
    const redirects: Reply[] = [];
    for (let from = first; redirects.length <= MAX_REDIRECTS; ) {
      let answer = await this.#send(from, redirects.length < unranged ? undefined : range);
      if (range && redirects.length < unranged && answer.status === 200) {
        discard(answer);
        answer = await this.#send(from, range);
      }
      const reply = { ...answer, redirects };
      const location = REDIRECTS.includes(reply.status) ? reply.header('location') : undefined;
      if (location === undefined && remedyFor(reply.status) === 'none') return reply;
      discard(reply);
      if (location === undefined) throw new StatusError(describeStatus(reply), reply);
      from = follow(from, location);
      redirects.push(reply);
    }
    throw new CheckpointError(
      'IO',
      `${redactLocation(first.url)} redirects more than ${MAX_REDIRECTS} times`,
    );
  }

  /** Runs `attempt` until it succeeds. An attempt that calls `progressed` does not count as one. */
  retry<T>(url: URL, attempt: (progressed: () => void) => Promise<T>): Promise<T> {
    return this.#transport.retry(({ progressed }) => attempt(progressed), {
      signal: this.closing,
      explain: (error: NodeJS.ErrnoException) =>
        new CheckpointError(
          isTimeout(error) ? 'TIMEOUT' : 'IO',
          `cannot fetch ${redactLocation(url)}: ${error.message || error.code}`,
        ),
    });
  }

  /** Fails the requests that are under way. */
  async close(): Promise<void> {
    this.#closing.abort();
    this.#transport.close();
  }

  async #send(
    from: Target,
    range: readonly [number, number] | undefined,
  ): Promise<Omit<Reply, 'redirects'>> {
    const reply = await this.#transport.send({
      method: 'GET',
      origin: from.url.origin,
      path: from.url.pathname + from.url.search,
      headers: {
        ...(from.isTrusted && this.#headers),
        'accept-encoding': 'identity',
        range: range && `bytes=${range[0]}-${range[1] - 1}`,
      },
      isOpenEnded: range === undefined,
    });
    if (reply.status < 400) return { ...reply, from };
    const secrets = [...Object.values(this.#headers), ...from.url.searchParams.values()];
    return { ...reply, from, reason: await reasonFor(reply, secrets) };
  }
}
