import { spawn } from 'node:child_process';
import { fileURLToPath } from 'node:url';

export const root = fileURLToPath(new URL('../..', import.meta.url));

/** Starts Node. `ended` resolves to how it ended and what it printed. */
export function startNode(args, env = {}) {
  // TEST_CHILD_PRELOAD puts the sanitizer's runtime into children only.
  const preload = [process.env.TEST_CHILD_PRELOAD, env.LD_PRELOAD].filter(Boolean).join(' ');
  const addon = process.env.TEST_CHILD_ADDON ?? '';
  // TEST_CHILD_NETNS names a network namespace to run it in.
  const prefix = env.TEST_CHILD_NETNS ? ['ip', 'netns', 'exec', env.TEST_CHILD_NETNS] : [];
  const [command, ...rest] = [...prefix, process.execPath, ...args];
  const child = spawn(command, rest, {
    cwd: root,
    env: {
      ...process.env,
      ...env,
      LD_PRELOAD: preload,
      TENSORKEEP_ADDON: env.TENSORKEEP_ADDON ?? addon,
    },
  });
  const output = { stdout: '', stderr: '' };
  for (const name of ['stdout', 'stderr'])
    child[name].on('data', (text) => {
      output[name] += text;
    });
  const ended = new Promise((resolve) =>
    child.on('close', (code, signal) => resolve({ code, signal, ...output })),
  );
  return { child, ended };
}

/** Runs the command line. */
export const cli = (...args) => startNode(['dist/lib/cli/main.js', ...args]).ended;
export const json = async (...args) => JSON.parse((await cli(...args, '--json')).stdout);

const prelude = `
  import assert from 'node:assert/strict';
  import fs from 'node:fs';
  import { once } from 'node:events';
  import { setTimeout as sleep } from 'node:timers/promises';
  import { Worker } from 'node:worker_threads';
  import * as tensorkeep from 'tensorkeep';
  import { noise, weights } from './test/support/values.js';
  Object.assign(globalThis, tensorkeep);
  const MiB = 2 ** 20;
  const startWorker = (body, workerData) => new Worker(
    new URL('data:text/javascript,' + encodeURIComponent(
      'import { parentPort, workerData } from "node:worker_threads";' +
      'import * as tensorkeep from ' + JSON.stringify(import.meta.resolve('tensorkeep')) + ';' +
      'Object.assign(globalThis, tensorkeep);' + body)),
    { workerData, execArgv: [] });`;

/** Starts a module that has the library's exports and a few test functions in scope, and `values` as constants. */
export function startScript(values, body, env = {}) {
  const constants = Object.entries(values).map(
    ([name, value]) => `const ${name} = ${JSON.stringify(value)};`,
  );
  return startNode(
    ['--expose-gc', '--input-type=module', '--eval', [prelude, ...constants, body].join('\n')],
    env,
  );
}

export const runScript = (values, body, env = {}) => startScript(values, body, env).ended;

/** Runs a script that must succeed in silence on standard error, and returns what it printed. */
export async function outputOf(values, body, env = {}) {
  const { code, signal, stdout, stderr } = await runScript(values, body, env);
  if (code !== 0 || stderr !== '')
    throw new Error(`The script ended with ${code ?? signal}:\n${stderr}`);
  return stdout.trim();
}
