import type { Command } from 'commander';
import { CheckpointError, listProblems } from '../base/error.js';
import { formatBytes, printable } from '../base/text.js';
import { configure } from '../engine/configure.js';
import type { StepInfo } from '../manager/step-directory.js';
import { verify } from '../restore/inspect.js';
import { resolveLocation } from '../storage/location.js';
import { budgetOption, subcommand } from './arguments.js';
import { exitCodes } from './exit.js';
import { withProgress } from './progress.js';
import { findRun, prefixOption } from './runs.js';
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
      readonly status: 'damaged' | 'failed';
      readonly error: Pick<CheckpointError, 'code' | 'message' | 'problems'>;
    }
);

export function verifyCommand(): Command {
  return subcommand('verify', 'read every byte of checkpoints, and list what is damaged', [
    'runs/a/100',
    'runs/a',
  ])
    .argument('<paths...>', 'checkpoints, or directories of runs for all their steps')
    .addOption(prefixOption())
    .addOption(budgetOption())
    .action(verifyAll);
}

/** `damage` is what is already known of a step. */
export async function verifyOne({
  path,
  damage,
}: Pick<StepInfo, 'path' | 'damage'>): Promise<Verdict> {
  try {
    const { tensors, bytes, hasChecksums } = await withProgress('Verifying', (onProgress) =>
      verify(path, { onProgress }),
    );
    if (damage !== undefined) throw new CheckpointError('CORRUPT', damage);
    return { path, status: 'ok', tensors: tensors.length, bytes, hasChecksums };
  } catch (error) {
    if (!(error instanceof CheckpointError)) throw error;
    const { code, message, problems } = error;
    return {
      path,
      status: code === 'CORRUPT' ? 'damaged' : 'failed',
      error: { code, message, problems },
    };
  }
}

function formatVerdict(verdict: Verdict): string {
  const path = oneLine(verdict.path);
  if (verdict.status === 'ok') {
    const caveat = verdict.hasChecksums ? '' : '; it decodes, but has no checksums to check';
    return `${paint('green', 'ok')}       ${path} (${plural(verdict.tensors, 'tensor')}, ${formatBytes(verdict.bytes)}${caveat})`;
  }
  const { message, problems } = verdict.error;
  const details = problems.length > 0 ? printable(listProblems(problems)) : `\n  ${message}`;
  return `${paint('red', verdict.status.padEnd(7))}  ${path}${details}`;
}

async function checkpointsAt(
  path: string,
  prefix: string | undefined,
): Promise<readonly { path: string }[]> {
  try {
    const { steps } = await findRun(path, prefix);
    if (steps.length > 0) return steps;
  } catch (error) {
    // Otherwise it is no directory, and verifying it says what it is.
    if ((error as CheckpointError).code === 'INVALID_ARGUMENT') throw error;
  }
  return [{ path }];
}

async function verifyAll(locations: string[], flags: VerifyFlags): Promise<void> {
  configure({ memoryBudget: flags.budget });
  const checkpoints = await Promise.all(
    locations.map((location) => checkpointsAt(resolveLocation(location), flags.prefix)),
  );
  const verdicts: Verdict[] = [];
  // If the output is closed before the end, the rest has not been found whole.
  process.exitCode = exitCodes.failed;
  for (const checkpoint of checkpoints.flat()) {
    const verdict = await verifyOne(checkpoint);
    verdicts.push(verdict);
    if (verdict.status === 'damaged') process.exitCode = exitCodes.found;
    if (!flags.json) console.log(formatVerdict(verdict));
  }
  if (verdicts.every(({ status }) => status === 'ok')) process.exitCode = 0;
  if (flags.json) printJson({ checkpoints: verdicts });
}
