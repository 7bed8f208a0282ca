import { existsSync } from 'node:fs';
import { CommitFuture } from '../checkpoint/commit-future.js';
import { events } from '../checkpoint/events.js';
import type { RunningSave } from '../checkpoint/running-save.js';
import { type SaveOptions, startSave } from '../checkpoint/save.js';
import { engine } from '../engine/engine.js';
import { Operation, type Outcome, runOperation } from '../engine/operation.js';
import type { Aftercare } from '../engine/run-binding.js';
import { metricsDocument } from '../format/metrics.js';
import { CheckpointError } from '../support/error.js';
import type { Ledger, Pruning } from './ledger.js';
import type { StepInfo } from './step-directory.js';

interface Pending {
  readonly info: StepInfo;
  readonly save: RunningSave;
}

interface Care extends Pending, Pruning {
  readonly operation: Operation<Aftercare>;
  readonly done: Promise<void>;
  readonly outcome: () => Outcome<Aftercare> | undefined;
}

/**
 * Holds a run's lock, and follows its saves and what comes after each: the scrub and the pruning.
 * All of that is handed to the engine with the save, so none of it waits for this thread.
 */
export class RunWriter {
  readonly #run: number;
  readonly #ledger: Ledger;
  readonly #incremental: boolean;
  /** Oldest first. */
  #pending: Pending[] = [];
  #cares: Care[] = [];
  /** Each gives its error, unless the caller has heard of that in another way. */
  readonly #failures: (() => CheckpointError | undefined)[] = [];

  static async open(path: string, ledger: Ledger, incremental: boolean): Promise<RunWriter> {
    return new RunWriter(
      await runOperation({ context: `Cannot open ${path}` }, (addon) => addon.openRun(path)),
      ledger,
      incremental,
    );
  }

  private constructor(run: number, ledger: Ledger, incremental: boolean) {
    this.#run = run;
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
      run: this.#run,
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
      pruning = this.#ledger.pruning();
      save = startSave({ path: info.path, trees, step, options, calledAt });
    } catch (error) {
      this.#ledger.remove([info]);
      throw error;
    }
    this.#pending.push({ info, save });
    this.#startCare({ info, save }, pruning);
    return new CommitFuture(save);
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

  /** Until all saves and all pruning have ended, however they end. */
  async settle(): Promise<void> {
    for (this.catchUp(); this.#cares.length + this.#pending.length > 0; this.catchUp()) {
      await Promise.allSettled([
        ...this.#cares.map(({ done }) => done),
        ...this.#pending.map(({ save }) => save.outcome),
      ]);
    }
  }

  /** Removes steps in the order given. */
  async remove(steps: readonly StepInfo[]): Promise<void> {
    const paths = steps.map(({ path }) => path);
    try {
      await runOperation({ context: 'Cannot delete a step' }, (addon) =>
        addon.removeSteps(this.#run, paths),
      );
    } finally {
      this.#forgetMissing(steps);
    }
  }

  /** Brings the ledger up to date, without waiting for the event loop. */
  catchUp(): void {
    // Cares first: one that has ended implies that its save has, and both are then seen together.
    for (const { operation } of this.#cares) operation.update();
    const cared = this.#cares.filter(({ outcome }) => outcome() !== undefined);
    const ended = this.#pending.filter(({ save }) => save.state() !== 'pending');
    this.#cares = this.#cares.filter((care) => !cared.includes(care));
    this.#pending = this.#pending.filter((pending) => !ended.includes(pending));

    const failed = ended.filter(({ save }) => save.state() === 'failed');
    for (const { save } of failed) this.#failures.push(() => save.takeUnobservedError());
    this.#ledger.remove(failed.map(({ info }) => info));
    for (const care of cared) this.#conclude(care);
  }

  /** Throws the oldest background failure that the caller has not heard of. */
  throwFailure(): void {
    this.catchUp();
    while (this.#failures.length > 0) {
      const error = this.#failures.shift()?.();
      if (error) throw error;
    }
  }

  close(): void {
    engine().closeRun(this.#run);
  }

  #startCare(pending: Pending, { doomed, needed }: Pruning): void {
    const { handle } = pending.save.operation;
    if (handle === undefined) return; // It was aborted before it began.
    // If an earlier save fails, what was doomed for its sake has to stay.
    const counted =
      doomed.length === 0
        ? []
        : [...new Set([...needed, ...this.pending.filter((info) => !doomed.includes(info))])];
    const [doomedPaths, neededPaths] = [doomed, counted].map((steps) =>
      steps.map(({ path }) => path),
    );
    let outcome: Outcome<Aftercare> | undefined;
    let resolve = (): void => {};
    const done = new Promise<void>((given) => {
      resolve = given;
    });
    const operation = new Operation<Aftercare>(
      { context: `Cannot prune after saving ${pending.info.path}` },
      (addon) => addon.takeCareAfter(this.#run, handle, doomedPaths, neededPaths),
      (result) => {
        outcome = result;
        resolve();
      },
    );
    this.#cares.push({
      ...pending,
      doomed,
      needed: counted,
      operation,
      done,
      outcome: () => outcome,
    });
    void done.then(() => this.catchUp());
  }

  #conclude({ info, doomed, needed, outcome: outcomeOf }: Care): void {
    const outcome = outcomeOf() as Outcome<Aftercare>;
    if (outcome.error) {
      this.#failures.push(() => outcome.error);
      this.#forgetMissing(doomed);
    } else if (outcome.result.pruned) {
      this.#ledger.forget(doomed);
      if (doomed.length > 0) events.prune.publish({ paths: doomed.map(({ path }) => path) });
    } else {
      this.#forgetMissing(needed); // Someone may have removed one by hand.
      for (const { message } of outcome.result.damage) {
        const advice =
          'Earlier steps may share the damage, so none was pruned. The next save to begin writes that data anew';
        process.emitWarning(
          new CheckpointError(
            'CORRUPT',
            `Step ${info.step} has inherited damaged data: ${message}. ${advice}`,
          ),
        );
      }
    }
  }

  #forgetMissing(steps: readonly StepInfo[]): void {
    const { pending } = this;
    this.#ledger.remove(
      steps.filter(
        (info) =>
          this.#ledger.get(info.step) === info && !pending.includes(info) && !existsSync(info.path),
      ),
    );
  }
}
