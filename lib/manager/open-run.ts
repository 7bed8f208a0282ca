import { CheckpointError } from '../base/error.js';
import { isSameRanking } from '../formats/metrics.js';
import { stemOf } from '../formats/run/names.js';
import { clusterDecider, localDecider, type SaveDecider } from './decision.js';
import { Ledger } from './ledger.js';
import { type ManagerOptions, mirrorOf } from './options.js';
import { everyNSteps, Policy, type Ranking } from './policies.js';
import { notedRanking, rankSteps } from './ranking.js';
import { RunWriter } from './run-writer.js';
import { Scheduler } from './scheduler.js';
import { type Reading, StepDirectory } from './step-directory.js';
import type { StepInfo } from './step-info.js';

/** The state behind a `CheckpointManager`, which its saving, restoring and resuming all work on. */
export class OpenRun {
  readonly options: ManagerOptions;
  readonly directory: StepDirectory;
  readonly ledger: Ledger;
  /** The rankings of the options, each once. The first says which step is best. */
  readonly rankings: readonly Ranking[];
  /** What was last read. The ledger has what this manager has done since. */
  reading: Reading = { steps: [], unmirrored: [], surveys: [] };
  /** A read-only manager has neither of these. */
  writer: RunWriter | undefined;
  scheduler: Scheduler | undefined;
  readonly #policies: readonly Policy[];
  readonly #decider: SaveDecider;
  #closed: Promise<void> | undefined;
  /** The call that is changing the directory, and so rules out a save. */
  #changing: string | undefined;

  constructor(path: string, options: ManagerOptions) {
    const { saveWhen, keep, cluster } = options;
    this.options = options;
    this.directory = new StepDirectory(
      path,
      { stem: stemOf(options.stepPrefix), digits: options.stepDigits },
      mirrorOf(path, options),
      options.waitForRun,
    );
    this.ledger = new Ledger(saveWhen ?? [everyNSteps(1)], keep, options.keepLastFinite);
    this.#policies = [...(keep ?? []), ...(saveWhen ?? [])].filter(
      (rule) => rule instanceof Policy,
    );
    this.rankings = [options.best, ...this.#policies.map(({ ranking }) => ranking)]
      .filter((ranking) => ranking !== undefined)
      .filter((ranking, i, all) => all.findIndex((other) => isSameRanking(other, ranking)) === i);
    this.#decider = cluster ? clusterDecider(this.ledger, cluster) : localDecider(this.ledger);
  }

  /** Takes the locks, unless the manager is read-only, and reads the steps. */
  async open(): Promise<void> {
    const { options, directory, ledger } = this;
    try {
      // The primary sweeps the run before the others read it.
      await this.together('CheckpointManager.open()', async () => {
        if (!options.readOnly)
          this.writer = await RunWriter.open(directory, ledger, options, this.rankings);
      });
      await this.together('CheckpointManager.open()', () => this.reload());
    } catch (error) {
      await this.#release();
      throw error;
    }
    if (!this.writer) return;
    const signals = this.#policies.flatMap((policy) => policy.signals ?? []);
    this.scheduler = new Scheduler(options, directory, ledger, this.writer, this.#decider, signals);
  }

  get isClosed(): boolean {
    return this.#closed !== undefined;
  }

  /** Only the primary of a cluster changes the run. */
  get isFollower(): boolean {
    return this.options.cluster?.isPrimary === false;
  }

  /** The steps whose saves have committed, in order. */
  durable(): StepInfo[] {
    this.writer?.catchUp();
    const pending = this.writer?.pending ?? [];
    return this.ledger.all().filter((info) => !pending.includes(info));
  }

  latest(): StepInfo | undefined {
    this.writer?.catchUp();
    return this.ledger.newestExcept(this.writer?.pending ?? []);
  }

  /** The durable steps that have the metric, best first. */
  byRank(): StepInfo[] {
    const steps = this.durable();
    const ranking = this.rankings.at(0) ?? notedRanking(steps);
    if (!ranking)
      throw new CheckpointError(
        'INVALID_ARGUMENT',
        'No metric says which step is best; open the manager with { best: { metric, mode } }',
      );
    return rankSteps(steps, ranking);
  }

  info(step: number): StepInfo {
    this.writer?.catchUp();
    const info = this.ledger.get(step);
    if (info) return info;
    const latest = this.durable().slice(-10);
    const known =
      latest.length === 0
        ? 'it has none'
        : `the latest are ${latest.map(({ step }) => step).join(', ')}`;
    throw new CheckpointError('NOT_FOUND', `${this.directory.path} has no step ${step}; ${known}`);
  }

  /** Reads the directory into the ledger. No save may be pending. */
  async read(earlier?: Reading): Promise<Reading> {
    const reading = await this.directory.read(earlier);
    this.reading = reading;
    if (this.writer && !this.isClosed) await this.writer.adopt(reading);
    else this.ledger.reset(reading.steps);
    return reading;
  }

  /** Waits for the saves, and then reads. */
  async reload(): Promise<void> {
    await (this.writer ? this.#change('reload()', () => this.read()) : this.read());
  }

  /** Lets `use` start a save, and throws a failure that nobody has heard of. */
  schedule<T>(use: (scheduler: Scheduler) => T): T {
    const writer = this.#writable();
    // Processes hear of a failure at different steps, and none may miss a save because of that.
    if (!this.options.cluster) writer.throwFailure();
    const result = use(this.scheduler as Scheduler);
    if (this.options.cluster) writer.throwFailure();
    return result;
  }

  /** In a cluster, `work` fails in every process if it fails in one. */
  together<T>(call: string, work: () => Promise<T>): Promise<T> {
    return this.options.cluster?.together(call, work) ?? work();
  }

  /** The primary makes the change, while the others wait, and then read the directory again. */
  changeTogether<T>(
    call: string,
    change: (writer: RunWriter) => Promise<T>,
    { isRewind = false } = {},
  ): Promise<T | undefined> {
    return this.#change(call, async (writer) => {
      await this.together(call, async () => {});
      const result = await this.together(call, async () => {
        const outcome = this.isFollower ? undefined : await change(writer);
        if (isRewind) this.scheduler?.noteRewound();
        return outcome;
      });
      if (this.isFollower) await this.read();
      return result;
    });
  }

  async wait(): Promise<void> {
    if (this.#closed) return this.#closed.catch(() => {});
    await this.writer?.settle();
    try {
      await this.writer?.retention.finishMirroring();
    } finally {
      this.writer?.throwFailure();
    }
  }

  close(): Promise<void> {
    if (this.#closed) return this.wait();
    const ruleCheck = this.scheduler?.ruleCheck;
    ruleCheck?.stopWatchingExit();
    this.#closed = this.wait()
      .finally(() => this.#release())
      .then(() => ruleCheck?.conclude());
    return this.#closed;
  }

  async #release(): Promise<void> {
    await Promise.all([this.writer?.close(), this.#decider.close?.()]);
    this.scheduler?.close();
  }

  #writable(): RunWriter {
    const problem = this.isClosed
      ? 'is closed'
      : this.#changing && `is busy with ${this.#changing}; await that first`;
    if (this.writer && !problem) return this.writer;
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      `The manager of ${this.directory.path} ${problem || 'is read-only'}`,
    );
  }

  async #change<T>(call: string, change: (writer: RunWriter) => Promise<T>): Promise<T> {
    const writer = this.#writable();
    this.#changing = call;
    try {
      await writer.settle();
      return await change(writer);
    } finally {
      this.#changing = undefined;
    }
  }
}
