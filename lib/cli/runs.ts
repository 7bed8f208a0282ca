import { InvalidArgumentError, Option } from 'commander';
import { CheckpointError } from '../base/error.js';
import { listNames } from '../base/text.js';
import { Checkpoint } from '../checkpoint/checkpoint.js';
import { runOperation } from '../engine/operation.js';
import type { DiskUse } from '../engine/records.js';
import { hasPrefix } from '../run/find-run.js';
import { prefixOf, stemOf } from '../run/layout.js';
import type { Ranking } from '../run/metrics.js';
import { notedRanking } from '../run/ranking.js';
import type { Run } from '../run/run.js';
import type { StepInfo } from '../run/step-info.js';
import { type Entry, readStrays } from '../run/survey.js';
import { localPathOf } from '../storage/location.js';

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

/**
 * The entries of a run's directory that look like steps or checkpoints, but are none of its steps.
 */
export async function othersIn({ survey }: Run): Promise<Entry[]> {
  return [...survey.extras, ...(await readStrays(survey.path, survey.otherNames))];
}

/** The ranking that the flags give, or else the one that the manager of the newest step had. */
export function rankingOf(
  steps: readonly StepInfo[],
  { metric, mode }: RankingFlags,
): Ranking | undefined {
  if (metric !== undefined && mode) return { metric, mode };
  if (metric !== undefined || mode) throw refuse('--metric and --mode go together');
  return notedRanking(steps);
}

const STEPS_AT_ONCE = 16;

interface DiskUses {
  readonly each: readonly DiskUse[];
  /** Files that only these share count as their own. */
  readonly together: DiskUse;
}

/** The disk use of groups of local paths and all within them, but for the paths in `except`. */
export async function diskUse(
  groups: readonly (readonly string[])[],
  except: readonly string[] = [],
): Promise<DiskUses> {
  const first = groups[0]?.[0] ?? '/';
  const each = await runOperation({ context: `Cannot measure ${first}` }, (addon) =>
    addon.run.measureDiskUse(first, groups, except),
  );
  return { together: each.pop() as DiskUse, each };
}

/** The use of a step in a store, where nothing is shared. One that does not open counts as nothing. */
async function storeUse({ path }: { readonly path: string }): Promise<DiskUse> {
  const bytes = await Checkpoint.use(
    path,
    'measure',
    { rescue: true },
    ({ contents }) => contents.storedBytes,
  ).catch((error: CheckpointError) => {
    if (error.code === 'IO' || error.code === 'TIMEOUT') throw error;
    return 0;
  });
  return { bytes, ownBytes: bytes };
}

/** What the steps of one directory take, on a disk or in a store. */
export async function measureSteps(
  steps: readonly { readonly path: string }[],
  except?: readonly string[],
): Promise<DiskUses> {
  if (steps.every(({ path }) => localPathOf(path)))
    return diskUse(
      steps.map(({ path }) => [path]),
      except,
    );
  const each: DiskUse[] = [];
  for (let i = 0; i < steps.length; i += STEPS_AT_ONCE)
    each.push(...(await Promise.all(steps.slice(i, i + STEPS_AT_ONCE).map(storeUse))));
  const bytes = each.reduce((sum, use) => sum + use.bytes, 0);
  return { each, together: { bytes, ownBytes: bytes } };
}
