// The seam to one kind of object store. native/storage/object_store.h says what each verb promises.

import type { Reply } from '../transport/reply.js';
import type { Attempt } from '../transport/transport.js';
import type { StoreOptions } from './settings.js';

/** A Call is one request of the engine. */
export interface Call {
  /** The object's name in its bucket, or the prefix to list. */
  readonly key: string;
  /**
   * Tries `work` until it succeeds or is given up, and then throws a CheckpointError. `work` throws a
   * Refusal for an answer that it does not expect. `patience` multiplies the time limit.
   */
  retry<T>(work: (attempt: Attempt) => Promise<T>, patience?: number): Promise<T>;
}

export interface ObjectInfo {
  /** In a shallow listing, a key that ends with a slash stands for all below it. */
  readonly key: string;
  readonly size: number;
  /** The version that conditions name. It is spelt alike in listings and in other answers. */
  readonly etag: string;
  /** The least age, by the store's own clock: see `ageOf`. */
  readonly ageMs: number;
  /** What the write was given. Only `head` has to give it. */
  readonly writer?: string;
}

/** A Body is the bytes of a write. They are valid only until the call has ended. */
export interface Body {
  readonly bytes: Uint8Array;
  /** The CRC32C, big-endian and in base64. */
  readonly crc32c: string;
}

export interface WriteOptions {
  /** Kept in the object's metadata, unless it is empty. */
  readonly writer: string;
  /** The write happens only if the object has this ETag; or with '', only if there is no object. */
  readonly ifEtag?: string;
}

export interface WriteResult {
  readonly isWritten: boolean;
  /** `Attempt.repeated` of the last try. */
  readonly wasRepeated?: boolean;
  /** The new object's ETag. `put` has to give it. */
  readonly etag?: string;
}

export interface CopySource {
  readonly bucket: string;
  readonly key: string;
  readonly size: number;
}

export interface Page {
  readonly objects: readonly ObjectInfo[];
  /** Empty for the last page. */
  readonly next: string;
}

/** A Store is one bucket. Several workers may each have one, so an upload keeps no state in it. */
export interface Store {
  /** The credentials in use, which are kept out of messages. */
  readonly secrets: Iterable<string | undefined>;
  /** The ways in which a condition may have to spell an ETag. The probe finds the one that works. */
  readonly etagSpellings?: readonly ((etag: string) => string)[];

  /** Looks an object up, within one try. reads.ts repeats this and `get`. */
  head(attempt: Attempt, key: string): Promise<ObjectInfo | undefined>;
  /** Sends a GET with this `Range` header. Gives undefined if there is no object. */
  get(attempt: Attempt, key: string, range: string): Promise<Reply | undefined>;
  /** The object as the headers of a reply to `get` describe it. */
  describe(reply: Reply, key: string, size: number): ObjectInfo;

  put(call: Call, body: Body, options: WriteOptions): Promise<WriteResult>;
  /** Not written if the condition is unmet or the source is gone. */
  copy(call: Call, source: CopySource, options: WriteOptions): Promise<WriteResult>;
  /** `page` is '' or the last page's `next`. */
  list(call: Call, isShallow: boolean, page: string): Promise<Page>;
  /**
   * Leaves an object that has another ETag, if the store can. The object may be absent. A store may
   * free its old versions too, unless `keepsVersions`.
   */
  delete(call: Call, ifEtag?: string, keepsVersions?: boolean): Promise<void>;

  /** Gives the upload's id. */
  beginUpload(call: Call): Promise<string>;
  /** Parts count from 1, and come one at a time. Gives a receipt. */
  uploadPart(call: Call, upload: string, part: number, body: Body, offset: number): Promise<string>;
  /** False if the store knows no such upload, as when an earlier try has finished it. */
  finishUpload(call: Call, upload: string, receipts: readonly string[]): Promise<boolean>;
  abortUploads(call: Call): Promise<void>;
}

/** A Service is one kind of store. It is the default export of its module. */
export interface Service<Options extends StoreOptions = StoreOptions> {
  /** The function that takes its options, as messages name it. */
  readonly configurer: string;
  /** The defaults that the vendor's environment variables give for the common options. */
  defaults?(): StoreOptions;
  /** Called once for each bucket and set of options. It sends nothing. */
  open(bucket: string, options: Options): Store;
}

/** The engine's call for another key of the same bucket. */
export const callAt = (call: Call, key: string): Call => ({ ...call, key });

/** The key up to and including its last slash. */
export const directoryOf = (key: string): string => key.slice(0, key.lastIndexOf('/') + 1);
