import { inspect as show } from 'node:util';
import { CheckpointManager, configureS3, latestN, restore, save } from 'tensorkeep';
import { describe, expect, test } from 'vitest';
import { runScript, startScript } from '../support/child.js';
import { expectFailure, expectSame, MiB, noise } from '../support/data.js';
import { freshPath } from '../support/files.js';
import { credentials } from './minio.js';
import { behindProxy, FILES, isMarker, isPart, useMinio } from './rig.js';

const minio = useMinio();
const state = { w: noise(6 * MiB) };

/** Gives each distinct request these fates, one after the other, and then lets it pass. */
function firstTries(...fates) {
  const tries = new Map();
  return ({ method, url, headers }) => {
    const key = `${method} ${url} ${headers.range}`;
    tries.set(key, (tries.get(key) ?? -1) + 1);
    return fates[tries.get(key)];
  };
}

async function expectNothingAt(url) {
  expect([await minio.filesIn(url), await minio.uploadsIn(url)]).toEqual([[], []]);
}

describe('a store that falters', () => {
  test('at each request, in one way or another, still gets a commit and gives it back', async () => {
    const proxy = await behindProxy(minio);
    const rules = new Map();
    proxy.rule = (request) => rules.get(/test-\d+/.exec(request.url)[0])(request);
    // Side by side, since they mostly pause before trying again.
    const sagas = [[429, 503], ['lost'], ['cut'], ['reset']].map(async (fates) => {
      const url = minio.freshUrl();
      const falter = () => rules.set(/test-\d+/.exec(url)[0], firstTries(...fates));
      falter();
      await save(url, state);
      falter();
      expectSame(await restore(url), state);
      const found = [(await minio.filesIn(url)).length, await minio.uploadsIn(url)];
      expect(found, String(fates)).toEqual([FILES, []]);
    });
    await Promise.all(sagas);
  });

  test('is sent a part again that was garbled on the way', async () => {
    const proxy = await behindProxy(minio);
    const [url, garble] = [minio.freshUrl(), firstTries('garbled')];
    proxy.rule = (request) => (isPart(request) ? garble(request) : undefined);
    await save(url, state);
    expect(proxy.requests.filter(isPart)).toHaveLength(4);
    expectSame(await restore(url), state);
  });

  test("does not make a replacing save take its own lost marker for a rival's", async () => {
    const proxy = await behindProxy(minio);
    const [url, lose] = [minio.freshUrl(), firstTries('lost')];
    await save(url, 1);
    proxy.rule = (request) => (isMarker(request) ? lose(request) : undefined);
    await save(url, 2, { overwrite: true });
    expect([await restore(url), proxy.requests.filter(isMarker).length]).toEqual([2, 3]);
  });
});

describe('a store that refuses', () => {
  test('with 403 is asked once, is never read as empty, and has its secrets kept', async () => {
    const [url, run] = [minio.freshUrl(), minio.freshUrl()];
    const sessionToken = 'dummy-session-token';
    const proxy = await behindProxy(minio, { credentials: { ...credentials, sessionToken } });
    const message = Object.values({ ...credentials, sessionToken }).join(' ');
    proxy.rule = () => ({ status: 403, code: 'AccessDenied', message });
    for (const work of [
      () => save(url, state),
      () => restore(url),
      () => CheckpointManager.open(run),
      () => CheckpointManager.open(run, { readOnly: true }),
    ]) {
      const error = await expectFailure(work, 'IO', /answered 403.*check the credentials/);
      expect(show(error, { depth: 9 })).not.toContain('dummy');
      const asked = proxy.requests.splice(0).map(({ method, url }) => method + url);
      expect(asked).toEqual([...new Set(asked)].slice(0, 3));
    }
  });

  test('some reads of a run is not taken for damage, so no earlier step is restored', async () => {
    const proxy = await behindProxy(minio, { maxAttempts: 2 });
    await using manager = await CheckpointManager.open(minio.freshUrl());
    for (const step of [1, 2]) await manager.save(step, noise(2000, step));
    for (const pattern of [/2\/_CHECKPOINT_METADATA/, /2\/default\/d\//]) {
      proxy.rule = ({ method, url }) => (method === 'GET' && pattern.test(url) ? 503 : undefined);
      const resume = () =>
        manager.reload().then(() => manager.restore('latest', { fallback: true }));
      await expectFailure(resume, 'IO', /answered 503/);
    }
    proxy.rule = ({ url }) => (url.includes('list-type') ? { status: 404 } : undefined);
    await expectFailure(manager.reload(), 'IO', /answered 404/);
  });

  test('all outside a prefix, as a policy may, serves a checkpoint and a run at it', async () => {
    const proxy = await behindProxy(minio);
    proxy.rule = ({ url }) => (/\/checkpoint\//.test(decodeURIComponent(url)) ? undefined : 403);
    const url = minio.freshUrl();
    for (const step of [1, 2]) await save(url, { step }, { overwrite: true });
    expect(await restore(url)).toEqual({ step: 2 });
    await using manager = await CheckpointManager.open(minio.freshUrl(), { keep: [latestN(1)] });
    for (const step of [1, 2]) manager.save(step, step);
    expect([await manager.restore(), manager.steps]).toEqual([2, [2]]);
  });

  test('a part is left with nothing', async () => {
    const proxy = await behindProxy(minio, { maxAttempts: 3 });
    const url = minio.freshUrl();
    proxy.rule = (request) => (request.url.includes('partNumber=2') ? 500 : undefined);
    await expectFailure(save(url, state), 'IO', /answered 500.*the last of 3 tries/);
    await expectNothingAt(url);
  });

  test('the marker has no checkpoint, and takes the next', async () => {
    const proxy = await behindProxy(minio);
    const url = minio.freshUrl();
    proxy.rule = (request) => (isMarker(request) ? 403 : undefined);
    await expectFailure(save(url, 1), 'IO', /commit_success.txt/);
    await expectFailure(restore(url), 'NOT_FOUND', /no such/);
    proxy.rule = () => undefined;
    await save(url, 2);
    expect(await restore(await minio.download(url, freshPath()))).toBe(2);
  });
});

test('a store that stays silent gets few connections, a TIMEOUT and no commit', async () => {
  const proxy = await behindProxy(minio, { maxConnections: 2, timeoutMs: 100 });
  const urls = Array.from({ length: 4 }, () => minio.freshUrl());
  proxy.rule = () => 'silent';
  await Promise.all(
    urls.map((url) => expectFailure(save(url, state), 'TIMEOUT', /no progress for 100 ms/)),
  );
  expect(proxy.mostOpen).toBeLessThanOrEqual(2);

  configureS3({ endpoint: proxy.endpoint, timeoutMs: 1000, maxAttempts: 1 });
  proxy.rule = (request) => (isPart(request) ? 'silent' : undefined);
  await expectFailure(save(urls[0], state), 'TIMEOUT', /cannot write/);
  for (const url of urls) await expectNothingAt(url);
});

test('an aborted save takes its uploads with it', async () => {
  const proxy = await behindProxy(minio);
  const [url, controller] = [minio.freshUrl(), new AbortController()];
  proxy.rule = (request) => void (isPart(request) && controller.abort());
  await expectFailure(save(url, state, { signal: controller.signal }), 'ABORTED', /aborted/);
  await expectNothingAt(url);
});

test('of two saves that reach the marker together, one commits, or with overwrite both', async () => {
  const proxy = await behindProxy(minio);
  const url = minio.freshUrl();
  for (const overwrite of [false, true]) {
    const held = [];
    proxy.rule = (request) =>
      isMarker(request) && held.length < 2
        ? new Promise((resolve) => held.push(resolve) === 2 && held.forEach((go) => void go()))
        : undefined;
    const body = 'await save(url, { seed, w: noise(5000, seed) }, { overwrite });';
    const ends = await Promise.all(
      [1, 2].map((seed) => runScript({ url, seed, overwrite }, body, proxy.env)),
    );
    expect(ends.map(({ stderr }) => /ALREADY_EXISTS|$/.exec(stderr)[0]).sort()).toEqual([
      '',
      overwrite ? '' : 'ALREADY_EXISTS',
    ]);
    const { seed, w } = await restore(await minio.download(url, freshPath()));
    expectSame([ends[seed - 1].code, w], [0, noise(5000, seed)]);
    expect(await minio.filesIn(url)).toHaveLength(FILES);
  }
});

// test/native/commit/object_store_test.cc does the same at every request, on a simulated store.
test.each([
  ['a part', isPart, 'old'],
  ['the marker', isMarker, 'old'],
  [
    'a fixed name',
    ({ method, url }) => method === 'PUT' && url.includes('checkpoint/manifest'),
    'new',
  ],
])(
  'a process that is killed as it sends %s leaves a whole checkpoint',
  async (_, isLast, expected) => {
    const proxy = await behindProxy(minio, { leaseMs: 1000 });
    const url = minio.freshUrl();
    await save(url, { which: 'old' });
    const body = "await save(url, { which: 'new', w: noise(6 * MiB) }, { overwrite: true });";
    const { child, ended } = startScript({ url }, body, proxy.env);
    proxy.rule = (request) => (isLast(request) && child.kill('SIGKILL') ? 'reset' : undefined);
    expect((await ended).signal).toBe('SIGKILL');
    proxy.rule = () => undefined;
    expect((await restore(url)).which).toBe(expected);
    await save(url, 3, { overwrite: true });
    expect(await restore(await minio.download(url, freshPath()))).toBe(3);
  },
);

test('a missing region is named, with the way to set it', async () => {
  const body = 'await inspect(url).catch((error) => console.log(error.code, error.message));';
  const { stdout } = await runScript({ url: minio.freshUrl() }, body, { AWS_REGION: '' });
  expect(stdout).toMatch(/^INVALID_ARGUMENT .*set AWS_REGION/);
});
