// One file on a web server.

import { CheckpointError } from '../base/error.js';
import { redactLocation } from '../base/text.js';
import { TransientError } from '../transport/failures.js';
import { dateOf, discard, extentOf, readStart } from '../transport/reply.js';
import {
  changedError,
  describeStatus,
  type HttpClient,
  type Reply,
  type Target,
} from './client.js';
import { Download } from './download.js';
import { compressionsOf, decoded, isMislabelled } from './encoding.js';
import { checkHead, type Recheck, type UnversionedFile } from './recheck.js';
import { type Deliver, type RemoteFile, severalAtOnce } from './remote.js';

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
    const hint = advice && [401, 403].includes(this.reply.status) ? `; ${advice}` : '';
    return new CheckpointError(
      this.isAbsence ? 'NOT_FOUND' : 'IO',
      describeStatus(this.reply) + hint,
    );
  }
}

/** Whether two replies are of one version of a file, as far as their server says. */
function isSameVersion(a: Reply, b: Reply): boolean {
  const validator = ['etag', 'last-modified'].find((name) => a.header(name) && b.header(name));
  const [sizeOfA, sizeOfB] = [a, b].map((reply) => extentOf(reply).size);
  const isSentAlike = compressionsOf(a)[0] === compressionsOf(b)[0];
  return (
    (validator === undefined || a.header(validator) === b.header(validator)) &&
    (!isSentAlike || sizeOfA === undefined || sizeOfB === undefined || sizeOfA === sizeOfB)
  );
}

/** Whether a later version is sure to have other headers. A file can change twice within a second. */
function namesVersion(reply: Reply): boolean {
  if (reply.header('etag')) return true;
  return dateOf(reply) - Date.parse(reply.header('last-modified') ?? '') > 1000;
}

interface WebFileOptions {
  readonly headBytes?: number;
  /** The number of redirects that are known to lie before the file. */
  readonly redirects?: number;
  /** Whether the URL names one version. */
  readonly isImmutable?: boolean;
  /** Takes the ranges of a file whose server names no versions. */
  readonly recheck?: Recheck;
  readonly explain?: (refusal: Refusal) => Error;
}

/** A WebFile is one version of the file at a URL, read by ranges. */
export class WebFile implements RemoteFile {
  size = 0;
  /** The file's first bytes. */
  head: Buffer = Buffer.alloc(0);
  /** The last time at which its server is known to have had this version. */
  seenAt = 0;
  readonly #client: HttpClient;
  readonly #url: URL;
  readonly #first: Reply;
  readonly #options: WebFileOptions;
  /** The last reply that came by way of the original URL. Its target saves each range the redirects. */
  #route: Reply;
  /** A route on which a read has failed. The next read finds another. */
  #deadRoute: Reply | undefined;
  /** The request that is finding a new route. */
  #rerouting: Promise<Reply> | undefined;
  /** The download of the whole file. Set once the server is known to ignore ranges. */
  #download: Download | undefined;
  /** Whether the file is plain, although its server says that it is compressed. */
  #isMislabelled = false;
  /** Set if the server does not tell one version from another. */
  #unversioned: UnversionedFile | undefined;

  static open(client: HttpClient, url: URL, options: WebFileOptions): Promise<WebFile | Refusal> {
    const { headBytes = HEAD_BYTES, redirects } = options;
    return client.retry(url, async () => {
      const reply = await client.get({ url, isTrusted: true }, [0, headBytes], redirects);
      if (![200, 206, 416].includes(reply.status)) return new Refusal(reply);
      const file = new WebFile(client, url, reply, options);
      // An empty file is the only one that has no first byte.
      if (reply.status === 416) discard(reply);
      else await file.#begin(headBytes);
      return file;
    });
  }

  private constructor(client: HttpClient, url: URL, first: Reply, options: WebFileOptions) {
    this.#client = client;
    this.#url = url;
    this.#first = this.#route = first;
    this.#options = options;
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
    // A server that announces a quota counts each request.
    const most = this.#route.header('ratelimit') === undefined ? MAX_PARTS : 1;
    const count = Math.min(Math.ceil(length / MIN_PART_BYTES), most);
    const edge = (part: number): number => from + Math.floor((length * part) / count);
    await severalAtOnce([...Array(count).keys()], (part) => {
      let at = edge(part);
      const take = (bytes: Uint8Array): void => {
        deliver(at, bytes);
        at += bytes.length;
      };
      const range = [at, edge(part + 1), take] as const;
      const [file, recheck] = [this.#unversioned, this.#options.recheck];
      return file && recheck ? recheck.read(file, ...range) : this.#readRange(...range);
    });
  }

  /** Whether only a second fetch can show that ranges are of one version. */
  get isUnversioned(): boolean {
    return this.#unversioned !== undefined;
  }

  /** Throws if the server has another version by now. */
  async checkUnchanged(): Promise<void> {
    if (this.#unversioned) await checkHead(this.#unversioned);
    else await this.#client.retry(this.#url, async () => discard(await this.#get([0, 1])));
  }

  async #begin(headBytes: number): Promise<void> {
    const first = this.#first;
    const { size } = this.#extentFrom(first, 0);
    const head = await readStart(first, Math.min(size ?? headBytes, headBytes));
    this.#isMislabelled = isMislabelled(first, head);
    if (size === undefined || this.#isCompressed(first)) {
      const download = this.#startDownload();
      this.size = await download.finish();
      this.head = await download.read(0, Math.min(this.size, headBytes));
      return;
    }
    this.size = size;
    this.head = head;
    if (first.status === 200) this.#startDownload();
    else if (!namesVersion(first))
      this.#unversioned = { url: this.#url, head, fetch: (...range) => this.#readRange(...range) };
  }

  #isCompressed(reply: Reply): boolean {
    return !this.#isMislabelled && compressionsOf(reply).length > 0;
  }

  #startDownload(): Download {
    this.#download ??= new Download(this.#client, this.#url, this.head, async () => {
      const reply = await this.#get();
      return this.#isCompressed(reply) ? decoded(reply) : reply;
    });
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

  async #readRange(start: number, end: number, take: (bytes: Uint8Array) => void): Promise<void> {
    let at = start;
    const fetching = this.#client.retry(this.#url, async (progressed) => {
      // A reply can break off after its last byte, before the end of its chunks.
      if (this.#download || at >= end) return;
      const reply = await this.#get([at, end]);
      const isPlain = reply.status === 206 && !this.#isCompressed(reply);
      if (!isPlain || this.#extentFrom(reply, at).size === undefined) {
        discard(reply);
        this.#startDownload();
        return;
      }
      for await (const piece of reply.body) {
        take(piece.subarray(0, end - at));
        progressed();
        at += piece.length;
        if (at > end) break;
      }
      if (at < end) throw new TransientError('the reply was cut short');
    });
    await fetching.catch((error) => {
      this.#deadRoute = this.#route;
      throw error;
    });
    if (at < end) take(await this.#startDownload().read(at, end));
  }

  /** A reply that holds bytes of this version. */
  async #get(range?: readonly [number, number]): Promise<Reply> {
    const askedAt = performance.now();
    const reply = await this.#getByRoute(range);
    const hasBytes = reply.status === 200 || (range !== undefined && reply.status === 206);
    if (hasBytes && isSameVersion(this.#first, reply)) {
      this.seenAt = Math.max(this.seenAt, askedAt);
      return reply;
    }
    const refusal = new Refusal(reply);
    const { explain, isImmutable } = this.#options;
    const isChanged = hasBytes || (refusal.isAbsence && !isImmutable) || reply.status === 416;
    throw isChanged ? changedError(this.#url) : (explain?.(refusal) ?? refusal.toError());
  }

  /**
   * A signed URL expires, or serves only one range, and the original URL then leads to a new one.
   * One request asks for that on behalf of all, since its server may count them.
   */
  async #getByRoute(range?: readonly [number, number]): Promise<Reply> {
    for (;;) {
      while (this.#rerouting) await this.#rerouting;
      const route = this.#route;
      if (route.redirects.length === 0) return this.#client.get(route.from, range);
      if (route !== this.#deadRoute) {
        const reply = await this.#client.get(route.from, range);
        if (reply.status < 400) return reply;
        discard(reply);
        if (this.#rerouting) {
          const renewed: Reply = await this.#rerouting;
          if (renewed.status >= 400) return renewed;
        }
        if (this.#rerouting || this.#route !== route) continue;
      }
      const original: Target = { url: this.#url, isTrusted: true };
      const rerouting = this.#client
        .get(original, range, route.redirects.length)
        .then((renewed) => {
          if (renewed.status < 400) this.#route = renewed;
          return renewed;
        })
        .finally(() => (this.#rerouting = undefined));
      this.#rerouting = rerouting;
      return rerouting;
    }
  }
}
