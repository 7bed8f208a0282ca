import { writeFileSync } from 'node:fs';
import { restore } from 'tensorkeep';
import { expect, test } from 'vitest';
import { freshPath } from '../../support/files.js';

const HEAD_BYTES = 16 * 1024;

test.for([-1, 0, 1])(
  'a header that ends %i bytes past the head of its file is read',
  async (past) => {
    const json = JSON.stringify({ w: { dtype: 'U8', shape: [3], data_offsets: [0, 3] } });
    // The padding comes first, so that a lost last byte would not go unnoticed.
    const header = `{${json.slice(1).padStart(HEAD_BYTES + past - 9)}`;
    const length = new Uint8Array(BigUint64Array.of(BigInt(header.length)).buffer);
    const path = `${freshPath()}.safetensors`;
    writeFileSync(path, Buffer.concat([length, Buffer.from(header), Buffer.of(1, 2, 3)]));
    expect(await restore(path)).toMatchObject({ w: { data: Uint8Array.of(1, 2, 3) } });
  },
);
