import type { ErrorCode } from '../base/error.js';
import { runOperation } from '../engine/operation.js';
import type { StepOutline } from '../engine/run-binding.js';
import type { Metrics } from '../formats/metrics.js';
import { outlineOf, type StepLayout } from '../formats/run/layout.js';
import type { RunNotes } from '../formats/run/notes.js';
import type { NumberedEntry } from '../formats/run/survey.js';

/** Leaves of a step that hold NaN or infinity, and were finite in an earlier step. */
export interface Divergence {
  /** Such as `params.layers.3.w`; in another item than the main one, such as `data/mean`. */
  readonly leaves: readonly string[];
  /** The newest step in which they all were. */
  readonly lastFiniteStep: number;
}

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
  /** What is known to be wrong with it. Such a step is never pruned, and no rule counts on it. */
  readonly damage?: string;
  readonly diverged?: Divergence;
}

/** What the manager knows of a step besides. */
export interface StepRecord {
  readonly layout: StepLayout;
  readonly notes: RunNotes;
  /** Whether Orbax has stored metrics with the step. */
  readonly isRankedByOrbax?: boolean;
  /** The code of the error that `damage` gives, if not CORRUPT. */
  readonly damageCode?: ErrorCode;
  /** The damage lies within items, and those that are whole can be restored. */
  readonly isOnlyInItems?: boolean;
  /** Why what is at `path` must not be read in place of the mirror's copy. */
  readonly localProblem?: string;
}

const records = new WeakMap<StepInfo, StepRecord>();

export const recordOf = (info: StepInfo): StepRecord => records.get(info) as StepRecord;

/** Also gives the step the divergence that its notes tell of. */
export function setRecord(info: StepInfo, record: StepRecord): StepInfo {
  records.set(info, record);
  const diverged = divergenceOf(record);
  return Object.assign(info, diverged && { diverged });
}

/** Each leaf that has diverged, as {@link Divergence} names it, with its last finite step. */
export function divergedLeaves({ layout, notes }: StepRecord): [string, number][] {
  const main = `${layout.isPlain ? '' : layout.main}/`;
  return (notes.nonFinite ?? []).flatMap(([leaf, step]): [string, number][] =>
    step === null ? [] : [[leaf.startsWith(main) ? leaf.slice(main.length) : leaf, step]],
  );
}

function divergenceOf(record: StepRecord): Divergence | undefined {
  const leaves = divergedLeaves(record);
  if (leaves.length === 0) return undefined;
  return {
    leaves: leaves.map(([leaf]) => leaf),
    lastFiniteStep: leaves.reduce((least, [, step]) => Math.min(least, step), Infinity),
  };
}

export function infoOf(
  entry: NumberedEntry,
  paths: Pick<StepInfo, 'path' | 'mirrorPath'> = { path: entry.path },
  localProblem?: string,
): StepInfo {
  const { step, metrics, time = new Date(0), layout, notes, problem, isOnlyInItems } = entry;
  const info = { step, ...paths, metrics, time, items: [...layout.items.keys()] };
  return setRecord(problem ? { ...info, damage: problem.message } : info, {
    ...{ layout, notes, isOnlyInItems, localProblem },
    isRankedByOrbax: entry.isRankedByOrbax,
    damageCode: problem?.code,
  });
}

/** What the engine needs to remove a step, or its copy at `path`. */
export const stepOutline = (info: StepInfo, path = info.path): StepOutline =>
  outlineOf(path, recordOf(info).layout);

export const isSound = ({ damage }: StepInfo): boolean => damage === undefined;

/** Of steps in order, those that are not known to have diverged. */
export function finiteSteps(steps: readonly StepInfo[]): StepInfo[] {
  // A step between two that have diverged may have lost the notes that would say so.
  const last = steps.findLast(isSound)?.diverged?.lastFiniteStep ?? Infinity;
  return steps.filter(({ step, diverged }) => step <= last && !diverged);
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
