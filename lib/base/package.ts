import { existsSync, readFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { CheckpointError } from './error.js';

interface Package {
  readonly directory: string;
  readonly version: string;
}

let found: Package | undefined;

/** The nearest package.json above this module is ours, unless a bundler has moved the module. */
function findPackage(): Package {
  // A bundle in CommonJS has no import.meta.url.
  let directory = import.meta.url?.startsWith('file:') ? fileURLToPath(import.meta.url) : '.';
  while (directory !== dirname(directory)) {
    directory = dirname(directory);
    const file = join(directory, 'package.json');
    if (!existsSync(file)) continue;
    const { name, version } = JSON.parse(readFileSync(file, 'utf8'));
    if (name === 'tensorkeep') return { directory, version };
    break;
  }
  throw new CheckpointError(
    'UNSUPPORTED',
    'tensorkeep has been bundled, and so has lost its native addon and the files of its worker threads. ' +
      'Mark it as external, such as with --external:tensorkeep for esbuild, and install it beside the bundle',
  );
}

export function thisPackage(): Package {
  found ??= findPackage();
  return found;
}
