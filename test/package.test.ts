import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import * as tensorkeep from 'tensorkeep';
import { expect, test } from 'vitest';
import { clusterState, metadata, ownState, runState, shardedState, state } from './golden/state.js';
import { cli, root, startNode } from './support/child.js';
import { expectSame } from './support/data.js';
import { scratch } from './support/files.js';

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

test('the benchmark measures every contender on every workload, and cleans up', {
  tags: 'long',
}, async () => {
  const [directory, chart] = [scratch(), join(scratch(), 'chart.svg')];
  const { stdout } = await cli(
    'bench',
    ...[
      'adam',
      'bf16',
      'one',
      'many',
      'loop',
      'kinds',
      'dispatch',
      'incremental',
      'sweep',
      'steps',
    ],
    '--svg',
    chart,
    '--size',
    '2MB',
    '--runs',
    '1',
    '--threads',
    '3',
    '--dir',
    directory,
    '--json',
  );
  const { threads, workloads, loop, kinds, dispatch, incremental, sweep, steps } =
    JSON.parse(stdout);
  expect([threads, ...workloads.map(({ workload }) => workload)]).toEqual([
    3,
    'adam',
    'bf16',
    'one',
    'many',
  ]);
  for (const { workload, contenders } of workloads) {
    expect(
      contenders.filter(({ median }) => median.blockedMs > 0 && median.durableMs > 0),
    ).toHaveLength(workload === 'adam' ? 6 : 5);
  }
  expect(
    (await cli('bench', 'one', '--size', '1MiB', '--runs', '1', '--dir', directory)).stdout,
  ).toMatch(/tensorkeep, copy .* ms/);
  for (const figure of [
    loop.borrowMs,
    kinds['half pruned: stored'],
    dispatch.twoDevicesMs,
    incremental.frozenMs,
    sweep.sweepMs,
    steps.manyOpenMs,
  ])
    expect(figure).toBeGreaterThan(0);
  expect(readFileSync(chart, 'utf8').match(/>tensorkeep</g)).toHaveLength(4);
  expect(readdirSync(directory)).toEqual([]);
});

test.each([
  [['--size', 'big'], /such as 500MB/],
  [['--size', '900TB'], /at most/],
  [['--threads', '0'], /at least 1/],
  [['gpt'], /adam, bf16, one, many/],
])('the benchmark refuses %j', async (args, message) => {
  expect(await cli('bench', ...args)).toMatchObject({
    code: 2,
    stderr: expect.stringMatching(message),
  });
});

test('the benchmark reports a failure in its JSON, and ends with 3', async () => {
  const { code, stdout } = await cli('bench', '--json', '--dir', join(root, 'package.json/below'));
  expect([code, JSON.parse(stdout).error.code]).toEqual([3, 'IO']);
});

test.each(['SIGINT', 'SIGTERM'])('the benchmark cleans up and dies by %s', async (signal) => {
  const directory = scratch();
  const flags = ['--size', '1MB', '--runs', '100000', '--dir', directory];
  const { child, ended } = startNode(['dist/lib/cli/main.js', 'bench', 'dispatch', ...flags]);
  while (readdirSync(directory).length === 0 && child.exitCode === null) await sleep(5);
  child.kill(signal);
  expect(await ended).toMatchObject({ signal, stderr: '' });
  expect(readdirSync(directory)).toEqual([]);
});

test('the benchmark of path rules gives a ratio for each option', async () => {
  const flags = ['--size', '10kB', '--runs', '1', '--dir', scratch(), '--json'];
  const { rules } = JSON.parse((await cli('bench', 'rules', ...flags)).stdout);
  for (const figure of [rules.flatSelect, rules.nestedRename, rules.globsCast])
    expect(figure).toBeGreaterThan(0);
});
