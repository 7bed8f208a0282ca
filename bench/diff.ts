import { fork } from 'node:child_process';
import { once } from 'node:events';
import { join } from 'node:path';
import { exitCodes } from '../lib/cli/program.js';
import { CheckpointManager, latestN, save } from '../lib/index.js';
import type { Scenario } from './contender.js';
import { readIntoPageCache } from './machine.js';
import { milliseconds } from './report.js';
import { medianFigures } from './rounds.js';
import { generate, leafSpecs, perturb, trainedPart } from './workloads.js';

function startLauncher() {
  const child = fork(new URL('./diff-process.js', import.meta.url));
  return {
    /** Gives the time of the whole command, for two checkpoints that differ. */
    async timeDiff(...paths: string[]): Promise<number> {
      child.send(paths);
      const [[ms, code]] = await once(child, 'message');
      if (code !== exitCodes.found) throw new Error(`tensorkeep diff ended with ${code}`);
      return ms;
    },
    [Symbol.dispose]: () => void child.kill(),
  };
}

/** `tensorkeep diff` of steps of `adam` that are 95% frozen, and of states that differ throughout. */
export const diff: Scenario = async ({ directory, runs, size }) => {
  using launcher = startLauncher();
  const state = generate(leafSpecs('adam', size));
  const [run, other] = [join(directory, 'run'), join(directory, 'other')];
  {
    await using manager = await CheckpointManager.open(run, { keep: [latestN(3)] });
    for (const step of [0, 1, 2]) {
      perturb(trainedPart(state));
      await manager.save(step, state);
    }
  }
  perturb(state);
  await save(other, state);
  await readIntoPageCache(directory);
  const figures = await medianFigures('three pairs', runs, async () => ({
    sameBankMs: await launcher.timeDiff(join(run, '0'), join(run, '2')),
    neighboursMs: await launcher.timeDiff(join(run, '1'), join(run, '2')),
    allChangedMs: await launcher.timeDiff(other, join(run, '2')),
  }));
  return {
    figures,
    summary:
      `with 95% of adam frozen, the command takes ${milliseconds(figures.sameBankMs)} for two steps that share files, and ${milliseconds(figures.neighboursMs)} for neighbours, which share none. ` +
      `With nothing in common it takes ${milliseconds(figures.allChangedMs)}.`,
  };
};
