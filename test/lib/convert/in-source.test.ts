import { existsSync, truncateSync } from 'node:fs';
import { join } from 'node:path';
import { configure, convert, exportSafetensors, restore, save, tensor } from 'tensorkeep';
import { beforeAll, expect, test } from 'vitest';
import { expectFailure, expectSame, MiB, randomTensor } from '../../support/data.js';
import { dataFilesIn, flipBit, freshPath, scratch } from '../../support/files.js';

// These are more than a quarter of the budget, and so do not wait in memory.
const tree = {
  wide: randomTensor('int32', [3, 1_700_000]),
  scalar: tensor(Int32Array.of(7), { shape: [] }),
  ...Object.fromEntries(
    Array.from({ length: 40 }, (_, i) => [`t${i}`, randomTensor('int16', [300, 201], i + 2)]),
  ),
};

beforeAll(() => configure({ memoryBudget: 16 * MiB }));

test.each([{}, { maxShardBytes: 1 }])('large safetensors become a checkpoint: %o', async (how) => {
  const [from, to] = [freshPath(), freshPath()];
  await exportSafetensors(from, tree, how);
  const seen = [];
  const onProgress = ({ bytes }) => seen.push(bytes);
  const { bytes } = await convert(from, to, { select: '!t0', rename: { wide: 'w' }, onProgress });
  const { t0: _, wide: w, ...rest } = tree;
  expect(Object.keys(await restore(to))).toHaveLength(41);
  expectSame(await restore(to, { like: { w, ...rest } }), { w, ...rest });
  expect(seen).toEqual(seen.toSorted((a, b) => a - b));
  expect(seen.at(-1)).toBe(bytes);
});

test('a source that is cut short meanwhile gives an error, and no checkpoint', async () => {
  const [from, to] = [join(scratch(), 'a.safetensors'), freshPath()];
  await exportSafetensors(from, tree);
  const rename = (keys) => {
    truncateSync(from, MiB);
    return keys;
  };
  await expectFailure(convert(from, to, { rename }), 'IO', /changed while it was being read/);
  expect(existsSync(to)).toBe(false);
});

test('the checksums of an uncompressed source are still checked', async () => {
  const from = freshPath();
  await save(from, { t0: tree.t0, w: randomTensor('int32', [1_030_000]) }, { compression: 'none' });
  flipBit(join(from, dataFilesIn(from)[0]), 5000);
  await expectFailure(convert(from, freshPath()), 'CORRUPT', /damaged/);
});
