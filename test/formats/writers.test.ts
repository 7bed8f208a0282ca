import { cpSync, mkdtempSync, readdirSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import {
  convert,
  cpuDevices,
  deviceGet,
  dispose,
  exportSafetensors,
  inspect,
  Mesh,
  restore,
  restoreSlice,
  save,
  tensor,
  verify,
} from 'tensorkeep';
import { afterAll, describe, expect, test } from 'vitest';
import { outputOf } from '../support/child.js';
import { expectFailure, expectSame, MiB, randomTensor, storage } from '../support/data.js';
import { flipBit, freshPath, scratch } from '../support/files.js';
import { expectRowsOfWholeReads } from '../support/rows.js';
import { describeTree, python } from './support.js';

const root = mkdtempSync(join(tmpdir(), 'tensorkeep-formats-'));
afterAll(() => rmSync(root, { recursive: true, force: true }));
const expected = python('write_all', { path: root });
const at = (name) => join(root, name);

function copyOf(name) {
  const path = freshPath();
  cpSync(at(name), path, { recursive: true });
  return path;
}

function formatOf(name) {
  if (name.startsWith('numpy/')) return name.slice(-3);
  return /^(safetensors|flax)\//.exec(name)?.[1] ?? 'orbax';
}

test.each(Object.keys(expected))('%s restores, verifies and converts', async (name) => {
  expect(describeTree(await restore(at(name)))).toEqual(expected[name]);
  const { format, hasChecksums } = await verify(at(name));
  expect([format, hasChecksums]).toEqual([formatOf(name), name.endsWith('.npz')]);
  if (name.includes('large')) return;
  const copy = freshPath();
  await convert(at(name), copy);
  expect(describeTree(await restore(copy))).toEqual(expected[name]);
});

// In these, each element is its own number.
const counting = Object.keys(expected).filter((name) => /large|^zarr\/(?!zeros)/.test(name));

describe.each(counting)('%s', (name) => {
  const wrap = (leaf) => (name.endsWith('.npy') ? leaf : { w: leaf });
  const unwrap = (tree) => (name.endsWith('.npy') ? tree : tree.w);
  const partial = name.endsWith('.msgpack');

  test('fills a template, is sharded, is cast, and is read in part', async () => {
    const [{ shape, path }] = (await inspect(at(name))).tensors;
    const all = new Int32Array(shape.reduce((a, b) => a * b));
    for (let i = 0; i < all.length; i++) all[i] = i;

    const target = tensor(new Float64Array(all.length), { shape });
    await restore(at(name), { into: wrap(target), cast: true, partial: partial && (() => {}) });
    expectSame(target.data, new Float64Array(all));

    const sharding = new Mesh(cpuDevices(4), { a: 2, b: 2 }).sharding('a', 'b');
    const placed = await restore(at(name), {
      like: wrap({ shape, dtype: 'int32', sharding }),
      partial: partial && (() => {}),
    });
    expectSame(unwrap(await deviceGet(placed)).data, all);
    dispose(placed);

    const [rows, columns, depth = 1] = shape;
    const slice = await restoreSlice(at(name), path, [
      [rows - 3, rows - 1],
      [4, 7],
    ]);
    const row = (i) => [...all.subarray((i * columns + 4) * depth, (i * columns + 7) * depth)];
    expect([...slice.data]).toEqual([...row(rows - 3), ...row(rows - 2)]);
    await expectRowsOfWholeReads(at(name), [path]);
  });
});

test('chunks larger than the buffers stream through the least budget', async () => {
  const names = counting.filter((name) => name.includes('large'));
  const directory = scratch();
  const peak = await outputOf(
    { paths: names.map(at), directory },
    `
    configure({ memoryBudget: 16 * MiB });
    for (const [i, path] of paths.entries()) await convert(path, directory + '/' + i + '.safetensors');
    console.log(memoryStats().peak);`,
  );
  expect(Number(peak)).toBeLessThanOrEqual(16 * MiB);
  for (const [i, name] of names.entries()) {
    const back = describeTree(await restore(join(directory, `${i}.safetensors`)));
    expect(Object.values(back)).toEqual([expected[name].w ?? expected[name]]);
  }
});

test('notes and the time of commit are shown', async () => {
  expect((await inspect(at('safetensors/single.safetensors'))).metadata).toEqual({ note: 'é' });
  for (const run of ['train-state', 'v1']) {
    expect(await inspect(at(`orbax_steps/${run}`))).toMatchObject({
      metadata: { run },
      committedAt: expect.any(Date),
    });
  }
});

test('what is not read gets a reason', async () => {
  await expectFailure(restore(at('orbax_steps/run')), 'NOT_FOUND', /with the steps 2, 10;/);
  await expectFailure(restore(at('numpy/structured.npy')), 'UNSUPPORTED', /structured array/);
  await expectFailure(restore(at('zarr/blosc')), 'UNSUPPORTED', /compressor 'blosc'/);
  await expectFailure(restore(at('unfinished')), 'NOT_FOUND', /not finished/);
  const [pending] = readdirSync(at('unfinished'));
  await expectFailure(restore(at(`unfinished/${pending}`)), 'CORRUPT', /not finished/);
  await expectFailure(restore(copyOf(`unfinished/${pending}`)), 'CORRUPT', /not finished/);
});

test('a lost chunk costs its array and no other, and is never read as zeros', async () => {
  for (const [layout, chunk] of [
    ['files-zarr2-zstd', 'chunked/0.0'],
    ['files-zarr3-raw', 'chunked/c/0/0'],
  ]) {
    const path = copyOf(`orbax_layouts/${layout}`);
    rmSync(join(path, chunk));
    const { problems } = await expectFailure(restore(path), 'CORRUPT', /the chunk is missing/);
    expect(problems.map(({ path }) => path)).toEqual(['chunked']);
  }
  const path = copyOf('zarr/two-processes');
  rmSync(join(path, 'ocdbt.process_1'), { recursive: true });
  await expectFailure(restore(path), 'CORRUPT', /missing|lost/);
});

test('arrays that have lost their tree are not taken for plain files', async () => {
  const path = copyOf('orbax_layouts/many-files');
  rmSync(join(path, '_METADATA'));
  await expectFailure(restore(path), 'CORRUPT', /_METADATA: the file is missing/);
});

test('a damaged index of subchunks is noticed by its checksum', async () => {
  const path = copyOf('zarr/index-start-checked');
  flipBit(join(path, 'w/c/0/0/0'), 0);
  await expectFailure(restore(path), 'CORRUPT', /index of the chunk/);
});

test('Orbax reads the small dtypes that we save, and we those that it saves', async () => {
  const names = 'e3m4 e4m3fn e4m3fnuz e4m3b11fnuz e5m2 e5m2fnuz'
    .split(' ')
    .map((kind) => `float8_${kind}`)
    .concat('float4_e2m1fn', 'int4', 'int2');
  const everyPattern = (dtype) =>
    tensor(Uint8Array.from(Array(2 ** Number(/\d/.exec(dtype)[0])).keys()), { dtype });
  const tree = Object.fromEntries(names.toSorted().map((dtype) => [dtype, everyPattern(dtype)]));
  const [ours, theirs] = [freshPath(), scratch()];
  await save(ours, tree);
  expect(python('exchange_small_dtypes', { ours, theirs, names })).toEqual(describeTree(tree));
  for (const zarrVersion of ['2', '3']) expectSame(await restore(join(theirs, zarrVersion)), tree);
});

test("Python's safetensors reads what we export, single and sharded", async () => {
  const dtypes = Object.keys(storage).filter((dtype) => dtype !== 'complex128');
  const tree = {
    ...Object.fromEntries(dtypes.map((dtype, i) => [dtype, randomTensor(dtype, [3, 5], i)])),
    'é.scalar': randomTensor('float32', []),
    empty: randomTensor('int8', [0, 2]),
    large: randomTensor('float32', [1500, 1001]),
  };
  const [file, source, shards] = [join(scratch(), 'a.safetensors'), freshPath(), freshPath()];
  await exportSafetensors(file, tree, { metadata: { format: 'pt' } });
  await save(source, { ...tree, step: 3 });
  await convert(source, shards, { maxShardBytes: 200 });
  expect(readdirSync(shards).length).toBeGreaterThan(4);
  expect(python('load_safetensors', { paths: [file, shards] })).toEqual([
    { metadata: { format: 'pt' }, tensors: describeTree(tree) },
    { metadata: { step: '3' }, tensors: describeTree(tree) },
  ]);
});
