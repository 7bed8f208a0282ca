// Directories on a web server, which lists none.

import { unescape as percentDecode } from 'node:querystring';
import { CheckpointError } from '../base/error.js';
import { redactLocation } from '../base/text.js';
import { fileNames } from '../engine/engine.js';
import { encodePath, splitAtFolder, type WebAddress } from './address.js';
import { HttpClient } from './client.js';
import { Recheck } from './recheck.js';
import { type Entry, once, type Remote, severalAtOnce } from './remote.js';
import { HEAD_BYTES, type Refusal, WebFile } from './web-file.js';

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
  readonly #recheck = new Recheck();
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

  async endOpening(): Promise<boolean> {
    await this.confirm(0);
    this.#recheck.endOpening();
    return this.#opened.some((file) => file.isUnversioned);
  }

  confirm(since: number): Promise<void> {
    return this.#confirm(since, false);
  }

  async finish(since: number): Promise<string[]> {
    await this.#confirm(since, true);
    return [];
  }

  endRead(oldest: number): void {
    this.#recheck.forget(oldest);
  }

  close(): Promise<void> {
    return this.#client.close();
  }

  async #confirm(since: number, isWhole: boolean): Promise<void> {
    await this.#recheck.confirm(since, isWhole);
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
      const options = { headBytes, recheck: this.#recheck };
      const found = await WebFile.open(this.#client, this.#urlOf(name), options);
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
