// One suite for S3, Google Cloud Storage and Azure.

import {
  CheckpointManager,
  exportSafetensors,
  latestN,
  restore,
  restoreSlice,
  save,
  tensor,
  verify,
} from 'tensorkeep';
import { describe, expect, test } from 'vitest';
import { cli, json, startScript } from '../support/child.js';
import { expectFailure, expectSame, MiB, noise } from '../support/data.js';
import { filesIn, freshPath } from '../support/files.js';
import { fromEach, runRanks } from '../support/ranks.js';
import { takeOverFrozenWriter } from './frozen-writer.js';
import { FILES, shapeOf } from './rig.js';
import { isSeaweedFs } from './servers.js';
import { schemes, useStore } from './services.js';
import { openStore } from './verbs.js';

const isWrite = ({ method }) => method === 'PUT' || method === 'POST';
const isMarker = (request) =>
  isWrite(request) &&
  /(checkpoint|\/\d+)\/commit_success\.txt/.test(decodeURIComponent(request.url));
const isLarge = ({ size }) => size > MiB;
const stepsIn = (names) => [...new Set(names.flatMap((name) => /^\d+(?=\/)/.exec(name) ?? []))];

/** A rule for the proxy, under which the first requests that match meet these fates in turn. */
const inTurn = (matches, ...fates) =>
  Object.assign((request) => (matches(request) ? fates.shift() : undefined), { fates });

describe.each(schemes)('%s://', (scheme) => {
  const store = useStore(scheme);

  describe('keeps the promises of a store', () => {
    test('reads any range, and tells an empty object from none', async () => {
      const { put, get, head } = await openStore(store.freshUrl());
      const bytes = noise(1000);
      await put('full', bytes, { writer: 'me' });
      await put('empty', new Uint8Array());
      const { etag } = await head('full');
      expect(await head('full')).toMatchObject({ size: 1000, writer: 'me' });
      expect(await get('full', 10, 20)).toMatchObject({ etag, bytes: bytes.slice(10, 30) });
      expect(await get('full', 990, 20)).toMatchObject({ size: 1000, bytes: bytes.slice(990) });
      expect(await get('full', 1000, 20)).toMatchObject({ etag, size: 1000 });
      expect(await get('empty', 0, 20)).toMatchObject({ size: 0 });
      expect([await head('none'), await get('none', 0, 20)]).toEqual([undefined, undefined]);
    });

    test('writes, copies and deletes only on its condition', async () => {
      const { put, copy, head, get, remove } = await openStore(store.freshUrl());
      const [first, second, third] = [1, 2, 3].map((seed) => noise(100, seed));
      const rivals = await Promise.all([1, 2, 3].map(() => put('a', first, { ifEtag: '' })));
      expect(rivals.filter(Boolean)).toHaveLength(1);
      const { etag: stale } = await head('a');
      expect(await put('a', second, { ifEtag: stale, writer: 'old' })).toBe(true);
      expect(await put('a', third, { ifEtag: stale })).toBe(false);
      // MinIO takes any ETag for that of an absent object.
      if (scheme !== 's3') expect(await put('b', third, { ifEtag: stale })).toBe(false);

      expect(await copy('a', 100, 'b', { ifEtag: '' })).toBe(true);
      expect((await head('b')).writer ?? '').toBe('');
      await put('b', third);
      const { etag } = await head('b');
      expect(await copy('a', 100, 'b', { ifEtag: '' })).toBe(false);
      expect(await copy('a', 100, 'b', { ifEtag: stale })).toBe(false);
      expect(await copy('none', 100, 'b')).toBe(false);
      expect(await copy('a', 100, 'b', { ifEtag: etag, writer: 'new' })).toBe(true);
      expect([(await head('b')).writer, (await get('b', 0, 100)).bytes]).toEqual(['new', second]);

      // Not every store that speaks S3 takes a condition on a delete.
      if (scheme !== 's3') await remove('b', stale);
      await remove('b', (await head('b')).etag);
      await remove('b');
      expect(await head('b')).toBeUndefined();
    });

    test('lists names as they are, with the ETags of other answers', async () => {
      const { put, head, list } = await openStore(store.freshUrl());
      const odd = "a b+c%20#?&<é>'=;";
      const many = Array.from({ length: 25 }, (_, i) => `many/${10 + i}`);
      await Promise.all([odd, 'ab/c/d', ...many].map((name) => put(name, noise(3))));
      const names = async (...args) => (await list(...args)).map(({ name }) => name);
      expect(await names('', true)).toEqual([odd, 'ab/', 'many/']);
      expect(await names('a', false)).toEqual([odd, 'ab/c/d']);
      expect(await names('many/', true)).toEqual(many);
      expect(await names('none/', false)).toEqual([]);
      expect(await list('a ', false)).toMatchObject([{ size: 3, etag: (await head(odd)).etag }]);
    });

    test.each([1, 256 * 1024, 300_001])(
      'shows an upload whose last part has %i bytes only once it is finished',
      async (size) => {
        const { upload, head, get } = await openStore(store.freshUrl());
        const bytes = noise(5 * MiB + size);
        const finish = await upload('a', [bytes.subarray(0, 5 * MiB), bytes.subarray(5 * MiB)]);
        expect(await head('a')).toBeUndefined();
        expect(await finish()).toBe(true);
        await finish();
        expectSame((await get('a', 0, 6 * MiB)).bytes, bytes);
      },
    );
  });

  test('saves in parts the files that a disk gets, and replaces them only on request', async () => {
    const [url, path] = [store.freshUrl(), freshPath()];
    const state = { w: tensor(noise(12 * MiB), { shape: [12, MiB] }), step: 7 };
    await expectFailure(restore(url), 'NOT_FOUND', /no such directory/);
    const rivals = await Promise.allSettled([1, 2].map((step) => save(url, { step })));
    expect(rivals.map(({ reason }) => reason?.code)).toEqual([undefined, 'ALREADY_EXISTS']);
    await Promise.all([save(url, state, { overwrite: true }), save(path, state)]);
    expect(shapeOf(await store.filesIn(url))).toEqual(shapeOf(filesIn(path)));
    expectSame(await restore(url), state);
    expectSame((await restoreSlice(url, 'w', [[11, 12]])).data, state.w.data.subarray(11 * MiB));
  });

  test("lets a rival process's marker win, and removes its own data", async () => {
    const proxy = await store.behindProxy();
    const url = store.freshUrl();
    proxy.rule = async (request) => {
      if (!isMarker(request)) return;
      proxy.rule = () => undefined;
      await startScript(
        { url },
        "await save(url, { by: 'rival', w: noise(2000) }, { overwrite: true });",
      ).ended;
    };
    await expectFailure(save(url, { by: 'us', w: noise(2000) }), 'ALREADY_EXISTS', url);
    expect((await restore(url)).by).toBe('rival');
    await verify(url);
    expect((await store.filesIn(url)).filter((name) => name.startsWith('d/'))).toHaveLength(2);
  });

  test('exports a large file over another, which the store puts in place', async () => {
    const url = `${store.freshUrl()}/model.safetensors`;
    await exportSafetensors(url, { w: noise(100) });
    await exportSafetensors(url, { w: noise(17 * MiB) }, { overwrite: true });
    expectSame((await restore(url)).w.data, noise(17 * MiB));
    expect(await store.filesIn(url.replace(/\/[^/]+$/, ''))).toEqual(['model.safetensors']);
  });

  test('prunes and resumes a run, and sends its frozen weights once', async () => {
    const proxy = await store.behindProxy();
    const [url, options] = [store.freshUrl(), { keep: [latestN(2)] }];
    const stateAt = (step) => ({ step, frozen: noise(2 * MiB), hot: noise(2000, step) });
    for (const steps of [[1, 2, 3], [4]]) {
      await using manager = await CheckpointManager.open(url, options);
      expect((await manager.resume(stateAt(0))).step).toBe(steps[0] - 1 || undefined);
      proxy.requests.length = 0;
      for (const step of steps)
        await manager.save(step, stateAt(step), { metrics: { loss: step } });
    }
    expect(proxy.requests.filter(isLarge)).toEqual([]);
    expect(stepsIn(await store.filesIn(url))).toEqual(['3', '4']);
    expectSame(await restore(`${url}/4`), stateAt(4));

    const [listed, verified] = await Promise.all([json('ls', url), json('verify', url)]);
    expect(listed.steps.map(({ metrics }) => metrics.loss)).toEqual([3, 4]);
    expect(verified.checkpoints.map(({ status }) => status)).toEqual(['ok', 'ok']);
    expect(await cli('gc', url, '--keep-latest', '1', '--delete')).toMatchObject({ code: 0 });
    expect(stepsIn(await store.filesIn(url))).toEqual(['4']);
  });

  test('is a mirror from which another machine resumes', async () => {
    const options = { mirror: store.freshUrl(), keep: [latestN(1)] };
    const stateAt = (step) => ({ step, frozen: noise(5000) });
    for (const step of [1, 2]) {
      await using manager = await CheckpointManager.open(freshPath(), options);
      expectSame((await manager.resume(stateAt(0))).state, stateAt(step - 1));
      await manager.save(step, stateAt(step));
      await manager.mirrored(step);
    }
    expect(stepsIn(await store.filesIn(options.mirror))).toEqual(['2']);
  });

  test("hands a frozen writer's run to another, after which its marker commits nothing", async () => {
    const proxy = await store.behindProxy();
    const url = store.freshUrl();
    const script = `
      ${store.configure.name}({ leaseMs: 1000 });
      process.removeAllListeners('warning');
      const manager = await CheckpointManager.open(url);
      console.log(await manager.save(1, 'old').then(() => 'committed', (error) => error.code));
      await manager.close().catch(() => {});`;
    const { successor, printed } = await takeOverFrozenWriter(proxy, url, isMarker, () =>
      startScript({ url }, script),
    );
    expect(printed).toBe('ALREADY_EXISTS\n');
    expect(stepsIn(await store.filesIn(url))).toEqual([]);
    await successor.save(1, 'new');
    expect(await successor.restore(1)).toBe('new');
  });

  test('takes the shares of a cluster', async () => {
    const url = store.freshUrl();
    const body = `
      await save(url, { mine: cluster.perRank(noise(5000, rank + 1)) }, { cluster });
      const { mine } = await restore(url, { into: { mine: cluster.perRank(new Uint8Array(5000)) } });
      say(Buffer.from(mine.value).equals(noise(5000, rank + 1)));
      await cluster.close();`;
    expect(await runRanks(2, {}, { url }, body)).toEqual(fromEach(2, true));
    await verify(url);
  });

  test('rides out lost answers, broken connections and throttling', async () => {
    const proxy = await store.behindProxy();
    const [url, state] = [store.freshUrl(), { w: noise(6 * MiB) }];
    const rules = [
      inTurn(isLarge, 'reset', 'lost', 503),
      inTurn(isMarker, 429, 'lost'),
      inTurn(
        ({ method, headers }) =>
          method === 'GET' && /-\d{7}/.test(headers.range ?? headers['x-ms-range']),
        500,
        'cut',
      ),
    ];
    proxy.rule = (request) => rules.map((rule) => rule(request)).find(Boolean);
    await save(url, state);
    expectSame(await restore(url), state);
    expect(rules.flatMap(({ fates }) => fates)).toEqual([]);
    expect(await store.filesIn(url)).toHaveLength(FILES);
  });

  test('never stores bytes that were damaged on their way', async () => {
    const proxy = await store.behindProxy();
    for (const size of [2 * MiB, 6 * MiB]) {
      const [url, state] = [store.freshUrl(), { w: noise(size) }];
      proxy.rule = inTurn(
        (request) => isLarge(request) && !/bytes 0-/.test(request.headers['content-range']),
        'garbled',
      );
      if (scheme === 'gs' && size > 5 * MiB) {
        await expectFailure(save(url, state), 'IO', /damaged on its way/);
        expect(await store.filesIn(url)).toEqual([]);
      } else {
        await save(url, state);
        expectSame(await restore(url), state);
      }
      expect(proxy.rule.fates).toEqual([]);
    }
  });

  // SeaweedFS makes the bucket.
  test.skipIf(isSeaweedFs)(
    'takes neither a missing bucket nor a refusal for a fresh start',
    async () => {
      const absent = `${scheme}://absent/a`;
      await expectFailure(save(absent, 1), 'NOT_FOUND', /create the (bucket|container)/);
      await expectFailure(CheckpointManager.open(absent), 'NOT_FOUND', /create the/);
      (await store.behindProxy()).rule = () => 403;
      await expectFailure(restore(store.freshUrl()), 'IO', /403.*check the credentials/);
    },
  );
});
