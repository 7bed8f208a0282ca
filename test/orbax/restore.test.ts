import { join } from 'node:path';
import fc from 'fast-check';
import { cpuDevices, devicePut, inspect, Mesh, save, tensor } from 'tensorkeep';
import { expect, test } from 'vitest';
import { anyTree, seed } from '../support/arbitraries.js';
import { root } from '../support/child.js';
import { noise, randomTensor, storage, weights } from '../support/data.js';
import { dataFilesIn, flipBit, freshPath } from '../support/files.js';
import { describe, python } from './python.js';

const describeAll = (tree) =>
  Object.fromEntries(Object.entries(tree).map(([key, leaf]) => [key, describe(leaf)]));
const saved = async (tree, options = {}) => (await save(freshPath(), tree, options)).path;

test.each(['standard', 'pytree', 'v1'])(
  'every dtype and rank, however compressed, through the %s reader',
  async (reader) => {
    const shapes = [[], [0, 3], [5], [37, 41], [2, 3, 4, 5]];
    const tree = Object.fromEntries(
      Object.keys(storage).flatMap((dtype) =>
        shapes.map((shape) => [`${dtype}-${shape.length}-${shape[0]}`, randomTensor(dtype, shape)]),
      ),
    );
    const paths = await Promise.all(
      ['auto', 'none', 5].map((compression) => saved(tree, { compression })),
    );
    expect(python('restore', { paths, reader })).toEqual(
      paths.map(() => ({ tree: describeAll(tree) })),
    );
  },
);

test('short last blocks, unsplit blocks, overhanging chunks and every coding of a plane', async () => {
  const tree = {};
  for (const count of [64, 127, 128, 129, 255, 65_537, 131_073, 262_147, 1_048_583]) {
    const values = weights(count);
    tree[`f32-${count}`] = tensor(values);
    tree[`f64-${count}`] = tensor(Float64Array.from(values));
    tree[`bf16-${count}`] = tensor(
      new Uint16Array(values.buffer).filter((_, i) => i % 2 === 1),
      { dtype: 'bfloat16' },
    );
    tree[`counter-${count}`] = tensor(Int32Array.from(values, (_, i) => i));
    tree[`repeats-${count}`] = tensor(values.map((_, i) => values[i % 50]));
    tree[`mask-${count}`] = tensor(
      Uint8Array.from(values, (value) => value > 0.01),
      { dtype: 'bool' },
    );
    tree[`zeros-${count}`] = tensor(new Float32Array(count));
  }
  tree.overhang = tensor(weights(3 * 1031 * 1021), { shape: [3, 1031, 1021] });
  tree.files = randomTensor('uint16', [5000, 4001]);
  expect(python('restore', { paths: [await saved(tree)] })).toEqual([{ tree: describeAll(tree) }]);
});

test('a tree of 10,000 leaves', async () => {
  const tree = Object.fromEntries(
    Array.from({ length: 10_000 }, (_, i) => [`w${i}`, tensor(weights(256, i))]),
  );
  expect(python('restore', { paths: [await saved(tree)] })).toEqual([{ tree: describeAll(tree) }]);
});

test("JavaScript's structures and primitives become Python's", async () => {
  const w = tensor(noise(3));
  const cases = [
    [
      {
        step: 7,
        rate: 0.5,
        on: true,
        name: 'é',
        none: null,
        gone: undefined,
        nan: Number.NaN,
        big: 2n ** 70n,
        when: new Date(0),
      },
      {
        step: 7,
        rate: 0.5,
        on: true,
        name: 'é',
        none: null,
        gone: null,
        nan: 'float nan',
        big: `${2n ** 70n}`,
        when: '1970-01-01T00:00:00.000Z',
      },
    ],
    [
      {
        list: [w, [], {}],
        set: new Set([1]),
        map: new Map([[1, w]]),
        'layer.0/kernel': w,
        'a/b': 'text',
      },
      {
        list: [describe(w), [], {}],
        set: [1],
        map: { 1: describe(w) },
        'layer.0/kernel': describe(w),
        'a%2Fb': 'text',
      },
    ],
    [
      { 'a.b': 1, a: { b: 2 } },
      { 'a%2Eb': 1, a: { b: 2 } },
    ],
    [w, { value: describe(w) }],
    [[w], [describe(w)]],
    [{}, { value: {} }],
    [{ only: 'text' }, { only: 'text' }],
  ];
  const paths = await Promise.all(cases.map(([tree]) => saved(tree)));
  expect(python('restore', { paths })).toEqual(cases.map(([, tree]) => ({ tree })));
});

test('random trees with awkward keys, and the golden checkpoint, keep every tensor', async () => {
  const paths = await Promise.all(
    fc.sample(anyTree, { seed, numRuns: 150 }).map((tree) => saved({ tree })),
  );
  paths.push(join(root, 'test/golden/v1'));
  for (const [i, result] of python('restore', { paths }).entries()) {
    const found = JSON.stringify(result).match(/\w+\[[\d, ]*\](?= [0-9a-f]{40})/g) ?? [];
    const expected = (await inspect(paths[i])).tensors.map(
      ({ dtype, shape }) => `${dtype}[${shape.join(', ')}]`,
    );
    expect({ error: result.error, found: found.sort() }).toEqual({ found: expected.sort() });
  }
});

test('Orbax sees the metadata and the time of the commit, and notices a flipped bit', async () => {
  const path = await saved({ w: weights(1000) }, { metadata: { run: 'a', loss: 0.25 } });
  expect(python('metadata', { path })).toEqual({
    custom: { run: 'a', loss: 0.25 },
    committedMs: (await inspect(path)).committedAt.getTime(),
  });
  flipBit(join(path, dataFilesIn(path)[0]), 100);
  expect(python('restore', { paths: [path] })[0].error).toMatch(/checksum|digest/i);
});

test('shared objects are spelt out for Python, unless that is too much', async () => {
  const w = tensor(noise(2000));
  const [small, large] = [
    { w, rate: 0.5 },
    { w, list: Array(6000).fill(null) },
  ];
  const paths = [await saved([small, small, w]), await saved([large, large, large, w])];
  const [spelt, noted] = python('restore', { paths });
  expect(spelt.tree).toEqual([
    { w: describe(w), rate: 0.5 },
    { w: describe(w), rate: 0.5 },
    describe(w),
  ]);
  expect(noted.tree.slice(1)).toEqual([
    '(the same object as [0])',
    '(the same object as [0])',
    describe(w),
  ]);
});

test('Orbax restores sharded tensors sharded, and those that JAX cannot shard as NumPy arrays', async () => {
  const mesh = new Mesh(cpuDevices(4), { data: 2, model: 2 });
  const tree = {
    columns: randomTensor('float32', [1500, 2000]),
    both: randomTensor('bfloat16', [8, 3]),
    'replicated?>': randomTensor('int32', [5]),
    part: randomTensor('uint8', [6]),
    uneven: randomTensor('float32', [7, 5]),
    wide: randomTensor('int64', [4]),
  };
  const placed = await devicePut(tree, {
    columns: mesh.sharding(null, 'model'),
    both: mesh.sharding(['model', 'data']),
    'replicated?>': mesh.sharding(),
    part: mesh.select({ data: 1 }).sharding('model'),
    uneven: mesh.sharding('data', 'model'),
    wide: mesh.sharding('data'),
  });
  const path = await saved(placed);
  const env = { XLA_FLAGS: '--xla_force_host_platform_device_count=4' };
  expect(python('restore', { paths: [path] }, env)).toEqual([{ tree: describeAll(tree) }]);
  const shardsOf = ({ shards }) =>
    Object.fromEntries(shards.map(({ device, start, shape }) => [device.id, { start, shape }]));
  const { uneven, wide, ...even } = placed;
  expect(python('shards', { path }, env)).toEqual(
    Object.fromEntries(Object.entries(even).map(([key, leaf]) => [key, shardsOf(leaf)])),
  );
});
