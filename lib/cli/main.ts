#!/usr/bin/env node
import { Command } from 'commander';
import { version } from '../base/version.js';
import { benchSummary } from './arguments.js';
import { convertCommand } from './convert.js';
import { diffCommand } from './diff.js';
import { gcCommand } from './gc.js';
import { inspectCommand } from './inspect.js';
import { lsCommand } from './ls.js';
import { runProgram } from './program.js';
import { rewindCommand, rmCommand } from './rm.js';
import { withStepAliases } from './step-aliases.js';
import { verifyCommand } from './verify.js';

const program = new Command('tensorkeep')
  .description('Look into, check, compare and convert checkpoints of tensor trees')
  .version(version);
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
program.command('bench [options] [workloads...]', benchSummary, {
  executableFile: '../../bench/main.js',
});
await runProgram(program);
