// What all stores share on the caller's thread: the common options, URLs, and the worker.

import { randomUUID } from 'node:crypto';
import { CheckpointError } from '../base/error.js';
import { aBoolean, anInteger, anything, checkOptions, type Rule } from '../base/options.js';
import { engine } from '../engine/engine.js';
import { ServiceWorker } from '../engine/service.js';
import type { Location, Scheme } from '../storage/location.js';

/** The options that every kind of store has. */
export interface StoreOptions {
  /** The URL of the service. By default it comes from the vendor's environment variables. */
  readonly endpoint?: string;
  /**
   * The limit on connections. By default 64 to each host, for each worker thread. Above 16, it is also
   * the number of requests that a save or a restore makes at once, up to 256. Setting it keeps the
   * requests on one worker thread.
   */
  readonly maxConnections?: number;
  /** Tries for each request. By default 8, or for S3 `AWS_MAX_ATTEMPTS`. */
  readonly maxAttempts?: number;
  /** How long a try may make no progress; the third such try is the last. By default 20,000. */
  readonly timeoutMs?: number;
  /**
   * How long a request that the store throttles is tried again. By default 300,000; or, where the
   * number of tries has been set, no longer than those take. A `signal` ends the wait, until the save
   * has begun to commit.
   */
  readonly throttleMs?: number;
  /**
   * Declares that no other process writes to the same prefixes, which lets a store without
   * conditional writes be used. By default, whether `TENSORKEEP_S3_SINGLE_WRITER`, or the like for
   * another scheme, is `1`.
   */
  readonly singleWriter?: boolean;
  /** How long this process may be silent before others take it for dead. By default 30,000. Use one value for all writers. */
  readonly leaseMs?: number;
}

export function isText(value: unknown): value is string {
  return typeof value === 'string' && value !== '';
}

/** Refuses a setting without showing its value, since that may be a secret. */
export function refuse(what: string, expected: string): never {
  throw new CheckpointError('INVALID_ARGUMENT', `${what} must be ${expected}`);
}

export function isEndpoint(value: unknown): boolean {
  if (!isText(value) || !URL.canParse(value)) return false;
  const { protocol, username, password, search } = new URL(value);
  return /^https?:$/.test(protocol) && username + password + search === '';
}

/**
 * Checks the options of the function `name`. `rules` has those that the scheme adds. A rule's
 * refusal shows the value, so a secret's rule is `anything`, and `refuse` does the rest.
 */
export function checkStoreOptions<T extends StoreOptions>(
  name: string,
  options: T,
  rules: { readonly [Name in Exclude<keyof T, keyof StoreOptions>]: Rule },
): void {
  if (typeof options !== 'object') refuse(`The options of ${name}`, 'an object');
  checkOptions<StoreOptions>(name, options, {
    endpoint: anything,
    ...rules,
    maxConnections: anInteger(1, 1024),
    maxAttempts: anInteger(1, 100),
    timeoutMs: anInteger(1, 3_600_000),
    throttleMs: anInteger(0, 86_400_000),
    singleWriter: aBoolean,
    leaseMs: anInteger(1000, 3_600_000),
  });
  if (options.endpoint !== undefined && !isEndpoint(options.endpoint))
    refuse(`The option endpoint of ${name}`, 'an http(s) URL with no credentials or query');
}

/** Sets a scheme's options for all threads, in place of any earlier ones. They travel as JSON. */
export function configureStore<T extends StoreOptions>(scheme: string, options: T): void {
  const { leaseMs = 30_000, maxConnections = 0 } = options;
  // Each call opens the buckets anew, which reads the environment again.
  const settings = JSON.stringify({ ...options, call: randomUUID() });
  engine().service.configureStore(scheme, settings, leaseMs, maxConnections);
}

/** Leaves room for the names within a step, of the 1,024 bytes that a key may have. */
const LONGEST_PREFIX = 700;

/** The URL without a final slash. A string is taken as it is written, as the vendors' tools do. */
function parseUrl(scheme: string, configurer: string, location: Location): string {
  const top = `${scheme}://`;
  let rest = String(location).slice(top.length);
  const [bucket] = rest.split('/');
  if (!/^[a-z0-9][\w.-]{1,254}$/i.test(bucket) || rest.includes('?')) {
    refuse(
      `A URL with ${top}`,
      `${top}bucket/prefix, with no credentials, port or query; give those to ${configurer}`,
    );
  }
  try {
    if (location instanceof URL) rest = decodeURIComponent(rest);
  } catch {
    refuse(`A URL object with ${top}`, 'percent-encoded UTF-8');
  }
  const parts = rest.split('/').filter((part) => part !== '');
  const isOdd = (part: string): boolean => /^\.\.?$|^\.tensorkeep-|\p{Cc}|\p{Cs}/u.test(part);
  if (parts.some(isOdd) || /\/\/[^/]/.test(rest)) {
    refuse(
      `The prefix in ${top}${bucket}`,
      'well-formed text with no control characters, and no part that is empty, "." or ".." or starts with ".tensorkeep-"',
    );
  }
  if (Buffer.byteLength(parts.slice(1).join('/')) > LONGEST_PREFIX) {
    throw new CheckpointError(
      'LIMIT',
      `The prefix in ${top}${bucket} is longer than the limit of ${LONGEST_PREFIX} bytes`,
    );
  }
  return top + parts.join('/');
}

let worker: ServiceWorker | undefined;

/** Starts this thread's worker. Each thread needs its own, since a worker ends with its parent. */
function start(): void {
  if (!worker?.alive) worker = new ServiceWorker('stores', new URL('service.js', import.meta.url));
}

/** The entry for lib/plugins.ts. `configurer` names the function that takes the scheme's options. */
export function storeScheme(scheme: string, configurer: string): Scheme {
  return { store: { parse: (location) => parseUrl(scheme, configurer, location), start } };
}
