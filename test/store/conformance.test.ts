import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import {
  CheckpointManager,
  configureS3,
  exportSafetensors,
  latestN,
  restore,
  save,
  verify,
} from 'tensorkeep';
import { expect, test } from 'vitest';
import { outputOf } from '../support/child.js';
import { expectFailure, expectSame, MiB, noise } from '../support/data.js';
import { scratch } from '../support/files.js';
import { behaviours, withoutConditions } from './behaviours.js';
import { credentials } from './minio.js';
import { behindProxy, FILES, isMarker, isPart, useMinio } from './rig.js';

const minio = useMinio();
const isProbe = ({ method, size }) => method === 'PUT' && size === 'probe'.length;

/** Every kind of request, and each way in which a condition is used. */
async function expectAllToWork() {
  const [url, run, file] = [minio.freshUrl(), minio.freshUrl(), `${minio.freshUrl()}.safetensors`];
  const checkpoints = async () => {
    await save(url, 1);
    await expectFailure(save(url, 2), 'ALREADY_EXISTS', /already holds/);
    await save(url, { w: noise(11 * MiB) }, { overwrite: true });
    await verify(url);
    expect(await minio.filesIn(url)).toHaveLength(FILES);
  };
  const runs = async () => {
    for (const step of [1, 2]) {
      await using manager = await CheckpointManager.open(run, { keep: [latestN(1)] });
      await manager.save(step, { step, frozen: noise(5000) });
      await manager.wait();
      expectSame([manager.steps, await manager.restore()], [[step], { step, frozen: noise(5000) }]);
    }
  };
  const exports = async () => {
    for (const seed of [1, 2])
      await exportSafetensors(file, { w: noise(100, seed) }, { overwrite: true });
    expect((await restore(file)).w.data).toEqual(noise(100, 2));
  };
  await Promise.all([checkpoints(), runs(), exports()]);
}

test('the store itself serves all, and is tried out once, with five requests', async () => {
  const proxy = await behindProxy(minio);
  await expectAllToWork();
  expect(proxy.requests.filter(isProbe)).toHaveLength(4);
});

test('a connection that is closed after an unmet condition costs no try', async () => {
  await behindProxy(minio, { maxAttempts: 1 });
  await expectAllToWork();
});

test.each(Object.keys(behaviours))('an imitation of %s', async (name) => {
  const proxy = await behindProxy(minio);
  proxy.rule = behaviours[name]();
  await expectAllToWork();
});

test.each(Object.keys(withoutConditions))(
  'a store that %s conditions is read, but written only by a declared single writer',
  async (kind) => {
    const url = minio.freshUrl();
    await save(url, 1);
    const proxy = await behindProxy(minio);
    proxy.rule = withoutConditions[kind];
    const cause = new RegExp(`the store ${kind} conditional writes.*singleWriter: true`);
    await expectFailure(save(url, 2, { overwrite: true }), 'UNSUPPORTED', cause);
    await expectFailure(CheckpointManager.open(minio.freshUrl()), 'UNSUPPORTED', cause);
    expect([await restore(url), (await minio.filesIn(url)).length]).toEqual([1, FILES]);
    configureS3({ endpoint: proxy.endpoint, singleWriter: true });
    await expectAllToWork();
  },
);

test('throttling is ridden out past the number of tries, until its deadline', async () => {
  const proxy = await behindProxy(minio, { maxAttempts: 2, throttleMs: 60_000 });
  const [url, slowDown] = [minio.freshUrl(), { status: 503, code: 'SlowDown' }];
  let refusals = 4;
  proxy.rule = (request) => (isMarker(request) && refusals-- > 0 ? slowDown : undefined);
  await save(url, 1);
  expect(await restore(url)).toBe(1);

  configureS3({ endpoint: proxy.endpoint, maxAttempts: 2, throttleMs: 500 });
  proxy.rule = (request) => (isPart(request) ? slowDown : undefined);
  const failing = save(minio.freshUrl(), noise(6 * MiB));
  await expectFailure(failing, 'IO', /SlowDown.*throttling.*throttleMs/);
});

test('a clock that cannot be corrected is named, also by an answer with no body', async () => {
  const proxy = await behindProxy(minio);
  const headers = { date: new Date(Date.now() - 3_600_000).toUTCString() };
  proxy.rule = () => ({ status: 403, code: 'RequestTimeTooSkewed', headers });
  await expectFailure(save(minio.freshUrl(), 1), 'IO', /clock differs .* by 60 minutes/);
});

test('an expired token is named, and one that is renewed in the shared file is used', async () => {
  const proxy = await behindProxy(minio);
  const file = join(scratch(), 'credentials');
  const write = (token) =>
    writeFileSync(
      file,
      `[default]\naws_access_key_id=${credentials.accessKeyId}\naws_secret_access_key=${credentials.secretAccessKey}\n${token}`,
    );
  write('aws_session_token=dummy-token');
  const expired = { status: 400, code: 'ExpiredToken' };
  const env = {
    ...proxy.env,
    AWS_ACCESS_KEY_ID: '',
    AWS_SECRET_ACCESS_KEY: '',
    AWS_SHARED_CREDENTIALS_FILE: file,
  };
  const attempt = () =>
    outputOf(
      { url: minio.freshUrl() },
      "console.log(await save(url, 1).then(() => 'saved', (error) => error.message));",
      env,
    );
  proxy.rule = () => expired;
  expect(await attempt()).toMatch(/400 ExpiredToken.*the session token has expired/);
  // A tool empties the file before it writes the new keys, and takes its time.
  let isRenewing = false;
  proxy.rule = ({ headers }) => {
    if (!headers['x-amz-security-token']) return undefined;
    if (!isRenewing) {
      writeFileSync(file, '');
      setTimeout(() => write(''), 200);
    }
    isRenewing = true;
    return expired;
  };
  expect(await attempt()).toBe('saved');
});
