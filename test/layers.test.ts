import { readdirSync, readFileSync } from 'node:fs';
import { join, posix } from 'node:path';
import { describe, expect, test } from 'vitest';
import { root } from './support/child.js';

/** Texts by path from the repository's root. */
type Sources = Record<string, string>;

const inLib = (names) => names.split(' ').map((name) => `lib/${name}`);

const core = inLib('base engine transport storage tree devices format run checkpoint manager');
/** These plug into the core, or are built on it. */
const extensions = inLib('stores http parsers cluster webgpu convert');

/** A layer may use only itself and those before it, as in docs/architecture.md. */
const layers = {
  typescript: [...core, ...extensions, ...inLib('plugins adapters index cli'), 'bench'],
  native:
    'base system vector slicing codec storage device format commit scheduler run restore save binding probe'
      .split(' ')
      .map((name) => `native/${name}`),
};

/** The files that a source names: in imports of any kind, as a worker's URL, or in an include. */
function targetsOf(file: string, text: string, withWorkers = true): string[] {
  if (file.startsWith('native/'))
    return [...text.matchAll(/^\s*#\s*include "(.*)"/gm)].map(([, to]) => posix.join('native', to));
  const code = text.replace(/^\s*(\/\/|\/?\*).*/gm, '');
  const uses = [
    /(?:^|;)\s*(?:import|export)\b(?:[^;'"`]*\bfrom)?\s*['"](\.[^'"]*|tensorkeep(?=['"/]))/gm,
    /\bimport\s*\(\s*['"`](\.[^'"`]*|tensorkeep(?=['"`/]))/g,
    ...(withWorkers ? [/\bnew URL\(\s*['"`]([^'"`]*\.js)['"`],\s*import\.meta\.url/g] : []),
  ];
  return uses
    .flatMap((use) => [...code.matchAll(use)])
    .map(([, to]) => (to === 'tensorkeep' ? 'lib/index.js' : posix.join(posix.dirname(file), to)));
}

function violations(order: string[], sources: Sources): string[] {
  const layerOf = (path: string): number =>
    order.findIndex(
      (layer) => path.startsWith(`${layer}/`) || path.replace(/\.[jt]s$/, '') === layer,
    );
  return Object.entries(sources).flatMap(([file, text]) => {
    if (layerOf(file) < 0) return `${file} is in no layer`;
    return targetsOf(file, text).flatMap((target) => {
      if (layerOf(target) < 0) return `${file} uses ${target}, which is in no layer`;
      return layerOf(target) > layerOf(file) ? `${file} uses ${target}` : [];
    });
  });
}

/** One circle of imports, if there is any. */
function findCircle(sources: Sources): string[] | undefined {
  const cleared = new Set();
  const visit = (file, above) => {
    if (above.includes(file)) return [...above.slice(above.indexOf(file)), file];
    if (cleared.has(file) || !(file in sources)) return undefined;
    for (const target of targetsOf(file, sources[file], false)) {
      const circle = visit(target.replace(/\.js$/, '.ts'), [...above, file]);
      if (circle) return circle;
    }
    cleared.add(file);
  };
  return Object.keys(sources)
    .map((file) => visit(file, []))
    .find(Boolean);
}

function read(directories: string[], extension: RegExp): Sources {
  const files = directories.flatMap((directory) =>
    readdirSync(join(root, directory), { recursive: true }).map((file) => `${directory}/${file}`),
  );
  return Object.fromEntries(
    files
      .filter((file) => extension.test(file))
      .map((file) => [file, readFileSync(join(root, file), 'utf8')]),
  );
}

test.each([
  ['typescript', ['lib', 'bench'], /\.[cm]?[jt]s$/],
  ['native', ['native'], /\.(cc|h)$/],
])('the %s sources use only earlier layers', (language, directories, extension) => {
  const sources = read(directories, extension);
  expect(violations(layers[language], sources)).toEqual([]);
  const isEmpty = (layer) => !Object.keys(sources).some((file) => file.startsWith(layer));
  expect(layers[language].filter(isEmpty)).toEqual([]);
});

test('no files import each other in a circle', () => {
  expect(findCircle(read(['lib', 'bench', 'native'], /\.(ts|h)$/))).toBeUndefined();
});

test('the rest of the core knows devices only through a plugin', () => {
  const others = core.filter((layer) => layer !== 'lib/devices');
  expect(violations(others, read(others, /\.ts$/))).toEqual([]);
});

test('no extension imports another, but for convert', () => {
  for (const own of extensions.filter((layer) => layer !== 'lib/convert'))
    expect(violations([...core, own], read([own], /\.ts$/))).toEqual([]);
});

describe('the check', () => {
  test('finds a circle, also one of types', () => {
    const sources = {
      'lib/a.ts': "import './b.js';",
      'lib/b.ts': "import './c.js';",
      'lib/c.ts': "import type { B } from './b.js';",
    };
    expect(findCircle(sources)).toEqual(['lib/b.ts', 'lib/c.ts', 'lib/b.ts']);
  });

  const check = (file, text) =>
    violations(file.startsWith('native/') ? layers.native : layers.typescript, { [file]: text });

  test.each([
    ['an import', "import { save } from '../checkpoint/save.js';"],
    ['an import of several lines', "import {\n  a,\n  b,\n} from '../checkpoint/save.js';"],
    ['a type import', "import type { Plan } from '../checkpoint/save.js';"],
    ['an inline type import', "let plan: import('../checkpoint/save.js').Plan;"],
    ['a re-export', "export * from '../checkpoint/save.js';"],
    ['an import for its effects', "import '../checkpoint/save.js';"],
    ['a dynamic import', "await import(\n  '../checkpoint/save.js'\n);"],
    ['a worker', "new Worker(new URL('../checkpoint/save.js', import.meta.url));"],
    ['a roundabout path', "import './reshape/../../checkpoint/save.js';"],
  ])('catches %s from a later layer', (_, text) => {
    expect(check('lib/tree/a.ts', text)).toEqual(['lib/tree/a.ts uses lib/checkpoint/save.js']);
  });

  test.each([
    ['lib/cli/a.ts', "import '../../bench/run.js';", 'uses bench/run.js'],
    ['lib/adapters/a.ts', "import '../index.js';", 'uses lib/index.js'],
    ['lib/adapters/a.ts', "import { save } from 'tensorkeep';", 'uses lib/index.js'],
    ['lib/index.ts', "export * from './cli/program.js';", 'uses lib/cli/program.js'],
    ['lib/cli/a.ts', "import '../misc/b.js';", 'uses lib/misc/b.js, which is in no layer'],
    ['bench/a.ts', "import '../test/b.js';", 'uses test/b.js, which is in no layer'],
    ['lib/misc/a.ts', '', 'is in no layer'],
    ['lib/a.ts', '', 'is in no layer'],
    ['native/run/a.cc', '#include "save/save_job.h"', 'uses native/save/save_job.h'],
    ['native/run/a.cc', '#include "misc/b.h"', 'uses native/misc/b.h, which is in no layer'],
    ['native/misc/a.cc', '', 'is in no layer'],
  ])('reports of %s with %j that it %s', (file, text, report) => {
    expect(check(file, text)).toEqual([`${file} ${report}`]);
  });

  test.each([
    [
      'lib/tree/reshape/a.ts',
      "import '../node.js'; import '../../base/text.js'; import 'node:fs';",
    ],
    ['lib/tree/a.ts', "/**\n * import { save } from 'tensorkeep';\n */"],
    ['lib/tree/a.ts', 'const advice = `import { jaxAdapter } from "tensorkeep/jax"`;'],
    ['bench/a.ts', "import '../lib/cli/program.js'; import '../lib/index.js';"],
    ['native/save/a.cc', '#include <vector>\n#include "run/run.h"'],
  ])('lets %s have %j', (file, text) => {
    expect(check(file, text)).toEqual([]);
  });
});
