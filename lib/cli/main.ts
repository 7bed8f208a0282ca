#!/usr/bin/env node
import { Command, CommanderError } from 'commander';
import { CheckpointError } from '../base/error.js';
import { printable } from '../base/text.js';
import { version } from '../base/version.js';
import { benchCommand } from './bench.js';
import { convertCommand } from './convert.js';
import { diffCommand } from './diff.js';
import { exitCodes, handleInterruptions } from './exit.js';
import { gcCommand } from './gc.js';
import { inspectCommand } from './inspect.js';
import { lsCommand } from './ls.js';
import { printJson } from './terminal.js';
import { verifyCommand } from './verify.js';

const program = new Command('tensorkeep')
  .description('Look into, check, compare and convert checkpoints of tensor trees')
  .version(version)
  .exitOverride()
  .showHelpAfterError('Add --help for the usage.')
  .configureOutput({ outputError: (text, write) => write(printable(text)) })
  .addHelpText(
    'afterAll',
    '\nExit codes: 0 success, 1 verify or diff found something, 2 wrong usage,\n3 any other failure, 130 Ctrl-C.',
  );
for (const make of [
  inspectCommand,
  lsCommand,
  verifyCommand,
  diffCommand,
  convertCommand,
  gcCommand,
  benchCommand,
])
  program.addCommand(make().copyInheritedSettings(program));

let wantsJson = false;
program.hook('preAction', (_, command) => {
  wantsJson = command.opts().json === true;
});

function report(error: Error): number {
  if (error instanceof CommanderError) return error.exitCode === 0 ? 0 : exitCodes.usage;
  const { code, message, problems } =
    error instanceof CheckpointError ? error : new CheckpointError('IO', error.message);
  console.error(`tensorkeep: ${message.replace('pass { overwrite: true }', 'pass --overwrite')}`);
  if (wantsJson) printJson({ error: { code, message, problems } });
  return code === 'INVALID_ARGUMENT' ? exitCodes.usage : exitCodes.failed;
}

handleInterruptions();
try {
  await program.parseAsync();
} catch (error) {
  process.exitCode = report(error as Error);
}
