import { lstatSync, readdirSync } from 'node:fs';
import type { CheckpointError } from '../base/error.js';
import type { StepInfo } from '../manager/step-info.js';
import { CheckpointReader } from '../restore/reader.js';
import { childOf, localPathOf } from '../storage/location.js';

const STEPS_AT_ONCE = 16;

/** Bytes in allocated blocks, as `du` counts them: a file with several names counts once. */
export interface DiskUse {
  readonly bytes: number;
  /** What deleting the paths would free: the files that have no name elsewhere. */
  readonly ownBytes: number;
}

/** The disk use of local paths and all within them, but for those in `except`. What a running writer removes meanwhile is passed over. */
export function diskUse(
  paths: readonly string[],
  except: ReadonlySet<string> = new Set(),
): DiskUse {
  const unseenNames = new Map<string, bigint>();
  let bytes = 0;
  let ownBytes = 0;
  const visit = (path: string): void => {
    const stats = lstatSync(path, { bigint: true, throwIfNoEntry: false });
    if (stats === undefined || except.has(path)) return;
    const id = `${stats.dev}:${stats.ino}`;
    const size = 512 * Number(stats.blocks);
    if (!unseenNames.has(id)) bytes += size;
    const unseen = (unseenNames.get(id) ?? (stats.isDirectory() ? 1n : stats.nlink)) - 1n;
    unseenNames.set(id, unseen);
    if (unseen === 0n) ownBytes += size;
    if (stats.isDirectory()) for (const name of namesIn(path)) visit(childOf(path, name));
  };
  for (const path of paths) visit(path);
  return { bytes, ownBytes };
}

/** In a store, where nothing is shared. A step that does not open counts as nothing. */
async function storeUse(path: string): Promise<DiskUse> {
  const bytes = await CheckpointReader.use(
    path,
    'measure',
    undefined,
    (reader) => reader.storedBytes,
  ).catch((error: CheckpointError) => {
    if (error.code === 'IO' || error.code === 'TIMEOUT') throw error;
    return 0;
  });
  return { bytes, ownBytes: bytes };
}

/** What each step takes, on a disk or in a store. */
export async function measureSteps(
  steps: readonly StepInfo[],
  except?: ReadonlySet<string>,
): Promise<DiskUse[]> {
  const measure = ({ path }: StepInfo) =>
    localPathOf(path) ? diskUse([path], except) : storeUse(path);
  const measured: DiskUse[] = [];
  for (let i = 0; i < steps.length; i += STEPS_AT_ONCE)
    measured.push(...(await Promise.all(steps.slice(i, i + STEPS_AT_ONCE).map(measure))));
  return measured;
}

function namesIn(directory: string): string[] {
  try {
    return readdirSync(directory);
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code === 'ENOENT') return [];
    throw error;
  }
}
