import { once } from 'node:events';
import { rm } from 'node:fs/promises';
import { availableParallelism } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { Worker } from 'node:worker_threads';
import { save } from '../lib/index.js';
import { median, type Scenario } from './contender.js';
import { milliseconds } from './report.js';
import { generate, leafSpecs } from './workloads.js';

/** How long a save of `adam` takes to be durable beside a loop that uses every core. */
export const busy: Scenario = async ({ directory, runs, size }) => {
  const state = generate(leafSpecs('adam', size));
  const path = join(directory, 'busy');
  const timeSaves = async (isAwaited: boolean): Promise<number> => {
    const times: number[] = [];
    for (let round = 0; round < runs; round++) {
      const commit = save(path, state);
      while (!isAwaited && commit.state === 'pending') await sleep(10);
      times.push((await commit).totalMs);
      await rm(path, { recursive: true });
    }
    return median(times);
  };
  const aloneMs = await timeSaves(true);
  const loops = Array.from(
    { length: availableParallelism() },
    () => new Worker('for (;;);', { eval: true }),
  );
  try {
    await Promise.all(loops.map((loop) => once(loop, 'online')));
    const [awaitedMs, backgroundMs] = [await timeSaves(true), await timeSaves(false)];
    return {
      figures: { aloneMs, awaitedMs, backgroundMs },
      summary: `a save takes ${milliseconds(aloneMs)} alone; with every core in use, ${milliseconds(awaitedMs)} if it is awaited and ${milliseconds(backgroundMs)} if not.`,
    };
  } finally {
    await Promise.all(loops.map((loop) => loop.terminate()));
  }
};
