import { createReadStream, createWriteStream } from 'node:fs';
import { rm } from 'node:fs/promises';
import { devNull } from 'node:os';
import { join } from 'node:path';
import { pipeline } from 'node:stream/promises';
import { exportSafetensors, restore } from '../lib/index.js';
import { median, type Scenario, timed } from './contender.js';
import { dropFromPageCache } from './machine.js';
import { settleMemory } from './memory.js';
import { type PythonLoader, startLoader } from './python-loader.js';
import { milliseconds, ratio } from './report.js';
import { generate, leafSpecs } from './workloads.js';

/** Nothing if the peers are not installed. */
function startPython(): PythonLoader | undefined {
  try {
    return startLoader('safetensors', 'jax');
  } catch {
    return undefined;
  }
}

/** Loads one file into new memory from a cold page cache, in turns with Python's loader. */
export const safetensors: Scenario = async ({ directory, runs, size }) => {
  const file = join(directory, 'model.safetensors');
  const python = startPython();
  const figures: Record<string, number> = {};
  const lines: string[] = [];
  try {
    for (const workload of ['adam', 'many'] as const) {
      const state = generate(leafSpecs(workload, size && (workload === 'many' ? size / 32 : size)));
      await exportSafetensors(file, state);
      const [ours, theirs]: number[][] = [[], []];
      for (let round = 0; round <= runs; round++) {
        await dropFromPageCache(directory);
        await settleMemory(state);
        ours.push((await timed(() => restore(file)))[0]);
        if (python) theirs.push(await python.time(file));
      }
      await pipeline(createReadStream(file), createWriteStream(devNull)); // Into the page cache.
      const cached: number[] = [];
      for (let round = 0; round < runs; round++) {
        await settleMemory(state);
        cached.push((await timed(() => restore(file)))[0]);
      }
      figures[`${workload}CachedMs`] = median(cached);
      await rm(file);
      const [loadMs, pythonMs] = [ours, theirs].map((times) => median(times.slice(1)));
      figures[`${workload}Ms`] = loadMs;
      if (python) figures[`${workload}PythonMs`] = pythonMs;
      const against = python
        ? `, and Python's loader ${milliseconds(pythonMs)} (${ratio(pythonMs, loadMs)})`
        : '';
      lines.push(
        `${workload} takes ${milliseconds(loadMs)} to load${against}, and ${milliseconds(median(cached))} from the page cache`,
      );
    }
  } finally {
    python?.close();
  }
  const hint = python ? '' : " To compare with Python's loader, run bench/peers/setup jax.";
  return { figures, summary: `${lines.join('; ')}.${hint}` };
};
