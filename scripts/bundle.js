// Merges the modules that `import 'tensorkeep'` loads into one file, after tsc has written them.
// Node spends about a millisecond on each module, which was most of the time of that import.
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
const core = new Set([resolve('dist/lib/index.js')]);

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
        code.replaceAll('<dist>/', '../'.repeat(fileName.split('/').length - 1)),
      buildEnd() {
        for (const file of core)
          for (const imported of this.getModuleInfo(file).importedIds)
            if (isAbsolute(imported)) core.add(imported);
      },
    },
  ],
});
rmSync('dist/chunks', { recursive: true, force: true });
await bundle.write({
  dir: 'dist',
  chunkFileNames: 'chunks/[name].js',
  minifyInternalExports: false,
  codeSplitting: { groups: [{ name: 'core', test: (file) => core.has(file) }] },
});
