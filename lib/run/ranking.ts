import { warnOfProblems } from '../base/diagnostics.js';
import type { Metrics, Ranking } from './metrics.js';
import { recordOf, type StepInfo } from './step-info.js';

/** Lower is better. Infinity for a metric that is missing or not a finite number. */
export function scoreOf(metrics: Metrics, { metric, mode }: Ranking): number {
  const value = typeof metrics[metric] === 'bigint' ? Number(metrics[metric]) : metrics[metric];
  return Number.isFinite(value) ? (mode === 'min' ? 1 : -1) * (value as number) : Infinity;
}

/** All rankings of the manager that saved a step. */
export function notedRankings(info: StepInfo): readonly Ranking[] {
  const { rankings, best } = recordOf(info).notes;
  return rankings ?? (best ? [best] : []);
}

/** What the manager of the newest step that says so took for best. */
export function notedRanking(steps: readonly StepInfo[]): Ranking | undefined {
  const noted = steps.findLast((info) => recordOf(info).notes.best);
  return noted && recordOf(noted).notes.best;
}

/**
 * The steps that have the metric, best first; of equals, the earliest. A damaged step keeps its
 * place, so that reading the best fails, and does not give the second best in silence.
 */
export function rankSteps(steps: readonly StepInfo[], ranking: Ranking): StepInfo[] {
  const score = ({ metrics }: StepInfo): number => scoreOf(metrics, ranking);
  return steps.filter((info) => score(info) < Infinity).sort((a, b) => score(a) - score(b));
}

/** Warns of the steps whose metrics are lost, since any of them may have been the best. */
export function warnOfLostMetrics(steps: readonly StepInfo[]): void {
  const problems = steps.flatMap((info) => {
    const isLost = !recordOf(info).isOnlyInItems && Object.keys(info.metrics).length === 0;
    return info.damage !== undefined && isLost ? { file: info.path, message: info.damage } : [];
  });
  if (problems.length === 0) return;
  warnOfProblems(
    'CORRUPT',
    `The best step is chosen without these, whose metrics cannot be read:`,
    problems,
  );
}
