import { join } from 'node:path';
import * as tensorkeep from 'tensorkeep';
import { expect, test } from 'vitest';
import { clusterState, metadata, ownState, runState, shardedState, state } from './golden/state.js';
import { root, startNode } from './support/child.js';
import { expectSame } from './support/data.js';

test('bundling has renamed no export', () => {
  for (const [name, value] of Object.entries(tensorkeep)) expect(value.name).toBe(name);
});

test('the exports are the promised ones', () => {
  expect(Object.keys(tensorkeep).sort()).toMatchInlineSnapshot(`
    [
      "CheckpointError",
      "CheckpointManager",
      "CommitFuture",
      "DeviceTensor",
      "Mesh",
      "Tensor",
      "atEnd",
      "atSteps",
      "bestN",
      "concatenate",
      "configure",
      "configureAzure",
      "configureGcs",
      "configureS3",
      "convert",
      "cpuDevices",
      "cudaDevices",
      "deviceGet",
      "devicePut",
      "dispose",
      "everyNSeconds",
      "everyNSteps",
      "exportSafetensors",
      "fromNumbers",
      "inspect",
      "joinCluster",
      "latestN",
      "lazyTensor",
      "matmul",
      "memoryStats",
      "onImprovement",
      "onPreemption",
      "openCheckpoint",
      "overheadBudget",
      "registerAdapter",
      "registerClass",
      "release",
      "restore",
      "restoreSlice",
      "runOn",
      "save",
      "setMesh",
      "setNumbers",
      "split",
      "tensor",
      "tensorFromCuda",
      "tensorFromShards",
      "toNumbers",
      "transpose",
      "verify",
      "walkOffloaded",
      "weightedSum",
    ]
  `);
});

test('the generated types are sound without their internals', async () => {
  const flags = '--ignoreConfig --noEmit --strict --module nodenext --types node'.split(' ');
  expect(
    await startNode(['node_modules/.bin/tsc', ...flags, 'dist/lib/index.d.ts']).ended,
  ).toMatchObject({ code: 0, stdout: '' });
});

test('the golden checkpoint of format version 1 opens whole', async () => {
  const path = join(root, 'test/golden/v1');
  expectSame(await tensorkeep.restore(path), state);
  expectSame((await tensorkeep.verify(path)).metadata, metadata);
});

test('the golden checkpoint of sharded tensors opens whole, with no devices', async () => {
  const path = join(root, 'test/golden/v1-sharded');
  expectSame(await tensorkeep.restore(path), shardedState);
  expect((await tensorkeep.verify(path)).tensors[0].savedSharding).toEqual({
    axes: { data: 2, model: 2 },
    spec: [null, 'model'],
  });
});

test('the golden checkpoint of a cluster opens whole, in one process', async () => {
  const { own, ...rest } = await tensorkeep.restore(join(root, 'test/golden/v1-cluster'));
  expectSame(
    [rest, own.saved],
    [clusterState, new Map([0, 1].map((rank) => [rank, ownState(rank)]))],
  );
});

test.each(
  Object.entries({
    jax: ['jaxAdapter'],
    onnx: ['onnxAdapter'],
    tfjs: ['TrainState', 'checkpointHandler', 'modelJsonHandler', 'tfjsAdapter'],
    webgpu: ['gpuBuffersOf', 'tensorFromWebGpu', 'webgpuDevice'],
  }),
)('tensorkeep/%s exports the promised names', async (name, promised) => {
  expect(Object.keys(await import(`tensorkeep/${name}`)).sort()).toEqual(promised);
});

test('the offloading example gives identical results in 45% less device memory', {
  tags: 'needs-pins',
}, async () => {
  const { code, stdout, stderr } = await startNode(['examples/offload.js', '64']).ended;
  expect([code, stderr]).toEqual([0, '']);
  expect(Number(/identical, with (\d+)% less/.exec(stdout)[1])).toBeGreaterThanOrEqual(45);
});

test('a run that is killed at random moments ends as an unbroken one does', {
  tags: 'long',
}, async () => {
  const { code, stdout, stderr } = await startNode(['examples/survive-kills.js']).ended;
  expect([code, stderr]).toEqual([0, '']);
  expect(stdout).toMatch(/killed[\s\S]*bit for bit/);
});

test('the serving example swaps weights under four workers', async () => {
  const { code, stdout } = await startNode(['examples/serve.js', '2']).ended;
  expect([code, stdout]).toEqual([0, expect.stringMatching(/Serving step 20\.\n$/)]);
});

test('the sweep example stores its shared model once', async () => {
  const { code, stdout } = await startNode(['examples/sweep.js', '8']).ended;
  expect([code, stdout]).toEqual([
    0,
    expect.stringMatching(/400 trials .* in 8\.\d+ MB[\s\S]*still share/),
  ]);
});

test('the golden run of format version 1 opens whole', async () => {
  await using run = await tensorkeep.CheckpointManager.open(join(root, 'test/golden/v1-run'), {
    readOnly: true,
  });
  expect([run.steps, run.metrics(2)]).toEqual([[2], { loss: Number.NaN }]);
  const back = await run.restore(2);
  expectSame([back, await run.restore(2, { item: 'data' })], [runState(2), { position: 2 }]);
  expect(back.tied).toBe(back.frozen);
});

test('the example resumes, and ends as an unbroken run does', async () => {
  const { code, stdout, stderr } = await startNode(['examples/train.js']).ended;
  expect([code, stderr]).toEqual([0, '']);
  expect(stdout).toMatch(/Resumed at step \d+[\s\S]*bit for bit/);
});
