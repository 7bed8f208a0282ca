import { expect, test } from 'vitest';
import { startScript } from '../support/child.js';
import { freshPath } from '../support/files.js';
import { takeOverFrozenWriter } from './frozen-writer.js';
import { behindProxy, isMarker, useMinio } from './rig.js';

const minio = useMinio();

test.each([
  ['a run', (url) => ({ path: url, options: {} })],
  ['a mirror', (url) => ({ path: freshPath(), options: { mirror: url } })],
])('a marker that arrives after %s has a new writer commits nothing', async (_, place) => {
  const proxy = await behindProxy(minio);
  const url = minio.freshUrl();
  const script = `
    configureS3({ leaseMs: 1000 });
    process.removeAllListeners('warning');
    const manager = await CheckpointManager.open(path, options);
    for (const step of [1, 2]) {
      const saved = manager.save(step, 'old').then(() => options.mirror && manager.mirrored(step));
      console.log(await saved.then(() => 'committed', (error) => error.code));
    }
    await manager.close().catch(() => {});`;
  const { successor, printed } = await takeOverFrozenWriter(
    proxy,
    url,
    (request) => isMarker(request) && request.url.includes('/2/'),
    () => startScript(place(url), script, proxy.env),
  );
  expect(printed).toBe('committed\nALREADY_EXISTS\n');
  await successor.reload();
  expect([successor.steps, await minio.filesIn(`${url}/2`)]).toEqual([[1], []]);
  await successor.save(2, 'new');
  expect([await successor.restore(1), await successor.restore(2)]).toEqual(['old', 'new']);
});
