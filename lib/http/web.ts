// Files and directories on a web server.

import { unescape as percentDecode } from 'node:querystring';
import { CheckpointError } from '../base/error.js';
import { redactLocation } from '../base/text.js';
import { fileNames } from '../engine/engine.js';
import { TransientError } from '../transport/failures.js';
import { discard, extentOf, readStart } from '../transport/reply.js';
import { encodePath, splitAtFolder, type WebAddress } from './address.js';
import {
  changedError,
  Download,
  describeStatus,
  HttpClient,
  type Reply,
  type Target,
} from './client.js';
import { compressionsOf, decoded, isMislabelled } from './encoding.js';
import { Recheck } from './recheck.js';
import {
  type Deliver,
  type Entry,
  once,
  type Remote,
  type RemoteFile,
  severalAtOnce,
} from './remote.js';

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
function namesVersion({ header }: Reply): boolean {
  if (header('etag')) return true;
  const [modified, now] = ['last-modified', 'date'].map((name) => Date.parse(header(name) ?? ''));
  return (Number.isNaN(now) ? Date.now() : now) - modified > 1000;
}

interface WebFileOptions {
  readonly headBytes?: number;
  /** The number of redirects that are known to lie before the file. */
  readonly redirects?: number;
  /** Whether the URL names one version. */
  readonly isImmutable?: boolean;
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
  #recheck: Recheck | undefined;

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
      return this.#recheck ? this.#recheck.read(...range) : this.#readRange(...range);
    });
  }

  /** Whether bytes have been read that only `confirm` can show to be of one version. */
  get isUnconfirmed(): boolean {
    return this.#recheck?.hasNews ?? false;
  }

  /** Throws if what has been read is not of one version. The arguments are those of `Recheck`. */
  async confirm(round: number, isAll: boolean): Promise<void> {
    if ((await this.#recheck?.isUnchanged(round, isAll)) === false) throw changedError(this.#url);
  }

  /** Throws if the server has another version by now. */
  async checkUnchanged(): Promise<void> {
    if (this.#recheck === undefined)
      await this.#client.retry(this.#url, async () => discard(await this.#get([0, 1])));
    else if (!(await this.#recheck.isHeadUnchanged())) throw changedError(this.#url);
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
    else if (!this.#options.isImmutable && !namesVersion(first))
      this.#recheck = new Recheck(head, (...range) => this.#readRange(...range));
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
      if (this.#download) return;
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

/** The files that an item of JSON is saved as. They are all that a directory is ever listed for. */
const JSON_ITEM_FILES = ['metadata', 'data.json'];

/** The names that readers look for in case they are there, such as `_METADATA` and `.zarray`. */
const OPTIONAL_NAME = /(^|\/)([_.][^/]*|metadata|[^/]*\.(txt|json|ocdbt))$/;

/** A checkpoint may have a file for each chunk, so only the first files keep all of their head. */
const MAX_WHOLE_HEADS = 512;

/** This many files are asked for again, to notice that their folder was replaced while it was opened. */
const MAX_REVISITED = 16;

/** What lies at and beside one URL of a web server. Nothing is listed: files are asked for by name. */
export class WebSite implements Remote {
  readonly #client: HttpClient;
  readonly #url: URL;
  readonly #root: string;
  readonly #files = new Map<string, Promise<WebFile | Refusal>>();
  readonly #located = new Set<string>();
  readonly #relativeUrls = new Map<string, string>();
  readonly #opened: WebFile[] = [];
  /** The number of times that new bytes have been confirmed. */
  #round = 0;
  /** When the last file was opened. */
  #openedAt = 0;

  constructor(address: WebAddress) {
    this.#client = new HttpClient(address);
    this.#url = new URL(address.url);
    this.#root = address.root;
  }

  find(name: string): Promise<Entry> {
    const isSought = name === this.#root || this.#located.has(name);
    return this.#find(name, !isSought && OPTIONAL_NAME.test(name));
  }

  async locate(name: string): Promise<Entry> {
    const entry = await this.#find(name, false);
    // The engine asks again when it doubts what it has read, since a save may have come between.
    if (entry === 'directory' && this.#located.has(name))
      await (await this.#findMetadataFile(name))?.checkUnchanged();
    this.#located.add(name);
    if (entry instanceof WebFile && entry.isPage && entry.hasUrlOfDirectory)
      throw this.#cannotList(name);
    if (entry !== undefined) return entry;
    throw new CheckpointError(
      'UNSUPPORTED',
      `${redactLocation(this.#urlOf(name))} is missing, or holds files that only a listing would find; give the URL of another item of the step`,
    );
  }

  async list(directory: string): Promise<string[]> {
    const found = await Promise.all(
      JSON_ITEM_FILES.map((name) => this.find(`${directory}/${name}`)),
    );
    const names = JSON_ITEM_FILES.filter((_, i) => found[i] !== undefined);
    if (names.length === 0) throw this.#cannotList(directory);
    return names;
  }

  nameUrls(urls: Iterable<[string, string]>): void {
    for (const [name, url] of urls) this.#relativeUrls.set(name, url);
  }

  confirm(): Promise<void> {
    return this.#confirm(false);
  }

  async finish(): Promise<string[]> {
    await this.#confirm(true);
    return [];
  }

  close(): Promise<void> {
    return this.#client.close();
  }

  async #confirm(isAll: boolean): Promise<void> {
    if (this.#opened.some((file) => file.isUnconfirmed)) this.#round++;
    const round = this.#round;
    await severalAtOnce(this.#opened, (file) => file.confirm(round, isAll));
    if (this.#opened.length < 2) return;
    const earlier = this.#opened.slice(0, MAX_REVISITED);
    await severalAtOnce(
      earlier.filter(({ seenAt }) => seenAt < this.#openedAt),
      (file) => file.checkUnchanged(),
    );
  }

  async #find(name: string, isOptional: boolean): Promise<Entry> {
    const found = await this.#open(name);
    if (found instanceof WebFile && !found.isPage && !found.hasUrlOfDirectory) return found;
    if (!isOptional && (await this.#findMetadataFile(name))) return 'directory';
    // Some servers answer for any missing file with their front page, and buckets with 403. That is
    // taken for absence only where absence is no news: a missing chunk could pass for zeros.
    if (found instanceof WebFile) return isOptional ? undefined : found;
    const isAbsent = found.isAbsence || (isOptional && found.reply.status === 403);
    if (isAbsent && name !== this.#root) return undefined;
    this.#files.delete(name); // The next read asks again.
    throw found.toError();
  }

  #cannotList(directory: string): CheckpointError {
    return new CheckpointError(
      'UNSUPPORTED',
      `${redactLocation(this.#urlOf(directory))} is a directory that a web server cannot list; give the URL of a checkpoint, of a model's file, or of the index of its shards`,
    );
  }

  /** A file that shows the name to be the directory of a checkpoint, a step or an item. */
  async #findMetadataFile(directory: string): Promise<WebFile | undefined> {
    const { seal, step, orbaxTree, tree } = fileNames();
    const marks = [seal, step, orbaxTree, tree, ...JSON_ITEM_FILES, '.metadata', '__0.metadata'];
    const found = await Promise.all(marks.map((mark) => this.#open(`${directory}/${mark}`)));
    return found.find((file): file is WebFile => file instanceof WebFile && !file.isPage);
  }

  #open(name: string): Promise<WebFile | Refusal> {
    const headBytes = this.#files.size < MAX_WHOLE_HEADS ? HEAD_BYTES : 1024;
    return once(this.#files, name, async () => {
      const found = await WebFile.open(this.#client, this.#urlOf(name), { headBytes });
      if (found instanceof WebFile && !found.isPage && found.size > 0) {
        this.#opened.push(found);
        this.#openedAt = performance.now();
      }
      return found;
    });
  }

  /** The given URL keeps its spelling. Others take its query, which may grant access, if they have none. */
  #urlOf(name: string): URL {
    if (name === this.#root) return this.#url;
    const url = new URL(this.#url);
    const own = url.pathname.replace(/\/+$/, '');
    const [folder] = splitAtFolder(own);
    const slash = url.pathname.endsWith('/') || folder.endsWith('/') ? '/' : folder.slice(-3);
    const relative = this.#relativeUrls.get(name);
    if (relative !== undefined) {
      const [, path, query] = /^([^?#]*)(\?[^#]*)?/.exec(relative) as RegExpExecArray;
      // TensorFlow.js goes by plain slashes, so a manifest that it loads repeats the encoded folders.
      const plain = folder.slice(0, folder.lastIndexOf('/') + 1);
      const encoded = percentDecode(folder.slice(plain.length));
      const repeatsFolder = /%2F/i.test(path) && percentDecode(path).startsWith(encoded);
      url.pathname = repeatsFolder
        ? plain + path
        : folder + path.replace(/^(\.\/)+/, '').replaceAll('/', slash);
      url.search = query ?? url.search;
    } else if (name.startsWith(`${this.#root}/`)) {
      url.pathname = own + encodePath(name.slice(this.#root.length)).replaceAll('/', slash);
    } else {
      url.pathname = folder + encodePath(name).replaceAll('/', slash);
    }
    return url;
  }
}
