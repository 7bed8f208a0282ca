// Runs scenarios.js with the prebuilt addons, under each runtime and without each facility.
// Wine stands in for Windows, and qemu-user for an ARM processor.
import { spawn, spawnSync } from 'node:child_process';
import { once } from 'node:events';
import {
  closeSync,
  existsSync,
  mkdirSync,
  mkdtempSync,
  openSync,
  readFileSync,
  rmSync,
} from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { CheckpointManager, restore, save, verify } from 'tensorkeep';
import { afterAll, beforeAll, expect, test, vi } from 'vitest';
import { expectSame } from '../support/data.js';
import { sample } from './sample.js';
import { installTools, stageProject } from './stage.js';

const tools = installTools('node22', 'node24', 'node26', 'bun', 'deno', 'wine', 'arm64', 'gcc');
const project = mkdtempSync(join(tmpdir(), 'tensorkeep-runtimes-'));
const wineEnv = { WINEPREFIX: join(tools, 'wine/prefix'), WINEDEBUG: '-all', LC_ALL: 'C.UTF-8' };

const node = (version) => [join(tools, `node${version}/bin/node`)];
const oldGlibc = join(tools, 'gcc/x86_64-conda-linux-gnu/sysroot/lib64');
const runtimes = {
  'this Node': [process.execPath],
  'Node 22': node(22),
  'Node 24 on glibc 2.28': [
    ...[join(oldGlibc, 'ld-linux-x86-64.so.2'), '--library-path', oldGlibc],
    ...node(24),
  ],
  'Node 26': node(26),
  Bun: [join(tools, 'bun/node_modules/@oven/bun-linux-x64/bin/bun')],
  Deno: [join(tools, 'deno/node_modules/@deno/linux-x64-glibc/deno'), 'run', '--allow-all'],
  'Windows Node under Wine': ['wine', join(tools, 'wine/node.exe')],
  'ARM Node under qemu-user': [
    ...['qemu-aarch64', '-L', join(tools, 'arm64')],
    join(tools, 'arm64/usr/bin/node'),
  ],
};
const wine = runtimes['Windows Node under Wine'];

let started = 0;

/** Its output goes to a file, since Node under Wine cannot write to a pipe of Unix. */
function start(runtime, args, env = {}) {
  const log = join(project, `${started++}.log`);
  const output = openSync(log, 'w');
  const child = spawn(runtime[0], [...runtime.slice(1), ...args], {
    cwd: project,
    stdio: ['ignore', output, output],
    env: {
      ...process.env,
      ...(runtime === wine ? wineEnv : { TEST_LAUNCHER: JSON.stringify(runtime) }),
      ...{ DENO_NO_UPDATE_CHECK: '1', DO_NOT_TRACK: '1', NO_COLOR: '1' },
      ...env,
    },
  });
  closeSync(output);
  const ended = once(child, 'exit').then(([code]) => ({ code, text: readFileSync(log, 'utf8') }));
  return { child, ended };
}

async function expectScenariosToPass(runtime, env = {}) {
  const handover = join(project, `handover-${started}`);
  await save(join(handover, 'theirs'), sample());
  const { code, text } = await start(runtime, ['test/platforms/scenarios.js'], {
    ...env,
    TEST_HANDOVER: handover,
  }).ended;
  expect(text).toMatch(/^1\d passed, 0 failed, [0-2] skipped$/m);
  expect(code, text).toBe(0);
  await verify(join(handover, 'ours'));
  expectSame(await restore(join(handover, 'ours')), sample());
}

const runWine = (...args) =>
  spawnSync(args[0], args.slice(1), { env: { ...process.env, ...wineEnv }, stdio: 'ignore' });

beforeAll(() => {
  stageProject(project);
  if (existsSync(join(wineEnv.WINEPREFIX, 'ready'))) return;
  // Node refuses Wine's default, which is Windows 7.
  expect(runWine('wine', 'winecfg', '-v', 'win10').status).toBe(0);
  runWine('wineserver', '--wait');
  mkdirSync(join(wineEnv.WINEPREFIX, 'ready'));
});

afterAll(() => {
  runWine('wineserver', '--wait');
  rmSync(project, { recursive: true, force: true });
});

test.each(Object.keys(runtimes))('the scenarios pass on %s', (name) =>
  expectScenariosToPass(runtimes[name]),
);

test.each(['buffer-pins', 'cpu-features', 'direct-io', 'exchange', 'hard-links', 'locks'])(
  'the scenarios pass without %s',
  (facility) => expectScenariosToPass([process.execPath], { TENSORKEEP_WITHOUT: facility }),
);

test('borrow and into copy only where a buffer cannot be held', async () => {
  const canHold = {};
  for (const name of Object.keys(runtimes).filter((name) => !name.startsWith('ARM'))) {
    const { text } = await start(runtimes[name], [
      'test/platforms/programs.js',
      'tryToBorrow',
      `borrow-${started}`,
    ]).ended;
    canHold[name] = text.trim();
  }
  expect(canHold).toEqual({
    'this Node': process.version.startsWith('v22') ? 'copied' : 'borrowed',
    'Node 22': 'copied',
    'Node 24 on glibc 2.28': 'borrowed',
    'Node 26': 'borrowed',
    Bun: 'copied',
    Deno: 'copied',
    'Windows Node under Wine': 'copied',
  });
});

test('under Wine, Ctrl-C makes a loop that never yields save and stop', async () => {
  const path = join(project, 'preempted');
  const { child, ended } = start(wine, ['test/platforms/programs.js', 'trainUntilPreempted', path]);
  await vi.waitUntil(() => existsSync(`${path}.ready`), { timeout: 60_000 });
  child.kill('SIGINT'); // Wine turns this into the console's event.
  expect(await ended).toEqual({ code: 0, text: 'stopped\n' });
  const run = await CheckpointManager.open(path, { readOnly: true });
  expect(await run.restore()).toEqual({ step: run.latestStep });
});
