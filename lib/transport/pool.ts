import { Connection, type Route } from './connection.js';
import { Exchange, type HttpRequest } from './exchange.js';
import { type Proxies, proxyFor } from './proxies.js';

const CONNECTIONS_PER_ORIGIN = 64;
/** How long a connection is kept without work. Many servers close theirs after five seconds. */
const IDLE_MS = 4000;

/** A Limit bounds the exchanges that run at once. */
interface Limit {
  free: number;
  /** The exchanges that wait, in order, each with its host. */
  readonly waiting: Map<Exchange, Host>;
}

/** A Host is what the pool has for one origin. */
interface Host extends Route {
  readonly limit: Limit;
  /** The connections without work, each with the timer that closes it. The newest is last. */
  readonly idle: [Connection, NodeJS.Timeout][];
}

/** A Pool holds a thread's connections, to stores and web servers alike. */
export class Pool {
  static readonly #pools = new Map<string, Pool>();
  readonly #proxies: Proxies;
  readonly #commonLimit: Limit | undefined;
  readonly #hosts = new Map<string, Host>();

  /** The pool for these settings. `maxConnections` limits all origins together. */
  static of(proxies: Proxies, maxConnections?: number): Pool {
    const key = JSON.stringify([proxies, maxConnections]);
    const pool = Pool.#pools.get(key) ?? new Pool(proxies, maxConnections);
    Pool.#pools.set(key, pool);
    return pool;
  }

  private constructor(proxies: Proxies, maxConnections?: number) {
    this.#proxies = proxies;
    this.#commonLimit = maxConnections ? { free: maxConnections, waiting: new Map() } : undefined;
  }

  /** Sends a request once a connection is free. The time limit counts from then. */
  send(request: HttpRequest, limitMs: number): Exchange {
    const host = this.#hostOf(request.origin);
    const exchange = new Exchange(request, host, limitMs);
    if (request.isOpenEnded) {
      void run(exchange, host);
    } else {
      host.limit.waiting.set(exchange, host);
      startWaiting(host.limit);
    }
    return exchange;
  }

  #hostOf(name: string): Host {
    let host = this.#hosts.get(name);
    if (host === undefined) {
      const origin = new URL(name);
      const limit = this.#commonLimit ?? { free: CONNECTIONS_PER_ORIGIN, waiting: new Map() };
      host = { origin, proxy: proxyFor(origin, this.#proxies), limit, idle: [] };
      this.#hosts.set(name, host);
    }
    return host;
  }
}

function startWaiting(limit: Limit): void {
  for (const [exchange, host] of limit.waiting) {
    if (limit.free === 0) return;
    limit.waiting.delete(exchange);
    if (exchange.isOver) continue;
    limit.free--;
    void run(exchange, host).then(() => {
      limit.free++;
      startWaiting(limit);
    });
  }
}

async function run(exchange: Exchange, host: Host): Promise<void> {
  let connection: Connection;
  try {
    connection = takeIdle(host) ?? new Connection(host);
  } catch (error) {
    return exchange.cancel(error as Error);
  }
  exchange.start(connection);
  await exchange.ended;
  if (connection.isOpen) host.idle.push([connection, setTimeout(closeOldest, IDLE_MS, host)]);
}

const closeOldest = ({ idle }: Host): void => idle.shift()?.[0].close();

function takeIdle({ idle }: Host): Connection | undefined {
  for (let last = idle.pop(); last; last = idle.pop()) {
    const [connection, timer] = last;
    clearTimeout(timer);
    if (connection.isOpen) return connection;
  }
  return undefined;
}
