// The requests of native/storage/s3_store.cc, on a worker thread.
import { Readable } from 'node:stream';
import type * as Sdk from '@aws-sdk/client-s3';
import { CheckpointError } from '../base/error.js';
import type { Serve, ServiceReply, ServiceRequest } from '../engine/service.js';
import { type Attempt, Connection } from './s3-connection.js';
import { CutShort, type SdkError, statusOf } from './s3-errors.js';

interface Call {
  readonly sdk: typeof Sdk;
  readonly client: Sdk.S3Client;
  readonly request: ServiceRequest;
  readonly at: { readonly Bucket: string; readonly Key: string };
  /** The texts after the settings and the URL. */
  readonly texts: readonly string[];
  readonly attempt: Attempt;
}

const SLICE = 256 * 2 ** 10;
const WRITER = 'tensorkeep-writer';

/** Answers an error that is one of the request's expected outcomes. */
function unless<T>(isExpected: (error: SdkError) => boolean, outcome: T): (error: SdkError) => T {
  return (error) => {
    if (isExpected(error)) return outcome;
    throw error;
  };
}

const isNoKey = (error: SdkError): boolean => error.name === 'NoSuchKey';
const isNoUpload = (error: SdkError): boolean => error.name === 'NoSuchUpload';
const isUnmet = (error: SdkError): boolean => statusOf(error) === 412 || isNoKey(error);

function describe(
  { $metadata }: { $metadata: object },
  url: string,
  size: number | undefined,
  object: { ETag?: string; LastModified?: Date; Metadata?: Record<string, string> },
): { texts: string[]; numbers: number[] } {
  // Less a second, since either time may have been rounded down.
  const age = ($metadata as { date: number }).date - Number(object.LastModified) - 1000;
  return {
    texts: [url, object.ETag ?? '', object.Metadata?.[WRITER] ?? ''],
    numbers: [size ?? 0, Math.max(age, 0) || 0],
  };
}

/** Off where the user has told the SDK that the store knows no such checksums. */
async function usesChecksums({ client }: Call): Promise<boolean> {
  return (await client.config.requestChecksumCalculation()) !== 'WHEN_REQUIRED';
}

/** The bytes of a request, slice by slice, with the checksum that the engine took of them. */
async function bodyOf(
  call: Call,
): Promise<{ Body: Buffer | Readable; ContentLength: number; ChecksumCRC32C?: string }> {
  const { request, attempt } = call;
  function* slices(): Generator<Buffer> {
    const { abortSignal } = attempt.options;
    for (let at = 0; at < request.inputSize && !abortSignal.aborted; at += SLICE) {
      attempt.progress();
      yield request.read(at, Math.min(SLICE, request.inputSize - at));
    }
  }
  const checksum = Buffer.alloc(4);
  checksum.writeUInt32BE(request.numbers[0]);
  return {
    ChecksumCRC32C: (await usesChecksums(call)) ? checksum.toString('base64') : undefined,
    ContentLength: request.inputSize,
    Body:
      request.inputSize <= SLICE ? request.read() : Readable.from(slices(), { objectMode: false }),
  };
}

async function head({ sdk, client, request, at, attempt }: Call): Promise<ServiceReply> {
  if (at.Key === '') return {};
  const found = await client
    .send(new sdk.HeadObjectCommand(at), attempt.options)
    .catch(unless((error) => statusOf(error) === 404, undefined));
  return found ? describe(found, request.texts[1], found.ContentLength, found) : {};
}

async function get(call: Call): Promise<ServiceReply> {
  const { sdk, client, request, at, attempt } = call;
  const [offset] = request.numbers;
  const Range = `bytes=${offset}-${offset + request.outputSize - 1}`;
  const found = await client
    .send(new sdk.GetObjectCommand({ ...at, Range }), attempt.options)
    .catch(unless(isNoKey, undefined))
    .catch(unless((error) => statusOf(error) === 416, 'past the end' as const));
  if (found === undefined) return {};
  if (found === 'past the end') {
    const reply = await head(call);
    if ((reply.numbers?.[0] ?? 0) > offset) throw new CutShort('the object keeps changing');
    return reply;
  }
  const body = (found.Body as Readable).on('error', () => {}); // It is aborted if it is not read.
  const [, first = 0, size = found.ContentLength] =
    /^bytes (\d+)-\d+\/(\d+)$/.exec(found.ContentRange ?? '')?.map(Number) ?? [];
  if (first !== offset || size === undefined)
    throw new CheckpointError('UNSUPPORTED', `the store ignores ranges of ${request.texts[1]}`);
  const wanted = Math.min(request.outputSize, size - offset);
  let [done, reported] = [0, 0];
  for await (const piece of body as AsyncIterable<Buffer>) {
    if (attempt.options.abortSignal.aborted) break;
    request.write(done, piece.subarray(0, wanted - done));
    done += piece.length;
    if (done > wanted) break;
    if (done - reported < SLICE) continue; // A trickle is no progress.
    reported = done;
    attempt.progress();
  }
  if (done < wanted) throw new CutShort('the answer was cut short');
  return describe(found, request.texts[1], size, found);
}

/** What a write says of its writer, and its condition: no object, or one with that ETag. */
function termsOf([writer, etag]: readonly string[]): {
  Metadata?: Record<string, string>;
  condition: object;
  isRefusal(error: SdkError): boolean;
} {
  return {
    Metadata: writer ? { [WRITER]: writer } : undefined,
    condition: etag === '' ? { IfNoneMatch: '*' } : { IfMatch: etag },
    isRefusal: (error) => etag !== undefined && isUnmet(error),
  };
}

async function put(call: Call): Promise<ServiceReply> {
  const { sdk, client, at, attempt } = call;
  const { Metadata, condition, isRefusal } = termsOf(call.texts);
  const command = new sdk.PutObjectCommand({
    ...at,
    ...(await bodyOf(call)),
    ...condition,
    Metadata,
  });
  const written = await client.send(command, attempt.options).catch(unless(isRefusal, undefined));
  return { numbers: [written ? 1 : 0, attempt.repeated ? 1 : 0] };
}

/** In parts, since one request copies at most 5 GB, and is silent until it has. */
async function copy({ sdk, client, request, at, texts, attempt }: Call): Promise<ServiceReply> {
  const { Metadata, condition, isRefusal } = termsOf(texts.slice(1));
  const CopySource = texts[0].slice('s3://'.length).split('/').map(encodeURIComponent).join('/');
  const [size] = request.numbers;
  const partBytes = Math.max(64 * 2 ** 20, Math.ceil(size / 10_000));
  const { UploadId } = await client.send(
    new sdk.CreateMultipartUploadCommand({ ...at, Metadata }),
    attempt.options,
  );
  const upload = { ...at, UploadId };
  try {
    const Parts: Sdk.CompletedPart[] = [];
    for (let start = 0; start < size; start += partBytes) {
      const PartNumber = Parts.length + 1;
      const CopySourceRange = `bytes=${start}-${Math.min(start + partBytes, size) - 1}`;
      const command = new sdk.UploadPartCopyCommand({
        ...upload,
        PartNumber,
        CopySource,
        CopySourceRange,
      });
      Parts.push({
        PartNumber,
        ETag: (await client.send(command, attempt.options)).CopyPartResult?.ETag,
      });
      attempt.progress();
    }
    const command = new sdk.CompleteMultipartUploadCommand({
      ...upload,
      ...condition,
      MultipartUpload: { Parts },
    });
    if (!(await client.send(command, attempt.options)).ETag)
      throw new CutShort('the answer was cut short');
    return { numbers: [1, attempt.repeated ? 1 : 0] };
  } catch (error) {
    // If this fails too, a sweep aborts the upload.
    await client.send(new sdk.AbortMultipartUploadCommand(upload), attempt.options).catch(() => {});
    if (!isRefusal(error as SdkError)) throw error;
    return { numbers: [0, attempt.repeated ? 1 : 0] };
  }
}

async function list({ sdk, client, at, texts, attempt }: Call): Promise<ServiceReply> {
  const [Delimiter, ContinuationToken] = texts.map((text) => text || undefined);
  const page = await client.send(
    new sdk.ListObjectsV2Command({
      Bucket: at.Bucket,
      Prefix: at.Key,
      Delimiter,
      ContinuationToken,
    }),
    attempt.options,
  );
  // The SDK reads any page that a gateway sends as an empty listing.
  const next = page.IsTruncated ? page.NextContinuationToken : '';
  if (page.IsTruncated === undefined || next === undefined || next === ContinuationToken)
    throw new CutShort('the answer is not a listing, or not a whole one');
  const root = `s3://${at.Bucket}/`;
  const objects = [
    ...(page.Contents ?? []).map((object) =>
      describe(page, root + object.Key, object.Size, object),
    ),
    ...(page.CommonPrefixes ?? []).map(({ Prefix }) => describe(page, root + Prefix, 0, {})),
  ];
  return {
    texts: [...objects.flatMap((object) => object.texts), next],
    numbers: objects.flatMap((object) => object.numbers),
  };
}

async function remove(call: Call): Promise<ServiceReply> {
  const { sdk, client, at, texts, attempt } = call;
  const IfMatch = texts[0] || undefined;
  try {
    await client.send(new sdk.DeleteObjectCommand({ ...at, IfMatch }), attempt.options);
  } catch (error) {
    if (IfMatch && statusOf(error as SdkError) === 501) return remove({ ...call, texts: [] });
    if (!isUnmet(error as SdkError)) throw error;
  }
  return {};
}

async function beginUpload(call: Call): Promise<ServiceReply> {
  const { sdk, client, at, attempt } = call;
  if (attempt.repeated) await abortUploads(call); // One whose id was lost on the way.
  const ChecksumAlgorithm = (await usesChecksums(call)) ? 'CRC32C' : undefined;
  const { UploadId } = await client.send(
    new sdk.CreateMultipartUploadCommand({ ...at, ChecksumAlgorithm }),
    attempt.options,
  );
  if (!UploadId) throw new CutShort('the answer names no upload');
  return { texts: [UploadId] };
}

async function uploadPart(call: Call): Promise<ServiceReply> {
  const { sdk, client, request, at, texts, attempt } = call;
  const [body, PartNumber] = [await bodyOf(call), request.numbers[1]];
  const { ETag } = await client.send(
    new sdk.UploadPartCommand({ ...at, ...body, UploadId: texts[0], PartNumber }),
    attempt.options,
  );
  return { texts: [JSON.stringify({ PartNumber, ETag, ChecksumCRC32C: body.ChecksumCRC32C })] };
}

async function finishUpload({ sdk, client, at, texts, attempt }: Call): Promise<ServiceReply> {
  const [UploadId, ...receipts] = texts;
  const MultipartUpload = { Parts: receipts.map((receipt) => JSON.parse(receipt)) };
  const finished = await client
    .send(
      new sdk.CompleteMultipartUploadCommand({ ...at, UploadId, MultipartUpload }),
      attempt.options,
    )
    .catch(unless(isNoUpload, undefined));
  if (finished && !finished.ETag) throw new CutShort('the answer was cut short');
  return { numbers: [finished ? 1 : 0] };
}

async function abortUploads({ sdk, client, at, attempt }: Call): Promise<ServiceReply> {
  const { Uploads = [] } = await client.send(
    new sdk.ListMultipartUploadsCommand({ Bucket: at.Bucket, Prefix: at.Key }),
    attempt.options,
  );
  for (const { UploadId } of Uploads.filter(({ Key }) => Key === at.Key)) {
    attempt.progress();
    await client
      .send(new sdk.AbortMultipartUploadCommand({ ...at, UploadId }), attempt.options)
      .catch(unless(isNoUpload, undefined));
  }
  return {};
}

type Verb = readonly [words: string, (call: Call) => Promise<ServiceReply>, patience?: number];

const verbs: Record<string, Verb> = {
  head: ['look up', head],
  get: ['read', get],
  put: ['write', put],
  copy: ['copy to', copy, 6],
  list: ['list', list],
  delete: ['remove', remove],
  beginUpload: ['create', beginUpload],
  uploadPart: ['write', uploadPart],
  finishUpload: ['finish', finishUpload, 6], // Joining the parts can take a store minutes.
  abortUploads: ['abort the upload of', abortUploads],
};

export default async function start(): Promise<Serve> {
  const sdk = await import('@aws-sdk/client-s3').catch((error: Error) => {
    throw new CheckpointError(
      'UNSUPPORTED',
      `s3:// needs the AWS SDK; run \`npm install @aws-sdk/client-s3\` (${error.message})`,
    );
  });
  let current: { settings: string; connection: Connection } | undefined;
  return (request) => {
    const [settings, url, ...texts] = request.texts;
    if (current?.settings !== settings)
      current = { settings, connection: new Connection(sdk, JSON.parse(settings)) };
    const { connection } = current;
    const [Bucket, ...parts] = url.slice('s3://'.length).split('/');
    const call = {
      sdk,
      client: connection.client,
      request,
      at: { Bucket, Key: parts.join('/') },
      texts,
    };
    const [words, serve, patience] = verbs[request.verb];
    return connection.run(`${words} ${url}`, (attempt) => serve({ ...call, attempt }), patience);
  };
}
