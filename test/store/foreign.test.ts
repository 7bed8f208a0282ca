// What other programs leave in Google Cloud Storage and Azure.

import { readdirSync, readFileSync } from 'node:fs';
import { join, relative } from 'node:path';
import { gzipSync } from 'node:zlib';
import { CheckpointManager, latestN, restore, save, tensor } from 'tensorkeep';
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { pythonScript } from '../orbax/python.js';
import { expectFailure, expectSame, noise } from '../support/data.js';
import { freshPath } from '../support/files.js';
import { useStore } from './services.js';

describe('gs://', () => {
  const store = useStore('gs');
  const stateAt = (step) => ({ step, w: tensor(new Float32Array(1000).fill(step)) });

  test("a run of Orbax's resumes before its unfinished step, and is pruned", async () => {
    const warn = vi.spyOn(process, 'emitWarning').mockImplementation(() => {});
    onTestFinished(() => warn.mockRestore());
    const [path, url] = [freshPath(), store.freshUrl()];
    pythonScript('commit-files.py', [path]);
    // With TensorFlow installed, Orbax makes an empty object for each directory.
    const placeholders = ['', '4/'];
    for (const entry of readdirSync(path, { recursive: true, withFileTypes: true })) {
      const file = join(entry.parentPath, entry.name);
      if (entry.isDirectory()) placeholders.push(`${relative(path, file)}/`);
      else await store.write(`${url}/${relative(path, file)}`, readFileSync(file));
    }
    for (const name of placeholders) await store.write(`${url}/${name}`, '');
    const markers = (await store.filesIn(url)).filter((name) => /^\d\/commit_success/.test(name));
    expect(markers).toEqual(['1/commit_success.txt', '2/commit_success.txt']);

    await expectFailure(restore(`${url}/3`), 'CORRUPT', /no time of commit/);
    await using manager = await CheckpointManager.open(url, { keep: [latestN(2)] });
    expect([manager.steps, manager.metrics(2)]).toEqual([[1, 2], { loss: 0.5 }]);
    const { setAside, ...resumed } = await manager.resume(stateAt(0));
    expectSame(resumed, { step: 2, state: stateAt(2) });
    expect(warn.mock.calls[0][0].message).toMatch(/Orbax has not finished/);
    expect(setAside.map(({ step }) => step)).toContain(3);
    for (const step of [3, 4]) await manager.save(step, stateAt(10 * step));
    await manager.wait();
    expectSame([manager.steps, await manager.restore(3)], [[3, 4], stateAt(30)]);
    expect((await store.filesIn(url)).filter((name) => /^[12]\//.test(name))).toEqual([]);
  });

  test('an object that the store would decompress is refused', async () => {
    const url = `${store.freshUrl()}/model.safetensors`;
    await store.write(url, gzipSync(noise(1000)), { contentEncoding: 'gzip' });
    await expectFailure(restore(url), 'UNSUPPORTED', /Content-Encoding: gzip/);
  });
});

describe('az://', () => {
  const store = useStore('az');

  test('a blob that stands for a directory is taken for one', async () => {
    const url = store.freshUrl();
    for (const name of ['', '/d', '/1', '/1/default'])
      await store.write(url + name, '', { 'x-ms-meta-hdi_isfolder': 'true' });
    for (const seed of [1, 2]) await save(url, noise(2000, seed), { overwrite: true });
    expectSame(await restore(url), noise(2000, 2));
  });

  test('a name that Azure would change is refused', async () => {
    await expectFailure(save(`${store.freshUrl()}\\a`, 1), 'INVALID_ARGUMENT', /backslash/);
  });
});
