import { CheckpointManager } from 'tensorkeep';
import { expect, test } from 'vitest';
import { startNode } from '../support/child.js';
import { MiB, noise } from '../support/data.js';
import { useMinio } from './rig.js';

const minio = useMinio();
const cli = (...args) => startNode(['dist/lib/cli/main.js', ...args], minio.env).ended;
const json = async (...args) => JSON.parse((await cli(...args, '--json')).stdout);

test('the command line lists, inspects, verifies, compares and prunes a run in a store', async () => {
  const url = minio.freshUrl();
  const manager = await CheckpointManager.open(url);
  for (const step of [1, 2])
    await manager.save(step, { w: noise(MiB), step }, { metrics: { loss: 1 / step } });
  await manager.close();

  const [listed, inspected, verified, compared, dry] = await Promise.all([
    json('ls', url),
    json('inspect', `${url}/2`, '--stats'),
    json('verify', url),
    json('diff', `${url}/1`, `${url}/2`),
    json('gc', url, '--keep-latest', '1'),
  ]);
  expect(listed.steps.map(({ metrics }) => metrics.loss)).toEqual([1, 0.5]);
  expect(listed.bytes / MiB).toBeCloseTo(2, 1);
  expect(inspected.tensors).toMatchObject([{ path: 'w', stats: { min: 0, max: 255 } }]);
  expect(verified.checkpoints.map(({ status }) => status)).toEqual(['ok', 'ok']);
  expect(compared.differences).toMatchObject([{ path: 'step' }]);
  expect(dry).toMatchObject({ steps: [{ step: 1 }], freedBytes: listed.steps[0].bytes });
  expect(await minio.filesIn(`${url}/1`)).not.toEqual([]);

  expect(await cli('gc', url, '--keep-latest', '1', '--delete')).toMatchObject({ code: 0 });
  expect(await minio.filesIn(`${url}/1`)).toEqual([]);
  expect(await cli('verify', url)).toMatchObject({ code: 0 });
});
