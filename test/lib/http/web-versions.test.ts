// Web servers whose headers say too little, or something untrue. All on loopback.
import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { brotliCompressSync, gzipSync } from 'node:zlib';
import { convert, exportSafetensors, openCheckpoint, restore } from 'tensorkeep';
import { describe, expect, test, vi } from 'vitest';
import { expectFailure, expectSame, MiB, randomTensor } from '../../support/data.js';
import { freshPath } from '../../support/files.js';
import { listen, pathOf, sendBytes } from '../../support/web.js';

/** The versions have the same header and the same first tensor. */
const modelOf = (seed) => ({
  a: randomTensor('float32', [256, 256], 0),
  b: randomTensor('float32', [512, 512], seed),
  c: randomTensor('float32', [16, 16], seed),
});

async function bytesOf(seed) {
  const file = freshPath();
  await exportSafetensors(file, modelOf(seed));
  return readFileSync(file);
}

const CHANGED = /changed while it was being read/;

describe.each([
  ['no validator', () => ({})],
  ['a Last-Modified of this second', (now) => ({ 'last-modified': now, date: now })],
])('a server with %s', (_, headersAt) => {
  /** Its file is replaced after `count` requests. */
  async function replacedAfter(count) {
    const versions = [await bytesOf(1), await bytesOf(2)];
    const headers = headersAt(new Date().toUTCString());
    const site = await listen((request, response) =>
      sendBytes(request, response, versions[Number(site.requests.length > count)], { headers }),
    );
    return `${site.url}/m`;
  }

  test('gives one version, or an error', async () => {
    expectSame(await restore(await replacedAfter(1000)), modelOf(1));
    expectSame(await restore(await replacedAfter(1)), modelOf(2));
    await expectFailure(restore(await replacedAfter(4)), 'IO', CHANGED);
    await using handle = await openCheckpoint(await replacedAfter(3));
    await expectFailure(handle.read('b'), 'IO', CHANGED);
  });

  test.each([{}, { transform: (source) => source.map() }])(
    'commits no mixture',
    async (options) => {
      const to = freshPath();
      await expectFailure(convert(await replacedAfter(4), to, options), 'IO', CHANGED);
      expect(existsSync(to)).toBe(false);
    },
  );
});

describe('a handle to a server with no validator', () => {
  /** Serves `site.bytes`, once the promise that `site.hold` may give for the request has resolved. */
  async function serveVersions() {
    const site = await listen(async (request, response) => {
      await site.hold?.(Number(/\d+/.exec(request.headers.range)));
      sendBytes(request, response, site.bytes);
    });
    return Object.assign(site, { bytes: await bytesOf(1), next: await bytesOf(2) });
  }

  test('mixes no versions in a read that overlaps another', async () => {
    const site = await serveVersions();
    await using handle = await openCheckpoint(`${site.url}/m`);
    let release = () => {};
    const released = new Promise((resolve) => (release = resolve));
    site.hold = (start) => start > MiB && released;
    site.requests.length = 0;
    const reading = handle.rows('b', [0, 511]);
    await vi.waitUntil(() => site.requests.length === 2, 60_000);
    for (const row of [250, 251]) await handle.rows('b', [row]);
    site.bytes = site.next;
    release();
    await expectFailure(reading, 'IO', CHANGED);
    expectSame(await handle.read('b'), modelOf(2).b);
  });

  test('joins no cached bytes to those of another version', async () => {
    const site = await serveVersions();
    await using handle = await openCheckpoint(`${site.url}/m`);
    for (const row of [100, 101]) await handle.slice('b', [[row, row + 1]]);
    site.bytes = site.next;
    const { data } = await handle.slice('b', [[101, 102]]);
    expectSame(data, modelOf(2).b.data.slice(101 * 512, 102 * 512));
  });

  test('does not fetch the ranges of earlier reads again', async () => {
    const site = await serveVersions();
    await using handle = await openCheckpoint(`${site.url}/m`);
    for (let row = 0; row < 20; row++) await handle.rows('b', [20 * row]);
    site.requests.length = 0;
    expectSame(await handle.restore(), modelOf(1));
    expect(site.requests.length).toBeLessThan(20);
  });
});

test('a stream that begins again has to be of the same version', async () => {
  const versions = [await bytesOf(1), await bytesOf(2)];
  const site = await listen((_, response) => {
    const isLate = site.requests.length > 2;
    const cutAfter = isLate ? undefined : MiB / 2;
    sendBytes({ headers: {} }, response, versions[Number(isLate)], { cutAfter });
  });
  await expectFailure(restore(`${site.url}/m`), 'IO', CHANGED);
});

test.each([true, false])('small shards are of one export (ETags: %s)', async (hasTags) => {
  const folders = [freshPath(), freshPath()];
  for (const [seed, folder] of folders.entries()) {
    const w = (i) => randomTensor('float32', [64], 2 * seed + i);
    await exportSafetensors(folder, { a: w(0), b: w(1) }, { maxShardBytes: 256 });
  }
  let shardsSent = 0;
  const site = await listen((request, response) => {
    const isShard = request.url.includes('-of-');
    const version = Number(isShard && shardsSent++ > 0);
    const bytes = readFileSync(join(folders[version], pathOf(request)));
    sendBytes(request, response, bytes, { headers: hasTags ? { etag: `"${version}"` } : {} });
  });
  await expectFailure(restore(`${site.url}/model.safetensors.index.json`), 'IO', CHANGED);
});

describe('Content-Encoding', () => {
  const serveAs = (label, bytes) =>
    listen((request, response) =>
      sendBytes(request, response, bytes, { headers: { etag: '"1"', 'content-encoding': label } }),
    );

  test.each(['', 'aws-chunked', 'UTF-8', 'gzip'])(
    '%j on plain bytes keeps ranges',
    async (label) => {
      const site = await serveAs(label, await bytesOf(1));
      expectSame(await restore(`${site.url}/m`, { select: 'c' }), { c: modelOf(1).c });
      expect(site.bytesSent).toBeLessThan(MiB / 8);
    },
  );

  test.each([
    ['gzip,aws-chunked', gzipSync],
    ['X-GZIP', gzipSync],
    ['br, gzip', (bytes) => gzipSync(brotliCompressSync(bytes, { params: { 1: 0 } }))],
  ])('%j is undone', async (label, compress) => {
    const site = await serveAs(label, compress(await bytesOf(1)));
    expectSame(await restore(`${site.url}/m`), modelOf(1));
  });
});

test('a reply that loses only the end of its chunks is no sign of a change', async () => {
  const bytes = await bytesOf(1);
  let isCut = false;
  const site = await listen((request, response) => {
    const [first, last] = request.headers.range.match(/\d+/g).map(Number);
    if (first > last) return response.writeHead(416).end();
    if (first === 0 || isCut)
      return sendBytes(request, response, bytes, { headers: { etag: '"1"' } });
    isCut = true;
    response.writeHead(206, { 'content-range': `bytes ${first}-${last}/${bytes.length}` });
    response.write(bytes.subarray(first, last + 1), () => response.socket.end());
  });
  expectSame(await restore(`${site.url}/m`, { select: 'c' }), { c: modelOf(1).c });
});
