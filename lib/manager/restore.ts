// Restores and verifies the steps of a run. It chooses the step, and falls back from damaged ones.

import { warn } from '../base/diagnostics.js';
import { CheckpointError, prefixed, withNote } from '../base/error.js';
import { aBoolean, type Rule } from '../base/options.js';
import { verify } from '../checkpoint/inspect.js';
import { checkTemplate, restore } from '../checkpoint/restore.js';
import { type RestoreOptions, restoreRules } from '../checkpoint/restore-options.js';
import { engine } from '../engine/engine.js';
import { runOperation } from '../engine/operation.js';
import { isJsonItem } from '../format/orbax-step.js';
import { DEFAULT_ITEM, isItemName, pathOfItem, type StepLayout } from '../run/layout.js';
import type { Ranking } from '../run/metrics.js';
import type { Role } from '../run/role.js';
import { type RemovalPlan, Run, type Which } from '../run/run.js';
import { isSound, recordOf, type StepInfo, stepExists } from '../run/step-info.js';
import { childOf } from '../storage/location.js';
import type { ManagerOptions, StepRestoreOptions } from './options.js';
import type { Writer } from './writer.js';

type Read = (source: string, options: RestoreOptions) => Promise<unknown>;

export interface Request {
  readonly options: StepRestoreOptions;
  /** The manager's option. */
  readonly mainItem: string | null | undefined;
  /**
   * How much of the step besides the item has to be whole: nothing, its listing of files, or every
   * byte. A run that goes on from a step needs all of its items.
   */
  readonly demands: 'item' | 'files' | 'bytes';
  /** What is done with the item's directory. By default, it is restored. */
  readonly read?: Read;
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
    addon.checkpoint.open(step, false),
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
  read: Read = restore,
): Promise<unknown> {
  const { layout } = recordOf(info);
  const files = layout.items.get(name)?.files;
  if (files && !options.rescue) await checkSealedFiles(path, name);
  if (!files || isJsonItem(files)) return read(pathOfItem(path, layout, name), options);
  // Other files, such as a data loader's, count as an item only within their step.
  if (layout.items.size === 1) return restore(path, options);
  const { signal, rescue } = options;
  return Reflect.get((await restore(path, { select: name, signal, rescue })) as object, name);
}

/** Reads every byte of a step's items, but for the one named `except`. */
async function verifyItems(
  info: StepInfo,
  path: string,
  signal?: AbortSignal,
  except?: string,
): Promise<void> {
  const { layout } = recordOf(info);
  for (const [item, { files }] of layout.items) {
    if (item === except) continue;
    if (files) await checkSealedFiles(path, item);
    if (files && !isJsonItem(files)) continue;
    await verify(pathOfItem(path, layout, item), { signal }).catch((error) => {
      if (error.code !== 'UNSUPPORTED') throw error; // It is for another program to read.
    });
  }
}

function checkIsWhole(info: StepInfo, path: string, needsOneItem = false): void {
  const { damageCode = 'CORRUPT', isOnlyInItems, localProblem } = recordOf(info);
  const damage = (path === info.path && localProblem) || info.damage;
  if (damage !== undefined && !(isOnlyInItems && !localProblem && needsOneItem))
    throw new CheckpointError(damageCode, `Cannot restore ${path}: it is damaged: ${damage}`);
}

/** Runs `work` on items that the step says that it has, so that one which is not found is damage. */
async function withItems<T>({ step }: StepInfo, path: string, work: () => Promise<T>): Promise<T> {
  try {
    return await work();
  } catch (error) {
    const { code, message } = error as CheckpointError;
    if (code !== 'NOT_FOUND' || !(await stepExists({ path }))) throw error;
    throw new CheckpointError('CORRUPT', prefixed(`Step ${step} has lost an item. `, message));
  }
}

export function restoreStep(info: StepInfo, request: Request): Promise<unknown> {
  const { item: _item, fallback: _fallback, ...options } = request.options;
  return fromEitherPlace(info, true, async (path) => {
    if (!options.rescue) checkIsWhole(info, path, request.demands === 'item');
    const name = itemToRestore(info, request);
    return withItems(info, path, async () => {
      if (request.demands === 'bytes' && !options.rescue)
        await verifyItems(info, path, options.signal, name);
      return restoreItem(info, path, name, options, request.read);
    });
  });
}

/** Throws unless every byte of a step is sound, here or in the mirror. */
export function verifyStep(info: StepInfo, signal?: AbortSignal): Promise<void> {
  return fromEitherPlace(info, false, async (path) => {
    checkIsWhole(info, path);
    await withItems(info, path, () => verifyItems(info, path, signal));
  });
}

/** Refuses a removal if a step that is to stay cannot be read, unless all that go are damaged too. */
export async function verifyPlan(run: Run, { needed, withdrawn }: RemovalPlan): Promise<void> {
  const losesNothing = async (): Promise<boolean> => {
    for (const step of withdrawn)
      if ((await verifyStep(run.info(step)).catch(({ code }) => code)) !== 'CORRUPT') return false;
    return withdrawn.length > 0;
  };
  for (const info of needed) {
    await verifyStep(info).catch(async ({ code, message, problems }: CheckpointError) => {
      if (await losesNothing()) return;
      throw new CheckpointError(
        code,
        prefixed(
          `No step was deleted, since step ${info.step}, which was to stay, cannot be read. `,
          message,
        ),
        { problems },
      );
    });
  }
}

/** Reads from the mirror, if the step is gone from the disk or damaged there. */
async function fromEitherPlace<T>(
  info: StepInfo,
  warns: boolean,
  read: (path: string) => Promise<T>,
): Promise<T> {
  try {
    return await read(info.path);
  } catch (error) {
    const { code, message } = error as CheckpointError;
    const { mirrorPath: path } = info;
    if (path === undefined || (code !== 'NOT_FOUND' && code !== 'CORRUPT')) throw error;
    if (!(await stepExists({ path }))) throw error;
    const state = await read(path);
    if (warns && code === 'CORRUPT')
      warn(code, prefixed(`Restored ${path} in place of the local copy. `, message));
    return state;
  }
}

/** The parts of a manager that restoring works with. */
export interface Parts {
  readonly run: Run;
  readonly role: Role;
  /** Nothing if the manager is read-only or closed. */
  readonly writer: Writer | undefined;
  readonly options: ManagerOptions;
  /** The ranking that says which step is best, if the options have one. */
  readonly ranking: Ranking | undefined;
}

export interface RestoredStep {
  readonly step: number;
  readonly state: unknown;
  readonly items: Record<string, unknown>;
  /** The steps that were tried before it, each with its directory and what is wrong with it. */
  readonly damaged: readonly { readonly file: string; readonly message: string }[];
}

export const stepRestoreRules = {
  item: ['the name of an item', isItemName] satisfies Rule,
  fallback: aBoolean,
  ...restoreRules,
};

/** Waits for the manager's saves, and brings a reader's steps up to date. */
export async function prepareToRestore({ run, writer }: Parts, which: Which): Promise<void> {
  await writer?.settleSaves();
  if (which === 'best') await writer?.retention.lookForMetrics();
  // After a rewind, a reader would go by the metrics of steps that are gone.
  if (!writer && run.pending.size === 0)
    await run.refresh(which === 'best' ? run.ledger.awaiting : []);
}

/** An item that is no tree replaces its template. With `partial`, one that the step lacks stays. */
async function restoreItems(
  info: StepInfo,
  templates: object,
  { signal, partial, rescue }: StepRestoreOptions,
  read?: Read,
): Promise<Record<string, unknown>> {
  const items = Object.entries(templates);
  for (const entry of items) {
    const [item, into] = entry;
    if (partial && !info.items.includes(item)) continue;
    const isTree = recordOf(info).layout.items.get(item)?.files === undefined;
    const options = { item, signal, rescue, ...(isTree && { into, partial }) };
    entry[1] = await restoreStep(info, { options, demands: 'item', mainItem: undefined, read });
  }
  return Object.fromEntries(items);
}

/** Restores the step that `which` names; with `fallback`, the first from there on that is whole. */
export async function restoreChosen(
  { run, role, writer, options: { mainItem }, ranking }: Parts,
  which: Which,
  options: StepRestoreOptions,
  demands: Request['demands'],
  templates: object = {},
): Promise<RestoredStep> {
  // The processes of a cluster have heard of different late metrics, so each goes by what is stored.
  const { path, stem, mirrorPath } = run;
  const view = which === 'best' && !role.isAlone ? await Run.read(path, { stem, mirrorPath }) : run;
  const steps = view.choose(which, ranking);
  if (steps.length === 0) {
    const wanted = { latest: 'steps', best: 'step with that metric', lastFinite: 'finite step' };
    const message = `${run.path} has no ${Reflect.get(wanted, which)}`;
    throw new CheckpointError('NOT_FOUND', message);
  }
  // An earlier step may not overwrite all that a damaged one has left in the template.
  const verifiesFirst =
    options.into !== undefined && (options.partial || options.grow) && !options.rescue;
  const request = {
    options,
    demands: verifiesFirst && demands === 'bytes' ? 'files' : demands,
    mainItem,
  } as const;
  const damaged: { file: string; message: string }[] = [];
  // Each process reads only its own part, so only one may find the damage that all must avoid.
  const together = <T>(work: () => Promise<T>): Promise<T> =>
    options.fallback ? role.together('restore({ fallback })', work) : work();
  for (const info of steps) {
    try {
      if (options.fallback && verifiesFirst)
        await together(async () => role.leads && verifyStep(info, options.signal));
      const restored = await together(async () => {
        // No template is touched unless all fit.
        await restoreItems(info, templates, options, checkTemplate);
        const state = await restoreStep(info, request);
        const items = await restoreItems(info, templates, options).catch((error) => {
          throw withNote(error, "The state's template has been overwritten.");
        });
        return { state, items };
      });
      writer?.noteRestored(info.step);
      run.noteGiven(info);
      return { step: info.step, ...restored, damaged };
    } catch (error) {
      if (!options.fallback || (error as CheckpointError).code !== 'CORRUPT') throw error;
      damaged.push({ file: info.path, message: (error as Error).message });
    }
  }
  throw new CheckpointError(
    'CORRUPT',
    prefixed(`All ${steps.length} steps are damaged. `, damaged[0].message),
    { problems: damaged },
  );
}

/** Warns of a fallback that leaves the damaged steps where they are. */
export function warnOfFallback({ step, damaged: problems }: RestoredStep): void {
  if (problems.length === 0) return;
  const message = `Restored step ${step}, since these are damaged: ${problems.map(({ file }) => file).join(', ')}. Call rewind(${step}) to save their steps again`;
  warn('CORRUPT', message, { problems });
}
