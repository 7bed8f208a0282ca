import { closeSync, openSync, readSync } from 'node:fs';
import { join } from 'node:path';
import { formatTable } from '../lib/base/text.js';
import { exportSafetensors, openCheckpoint, type StoredTensor, save } from '../lib/index.js';
import type { Scenario } from './contender.js';
import { readIntoPageCache } from './machine.js';
import { startIfInstalled } from './python.js';
import { milliseconds, ratio } from './report.js';
import { medianMs, timed } from './rounds.js';
import { defaultSize, generate } from './workloads.js';

const COUNT = 1000;
const WIDTH = 768;

/** Rows of an embedding from the page cache: adjacent ones as slices, and random ones in one call. */
export const rows: Scenario = async ({
  directory,
  runs,
  size = defaultSize(100_000 * WIDTH * 4),
}) => {
  const height = Math.max(Math.round(size / WIDTH / 4), COUNT);
  const state = generate([
    { name: 'table', shape: [height, WIDTH], dtype: 'float32', deviation: 0.02 },
  ]);
  const paths = {
    safetensors: join(directory, 'model.safetensors'),
    tensorkeep: join(directory, 'own'),
  };
  await exportSafetensors(paths.safetensors, state);
  await save(paths.tensorkeep, state);
  await readIntoPageCache(directory);

  const draw = (): number[] =>
    Array.from({ length: COUNT }, () => Math.floor(Math.random() * height));
  const figures: Record<string, number> = {};
  const table: string[][] = [];
  const measure = async (
    key: string,
    way: string,
    time: (indices: number[]) => Promise<number>,
  ): Promise<void> => {
    const ms = await medianMs(way, runs, () => time(draw()));
    figures[`${key}Ms`] = ms;
    table.push([way, milliseconds(ms), ratio(ms, figures.readSyncMs)]);
  };
  const [file, row] = [openSync(paths.safetensors, 'r'), Buffer.alloc(4 * WIDTH)];
  const readEach = (indices: number[]): void => {
    for (const index of indices) readSync(file, row, 0, row.length, index * row.length);
  };
  await measure(
    'readSync',
    'readSync',
    async (indices) => (await timed(() => readEach(indices)))[0],
  );
  closeSync(file);

  for (const [format, path] of Object.entries(paths)) {
    const onNewHandle =
      (read: (stored: StoredTensor, indices: number[]) => Promise<unknown>) =>
      async (indices: number[]): Promise<number> => {
        await using handle = await openCheckpoint(path);
        return (await timed(() => read(handle.get('table'), indices)))[0];
      };
    await measure(
      `${format}Slices`,
      `${format}: adjacent slices`,
      onNewHandle(async (stored) => {
        for (let i = 0; i < COUNT; i++) await stored.slice([[i, i + 1]]);
      }),
    );
    await measure(
      `${format}FirstRows`,
      `${format}: a handle's first rows()`,
      onNewHandle((stored, indices) => stored.rows(indices)),
    );
    await using handle = await openCheckpoint(path);
    await measure(
      `${format}Rows`,
      `${format}: later rows()`,
      async (indices) => (await timed(() => handle.rows('table', indices)))[0],
    );
  }

  using python = startIfInstalled('Python', 'jax', 'load_rows.py');
  if (python)
    await measure('python', "get_slice of Python's safetensors", (indices) =>
      python.ask([paths.safetensors, 'table', indices]),
    );
  return {
    figures,
    summary: `${COUNT} rows from the page cache, at random unless they are adjacent\n${formatTable(table)}`,
  };
};
