// Tensors over a framework's own pointers, on the test double of the driver.
import {
  cpuDevices,
  cudaDevices,
  deviceGet,
  devicePut,
  Mesh,
  memoryStats,
  restore,
  save,
  tensorFromCuda,
} from 'tensorkeep';
import { afterEach, expect, test } from 'vitest';
import { expectFailure, expectSame, MiB, noise } from '../support/data.js';
import { freshPath } from '../support/files.js';
import { call, count, endKernels, Framework, takeViolations } from './driver.js';

const gpus = cudaDevices();
const frameworks = gpus.map((gpu) => new Framework(gpu));
const [framework] = frameworks;
const SIZE = MiB;
const whole = { shape: [SIZE], dtype: 'uint8', sharding: gpus[0] };

const newBuffer = (stream = framework.newStream()) => ({
  pointer: framework.upload(new Uint8Array(SIZE)),
  stream,
});
const filled = (value) => new Uint8Array(SIZE).fill(value);
const savedAt = async (path) => (await restore(path)).w.data;

afterEach(() => {
  endKernels();
  expect(takeViolations()).toBe('');
});

test.each([
  ['a stream of its own', undefined],
  ['the legacy default stream', 0n],
  ["the thread's default stream", 2n],
])('each save sees the work that %s was given before it, and none after', async (_, stream) => {
  const buffer = newBuffer(stream);
  using w = tensorFromCuda([buffer], whole);
  const paths = [freshPath(), freshPath()];
  const commits = paths.map((path, i) => {
    framework.fill(buffer, SIZE, i + 1, 50);
    return save(path, { w });
  });
  framework.fill(buffer, SIZE, 9, 0);
  await Promise.all(commits);
  expectSame([await savedAt(paths[0]), await savedAt(paths[1])], [filled(1), filled(2)]);
  expectSame((await deviceGet(w)).data, filled(9));
});

test('a borrowing save returns before the stream has got there, and waits for no later work', async () => {
  const buffer = newBuffer();
  using w = tensorFromCuda([buffer], whole);
  const path = freshPath();
  framework.fill(buffer, SIZE, 1);
  const commit = save(path, { w }, { snapshot: 'borrow' });
  endKernels();
  framework.fill(buffer, SIZE, 2);
  await commit;
  expectSame(await savedAt(path), filled(1));
});

test('leaves within one allocation cost one event for their stream, and no memory', async () => {
  const data = noise(SIZE);
  const [base, stream] = [framework.upload(data), framework.newStream()];
  const leaves = Array.from({ length: 256 }, (_, i) =>
    tensorFromCuda([{ pointer: base + BigInt(i * 4096), stream }], { ...whole, shape: [4096] }),
  );
  const [path, waits] = [freshPath(), count('cuStreamWaitEvent')];
  await save(path, leaves);
  expect(count('cuStreamWaitEvent') - waits).toBe(1);
  expectSame(Buffer.concat((await restore(path)).map((leaf) => leaf.data)), Buffer.from(data));
  for (const leaf of leaves) leaf.dispose();
  expect(memoryStats().devices['cuda:0'].device.peak).toBe(0);
  expectSame(framework.download(base, SIZE), data);
});

test('a sharded tensor follows the stream of each device, and is restored in place', async () => {
  const sharding = new Mesh(gpus, { data: 2, model: 2 }).sharding(null, 'model');
  const buffers = frameworks.map((each) => ({
    pointer: each.upload(new Uint8Array(6)),
    stream: each.newStream(),
  }));
  const fillAll = (valueAt) => {
    for (const [i, each] of frameworks.entries()) each.fill(buffers[i], 6, valueAt(i), 20 * i);
  };
  using w = tensorFromCuda(buffers, { shape: [3, 4], dtype: 'uint8', sharding });
  const path = freshPath();
  fillAll((i) => 1 + (i % 2));
  await save(path, { w }, { checkReplicas: true });
  expect((await savedAt(path)).join('')).toBe('112211221122');
  fillAll(() => 7);
  await restore(path, { into: { w } });
  for (const [i, each] of frameworks.entries()) {
    each.run('cuStreamSynchronize', buffers[i].stream);
    expect(each.download(buffers[i].pointer, 6).join('')).toBe(i % 2 ? '222222' : '111111');
  }
});

test('an empty shard needs no memory', async () => {
  const sharding = new Mesh(gpus.slice(0, 2), { data: 2 }).sharding('data');
  const buffers = [framework.upload(Uint8Array.of(5)), 0n].map((pointer) => ({
    pointer,
    stream: 0n,
  }));
  using w = tensorFromCuda(buffers, { shape: [1], dtype: 'uint8', sharding });
  expectSame((await deviceGet(w)).data, Uint8Array.of(5));
});

test('a pointer, a stream or an option that does not fit is refused', async () => {
  const good = newBuffer();
  const cases = [
    [{ pointer: 0n }, {}, /shard for cuda:0: the pointer 0x0{16} is not to memory of a GPU/],
    [
      { pointer: good.pointer + 1n },
      {},
      /has 1048575 bytes of its allocation left, but needs 1048576/,
    ],
    [{}, { dtype: 'float32' }, /but needs 4194304/],
    [{}, { sharding: gpus[1] }, /shard for cuda:1: .* is to memory of cuda:0/],
    [{ stream: frameworks[1].newStream() }, {}, /a stream that is not of the device's/],
    [{ pointer: Number(good.pointer) }, {}, /its pointer must be a bigint/],
    [{ pointer: good.pointer + 2n ** 64n }, {}, /its pointer must be a bigint of 64 bits/],
    [{ stream: undefined }, {}, /its stream must be a bigint/],
    [{ ownr: {} }, {}, /no option "ownr"/],
    [{}, { dtype: undefined }, /option dtype/],
    [{}, { sharding: cpuDevices(1)[0] }, /must be a CUDA device/],
    [{}, { sharding: new Mesh(gpus, { data: 4 }).sharding() }, /an array of 4/],
  ];
  for (const [buffer, options, message] of cases) {
    const wrap = () => tensorFromCuda([{ ...good, ...buffer }], { ...whole, ...options });
    await expectFailure(wrap, 'INVALID_ARGUMENT', message);
  }
  await expectFailure(
    () => tensorFromCuda([good], { ...whole, shape: [2 ** 40, 2 ** 40] }),
    'LIMIT',
    /No GPU holds/,
  );
});

test('memory that was freed is neither read nor written', async () => {
  const buffer = newBuffer();
  using w = tensorFromCuda([buffer], whole);
  const path = freshPath();
  await save(path, { w });
  framework.run('cuMemFree_v2', buffer.pointer);
  const uses = [
    () => save(freshPath(), { w }),
    () => deviceGet(w),
    () => restore(path, { into: { w } }),
  ];
  for (const use of uses) await expectFailure(use, 'INVALID_ARGUMENT', /has been freed since/);
});

test('a capturing stream is refused, and other work does not spoil the capture', async () => {
  const buffer = newBuffer();
  using w = tensorFromCuda([buffer], whole);
  framework.run('doubleSetCapturing', buffer.stream, 1);
  await expectFailure(() => save(freshPath(), { w }), 'INVALID_ARGUMENT', /capturing a graph/);
  using own = await devicePut(noise(100), gpus[0]);
  await save(freshPath(), { own });
  framework.run('doubleSetCapturing', buffer.stream, 0);
});

test("neither a save nor a disposal waits for another stream's kernel", async () => {
  const own = await devicePut(noise(100), gpus[0]);
  framework.run('doubleLaunchKernel', 0n, -1);
  const commit = save(freshPath(), { own });
  own.dispose();
  expect((await commit).bytes).toBe(100);
});

test("the thread keeps the framework's current context", async () => {
  const current = new BigUint64Array([1n]);
  using w = tensorFromCuda([newBuffer()], whole);
  await save(freshPath(), { w });
  call('cuCtxGetCurrent', current);
  expect(current[0]).toBe(0n);
});
