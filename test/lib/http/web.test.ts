import { cpSync, readFileSync, renameSync, rmSync, writeFileSync } from 'node:fs';
import { request as forward } from 'node:http';
import { join } from 'node:path';
import { gzipSync } from 'node:zlib';
import {
  CheckpointManager,
  convert,
  exportSafetensors,
  inspect,
  restore,
  restoreSlice,
  save,
  verify,
} from 'tensorkeep';
import { describe, expect, test } from 'vitest';
import { root, startNode } from '../../support/child.js';
import { expectFailure, expectSame, MiB, noise, randomTensor } from '../../support/data.js';
import { dataFilesIn, flipBit, scratch } from '../../support/files.js';
import { listen, pathOf, sendBytes, sendFile, serve, setEnv } from '../../support/web.js';

const fixtures = join(root, 'test/formats/fixtures');
const modelOf = (seed) => ({
  a: randomTensor('float32', [512, 1024], seed),
  b: randomTensor('bfloat16', [100, 100], seed + 1),
  c: randomTensor('int32', [512, 512], seed + 2),
});
const model = modelOf(1);

/** A directory with the file `m`, and its bytes. */
async function exported(tree = model) {
  const directory = scratch();
  await exportSafetensors(join(directory, 'm'), tree);
  return { directory, bytes: readFileSync(join(directory, 'm')) };
}

describe('a web server that lists nothing', () => {
  test.each([
    'model.safetensors',
    'sharded/model.safetensors.index.json',
    'flax.msgpack',
    'deflated.npz',
    'w.npy',
    'orbax-items/state',
    'orbax-items',
    'orbax-run/3/',
  ])('gives %s as the disk does', async (name) => {
    const site = await serve(fixtures);
    expectSame(await restore(`${site.url}/${name}`), await restore(join(fixtures, name)));
  });

  test.each([404, 403])('gives our checkpoints and steps, with %i for no file', async (absent) => {
    const directory = scratch();
    await save(join(directory, 'a b#ü'), { model, step: 3 });
    const manager = await CheckpointManager.open(join(directory, 'run'));
    await manager.save(5, model);
    await manager.close();
    const { url } = await serve(directory, { absent });
    const address = new URL(`${url}/${encodeURIComponent('a b#ü')}`);
    expectSame(await restore(address), { model, step: 3 });
    expectSame(await restore(`${url}/run/5`), model);
    await convert(`${url}/run/5`, join(directory, 'copy.safetensors'));
    expectSame(await restore(join(directory, 'copy.safetensors')), model);

    const [data] = dataFilesIn(join(directory, 'a b#ü'));
    flipBit(join(directory, 'a b#ü', data), 100);
    await expectFailure(verify(address), 'CORRUPT', /checksum/);
  });

  test.each(['metadata', '_config', 'config.json'])('gives an item called %s', async (item) => {
    const directory = scratch();
    const at = (name) => join(directory, 'step', name);
    cpSync(join(fixtures, 'orbax-items'), at(''), { recursive: true });
    renameSync(at('config'), at(item));
    const notes = readFileSync(at('_CHECKPOINT_METADATA'), 'utf8');
    writeFileSync(at('_CHECKPOINT_METADATA'), notes.replace('"config"', `"${item}"`));
    const { url } = await serve(directory);
    expectSame(await restore(`${url}/step`), await restore(at('')));

    renameSync(at(`${item}/metadata`), at(`${item}/process_0.json`));
    await expectFailure(restore(`${url}/step`), 'UNSUPPORTED', /only a listing would find/);
  });

  test('sends only what is selected', async () => {
    const site = await serve((await exported()).directory);
    expect((await inspect(`${site.url}/m`)).tensors).toHaveLength(3);
    expect(site.requests).toHaveLength(1);
    expectSame(await restore(`${site.url}/m`, { select: 'b' }), { b: model.b });
    const rows = await restoreSlice(`${site.url}/m`, 'a', [[300, 302]]);
    expectSame(rows.data, model.a.data.slice(300 * 1024, 302 * 1024));
    expect(site.bytesSent).toBeLessThan(MiB / 4);
  });

  test('is asked for several ranges at once', async () => {
    const { bytes } = await exported();
    let waiting = [];
    const site = await listen((request, response) => {
      const answer = () => sendBytes(request, response, bytes);
      if (site.requests.length === 1 || waiting === undefined) return answer();
      if (waiting.push(answer) < 4) return;
      for (const held of waiting) held();
      waiting = undefined;
    });
    expectSame(await restore(`${site.url}/m`), model);
  });

  test('has its absences and pages named for what they are', async () => {
    const directory = scratch();
    cpSync(join(fixtures, 'sharded'), directory, { recursive: true });
    rmSync(join(directory, 'model-00002-of-00002.safetensors'));
    const { url } = await serve(directory);
    await expectFailure(restore(`${url}/none`), 'NOT_FOUND', /answered 404/);
    await expectFailure(restore(`${url}/model.safetensors.index.json`), 'CORRUPT', /00002-of/);
    await expectFailure(() => save(`${url}/new`, model), 'UNSUPPORTED', /but reading/);

    const pages = await listen((_, response) =>
      response.writeHead(200, { 'content-type': 'text/html' }).end('<!doctype html><html></html>'),
    );
    await expectFailure(restore(`${pages.url}/m.safetensors`), 'CORRUPT', /web page/);
    await expectFailure(restore(`${pages.url}/models/`), 'UNSUPPORTED', /cannot list/);
    pages.server.close().closeAllConnections();
    await expectFailure(restore(`${pages.url}/m`), 'IO', /ECONNREFUSED/);
  });
});

describe('a server that misbehaves', () => {
  test('has its broken replies resumed where they broke off', async () => {
    const { directory, bytes } = await exported();
    const site = await serve(directory, { cutAfter: 100_000 });
    expectSame(await restore(`${site.url}/m`), model);
    expect(site.bytesSent).toBeLessThan(1.5 * bytes.length);
  });

  test('is asked again while it is busy, but not for ever', async () => {
    const { bytes } = await exported();
    let isBusy = () => site.requests.length % 5 === 1;
    const site = await listen((request, response) => {
      if (isBusy()) response.writeHead(503, { 'x-error-message': 'Maintenance' }).end();
      else sendBytes(request, response, bytes);
    });
    expectSame(await restore(`${site.url}/m`), model);
    isBusy = () => true;
    await expectFailure(restore(`${site.url}/m`), 'IO', /503 Service Unavailable: Maintenance/);
  });

  test.each([
    ['ignores ranges', (bytes, response) => response.end(bytes)],
    ['gives no length', (bytes, response) => response.write(bytes, () => response.end())],
    [
      'compresses unasked',
      (bytes, response) =>
        response.setHeader('content-encoding', 'gzip').end(gzipSync(bytes, { level: 0 })),
    ],
  ])('is read in one pass if it %s', async (_, send) => {
    const { bytes } = await exported();
    const site = await listen((_, response) => send(bytes, response));
    expectSame(await restore(`${site.url}/m`), model);
    expect(site.requests.length).toBeLessThanOrEqual(2);
  });

  test('that ignores ranges may have more files half read than there are connections', async () => {
    const directory = join(scratch(), 'm');
    const names = Array.from({ length: 40 }, (_, i) => i);
    const pair = (i) => [
      [`${i}.a`, noise(MiB / 8, i)],
      [`${i}.b`, new Uint8Array(MiB)],
    ];
    const tree = Object.fromEntries(names.flatMap(pair));
    await exportSafetensors(directory, tree, { maxShardBytes: MiB + MiB / 8 });
    const site = await listen((request, response) => {
      delete request.headers.range;
      sendFile(request, response, directory);
    });
    const index = `${site.url}/model.safetensors.index.json`;
    const restored = await restore(index, { select: '*.a' });
    expect(Object.keys(restored)).toHaveLength(40);
  });

  test.each(['etag', 'last-modified'])('cannot mix two versions, by its %s', async (header) => {
    const versions = [(await exported()).bytes, (await exported(modelOf(7))).bytes];
    const site = await listen((request, response) => {
      const version = Number(site.requests.length > 3);
      const headers = { [header]: new Date(version * 1000).toUTCString() };
      sendBytes(request, response, versions[version], { headers });
    });
    await expectFailure(restore(`${site.url}/m`), 'IO', /changed while it was being read/);
  });

  test('cannot pass off one range as another', async () => {
    const { bytes } = await exported();
    const site = await listen((_, response) =>
      sendBytes({ headers: { range: 'bytes=0-65535' } }, response, bytes),
    );
    await expectFailure(restore(`${site.url}/m`), 'IO', /another range/);
  });

  test.each([0, 1])(
    'holds up no abort by its silence after %i replies',
    async (replies) => {
      const { bytes } = await exported();
      const aborting = new AbortController();
      const site = await listen((request, response) => {
        if (site.requests.length > replies) aborting.abort();
        else sendBytes(request, response, bytes);
      });
      await expectFailure(
        restore(`${site.url}/m`, { signal: aborting.signal }),
        'ABORTED',
        /abort/,
      );
    },
    15_000,
  );
});

describe('credentials', () => {
  const headers = { authorization: 'Bearer dummy', 'x-key': 'dummy' };
  const hasAny = (request) => Object.keys(headers).some((name) => name in request.headers);

  test('go to their own origin, and to none that it redirects to', async () => {
    const { directory } = await exported();
    const other = await listen((_, response) =>
      response.writeHead(302, { location: `${site.url}/m` }).end(),
    );
    const site = await listen((request, response) => {
      const location = { '/first': '/second', '/second': `${other.url}/third` }[pathOf(request)];
      if (location) response.writeHead(hasAny(request) ? 307 : 401, { location }).end();
      else sendFile(request, response, directory);
    });
    expectSame(await restore(new Request(`${site.url}/first`, { headers })), model);
    expect(other.requests).toHaveLength(1);
    expect([...other.requests, ...site.requests].filter(hasAny).map(pathOf)).toEqual([
      '/first',
      '/second',
    ]);
    await expectFailure(restore(`${site.url}/first`), 'IO', /401.*headers/);
  });

  test('in a URL are sent, and never shown', async () => {
    const site = await serve(join(fixtures, 'sharded'));
    const at = (name) => `${site.url.replace('//', '//me:s%40cret@')}/${name}?key=secret`;
    const { path } = await inspect(at('model.safetensors.index.json'));
    expect(path).toBe(`${site.url}/model.safetensors.index.json`);
    for (const request of site.requests) {
      expect(request.headers.authorization).toBe(`Basic ${btoa('me:s@cret')}`);
      expect(request.url).toMatch(/\?key=secret$/);
    }
    const { message } = await expectFailure(restore(at('none')), 'NOT_FOUND', /404/);
    expect(message).not.toMatch(/cret/);
  });

  test('come from --header on the command line', async () => {
    const { directory } = await exported();
    const site = await listen((request, response) => {
      if (request.headers['x-key'] === 'a: b') sendFile(request, response, directory);
      else response.writeHead(401).end();
    });
    const copy = join(directory, 'copy');
    for (const [command, ...rest] of [['inspect'], ['convert', copy]]) {
      const args = [command, `${site.url}/m`, ...rest, '--header', 'X-Key: a: b'];
      expect(await startNode(['dist/lib/cli/main.js', ...args]).ended).toMatchObject({
        code: 0,
        stderr: '',
      });
    }
    expectSame(await restore(copy), model);
  });

  test('that expire are renewed from the first URL', async () => {
    const { bytes } = await exported();
    let signature = 0;
    const site = await listen((request, response) => {
      if (site.requests.length === 3) signature++;
      if (pathOf(request) === '/m') response.writeHead(302, { location: `/${signature}` }).end();
      else if (pathOf(request) === `/${signature}`) sendBytes(request, response, bytes);
      else response.writeHead(403).end();
    });
    expectSame(await restore(`${site.url}/m`), model);
  });
});

test('redirects that go round, or to a local file, are refused', async () => {
  const { url } = await listen((request, response) =>
    response.writeHead(302, { location: request.url === '/round' ? '/round' : 'file:///m' }).end(),
  );
  await expectFailure(restore(`${url}/round`), 'IO', /more than 20 times/);
  await expectFailure(restore(`${url}/local`), 'IO', /scheme file:/);
});

test('HTTP_PROXY is used, but for hosts in NO_PROXY', async () => {
  const site = await serve((await exported()).directory);
  const proxy = await listen((request, response) => {
    const { pathname } = new URL(request.url);
    forward(site.url + pathname, { headers: request.headers }, (reply) =>
      reply.pipe(response.writeHead(reply.statusCode, reply.headers)),
    ).end();
  });
  setEnv({ HTTP_PROXY: proxy.url });
  expectSame(await restore(`${site.url}/m`), model);
  expect(proxy.requests.splice(0)).toHaveLength(site.requests.length);
  setEnv({ NO_PROXY: '127.0.0.1' });
  expectSame(await restore(`${site.url}/m`), model);
  expect(proxy.requests).toEqual([]);
});

describe('bytes in memory', () => {
  test.each(['model.safetensors', 'flax.msgpack', 'deflated.npz', 'w.npy'])(
    'are read as %s is',
    async (name) => {
      const bytes = readFileSync(join(fixtures, name));
      expectSame(await restore(bytes), await restore(join(fixtures, name)));
    },
  );

  test('may be of any class, at any offset', async () => {
    const { bytes } = await exported();
    const shared = new Uint8Array(new SharedArrayBuffer(bytes.length + 3), 3);
    const resizable = new ArrayBuffer(bytes.length, { maxByteLength: bytes.length });
    for (const copy of [shared, new Uint8Array(resizable)]) copy.set(bytes);
    for (const source of [shared, resizable, new DataView(new Uint8Array(bytes).buffer)])
      expectSame(await restore(source), model);
  });

  test('may be transferred during the read, but not before', async () => {
    const { buffer } = new Uint8Array((await exported()).bytes);
    const restoring = restore(buffer);
    structuredClone(buffer, { transfer: [buffer] });
    expectSame(await restoring, model);
    await expectFailure(restore(buffer), 'INVALID_ARGUMENT', /detached/);
  });

  test('have no files beside them, and may be cut short', async () => {
    const index = readFileSync(join(fixtures, 'sharded/model.safetensors.index.json'));
    await expectFailure(restore(index), 'UNSUPPORTED', /weights are in other files/);
    await expectFailure(restore((await exported()).bytes.subarray(0, MiB)), 'CORRUPT', /cut short/);
    await expectFailure(restore(new Uint8Array(0)), 'CORRUPT', /empty/);
  });
});
