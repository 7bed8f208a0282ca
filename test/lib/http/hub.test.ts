import {
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  utimesSync,
  writeFileSync,
} from 'node:fs';
import { join } from 'node:path';
import { exportSafetensors, inspect, restore, save } from 'tensorkeep';
import { expect, test } from 'vitest';
import { expectFailure, expectSame, MiB, randomTensor } from '../../support/data.js';
import { filesIn, scratch } from '../../support/files.js';
import { setEnv, startHub } from '../../support/web.js';

const modelOf = (seed) => ({
  a: randomTensor('float32', [512, 512], seed),
  b: randomTensor('float16', [64, 64], seed + 1),
});
const model = modelOf(1);

/** A model's folder. Its index is too long to come with the first request. */
async function folderOf(tree) {
  const folder = join(scratch(), 'model');
  await exportSafetensors(folder, tree, { maxShardBytes: MiB });
  writeFileSync(join(folder, 'model.safetensors.index.json'), ' '.repeat(200_000), { flag: 'a' });
  writeFileSync(join(folder, 'config.json'), '{"model_type": "tiny"}');
  return folder;
}

test('a repository, a revision and a path are read, and the token stays with the Hub', async () => {
  const hub = await startHub();
  const commit = hub.push(await folderOf(model));
  const other = scratch();
  await save(join(other, 'runs/last'), { step: 7, w: model.b });
  hub.push(other, 'refs/pr/3');
  hub.push(other, 'try/this');

  expectSame(await restore('hf://acme/tiny'), model);
  expectSame(await restore(`hf://acme/tiny@${commit}/model-00002-of-00002.safetensors`), {
    b: model.b,
  });
  for (const revision of ['refs/pr/3', 'try%2Fthis'])
    expectSame(await restore(`hf://acme/tiny@${revision}/runs/last`), { step: 7, w: model.b });
  expect(hub.cdn.requests.length).toBeGreaterThan(0);
  expect(hub.cdn.requests.filter(({ headers }) => headers.authorization)).toEqual([]);
});

test('a read keeps to its commit when the branch moves', async () => {
  const hub = await startHub();
  hub.push(await folderOf(model));
  const next = await folderOf(modelOf(5));
  hub.afterListing = () => hub.push(next);
  expectSame(await restore('hf://acme/tiny'), model);
  expectSame(await restore('hf://acme/tiny'), modelOf(5));
});

test.each([true, false])('a whole read fills the cache (hashes listed: %s)', async (listsBlobs) => {
  const hub = await startHub({ listsBlobs });
  const folder = await folderOf(model);
  const commit = hub.push(folder);
  await inspect('hf://acme/tiny');
  expectSame(await restore('hf://acme/tiny', { select: 'b' }), { b: model.b });
  expect(hub.cdn.bytesSent).toBeLessThan(MiB / 4);
  expect(existsSync(hub.cache)).toBe(false);

  mkdirSync(join(hub.cache, 'blobs'), { recursive: true });
  writeFileSync(join(hub.cache, 'blobs/killed.tensorkeep'), '');
  utimesSync(join(hub.cache, 'blobs/killed.tensorkeep'), 0, 0);
  await restore('hf://acme/tiny');
  expect(readFileSync(join(hub.cache, 'refs/main'), 'utf8')).toBe(commit);
  expect(readdirSync(join(hub.cache, 'blobs')).filter((name) => !hub.blobs.has(name))).toEqual([]);
  for (const name of filesIn(folder).filter((name) => name.startsWith('model')))
    expectSame(
      readFileSync(join(hub.cache, 'snapshots', commit, name)),
      readFileSync(join(folder, name)),
    );

  hub.cdn.bytesSent = 0;
  expectSame(await restore('hf://acme/tiny'), model);
  expect(hub.cdn.bytesSent).toBeLessThanOrEqual(listsBlobs ? 0 : MiB / 8);

  setEnv({ HF_HUB_OFFLINE: '1' });
  hub.requests.length = 0;
  expectSame(await restore('hf://acme/tiny'), model);
  expectSame(await restore(`hf://acme/tiny@${commit}`), model);
  await expectFailure(restore('hf://acme/tiny@v2'), 'NOT_FOUND', /offline mode/);
  expect(hub.requests).toEqual([]);
});

test('a file that arrives damaged is an error, and stays out of the cache', async () => {
  const hub = await startHub();
  hub.push(await folderOf(model));
  [...hub.blobs.values()].find(({ length }) => length > MiB)[500_000] ^= 1;
  await expectFailure(restore('hf://acme/tiny'), 'CORRUPT', /00001-of-00002.*hash/);
  expect(existsSync(join(hub.cache, 'snapshots'))).toBe(false);
  for (const name of readdirSync(join(hub.cache, 'blobs')))
    expect(hub.blobs.get(name).length).toBeLessThan(MiB);
});

test('a cache that cannot be written costs only a warning', async () => {
  const hub = await startHub();
  hub.push(await folderOf(model));
  const file = join(scratch(), 'file');
  writeFileSync(file, '');
  setEnv({ HF_HUB_CACHE: file });
  const warning = new Promise((resolve) => process.once('warning', resolve));
  expectSame(await restore('hf://acme/tiny'), model);
  expect((await warning).message).toMatch(/cannot be cached/);
});

test('each refusal names its cause', async () => {
  const hub = await startHub();
  hub.push(await folderOf(model));
  await expectFailure(restore('hf://acme/other'), 'NOT_FOUND', /no such repository/);
  await expectFailure(restore('hf://acme/tiny@v9'), 'NOT_FOUND', /no such branch/);
  await expectFailure(restore('hf://acme/tiny/none.gguf'), 'NOT_FOUND', /no none.gguf at commit/);
  for (const url of ['hf://tiny', 'hf://acme/tiny/../x', 'hf://acme/tiny@..%2Fx', 'hf://../tiny'])
    await expectFailure(restore(url), 'INVALID_ARGUMENT', /hf:\/\/owner\/name/);

  const token = process.env.HF_TOKEN;
  setEnv({ HF_TOKEN: undefined });
  await expectFailure(restore('hf://acme/tiny'), 'NOT_FOUND', /private.*HF_TOKEN/);
  writeFileSync(join(process.env.HF_HOME, 'token'), `${token}\n`);
  expectSame(await restore('hf://acme/tiny'), model);
});

test('offline, a file that was read by name does not come to stand for its folder', async () => {
  const hub = await startHub();
  const folder = scratch();
  for (const name of ['model', 'ema'])
    await exportSafetensors(join(folder, `${name}.safetensors`), model);
  hub.push(folder);
  await restore('hf://acme/tiny/ema.safetensors');
  setEnv({ HF_HUB_OFFLINE: '1' });
  await expectFailure(restore('hf://acme/tiny'), 'NOT_FOUND', /several checkpoints/);
  expectSame(await restore('hf://acme/tiny/ema.safetensors'), model);
});
