import { CheckpointError, listProblems } from '../base/error.js';
import { type Ranking, scoreOf } from './policies.js';
import { recordOf, type StepInfo } from './step-info.js';

/** What the manager of the newest step that says so took for best. */
export function notedRanking(steps: readonly StepInfo[]): Ranking | undefined {
  const noted = steps.findLast((info) => recordOf(info).notes.best);
  return noted && recordOf(noted).notes.best;
}

/**
 * Those that have the metric, the best first; of equals, the earliest. A damaged step keeps its
 * place, so that reading the best fails, and does not give the second best in silence.
 */
export function rankSteps(steps: readonly StepInfo[], ranking: Ranking): StepInfo[] {
  const score = ({ metrics }: StepInfo): number => scoreOf(metrics, ranking);
  return steps.filter((info) => score(info) < Infinity).sort((a, b) => score(a) - score(b));
}

/** For whoever is about to take the best step: any of these may have been better. */
export function warnOfLostMetrics(steps: readonly StepInfo[]): void {
  const problems = steps.flatMap((info) => {
    const isLost = !recordOf(info).isOnlyInItems && Object.keys(info.metrics).length === 0;
    return info.damage !== undefined && isLost ? { file: info.path, message: info.damage } : [];
  });
  if (problems.length === 0) return;
  const message = `The best step is chosen without these, whose metrics cannot be read:${listProblems(problems)}`;
  process.emitWarning(new CheckpointError('CORRUPT', message, { problems }));
}
