import { CheckpointError } from '../base/error.js';
import { parentOf } from '../storage/location.js';
import { type HubAddress, isCommit } from './address.js';
import type { HubApi } from './hub-api.js';
import { type HubCache, isHash, type ListedFile, type ListedFiles } from './hub-cache.js';
import { once } from './remote.js';

/** The cache's key for the file list of a mirror that has no /tree. Keys of folders begin with a slash. */
const SIBLINGS = 'siblings';

interface Listing {
  readonly files: ReadonlyMap<string, ListedFile>;
  /** The names in each directory. */
  readonly directories: ReadonlyMap<string, ReadonlySet<string>>;
}

function indexed(listed: ListedFiles): Listing {
  const directories = new Map([['', new Set<string>()]]);
  for (const name of Object.keys(listed)) {
    let directory = '';
    for (const part of name.split('/')) {
      const names = directories.get(directory) ?? new Set<string>();
      directories.set(directory, part === '' ? names : names.add(part));
      directory = directory === '' ? part : `${directory}/${part}`;
    }
  }
  return { files: new Map(Object.entries(listed)), directories };
}

/** Whether huggingface_hub can use the entry. A gated repository may hide its hashes. */
const isComplete = ({ size, blob_id, lfs_sha256 = blob_id }: ListedFile): boolean =>
  size !== undefined && isHash(blob_id) && isHash(lfs_sha256);

/**
 * A HubTree knows the files of one commit, from the cache or else from the Hub. Of a repository that
 * takes more than one page to list, only what is asked for is listed.
 */
export class HubTree {
  readonly #address: HubAddress;
  readonly #api: HubApi;
  readonly #cache: HubCache;
  readonly #wholes = new Map<'cached' | 'fetched', Promise<Listing | undefined>>();
  readonly #parts = new Map<string, Promise<Listing>>();
  /** The listings that the cache lacks, by key. The listing of the whole repository has the key undefined. */
  readonly #fetched = new Map<string | undefined, ListedFiles>();

  constructor(address: HubAddress, api: HubApi, cache: HubCache) {
    this.#address = address;
    this.#api = api;
    this.#cache = cache;
  }

  async find(name: string): Promise<ListedFile | 'directory' | undefined> {
    const { files, directories } = await this.#listingWith(parentOf(name));
    return files.get(name) ?? (directories.has(name) ? 'directory' : undefined);
  }

  async list(directory: string): Promise<string[]> {
    return [...((await this.#listingWith(directory)).directories.get(directory) ?? [])];
  }

  /** Adds what the Hub has listed to the cache. */
  publish(): void {
    for (const [key, listed] of this.#fetched) {
      const files = Object.entries(listed).filter(([name]) => !name.endsWith('/'));
      if (key === undefined && files.every(([, file]) => isComplete(file)))
        this.#cache.keepListing(Object.fromEntries(files));
      else this.#cache.keepListing(listed, key ?? SIBLINGS);
    }
  }

  async #listingWith(directory: string): Promise<Listing> {
    const { root, revision } = this.#address;
    const whole = await once(this.#wholes, 'cached', async () => {
      const listed = this.#cache.listing();
      // A mirror's listing may be cut short, so it serves only where the Hub is not asked at all.
      const other = listed ?? (isCommit(revision) ? this.#cache.listing(SIBLINGS) : undefined);
      return other && indexed(other);
    });
    if (whole) return whole;
    const isInRoot = root === '' || `${directory}/`.startsWith(`${root}/`);
    const key = isInRoot ? `/${root}/**` : `/${directory}/*`;
    return once(this.#parts, key, async () => {
      const cached = this.#cache.listing(key);
      if (cached) return indexed(cached);
      try {
        const all = await once(this.#wholes, 'fetched', () => this.#fetchWhole());
        return all ?? (await this.#fetchPart(key, isInRoot ? root : directory, isInRoot));
      } catch (error) {
        // A commit cannot move, so what another program has cached of it is still right.
        if (!isCommit(revision) || !this.#cache.holdsModelOf(root)) throw error;
        return indexed(this.#cache.cachedFiles(root));
      }
    });
  }

  /** Gives nothing if the repository is large, and only a part of it is wanted. */
  async #fetchWhole(): Promise<Listing | undefined> {
    const tree = await this.#api.tree('', true, this.#address.root === '' ? undefined : 1);
    if (tree === 'more') return undefined;
    // The cached siblings have the sizes that earlier reads have learnt.
    const listed =
      tree === 'unknown'
        ? { ...(await this.#api.siblings()), ...this.#cache.listing(SIBLINGS) }
        : tree;
    this.#fetched.set(tree === 'unknown' ? SIBLINGS : undefined, listed);
    return indexed(listed);
  }

  async #fetchPart(key: string, directory: string, isRecursive: boolean): Promise<Listing> {
    if (directory !== '' && (await this.find(directory)) !== 'directory') return indexed({});
    const listed = await this.#api.tree(directory, isRecursive);
    if (typeof listed === 'string')
      throw new CheckpointError('IO', `the Hub does not list its directory ${directory}`);
    this.#fetched.set(key, listed);
    return indexed(listed);
  }
}
