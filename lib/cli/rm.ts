import type { Command } from 'commander';
import { CheckpointError } from '../base/error.js';
import { formatTable } from '../base/table.js';
import { UNFINISHED_MARK } from '../formats/orbax/step.js';
import { parseStepName } from '../formats/run/names.js';
import { checkNoLinkIsLost } from '../manager/links.js';
import { isSound } from '../manager/step-info.js';
import { resolveLocation } from '../storage/location.js';
import { subcommand } from './arguments.js';
import { conclusion, type RemovalPlan, removalRows, removeSteps } from './removal.js';
import { checkIsRun, type Run, readRun, refuse } from './runs.js';
import { printJson } from './terminal.js';

interface RemoveFlags {
  readonly delete?: true;
  readonly prefix?: string;
  readonly json?: true;
}

export function rmCommand(): Command {
  return subcommand('rm', 'remove steps of a run; a dry run unless --delete', [
    'runs/a/100 runs/a/200',
    'runs/a/latest --delete',
  ])
    .argument('<steps...>', 'steps of one run, or whatever has their names')
    .option('--delete', 'really remove')
    .action(rm);
}

export function rewindCommand(): Command {
  return subcommand('rewind', 'remove all steps after one; a dry run unless --delete', [
    'runs/a/200',
    'runs/a/lastFinite --delete',
  ])
    .argument('<step>', 'the step that the run is to go on from')
    .option('--delete', 'really remove')
    .action(rewind);
}

function locateStep(location: string): { run: string; name: string; stem: string; step: number } {
  const path = resolveLocation(location);
  const at = path.lastIndexOf('/');
  const name = path.slice(at + 1);
  const parsed = parseStepName(name);
  if (parsed) return { run: path.slice(0, at) || '/', name, ...parsed };
  throw refuse(`${path} is not named like a step; give one such as runs/a/100 or runs/a/latest`);
}

const noSuchStep = ({ survey }: Run, step: number | string): CheckpointError =>
  new CheckpointError(
    'NOT_FOUND',
    `${survey.path} has no step ${step}; tensorkeep ls lists the steps`,
  );

/** Newest first, so that a removal that is cut off leaves a run that has only been rewound. */
function planFor({ steps, survey }: Run, goes: (step: number) => boolean): RemovalPlan {
  const going = steps.filter(({ step }) => goes(step)).reverse();
  const staying = steps.findLast((info) => !goes(info.step) && isSound(info));
  if (!staying && going.some(isSound))
    throw refuse(
      `That would leave ${survey.path} without a sound step; to be rid of the run, remove its directory`,
    );
  checkNoLinkIsLost(steps, goes);
  return {
    steps: going,
    obstacles: survey.extras.filter(({ step }) => goes(step)),
    needed: staying && going.some(isSound) ? [staying] : [],
  };
}

async function rm(locations: string[], flags: RemoveFlags, { args }: Command): Promise<void> {
  const places = locations.map(locateStep);
  const [{ run: path, stem }] = places;
  if (places.some((place) => place.run !== path || place.stem !== stem))
    throw refuse('Give steps of one run at a time');
  const run = await readRun(path, stem);
  // Otherwise a slip could set aside one trial of a sweep.
  if (run.steps.length === 0 && run.survey.extras.some(({ kind }) => kind === 'run'))
    throw refuse(`${path} holds runs, not steps`);
  const isSpeltOut = ({ name }: (typeof places)[number], i: number): boolean =>
    locations[i] === args[i] && run.survey.steps.some((entry) => entry.name === name);
  if (!places.every(isSpeltOut)) checkIsRun(run, flags.prefix);
  const plan = (now: Run): RemovalPlan => {
    const { steps, extras } = now.survey;
    // The name of something that lies beside a step never stands for that step.
    const named = extras.filter((extra) => places.some(({ name }) => name === extra.name));
    const others = places.filter(({ name }) => !named.some((extra) => extra.name === name));
    const present = new Set([...steps, ...extras].map(({ step }) => step));
    for (const { name, step } of others)
      if (!present.has(step) || name.includes(UNFINISHED_MARK))
        throw noSuchStep(now, present.has(step) ? name : step);
    const chosen = new Set(others.map(({ step }) => step));
    const planned = planFor(now, (step) => chosen.has(step));
    return { ...planned, obstacles: [...new Set([...planned.obstacles, ...named])] };
  };
  await carryOut(run, plan, 'it was named', flags);
}

async function rewind(location: string, flags: RemoveFlags): Promise<void> {
  const { run: path, stem, step } = locateStep(location);
  const plan = (run: Run): RemovalPlan => {
    const target = run.steps.find((info) => info.step === step);
    if (!target) throw noSuchStep(run, step);
    checkIsRun(run, flags.prefix);
    return { ...planFor(run, (other) => other > step), needed: [target] };
  };
  await carryOut(await readRun(path, stem), plan, `it is after step ${step}`, flags);
}

async function carryOut(
  run: Run,
  plan: (run: Run) => RemovalPlan,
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
