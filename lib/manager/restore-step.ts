import { CheckpointError } from '../base/error.js';
import { aBoolean, checkOptions } from '../base/options.js';
import { restore, restoreRules } from '../restore/restore.js';
import { childOf } from '../storage/location.js';
import type { StepRestoreOptions } from './options.js';
import { DEFAULT_ITEM, isItemName, type StepInfo, stepExists } from './step-directory.js';

export function checkRestoreOptions(options: StepRestoreOptions): void {
  checkOptions('manager.restore()', options, {
    item: ['the name of an item', (value) => typeof value === 'string' && isItemName(value)],
    fallback: aBoolean,
    ...restoreRules,
  });
}

async function restoreItem(
  { step, path, items, damage }: StepInfo,
  { item, fallback: _, ...options }: StepRestoreOptions,
): Promise<unknown> {
  if (damage !== undefined && !options.rescue)
    throw new CheckpointError('CORRUPT', `Cannot restore ${path}: it is damaged: ${damage}`);
  const name = item ?? (items.length === 1 ? items[0] : DEFAULT_ITEM);
  if (!items.includes(name)) {
    throw new CheckpointError(
      'NOT_FOUND',
      `Step ${step} has no item "${name}"; pass one of these as item: ${items.join(', ')}`,
    );
  }
  try {
    return await restore(childOf(path, name), options);
  } catch (error) {
    // The step says that it has the item.
    if ((error as CheckpointError).code !== 'NOT_FOUND' || !(await stepExists({ path })))
      throw error;
    throw new CheckpointError(
      'CORRUPT',
      `Step ${step} has lost its item "${name}". ${(error as Error).message}`,
    );
  }
}

/** From the mirror, if the step is gone from the disk or damaged there. */
async function restoreFromEitherTier(
  info: StepInfo,
  options: StepRestoreOptions,
): Promise<unknown> {
  try {
    return await restoreItem(info, options);
  } catch (error) {
    const { code, message } = error as CheckpointError;
    const { mirrorPath: path } = info;
    if (path === undefined || (code !== 'NOT_FOUND' && code !== 'CORRUPT')) throw error;
    if (!(await stepExists({ path }))) throw error;
    const state = await restoreItem({ ...info, path }, options);
    if (code === 'CORRUPT')
      process.emitWarning(
        new CheckpointError(code, `Restored ${path} in place of the local copy. ${message}`),
      );
    return state;
  }
}

export type Attempt = (restore: () => Promise<unknown>) => Promise<unknown>;

/** Restores the first of the steps; with `fallback`, the first that is whole. */
export async function restoreFirstWhole(
  steps: readonly StepInfo[],
  options: StepRestoreOptions,
  attempt: Attempt,
): Promise<{ step: number; state: unknown }> {
  const problems: { file: string; message: string }[] = [];
  for (const info of steps) {
    try {
      const state = await attempt(() => restoreFromEitherTier(info, options));
      if (problems.length > 0) {
        const message = `Restored step ${info.step}, since these are damaged: ${problems.map(({ file }) => file).join(', ')}. Call rewind(${info.step}) to save their steps again`;
        process.emitWarning(new CheckpointError('CORRUPT', message, { problems }));
      }
      return { step: info.step, state };
    } catch (error) {
      if (!options.fallback || (error as CheckpointError).code !== 'CORRUPT') throw error;
      problems.push({ file: info.path, message: (error as Error).message });
    }
  }
  throw new CheckpointError(
    'CORRUPT',
    `All ${steps.length} steps are damaged. ${problems[0].message}`,
    { problems },
  );
}
