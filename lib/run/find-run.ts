// Finds a run and its steps from a path alone, with no manager to say how they are named.

import { CheckpointError } from '../base/error.js';
import { groupBy } from '../base/group.js';
import { parseStepName, prefixOf, stemOf } from './layout.js';
import type { Ranking } from './metrics.js';
import { notedRanking } from './ranking.js';
import { Run, type Which } from './run.js';
import { listDirectory } from './survey.js';

const ALIAS = '(latest|best|lastFinite)';

/** What the command line's flags say of a run. */
interface Choice {
  readonly prefix?: string;
  readonly ranking?: Ranking;
}

export const hasPrefix = (stem: string, prefix: string): boolean =>
  stem === stemOf(prefix) || stem === prefix;

/** A run for each way in which steps are named in a directory, the one with the most steps first. */
async function readRuns(path: string, names: readonly string[]): Promise<Run[]> {
  const byStem = groupBy(names, (name) => parseStepName(name)?.stem);
  byStem.delete(undefined);
  const runs: Run[] = [];
  for (const [stem, own] of byStem) {
    // A directory may have as many stems as names, so only a lone stem gets all names at once.
    const run = await Run.read(path, { stem: stem as string }, byStem.size === 1 ? names : own);
    const { steps, extras } = run.survey;
    if (
      steps.some(({ kind }) => kind !== 'other') ||
      extras.some(({ kind, condition }) => condition === 'unfinished' && kind !== 'empty')
    )
      runs.push(run);
  }
  // Names such as `best-500` are a run's only where there are no others.
  const usual = runs.filter(({ stem }) => prefixOf(stem) !== undefined);
  const size = ({ survey }: Run): number => survey.steps.length;
  return (usual.length > 0 ? usual : runs).sort((a, b) => size(b) - size(a));
}

/**
 * The run in a resolved location, however its steps are named. Where there are several and no
 * `prefix`, a caller that shows the rest as strays gets the `largest`, and any other an error.
 */
export async function findRun(
  path: string,
  prefix: string | undefined,
  several: 'largest' | 'refuse',
): Promise<Run> {
  const listing = await listDirectory(path);
  const runs = await readRuns(path, listing);
  if (runs.length === 0) return Run.read(path, { stem: stemOf(prefix) }, listing);
  const chosen = runs.filter(({ stem }) => prefix === undefined || hasPrefix(stem, prefix));
  if (chosen.length === 1 || (chosen.length > 1 && several === 'largest')) {
    const [run] = chosen;
    if (run.survey.otherNames.length === 0) run.accept(await run.look({ listing }));
    return run;
  }
  const choices = runs.map(({ stem }) => `--prefix '${prefixOf(stem) ?? stem}'`);
  const problem =
    chosen.length > 1 ? 'has steps with several kinds of name' : 'has no steps with that prefix';
  throw new CheckpointError(
    'INVALID_ARGUMENT',
    `${path} ${problem}; choose ${choices.join(' or ')}, or in a program a manager's stepPrefix`,
  );
}

/**
 * The path of the step that `<run>/latest`, `<run>/best` or `<run>/lastFinite` stands for, with any item
 * after it. Nothing for another resolved location, or where such a name really exists.
 */
export async function resolveAlias(path: string, choice: Choice = {}): Promise<string | undefined> {
  // An item or a run may have such a name too.
  for (const pattern of [`^(.*)/${ALIAS}(/[^/]+)/*$`, `^(.*)/${ALIAS}/*$`]) {
    const [, parent, alias, item = ''] = new RegExp(pattern, 's').exec(path) ?? [];
    const names = alias && (await listDirectory(parent || '/').catch(() => undefined));
    if (names && !names.includes(alias))
      return (await findStep(path, parent, alias, choice)) + item;
  }
  return undefined;
}

async function findStep(
  path: string,
  parent: string,
  alias: string,
  { prefix, ranking }: Choice,
): Promise<string> {
  const run = await findRun(parent || '/', prefix, 'refuse');
  const { steps } = run;
  if (alias === 'best' && steps.length > 0 && !ranking && !notedRanking(steps)) {
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      'The run does not say which step is best; add --metric and --mode, or in a program open a manager with { best }',
    );
  }
  const step = steps.length > 0 ? run.choose(alias as Which, ranking).at(0) : undefined;
  if (step) return step.path;
  const lack = alias === 'best' ? 'no step with that metric' : 'no finite step';
  throw new CheckpointError(
    'NOT_FOUND',
    `Cannot find ${path}: ${parent} has ${steps.length > 0 ? lack : 'no steps'}`,
  );
}
