import { fileURLToPath } from 'node:url';
import { CheckpointError } from '../support/error.js';
import type { Binding } from './binding.js';

/** Loads a copy of the addon's functions that belongs to this copy of the library. */
export function loadAddon(): Binding {
  // This module runs from dist/lib/engine/.
  const packageRoot = fileURLToPath(new URL('../../..', import.meta.url));
  const file = process.env.TENSORKEEP_ADDON || `${packageRoot}build/Release/tensorkeep.node`;
  const addon = { exports: {} };
  try {
    // Not require(), whose cache would share one attachment between two copies of the library.
    process.dlopen(addon, file);
  } catch (cause) {
    throw new CheckpointError(
      'UNSUPPORTED',
      `Cannot load tensorkeep's native addon: ${(cause as Error).message}\n` +
        'Build it with `npm rebuild tensorkeep`, which needs a C++20 compiler, make and Python 3, ' +
        "and that your package manager lets tensorkeep's install script run.",
      { cause },
    );
  }
  return addon.exports as Binding;
}
