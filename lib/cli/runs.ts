import { InvalidArgumentError, Option } from 'commander';
import { CheckpointError } from '../base/error.js';
import type { Ranking } from '../formats/metrics.js';
import { listNames } from '../formats/names.js';
import { parseStepName, prefixOf, stemOf } from '../formats/run/names.js';
import {
  type Entry,
  listDirectory,
  readStrays,
  type Survey,
  surveyRun,
} from '../formats/run/survey.js';
import { notedRanking } from '../manager/ranking.js';
import { infoOf, type StepInfo } from '../manager/step-info.js';

export interface Run {
  readonly survey: Survey;
  readonly steps: readonly StepInfo[];
}

export const refuse = (message: string): CheckpointError =>
  new CheckpointError('INVALID_ARGUMENT', message);

export function prefixOption(): Option {
  return new Option(
    '--prefix <name>',
    "if the directory holds several runs: the one whose steps are named <name>_<step>, or '' for <step>",
  ).argParser((prefix, earlier: string | undefined) => {
    if (earlier === undefined || earlier === prefix) return prefix;
    throw new InvalidArgumentError('Give one prefix at a time.');
  });
}

export interface RankingFlags {
  readonly metric?: string;
  readonly mode?: 'min' | 'max';
}

export const metricOption = (): Option =>
  new Option('--metric <name>', "what says which step is best; by default the manager's");

export const modeOption = (): Option =>
  new Option('--mode <mode>', 'which end of --metric is best').choices(['min', 'max']);

const runOf = (survey: Survey): Run => ({
  survey,
  steps: survey.steps.map((entry) => infoOf(entry)),
});

/** The steps whose names begin with `stem`. Takes no lock and changes nothing. */
export async function readRun(path: string, stem: string): Promise<Run> {
  return runOf(await surveyRun(path, stem, await listDirectory(path)));
}

/** One for each way in which steps are named in a directory, the one with the most steps first. */
async function readRuns(path: string, names: readonly string[]): Promise<Survey[]> {
  const byStem = new Map<string, string[]>();
  for (const name of names) {
    const stem = parseStepName(name)?.stem;
    if (stem !== undefined) byStem.get(stem)?.push(name) ?? byStem.set(stem, [name]);
  }
  const surveys: Survey[] = [];
  for (const [stem, own] of byStem) {
    const survey = await surveyRun(path, stem, own);
    const isRun =
      survey.steps.some(({ kind }) => kind !== 'other') ||
      survey.extras.some(({ kind, condition }) => condition === 'unfinished' && kind !== 'empty');
    const taken = new Set(own);
    if (isRun) surveys.push({ ...survey, otherNames: names.filter((name) => !taken.has(name)) });
  }
  // Names such as `best-500` are a run's only where there are no others.
  const usual = surveys.filter(({ stem }) => prefixOf(stem) !== undefined);
  return (usual.length > 0 ? usual : surveys).sort((a, b) => b.steps.length - a.steps.length);
}

/**
 * The run in a resolved location, however its steps are named. Where there are several and no
 * `prefix`, a command that shows the rest as strays gets the `largest`, and any other an error.
 */
export async function findRun(
  path: string,
  prefix: string | undefined,
  several: 'largest' | 'refuse',
): Promise<Run> {
  const names = await listDirectory(path);
  const surveys = await readRuns(path, names);
  if (surveys.length === 0) return runOf(await surveyRun(path, stemOf(prefix), names));
  const chosen = surveys.filter(({ stem }) => prefix === undefined || hasPrefix(stem, prefix));
  if (chosen.length === 1 || (chosen.length > 1 && several === 'largest')) return runOf(chosen[0]);
  const choices = surveys.map(({ stem }) => `--prefix '${prefixOf(stem) ?? stem}'`);
  const problem =
    chosen.length > 1 ? 'has steps with several kinds of name' : 'has no steps with that prefix';
  throw refuse(`${path} ${problem}; choose ${choices.join(' or ')}`);
}

const hasPrefix = (stem: string, prefix: string): boolean =>
  stem === stemOf(prefix) || stem === prefix;

/**
 * Refuses to remove, by rule or by number, what only ends in a number, as `models/f16` and
 * `models/llama_7` do. A run has the names that a manager or Flax gives, or those of `--prefix`.
 */
export function checkIsRun(
  { survey: { path, stem, steps } }: Run,
  prefix: string | undefined,
): void {
  if (prefix !== undefined && hasPrefix(stem, prefix)) return;
  if (stem === '' || stem === stemOf('checkpoint')) return;
  const isManaged = ({ kind, notes }: Entry): boolean =>
    kind === 'step' || notes.name !== undefined;
  const others = steps.filter(
    (entry) => prefixOf(stem) === undefined || (entry.condition === 'sound' && !isManaged(entry)),
  );
  if (others.length === 0) return;
  throw refuse(
    `${path} holds ${listNames(others.map(({ name }) => name))}, which may not be steps of a run. If they are, add --prefix '${prefixOf(stem) ?? stem}'`,
  );
}

/** All in a run's directory that looks like a step or a checkpoint, and is none of its steps. */
export async function othersIn({ survey }: Run): Promise<Entry[]> {
  return [...survey.extras, ...(await readStrays(survey.path, survey.otherNames))];
}

/** That of the flags, or else the one that the manager of the newest step had. */
export function rankingOf(
  steps: readonly StepInfo[],
  { metric, mode }: RankingFlags,
): Ranking | undefined {
  if (metric !== undefined && mode) return { metric, mode };
  if (metric !== undefined || mode) throw refuse('--metric and --mode go together');
  return notedRanking(steps);
}
