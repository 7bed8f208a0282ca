import { CheckpointError } from '../base/error.js';
import { events } from '../base/events.js';
import { printable } from '../base/text.js';
import { errorFromFailure } from '../engine/engine.js';
import { Operation, type Outcome } from '../engine/operation.js';
import type { Moved, RetentionResult } from '../engine/run-binding.js';
import { listNames } from '../formats/names.js';
import type { Ledger, Pruning } from './ledger.js';
import type { RunLock } from './run-lock.js';
import { type StepInfo, stepExists, stepOutline } from './step-info.js';

interface Job extends Pruning {
  readonly info: StepInfo;
  readonly operation: Operation<RetentionResult>;
}

const NO_PRUNING: Pruning = { expired: [], needed: [] };

/**
 * Follows the retention job after each step: the copy to the mirror, the scrub and the pruning. The
 * engine gets it with the save, so none of it waits for this thread.
 */
export class Retention {
  /** Of pruning. Whoever takes one out reports it. */
  readonly failures: CheckpointError[] = [];
  readonly #ledger: Ledger;
  /** The steps that are still being saved. The run's writer keeps it up to date. */
  readonly #pending: ReadonlyMap<StepInfo, Operation<unknown>>;
  readonly #run: RunLock;
  readonly #mirror: RunLock | undefined;
  readonly #jobs = new Set<Job>();
  /** Steps whose last try at the mirror has failed. */
  readonly #unmirrored = new Map<StepInfo, CheckpointError>();
  /** Steps that were due for pruning when their turn at the mirror came. */
  readonly #skipped = new Set<StepInfo>();
  #lookingForMissing: Promise<unknown> | undefined;
  #hasWarnedOfSetAside = false;

  constructor(
    ledger: Ledger,
    pending: ReadonlyMap<StepInfo, Operation<unknown>>,
    run: RunLock,
    mirror: RunLock | undefined,
  ) {
    this.#ledger = ledger;
    this.#pending = pending;
    this.#run = run;
    this.#mirror = mirror;
  }

  /** For a save that has just begun. */
  follow(info: StepInfo, save: Operation<unknown>, pruning: Pruning): void {
    this.mirror(this.#toRetry(pruning));
    this.#start(info, pruning, save);
  }

  /** Copies durable steps to the mirror, and prunes after the last. */
  mirror(steps: readonly StepInfo[], pruning = NO_PRUNING): void {
    for (const info of steps) {
      this.giveUp([info]);
      this.#start(info, info === steps.at(-1) ? pruning : NO_PRUNING);
    }
  }

  /** Until the step's present try at the mirror has ended. */
  async mirrored(info: StepInfo): Promise<void> {
    const outcome = await [...this.#jobs].find((job) => job.info === info)?.operation.ended();
    const error = outcome ? outcome.error : this.#unmirrored.get(info);
    if (error) throw error;
    const result = outcome?.error ? undefined : outcome?.result;
    if (result?.skipped || this.#skipped.has(info))
      throw new CheckpointError('ABORTED', `Did not mirror ${info.path}: it is due for pruning`);
    if (result?.mirrored === false)
      throw new CheckpointError('ABORTED', `Cannot mirror ${info.path}: its save did not commit`);
    if (info.damage !== undefined)
      throw new CheckpointError('CORRUPT', `Cannot mirror ${info.path}: ${info.damage}`);
  }

  /** Gives each step that is not in the mirror one more try, and throws if any fails. */
  async finishMirroring(): Promise<void> {
    if (this.#unmirrored.size === 0) return;
    const pruning = this.#ledger.pruning();
    this.mirror(this.#toRetry(pruning), pruning);
    await this.settle();
    for (const error of this.#unmirrored.values()) throw error;
  }

  /** Those that failed, and those that were skipped and are to stay after all. In order. */
  #toRetry({ expired }: Pruning): StepInfo[] {
    const due = new Set(this.#skipped.size > 0 ? expired : []);
    const reprieved = [...this.#skipped].filter((info) => !due.has(info));
    return [...this.#unmirrored.keys(), ...reprieved].sort((a, b) => a.step - b.step);
  }

  /** Concludes the jobs that have ended, without waiting for the event loop. */
  catchUp(): void {
    for (const { operation } of this.#jobs) operation.update();
  }

  async settle(): Promise<void> {
    while (this.#jobs.size > 0)
      await Promise.all([...this.#jobs].map(({ operation }) => operation.ended()));
    await this.#lookingForMissing;
  }

  /** For steps that are being removed, or are about to be read again. */
  giveUp(steps: readonly StepInfo[]): void {
    for (const info of steps) {
      this.#unmirrored.delete(info);
      this.#skipped.delete(info);
    }
  }

  /** After a removal that failed somewhere. One that cannot be looked for stays. */
  async forgetMissing(steps: readonly StepInfo[]): Promise<void> {
    const exists = await Promise.all(steps.map((info) => stepExists(info).catch(() => true)));
    this.#forget(steps.filter((_, i) => !exists[i]));
  }

  /** Warns once, since a program may put files into every step. */
  warnOfSetAside(moved: readonly Moved[]): void {
    if (moved.length === 0 || this.#hasWarnedOfSetAside) return;
    this.#hasWarnedOfSetAside = true;
    process.emitWarning(
      printable(
        `A step that was removed held other files, which are now at ${listNames(moved.map(({ to }) => to))}.`,
      ),
      { code: 'TENSORKEEP_SET_ASIDE', detail: 'Such files of later steps are set aside too.' },
    );
  }

  #start(info: StepInfo, { expired, needed: kept }: Pruning, save?: Operation<unknown>): void {
    const needed = expired.length === 0 ? [] : [...new Set(kept)];
    const request = {
      ...{
        run: this.#run.handle,
        mirror: this.#mirror?.handle,
        step: info.path,
        after: save?.handle,
      },
      expired: expired.map((info) => stepOutline(info)),
      needed: needed.map(({ path }) => path),
    };
    const context = `Cannot ${this.#mirror ? 'mirror' : 'prune after saving'} ${info.path}`;
    const job = {
      info,
      expired,
      needed,
      operation: new Operation({ context }, (addon) => addon.retain(request)),
    };
    this.#jobs.add(job);
    job.operation.whenDone((outcome) => {
      this.#jobs.delete(job);
      // Its save and all earlier ones have ended too, and the ledger must know that first.
      for (const pending of [...this.#pending.values()]) pending.update();
      this.#conclude(job, outcome);
    });
  }

  #conclude({ info, expired, needed }: Job, outcome: Outcome<RetentionResult>): void {
    if (outcome.error) {
      if (this.#mirror) this.#failMirroring(info, outcome.error);
      else this.#failPruning(expired, outcome.error);
      return;
    }
    const { skipped, removed, setAside, missing, damage, pruneFailure } = outcome.result;
    this.warnOfSetAside(setAside);
    if (pruneFailure)
      this.#failPruning(
        expired,
        errorFromFailure(pruneFailure, `Cannot prune after saving ${info.path}`),
      );
    if (skipped && this.#ledger.get(info.step) === info) this.#skipped.add(info);
    // With a mirror that is behind, the job has gone by the pruning of a later step.
    const jobs = [{ expired, needed }, ...(this.#mirror ? this.#jobs : [])];
    const among = (list: keyof Pruning, paths: readonly string[]): StepInfo[] => {
      const wanted = new Set(paths);
      return paths.length === 0
        ? []
        : jobs.flatMap((job) => job[list].filter(({ path }) => wanted.delete(path)));
    };
    const gone = among('expired', removed);
    this.giveUp(gone);
    this.#ledger.forget(gone);
    if (removed.length > 0) events.prune.publish({ paths: removed });
    this.#forget(among('needed', missing)); // Removed by hand, perhaps.
    for (const { message } of damage) {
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

  #failPruning(expired: readonly StepInfo[], error: CheckpointError): void {
    this.failures.push(error);
    this.#lookingForMissing = Promise.all([this.#lookingForMissing, this.forgetMissing(expired)]);
  }

  /** The step is safe on the disk, so this is no reason to stop the training. */
  #failMirroring(info: StepInfo, error: CheckpointError): void {
    if (this.#ledger.get(info.step) !== info) return;
    if (error.code === 'CORRUPT') {
      // Trying again would not mend it, and no sound step must be pruned for its sake.
      Object.assign(info, { damage: error.message });
      this.#ledger.reset(this.#ledger.all());
      process.emitWarning(error);
      return;
    }
    this.#unmirrored.set(info, error);
    const advice = 'The step stays on the disk, and is tried again with the next save';
    process.emitWarning(new CheckpointError(error.code, `${error.message}. ${advice}`));
    if (error.code === 'NOT_FOUND')
      this.#lookingForMissing = Promise.all([this.#lookingForMissing, this.forgetMissing([info])]);
  }

  #forget(steps: readonly StepInfo[]): void {
    const gone = steps.filter(
      (info) => this.#ledger.get(info.step) === info && !this.#pending.has(info),
    );
    this.giveUp(gone);
    this.#ledger.remove(gone);
  }
}
