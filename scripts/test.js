// The tests of `npm test`. The quick tests take a POSIX system for granted (bash, signals, links and
// pipes), so Windows gets the scenarios that every platform must pass.
import { spawnSync } from 'node:child_process';

const program =
  process.platform === 'win32'
    ? ['test/platforms/scenarios.js']
    : ['node_modules/vitest/vitest.mjs', 'run', '--project', 'quick'];
const { status } = spawnSync(process.execPath, [...program, ...process.argv.slice(2)], {
  stdio: 'inherit',
});
process.exitCode = status ?? 1;
