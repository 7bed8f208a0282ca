import {
  anInteger,
  checkArgument,
  checkOptions,
  isIntegerIn,
  oneOf,
  type Rule,
} from '../base/options.js';
import { isRankable, isSameRanking, type Metrics, type Ranking } from './metrics.js';
import { notedRankings, scoreOf } from './ranking.js';
import { recordOf, type StepInfo } from './step-info.js';

/** A SaveMoment is what a rule knows when it is asked whether to save. */
export interface SaveMoment {
  /** The step that was offered to `maybeSave`. */
  readonly step: number;
  /** The metrics that were offered with it. */
  readonly metrics: Metrics;
  /** Whether the caller has said that this is the last step. */
  readonly final: boolean;
  /** The time since the last save was called, or else since the manager was opened. */
  readonly msSinceSave: number;
  /** How long the last save held up the caller. */
  readonly lastBlockedMs: number;
}

/** A policy at work on one run. It hears of each step, in order, so none is looked at twice. */
export interface Tracker {
  /** Returns whether the step is to be kept for good. */
  add?(info: StepInfo): boolean;
  /** Takes in the metrics that a step has gained since it was added. */
  rescore?(info: StepInfo): void;
  /** Whether it keeps a step for now. */
  holds?(info: StepInfo): boolean;
  /** Up to `count` of the steps that it holds: those that count most. */
  foremost?(count: number): readonly StepInfo[];
  wantsSave?(moment: SaveMoment): boolean;
  /** The reason why the policy keeps more steps than it was asked to, if it does. */
  doubt?(): string | undefined;
}

/** Starts a Tracker, which calls `release` for each step that it stops holding. */
type Track = (release: (info: StepInfo) => void) => Tracker;

/** A Need is something that the loop must offer at least once, or a policy can save no step. */
export interface Need {
  isMet(moment: SaveMoment): boolean;
  /** The words for its absence, which end the sentence "No step was saved, since". */
  readonly lack: string;
}

/**
 * A Policy is a rule for `saveWhen`, for `keep`, or for both. A step is saved, or kept, if any rule
 * says so.
 */
export class Policy {
  /** The name of the function that made the policy. */
  readonly name: string;
  /** @internal */
  readonly track: Track;
  /** @internal */
  readonly ranking?: Ranking;
  /** @internal */
  readonly signals?: readonly NodeJS.Signals[];
  /** @internal */
  readonly isTimed?: boolean;
  /** @internal */
  readonly need?: Need;
  /** @internal */
  readonly isForEnd?: boolean;

  /** @internal */
  constructor(
    name: string,
    track: Track,
    extras: Pick<Policy, 'ranking' | 'signals' | 'isTimed' | 'need' | 'isForEnd'> = {},
  ) {
    this.name = name;
    this.track = track;
    this.ranking = extras.ranking;
    this.signals = extras.signals;
    this.isTimed = extras.isTimed;
    this.need = extras.need;
    this.isForEnd = extras.isForEnd;
  }
}

export type { Ranking };

export function checkRanking(functionName: string, ranking: Ranking): void {
  const rules: Record<keyof Ranking, Rule> = {
    metric: ['a string', (value) => typeof value === 'string'],
    mode: oneOf('min', 'max'),
  };
  checkOptions(functionName, ranking, rules, ['metric', 'mode']);
}

function byStep(name: string, test: (step: number) => boolean, need?: Need): Policy {
  return new Policy(
    name,
    () => ({
      add: ({ step }) => test(step),
      wantsSave: ({ step }) => test(step),
    }),
    { need },
  );
}

/**
 * Saves, or keeps, the steps that are multiples of `n`.
 *
 * @throws `INVALID_ARGUMENT` `n` is not an integer of at least 1.
 * @example
 * const options = { saveWhen: [everyNSteps(10)], keep: [everyNSteps(50)] };
 * const manager = await CheckpointManager.open('run', options);
 * for (let step = 1; step <= 120; step++) manager.maybeSave(step, { step });
 * await manager.close();
 * manager.steps; // => [50, 100, 120]
 */
export function everyNSteps(n: number): Policy {
  checkArgument('The argument of everyNSteps()', n, anInteger(1));
  return byStep('everyNSteps', (step) => step % n === 0);
}

/**
 * Saves, or keeps, the given steps. In `keep` it pins them, so that `whenBusy: 'replace'` does not
 * give them up either.
 *
 * @throws `INVALID_ARGUMENT` A step is not an integer of at least 0.
 * @example
 * const manager = await CheckpointManager.open('run', { keep: [atSteps([1])] });
 * for (const step of [1, 2, 3]) manager.save(step, { step });
 * await manager.close();
 * manager.steps; // => [1, 3]
 */
export function atSteps(steps: readonly number[]): Policy {
  checkArgument('The argument of atSteps()', steps, [
    'an array of steps',
    (value) => Array.isArray(value) && value.every((step) => isIntegerIn(step, 0)),
  ]);
  const chosen = new Set(steps);
  const need = { isMet: () => chosen.size > 0, lack: 'atSteps has no steps' };
  return byStep('atSteps', (step) => chosen.has(step), need);
}

/**
 * Saves once that many seconds have passed since the last save, or keeps steps that are at least
 * that far apart.
 *
 * @throws `INVALID_ARGUMENT` `seconds` is not positive.
 * @example
 * const manager = await CheckpointManager.open('run', {
 *   saveWhen: [everyNSeconds(600)], // Save every ten minutes,
 *   keep: [everyNSeconds(24 * 3600)], // and keep one step a day.
 * });
 * await manager.close();
 */
export function everyNSeconds(seconds: number): Policy {
  checkArgument('The argument of everyNSeconds()', seconds, [
    'a positive number',
    (value) => typeof value === 'number' && value > 0,
  ]);
  const track = (): Tracker => {
    let lastKept = -Infinity;
    return {
      wantsSave: ({ msSinceSave }) => msSinceSave >= 1000 * seconds,
      add({ time }) {
        if (time.getTime() === 0) return true; // Old steps of Flax and Orbax record no time.
        const due = time.getTime() - lastKept >= 1000 * seconds;
        if (due) lastKept = time.getTime();
        return due;
      },
    };
  };
  return new Policy('everyNSeconds', track, { isTimed: true });
}

/**
 * Saves when a metric is better than at every step that is saved.
 *
 * @throws `INVALID_ARGUMENT` The ranking lacks `metric` or `mode`.
 * @example
 * const saveWhen = [onImprovement({ metric: 'loss', mode: 'min' })];
 * const manager = await CheckpointManager.open('run', { saveWhen });
 * for (const [step, loss] of [0.9, 0.5, 0.7].entries())
 *   manager.maybeSave(step, { step }, { metrics: { loss } });
 * await manager.close();
 * manager.steps; // => [0, 1]
 */
export function onImprovement(ranking: Ranking): Policy {
  checkRanking('onImprovement()', ranking);
  const track = (): Tracker => {
    let best = Infinity;
    const add = ({ metrics }: StepInfo): boolean => {
      best = Math.min(best, scoreOf(metrics, ranking));
      return false;
    };
    return { wantsSave: ({ metrics }) => scoreOf(metrics, ranking) < best, add, rescore: add };
  };
  const need: Need = {
    isMet: ({ metrics }) => scoreOf(metrics, ranking) < Infinity,
    lack: `onImprovement got no finite number for the metric ${JSON.stringify(ranking.metric)}`,
  };
  return new Policy('onImprovement', track, { ranking, need });
}

/**
 * Saves at `lastStep`, and when `maybeSave` is told `{ final: true }`.
 *
 * @throws `INVALID_ARGUMENT` `lastStep` is not an integer of at least 0.
 * @example
 * const manager = await CheckpointManager.open('run', { saveWhen: [everyNSteps(10), atEnd(25)] });
 * for (let step = 1; step <= 25; step++) manager.maybeSave(step, { step });
 * await manager.close();
 * manager.steps; // => [10, 20, 25]
 */
export function atEnd(lastStep?: number): Policy {
  if (lastStep !== undefined) checkArgument('The argument of atEnd()', lastStep, anInteger(0));
  const wantsSave = ({ step, final }: SaveMoment): boolean => final || step === lastStep;
  return new Policy('atEnd', () => ({ wantsSave }), { isForEnd: true });
}

const CATCHABLE = ['SIGTERM', 'SIGINT', 'SIGHUP', 'SIGUSR1', 'SIGUSR2', 'SIGXCPU', 'SIGBREAK'];

/** Windows has no signals but those of its console: Ctrl-C, Ctrl-Break, and SIGHUP when it closes. */
const PREEMPTIONS: readonly NodeJS.Signals[] =
  process.platform === 'win32' ? ['SIGINT', 'SIGBREAK'] : ['SIGTERM', 'SIGUSR1'];

/**
 * Saves when the job is told to stop. It catches the signals, by default SIGTERM and SIGUSR1 (on
 * Windows, SIGINT and SIGBREAK), so that they do not end the process. After one, the next
 * `maybeSave` saves, blocks until the step is durable, and sets `manager.shouldStop`. The loop need
 * not yield for this.
 *
 * A program that has signal listeners of its own should open the manager on the main thread. In a
 * worker, the manager's signal handlers and Node's replace each other.
 *
 * @throws `INVALID_ARGUMENT` A signal cannot be caught.
 * @example
 * const saveWhen = [everyNSteps(50), onPreemption()];
 * const manager = await CheckpointManager.open('run', { saveWhen });
 * for (let step = 1; step <= 100 && !manager.shouldStop; step++) manager.maybeSave(step, { step });
 * await manager.close();
 */
export function onPreemption(signals: readonly NodeJS.Signals[] = PREEMPTIONS): Policy {
  checkArgument('The argument of onPreemption()', signals, [
    `an array of some of ${CATCHABLE.join(', ')}`,
    (value) => Array.isArray(value) && value.every((name) => CATCHABLE.includes(name)),
  ]);
  return new Policy('onPreemption', () => ({ wantsSave: () => false }), {
    signals: [...signals],
    isForEnd: true,
  });
}

/**
 * Saves as often as it can while saves block the caller for at most this share of the time.
 *
 * @throws `INVALID_ARGUMENT` `share` is not between 0 and 1.
 * @example
 * const saveWhen = [overheadBudget(0.02)]; // Saves block for at most 2% of the time.
 * const manager = await CheckpointManager.open('run', { saveWhen, keep: [latestN(2)] });
 * await manager.close();
 */
export function overheadBudget(share: number): Policy {
  checkArgument('The argument of overheadBudget()', share, [
    'a share between 0 and 1, such as 0.02',
    (value) => typeof value === 'number' && value > 0 && value < 1,
  ]);
  const wantsSave = ({ msSinceSave, lastBlockedMs }: SaveMoment): boolean =>
    msSinceSave * share >= lastBlockedMs;
  return new Policy('overheadBudget', () => ({ wantsSave }), { isTimed: true });
}

/**
 * Keeps the `n` newest steps.
 *
 * @throws `INVALID_ARGUMENT` `n` is not an integer of at least 1.
 * @example
 * const manager = await CheckpointManager.open('run', { keep: [latestN(2)] });
 * for (const step of [1, 2, 3]) manager.save(step, { step });
 * await manager.close();
 * manager.steps; // => [2, 3]
 */
export function latestN(n: number): Policy {
  checkArgument('The argument of latestN()', n, anInteger(1));
  return new Policy('latestN', (release) => {
    const window: StepInfo[] = [];
    return {
      holds: ({ step }) => step >= window[0].step,
      foremost: (count) => window.slice(-count),
      add(info) {
        if (window.push(info) > n) release(window.shift() as StepInfo);
        return false;
      },
    };
  });
}

const describeRanking = ({ metric, mode }: Ranking): string =>
  `the ${mode === 'min' ? 'least' : 'greatest'} ${JSON.stringify(metric)}`;

/** The reason why a ranking cannot judge a step, which may then be among the best. */
function whyIncomparable(info: StepInfo, ranking: Ranking): string | undefined {
  const value = info.metrics[ranking.metric];
  const earlier = notedRankings(info);
  if (earlier.length > 0 && !earlier.some((other) => isSameRanking(other, ranking)))
    return `was ranked by ${describeRanking(earlier[0])}`;
  if (!isRankable(value)) return 'has something else than a number for that metric';
  return recordOf(info).isRankedByOrbax && value === undefined
    ? 'was ranked by Orbax, without that metric'
    : undefined;
}

/**
 * Keeps the `n` steps with the best value of a metric; of equals, the earlier.
 * [Ranking](docs/manager.md#ranking) says what becomes of steps that have no finite value, or that
 * were saved under another ranking.
 *
 * @throws `INVALID_ARGUMENT` `n` is not an integer of at least 1, or the ranking lacks `metric` or
 *   `mode`.
 * @example
 * const keep = [bestN(1, { metric: 'loss', mode: 'min' })];
 * const manager = await CheckpointManager.open('run', { keep });
 * for (const [step, loss] of [0.9, 0.5, 0.7, 0.6].entries())
 *   manager.save(step, { step }, { metrics: { loss } });
 * await manager.close();
 * [manager.bestStep, manager.steps]; // => [1, [1, 3]]
 */
export function bestN(n: number, ranking: Ranking): Policy {
  checkArgument('The first argument of bestN()', n, anInteger(1));
  checkRanking('bestN()', ranking);
  const score = ({ metrics }: StepInfo): number => scoreOf(metrics, ranking);
  const track: Track = (release) => {
    const best: StepInfo[] = [];
    /** The steps without a finite value that are kept, oldest first. */
    const unranked: StepInfo[] = [];
    let incomparable: string | undefined;
    const rank = (info: StepInfo): void => {
      const isBetter = (other: StepInfo): boolean =>
        (score(other) - score(info) || other.step - info.step) < 0;
      if (score(info) < Infinity) best.splice(best.findLastIndex(isBetter) + 1, 0, info);
      else unranked.push(info);
      best.splice(n).forEach(release);
      if (best.length > 0) unranked.splice(0, best.length + unranked.length - n).forEach(release);
    };
    return {
      holds: (info) =>
        score(info) < Infinity ? best.includes(info) : info.step >= (unranked[0]?.step ?? Infinity),
      foremost: (count) => [...best.slice(0, count), ...unranked.slice(-count)],
      add(info) {
        const reason = whyIncomparable(info, ranking);
        if (reason) incomparable = `step ${info.step}, which ${reason}`;
        else rank(info);
        return reason !== undefined;
      },
      rescore(info) {
        if (score(info) === Infinity || best.includes(info) || whyIncomparable(info, ranking))
          return;
        if (unranked.includes(info)) unranked.splice(unranked.indexOf(info), 1);
        rank(info);
      },
      doubt() {
        const subject = `The rule for ${describeRanking(ranking)} keeps`;
        if (incomparable)
          return `${subject} the steps that it cannot compare, such as ${incomparable}.`;
        if (unranked.length <= n || unranked.at(-1)?.awaitedMetrics) return undefined;
        const names = Object.keys(unranked[unranked.length - 1].metrics).join(', ') || 'none';
        return `${subject} every step until one has a finite number for that metric. The newest step has these metrics: ${names}.`;
      },
    };
  };
  return new Policy('bestN', track, { ranking });
}
