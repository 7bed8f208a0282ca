import { createHash } from 'node:crypto';
import aws4 from 'aws4';
import type { HttpRequest } from '../transport/exchange.js';
import { TransientError } from '../transport/failures.js';
import type { Reply } from '../transport/reply.js';
import type { Attempt } from '../transport/transport.js';
import { StoreClock } from './clock.js';
import { type Reason, Refusal } from './errors.js';
import { encodeKey, encodeQuery, type Query, textOf, Xml } from './replies.js';
import { type Access, findAccess, type Keys } from './s3-access.js';
import type { S3Options } from './s3-settings.js';
import type { Body } from './store.js';

export interface S3Request {
  readonly method: HttpRequest['method'];
  /** The object's key, or '' for the bucket. */
  readonly key: string;
  readonly query?: Query;
  readonly headers?: HttpRequest['headers'];
  readonly body?: Body | string;
}

/** Takes a body that nobody wants. Reading it keeps the connection. */
const IGNORED = new Uint8Array(1024);

const sha256 = (bytes: Uint8Array): string => createHash('sha256').update(bytes).digest('hex');
const NO_PAYLOAD = { headers: { 'x-amz-content-sha256': sha256(new Uint8Array()) } };

const CHECKSUM = 'x-amz-checksum-crc32c';
/** A larger body is not hashed for the signature. Its CRC32C guards it. */
const MAX_SIGNED_BYTES = 256 * 2 ** 10;
/** A directory bucket's session lasts five minutes. */
const SESSION_MS = 240_000;

/** SeaweedFS ignores a checksum in a header. Before version 4, it could store a trailer as data. */
const WANTS_TRAILERS = /^SeaweedFS\b.* ([4-9]|[1-9]\d)\.\d+/;

const EXPIRED = /^(ExpiredToken(Exception)?|TokenRefreshRequired)$/;
/** Refusals that a second try can mend. The last two also come in the body of a 200. */
const PASSING =
  /^(RequestTimeout|IncompleteBody|BadDigest|InvalidDigest|XAmzContent\w+Mismatch|SlowDown|InternalError)$/;

/** An S3Client signs and sends the requests to one bucket, and understands S3's refusals. */
export class S3Client {
  secrets: readonly (string | undefined)[] = [];
  readonly #bucket: string;
  readonly #options: S3Options;
  #access: Access | undefined;
  #finding: Promise<Access> | undefined;
  #session: { readonly keys: Keys; readonly until: number } | undefined;
  #renewsKeys = false;
  readonly #clock = new StoreClock();
  /** Whether the store checks a CRC32C only if that follows the body. */
  #wantsTrailers = false;

  constructor(bucket: string, options: S3Options) {
    this.#bucket = bucket;
    this.#options = options;
  }

  async access(attempt: Attempt): Promise<Access> {
    if (this.#access) return this.#access;
    try {
      this.#finding ??= findAccess(this.#bucket, this.#options);
      this.#access = await attempt.limit(this.#finding);
      return this.#access;
    } finally {
      this.#finding = undefined;
    }
  }

  /** Gives a successful reply, or throws a Refusal. */
  async send(attempt: Attempt, request: S3Request): Promise<Reply> {
    const access = await this.access(attempt);
    // A session cannot authorise its own creation, nor a copy, which involves two buckets.
    const inSession =
      access.usesSessions &&
      request.query?.session === undefined &&
      !request.headers?.['x-amz-copy-source'];
    const keys = await (inSession ? this.#sessionKeys(attempt) : this.#keys(attempt, access));
    if (!this.secrets.includes(keys.sessionToken ?? keys.secretAccessKey)) {
      const { sessionToken, secretAccessKey, accessKeyId } = keys;
      this.secrets = [sessionToken, secretAccessKey, accessKeyId, ...this.secrets.slice(0, 9)];
    }
    const token = inSession ? 'x-amz-s3session-token' : 'x-amz-security-token';
    const payload = payloadOf(request.body, access.usesChecksums, this.#wantsTrailers);
    const headers = { ...request.headers, ...payload.headers, [token]: keys.sessionToken };
    const { reply, wasSkewed } = await this.#clock.send(attempt, (now) => ({
      ...sign({ ...request, headers }, access, keys, now),
      body: payload.body,
    }));
    this.#wantsTrailers ||= WANTS_TRAILERS.test(reply.header('server') ?? '');
    if (reply.status < 300) return reply;
    throw this.#refusal(reply, Xml.parse(await textOf(reply)), wasSkewed);
  }

  /** Sends a request whose answer is in its headers. */
  async tell(attempt: Attempt, request: S3Request): Promise<Reply> {
    const wantedTrailers = this.#wantsTrailers;
    const reply = await this.send(attempt, request);
    await reply.readInto(IGNORED);
    // A worker's first request may be a part, which the store has then taken unchecked.
    const wasUnchecked = !wantedTrailers && this.#wantsTrailers && request.query?.partNumber;
    return wasUnchecked ? this.tell(attempt, request) : reply;
  }

  /** Gives the document of a successful reply. S3 can report an error in a 200. */
  async ask(attempt: Attempt, request: S3Request): Promise<{ reply: Reply; xml: Xml }> {
    const reply = await this.send(attempt, request);
    const xml = Xml.parse(await textOf(reply));
    if (xml === undefined) throw new TransientError('the answer is no XML, or was cut short');
    if (xml.name === 'Error') throw this.#refusal(reply, xml, false);
    return { reply, xml };
  }

  #keys(attempt: Attempt, access: Access): Keys | Promise<Keys> {
    const renews = this.#renewsKeys;
    this.#renewsKeys = false;
    const keys = access.keys(renews);
    if (!(keys instanceof Promise)) return keys;
    return attempt.limit(keys).catch((error) => {
      this.#renewsKeys ||= renews;
      throw error;
    });
  }

  async #sessionKeys(attempt: Attempt): Promise<Keys> {
    if (this.#session && performance.now() < this.#session.until) return this.#session.keys;
    const until = performance.now() + SESSION_MS;
    const { xml } = await this.ask(attempt, { method: 'GET', key: '', query: { session: '' } });
    const [accessKeyId, secretAccessKey, sessionToken] = [
      'AccessKeyId',
      'SecretAccessKey',
      'SessionToken',
    ].map((name) => xml.all('Credentials')[0]?.text(name));
    if (!accessKeyId || !secretAccessKey) throw new TransientError('the answer names no session');
    this.#session = { keys: { accessKeyId, secretAccessKey, sessionToken }, until };
    return this.#session.keys;
  }

  #refusal(reply: Reply, xml: Xml | undefined, wasSkewed: boolean): Refusal {
    const [name = '', message] = [xml?.text('Code'), xml?.text('Message')];
    if (EXPIRED.test(name)) [this.#renewsKeys, this.#session] = [true, undefined];
    return new Refusal(reply, { name, message, ...interpret(reply, name, wasSkewed) });
  }
}

function interpret(reply: Reply, name: string, wasSkewed: boolean): Reason {
  const { status } = reply;
  const region = reply.header('x-amz-bucket-region');
  if (name === 'NoSuchBucket')
    return { code: 'NOT_FOUND', advice: 'create the bucket, or check its name' };
  if (EXPIRED.test(name)) {
    const advice = 'the session token has expired; renew it, or use a profile or role that does';
    return { remedy: 'sign', advice };
  }
  // The answer to a HEAD names no cause.
  const skew = Math.abs(Date.parse(reply.header('date') ?? '') - Date.now()) / 60_000;
  if (name === 'RequestTimeTooSkewed' || (status === 403 && name === '' && skew >= 15)) {
    const amount = skew >= 1 ? ` by ${Math.round(skew)} minutes` : '';
    return {
      remedy: 'sign',
      advice: `this machine's clock differs from the store's${amount}; set it`,
    };
  }
  if (status === 403 && wasSkewed) return { remedy: 'sign' };
  // 409 is a clash of conditional writes.
  if (status !== 503 && status !== 429 && (PASSING.test(name) || status === 409 || status === 200))
    return { remedy: 'retry' };
  if (region && (status === 301 || status === 400))
    return { advice: `the bucket is in ${region}, so set AWS_REGION to that` };
  return name === 'NotImplemented' && status !== 501 ? { code: 'UNSUPPORTED' } : {};
}

/** A Payload is a request's body, and the headers that guard it. */
type Payload = Pick<HttpRequest, 'headers' | 'body'>;

function payloadOf(
  content: S3Request['body'],
  usesChecksums: boolean,
  wantsTrailer: boolean,
): Payload {
  if (content === undefined) return NO_PAYLOAD;
  const bytes = typeof content === 'string' ? Buffer.from(content) : content.bytes;
  const crc32c = usesChecksums && typeof content === 'object' ? content.crc32c : undefined;
  if (crc32c && wantsTrailer && bytes.length > 0) {
    const headers = {
      'content-encoding': 'aws-chunked',
      'x-amz-content-sha256': 'STREAMING-UNSIGNED-PAYLOAD-TRAILER',
      'x-amz-decoded-content-length': String(bytes.length),
      'x-amz-trailer': CHECKSUM,
    };
    const [start, end] = [
      `${bytes.length.toString(16)}\r\n`,
      `\r\n0\r\n${CHECKSUM}:${crc32c}\r\n\r\n`,
    ];
    return { headers, body: [Buffer.from(start), bytes, Buffer.from(end)] };
  }
  const hash = bytes.length > MAX_SIGNED_BYTES ? 'UNSIGNED-PAYLOAD' : sha256(bytes);
  return { headers: { [CHECKSUM]: crc32c, 'x-amz-content-sha256': hash }, body: [bytes] };
}

function sign(request: S3Request, access: Access, keys: Keys, now: number): HttpRequest {
  const { method, key, query } = request;
  const { url, region, service } = access;
  const top = url.pathname.replace(/\/$/, '');
  const path = (key === '' ? top || '/' : `${top}/${encodeKey(key)}`) + encodeQuery(query);
  const given = {
    ...request.headers,
    host: url.host,
    'x-amz-date': new Date(now).toISOString().replace(/[:-]|\.\d+/g, ''),
  };
  const headers = Object.fromEntries(Object.entries(given).filter(([, value]) => value));
  const signer = new aws4.RequestSigner(
    { method, path, headers, region, service, doNotModifyHeaders: true, doNotEncodePath: true },
    keys,
  );
  signer.datetime = given['x-amz-date'];
  headers.authorization = signer.authHeader();
  return { method, origin: url.origin, path, headers };
}
