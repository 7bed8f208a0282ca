// Content-Encoding. A store repeats whatever an object was uploaded with, true or not.

import { pipeline, type Readable, type Transform } from 'node:stream';
import zlib from 'node:zlib';
import { CheckpointError } from '../base/error.js';
import type { Reply } from '../transport/reply.js';

interface Compression {
  readonly name: string;
  /** The first bytes of its streams, in hexadecimal. */
  readonly magic?: RegExp;
  readonly decoder?: () => Transform;
}

const { createZstdDecompress } = zlib as { createZstdDecompress?: () => Transform };

const COMPRESSIONS: readonly Compression[] = [
  { name: 'gzip', magic: /^(1f8b|78(01|5e|9c|da))/, decoder: zlib.createUnzip },
  { name: 'deflate', magic: /^(1f8b|[0-7]8)/, decoder: zlib.createUnzip },
  { name: 'br', decoder: zlib.createBrotliDecompress },
  { name: 'zstd', magic: /^(28b52ffd|5.2a4d18)/, decoder: createZstdDecompress },
  { name: 'compress', magic: /^1f9d/ },
];

/** The compressions that a reply names, outermost first. Labels such as `aws-chunked` name none. */
export function compressionsOf(reply: Reply): Compression[] {
  return (reply.header('content-encoding') ?? '')
    .toLowerCase()
    .split(',')
    .flatMap((label) => COMPRESSIONS.filter(({ name }) => name === label.trim().replace(/^x-/, '')))
    .reverse();
}

/** Whether a reply names a compression that its first bytes rule out. */
export const isMislabelled = (reply: Reply, start: Buffer): boolean =>
  compressionsOf(reply)[0]?.magic?.test(start.toString('hex', 0, 4)) === false;

/** The same reply with its body decompressed. */
export function decoded(reply: Reply): Reply {
  let body: Readable = reply.body;
  for (const { name, decoder } of compressionsOf(reply)) {
    if (decoder === undefined) {
      body.destroy();
      throw new CheckpointError(
        'UNSUPPORTED',
        `the server compresses with ${name}, which this version of Node cannot decompress`,
      );
    }
    body = pipeline(body, decoder(), () => {});
  }
  return { ...reply, body };
}
