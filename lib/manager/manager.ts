import { CheckpointError } from '../base/error.js';
import { anInteger, checkArgument, isIntegerIn, isRecord, oneOf } from '../base/options.js';
import { asOneSave } from '../cluster/cluster.js';
import type { Restored } from '../restore/restore.js';
import type { CommitFuture } from '../save/commit-future.js';
import { type Location, resolveLocation } from '../storage/location.js';
import { checkNoLinkIsLost } from './links.js';
import { OpenRun } from './open-run.js';
import {
  checkManagerOptions,
  checkStep,
  type ManagerOptions,
  type ResumeOptions,
  type StepOptions,
  type StepRestoreOptions,
} from './options.js';
import { prepareToRestore, restoreChosen, type Which, warnOfFallback } from './restore-run.js';
import { type Resumed, resume } from './resume.js';
import type { RunWriter } from './run-writer.js';
import type { Reading } from './step-directory.js';
import { finiteSteps, type StepInfo } from './step-info.js';
import { type WatchOptions, watchSteps } from './watch.js';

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
  readonly #run: OpenRun;
  readonly #closing = new AbortController();

  /** Creates the directory if need be, and unless `readOnly`, locks it until `close`. */
  static async open(location: Location, options: ManagerOptions = {}): Promise<CheckpointManager> {
    const path = resolveLocation(location);
    checkManagerOptions(options);
    const run = new OpenRun(path, { ...options });
    await run.open();
    return new CheckpointManager(run);
  }

  private constructor(run: OpenRun) {
    this.#run = run;
  }

  /** The run's absolute path. */
  get path(): string {
    return this.#run.directory.path;
  }

  /** The durable steps, in order. Current also in a loop that never yields. */
  get steps(): number[] {
    return this.#run.durable().map(({ step }) => step);
  }

  get latestStep(): number | undefined {
    return this.#run.latest()?.step;
  }

  /** Of the steps with a finite value of the metric; of equals, the earliest. */
  get bestStep(): number | undefined {
    return this.#run.byRank()[0]?.step;
  }

  /** The newest step in which no leaf has stopped being finite. */
  get lastFiniteStep(): number | undefined {
    return finiteSteps(this.#run.durable()).at(-1)?.step;
  }

  /** Set once a preemption signal has come and the step after it is durable. */
  get shouldStop(): boolean {
    return this.#run.scheduler?.shouldStop ?? false;
  }

  /** A step's path, metrics, time and items, and whether it is damaged or has diverged. */
  info(step: number): StepInfo {
    checkArgument('The step', step, anInteger(0));
    return this.#run.info(step);
  }

  metrics(step: number): StepInfo['metrics'] {
    return this.info(step).metrics;
  }

  /** Saves a step, whatever `saveWhen` says. Throws an earlier save's failure, if nobody has heard of it. */
  save(step: number, state: unknown, options: StepOptions = {}): CommitFuture {
    asOneSave(this.#run.options, () =>
      checkStep('manager.save()', step, options, this.#run.rankings),
    );
    return this.#run.schedule((scheduler) => scheduler.save(step, state, options));
  }

  /** Saves a step if a rule of `saveWhen` wants that. */
  maybeSave(step: number, state: unknown, options: StepOptions = {}): CommitFuture | undefined {
    try {
      checkStep('manager.maybeSave()', step, options, this.#run.rankings);
    } catch (error) {
      if (isIntegerIn(step, 0) && !this.#run.isClosed)
        this.#run.scheduler?.declineStep(step, options, error);
      throw error;
    }
    return this.#run.schedule((scheduler) => scheduler.maybeSave(step, state, options));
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
    checkArgument('The step', which, [
      "a step, 'latest', 'best' or 'lastFinite'",
      (value) =>
        isIntegerIn(value, 0) || ['latest', 'best', 'lastFinite'].includes(value as string),
    ]);
    await prepareToRestore(this.#run, options);
    const demands = options.fallback ? 'files' : 'item';
    const restored = await restoreChosen(this.#run, which, options, demands);
    warnOfFallback(restored);
    return restored.state;
  }

  /**
   * Restores the latest step into `initial`'s tensors. Where nothing looks like a checkpoint, gives
   * `initial` and no step. A run that cannot be read is an error, never a fresh start.
   */
  async resume<T>(initial: T, options: ResumeOptions = {}): Promise<Resumed<T>> {
    checkArgument('The options of manager.resume()', options, ['an object', isRecord]);
    const { from = 'latest' } = options;
    checkArgument('The option from of manager.resume()', from, oneOf('latest', 'lastFinite'));
    return resume(this.#run, initial, options);
  }

  /** Deletes one step, whatever `keep` says. Anything else that has its name is set aside. */
  async delete(step: number): Promise<void> {
    checkArgument('The step', step, anInteger(0));
    await this.#run.changeTogether('delete()', async (writer) => {
      if ((await this.#clear(writer, (other) => other === step)) === 0) this.info(step);
    });
  }

  /**
   * Deletes every step after `step`, newest first, so that the run can go on from there. Anything else
   * that has the name of such a step is set aside.
   */
  async rewind(step: number): Promise<void> {
    checkArgument('The step', step, anInteger(-1));
    const clear = (writer: RunWriter) => this.#clear(writer, (other) => other > step);
    await this.#run.changeTogether('rewind()', clear, { isRewind: true });
  }

  /** Reads the directory again, for what another process has done to it. */
  async reload(): Promise<void> {
    await this.#run.reload();
  }

  /** The steps that appear from now on, for an evaluator beside the run's writer. */
  watch(options: WatchOptions = {}): AsyncGenerator<number, void> {
    const run = this.#run;
    const read = (earlier: Reading): Promise<Reading> =>
      run.writer ? run.directory.read(earlier) : run.read(earlier);
    return watchSteps(read, run.reading, this.latestStep, this.#closing.signal, options);
  }

  /** Resolves once a step is in the mirror too, and rejects if the present try at that fails. */
  async mirrored(step: number): Promise<void> {
    const { writer, isFollower, directory } = this.#run;
    if (!writer || isFollower || !directory.mirrorPath) {
      throw new CheckpointError(
        'INVALID_ARGUMENT',
        `The manager of ${this.path} mirrors nothing; open it with { mirror }, not read-only, and in a cluster ask the primary`,
      );
    }
    await writer.retention.mirrored(this.info(step));
  }

  /** Until all saves, copies and pruning have ended. Throws a failure that nobody has heard of. */
  wait(): Promise<void> {
    return this.#run.wait();
  }

  /**
   * Waits, and then unlocks the directory and lets the signals go. Rejects if steps were offered, and
   * no rule of `saveWhen` could have saved one.
   */
  close(): Promise<void> {
    this.#closing.abort();
    return this.#run.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** Frees the names of some steps, and tells how many things had them. */
  async #clear(writer: RunWriter, isChosen: (step: number) => boolean): Promise<number> {
    const run = this.#run;
    run.reading = await run.directory.read(run.reading);
    const { steps, surveys } = run.reading;
    checkNoLinkIsLost(steps, isChosen);
    const known = run.ledger.all().filter(({ step }) => isChosen(step));
    const paths = new Set(known.map(({ path }) => path));
    const chosen = [
      ...known,
      ...steps.filter(({ step, path }) => isChosen(step) && !paths.has(path)),
    ];
    const extras = new Set(surveys.flatMap((survey) => survey.extras));
    const moved = await writer.setAside(surveys, (entry) =>
      extras.has(entry) && isChosen(entry.step) ? 'it is no step' : undefined,
    );
    await writer.remove(chosen.sort((a, b) => b.step - a.step));
    return chosen.length + moved.length;
  }
}
