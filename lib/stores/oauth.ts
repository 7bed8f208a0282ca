// Access tokens, as Google and Microsoft issue them.

import { withoutSecrets } from '../base/text.js';
import { remedyFor, StatusError, TransientError } from '../transport/failures.js';
import type { Attempt } from '../transport/transport.js';
import { invalid, SettingsError } from './errors.js';
import { parseJson, textOf } from './replies.js';
import { isEndpoint, isText } from './settings.js';

export interface Token {
  readonly value: string;
  /** How much longer it is valid. */
  readonly lifeMs: number;
}

export type TokenSource = (attempt: Attempt) => Promise<Token>;

/** A token is renewed this long before it expires, or after half of a shorter life. */
const MARGIN_MS = 120_000;

/** A TokenCache keeps one bucket's access token, and renews it in time. */
export class TokenCache {
  /** The latest tokens. */
  secrets: readonly string[] = [];
  readonly #source: TokenSource;
  #current: { readonly value: string; readonly until: number } | undefined;
  #renewal: Promise<string> | undefined;

  constructor(source: TokenSource) {
    this.#source = source;
  }

  async get(attempt: Attempt): Promise<string> {
    if (this.#current && Date.now() < this.#current.until) return this.#current.value;
    // Another request's renewal ends with that request, so its failure need not be ours.
    if (this.#renewal) return this.#renewal.catch(() => this.#renew(attempt));
    this.#renewal = this.#renew(attempt).finally(() => {
      this.#renewal = undefined;
    });
    return this.#renewal;
  }

  /** Forgets a token that the store has refused. */
  discard(value: string): void {
    if (this.#current?.value === value) this.#current = undefined;
  }

  async #renew(attempt: Attempt): Promise<string> {
    const { value, lifeMs } = await this.#source(attempt);
    this.#current = { value, until: Date.now() + Math.max(lifeMs - MARGIN_MS, lifeMs / 2) };
    this.secrets = [value, ...this.secrets.slice(0, 3)];
    return value;
  }
}

/** Exchanges a grant for a token, as in RFC 6749. `what` names the credentials for messages. */
export async function requestToken(
  attempt: Attempt,
  what: string,
  url: string,
  grant: Readonly<Record<string, string>>,
): Promise<Token> {
  if (!isEndpoint(url)) throw invalid(`the token server for ${what} is no http(s) URL`);
  const { origin, pathname: path } = new URL(url);
  const headers = { 'content-type': 'application/x-www-form-urlencoded' };
  const body = [Buffer.from(new URLSearchParams(grant).toString())];
  const reply = await attempt.send({ method: 'POST', origin, path, headers, body, isLogin: true });
  const answer = parseJson<Record<string, unknown>>(await textOf(reply)) ?? {};
  if (reply.status === 200) {
    if (!isText(answer.access_token)) throw new TransientError(`${origin} gave no access token`);
    return { value: answer.access_token, lifeMs: 1000 * (Number(answer.expires_in) || 300) };
  }
  const line = [answer.error, answer.error_description]
    .filter(isText)
    .join(': ')
    .split(/[\r\n]/)[0];
  const said = withoutSecrets(line, [grant.assertion, grant.client_secret, grant.refresh_token]);
  const message = `${origin} answered ${reply.status} to ${what}${said && ` (${said})`}`;
  // As a Refusal, a 404 would pass for an absent object.
  if (remedyFor(reply.status) === 'none') throw new SettingsError('IO', message);
  throw new StatusError(message, reply);
}

/** Loads the vendor's package that finds other credentials. `advice` says how to do without it. */
export function importPeer<T>(name: string, advice: string): Promise<T> {
  return import(name).catch((error: NodeJS.ErrnoException) => {
    if (!/MODULE_NOT_FOUND$/.test(error.code ?? '')) throw error;
    throw new SettingsError(
      'UNSUPPORTED',
      `no keys are set; ${advice}. For other credentials, such as the machine's, run \`npm install ${name}\``,
    );
  });
}

/**
 * The error for a vendor's package that has failed. It leaves out the package's own message, which can
 * quote the output of a program that hands out credentials.
 */
export function peerFailure(name: string, advice: string, hadToken: boolean): Error {
  // Credentials that have worked are there, so the server that issues tokens has probably failed.
  if (hadToken) return new TransientError(`${name} could not renew the access token`);
  return new SettingsError('IO', `${name} found no usable credentials; ${advice}`);
}
