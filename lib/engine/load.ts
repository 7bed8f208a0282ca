import { existsSync } from 'node:fs';
import { fileURLToPath } from 'node:url';
import { CheckpointError } from '../base/error.js';
import type { Binding } from './binding.js';

const platform = `${process.platform}-${process.arch}`;

/** One that was compiled here comes before the one in the tarball. scripts/addon.js makes both. */
function findAddon(): string | undefined {
  // This module runs from dist/lib/engine/.
  return ['build/Release', `prebuilds/${platform}`]
    .map((directory) =>
      fileURLToPath(new URL(`../../../${directory}/tensorkeep.node`, import.meta.url)),
    )
    .find((file) => existsSync(file));
}

const remedy =
  'Compile it with `npm rebuild tensorkeep`, which needs a C++20 compiler, make and Python 3, and that ' +
  "tensorkeep's install script may run (no --ignore-scripts; with pnpm, `pnpm approve-builds`). " +
  'If you use a bundler, mark tensorkeep as external.';

/** Loads a copy of the addon's functions that belongs to this copy of the library. */
export function loadAddon(): Binding {
  const chosen = process.env.TENSORKEEP_ADDON;
  const file = chosen || findAddon();
  if (file === undefined) {
    throw new CheckpointError(
      'UNSUPPORTED',
      `This copy of tensorkeep has no native addon for ${platform}.\n${remedy}`,
    );
  }
  const addon = { exports: {} };
  try {
    // Not require(), whose cache would share one attachment between two copies of the library.
    process.dlopen(addon, file);
  } catch (cause) {
    const advice = chosen ? `TENSORKEEP_ADDON names that file; unset it. ${remedy}` : remedy;
    throw new CheckpointError(
      'UNSUPPORTED',
      `Cannot load tensorkeep's native addon: ${(cause as Error).message}\n${advice}`,
      { cause },
    );
  }
  return addon.exports as Binding;
}
