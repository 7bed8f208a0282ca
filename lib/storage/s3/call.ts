import type * as Sdk from '@aws-sdk/client-s3';
import type { ServiceRequest } from '../../engine/service.js';
import type { Attempt } from './connection.js';
import type { SdkError } from './errors.js';

/** What has been found out about a bucket. Each is learnt once for a set of settings. */
export interface BucketTraits {
  conditions?: Promise<ConditionSupport>;
  /** As in a directory bucket: a prefix to list has to end with a slash. */
  listsOnlyDirectories?: true;
}

/** How `If-Match` has to spell an ETag, or what the store does with conditions if they do not work. */
export type ConditionSupport = 'quoted' | 'unquoted' | 'ignores' | 'refuses';

/** One request of native/storage/s3_store.cc, and what it takes to answer it. */
export interface Call {
  readonly sdk: typeof Sdk;
  readonly client: Sdk.S3Client;
  readonly request: ServiceRequest;
  readonly url: string;
  readonly at: { readonly Bucket: string; readonly Key: string };
  /** The texts after the settings and the URL. */
  readonly texts: readonly string[];
  readonly traits: BucketTraits;
  readonly isSingleWriter: boolean;
  /** Tries `work` until it succeeds or is given up. `patience` multiplies its time limit. */
  retry<T>(work: (attempt: Attempt) => Promise<T>, patience?: number): Promise<T>;
}

/** The key of an object's metadata that names the save or the lease that wrote it. */
export const WRITER = 'tensorkeep-writer';

/** Answers an error that is one of the request's expected outcomes. */
export function unless<T>(
  isExpected: (error: SdkError) => boolean,
  outcome: T,
): (error: SdkError) => T {
  return (error) => {
    if (isExpected(error)) return outcome;
    throw error;
  };
}

/** Up to and including the last slash. */
export const directoryOf = (key: string): string => key.slice(0, key.lastIndexOf('/') + 1);

export interface Description {
  readonly texts: [url: string, etag: string, writer: string];
  readonly numbers: [size: number, ageMs: number];
}

/** An object, as the engine wants to hear of it. */
export function describe(
  { $metadata }: { $metadata: object },
  url: string,
  size: number | undefined,
  object: { ETag?: string; LastModified?: Date; Metadata?: Record<string, string> },
): Description {
  // Less a second, since either time may have been rounded down.
  const age = ($metadata as { date: number }).date - Number(object.LastModified) - 1000;
  return {
    texts: [url, object.ETag ?? '', object.Metadata?.[WRITER] ?? ''],
    numbers: [size ?? 0, Math.max(age, 0) || 0],
  };
}
