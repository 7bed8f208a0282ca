import { CheckpointError } from '../base/error.js';
import { anInteger, checkArgument, isIntegerIn, isRecord, oneOf } from '../base/options.js';
import { asOneSave } from '../cluster/cluster.js';
import { stemOf } from '../formats/run/names.js';
import type { NumberedEntry } from '../formats/run/survey.js';
import type { Restored } from '../restore/restore.js';
import type { CommitFuture } from '../save/commit-future.js';
import { type Location, resolveLocation } from '../storage/location.js';
import { clusterDecider, localDecider, type SaveDecider } from './decision.js';
import { Ledger } from './ledger.js';
import {
  checkManagerOptions,
  checkStep,
  type ManagerOptions,
  mirrorOf,
  type ResumeOptions,
  type StepOptions,
  type StepRestoreOptions,
} from './options.js';
import { everyNSteps, Policy, type Ranking } from './policies.js';
import { notedRanking, rankSteps, warnOfLostMetrics } from './ranking.js';
import {
  type Attempt,
  checkRestoreOptions,
  lackedMainItem,
  type Request,
  type RestoredStep,
  restoreFirstWhole,
  warnOfFallback,
} from './restore-step.js';
import { checkNothingIsMissed, type Resumed, type SetAside, warnOfSetAside } from './resume.js';
import { RunWriter } from './run-writer.js';
import { Scheduler } from './scheduler.js';
import { type Reading, StepDirectory } from './step-directory.js';
import { finiteSteps, type StepInfo } from './step-info.js';
import { type WatchOptions, watchSteps } from './watch.js';

type Which = number | 'latest' | 'best' | 'lastFinite';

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
  /** What was last read. The ledger has what this manager has done since. */
  #reading: Reading = { steps: [], unmirrored: [], surveys: [] };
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
    try {
      // The primary sweeps the run before the others read it.
      await manager.#together('CheckpointManager.open()', async () => {
        if (options.readOnly) return;
        manager.#writer = await RunWriter.open(
          manager.#directory,
          manager.#ledger,
          manager.#options,
          manager.#ranking,
        );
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
      { stem: stemOf(options.stepPrefix), digits: options.stepDigits },
      mirrorOf(path, options),
      options.waitForRun,
    );
    this.#ledger = new Ledger(
      options.saveWhen ?? [everyNSteps(1)],
      options.keep,
      options.keepLastFinite,
    );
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

  /** The newest step in which no leaf has stopped being finite. */
  get lastFiniteStep(): number | undefined {
    return finiteSteps(this.#durable()).at(-1)?.step;
  }

  /** Set once a preemption signal has come and the step after it is durable. */
  get shouldStop(): boolean {
    return this.#scheduler?.shouldStop ?? false;
  }

  /** A step's path, metrics, time and items, and whether it is damaged or has diverged. */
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
    asOneSave(this.#options, () => checkStep('manager.save()', step, options));
    return this.#schedule((scheduler) => scheduler.save(step, state, options));
  }

  /** Saves a step if a rule of `saveWhen` wants that. */
  maybeSave(step: number, state: unknown, options: StepOptions = {}): CommitFuture | undefined {
    try {
      checkStep('manager.maybeSave()', step, options);
    } catch (error) {
      if (isIntegerIn(step, 0) && !this.#closed) this.#scheduler?.declineStep(step, options, error);
      throw error;
    }
    return this.#schedule((scheduler) => scheduler.maybeSave(step, state, options));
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
    await this.#prepareToRestore(which, options);
    const demands = options.fallback ? 'files' : 'item';
    const restored = await this.#restore(which, options, demands);
    warnOfFallback(restored);
    return restored.state;
  }

  /**
   * Restores the latest step into `initial`'s tensors. Where nothing looks like a checkpoint, gives
   * `initial` and no step. A run that cannot be read is an error, never a fresh start.
   */
  async resume<T>(initial: T, options: ResumeOptions = {}): Promise<Resumed<T>> {
    checkArgument('The options of manager.resume()', options, ['an object', isRecord]);
    const { from = 'latest', ...rest } = options;
    checkArgument('The option from of manager.resume()', from, oneOf('latest', 'lastFinite'));
    const { fallback = false } = rest;
    await this.#prepareToRestore(from, rest);
    const reading = await this.#together('resume()', () => this.#lookForLaterSteps(fallback));

    const demands = fallback && !this.#isFollower ? 'bytes' : 'files';
    const restored =
      this.latestStep === undefined
        ? undefined
        : await this.#restore(
            from,
            { ...rest, item: rest.item ?? lackedMainItem(this.#ledger.all()), into: initial },
            demands,
          );
    if (fallback && restored) await this.#checkNothingIsMissed(reading, restored.step, true);
    const resumed = { step: restored?.step, state: restored ? (restored.state as T) : initial };
    if (!this.#writer || this.#closed) {
      if (restored) warnOfFallback(restored);
      return resumed;
    }
    const isLater = ({ step }: NumberedEntry): boolean => step > (resumed.step ?? -1);
    const isBlocked = reading.surveys.some(
      ({ steps, extras }) => steps.some(isLater) || extras.some(isLater),
    );
    // The processes of a cluster may see the directory differently, and must all make the same calls.
    if (!(fallback || from === 'lastFinite') || !(isBlocked || this.#options.cluster))
      return resumed;
    const setAside = await this.#setLaterAside(isLater, restored);
    if (setAside.length === 0) return resumed;
    warnOfSetAside(resumed.step, setAside);
    return { ...resumed, setAside };
  }

  /** Deletes one step, whatever `keep` says. Anything else that has its name is set aside. */
  async delete(step: number): Promise<void> {
    checkArgument('The step', step, anInteger(0));
    await this.#changeTogether('delete()', async (writer) => {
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
    await this.#changeTogether('rewind()', clear, true);
  }

  /** Reads the directory again, for what another process has done to it. */
  async reload(): Promise<void> {
    await (this.#writer ? this.#change('reload()', () => this.#read()) : this.#read());
  }

  /** The steps that appear from now on, for an evaluator beside the run's writer. */
  watch(options: WatchOptions = {}): AsyncGenerator<number, void> {
    const read = (earlier: Reading): Promise<Reading> =>
      this.#writer ? this.#directory.read(earlier) : this.#read(earlier);
    return watchSteps(read, this.#reading, this.latestStep, this.#closing.signal, options);
  }

  /** Resolves once a step is in the mirror too, and rejects if the present try at that fails. */
  async mirrored(step: number): Promise<void> {
    if (!this.#writer || this.#isFollower || !this.#directory.mirrorPath) {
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
      await this.#writer?.retention.finishMirroring();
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
    const ranking = this.#ranking ?? notedRanking(this.#durable());
    if (!ranking)
      throw new CheckpointError(
        'INVALID_ARGUMENT',
        'No metric says which step is best; open the manager with { best: { metric, mode } }',
      );
    return rankSteps(this.#durable(), ranking);
  }

  async #prepareToRestore(which: Which, options: StepRestoreOptions): Promise<void> {
    checkArgument('The step', which, [
      "a step, 'latest', 'best' or 'lastFinite'",
      (value) =>
        /^(latest|best|lastFinite)$/.test(typeof value === 'string' ? value : '') ||
        isIntegerIn(value, 0),
    ]);
    checkRestoreOptions(options);
    await this.#writer?.settleSaves();
    // After a rewind, a reader would go by the metrics of steps that are gone.
    if (!this.#writer && !(await this.#directory.isCurrent(this.#reading))) await this.#read();
  }

  /** Makes sure that the ledger ends where the directory does, and that nothing else there is later. */
  async #lookForLaterSteps(fallback: boolean): Promise<Reading> {
    const reading = await this.#directory.read(this.#reading);
    const [found, known] = [reading.steps.at(-1), this.#durable().at(-1)];
    if (found?.path !== known?.path || (found?.damage && !known?.damage))
      await (this.#closed ? this.#read() : this.reload());
    // What a fallback passes over is known only once it has found a whole step.
    if (!fallback || this.latestStep === undefined)
      await this.#checkNothingIsMissed(reading, this.latestStep, fallback);
    return reading;
  }

  async #checkNothingIsMissed(
    { surveys }: Reading,
    step: number | undefined,
    fallback: boolean,
  ): Promise<void> {
    for (const survey of surveys)
      await checkNothingIsMissed(survey, step, this.#directory.nameOf(7), fallback);
  }

  /** In the order in which a fallback tries them. */
  #stepsToTry(which: Which): StepInfo[] {
    if (which === 'best') return this.#byRank();
    if (which === 'lastFinite') return finiteSteps(this.#durable()).reverse();
    const newest = which === 'latest' ? Infinity : this.info(which).step;
    return this.#durable()
      .filter(({ step }) => step <= newest)
      .reverse();
  }

  async #restore(
    which: Which,
    options: StepRestoreOptions,
    demands: Request['demands'],
  ): Promise<RestoredStep> {
    const steps = this.#stepsToTry(which);
    if (which === 'best') warnOfLostMetrics(this.#durable());
    if (steps.length === 0) {
      const wanted = { latest: 'steps', best: 'step with that metric', lastFinite: 'finite step' };
      throw new CheckpointError('NOT_FOUND', `${this.path} has no ${Reflect.get(wanted, which)}`);
    }
    // Each process reads only its own part, so only one may find the damage that all must avoid.
    const attempt: Attempt = (work) =>
      options.fallback ? this.#together('restore({ fallback })', work) : work();
    const request = { options, demands, mainItem: this.#options.mainItem };
    const restored = await restoreFirstWhole(steps, request, attempt);
    this.#scheduler?.noteRestored(restored.step);
    return restored;
  }

  async #setLaterAside(
    isLater: (entry: NumberedEntry) => boolean,
    restored: RestoredStep | undefined,
  ): Promise<SetAside[]> {
    const damage = new Map(restored?.damaged.map(({ file, message }) => [file, message]));
    const reasonFor = (entry: NumberedEntry): string | undefined => {
      if (!isLater(entry)) return undefined;
      const { path = '', diverged } = this.#ledger.get(entry.step) ?? {};
      const divergence = diverged && `it has NaN or infinity in ${diverged.leaves[0]}`;
      return (
        entry.problem?.message ??
        damage.get(path) ??
        divergence ??
        'it is later than the step that was resumed'
      );
    };
    const move = async (writer: RunWriter): Promise<SetAside[]> =>
      writer.setAside((await this.#directory.read(this.#reading)).surveys, reasonFor);
    return (await this.#changeTogether('resume()', move, true)) ?? [];
  }

  /** Frees the names of some steps, and tells how many things had them. */
  async #clear(writer: RunWriter, isChosen: (step: number) => boolean): Promise<number> {
    this.#reading = await this.#directory.read(this.#reading);
    const { steps, surveys } = this.#reading;
    const known = this.#ledger.all().filter(({ step }) => isChosen(step));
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

  async #change<T>(name: string, change: (writer: RunWriter) => Promise<T>): Promise<T> {
    const writer = this.#writable();
    this.#changing = name;
    try {
      await writer.settle();
      return await change(writer);
    } finally {
      this.#changing = undefined;
    }
  }

  #schedule<T>(use: (scheduler: Scheduler) => T): T {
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

  /** The primary makes the change, while the others wait, and then read the directory again. */
  #changeTogether<T>(
    call: string,
    change: (writer: RunWriter) => Promise<T>,
    isRewind = false,
  ): Promise<T | undefined> {
    return this.#change(call, async (writer) => {
      await this.#together(call, async () => {});
      const result = await this.#together(call, async () => {
        const outcome = this.#isFollower ? undefined : await change(writer);
        if (isRewind) this.#scheduler?.noteRewound();
        return outcome;
      });
      if (this.#isFollower) await this.#read();
      return result;
    });
  }

  async #read(earlier?: Reading): Promise<Reading> {
    const reading = await this.#directory.read(earlier);
    this.#reading = reading;
    if (this.#writer && !this.#closed) await this.#writer.adopt(reading);
    else this.#ledger.reset(reading.steps);
    return reading;
  }
}
