import { closeSync, openSync, readSync } from 'node:fs';
import { mkdir, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { exportSafetensors, openCheckpoint, type StoredTensor, save } from '../lib/index.js';
import { median, type Scenario, timed } from './contender.js';
import { readIntoPageCache } from './handle.js';
import { type PythonLoader, startLoader } from './python-loader.js';
import { milliseconds, ratio } from './report.js';
import { generate } from './workloads.js';

const COUNT = 1000;
const WIDTH = 768;

/** Nothing if the peers are not installed. */
function startPython(): PythonLoader | undefined {
  try {
    return startLoader('rows', 'jax');
  } catch {
    return undefined;
  }
}

/** Rows of an embedding from the page cache: adjacent ones as slices, and random ones in one call. */
export const rows: Scenario = async ({ directory, runs, size = 100_000 * WIDTH * 4 }) => {
  const height = Math.max(Math.round(size / WIDTH / 4), COUNT);
  const state = generate([
    { name: 'table', shape: [height, WIDTH], dtype: 'float32', deviation: 0.02 },
  ]);
  const place = join(directory, 'rows');
  const paths = { safetensors: join(place, 'model.safetensors'), tensorkeep: join(place, 'own') };
  await mkdir(place);
  await exportSafetensors(paths.safetensors, state);
  await save(paths.tensorkeep, state);
  await readIntoPageCache(place);

  const draw = (): number[] =>
    Array.from({ length: COUNT }, () => Math.floor(Math.random() * height));
  /** The first round does not count. */
  const medianOf = async (time: (indices: number[]) => Promise<number>): Promise<number> => {
    const times: number[] = [];
    for (let round = 0; round <= runs; round++) times.push(await time(draw()));
    return median(times.slice(1));
  };
  const [file, row] = [openSync(paths.safetensors, 'r'), Buffer.alloc(4 * WIDTH)];
  const readEach = (indices: number[]): void => {
    for (const index of indices) readSync(file, row, 0, row.length, index * row.length);
  };
  const plainMs = await medianOf(async (indices) => (await timed(() => readEach(indices)))[0]);
  closeSync(file);
  const figures: Record<string, number> = { readSyncMs: plainMs };
  const lines = [`${COUNT} rows take ${milliseconds(plainMs)} by readSync`];
  const note = (key: string, what: string, ms: number): void => {
    figures[`${key}Ms`] = ms;
    lines.push(`${milliseconds(ms)} (${ratio(ms, plainMs)}) ${what}`);
  };

  for (const [format, path] of Object.entries(paths)) {
    const onNewHandle = (read: (table: StoredTensor, indices: number[]) => Promise<unknown>) =>
      medianOf(async (indices) => {
        await using handle = await openCheckpoint(path);
        return (await timed(() => read(handle.get('table'), indices)))[0];
      });
    const slicesMs = await onNewHandle(async (table) => {
      for (let i = 0; i < COUNT; i++) await table.slice([[i, i + 1]]);
    });
    note(`${format}Slices`, `as adjacent slices of ${format}`, slicesMs);
    const firstMs = await onNewHandle((table, indices) => table.rows(indices));
    note(`${format}FirstRows`, 'at random by the first rows() of a handle', firstMs);
    await using handle = await openCheckpoint(path);
    const laterMs = await medianOf(
      async (indices) => (await timed(() => handle.rows('table', indices)))[0],
    );
    note(`${format}Rows`, 'by later ones', laterMs);
  }

  const python = startPython();
  try {
    const time =
      python && ((indices: number[]) => python.time([paths.safetensors, 'table', indices]));
    if (time)
      note('python', "at random by get_slice of Python's safetensors", await medianOf(time));
  } finally {
    python?.close();
  }
  await rm(place, { recursive: true });
  return { figures, summary: `${lines.join('; ')}.` };
};
