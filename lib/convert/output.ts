import { callEngine, engine } from '../engine/engine.js';
import { runOperation } from '../engine/operation.js';
import type { Held, PlannedFile, Readers } from '../engine/records.js';
import { spoolDirectoryFor } from '../storage/location.js';

interface Output {
  readonly path: string;
  readonly overwrite: boolean;
  readonly isDirectory: boolean;
  readonly files: readonly PlannedFile[];
  readonly readers?: Readers;
  readonly original?: string;
  /** The last check, once all is written. If it throws, nothing is published. */
  readonly check?: () => Promise<void>;
}

/** A process may have as few as 256 descriptors. */
const MAX_OPEN_FILES = 64;

/**
 * Creates the files, lets `fill` write their parts, and publishes them durably and atomically. Many
 * files come in groups, each with a call of its own. It releases the parts, also those that `fill`
 * has added.
 */
export async function writeOutput(
  { files, check, ...output }: Output,
  fill: (parts: Held<'memory'>[]) => Promise<void>,
): Promise<void> {
  const context = `Cannot export to ${output.path}`;
  const names = files.map(({ name }) => name);
  const handle = callEngine(context, (addon) =>
    addon.output.create({ ...output, names, spoolDirectory: spoolDirectoryFor(output.path) }),
  );
  let isFilled = false;
  try {
    for (let first = 0; first < files.length; first += MAX_OPEN_FILES) {
      const group = files.slice(first, first + MAX_OPEN_FILES);
      const parts = await runOperation({ context }, (addon) =>
        addon.output.addFiles(handle, group),
      );
      try {
        await fill(parts);
      } finally {
        for (const part of parts) engine().release(part);
      }
    }
    await check?.();
    isFilled = true;
  } finally {
    await runOperation({ context }, (addon) => addon.output.end(handle, isFilled));
  }
}

/** Writes a directory of files that are in memory whole. */
export function writeDirectory(
  path: string,
  overwrite: boolean,
  contents: Readonly<Record<string, Buffer>>,
): Promise<void> {
  const files = Object.entries(contents).map(([name, header]) => ({ name, header, sizes: [] }));
  return writeOutput({ path, overwrite, isDirectory: true, files }, async () => {});
}
