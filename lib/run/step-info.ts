import type { ErrorCode } from '../base/error.js';
import { runOperation } from '../engine/operation.js';
import type { LateMetrics, StepOutline } from '../engine/records.js';
import { outlineOf, type StepLayout } from './layout.js';
import { type Metrics, parseMetrics } from './metrics.js';
import type { StepNotes } from './notes.js';
import type { NumberedEntry } from './survey.js';

/**
 * A Divergence names the leaves of a step that hold NaN or infinity, and were finite in an earlier
 * step.
 */
export interface Divergence {
  /**
   * The leaves' paths, such as `params.layers.3.w`. In another item than the main one, a path is
   * like `data/mean`.
   */
  readonly leaves: readonly string[];
  /** The newest step in which all those leaves were finite. */
  readonly lastFiniteStep: number;
}

/** A StepInfo describes a saved step of a run. */
export interface StepInfo {
  /** The step's number. */
  readonly step: number;
  /** The step's absolute path. */
  readonly path: string;
  /**
   * The place of the step's copy, in a run that has a mirror. The step may then be gone from
   * `path`.
   */
  readonly mirrorPath?: string;
  /** The metrics that the step was saved with, and those that were added since. */
  readonly metrics: Metrics;
  /** The names in its `awaitMetrics` that it still lacks, if there are any. Until then it is not pruned. */
  readonly awaitedMetrics?: readonly string[];
  /** When its save began. */
  readonly time: Date;
  /** The names that `restore` takes as `item`. */
  readonly items: readonly string[];
  /** What is known to be wrong with it. Such a step is never pruned, and no rule counts on it. */
  readonly damage?: string;
  /** The leaves that have stopped being finite, if there are any. */
  readonly diverged?: Divergence;
}

/** What the manager knows of a step besides. */
interface StepRecord {
  readonly layout: StepLayout;
  readonly notes: StepNotes;
  readonly lateMetrics?: LateMetrics;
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

export const hasMetric = ({ metrics }: StepInfo, name: string): boolean =>
  Object.hasOwn(metrics, name) && (metrics[name] ?? null) !== null;

/** Also gives the step its late metrics, and what follows from its notes. */
export function setRecord(info: StepInfo, record: StepRecord): StepInfo {
  records.set(info, record);
  const { notes, lateMetrics } = record;
  const late = Object.values(lateMetrics ?? {}).flatMap((text) =>
    Object.entries(parseMetrics(text)),
  );
  for (const [name, value] of late)
    if (!hasMetric(info, name))
      Object.assign(info, { metrics: Object.freeze({ ...info.metrics, [name]: value }) });
  const awaitedMetrics = notes.awaitMetrics?.filter(
    (name) => !hasMetric(info, name) && !late.some(([added]) => added === name),
  );
  if (awaitedMetrics?.length) Object.assign(info, { awaitedMetrics });
  else if (awaitedMetrics) Reflect.deleteProperty(info, 'awaitedMetrics');
  const diverged = divergenceOf(record);
  return Object.assign(info, diverged && { diverged });
}

/** Whether a step may yet turn out to have a score: it awaits one, or the file of one is damaged. */
export const awaitsMetrics = (info: StepInfo): boolean =>
  info.awaitedMetrics !== undefined || Object.values(recordOf(info).lateMetrics ?? {}).includes('');

/** Each leaf that has diverged, as {@link Divergence} names it, with its last finite step. */
export function divergedLeaves({ layout, notes }: StepRecord): [string, number][] {
  const main = `${layout.isPlain ? '' : layout.main}/`;
  return (notes.watched ?? []).flatMap(({ name, lastGoodStep, isAbsent }): [string, number][] =>
    lastGoodStep === undefined || isAbsent
      ? []
      : [[name.startsWith(main) ? name.slice(main.length) : name, lastGoodStep]],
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
    lateMetrics: entry.lateMetrics,
    damageCode: problem?.code,
  });
}

/** What the engine needs to remove a step. */
export const stepOutline = (info: StepInfo): StepOutline =>
  outlineOf(info.path, recordOf(info).layout);

export const isSound = ({ damage }: StepInfo): boolean => damage === undefined;

/** The steps that are not known to have diverged. `steps` are in order. */
export function finiteSteps(steps: readonly StepInfo[]): StepInfo[] {
  // A step between two that have diverged may have lost the notes that would say so.
  const last = steps.findLast(isSound)?.diverged?.lastFiniteStep ?? Infinity;
  const undiverged = steps.filter(({ diverged }) => !diverged);
  const certain = undiverged.filter(({ step }) => step <= last);
  return certain.length > 0 ? certain : undiverged.filter(isSound);
}

/** Whether a step is still there, or in the mirror. */
export async function stepExists({
  path,
  mirrorPath,
}: Pick<StepInfo, 'path' | 'mirrorPath'>): Promise<boolean> {
  const context = `Cannot look for ${path}`;
  if (await runOperation({ context }, (addon) => addon.run.stepExists(path))) return true;
  return mirrorPath !== undefined && stepExists({ path: mirrorPath });
}
