import type { Readable } from 'node:stream';
import { CheckpointError } from '../../base/error.js';
import type { ServiceReply } from '../../engine/service.js';
import { type Call, type Description, describe, unless } from './call.js';
import { type Attempt, PROGRESS_BYTES } from './connection.js';
import { CutShort, isNoKey, statusOf } from './errors.js';

/** Undefined if there is no such object. */
export async function lookUp(
  { sdk, client, url, at }: Call,
  { options }: Attempt,
): Promise<Description | undefined> {
  try {
    const found = await client.send(new sdk.HeadObjectCommand(at), options);
    return describe(found, url, found.ContentLength, found);
  } catch (error) {
    const status = statusOf(error as Error);
    if (status === 404) return undefined;
    // The answer to a HEAD has no body, so only that to a GET says what is wrong with the request.
    if (status === 400) {
      const command = new sdk.GetObjectCommand({ ...at, Range: 'bytes=0-0' });
      const found = await client.send(command, options).catch(unless(isNoKey, undefined));
      await found?.Body?.transformToByteArray();
    }
    throw error;
  }
}

export async function head(call: Call): Promise<ServiceReply> {
  if (call.at.Key === '') return {};
  return (await call.retry((attempt) => lookUp(call, attempt))) ?? {};
}

export const get = (call: Call): Promise<ServiceReply> =>
  call.retry((attempt) => getRange(call, attempt));

async function getRange(call: Call, attempt: Attempt): Promise<ServiceReply> {
  const { sdk, client, request, url, at } = call;
  const [offset] = request.numbers;
  const Range = `bytes=${offset}-${offset + request.outputSize - 1}`;
  const found = await client
    .send(new sdk.GetObjectCommand({ ...at, Range }), attempt.options)
    .catch(unless(isNoKey, undefined))
    .catch(unless((error) => statusOf(error) === 416, 'past the end' as const));
  if (found === undefined) return {};
  if (found === 'past the end') {
    const object = await lookUp(call, attempt);
    if (object && object.numbers[0] > offset) throw new CutShort('the object keeps changing');
    return object ?? {};
  }
  const body = (found.Body as Readable).on('error', () => {}); // It is aborted if it is not read.
  const [, first = 0, size = found.ContentLength] =
    /^bytes (\d+)-\d+\/(\d+)$/.exec(found.ContentRange ?? '')?.map(Number) ?? [];
  if (first !== offset || size === undefined)
    throw new CheckpointError('UNSUPPORTED', `the store ignores ranges of ${url}`);
  const wanted = Math.min(request.outputSize, size - offset);
  let [done, reported] = [0, 0];
  for await (const piece of body as AsyncIterable<Buffer>) {
    if (attempt.options.abortSignal.aborted) break;
    request.write(done, piece.subarray(0, wanted - done));
    done += piece.length;
    if (done > wanted) break;
    if (done - reported < PROGRESS_BYTES) continue;
    reported = done;
    attempt.progress();
  }
  if (done < wanted) throw new CutShort('the answer was cut short');
  return describe(found, url, size, found);
}
