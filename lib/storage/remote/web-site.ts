import { CheckpointError } from '../../base/error.js';
import { redactLocation } from '../../base/redact.js';
import { fileNames } from '../../engine/engine.js';
import { encodePath, type WebAddress } from './address.js';
import { HttpClient } from './http-client.js';
import { type Entry, once, type Remote } from './remote.js';
import { HEAD_BYTES, type Refusal, WebFile } from './web-file.js';

/** The files that an item of JSON is saved as. They are all that a directory is ever listed for. */
const JSON_ITEM_FILES = ['metadata', 'data.json'];

/** The names that readers look for in case they are there, such as `_METADATA` and `.zarray`. */
const OPTIONAL_NAME = /(^|\/)([_.][^/]*|metadata|[^/]*\.(txt|json|ocdbt))$/;

/** A checkpoint may have a file for each chunk, so only the first files keep all of their head. */
const MAX_WHOLE_HEADS = 512;

/** What lies at and beside one URL of a web server. Nothing is listed: files are asked for by name. */
export class WebSite implements Remote {
  readonly #client: HttpClient;
  readonly #url: URL;
  readonly #root: string;
  readonly #files = new Map<string, Promise<WebFile | Refusal>>();
  readonly #located = new Set<string>();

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

  close(): Promise<void> {
    return this.#client.close();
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
    const marks = [seal, step, orbaxTree, tree, ...JSON_ITEM_FILES];
    const found = await Promise.all(marks.map((mark) => this.#open(`${directory}/${mark}`)));
    return found.find((file): file is WebFile => file instanceof WebFile && !file.isPage);
  }

  #open(name: string): Promise<WebFile | Refusal> {
    const headBytes = this.#files.size < MAX_WHOLE_HEADS ? HEAD_BYTES : 1024;
    return once(this.#files, name, () => WebFile.open(this.#client, this.#urlOf(name), headBytes));
  }

  /** The given URL keeps its spelling, and all others keep its query, which may grant access. */
  #urlOf(name: string): URL {
    if (name === this.#root) return this.#url;
    const url = new URL(this.#url);
    const own = url.pathname.replace(/\/+$/, '');
    url.pathname = name.startsWith(`${this.#root}/`)
      ? own + encodePath(name.slice(this.#root.length))
      : `${own.replace(/\/[^/]*$/, '')}/${encodePath(name)}`;
    return url;
  }
}
