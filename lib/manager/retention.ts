import { events, warn, warnOf } from '../base/diagnostics.js';
import { CheckpointError } from '../base/error.js';
import { listNames } from '../base/text.js';
import { errorFromFailure } from '../engine/engine.js';
import { Operation, type Outcome } from '../engine/operation.js';
import type { Moved, RetentionResult } from '../engine/records.js';
import { type Ledger, MANY_STEPS, type Pruning } from '../run/ledger.js';
import type { Reading, Run } from '../run/run.js';
import type { RunLock } from '../run/run-lock.js';
import { isSound, recordOf, type StepInfo, stepExists, stepOutline } from '../run/step-info.js';

interface Job extends Pruning {
  readonly info: StepInfo;
  /** Whether it copies `info` to the mirror. */
  readonly copies: boolean;
  /** The steps in which it looks for late metrics. */
  readonly scored: readonly StepInfo[];
  readonly operation: Operation<RetentionResult>;
}

const NO_PRUNING: Pruning = { expired: [], needed: [] };

const pathsOf = (steps: readonly StepInfo[]): string[] => steps.map(({ path }) => path);

/**
 * A Retention follows the job after each step: the copy to the mirror, the look for late metrics, and
 * the pruning. The engine gets it with the save, so none of it waits for this thread.
 */
export class Retention {
  /** The failures of pruning. Whoever takes one out reports it. */
  readonly failures: CheckpointError[] = [];
  readonly #ledger: Ledger;
  /** The steps that are still being saved. The run's writer keeps it up to date. */
  readonly #pending: ReadonlyMap<StepInfo, Operation<unknown>>;
  readonly #lock: RunLock;
  readonly #prunes: boolean;
  readonly #jobs = new Set<Job>();
  /** Steps whose last try at the mirror has failed. */
  readonly #unmirrored = new Map<StepInfo, CheckpointError>();
  /** Steps that were due for pruning when their turn at the mirror came. */
  readonly #skipped = new Set<StepInfo>();
  #lookingForMissing: Promise<unknown> | undefined;
  /** The ledger's count of rescorings when pruning was last planned. */
  #rescoringsPlanned = 0;
  #hasWarnedOfSetAside = false;
  #hasWarnedOfDoubts = false;

  /** `prunes` is false on a follower. */
  constructor(
    { ledger }: Run,
    pending: ReadonlyMap<StepInfo, Operation<unknown>>,
    lock: RunLock,
    prunes: boolean,
  ) {
    this.#ledger = ledger;
    this.#pending = pending;
    this.#lock = lock;
    this.#prunes = prunes;
  }

  get #hasMirror(): boolean {
    return this.#lock.mirrorHandle !== undefined;
  }

  /** Runs the rules of `keep`: in every process of a cluster, though only the primary's count. */
  plan(): Pruning {
    const { expired, needed } = this.#ledger.pruning();
    this.#rescoringsPlanned = this.#ledger.rescorings;
    if (!this.#prunes) return NO_PRUNING;
    if (Math.max(needed.length, this.#ledger.awaiting.size) > MANY_STEPS) this.warnOfDoubts();
    if (expired.length === 0) return NO_PRUNING;
    // If an earlier save fails, or a step has no copy yet, what has expired for its sake has to stay.
    const uncopied = [...this.#jobs].flatMap(({ copies, info }) => (copies ? info : []));
    const due = new Set(expired);
    const unfinished = [...this.#pending.keys(), ...uncopied, ...this.#unmirrored.keys()].filter(
      (info) => !due.has(info) && this.#ledger.get(info.step) === info && isSound(info),
    );
    return { expired, needed: [...new Set([...needed, ...unfinished])] };
  }

  warnOfDoubts(): void {
    const doubts = this.#hasWarnedOfDoubts || !this.#prunes ? [] : this.#ledger.doubts();
    for (const doubt of doubts) warn('TENSORKEEP_IDLE_RULE', doubt);
    this.#hasWarnedOfDoubts ||= doubts.length > 0;
  }

  /** Copies the steps that a reading has not found in the mirror, unless they are due for pruning. */
  resumeMirroring({ unmirrored: steps, unevenlyScored }: Reading): void {
    if (unevenlyScored.length > 0)
      this.#start(unevenlyScored[0], NO_PRUNING, { copies: false, scored: unevenlyScored });
    if (steps.length === 0) return;
    const due = new Set(this.#ledger.pruning().expired);
    for (const info of this.#ledger.spared()) due.delete(info);
    this.#mirror(steps.filter((info) => !due.has(info)));
  }

  /** Starts the job that follows a save which has just begun. */
  follow(info: StepInfo, save: Operation<unknown>, pruning: Pruning): void {
    this.#mirror(this.#toRetry(pruning));
    this.#start(info, pruning, { save, scored: this.#nextAwaiting() });
  }

  /** Copies durable steps to the mirror, and prunes after the last. */
  #mirror(steps: readonly StepInfo[], pruning = NO_PRUNING): void {
    for (const info of steps) {
      this.#giveUp([info]);
      this.#start(info, info === steps.at(-1) ? pruning : NO_PRUNING);
    }
  }

  /** Waits until the step's present try at the mirror has ended. */
  async mirrored(info: StepInfo): Promise<void> {
    const outcome = await [...this.#jobs]
      .find((job) => job.copies && job.info === info)
      ?.operation.ended();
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

  /** Looks for the metrics that steps await. No save may be pending. */
  async lookForMetrics(): Promise<void> {
    const { awaiting } = this.#ledger;
    const newest = this.#ledger.newestThat(isSound);
    if (awaiting.size === 0 || !newest) return;
    await this.#start(newest, NO_PRUNING, { copies: false, scored: [...awaiting] }).ended();
  }

  /**
   * Prunes by the metrics that have come since the last save. Gives each step that is not in the mirror
   * one more try, and throws if any fails.
   */
  async finish(): Promise<void> {
    await this.lookForMetrics();
    const newest = this.#ledger.newestThat((info) => isSound(info) && !this.#pending.has(info));
    const isRescored = this.#rescoringsPlanned !== this.#ledger.rescorings;
    if (!newest || (this.#unmirrored.size === 0 && !isRescored)) return;
    const pruning = this.plan();
    const steps = this.#toRetry(pruning);
    if (steps.length > 0) this.#mirror(steps, pruning);
    else this.#start(newest, pruning, { copies: false });
    await this.settle();
    for (const error of this.#unmirrored.values()) throw error;
  }

  /** The steps whose copies failed, and those that were skipped and are to stay after all, in order. */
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

  /** Forgets the steps that wait for the mirror, since the run is read again. */
  reset(): void {
    this.#unmirrored.clear();
    this.#skipped.clear();
  }

  #giveUp(steps: readonly StepInfo[]): void {
    for (const info of steps) {
      this.#unmirrored.delete(info);
      this.#skipped.delete(info);
    }
  }

  /** Forgets the steps that a failed removal has taken. A step that cannot be looked for stays. */
  async #forgetMissing(steps: readonly StepInfo[]): Promise<void> {
    const exists = await Promise.all(steps.map((info) => stepExists(info).catch(() => true)));
    this.#forget(steps.filter((_, i) => !exists[i]));
  }

  /** Warns once, since a program may put files into every step. */
  warnOfSetAside(moved: readonly Moved[]): void {
    if (moved.length === 0 || this.#hasWarnedOfSetAside) return;
    this.#hasWarnedOfSetAside = true;
    warn(
      'TENSORKEEP_SET_ASIDE',
      `A step that was removed held other files, which are now at ${listNames(moved.map(({ to }) => to))}.`,
      { detail: 'Such files of later steps are set aside too.' },
    );
  }

  /** The next few steps that await metrics. Each gets its turn, however many there are. */
  #nextAwaiting(): StepInfo[] {
    const { awaiting } = this.#ledger;
    const steps: StepInfo[] = [];
    for (const info of awaiting) if (steps.push(info) === MANY_STEPS) break;
    for (const info of steps) if (awaiting.delete(info)) awaiting.add(info);
    return steps;
  }

  #start(
    info: StepInfo,
    { expired, needed }: Pruning,
    options: { save?: Operation<unknown>; copies?: boolean; scored?: readonly StepInfo[] } = {},
  ): Operation<RetentionResult> {
    const { save, copies = this.#hasMirror } = options;
    const scored = [...(options.scored ?? []), ...(this.#ledger.keepsByMetrics ? expired : [])];
    const request = {
      ...{ run: this.#lock.handle, mirror: this.#lock.mirrorHandle },
      ...{ step: copies ? info.path : '', after: save?.handle },
      expired: expired.map(stepOutline),
      needed: pathsOf(needed),
      rankings: (this.#hasMirror ? this.#ledger.rankingsOf({ expired, needed }) : []).map(
        ({ best, runnersUp }) => ({ best: pathsOf(best), runnersUp: pathsOf(runnersUp) }),
      ),
      lateMetrics: scored.map((step) => ({
        path: step.path,
        count: Object.keys(recordOf(step).lateMetrics ?? {}).length,
      })),
    };
    const context = `Cannot ${copies ? 'mirror' : 'prune after saving'} ${info.path}`;
    const job = {
      ...{ info, copies, scored, expired, needed },
      operation: new Operation({ context }, (addon) => addon.run.retain(request)),
    };
    this.#jobs.add(job);
    job.operation.whenDone((outcome) => {
      this.#jobs.delete(job);
      // Its save and all earlier ones have ended too, and the ledger must know that first.
      for (const pending of [...this.#pending.values()]) pending.update();
      this.#conclude(job, outcome);
    });
    return job.operation;
  }

  #conclude(job: Job, outcome: Outcome<RetentionResult>): void {
    const { info, expired } = job;
    if (outcome.error) {
      if (job.copies) this.#failMirroring(info, outcome.error);
      else this.#failPruning(expired, outcome.error);
      return;
    }
    const { skipped, removed, setAside, missing, damage, lateMetrics, pruneFailure } =
      outcome.result;
    this.warnOfSetAside(setAside);
    if (pruneFailure)
      this.#failPruning(
        expired,
        errorFromFailure(pruneFailure, `Cannot prune after saving ${info.path}`),
      );
    if (skipped && this.#ledger.get(info.step) === info) this.#skipped.add(info);
    // With a mirror that is behind, the job has gone by the pruning of a later step.
    const jobs = [job, ...(this.#hasMirror ? this.#jobs : [])];
    const among = (list: keyof Pruning | 'scored', paths: readonly string[]): StepInfo[] => {
      const wanted = new Set(paths);
      return paths.length === 0
        ? []
        : jobs.flatMap((one) => one[list].filter(({ path }) => wanted.delete(path)));
    };
    for (const { path, texts } of lateMetrics)
      for (const step of among('scored', [path])) this.#ledger.addMetrics(step, texts);
    const gone = among('expired', removed);
    this.#giveUp(gone);
    this.#ledger.forget(gone);
    if (removed.length > 0) events.prune.publish({ paths: removed });
    this.#forget(among('needed', missing)); // Removed by hand, perhaps.
    for (const { message } of damage) {
      const advice =
        'Earlier steps may share the damage, so none was pruned. The next save to begin writes that data anew';
      warn('CORRUPT', `Step ${info.step} has damaged data: ${message}. ${advice}`);
    }
  }

  #failPruning(expired: readonly StepInfo[], error: CheckpointError): void {
    this.failures.push(error);
    this.#lookingForMissing = Promise.all([this.#lookingForMissing, this.#forgetMissing(expired)]);
  }

  /** The step is safe on the disk, so this is no reason to stop the training. */
  #failMirroring(info: StepInfo, error: CheckpointError): void {
    if (this.#ledger.get(info.step) !== info) return;
    if (error.code === 'CORRUPT') {
      // Trying again would not mend it, and no sound step must be pruned for its sake.
      Object.assign(info, { damage: error.message });
      this.#ledger.reset(this.#ledger.all());
      warnOf(error);
      return;
    }
    this.#unmirrored.set(info, error);
    const advice = 'The step stays on the disk, and is tried again with the next save';
    warn(error.code, `${error.message}. ${advice}`);
    if (error.code === 'NOT_FOUND')
      this.#lookingForMissing = Promise.all([this.#lookingForMissing, this.#forgetMissing([info])]);
  }

  #forget(steps: readonly StepInfo[]): void {
    const gone = steps.filter(
      (info) => this.#ledger.get(info.step) === info && !this.#pending.has(info),
    );
    this.#giveUp(gone);
    this.#ledger.remove(gone);
  }
}
