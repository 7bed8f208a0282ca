import type { Command } from 'commander';
import { formatTable } from '../base/table.js';
import { formatBytes } from '../base/text.js';
import { DEFAULT_ITEM, type StepInfo } from '../manager/step-directory.js';
import { localPathOf, resolveLocation } from '../storage/location.js';
import type { Value } from '../tree/node.js';
import { subcommand } from './arguments.js';
import { type DiskUse, diskUse, measureSteps } from './disk-use.js';
import { findRun, prefixOption } from './runs.js';
import { formatNumber, formatTime, oneLine, paint, plural, printJson } from './terminal.js';
import { formatValue } from './tree-view.js';

interface LsFlags {
  readonly prefix?: string;
  readonly json?: true;
}

export function lsCommand(): Command {
  return subcommand('ls', "list a run's steps, with their metrics and real disk use", ['runs/a'])
    .argument('[directory]', 'the directory of a run', '.')
    .addOption(prefixOption())
    .action(ls);
}

function table(steps: readonly (StepInfo & DiskUse)[]): string {
  const metrics = [...new Set(steps.flatMap((step) => Object.keys(step.metrics)))];
  const hasItems = steps.some(({ items }) => items.some((item) => item !== DEFAULT_ITEM));
  const cell = (step: StepInfo, name: string): string => {
    if (!Object.hasOwn(step.metrics, name)) return '-';
    const value = step.metrics[name];
    return typeof value === 'number' ? formatNumber(value) : formatValue(value as Value);
  };
  const header = [
    'step',
    'saved',
    'size',
    'own',
    ...metrics.map(oneLine),
    ...(hasItems ? ['items'] : []),
  ];
  const rows = steps.map((step) => [
    String(step.step),
    step.time.getTime() === 0 ? '-' : formatTime(step.time),
    formatBytes(step.bytes),
    formatBytes(step.ownBytes),
    ...metrics.map((name) => cell(step, name)),
    ...(hasItems ? [step.items.join(',')] : []),
  ]);
  return formatTable([header.map((name) => paint('dim', name)), ...rows], 0);
}

async function ls(directory: string, flags: LsFlags): Promise<void> {
  const path = resolveLocation(directory);
  const run = await findRun(path, flags.prefix);
  const steps = await measureSteps(run.steps);
  const asCopies = steps.reduce((sum, step) => sum + step.bytes, 0);
  const bytes = !localPathOf(path) ? asCopies : diskUse(steps.map((step) => step.path)).bytes;
  if (flags.json) {
    printJson({ path, bytes, steps });
  } else if (steps.length === 0) {
    console.log(`${oneLine(path)} has no steps. For a single checkpoint, use tensorkeep inspect.`);
  } else {
    const saving =
      asCopies > bytes ? `; they share files, and would take ${formatBytes(asCopies)} apart` : '';
    console.log(
      `${table(steps)}\n\n${plural(steps.length, 'step')} in ${formatBytes(bytes)}${saving}.`,
    );
    for (const { step, damage } of steps)
      if (damage) console.log(paint('red', `Step ${step} is damaged: ${oneLine(damage)}`));
  }
}
