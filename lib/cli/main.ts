#!/usr/bin/env node
import { createRequire } from 'node:module';
import { constants } from 'node:os';
import { Command } from 'commander';
import { printable } from '../support/text.js';
import { benchCommand } from './bench.js';

// Through exit(), so that temporary files are removed.
for (const signal of ['SIGINT', 'SIGTERM'] as const)
  process.on(signal, () => process.exit(128 + constants.signals[signal]));
process.stdout.on('error', (error: NodeJS.ErrnoException) =>
  process.exit(error.code === 'EPIPE' ? 0 : 1),
);

const { version } = createRequire(import.meta.url)('../../../package.json');
const program = new Command('tensorkeep')
  .description('Checkpoints of tensor trees')
  .version(version)
  .addCommand(benchCommand());

try {
  await program.parseAsync();
} catch (error) {
  console.error(`tensorkeep: ${printable((error as Error).message)}`);
  process.exitCode = 1;
}
