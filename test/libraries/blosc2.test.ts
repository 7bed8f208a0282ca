import { expect, test } from 'vitest';
import { json } from '../support/child.js';
import { scratch } from '../support/files.js';

test('`bench codec` has Blosc2 code the same data as tensorkeep', async () => {
  const { codec } = await json(
    'bench',
    'codec',
    '--size',
    '5MB',
    '--runs',
    '1',
    '--dir',
    scratch(),
  );
  for (const kind of ['float32', 'bfloat16', 'tokens'])
    expect(codec[`Blosc2, zstd 1: ${kind}Stored`]).toBeCloseTo(codec[`${kind}Stored`], 1);
  expect(codec['Blosc2, LZ4 5: float32DecodeGBps']).toBeGreaterThan(0);
});
