// The Hub's quota, its large listings, its failures, and a cache that holds a part of a repository.
// All on the loopback imitation of support/web.ts.
import { execFile } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, mkdirSync, readdirSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { convert, exportSafetensors, inspect, openCheckpoint, restore, save } from 'tensorkeep';
import { describe, expect, test } from 'vitest';
import { root } from '../../support/child.js';
import { expectFailure, expectSame, MiB, noise, randomTensor } from '../../support/data.js';
import { freshPath, scratch } from '../../support/files.js';
import { HUB_TOKEN, pathOf, setEnv, startHub } from '../../support/web.js';

const TINY = 'hf://acme/tiny';
const model = Object.fromEntries(
  ['a', 'b', 'c'].map((name, seed) => [name, randomTensor('float32', [512, 1024], seed)]),
);

/** A Hub with `model` in three shards, and further files by name. */
async function hubWith(files = {}, options = {}) {
  const [hub, folder] = [await startHub(options), freshPath()];
  await exportSafetensors(folder, model, { maxShardBytes: 2 * MiB });
  for (const [name, bytes] of Object.entries(files)) writeFileSync(join(folder, name), bytes);
  const commit = hub.push(folder);
  const shards = [...hub.blobs].filter(([, { length }]) => length > 2 * MiB);
  return { hub, commit, shards };
}

/** A Hub with one file, of which an iteration reads `first`, `large` and `last` one at a time. */
async function hubWithOneFile() {
  const [hub, folder] = [await startHub(), scratch()];
  const tree = { first: noise(MiB), large: new Uint8Array(33 * MiB), last: noise(16) };
  await exportSafetensors(join(folder, 'model.safetensors'), tree);
  hub.push(folder);
  return { hub, tree };
}

/** Makes the cache a path that cannot be written. */
function blockCache() {
  const file = freshPath();
  writeFileSync(file, '');
  setEnv({ HF_HUB_CACHE: file });
}

const requestsTo = (site, part) => site.requests.filter(({ url }) => url.includes(part));
const isPastHead = ({ headers }) => !headers.range.startsWith('bytes=0-');

describe('the quota', () => {
  test.each([
    [true, 1],
    [false, 2],
  ])('a shard is resolved at most twice (listed as in Xet: %s)', async (usesXet, each) => {
    const { hub } = await hubWith({}, { usesXet });
    expectSame(await restore(TINY), model);
    expect(requestsTo(hub, '-of-')).toHaveLength(3 * each);
    expect(requestsTo(hub, '/api/')).toHaveLength(2);
  });

  test('the same holds for the web URL of a file', async () => {
    const { hub } = await hubWith();
    const url = `${hub.url}/acme/tiny/resolve/main/model.safetensors.index.json`;
    const headers = { authorization: `Bearer ${HUB_TOKEN}` };
    expectSame(await restore(new Request(url, { headers })), model);
    expect(requestsTo(hub, '-of-')).toHaveLength(6);
  });

  test('a file that was only looked at is not asked for again', async () => {
    const { hub } = await hubWith({ 'tokenizer.json': ' '.repeat(200_000) });
    await restore(TINY);
    hub.requests.length = 0;
    expectSame(await restore(TINY), model);
    expect(hub.requests.map(pathOf)).toEqual(['/api/models/acme/tiny/revision/main']);
  });

  test('an abort through a handle ends the wait for it', async () => {
    const { hub } = await hubWith();
    await using handle = await openCheckpoint(TINY);
    const aborting = new AbortController();
    hub.intercept = (_, response) =>
      response.writeHead(429, { ratelimit: '"resolvers";r=0;t=250' }).end(() => aborting.abort());
    await expectFailure(handle.read('a', { signal: aborting.signal }), 'ABORTED', /abort/);
  });
});

describe('a repository of many pages', () => {
  test('is listed whole for its own model', async () => {
    await hubWith({}, { pageSize: 2 });
    expectSame(await restore(TINY), model);
  });

  test('is listed only where a path leads, and that serves offline', async () => {
    const [hub, folder] = [await startHub({ pageSize: 4 }), scratch()];
    for (let step = 0; step < 10; step++) await save(join(folder, `runs/${step}`), { step });
    await exportSafetensors(join(folder, 'runs/z.safetensors'), { w: noise(8) });
    hub.push(folder);
    for (const HF_HUB_OFFLINE of ['0', '1']) {
      setEnv({ HF_HUB_OFFLINE });
      expect(await restore(`${TINY}/runs/9`)).toEqual({ step: 9 });
      expect(Object.keys(await restore(`${TINY}/runs/z.safetensors`))).toEqual(['w']);
      await expectFailure(restore(`${TINY}/runs/10/x`), 'NOT_FOUND', /has no|does not hold/);
    }
    const listed = requestsTo(hub, '/tree/').map((one) =>
      pathOf(one).split('/').slice(7).join('/'),
    );
    expect(new Set(listed)).toEqual(new Set(['', 'runs', 'runs/9']));
    expect(existsSync(join(hub.cache, 'trees'))).toBe(false);
  });
});

describe('a read that fails', () => {
  test('keeps the shards that have arrived', async () => {
    const { hub, shards } = await hubWith();
    const isThere = ([hash]) => existsSync(join(hub.cache, 'blobs', hash));
    hub.cdn.intercept = (request, response) =>
      request.url.includes(shards[2][0]) &&
      isPastHead(request) &&
      expect
        .poll(() => shards.filter(isThere).length)
        .toBe(2)
        .finally(() => response.writeHead(400).end());
    await expectFailure(restore(TINY), 'IO', /400/);
    expect(readdirSync(join(hub.cache, 'blobs')).filter((name) => !hub.blobs.has(name))).toEqual(
      [],
    );
    Object.assign(hub.cdn, { intercept: undefined, bytesSent: 0 });
    expectSame(await restore(TINY), model);
    expect(hub.cdn.bytesSent).toBeLessThan(2.2 * MiB);
  });

  test('leaves a handle able to try again, and to check again', async () => {
    const { hub, shards } = await hubWith();
    await using handle = await openCheckpoint(TINY);
    hub.intercept = hub.cdn.intercept = (_, response) =>
      response.writeHead(403, { 'x-error-code': 'GatedRepo' }).end();
    await expectFailure(handle.restore(), 'IO', /gated/);
    hub.intercept = hub.cdn.intercept = undefined;
    shards[1][1][MiB] ^= 1;
    await handle.read('b');
    for (const _ of [1, 2]) await expectFailure(handle.restore(), 'CORRUPT', /arrived damaged/);
    shards[1][1][MiB] ^= 1;
    expectSame(await handle.restore(), model);
    hub.cdn.requests.length = 0;
    expectSame(await handle.restore(), model);
    expect(hub.cdn.requests).toEqual([]);
  });

  test('leaves a handle able to find another server', async () => {
    const { hub } = await hubWith({}, { usesXet: true });
    await using handle = await openCheckpoint(TINY);
    hub.requests.length = 0;
    hub.cdn.intercept = (_, response) => hub.requests.length === 0 && response.writeHead(503).end();
    await expectFailure(handle.read('a'), 'IO', /503/);
    expectSame(await handle.read('a'), model.a);
  });

  test.each([
    [401, { 'x-error-message': 'Invalid credentials in Authorization header' }, '', /Invalid cred/],
    [403, { 'x-error-code': 'GatedRepo', 'x-error-message': 'Awaiting review' }, '', /Awaiting/],
    [
      400,
      { 'content-type': 'application/json' },
      `{"error": "Bad ${HUB_TOKEN}"}`,
      /Bad \[secret]$/,
    ],
  ])("gives the Hub's own reason for a %i", async (status, headers, body, reason) => {
    const hub = await startHub();
    hub.intercept = (_, response) => response.writeHead(status, headers).end(body);
    await expectFailure(restore(TINY), 'IO', reason);
  });

  test('says that a bucket is no repository', async () => {
    await startHub();
    await expectFailure(restore('hf://buckets/acme/tiny/m.gguf'), 'UNSUPPORTED', /buckets/);
  });
});

describe('damage on the way', () => {
  test.each([
    ['checkpoint', {}],
    ['m.safetensors', {}],
    ['shards', { maxShardBytes: MiB }],
    ['selected.safetensors', { select: 'c' }],
    ['transformed.safetensors', { transform: (source) => source.map() }],
  ])('leaves the destination of convert as it was: %s', async (name, options) => {
    const { shards } = await hubWith();
    const [to, earlier] = [join(scratch(), name), { w: randomTensor('int8', [4]) }];
    await (name === 'checkpoint'
      ? save(to, earlier)
      : exportSafetensors(to, earlier, { maxShardBytes: options.maxShardBytes }));
    shards[2][1][MiB] ^= 1;
    await expectFailure(convert(TINY, to, { ...options, overwrite: true }), 'CORRUPT', /damaged/);
    expectSame(await restore(to), earlier);
  });

  test('is no reason for a conversion of a part to fetch the rest', async () => {
    const [hub, folder] = [await startHub(), scratch()];
    await exportSafetensors(join(folder, 'model.safetensors'), model);
    hub.push(folder);
    await convert(TINY, freshPath(), { select: 'b' });
    expect(hub.cdn.bytesSent).toBeLessThan(2.2 * MiB);
    expect(readdirSync(hub.cache, { recursive: true })).toEqual(['blobs']);
  });

  test('is noticed in a header that was read on opening', async () => {
    const [hub, folder] = [await startHub(), scratch()];
    const metadata = { note: 'x'.repeat(200_000) };
    await exportSafetensors(join(folder, 'model.safetensors'), model, { metadata });
    hub.push(folder);
    const [bytes] = hub.blobs.values();
    bytes[100_000] ^= 1;
    await using handle = await openCheckpoint(TINY);
    bytes[100_000] ^= 1;
    await expectFailure(handle.restore(), 'CORRUPT', /arrived damaged/);
  });

  test('is noticed by an iteration, though another has stopped meanwhile', async () => {
    const { hub } = await hubWithOneFile();
    const [bytes] = hub.blobs.values();
    await using handle = await openCheckpoint(TINY);
    const entries = handle.entries();
    await entries.next();
    for await (const _ of handle) break;
    bytes[20 * MiB] ^= 1;
    await entries.next();
    bytes[20 * MiB] ^= 1;
    await entries.next();
    await expectFailure(entries.next(), 'CORRUPT', /arrived damaged/);
  });

  test('is noticed where the cache cannot be written', async () => {
    const { shards } = await hubWith();
    blockCache();
    shards[0][1][MiB] ^= 1;
    await expectFailure(restore(TINY), 'CORRUPT', /arrived damaged/);
  });
});

describe('the cache', () => {
  test.each([
    [
      'a break',
      async (handle) => {
        for await (const _ of handle) break;
      },
    ],
    [
      'an abort',
      (handle) =>
        expectFailure(handle.restore({ signal: AbortSignal.abort() }), 'ABORTED', /abort/),
    ],
  ])('gets nothing from a read that comes after %s', async (_, stopEarly) => {
    const { hub } = await hubWithOneFile();
    await using handle = await openCheckpoint(TINY);
    await stopEarly(handle);
    for (const name of handle.keys()) await handle.read(name);
    const blobs = join(hub.cache, 'blobs');
    const sizes = existsSync(blobs)
      ? readdirSync(blobs).map((name) => statSync(join(blobs, name)).size)
      : [];
    expect(sizes.filter((size) => size > 2 * MiB)).toEqual([]);
  });

  test('serves a commit without a request', async () => {
    const { hub, commit } = await hubWith({ 'tokenizer.json': ' '.repeat(200_000) });
    await restore(TINY);
    hub.requests.length = 0;
    expectSame(await restore(`${TINY}@${commit}`), model);
    for (const name of ['trees', '.tensorkeep']) rmSync(join(hub.cache, name), { recursive: true });
    expectSame(await restore(`${TINY}@${commit}/model.safetensors.index.json`), model);
    expect(hub.requests).toEqual([]);

    hub.intercept = (_, response) => response.writeHead(501).end(); // A 501 is not retried.
    expectSame(await restore(`${TINY}@${commit}`), model);
    await expectFailure(restore(TINY), 'IO', /501/);
  });

  test('keeps what each read has learnt from a mirror that lists only names', async () => {
    const { hub } = await hubWith({ 'tokenizer.json': ' '.repeat(200_000) }, { listsBlobs: false });
    await restore(TINY);
    await restore(`${TINY}/model-00001-of-00003.safetensors`);
    setEnv({ HF_HUB_OFFLINE: '1' });
    hub.requests.length = 0;
    expectSame(await restore(TINY), model);
    expect(hub.requests).toEqual([]);
  });

  test('offline, does not pass for the whole of a folder', async () => {
    const files = { 'config.json': '{}', 'tokenizer.json': `{}${' '.repeat(200_000)}` };
    const { hub, shards } = await hubWith(files);
    await restore(TINY);
    setEnv({ HF_HUB_OFFLINE: '1' });
    expectSame(await restore(TINY), model);
    const converting = convert(TINY, freshPath(), { format: 'safetensors' });
    await expectFailure(converting, 'IO', /offline.*does not hold tokenizer.json/);
    rmSync(join(hub.cache, 'blobs', shards[0][0]));
    await expectFailure(restore(TINY), 'IO', /offline.*does not hold model-0000/);
  });

  test.each([
    ['model.safetensors', true],
    ['model.fp16.safetensors', false],
  ])('offline and with no listing, %s stands for its folder: %s', async (name, stands) => {
    const [hub, folder] = [await startHub(), scratch()];
    await exportSafetensors(join(folder, name), model);
    hub.push(folder);
    await restore(TINY);
    rmSync(join(hub.cache, 'trees'), { recursive: true });
    setEnv({ HF_HUB_OFFLINE: '1' });
    if (stands) expectSame(await restore(TINY), model);
    else await expectFailure(inspect(TINY), 'NOT_FOUND', /Give the path/);
  });

  test.each([
    ['folder', 'model.fp16.safetensors'],
    ['file', 'model.safetensors'],
  ])('offline and with no listing, goes by a note that a %s was read', async (as, name) => {
    const [hub, folder] = [await startHub(), scratch()];
    await exportSafetensors(join(folder, name), model);
    const commit = hub.push(folder);
    await restore(TINY);
    rmSync(join(hub.cache, 'trees'), { recursive: true });
    mkdirSync(join(hub.cache, '.tensorkeep', commit), { recursive: true });
    writeFileSync(join(hub.cache, '.tensorkeep', commit, `.read-as-${as}`), '');
    setEnv({ HF_HUB_OFFLINE: '1' });
    if (as === 'folder') expectSame(await restore(TINY), model);
    else await expectFailure(inspect(TINY), 'NOT_FOUND', /Give the path/);
  });

  test.each(['$PLACE/hf', `\${PLACE}/hf`])('lies where HF_HOME=%s says', async (HF_HOME) => {
    await hubWith();
    setEnv({ PLACE: scratch(), HF_HOME });
    await restore(TINY);
    expect(readdirSync(join(process.env.PLACE, 'hf/hub'))).toEqual(['models--acme--tiny']);
  });
});

describe('a cache that cannot hold the model', () => {
  test.skipIf(process.platform === 'win32')(
    'fails a whole read if it fills up on the way',
    async () => {
      await hubWith();
      const limited = ['-c', 'ulimit -f 1024; exec "$@"', 'sh', process.execPath];
      const verifying = promisify(execFile)(
        'sh',
        [...limited, 'dist/lib/cli/main.js', 'verify', TINY],
        { cwd: root },
      );
      const { code, stdout, stderr } = await verifying.catch((error) => error);
      expect(stdout + stderr).toMatch(/cannot be checked.*EFBIG/);
      expect(code).toBeGreaterThan(0);
    },
  );

  test('fails what is to be checked, if the temporary directory cannot either', async () => {
    await hubWithOneFile();
    const [part, most, TMPDIR] = [freshPath(), freshPath(), freshPath()];
    blockCache();
    setEnv({ TMPDIR, TEMP: TMPDIR });
    await expectFailure(restore(TINY), 'IO', /cannot be checked.*ENOENT/);
    await expectFailure(convert(TINY, most, { select: 'large' }), 'IO', /cannot be checked/);
    expect(existsSync(most)).toBe(false);
    await convert(TINY, part, { select: 'first' });
  });

  test('is a warning to a conversion of most of it', async () => {
    await hubWithOneFile();
    blockCache();
    const warning = once(process, 'warning');
    await convert(TINY, freshPath(), { select: 'large' });
    expect((await warning)[0].message).toMatch(/cannot be cached/);
  });

  test('is no reason to fetch bytes again after their check', async () => {
    const { hub, tree } = await hubWithOneFile();
    const [bytes] = hub.blobs.values();
    blockCache();
    await using handle = await openCheckpoint(TINY);
    for await (const [name, { data }] of handle) {
      if (name === 'large') bytes[bytes.length - 1] ^= 1;
      if (name === 'last') expect([...data]).toEqual([...tree.last]);
    }
  });

  test('leaves no name in the temporary directory, which a kill would leave for good', async () => {
    await hubWithOneFile();
    blockCache();
    const TMPDIR = scratch();
    setEnv({ TMPDIR, TEMP: TMPDIR });
    await using handle = await openCheckpoint(TINY);
    for await (const _ of handle) expect(readdirSync(TMPDIR)).toEqual([]);
  });
});
