// With each step, the primary of a cluster tells the others what only it decides, so that all have
// one view of the run. Each process may well have passed metrics of its own.
import { metricsDocument, parseMetrics } from '../formats/metrics.js';
import type { Ledger, Pruning } from './ledger.js';
import type { StepInfo } from './step-info.js';

interface Announcement {
  readonly metrics: string;
  readonly time: number;
  /** The steps that are pruned next, provided that all of `needed` were saved. */
  readonly expired: readonly number[];
  readonly needed: readonly number[];
}

export function announce({ metrics, time }: StepInfo, { expired, needed }: Pruning): string {
  const numbers = (steps: readonly StepInfo[]): number[] => steps.map(({ step }) => step);
  return JSON.stringify({
    metrics: Buffer.concat(metricsDocument(metrics).parts).toString(),
    time: time.getTime(),
    expired: numbers(expired),
    needed: expired.length === 0 ? [] : numbers(needed),
  } satisfies Announcement);
}

/** For a follower, once the step is committed. */
export function heed(text: string, info: StepInfo, ledger: Ledger): void {
  const { metrics, time, expired, needed }: Announcement = JSON.parse(text);
  Object.assign(info, { metrics: Object.freeze(parseMetrics(metrics)), time: new Date(time) });
  if (expired.length === 0 || !needed.every((step) => ledger.get(step))) return;
  const spared = ledger.spared(info.step);
  const due = expired.flatMap((step) => ledger.get(step) ?? []);
  ledger.forget(due.filter((step) => !spared.includes(step)));
}
