// What is particular to S3's protocol, and the transport as a store meets it.
import * as sdk from '@aws-sdk/client-s3';
import {
  CheckpointManager,
  configureS3,
  exportSafetensors,
  latestN,
  openCheckpoint,
  restore,
  save,
} from 'tensorkeep';
import { expect, test } from 'vitest';
import { outputOf } from '../support/child.js';
import { expectFailure, expectSame, MiB, noise } from '../support/data.js';
import { listen, setEnv } from '../support/web.js';
import { behindProxy, isPart, useMinio } from './rig.js';
import { isSeaweedFs } from './servers.js';

const minio = useMinio();
const frozen = noise(17 * MiB);

test('a store without UploadPartCopy copies whole objects', async () => {
  const proxy = await behindProxy(minio, { singleWriter: true });
  const isCopy = ({ headers }) => 'x-amz-copy-source' in headers;
  proxy.rule = (request) =>
    isCopy(request) && isPart(request) ? { status: 400, code: 'NotImplemented' } : undefined;
  const [run, file] = [minio.freshUrl(), `${minio.freshUrl()}.safetensors`];
  await using manager = await CheckpointManager.open(run);
  for (const step of [1, 2]) await manager.save(step, { frozen, step });
  await exportSafetensors(file, { frozen });
  expectSame(await manager.restore(2), { frozen, step: 2 });
  expectSame((await restore(file)).frozen.data, frozen);
  expect(proxy.requests.some((request) => isCopy(request) && !isPart(request))).toBe(true);
  expect(await minio.uploadsIn(run)).toEqual([]);
});

test('a store that ignores the conditions of an upload commits no large file by one', async () => {
  const proxy = await behindProxy(minio);
  proxy.rule = ({ method, headers: { 'if-match': _etag, 'if-none-match': _none, ...passWith } }) =>
    method === 'POST' ? { passWith } : undefined;
  const prefix = minio.freshUrl();
  const attempt = () => exportSafetensors(`${prefix}/m.safetensors`, { frozen });
  await expectFailure(attempt, 'UNSUPPORTED', /ignores conditional copies.*singleWriter/);
  configureS3({ endpoint: proxy.endpoint, singleWriter: true });
  await attempt();
  expect(await minio.filesIn(prefix)).toEqual(['m.safetensors']);
});

async function versionedBucket(Bucket) {
  await minio.client.send(new sdk.CreateBucketCommand({ Bucket }));
  const VersioningConfiguration = { Status: 'Enabled' };
  await minio.client.send(new sdk.PutBucketVersioningCommand({ Bucket, VersioningConfiguration }));
  return Bucket;
}

test.skipIf(isSeaweedFs)('the versions of a bucket undo an overwrite', async () => {
  const Bucket = await versionedBucket('overwritten');
  const versions = async () => {
    const page = await minio.client.send(new sdk.ListObjectVersionsCommand({ Bucket }));
    return [...page.Versions, ...(page.DeleteMarkers ?? [])];
  };
  const url = `s3://${Bucket}/a`;
  await save(url, { w: noise(5000, 1) });
  const before = new Set((await versions()).map(({ VersionId }) => VersionId));
  await save(url, { w: noise(5000, 2) }, { overwrite: true });
  for (const { Key, VersionId } of await versions()) {
    if (!before.has(VersionId))
      await minio.client.send(new sdk.DeleteObjectCommand({ Bucket, Key, VersionId }));
  }
  expectSame(await restore(url), { w: noise(5000, 1) });
});

test.skipIf(isSeaweedFs)('pruning frees a versioned bucket, unless that is forbidden', async () => {
  const Bucket = await versionedBucket('versioned');
  const versionsLeftOfPruned = async (run) => {
    const url = `s3://${Bucket}/${run}`;
    await using manager = await CheckpointManager.open(url, { keep: [latestN(1)] });
    for (const step of [1, 2]) await manager.save(step, noise(5000, step));
    await manager.wait();
    expectSame([manager.steps, await manager.restore()], [[2], noise(5000, 2)]);
    const listing = new sdk.ListObjectVersionsCommand({ Bucket, Prefix: `${run}/1/` });
    const { Versions = [], DeleteMarkers = [] } = await minio.client.send(listing);
    return Versions.length + DeleteMarkers.length;
  };
  expect(await versionsLeftOfPruned('a')).toBe(0);
  const proxy = await behindProxy(minio);
  proxy.rule = ({ url }) => (url.includes('versionId=') ? 403 : undefined);
  expect(await versionsLeftOfPruned('b')).toBeGreaterThan(0);
});

test('a handle reads again once the store is back', async () => {
  const proxy = await behindProxy(minio, { maxAttempts: 2 });
  const url = minio.freshUrl();
  await save(url, { a: noise(MiB) });
  await using handle = await openCheckpoint(url);
  proxy.rule = () => 500;
  await expectFailure(handle.read('a'), 'IO', /answered 500/);
  proxy.rule = () => undefined;
  expectSame((await handle.read('a')).data, noise(MiB));
});

test('a signal ends the wait of a throttled request', async () => {
  const proxy = await behindProxy(minio, { throttleMs: 86_400_000 });
  const [url, state] = [minio.freshUrl(), noise(6 * MiB)];
  const expectAborted = async (isThrottled, work) => {
    const aborting = new AbortController();
    proxy.rule = (request) => {
      if (!isThrottled(request)) return undefined;
      setTimeout(() => aborting.abort(), 50);
      return { status: 503, code: 'SlowDown', headers: { 'retry-after': '3600' } };
    };
    await expectFailure(work({ signal: aborting.signal }), 'ABORTED', /aborted/);
    proxy.rule = () => undefined;
  };
  await expectAborted(isPart, (options) => save(url, state, options));
  expect([await minio.filesIn(url), await minio.uploadsIn(url)]).toEqual([[], []]);
  await save(url, state);
  for (const pattern of [/\/d\/\w+\.\d+$/, /./]) {
    await expectAborted(
      (request) => pattern.test(request.url),
      (options) => restore(url, options),
    );
  }
});

test('a name that is not found for a moment is looked up again', async () => {
  const url = minio.freshUrl();
  await outputOf(
    { url, endpoint: minio.endpoint.replace('127.0.0.1', 'localhost') },
    `configureS3({ endpoint });
    await save(url, 1);`,
    {
      NODE_OPTIONS: `--import=data:text/javascript,${encodeURIComponent(`
        import dns from 'node:dns';
        const { lookup } = dns;
        let count = 0;
        dns.lookup = (_, options, done) => ++count > 2 ? lookup('127.0.0.1', options, done)
          : process.nextTick(done, Object.assign(new Error('not found'), { code: 'ENOTFOUND' }));`)}`,
    },
  );
  expect(await restore(url)).toBe(1);
});

test('HTTPS_PROXY is asked for a tunnel to the store', async () => {
  const proxy = await listen((_, response) => response.writeHead(405).end());
  proxy.server.on('connect', (request, socket) => {
    proxy.requests.push(request);
    socket.end('HTTP/1.1 407 No\r\n\r\n');
  });
  setEnv({ HTTPS_PROXY: proxy.url });
  configureS3({ endpoint: minio.endpoint.replace('http', 'https') });
  await expectFailure(restore(minio.freshUrl()), 'IO', /the proxy answered 407/);
  expect(`http://${proxy.requests[0].url}`).toBe(minio.endpoint);
});

test('more connections carry more requests at once', async () => {
  const proxy = await behindProxy(minio, { maxConnections: 24 });
  const [url, state] = [minio.freshUrl(), Array.from({ length: 30 }, (_, i) => noise(MiB, i))];
  await save(url, state);
  const held = [];
  proxy.rule = ({ method, url }) =>
    method === 'GET' && /\/d\/\w+\.\d+$/.test(url) && held.length < 24
      ? new Promise((resolve) => held.push(resolve) === 24 && held.forEach((go) => void go()))
      : undefined;
  expectSame(await restore(url), state);
  expect([held.length, proxy.mostOpen]).toEqual([24, 24]);
});

test('a range whose answer leaves out the size is not taken for the whole object', async () => {
  const proxy = await behindProxy(minio);
  const url = `${minio.freshUrl()}.safetensors`;
  await exportSafetensors(url, { w: noise(MiB) });
  proxy.rule = ({ headers: { range } }) =>
    range && { headers: { 'content-range': `${range.replace('=', ' ')}/*` } };
  await expectFailure(restore(url), 'UNSUPPORTED', /does not give the object's size/);
});
