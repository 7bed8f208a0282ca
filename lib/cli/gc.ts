import { type Command, InvalidArgumentError } from 'commander';
import { formatTable } from '../base/table.js';
import { formatBytes } from '../base/text.js';
import { runOperation } from '../engine/operation.js';
import type { Leftover } from '../engine/run-binding.js';
import { listDirectory } from '../formats/run/survey.js';
import { Ledger } from '../manager/ledger.js';
import { atSteps, bestN, everyNSteps, latestN, type Policy, scoreOf } from '../manager/policies.js';
import { isSound } from '../manager/step-info.js';
import { localPathOf, resolveLocation } from '../storage/location.js';
import { parseCount, subcommand } from './arguments.js';
import { diskUse } from './disk-use.js';
import {
  conclusion,
  NOTHING_REMOVED,
  type RemovalPlan,
  removalRows,
  removeSteps,
} from './removal.js';
import { findRun, modeOption, prefixOption, type Run, refuse } from './runs.js';
import { oneLine, paint, printJson } from './terminal.js';

interface GcFlags {
  readonly delete?: true;
  readonly keepLatest?: number;
  readonly keepEvery?: number;
  readonly keepStep?: number[];
  readonly keepBest?: number;
  readonly metric?: string;
  readonly mode?: 'min' | 'max';
  readonly prefix?: string;
  readonly json?: true;
}

const reasons: Record<Leftover['state'], string> = {
  dead: 'left by a save that has died',
  live: 'a save is still writing it',
  unknown: 'no lock tells whether its save is alive',
  displaced: 'the only copy of a checkpoint; the next save to its path puts it back',
};

function collectStep(text: string, earlier: readonly number[] = []): number[] {
  if (/^\d{1,15}$/.test(text)) return [...earlier, Number(text)];
  throw new InvalidArgumentError('Give the number of one step.');
}

export function gcCommand(): Command {
  return subcommand(
    'gc',
    'remove what dead saves left behind, and on request old steps; a dry run unless --delete',
    ['runs/a', 'runs/a --keep-latest 3 --keep-best 2 --metric loss --mode min --delete'],
  )
    .argument('<directory>', 'a run, or any directory that checkpoints are saved in')
    .option('--delete', 'really remove')
    .optionsGroup(
      'Steps go only if a rule is given and none keeps them. The latest always stays,\nand so does the last finite step of a run that has diverged:',
    )
    .option('--keep-latest <count>', 'keep the newest steps', parseCount)
    .option('--keep-every <n>', 'keep the steps that are multiples of n', parseCount)
    .option('--keep-step <step>', 'keep this step (repeatable)', collectStep)
    .option('--keep-best <count>', 'keep the best steps, by --metric and --mode', parseCount)
    .option('--metric <name>', 'such as loss')
    .addOption(modeOption())
    .addOption(prefixOption())
    .action(gc);
}

/** A misspelt metric or step would keep nothing, and so is refused. */
function planPruning({ steps }: Run, flags: GcFlags): RemovalPlan {
  const { keepLatest, keepEvery, keepStep, keepBest, metric, mode } = flags;
  const keep: Policy[] = [];
  if (keepLatest) keep.push(latestN(keepLatest));
  if (keepEvery) keep.push(everyNSteps(keepEvery));
  if (keepStep) {
    const absent = keepStep.find((wanted) => !steps.some(({ step }) => step === wanted));
    if (absent !== undefined)
      throw refuse(`There is no step ${absent} to keep; tensorkeep ls lists the steps`);
    keep.push(atSteps(keepStep));
  }
  if (keepBest && metric !== undefined && mode) {
    if (!steps.some(({ metrics }) => scoreOf(metrics, { metric, mode }) < Infinity))
      throw refuse(
        `No step has a number for the metric ${JSON.stringify(metric)}; tensorkeep ls lists the metrics`,
      );
    keep.push(bestN(keepBest, { metric, mode }));
  }
  const ledger = new Ledger([], keep);
  ledger.reset(steps);
  const { expired, needed } = ledger.pruning();
  const spared = ledger.spared().filter(isSound);
  return {
    steps: expired.filter((info) => !spared.includes(info)),
    obstacles: [],
    needed: [...new Set([...needed, ...spared])],
  };
}

async function gc(directory: string, flags: GcFlags): Promise<void> {
  if (
    new Set([flags.keepBest, flags.metric, flags.mode].map((flag) => flag === undefined)).size > 1
  )
    throw refuse('--keep-best, --metric and --mode go together');
  const path = resolveLocation(directory);
  await listDirectory(path); // Says so if there is no such directory.
  const sweep = (dryRun: boolean): Promise<Leftover[]> =>
    runOperation({ context: `Cannot sweep ${path}` }, (addon) => addon.sweep(path, dryRun));

  const dryRun = !flags.delete;
  const hasRule = flags.keepLatest ?? flags.keepEvery ?? flags.keepStep ?? flags.keepBest;
  const run = hasRule === undefined ? undefined : await findRun(path, flags.prefix, 'refuse');
  if (run) planPruning(run, flags); // Refuses a wrong rule before anything is removed.
  // A save that ends during the sweep has no paths left.
  const leftovers = (await sweep(true))
    .filter(({ paths }) => paths.length > 0)
    .map((leftover) => ({
      ...leftover,
      bytes: !localPathOf(path) ? (leftover.bytes ?? 0) : diskUse(leftover.paths).ownBytes,
    }));
  const dead = leftovers.filter(({ state }) => state === 'dead');
  if (flags.delete) await sweep(false);
  const pruned = run
    ? await removeSteps(run, (now) => planPruning(now, flags), dryRun)
    : NOTHING_REMOVED;
  const freedBytes = dead.reduce((sum, { bytes }) => sum + bytes, pruned.freedBytes);
  const { steps, refusal } = pruned;
  if (flags.json) return printJson({ path, dryRun, freedBytes, leftovers, steps, refusal });

  const rows = [
    ...leftovers.map(({ paths: [first], state, bytes }) => [
      state === 'dead' ? paint('red', dryRun ? 'would remove' : 'removed') : paint('green', 'kept'),
      oneLine(first.slice(first.lastIndexOf('/') + 1).replace(/\.\w+$/, '.*')),
      reasons[state],
      formatBytes(bytes),
    ]),
    ...removalRows(pruned, dryRun, 'no rule keeps it'),
  ];
  if (run?.steps.length === 0) console.log(`${oneLine(path)} has no steps for the rules to judge.`);
  if (rows.length > 0) console.log(`${formatTable(rows, 3)}\n`);
  console.log(conclusion({ ...pruned, freedBytes }, dryRun, dead.length + steps.length === 0));
}
