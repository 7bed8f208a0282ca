import { fromNumbers, toNumbers } from 'tensorkeep';
import { expect, test } from 'vitest';

// Each has the step above 1, and its least number.
test.each([
  ['bfloat16', 2 ** -7, 2 ** -133],
  ['float16', 2 ** -10, 2 ** -24],
  ['float8_e4m3fn', 2 ** -3, 2 ** -9],
])('a double beside a tie is rounded once to %s', (dtype, step, least) => {
  const [under, over] = [1 - 2 ** -50, 1 + 2 ** -50];
  const cases = [
    [(1 + step / 2) * over, 1 + step],
    [1 + step / 2, 1],
    [(1 + 1.5 * step) * under, 1 + step],
    [1 + 1.5 * step, 1 + 2 * step],
    [(least / 2) * over, least],
    [least / 2, 0],
    [1.5 * least * under, least],
    [Number.MIN_VALUE, 0],
    [Number.NaN, Number.NaN],
  ].flatMap((pair) => [pair, pair.map((number) => -number)]);
  // Enough of them reach both the vector loop and its tail.
  const all = new Array(11).fill(cases).flat();
  const rounded = fromNumbers(
    Float64Array.from(all, ([given]) => given),
    { dtype },
  );
  expect([...toNumbers(rounded)]).toEqual(all.map(([, wanted]) => wanted));
});
