import { CheckpointError } from '../base/error.js';
import { runOperation } from '../engine/operation.js';
import type { StepFiles } from '../engine/run-binding.js';
import { type Metrics, parseMetrics } from '../formats/metrics.js';
import { parseTime } from '../formats/orbax/layout.js';
import { childOf, localPathOf } from '../storage/location.js';

/** A saved step of a run. */
export interface StepInfo {
  readonly step: number;
  readonly path: string;
  /** Where its copy goes, in a run that has a mirror. It may then be gone from `path`. */
  readonly mirrorPath?: string;
  readonly metrics: Metrics;
  /** When its save began. */
  readonly time: Date;
  /** The names that `restore` takes as `item`. */
  readonly items: readonly string[];
  /** Why its metrics and time cannot be trusted, if they cannot. Such a step is never pruned. */
  readonly damage?: string;
}

/** The item that `save` stores its state as, and `restore` reads unless told otherwise. */
export const DEFAULT_ITEM = 'default';

function itemsOf({ names, stepText }: StepFiles): string[] {
  const handlers = /"item_handlers": ?(\{[^{}]*\})/.exec(stepText)?.[1];
  const listed = handlers && [...handlers.matchAll(/"([^"/]+)": ?"/g)].map(([, name]) => name);
  return (listed || names).filter((name) => isItemName(name));
}

export function isItemName(name: string): boolean {
  return /^[A-Za-z0-9][\w-]{0,99}$/.test(name) && name !== 'metrics';
}

/** Everything in a directory, on a disk or in a store. */
export function listNames(path: string): Promise<string[]> {
  return runOperation({ context: `Cannot list ${path}` }, (addon) => addon.listRun(path));
}

/** Whether a step is still there, or in the mirror. */
export async function stepExists({
  path,
  mirrorPath,
}: Pick<StepInfo, 'path' | 'mirrorPath'>): Promise<boolean> {
  const context = `Cannot look for ${path}`;
  if (await runOperation({ context }, (addon) => addon.stepExists(path))) return true;
  return mirrorPath !== undefined && stepExists({ path: mirrorPath });
}

/** The directory of a run, and how its steps are named: `7`, or `checkpoint_0007`. */
export class StepDirectory {
  readonly path: string;
  readonly mirror: StepDirectory | undefined;
  readonly #prefix: string;
  readonly #digits: number;

  constructor(path: string, prefix: string | undefined, digits = 1, mirror?: string) {
    this.path = path;
    this.mirror = mirror === undefined ? undefined : new StepDirectory(mirror, prefix, digits);
    this.#prefix = prefix === undefined ? '' : `${prefix}_`;
    this.#digits = digits;
  }

  pathsOf(step: number): Pick<StepInfo, 'path' | 'mirrorPath'> {
    const path = childOf(this.path, this.#nameOf(step));
    return this.mirror ? { path, mirrorPath: this.mirror.pathsOf(step).path } : { path };
  }

  /** The steps after `after`, in order. */
  async read(after = -1): Promise<StepInfo[]> {
    return (await this.readTiers(after)).steps;
  }

  /** The same, and those of them that are whole here and not in the mirror. */
  async readTiers(after = -1): Promise<{ steps: StepInfo[]; unmirrored: StepInfo[] }> {
    const local = await this.#readHere(after);
    if (!this.mirror) return { steps: local, unmirrored: [] };
    const copies = await this.mirror.read(after);
    const steps = new Map(
      copies.map((info) => [info.step, { ...info, ...this.pathsOf(info.step) }]),
    );
    const unmirrored = local.filter(({ step, damage }) => !steps.has(step) && damage === undefined);
    for (const info of local) {
      const copy = steps.get(info.step);
      if (copy && !copy.damage && !info.damage && Number(copy.time) !== Number(info.time)) {
        throw new CheckpointError(
          'MISMATCH',
          `${info.path} and ${info.mirrorPath} are from different saves; remove the one that is not wanted, or use another mirror`,
        );
      }
      if (!copy || info.damage === undefined) steps.set(info.step, info);
    }
    return { steps: [...steps.values()].sort((a, b) => a.step - b.step), unmirrored };
  }

  /** Those of `steps` whose names are still listed, here or in the mirror. */
  async stillListed(steps: readonly StepInfo[]): Promise<StepInfo[]> {
    const names = new Set(await this.#allNames());
    return steps.filter(({ step }) => names.has(this.#nameOf(step)));
  }

  async #readHere(after: number): Promise<StepInfo[]> {
    const steps = (await this.#names())
      .flatMap((name) => {
        const step = Number(name.slice(this.#prefix.length));
        const isStep = Number.isSafeInteger(step) && step > after && name === this.#nameOf(step);
        return isStep ? [{ step, ...this.pathsOf(step) }] : [];
      })
      .sort((a, b) => a.step - b.step);
    const files = await runOperation({ context: `Cannot read ${this.path}` }, (addon) =>
      addon.readSteps(
        this.path,
        steps.map(({ path }) => path),
      ),
    );
    return steps.flatMap((step, i): StepInfo[] => {
      if (!files[i].isStep) return [];
      const metrics = files[i].damage ? undefined : parseMetrics(files[i].metricsText);
      const damage = metrics ? {} : { damage: files[i].damage || 'its metrics are not JSON' };
      const time = parseTime(files[i].stepText, 'init') ?? new Date(0);
      return [{ ...step, metrics: metrics ?? {}, time, items: itemsOf(files[i]), ...damage }];
    });
  }

  /** Throws if a directory with no steps has something that a fresh start would ignore by mistake. */
  async checkIsFresh(): Promise<void> {
    await this.mirror?.checkIsFresh();
    // On a store, a save that has not committed leaves its files under the step's own name.
    const isUnfinished = (name: string): boolean =>
      !localPathOf(this.path) && name === this.#nameOf(Number(name.slice(this.#prefix.length)));
    const suspect = (await this.#names()).find(
      (name) => /^(\w[\w.-]*_)?\d+$|^_METADATA$/.test(name) && !isUnfinished(name),
    );
    if (suspect === undefined) return;
    throw new CheckpointError(
      'MISMATCH',
      `${this.path} has no steps named like ${this.#nameOf(7)}, but it has "${suspect}". ` +
        'Set stepPrefix and stepDigits to match, or use another directory for a fresh start',
    );
  }

  #nameOf(step: number): string {
    return this.#prefix + String(step).padStart(this.#digits, '0');
  }

  async #allNames(): Promise<string[]> {
    return [...(await this.#names()), ...(this.mirror ? await this.mirror.#names() : [])];
  }

  #names(): Promise<string[]> {
    // A reader on another machine has only the mirror.
    return listNames(this.path).catch((error: CheckpointError) => {
      if (this.mirror && error.code === 'NOT_FOUND') return [];
      throw error;
    });
  }
}
