import type { Readable } from 'node:stream';

/** A Reply is the answer to a request. Read its body to the end, or break off, or `discard` it. */
export interface Reply {
  readonly status: number;
  readonly body: Readable;
  /** `name` is in lower case. */
  header(name: string): string | undefined;
  /**
   * Has the socket read the body straight into `target`, in place of `body`. Gives the number of bytes.
   * What does not fit is dropped.
   */
  readInto(target: Uint8Array): Promise<number>;
}

/** Where a reply begins within the file, and the file's size if the reply tells. Both are as sent, perhaps compressed. */
export function extentOf(reply: Reply): { start: number; size: number | undefined } {
  const [, start = '0', size = reply.status === 200 ? reply.header('content-length') : undefined] =
    /^bytes (\d+)-\d+\/(\d+)?/.exec(reply.header('content-range') ?? '') ?? [];
  return {
    start: Number(start),
    size: Number.isSafeInteger(Number(size)) ? Number(size) : undefined,
  };
}

/** Reads the start of a reply, up to `most` bytes. */
export async function readStart({ body }: Reply, most: number): Promise<Buffer> {
  const pieces: Buffer[] = [];
  let length = 0;
  for await (const piece of body) {
    pieces.push(piece);
    length += piece.length;
    if (length > most) break;
  }
  return Buffer.concat(pieces, Math.min(length, most));
}

/** A short body is read, since that keeps the connection for the next request. */
export const discard = (reply: Reply): void => void readStart(reply, 128 * 2 ** 10).catch(() => {});

/** The time of a reply by its server's clock, or by ours if it has no date. */
export const dateOf = (reply: Reply): number =>
  Date.parse(reply.header('date') ?? '') || Date.now();
