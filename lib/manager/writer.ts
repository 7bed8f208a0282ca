import { CallSite, warn } from '../base/diagnostics.js';
import { CheckpointError, withProblems } from '../base/error.js';
import { CommitFuture } from '../checkpoint/commit-future.js';
import type { RunningSave } from '../checkpoint/running-save.js';
import { type SaveCall, startSave } from '../checkpoint/save.js';
import type { Operation } from '../engine/operation.js';
import type { Saved } from '../engine/records.js';
import type { Pruning } from '../run/ledger.js';
import type { Ranking } from '../run/metrics.js';
import { type Branch, encodeStepNotes, parseStepNotes } from '../run/notes.js';
import { Policy } from '../run/policies.js';
import type { Role } from '../run/role.js';
import type { Reading, RemovalPlan, Run } from '../run/run.js';
import { type MovedAside, RunLock } from '../run/run-lock.js';
import { divergedLeaves, isSound, recordOf, type StepInfo, setRecord } from '../run/step-info.js';
import { flatten } from '../tree/flatten.js';
import { type ManagerOptions, type StepOptions, saveDefaultsOf } from './options.js';
import { Preemption } from './preemption.js';
import { Retention } from './retention.js';
import { RunLayout } from './run-layout.js';
import { SaveRuleCheck } from './save-rule-check.js';

/** A Writer is one process's writing of a run: it decides on saves, starts them, and follows them. */
export class Writer {
  readonly retention: Retention;
  readonly #run: Run;
  readonly #role: Role;
  readonly #lock: RunLock;
  readonly #options: ManagerOptions;
  readonly #layout: RunLayout;
  readonly #preemption: Preemption;
  /** The check of `saveWhen`. A follower has none, since the primary asks the rules. */
  readonly #ruleCheck: SaveRuleCheck | undefined;
  readonly #maxPending: number;
  /** The saves of the run's pending steps, oldest first. */
  readonly #saves = new Map<StepInfo, Operation<Saved>>();
  /** Failed saves that `throwFailure` has yet to look at. It skips those that were awaited. */
  readonly #failed: RunningSave[] = [];
  #branch: Branch | undefined;
  /** The run's id, so that the fingerprints of all its writers can be compared. */
  #fingerprintSeed = '';
  #lastSave = { at: performance.now(), blockedMs: 0, step: -1 };
  /** The step whose state the caller has been given. */
  #restoredStep: number | undefined;
  /** The newest step, if `maybeSave` saved it: only such a one may be replaced. */
  #optionalStep: number | undefined;
  /** The step that was saved after a preemption. */
  #finalStep: number | undefined;
  /** The leaves that had diverged in the newest step, and so have been warned of. */
  #diverged = new Set<string>();
  /** The call that is changing the directory, and so rules out a save. */
  #changing: string | undefined;

  /** Takes the locks and reads the run. The primary sweeps it before the others read it. */
  static async open(
    run: Run,
    role: Role,
    options: ManagerOptions,
    rankings: readonly Ranking[],
  ): Promise<Writer> {
    let writer: Writer | undefined;
    try {
      await role.together('CheckpointManager.open()', async () => {
        const lock = await RunLock.take(run, { isFollower: !role.leads });
        writer = new Writer(run, role, lock, options, rankings);
        if (role.leads) await writer.#adopt(await run.look());
      });
      const opened = writer as Writer;
      await role.together('CheckpointManager.open()', async () => {
        if (!role.leads) await opened.#adopt(await run.look());
      });
      const { run: id } = opened.#branch as Branch;
      opened.#fingerprintSeed = await role.broadcast('CheckpointManager.open()', id);
      opened.#lastSave.at = performance.now();
      return opened;
    } catch (error) {
      if (writer) await writer.#release();
      throw error;
    }
  }

  private constructor(
    run: Run,
    role: Role,
    lock: RunLock,
    options: ManagerOptions,
    rankings: readonly Ranking[],
  ) {
    const { saveWhen, mainItem, maxPending = 2 } = options;
    this.#run = run;
    this.#role = role;
    this.#lock = lock;
    this.#options = options;
    this.#maxPending = maxPending;
    this.#layout = new RunLayout(mainItem, rankings);
    this.retention = new Retention(run, this.#saves, lock, role.leads);
    if (saveWhen && role.leads) this.#ruleCheck = new SaveRuleCheck(run.path, saveWhen);
    const policies = (saveWhen ?? []).filter((rule) => rule instanceof Policy);
    this.#preemption = new Preemption(policies.flatMap(({ signals }) => signals ?? []));
    run.catchUp = () => {
      for (const save of this.#saves.values()) save.update();
      this.retention.catchUp();
    };
  }

  get shouldStop(): boolean {
    // Not if the step failed or was aborted.
    return this.#finalStep !== undefined && (this.#run.latest()?.step ?? -1) >= this.#finalStep;
  }

  noteRestored(step: number): void {
    this.#restoredStep = step;
  }

  save(step: number, state: unknown, options: StepOptions): CommitFuture {
    return this.#reportingFailures(() => this.#save(step, state, options));
  }

  maybeSave(step: number, state: unknown, options: StepOptions): CommitFuture | undefined {
    return this.#reportingFailures(() => {
      const { at, blockedMs: lastBlockedMs } = this.#lastSave;
      const { metrics = {}, final = false } = options;
      const newest = this.#run.ledger.newest?.step ?? -1;
      const isStopping = this.#finalStep !== undefined && newest >= this.#finalStep;
      const moment = { step, metrics, final, msSinceSave: performance.now() - at, lastBlockedMs };
      const decision = this.#role.decide(moment, !isStopping && this.#preemption.happened);
      if (!this.#isResumed(step)) this.#ruleCheck?.noteOffer(moment);
      if (decision === 'last') return this.#saveLast(step, state, options);
      // A loop may begin by offering the step that it has just resumed from.
      if (decision === 'skip' || this.#isResumed(step)) return undefined;
      const whenBusy = this.#saves.size >= this.#maxPending ? this.#options.whenBusy : 'wait';
      if (whenBusy === 'skip' && !final) return undefined;
      const commit = this.#save(step, state, options, whenBusy === 'replace');
      this.#optionalStep = step;
      return commit;
    });
  }

  /** Takes part in a `maybeSave` whose options are refused, so that no other process waits for this one. */
  decline(step: number, final: boolean, error: unknown): void {
    if (this.#role.isAlone) return;
    const moment = { step, metrics: {}, final, msSinceSave: 0, lastBlockedMs: 0 };
    if (this.#role.decide(moment, false) === 'skip' || this.#isResumed(step)) return;
    this.#role.asOneSave(() => {
      throw error;
    });
  }

  /** Waits for the saves, and reads the run anew. */
  reload(): Promise<void> {
    return this.#change('reload()', async () => this.#adopt(await this.#run.look({ anew: true })));
  }

  /** The primary plans a removal and carries it out, while the others wait. Then all read the run. */
  remove(
    call: string,
    planFor: (run: Run) => RemovalPlan | Promise<RemovalPlan>,
  ): Promise<MovedAside[]> {
    const run = this.#run;
    const lead = async (): Promise<MovedAside[]> => {
      run.accept(await run.look());
      try {
        return await this.#lock.carryOut(await planFor(run));
      } finally {
        await this.#adopt(await run.look());
      }
    };
    return this.#change(call, async () => {
      await this.#role.together(call, async () => {});
      const moved = await this.#role.together(call, async () => {
        const result = this.#role.leads ? await lead() : [];
        if (call !== 'delete()') this.#noteRewound();
        return result;
      });
      if (!this.#role.leads) await this.#adopt(await run.look());
      this.retention.warnOfSetAside(moved.filter(({ entry }) => !entry));
      return moved.filter(({ entry }) => entry);
    });
  }

  /** Whether a step is the one that this writer has saved last, and so needs no check. */
  hasJustSaved({ step }: StepInfo): boolean {
    return step === this.#lastSave.step;
  }

  /** Waits until all saves have ended, however they end. Without a mirror, it waits for the pruning too. */
  async settleSaves(): Promise<void> {
    do {
      await Promise.all([...this.#saves.values()].map((save) => save.ended()));
      if (!this.#run.mirrorPath) await this.retention.settle();
    } while (this.#saves.size > 0);
  }

  /** Waits until all saves, copies and pruning have ended. Throws a failure that nobody has heard of. */
  async wait(): Promise<void> {
    await this.#settle();
    try {
      if (this.#changing === undefined) await this.retention.finish();
    } finally {
      this.#throwFailure();
    }
  }

  async close(): Promise<void> {
    this.#ruleCheck?.stopWatchingExit();
    await this.wait().finally(() => {
      if (this.#lastSave.blockedMs > 0) this.retention.warnOfDoubts();
      return this.#release();
    });
    this.#ruleCheck?.conclude();
  }

  async #release(): Promise<void> {
    await this.#lock.release();
    this.#preemption.close();
  }

  /** Goes on from a reading, on a new branch. No save may be pending. */
  async #adopt(found: Reading): Promise<void> {
    const run = this.#run;
    const { leads } = this.#role;
    const moved = await this.#lock.setAside(leads ? found.abandoned : []);
    if (moved.length > 0) warnOfAbandoned(run.path, moved);
    this.retention.reset();
    run.accept(moved.length > 0 ? await run.look() : found);
    const steps = run.ledger.all().filter(isSound);
    this.#diverged = new Set(steps.at(-1)?.diverged?.leaves);
    this.#lock.setSteps();
    this.#branch = run.nextBranch();
    if (leads) await run.recordBranch(this.#lock, this.#branch);
    await this.#layout.follow(steps);
    if (leads) this.retention.resumeMirroring(run.reading);
  }

  #checkIsIdle(): void {
    if (this.#changing === undefined) return;
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      `The manager of ${this.#run.path} is busy with ${this.#changing}; await that first`,
    );
  }

  async #change<T>(call: string, change: () => Promise<T>): Promise<T> {
    this.#checkIsIdle();
    this.#changing = call;
    try {
      await this.#settle();
      return await change();
    } finally {
      this.#changing = undefined;
    }
  }

  async #settle(): Promise<void> {
    do {
      await this.settleSaves();
      await this.retention.settle();
    } while (this.#saves.size > 0);
  }

  #noteRewound(): void {
    this.#lastSave.step = -1;
    if (this.shouldStop) this.#finalStep = -1;
    this.#role.noteRewound();
  }

  #reportingFailures<T>(offer: () => T): T {
    this.#checkIsIdle();
    if (this.#role.isAlone) this.#throwFailure();
    const result = offer();
    if (!this.#role.isAlone) this.#throwFailure();
    return result;
  }

  /** Throws the oldest background failure that the caller has not heard of; those of saves first. */
  #throwFailure(): void {
    this.#run.catchUp();
    while (this.#failed.length > 0) {
      const error = this.#failed.shift()?.takeUnobservedError();
      if (error) throw error;
    }
    const failure = this.retention.failures.shift();
    if (failure) throw failure;
  }

  #save(step: number, given: unknown, options: StepOptions, mayReplace = false): CommitFuture {
    const site = new CallSite();
    return this.#role.asOneSave(() => {
      const at = performance.now();
      this.#checkIsNext(step);
      const state = typeof given === 'function' ? given() : given;
      if (mayReplace) this.#replaceQueued(state, options);
      this.#blockUntilPendingAtMost(this.#maxPending - 1);
      if (this.#role.isAlone) this.#throwFailure();
      const commit = this.#start(step, state, options, { calledAt: at, site });
      this.#ruleCheck?.noteSaved();
      this.#lastSave = { at, blockedMs: performance.now() - at, step };
      return commit;
    });
  }

  #start(
    step: number,
    state: unknown,
    given: StepOptions,
    origin: Pick<SaveCall, 'calledAt' | 'site'>,
  ): CommitFuture {
    const { metrics = {}, awaitMetrics, items, jsonItems, final: _, ...saveOptions } = given;
    const { ledger, pending } = this.#run;
    const name = this.#run.nameOf(step);
    const contents = this.#layout.arrange(name, state, { metrics, items, jsonItems });
    const { layout, trees, otherNodes, documents, handlers } = contents;
    const notes = { ...contents.notes, awaitMetrics, branch: this.#branch };
    const info = {
      step,
      ...this.#run.pathsOf(name),
      metrics: Object.freeze({ ...metrics }),
      time: new Date(),
      items: [...layout.items.keys()],
    };
    let pruning: Pruning;
    let save: RunningSave;
    ledger.add(setRecord(info, { layout, notes }));
    try {
      pruning = this.retention.plan();
      const expired = new Set(pruning.expired);
      const staying = ledger.newestThat((one) => one !== info && isSound(one) && !expired.has(one));
      const call = {
        path: info.path,
        ...origin,
        step: {
          ...{ run: this.#lock.handle, documents, handlers, time: info.time },
          incremental: this.#options.incremental ?? true,
          stayingStep: staying?.path ?? '',
          fingerprintSeed: this.#fingerprintSeed,
          moreNotes: encodeStepNotes(notes),
        },
        announcement: this.#role.announce(info, pruning),
        options: { ...saveDefaultsOf(this.#options), ...saveOptions },
      };
      save = startSave(call, trees, otherNodes);
    } catch (error) {
      ledger.remove([info]);
      throw error;
    }
    this.#layout.note(layout);
    const { operation } = save;
    this.#saves.set(info, operation);
    pending.add(info);
    operation.whenDone((outcome) => {
      // What has expired stays if an earlier step has failed, so those are heard first.
      for (const [earlier, its] of this.#saves) if (earlier.step < step) its.update();
      this.#saves.delete(info);
      pending.delete(info);
      if (outcome.error) {
        this.#failed.push(save);
        ledger.remove([info]);
      } else {
        this.#conclude(info, outcome.result);
      }
    });
    // A save whose signal was aborted beforehand has ended already, and nothing follows it.
    if (!operation.outcome) this.retention.follow(info, operation, pruning);
    return new CommitFuture(save);
  }

  #conclude(info: StepInfo, { stepNotes = '', announcement = '', inheritedDamage }: Saved): void {
    setRecord(info, { ...recordOf(info), notes: parseStepNotes(stepNotes) });
    this.#role.receive(announcement, info);
    if (inheritedDamage) {
      const message = `${inheritedDamage.message}. Step ${info.step} of ${this.#run.path} is whole; tensorkeep verify lists the steps that are affected`;
      warn('CORRUPT', message);
    }
    const leaves = divergedLeaves(recordOf(info)).filter(([leaf]) => !this.#diverged.has(leaf));
    this.#diverged = new Set(info.diverged?.leaves);
    if (leaves.length > 0 && this.#role.leads)
      warnOfDivergence(info, leaves, this.#run.ledger.keepsLastFinite);
  }

  /** After a preemption signal: blocks until this step is durable, unless that needs the event loop. */
  #saveLast(step: number, state: unknown, options: StepOptions): CommitFuture | undefined {
    // A save of this step that is under way counts only if it succeeds.
    if (step === this.#lastSave.step) this.#finishSavesIfPossible();
    const isSaved =
      step === this.#run.ledger.newest?.step &&
      (step === this.#lastSave.step || step === this.#restoredStep);
    const commit = isSaved ? undefined : this.#save(step, state, { ...options, snapshot: 'copy' });
    this.#finalStep = step;
    this.#finishSavesIfPossible();
    return commit;
  }

  #finishSavesIfPossible(): void {
    try {
      this.#blockUntilPendingAtMost(0);
    } catch {
      return; // The engine has refused the wait, and `shouldStop` is set once the event loop has run.
    }
    if (this.#role.isAlone) this.#throwFailure();
  }

  /** Throws if a save cannot end without this thread's event loop. */
  #blockUntilPendingAtMost(count: number): void {
    this.#run.catchUp();
    for (const oldest of this.#saves.values())
      if (this.#saves.size > count) oldest.blockUntil('done');
    this.#run.catchUp();
  }

  #isResumed(step: number): boolean {
    return (
      step === this.#run.ledger.newest?.step &&
      step === this.#restoredStep &&
      step !== this.#lastSave.step
    );
  }

  /** Gives up the newest save, which has not begun to write unless it is also the oldest. */
  #replaceQueued(state: unknown, options: StepOptions): void {
    const [queued, save] = [...this.#saves].at(-1) ?? [];
    if (!queued || !save || queued.step !== this.#optionalStep) return;
    if (this.#run.ledger.isValued(queued, options.metrics ?? {})) return;
    // A bad tree must not cost a good one.
    const { trees } = this.#layout.arrange('', state, options);
    const byName = Object.fromEntries(trees.map((item) => [item.name, item.state]));
    flatten(byName, 'Cannot save the step', { sharing: true });
    save.abort();
    save.blockUntil('done');
  }

  #checkIsNext(step: number): void {
    const { ledger, path } = this.#run;
    const newest = ledger.newest?.step ?? -1;
    if (step > newest) return;
    const exists = ledger.get(step) !== undefined;
    throw new CheckpointError(
      exists ? 'ALREADY_EXISTS' : 'INVALID_ARGUMENT',
      `Cannot save step ${step} of ${path}: ${exists ? 'it is saved already' : `step ${newest} is later`}. ` +
        `To go on from an earlier point, await manager.rewind(${step - 1}), which deletes the steps after it`,
    );
  }
}

function warnOfDivergence(info: StepInfo, leaves: [string, number][], isKept: boolean): void {
  const names = leaves.slice(0, 10).map(([leaf]) => leaf);
  if (leaves.length > names.length) names.push(`and ${leaves.length - names.length} more`);
  const fate = isKept ? ', and is not pruned while this lasts' : '';
  warn('TENSORKEEP_DIVERGED', `${info.path} has NaN or infinity in ${names.join(', ')}.`, {
    detail: `Step ${leaves[0][1]} had none there${fate}. To go back, call resume(state, { from: 'lastFinite' }).`,
  });
}

function warnOfAbandoned(run: string, moved: readonly MovedAside[]): void {
  const problems = moved.map(({ from, to }) => ({ file: from, message: `now at ${to}` }));
  warn(
    'TENSORKEEP_SET_ASIDE',
    withProblems(`${run} has gone on without these steps, which are set aside:`, problems),
  );
}
