import { existsSync, readdirSync, readFileSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import fc from 'fast-check';
import {
  concatenate,
  convert,
  cpuDevices,
  devicePut,
  exportSafetensors,
  fromNumbers,
  inspect,
  lazyTensor,
  openCheckpoint,
  registerClass,
  restore,
  save,
  split,
  tensor,
  transpose,
} from 'tensorkeep';
import { describe, expect, test } from 'vitest';
import { expectFailure, expectSame, randomTensor } from '../../support/data.js';
import { filesIn, freshPath, scratch } from '../../support/files.js';
import { startHub } from '../../support/web.js';

const floats = (shape, ...values) => tensor(Float32Array.from(values), { shape });
const w = floats([2, 3], 1, 2, 3, 4, 5, 6);
const lazily = (source) => lazyTensor(source, () => source);

/** The bytes of each element, by its indices. */
function elementsOf({ shape, data }) {
  const bytes = Buffer.from(data.buffer, data.byteOffset, data.byteLength);
  const places = shape.reduce(
    (all, length) => all.flatMap((place) => Array.from({ length }, (_, i) => [...place, i])),
    [[]],
  );
  const size = bytes.length / places.length;
  return places.map((place, i) => [place, bytes.toString('hex', i * size, (i + 1) * size)]);
}
const asObject = (elements) => Object.fromEntries(elements);

describe('transpose, split and concatenate', () => {
  const dtype = fc.constantFrom('uint8', 'bfloat16', 'float32', 'int64', 'complex128');
  const shape = fc.oneof(
    fc.array(fc.nat(4), { maxLength: 5 }),
    fc.array(fc.integer({ min: 30, max: 66 }), { minLength: 2, maxLength: 2 }),
  );
  const tensors = fc.tuple(dtype, shape).map((spec) => randomTensor(...spec));
  const settings = { numRuns: 60, seed: Number(process.env.TEST_SEED ?? 1) };

  test('a transposition moves each element to its place', () => {
    const axesOf = ({ shape }) =>
      fc.shuffledSubarray([...shape.keys()], { minLength: shape.length });
    const cases = tensors.chain((source) => fc.tuple(fc.constant(source), axesOf(source)));
    const property = fc.property(cases, ([source, axes]) => {
      const moved = elementsOf(source).map(([place, bits]) => [
        axes.map((axis) => place[axis]),
        bits,
      ]);
      const result = transpose(source, axes);
      expect(result.shape).toEqual(axes.map((axis) => source.shape[axis]));
      expectSame(asObject(elementsOf(result)), asObject(moved));
    });
    fc.assert(property, settings);
  });

  test.each(['int8', 'int16', 'int32'])('so it does in planes of many squares of %s', (dtype) => {
    for (const [rows, columns] of [
      [16, 64],
      [83, 149],
      [3, 70],
    ]) {
      const source = randomTensor(dtype, [2, rows, columns]);
      const wanted = source.data.map((_, at) => {
        const [row, plane, column] = [
          at % rows,
          Math.floor(at / rows) % 2,
          Math.floor(at / rows / 2),
        ];
        return source.data[(plane * rows + row) * columns + column];
      });
      expectSame(transpose(source, [2, 0, 1]).data, wanted);
    }
  });

  test('a split gives the parts, and they join to the whole', () => {
    const property = fc.property(tensors, fc.nat(), fc.nat(), (source, anyAxis, anyCut) => {
      fc.pre(source.shape.length > 0);
      const axis = anyAxis % source.shape.length;
      const cut = anyCut % (source.shape[axis] + 1);
      const parts = split(source, [cut, source.shape[axis] - cut], axis);
      const after = elementsOf(source).filter(([place]) => place[axis] >= cut);
      expectSame(
        elementsOf(parts[1]),
        after.map(([place, bits]) => [place.with(axis, place[axis] - cut), bits]),
      );
      expectSame(concatenate(parts, axis - source.shape.length), source);
    });
    fc.assert(property, settings);
  });

  test('of lazy and stored tensors are lazy', async () => {
    const path = freshPath();
    await save(path, { w });
    await using checkpoint = await openCheckpoint(path);
    for (const source of [lazily(w), checkpoint.get('w')]) {
      const [, second, third] = split(source, 3, 1);
      const result = transpose(concatenate([third, floats([2, 1], 0, 0), second], -1));
      expect(result.shape).toEqual([3, 2]);
      expectSame(await result.read(), floats([3, 2], 3, 6, 0, 0, 2, 5));
    }
  });

  test.each([
    [() => transpose(w, [0, 0]), /each of its axes once/],
    [() => transpose(w, [0]), /each of its axes once/],
    [() => transpose(w.data), /a Tensor or a lazy tensor/],
    [() => split(w, 2, 1), /divides 3/],
    [() => split(w, [1, 2]), /add up/],
    [() => split(w, 1, 2), /from -2 to 1/],
    [() => concatenate([]), /at least one/],
    [() => concatenate([w, transpose(w)]), /float32\[2, 3\] and float32\[3, 2\]/],
    [() => concatenate([w, floats([3], 1, 2, 3)], 1), /float32\[2, 3\] and float32\[3\]/],
    [() => concatenate([w, randomTensor('int32', [2, 3])]), /and int32/],
  ])('refuse %s', (call, message) => expectFailure(call, 'INVALID_ARGUMENT', message));
});

describe.each(['out', 'out.safetensors'])('a transform to %s', (name) => {
  async function convertWith(transform, options) {
    const directory = scratch();
    await save(join(directory, 'in'), { w });
    await convert(join(directory, 'in'), join(directory, name), { transform, ...options });
    return restore(join(directory, name));
  }

  test('takes leaves of every origin, and then selects, renames and casts', async () => {
    const path = freshPath();
    await exportSafetensors(path, { other: w });
    await using second = await openCheckpoint(path);
    const { onDevice } = await devicePut({ onDevice: w }, cpuDevices(1)[0]);
    const progress = [];
    const result = await convertWith(
      async (source) => ({
        stored: source.get('w'),
        other: second.get('other'),
        made: lazyTensor(w, async () => (await source.read('w')).data),
        inMemory: w,
        onDevice,
        unwanted: lazyTensor(w, () => expect.unreachable()),
      }),
      {
        select: '!unwanted',
        rename: { made: 'lazy' },
        cast: 'float16',
        onProgress: (one) => progress.push(one),
      },
    );
    const cast = fromNumbers(w.data, { dtype: 'float16', shape: w.shape });
    expectSame(result, { stored: cast, other: cast, lazy: cast, inMemory: cast, onDevice: cast });
    expect(progress.at(-1)).toEqual({ bytes: 60, totalBytes: 60 });
    expect(progress).toEqual(progress.toSorted((a, b) => a.bytes - b.bytes));
  });

  test('makes each tensor once, and only when the one before is written', async () => {
    const buffer = new Float32Array(1);
    let made = 0;
    const next = () => lazyTensor(tensor(buffer), () => buffer.fill(++made));
    const tied = next();
    const result = await convertWith(() => ({ a: tied, b: next(), c: tied }));
    expectSame(result, { a: floats([1], 1), b: floats([1], 2), c: floats([1], 1) });
  });

  test('that fails or is aborted names the place, and leaves nothing', async () => {
    const directory = scratch();
    await save(join(directory, 'in'), { w });
    const attempt = (transform, signal) =>
      convert(join(directory, 'in'), join(directory, name), { transform, signal });
    const making = (make) => () => ({ fine: lazily(w), a: [lazyTensor(w, make)] });
    const cause = new Error('no luck');
    const error = await expectFailure(
      attempt(making(() => Promise.reject(cause))),
      'INVALID_ARGUMENT',
      /at a\[0\]: no luck/,
    );
    expect(error.cause).toBe(cause);
    await expectFailure(
      attempt(making(() => transpose(w))),
      'INVALID_ARGUMENT',
      /declared as float32\[2, 3\].*\[3, 2\]/,
    );
    await expectFailure(attempt(making(() => {})), 'INVALID_ARGUMENT', /a Tensor or a typed array/);
    await expectFailure(
      attempt(() => {}),
      'INVALID_ARGUMENT',
      /must return a tree/,
    );
    const aborting = new AbortController();
    await expectFailure(
      attempt(
        making(() => aborting.abort() ?? w),
        aborting.signal,
      ),
      'ABORTED',
      /aborted/,
    );
    expect(readdirSync(directory)).toEqual(['in']);
  });
});

test('map keeps values, kinds, ties and classes', async () => {
  class Adam {
    constructor(m) {
      this.m = m;
    }
  }
  registerClass(Adam, {
    name: 'SurgeryAdam',
    save: ({ m }) => ({ m }),
    restore: ({ m }) => new Adam(m),
  });
  const stateOf = (m) => ({ w, tied: w, adam: new Adam(m), seen: new Map([[1, 'a']]), step: 5n });
  const [from, to] = [freshPath(), freshPath()];
  await save(from, stateOf(Float32Array.of(1, 2)));
  const negate = (stored) =>
    lazyTensor(stored, async () => (await stored.read()).data.map((x) => -x));
  await convert(from, to, {
    transform: (source) =>
      source.map((stored, name) => (name === 'adam.m' ? negate(stored) : stored)),
  });
  const result = await restore(to);
  expectSame(result, stateOf(Float32Array.of(-1, -2)));
  expect(result.tied).toBe(result.w);
});

test('an export takes lazy tensors, and a save says that it does not', async () => {
  const path = freshPath();
  await exportSafetensors(path, { a: lazily(w), b: w });
  expectSame(await restore(path), { a: w, b: w });
  await expectFailure(
    () => save(freshPath(), { a: lazily(w) }),
    'INVALID_ARGUMENT',
    /at a: it is a lazy tensor/,
  );
});

describe("a model's folder", () => {
  const config = '{"torch_dtype": "float32", "seed": 12345678901234567890, "name": "é"}';
  const companions = ['README.md', 'config.json', 'merges.txt', 'tokenizer.model'];

  async function modelFolder() {
    const folder = join(scratch(), 'model');
    await exportSafetensors(folder, { a: w, b: w }, { maxShardBytes: 24 });
    for (const name of [...companions, '.gitattributes', 'optimizer.log'])
      writeFileSync(join(folder, name), name === 'config.json' ? config : name);
    return folder;
  }

  test('keeps its config and tokenizer, and can be written over itself', async () => {
    const [from, to] = [await modelFolder(), freshPath()];
    await convert(from, to, { format: 'safetensors' });
    expect(filesIn(to)).toEqual([...companions, 'model.safetensors'].sort());
    for (const name of companions)
      expect(readFileSync(join(to, name))).toEqual(readFileSync(join(from, name)));
    expect((await inspect(to)).metadata).toEqual({ format: 'pt' });

    await expectFailure(convert(from, to, { maxShardBytes: 12 }), 'ALREADY_EXISTS', /overwrite/);
    await convert(to, to, { maxShardBytes: 12, cast: 'bfloat16', overwrite: true });
    expect(filesIn(to).filter((name) => name.startsWith('model'))).toHaveLength(3);
    expect(readFileSync(join(to, 'config.json'), 'utf8')).toBe(
      config.replace('float32', 'bfloat16'),
    );
    await convert(from, to, { format: 'safetensors', overwrite: true });
    expectSame(await restore(to), { a: w, b: w });

    writeFileSync(join(to, 'notes.txt'), 'mine');
    await expectFailure(
      convert(from, to, { format: 'safetensors', overwrite: true }),
      'ALREADY_EXISTS',
      /notes.txt/,
    );
  });

  test('gives only its weights to a file or a checkpoint', async () => {
    const [from, directory] = [await modelFolder(), scratch()];
    await convert(from, join(directory, 'm.safetensors'));
    await convert(from, join(directory, 'checkpoint'));
    expect(statSync(join(directory, 'm.safetensors')).isFile()).toBe(true);
    expect(existsSync(join(directory, 'checkpoint/config.json'))).toBe(false);
  });

  test('may be on the Hub', async () => {
    (await startHub()).push(await modelFolder());
    const to = freshPath();
    await convert('hf://acme/tiny', to, { format: 'safetensors' });
    expect(filesIn(to)).toEqual([...companions, 'model.safetensors'].sort());
    expectSame(await restore(to), { a: w, b: w });
  });
});
