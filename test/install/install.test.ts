import { spawnSync } from 'node:child_process';
import {
  cpSync,
  existsSync,
  mkdirSync,
  mkdtempSync,
  readdirSync,
  rmSync,
  symlinkSync,
  writeFileSync,
} from 'node:fs';
import { tmpdir } from 'node:os';
import { delimiter, join } from 'node:path';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { root } from '../support/child.js';

// Two of these tests compile the addon. Its paths are the same as in the checkout, so with ccache
// on the PATH that takes seconds.

const directory = mkdtempSync(join(tmpdir(), 'tensorkeep-install-'));
const prebuilt = `prebuilds/${process.platform}-${process.arch}/tensorkeep.node`;
const tool = (name) => join(root, 'node_modules/.bin', name);
let tarball = '';

/** A user's environment: nothing of the npm script that runs these tests, nor of the checkout. */
const userEnv = {
  ...Object.fromEntries(
    Object.entries(process.env).filter(
      ([name]) =>
        !/^(npm_(?!config_(nodedir|cache|registry)$)|TENSORKEEP_|NODE_PATH|GIT_)/.test(name),
    ),
  ),
  PATH: process.env.PATH.split(delimiter)
    .filter((entry) => !entry.startsWith(root))
    .join(delimiter),
  npm_config_audit: 'false',
  npm_config_fund: 'false',
  npm_config_update_notifier: 'false',
  npm_config_prefer_offline: 'true',
};

function attempt(cwd, [command, ...args], env = {}) {
  const { status, stdout, stderr } = spawnSync(command, args, {
    cwd,
    env: { ...userEnv, ...env },
    encoding: 'utf8',
  });
  return { status, stdout, stderr };
}

function run(cwd, command, env = {}) {
  const { status, stdout, stderr } = attempt(cwd, command, env);
  if (status !== 0)
    throw new Error(`${command.join(' ')} ended with ${status}:\n${stdout}\n${stderr}`);
  return stdout.trim();
}

/** An environment that has Node, npm and a shell, but no compiler, make or Python. */
function withoutCompiler() {
  const bin = mkdtempSync(join(directory, 'bin-'));
  for (const name of ['node', 'npm', 'sh'])
    symlinkSync(run(directory, ['sh', '-c', `command -v ${name}`]), join(bin, name));
  return { PATH: bin };
}

function newProject(name, source, env) {
  const project = join(directory, name);
  cpSync(join(root, 'test/install/user'), project, { recursive: true });
  writeFileSync(join(project, 'package.json'), '{ "private": true }');
  run(project, ['npm', 'install', source], env);
  return project;
}

function expectToWork(project) {
  expect(run(project, ['node', 'import.mjs'])).toBe('saved');
  expect(run(project, ['node', 'require.cjs'])).toBe('true 1 2');
  expect(run(project, ['node_modules/.bin/tensorkeep', 'inspect', 'checkpoint'])).toMatch(
    /w +bfloat16\[2\]/,
  );
  const flags = '--noEmit --strict --module nodenext --target es2022'.split(' ');
  expect(run(project, [tool('tsc'), ...flags, 'types.mts', 'types.cts'])).toBe('');
}

beforeAll(() => {
  run(root, ['npm', 'pack', '--pack-destination', directory]);
  tarball = join(
    directory,
    readdirSync(directory).find((name) => name.endsWith('.tgz')),
  );
});

afterAll(() => rmSync(directory, { recursive: true, force: true }));

test('the tarball has the prebuilt addon and no clutter, and satisfies publint and attw', () => {
  const files = run(directory, ['tar', '-tzf', tarball]).split('\n');
  expect(files).toContain(`package/${prebuilt}`);
  expect(
    files.filter((name) => /^package\/(test|build|lib|node_modules)\/|\.(o|pyc)$/.test(name)),
  ).toEqual([]);
  run(root, [tool('publint'), 'run', '--strict', tarball]);
  // That rule is about versions of Node that cannot require() a module, which `engines` rules out.
  run(root, [
    tool('attw'),
    tarball,
    '--no-definitely-typed',
    '--ignore-rules',
    'cjs-resolves-to-esm',
  ]);
});

test('the tarball installs without a compiler', () => {
  const project = newProject('prebuilt', tarball, withoutCompiler());
  expect(existsSync(join(project, 'node_modules/tensorkeep/build'))).toBe(false);
  expectToWork(project);
});

test('an addon that is absent or does not load says how to mend it, and that works', () => {
  const project = newProject('source', tarball, { npm_config_ignore_scripts: 'true' });
  const addon = join(project, 'node_modules/tensorkeep', prebuilt);
  rmSync(addon);
  expect(attempt(project, ['node', 'import.mjs']).stderr).toMatch(
    /no native addon for .*\n.*npm rebuild tensorkeep/,
  );
  writeFileSync(addon, 'for another system');
  expect(attempt(project, ['node', 'import.mjs']).stderr).toMatch(
    /Cannot load .*\n.*npm rebuild tensorkeep/,
  );
  expect(attempt(project, ['npm', 'rebuild', 'tensorkeep'], withoutCompiler())).toMatchObject({
    status: 1,
    stderr: expect.stringContaining('apt-get install g++'),
  });
  run(project, ['npm', 'rebuild', 'tensorkeep']);
  expectToWork(project);
});

test('a git URL installs', () => {
  // The working tree as it is, committed or not.
  const repository = join(directory, 'repository.git');
  mkdirSync(repository);
  run(repository, ['git', 'init', '--bare']);
  const git = ['git', '--git-dir', repository, '--work-tree', root];
  run(root, [...git, 'add', '--all']);
  run(root, [
    ...git,
    '-c',
    'user.name=test',
    '-c',
    'user.email=test@example.invalid',
    'commit',
    '--message',
    'All',
  ]);
  // Or that dev dependency would first look for a binary on GitHub.
  const env = { npm_config_build_from_source: 'zstd-napi' };
  expectToWork(newProject('git', `git+file://${repository}`, env));
});
