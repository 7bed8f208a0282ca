// The ways in which a request fails, and what each means for another try.

import { dateOf, type Reply } from './reply.js';

/** A TransientError is a failure that may not happen again, such as an answer that is cut short. */
export class TransientError extends Error {}

export class Stalled extends TransientError {
  constructor(ms: number) {
    super(`the server made no progress for ${ms} ms`);
  }
}

/** A Remedy says what can mend a failure: nothing, another try, patience, or another signature. */
export type Remedy = 'none' | 'retry' | 'wait' | 'sign';

/** The remedy for a status that says no more than its number. */
export function remedyFor(status: number): Remedy {
  if (status === 429) return 'wait';
  return status === 408 || (status >= 500 && status !== 501) ? 'retry' : 'none';
}

/** A StatusError is an answer that refuses a request. */
export class StatusError extends Error {
  readonly reply: Reply;
  readonly remedy: Remedy;

  constructor(message: string, reply: Reply, remedy = remedyFor(reply.status)) {
    super(message);
    this.reply = reply;
    this.remedy = remedy;
  }
}

const BROKEN =
  /^(ECONN(RESET|ABORTED)|EPIPE|ETIMEDOUT|EAI_AGAIN|Z_BUF_ERROR|ERR_STREAM_PREMATURE_CLOSE)$/;
const UNREACHABLE = /^(ECONNREFUSED|ENOTFOUND|E(NET|HOST)(UNREACH|DOWN))$/;

const codeOf = (error: unknown): string => String((error as NodeJS.ErrnoException).code);

/** `isAddressRight` says that a server that cannot be reached is down, and not misspelt. */
export function remedyOf(error: unknown, isAddressRight: boolean): Remedy {
  if (error instanceof StatusError) return error.remedy;
  if (error instanceof TransientError || BROKEN.test(codeOf(error))) return 'retry';
  return isAddressRight && UNREACHABLE.test(codeOf(error)) ? 'retry' : 'none';
}

export const isTimeout = (error: unknown): boolean =>
  error instanceof Stalled || /TIMED?OUT/.test(codeOf(error));

/** Whether a request that was handed to a socket may have taken effect, although it ended in `error`. */
export function mayHaveHappened(error: unknown): boolean {
  if (error instanceof StatusError) return error.reply.status < 400 || error.reply.status >= 500;
  if ((error as NodeJS.ErrnoException).syscall === 'connect') return false;
  return !/^(ECONNREFUSED|ENOTFOUND|EAI_AGAIN)$/.test(codeOf(error));
}

/**
 * The pause that an answer asks for, in `Retry-After`, or for a 429 in the IETF's `RateLimit`. Its
 * drafts have `"name";r=0;t=9` for each quota, `remaining=0, reset=9`, and `RateLimit-Reset: 9`.
 */
export function pauseAskedBy(reply: Reply): number | undefined {
  const after = reply.header('retry-after') ?? '';
  const ms = /^\d*\.?\d+$/.test(after) ? 1000 * Number(after) : Date.parse(after) - dateOf(reply);
  if (!Number.isNaN(ms)) return Math.max(ms, 0);
  if (reply.status !== 429) return undefined;
  const resets = `${reply.header('ratelimit')},reset=${reply.header('ratelimit-reset')}`
    .split(',')
    .filter((quota) => !/;\s*r=0*[1-9]/.test(quota))
    .flatMap((quota) => /(?:;\s*t|^\s*reset)=(\d*\.?\d+)/.exec(quota)?.[1] ?? []);
  return resets.length === 0 ? undefined : 1000 * Math.max(...resets.map(Number));
}
