import { Option } from 'commander';
import { CheckpointError } from '../base/error.js';
import type { ManagerOptions } from '../manager/options.js';
import { listNames, StepDirectory, type StepInfo } from '../manager/step-directory.js';

export type Naming = Pick<ManagerOptions, 'stepPrefix' | 'stepDigits'>;

export interface Run {
  readonly naming: Naming;
  readonly steps: readonly StepInfo[];
}

export function prefixOption(): Option {
  return new Option(
    '--prefix <name>',
    "if the directory holds several runs: the one whose steps are named <name>_<step>, or '' for <step>",
  );
}

/** The ways in which the names could be those of steps. */
function namingsOf(names: readonly string[]): Naming[] {
  const digitsByPrefix = new Map<string | undefined, number>();
  for (const name of names) {
    const [, prefix, number] = /^(?:(\w[\w.-]*)_)?(\d+)$/.exec(name) ?? [];
    if (number === undefined) continue;
    const digits = number.startsWith('0') ? number.length : 1;
    digitsByPrefix.set(prefix, Math.max(digits, digitsByPrefix.get(prefix) ?? 1));
  }
  return [...digitsByPrefix].map(([stepPrefix, stepDigits]) => ({ stepPrefix, stepDigits }));
}

/** The steps in a resolved location, however they are named. Takes no lock and changes nothing. */
export async function findRun(path: string, prefix: string | undefined): Promise<Run> {
  const runs: Run[] = [];
  for (const naming of namingsOf(await listNames(path))) {
    const steps = await new StepDirectory(path, naming.stepPrefix, naming.stepDigits).read();
    if (steps.length > 0) runs.push({ naming, steps });
  }
  const chosen = runs.filter(
    ({ naming }) => prefix === undefined || prefix === (naming.stepPrefix ?? ''),
  );
  if (runs.length === 0 || chosen.length === 1) return chosen[0] ?? { naming: {}, steps: [] };
  const choices = runs.map(({ naming }) => `--prefix '${naming.stepPrefix ?? ''}'`);
  const problem =
    chosen.length > 1 ? 'has steps with several kinds of name' : 'has no steps with that prefix';
  throw new CheckpointError(
    'INVALID_ARGUMENT',
    `${path} ${problem}; choose ${choices.join(' or ')}`,
  );
}
