// Ranks are killed or stopped at their own system calls, by the shim of test/faults. Linux with glibc only.
import { readdirSync } from 'node:fs';
import { dirname } from 'node:path';
import { restore, save } from 'tensorkeep';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { buildShim, faulty } from '../faults/shim.js';
import { expectedState } from '../support/cluster-state.js';
import { expectSame } from '../support/data.js';
import { freshPath } from '../support/files.js';
import { freshCoordinator, startRank } from '../support/ranks.js';
import { startEtcd } from './etcd.js';

const etcd = await startEtcd();
beforeAll(buildShim);
afterAll(() => etcd.stop());

/** Three ranks overwrite version 1 with version 2, and `fault` strikes the victim. */
async function overwrite(coordinator, victim, fault) {
  const path = freshPath();
  await save(path, expectedState(1));
  const ranks = [0, 1, 2].map((rank) =>
    startRank(
      rank,
      3,
      { coordinator, leaseMs: 3000, env: faulty('') },
      { path, fault: rank === victim ? fault : '' },
      `
      const state = await shardedState(cluster, 2);
      const die = () => process.kill(process.pid, 'SIGKILL');
      await cluster.barrier();
      if (fault === 'before the call') die();
      process.env.FAULT = fault;
      // The others hold it up, so that the victim dies while it waits for them.
      if (${fault === 'waiting'} && fault === '') await sleep(1500);
      const commit = attempt(() => save(path, state, { cluster, overwrite: true }));
      if (fault === 'waiting') await sleep(1000).then(die);
      say(await commit);`,
    ),
  );
  const others = await Promise.all(
    ranks.filter((_, rank) => rank !== victim).map(({ said }) => said),
  );
  ranks[victim].child.kill('SIGKILL');
  const { version } = await restore(path);
  expectSame(await restore(path), expectedState(version));
  for (const [outcome] of others) {
    if (outcome === 'ok') expect(version).toBe(2);
    else
      expect(outcome).toMatch(
        new RegExp(`^TIMEOUT: .*rank ${victim} has not \\w+.*taken for dead`),
      );
    // A rank that cannot know says so.
    if (outcome !== 'ok' && version === 2) expect(outcome).toMatch(/may have committed/);
  }
  await save(path, expectedState(3), { overwrite: true });
  expect(readdirSync(dirname(path))).toEqual(['checkpoint']);
  return `${version}: ${/has not (.*?), and/.exec(others[0][0])?.[1] ?? 'ok'}`;
}

test.each([
  [
    0,
    {
      'before the call': '1: called save()',
      'kill=20': /^1/,
      waiting: '1: heard from all ranks in save()',
    },
  ],
  [0, { 'stop=40': /^1/, published: /^2/ }],
  [1, { 'before the call': '1: called save()', waiting: '1: finished writing', 'kill=5': /^1/ }],
  [2, { 'before the call': '1: called save()', waiting: '1: finished writing', 'stop=5': /^1/ }],
])(
  'rank %i dies, the others say where, and the checkpoint is whole: %o',
  async (victim, expected) => {
    const outcomes = await Promise.all(
      Object.keys(expected).map((fault, i) =>
        overwrite((i + victim) % 2 ? etcd.freshUrl() : freshCoordinator(), victim, fault),
      ),
    );
    for (const [i, outcome] of Object.values(expected).entries())
      expect(outcomes[i]).toMatch(outcome);
  },
);
