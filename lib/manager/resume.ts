import { CheckpointError, listProblems } from '../base/error.js';
import type { NumberedEntry } from '../formats/run/survey.js';
import { checkNothingIsMissed } from './missed-steps.js';
import type { OpenRun } from './open-run.js';
import type { ResumeOptions } from './options.js';
import {
  prepareToRestore,
  type RestoredStep,
  restoreChosen,
  warnOfFallback,
} from './restore-run.js';
import { lackedMainItem } from './restore-step.js';
import type { RunWriter, SetAside } from './run-writer.js';
import type { Reading } from './step-directory.js';

export interface Resumed<T> {
  /** Nothing at a fresh start. */
  step: number | undefined;
  state: T;
  /** Present if anything was set aside. */
  setAside?: SetAside[];
}

/** The work of `CheckpointManager.resume`. */
export async function resume<T>(
  run: OpenRun,
  initial: T,
  { from = 'latest', ...options }: ResumeOptions,
): Promise<Resumed<T>> {
  const { fallback = false } = options;
  await prepareToRestore(run, options);
  const reading = await run.together('resume()', () => lookForLaterSteps(run, fallback));

  const item = options.item ?? lackedMainItem(run.ledger.all());
  const demands = fallback && !run.isFollower ? 'bytes' : 'files';
  const restored =
    run.latest() && (await restoreChosen(run, from, { ...options, item, into: initial }, demands));
  if (fallback && restored) await checkTiers(run, reading, restored.step, true);
  const resumed = { step: restored?.step, state: restored ? (restored.state as T) : initial };
  if (!run.writer || run.isClosed) {
    if (restored) warnOfFallback(restored);
    return resumed;
  }
  if (!fallback && from !== 'lastFinite') return resumed;
  const setAside = await setLaterAside(run, reading, restored);
  if (setAside.length === 0) return resumed;
  warnOfSetAside(resumed.step, setAside, from === 'lastFinite' && !restored?.damaged.length);
  return { ...resumed, setAside };
}

/** Makes sure that the ledger ends where the directory does, and that nothing else there is later. */
async function lookForLaterSteps(run: OpenRun, fallback: boolean): Promise<Reading> {
  const reading = await run.directory.read(run.reading);
  const [found, known] = [reading.steps.at(-1), run.latest()];
  if (found?.path !== known?.path || (found?.damage && !known?.damage))
    await (run.isClosed ? run.read() : run.reload());
  // What a fallback passes over is known only once it has found a whole step.
  const newest = run.latest()?.step;
  if (!fallback || newest === undefined) await checkTiers(run, reading, newest, fallback);
  return reading;
}

/** The run's own directory, and its mirror. */
async function checkTiers(
  { directory }: OpenRun,
  { surveys }: Reading,
  step: number | undefined,
  fallback: boolean,
): Promise<void> {
  for (const survey of surveys)
    await checkNothingIsMissed(survey, step, directory.nameOf(7), fallback);
}

/** Frees the names of the steps after the restored one, so that the run can save them again. */
async function setLaterAside(
  run: OpenRun,
  { surveys }: Reading,
  restored: RestoredStep | undefined,
): Promise<SetAside[]> {
  const isLater = ({ step }: NumberedEntry): boolean => step > (restored?.step ?? -1);
  const hasLater = surveys.some(({ steps, extras }) => steps.some(isLater) || extras.some(isLater));
  // The processes of a cluster may see the directory differently, and must all make the same calls.
  if (!hasLater && !run.options.cluster) return [];

  const damage = new Map(restored?.damaged.map(({ file, message }) => [file, message]));
  const reasonFor = (entry: NumberedEntry): string | undefined => {
    if (!isLater(entry)) return undefined;
    const { path = '', diverged } = run.ledger.get(entry.step) ?? {};
    const divergence = diverged && `it has NaN or infinity in ${diverged.leaves[0]}`;
    return (
      entry.problem?.message ??
      damage.get(path) ??
      divergence ??
      'it is later than the step that was resumed'
    );
  };
  const move = async (writer: RunWriter): Promise<SetAside[]> =>
    writer.setAside((await run.directory.read(run.reading)).surveys, reasonFor);
  return (await run.changeTogether('resume()', move, { isRewind: true })) ?? [];
}

function warnOfSetAside(
  step: number | undefined,
  setAside: readonly SetAside[],
  isForDivergence: boolean,
): void {
  const problems = setAside.map(({ path, reason }) => ({ file: path, message: reason }));
  const outcome = step === undefined ? 'Started afresh' : `Restored step ${step}`;
  const message = `${outcome}, and set these aside:${listProblems(problems)}`;
  if (isForDivergence) process.emitWarning(message, { code: 'TENSORKEEP_DIVERGED' });
  else process.emitWarning(new CheckpointError('CORRUPT', message, { problems }));
}
