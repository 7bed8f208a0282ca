import { setTimeout as sleep } from 'node:timers/promises';
import { anInteger, aSignal, checkOptions } from '../base/options.js';
import type { Ledger } from './ledger.js';
import { type StepDirectory, stepExists } from './step-directory.js';

export interface WatchOptions {
  /** Only later steps are given. By default, the latest that is known now. */
  readonly after?: number;
  /** By default 1000. */
  readonly pollMs?: number;
  /** Ends the iteration, as closing the manager does. */
  readonly signal?: AbortSignal;
}

/** Gives the steps that appear in a run, and keeps the ledger of a reader up to date. */
export async function* watchSteps(
  directory: StepDirectory,
  ledger: Ledger | undefined,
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
  let last = options.after ?? latest ?? -1;
  while (!signal.aborted) {
    const found = await directory.read(last);
    if (ledger && found.length > 0) {
      const earlier = await directory.stillListed(ledger.all().filter(({ step }) => step <= last));
      ledger.reset([...earlier, ...found]);
    }
    for (const info of found) {
      last = info.step;
      // A slow evaluator can fall behind the pruning.
      if (!signal.aborted && (await stepExists(info))) yield info.step;
    }
    if (found.length === 0)
      await sleep(options.pollMs ?? 1000, undefined, { signal }).catch(() => {});
  }
}
