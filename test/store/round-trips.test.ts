// How many requests the usual calls take on each kind of store, and how many of them in a row.
import { CheckpointManager, restore, save } from 'tensorkeep';
import { describe, expect, test } from 'vitest';
import { startNode } from '../support/child.js';
import { MiB, noise } from '../support/data.js';
import { isSeaweedFs } from './servers.js';
import { schemes, useStore } from './services.js';

/**
 * Holds the requests of `work` back until no more come, passes those on together, and counts such
 * rounds. A request that is slow to come can only add to them, so while there are more than
 * `expected`, it does the work again and waits for longer.
 */
async function trafficOf(proxy, expected: number, work: () => PromiseLike<unknown>) {
  const traffic = { requests: 0, roundTrips: Number.POSITIVE_INFINITY };
  for (const patience of [15, 50, 150, 400]) {
    if (traffic.roundTrips <= expected) break;
    Object.assign(traffic, { requests: 0, roundTrips: 0 });
    const held: (() => void)[] = [];
    const timer = setTimeout(() => {
      if (held.length > 0) traffic.roundTrips++;
      for (const pass of held.splice(0)) pass();
    }, patience);
    proxy.rule = () => {
      traffic.requests++;
      timer.refresh();
      return new Promise<void>((pass) => held.push(pass));
    };
    await work();
    proxy.rule = () => undefined;
    clearTimeout(timer);
  }
  return traffic;
}

describe.each(schemes)('%s://', (scheme) => {
  const store = useStore(scheme);

  // SeaweedFS goes on listing a save's empty directories, so a restore has to look into those.
  test.skipIf(isSeaweedFs)(
    'a small save, step and restore take few requests, and fewer in a row',
    async () => {
      const proxy = await store.behindProxy({ leaseMs: 600_000 });
      const expectAtMost = async (requests: number, roundTrips: number, work) => {
        const traffic = await trafficOf(proxy, roundTrips, work);
        expect(traffic.roundTrips).toBeLessThanOrEqual(roundTrips);
        expect(traffic.requests).toBeLessThanOrEqual(requests);
      };
      await using manager = await CheckpointManager.open(store.freshUrl());
      let [url, step] = ['', 0];
      const state = () => ({ w: noise(2000, ++step) });
      await expectAtMost(19, 6, () => {
        url = store.freshUrl();
        return save(url, state());
      });
      await expectAtMost(32, 8, () => save(url, state(), { overwrite: true }));
      await expectAtMost(12, 4, () => restore(url));
      const saveStep = async (tree: object) => {
        await manager.save(++step, tree, { metrics: { loss: step } });
        await manager.wait();
      };
      await saveStep(state());
      await expectAtMost(30, 10, () => saveStep(state()));
      const withFrozen = () => saveStep({ ...state(), frozen: noise(50_000) });
      await withFrozen();
      await expectAtMost(36, 12, withFrozen);
      await expectAtMost(16, 5, () => manager.restore());
    },
  );

  test('diff fetches no file that two steps share', async () => {
    await using manager = await CheckpointManager.open(store.freshUrl());
    for (const step of [1, 2, 3]) await manager.save(step, { frozen: noise(4 * MiB), step });
    const proxy = await store.behindProxy();
    let fetched = 0;
    proxy.rule = ({ url, headers }) => {
      const range = /(\d+)-(\d+)/.exec(headers.range ?? headers['x-ms-range']);
      if (range && /\/d\/\w+\.\d/.test(decodeURIComponent(url))) fetched += range[2] - range[1];
    };
    const steps = [2, 3].map((step) => `${manager.path}/${step}`);
    const { stdout } = await startNode(['dist/lib/cli/main.js', 'diff', ...steps, '--json']).ended;
    expect(JSON.parse(stdout).differences).toMatchObject([{ path: 'step' }]);
    expect(fetched).toBeLessThan(MiB);
  });
});
