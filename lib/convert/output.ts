import { engine } from '../engine/engine.js';
import { runOperation } from '../engine/operation.js';
import type { PlannedFile, Readers } from '../engine/output-binding.js';
import { spoolDirectoryFor } from '../storage/location.js';

export interface Output {
  readonly path: string;
  readonly overwrite: boolean;
  readonly isDirectory: boolean;
  readonly files: readonly PlannedFile[];
  readonly readers?: Readers;
}

/**
 * Creates the files, lets `fill` write their parts, and publishes them durably and atomically. It
 * releases the parts, also those that `fill` has added.
 */
export async function writeOutput(
  output: Output,
  fill: (parts: number[]) => Promise<void>,
): Promise<void> {
  const context = `Cannot export to ${output.path}`;
  const { handle, parts } = await runOperation({ context }, (addon) =>
    addon.beginOutput({ ...output, spoolDirectory: spoolDirectoryFor(output.path) }),
  );
  let isFilled = false;
  try {
    await fill(parts);
    isFilled = true;
  } finally {
    for (const part of parts) engine().release(part);
    await runOperation({ context }, (addon) => addon.endOutput(handle, isFilled));
  }
}

/** The same for files that are in memory whole. */
export function writeDirectory(
  path: string,
  overwrite: boolean,
  contents: Readonly<Record<string, Buffer>>,
): Promise<void> {
  const files = Object.entries(contents).map(([name, header]) => ({ name, header, sizes: [] }));
  return writeOutput({ path, overwrite, isDirectory: true, files }, async () => {});
}
