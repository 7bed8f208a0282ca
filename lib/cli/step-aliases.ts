import type { Command } from 'commander';
import { CheckpointError } from '../base/error.js';
import { listDirectory } from '../formats/run/survey.js';
import { rankSteps, warnOfLostMetrics } from '../manager/ranking.js';
import { finiteSteps, type StepInfo } from '../manager/step-info.js';
import { isRemote, resolveLocation } from '../storage/location.js';
import {
  findRun,
  metricOption,
  modeOption,
  prefixOption,
  type RankingFlags,
  rankingOf,
  refuse,
} from './runs.js';

interface AliasFlags extends RankingFlags {
  readonly prefix?: string;
}

function stepNamed(alias: string, steps: readonly StepInfo[], flags: AliasFlags) {
  if (alias === 'latest') return steps.at(-1);
  if (alias === 'lastFinite') return finiteSteps(steps).at(-1);
  const ranking = rankingOf(steps, flags);
  if (!ranking) throw refuse('The run does not say which step is best; add --metric and --mode');
  warnOfLostMetrics(steps);
  return rankSteps(steps, ranking).at(0);
}

/**
 * The path of the step that `<run>/latest`, `<run>/best` or `<run>/lastFinite` stands for, with any item
 * after it. Any other location stays as it is, and so does one where such a name really exists.
 */
export async function resolveAlias(location: string, flags: AliasFlags): Promise<string> {
  const pattern = /^(.*)\/(latest|best|lastFinite)(\/[^/]+)?\/*$/s;
  if (isRemote(location) || !/latest|best|lastFinite/.test(location)) return location;
  const [, parent, alias, item = ''] = pattern.exec(resolveLocation(location)) ?? [];
  const names = alias && (await listDirectory(parent || '/').catch(() => undefined));
  if (!names || names.includes(alias)) return location;
  const { steps } = await findRun(parent || '/', flags.prefix, 'refuse');
  const step = steps.length > 0 ? stepNamed(alias, steps, flags) : undefined;
  if (step) return step.path + item;
  const lack = alias === 'best' ? 'no step with that metric' : 'no finite step';
  throw new CheckpointError(
    'NOT_FOUND',
    `Cannot find ${location}: ${parent} has ${steps.length > 0 ? lack : 'no steps'}`,
  );
}

/** Lets the first `count` arguments of a command name a step by an alias. */
export function withStepAliases(command: Command, count = 1): Command {
  for (const option of [prefixOption(), metricOption(), modeOption()])
    if (!command.options.some(({ long }) => long === option.long)) command.addOption(option);
  return command.hook('preAction', async () => {
    const resolve = (location: string): Promise<string> => resolveAlias(location, command.opts());
    for (const [i, given] of command.processedArgs.slice(0, count).entries())
      command.processedArgs[i] = await (Array.isArray(given)
        ? Promise.all(given.map(resolve))
        : resolve(given));
  });
}
