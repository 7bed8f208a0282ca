import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { formatBytes } from '../lib/base/text.js';
import { restore } from '../lib/index.js';
import { median, type Scenario, timed } from './contender.js';
import { dropFromPageCache } from './machine.js';
import { settleMemory } from './memory.js';
import { startLoader } from './python-loader.js';
import { milliseconds, ratio } from './report.js';
import { generate, leafSpecs, totalBytes } from './workloads.js';

/** Loads a file that `torch.save` wrote into new memory from a cold page cache, in turns with `torch.load`. */
export const pytorch: Scenario = async ({ directory, runs, size }) => {
  const file = join(directory, 'model.pt');
  const specs = leafSpecs('adam', size);
  const python = startLoader('pytorch', 'torch');
  try {
    const state = generate(specs);
    await python.time({ file, shapes: specs.map(({ shape }) => shape) });
    const [ours, theirs]: number[][] = [[], []];
    for (let round = 0; round <= runs; round++) {
      await dropFromPageCache(directory);
      await settleMemory(state);
      ours.push((await timed(() => restore(file)))[0]);
      theirs.push(await python.time({ file }));
    }
    const [loadMs, torchMs] = [ours, theirs].map((times) => median(times.slice(1)));
    return {
      figures: { loadMs, torchMs },
      summary: `A .pt file of ${formatBytes(totalBytes(specs))} takes ${milliseconds(loadMs)} to load, with its checksums, and torch.load ${milliseconds(torchMs)} (${ratio(torchMs, loadMs)}).`,
    };
  } finally {
    python.close();
    await rm(file, { force: true });
  }
};
