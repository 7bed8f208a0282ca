import { readdirSync } from 'node:fs';
import { dirname } from 'node:path';
import { inspect as show } from 'node:util';
import { runInNewContext } from 'node:vm';
import fc from 'fast-check';
import { inspect, registerClass, restore, save, Tensor, tensor, verify } from 'tensorkeep';
import { describe, expect, test } from 'vitest';
import { anyDType, anyTree, seed } from '../../support/arbitraries.js';
import { outputOf } from '../../support/child.js';
import { expectFailure, expectSame, noise, randomTensor, storage } from '../../support/data.js';
import { freshPath } from '../../support/files.js';

async function roundTrip(tree, options = {}) {
  const path = freshPath();
  await save(path, tree, options);
  return restore(path);
}

describe('trees come back exactly', () => {
  test('random trees, plainly and through both kinds of template', { tags: 'long' }, async () => {
    const path = freshPath();
    const compression = fc.constantFrom('auto', 'none', 3);
    const property = fc.asyncProperty(
      anyTree,
      compression,
      fc.constantFrom('copy', 'borrow'),
      async (tree, compression, snapshot) => {
        await save(path, tree, { overwrite: true, compression, snapshot });
        const back = await restore(path);
        expectSame(back, tree);
        expect(show(back, { depth: null })).toBe(show(tree, { depth: null })); // The order of keys too.
        expectSame(await restore(path, { like: tree }), tree);
        expectSame(await restore(path, { into: back }), tree);
      },
    );
    await fc.assert(property, { seed, numRuns: 400 });
  });

  test('tensors of several chunks, whatever their shape', async () => {
    const path = freshPath();
    const shape = fc
      .shuffledSubarray([1, 3, 7, 19], { maxLength: 3 })
      .chain((small) =>
        fc
          .tuple(fc.integer({ min: 300_000, max: 2_500_000 }), fc.nat(small.length))
          .map(([count, at]) =>
            small.toSpliced(at, 0, Math.ceil(count / small.reduce((a, b) => a * b, 1))),
          ),
      );
    const property = fc.asyncProperty(
      anyDType,
      shape,
      fc.constantFrom('auto', 'none'),
      async (dtype, shape, compression) => {
        const leaf = randomTensor(dtype, shape);
        await save(path, leaf, { overwrite: true, compression });
        expectSame(await restore(path), leaf);
      },
    );
    await fc.assert(property, { seed, numRuns: 40 });
  });

  test.each(Object.keys(storage))('%s of random bits, of rank 0 and of size 0', async (dtype) => {
    const tree = [[], [0], [3, 0, 2], [1000], [33, 47]].map((shape) => randomTensor(dtype, shape));
    expectSame(await roundTrip(tree), tree);
  });

  test('keys that Orbax would confuse', async () => {
    const leaf = (value) => new Int32Array([value]);
    const long = 'k'.repeat(100_000);
    const tree = {
      'a.b': leaf(1),
      a: { b: leaf(2) },
      'l.0': leaf(3),
      l: [leaf(4)],
      [long]: leaf(5),
      [`${long}2`]: leaf(6),
      map: new Map([
        [1, leaf(7)],
        ['1', leaf(8)],
        [1n, leaf(9)],
      ]),
    };
    expectSame(await roundTrip(tree), tree);
  });

  test('views keep their own bytes only, also of shared and resizable memory', async () => {
    const shared = new SharedArrayBuffer(64);
    const resizable = new ArrayBuffer(16, { maxByteLength: 64 });
    for (const buffer of [shared, resizable]) new Uint8Array(buffer).set(noise(buffer.byteLength));
    const tree = {
      part: new Uint16Array(shared, 6, 5),
      shared,
      tracking: new Int32Array(resizable, 4),
      pooled: Buffer.from('abc'),
    };
    const back = await roundTrip(tree, { snapshot: 'borrow' });
    expectSame(back, tree);
    expect(back.part.buffer).toBe(back.shared);
    expect(back.tracking.buffer.byteLength).toBe(12);
    expect((await roundTrip({ part: tree.part })).part.buffer.byteLength).toBe(10);
  });

  test('an invalid Date, a huge bigint and a long string', async () => {
    const tree = { big: -(7n ** 100_000n), text: `${'x'.repeat(2 ** 20 - 1)}😀\0` };
    expectSame(await roundTrip(tree), tree);
    expect((await roundTrip(new Date(Number.NaN))).getTime()).toBeNaN();
  });

  test('objects of another realm, as under Jest', async () => {
    const tree = runInNewContext(
      '({ list: [new Float32Array([1, 2])], map: new Map([["a", new Date(5)]]) })',
    );
    expectSame(await roundTrip(tree), {
      list: [new Float32Array([1, 2])],
      map: new Map([['a', new Date(5)]]),
    });
  });

  test('a structure that changes in one small way is not taken for the one before', async () => {
    const bits = new Uint16Array(6).fill(7);
    const trees = [
      { a: bits, n: 1 },
      { a: bits, n: 1.5 },
      { a: bits, n: 'x' },
      { b: bits, n: 'x' },
      { b: tensor(bits), n: 'x' },
      { b: tensor(bits, { dtype: 'float16' }), n: 'x' },
      { b: tensor(bits, { dtype: 'float16', shape: [2, 3] }), n: 'x' },
    ];
    for (const tree of [...trees, ...trees]) expectSame(await roundTrip(tree), tree);
  });
});

describe('registered classes', () => {
  class Adam {
    constructor(moment, step) {
      this.moment = moment;
      this.step = step;
    }
  }
  registerClass(Adam, {
    name: 'Adam',
    save: ({ moment, step }) => ({ moment, step }),
    restore: ({ moment, step }) => new Adam(moment, step),
  });
  const tree = { optimizer: new Adam(new Float32Array([1, 2]), 3) };

  test('come back as instances, and into their own buffers', async () => {
    const path = freshPath();
    await save(path, tree);
    expectSame(await restore(path), tree);
    const into = { optimizer: new Adam(new Float32Array(2), 0) };
    expectSame(await restore(path, { into }), tree);
    expectSame(into.optimizer.moment, tree.optimizer.moment);
  });

  test('are named where they are not registered, and open as plain data through a template', async () => {
    const path = freshPath();
    await save(path, tree);
    const output = await outputOf(
      { path },
      `
      await restore(path).catch((error) => console.log(error.code, error.message));
      console.log((await restore(path, { like: (await inspect(path)).tree })).optimizer.moment.data.join());`,
    );
    expect(output).toMatch(
      /^UNSUPPORTED .*optimizer is an instance of "Adam"; call registerClass.*\n1,2$/,
    );
  });

  test('cannot share a name or replace a built-in class', async () => {
    const codec = { name: 'Adam', save: () => 1, restore: () => ({}) };
    await expectFailure(() => registerClass(class {}, codec), 'INVALID_ARGUMENT', /another class/);
    await expectFailure(
      () => registerClass(Map, codec),
      'INVALID_ARGUMENT',
      /Map is saved as it is/,
    );
    await expectFailure(() => registerClass(class {}, { name: 'x' }), 'INVALID_ARGUMENT', /save/);
  });
});

describe('what cannot be saved is refused with its path, before anything is written', () => {
  const cycle = { list: [] };
  cycle.list.push(cycle);
  const detached = new Float32Array(4);
  const detachedTensor = tensor(detached);
  structuredClone(detached.buffer, { transfer: [detached.buffer] });

  test.each([
    [{ a: [0, () => {}] }, /at a\[1\]: it is a function/],
    [{ 'a b': Symbol() }, /at \["a b"\]: it is a symbol/],
    [{ a: { [Symbol('s')]: 1 } }, /at a: it has the key Symbol\(s\)/],
    [cycle, /at list\[0\]: it contains itself/],
    [{ model: new (class Model {})() }, /at model: it is an instance of Model; register/],
    [{ list: new (class Stack extends Array {})() }, /instance of Stack/],
    [{ later: Promise.resolve() }, /at later: .*await it first/],
    [{ list: Object.assign([1], { note: 2 }) }, /at list: .*"note"/],
    [{ list: Object.assign(Array(2000).fill(1), { note: 2 }) }, /at list: .*"note"/],
    [{ w: detached }, /at w: its buffer was transferred/],
    [{ w: detachedTensor }, /at w: its buffer was transferred/],
    [
      {
        a: {
          get b() {
            throw new Error('no');
          },
        },
      },
      /at a: no/,
    ],
    [{ '\u001b[2J\u009b': () => {} }, /\["\\u001b\[2J\\u009b"\]/],
  ])('%#', async (tree, message) => {
    const path = freshPath();
    await expectFailure(() => save(path, tree), 'INVALID_ARGUMENT', message);
    expect(readdirSync(dirname(path))).toEqual([]);
  });
});

describe('tensor()', () => {
  test('is a view with the dtype and length of its array', () => {
    const data = new Float32Array(6);
    expect(tensor(data)).toMatchObject({ shape: [6], dtype: 'float32' });
    expect(tensor(data, { shape: [2, 3] }).data).toBe(data);
    expect(tensor(data, { dtype: 'complex64' }).shape).toEqual([3]);
    expect(tensor(data)).toBeInstanceOf(Tensor);
  });

  test.each([
    [[1, 2], {}, /must be a typed array/],
    [new Float32Array(6), { shape: [2, 2] }, /float32\[2, 2\] needs .* length 4, .* length 6/],
    [new Float32Array(6), { shape: [-2, -3] }, /non-negative integers/],
    [new Float32Array(6), { dtype: 'bfloat16' }, /must be a Uint16Array/],
    [new Float32Array(6), { dtype: 'f32' }, /one of 'bool'/],
    [new Float32Array(6), { dims: [6] }, /no option "dims"/],
    [new Float32Array(6), [2, 3], /must be an object/],
  ])('refuses bad arguments %#', (data, options, message) =>
    expectFailure(() => tensor(data, options), 'INVALID_ARGUMENT', message),
  );
});

test('inspect and verify describe the tree, its tensors and the metadata', async () => {
  const path = freshPath();
  const metadata = { loss: Number.NaN, tokens: 10n ** 30n, tags: new Set(['a']) };
  const before = Date.now();
  const report = await save(
    path,
    { layers: [randomTensor('bfloat16', [20, 30])], step: 7 },
    { metadata },
  );
  const info = await inspect(path);
  const leaf = {
    path: 'layers[0]',
    kind: 'Tensor',
    dtype: 'bfloat16',
    shape: [20, 30],
    bytes: 1200,
    storedBytes: 1220,
  };
  expect(info).toMatchObject({
    path,
    bytes: 1200,
    storedBytes: report.storedBytes,
    tree: { layers: [leaf], step: 7 },
    tensors: [leaf],
  });
  expectSame(info.metadata, metadata);
  expect(info.committedAt.getTime()).toBeGreaterThanOrEqual(before);
  expectSame(await verify(path), info);
});
