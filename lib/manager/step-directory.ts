import { CheckpointError } from '../base/error.js';
import { parseStepName } from '../formats/run/names.js';
import {
  isSameSave,
  listDirectory,
  type NumberedEntry,
  readEntries,
  type Survey,
  surveyRun,
} from '../formats/run/survey.js';
import { childOf } from '../storage/location.js';
import { infoOf, type StepInfo } from './step-info.js';

export type { StepInfo };

export interface Naming {
  /** What comes before a step's number. */
  readonly stem: string;
  /** By default, as the run's steps are padded. */
  readonly digits?: number;
}

export interface Reading {
  /** Of the run and its mirror together, in order. */
  readonly steps: StepInfo[];
  /** Those that are sound here, and not in the mirror. */
  readonly unmirrored: StepInfo[];
  /** Of the run, and then of its mirror if it has one. */
  readonly surveys: readonly Survey[];
}

/** The directory of a run, with its mirror, and how its steps are named: `7`, or `checkpoint_0007`. */
export class StepDirectory {
  readonly path: string;
  readonly mirrorPath: string | undefined;
  readonly naming: Naming;
  readonly #mayBeMissing: boolean;
  #digits: number;

  /** With `mayBeMissing`, a directory that is not there has no steps, and is no error. */
  constructor(path: string, naming: Naming, mirrorPath?: string, mayBeMissing = false) {
    this.path = path;
    this.mirrorPath = mirrorPath;
    this.naming = naming;
    this.#mayBeMissing = mayBeMissing;
    this.#digits = naming.digits ?? 1;
  }

  /** For a step that is yet to be saved. */
  nameOf(step: number): string {
    return this.naming.stem + String(step).padStart(this.#digits, '0');
  }

  pathsOf(name: string): Pick<StepInfo, 'path' | 'mirrorPath'> {
    const path = childOf(this.path, name);
    return this.mirrorPath === undefined
      ? { path }
      : { path, mirrorPath: childOf(this.mirrorPath, name) };
  }

  /** With an `earlier` reading, only what may have changed since is read again. */
  async read(earlier?: Reading): Promise<Reading> {
    const { path, mirrorPath } = this;
    // A reader on another machine has only the mirror.
    const local = await this.#survey(path, mirrorPath !== undefined, earlier?.surveys[0]);
    const mirror =
      mirrorPath === undefined
        ? undefined
        : await this.#survey(mirrorPath, false, earlier?.surveys[1]);
    this.#learnPadding([...(mirror?.steps ?? []), ...local.steps]);
    if (mirror) return { ...this.#merge(local, mirror), surveys: [local, mirror] };
    return { steps: local.steps.map((entry) => infoOf(entry)), unmirrored: [], surveys: [local] };
  }

  /** Whether the newest steps of a reading are still there, and are the same saves. */
  async isCurrent({ surveys }: Reading): Promise<boolean> {
    for (const { path, steps } of surveys) {
      const newest = steps.at(-1);
      if (newest && !isSameSave(newest, (await readEntries(path, [newest.name]))[0])) return false;
    }
    return true;
  }

  async #survey(path: string, mayBeMissing: boolean, earlier?: Survey): Promise<Survey> {
    const names = await listDirectory(path).catch((error: CheckpointError) => {
      if (error.code === 'NOT_FOUND' && (mayBeMissing || this.#mayBeMissing)) return [];
      throw error;
    });
    return surveyRun(path, this.naming.stem, names, earlier);
  }

  /** Orbax finds only the steps that are padded as it expects. */
  #learnPadding(steps: readonly NumberedEntry[]): void {
    if (this.naming.digits !== undefined || steps.length === 0) return;
    // A number that fills the width says nothing of it: 1000 may follow 0500.
    let narrowest = Number.POSITIVE_INFINITY;
    this.#digits = 1;
    for (const { name, step } of steps.toReversed()) {
      const digits = parseStepName(name)?.digits ?? 1;
      if (digits > 1 && digits <= narrowest) this.#digits = digits;
      if (digits > 1) return;
      narrowest = Math.min(narrowest, `${step}`.length);
    }
  }

  #merge(local: Survey, mirror: Survey): Omit<Reading, 'surveys'> {
    const inTheWay = new Map([...local.extras, ...local.steps].map((one) => [one.name, one]));
    const steps = new Map<number, StepInfo>();
    const copies = new Map(mirror.steps.map((copy) => [copy.step, copy]));
    for (const copy of mirror.steps) {
      const problem = inTheWay.get(copy.name)?.problem?.message;
      steps.set(copy.step, infoOf(copy, this.pathsOf(copy.name), problem));
    }
    const unmirrored: StepInfo[] = [];
    for (const entry of local.steps) {
      const copy = copies.get(entry.step);
      const isCopied = copy?.condition === 'sound';
      if (isCopied && entry.condition !== 'sound') continue;
      if (isCopied && Number(copy.time ?? 0) !== Number(entry.time ?? 0)) {
        throw new CheckpointError(
          'MISMATCH',
          `${entry.path} and ${copy.path} are from different saves; remove the one that is not wanted, or use another mirror`,
        );
      }
      const paths = this.pathsOf(entry.name);
      const info = infoOf(entry, isCopied ? { ...paths, mirrorPath: copy.path } : paths);
      steps.set(entry.step, info);
      if (!isCopied && entry.condition === 'sound') unmirrored.push(info);
    }
    return { steps: [...steps.values()].sort((a, b) => a.step - b.step), unmirrored };
  }
}
