import { basename } from 'node:path';
import { type Command, InvalidArgumentError, Option } from 'commander';
import { CheckpointError } from '../base/error.js';
import { formatTable } from '../base/table.js';
import { formatBytes } from '../base/text.js';
import { runOperation } from '../engine/operation.js';
import type { Leftover } from '../engine/run-binding.js';
import { Ledger, type Pruning } from '../manager/ledger.js';
import { CheckpointManager } from '../manager/manager.js';
import { atSteps, bestN, everyNSteps, latestN, type Policy, scoreOf } from '../manager/policies.js';
import { listNames, type StepInfo } from '../manager/step-directory.js';
import { localPathOf, resolveLocation } from '../storage/location.js';
import { parseCount, subcommand } from './arguments.js';
import { diskUse, measureSteps } from './disk-use.js';
import { untilInterrupted } from './exit.js';
import { findRun, prefixOption, type Run } from './runs.js';
import { oneLine, paint, printJson } from './terminal.js';
import { verifyOne } from './verify.js';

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
    .optionsGroup('Steps go only if a rule is given and none keeps them. The latest always stays:')
    .option('--keep-latest <count>', 'keep the newest steps', parseCount)
    .option('--keep-every <n>', 'keep the steps that are multiples of n', parseCount)
    .option('--keep-step <step>', 'keep this step (repeatable)', collectStep)
    .option('--keep-best <count>', 'keep the best steps, by --metric and --mode', parseCount)
    .option('--metric <name>', 'such as loss')
    .addOption(new Option('--mode <mode>', 'which end is best').choices(['min', 'max']))
    .addOption(prefixOption())
    .action(gc);
}

const refuse = (message: string): CheckpointError =>
  new CheckpointError('INVALID_ARGUMENT', message);

/** A misspelt metric or step would keep nothing, and so is refused. */
function planPruning(steps: readonly StepInfo[], flags: GcFlags): Pruning {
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
  return ledger.pruning();
}

async function prune(path: string, run: Run, { expired, needed }: Pruning): Promise<void> {
  const manager = await CheckpointManager.open(path, run.naming).catch((error: CheckpointError) => {
    if (error.code !== 'ALREADY_EXISTS') throw error;
    throw new CheckpointError(
      error.code,
      `${path} is being written by a live run, so no step was deleted; try again when that has ended`,
    );
  });
  try {
    for (const step of needed) {
      const verdict = await verifyOne(step);
      if (verdict.status === 'ok') continue;
      const { code, message, problems } = verdict.error;
      throw new CheckpointError(
        code,
        `No step was deleted, since step ${step.step}, which was to stay, cannot be read. ${message}`,
        { problems },
      );
    }
    await untilInterrupted(async (signal) => {
      for (const { step } of expired) if (!signal.aborted) await manager.delete(step);
    });
  } finally {
    await manager.close();
  }
}

async function gc(directory: string, flags: GcFlags): Promise<void> {
  if (
    new Set([flags.keepBest, flags.metric, flags.mode].map((flag) => flag === undefined)).size > 1
  )
    throw refuse('--keep-best, --metric and --mode go together');
  const path = resolveLocation(directory);
  await listNames(path); // Says so if there is no such directory.
  const sweep = (dryRun: boolean): Promise<Leftover[]> =>
    runOperation({ context: `Cannot sweep ${path}` }, (addon) => addon.sweep(path, dryRun));

  const hasRule = flags.keepLatest ?? flags.keepEvery ?? flags.keepStep ?? flags.keepBest;
  const run = hasRule === undefined ? undefined : await findRun(path, flags.prefix);
  const pruning = run && planPruning(run.steps, flags);
  const steps = (await measureSteps(pruning?.expired ?? [])).map(({ step, path, ownBytes }) => ({
    step,
    path,
    bytes: ownBytes,
  }));
  const leftovers = (await sweep(true)).map((leftover) => ({
    ...leftover,
    bytes: !localPathOf(path) ? (leftover.bytes ?? 0) : diskUse(leftover.paths).ownBytes,
  }));
  const dead = leftovers.filter(({ state }) => state === 'dead');
  // On a disk, files that only the expired steps share are freed too.
  const freedBytes = !localPathOf(path)
    ? [...steps, ...dead].reduce((sum, { bytes }) => sum + bytes, 0)
    : diskUse([...steps.map((step) => step.path), ...dead.flatMap(({ paths }) => paths)]).ownBytes;

  if (flags.delete) {
    await sweep(false);
    if (run && pruning && steps.length > 0) await prune(path, run, pruning);
  }
  if (flags.json) {
    printJson({ path, dryRun: !flags.delete, freedBytes, leftovers, steps });
    return;
  }
  const remove = paint('red', flags.delete ? 'removed' : 'would remove');
  const rows = [
    ...leftovers.map(({ paths, state, bytes }) => [
      state === 'dead' ? remove : paint('green', 'kept'),
      oneLine(basename(paths[0]).replace(/\.\w+$/, '.*')),
      reasons[state],
      formatBytes(bytes),
    ]),
    ...steps.map(({ step, bytes }) => [
      remove,
      `step ${step}`,
      'no rule keeps it',
      formatBytes(bytes),
    ]),
  ];
  if (run?.steps.length === 0) console.log(`${oneLine(path)} has no steps for the rules to judge.`);
  if (rows.length > 0) console.log(`${formatTable(rows, 3)}\n`);
  if (dead.length + steps.length === 0) console.log('Nothing to remove.');
  else if (flags.delete) console.log(`Freed ${formatBytes(freedBytes)}.`);
  else console.log(`This was a dry run. Add --delete to free ${formatBytes(freedBytes)}.`);
}
