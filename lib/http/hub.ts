import { CheckpointError } from '../base/error.js';
import { type HubAddress, isCommit } from './address.js';
import { HubApi } from './hub-api.js';
import { HubCache, type ListedFile } from './hub-cache.js';
import { type Filling, HubFile } from './hub-file.js';
import { HubTree } from './hub-tree.js';
import { type Entry, once, type Remote } from './remote.js';
import type { WebFile } from './web-file.js';

/** How much of what is read on opening is kept, to be checked with the rest. */
const MAX_EARLY_BYTES = 32 * 2 ** 20;

interface Snapshot {
  readonly cache: HubCache;
  readonly tree: HubTree;
  /** Whether a file in the cache is taken as it is, so that the Hub need not be asked for a listing. */
  readonly trustsCache: boolean;
}

/** What Hugging Face's libraries call a file's blob. */
function tagOf(file: WebFile): string {
  return (file.header('x-linked-etag') ?? file.header('etag') ?? '').replace(/^W\/|"/g, '');
}

/** A repository of the Hugging Face Hub, at the commit that its revision named when it was opened. */
export class HubRepository implements Remote {
  readonly #address: HubAddress;
  readonly #api: HubApi;
  readonly #snapshots = new Map<string, Promise<Snapshot>>();
  readonly #entries = new Map<string, Promise<Entry>>();
  readonly #opened = new Map<string, Promise<WebFile>>();
  readonly #files: HubFile[] = [];
  readonly #filling: Filling = { isOn: false, isSure: false, spareBytes: MAX_EARLY_BYTES };
  /** Whether a read of all tensors has begun, and has not passed its checks yet. */
  #isCheckDue = false;

  constructor(address: HubAddress) {
    this.#address = address;
    this.#api = new HubApi(address);
  }

  find(name: string): Promise<Entry> {
    return once(this.#entries, name, async () => {
      const { cache, tree, trustsCache } = await this.#pin();
      const cached = trustsCache ? cache.entryAt(name) : undefined;
      if (cached?.isFolder) return 'directory';
      const listed = cached ?? (await tree.find(name));
      return typeof listed === 'object' ? this.#fileOf(cache, name, listed) : listed;
    });
  }

  async locate(name: string): Promise<Entry> {
    const entry = await this.find(name);
    if (entry instanceof HubFile) entry.isNamed = true;
    if (entry !== undefined) return entry;
    const { commit } = (await this.#pin()).cache;
    throw new CheckpointError('NOT_FOUND', `the repository has no ${name} at commit ${commit}`);
  }

  async list(directory: string): Promise<string[]> {
    return (await this.#pin()).tree.list(directory);
  }

  async expectWholeRead(isSure: boolean): Promise<void> {
    if (this.#address.isOffline) return;
    (await this.#pin()).cache.sweep();
    // A whole read that is still under way has to hear of the damage that it has met.
    if (!this.#filling.isOn) for (const file of this.#files) file.reset();
    this.#filling.isOn = this.#isCheckDue = true;
    this.#filling.isSure = isSure;
  }

  /** Later slices are not kept for the hash: damage in one is no reason to doubt the handle. */
  async endOpening(): Promise<boolean> {
    this.#filling.spareBytes = 0;
    return false;
  }

  endRead(_oldest: number, isLast: boolean): void {
    if (!isLast) return;
    this.#filling.isOn = this.#isCheckDue = false;
    for (const file of this.#files) file.reset();
  }

  /** The links and the ref come last, so that no program finds only part of a model. */
  async finish(): Promise<string[]> {
    if (!this.#isCheckDue) return [];
    const { isSure } = this.#filling;
    const { cache, tree } = await this.#pin();
    let writeError: Error | undefined;
    for (const file of this.#files) writeError = (await file.complete(isSure)) ?? writeError;
    this.#isCheckDue = false;
    try {
      if (writeError) throw writeError;
      if (!isSure) return [];
      tree.publish();
      for (const file of this.#files) file.publish();
      cache.keepRef(this.#address.revision);
      return [];
    } catch (error) {
      return [`it was read, but cannot be cached: ${(error as Error).message}`];
    }
  }

  async close(): Promise<void> {
    this.#filling.isOn = false;
    await this.#api.close();
    await Promise.all(this.#files.map((file) => file.close()));
  }

  #pin(): Promise<Snapshot> {
    const { revision } = this.#address;
    return once(this.#snapshots, revision, async () => {
      const cache = new HubCache(this.#address.cache, await this.#api.commit());
      const tree = new HubTree(this.#address, this.#api, cache);
      return { cache, tree, trustsCache: isCommit(revision) && !cache.hasListings };
    });
  }

  /** The listing has the size, so nothing is fetched of a file that is only looked at. */
  async #fileOf(cache: HubCache, name: string, listed: ListedFile): Promise<HubFile> {
    const origin = {
      open: () => once(this.#opened, name, () => this.#api.open(name, listed)),
      forget: () => void this.#opened.delete(name),
    };
    const sure = listed.lfs_sha256 ?? listed.blob_id;
    // What a mirror does not list is added, since offline mode needs it.
    listed.size ??= cache.entryAt(name)?.size ?? (await origin.open()).size;
    const { size } = listed;
    if (sure === undefined && cache.entryAt(name)?.size !== size)
      listed.etag ??= tagOf(await origin.open());
    const blob = { name, size, hash: sure ?? listed.etag ?? '', isHashSure: sure !== undefined };
    const file = new HubFile(blob, origin, cache, this.#filling);
    this.#files.push(file);
    return file;
  }
}
