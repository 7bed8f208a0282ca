// Makes a program of the samples of a page, type-checks it, and runs it.
import {
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  symlinkSync,
  writeFileSync,
} from 'node:fs';
import { basename, dirname, join } from 'node:path';
import { expect } from 'vitest';
import { root, startNode } from './child.js';
import { scratch } from './files.js';

const textOf = (file) =>
  existsSync(join(root, file)) ? readFileSync(join(root, file), 'utf8') : '';

const pagesIn = (directory) =>
  readdirSync(join(root, directory))
    .filter((name) => name.endsWith('.md'))
    .map((name) => `${directory}/${name}`);

export const referencePages = pagesIn('docs/reference');
export const writtenPages = ['README.md', ...pagesIn('docs')];
export const pagesWithSamples = writtenPages.filter((page) => /^```js$/m.test(textOf(page)));

/** Each link of a page that is no URL, with the path from the root of the file that it leads to. */
export const linksOf = (page) =>
  [...textOf(page).matchAll(/\]\((?!https?:)([^)# ]*)#?([^) ]*)\)/g)].map(([, path, anchor]) => ({
    page,
    file: path ? join(dirname(page), path) : page,
    anchor,
  }));

/** Their samples import frameworks, which only test:frameworks installs. */
export const frameworkPages = ['docs/frameworks.md', 'docs/webgpu.md'];

/** These run as pasted: their setup gives them files but no names, and tsc does not rewrite them. */
const guides = [
  'README',
  'concepts',
  'resume',
  'fine-tune',
  'python',
  'serve',
  'divergence',
  'cluster',
];
const isGuide = (page) => guides.includes(basename(page, '.md'));

const prelude = `
  import { deepStrictEqual, ok } from 'node:assert';
  import { spawnSync } from 'node:child_process';

  // Figures, times and the directory are not the same twice.
  const gist = (text) => text.replace(/\\/\\S*\\/(runs|models)/g, '').replace(/[\\d.]+( [kMG]?B)?/g, '0').split(/\\s+/).join(' ').trim();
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
const withChecks = (code) => code.replace(/^(.*); \/\/ => (.*)$/gm, 'check($1, $2);');

const fromJs = (code) =>
  withChecks(code)
    .replace(
      /^(import \{[^}]*\brestore)\b([^}]*\} from 'tensorkeep';)/gm,
      '$1: typed$2 const restore = loose(typed);',
    )
    .replace(/^import (\{[^}]*\}) from ('.*');/gm, 'const $1 = await import($2);')
    .replace(/^import \* as (\w+) from ('.*');/gm, 'const $1 = await import($2);');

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

function emptyProject() {
  const project = scratch();
  mkdirSync(join(project, 'node_modules'));
  symlinkSync(root, join(project, 'node_modules/tensorkeep'));
  for (const name of ['@types', '@jax-js', '@tensorflow', 'onnxruntime-node', 'webgpu'])
    symlinkSync(join(root, 'node_modules', name), join(project, 'node_modules', name));
  const write = (name, text) => writeFileSync(join(project, name), text);
  write('package.json', '{ "type": "module" }');
  write('tsconfig.json', JSON.stringify({ compilerOptions }));
  return { project, write };
}

async function expectToCompile(project) {
  const compiled = await startNode(['node_modules/typescript/bin/tsc', '-p', project]).ended;
  expect(compiled).toMatchObject({ code: 0, stdout: '' });
}

function projectOf(page) {
  const { project, write } = emptyProject();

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
  await expectToCompile(project);
  if (!existsSync(join(project, 'run.js'))) return;
  // What tsc has written runs also where Node has no `using`.
  symlinkSync(join(project, 'node_modules'), join(project, 'out/node_modules'));
  const program = join(project, isGuide(page) ? 'run.js' : 'out/run.js');
  const ran = await startNode(['--no-warnings', program]).ended;
  expect(ran).toMatchObject({ code: 0, stderr: '' });
}

/** Type-checks each example of these pages of the reference alone, and runs it in an empty directory. */
export async function expectExamplesToWork(pages) {
  const { project, write } = emptyProject();
  const runnable = [];
  for (const page of pages) {
    for (const [i, [, code]] of [...textOf(page).matchAll(/^```js\n(.*?)^```/gms)].entries()) {
      const name = `${basename(page, '.md')}-${i}`;
      write(
        `${name}.js`,
        `import { deepStrictEqual as check } from 'node:assert';\n${withChecks(code)}`,
      );
      mkdirSync(join(project, name));
      // The examples of object stores would reach real services.
      if (page !== 'docs/reference/stores.md') runnable.push(name);
    }
  }
  expect(runnable).not.toEqual([]);
  await expectToCompile(project);
  write(
    'main.js',
    `for (const name of ${JSON.stringify(runnable)}) {
      process.chdir(import.meta.dirname + '/' + name);
      await import('./' + name + '.js');
    }`,
  );
  const ran = await startNode([join(project, 'main.js')]).ended;
  expect(ran.code, ran.stderr).toBe(0);
  expect(ran.stderr).not.toMatch(/CheckpointWarning/);
}
