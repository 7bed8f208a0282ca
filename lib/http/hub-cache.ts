// The cache that Hugging Face's libraries share. A repository's directory holds blobs/<hash>, links
// to those in snapshots/<commit>/, the commit's listing in trees/<commit>.json, and in
// refs/<revision> the commit that was last seen. What only we keep is in .tensorkeep/.

import { createHash } from 'node:crypto';
import * as fs from 'node:fs';
import { dirname, join, relative } from 'node:path';
import { fieldsOf } from '../format/files.js';
import { isIndexName, roleOf } from '../run/directory.js';
import { staysWithin } from './address.js';
import { type Blob, temporaryFor } from './partial-blob.js';

/** A ListedFile is an entry of trees/<commit>.json. A mirror may list nothing but names. */
export interface ListedFile {
  size?: number;
  readonly blob_id?: string;
  readonly lfs_sha256?: string;
  readonly lfs_size?: number;
  readonly xet_hash?: string;
  /** Stands in for the hashes, where a mirror lists none. */
  etag?: string;
}

/** ListedFiles are by path. A path that ends in a slash is a directory's. */
export type ListedFiles = Readonly<Record<string, ListedFile>>;

const ABANDONED_AFTER_MS = 24 * 60 * 60 * 1000;

/** The names under which libraries look for the model of a folder. */
const USUAL_WEIGHTS =
  /^((adapter|(diffusion_)?pytorch|flax)_)?model\.(safetensors|bin|msgpack)(\.index\.json)?$|^(model\.json|[._]metadata)$/i;

export const isHash = (hash = ''): boolean => /^([0-9a-f]{40}|[0-9a-f]{64})$/.test(hash);

function statOf(path: string): fs.Stats | undefined {
  try {
    return fs.statSync(path);
  } catch {
    return undefined;
  }
}

/** Other programs see the file whole or not at all. */
function placeAtomically(path: string, make: (temporary: string) => void): void {
  const temporary = temporaryFor(path);
  fs.mkdirSync(dirname(path), { recursive: true });
  make(temporary);
  fs.renameSync(temporary, path);
}

function keep(path: string, contents: string | Buffer): void {
  if (statOf(path) && fs.readFileSync(path).equals(Buffer.from(contents))) return;
  placeAtomically(path, (temporary) => fs.writeFileSync(temporary, contents));
}

/** A HubCache is the part of the cache for one commit of a repository. */
export class HubCache {
  readonly commit: string;
  readonly #directory: string;

  constructor(directory: string, commit: string) {
    this.#directory = directory;
    this.commit = commit;
  }

  /** What the snapshot has under a name. */
  entryAt(name: string): { path: string; size: number; isFolder: boolean } | undefined {
    const path = this.#inSnapshot(name);
    const stats = staysWithin(name) ? statOf(path) : undefined;
    return stats && { path, size: stats.size, isFolder: stats.isDirectory() };
  }

  /** Where a blob belongs, if it can be cached. */
  pathOf({ name, hash }: Blob): string | undefined {
    return isHash(hash) && staysWithin(name) ? join(this.#directory, 'blobs', hash) : undefined;
  }

  /** The path of a whole copy. */
  find(blob: Blob): string | undefined {
    return [this.pathOf(blob), this.entryAt(blob.name)?.path].find(
      (path) => path !== undefined && statOf(path)?.size === blob.size,
    );
  }

  /** Adds a blob of the cache to the snapshot. */
  link(blob: Blob): void {
    const [target, path] = [this.pathOf(blob), this.#inSnapshot(blob.name)];
    if (target === undefined || statOf(path)?.size === blob.size) return;
    placeAtomically(path, (temporary) => {
      try {
        fs.symlinkSync(relative(dirname(path), target), temporary);
      } catch {
        fs.linkSync(target, temporary); // Windows allows symbolic links only to some users.
      }
    });
  }

  /** Where the first bytes of a blob are kept, if the rest is not. */
  startPathOf({ hash }: Blob): string | undefined {
    return isHash(hash) ? join(this.#directory, '.tensorkeep', 'starts', hash) : undefined;
  }

  keepStart(blob: Blob, bytes: Buffer): void {
    const path = this.startPathOf(blob);
    if (path) keep(path, bytes);
  }

  forgetStart(blob: Blob): void {
    const path = this.startPathOf(blob);
    if (path && statOf(path)) fs.rmSync(path, { force: true });
  }

  keepRef(revision: string): void {
    if (revision !== this.commit) keep(join(this.#directory, 'refs', revision), this.commit);
  }

  get hasListings(): boolean {
    return [this.#listingPath(), dirname(this.#listingPath(''))].some(statOf);
  }

  /** The whole listing, or with a `key` one of our own. A file that makes no sense counts as absent. */
  listing(key?: string): ListedFiles | undefined {
    try {
      const { format_version, files } = JSON.parse(fs.readFileSync(this.#listingPath(key), 'utf8'));
      const isSound = [files, ...Object.values(files)].every((one) => fieldsOf(one) === one);
      return format_version === 1 && isSound ? files : undefined;
    } catch {
      return undefined;
    }
  }

  keepListing(files: ListedFiles, key?: string): void {
    keep(this.#listingPath(key), JSON.stringify({ format_version: 1, files }));
  }

  /** The files that the snapshot has in and below a folder. */
  cachedFiles(folder: string): ListedFiles {
    const names = fs.readdirSync(this.#inSnapshot(folder), { recursive: true, encoding: 'utf8' });
    return Object.fromEntries(
      names.flatMap((inner) => {
        const name = join(folder, inner).replaceAll('\\', '/');
        const entry = this.entryAt(name);
        return entry?.isFolder === false ? [[name, { size: entry.size }]] : [];
      }),
    );
  }

  /**
   * Whether a cached folder can stand for the Hub's without a listing: its model is under the name
   * that libraries load, or an earlier release has noted that it read the folder.
   */
  holdsModelOf(folder: string): boolean {
    const hasNote = (as: string): boolean =>
      fs.existsSync(join(this.#directory, '.tensorkeep', this.commit, folder, `.read-as-${as}`));
    if (!this.entryAt(folder)?.isFolder) return false;
    if (hasNote('folder') || hasNote('file')) return hasNote('folder');
    const names = fs.readdirSync(this.#inSnapshot(folder));
    const weights = names.filter((name) => roleOf(name) || isIndexName(name));
    return weights.length === 0 || names.some((name) => USUAL_WEIGHTS.test(name));
  }

  /** Removes what killed processes have left. */
  sweep(): void {
    const blobs = join(this.#directory, 'blobs');
    try {
      for (const name of fs.readdirSync(blobs).filter((name) => name.endsWith('.tensorkeep'))) {
        const path = join(blobs, name);
        if (Date.now() - (statOf(path)?.mtimeMs ?? 0) > ABANDONED_AFTER_MS)
          fs.rmSync(path, { force: true });
      }
    } catch {} // There may be no cache yet. One that cannot be written is reported when it is filled.
  }

  #inSnapshot(name: string): string {
    return join(this.#directory, 'snapshots', this.commit, name);
  }

  #listingPath(key?: string): string {
    if (key === undefined) return join(this.#directory, 'trees', `${this.commit}.json`);
    const name = createHash('sha1').update(key).digest('hex');
    return join(this.#directory, '.tensorkeep', 'trees', this.commit, `${name}.json`);
  }
}
