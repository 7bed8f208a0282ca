import { setTimeout as sleep } from 'node:timers/promises';
import { anInteger, aSignal, checkOptions } from '../base/options.js';
import type { Reading } from './step-directory.js';
import { isSound, type StepInfo } from './step-info.js';

export interface WatchOptions {
  /** Only later steps are given. By default, all that are saved from now on. */
  readonly after?: number;
  /** By default 1000. */
  readonly pollMs?: number;
  /** Ends the iteration, as closing the manager does. */
  readonly signal?: AbortSignal;
}

/** Tells a step from another save under its number, which only a rewind can bring. */
function savesOf({ surveys }: Reading): Map<number, string> {
  return new Map(surveys.flatMap(({ steps }) => steps.map(({ step, saveId }) => [step, saveId])));
}

/**
 * Gives the steps that appear in a run. After a rewind, that includes those that are saved again.
 * `known` is what the manager had read, and `latest` its newest step.
 */
export async function* watchSteps(
  read: (earlier: Reading) => Promise<Reading>,
  known: Reading,
  latest: number | undefined,
  closing: AbortSignal,
  options: WatchOptions,
): AsyncGenerator<number, void> {
  checkOptions('manager.watch()', options, {
    after: anInteger(-1),
    pollMs: anInteger(1, 2 ** 31 - 1),
    signal: aSignal,
  });
  const signal = AbortSignal.any([closing, ...(options.signal ? [options.signal] : [])]);
  const { after = -1 } = options;
  let reading = known;
  let saves = savesOf(known);
  let last = options.after ?? latest ?? -1;
  const isNext = (info: StepInfo): boolean => info.step > Math.max(last, after) && isSound(info);
  // The directory is read again before each step, since a slow evaluator can fall behind the pruning.
  for (let isFirst = true; !signal.aborted; isFirst = false) {
    const before = reading;
    reading = await read(before);
    const earlier = saves;
    saves = savesOf(reading);
    const newest = reading.steps.at(-1)?.step ?? -1;
    const damaged = new Set(before.steps.filter((info) => !isSound(info)).map(({ step }) => step));
    // A writer knows of its own steps without having read them.
    const isFresh = ({ step }: StepInfo): boolean =>
      earlier.has(step)
        ? earlier.get(step) !== saves.get(step) && !damaged.has(step)
        : !isFirst || step <= (before.steps.at(-1)?.step ?? -1);
    const resaved = reading.steps.find((info) => info.step <= last && isFresh(info));
    last = Math.min(last, newest, resaved ? resaved.step - 1 : last);

    const next = reading.steps.find(isNext);
    if (signal.aborted) return;
    if (next) {
      last = next.step;
      yield next.step;
    } else {
      await sleep(options.pollMs ?? 1000, undefined, { signal }).catch(() => {});
    }
  }
}
