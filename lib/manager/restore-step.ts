import { CheckpointError } from '../base/error.js';
import { engine } from '../engine/engine.js';
import { runOperation } from '../engine/operation.js';
import { isJsonItem } from '../formats/orbax/step.js';
import { DEFAULT_ITEM, directoryOfItem, type StepLayout } from '../formats/run/layout.js';
import { verify } from '../restore/inspect.js';
import { type RestoreOptions, restore } from '../restore/restore.js';
import { childOf } from '../storage/location.js';
import type { StepRestoreOptions } from './options.js';
import { isSound, recordOf, type StepInfo, stepExists } from './step-info.js';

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
export async function restoreStep(info: StepInfo, request: Request): Promise<unknown> {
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
