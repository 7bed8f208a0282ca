import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { type CommitFuture, save } from '../lib/index.js';
import type { Scenario } from './contender.js';
import { milliseconds, percent } from './report.js';
import { measureInTurns, timed } from './rounds.js';
import { generate, leafSpecs, perturb, type State } from './workloads.js';

const STEPS = 30;
const SAVE_EVERY = 10;

const modes = ['none', 'awaited', 'copy', 'borrow'] as const;

/** Stands for a forward and a backward pass: it reads the state, on one core. */
function pass(state: State): number {
  let sum = 0;
  for (const { data } of Object.values(state))
    for (let i = 0; i < data.length; i += 4) sum += (data[i] as number) ** 2;
  return sum;
}

async function train(state: State, mode: (typeof modes)[number], directory: string): Promise<void> {
  const commits: CommitFuture[] = [];
  for (let step = 0; step < STEPS; step++) {
    if (mode !== 'none' && step % SAVE_EVERY === 0) {
      commits.push(
        save(join(directory, `${step}`), state, { snapshot: mode === 'copy' ? 'copy' : 'borrow' }),
      );
      if (mode === 'awaited') await commits.at(-1);
    }
    if (Number.isNaN(pass(state))) throw new Error('The state has been spoilt');
    await commits.at(-1)?.released;
    perturb(state);
  }
  await Promise.all(commits);
}

/** How much slower a training loop over `adam` runs with a save every few steps. */
export const loop: Scenario = async ({ directory, runs, size }) => {
  const state = generate(leafSpecs('adam', size));
  const place = join(directory, 'loop');
  const measurements = modes.map((mode) => ({
    name: mode,
    async round() {
      const [ms] = await timed(() => train(state, mode, place));
      await rm(place, { recursive: true, force: true });
      return { ms };
    },
  }));
  const medians = (await measureInTurns(measurements, runs)).map(({ median }) => median.ms);
  const slower = modes
    .slice(1)
    .map(
      (mode, i) =>
        `${percent(medians[i + 1] / medians[0] - 1)} ${mode === 'awaited' ? 'with borrow if each is awaited' : `with ${mode}`}`,
    );
  return {
    figures: Object.fromEntries(modes.map((mode, i) => [`${mode}Ms`, medians[i]])),
    summary: `steps of ${milliseconds(medians[0] / STEPS)} with a save every ${SAVE_EVERY} are slower by ${slower.join(', ')}.`,
  };
};
