import { CheckpointError } from '../../base/error.js';
import { redactLocation } from '../../base/redact.js';
import { Download } from './download.js';
import {
  describeStatus,
  discard,
  type HttpClient,
  type Reply,
  readStart,
  type Target,
  TransientError,
} from './http-client.js';
import type { Deliver, RemoteFile } from './remote.js';

/** How much of a file comes with the first request. It holds most headers, and most small files. */
export const HEAD_BYTES = 64 * 2 ** 10;
/** A read is shared among connections, since servers limit the rate of each. */
const MAX_PARTS = 4;
const MIN_PART_BYTES = 256 * 2 ** 10;

/** A server's answer that gives no file. */
export class Refusal {
  readonly reply: Reply;

  constructor(reply: Reply) {
    discard(reply);
    this.reply = reply;
  }

  get isAbsence(): boolean {
    return this.reply.status === 404 || this.reply.status === 410;
  }

  toError(
    advice = 'if it needs credentials, pass a Request with headers, or --header to inspect or convert',
  ): Error {
    const hint = [401, 403].includes(this.reply.status) ? `; ${advice}` : '';
    return new CheckpointError(
      this.isAbsence ? 'NOT_FOUND' : 'IO',
      describeStatus(this.reply) + hint,
    );
  }
}

/** Which bytes of the file a reply holds. The size is not known if they come compressed. */
function extentOf(reply: Reply): { start: number; size: number | undefined } {
  const [, start = '0', size = reply.status === 200 ? reply.header('content-length') : undefined] =
    (reply.status === 206 &&
      /^bytes (\d+)-\d+\/(\d+)?/.exec(reply.header('content-range') ?? '')) ||
    [];
  const isEncoded = (reply.header('content-encoding') ?? 'identity') !== 'identity';
  const isKnown = !isEncoded && Number.isSafeInteger(Number(size));
  return { start: Number(start), size: isKnown ? Number(size) : undefined };
}

/** Whether two replies are of one version of a file, as far as their server says. */
function isSameVersion(a: Reply, b: Reply): boolean {
  const validator = ['etag', 'last-modified'].find((name) => a.header(name) && b.header(name));
  const [sizeOfA, sizeOfB] = [a, b].map((reply) => extentOf(reply).size);
  return (
    (validator === undefined || a.header(validator) === b.header(validator)) &&
    (sizeOfA === undefined || sizeOfB === undefined || sizeOfA === sizeOfB)
  );
}

/** One version of the file at a URL, read by ranges. */
export class WebFile implements RemoteFile {
  size = 0;
  /** Its first bytes. */
  head: Buffer = Buffer.alloc(0);
  readonly #client: HttpClient;
  readonly #url: URL;
  readonly #first: Reply;
  /** Where the redirects led last, which saves each range a round trip. */
  #target: Target;
  /** Set once the server is known to ignore ranges. */
  #download: Download | undefined;

  static open(client: HttpClient, url: URL, headBytes = HEAD_BYTES): Promise<WebFile | Refusal> {
    return client.retry(url, async () => {
      const reply = await client.get({ url, isTrusted: true }, [0, headBytes]);
      if (![200, 206, 416].includes(reply.status)) return new Refusal(reply);
      const file = new WebFile(client, url, reply);
      // An empty file is the only one that has no first byte.
      if (reply.status === 416) discard(reply);
      else await file.#begin(headBytes);
      return file;
    });
  }

  private constructor(client: HttpClient, url: URL, first: Reply) {
    this.#client = client;
    this.#url = url;
    this.#first = first;
    this.#target = first.from;
  }

  /** Whether it is HTML, as servers send for a directory, an error or a login. */
  get isPage(): boolean {
    return (
      /^text\/html/i.test(this.#first.header('content-type') ?? '') &&
      /^\s*<[!a-z]/i.test(this.head.toString('utf8', 0, 1024))
    );
  }

  /** Whether its URL ends in a slash, after any redirects. */
  get hasUrlOfDirectory(): boolean {
    return this.#first.from.url.pathname.endsWith('/');
  }

  /** A header of the first reply, or of a redirect that led to it. */
  header(name: string): string | undefined {
    return [...this.#first.redirects, this.#first].map((reply) => reply.header(name)).find(Boolean);
  }

  async read(start: number, end: number, deliver: Deliver): Promise<void> {
    const known = this.head.subarray(start, end);
    if (known.length > 0) deliver(start, known);
    const [from, length] = [start + known.length, end - start - known.length];
    const count = Math.min(Math.ceil(length / MIN_PART_BYTES), MAX_PARTS);
    const edge = (part: number): number => from + Math.floor((length * part) / count);
    await Promise.all(
      Array.from({ length: count }, (_, i) => this.#readRange(edge(i), edge(i + 1), deliver)),
    );
  }

  /** Throws if the server has another version by now. */
  checkUnchanged(): Promise<void> {
    return this.#client.retry(this.#url, async () => discard(await this.#get([0, 1])));
  }

  async #begin(headBytes: number): Promise<void> {
    const { size } = this.#extentFrom(this.#first, 0);
    if (size === undefined) {
      discard(this.#first);
      const download = this.#startDownload();
      this.size = await download.finish();
      this.head = await download.read(0, Math.min(this.size, headBytes));
      return;
    }
    this.size = size;
    this.head = await readStart(this.#first, Math.min(size, headBytes));
    if (this.#first.status === 200) this.#startDownload();
  }

  #startDownload(): Download {
    this.#download ??= new Download(this.#client, this.#url, () => this.#get());
    return this.#download;
  }

  #extentFrom(reply: Reply, start: number): ReturnType<typeof extentOf> {
    const extent = extentOf(reply);
    if (reply.status === 200 || extent.start === start) return extent;
    discard(reply);
    throw new CheckpointError(
      'IO',
      `${redactLocation(this.#url)} sent another range than was asked for`,
    );
  }

  async #readRange(start: number, end: number, deliver: Deliver): Promise<void> {
    let at = start;
    await this.#client.retry(this.#url, async (progressed) => {
      if (this.#download) return;
      const reply = await this.#get([at, end]);
      if (reply.status === 200 || this.#extentFrom(reply, at).size === undefined) {
        discard(reply);
        this.#startDownload();
        return;
      }
      for await (const piece of reply.body) {
        deliver(at, piece.subarray(0, end - at));
        progressed();
        at += piece.length;
        if (at > end) break;
      }
      if (at < end) throw new TransientError('the reply was cut short');
    });
    if (at < end) deliver(at, await this.#startDownload().read(at, end));
  }

  /** A reply that holds bytes of this version. */
  async #get(range?: readonly [number, number]): Promise<Reply> {
    const target = this.#target;
    let reply = await this.#client.get(target, range);
    if (reply.status >= 400 && target.url !== this.#url) {
      // A signed URL expires, and the original one then leads to a new one.
      discard(reply);
      reply = await this.#client.get({ url: this.#url, isTrusted: true }, range);
    }
    const hasBytes = reply.status === 200 || (range !== undefined && reply.status === 206);
    if (hasBytes && isSameVersion(this.#first, reply)) {
      this.#target = reply.from;
      return reply;
    }
    const refusal = new Refusal(reply);
    if (!hasBytes && !refusal.isAbsence && reply.status !== 416) throw refusal.toError();
    throw new CheckpointError(
      'IO',
      `${redactLocation(this.#url)} changed while it was being read; try again`,
    );
  }
}
