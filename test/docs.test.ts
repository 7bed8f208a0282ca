import { mkdirSync, readFileSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { root, startNode } from './support/child.js';
import { scratch } from './support/files.js';

const prelude = `
  import { deepStrictEqual, ok } from 'node:assert';
  import { spawnSync } from 'node:child_process';
  process.chdir(import.meta.dirname);

  // Figures, times and the directory are not the same twice.
  const gist = (text) => text.replace(/\\/\\S*\\/runs/g, '').replace(/[\\d.]+( [kMG]?B)?/g, '0').split(/\\s+/).join(' ').trim();
  function shell(command, expected) {
    const { status, stdout, stderr } = spawnSync('bash', ['-c', 'tensorkeep() { "$0" node_modules/tensorkeep/dist/lib/cli/main.js "$@"; }; ' + command, process.execPath], { encoding: 'utf8' });
    ok(status === 0 || (status === 1 && command.includes(' diff ')), command + '\\n' + stderr);
    if (expected.trim()) deepStrictEqual(gist(stdout), gist(expected));
  }`;

/** `value; // => expected` is checked. */
const fromJs = (code) =>
  code
    .replace(/^import (\{[^}]*\}) from ('.*');/gm, 'const $1 = await import($2);')
    .replace(/^import \* as (\w+) from ('.*');/gm, 'const $1 = await import($2);')
    .replace(/^(.*); \/\/ => (.*)$/gm, 'deepStrictEqual($1, $2);');

/** Our own commands only, each with the output that is shown after it. The benchmark has its own test. */
const fromShell = (code) =>
  [
    ...code.matchAll(
      /^(\$ )?(?:npx )?(tensorkeep (?!bench).*)\n((?:(?!\$ ).*\n)*?)(?=\$ |(?:npx )?tensorkeep |(?![\s\S]))/gm,
    ),
  ]
    .map(
      ([, prompt, command, output]) =>
        `shell(${JSON.stringify(command)}, ${JSON.stringify(prompt ? output : '')});`,
    )
    .join('\n');

test.each([
  'README.md',
  'docs/api.md',
  'docs/cli.md',
  'docs/migrating.md',
  'docs/other-formats.md',
  'docs/sources.md',
  'docs/surgery.md',
  'docs/dtypes.md',
])('the samples of %s run in order', async (page) => {
  const samples = [
    ...readFileSync(join(root, page), 'utf8').matchAll(/^```(js|sh|console)\n([\s\S]*?)^```/gm),
  ].map(([, language, code]) => (language === 'js' ? fromJs(code) : fromShell(code)));
  expect(samples.join('')).not.toBe('');
  const project = scratch();
  mkdirSync(join(project, 'node_modules'));
  symlinkSync(root, join(project, 'node_modules/tensorkeep'));
  // Each is a block within the one before, so that it sees its names and may use them anew.
  const program = samples.reduceRight((later, sample) => `{\n${sample}\n${later}}`, '');
  writeFileSync(join(project, 'samples.mjs'), prelude + program);
  expect(await startNode([join(project, 'samples.mjs')]).ended).toMatchObject({
    code: 0,
    stderr: '',
  });
});
