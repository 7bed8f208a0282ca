import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { save } from 'tensorkeep';
import { expect } from 'vitest';
import { freshPath, scratch } from '../support/files.js';

export const saved = async (tree, options = {}) => (await save(freshPath(), tree, options)).path;

/** A plain Tensor, in a form that is easy to compare. */
export const plain = ({ dtype, shape, data }) => [dtype, [...shape], [...data]];

/** Saves in every way that fails: at the call, in the background, and by a signal. */
export async function failToSave(tree) {
  const file = join(scratch(), 'file');
  writeFileSync(file, '');
  expect(() => save(freshPath(), [tree, () => {}])).toThrow(/function/);
  await expect(save(join(file, 'below'), tree)).rejects.toMatchObject({ name: 'CheckpointError' });
  await expect(save(await saved({}), tree)).rejects.toMatchObject({ code: 'ALREADY_EXISTS' });
  await expect(async () =>
    save(freshPath(), tree, { signal: AbortSignal.abort() }),
  ).rejects.toMatchObject({ code: 'ABORTED' });
}

/** Saves what `step` returns, 100 times and without yielding. Resolves to the paths. */
export async function saveHundredTimes(step) {
  const directory = scratch();
  const commits = Array.from({ length: 100 }, (_, i) => save(join(directory, `${i}`), step(i)));
  return (await Promise.all(commits)).map(({ path }) => path);
}
