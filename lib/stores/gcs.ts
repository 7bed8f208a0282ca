// Google Cloud Storage, by its JSON API. An object's generation stands for its ETag.

import { randomUUID } from 'node:crypto';
import { TransientError } from '../transport/failures.js';
import type { Reply } from '../transport/reply.js';
import type { Attempt } from '../transport/transport.js';
import { ifRefused, SettingsError } from './errors.js';
import { GcsClient } from './gcs-client.js';
import type { GcsOptions } from './gcs-settings.js';
import { GcsUploads } from './gcs-upload.js';
import { LONG_PATIENCE } from './parts.js';
import { ageOf, encode, textOf } from './replies.js';
import type {
  Body,
  Call,
  CopySource,
  ObjectInfo,
  Page,
  Service,
  Store,
  WriteOptions,
  WriteResult,
} from './store.js';

/** A Resource is the API's description of an object. */
interface Resource {
  readonly name: string;
  readonly size: string;
  readonly generation: string;
  readonly timeCreated: string;
  readonly metadata?: Readonly<Record<string, string>>;
}

interface Listing {
  readonly kind?: string;
  readonly items?: readonly Resource[];
  readonly prefixes?: readonly string[];
  readonly nextPageToken?: string;
}

interface Rewrite {
  readonly done?: boolean;
  readonly rewriteToken?: string;
}

const WRITER = 'tensorkeep-writer';
const contentType = 'application/octet-stream';
const LISTED = 'kind,nextPageToken,prefixes,items(name,size,generation,timeCreated)';

const objectsIn = (bucket: string): string => `/storage/v1/b/${encode(bucket)}/o`;

/** Generation 0 stands for no object. */
const generationOf = (etag: string | undefined): string | undefined => (etag === '' ? '0' : etag);

function objectOf(resource: Resource, reply: Reply): ObjectInfo {
  const { name: key, size, generation, timeCreated, metadata } = resource;
  if (!generation) throw new TransientError('the answer describes no object');
  const ageMs = ageOf(reply, timeCreated);
  return { key, size: Number(size) || 0, etag: `${generation}`, ageMs, writer: metadata?.[WRITER] };
}

class GcsStore implements Store {
  readonly #bucket: string;
  readonly #objects: string;
  readonly #client: GcsClient;
  readonly #uploads: GcsUploads;

  constructor(bucket: string, options: GcsOptions) {
    this.#bucket = bucket;
    this.#objects = objectsIn(bucket);
    this.#client = new GcsClient(options);
    this.#uploads = new GcsUploads(this.#client, `/upload${this.#objects}`);
  }

  get secrets(): Store['secrets'] {
    return this.#client.secrets;
  }

  head(attempt: Attempt, key: string): Promise<ObjectInfo | undefined> {
    return this.#client
      .ask<Resource>(attempt, { method: 'GET', path: this.#pathOf(key) })
      .then((answer) => objectOf(...answer), ifRefused([404], undefined));
  }

  async get(attempt: Attempt, key: string, range: string): Promise<Reply | undefined> {
    const [path, query] = [`/download${this.#pathOf(key)}`, { alt: 'media' }];
    const reply = await this.#client
      .send(attempt, { method: 'GET', path, query, headers: { range } })
      .catch(ifRefused([404], undefined));
    if (reply?.header('x-goog-stored-content-encoding') === 'gzip') {
      throw new SettingsError(
        'UNSUPPORTED',
        'the object has Content-Encoding: gzip, so it cannot be read in ranges; upload it without',
      );
    }
    return reply;
  }

  describe(reply: Reply, key: string, size: number): ObjectInfo {
    const ageMs = ageOf(reply, reply.header('last-modified'));
    return { key, size, ageMs, etag: reply.header('x-goog-generation') ?? '' };
  }

  put({ key, retry }: Call, body: Body, { writer, ifEtag }: WriteOptions): Promise<WriteResult> {
    const boundary = randomUUID();
    const metadata = writer ? { [WRITER]: writer } : undefined;
    const properties = JSON.stringify({ name: key, crc32c: body.crc32c, contentType, metadata });
    const start = (type: string): string => `--${boundary}\r\ncontent-type: ${type}\r\n\r\n`;
    const head = `${start('application/json; charset=UTF-8')}${properties}\r\n${start(contentType)}`;
    const request = {
      method: 'POST',
      path: `/upload${this.#objects}`,
      query: { uploadType: 'multipart', name: key, ifGenerationMatch: generationOf(ifEtag) },
      headers: { 'content-type': `multipart/related; boundary=${boundary}` },
      body: [Buffer.from(head), body.bytes, Buffer.from(`\r\n--${boundary}--\r\n`)],
    } as const;
    return retry(async (attempt) => {
      const answer = await this.#client
        .ask<Resource>(attempt, request)
        .catch(ifRefused(ifEtag === undefined ? [] : [412], undefined));
      const etag = answer && objectOf(...answer).etag;
      return { isWritten: !!answer, wasRepeated: attempt.repeated, etag };
    });
  }

  /** A rewrite takes several requests where the store has to move the bytes. The last one commits. */
  async copy(call: Call, source: CopySource, options: WriteOptions): Promise<WriteResult> {
    const target = `b/${encode(this.#bucket)}/o/${encode(call.key)}`;
    const request = {
      method: 'POST',
      path: `${objectsIn(source.bucket)}/${encode(source.key)}/rewriteTo/${target}`,
      headers: { 'content-type': 'application/json' },
      // Even an empty writer is named, or the copy could have the source's.
      body: [Buffer.from(JSON.stringify({ contentType, metadata: { [WRITER]: options.writer } }))],
    } as const;
    let wasRepeated = false;
    let state: Rewrite | undefined = {};
    while (state && !state.done) {
      const { rewriteToken }: Rewrite = state;
      const query = { ifGenerationMatch: generationOf(options.ifEtag), rewriteToken };
      state = await call.retry(async (attempt): Promise<Rewrite | undefined> => {
        wasRepeated ||= attempt.repeated;
        const [next] = await this.#client
          .ask<Rewrite>(attempt, { ...request, query })
          .catch(ifRefused([404, 412], []));
        if (next && !next.done && !next.rewriteToken)
          throw new TransientError('the answer names no rewrite');
        return next;
      }, LONG_PATIENCE);
    }
    return { isWritten: !!state, wasRepeated };
  }

  list({ key, retry }: Call, isShallow: boolean, page: string): Promise<Page> {
    const query = {
      prefix: key,
      delimiter: isShallow ? '/' : undefined,
      pageToken: page || undefined,
      fields: LISTED,
    };
    return retry(async (attempt) => {
      const request = { method: 'GET', path: this.#objects, query } as const;
      const [listing, reply] = await this.#client.ask<Listing>(attempt, request);
      const { kind, items = [], prefixes = [], nextPageToken: next = '' } = listing;
      if (kind !== 'storage#objects' || (next && next === page))
        throw new TransientError('the answer is not a listing, or not a whole one');
      const directories = prefixes.map((key) => ({ key, size: 0, etag: '', ageMs: 0 }));
      return { objects: [...items.map((item) => objectOf(item, reply)), ...directories], next };
    });
  }

  async delete({ key, retry }: Call, ifEtag?: string): Promise<void> {
    const [path, query] = [this.#pathOf(key), { ifGenerationMatch: ifEtag }];
    await retry((attempt) =>
      this.#client
        .send(attempt, { method: 'DELETE', path, query })
        .then(textOf, ifRefused([404, 412], undefined)),
    );
  }

  beginUpload(call: Call): Promise<string> {
    return this.#uploads.begin(call);
  }

  uploadPart(call: Call, id: string, _part: number, body: Body, offset: number): Promise<string> {
    return this.#uploads.addPart(call, id, body, offset);
  }

  finishUpload(call: Call, id: string, receipts: readonly string[]): Promise<boolean> {
    return this.#uploads.finish(call, id, receipts);
  }

  /** Sessions cannot be listed. They are not billed as storage, and expire after a week. */
  async abortUploads(): Promise<void> {}

  #pathOf(key: string): string {
    return `${this.#objects}/${encode(key)}`;
  }
}

const gcs: Service<GcsOptions> = {
  configurer: 'configureGcs()',
  open: (bucket, options) => new GcsStore(bucket, options),
};
export default gcs;
