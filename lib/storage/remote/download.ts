import { randomUUID } from 'node:crypto';
import { closeSync, openSync, readSync, unlinkSync, writeSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { pipeline } from 'node:stream';
import { createBrotliDecompress, createUnzip } from 'node:zlib';
import { CheckpointError } from '../../base/error.js';
import { redactLocation } from '../../base/redact.js';
import type { HttpClient, Reply } from './http-client.js';

const decoders = new Map([
  ['gzip', createUnzip],
  ['deflate', createUnzip],
  ['br', createBrotliDecompress],
]);

/** A store sends an object compressed, whatever was asked for, if that is how it was uploaded. */
function decodedBody(reply: Reply): AsyncIterator<Buffer> {
  const decoder = decoders.get(reply.header('content-encoding') ?? '');
  return (decoder ? pipeline(reply.body, decoder(), () => {}) : reply.body)[Symbol.asyncIterator]();
}

export function writeAllSync(descriptor: number, bytes: Uint8Array, offset: number): void {
  for (let done = 0; done < bytes.length; )
    done += writeSync(descriptor, bytes, done, bytes.length - done, offset + done);
}

/**
 * A file from a server that sends it only from its start. It is fetched as far as it is read, into a
 * temporary file with no name, which ends with the client.
 */
export class Download {
  readonly #client: HttpClient;
  readonly #url: URL;
  readonly #request: () => Promise<Reply>;
  #spool: number | undefined;
  #spooled = 0;
  #isWhole = false;
  #stream: { readonly pieces: AsyncIterator<Buffer>; offset: number } | undefined;
  /** One reader at a time takes from the stream. */
  #turn: Promise<unknown> = Promise.resolve();

  constructor(client: HttpClient, url: URL, request: () => Promise<Reply>) {
    this.#client = client;
    this.#url = url;
    this.#request = request;
  }

  /** Fetches all of it, and gives its size. */
  async finish(): Promise<number> {
    await this.#fetchUpTo(Number.POSITIVE_INFINITY);
    return this.#spooled;
  }

  async read(start: number, end: number): Promise<Buffer> {
    if (end > this.#spooled) await this.#fetchUpTo(end);
    const bytes = Buffer.allocUnsafe(end - start);
    if (readSync(this.#openSpool(), bytes, 0, bytes.length, start) === bytes.length) return bytes;
    throw new CheckpointError('IO', `${redactLocation(this.#url)} is shorter than its server said`);
  }

  #fetchUpTo(end: number): Promise<void> {
    const fetched = this.#turn.then(() =>
      this.#client.retry(this.#url, async (progressed) => {
        while (this.#spooled < end && !this.#isWhole) if (await this.#takePiece()) progressed();
      }),
    );
    this.#turn = fetched.catch(() => {});
    return fetched;
  }

  /** Whether the piece had new bytes. After a failure, the stream begins again from the start. */
  async #takePiece(): Promise<boolean> {
    const stream = this.#stream ?? { pieces: decodedBody(await this.#request()), offset: 0 };
    this.#stream = undefined;
    const { done, value: piece } = await stream.pieces.next();
    this.#isWhole = done === true;
    if (done) return false;
    this.#write(piece, stream.offset);
    stream.offset += piece.length;
    this.#stream = stream;
    const isNew = stream.offset > this.#spooled;
    if (isNew) this.#spooled = stream.offset;
    return isNew;
  }

  #write(piece: Buffer, offset: number): void {
    this.#client.closing.throwIfAborted();
    try {
      writeAllSync(this.#openSpool(), piece, offset);
    } catch (cause) {
      throw new CheckpointError(
        'IO',
        `The server of ${redactLocation(this.#url)} sends no ranges, and ${tmpdir()} cannot hold the file: ${(cause as Error).message}. Set TMPDIR to another directory`,
        { cause },
      );
    }
  }

  #openSpool(): number {
    this.#client.closing.throwIfAborted();
    if (this.#spool !== undefined) return this.#spool;
    const path = join(tmpdir(), `tensorkeep-${randomUUID()}`);
    const spool = openSync(path, 'wx+', 0o600);
    this.#client.closing.addEventListener('abort', () => closeSync(spool));
    unlinkSync(path);
    this.#spool = spool;
    return spool;
  }
}
