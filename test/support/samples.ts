// Makes a program of the samples of a page, type-checks it, and runs it.
import {
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  symlinkSync,
  writeFileSync,
} from 'node:fs';
import { basename, join } from 'node:path';
import { expect } from 'vitest';
import { root, startNode } from './child.js';
import { scratch } from './files.js';

const textOf = (file) =>
  existsSync(join(root, file)) ? readFileSync(join(root, file), 'utf8') : '';

export const pagesWithSamples = [
  'README.md',
  ...readdirSync(join(root, 'docs')).map((name) => `docs/${name}`),
].filter((page) => /^```js$/m.test(textOf(page)));

/** Their samples import frameworks, which only test:frameworks installs. */
export const frameworkPages = ['docs/frameworks.md', 'docs/webgpu.md'];

/** These run as pasted: their setup gives them files but no names, and tsc does not rewrite them. */
const guides = ['README', 'resume', 'fine-tune', 'python', 'serve', 'divergence', 'cluster'];
const isGuide = (page) => guides.includes(basename(page, '.md'));

const prelude = `
  import { deepStrictEqual, ok } from 'node:assert';
  import { spawnSync } from 'node:child_process';

  // Figures, times and the directory are not the same twice.
  const gist = (text) => text.replace(/\\/\\S*\\/runs/g, '').replace(/[\\d.]+( [kMG]?B)?/g, '0').split(/\\s+/).join(' ').trim();
  function shell(command, expected) {
    const { status, stdout, stderr } = spawnSync('bash', ['-c', 'tensorkeep() { "$0" node_modules/tensorkeep/dist/lib/cli/main.js "$@"; }; ' + command, process.execPath], { encoding: 'utf8' });
    ok(status === 0 || (status === 1 && command.includes(' diff ')), command + '\\n' + stderr);
    if (expected.trim()) deepStrictEqual(gist(stdout), gist(expected));
  }
  const check = (actual, expected) => deepStrictEqual(actual, expected);
  /**
   * With no template the tree is unknown, and TypeScript's users name its type. A sample cannot.
   * @template F
   * @param {F} restore
   * @returns {((source: import('tensorkeep').Source, options?: import('tensorkeep').RestoreOptions & { into?: undefined, like?: undefined }) => Promise<any>) & F}
   */
  const loose = (restore) => /** @type {any} */ (restore);
  process.chdir(import.meta.dirname);
`;

/** `value; // => expected` is checked. */
const fromJs = (code) =>
  code
    .replace(
      /^(import \{[^}]*\brestore)\b([^}]*\} from 'tensorkeep';)/gm,
      '$1: typed$2 const restore = loose(typed);',
    )
    .replace(/^import (\{[^}]*\}) from ('.*');/gm, 'const $1 = await import($2);')
    .replace(/^import \* as (\w+) from ('.*');/gm, 'const $1 = await import($2);')
    .replace(/^(.*); \/\/ => (.*)$/gm, 'check($1, $2);');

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

const compilerOptions = {
  ...{ allowJs: true, checkJs: true, strict: true, noImplicitAny: false, skipLibCheck: true },
  ...{
    target: 'es2022',
    lib: ['esnext', 'dom'],
    module: 'nodenext',
    types: ['node'],
    outDir: 'out',
  },
};

function projectOf(page) {
  const project = scratch();
  mkdirSync(join(project, 'node_modules'));
  symlinkSync(root, join(project, 'node_modules/tensorkeep'));
  for (const name of ['@types', '@jax-js', '@tensorflow', 'webgpu'])
    symlinkSync(join(root, 'node_modules', name), join(project, 'node_modules', name));
  const write = (name, text) => writeFileSync(join(project, name), text);
  write('package.json', '{ "type": "module" }');
  write('tsconfig.json', JSON.stringify({ compilerOptions }));

  // Each is a block within the one before, so that it sees its names and may use them anew.
  const samples = [
    ...textOf(page).matchAll(/^(<!-- not run: .* -->\n)?```(js|sh|console)\n([\s\S]*?)^```/gm),
  ].filter(([, , , code]) => {
    const [, file] = /^\/\/ (\w+\.js)\n/.exec(code) ?? [];
    return !file || void write(file, code);
  });
  const nest = (some) =>
    some.reduceRight(
      (later, [, , language, code]) =>
        `{\n${language === 'js' ? fromJs(code) : fromShell(code)}\n${later}}`,
      '',
    );
  const setup = textOf(`test/samples/${basename(page, '.md')}.js`);
  if (isGuide(page)) write('setup.js', `${setup}\nexport {};`);
  const context = prelude + (isGuide(page) ? "await import('./setup.js');" : setup);
  const runnable = samples.filter(([, isSkipped]) => !isSkipped);
  write('all.js', context + nest(samples));
  if (runnable.some(([, , language]) => language === 'js'))
    write('run.js', context + nest(runnable));
  return project;
}

export async function expectSamplesToWork(page) {
  const project = projectOf(page);
  const compiled = await startNode(['node_modules/typescript/bin/tsc', '-p', project]).ended;
  expect(compiled).toMatchObject({ code: 0, stdout: '' });
  if (!existsSync(join(project, 'run.js'))) return;
  // What tsc has written runs also where Node has no `using`.
  symlinkSync(join(project, 'node_modules'), join(project, 'out/node_modules'));
  const program = join(project, isGuide(page) ? 'run.js' : 'out/run.js');
  const ran = await startNode(['--no-warnings', program]).ended;
  expect(ran).toMatchObject({ code: 0, stderr: '' });
}
