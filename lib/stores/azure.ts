// Azure Blob Storage. A bucket is a container, and an object a block blob.

import { randomBytes } from 'node:crypto';
import { TransientError } from '../transport/failures.js';
import type { Reply } from '../transport/reply.js';
import type { Attempt } from '../transport/transport.js';
import { AzureClient, type AzureRequest } from './azure-client.js';
import type { AzureOptions } from './azure-settings.js';
import { ifRefused } from './errors.js';
import { copyInParts, LONG_PATIENCE } from './parts.js';
import { ageOf, conditionOf, objectIn, textOf, Xml } from './replies.js';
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

/** A name in the metadata must be an identifier of C#. */
const WRITER = 'x-ms-meta-tensorkeepwriter';
/** The metadata of an empty blob that stands for a directory, as under a hierarchical namespace. */
const FOLDER = 'hdi_isfolder';
const UNMET = ['ConditionNotMet', 'BlobAlreadyExists', 'BlobNotFound'];

const headersOf = ({ writer, ifEtag }: WriteOptions): AzureRequest['headers'] => ({
  [WRITER]: writer || undefined,
  ...conditionOf(ifEtag),
});

const newUploadId = (): string => randomBytes(8).toString('hex');

/** The ids of a blob's blocks must have one length, and two uploads to it must not share any. */
const blockId = (upload: string, part: number): string =>
  Buffer.from(upload + String(part).padStart(5, '0')).toString('base64');

const isFolder = (reply: Reply): boolean => reply.header(`x-ms-meta-${FOLDER}`) === 'true';

class AzureStore implements Store {
  readonly #client: AzureClient;

  constructor(container: string, options: AzureOptions) {
    this.#client = new AzureClient(container, options);
  }

  get secrets(): Store['secrets'] {
    return this.#client.secrets;
  }

  async head(attempt: Attempt, key: string): Promise<ObjectInfo | undefined> {
    const reply = await this.#tell(attempt, { method: 'HEAD', key }).catch(
      ifRefused([404], undefined),
    );
    if (!reply || isFolder(reply)) return undefined;
    return this.describe(reply, key, Number(reply.header('content-length')) || 0);
  }

  async get(attempt: Attempt, key: string, range: string): Promise<Reply | undefined> {
    const reply = await this.#client
      .send(attempt, { method: 'GET', key, headers: { 'x-ms-range': range } })
      .catch(ifRefused(['BlobNotFound'], undefined));
    return reply && !isFolder(reply) ? reply : undefined;
  }

  describe(reply: Reply, key: string, size: number): ObjectInfo {
    return objectIn(reply, key, size, WRITER);
  }

  put({ key, retry }: Call, { bytes }: Body, options: WriteOptions): Promise<WriteResult> {
    const headers = { 'x-ms-blob-type': 'BlockBlob', ...headersOf(options) };
    return retry(async (attempt) => {
      const reply = await this.#tell(attempt, { method: 'PUT', key, headers, body: bytes }).catch(
        ifRefused(options.ifEtag === undefined ? [] : UNMET, undefined),
      );
      return { isWritten: !!reply, wasRepeated: attempt.repeated, etag: reply?.header('etag') };
    });
  }

  /** Copies block by block, since Copy Blob may empty the target first and fill it later. */
  async copy(call: Call, source: CopySource, options: WriteOptions): Promise<WriteResult> {
    const upload = newUploadId();
    const blocks = await copyInParts(source.size, (part, range) =>
      call.retry((attempt) => {
        const headers = { 'x-ms-source-range': range };
        return this.#putBlock(attempt, call.key, blockId(upload, part), { headers, source }).catch(
          ifRefused([404], undefined),
        );
      }, LONG_PATIENCE),
    );
    return blocks ? this.#commit(call, blocks, options) : { isWritten: false };
  }

  list({ key, retry }: Call, isShallow: boolean, page: string): Promise<Page> {
    const query = {
      restype: 'container',
      comp: 'list',
      include: 'metadata',
      prefix: key || undefined,
      delimiter: isShallow ? '/' : undefined,
      marker: page || undefined,
    };
    return retry(async (attempt) => {
      const reply = await this.#client.send(attempt, { method: 'GET', key: '', query });
      const xml = Xml.parse(await textOf(reply));
      const [blobs, next = ''] = [xml?.all('Blobs')[0], xml?.text('NextMarker')];
      if (!blobs || (next && next === page))
        throw new TransientError('the answer is not a listing, or not a whole one');
      const files = blobs
        .all('Blob')
        .filter((blob) => blob.all('Metadata')[0]?.text(FOLDER) !== 'true');
      const objects = [...files, ...blobs.all('BlobPrefix')].map((entry) => {
        const properties: Xml | undefined = entry.all('Properties')[0];
        return {
          key: entry.text('Name') ?? '',
          size: Number(properties?.text('Content-Length')) || 0,
          // Only a listing has ETags without their quotes.
          etag: properties?.text('Etag')?.replace(/^[^"]+$/, '"$&"') ?? '',
          ageMs: ageOf(reply, properties?.text('Last-Modified')),
        };
      });
      return { objects, next };
    });
  }

  async delete({ key, retry }: Call, ifEtag?: string): Promise<void> {
    await retry((attempt) =>
      this.#tell(attempt, { method: 'DELETE', key, headers: { 'if-match': ifEtag } }).catch(
        ifRefused(UNMET, undefined),
      ),
    );
  }

  async beginUpload(): Promise<string> {
    return newUploadId();
  }

  uploadPart({ key, retry }: Call, upload: string, part: number, body: Body): Promise<string> {
    const id = blockId(upload, part);
    return retry((attempt) => this.#putBlock(attempt, key, id, { body: body.bytes }));
  }

  async finishUpload(call: Call, _upload: string, blocks: readonly string[]): Promise<boolean> {
    return (await this.#commit(call, blocks, { writer: '' })).isWritten;
  }

  /** Uncommitted blocks go when their blob is deleted or written, or else after a week. */
  async abortUploads(): Promise<void> {}

  /** Sends a request whose answer is in its headers. */
  async #tell(attempt: Attempt, request: AzureRequest): Promise<Reply> {
    const reply = await this.#client.send(attempt, request);
    await textOf(reply);
    return reply;
  }

  /** Gives the block's id. */
  async #putBlock(
    attempt: Attempt,
    key: string,
    blockid: string,
    content: Pick<AzureRequest, 'headers' | 'body' | 'source'>,
  ): Promise<string> {
    const query = { comp: 'block', blockid };
    await this.#tell(attempt, { ...content, method: 'PUT', key, query });
    return blockid;
  }

  /** Not written if the condition is unmet, or another write to the blob has discarded the blocks. */
  #commit(call: Call, blocks: readonly string[], options: WriteOptions): Promise<WriteResult> {
    const list = blocks.map((id) => `<Latest>${id}</Latest>`).join('');
    const request = {
      method: 'PUT',
      key: call.key,
      query: { comp: 'blocklist' },
      headers: headersOf(options),
      body: Buffer.from(`<?xml version="1.0" encoding="utf-8"?><BlockList>${list}</BlockList>`),
    } as const;
    return call.retry(async (attempt) => {
      const reply = await this.#tell(attempt, request).catch(
        ifRefused([...UNMET, 'InvalidBlockList'], undefined),
      );
      return { isWritten: !!reply, wasRepeated: attempt.repeated };
    }, LONG_PATIENCE);
  }
}

const azure: Service<AzureOptions> = {
  configurer: 'configureAzure()',
  open: (container, options) => new AzureStore(container, options),
};
export default azure;
