#!/usr/bin/env node
import { thisPackage } from '../base/package.js';
import '../plugins.js';
import { Command } from 'commander';
import { resolveAlias } from '../run/find-run.js';
import { connectorOf, resolveLocation } from '../storage/location.js';
import { benchSummary } from './arguments.js';
import { convertCommand } from './convert.js';
import { diffCommand } from './diff.js';
import { gcCommand } from './gc.js';
import { inspectCommand } from './inspect.js';
import { lsCommand } from './ls.js';
import { runProgram } from './program.js';
import { rewindCommand, rmCommand } from './rm.js';
import { metricOption, modeOption, prefixOption, type RankingFlags, rankingOf } from './runs.js';
import { verifyCommand } from './verify.js';

async function resolveStep(
  location: string,
  flags: RankingFlags & { readonly prefix?: string },
): Promise<string> {
  if (connectorOf(location) || !/latest|best|lastFinite/.test(location)) return location;
  const choice = { prefix: flags.prefix, ranking: rankingOf([], flags) };
  return (await resolveAlias(resolveLocation(location), choice)) ?? location;
}

/** Lets the first `count` arguments of a command name a step by an alias. */
function withStepAliases(command: Command, count = 1): Command {
  for (const option of [prefixOption(), metricOption(), modeOption()])
    if (!command.options.some(({ long }) => long === option.long)) command.addOption(option);
  return command.hook('preAction', async () => {
    const resolve = (location: string): Promise<string> => resolveStep(location, command.opts());
    for (const [i, given] of command.processedArgs.slice(0, count).entries())
      command.processedArgs[i] = await (Array.isArray(given)
        ? Promise.all(given.map(resolve))
        : resolve(given));
  });
}

const program = new Command('tensorkeep')
  .description('Look into, check, compare and convert checkpoints of tensor trees')
  .version(thisPackage().version);
for (const command of [
  withStepAliases(inspectCommand()),
  withStepAliases(lsCommand()),
  withStepAliases(verifyCommand()),
  withStepAliases(diffCommand(), 2),
  withStepAliases(convertCommand()),
  gcCommand(),
  withStepAliases(rmCommand()),
  withStepAliases(rewindCommand()),
])
  program.addCommand(command);
// A program of its own, so that the library never depends on the benchmark or its packages.
program.command('bench [options] [cases...]', benchSummary, {
  executableFile: `${thisPackage().directory}/dist/bench/main.js`,
});
await runProgram(program);
