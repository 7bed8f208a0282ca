import { join } from 'node:path';
import fc from 'fast-check';
import {
  convert,
  fromNumbers,
  lazyTensor,
  matmul,
  openCheckpoint,
  restore,
  save,
  tensor,
  toNumbers,
  transpose,
  weightedSum,
} from 'tensorkeep';
import { describe, expect, test } from 'vitest';
import { expectFailure, expectSame } from '../../support/data.js';
import { freshPath, scratch } from '../../support/files.js';

const aDType = fc.constantFrom('float8_e4m3fn', 'bfloat16', 'float16', 'float32', 'float64');

/** Small integers, which every float holds. */
function filled(dtype, shape, seed = 0) {
  const length = shape.reduce((a, b) => a * b, 1);
  const numbers = Array.from({ length }, (_, i) => ((i * i + seed) % 13) - 6);
  return fromNumbers(numbers, { dtype, shape });
}

describe('weightedSum', () => {
  test('rounds the sum of any floats once, to the dtype of the first', () => {
    const terms = fc.array(fc.tuple(aDType, fc.double({ min: -3, max: 3, noNaN: true })), {
      minLength: 1,
      maxLength: 4,
    });
    fc.assert(
      fc.property(terms, fc.integer({ min: 0, max: 1600 }), (given, length) => {
        const tensors = given.map(([dtype], i) => filled(dtype, [length], i));
        // The products are then exact, so it does not matter whether the processor fuses them.
        const weights = given.map(([, weight]) => Math.fround(weight));
        const numbers = tensors.map(toNumbers);
        const sums = Array.from({ length }, (_, at) =>
          numbers.reduce((sum, term, i) => sum + weights[i] * term[at], -0),
        );
        expectSame(weightedSum(tensors, weights), fromNumbers(sums, { dtype: given[0][0] }));
      }),
    );
  });

  test('leaves the mean of equal tensors as they are', () => {
    const w = tensor(Float32Array.of(0.1, -0, 1e-45, 3.4e38, -Infinity, Number.NaN));
    expect(weightedSum([w, w, w], [1 / 3, 1 / 3, 1 / 3]).data).toEqual(w.data);
  });

  test('refuses what it cannot add', async () => {
    const w = filled('float16', [2, 3]);
    for (const [work, message] of [
      [() => weightedSum([], []), /at least one/],
      [() => weightedSum([w.data], [1]), /a Tensor or a lazy tensor/],
      [() => weightedSum([w, filled('float16', [3, 2])], [1, 1]), /shapes differ/],
      [() => weightedSum([w, filled('int32', [2, 3])], [1, 1]), /real floats/],
      [() => weightedSum([w, w], [1]), /one finite number for each/],
      [() => weightedSum([w], [Number.NaN]), /one finite number for each/],
      [() => weightedSum([w], undefined), /one finite number for each/],
    ])
      await expectFailure(work, 'INVALID_ARGUMENT', message);
    await expectFailure(() => weightedSum([w], [1e5]), 'LIMIT', /float16 cannot/);
  });
});

describe('matmul', () => {
  test('multiplies matrices of any shape, whole tiles or not', () => {
    const upTo = (max) => fc.integer({ min: 0, max });
    fc.assert(
      fc.property(aDType, aDType, upTo(10), upTo(9), upTo(70), (first, second, m, k, n) => {
        const [left, right] = [filled(first, [m, k]), filled(second, [k, n], 5)];
        const [a, b] = [left, right].map(toNumbers);
        const product = Array.from({ length: m * n }, (_, at) => {
          let sum = 0;
          for (let i = 0; i < k; i++) sum += a[Math.floor(at / n) * k + i] * b[i * n + (at % n)];
          return sum;
        });
        const dtype = [first, second].includes('float64') ? 'float64' : 'float32';
        expectSame(matmul(left, right), fromNumbers(product, { dtype, shape: [m, n] }));
      }),
    );
  });

  test('keeps a NaN to its own column', () => {
    const right = tensor(Float32Array.of(1, 2, Number.NaN, 4), { shape: [2, 2] });
    const left = tensor(Float32Array.of(1, 1), { shape: [1, 2] });
    expect(matmul(left, right).data).toEqual(Float32Array.of(Number.NaN, 6));
  });

  test('refuses shapes that do not fit', async () => {
    const w = filled('float32', [2, 3]);
    for (const other of [w, filled('float32', [3]), filled('float32', [3, 1, 1])])
      await expectFailure(() => matmul(w, other), 'INVALID_ARGUMENT', /\[m, k\] and \[k, n\]/);
  });
});

test('a lazy operand is read only when its result is written', async () => {
  const [weight, up, down] = [
    filled('bfloat16', [5, 40]),
    filled('float32', [5, 2]),
    filled('float32', [2, 40]),
  ];
  let reads = 0;
  const change = matmul(
    up,
    lazyTensor(down, () => {
      reads++;
      return down;
    }),
  );
  expect(reads).toBe(0);
  const [from, to] = [freshPath(), join(scratch(), 'merged.safetensors')];
  await save(from, { weight });
  await convert(from, to, {
    transform: (model) => model.map((stored) => weightedSum([stored, change], [1, 0.5])),
  });
  expect(reads).toBe(1);
  expectSame(await restore(to), { weight: weightedSum([weight, matmul(up, down)], [1, 0.5]) });
});

test('lazy operands may all fill one buffer', async () => {
  const buffer = new Float32Array(2);
  const [a, b, c] = [1, 10, 100].map((value) =>
    lazyTensor({ shape: [2], dtype: 'float32' }, () => buffer.fill(value)),
  );
  const sum = weightedSum([a, weightedSum([b, c], [1, 1])], [1, 1]);
  expect((await sum.read()).data).toEqual(Float32Array.of(111, 111));
});

describe('many results of stored tensors', () => {
  const stateOf = (seed) => {
    const small = Array.from({ length: 300 }, (_, i) => filled('float32', [i % 7, 1500], seed + i));
    const large = filled('bfloat16', [300, 400], seed);
    return { small, tied: small[1], large, bare: Float32Array.of(seed, 2) };
  };

  test.each(['tensorkeep', 'safetensors'])('are written as %s', async (format) => {
    const [first, second, to, wanted] = [freshPath(), freshPath(), freshPath(), freshPath()];
    const [a, b] = [stateOf(1), stateOf(5)];
    await Promise.all([save(first, a), save(second, b)]);
    const merge = (one, other) => transpose(weightedSum([one, other, one], [1, 2, 4]));
    await using other = await openCheckpoint(second);
    await convert(first, to, {
      format,
      transform: (model) =>
        model.map((stored, name) =>
          name === 'bare' ? weightedSum([stored], [3]) : merge(stored, other.get(name)),
        ),
    });
    await convert(first, wanted, {
      format,
      transform: () => ({
        small: a.small.map((one, i) => merge(one, b.small[i])),
        tied: merge(a.tied, b.tied),
        large: merge(a.large, b.large),
        bare: Float32Array.of(3, 6),
      }),
    });
    expectSame(await restore(to), await restore(wanted));
  });

  test('may be tied, or cast', async () => {
    const [from, to, w] = [freshPath(), freshPath(), filled('float32', [300, 400])];
    await save(from, { w });
    const transform = (model) => {
      const [first, second] = [transpose(model.get('w')), transpose(model.get('w'))];
      return { a: first, b: first, c: second };
    };
    await convert(from, to, { transform, cast: { c: 'float16' } });
    const [wide, narrow] = [transpose(w), transpose(filled('float16', w.shape))];
    expectSame(await restore(to), { a: wide, b: wide, c: narrow });
  });

  test('name the one that is out of range', async () => {
    const from = freshPath();
    await save(from, { zero: filled('float16', [0]), w: filled('float16', [4]) });
    const transform = (model) => model.map((stored) => weightedSum([stored], [1e5]));
    await expectFailure(convert(from, freshPath(), { transform }), 'LIMIT', /at w: .*float16/);
  });
});
