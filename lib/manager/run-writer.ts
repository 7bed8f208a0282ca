import type { Saved } from '../engine/binding.js';
import type { Operation } from '../engine/operation.js';
import { metricsDocument } from '../formats/metrics.js';
import { CommitFuture } from '../save/commit-future.js';
import type { RunningSave } from '../save/running-save.js';
import { startSave } from '../save/save.js';
import type { SaveOptions } from '../save/save-options.js';
import type { Ledger, Pruning } from './ledger.js';
import { Retention } from './retention.js';
import { RunLock } from './run-lock.js';
import type { StepDirectory, StepInfo } from './step-directory.js';

/**
 * Holds a run's lock, and that of its mirror, and follows its saves. In a cluster, only the
 * primary's has the locks and runs retention.
 */
export class RunWriter {
  readonly retention: Retention | undefined;
  readonly #run: RunLock | undefined;
  readonly #mirror: RunLock | undefined;
  readonly #ledger: Ledger;
  readonly #incremental: boolean;
  /** Oldest first. */
  readonly #pending = new Map<StepInfo, Operation<Saved>>();
  /** Failed saves that `throwFailure` has yet to look at. It skips those that were awaited. */
  readonly #failed: RunningSave[] = [];
  #failures = 0;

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
    this.retention = run && new Retention(ledger, this.#pending, run, mirror);
    this.#run = run;
    this.#mirror = mirror;
    this.#ledger = ledger;
    this.#incremental = incremental;
  }

  /** The steps in the ledger that are not durable yet. */
  get pending(): readonly StepInfo[] {
    return [...this.#pending.keys()];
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
    const { operation } = save;
    const failuresBefore = this.#failures;
    this.#pending.set(info, operation);
    operation.whenDone(({ error }) => {
      // What has expired stays if an earlier step has failed, so those are heard first.
      for (const [step, earlier] of this.#pending) if (step.step < info.step) earlier.update();
      this.#pending.delete(info);
      if (error) {
        this.#failed.push(save);
        this.#failures++;
        this.#ledger.remove([info]);
      } else if (!this.retention && failuresBefore === this.#failures) {
        this.#ledger.forget(pruning.expired); // The primary removes them.
      }
    });
    // A save whose signal was aborted beforehand has ended already, and nothing follows it.
    if (!operation.outcome) this.retention?.follow(info, operation, pruning);
    return new CommitFuture(save);
  }

  /** Runs the caller's `keep` policies. If one throws, the cluster's other processes are told that this save has failed. */
  #pruning({ cluster }: SaveOptions): Pruning {
    try {
      // If an earlier save fails, what has expired for its sake has to stay.
      const { expired, needed } = this.#ledger.pruning();
      return {
        expired,
        needed: [...needed, ...this.pending.filter((info) => !expired.includes(info))],
      };
    } catch (error) {
      cluster?.beginSave().giveUp(error);
      throw error;
    }
  }

  /** Gives up the newest save, which has not begun to write unless it is also the oldest. */
  dropNewest(): void {
    const dropped = [...this.#pending.values()].at(-1);
    dropped?.abort();
    dropped?.blockUntil('done');
  }

  /** Throws if a save cannot end without this thread's event loop. */
  blockUntilPendingAtMost(count: number): void {
    this.catchUp();
    // Hurrying the last one that has to end hurries all before it, even if a wait is refused.
    [...this.#pending.values()].at(-1 - count)?.hurry('done');
    for (const oldest of this.#pending.values())
      if (this.#pending.size > count) oldest.blockUntil('done');
    this.catchUp();
  }

  /** Until all saves have ended, however they end; and unless that takes a mirror, all pruning. */
  async settleSaves(): Promise<void> {
    do {
      await Promise.all([...this.#pending.values()].map((save) => save.ended()));
      if (!this.#mirror) await this.retention?.settle();
    } while (this.#pending.size > 0);
  }

  /** Until all saves and all that follows them have ended, however they end. */
  async settle(): Promise<void> {
    do {
      await this.settleSaves();
      await this.retention?.settle();
    } while (this.#pending.size > 0);
  }

  /** Removes steps in the order given. */
  async remove(steps: readonly StepInfo[]): Promise<void> {
    try {
      await this.#run?.remove(steps.map(({ path }) => path));
      await this.#mirror?.remove(steps.flatMap(({ mirrorPath }) => mirrorPath ?? []));
    } catch (error) {
      await this.retention?.forgetMissing(steps);
      throw error;
    }
    this.retention?.giveUp(steps);
    this.#ledger.remove(steps);
  }

  /** Brings the ledger up to date, without waiting for the event loop. */
  catchUp(): void {
    for (const save of this.#pending.values()) save.update();
    this.retention?.catchUp();
  }

  /** Throws the oldest background failure that the caller has not heard of; those of saves first. */
  throwFailure(): void {
    this.catchUp();
    while (this.#failed.length > 0) {
      const error = this.#failed.shift()?.takeUnobservedError();
      if (error) throw error;
    }
    const failure = this.retention?.failures.shift();
    if (failure) throw failure;
  }

  async close(): Promise<void> {
    await Promise.all([this.#run?.release(), this.#mirror?.release()]);
  }
}
