import { CheckpointError } from '../base/error.js';
import { aBoolean, checkOptions } from '../base/options.js';
import { engine } from '../engine/engine.js';
import { runOperation } from '../engine/operation.js';
import { isJsonItem } from '../formats/orbax/step.js';
import {
  DEFAULT_ITEM,
  directoryOfItem,
  isItemName,
  type StepLayout,
} from '../formats/run/layout.js';
import { verify } from '../restore/inspect.js';
import { type RestoreOptions, restore, restoreRules } from '../restore/restore.js';
import { childOf } from '../storage/location.js';
import type { StepRestoreOptions } from './options.js';
import { isSound, recordOf, type StepInfo, stepExists } from './step-info.js';

export function checkRestoreOptions(options: StepRestoreOptions): void {
  checkOptions('manager.restore()', options, {
    item: ['the name of an item', (value) => typeof value === 'string' && isItemName(value)],
    fallback: aBoolean,
    ...restoreRules,
  });
}

export interface Request {
  readonly options: StepRestoreOptions;
  /** The manager's option. */
  readonly mainItem: string | null | undefined;
  /**
   * How much of the step besides the item has to be whole: nothing, its listing of files, or every
   * byte. A run that goes on from a step needs all of its items.
   */
  readonly demands: 'item' | 'files' | 'bytes';
}

/** The main item of the earlier steps, if the latest has only another, which is then not the state. */
export function lackedMainItem(steps: readonly StepInfo[]): string | undefined {
  const hasMain = ({ main, items }: StepLayout): boolean => items.has(main ?? '');
  const layouts = steps.filter(isSound).map((info) => recordOf(info).layout);
  const latest = layouts.at(-1);
  return latest?.main && !hasMain(latest) ? layouts.findLast(hasMain)?.main : undefined;
}

function itemToRestore(info: StepInfo, { options, mainItem }: Request): string {
  const { step, items } = info;
  const name =
    options.item ??
    [mainItem, recordOf(info).layout.main].find((one) => one && items.includes(one)) ??
    (items.length === 1 ? items[0] : DEFAULT_ITEM);
  if (items.includes(name)) return name;
  throw new CheckpointError(
    'NOT_FOUND',
    `Step ${step} has no item "${name}"; pass one of these as item: ${items.join(', ')}`,
  );
}

/** The checksums of an item that is no tree are in its step's seal. */
async function checkSealedFiles(step: string, item: string): Promise<void> {
  const context = `Cannot restore ${childOf(step, item)}`;
  const { handle, damage = [] } = await runOperation({ context }, (addon) =>
    addon.open(step, false),
  );
  engine().release(handle);
  for (const { file, failure } of damage) {
    if (file.startsWith(`${item}/`))
      throw new CheckpointError(failure.code, `${context}: ${file}: ${failure.message}`);
  }
}

/** `path` is the step's, here or in the mirror. */
async function restoreItem(
  info: StepInfo,
  path: string,
  name: string,
  options: RestoreOptions,
): Promise<unknown> {
  const { layout } = recordOf(info);
  const directory = directoryOfItem(layout, name);
  const files = layout.items.get(name)?.files;
  if (files && !options.rescue) await checkSealedFiles(path, name);
  if (!files || isJsonItem(files))
    return restore(directory === '' ? path : childOf(path, directory), options);
  // Other files, such as a data loader's, count as an item only within their step.
  if (layout.items.size === 1) return restore(path, options);
  const { signal, rescue } = options;
  return Reflect.get((await restore(path, { select: name, signal, rescue })) as object, name);
}

async function verifyOtherItems(info: StepInfo, path: string, { options }: Request, name: string) {
  const { layout } = recordOf(info);
  for (const [item, { files }] of layout.items) {
    if (item === name) continue;
    const directory = directoryOfItem(layout, item);
    if (files) await checkSealedFiles(path, item);
    if (files && !isJsonItem(files)) continue;
    await verify(childOf(path, directory), { signal: options.signal }).catch((error) => {
      if (error.code !== 'UNSUPPORTED') throw error; // It is for another program to read.
    });
  }
}

async function restoreFrom(info: StepInfo, path: string, request: Request): Promise<unknown> {
  const { item: _item, fallback: _fallback, ...options } = request.options;
  const { damageCode = 'CORRUPT', isOnlyInItems, localProblem } = recordOf(info);
  const damage = (path === info.path && localProblem) || info.damage;
  const isElsewhere = isOnlyInItems && !localProblem && request.demands === 'item';
  if (damage !== undefined && !options.rescue && !isElsewhere)
    throw new CheckpointError(damageCode, `Cannot restore ${path}: it is damaged: ${damage}`);
  const name = itemToRestore(info, request);
  try {
    if (request.demands === 'bytes' && !options.rescue)
      await verifyOtherItems(info, path, request, name);
    return await restoreItem(info, path, name, options);
  } catch (error) {
    // The step says that it has the item.
    if ((error as CheckpointError).code !== 'NOT_FOUND' || !(await stepExists({ path })))
      throw error;
    throw new CheckpointError(
      'CORRUPT',
      `Step ${info.step} has lost an item. ${(error as Error).message}`,
    );
  }
}

/** From the mirror, if the step is gone from the disk or damaged there. */
async function restoreFromEitherTier(info: StepInfo, request: Request): Promise<unknown> {
  try {
    return await restoreFrom(info, info.path, request);
  } catch (error) {
    const { code, message } = error as CheckpointError;
    const { mirrorPath: path } = info;
    if (path === undefined || (code !== 'NOT_FOUND' && code !== 'CORRUPT')) throw error;
    if (!(await stepExists({ path }))) throw error;
    const state = await restoreFrom(info, path, request);
    if (code === 'CORRUPT')
      process.emitWarning(
        new CheckpointError(code, `Restored ${path} in place of the local copy. ${message}`),
      );
    return state;
  }
}

export type Attempt = (restore: () => Promise<unknown>) => Promise<unknown>;

export interface RestoredStep {
  readonly step: number;
  readonly state: unknown;
  /** The steps that were tried before it, each with its directory and what is wrong with it. */
  readonly damaged: readonly { readonly file: string; readonly message: string }[];
}

/** Restores the first of the steps; with `fallback`, the first that is whole. */
export async function restoreFirstWhole(
  steps: readonly StepInfo[],
  request: Request,
  attempt: Attempt,
): Promise<RestoredStep> {
  const damaged: { file: string; message: string }[] = [];
  for (const info of steps) {
    try {
      const state = await attempt(() => restoreFromEitherTier(info, request));
      return { step: info.step, state, damaged };
    } catch (error) {
      if (!request.options.fallback || (error as CheckpointError).code !== 'CORRUPT') throw error;
      damaged.push({ file: info.path, message: (error as Error).message });
    }
  }
  throw new CheckpointError(
    'CORRUPT',
    `All ${steps.length} steps are damaged. ${damaged[0].message}`,
    { problems: damaged },
  );
}

/** For a fallback that leaves the damaged steps where they are. */
export function warnOfFallback({ step, damaged: problems }: RestoredStep): void {
  if (problems.length === 0) return;
  const message = `Restored step ${step}, since these are damaged: ${problems.map(({ file }) => file).join(', ')}. Call rewind(${step}) to save their steps again`;
  process.emitWarning(new CheckpointError('CORRUPT', message, { problems }));
}
