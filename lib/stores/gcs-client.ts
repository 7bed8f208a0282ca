import type { HttpRequest } from '../transport/exchange.js';
import { TransientError } from '../transport/failures.js';
import type { Reply } from '../transport/reply.js';
import type { Attempt } from '../transport/transport.js';
import { type Reason, Refusal } from './errors.js';
import { type Access, findAccess } from './gcs-access.js';
import type { GcsOptions } from './gcs-settings.js';
import { encodeQuery, parseJson, type Query, textOf } from './replies.js';

export interface GcsRequest extends Pick<HttpRequest, 'method' | 'path' | 'headers' | 'body'> {
  readonly query?: Query;
}

interface Failure {
  readonly error?: { readonly message?: unknown; readonly errors?: { reason?: string }[] };
}

/** The status for a resumable upload that has more to come. */
export const INCOMPLETE = 308;

/** A GcsClient authorises and sends requests to the JSON API, and understands its refusals. */
export class GcsClient {
  readonly #options: GcsOptions;
  #access: Access | undefined;

  constructor(options: GcsOptions) {
    this.#options = options;
  }

  get secrets(): readonly string[] {
    return this.#access?.tokens?.secrets ?? [];
  }

  /** Gives a successful reply, or throws a Refusal. */
  async send(attempt: Attempt, { query, ...request }: GcsRequest): Promise<Reply> {
    this.#access ??= findAccess(this.#options);
    const { url, tokens, quotaProject } = this.#access;
    const token = await tokens?.get(attempt);
    const reply = await attempt.send({
      ...request,
      origin: url.origin,
      path: url.pathname.replace(/\/$/, '') + request.path + encodeQuery(query),
      headers: {
        ...request.headers,
        authorization: token && `Bearer ${token}`,
        'x-goog-user-project': quotaProject,
      },
    });
    const { status } = reply;
    if (status < 300 || (status === INCOMPLETE && query?.upload_id)) return reply;
    const { error } = parseJson<Failure>(await textOf(reply)) ?? {};
    const [name, message] = [error?.errors?.[0]?.reason, String(error?.message ?? '')];
    if (status === 401 && token) tokens?.discard(token);
    throw new Refusal(reply, { name, message, ...interpret(status, message, request) });
  }

  /** Gives the document of a successful reply. */
  async ask<T extends object>(attempt: Attempt, request: GcsRequest): Promise<[T, Reply]> {
    const reply = await this.send(attempt, request);
    const json = parseJson<T>(await textOf(reply));
    if (!json) throw new TransientError('the answer is no JSON, or was cut short');
    return [json, reply];
  }
}

function interpret(status: number, message: string, { method, path }: GcsRequest): Reason {
  if (status === 401) return { remedy: 'sign' };
  // Only a missing bucket keeps a listing or a new object from being found.
  if (status === 404 && method !== 'PUT' && /\/b\/[^/]+\/o$/.test(path))
    return { code: 'NOT_FOUND', advice: 'create the bucket, or check its name' };
  if (status === 400 && /requester.pays/i.test(message))
    return { advice: 'set GOOGLE_CLOUD_QUOTA_PROJECT to the project that pays' };
  if (status === 400 && /crc32c|checksum/i.test(message)) {
    // The parts of an upload are checked together at its end, when they are no longer in memory.
    const advice = 'the data was damaged on its way to the store';
    return { remedy: method === 'PUT' ? 'none' : 'retry', advice };
  }
  return status === 409 ? { remedy: 'retry' } : {};
}
