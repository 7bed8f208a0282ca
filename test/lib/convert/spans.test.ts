import { join } from 'node:path';
import {
  configure,
  convert,
  cpuDevices,
  devicePut,
  exportSafetensors,
  fromNumbers,
  lazyTensor,
  restore,
  save,
  toNumbers,
} from 'tensorkeep';
import { expect, test } from 'vitest';
import { expectSame, MiB, randomTensor } from '../../support/data.js';
import { freshPath, scratch } from '../../support/files.js';

/** Runs of small tensors of each width, with empty, large and packed ones between them. */
function manySmall() {
  const dtypes = ['float64', 'float32', 'bfloat16', 'uint8'];
  const entries = Array.from({ length: 1200 }, (_, i) => {
    const length = i % 397 === 0 ? 20_000 : (37 * i) % 1001;
    const numbers = Array.from({ length }, (_, at) => (at + i) % 100);
    return [`t${i}`, fromNumbers(numbers, { dtype: dtypes[i % 4] })];
  });
  entries.splice(600, 0, ['packed', fromNumbers([1, -2], { dtype: 'float4_e2m1fn' })]);
  return Object.fromEntries(entries);
}

test.each([
  [256, {}],
  [16, { snapshot: 'borrow' }],
  [256, { maxShardBytes: 30_000 }],
  [256, { maxShardBytes: 700_000 }],
])('many small tensors are exported with a budget of %i MiB and %o', async (budget, options) => {
  await configure({ memoryBudget: budget * MiB });
  const [path, tree] = [freshPath(), manySmall()];
  const onDevice = await devicePut(tree.t9, cpuDevices(1)[0]);
  const given = { ...tree, t9: onDevice, t13: lazyTensor(tree.t13, () => tree.t13) };
  const left = [];
  const onProgress = ({ bytes, totalBytes }) => left.push(totalBytes - bytes);
  const { tensorCount } = await exportSafetensors(path, given, { ...options, onProgress });
  expect([tensorCount, left.at(-1)]).toEqual([1201, 0]);
  const restored = await restore(path);
  for (const name in tree) expectSame(restored[name], tree[name]);
});

test('they are joined also where the snapshot had no room for them', async () => {
  await configure({ memoryBudget: 16 * MiB });
  const narrow = Array.from({ length: 900 }, (_, i) => randomTensor('uint8', [10_000], i + 1));
  const wide = Array.from({ length: 40 }, (_, i) => randomTensor('int32', [2500], i + 1));
  const path = freshPath();
  await exportSafetensors(path, [...narrow, ...wide]);
  expectSame(Object.values(await restore(path)), [...narrow, ...wide]);
});

test('many small tensors are cast as they are converted', async () => {
  const [from, to, tree] = [freshPath(), join(scratch(), 'a.safetensors'), manySmall()];
  await save(from, tree);
  await convert(from, to, { cast: 'float16' });
  const restored = await restore(to);
  for (const [name, one] of Object.entries(tree)) {
    const dtype = one.dtype === 'uint8' ? 'uint8' : 'float16';
    expectSame(restored[name], fromNumbers(toNumbers(one), { dtype }));
  }
});
