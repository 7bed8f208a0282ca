import { CheckpointError } from '../base/error.js';
import {
  aBoolean,
  anInteger,
  checkArgument,
  checkOptions,
  isRecord,
  oneOf,
  type Rule,
} from '../base/options.js';
import type { RestoreOptions } from '../checkpoint/restore-options.js';
import { aLocation, checkBase, type SaveOptions, saveRules } from '../checkpoint/save-options.js';
import { DEFAULT_ITEM, isItemName, prefixOf } from '../run/layout.js';
import type { KeepRule, SaveRule } from '../run/ledger.js';
import { isRankable, type Metrics } from '../run/metrics.js';
import { checkRanking, Policy, type Ranking } from '../run/policies.js';
import { type Location, localPathOf, resolveLocation } from '../storage/location.js';
import { isPrimitive } from '../tree/leaves.js';

/** The options of `save` that a manager also takes as defaults. */
type SharedOptions = Omit<SaveOptions, 'overwrite' | 'signal' | 'onProgress'>;

/**
 * These are the options of {@link CheckpointManager.open}. Those that it shares with {@link save}
 * are defaults for every step.
 */
export interface ManagerOptions extends SharedOptions {
  /**
   * The [rules](docs/manager.md#policies) for when `maybeSave` saves. By default it always does.
   */
  readonly saveWhen?: readonly SaveRule[];
  /**
   * The [rules](docs/manager.md#policies) for which steps stay. The latest always does, and by
   * default all do.
   */
  readonly keep?: readonly KeepRule[];
  /**
   * Whether the step before a [divergence](docs/recovery.md#divergence) stays too. By default it
   * does.
   */
  readonly keepLastFinite?: boolean;
  /**
   * The ranking that `bestStep` goes by. By default it is that of a `bestN` or an `onImprovement`,
   * or else the one that the steps have recorded.
   */
  readonly best?: Ranking;
  /**
   * How many saves may be unfinished. They commit in the order of their steps. By default 2: one
   * being written, and one queued.
   */
  readonly maxPending?: number;
  /**
   * What `maybeSave` does at `maxPending`. `'wait'`, the default, blocks. `'skip'` does not save,
   * unless the step is `final` or preempted. `'replace'` aborts the newest queued save, unless that
   * step is pinned, has a better metric, or came from `save`.
   */
  readonly whenBusy?: 'wait' | 'skip' | 'replace';
  /**
   * Whether a step [writes only what has changed](docs/manager.md#writing-only-what-changed). By
   * default it does.
   */
  readonly incremental?: boolean;
  /**
   * Names the steps `<stepPrefix>_<step>`. Flax's prefix is `checkpoint`. By default there is none.
   */
  readonly stepPrefix?: string;
  /**
   * Pads step numbers with zeros, so that 4 gives `0007`. By default they are padded as the run's
   * newest step is.
   */
  readonly stepDigits?: number;
  /**
   * The name of the item that holds the state, [as Python expects
   * it](docs/python.md#the-call-for-each-api). `null` makes each step a plain checkpoint. By
   * default it is as in the run's newest step, and in a new run `'default'`.
   */
  readonly mainItem?: string | null;
  /**
   * A [second place](docs/manager.md#a-disk-and-a-store), such as `s3://bucket/run`, to which each
   * step is copied once it is durable.
   */
  readonly mirror?: Location;
  /**
   * Takes no lock, and changes nothing except by `addMetrics`, so that the manager works beside the
   * run's writer. By default `false`.
   */
  readonly readOnly?: boolean;
  /**
   * With `readOnly`, treats a run that does not exist yet as one without steps, so that `watch` and
   * `follow` wait for them. By default `false`.
   */
  readonly waitForRun?: boolean;
}

/**
 * These are the options of {@link CheckpointManager.save} and {@link CheckpointManager.maybeSave}.
 */
export interface StepOptions extends Omit<SaveOptions, 'overwrite' | 'cluster'> {
  /** What was measured at this step, such as `{ loss }`. */
  readonly metrics?: Metrics;
  /** The names of metrics that `addMetrics` is going to add. The step is not pruned until it has them. */
  readonly awaitMetrics?: readonly string[];
  /**
   * Further [trees by name](docs/manager.md#items), such as the position in the data, which can be
   * restored one by one.
   */
  readonly items?: Readonly<Record<string, unknown>>;
  /**
   * Further items that are stored as one file of JSON each. That is the cheap way to save a history
   * or a vocabulary.
   */
  readonly jsonItems?: Readonly<Record<string, unknown>>;
  /** Says that this is the last step, which {@link atEnd} saves. */
  readonly final?: boolean;
}

/** These are the options of {@link CheckpointManager.restore}. */
export interface StepRestoreOptions extends RestoreOptions {
  /** The name of one of the step's items, to read in place of its state. */
  readonly item?: string;
  /** If the step is damaged, warns and [takes the one before](docs/recovery.md#falling-back). */
  readonly fallback?: boolean;
}

/** These are the options of {@link CheckpointManager.resume}. */
export interface ResumeOptions<Items = object>
  extends Omit<StepRestoreOptions, 'into' | 'like' | 'as' | 'mmap' | 'fallback'> {
  /**
   * If the step is damaged, [takes the one before](docs/recovery.md#falling-back), and sets aside
   * whatever is later than that.
   */
  readonly fallback?: boolean;
  /**
   * `'lastFinite'` goes back to before the run diverged, and sets the later steps aside. By default
   * `'latest'`.
   */
  readonly from?: 'latest' | 'lastFinite';
  /** Further items to restore from the same step, by name, each with its value for a fresh start. */
  readonly items?: Items;
}

const { overwrite: _, signal: _signal, onProgress: _onProgress, ...sharedRules } = saveRules;
const { overwrite: _overwrite, cluster: _cluster, ...stepSaveRules } = saveRules;

function aListOfRules(use: 'wantsSave' | 'keep'): Rule {
  const unfit =
    use === 'keep'
      ? ['onImprovement', 'atEnd', 'onPreemption', 'overheadBudget']
      : ['latestN', 'bestN'];
  const example = use === 'keep' ? 'latestN(3)' : 'everyNSteps(100)';
  const fits = (rule: unknown): boolean =>
    rule instanceof Policy ? !unfit.includes(rule.name) : typeof rule === 'function';
  return [
    `an array, such as [${example}], of functions and policies other than ${unfit.join(', ')}`,
    (value) => Array.isArray(value) && [...value].every(fits),
  ];
}

export function checkManagerOptions(options: ManagerOptions): void {
  checkOptions('CheckpointManager.open()', options, {
    saveWhen: aListOfRules('wantsSave'),
    keep: aListOfRules('keep'),
    keepLastFinite: aBoolean,
    best: ['{ metric, mode }', isRecord],
    maxPending: anInteger(1),
    whenBusy: oneOf('wait', 'skip', 'replace'),
    incremental: aBoolean,
    stepPrefix: [
      'letters, digits, "_", "-" and "."',
      (value) => typeof value === 'string' && prefixOf(`${value}_`) !== undefined,
    ],
    stepDigits: anInteger(1, 20),
    mainItem: [
      'null, or a name of letters, digits, "_" and "-" other than "metrics"',
      (value) => value === null || isItemName(value),
    ],
    mirror: aLocation,
    readOnly: aBoolean,
    waitForRun: aBoolean,
    ...sharedRules,
  });
  checkBase(options, options.incremental);
  if (options.best) checkRanking('The option best', options.best);
  if (options.cluster && (options.whenBusy ?? 'wait') !== 'wait')
    throw new CheckpointError('UNSUPPORTED', "In a cluster, whenBusy must be 'wait'");
  if (options.waitForRun && !options.readOnly) {
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      'waitForRun goes with readOnly; a manager that writes creates its run',
    );
  }
  if (options.whenBusy === 'replace' && options.maxPending === 1) {
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      "whenBusy: 'replace' needs a maxPending of at least 2, so that there is a queued save",
    );
  }
}

export function mirrorOf(path: string, { mirror }: ManagerOptions): string | undefined {
  if (mirror === undefined) return undefined;
  const resolved = resolveLocation(mirror);
  if (localPathOf(path) && resolved !== path) return resolved;
  throw new CheckpointError(
    'INVALID_ARGUMENT',
    `Cannot mirror ${path} to ${resolved}: open a directory on a disk, and give another place as its mirror`,
  );
}

export function saveDefaultsOf(options: ManagerOptions): SharedOptions {
  return Object.fromEntries(
    Object.entries(options).filter(([name]) => Object.hasOwn(sharedRules, name)),
  );
}

export const someItems = (what: string): Rule => [
  `an object of ${what}, named with letters, digits, "_" and "-", and neither "${DEFAULT_ITEM}" nor "metrics"`,
  (value) =>
    isRecord(value) &&
    Object.keys(value).every((name) => isItemName(name) && name !== DEFAULT_ITEM),
];

const someMetrics: Rule = [
  'an object of numbers and other primitives',
  (value) => isRecord(value) && Object.values(value).every(isPrimitive),
];

export function checkMetrics(metrics: Metrics, rankings: readonly Ranking[]): void {
  checkArgument('The metrics', metrics, someMetrics);
  for (const { metric } of rankings) {
    checkArgument(`The metric ${JSON.stringify(metric)}`, metrics[metric], [
      'a number, since steps are ranked by it',
      isRankable,
    ]);
  }
}

export function checkStep(
  functionName: string,
  step: number,
  options: StepOptions,
  rankings: readonly Ranking[],
): void {
  checkArgument('The step', step, anInteger(0));
  checkOptions(functionName, options, {
    metrics: someMetrics,
    awaitMetrics: [
      'an array of the names of metrics',
      (value) => Array.isArray(value) && [...value].every((name) => typeof name === 'string'),
    ],
    items: someItems('trees'),
    jsonItems: someItems('values'),
    final: aBoolean,
    ...stepSaveRules,
  });
  checkMetrics(options.metrics ?? {}, rankings);
}
