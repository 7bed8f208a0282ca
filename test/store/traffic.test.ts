// What goes over the wire. Rates are for bench/s3.ts.
import { bestN, CheckpointManager, configure, latestN, restore, save, verify } from 'tensorkeep';
import { expect, onTestFinished, test } from 'vitest';
import { expectSame, MiB, noise } from '../support/data.js';
import { freshPath } from '../support/files.js';
import { behindProxy, isPart, useMinio } from './rig.js';

const minio = useMinio();
const frozen = Array.from({ length: 19 }, (_, i) => noise(2 * MiB, 100 + i));
const stateAt = (step) => ({ frozen, head: noise(2 * MiB, step) });
const takeBytesSent = (proxy) => proxy.requests.splice(0).reduce((sum, { size }) => sum + size, 0);

/** The bytes of data files that have been asked for since the last call. */
function takeBytesFetched(proxy) {
  const isData = ({ method, url }) => method === 'GET' && /\/d\/\w+\.\d+(\?|$)/.test(url);
  return proxy.requests
    .splice(0)
    .filter(isData)
    .map(({ headers }) => /(\d+)-(\d+)/.exec(headers.range))
    .reduce((sum, [, first, last]) => sum + (last - first + 1), 0);
}

test('frozen weights are fetched neither after a restart nor for a swap', async () => {
  const proxy = await behindProxy(minio);
  const url = minio.freshUrl();
  await using server = await CheckpointManager.open(url, { readOnly: true, waitForRun: true });
  const swaps = server.follow({ pollMs: 10 });
  const fetched = [];
  for (const step of [1, 2]) {
    await using trainer = await CheckpointManager.open(url);
    await trainer.save(step, stateAt(step));
    expect(takeBytesFetched(proxy)).toBeLessThan(MiB / 2); // Opening a file fetches its start.
    using weights = (await swaps.next()).value;
    fetched.push(takeBytesFetched(proxy));
    expectSame(
      weights.state.frozen.map((leaf) => leaf.slice()),
      frozen,
    );
    expectSame(weights.state.head.slice(), stateAt(step).head);
  }
  expect(fetched[1] / fetched[0]).toBeLessThan(0.07);
});

test.each([
  ['a run on a store', (url) => [url, {}]],
  ['a mirror', (url) => [freshPath(), { mirror: url }]],
])('%s is sent frozen weights once, also across a restart', async (_, place) => {
  const proxy = await behindProxy(minio);
  const url = minio.freshUrl();
  const [path, options] = place(url);
  const sent = [];
  for (const steps of [[1, 2, 3], [4]]) {
    await using manager = await CheckpointManager.open(path, { ...options, keep: [latestN(1)] });
    for (const step of steps) {
      await manager.save(step, stateAt(step));
      await manager.wait();
      sent.push(takeBytesSent(proxy));
    }
  }
  for (const bytes of sent.slice(1)) expect(bytes / sent[0]).toBeLessThan(0.07);
  const files = await minio.filesIn(url);
  expect(files.filter((name) => !name.startsWith('4/'))).toEqual([
    ...(options.mirror ? ['.tensorkeep-history'] : []),
    '.tensorkeep-writer',
  ]);
  const step = await minio.download(`${url}/4`, freshPath());
  await verify(step);
  expectSame(await restore(step), stateAt(4));
});

test('a data file that someone has replaced or removed is not handed down', async () => {
  await using manager = await CheckpointManager.open(minio.freshUrl());
  await manager.save(1, stateAt(1));
  const [first, second] = (await minio.filesIn(`${manager.path}/1`)).filter((name) =>
    /\/d\/.*\.\d+$/.test(name),
  );
  const url = `${manager.path}/1/${first}`;
  await minio.write(url, (await minio.read(url)).fill(1, 100, 200));
  await minio.remove(`${manager.path}/1/${second}`);
  await manager.save(2, stateAt(2));
  expectSame(await manager.restore(2), stateAt(2));
});

test('one compute thread keeps sixteen requests in flight', async () => {
  configure({ threads: 1 });
  onTestFinished(() => configure({ threads: 2 }));
  const proxy = await behindProxy(minio);
  const holdSixteen = (isData) => {
    const held = [];
    proxy.rule = (request) =>
      isData(request) && held.length < 16
        ? new Promise((resolve) => held.push(resolve) === 16 && held.forEach((go) => void go()))
        : undefined;
    return held;
  };
  const [url, state] = [minio.freshUrl(), Array.from({ length: 17 }, (_, i) => noise(16 * MiB, i))];
  const parts = holdSixteen(isPart);
  await save(url, state);
  const reads = holdSixteen(({ method, url }) => method === 'GET' && /\/d\/\w+\.\d+$/.test(url));
  const restored = await restore(url);
  expect([parts.length, reads.length]).toEqual([16, 16]);
  expect(restored.every((leaf, i) => Buffer.compare(leaf, state[i]) === 0)).toBe(true);
});

test('a run opens without a request for each step, and shows what has happened to each', async () => {
  const url = minio.freshUrl();
  const best = { metric: 'loss', mode: 'min' } as const;
  const first = await CheckpointManager.open(url);
  for (let step = 0; step < 20; step++)
    first.save(step, { step }, { metrics: { loss: Math.abs(step - 5) } });
  await first.close();
  const proxy = await behindProxy(minio);
  const open = async (options: object) => {
    proxy.requests.length = 0;
    const manager = await CheckpointManager.open(url, { best, ...options });
    const asked = proxy.requests.flatMap(
      (request) => /checkpoint\/(\d+)\//.exec(decodeURIComponent(request.url))?.[1] ?? [],
    );
    return [manager, [...new Set(asked)].sort()] as const;
  };
  const [reader, none] = await open({ readOnly: true });
  expect([none, proxy.requests.length]).toEqual([[], 3]);
  expect(reader.steps.map((step) => reader.info(step).metrics)).toEqual(
    first.steps.map((step) => first.info(step).metrics),
  );
  expect([reader.bestStep, reader.info(7).items]).toEqual([5, ['default']]);

  await reader.addMetrics(3, { score: 1 });
  await minio.write(`${url}/5/metrics/metrics`, '{"loss": 9}');
  await minio.remove(`${url}/6/default/manifest.ocdbt`);
  const [writer, changed] = await open({ keep: [bestN(1, best)] });
  expect([changed, writer.bestStep, writer.metrics(3)]).toEqual([
    ['3', '5', '6'],
    4,
    { loss: 2, score: 1 },
  ]);
  expect(writer.steps.filter((step) => writer.info(step).damage)).toEqual([5, 6]);
  await writer.close();
});
