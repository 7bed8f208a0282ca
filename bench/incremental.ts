import { join } from 'node:path';
import { CheckpointManager, latestN, type SaveReport } from '../lib/index.js';
import type { Scenario } from './contender.js';
import { milliseconds, percent, ratio } from './report.js';
import { medianFigures } from './rounds.js';
import { generate, leafSpecs, perturb, type State, trainedPart } from './workloads.js';

/** The medians of later saves of `adam`: without sharing, with nothing frozen, and with 95% frozen. */
export const incremental: Scenario = async ({ directory, runs, size }) => {
  const state = generate(leafSpecs('adam', size));
  const trained = trainedPart(state);
  const open = (name: string, on: boolean): Promise<CheckpointManager> =>
    CheckpointManager.open(join(directory, name), { keep: [latestN(2)], incremental: on });
  const step = async (manager: CheckpointManager, changing: State): Promise<SaveReport> => {
    perturb(changing);
    const report = await manager.save((manager.latestStep ?? 0) + 1, state);
    await manager.wait();
    return report;
  };

  await using plain = await open('plain', false);
  await using shared = await open('shared', true);
  const figures = await medianFigures('three kinds of step', runs, async () => {
    const [whole, changed] = [await step(plain, state), await step(shared, state)];
    // Each of the two banks needs the frozen values once.
    await step(shared, trained);
    const frozen = await step(shared, trained);
    return {
      plainMs: whole.totalMs,
      changedMs: changed.totalMs,
      frozenMs: frozen.totalMs,
      writtenShare: frozen.writtenBytes / whole.writtenBytes,
    };
  });
  const { plainMs, changedMs, frozenMs, writtenShare } = figures;
  return {
    figures,
    summary:
      `adam commits in ${milliseconds(plainMs)} with sharing off, and ${milliseconds(changedMs)} with it on and nothing frozen (${ratio(changedMs, plainMs)}). ` +
      `With 95% frozen it writes ${percent(writtenShare)} of the bytes, in ${milliseconds(frozenMs)} (${ratio(plainMs, frozenMs)} as fast).`,
  };
};
