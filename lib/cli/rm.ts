import type { Command } from 'commander';
import { CheckpointError } from '../base/error.js';
import { formatTable } from '../base/text.js';
import { UNFINISHED_MARK } from '../format/orbax-step.js';
import { parseStepName } from '../run/layout.js';
import { type RemovalPlan, Run } from '../run/run.js';
import { isSound } from '../run/step-info.js';
import { childOf, lastNameOf, parentOf, resolveLocation } from '../storage/location.js';
import { subcommand } from './arguments.js';
import { conclusion, removalRows, removeSteps } from './removal.js';
import { checkIsRun, refuse } from './runs.js';
import { printJson } from './terminal.js';

interface RemoveFlags {
  readonly delete?: true;
  readonly prefix?: string;
  readonly mirror: boolean;
  readonly json?: true;
}

export function rmCommand(): Command {
  return subcommand('rm', 'remove steps of a run; a dry run unless --delete', [
    'runs/a/100 runs/a/200',
    'runs/a/latest --delete',
  ])
    .argument('<steps...>', 'steps of one run, or whatever has their names')
    .option('--delete', 'really remove')
    .option('--no-mirror', "leave the mirror's copies for the run's next manager to set aside")
    .action(rm);
}

export function rewindCommand(): Command {
  return subcommand('rewind', 'remove all steps after one; a dry run unless --delete', [
    'runs/a/200',
    'runs/a/lastFinite --delete',
  ])
    .argument('<step>', 'the step that the run is to go on from')
    .option('--delete', 'really remove')
    .option('--no-mirror', "leave the mirror's copies for the run's next manager to set aside")
    .action(rewind);
}

function locateStep(location: string): { run: string; name: string; stem: string; step: number } {
  const path = resolveLocation(location);
  const name = lastNameOf(path);
  const parsed = parseStepName(name);
  if (parsed) return { run: parentOf(path) || '/', name, ...parsed };
  throw refuse(`${path} is not named like a step; give one such as runs/a/100 or runs/a/latest`);
}

const noSuchStep = ({ survey }: Run, step: number | string): CheckpointError =>
  new CheckpointError(
    'NOT_FOUND',
    `${survey.path} has no step ${step}; tensorkeep ls lists the steps`,
  );

/**
 * The run with the mirror that its history names. A copy of the run names that mirror too, so the
 * history of each place has to name both.
 */
async function readRun(path: string, stem: string, flags: RemoveFlags): Promise<Run> {
  const run = await Run.read(path, { stem });
  const { mirror, path: recordedPath } = run.reading.history;
  if (!flags.mirror || mirror === undefined || recordedPath !== path) return run;
  try {
    const both = await Run.read(path, { stem, mirrorPath: resolveLocation(mirror) });
    return both.reading.histories[1].get(stem)?.path === path ? both : run;
  } catch (error) {
    const { code, message } = error as CheckpointError;
    throw new CheckpointError(
      code,
      `Cannot read the run's mirror. ${message}. To change only ${path}, add --no-mirror`,
    );
  }
}

/** A command deletes only in the directory that it is given, so the mirror's copies are set aside. */
function planFor(run: Run, goes: (step: number) => boolean): RemovalPlan {
  const plan = run.planRemoval(goes);
  if (plan.needed.length === 0 && run.steps.some((info) => goes(info.step) && isSound(info)))
    throw refuse(
      `That would leave ${run.path} without a sound step; to be rid of the run, remove its directory`,
    );
  const copies = new Set(plan.deleted.filter(({ name, path }) => path !== childOf(run.path, name)));
  return {
    ...plan,
    deleted: plan.deleted.filter((entry) => !copies.has(entry)),
    setAside: [...plan.setAside, ...copies],
  };
}

async function rm(locations: string[], flags: RemoveFlags, { args }: Command): Promise<void> {
  const places = locations.map(locateStep);
  const [{ run: path, stem }] = places;
  if (places.some((place) => place.run !== path || place.stem !== stem))
    throw refuse('Give steps of one run at a time');
  const run = await readRun(path, stem, flags);
  // Otherwise a slip could set aside one trial of a sweep.
  if (run.steps.length === 0 && run.survey.extras.some(({ kind }) => kind === 'run'))
    throw refuse(`${path} holds runs, not steps`);
  const isSpeltOut = ({ name }: (typeof places)[number], i: number): boolean =>
    locations[i] === args[i] && run.survey.steps.some((entry) => entry.name === name);
  if (!places.every(isSpeltOut)) checkIsRun(run, flags.prefix);
  const plan = (): RemovalPlan => {
    const { extras } = run.survey;
    // The name of something that lies beside a step never stands for that step.
    const named = extras.filter((extra) => places.some(({ name }) => name === extra.name));
    const others = places.filter(({ name }) => !named.some((extra) => extra.name === name));
    const present = new Set([...run.steps, ...extras].map(({ step }) => step));
    for (const { name, step } of others)
      if (!present.has(step) || name.includes(UNFINISHED_MARK))
        throw noSuchStep(run, present.has(step) ? name : step);
    const chosen = new Set(others.map(({ step }) => step));
    const planned = planFor(run, (step) => chosen.has(step));
    return { ...planned, setAside: [...new Set([...planned.setAside, ...named])] };
  };
  await carryOut(run, plan, 'it was named', flags);
}

async function rewind(location: string, flags: RemoveFlags): Promise<void> {
  const { run: path, stem, step } = locateStep(location);
  const run = await readRun(path, stem, flags);
  const plan = (): RemovalPlan => {
    const target = run.steps.find((info) => info.step === step);
    if (!target) throw noSuchStep(run, step);
    checkIsRun(run, flags.prefix);
    const planned = planFor(run, (other) => other > step);
    return { ...planned, needed: planned.withdrawn.length > 0 ? [target] : [] };
  };
  await carryOut(run, plan, `it is after step ${step}`, flags);
}

async function carryOut(
  run: Run,
  plan: () => RemovalPlan,
  why: string,
  flags: RemoveFlags,
): Promise<void> {
  const dryRun = !flags.delete;
  const removal = await removeSteps(run, plan, dryRun);
  if (flags.json) return printJson({ path: run.survey.path, dryRun, ...removal });
  const rows = removalRows(removal, dryRun, why);
  if (rows.length > 0) console.log(`${formatTable(rows, 3)}\n`);
  console.log(conclusion(removal, dryRun, rows.length === 0));
}
