import { metricsDocument } from '../formats/metrics.js';
import { CommitFuture } from '../save/commit-future.js';
import type { RunningSave } from '../save/running-save.js';
import { startSave } from '../save/save.js';
import type { SaveOptions } from '../save/save-options.js';
import type { Ledger, Pruning } from './ledger.js';
import { Caretaker } from './retention.js';
import { RunLock } from './run-lock.js';
import type { StepDirectory, StepInfo } from './step-directory.js';

interface Pending {
  readonly info: StepInfo;
  readonly save: RunningSave;
  readonly pruning: Pruning;
}

/**
 * Holds a run's lock, and that of its mirror, and follows its saves. In a cluster, only the
 * primary's has the locks and a caretaker.
 */
export class RunWriter {
  readonly caretaker: Caretaker | undefined;
  readonly #run: RunLock | undefined;
  readonly #mirror: RunLock | undefined;
  readonly #ledger: Ledger;
  readonly #incremental: boolean;
  /** Oldest first. */
  #pending: Pending[] = [];
  /** The caller may have heard of them in another way. */
  readonly #failed: RunningSave[] = [];

  static async open(
    { path, mirror }: StepDirectory,
    ledger: Ledger,
    { incremental, isFollower }: { incremental: boolean; isFollower: boolean },
  ): Promise<RunWriter> {
    if (isFollower) return new RunWriter(undefined, undefined, ledger, incremental);
    const run = await RunLock.take(path);
    try {
      return new RunWriter(run, mirror && (await RunLock.take(mirror.path)), ledger, incremental);
    } catch (error) {
      await run.release();
      throw error;
    }
  }

  private constructor(
    run: RunLock | undefined,
    mirror: RunLock | undefined,
    ledger: Ledger,
    incremental: boolean,
  ) {
    this.caretaker = run && new Caretaker(ledger, this, run, mirror);
    this.#run = run;
    this.#mirror = mirror;
    this.#ledger = ledger;
    this.#incremental = incremental;
  }

  /** The steps in the ledger that are not durable yet. */
  get pending(): readonly StepInfo[] {
    return this.#pending.map(({ info }) => info);
  }

  save(
    info: StepInfo,
    trees: ReadonlyMap<string, unknown>,
    options: SaveOptions,
    calledAt: number,
  ): CommitFuture {
    const documents = Object.keys(info.metrics).length > 0 ? [metricsDocument(info.metrics)] : [];
    const step = {
      run: this.#run?.handle,
      incremental: this.#incremental,
      documents,
      items: info.items,
      time: info.time,
      hasMetrics: documents.length > 0,
    };
    let pruning: Pruning;
    let save: RunningSave;
    this.#ledger.add(info);
    try {
      pruning = this.#pruning(options);
      save = startSave({ path: info.path, trees, step, options, calledAt });
    } catch (error) {
      this.#ledger.remove([info]);
      throw error;
    }
    this.#pending.push({ info, save, pruning });
    const { handle } = save.operation; // None if it was aborted before it began.
    if (handle !== undefined) this.caretaker?.follow(info, handle, pruning);
    return new CommitFuture(save);
  }

  /** It calls the caller's functions. If one throws, the other processes must not wait for this save. */
  #pruning({ cluster }: SaveOptions): Pruning {
    try {
      return this.#ledger.pruning();
    } catch (error) {
      cluster?.enlist().giveUp(error);
      throw error;
    }
  }

  /** Gives up the newest save, which has not begun to write unless it is also the oldest. */
  dropNewest(): void {
    const dropped = this.#pending.at(-1);
    dropped?.save.operation.abort();
    dropped?.save.operation.blockUntilDone();
    this.catchUp();
  }

  blockUntilPendingAtMost(count: number): void {
    for (this.catchUp(); this.#pending.length > count; this.catchUp())
      this.#pending[0].save.operation.blockUntilDone();
  }

  /** Until all saves have ended, however they end; and unless that takes a mirror, all pruning. */
  async settleSaves(): Promise<void> {
    do {
      await Promise.allSettled(this.#pending.map(({ save }) => save.outcome));
      if (!this.#mirror) await this.caretaker?.settle();
      this.catchUp();
    } while (this.#pending.length > 0);
  }

  /** Until all saves and all that follows them have ended, however they end. */
  async settle(): Promise<void> {
    do {
      await this.settleSaves();
      await this.caretaker?.settle();
    } while (this.#pending.length > 0);
  }

  /** Removes steps in the order given. */
  async remove(steps: readonly StepInfo[]): Promise<void> {
    try {
      await this.#run?.remove(steps.map(({ path }) => path));
      await this.#mirror?.remove(steps.flatMap(({ mirrorPath }) => mirrorPath ?? []));
    } catch (error) {
      await this.caretaker?.forgetMissing(steps);
      throw error;
    }
    this.caretaker?.giveUp(steps);
    this.#ledger.remove(steps);
  }

  /** Brings the ledger up to date, without waiting for the event loop. */
  catchUp(): void {
    if (this.caretaker) this.caretaker.catchUp(() => this.#takeEnded());
    else for (const { pruning } of this.#takeEnded()) this.#ledger.forget(pruning.expired);
  }

  /** Gives those that have ended, if all of them have committed. */
  #takeEnded(): Pending[] {
    const ended = this.#pending.filter(({ save }) => save.state() !== 'pending');
    this.#pending = this.#pending.filter((pending) => !ended.includes(pending));
    const failed = ended.filter(({ save }) => save.state() === 'failed');
    this.#failed.push(...failed.map(({ save }) => save));
    this.#ledger.remove(failed.map(({ info }) => info));
    return failed.length > 0 ? [] : ended;
  }

  /** Throws the oldest background failure that the caller has not heard of; those of saves first. */
  throwFailure(): void {
    this.catchUp();
    while (this.#failed.length > 0) {
      const error = this.#failed.shift()?.takeUnobservedError();
      if (error) throw error;
    }
    const failure = this.caretaker?.failures.shift();
    if (failure) throw failure;
  }

  async close(): Promise<void> {
    await Promise.all([this.#run?.release(), this.#mirror?.release()]);
  }
}
