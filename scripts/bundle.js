// Merges the modules that `import 'tensorkeep'` loads into one file, and the command line's into
// another, after tsc has written them. Node spends about a millisecond on each module.
// Every file of dist/ stays where it is, if only to re-export, so each module has one instance.
import { existsSync, readdirSync, rmSync } from 'node:fs';
import { isAbsolute, relative, resolve } from 'node:path';
import { fileURLToPath } from 'node:url';
import { rolldown } from 'rolldown';

process.chdir(fileURLToPath(new URL('..', import.meta.url)));

const inDist = (file) => relative('dist', file).replaceAll('\\', '/');
const files = ['lib', 'bench'].flatMap((top) =>
  readdirSync(top, { recursive: true })
    .filter((name) => name.endsWith('.ts'))
    .map((name) => resolve('dist', top, name.replace(/ts$/, 'js'))),
);
const main = resolve('dist/lib/cli/main.js');
const core = new Set([resolve('dist/lib/index.js')]);
const cli = new Set([main]);

/** To import a CommonJS package, Node first starts a lexer for its exports, which takes 5 ms. */
const withRequire = (code) =>
  code.replace(
    /^import (\{[\w, ]+\}) from "commander";$/m,
    'import { createRequire } from "node:module";\nconst $1 = createRequire(import.meta.url)("commander");',
  );

const bundle = await rolldown({
  input: Object.fromEntries(files.map((file) => [inDist(file).replace(/\.js$/, ''), file])),
  external: (id) => !id.startsWith('.') && !isAbsolute(id),
  platform: 'node',
  plugins: [
    {
      name: 'core',
      // A worker's file is named relative to a module, which may now be in another directory.
      transform: (code, file) =>
        code.replace(/new URL\('([^']+)', import\.meta\.url\)/g, (text, path) => {
          const named = resolve(file, '..', path);
          return existsSync(named) ? text.replace(path, `<dist>/${inDist(named)}`) : text;
        }),
      renderChunk: (code, { fileName }) =>
        withRequire(code).replaceAll('<dist>/', '../'.repeat(fileName.split('/').length - 1)),
      buildEnd() {
        for (const group of [core, cli])
          for (const file of group)
            for (const imported of this.getModuleInfo(file).importedIds)
              if (isAbsolute(imported) && !core.has(imported)) group.add(imported);
        // The benchmark imports some of these, and must not run the program.
        cli.delete(main);
      },
    },
  ],
});
rmSync('dist/chunks', { recursive: true, force: true });
await bundle.write({
  dir: 'dist',
  chunkFileNames: 'chunks/[name].js',
  minifyInternalExports: false,
  // V8 has to scan them at each start, and the declaration files have them.
  comments: false,
  codeSplitting: {
    groups: [
      { name: 'core', test: (file) => core.has(file) },
      { name: 'cli', test: (file) => cli.has(file) },
    ],
  },
});
