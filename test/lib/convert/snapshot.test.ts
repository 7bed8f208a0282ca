import { readdirSync } from 'node:fs';
import {
  configure,
  cpuDevices,
  devicePut,
  exportSafetensors,
  lazyTensor,
  Mesh,
  restore,
} from 'tensorkeep';
import { expect, test } from 'vitest';
import { expectFailure, expectSame, MiB, noise } from '../../support/data.js';
import { freshPath, scratch } from '../../support/files.js';

test.each([256, 16])(
  'an export has the values of its call, with a budget of %i MiB',
  async (budget) => {
    await configure({ memoryBudget: budget * MiB });
    const values = (i) => noise(5 * MiB, i + 1);
    const onDevices = await devicePut(values(3), new Mesh(cpuDevices(2), { x: 2 }).sharding('x'));
    const tree = [values(0), values(1), values(2), onDevices, new Uint8Array(0)];
    const path = freshPath();
    const exported = exportSafetensors(path, tree);
    for (const array of tree.slice(0, 3)) array.fill(0);
    onDevices.shards[1].data.fill(0);
    onDevices.dispose();
    await exported;
    const restored = await restore(path);
    for (const i of [0, 1, 2, 3]) expectSame(restored[i].data, values(i));
  },
);

test('so it has of more small tensors than its memory holds', async () => {
  await configure({ memoryBudget: 16 * MiB });
  const values = noise(10 * MiB);
  const tree = Array.from({ length: 1000 }, (_, i) => values.slice(10_001 * i, 10_001 * (i + 1)));
  const path = freshPath();
  const exported = exportSafetensors(path, tree);
  for (const array of tree) array.fill(0);
  await exported;
  const restored = Object.values(await restore(path)).map(({ data }) => data);
  expect(Buffer.concat(restored).equals(values.subarray(0, 10_001_000))).toBe(true);
});

test("'borrow' reads the tensors where they are", async () => {
  const [path, w] = [freshPath(), Int8Array.of(1)];
  const exported = exportSafetensors(path, { w }, { snapshot: 'borrow' });
  w[0] = 2;
  await exported;
  expect([...(await restore(path)).w.data]).toEqual([2]);
});

test("an abort does not wait for a lazy tensor's function, and leaves nothing", async () => {
  const [directory, stop] = [scratch(), new AbortController()];
  const stalled = lazyTensor({ shape: [1], dtype: 'uint8' }, () => {
    setImmediate(() => stop.abort());
    return new Promise(() => {});
  });
  const exported = exportSafetensors(
    `${directory}/a.safetensors`,
    { stalled },
    { signal: stop.signal },
  );
  await expectFailure(exported, 'ABORTED', /aborted/);
  expect(readdirSync(directory)).toEqual([]);
});
