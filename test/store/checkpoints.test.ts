import { cpSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import {
  CheckpointManager,
  configureS3,
  convert,
  exportSafetensors,
  inspect,
  restore,
  restoreSlice,
  save,
  tensor,
  verify,
} from 'tensorkeep';
import { describe, expect, test } from 'vitest';
import { describe as digest, python } from '../orbax/python.js';
import { outputOf, root } from '../support/child.js';
import { expectFailure, expectSame, MiB, noise, weights } from '../support/data.js';
import { filesIn, freshPath } from '../support/files.js';
import { behindProxy, FILES, isMarker, isPart, shapeOf, useMinio } from './rig.js';
import { isSeaweedFs } from './servers.js';

const minio = useMinio();
const large = { w: tensor(noise(40 * MiB), { shape: [40, MiB] }), b: weights(1000), step: 7 };

async function upload(directory, url) {
  for (const name of filesIn(directory))
    await minio.write(`${url}/${name}`, readFileSync(join(directory, name)));
}

describe('a checkpoint on a store', () => {
  test('goes up in parts, has the files that it has on a disk, and comes back in few ranges', async () => {
    const proxy = await behindProxy(minio);
    const [url, path] = [minio.freshUrl(), freshPath()];
    const [report] = await Promise.all([save(url, large), save(path, large)]);
    expect(report.path).toBe(url);
    expect(shapeOf(await minio.filesIn(url))).toEqual(shapeOf(filesIn(path)));
    expect(proxy.requests.filter(isPart).length).toBeGreaterThan(7);
    const last = proxy.requests.findLast(({ method }) => method === 'PUT' || method === 'POST');
    expect([isMarker(last), last.headers['if-none-match']]).toEqual([true, '*']);

    expectSame(await restore(url), large);
    expect((await verify(url)).storedBytes).toBe(report.storedBytes);
    const dataReads = () =>
      proxy.requests
        .splice(0)
        .filter(({ method, url }) => method === 'GET' && /\/d\/\w+\.\d/.test(url));
    dataReads();
    await inspect(url);
    expect(dataReads()).toEqual([]);
    expectSame((await restoreSlice(url, 'w', [[39, 40]])).data, large.w.data.subarray(39 * MiB));
    expect(dataReads()).toHaveLength(1);

    const many = Array.from({ length: 1000 }, (_, i) => noise(2000, i));
    await save(url, many, { overwrite: true });
    dataReads();
    expectSame(await restore(url), many);
    expect(dataReads().length).toBeLessThan(12);
  });

  test('is replaced only on request, in the order of the calls, and leaves nothing behind', async () => {
    const url = minio.freshUrl();
    await expectFailure(restore(url), 'NOT_FOUND', /no such directory/);
    await save(url, { step: 0, w: noise(5000) });
    const shape = shapeOf(await minio.filesIn(url));
    await expectFailure(save(url, 1), 'ALREADY_EXISTS', /overwrite: true/);
    await Promise.all(
      [1, 2, 3].map((step) => save(url, { step, w: noise(5000) }, { overwrite: true })),
    );
    expect([(await restore(url)).step, shapeOf(await minio.filesIn(url))]).toEqual([3, shape]);
  });

  test("never takes the place of someone else's objects", async () => {
    const [url, other] = [minio.freshUrl(), minio.freshUrl()];
    await minio.write(`${url}/d/notes.txt`, 'mine');
    await expectFailure(save(url, 1, { overwrite: true }), 'ALREADY_EXISTS', /not a checkpoint/);
    await expectFailure(save(`${url}/d/notes.txt`, 1), 'ALREADY_EXISTS', /is an object/);
    expect(await minio.filesIn(url)).toEqual(['d/notes.txt']);
    await save(other, 1);
    await minio.write(`${other}/notes.txt`, 'mine');
    await expectFailure(save(other, 2, { overwrite: true }), 'ALREADY_EXISTS', /"notes.txt"/);
  });

  test('may have been uploaded by another tool, and is checked like any other', async () => {
    const [url, path] = [minio.freshUrl(), freshPath()];
    await save(path, { w: noise(5000) });
    await minio.write(`${url}/`, '');
    await upload(path, url);
    expectSame(await restore(`${url}/`), { w: noise(5000) });
    for (const name of filesIn(path)) {
      const bytes = readFileSync(join(path, name));
      await minio.write(`${url}/${name}`, bytes.with(-2, bytes.at(-2) ^ 1));
      await expectFailure(verify(url), 'CORRUPT', name);
      await minio.remove(`${url}/${name}`);
      await expectFailure(verify(url), 'CORRUPT', name);
      await minio.write(`${url}/${name}`, bytes);
    }
    await save(url, 2, { overwrite: true });
    expect(await restore(url)).toBe(2);
  });

  test('may be in another format, and converts from one prefix to another', async () => {
    const [url, path] = [minio.freshUrl(), freshPath()];
    const tree = { a: tensor(noise(300_000, 1)), b: tensor(noise(300_000, 2)) };
    await exportSafetensors(path, tree, { maxShardBytes: 300_000 });
    await upload(path, `${url}/shards`);
    await convert(`${url}/shards`, `${url}/ours`);
    expectSame([await restore(`${url}/shards`), await restore(`${url}/ours`)], [tree, tree]);
    const shard = filesIn(path).find((name) => name.includes('00002-of'));
    expectSame(await restore(`${url}/shards/${shard}`), { b: tree.b });
    await expectFailure(restore(url), 'NOT_FOUND', /too high.*ours/);
  });

  test('keeps odd characters in its name as they are', async () => {
    const url = `${minio.freshUrl()}/a b+c%20#&<é>/d`;
    await save(url, { w: noise(2000) });
    await save(url, { w: noise(3000) }, { overwrite: true });
    expectSame(await restore(new URL(url.replace(/[%#]/g, encodeURIComponent))), {
      w: noise(3000),
    });
    expect(await minio.filesIn(url)).toHaveLength(FILES);
  });

  test('restores in Orbax once downloaded: a new one, a replaced one, and a run', async () => {
    const urls = [minio.freshUrl(), minio.freshUrl(), minio.freshUrl()];
    const tree = { w: large.w, b: tensor(large.b), step: 7 };
    await save(urls[1], { other: noise(100) });
    for (const url of urls.slice(0, 2)) await save(url, tree, { overwrite: true });
    await using manager = await CheckpointManager.open(urls[2]);
    for (const step of [1, 2]) await manager.save(step, { step }, { metrics: { loss: step } });
    const paths = await Promise.all(urls.map((url) => minio.download(url, freshPath())));
    const expected = { tree: { w: digest(tree.w), b: digest(tree.b), step: 7 } };
    expect(python('restore', { paths: paths.slice(0, 2) })).toEqual([expected, expected]);
    expect(python('read_run', { path: paths[2], options: {} })).toEqual({
      steps: [1, 2],
      best: 1,
      latest: { step: 2 },
    });
  });
});

describe('the process', () => {
  test('need never yield, holds little more than its budget, and ends by itself', async () => {
    const grownMiB = await outputOf(
      { url: minio.freshUrl() },
      `
      configure({ memoryBudget: 32 * MiB });
      const state = noise(200 * MiB);
      for (const commit of [save(url, state.subarray(0, 20 * MiB))]) while (commit.state === 'pending') Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 10);
      const before = process.resourceUsage().maxRSS;
      save(url, state, { overwrite: true }).then(() => console.log((process.resourceUsage().maxRSS - before) / 1024));`,
    );
    expect(Number.parseFloat(grownMiB)).toBeLessThan(64);
  });

  test('takes its parts from the budget, and gives them back however a save ends', async () => {
    await outputOf(
      { url: minio.freshUrl() },
      `
      configure({ memoryBudget: 16 * MiB });
      const controller = new AbortController();
      const state = noise(33 * MiB);
      const ends = await Promise.allSettled([
        save(url + 1, state, { signal: controller.signal, onProgress: () => controller.abort() }),
        save(url + 2, state),
        save(url + 3, state.subarray(0, 6 * MiB)),
      ]);
      assert.deepEqual(ends.map(({ reason }) => reason?.code), ['ABORTED', undefined, undefined]);
      assert.equal(memoryStats().used, 0);
      assert.deepEqual(await restore(url + 2), state);

      configure({ memoryBudget: 64 * MiB });
      await save(url + 4, state.subarray(0, MiB));
      assert.ok(memoryStats().peak >= 6 * MiB);`,
    );
  });

  test('needs the SDK only to find credentials, and says how to get it', async () => {
    const alone = freshPath();
    const needed = ['aws4', '@rgrove'].map((name) => `node_modules/${name}`);
    for (const name of ['dist', 'package.json', 'build/Release/tensorkeep.node', ...needed])
      cpSync(join(root, name), join(alone, name), { recursive: true });
    await outputOf(
      { alone, url: minio.freshUrl() },
      `
      const bare = await import(alone + '/dist/lib/index.js');
      await bare.save(url, 1);
      assert.equal(await bare.restore(url), 1);
      process.env.AWS_ACCESS_KEY_ID = '';
      bare.configureS3();
      await assert.rejects(bare.restore(url), { code: 'UNSUPPORTED', message: /npm install @aws-sdk/ });`,
    );
  });

  test('goes on saving when the thread whose worker serves it is terminated', async () => {
    await outputOf(
      { url: minio.freshUrl() },
      `
      const other = startWorker(\`
        await save(workerData, 1);
        parentPort.postMessage('serving');
        for (;;) await save(workerData, 2, { overwrite: true });\`, url + '-other');
      await once(other, 'message');
      const state = noise(30 * MiB);
      await save(url, state, { onProgress: ({ bytes }) => bytes > 8 * MiB && other.terminate() });
      assert.deepEqual(await restore(url), state);
      assert.ok([1, 2].includes(await restore(url + '-other')));`,
    );
  });
});

test.each([
  ['s3://', /s3:\/\/bucket\/prefix/],
  ['s3://key:hunter2@bucket/a', /no credentials/],
  ['s3://bucket/a?secret=hunter2', /no credentials/],
  ['s3://bucket/a/../b', /no part that is empty/],
  ['s3://bucket/a//b', /no part that is empty/],
  ['s3://bucket/a\n', /control characters/],
])('the URL %j is refused without being repeated', async (url, message) => {
  const error = await expectFailure(() => save(url, 1), 'INVALID_ARGUMENT', message);
  expect(error.message).not.toContain('hunter2');
});

test.each([
  [{ credentials: 'key:hunter2' }],
  [{ credentials: { accessKeyId: 'hunter2' } }],
  [{ endpoint: 'http://key:hunter2@127.0.0.1' }],
  [{ secretAccessKey: 'hunter2' }],
  ['hunter2'],
])('the settings %j are refused without being repeated', async (options) => {
  const error = await expectFailure(() => configureS3(options), 'INVALID_ARGUMENT', /configureS3/);
  expect(error.message).not.toContain('hunter2');
});

// SeaweedFS makes the bucket.
test.skipIf(isSeaweedFs)(
  'a bucket that does not exist is named as such, and is no fresh start',
  async () => {
    await expectFailure(save('s3://absent/a', 1), 'NOT_FOUND', /NoSuchBucket/);
    await expectFailure(CheckpointManager.open('s3://absent/a'), 'NOT_FOUND', /create the bucket/);
  },
);
