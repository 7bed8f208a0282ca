import type { Command } from 'commander';
import { formatBytes, formatTable, listNames, printable } from '../base/text.js';
import type { DiskUse } from '../engine/records.js';
import { findRun } from '../run/find-run.js';
import { DEFAULT_ITEM, SET_ASIDE } from '../run/layout.js';
import { isSameRanking, type Metrics, type Ranking } from '../run/metrics.js';
import { rankSteps, scoreOf } from '../run/ranking.js';
import { isSound, type StepInfo } from '../run/step-info.js';
import { type Entry, listDirectory, placeNames, wrongPlace } from '../run/survey.js';
import { childOf, resolveLocation } from '../storage/location.js';
import type { Value } from '../tree/table.js';
import { subcommand } from './arguments.js';
import {
  measureSteps,
  metricOption,
  modeOption,
  othersIn,
  prefixOption,
  type RankingFlags,
  rankingOf,
  refuse,
} from './runs.js';
import { formatNumber, formatTime, paint, plural, printJson } from './terminal.js';
import { formatValue } from './tree-view.js';

/** A Trial is one run of a sweep. */
interface Trial {
  readonly name: string;
  readonly path: string;
  readonly steps: number;
  readonly latestStep: number | undefined;
  readonly time: Date | undefined;
  readonly bestStep: number | undefined;
  /** The metrics of the best step, or of the latest where nothing says which is best. */
  readonly metrics: Metrics;
  readonly damagedSteps: readonly number[];
  /** The last step that was finite, if the run has diverged. */
  readonly lastFiniteStep: number | undefined;
}

interface Sweep {
  /** The ranking, or nothing if no flag gives one and the runs do not agree on one. */
  readonly ranking: Ranking | undefined;
  /** The best first. */
  readonly trials: readonly Trial[];
}

async function rankTrials(entries: readonly Entry[], flags: RankingFlags): Promise<Sweep> {
  const runs = [];
  for (const entry of entries)
    runs.push({ ...entry, steps: (await findRun(entry.path, undefined, 'largest')).steps });
  const rankings = runs.flatMap(({ steps }) => rankingOf(steps, flags) ?? []);
  const [first] = rankings;
  const agree = rankings.every((other) => isSameRanking(other, first));
  const ranking = agree ? first : undefined;
  const trials = runs.map(({ name, path, steps }): Trial => {
    const best = ranking && rankSteps(steps, ranking).at(0);
    const latest = steps.findLast(isSound);
    return {
      ...{ name, path, steps: steps.length },
      latestStep: steps.at(-1)?.step,
      time: steps.at(-1)?.time,
      bestStep: best?.step,
      metrics: (best ?? latest)?.metrics ?? {},
      damagedSteps: steps.filter((info) => !isSound(info)).map(({ step }) => step),
      lastFiniteStep: latest?.diverged?.lastFiniteStep,
    };
  });
  if (flags.metric !== undefined && trials.every(({ bestStep }) => bestStep === undefined))
    throw refuse(`No step has a number for the metric ${JSON.stringify(flags.metric)}`);
  const score = ({ metrics }: Trial): number =>
    Math.min(ranking ? scoreOf(metrics, ranking) : 0, Number.MAX_VALUE);
  return { ranking, trials: trials.sort((a, b) => score(a) - score(b)) };
}

/** A column for each metric that any of the rows has. */
function metricColumns(rows: readonly { metrics: Metrics }[]) {
  const names = [...new Set(rows.flatMap(({ metrics }) => Object.keys(metrics)))];
  const cell = (metrics: Metrics, name: string): string => {
    if (!Object.hasOwn(metrics, name)) return '-';
    const value = metrics[name];
    const isNumber = typeof value === 'number' || typeof value === 'bigint';
    return isNumber ? formatNumber(value) : formatValue(value as Value);
  };
  return {
    header: names.map(printable),
    cellsOf: (metrics: Metrics): string[] => names.map((name) => cell(metrics, name)),
  };
}

function formatSweep({ ranking, trials }: Sweep): string {
  const columns = metricColumns(trials);
  const header = [
    'run',
    'steps',
    'latest',
    'saved',
    ...(ranking ? ['best'] : []),
    ...columns.header,
  ];
  const rows = trials.map((trial) => [
    printable(trial.name),
    String(trial.steps),
    String(trial.latestStep ?? '-'),
    Number(trial.time) ? formatTime(trial.time as Date) : '-',
    ...(ranking ? [String(trial.bestStep ?? '-')] : []),
    ...columns.cellsOf(trial.metrics),
  ]);
  const order = ranking
    ? `by the ${ranking.mode === 'min' ? 'least' : 'greatest'} ${printable(ranking.metric)}, with the metrics of each one's best step`
    : "with the metrics of each one's latest step. To rank them, add --metric and --mode";
  const troubles = trials.flatMap(({ name, damagedSteps, lastFiniteStep }) => [
    ...(damagedSteps.length > 0 ? [`${name} has damaged steps: ${damagedSteps.join(', ')}`] : []),
    ...(lastFiniteStep === undefined ? [] : [`${name} has diverged after step ${lastFiniteStep}`]),
  ]);
  return [
    formatTable([header.map((name) => paint('dim', name)), ...rows], 1),
    '',
    `${plural(trials.length, 'run')}, ${order}.`,
    ...troubles.map((line) => paint('red', printable(line))),
  ].join('\n');
}

interface LsFlags extends RankingFlags {
  readonly prefix?: string;
  readonly json?: true;
}

export function lsCommand(): Command {
  return subcommand(
    'ls',
    "list a run's steps, with their metrics and real disk use; or rank the runs of a sweep",
    ['runs/a', 'runs --metric loss --mode min'],
  )
    .argument('[directory]', 'the directory of a run, or one that holds runs', '.')
    .addOption(prefixOption())
    .addOption(metricOption())
    .addOption(modeOption())
    .action(ls);
}

function table(steps: readonly (StepInfo & DiskUse)[]): string {
  const columns = metricColumns(steps);
  const hasItems = steps.some(({ items }) => items.some((item) => item !== DEFAULT_ITEM));
  const hasTrouble = steps.some(({ damage, diverged }) => damage !== undefined || diverged);
  const header = [
    ...['step', 'saved', 'size', 'own', ...columns.header],
    ...(hasItems ? ['items'] : []),
    ...(hasTrouble ? ['state'] : []),
  ];
  const stateOf = ({ damage, diverged }: StepInfo): string =>
    damage !== undefined || diverged ? paint('red', damage ? 'damaged' : 'diverged') : 'sound';
  const rows = steps.map((step) => [
    String(step.step),
    step.time.getTime() === 0 ? '-' : formatTime(step.time),
    formatBytes(step.bytes),
    formatBytes(step.ownBytes),
    ...columns.cellsOf(step.metrics),
    ...(hasItems ? [step.items.join(',')] : []),
    ...(hasTrouble ? [stateOf(step)] : []),
  ]);
  return formatTable([header.map((name) => paint('dim', name)), ...rows], 0);
}

/** A divergence is told of once, at the step where it begins. */
function troublesOf(steps: readonly StepInfo[]): string[] {
  return steps.flatMap(({ step, damage, diverged }, i) => {
    if (damage !== undefined) return `Step ${step} is damaged: ${damage}`;
    if (!diverged || steps[i - 1]?.diverged?.lastFiniteStep === diverged.lastFiniteStep) return [];
    const { leaves, lastFiniteStep } = diverged;
    const more = leaves.length > 3 ? ` and ${leaves.length - 3} more` : '';
    return `Step ${step} has NaN or infinity in ${leaves.slice(0, 3).join(', ')}${more}; the last finite step is ${lastFiniteStep}.`;
  });
}

const describeOther = ({ name, path, kind, condition, problem }: Entry) => ({
  ...{ name, path, kind, condition },
  reason: problem?.message ?? `it is a sound ${kind}, but not named as the run's steps are`,
});

async function ls(directory: string, flags: LsFlags): Promise<void> {
  const path = resolveLocation(directory);
  const run = await findRun(path, flags.prefix, 'largest');
  const { otherNames } = run.survey;
  const place = run.steps.length === 0 ? await wrongPlace(path, otherNames) : undefined;
  const entries = place ? [] : await othersIn(run);
  const runs = run.steps.length === 0 ? entries.filter(({ kind }) => kind === 'run') : [];
  const sweep = runs.length > 0 ? await rankTrials(runs, flags) : undefined;
  const others = entries.filter(({ kind }) => !sweep || kind !== 'run').map(describeOther);
  const setAside = otherNames.includes(SET_ASIDE)
    ? await listDirectory(childOf(path, SET_ASIDE)).catch(() => [])
    : [];

  const { each, together } = await measureSteps(run.steps);
  const steps = run.steps.map((step, i) => ({ ...step, ...each[i] }));
  const asCopies = steps.reduce((sum, step) => sum + step.bytes, 0);
  const { bytes } = together;
  if (flags.json) {
    const kind = place ?? (sweep ? 'runs' : steps.length > 0 ? 'run' : 'other');
    return printJson({ path, kind, bytes, steps, others, setAside, ...sweep });
  }
  if (sweep) {
    console.log(formatSweep(sweep));
  } else if (steps.length === 0) {
    const what = place ? `is ${placeNames[place]}, and has` : 'has';
    console.log(
      `${printable(path)} ${what} no steps. For a single checkpoint, use tensorkeep inspect.`,
    );
  } else {
    const saving =
      asCopies > bytes ? `; they share files, and would take ${formatBytes(asCopies)} apart` : '';
    console.log(
      `${table(steps)}\n\n${plural(steps.length, 'step')} in ${formatBytes(bytes)}${saving}.`,
    );
  }
  for (const line of troublesOf(steps)) console.log(paint('red', printable(line)));
  for (const { name, reason } of others)
    console.log(paint('yellow', printable(`${name} does not count as a step: ${reason}.`)));
  if (setAside.length > 0) console.log(printable(`${SET_ASIDE}/ holds ${listNames(setAside)}.`));
}
