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
import { delimiter, dirname, join } from 'node:path';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { installTools } from '../platforms/stage.js';
import { root } from '../support/child.js';

// Several of these tests compile the addon. Its paths are the same as in the checkout, so with ccache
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
  YARN_ENABLE_TELEMETRY: 'false',
  YARN_ENABLE_IMMUTABLE_INSTALLS: 'false',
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
function withoutCompiler(node = process.execPath) {
  const bin = mkdtempSync(join(directory, 'bin-'));
  symlinkSync(node, join(bin, 'node'));
  for (const name of ['npm', 'sh'])
    symlinkSync(run(directory, ['sh', '-c', `command -v ${name}`]), join(bin, name));
  return { PATH: bin };
}

const tools = installTools('managers', 'node26');
const manager = (path) => join(tools, 'managers/node_modules', path);
const node26 = join(tools, 'node26/bin/node');
const yarn = ['node', manager('@yarnpkg/cli-dist/bin/yarn.js')];

/** How each adds a package, with its default settings, and then starts Node. */
const managers = {
  'npm 11': { add: ['node', manager('npm11/bin/npm-cli.js'), 'install'], node: ['node'] },
  'npm 12': { add: [node26, manager('npm/bin/npm-cli.js'), 'install'], node: ['node'] },
  pnpm: { add: [manager('@pnpm/exe.linux-x64/pnpm'), 'add'], node: ['node'] },
  Yarn: { add: [...yarn, 'add'], node: [...yarn, 'node'] },
};

function newProject(name, command, env) {
  // With a space and a quote, which the command in an error has to survive.
  const project = join(directory, `the user's ${name}`);
  cpSync(join(root, 'test/install/user'), project, { recursive: true });
  writeFileSync(join(project, 'package.json'), '{ "private": true }');
  const { status, stdout, stderr } = attempt(project, command, env);
  expect(status, stdout + stderr).toBe(0);
  // npm lists `prepare`, which serves git URLs and clones, though it never runs that for a tarball.
  const said = (stdout + stderr).replace(/tensorkeep@\S+ \(prepare: [^,;)]*\)/, '');
  expect(said).not.toMatch(/tensorkeep.*(script|approve|buil[dt])|approve-/i);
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
  const carried = [prebuilt, 'CHANGELOG.md', 'docs/reference/README.md', 'examples/train.js'];
  expect(files).toEqual(expect.arrayContaining(carried.map((name) => `package/${name}`)));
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

test('the tarball works from ES modules, CommonJS, TypeScript and the command line', () => {
  expectToWork(newProject('prebuilt', ['npm', 'install', tarball], withoutCompiler()));
});

test.each(Object.keys(managers))(
  'with %s, it installs with no script or compiler, and the advice of a failed load works',
  (name) => {
    const { add, node } = managers[name];
    const project = newProject(name, [...add, tarball], withoutCompiler());
    expect(run(project, [...node, 'import.mjs'], withoutCompiler())).toBe('saved');

    const where = "require.resolve('tensorkeep/package.json')";
    const addon = join(dirname(run(project, [...node, '--print', where])), prebuilt);
    rmSync(addon);
    expect(attempt(project, [...node, 'import.mjs']).stderr).toMatch(/no native addon for linux/);
    writeFileSync(addon, 'for another system');
    const { stderr } = attempt(project, [...node, 'import.mjs']);
    const advice = ['sh', '-c', /Cannot load .*\n.*\n +(node .* build)\n/.exec(stderr)[1]];
    expect(attempt(project, advice, withoutCompiler())).toMatchObject({
      status: 1,
      stderr: expect.stringContaining('apt-get install g++'),
    });
    run(project, advice);
    expect(run(project, [...node, 'import.mjs'])).toBe('saved');
  },
);

test.each(['esm', 'cjs'])('a bundle in %s that has swallowed the package says so', (format) => {
  const project = newProject(format, ['npm', 'install', tarball]);
  writeFileSync(join(project, 'app.mjs'), "import { save } from 'tensorkeep'; save('a', 1);");
  const bundle = `out/app.${format === 'esm' ? 'mjs' : 'cjs'}`;
  const bundler = [tool('rolldown'), 'app.mjs', '--platform=node', `--format=${format}`];
  run(project, [...bundler, '--no-codeSplitting', '--file', bundle]);
  expect(attempt(project, ['node', bundle]).stderr).toMatch(
    /has been bundled.*Mark it as external/,
  );
  run(project, [...bundler, '--external=tensorkeep', '--file', bundle]);
  run(project, ['node', bundle]);
  expect(existsSync(join(project, 'a/commit_success.txt'))).toBe(true);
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
  expectToWork(newProject('git', ['npm', 'install', `git+file://${repository}`], env));
});
