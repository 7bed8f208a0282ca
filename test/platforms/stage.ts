import { execFileSync } from 'node:child_process';
import { cpSync, readFileSync, writeFileSync } from 'node:fs';
import { join, resolve } from 'node:path';
import { root } from '../support/child.js';

/** Those of `npm run prebuilds -- --quick`, unless TEST_PREBUILDS names others, such as prebuilds/. */
export const prebuilds = resolve(root, process.env.TEST_PREBUILDS ?? 'build-dev/quick/prebuilds');

/** Installs them if need be, and returns the directory that has one for each name. */
export const installTools = (...names) =>
  execFileSync(join(root, 'scripts/install-tools'), names, {
    encoding: 'utf8',
    stdio: ['ignore', 'pipe', 'inherit'],
  }).trim();

/**
 * A project that has the package as a tarball would install it, and the scenarios. The local build
 * serves Linux on x64 unless that has been cross-compiled too.
 */
export function stageProject(project) {
  const copy = (from, to) =>
    cpSync(resolve(root, from), join(project, to), { recursive: true, dereference: true });
  for (const path of ['package.json', 'dist']) copy(path, `node_modules/tensorkeep/${path}`);
  copy(
    'build/Release/tensorkeep.node',
    'node_modules/tensorkeep/prebuilds/linux-x64/tensorkeep.node',
  );
  copy(prebuilds, 'node_modules/tensorkeep/prebuilds');
  const { dependencies } = JSON.parse(readFileSync(join(root, 'package.json'), 'utf8'));
  for (const name of Object.keys(dependencies).filter((name) => !name.startsWith('@types/')))
    copy(`node_modules/${name}`, `node_modules/${name}`);
  for (const path of ['platforms', 'support/values.js', 'golden', 'formats/fixtures'])
    copy(`test/${path}`, `test/${path}`);
  writeFileSync(join(project, 'package.json'), '{ "type": "module" }');
}
