import { CheckpointError } from '../base/error.js';
import { anInteger, checkArgument, isIntegerIn } from '../base/options.js';
import type { Restored } from '../restore/restore.js';
import type { CommitFuture } from '../save/commit-future.js';
import { type Location, resolveLocation } from '../storage/location.js';
import { clusterDecider, localDecider, type SaveDecider } from './decision.js';
import { Ledger } from './ledger.js';
import {
  checkManagerOptions,
  checkStepOptions,
  type ManagerOptions,
  mirrorOf,
  type StepOptions,
  type StepRestoreOptions,
} from './options.js';
import { everyNSteps, Policy, type Ranking, scoreOf } from './policies.js';
import { type Attempt, checkRestoreOptions, restoreFirstWhole } from './restore-step.js';
import { RunWriter } from './run-writer.js';
import { Scheduler } from './scheduler.js';
import { StepDirectory, type StepInfo } from './step-directory.js';
import { type WatchOptions, watchSteps } from './watch.js';

type Which = number | 'latest' | 'best';

/**
 * The checkpoints of one training run, each in a directory named for its step.
 *
 * @example
 * await using manager = await CheckpointManager.open('runs/a', {
 *   saveWhen: [everyNSteps(100), onPreemption()],
 *   keep: [latestN(3), bestN(2, { metric: 'loss', mode: 'min' })],
 * });
 * let { step = 0, state } = await manager.resume(initialState);
 * while (step < lastStep && !manager.shouldStop) manager.maybeSave(++step, state, { metrics: train(state) });
 */
export class CheckpointManager implements AsyncDisposable {
  readonly #options: ManagerOptions;
  readonly #directory: StepDirectory;
  readonly #ledger: Ledger;
  readonly #ranking: Ranking | undefined;
  readonly #closing = new AbortController();
  readonly #decider: SaveDecider;
  #writer: RunWriter | undefined;
  #scheduler: Scheduler | undefined;
  #closed: Promise<void> | undefined;
  /** What is changing the directory, and so rules out a save. */
  #changing: string | undefined;

  /** Creates the directory if need be, and unless `readOnly`, locks it until `close`. */
  static async open(location: Location, options: ManagerOptions = {}): Promise<CheckpointManager> {
    const path = resolveLocation(location);
    checkManagerOptions(options);
    const manager = new CheckpointManager(path, { ...options });
    const { cluster, readOnly, incremental = !cluster } = options;
    try {
      // The primary sweeps the run before the others read it.
      await manager.#together('CheckpointManager.open()', async () => {
        if (readOnly) return;
        manager.#writer = await RunWriter.open(manager.#directory, manager.#ledger, {
          incremental,
          isFollower: manager.#isFollower,
        });
      });
      await manager.#together('CheckpointManager.open()', () => manager.reload());
    } catch (error) {
      await Promise.all([manager.#writer?.close(), manager.#decider.close?.()]);
      throw error;
    }
    if (manager.#writer) {
      const signals = manager.#policies().flatMap((policy) => policy.signals ?? []);
      manager.#scheduler = new Scheduler(
        manager.#options,
        manager.#directory,
        manager.#ledger,
        manager.#writer,
        manager.#decider,
        signals,
      );
    }
    return manager;
  }

  private constructor(path: string, options: ManagerOptions) {
    this.#options = options;
    this.#directory = new StepDirectory(
      path,
      options.stepPrefix,
      options.stepDigits,
      mirrorOf(path, options),
    );
    this.#ledger = new Ledger(options.saveWhen ?? [everyNSteps(1)], options.keep);
    this.#ranking = options.best ?? this.#policies().find(({ ranking }) => ranking)?.ranking;
    this.#decider = options.cluster
      ? clusterDecider(this.#ledger, options.cluster)
      : localDecider(this.#ledger);
  }

  /** The run's absolute path. */
  get path(): string {
    return this.#directory.path;
  }

  /** The durable steps, in order. Current also in a loop that never yields. */
  get steps(): number[] {
    return this.#durable().map(({ step }) => step);
  }

  get latestStep(): number | undefined {
    this.#writer?.catchUp();
    return this.#ledger.newestExcept(this.#writer?.pending ?? [])?.step;
  }

  /** Of the steps with a finite value of the metric; of equals, the earliest. */
  get bestStep(): number | undefined {
    return this.#byRank()[0]?.step;
  }

  /** Set once a preemption signal has come and the step after it is durable. */
  get shouldStop(): boolean {
    return this.#scheduler?.shouldStop ?? false;
  }

  /** A step's path, metrics, time and items. */
  info(step: number): StepInfo {
    checkArgument('The step', step, anInteger(0));
    this.#writer?.catchUp();
    const info = this.#ledger.get(step);
    if (info) return info;
    const { steps } = this;
    const known =
      steps.length === 0 ? 'it has none' : `the latest are ${steps.slice(-10).join(', ')}`;
    throw new CheckpointError('NOT_FOUND', `${this.path} has no step ${step}; ${known}`);
  }

  metrics(step: number): StepInfo['metrics'] {
    return this.info(step).metrics;
  }

  /** Saves a step, whatever `saveWhen` says. Throws an earlier save's failure, if nobody has heard of it. */
  save(step: number, state: unknown, options: StepOptions = {}): CommitFuture {
    return this.#schedule('manager.save()', step, options, (scheduler) =>
      scheduler.save(step, state, options),
    );
  }

  /** Saves a step if a rule of `saveWhen` wants that. */
  maybeSave(step: number, state: unknown, options: StepOptions = {}): CommitFuture | undefined {
    return this.#schedule('manager.maybeSave()', step, options, (scheduler) =>
      scheduler.maybeSave(step, state, options),
    );
  }

  /** Restores a step's state, or one of its items, once this manager's saves have ended. */
  restore<T>(
    which: Which | undefined,
    options: StepRestoreOptions & { readonly into: T },
  ): Promise<T>;
  restore<T>(
    which: Which | undefined,
    options: StepRestoreOptions & { readonly like: T },
  ): Promise<Restored<T>>;
  restore<T = unknown>(which?: Which, options?: StepRestoreOptions): Promise<T>;
  async restore(which: Which = 'latest', options: StepRestoreOptions = {}): Promise<unknown> {
    const steps = await this.#stepsToTry(which, options);
    if (steps.length > 0) return (await this.#restore(steps, options)).state;
    throw new CheckpointError(
      'NOT_FOUND',
      `${this.path} has no ${which === 'best' ? 'step with that metric' : 'steps'}`,
    );
  }

  /**
   * Restores the latest step into `initial`'s tensors. If the run has no steps, gives `initial` and
   * no step. A run that cannot be read is an error, never a fresh start.
   */
  async resume<T>(
    initial: T,
    options: Omit<StepRestoreOptions, 'into' | 'like'> = {},
  ): Promise<{ step: number | undefined; state: T }> {
    const steps = await this.#stepsToTry('latest', options);
    if (steps.length > 0)
      return (await this.#restore(steps, { ...options, into: initial })) as {
        step: number;
        state: T;
      };
    await this.#directory.checkIsFresh();
    return { step: undefined, state: initial };
  }

  /** Deletes one step, whatever `keep` says. */
  async delete(step: number): Promise<void> {
    await this.#remove('delete()', () => [this.info(step)]);
  }

  /** Deletes every step after `step`, newest first, so that the run can go on from there. */
  async rewind(step: number): Promise<void> {
    checkArgument('The step', step, anInteger(-1));
    const later = (): StepInfo[] =>
      this.#ledger
        .all()
        .filter((info) => info.step > step)
        .reverse();
    await this.#remove('rewind()', later, () => this.#scheduler?.noteRewound());
  }

  /** Reads the directory again, for what another process has done to it. */
  async reload(): Promise<void> {
    await (this.#writer ? this.#change('reload()', () => this.#read()) : this.#read());
  }

  /** The steps that appear from now on, for an evaluator beside the run's writer. */
  watch(options: WatchOptions = {}): AsyncGenerator<number, void> {
    const ledger = this.#writer ? undefined : this.#ledger;
    return watchSteps(this.#directory, ledger, this.latestStep, this.#closing.signal, options);
  }

  /** Resolves once a step is in the mirror too, and rejects if the present try at that fails. */
  async mirrored(step: number): Promise<void> {
    if (!this.#writer?.retention || !this.#directory.mirror) {
      throw new CheckpointError(
        'INVALID_ARGUMENT',
        `The manager of ${this.path} mirrors nothing; open it with { mirror }, not read-only, and in a cluster ask the primary`,
      );
    }
    await this.#writer.retention.mirrored(this.info(step));
  }

  /** Until all saves, copies and pruning have ended. Throws a failure that nobody has heard of. */
  async wait(): Promise<void> {
    if (this.#closed) return this.#closed.catch(() => {});
    await this.#writer?.settle();
    try {
      await this.#writer?.retention?.finishMirroring();
    } finally {
      this.#writer?.throwFailure();
    }
  }

  /** Waits, and then unlocks the directory and lets the signals go. */
  async close(): Promise<void> {
    if (this.#closed) return this.wait();
    this.#closing.abort();
    this.#closed = this.wait().finally(async () => {
      await Promise.all([this.#writer?.close(), this.#decider.close?.()]);
      this.#scheduler?.close();
    });
    await this.#closed;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  #policies(): Policy[] {
    return [...(this.#options.keep ?? []), ...(this.#options.saveWhen ?? [])].filter(
      (rule) => rule instanceof Policy,
    );
  }

  #durable(): StepInfo[] {
    this.#writer?.catchUp();
    const pending = this.#writer?.pending ?? [];
    return this.#ledger.all().filter((info) => !pending.includes(info));
  }

  #byRank(): StepInfo[] {
    const ranking = this.#ranking;
    if (!ranking)
      throw new CheckpointError(
        'INVALID_ARGUMENT',
        'No metric says which step is best; open the manager with { best: { metric, mode } }',
      );
    const score = ({ metrics }: StepInfo): number => scoreOf(metrics, ranking);
    return this.#durable()
      .filter((info) => score(info) < Infinity)
      .sort((a, b) => score(a) - score(b));
  }

  async #stepsToTry(which: Which, options: StepRestoreOptions): Promise<StepInfo[]> {
    checkArgument('The step', which, [
      "a step, 'latest' or 'best'",
      (value) => value === 'latest' || value === 'best' || isIntegerIn(value, 0),
    ]);
    checkRestoreOptions(options);
    await this.#writer?.settleSaves();
    // The primary's metrics are the ones on record.
    if (which === 'best' && this.#isFollower && !this.#closed) await this.reload();
    if (which === 'best') return this.#byRank();
    const newest = which === 'latest' ? Infinity : this.info(which).step;
    return this.#durable()
      .filter(({ step }) => step <= newest)
      .reverse();
  }

  async #restore(
    steps: readonly StepInfo[],
    options: StepRestoreOptions,
  ): Promise<{ step: number; state: unknown }> {
    // Each process reads only its own part, so only one may find the damage that all must avoid.
    const attempt: Attempt = (work) =>
      options.fallback ? this.#together('restore({ fallback })', work) : work();
    const restored = await restoreFirstWhole(steps, options, attempt);
    this.#scheduler?.noteRestored(restored.step);
    return restored;
  }

  #writable(): RunWriter {
    const problem = this.#closed
      ? 'is closed'
      : this.#changing && `is busy with ${this.#changing}; await that first`;
    if (this.#writer && !problem) return this.#writer;
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      `The manager of ${this.path} ${problem || 'is read-only'}`,
    );
  }

  async #change(name: string, change: (writer: RunWriter) => Promise<void>): Promise<void> {
    const writer = this.#writable();
    this.#changing = name;
    try {
      await writer.settle();
      await change(writer);
    } finally {
      this.#changing = undefined;
    }
  }

  #schedule<T>(
    functionName: string,
    step: number,
    options: StepOptions,
    use: (scheduler: Scheduler) => T,
  ): T {
    checkArgument('The step', step, anInteger(0));
    checkStepOptions(functionName, options);
    const writer = this.#writable();
    // Processes hear of a failure at different steps, and none may miss a save because of that.
    if (!this.#options.cluster) writer.throwFailure();
    const result = use(this.#scheduler as Scheduler);
    if (this.#options.cluster) writer.throwFailure();
    return result;
  }

  /** Only the primary of a cluster changes the run. */
  get #isFollower(): boolean {
    return this.#options.cluster?.isPrimary === false;
  }

  #together<T>(call: string, work: () => Promise<T>): Promise<T> {
    return this.#options.cluster?.together(call, work) ?? work();
  }

  #remove(call: string, choose: () => StepInfo[], afterwards = (): void => {}): Promise<void> {
    return this.#change(call, async (writer) => {
      await this.#together(call, async () => {});
      await this.#together(call, async () => {
        if (!this.#isFollower) await writer.remove(choose());
        afterwards();
      });
      if (this.#isFollower) await this.#read();
    });
  }

  async #read(): Promise<void> {
    const { steps, unmirrored } = await this.#directory.readTiers();
    this.#writer?.retention?.giveUp(this.#ledger.all());
    this.#ledger.reset(steps);
    this.#writer?.retention?.mirror(unmirrored);
  }
}
