// Amazon S3, and the stores that speak its protocol.

import { TransientError } from '../transport/failures.js';
import type { Reply } from '../transport/reply.js';
import type { Attempt } from '../transport/transport.js';
import { ifRefused, isRefusal, isUnsupported } from './errors.js';
import { COPY_PART_BYTES, copyInParts, LONG_PATIENCE } from './parts.js';
import {
  ageOf,
  conditionOf,
  encodeKey,
  escapeXml,
  objectIn,
  type Query,
  type Xml,
} from './replies.js';
import { S3Client, type S3Request } from './s3-client.js';
import type { S3Options } from './s3-settings.js';
import { Versions } from './s3-versions.js';
import {
  type Body,
  type Call,
  type CopySource,
  directoryOf,
  type ObjectInfo,
  type Page,
  type Service,
  type Store,
  type WriteOptions,
  type WriteResult,
} from './store.js';

type Headers = S3Request['headers'];

const WRITER = 'x-amz-meta-tensorkeep-writer';
const UNMET = [412, 'NoSuchKey'];

/** A part, as the request that completes an upload lists it. */
function receiptOf(part: number, etag: string | undefined, crc32c?: string): string {
  if (!etag) throw new TransientError('the answer names no part');
  const checksum = crc32c ? `<ChecksumCRC32C>${crc32c}</ChecksumCRC32C>` : '';
  return `<Part><ETag>${escapeXml(etag)}</ETag>${checksum}<PartNumber>${part}</PartNumber></Part>`;
}

class S3Store implements Store {
  /** Ceph takes an ETag only without its quotes. */
  readonly etagSpellings = [(etag: string) => etag, (etag: string) => etag.replaceAll('"', '')];
  readonly #bucket: string;
  readonly #client: S3Client;
  /** Whether a prefix to list has to end with a slash, as in a directory bucket. */
  #listsOnlyDirectories = false;
  /** Whether the store has UploadPartCopy, which Google's S3 mode lacks. */
  #copiesParts = true;
  readonly #versions: Versions;

  constructor(bucket: string, options: S3Options) {
    this.#bucket = bucket;
    this.#client = new S3Client(bucket, options);
    this.#versions = new Versions(this.#client);
  }

  get secrets(): Store['secrets'] {
    return this.#client.secrets;
  }

  async head(attempt: Attempt, key: string): Promise<ObjectInfo | undefined> {
    try {
      const reply = await this.#client.tell(attempt, { method: 'HEAD', key });
      return this.describe(reply, key, Number(reply.header('content-length')) || 0);
    } catch (error) {
      if (isRefusal(error, [404])) return undefined;
      // The answer to a HEAD has no body, so only that to a GET says what is wrong with the request.
      if (isRefusal(error, [400])) await this.get(attempt, key, 'bytes=0-0');
      throw error;
    }
  }

  get(attempt: Attempt, key: string, range: string): Promise<Reply | undefined> {
    return this.#client
      .send(attempt, { method: 'GET', key, headers: { range } })
      .catch(ifRefused(['NoSuchKey'], undefined));
  }

  describe(reply: Reply, key: string, size: number): ObjectInfo {
    return objectIn(reply, key, size, WRITER);
  }

  put({ key, retry }: Call, body: Body, { writer, ifEtag }: WriteOptions): Promise<WriteResult> {
    const headers = {
      'content-type': 'application/octet-stream',
      [WRITER]: writer,
      ...conditionOf(ifEtag),
    };
    return retry(async (attempt) => {
      const reply = await this.#client
        .tell(attempt, { method: 'PUT', key, headers, body })
        .catch(ifRefused(ifEtag === undefined ? [] : UNMET, undefined));
      return { isWritten: !!reply, wasRepeated: attempt.repeated, etag: reply?.header('etag') };
    });
  }

  /** Copies in parts, since one request copies at most 5 GB, and not every store takes a condition on it. */
  async copy(call: Call, source: CopySource, options: WriteOptions): Promise<WriteResult> {
    try {
      if (this.#copiesParts) return await this.#copyInParts(call, source, options);
    } catch (error) {
      if (!isUnsupported(error)) throw error;
    }
    const result = await this.#copyWhole(call, source, options);
    this.#copiesParts = false;
    return result;
  }

  list(call: Call, isShallow: boolean, page: string): Promise<Page> {
    return this.#byPrefix(
      call,
      (attempt) => this.#page(attempt, call.key, isShallow, page),
      // Only the directories that match are entered, since the others may hold a whole run.
      async () => {
        const entries = await this.#allPages(call, directoryOf(call.key), true);
        const found = entries
          .filter(({ key }) => key.startsWith(call.key))
          .map((entry) =>
            entry.key.endsWith('/') && !isShallow
              ? this.#allPages(call, entry.key, false)
              : [entry],
          );
        return { objects: (await Promise.all(found)).flat(), next: '' };
      },
    );
  }

  async delete(call: Call, ifEtag?: string, keepsVersions = false): Promise<void> {
    const { key, retry } = call;
    const reply = await retry((attempt) => {
      const send = (etag?: string): Promise<Reply | undefined> =>
        this.#client
          .tell(attempt, { method: 'DELETE', key, headers: { 'if-match': etag } })
          .catch(ifRefused(UNMET, undefined));
      return send(ifEtag).catch((error) =>
        ifEtag && isRefusal(error, [501]) ? send() : Promise.reject(error),
      );
    });
    if (reply && !keepsVersions) await this.#versions.removeBehind(call, reply);
  }

  async beginUpload(call: Call): Promise<string> {
    const { id, wasRepeated } = await this.#createUpload(call, async (attempt) =>
      (await this.#client.access(attempt)).usesChecksums
        ? { 'x-amz-checksum-algorithm': 'CRC32C' }
        : {},
    );
    // The key is this writer's alone, so any other upload is one whose id was lost on the way.
    for (const other of wasRepeated ? await this.#uploads(call) : [])
      if (other !== id) await this.#abort(call, other);
    return id;
  }

  uploadPart({ key, retry }: Call, uploadId: string, part: number, body: Body): Promise<string> {
    const query = { partNumber: String(part), uploadId };
    return retry(async (attempt) => {
      const reply = await this.#client.tell(attempt, { method: 'PUT', key, query, body });
      const { usesChecksums } = await this.#client.access(attempt);
      return receiptOf(part, reply.header('etag'), usesChecksums ? body.crc32c : undefined);
    });
  }

  finishUpload({ key, retry }: Call, id: string, receipts: readonly string[]): Promise<boolean> {
    return retry((attempt) => this.#complete(attempt, key, id, receipts), LONG_PATIENCE);
  }

  async abortUploads(call: Call): Promise<void> {
    for (const id of await this.#uploads(call)) await this.#abort(call, id);
  }

  /**
   * Lists by a prefix that may end within a name. Where the bucket refuses that, as directory buckets
   * do, `inDirectory` has to find the same things by way of the directory.
   */
  async #byPrefix<T>(
    { key, retry }: Call,
    direct: (attempt: Attempt) => Promise<T>,
    inDirectory: () => Promise<T>,
  ): Promise<T> {
    if (key === directoryOf(key)) return retry(direct);
    if (!this.#listsOnlyDirectories) {
      const found = await retry((attempt) =>
        direct(attempt).catch(ifRefused(['InvalidRequest', 'InvalidArgument'], undefined)),
      );
      if (found !== undefined) return found;
    }
    const found = await inDirectory();
    this.#listsOnlyDirectories = true;
    return found;
  }

  async #page(attempt: Attempt, prefix: string, isShallow: boolean, page: string): Promise<Page> {
    const query = {
      'continuation-token': page || undefined,
      delimiter: isShallow ? '/' : undefined,
      'list-type': '2',
      prefix,
    };
    const { reply, xml } = await this.#client.ask(attempt, { method: 'GET', key: '', query });
    const isTruncated = xml.text('IsTruncated');
    const next = isTruncated === 'true' ? xml.text('NextContinuationToken') || page : '';
    if (isTruncated === undefined || (isTruncated === 'true' && next === page))
      throw new TransientError('the answer is not a listing, or not a whole one');
    const objects = [...xml.all('Contents'), ...xml.all('CommonPrefixes')].map((entry) => ({
      key: entry.text('Key') ?? entry.text('Prefix') ?? '',
      size: Number(entry.text('Size')) || 0,
      etag: entry.text('ETag') ?? '',
      ageMs: ageOf(reply, entry.text('LastModified')),
    }));
    return { objects, next };
  }

  async #allPages({ retry }: Call, prefix: string, isShallow: boolean): Promise<ObjectInfo[]> {
    const pages: Page[] = [];
    while (pages.at(-1)?.next !== '') {
      const token = pages.at(-1)?.next ?? '';
      pages.push(await retry((attempt) => this.#page(attempt, prefix, isShallow, token)));
    }
    return pages.flatMap(({ objects }) => objects);
  }

  /** The ids of the unfinished uploads to the call's key. */
  #uploads(call: Call): Promise<string[]> {
    const under = async (attempt: Attempt, prefix: string): Promise<string[]> => {
      const ids: string[] = [];
      for (let after: Query = {}; ; ) {
        const query = { ...after, prefix, uploads: '' };
        const { xml } = await this.#client.ask(attempt, { method: 'GET', key: '', query });
        for (const upload of xml.all('Upload'))
          if (upload.text('Key') === call.key) ids.push(upload.text('UploadId') ?? '');
        const next = {
          'key-marker': xml.text('NextKeyMarker'),
          'upload-id-marker': xml.text('NextUploadIdMarker') || undefined,
        };
        const isSamePlace = JSON.stringify(next) === JSON.stringify(after);
        if (xml.text('IsTruncated') !== 'true' || isSamePlace) return ids.filter(Boolean);
        after = next;
      }
    };
    return this.#byPrefix(
      call,
      (attempt) => under(attempt, call.key),
      () => call.retry((attempt) => under(attempt, directoryOf(call.key))),
    );
  }

  #createUpload(
    { key, retry }: Call,
    headersFor: (attempt: Attempt) => Promise<Headers>,
  ): Promise<{ id: string; wasRepeated: boolean }> {
    return retry(async (attempt) => {
      const [query, headers] = [{ uploads: '' }, await headersFor(attempt)];
      const { xml } = await this.#client.ask(attempt, { method: 'POST', key, query, headers });
      const id = xml.text('UploadId');
      if (!id) throw new TransientError('the answer names no upload');
      return { id, wasRepeated: attempt.repeated };
    });
  }

  async #abort({ key, retry }: Call, uploadId: string): Promise<void> {
    await retry((attempt) =>
      this.#client
        .tell(attempt, { method: 'DELETE', key, query: { uploadId } })
        .catch(ifRefused(['NoSuchUpload'], undefined)),
    );
  }

  /** False if the store knows no such upload. Throws if the condition is unmet. */
  async #complete(
    attempt: Attempt,
    key: string,
    uploadId: string,
    receipts: readonly string[],
    condition?: Headers,
  ): Promise<boolean> {
    const body = `<CompleteMultipartUpload xmlns="http://s3.amazonaws.com/doc/2006-03-01/">${receipts.join('')}</CompleteMultipartUpload>`;
    const headers = { 'content-type': 'application/xml', ...condition };
    const answer = await this.#client
      .ask(attempt, { method: 'POST', key, query: { uploadId }, headers, body })
      .catch(ifRefused(['NoSuchUpload'], undefined));
    if (answer && !answer.xml.text('ETag')) throw new TransientError('the answer names no object');
    return answer !== undefined;
  }

  /** Sends one request of a copy. Gives undefined if the source is gone. */
  async #copyFrom(
    attempt: Attempt,
    { bucket, key }: CopySource,
    request: Omit<S3Request, 'method'>,
  ): Promise<Xml | undefined> {
    const headers = { ...request.headers, 'x-amz-copy-source': encodeKey(`${bucket}/${key}`) };
    try {
      return (await this.#client.ask(attempt, { ...request, method: 'PUT', headers })).xml;
    } catch (error) {
      // SeaweedFS calls the name of an absent source invalid.
      const mayBeGone = isRefusal(error, ['InvalidArgument']) && bucket === this.#bucket;
      if (mayBeGone && !(await this.head(attempt, key))) return undefined;
      return ifRefused(['NoSuchKey'], undefined)(error);
    }
  }

  #copyWhole(
    { key, retry }: Call,
    source: CopySource,
    options: WriteOptions,
  ): Promise<WriteResult> {
    const headers = {
      'x-amz-metadata-directive': 'REPLACE',
      [WRITER]: options.writer,
      ...conditionOf(options.ifEtag),
    };
    return retry(async (attempt) => {
      const answer = await this.#copyFrom(attempt, source, { key, headers }).catch(
        ifRefused(UNMET, undefined),
      );
      if (answer && !answer.text('ETag')) throw new TransientError('the answer names no object');
      return { isWritten: answer !== undefined, wasRepeated: attempt.repeated };
    }, LONG_PATIENCE);
  }

  async #copyInParts(call: Call, source: CopySource, options: WriteOptions): Promise<WriteResult> {
    const { id } = await this.#createUpload(call, async () => ({ [WRITER]: options.writer }));
    let isWritten = false;
    try {
      const receipts = await this.#copyParts(call, id, source);
      if (!receipts) return { isWritten };
      return await call.retry(async (attempt) => {
        const condition = conditionOf(options.ifEtag);
        isWritten = await this.#complete(attempt, call.key, id, receipts, condition).catch(
          ifRefused(UNMET, false),
        );
        return { isWritten, wasRepeated: attempt.repeated };
      }, LONG_PATIENCE);
    } finally {
      if (!isWritten) await this.#abort(call, id).catch(() => {}); // Or else a sweep does.
    }
  }

  /** Gives undefined if the source is gone. */
  #copyParts(
    { key, retry }: Call,
    uploadId: string,
    source: CopySource,
  ): Promise<string[] | undefined> {
    return copyInParts(source.size, (part, range) => {
      const query = { partNumber: String(part), uploadId };
      const headers = {
        // S3 takes no range of a small object.
        'x-amz-copy-source-range': source.size > COPY_PART_BYTES ? range : undefined,
      };
      return retry(async (attempt) => {
        const answer = await this.#copyFrom(attempt, source, { key, query, headers });
        return answer && receiptOf(part, answer.text('ETag'));
      }, LONG_PATIENCE);
    });
  }
}

const s3: Service<S3Options> = {
  configurer: 'configureS3()',
  defaults: () => ({ maxAttempts: Number(process.env.AWS_MAX_ATTEMPTS) || undefined }),
  open: (bucket, options) => new S3Store(bucket, options),
};
export default s3;
