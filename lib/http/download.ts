import { closeSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { CheckpointError } from '../base/error.js';
import { redactLocation } from '../base/text.js';
import type { Reply } from '../transport/reply.js';
import { changedError, type HttpClient } from './client.js';
import { openNameless, readAt, writeAt } from './local-files.js';

/**
 * A Download is a file from a server that sends it only from its start. It is fetched as far as it is
 * read, into a temporary file with no name, which ends with the client.
 */
export class Download {
  readonly #client: HttpClient;
  readonly #url: URL;
  readonly #request: () => Promise<Reply>;
  readonly #head: Buffer;
  #spool: number | undefined;
  #spooled = 0;
  #isWhole = false;
  #stream: { readonly pieces: AsyncIterator<Buffer>; offset: number } | undefined;
  /** The queue of readers, which take from the stream one at a time. */
  #turn: Promise<unknown> = Promise.resolve();

  /** `head` is the start of the file, as an earlier reply had it. */
  constructor(client: HttpClient, url: URL, head: Buffer, request: () => Promise<Reply>) {
    this.#head = head;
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
    if (end <= this.#spooled) return readAt(this.#openSpool(), start, end);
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
    const stream = this.#stream ?? {
      pieces: (await this.#request()).body[Symbol.asyncIterator](),
      offset: 0,
    };
    this.#stream = undefined;
    const { done, value: piece } = await stream.pieces.next();
    if (done ? stream.offset < this.#spooled : !(await this.#agrees(piece, stream.offset))) {
      await stream.pieces.return?.();
      throw changedError(this.#url);
    }
    this.#isWhole = done === true;
    if (done) return false;
    this.#write(piece, stream.offset);
    stream.offset += piece.length;
    this.#stream = stream;
    const isNew = stream.offset > this.#spooled;
    if (isNew) this.#spooled = stream.offset;
    return isNew;
  }

  /** Whether a piece has the bytes that earlier replies had in its place. */
  async #agrees(piece: Buffer, offset: number): Promise<boolean> {
    const end = Math.min(offset + piece.length, this.#spooled);
    const known = [this.#head.subarray(offset, offset + piece.length)];
    if (offset < end) known.push(await this.read(offset, end));
    return known.every((bytes) => bytes.equals(piece.subarray(0, bytes.length)));
  }

  #write(piece: Buffer, offset: number): void {
    this.#client.closing.throwIfAborted();
    try {
      writeAt(this.#openSpool(), piece, offset);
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
    const spool = openNameless();
    this.#client.closing.addEventListener('abort', () => closeSync(spool));
    this.#spool = spool;
    return spool;
  }
}
