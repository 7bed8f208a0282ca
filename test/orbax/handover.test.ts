import { existsSync, mkdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { CheckpointManager, latestN, restore, tensor } from 'tensorkeep';
import { expect, test } from 'vitest';
import { scratch } from '../support/files.js';
import { catchWarnings } from '../support/runs.js';
import { pythonScript } from './python.js';

/** Runs those programs of trainer.py, and gives the step that each resumed from, or its error. */
const train = (top, programs) => pythonScript('trainer.py', [top, ...programs]);
const each = (programs, value) => Object.fromEntries(programs.map((name) => [name, value]));

test('a run goes from Python to Node and back, and the Python program is not changed', async () => {
  const top = scratch();
  const programs = ['flax', 'msgpack', 'one-item', 'items', 'v1', 'v1-items', 'plain'];
  for (const name of programs) mkdirSync(join(top, name));
  expect(train(top, programs)).toEqual(each(programs, 0));

  // Each step is saved after a restart, so the second knows the layout only from the first.
  for (const step of [1, 2]) {
    for (const name of programs) {
      const stepPrefix = /flax|msgpack/.test(name) ? 'checkpoint' : undefined;
      const options = { stepPrefix, keep: [latestN(1)] };
      await using manager = await CheckpointManager.open(join(top, name), options);
      const { step: found, state } = await manager.resume(await manager.restore());
      expect([name, found, state.w.data[0], state.tokens]).toEqual([
        name,
        step,
        step,
        2n ** 62n + 1n,
      ]);
      const items = {};
      for (const item of manager.info(step).items)
        if (!/^(default|state|pytree)$/.test(item))
          items[item] = await manager.restore(step, { item });
      state.w.data.fill(step + 1);
      // Training makes new keys.
      if (state.key) state.key = tensor(state.key.data.slice());
      manager.save(step + 1, state, { items, metrics: { loss: 1 } });
    }
  }
  // Pruning has taken all of Python's files for the step's own.
  expect(programs.filter((name) => existsSync(join(top, name, 'set-aside')))).toEqual([]);
  expect(train(top, programs)).toEqual(each(programs, 3));
});

test('a new run can be laid out for each of the Python APIs, with a key that was read', async () => {
  const [source, top] = [scratch(), scratch()];
  const { 'v1-main-item': mainItem } = train(source, ['one-item', 'v1-main-item']);
  const state = await restore(join(source, 'one-item/00001'));
  const { key: _, ...keyless } = state;
  const runs = {
    flax: [{ stepPrefix: 'checkpoint', mainItem: null }, keyless],
    'one-item': [{ stepDigits: 5 }, state],
    v1: [{ mainItem }, state],
    plain: [{ mainItem: null }, state],
  };
  for (const [name, [options, tree]] of Object.entries(runs)) {
    await using manager = await CheckpointManager.open(join(top, name), options);
    manager.save(1, tree, { metrics: { loss: 1 } });
  }
  expect(train(top, Object.keys(runs))).toEqual(each(Object.keys(runs), 1));
});

test('a step that Orbax has not committed is not resumed, and is set aside', async () => {
  const warnings = catchWarnings();
  const top = scratch();
  for (const _ of [1, 2]) train(top, ['one-item']);
  // As Orbax leaves a step that it writes in place, when it dies before the commit.
  const file = join(top, 'one-item/00002/_CHECKPOINT_METADATA');
  const notes = readFileSync(file, 'utf8');
  rmSync(join(top, 'one-item/00002/commit_success.txt'), { force: true });
  writeFileSync(file, notes.replace(/(?<="commit_timestamp_nsecs": )\d+/, 'null'));
  await using manager = await CheckpointManager.open(join(top, 'one-item'));
  const initial = await manager.restore();
  expect(await manager.resume(initial)).toMatchObject({ step: 1, setAside: [{ step: 2 }] });
  expect(warnings.at(-1)).toMatch(/set-aside.00002: Orbax has not finished/);
  initial.w.data.fill(2);
  await manager.save(2, initial);
  expect(train(top, ['one-item'])).toEqual({ 'one-item': 2 });
});
