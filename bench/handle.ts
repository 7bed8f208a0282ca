import { readdir, readFile, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { openCheckpoint } from '../lib/checkpoint/handle.js';
import { exportSafetensors, restoreSlice, save } from '../lib/index.js';
import { median, type Scenario, timed } from './contender.js';
import { ratio } from './report.js';
import { generate, type LeafSpec } from './workloads.js';

const TENSORS = 3000;

async function medianOf(count: number, slice: (name: string) => Promise<unknown>): Promise<number> {
  const times: number[] = [];
  for (let i = 0; i < count; i++)
    times.push((await timed(() => slice(`w${(i * 7) % TENSORS}`)))[0]);
  return median(times);
}

export async function readIntoPageCache(directory: string): Promise<void> {
  for (const entry of await readdir(directory, { recursive: true, withFileTypes: true }))
    if (entry.isFile()) await readFile(join(entry.parentPath, entry.name));
}

/** Two rows of one of many tensors, from the page cache: by `restoreSlice`, and through a handle. */
export const handle: Scenario = async ({ directory, runs }) => {
  const spec = { shape: [64, 64], dtype: 'float32', deviation: 0.02 } as const;
  const state = generate(
    Array.from({ length: TENSORS }, (_, i): LeafSpec => ({ ...spec, name: `w${i}` })),
  );
  const figures: Record<string, number> = {};
  const lines: string[] = [];
  for (const [format, write] of Object.entries({
    tensorkeep: save,
    safetensors: exportSafetensors,
  })) {
    const path = join(directory, 'sliced', format);
    await write(path, state);
    await readIntoPageCache(join(directory, 'sliced'));
    const aloneMs = await medianOf(4 * runs, (name) => restoreSlice(path, name, [[8, 10]]));
    await using open = await openCheckpoint(path);
    const handleMs = await medianOf(100 * runs, (name) => open.slice(name, [[8, 10]]));
    Object.assign(figures, { [`${format}SliceMs`]: aloneMs, [`${format}HandleMs`]: handleMs });
    lines.push(
      `in ${format}, ${handleMs.toFixed(2)} ms through a handle and ${aloneMs.toFixed(1)} ms by restoreSlice (${ratio(aloneMs, handleMs)})`,
    );
  }
  await rm(join(directory, 'sliced'), { recursive: true });
  return { figures, summary: `a slice of one of ${TENSORS} tensors takes, ${lines.join('; ')}.` };
};
