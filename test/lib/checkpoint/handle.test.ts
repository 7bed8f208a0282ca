import { once } from 'node:events';
import { readFileSync, utimesSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { Worker } from 'node:worker_threads';
import {
  exportSafetensors,
  inspect,
  openCheckpoint,
  restore,
  restoreSlice,
  save,
  Tensor,
  tensor,
  toNumbers,
} from 'tensorkeep';
import { describe, expect, test } from 'vitest';
import { outputOf } from '../../support/child.js';
import { expectFailure, expectSame, randomTensor } from '../../support/data.js';
import { dataFilesIn, flipBit, freshPath, scratch } from '../../support/files.js';
import { listen, sendBytes, setEnv, startHub } from '../../support/web.js';

const w = tensor(Float32Array.of(1, 2, 3, 4, 5, 6), { shape: [2, 3] });
const half = randomTensor('bfloat16', [2, 2]);
const state = {
  layers: [{ w }, { w: half }],
  'head.weight': w,
  counts: Int32Array.of(7, 8),
  step: 3,
};

async function saved(tree = state, write = save) {
  const path = freshPath();
  await write(path, tree);
  return path;
}

async function collect(entries) {
  const all = [];
  for await (const entry of entries) all.push(entry);
  return all;
}

test('a handle lists, reads, slices and restores', async () => {
  const path = await saved();
  await using checkpoint = await openCheckpoint(path);
  expectSame({ ...checkpoint }, await inspect(path));
  expect(['layers[1].w', 'layers', 'step', 'a['].map((one) => checkpoint.has(one))).toEqual([
    true,
    false,
    false,
    false,
  ]);
  expectSame(await checkpoint.read('head.weight'), w);
  expectSame(await checkpoint.read('counts'), tensor(state.counts));
  expectSame(
    await checkpoint.slice('layers[0].w', [null, [1, 3]], { cast: 'int8' }),
    tensor(Int8Array.of(2, 3, 5, 6), { shape: [2, 2] }),
  );
  expect(checkpoint.get('layers.1.w')).toMatchObject({ shape: [2, 2], dtype: 'bfloat16' });
  expectSame(await checkpoint.restore(), state);
  expectSame(await checkpoint.restore({ select: 'step' }), { step: 3 });

  await expectFailure(checkpoint.read('absent'), 'NOT_FOUND', /no tensor at absent/);
  await expectFailure(
    checkpoint.read('counts', { cast: 'complex64' }),
    'INVALID_ARGUMENT',
    /complex/,
  );
  await expectFailure(checkpoint.slice('counts', [[0, 3]]), 'INVALID_ARGUMENT', /within 0 to 2/);
  await expectFailure(checkpoint.read(3), 'INVALID_ARGUMENT', /must be a string/);
});

test('an iteration gives each name, with select and cast', async () => {
  await using checkpoint = await openCheckpoint(await saved());
  expectSame(await collect(checkpoint), [
    ['layers.0.w', w],
    ['layers.1.w', half],
    ['head.weight', w],
    ['counts', tensor(state.counts)],
  ]);
  expectSame(await collect(checkpoint.entries({ select: 'layers[1]', cast: 'float32' })), [
    ['layers.1.w', tensor(toNumbers(half), { shape: [2, 2] })],
  ]);
});

describe.each([
  ['nested', save],
  ['flat', exportSafetensors],
])('among %s keys', (_, write) => {
  test.each(['model.layers[0].w', 'model.layers.0.w', '**.0.w', 'model.*.*.w'])(
    '%s means the same to select, restoreSlice and a handle',
    async (path) => {
      const file = await saved({ model: { layers: [{ w, b: half }] } }, write);
      expect((await inspect(file)).tensors).toHaveLength(2);
      await using checkpoint = await openCheckpoint(file);
      expectSame(await collect(checkpoint.entries({ select: path })), [['model.layers.0.w', w]]);
      expectSame(await restoreSlice(file, path), w);
      expectSame(await checkpoint.read(path), w);
    },
  );
});

test('each name and each path leads back to its own tensor', async () => {
  const one = (value) => tensor(Int8Array.of(value));
  const tree = {
    a: { b: one(0) },
    'a.b': one(1),
    'c[0]': one(2),
    c: [one(3)],
    '*': one(4),
    '': one(5),
    'd[': one(6),
  };
  await using checkpoint = await openCheckpoint(await saved(tree));
  const names = (await collect(checkpoint)).map(([name]) => name);
  expect(checkpoint.keys()).toEqual(names);
  for (const paths of [names, checkpoint.tensors.map(({ path }) => path)])
    for (const [i, path] of paths.entries()) expectSame(await checkpoint.read(path), one(i));
  await expectFailure(checkpoint.read('**.b'), 'INVALID_ARGUMENT', /stands for 2 tensors/);

  await using lone = await openCheckpoint(await saved(w));
  expectSame(await collect(lone), [['(root)', w]]);
  expectSame(await lone.read('(root)'), w);
});

test('a failed read spoils no other', async () => {
  const good = randomTensor('uint8', [1000], 2);
  const path = await saved({ bad: randomTensor('uint8', [1000]), good });
  flipBit(join(path, dataFilesIn(path)[0]), 100);
  await using checkpoint = await openCheckpoint(path);
  await expectFailure(checkpoint.read('bad'), 'CORRUPT', /bad/);
  expectSame(await checkpoint.read('good'), good);
});

test('a handle keeps its version when the checkpoint is replaced', async () => {
  const path = await saved();
  await using checkpoint = await openCheckpoint(path);
  await save(path, { other: half }, { overwrite: true });
  expectSame(await checkpoint.restore(), state);
});

test('a file that is written over in place is an error, and never a mix of two', async () => {
  const [path, other] = await Promise.all(
    [w, tensor(w.data.toReversed(), { shape: w.shape })].map((w) =>
      saved({ w }, exportSafetensors),
    ),
  );
  utimesSync(path, 0, 0);
  await using checkpoint = await openCheckpoint(path);
  expectSame(await checkpoint.read('w'), w);
  writeFileSync(path, readFileSync(other));
  await expectFailure(checkpoint.read('w'), 'IO', /changed while it was being read/);
});

test('close waits for the reads under way, and refuses later ones', async () => {
  const checkpoint = await openCheckpoint(readFileSync(await saved({ w }, exportSafetensors)));
  const reading = checkpoint.read('w');
  await Promise.all([checkpoint.close(), checkpoint.close()]);
  expectSame(await reading, w);
  await expectFailure(checkpoint.read('w'), 'INVALID_ARGUMENT', /has been closed/);
  await expectFailure(collect(checkpoint), 'INVALID_ARGUMENT', /has been closed/);
});

test('a handle to a URL parses once, and outlives a failure of its server', async () => {
  const big = randomTensor('float32', [256, 256]);
  const bytes = readFileSync(await saved({ big }, exportSafetensors));
  let isDown = false;
  const site = await listen((request, response) => {
    if (isDown) response.writeHead(503).end();
    else sendBytes(request, response, bytes, { headers: { etag: '"1"' } });
  });
  await using checkpoint = await openCheckpoint(`${site.url}/m`);
  isDown = true;
  await expectFailure(checkpoint.slice('big', [[200, 201]]), 'IO', /503/);
  isDown = false;
  site.requests.length = 0;
  expectSame(
    (await checkpoint.slice('big', [[200, 201]])).data,
    big.data.slice(200 * 256, 201 * 256),
  );
  expect(site.requests).toHaveLength(1);
});

test("a handle fills the Hub's cache only when it has read everything", async () => {
  const hub = await startHub();
  const folder = scratch();
  await exportSafetensors(join(folder, 'model.safetensors'), { w, half });
  hub.push(folder);
  await using checkpoint = await openCheckpoint('hf://acme/tiny');
  setEnv({ HF_HUB_OFFLINE: '1' });
  for await (const _ of checkpoint) break;
  await expectFailure(restore('hf://acme/tiny'), 'NOT_FOUND', /offline/);
  await collect(checkpoint);
  expectSame(await restore('hf://acme/tiny'), { w, half });
  expectSame(await checkpoint.restore(), { w, half });
});

test('an iteration stays near the budget', async () => {
  const file = join(scratch(), 'm.safetensors');
  const output = await outputOf(
    { file },
    `configure({ memoryBudget: 16 * MiB });
    const leaf = tensor(new Uint8Array(4 * MiB).fill(1));
    await exportSafetensors(file, Array.from({ length: 64 }, () => leaf));
    const before = process.resourceUsage().maxRSS;
    let sum = 0;
    for await (const [, { data }] of await openCheckpoint(file)) sum += data.at(-1);
    console.log(sum, (process.resourceUsage().maxRSS - before) / 1024 < 128);`,
  );
  expect(output).toBe('64 true');
});

describe('workers', () => {
  test('share what was restored into shared memory', async () => {
    const kinds = {
      w,
      floats: Float32Array.of(1),
      buffer: Buffer.of(2),
      view: new DataView(new ArrayBuffer(2)),
    };
    const path = await saved({ ...kinds, raw: new ArrayBuffer(3) });
    const { raw, ...tree } = await restore(path, { shared: true });
    expect(raw).toEqual(new SharedArrayBuffer(3));
    expectSame(tree, kinds);
    for (const leaf of [tree.w.data, tree.floats, tree.buffer, tree.view])
      expect(leaf.buffer).toBeInstanceOf(SharedArrayBuffer);

    const row = await restoreSlice(path, 'w', [[1, 2]], { shared: true });
    const code = 'require("node:worker_threads").workerData.data.fill(9)';
    await once(new Worker(code, { eval: true, workerData: row }), 'exit');
    expect([...row.data]).toEqual([9, 9, 9]);
  });

  test('save, export and fill a Tensor that was posted to them as that Tensor', async () => {
    const [path, file] = [freshPath(), freshPath()];
    await outputOf(
      { path, file },
      `const w = fromNumbers([1, 2, 3, 4], { dtype: 'bfloat16', shape: [2, 2] });
      const worker = startWorker(\`
        const { path, file, tree } = workerData;
        await save(path, tree);
        await exportSafetensors(file, tree);
        tree.w.data.fill(0);
        await restore(path, { into: tree });
        parentPort.postMessage(toNumbers(tensor(tree.w)));\`, { path, file, tree: { w } });
      assert.deepEqual(await once(worker, 'message'), [Float32Array.of(1, 2, 3, 4)]);
      for (const written of [path, file]) assert.deepEqual(await restore(written), { w });`,
    );
  });

  test('leave other objects with those keys as they are', async () => {
    const tree = {
      misfit: { shape: [5], dtype: 'float32', data: w.data },
      otherClass: { shape: [6], dtype: 'int32', data: w.data },
      more: { ...w, name: 'w' },
    };
    const back = await restore(await saved(tree));
    expectSame(back, tree);
    expect(back.more).not.toBeInstanceOf(Tensor);
  });
});
