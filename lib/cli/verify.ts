import type { Command } from 'commander';
import { CheckpointError, type ErrorCode, type Problem, withProblems } from '../base/error.js';
import { formatBytes, linesOf, printable, redactLocation } from '../base/text.js';
import { verifyWith } from '../checkpoint/inspect.js';
import { configure } from '../engine/configure.js';
import { findRun } from '../run/find-run.js';
import { directoryOfItem, parseStepName, SET_ASIDE } from '../run/layout.js';
import { infoOf, recordOf, type StepInfo, stepExists } from '../run/step-info.js';
import { type Entry, isStep, readEntries, wrongPlace } from '../run/survey.js';
import {
  childOf,
  connectorOf,
  lastNameOf,
  parentOf,
  resolveLocation,
} from '../storage/location.js';
import { budgetOption, subcommand } from './arguments.js';
import { exitCodes } from './program.js';
import { othersIn, prefixOption } from './runs.js';
import { paint, plural, printJson, withProgress } from './terminal.js';

interface VerifyFlags {
  readonly prefix?: string;
  readonly budget?: number;
  readonly json?: true;
}

type Verdict = { readonly path: string } & (
  | {
      readonly status: 'ok';
      readonly tensors: number;
      readonly bytes: number;
      readonly hasChecksums: boolean;
    }
  | {
      /** The last three are only said of what lies in a run or a folder, and are no failure. */
      readonly status: 'damaged' | 'failed' | 'unfinished' | 'foreign' | 'pruned';
      readonly error: Pick<CheckpointError, 'code' | 'message' | 'problems'>;
    }
);

export function verifyCommand(): Command {
  return subcommand('verify', 'read every byte of checkpoints, and list what is damaged', [
    'runs/a/100',
    'runs/a',
  ])
    .argument('<paths...>', 'checkpoints; or runs, or folders of either, for all that they hold')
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
    return await withProgress('Verifying', (onProgress) =>
      verifyWith(location, { onProgress }, ({ path, bytes, contents: { tree, hasChecksums } }) => ({
        path,
        status: 'ok' as const,
        tensors: tree.arrays.length,
        bytes,
        hasChecksums,
      })),
    );
  } catch (error) {
    if (!(error instanceof CheckpointError)) throw error;
    return verdictOn(
      redactLocation(location),
      error.code === 'CORRUPT' ? 'damaged' : 'failed',
      error,
    );
  }
}

/** Verifies all of a step, and adds what the classifier has already found wrong with it. */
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

/** Another program's weights in a folder. They may be in a format that is not read, which is no failure. */
async function verifyModel({ path }: Entry): Promise<Verdict> {
  const verdict = await verifyPath(path);
  const isUnread =
    verdict.status === 'failed' && /^(UNSUPPORTED|NOT_FOUND)$/.test(verdict.error.code);
  return isUnread ? { ...verdict, status: 'foreign' } : verdict;
}

const isFailure = ({ status }: Verdict): boolean => status === 'damaged' || status === 'failed';

function formatVerdict(verdict: Verdict): string {
  const path = printable(verdict.path);
  if (verdict.status === 'ok') {
    const caveat = verdict.hasChecksums ? '' : '; it decodes, but has no checksums to check';
    return `${paint('green', 'ok')}       ${path} (${plural(verdict.tensors, 'tensor')}, ${formatBytes(verdict.bytes)}${caveat})`;
  }
  const { message, problems } = verdict.error;
  if (!isFailure(verdict))
    return `${paint('yellow', 'skipped')}  ${path} (${verdict.status}: ${printable(message)})`;
  const [, ...details] = withProblems(
    '',
    problems.length > 0 ? problems : linesOf(message).map((line) => ({ message: line })),
  );
  return [`${paint('red', verdict.status.padEnd(7))}  ${path}`, ...details.map(printable)].join(
    '\n',
  );
}

type Check = () => Promise<Verdict>;

/** How many levels of folders are searched for checkpoints. */
const MAX_DEPTH = 4;

const holdsOthers = ({ kind }: Entry): boolean => kind === 'run' || kind === 'folder';

/** The checks of all that looks like a checkpoint in a run or a folder. None if the path is neither. */
async function checksIn(path: string, prefix: string | undefined, depth = 0): Promise<Check[]> {
  const run = await findRun(path, prefix, 'largest');
  const { steps, extras, otherNames } = run.survey;
  if (steps.length === 0 && (await wrongPlace(path, otherNames))) return [];
  const others = prefix === undefined ? await othersIn(run) : extras;
  const isUnfinished = ({ condition, kind }: Entry) =>
    condition === 'unfinished' && kind !== 'empty';
  const isFolder = steps.length === 0 && !extras.some(isUnfinished);
  if (isFolder && depth === 0) {
    const [own] = await readOwnEntry(path);
    const isSweep = own?.kind !== 'step' && others.some(holdsOthers);
    if (!isSweep && (own?.kind !== 'folder' || prefix !== undefined)) return [];
  }
  const entered = depth < MAX_DEPTH ? others.filter(holdsOthers) : [];
  const checks = [...steps, ...others]
    .filter((entry) => !entered.includes(entry))
    .map(
      (entry) => () =>
        isFolder && entry.kind === 'model' ? verifyModel(entry) : verifyInRun(entry),
    );
  const enter = async (inner: string, statusIfUnread: 'failed' | 'foreign'): Promise<void> => {
    const more = await checksIn(inner, undefined, depth + 1).catch((error: CheckpointError) =>
      error.code === 'NOT_FOUND' ? [] : [async () => verdictOn(inner, statusIfUnread, error)],
    );
    for (const check of more) checks.push(check);
  };
  for (const entry of entered) await enter(entry.path, 'failed');
  if (!isFolder || prefix !== undefined || depth === MAX_DEPTH) return checks;
  // A directory whose checkpoints lie deeper, as a sweep's do, is no stray.
  const strays = new Set([SET_ASIDE, ...others.map(({ name }) => name)]);
  const rest = otherNames.filter((name) => !strays.has(name) && !/^\.|\.[a-z]\w*$/i.test(name));
  for (const name of rest) await enter(childOf(path, name), 'foreign');
  return checks;
}

/** A path that cannot be listed is no directory, and verifying it says what it is. */
function noChecks(error: CheckpointError): Check[] {
  if (error.code === 'INVALID_ARGUMENT') throw error;
  return [];
}

/** What the path itself is. Nothing if its parent cannot be read. */
function readOwnEntry(path: string): Promise<Entry[]> {
  return readEntries(parentOf(path) || '/', [lastNameOf(path)]).catch(() => []);
}

async function checksAt(location: string, prefix: string | undefined): Promise<Check[]> {
  if (connectorOf(location)) return [() => verifyPath(location)];
  const path = resolveLocation(location);
  const within = await checksIn(path, prefix).catch(noChecks);
  if (within.length > 0) return within;
  const [entry] = parseStepName(lastNameOf(path)) ? await readOwnEntry(path) : [];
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
