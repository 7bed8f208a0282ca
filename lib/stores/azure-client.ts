import { createHash, createHmac } from 'node:crypto';
import type { HttpRequest } from '../transport/exchange.js';
import type { Reply } from '../transport/reply.js';
import type { Attempt } from '../transport/transport.js';
import { type Access, findAccess } from './azure-access.js';
import type { AzureOptions } from './azure-settings.js';
import { StoreClock } from './clock.js';
import { type Reason, Refusal, SettingsError } from './errors.js';
import { encodeKey, encodeQuery, type Query, textOf, Xml } from './replies.js';
import type { CopySource } from './store.js';

export interface AzureRequest extends Pick<HttpRequest, 'method' | 'headers'> {
  /** The blob's name, or '' for the container. */
  readonly key: string;
  readonly query?: Query;
  readonly body?: Uint8Array;
  /** The blob that the store is to read in place of a body. */
  readonly source?: CopySource;
}

type Headers = Record<string, string | undefined>;

const VERSION = '2021-08-06';

/** The standard headers that a Shared Key signs, in their order. */
const SIGNED = [
  ...['content-encoding', 'content-language', 'content-length', 'content-md5', 'content-type'],
  ...['date', 'if-modified-since', 'if-match', 'if-none-match', 'if-unmodified-since', 'range'],
];

/** An AzureClient authorises and sends the requests to one container, and understands the refusals. */
export class AzureClient {
  readonly #container: string;
  readonly #options: AzureOptions;
  #access: Access | undefined;
  readonly #clock = new StoreClock();

  constructor(container: string, options: AzureOptions) {
    this.#container = container;
    this.#options = options;
  }

  get secrets(): readonly (string | undefined)[] {
    const { accountKey, sasToken, tokens } = this.#access ?? {};
    const signature = new URLSearchParams(sasToken).get('sig') ?? '';
    return [accountKey, signature, encodeURIComponent(signature), ...(tokens?.secrets ?? [])];
  }

  /** Gives a successful reply, or throws a Refusal. */
  async send(attempt: Attempt, request: AzureRequest): Promise<Reply> {
    this.#access ??= findAccess(this.#options);
    const access = this.#access;
    const { tokens } = access;
    const token = await tokens?.get(attempt);
    const { reply, wasSkewed } = await this.#clock.send(attempt, (now) =>
      this.#authorise(request, access, token, now),
    );
    if (reply.status < 300) return reply;

    const xml = Xml.parse(await textOf(reply));
    const name = reply.header('x-ms-error-code') ?? xml?.text('Code');
    const message = xml?.text('Message') ?? '';
    const reason = interpret(name);
    if (token && reply.status === 401) tokens?.discard(token);
    const signsAgain = (token && reply.status === 401) || (wasSkewed && reply.status === 403);
    throw new Refusal(reply, { name, message, ...reason, ...(signsAgain && { remedy: 'sign' }) });
  }

  #authorise(
    request: AzureRequest,
    access: Access,
    token: string | undefined,
    now: number,
  ): HttpRequest {
    const { method, key, query = {}, body, source } = request;
    const { url, account, accountKey, sasToken } = access;
    const path = pathOf(url, this.#container, key);
    const bearer = token && `Bearer ${token}`;
    const headers: Headers = {
      ...request.headers,
      'x-ms-date': new Date(now).toUTCString(),
      'x-ms-version': VERSION,
      // Azure checks MD5 or a CRC64 of its own, but no CRC32C.
      'content-md5': body && createHash('md5').update(body).digest('base64'),
      authorization: bearer,
    };
    if (source) {
      // The store reads the source like any client, so that needs an authorisation of its own.
      const permit = accountKey ? readPermit(account, accountKey, source, now) : sasToken;
      const location = url.origin + pathOf(url, source.bucket, source.key);
      headers['x-ms-copy-source'] = permit ? `${location}?${permit}` : location;
      headers['x-ms-copy-source-authorization'] = bearer;
    }
    if (accountKey) {
      const all = { ...headers, 'content-length': body?.length ? String(body.length) : '' };
      const text = [method, ...canonicalHeaders(all), `/${account}${path}`, ...canonical(query)];
      headers.authorization = `SharedKey ${account}:${signature(accountKey, text)}`;
    }
    const search = encodeQuery(query);
    const signed = sasToken ? `${search ? `${search}&` : '?'}${sasToken}` : search;
    return { method, origin: url.origin, path: path + signed, headers, body: body && [body] };
  }
}

function pathOf(url: URL, container: string, key: string): string {
  // Azure would store such a blob under a name that no listing of its prefix shows.
  if (key.includes('\\'))
    throw new SettingsError('INVALID_ARGUMENT', 'Azure takes a backslash in a name for a slash');
  return `${url.pathname.replace(/\/$/, '')}/${container}${key && `/${encodeKey(key)}`}`;
}

const signature = (accountKey: string, lines: readonly string[]): string =>
  createHmac('sha256', Buffer.from(accountKey, 'base64')).update(lines.join('\n')).digest('base64');

/** The `name:value` lines of a signature, in the order of the names. */
const canonical = (values: Query): string[] =>
  Object.keys(values)
    .sort()
    .flatMap((name) => (values[name] === undefined ? [] : `${name}:${values[name]}`));

const canonicalHeaders = (headers: Headers): string[] => [
  ...SIGNED.map((name) => headers[name] ?? ''),
  ...canonical(headers).filter((line) => line.startsWith('x-ms-')),
];

/** A service SAS that lets its bearer read one blob for an hour. */
function readPermit(account: string, accountKey: string, blob: CopySource, now: number): string {
  const se = new Date(now + 3_600_000).toISOString().replace(/\.\d+/, '');
  const resource = `/blob/${account}/${blob.bucket}/${blob.key}`;
  // The empty lines are the start, the policy, the address and the protocol; and then the snapshot,
  // the encryption scope and five headers of the reply.
  const lines = ['r', '', se, resource, '', '', '', VERSION, 'b', ...Array<string>(7).fill('')];
  const sig = signature(accountKey, lines);
  return encodeQuery({ sv: VERSION, sr: 'b', sp: 'r', se, sig }).slice(1);
}

function interpret(name: string | undefined): Reason {
  if (name === 'ContainerNotFound')
    return { code: 'NOT_FOUND', advice: 'create the container, or check its name' };
  if (name === 'InvalidResourceName' || name === 'OutOfRangeInput') {
    const advice =
      "write az://container/prefix; a container's name has 3 to 63 lower-case letters, digits and hyphens";
    return { code: 'INVALID_ARGUMENT', advice };
  }
  return name === 'Md5Mismatch' ? { remedy: 'retry' } : {};
}
