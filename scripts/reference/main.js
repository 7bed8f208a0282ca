// Writes docs/reference/ from the declarations in dist/, and fails if a comment lacks something.
// With --check it writes nothing, and also fails if the pages differ from what it would write.
import { existsSync, mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { parseArgs } from 'node:util';
import { readDeclarations } from './declarations.js';
import { Reference } from './pages.js';

const { values: flags } = parseArgs({ options: { check: { type: 'boolean' } } });
process.chdir(fileURLToPath(new URL('../..', import.meta.url)));

const directory = 'docs/reference';
const reference = new Reference(readDeclarations());
const [files, problems] = [reference.files(), reference.gaps()];

mkdirSync(directory, { recursive: true });
for (const name of new Set([...files.keys(), ...readdirSync(directory)])) {
  const [path, text] = [join(directory, name), files.get(name)];
  if (existsSync(path) && readFileSync(path, 'utf8') === text) continue;
  if (flags.check) problems.push(`${path} is stale: run npm run reference`);
  else if (text === undefined) rmSync(path);
  else writeFileSync(path, text);
}
for (const problem of problems) console.error(problem);
process.exitCode = problems.length > 0 ? 1 : 0;
