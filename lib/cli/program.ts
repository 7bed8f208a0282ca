import type { ChildProcess } from 'node:child_process';
import { type Command, CommanderError } from 'commander';
import { CheckpointError } from '../base/error.js';
import { redact, redactLocation } from '../base/redact.js';
import { printable } from '../base/text.js';
import { dieBy, exitCodes, handleClosedOutput, handleInterruptions } from './exit.js';
import { printJson } from './terminal.js';

/** Runs the command line, with the help, error reports and exit codes that all commands share. */
export async function runProgram(program: Command): Promise<void> {
  program
    .exitOverride((error) => {
      if (error.code !== 'commander.executeSubCommandAsync') throw error;
      // A subcommand that is a program of its own has ended, so end the same way.
      const { signalCode } = Reflect.get(program, 'runningCommand') as ChildProcess;
      if (signalCode) dieBy(signalCode);
      process.exitCode = error.nestedError ? exitCodes.failed : error.exitCode;
    })
    .showHelpAfterError('Add --help for the usage.')
    .configureOutput({ outputError: (text, write) => write(printable(redactUsageError(text))) })
    .addHelpText(
      'afterAll',
      '\nExit codes: 0 success, 1 verify or diff found something, 2 wrong usage,\n3 any other failure, 130 Ctrl-C.',
    );
  for (const command of program.commands) command.copyInheritedSettings(program);

  let wantsJson = false;
  // A subcommand that is a program of its own has no action here: commander passes signals on to it.
  program.hook('preAction', (_, command) => {
    wantsJson = command.opts().json === true;
    handleInterruptions();
  });
  handleClosedOutput();
  try {
    await program.parseAsync();
  } catch (error) {
    process.exitCode = report(error as Error, wantsJson);
  }
}

/** Commander's errors repeat an argument. An unknown option loses its value, which may be a header. */
function redactUsageError(text: string): string {
  let shown = text.replace(/^(error: unknown option '(?:--[\w-]*|-\w)).*'/s, "$1'");
  for (const argument of process.argv.slice(2))
    shown = shown.replaceAll(`'${argument}'`, () => `'${redactLocation(argument)}'`);
  return redact(shown);
}

function report(error: Error, wantsJson: boolean): number {
  if (error instanceof CommanderError) return error.exitCode === 0 ? 0 : exitCodes.usage;
  const { code, message, problems } =
    error instanceof CheckpointError ? error : new CheckpointError('IO', error.message);
  console.error(`tensorkeep: ${message}`);
  if (wantsJson) printJson({ error: { code, message, problems } });
  return code === 'INVALID_ARGUMENT' ? exitCodes.usage : exitCodes.failed;
}
