// Resumable uploads. A session takes whole blocks of 256 KiB, and the first request that has anything
// else must end it. So what a part has beyond whole blocks waits in its receipt for `finish`.

import { engine } from '../engine/engine.js';
import { TransientError } from '../transport/failures.js';
import type { Attempt } from '../transport/transport.js';
import { ifRefused, SettingsError } from './errors.js';
import { type GcsClient, type GcsRequest, INCOMPLETE } from './gcs-client.js';
import { LONG_PATIENCE } from './parts.js';
import { textOf } from './replies.js';
import type { Body, Call } from './store.js';

const BLOCK_BYTES = 256 * 2 ** 10;
/** The statuses for a session that has expired or was cancelled. */
const GONE = [404, 410, 499];

/** GcsUploads sends the large objects of one bucket. */
export class GcsUploads {
  readonly #client: GcsClient;
  readonly #path: string;

  /** `path` is where the bucket takes uploads. */
  constructor(client: GcsClient, path: string) {
    this.#client = client;
    this.#path = path;
  }

  begin({ key, retry }: Call): Promise<string> {
    return retry(async (attempt) => {
      const reply = await this.#client.send(attempt, {
        method: 'POST',
        path: this.#path,
        query: { uploadType: 'resumable', name: key },
        headers: { 'content-type': 'application/json' },
        body: [Buffer.from(JSON.stringify({ name: key, contentType: 'application/octet-stream' }))],
      });
      await textOf(reply);
      // Only the session's query is kept, since behind a gateway its host may be out of reach.
      const session = /\?(.*\bupload_id=.+)/.exec(reply.header('location') ?? '')?.[1];
      if (!session) throw new TransientError('the answer names no upload');
      return session;
    });
  }

  async addPart({ retry }: Call, session: string, body: Body, offset: number): Promise<string> {
    const { bytes, crc32c } = body;
    if (offset % BLOCK_BYTES !== 0) throw new Error('Only the last part may end within a block');
    const whole = bytes.length - (bytes.length % BLOCK_BYTES);
    const end = offset + whole;
    // The store may keep less than it was sent, and ignores what it has already.
    let start = offset;
    while (start < end) {
      start = await retry(async (attempt) => {
        const headers = { 'content-range': `bytes ${start}-${end - 1}/*` };
        const rest = [bytes.subarray(start - offset, whole)];
        const kept = await this.#put(attempt, session, { headers, body: rest });
        if (kept === 'finished' || kept < start)
          throw new SettingsError('IO', 'the store has lost parts of the upload');
        if (kept === start) throw new TransientError('the store has kept none of a part');
        return kept;
      });
    }
    return `${bytes.length} ${crc32c} ${Buffer.from(bytes.subarray(whole)).toString('base64')}`;
  }

  finish({ retry }: Call, session: string, receipts: readonly string[]): Promise<boolean> {
    const parts = receipts.map((receipt) => receipt.split(' '));
    let [size, crc] = [0, 0];
    for (const [length, crc32c] of parts) {
      crc = engine().view.combineCrc32c(
        crc,
        Buffer.from(crc32c, 'base64').readUInt32BE(),
        Number(length),
      );
      size += Number(length);
    }
    const checksum = Buffer.alloc(4);
    checksum.writeUInt32BE(crc);
    const rest = Buffer.from(parts.at(-1)?.[2] ?? '', 'base64');
    const headers = {
      'content-range': `bytes ${rest.length ? `${size - rest.length}-${size - 1}` : '*'}/${size}`,
      'x-goog-hash': `crc32c=${checksum.toString('base64')}`,
    };
    return retry(async (attempt) => {
      const outcome = await this.#put(attempt, session, { headers, body: [rest] }).catch(
        ifRefused(GONE, 'gone' as const),
      );
      if (typeof outcome === 'number') throw new TransientError('the upload is still incomplete');
      return outcome === 'finished';
    }, LONG_PATIENCE);
  }

  /** Gives how many bytes the session holds. */
  async #put(
    attempt: Attempt,
    session: string,
    request: Pick<GcsRequest, 'headers' | 'body'>,
  ): Promise<number | 'finished'> {
    const [path, query] = [this.#path, Object.fromEntries(new URLSearchParams(session))];
    const reply = await this.#client.send(attempt, { ...request, method: 'PUT', path, query });
    await textOf(reply);
    if (reply.status !== INCOMPLETE) return 'finished';
    return Number(/-(\d+)$/.exec(reply.header('range') ?? '')?.[1] ?? -1) + 1;
  }
}
