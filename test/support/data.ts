import { isDeepStrictEqual, inspect as show } from 'node:util';
import { CheckpointError, tensor } from 'tensorkeep';
import { expect } from 'vitest';
import { noise, storage } from './values.js';

export * from './values.js';

export const MiB = 2 ** 20;

/** A tensor of seeded random bits. */
export function randomTensor(dtype, shape, seed = 1) {
  const [Class, parts = 1] = storage[dtype];
  const bytes = noise(
    shape.reduce((a, b) => a * b, parts * Class.BYTES_PER_ELEMENT),
    seed,
  );
  return tensor(new Class((dtype === 'bool' ? bytes.map((byte) => byte & 1) : bytes).buffer), {
    shape,
    dtype,
  });
}

/** Node's own comparison: by prototype, and typed arrays byte for byte. */
export function expectSame(actual, expected) {
  if (isDeepStrictEqual(actual, expected)) return;
  expect(show(actual, { depth: 8 })).toBe(show(expected, { depth: 8 }));
  throw new Error('The two differ in a part that is not shown');
}

/** The CheckpointError that `work` throws or rejects with. */
export async function failureOf(work) {
  try {
    await (typeof work === 'function' ? work() : work);
  } catch (error) {
    if (error instanceof CheckpointError) return error;
    throw error;
  }
  throw new Error('It did not fail');
}

export async function expectFailure(work, code, message) {
  const error = await failureOf(work);
  expect(`${error.code}: ${error.message}`).toMatch(new RegExp(`^${code}: `));
  expect(error.message).toMatch(message);
  return error;
}
