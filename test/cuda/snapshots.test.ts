// snapshot: 'device', and how copies are queued, on the test double of the driver.
import {
  CheckpointManager,
  configure,
  cpuDevices,
  cudaDevices,
  deviceGet,
  devicePut,
  dispose,
  exportSafetensors,
  Mesh,
  memoryStats,
  restore,
  save,
  tensor,
  tensorFromCuda,
} from 'tensorkeep';
import { afterEach, beforeEach, expect, test } from 'vitest';
import { expectFailure, expectSame, MiB, noise, randomTensor } from '../support/data.js';
import { freshPath } from '../support/files.js';
import { call, count, endKernels, Framework, takeViolations } from './driver.js';

const gpus = cudaDevices();
const framework = new Framework(gpus[0]);
const onDevice = { snapshot: 'device' };
const filled = (size, value) => new Uint8Array(size).fill(value);
const savedAt = async (path) => (await restore(path)).w.data;
const spare = (id = 'cuda:0') => memoryStats().deviceSnapshots[id];
const until = (holds) => expect.poll(holds, { timeout: 20_000 }).toBe(true);

function counter(name) {
  const before = count(name);
  return () => count(name) - before;
}

/** A framework's tensor of zeros. */
function external(size, stream = framework.newStream()) {
  const buffer = { pointer: framework.upload(new Uint8Array(size)), stream };
  const w = tensorFromCuda([buffer], { shape: [size], dtype: 'uint8', sharding: gpus[0] });
  return { w, buffer, fill: (value, ms) => framework.fill(buffer, size, value, ms) };
}

// Each change of the settings starts with an empty pool.
let budget = 64 * MiB;
beforeEach(() => configure({ threads: 2, deviceSnapshotBudget: ++budget, reserveBytes: 0 }));

afterEach(() => {
  endKernels();
  call('doubleAllowCopies', -1);
  expect(takeViolations()).toBe('');
});

test.each([
  ['a stream of its own', undefined],
  ['the legacy default stream', 0n],
  ["the thread's default stream", 2n],
])('saves return while %s is stuck, and each has the values of its call', async (_, stream) => {
  const { w, fill } = external(3 * MiB + 1, stream);
  const host = new Uint8Array(5);
  const paths = [freshPath(), freshPath(), freshPath()];
  const commits = paths.map((path, i) => {
    fill(i + 1, i === 0 ? undefined : 0);
    const commit = save(path, { w, host: host.fill(i + 1) }, onDevice);
    commit.releasedSync();
    return commit;
  });
  fill(9, 0);
  host.fill(9);
  expect(commits.map(({ state }) => state)).toEqual(['pending', 'pending', 'pending']);
  endKernels();
  await Promise.all(commits);
  for (const [i, path] of paths.entries()) {
    const saved = await restore(path);
    expectSame([saved.w.data, saved.host], [filled(3 * MiB + 1, i + 1), filled(5, i + 1)]);
  }
});

test('the stream goes on while no byte has reached the host, and few copies are queued', async () => {
  const { w, buffer, fill } = external(32 * MiB);
  const [path, started] = [freshPath(), counter('cuMemcpyDtoHAsync_v2')];
  fill(1, 0);
  framework.run('cuStreamSynchronize', buffer.stream);
  call('doubleAllowCopies', 0);
  const commit = save(path, { w }, onDevice);
  fill(2, 0);
  framework.run('cuStreamSynchronize', buffer.stream);
  await until(() => started() > 0);
  await new Promise((resolve) => setTimeout(resolve, 200));
  expect(started()).toBeLessThanOrEqual(4);
  expect(spare().used).toBe(32 * MiB);
  call('doubleAllowCopies', -1);
  await commit;
  expect(started()).toBeGreaterThan(4);
  expectSame(await savedAt(path), filled(32 * MiB, 1));
  framework.run('cuMemFree_v2', buffer.pointer);
});

test('spare memory is pooled, shown, and given back when the settings change or it is idle', async () => {
  using w = await devicePut(noise(5 * MiB), gpus[1]);
  await save(freshPath(), { w }, onDevice);
  const allocations = counter('cuMemAlloc_v2');
  await save(freshPath(), { w }, onDevice);
  expect(allocations()).toBe(0);
  expect(spare('cuda:1')).toEqual({ used: 0, pooled: 6 * MiB });
  expect(memoryStats().devices['cuda:1'].device.used).toBe(5 * MiB);
  const held = count('deviceBytes');
  configure({ idleTimeoutMs: 0 });
  await until(() => count('deviceBytes') <= held - 6 * MiB);
  await save(freshPath(), { w }, onDevice);
  await until(() => spare('cuda:1').pooled === 0);
  configure({ idleTimeoutMs: 60_000 });
});

test.each([
  ['a part fits the budget', 9 * MiB, true],
  ['the budget is 0', 0, false],
])('where %s, the rest is copied before save returns', async (_, deviceSnapshotBudget, uses) => {
  configure({ deviceSnapshotBudget });
  const { w, buffer, fill } = external(20 * MiB);
  const path = freshPath();
  fill(1, 50);
  const commit = save(path, { w }, onDevice);
  fill(2, 0);
  const { deviceSnapshotBytes } = await commit;
  expect(deviceSnapshotBytes > 4 * MiB).toBe(uses);
  expect(deviceSnapshotBytes).toBeLessThanOrEqual(deviceSnapshotBudget);
  expect(spare().pooled).toBe(uses ? deviceSnapshotBudget : 0);
  expectSame(await savedAt(path), filled(20 * MiB, 1));
  framework.run('cuMemFree_v2', buffer.pointer);
});

test("a GPU's last sixteenth is left alone, and a refused allocation costs no save", async () => {
  const data = noise(8 * MiB);
  using w = await devicePut(data, gpus[2]);
  {
    using _ballast = await devicePut(new Uint8Array(227 * MiB), gpus[2]);
    await save(freshPath(), { w }, onDevice);
    expect(spare('cuda:2').pooled).toBe(5 * MiB);
  }
  configure({ deviceSnapshotBudget: 63 * MiB });
  call('doubleFail', 'cuMemAlloc_v2', 0, 1, 2);
  const path = freshPath();
  await save(path, { w }, onDevice);
  expect(spare('cuda:2')).toEqual({ used: 0, pooled: 0 });
  expectSame(await savedAt(path), data);
});

test('replicas share the room, and shards of any layout, casts and other memory are exact', async () => {
  const mesh = new Mesh(gpus, { data: 2, model: 2 });
  using big = await devicePut(noise(32 * MiB), mesh.sharding());
  await save(freshPath(), { big }, onDevice);
  // Each has its quarter, and one more block for the samples by which replicas are compared.
  expect(gpus.map(({ id }) => spare(id).pooled)).toEqual(new Array(4).fill(10 * MiB));

  const values = randomTensor('float32', [37, 51, 13]);
  const layouts = [
    ...[[], ['data'], [null, 'model'], ['model', null, 'data']].map((axes) =>
      mesh.sharding(...axes),
    ),
    mesh.sharding('data').withMemoryKind('pinned_host'),
    cpuDevices(1)[0],
  ];
  const placed = await Promise.all(layouts.map((layout) => devicePut(values, layout)));
  for (const options of [{}, { cast: 'bfloat16', saturate: true }, { checkReplicas: true }]) {
    const [path, plain] = [freshPath(), freshPath()];
    await save(path, placed, { ...options, ...onDevice });
    await save(plain, placed, options);
    expectSame(await restore(path), await restore(plain));
  }
  dispose(placed);
});

test('a tensor may be disposed of, or restored into, as soon as save returns', async () => {
  const [before, after] = [noise(6 * MiB), noise(6 * MiB, 2)];
  const [earlier, first, second] = [freshPath(), freshPath(), freshPath()];
  await save(earlier, { w: tensor(after) });
  const w = await devicePut(before, gpus[0]);
  const commits = [save(first, { w }, onDevice)];
  await restore(earlier, { into: { w } });
  commits.push(save(second, { w }, onDevice));
  w.dispose();
  await Promise.all(commits);
  expectSame([await savedAt(first), await savedAt(second)], [before, after]);
});

test('a snapshot comes after a restore into its tensor that is under way', async () => {
  const data = noise(24 * MiB);
  const [earlier, path] = [freshPath(), freshPath()];
  await save(earlier, { w: tensor(data) });
  using w = await devicePut(new Uint8Array(data.length), gpus[0]);
  const started = counter('cuMemcpyHtoDAsync_v2');
  call('doubleAllowCopies', 0);
  const restored = restore(earlier, { into: { w } });
  await until(() => started() > 0);
  call('doubleAllowCopies', -1);
  await Promise.all([save(path, { w }, onDevice), restored]);
  expectSame(await savedAt(path), data);
});

test('a save that fails or is aborted gives its spare memory back', async () => {
  const { w, fill } = external(4 * MiB);
  const controller = new AbortController();
  fill(1);
  const commit = save(freshPath(), { w }, { ...onDevice, signal: controller.signal });
  controller.abort();
  endKernels();
  await expectFailure(() => commit, 'ABORTED');
  call('doubleFail', 'cuMemcpyAsync', 0, 1, 1);
  await expectFailure(() => save(freshPath(), { w }, onDevice), 'IO', /cannot copy memory/);
  expect(spare().used).toBe(0);
  const path = freshPath();
  await save(path, { w }, onDevice);
  expectSame(await savedAt(path), filled(4 * MiB, 1));
});

test('a small copy that the driver refuses fails its own save, and no later one', async () => {
  const data = noise(4000);
  using w = await devicePut(data, gpus[0]);
  call('doubleFail', 'cuMemcpyAsync', 0, 1, 1);
  await expectFailure(() => save(freshPath(), { w }), 'IO');
  expectSame(await savedAt((await save(freshPath(), { w })).path), data);
});

test('staging is pinned in blocks that grow, and ahead of their use', async () => {
  using w = await devicePut(noise(100 * MiB), gpus[0]);
  const registrations = counter('cuMemHostRegister_v2');
  // A zstd level leaves the encoders behind, so the whole snapshot is in staging at once.
  const controller = new AbortController();
  const commit = save(freshPath(), { w }, { compression: 19, signal: controller.signal });
  controller.abort();
  await expectFailure(() => commit, 'ABORTED');
  // Blocks of 16, 16, 32 and 64 MiB hold it, and the next is ready.
  await until(() => registrations() === 5);
});

test('a manager takes it too', async () => {
  const { w, fill } = external(MiB);
  const manager = await CheckpointManager.open(freshPath());
  fill(1);
  manager.save(1, { w }, onDevice);
  fill(2, 0);
  endKernels();
  expectSame((await manager.restore(1)).w.data, filled(MiB, 1));
  await manager.close();
});

test('small leaves go in batches, or one by one where the driver refuses those', async () => {
  const leaves = Array.from({ length: 500 }, (_, i) => randomTensor('float32', [100 + i], i));
  const placed = await devicePut(leaves, gpus[0]);
  for (const refusals of [0, 1e6]) {
    call('doubleFail', 'cuMemcpyBatchAsync_v2', 0, refusals, 1);
    for (const snapshot of ['copy', 'device']) {
      const names = ['BatchAsync_v2', 'Async', 'DtoHAsync_v2', 'HtoDAsync_v2'];
      const counters = names.map((name) => counter(`cuMemcpy${name}`));
      const path = freshPath();
      await save(path, placed, { snapshot });
      const restored = await restore(path, { like: placed });
      const calls = counters.reduce((sum, calls) => sum + calls(), 0);
      if (refusals === 0) expect(calls).toBeLessThan(25);
      else expect(calls).toBeGreaterThan(1000);
      expectSame(await deviceGet(restored), leaves);
      dispose(restored);
    }
  }
  call('doubleFail', 'cuMemcpyBatchAsync_v2', 0, 0, 1);
  dispose(placed);
});

test.each([
  ['as stored', 'float32'],
  ['with a cast', 'bfloat16'],
])('a restore %s has more copies under way than it has threads', async (_, stored) => {
  configure({ threads: 1 });
  const path = freshPath();
  await save(path, { w: randomTensor(stored, [4 * MiB]) });
  const expected = await restore(path, { cast: 'float32' });
  const sharding = new Mesh(gpus, { data: 4 }).sharding();
  const started = counter('cuMemcpyHtoDAsync_v2');
  call('doubleAllowCopies', 0);
  const like = { w: { shape: [4 * MiB], dtype: 'float32', sharding } };
  const restored = restore(path, { like, cast: true });
  await until(() => started() >= 2 * gpus.length);
  call('doubleAllowCopies', -1);
  const { w } = await restored;
  for (const replicaId of [0, 3]) {
    const copy = freshPath();
    await save(copy, { w }, { replicaParallel: false, replicaId });
    expectSame(await restore(copy), expected);
  }
  w.dispose();
});

test.each(['copy', 'device'])(
  "with '%s', replicas are compared by a sample, or whole on request",
  async (snapshot) => {
    const sharding = new Mesh(gpus.slice(0, 2), { data: 2 }).sharding();
    const saveWithChangeAt = (at, options) => {
      const changed = filled(MiB, 1).map((byte, i) => (at(i) ? 2 : byte));
      const buffers = [filled(MiB, 1), changed].map((bytes, i) => ({
        pointer: new Framework(gpus[i]).upload(bytes),
        stream: 0n,
      }));
      const w = tensorFromCuda(buffers, { shape: [MiB], dtype: 'uint8', sharding });
      return save(freshPath(), { w }, { snapshot, ...options });
    };
    const differ = /replicas of w on cuda:0 and cuda:1/;
    await expectFailure(
      saveWithChangeAt((i) => i >= MiB / 2),
      'MISMATCH',
      differ,
    );
    await saveWithChangeAt((i) => i === MiB - 1);
    await expectFailure(
      saveWithChangeAt((i) => i === MiB - 1, { checkReplicas: true }),
      'MISMATCH',
      differ,
    );
  },
);

test("a restore into a framework's tensors that overlap is refused", async () => {
  const { path } = await save(freshPath(), [filled(8, 1), filled(8, 2)]);
  const pointer = framework.upload(new Uint8Array(16));
  const at = (offset) =>
    tensorFromCuda([{ pointer: pointer + offset, stream: 0n }], {
      shape: [8],
      dtype: 'uint8',
      sharding: gpus[0],
    });
  await expectFailure(
    restore(path, { into: [at(0n), at(4n)] }),
    'INVALID_ARGUMENT',
    /shares memory/,
  );
  const [, second] = await restore(path, { into: [at(0n), at(8n)] });
  expect((await deviceGet(second)).data).toEqual(filled(8, 2));
});

test('an export compares replicas too', async () => {
  const sharding = new Mesh(gpus.slice(0, 2), { data: 2 }).sharding();
  const exportOf = (...values) => {
    const buffers = values.map((value, i) => ({
      pointer: new Framework(gpus[i]).upload(filled(MiB, value)),
      stream: 0n,
    }));
    const w = tensorFromCuda(buffers, { shape: [MiB], dtype: 'uint8', sharding });
    return exportSafetensors(freshPath(), { w });
  };
  await expectFailure(exportOf(1, 2), 'MISMATCH', /replicas of w on cuda:0 and cuda:1/);
  expectSame((await restore((await exportOf(3, 3)).path)).w.data, filled(MiB, 3));
});
