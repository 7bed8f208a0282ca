import { cpSync } from 'node:fs';
import { join } from 'node:path';
import { CheckpointManager, exportSafetensors, latestN, save, tensor } from 'tensorkeep';
import { expect, test } from 'vitest';
import { cli, json } from '../../support/child.js';
import { weights } from '../../support/data.js';
import { dataFilesIn, filesIn, flipBit, freshPath } from '../../support/files.js';

/** Three chunks, of which the last overhangs. */
const table = tensor(weights(2999 * 1024).fill(0, -1), { shape: [2999, 1024] });
const frozen = weights(300_000, 2);

function changedAtEnd(by) {
  return { frozen, table: tensor(table.data.slice().fill(by, -1), { shape: table.shape }) };
}

const changeOf = (largest) => [{ path: 'table', largest, differing: 1, of: 2999 * 1024 }];

test('steps of one bank, and of two, differ only where they have changed', {
  tags: 'needs-links',
}, async () => {
  const run = freshPath();
  const manager = await CheckpointManager.open(run, { keep: [latestN(3)] });
  for (const step of [1, 2, 3]) await manager.save(step, changedAtEnd(step));
  await manager.close();
  const diffOf = async (a, b) => (await json('diff', join(run, a), join(run, b))).differences;
  expect(await diffOf('1', '2')).toMatchObject(changeOf(1));
  expect(await diffOf('1', '3')).toMatchObject(changeOf(2));

  // Damage to a file that both steps link shows whether it is read.
  const [first, third] = ['1', '3'].map((step) => filesIn(join(run, step)));
  const linked = first.find((name) => /d\/.*\.\d+$/.test(name) && third.includes(name));
  flipBit(join(run, '1', linked), 100);
  expect(await diffOf('1', '3')).toMatchObject(changeOf(2));
  expect((await cli('diff', join(run, '1'), join(run, '2'))).stderr).toMatch(/damaged/);
});

test('a damaged copy is not equal to its original, nor to a copy with the same damage', async () => {
  const [original, copy, another] = [freshPath(), freshPath(), freshPath()];
  await save(original, { frozen });
  cpSync(original, copy, { recursive: true });
  expect(await cli('diff', original, copy)).toMatchObject({ code: 0 });
  flipBit(join(copy, dataFilesIn(copy)[0]), 500_000);
  cpSync(copy, another, { recursive: true });
  for (const other of [original, another])
    expect((await cli('diff', other, copy)).stderr).toMatch(/does not match its checksum/);
});

test('files without checksums are compared to their last byte', async () => {
  const [a, b] = [freshPath(), freshPath()];
  await exportSafetensors(a, changedAtEnd(0));
  await exportSafetensors(b, changedAtEnd(4));
  expect((await json('diff', a, b)).differences).toMatchObject(changeOf(4));
});

test('equal bytes of another dtype are compared as numbers', async () => {
  const [a, b] = [freshPath(), freshPath()];
  await exportSafetensors(a, { w: Int8Array.of(-1) });
  await exportSafetensors(b, { w: Uint8Array.of(255) });
  expect((await json('diff', a, b)).differences).toMatchObject([{ largest: 256 }]);
});
