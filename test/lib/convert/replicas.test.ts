import { readdirSync } from 'node:fs';
import { join } from 'node:path';
import { convert, cpuDevices, devicePut, exportSafetensors, Mesh, restore, save } from 'tensorkeep';
import { expect, test } from 'vitest';
import { expectFailure, expectSame, MiB, noise } from '../../support/data.js';
import { freshPath, scratch } from '../../support/files.js';

const mesh = new Mesh(cpuDevices(4), { x: 2, y: 2 });

async function differing() {
  const w = await devicePut(noise(MiB), mesh.sharding('x'));
  w.shards[3].data[MiB / 2 - 1] ^= 1;
  return w;
}

test.each(['copy', 'borrow'])(
  'an export with %s refuses replicas that differ',
  async (snapshot) => {
    using w = await differing();
    const [directory, tree] = [scratch(), { step: 1, b: noise(8), 'a\nb': [w] }];
    await expectFailure(
      exportSafetensors(join(directory, 'a.safetensors'), tree, { snapshot }),
      'MISMATCH',
      /replicas of \["a\\nb"\]\[0\] on cpu:2 and cpu:3 differ$/,
    );
    expect(readdirSync(directory)).toEqual([]);
  },
);

test('an export compares the replicas as they were at its call', async () => {
  using w = await devicePut(noise(16 * MiB), mesh.sharding());
  const path = freshPath();
  const exported = exportSafetensors(path, { w });
  for (const [i, { data }] of w.shards.entries()) data[16 * MiB - 1] = i;
  await exported;
  expectSame((await restore(path)).w.data, noise(16 * MiB));
});

test('a conversion compares the replicas that it writes, and no others', async () => {
  using w = await differing();
  const { path } = await save(freshPath(), { b: noise(8) });
  const transform = () => ({ w, b: noise(8) });
  await expectFailure(convert(path, freshPath(), { transform }), 'MISMATCH', /replicas of w/);
  expect((await convert(path, freshPath(), { transform, select: 'b' })).tensorCount).toBe(1);
});

test.each([
  [(w) => ({ 'a\nb': w }), '["a\\nb"]'],
  [(w) => ({ step: 1, b: noise(8), layers: [{}, { 'a.b': { w } }] }), 'layers[1]["a.b"].w'],
  [(w) => new Map([[7, { $0: w }]]), '[7].$0'],
  [(w) => w, '(root)'],
])("a save's errors have the tree's path (%#)", async (treeOf, path) => {
  using w = await differing();
  await expectFailure(save(freshPath(), treeOf(w)), 'MISMATCH', `replicas of ${path} on`);
  const cast = save(freshPath(), treeOf(Float32Array.of(1e9)), { cast: 'float16' });
  await expect(cast).rejects.toThrow(`: ${path}: `);
});
