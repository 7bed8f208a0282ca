import { type Command, InvalidArgumentError } from 'commander';
import { formatBytes, formatTable, printable } from '../base/text.js';
import { runOperation } from '../engine/operation.js';
import type { Leftover } from '../engine/records.js';
import { findRun } from '../run/find-run.js';
import { Ledger } from '../run/ledger.js';
import {
  atSteps,
  bestN,
  everyNSteps,
  latestN,
  type Policy,
  type Ranking,
} from '../run/policies.js';
import { scoreOf } from '../run/ranking.js';
import type { RemovalPlan, Run } from '../run/run.js';
import { listDirectory } from '../run/survey.js';
import { lastNameOf, localPathOf, resolveLocation } from '../storage/location.js';
import { collect, parseCount, subcommand } from './arguments.js';
import { conclusion, NOTHING_REMOVED, removalRows, removeSteps } from './removal.js';
import { checkIsRun, diskUse, prefixOption, refuse } from './runs.js';
import { paint, printJson } from './terminal.js';

interface GcFlags {
  readonly delete?: true;
  readonly keepLatest?: number[];
  readonly keepEvery?: number[];
  readonly keepStep?: number[];
  readonly keepBest?: number[];
  readonly metric?: string[];
  readonly mode?: Ranking['mode'][];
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

const collectCount = (text: string, earlier: readonly number[] = []): number[] => [
  ...earlier,
  parseCount(text),
];

function collectMode(text: string, earlier: readonly string[] = []): string[] {
  if (text === 'min' || text === 'max') return [...earlier, text];
  throw new InvalidArgumentError('Give min or max.');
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
      'Steps go only if a rule is given and none keeps them. Each rule may be repeated.\nThe latest always stays, and so does the last finite step of a diverged run:',
    )
    .option('--keep-latest <count>', 'keep the newest steps', collectCount)
    .option('--keep-every <n>', 'keep the steps that are multiples of n', collectCount)
    .option('--keep-step <step>', 'keep this step', collectStep)
    .option('--keep-best <count>', 'keep the best steps, by --metric and --mode', collectCount)
    .option('--metric <name>', 'such as loss', collect)
    .option('--mode <mode>', 'which end of --metric is best: min or max', collectMode)
    .addOption(prefixOption())
    .action(gc);
}

/** The three flags pair up in their order. One that is given once serves all. */
function rulesForBest({
  keepBest = [],
  metric = [],
  mode = [],
}: GcFlags): (Ranking & { count: number })[] {
  const lengths = [keepBest.length, metric.length, mode.length];
  const length = Math.max(...lengths);
  if (length > 0 && lengths.some((given) => given !== 1 && given !== length))
    throw refuse('--keep-best, --metric and --mode go together');
  return Array.from({ length }, (_, i) => ({
    count: keepBest[i] ?? keepBest[0],
    metric: metric[i] ?? metric[0],
    mode: mode[i] ?? mode[0],
  }));
}

/** A misspelt metric or step would keep nothing, and so is refused. */
function planPruning(run: Run, flags: GcFlags): RemovalPlan & { doubts: string[] } {
  const { steps } = run;
  const { keepLatest = [], keepEvery = [], keepStep } = flags;
  checkIsRun(run, flags.prefix);
  const keep: Policy[] = [...keepLatest.map(latestN), ...keepEvery.map(everyNSteps)];
  if (keepStep) {
    const absent = keepStep.find((wanted) => !steps.some(({ step }) => step === wanted));
    if (absent !== undefined)
      throw refuse(`There is no step ${absent} to keep; tensorkeep ls lists the steps`);
    keep.push(atSteps(keepStep));
  }
  for (const { count, metric, mode } of rulesForBest(flags)) {
    if (!steps.some(({ metrics }) => scoreOf(metrics, { metric, mode }) < Infinity))
      throw refuse(
        `No step has a number for the metric ${JSON.stringify(metric)}; tensorkeep ls lists the metrics`,
      );
    keep.push(bestN(count, { metric, mode }));
  }
  const ledger = new Ledger([], keep);
  return { ...run.planPruning(ledger), doubts: ledger.doubts() };
}

async function gc(directory: string, flags: GcFlags): Promise<void> {
  const hasRule =
    rulesForBest(flags).length > 0 || flags.keepLatest || flags.keepEvery || flags.keepStep;
  const path = resolveLocation(directory);
  await listDirectory(path); // Says so if there is no such directory.
  const sweep = (dryRun: boolean): Promise<Leftover[]> =>
    runOperation({ context: `Cannot sweep ${path}` }, (addon) => addon.run.sweep(path, dryRun));

  const dryRun = !flags.delete;
  const run = hasRule ? await findRun(path, flags.prefix, 'refuse') : undefined;
  // Planning refuses a wrong rule, so it comes before anything is removed.
  const doubts = run ? planPruning(run, flags).doubts : [];
  // A save that ends during the sweep has no paths left.
  const found = (await sweep(true)).filter(({ paths }) => paths.length > 0);
  const uses = localPathOf(path) ? (await diskUse(found.map(({ paths }) => paths))).each : [];
  const leftovers = found.map((one, i) => ({ ...one, bytes: uses[i]?.ownBytes ?? one.bytes ?? 0 }));
  const dead = leftovers.filter(({ state }) => state === 'dead');
  if (flags.delete) await sweep(false);
  const pruned = run
    ? await removeSteps(run, () => planPruning(run, flags), dryRun)
    : NOTHING_REMOVED;
  const freedBytes = dead.reduce((sum, { bytes }) => sum + bytes, pruned.freedBytes);
  const { steps, setAside, refusal } = pruned;
  if (flags.json)
    return printJson({ path, dryRun, freedBytes, leftovers, steps, setAside, doubts, refusal });

  const rows = [
    ...leftovers.map(({ paths: [first], state, bytes }) => [
      state === 'dead' ? paint('red', dryRun ? 'would remove' : 'removed') : paint('green', 'kept'),
      printable(lastNameOf(first).replace(/\.\w+$/, '.*')),
      reasons[state],
      formatBytes(bytes),
    ]),
    ...removalRows(pruned, dryRun, 'no rule keeps it'),
  ];
  if (run?.steps.length === 0)
    console.log(`${printable(path)} has no steps for the rules to judge.`);
  for (const doubt of doubts) console.log(paint('yellow', printable(doubt)));
  if (rows.length > 0) console.log(`${formatTable(rows, 3)}\n`);
  console.log(conclusion({ ...pruned, freedBytes }, dryRun, dead.length + steps.length === 0));
}
