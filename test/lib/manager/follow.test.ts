import { once } from 'node:events';
import { renameSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { Worker } from 'node:worker_threads';
import {
  cpuDevices,
  devicePut,
  latestN,
  Mesh,
  release,
  restore,
  tensor,
  type Weights,
} from 'tensorkeep';
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { engine } from '../../../dist/lib/engine/engine.js';
import { root } from '../../support/child.js';
import { expectFailure, expectSame, MiB, noise } from '../../support/data.js';
import { dataFilesIn, filesIn, flipBit, freshPath } from '../../support/files.js';
import { byLoss, catchWarnings, open, rot, stateAt } from '../../support/runs.js';

/** A writer, and a reader that follows its run. */
async function followed(options = {}, writerOptions = {}) {
  const path = freshPath();
  const trainer = await open(path, writerOptions);
  const server = await open(path, { readOnly: true });
  const swaps = server.follow({ pollMs: 2, ...options });
  return { path, trainer, server, swaps, next: async () => (await swaps.next()).value };
}

const isPending = (promise) => Promise.race([promise.then(() => false), sleep(60, true)]);
const itemOf = (run, step) => join(run, `${step}`, 'default');
const copyOf = (tree) => ({ ...tree, w: tree.w.slice() });

test('gives the newest step at once, and then the newest each time', async () => {
  const { trainer, next } = await followed();
  for (const step of [1, 2]) await trainer.save(step, stateAt(step));
  const first = await next();
  for (const step of [3, 4]) await trainer.save(step, stateAt(step));
  const second = await next();
  expectSame([first.step, copyOf(first.state)], [2, stateAt(2)]);
  expectSame([second.step, copyOf(second.state)], [4, stateAt(4)]);
});

test('fills two copies in turn, and none that is held', async () => {
  const { trainer, next } = await followed();
  const buffers = new Set();
  let model: Weights | undefined;
  for (let step = 1; step <= 6; step++) {
    await trainer.save(step, stateAt(step));
    const weights = await next();
    if (model) expectSame(copyOf(model.state), stateAt(step - 1));
    release(model);
    model = weights;
    buffers.add(model.state.w.buffer);
  }
  expect(buffers.size).toBe(2);

  const [old, request] = [model, model.hold()];
  await trainer.save(7, stateAt(7));
  model = await next();
  release(old);
  release(old);
  await expectFailure(() => old.hold(), 'INVALID_ARGUMENT', /step 6.*released/);
  await trainer.save(8, stateAt(8));
  const [waiting, allReleased] = [next(), old.allReleased()];
  expect([await isPending(waiting), await isPending(allReleased)]).toEqual([true, true]);
  await trainer.save(9, stateAt(9));
  expectSame(copyOf(request.state), stateAt(6));
  release(request);
  await allReleased;
  expectSame([copyOf((await waiting).state), copyOf(model.state)], [stateAt(9), stateAt(7)]);
});

test('a worker lets go by release, or by its exit', async () => {
  const { trainer, next } = await followed();
  await trainer.save(1, stateAt(1));
  const weights = await next();
  const program = `
    const { parentPort } = require('node:worker_threads');
    parentPort.on('message', async (weights) => {
      const { release } = await import(${JSON.stringify(join(root, 'dist/lib/index.js'))});
      parentPort.postMessage(weights.state.w[7]);
      release(weights);
    });`;
  const [polite, silent] = [program, 'setInterval(() => {}, 1000)'].map(
    (code) => new Worker(code, { eval: true }),
  );
  onTestFinished(() => polite.terminate());
  for (const worker of [polite, silent]) worker.postMessage(weights.hold(worker));
  release(weights);
  expect(await once(polite, 'message')).toEqual([stateAt(1).w[7]]);
  const allReleased = weights.allReleased();
  expect(await isPending(allReleased)).toBe(true);
  await silent.terminate();
  await allReleased;
});

describe('a swap reads only what differs', () => {
  const floats = (count, seed) => Float32Array.from(noise(count, seed));
  const table = tensor(floats(1100 * 1000, 1), { shape: [1100, 1000] });
  const byColumns = new Mesh(cpuDevices(2), { x: 2 }).sharding(null, 'x');

  /** Damages the frozen data in the files that `step` has of the step `from`, so that a swap fails if it reads that. */
  function spoil(path, step, from) {
    for (const name of dataFilesIn(itemOf(path, from)))
      flipBit(join(itemOf(path, step), name), 100_000);
  }

  test.each([
    ['by default', {}, {}, () => table],
    ['with a cast', { cast: 'bfloat16' }, {}, () => table],
    ['without compression', {}, { compression: 'none' }, () => table],
    ['of a tensor that was sharded by columns', {}, {}, () => devicePut(table, byColumns)],
  ])(
    '%s, and is exact after a write to the idle copy',
    { tags: 'needs-links' },
    async (_, options, saving, place) => {
      const warnings = catchWarnings();
      const { path, trainer, next } = await followed(options, saving);
      const frozen = await place();
      const swapTo = async (step, beforehand = () => {}) => {
        await trainer.save(step, { frozen, head: floats(2000, step) });
        const expected = await restore(join(path, `${step}`), { ...options, shared: true });
        beforehand();
        const weights = await next();
        release(weights);
        expectSame(weights.state, expected);
        return weights.state;
      };
      await swapTo(1);
      (await swapTo(2)).frozen.data[1_099_999] += 1;
      (await swapTo(3)).frozen.data[0] += 1;
      await swapTo(4);
      await swapTo(5, () => spoil(path, 5, 1));
      await expectFailure(restore(join(path, '5')), 'CORRUPT', /frozen/);
      expect(warnings).toEqual([]);
    },
  );

  test('also after the trainer has restarted', async () => {
    const { path, trainer, next } = await followed();
    await trainer.save(1, { table, step: 1 });
    release(await next());
    await trainer.close();
    await (await open(path)).save(2, { table, step: 2 });
    spoil(path, 2, 2);
    await expectFailure(restore(join(path, '2')), 'CORRUPT', /table/);
    const { state } = await next();
    expect([state.step, Buffer.compare(...[state.table, table].map(bytesOf))]).toEqual([2, 0]);
  });

  const bytesOf = ({ data }) => new Uint8Array(data.buffer);

  test('and damage to the fingerprints is found', async () => {
    const { path } = await (await open()).save(1, { table });
    const name = filesIn(path).find((one) => one.endsWith('.fingerprints'));
    flipBit(join(path, name), 20);
    await expectFailure(restore(path), 'CORRUPT', /fingerprints/);
  });
});

test('a tree may change between steps', async () => {
  const { path, trainer, next } = await followed();
  const [a, b] = [noise(MiB, 1), noise(MiB, 2)];
  const trees = [
    { a, b },
    { a: b, b: a },
    { a, b: a },
    { first: noise(100), a: tensor(a, { shape: [1024, 1024] }), b: new Map([[1, b]]) },
    { a, part: a.subarray(8, 99), b: new Int32Array(b.buffer) },
    'no tensors',
    { a, b },
  ];
  for (const [step, tree] of trees.entries()) {
    await trainer.save(step, { tree });
    const weights = await next();
    expectSame(weights.state, await restore(join(path, `${step}`), { shared: true }));
    release(weights);
  }
});

test('leaves that change places keep their own casts', async () => {
  const cast = { a: 'bfloat16', b: 'float16' };
  const { path, trainer, next } = await followed({ cast });
  const [x, y] = [1, 2].map((seed) => Float32Array.from(noise(100_000, seed), (n) => n % 100));
  await trainer.save(1, { a: x, b: y });
  release(await next());
  await trainer.save(2, { b: x, a: y });
  expectSame((await next()).state, await restore(join(path, '2'), { cast, shared: true }));
});

// Only Linux and macOS promise zeros in pages that were given back.
test.skipIf(process.platform === 'win32')(
  'a tensor that changes its size frees its old memory at once',
  async () => {
    const { trainer, next } = await followed();
    await trainer.save(1, { w: new Uint8Array(MiB).fill(1) });
    const old = await next();
    release(old);
    await trainer.save(2, { w: new Uint8Array(MiB + 1).fill(2) });
    expect([(await next()).state.w[MiB / 2], old.state.w[MiB / 2]]).toEqual([2, 0]);
  },
);

test('a step that comes from the mirror fills the same copy', async () => {
  const warnings = catchWarnings();
  const [path, mirror] = [freshPath(), freshPath()];
  const trainer = await open(path, { mirror });
  const swaps = (await open(path, { mirror, readOnly: true })).follow({ pollMs: 2 });
  await trainer.save(1, stateAt(1));
  const { value: first } = await swaps.next();
  release(first);
  await trainer.save(2, stateAt(2));
  await trainer.wait();
  rot(itemOf(path, 2));
  const { state } = (await swaps.next()).value;
  expectSame(copyOf(state), stateAt(2));
  expect(state.w.buffer === first.state.w.buffer).toBe(true);
  expect(warnings).toEqual([expect.stringMatching(/in place of the local copy/)]);
});

test.each(['latest', 'best'])(
  'from: %s does not go back from a damaged step to a worse one',
  async (from) => {
    const warnings = catchWarnings();
    const { path, trainer, next } = await followed({ from }, { best: byLoss, keep: [latestN(9)] });
    const saveAt = (step) => trainer.save(step, stateAt(step), { metrics: { loss: -step } });
    for (const step of [1, 2]) await saveAt(step);
    await next();
    await saveAt(3);
    await trainer.delete(2);
    rot(itemOf(path, 3));
    const waiting = next();
    await expect.poll(() => warnings.length).toBe(1);
    expect(await isPending(waiting)).toBe(true);
    await saveAt(4);
    expect((await waiting).step).toBe(4);
  },
);

test('a damaged step leaves the old weights in use, with one warning', async () => {
  const warnings = catchWarnings();
  const { path, trainer, next } = await followed();
  for (const step of [1, 2]) await trainer.save(step, stateAt(step));
  rot(itemOf(path, 2));
  const model = await next();
  await trainer.save(3, stateAt(3));
  rot(itemOf(path, 3));
  const waiting = next();
  await expect.poll(() => warnings.length).toBe(2);
  expect(await isPending(waiting)).toBe(true);
  await trainer.save(4, stateAt(4));
  expectSame([copyOf((await waiting).state), copyOf(model.state)], [stateAt(4), stateAt(1)]);
  expect(warnings).toEqual(
    [2, 3].map((step) => expect.stringMatching(`Step ${step} is not swapped in.*damaged`)),
  );
});

test('outlasts a run that is away for a while', async () => {
  const warnings = catchWarnings();
  const { path, trainer, next } = await followed();
  await trainer.save(1, stateAt(1));
  await next();
  await trainer.save(2, stateAt(2));
  await trainer.close();
  renameSync(path, `${path}-away`);
  const waiting = next();
  await expect.poll(() => warnings.length).toBe(1);
  renameSync(`${path}-away`, path);
  expect([(await waiting).step, warnings]).toEqual([2, [expect.stringMatching(/Cannot follow/)]]);
});

test('a step that vanishes under a swap gives no warning, and is taken if it comes back', async () => {
  const warnings = catchWarnings();
  const trainer = await open();
  await trainer.save(1, stateAt(1));
  const step = join(trainer.path, '1');
  renameSync(step, `${step}-away`);
  const waiting = trainer.follow({ pollMs: 2 }).next();
  expect(await isPending(waiting)).toBe(true);
  renameSync(`${step}-away`, step);
  expect([(await waiting).value.step, warnings]).toEqual([1, []]);
});

test('a step that comes back just after its item was missed is not taken for damaged', async () => {
  const warnings = catchWarnings();
  const trainer = await open();
  await trainer.save(1, stateAt(1));
  const step = join(trainer.path, '1');
  renameSync(step, `${step}-away`);
  const { stepExists } = engine().run;
  const spy = vi.spyOn(engine().run, 'stepExists').mockImplementationOnce((path) => {
    renameSync(`${step}-away`, step);
    return stepExists(path);
  });
  onTestFinished(() => spy.mockRestore());
  const { value } = await trainer.follow({ pollMs: 2, signal: AbortSignal.timeout(30_000) }).next();
  expect([value?.step, warnings]).toEqual([1, []]);
});

test('follows a rewind, and a step that is saved again', async () => {
  const { trainer, next } = await followed();
  for (const step of [1, 2]) await trainer.save(step, stateAt(step));
  release(await next());
  await trainer.rewind(1);
  await trainer.save(2, stateAt(20));
  const again = await next();
  await trainer.rewind(1);
  expectSame([copyOf(again.state), copyOf((await next()).state)], [stateAt(20), stateAt(1)]);
});

test.each(['best', 'lastFinite'])('from: %s passes over other steps', async (from) => {
  catchWarnings();
  const { trainer, next } = await followed({ from }, { best: byLoss, keep: [latestN(9)] });
  const saveAt = (step, loss) =>
    trainer.save(step, { w: Float32Array.of(loss) }, { metrics: { loss } });
  const first = next();
  await saveAt(1, 5);
  await first;
  await saveAt(2, Number.NaN);
  const second = next();
  expect(await isPending(second)).toBe(true);
  await saveAt(3, 4);
  expect([(await first).step, (await second).step]).toEqual([1, 3]);
});

test('ends on a signal, or when the manager closes', async () => {
  const abort = new AbortController();
  const { server, swaps } = await followed({ signal: abort.signal });
  const ends = [swaps.next(), server.follow().next()];
  abort.abort();
  expect((await ends[0]).done).toBe(true);
  await server.close();
  expect((await ends[1]).done).toBe(true);
});

test('refuses bad options, and throws what no later step would mend', async () => {
  const { trainer, server } = await followed();
  await trainer.save(1, stateAt(1));
  await expectFailure(server.follow({ into: {} }).next(), 'INVALID_ARGUMENT', /no option "into"/);
  await expectFailure(server.follow({ item: 'ema' }).next(), 'NOT_FOUND', /no item "ema"/);
  await expectFailure(() => release({ step: 1 }), 'INVALID_ARGUMENT', /manager\.follow/);
  const weights = (await server.follow().next()).value;
  await expectFailure(() => weights.hold(1), 'INVALID_ARGUMENT', /a Worker/);
});
