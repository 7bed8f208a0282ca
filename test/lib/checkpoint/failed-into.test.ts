import { closeSync, openSync, writeSync } from 'node:fs';
import { CheckpointManager, restore, save } from 'tensorkeep';
import { expect, test } from 'vitest';
import { expectFailure, noise } from '../../support/data.js';
import { dataFilesIn, freshPath } from '../../support/files.js';

test('ties that the checkpoint lacks are refused before any target is written', async () => {
  const saved = { bias: Int8Array.of(9), embed: Int8Array.of(1, 2), head: Int8Array.of(3, 4) };
  const { path } = await save(freshPath(), saved);
  const all = Int8Array.of(5, 5, 5, 5);
  for (const head of [all.subarray(1, 3), all.subarray(2, 4)]) {
    const into = { bias: all.subarray(0, 1), embed: all.subarray(1, 3), head };
    await expectFailure(
      restore(path, { into }),
      'MISMATCH',
      /other values\nThe template was not touched/,
    );
    expect([...all]).toEqual([5, 5, 5, 5]);
  }
});

test('a restore that meets damage or an abort says which targets it may have written', {
  tags: 'needs-borrow',
}, async () => {
  const { path } = await save(freshPath(), { a: noise(5000), b: noise(5000, 2), other: noise(8) });
  const into = { a: new Uint8Array(5000), b: new Uint8Array(5000), kept: new Uint8Array(1) };
  const touched = /may be partly overwritten: a, b\.$/;
  const stop = new AbortController();
  const early = restore(path, { into, partial: () => stop.abort(), signal: stop.signal });
  await expectFailure(early, 'ABORTED', touched);
  const file = openSync(`${path}/${dataFilesIn(path)[0]}`, 'r+');
  writeSync(file, 'damage', 100);
  closeSync(file);
  await expectFailure(restore(path, { into, partial() {} }), 'CORRUPT', touched);
});

test('resume touches no state if the template of an item does not fit', async () => {
  await using manager = await CheckpointManager.open(freshPath());
  await manager.save(1, { w: Int8Array.of(1) }, { items: { ema: { w: Int8Array.of(2) } } });
  const state = { w: new Int8Array(1) };
  const resuming = manager.resume(state, { items: { ema: { w: new Int8Array(3) } } });
  await expectFailure(resuming, 'MISMATCH', /not touched/);
  expect(state.w[0]).toBe(0);
});

test('an error names the call that was made, and the entry that is wrong', async () => {
  await using manager = await CheckpointManager.open(freshPath());
  await expectFailure(
    manager.resume({}, { fallbak: true }),
    'INVALID_ARGUMENT',
    /resume\(\).* from,/,
  );
  const metrics = { accuracy: 1, loss: Float32Array.of(1) };
  await expectFailure(
    () => manager.save(1, {}, { metrics }),
    'INVALID_ARGUMENT',
    /'loss'.*Float32Array/,
  );
  const cast = new Map([['w', 'half']]);
  await expectFailure(restore('a', { cast }), 'INVALID_ARGUMENT', /'w', which is 'half'/);
});
