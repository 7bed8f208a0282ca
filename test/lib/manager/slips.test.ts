import { CheckpointManager, latestN } from 'tensorkeep';
import { expect, test } from 'vitest';
import { expectFailure } from '../../support/data.js';
import { open, savedRun, stateAt } from '../../support/runs.js';

test('new CheckpointManager() points to open()', () => {
  expect(() => Reflect.construct(CheckpointManager, ['run'])).toThrow(/CheckpointManager\.open\(/);
});

test('a step with no state is refused, and so prunes no real one', async () => {
  const manager = await open(await savedRun([1]), { keep: [latestN(1)] });
  expect(() => manager.save(2, undefined)).toThrow(/state is undefined/);
  expect(() => manager.maybeSave(2, () => {})).toThrow(/state is undefined/);
  await manager.close();
  expect(manager.steps).toEqual([1]);
});

test('resume refuses a function or a promise at the first start, and not only at a restart', async () => {
  const manager = await open();
  for (const initial of [() => stateAt(0), Promise.resolve(stateAt(0))])
    await expectFailure(
      manager.resume(initial),
      'INVALID_ARGUMENT',
      /initial state must be a tree/,
    );
});
