// Chooses the step of a run to restore, and falls back from damaged ones.
import { CheckpointError } from '../base/error.js';
import { aBoolean, checkOptions } from '../base/options.js';
import { isItemName } from '../formats/run/layout.js';
import { restoreRules } from '../restore/restore.js';
import type { OpenRun } from './open-run.js';
import type { StepRestoreOptions } from './options.js';
import { warnOfLostMetrics } from './ranking.js';
import { type Request, restoreStep } from './restore-step.js';
import { finiteSteps, type StepInfo } from './step-info.js';

export type Which = number | 'latest' | 'best' | 'lastFinite';

export interface RestoredStep {
  readonly step: number;
  readonly state: unknown;
  /** The steps that were tried before it, each with its directory and what is wrong with it. */
  readonly damaged: readonly { readonly file: string; readonly message: string }[];
}

/** Checks the options, waits for the manager's saves, and brings a reader's steps up to date. */
export async function prepareToRestore(run: OpenRun, options: StepRestoreOptions): Promise<void> {
  checkOptions('manager.restore()', options, {
    item: ['the name of an item', (value) => typeof value === 'string' && isItemName(value)],
    fallback: aBoolean,
    ...restoreRules,
  });
  await run.writer?.settleSaves();
  // After a rewind, a reader would go by the metrics of steps that are gone.
  if (!run.writer && !(await run.directory.isCurrent(run.reading))) await run.read();
}

/** In the order in which a fallback tries them. */
function stepsToTry(run: OpenRun, which: Which): StepInfo[] {
  if (which === 'best') return run.byRank();
  if (which === 'lastFinite') return finiteSteps(run.durable()).reverse();
  const newest = which === 'latest' ? Infinity : run.info(which).step;
  return run
    .durable()
    .filter(({ step }) => step <= newest)
    .reverse();
}

/** Restores the step that `which` names; with `fallback`, the first from there on that is whole. */
export async function restoreChosen(
  run: OpenRun,
  which: Which,
  options: StepRestoreOptions,
  demands: Request['demands'],
): Promise<RestoredStep> {
  const steps = stepsToTry(run, which);
  if (which === 'best') warnOfLostMetrics(run.durable());
  if (steps.length === 0) {
    const wanted = { latest: 'steps', best: 'step with that metric', lastFinite: 'finite step' };
    const message = `${run.directory.path} has no ${Reflect.get(wanted, which)}`;
    throw new CheckpointError('NOT_FOUND', message);
  }
  const request = { options, demands, mainItem: run.options.mainItem };
  const damaged: { file: string; message: string }[] = [];
  for (const info of steps) {
    const attempt = (): Promise<unknown> => restoreStep(info, request);
    try {
      // Each process reads only its own part, so only one may find the damage that all must avoid.
      const state = await (options.fallback
        ? run.together('restore({ fallback })', attempt)
        : attempt());
      run.scheduler?.noteRestored(info.step);
      return { step: info.step, state, damaged };
    } catch (error) {
      if (!options.fallback || (error as CheckpointError).code !== 'CORRUPT') throw error;
      damaged.push({ file: info.path, message: (error as Error).message });
    }
  }
  throw new CheckpointError(
    'CORRUPT',
    `All ${steps.length} steps are damaged. ${damaged[0].message}`,
    { problems: damaged },
  );
}

/** For a fallback that leaves the damaged steps where they are. */
export function warnOfFallback({ step, damaged: problems }: RestoredStep): void {
  if (problems.length === 0) return;
  const message = `Restored step ${step}, since these are damaged: ${problems.map(({ file }) => file).join(', ')}. Call rewind(${step}) to save their steps again`;
  process.emitWarning(new CheckpointError('CORRUPT', message, { problems }));
}
