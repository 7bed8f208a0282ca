import { readdir } from 'node:fs/promises';
import { join } from 'node:path';
import { runOperation } from '../engine/operation.js';
import type { StepFiles } from '../engine/run-binding.js';
import { type Metrics, parseMetrics } from '../format/metrics.js';
import { parseTime } from '../format/orbax.js';
import { CheckpointError } from '../support/error.js';

/** A saved step of a run. */
export interface StepInfo {
  readonly step: number;
  readonly path: string;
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

/** The directory of a run, and how its steps are named: `7`, or `checkpoint_0007`. */
export class StepDirectory {
  readonly path: string;
  readonly #prefix: string;
  readonly #digits: number;

  constructor(path: string, prefix: string | undefined, digits = 1) {
    this.path = path;
    this.#prefix = prefix === undefined ? '' : `${prefix}_`;
    this.#digits = digits;
  }

  pathOf(step: number): string {
    return join(this.path, this.#prefix + String(step).padStart(this.#digits, '0'));
  }

  /** The steps after `after`, in order. */
  async read(after = -1): Promise<StepInfo[]> {
    const steps = (await this.#names())
      .map((name) => ({
        step: Number(name.slice(this.#prefix.length)),
        path: join(this.path, name),
      }))
      .filter(
        ({ step, path }) =>
          Number.isSafeInteger(step) && step > after && path === this.pathOf(step),
      )
      .sort((a, b) => a.step - b.step);
    const files = await runOperation({ context: `Cannot read ${this.path}` }, (addon) =>
      addon.readSteps(steps.map(({ path }) => path)),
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
    const suspect = (await this.#names()).find((name) =>
      /^(\w[\w.-]*_)?\d+$|^_METADATA$/.test(name),
    );
    if (suspect === undefined) return;
    throw new CheckpointError(
      'MISMATCH',
      `${this.path} has no steps named like ${this.pathOf(7).slice(this.path.length + 1)}, but it has "${suspect}". ` +
        'Set stepPrefix and stepDigits to match, or use another directory for a fresh start',
    );
  }

  async #names(): Promise<string[]> {
    try {
      return await readdir(this.path);
    } catch (cause) {
      const { code, message } = cause as NodeJS.ErrnoException;
      throw new CheckpointError(
        code === 'ENOENT' ? 'NOT_FOUND' : 'IO',
        `Cannot list the steps of ${this.path}: ${message}`,
        { cause },
      );
    }
  }
}
