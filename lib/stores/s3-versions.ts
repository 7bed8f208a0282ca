import type { Reply } from '../transport/reply.js';
import { Refusal } from './errors.js';
import type { S3Client } from './s3-client.js';
import type { Call } from './store.js';

/** The versions of one key that a delete removes at most. Only a lease has more. */
const MAX_VERSIONS = 100;

/** Versions frees what is deleted from a versioned bucket, where a delete only adds a marker. */
export class Versions {
  readonly #client: S3Client;
  /** Set once the store has refused, which is how a bucket's owner keeps old versions. */
  #areKept = false;

  constructor(client: S3Client) {
    this.#client = client;
  }

  /** Removes the versions that a delete has hidden, and then its marker. It never rejects. */
  async removeBehind({ key, retry }: Call, deletion: Reply): Promise<void> {
    const marker = deletion.header('x-amz-version-id');
    // While versioning is suspended, a new object would take the id "null" too.
    if (deletion.header('x-amz-delete-marker') !== 'true' || !marker || marker === 'null') return;
    if (this.#areKept) return;
    const client = this.#client;
    const noteRefusal = (error: unknown): never => {
      this.#areKept ||= error instanceof Refusal && error.remedy === 'none' && error.status !== 404;
      throw error;
    };
    const remove = (versionId = ''): Promise<unknown> =>
      retry((attempt) =>
        client.tell(attempt, { method: 'DELETE', key, query: { versionId } }).catch(noteRefusal),
      );
    try {
      const query = { 'max-keys': String(MAX_VERSIONS), prefix: key, versions: '' };
      const { xml } = await retry((attempt) =>
        client.ask(attempt, { method: 'GET', key: '', query }).catch(noteRefusal),
      );
      const own = [...xml.all('Version'), ...xml.all('DeleteMarker')].filter(
        (version) => version.text('Key') === key && version.text('VersionId'),
      );
      // The latest version may be another writer's. No other can come back to light before the marker goes.
      const hidden = own.filter((version) => version.text('IsLatest') === 'false');
      await Promise.all(hidden.map((version) => remove(version.text('VersionId'))));
      const rest = own.filter((version) => !hidden.includes(version));
      const isAlone = rest.length === 1 && rest[0].text('VersionId') === marker;
      const hasMore =
        xml.text('IsTruncated') !== 'false' && (xml.text('NextKeyMarker') ?? key) === key;
      if (isAlone && !hasMore) await remove(marker);
    } catch {
      // The object is deleted all the same, and a lifecycle rule can free its versions.
    }
  }
}
