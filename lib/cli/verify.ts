import type { Command } from 'commander';
import { CheckpointError, type ErrorCode, listProblems, type Problem } from '../base/error.js';
import { redactLocation } from '../base/redact.js';
import { formatBytes, printable } from '../base/text.js';
import { configure } from '../engine/configure.js';
import { directoryOfItem } from '../formats/run/layout.js';
import { parseStepName } from '../formats/run/names.js';
import { type Entry, isStep, readEntries, wrongPlace } from '../formats/run/survey.js';
import { infoOf, recordOf, type StepInfo, stepExists } from '../manager/step-info.js';
import { verify } from '../restore/inspect.js';
import { childOf, isRemote, resolveLocation } from '../storage/location.js';
import { budgetOption, subcommand } from './arguments.js';
import { exitCodes } from './exit.js';
import { withProgress } from './progress.js';
import { findRun, othersIn, prefixOption } from './runs.js';
import { oneLine, paint, plural, printJson } from './terminal.js';

interface VerifyFlags {
  readonly prefix?: string;
  readonly budget?: number;
  readonly json?: true;
}

export type Verdict = { readonly path: string } & (
  | {
      readonly status: 'ok';
      readonly tensors: number;
      readonly bytes: number;
      readonly hasChecksums: boolean;
    }
  | {
      /** The last three are only said of what lies in a run, and are no failure. */
      readonly status: 'damaged' | 'failed' | 'unfinished' | 'foreign' | 'pruned';
      readonly error: Pick<CheckpointError, 'code' | 'message' | 'problems'>;
    }
);

export function verifyCommand(): Command {
  return subcommand('verify', 'read every byte of checkpoints, and list what is damaged', [
    'runs/a/100',
    'runs/a',
  ])
    .argument('<paths...>', 'checkpoints; or runs, or directories of runs, for all their steps')
    .addOption(prefixOption())
    .addOption(budgetOption())
    .action(verifyAll);
}

function verdictOn(
  path: string,
  status: Exclude<Verdict['status'], 'ok'>,
  {
    code,
    message,
    problems = [],
  }: { code: ErrorCode; message: string; problems?: readonly Problem[] },
): Verdict {
  return { path, status, error: { code, message, problems } };
}

async function verifyPath(location: string): Promise<Verdict> {
  try {
    const { path, tensors, bytes, hasChecksums } = await withProgress('Verifying', (onProgress) =>
      verify(location, { onProgress }),
    );
    return { path, status: 'ok', tensors: tensors.length, bytes, hasChecksums };
  } catch (error) {
    if (!(error instanceof CheckpointError)) throw error;
    return verdictOn(
      redactLocation(location),
      error.code === 'CORRUPT' ? 'damaged' : 'failed',
      error,
    );
  }
}

/** All of a step, with what the classifier has already found wrong with it. */
export async function verifyStep(info: StepInfo): Promise<Verdict> {
  const { path, damage } = info;
  const { layout, damageCode: code = 'CORRUPT' } = recordOf(info);
  let verdict = await verifyPath(path);
  // The further items of a plain checkpoint are no part of its tree.
  for (const [item, { files }] of layout.isPlain ? layout.items : []) {
    const directory = directoryOfItem(layout, item);
    if (verdict.status !== 'ok' || directory === '' || files) continue;
    const part = await verifyPath(childOf(path, directory));
    verdict =
      part.status === 'ok'
        ? { ...verdict, tensors: verdict.tensors + part.tensors, bytes: verdict.bytes + part.bytes }
        : { ...part, path };
  }
  if (damage === undefined || verdict.status === 'damaged') return verdict;
  return verdictOn(path, code === 'CORRUPT' ? 'damaged' : 'failed', { code, message: damage });
}

/** A run's writer may prune a step before its turn comes, or while it is read. */
async function verifyInRun(entry: Entry): Promise<Verdict> {
  const { path, condition, problem } = entry;
  if (problem && (condition === 'unfinished' || condition === 'foreign'))
    return verdictOn(path, condition, problem);
  const verdict = await verifyStep(infoOf({ step: 0, ...entry }));
  if (verdict.status === 'ok' || (await stepExists({ path }))) return verdict;
  return verdictOn(path, 'pruned', { code: 'NOT_FOUND', message: 'it was removed meanwhile' });
}

const isFailure = ({ status }: Verdict): boolean => status === 'damaged' || status === 'failed';

function formatVerdict(verdict: Verdict): string {
  const path = oneLine(verdict.path);
  if (verdict.status === 'ok') {
    const caveat = verdict.hasChecksums ? '' : '; it decodes, but has no checksums to check';
    return `${paint('green', 'ok')}       ${path} (${plural(verdict.tensors, 'tensor')}, ${formatBytes(verdict.bytes)}${caveat})`;
  }
  const { message, problems } = verdict.error;
  if (!isFailure(verdict))
    return `${paint('yellow', 'skipped')}  ${path} (${verdict.status}: ${oneLine(message)})`;
  const details =
    problems.length > 0 ? printable(listProblems(problems)) : `\n  ${printable(message)}`;
  return `${paint('red', verdict.status.padEnd(7))}  ${path}${details}`;
}

type Check = () => Promise<Verdict>;

/** For all that looks like a step in a run, or in the runs of a sweep. None if the path is neither. */
async function checksInRun(path: string, prefix: string | undefined, depth = 0): Promise<Check[]> {
  const run = await findRun(path, prefix, 'largest');
  const { steps, otherNames } = run.survey;
  if (steps.length === 0 && (await wrongPlace(path, otherNames))) return [];
  const others = prefix === undefined ? await othersIn(run) : run.survey.extras;
  const trials =
    depth === 0 && steps.length === 0 ? others.filter(({ kind }) => kind === 'run') : [];
  const isUnfinished = ({ condition, kind }: Entry) =>
    condition === 'unfinished' && kind !== 'empty';
  if (steps.length + trials.length === 0 && !run.survey.extras.some(isUnfinished)) return [];
  const checks = [...steps, ...others]
    .filter((entry) => !trials.includes(entry))
    .map((entry) => () => verifyInRun(entry));
  for (const trial of trials) checks.push(...(await checksInRun(trial.path, undefined, 1)));
  return checks;
}

async function checksAt(location: string, prefix: string | undefined): Promise<Check[]> {
  if (isRemote(location)) return [() => verifyPath(location)];
  const path = resolveLocation(location);
  const inRun = await checksInRun(path, prefix).catch((error: CheckpointError) => {
    if (error.code === 'INVALID_ARGUMENT') throw error;
    return []; // It is no directory, and verifying it says what it is.
  });
  if (inRun.length > 0) return inRun;
  const at = path.lastIndexOf('/');
  const name = path.slice(at + 1);
  const [entry] = parseStepName(name)
    ? await readEntries(path.slice(0, at) || '/', [name]).catch(() => [])
    : [];
  return [
    () => (entry && isStep(entry) ? verifyStep(infoOf({ step: 0, ...entry })) : verifyPath(path)),
  ];
}

async function verifyAll(locations: string[], flags: VerifyFlags): Promise<void> {
  configure({ memoryBudget: flags.budget });
  const checks = await Promise.all(locations.map((location) => checksAt(location, flags.prefix)));
  const verdicts: Verdict[] = [];
  // If the output is closed before the end, the rest has not been found whole.
  process.exitCode = exitCodes.failed;
  for (const check of checks.flat()) {
    const verdict = await check();
    verdicts.push(verdict);
    if (verdict.status === 'damaged') process.exitCode = exitCodes.found;
    if (!flags.json) console.log(formatVerdict(verdict));
  }
  if (!verdicts.some(isFailure) && verdicts.some(({ status }) => status === 'ok'))
    process.exitCode = 0;
  if (flags.json) printJson({ checkpoints: verdicts });
}
