import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { CheckpointManager, latestN, release, type Weights } from '../lib/index.js';
import type { Scenario } from './contender.js';
import { settleMemory } from './memory.js';
import { arraysOf, checkEqual } from './node-contenders.js';
import { showStep } from './progress.js';
import { milliseconds, ratio } from './report.js';
import { median, medianMs, timed } from './rounds.js';
import { bytesOf, generate, leafSpecs, perturb, type State, trainedPart } from './workloads.js';

/** Memory that leaks shows only after many swaps. */
const SWAPS_PER_RUN = 10;

/** The bytes that this process has read, or NaN on a system that does not tell. */
async function bytesRead(): Promise<number> {
  const text = await readFile('/proc/self/io', 'utf8').catch(() => '');
  return Number(/rchar: (\d+)/.exec(text)?.[1]);
}

/** Hot swaps of a model of which 95% is frozen, against restoring each step anew. */
export const swap: Scenario = async ({ directory, runs, size }) => {
  const count = SWAPS_PER_RUN * runs;
  const model = generate(leafSpecs('adam', size));
  const bytes = bytesOf(model);
  const trained = trainedPart(model);
  const path = join(directory, 'swap');
  const trainer = await CheckpointManager.open(path, { keep: [latestN(3)] });
  const server = await CheckpointManager.open(path, { readOnly: true });
  const train = async (step: number): Promise<void> => {
    perturb(trained);
    await trainer.save(step, model);
    await trainer.wait();
  };
  for (const step of [0, 1]) await train(step);
  await trainer.restore('latest', { into: model }); // The engine's own buffers are not counted.
  await settleMemory({});
  const residentBefore = process.memoryUsage.rss();

  const swaps = server.follow();
  const [times, reads]: number[][] = [[], []];
  let current: Weights | undefined;
  for (let step = 2; step < 2 + count; step++) {
    showStep(`swap ${step - 1} of ${count}`);
    await train(step);
    const before = await bytesRead();
    const [ms, { value }] = await timed(() => swaps.next());
    times.push(ms);
    reads.push((await bytesRead()) - before);
    release(current);
    current = value as Weights;
  }
  const copies = (process.memoryUsage.rss() - residentBefore) / bytes;
  checkEqual('the last swap', arraysOf(model), arraysOf(current?.state as State));
  const restoreMs = await medianMs('a restore', runs, async () => {
    await settleMemory(model);
    return (await timed(() => server.restore('latest', { shared: true })))[0];
  });
  await Promise.all([swaps.return(), trainer.close(), server.close()]);

  const [swapMs, readBytes] = [times, reads].map(median);
  return {
    figures: { swapMs, restoreMs, readBytes, bytes, copies },
    summary:
      `with 95% of adam frozen, a swap reads ${ratio(readBytes, bytes, 3)} the model, and takes ${milliseconds(swapMs)} where a restore takes ${milliseconds(restoreMs)}. ` +
      `After ${count} swaps, memory has grown by ${copies.toFixed(2)} copies.`,
  };
};
