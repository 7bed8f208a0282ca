import { CheckpointError, type ErrorCode } from '../base/error.js';
import { withoutSecrets } from '../base/text.js';
import { isTimeout, type Remedy, remedyFor, StatusError } from '../transport/failures.js';
import type { Reply } from '../transport/reply.js';

/** What a store has said in refusing, and what its service knows that to mean. */
export interface Reason {
  /** The store's name for the error, such as `NoSuchKey`. */
  readonly name?: string;
  readonly message?: string;
  /** The remedy, the code and the advice each go by the status unless they are given. */
  readonly remedy?: Remedy;
  readonly code?: ErrorCode;
  readonly advice?: string;
}

/** A Refusal is a store's answer that is no success. */
export class Refusal extends StatusError {
  readonly status: number;
  readonly reason: Reason;

  constructor(reply: Reply, reason: Reason = {}) {
    const { status } = reply;
    const name = reason.name ? ` ${reason.name}` : '';
    const detail = reason.message ? ` (${reason.message.split('\n')[0]})` : '';
    // A store throttles with 503 as well, for minutes while it scales up.
    const remedy = reason.remedy ?? (status === 503 ? 'wait' : remedyFor(status));
    super(`the store answered ${status}${name}${detail}`, reply, remedy);
    this.status = status;
    this.reason = reason;
  }
}

/** A handler that answers with `outcome` for a refusal with one of these statuses or names. */
export function ifRefused<T>(
  expected: readonly (number | string)[],
  outcome: T,
): (error: unknown) => T {
  return (error) => {
    if (isRefusal(error, expected)) return outcome;
    throw error;
  };
}

export function isRefusal(error: unknown, kinds: readonly (number | string)[]): error is Refusal {
  return (
    error instanceof Refusal &&
    kinds.some((kind) => kind === error.status || kind === error.reason.name)
  );
}

/** Whether a call has failed because the store lacks what it asked for. */
export const isUnsupported = (error: unknown): boolean =>
  error instanceof CheckpointError && error.code === 'UNSUPPORTED';

/** A SettingsError says what the settings or the store lack, such as credentials. It is not retried. */
export class SettingsError extends Error {
  readonly errorCode: ErrorCode;

  constructor(code: ErrorCode, message: string) {
    super(message);
    this.errorCode = code;
  }
}

export const invalid = (message: string): Error => new SettingsError('INVALID_ARGUMENT', message);

function diagnose(error: Error, configurer: string): [ErrorCode, advice?: string] {
  if (error instanceof SettingsError) return [error.errorCode];
  if (isTimeout(error))
    return ['TIMEOUT', `check the endpoint, or raise timeoutMs with ${configurer}`];
  if (!(error instanceof Refusal)) return ['IO'];
  const { code, advice } = error.reason;
  if (code || advice) return [code ?? 'IO', advice];
  if (error.remedy === 'wait')
    return [
      'IO',
      `the store is throttling or unavailable; throttleMs of ${configurer} says how long to wait`,
    ];
  if (error.status === 401 || error.status === 403)
    return ['IO', 'check the credentials, and that they may list, read, write and delete there'];
  if (error.status === 501)
    return ['UNSUPPORTED', 'the store must support conditional and multipart writes'];
  return ['IO'];
}

export interface Circumstances {
  /** The words that continue "cannot ...". */
  readonly what: string;
  readonly tries: number;
  readonly configurer: string;
  readonly secrets: Iterable<string | undefined>;
}

/** The error for a request that was given up. It has no cause, since a store may repeat a secret. */
export function explain(
  error: NodeJS.ErrnoException,
  { what, tries, configurer, secrets }: Circumstances,
): CheckpointError {
  const reason = withoutSecrets(error.message || error.code || error.name, secrets);
  const [code, advice] = diagnose(error, configurer);
  const count = tries > 1 ? `, in the last of ${tries} tries` : '';
  return new CheckpointError(
    code,
    `cannot ${what}: ${reason.slice(0, 400)}${count}${advice ? `; ${advice}` : ''}`,
  );
}
