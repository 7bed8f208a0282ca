// The requests to the Hub, and the meaning of its refusals.

import { CheckpointError } from '../base/error.js';
import { fieldsOf } from '../format/files.js';
import { withinBudget } from '../format/json-cost.js';
import { readStart } from '../transport/reply.js';
import { encodePath, type HubAddress, isCommit } from './address.js';
import { HttpClient } from './client.js';
import { decoded } from './encoding.js';
import type { ListedFile, ListedFiles } from './hub-cache.js';
import { once } from './remote.js';
import { Refusal, WebFile } from './web-file.js';

const MAX_LISTING_BYTES = 128 * 2 ** 20;

const TOKEN_ADVICE = 'set HF_TOKEN to a token that may read the repository';

/** The explanations of errors, by the Hub's header `X-Error-Code`. */
const explanations = new Map([
  ['RepoNotFound', `there is no such repository, or it is private: then ${TOKEN_ADVICE}`],
  ['RevisionNotFound', 'the repository has no such branch, tag or commit'],
  ['GatedRepo', `the repository is gated; accept its terms on its page, and ${TOKEN_ADVICE}`],
]);

function explain(refusal: Refusal): Error {
  const { reason, status, header } = refusal.reply;
  const code = header('x-error-code') ?? '';
  const explanation = explanations.get(code);
  if (explanation !== undefined) {
    const message = reason ? `${explanation}. The Hub says: ${reason}` : explanation;
    return new CheckpointError(code.endsWith('NotFound') ? 'NOT_FOUND' : 'IO', message);
  }
  if (status === 401) return refusal.toError(`check its name, and ${TOKEN_ADVICE}`);
  return refusal.toError(reason ? '' : TOKEN_ADVICE);
}

const textOf = (value: unknown): string | undefined =>
  typeof value === 'string' ? value : undefined;

/** An entry of /tree, or of `siblings`, whose fields have other names. */
function parseEntry(json: unknown): [string, ListedFile][] {
  const { type, path, rfilename, size, oid, blobId, lfs, xetHash } = fieldsOf(json);
  const name = textOf(path ?? rfilename);
  if (name === undefined) return [];
  if (type === 'directory') return [[`${name}/`, {}]];
  const bytes = Number.isSafeInteger(size) && Number(size) >= 0 ? Number(size) : undefined;
  const sha256 = textOf(fieldsOf(lfs).oid ?? fieldsOf(lfs).sha256);
  // Git's id of a file in LFS is that of its pointer.
  const blob_id = lfs && sha256 === undefined ? undefined : textOf(oid ?? blobId);
  const large = sha256 !== undefined && { lfs_sha256: sha256, lfs_size: bytes };
  return [[name, { size: bytes, blob_id, ...large, xet_hash: textOf(xetHash) }]];
}

/** The next page. A mirror may pass on the Hub's own link, of which only the cursor is of use. */
function nextPage(url: URL, links = ''): URL | undefined {
  const link = /<([^>]*)>[^,<]*;\s*rel="?next\b/i.exec(links)?.[1];
  if (link === undefined) return undefined;
  const next = new URL(link, url);
  return next.origin === url.origin ? next : new URL(next.search, url);
}

interface Answer {
  readonly json: unknown;
  readonly size: number;
  readonly links: string | undefined;
}

/** A HubApi makes the requests for one repository. */
export class HubApi {
  readonly #address: HubAddress;
  readonly #client: HttpClient;
  readonly #revisions = new Map<string, Promise<{ commit: string; siblings: unknown }>>();

  constructor(address: HubAddress) {
    this.#address = address;
    this.#client = new HttpClient(address);
  }

  /** The commit that the revision names. */
  async commit(): Promise<string> {
    const { revision } = this.#address;
    return isCommit(revision) ? revision : (await this.#revision()).commit;
  }

  /** The files that come with the revision. The Hub cuts them short, but a mirror may have no /tree. */
  async siblings(): Promise<ListedFiles> {
    const { siblings } = await this.#revision();
    if (Array.isArray(siblings)) return Object.fromEntries(siblings.flatMap(parseEntry));
    throw this.#noHub();
  }

  /**
   * The entries of a directory. Gives 'more' if they take more than `maxPages`, and 'unknown' if
   * the endpoint has no such listing.
   */
  async tree(
    directory: string,
    isRecursive: boolean,
    maxPages = Number.POSITIVE_INFINITY,
  ): Promise<ListedFiles | 'more' | 'unknown'> {
    const below = directory && `/${encodeURIComponent(directory)}`;
    let url: URL | undefined = this.#urlOf(
      `tree/${await this.commit()}${below}?recursive=${isRecursive}&expand=false`,
    );
    const entries: [string, ListedFile][][] = [];
    const seen = new Set<string>();
    for (let bytes = 0; url !== undefined; ) {
      if (entries.length === maxPages) return 'more';
      if (bytes > MAX_LISTING_BYTES || seen.has(url.href))
        throw new CheckpointError('LIMIT', "the Hub's listing has no end; give a path within it");
      seen.add(url.href);
      const answer = await this.#get(url);
      if (answer instanceof Refusal) {
        if (entries.length === 0 && ![401, 403].includes(answer.reply.status)) return 'unknown';
        throw explain(answer);
      }
      if (!Array.isArray(answer.json)) {
        if (entries.length === 0) return 'unknown';
        throw this.#noHub();
      }
      entries.push(answer.json.flatMap(parseEntry));
      bytes += answer.size;
      url = nextPage(url, answer.links);
    }
    return Object.fromEntries(entries.flat());
  }

  async open(name: string, { size, xet_hash }: ListedFile): Promise<WebFile> {
    const { url: endpoint, type, repository } = this.#address;
    this.#checkOnline(name);
    const top = `${endpoint}/${type === 'models' ? '' : `${type}/`}${repository}`;
    const url = new URL(`${top}/resolve/${await this.commit()}/${encodePath(name)}`);
    const redirects = xet_hash === undefined ? 0 : 1;
    const file = await WebFile.open(this.#client, url, { redirects, isImmutable: true, explain });
    if (file instanceof Refusal) throw explain(file);
    if (size === undefined || file.size === size) return file;
    throw new CheckpointError(
      'IO',
      `the Hub lists ${name} with ${size} bytes but sends ${file.size}`,
    );
  }

  close(): Promise<void> {
    return this.#client.close();
  }

  #revision(): Promise<{ commit: string; siblings: unknown }> {
    return once(this.#revisions, this.#address.revision, async () => {
      const revision = encodeURIComponent(this.#address.revision);
      const answer = await this.#get(this.#urlOf(`revision/${revision}?blobs=true`));
      if (answer instanceof Refusal) throw explain(answer);
      const { sha: commit, siblings } = fieldsOf(answer.json);
      if (isCommit(commit)) return { commit, siblings };
      throw this.#noHub();
    });
  }

  #urlOf(route: string): URL {
    const { url, type, repository } = this.#address;
    return new URL(`${url}/api/${type}/${repository}/${route}`);
  }

  async #get(url: URL): Promise<Answer | Refusal> {
    this.#checkOnline('the list of its files');
    return this.#client
      .retry(url, async () => {
        const reply = await this.#client.get({ url, isTrusted: true });
        if (reply.status !== 200) return new Refusal(reply);
        const text = String(await readStart(decoded(reply), MAX_LISTING_BYTES));
        const answer = { json: undefined, size: text.length, links: reply.header('link') };
        try {
          return { ...answer, json: JSON.parse(withinBudget(text)) };
        } catch {
          return answer;
        }
      })
      .catch(({ code, message }: CheckpointError) => {
        throw new CheckpointError(code, `${message}; HF_HUB_OFFLINE=1 reads what the cache holds`);
      });
  }

  #checkOnline(what: string): void {
    const { isOffline, cache } = this.#address;
    if (!isOffline) return;
    throw new CheckpointError('IO', `offline mode is on, and ${cache} does not hold ${what}`);
  }

  #noHub(): CheckpointError {
    const { origin } = new URL(this.#address.url);
    return new CheckpointError('IO', `${origin} does not answer as a Hub; check HF_ENDPOINT`);
  }
}
