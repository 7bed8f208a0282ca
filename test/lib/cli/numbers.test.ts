import { fromNumbers, save, tensor } from 'tensorkeep';
import { expect, test } from 'vitest';
import { json } from '../../support/child.js';
import { freshPath } from '../../support/files.js';

async function saved(tree) {
  const path = freshPath();
  await save(path, tree);
  return path;
}

const ramp = (length, from) => Array.from({ length }, (_, i) => from + i);

test('statistics hold for every sign, length and kind of number', async () => {
  const tree = {
    negative: fromNumbers([...ramp(1030, -1030), -Infinity], { dtype: 'float32' }),
    positive: fromNumbers([Number.NaN, ...ramp(513, 1)], { dtype: 'float16' }),
    extreme: Float64Array.of(-Number.MAX_VALUE, Number.MAX_VALUE),
    endless: Float32Array.of(Infinity, -Number.NaN),
    complex: tensor(Float32Array.of(1, -2, 3, 6), { dtype: 'complex64' }),
    long: BigInt64Array.of(-3n, 9n, 0n),
  };
  const { tensors } = await json('inspect', await saved(tree), '--stats');
  expect(Object.fromEntries(tensors.map(({ path, stats }) => [path, stats]))).toEqual({
    negative: { min: -1030, max: -1, mean: -515.5, nans: 0, infinities: 1 },
    positive: { min: 1, max: 513, mean: 257, nans: 1, infinities: 0 },
    extreme: { min: -Number.MAX_VALUE, max: Number.MAX_VALUE, mean: 0, nans: 0, infinities: 0 },
    endless: { nans: 1, infinities: 1 },
    complex: { min: -2, max: 6, mean: 2, nans: 0, infinities: 0 },
    long: { min: -3, max: 9, mean: 2, nans: 0, infinities: 0 },
  });
});

test('zeros and NaNs of either sign are equal, and no tolerance covers an infinity', async () => {
  const [nan, inf, zeros] = [Number.NaN, Infinity, new Array(700).fill(0)];
  const pairs = {
    same: [
      [0, nan, inf, -inf, 100],
      [-0, -nan, inf, -inf, 101],
    ],
    endless: [
      [1, nan, inf, 1, inf],
      [nan, 1, -inf, inf, nan],
    ],
    late: [
      [...zeros, 1, 100],
      [...zeros, 3, 104],
    ],
  };
  const side = (i) =>
    saved(Object.fromEntries(Object.entries(pairs).map(([k, v]) => [k, Float32Array.from(v[i])])));
  const { differences } = await json('diff', await side(0), await side(1), '--rtol', '0.1');
  expect(differences).toMatchObject([
    { path: 'endless', largest: 'Infinity', differing: 5 },
    { path: 'late', largest: 4, differing: 1, of: 702 },
  ]);
});
