// What the ranks of a run have in common, whatever each passes or suffers.
import { readdirSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { restore, verify } from 'tensorkeep';
import { expect, test } from 'vitest';
import { useMinio } from '../store/rig.js';
import { MiB, noise } from '../support/data.js';
import { freshPath } from '../support/files.js';
import { fromEach, runRanks } from '../support/ranks.js';

const minio = useMinio();

test("all ranks have the primary's steps, metrics, times and best step", async () => {
  const said = await runRanks(
    3,
    {},
    { path: freshPath() },
    `
    const keep = [latestN(2), bestN(1, { metric: 'loss', mode: 'min' })];
    const manager = await CheckpointManager.open(path, { cluster, keep });
    for (let step = 1; step <= 7; step++)
      manager.save(step, { step }, { metrics: { loss: Math.abs(step - 2 - rank), big: 2n ** 60n } });
    await manager.wait();
    const { metrics, time } = manager.info(2);
    say([manager.steps, manager.bestStep, metrics.loss, String(metrics.big)]);
    say(time);
    await manager.close();`,
  );
  expect(said).toEqual(fromEach(3, [[2, 6, 7], 2, 0, String(2n ** 60n)], said[0][1]));
});

test.each([
  ['everyNSeconds(1000)', "process.kill(process.pid, 'SIGKILL')", /taken for dead/],
  ['onPreemption()', 'process.exit()', /has left the cluster/],
  ['atEnd()', "process.kill(process.pid, 'SIGKILL')", /taken for dead/],
])('with %s, a rank notices a primary that ends by %s', async (rule, end, cause) => {
  const [, follower] = await runRanks(
    2,
    { leaseMs: 2000 },
    { path: freshPath() },
    `
    const manager = await CheckpointManager.open(path, { cluster, saveWhen: [${rule}] });
    say(await attempt(() => {
      for (let step = 1; step < 6000; step++) {
        manager.maybeSave(step, { step });
        if (rank === 0 && step === 20) ${end};
        spin(10);
      }
    }));`,
  );
  expect(follower[0]).toMatch(/^TIMEOUT: .*rank 0 has not reached step \d+/);
  expect(follower[0]).toMatch(cause);
});

test('a rank that is behind a primary that has finished goes on to the end', async () => {
  const said = await runRanks(
    2,
    {},
    { path: freshPath() },
    `
    const manager = await CheckpointManager.open(path, { cluster, saveWhen: [onPreemption()] });
    for (let step = 1; step <= 50; step++) {
      manager.maybeSave(step, { step });
      spin(rank * 30);
    }
    await manager.close();
    await cluster.close();
    say('done');`,
  );
  expect(said).toEqual(fromEach(2, 'done'));
});

test.each([0, 1])(
  'what is invalid in rank %i fails that save in all, and no later one',
  async (odd) => {
    const said = await runRanks(
      2,
      {},
      { path: freshPath(), odd },
      `
    const bad = (options) => (rank === odd ? options : {});
    const manager = await CheckpointManager.open(path + '-run', { cluster, saveWhen: [everyNSteps(2)] });
    for (const work of [
      () => save(path, 1, { cluster, ...bad({ compression: 'much' }) }),
      () => save(rank === odd ? 5 : path, 1, { cluster }),
      () => manager.save(1, 1, bad({ metrics: 5 })),
      () => manager.save(rank === odd ? -1 : 1, 1),
      () => manager.maybeSave(2, 1, bad({ unknown: true })),
      () => manager.save(3, 1, bad({ jsonItems: { a: () => {} } })),
      () => save(path, 1, { cluster }),
      () => manager.maybeSave(4, 1),
    ]) say((await attempt(work)).split(':')[0]);
    say(manager.steps);
    await manager.close();`,
    );
    expect(said).toEqual(fromEach(2, ...Array(6).fill('INVALID_ARGUMENT'), 'ok', 'ok', [4]));
  },
);

test.each(['a disk', 'a store'])('on %s, ranks write frozen weights once', async (where) => {
  const path = where === 'a disk' ? freshPath() : minio.freshUrl();
  const train = (size, steps) =>
    runRanks(
      size,
      {},
      { path, steps },
      `
      const manager = await CheckpointManager.open(path, { cluster, keep: [latestN(1)] });
      const frozen = Array.from({ length: 12 }, (_, i) => noise(MiB, 100 + i));
      for (const step of steps)
        say((await manager.save(step, { frozen, head: noise(100_000, step) })).writtenBytes / MiB);
      await manager.close();`,
    );
  for (const [first, ...later] of await train(2, [1, 2, 3])) {
    expect(first).toBeGreaterThan(5);
    expect(Math.max(...later)).toBeLessThan(0.2);
  }
  expect(Math.max(...(await train(2, [4])).flat())).toBeLessThan(0.2);
  await train(3, [5, 6]);
  const step = `${path}/6`;
  await verify(step);
  const { frozen, head } = await restore(step);
  expect(
    Buffer.compare(
      Buffer.concat([frozen[0], frozen[11], head]),
      Buffer.concat([noise(MiB, 100), noise(MiB, 111), noise(100_000, 6)]),
    ),
  ).toBe(0);
  if (where === 'a store') return;
  const data = join(step, 'default/d');
  const bytes = readdirSync(data).reduce((sum, name) => sum + statSync(join(data, name)).size, 0);
  expect(bytes).toBeLessThan(2 * 12.1 * MiB);
});
