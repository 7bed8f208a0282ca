import { constants } from 'node:os';
import { isMainThread } from 'node:worker_threads';
import { CheckpointError } from '../base/error.js';
import { asOneSave } from '../cluster/cluster.js';
import { engine } from '../engine/engine.js';
import type { CommitFuture } from '../save/commit-future.js';
import { flatten } from '../tree/flatten.js';
import type { SaveDecider } from './decision.js';
import type { Ledger } from './ledger.js';
import { type ManagerOptions, type StepOptions, saveDefaultsOf } from './options.js';
import type { RunWriter } from './run-writer.js';
import { SaveRuleCheck } from './save-rule-check.js';
import type { StepDirectory } from './step-directory.js';
import { type StepInfo, setRecord } from './step-info.js';

/** Decides which of the steps that a loop offers are saved, and when the loop has to wait. */
export class Scheduler {
  /** The check of `saveWhen`. A follower has none, since the primary asks the rules. */
  readonly ruleCheck: SaveRuleCheck | undefined;
  readonly #options: ManagerOptions;
  readonly #directory: StepDirectory;
  readonly #ledger: Ledger;
  readonly #writer: RunWriter;
  readonly #decider: SaveDecider;
  readonly #preemption: Preemption;
  readonly #maxPending: number;
  #lastSave = { at: performance.now(), blockedMs: 0, step: -1 };
  /** The step whose state the caller has been given. */
  #restoredStep: number | undefined;
  /** The newest step, if `maybeSave` saved it: only such a one may be replaced. */
  #optionalStep: number | undefined;
  /** The step that was saved after a preemption. */
  #lastStep: number | undefined;

  constructor(
    options: ManagerOptions,
    directory: StepDirectory,
    ledger: Ledger,
    writer: RunWriter,
    decider: SaveDecider,
    signals: readonly NodeJS.Signals[],
  ) {
    this.#options = options;
    this.#directory = directory;
    this.#ledger = ledger;
    this.#writer = writer;
    this.#decider = decider;
    this.#preemption = new Preemption(signals);
    this.#maxPending = options.maxPending ?? 2;
    const { saveWhen, cluster } = options;
    if (saveWhen && cluster?.isPrimary !== false)
      this.ruleCheck = new SaveRuleCheck(directory.path, saveWhen);
  }

  get shouldStop(): boolean {
    if (this.#lastStep === undefined) return false;
    this.#writer.catchUp();
    // Not if it failed or was aborted.
    return (this.#ledger.newestExcept(this.#writer.pending)?.step ?? -1) >= this.#lastStep;
  }

  noteRestored(step: number): void {
    this.#restoredStep = step;
  }

  noteRewound(): void {
    this.#lastSave.step = -1;
    if (this.shouldStop) this.#lastStep = -1;
    this.#decider.noteRewound?.();
  }

  close(): void {
    this.#preemption.close();
  }

  maybeSave(step: number, state: unknown, options: StepOptions): CommitFuture | undefined {
    const { at, blockedMs: lastBlockedMs } = this.#lastSave;
    const { metrics = {}, final = false } = options;
    const msSinceSave = performance.now() - at;
    const isStopping =
      this.#lastStep !== undefined && (this.#ledger.newest?.step ?? -1) >= this.#lastStep;
    const moment = { step, metrics, final, msSinceSave, lastBlockedMs };
    const decision = this.#decider.decide(moment, !isStopping && this.#preemption.happened);
    if (!this.#isResumed(step)) this.ruleCheck?.noteOffer(moment);
    if (decision === 'last') return this.#saveLast(step, state, options);
    // A loop may begin by offering the step that it has just resumed from.
    if (decision === 'skip' || this.#isResumed(step)) return undefined;
    if (this.#writer.pending.length >= this.#maxPending) {
      if (this.#options.whenBusy === 'skip' && !final) return undefined;
      if (this.#options.whenBusy === 'replace') this.#replaceQueued(step, state, options);
    }
    const commit = this.save(step, state, options);
    this.#optionalStep = step;
    return commit;
  }

  /** For a `maybeSave` whose options are refused. In a cluster, the others must not wait for it. */
  declineStep(step: number, options: StepOptions, error: unknown): void {
    const { cluster } = this.#options;
    if (!cluster) return;
    const moment = { step, metrics: {}, final: options?.final === true };
    const decision = this.#decider.decide({ ...moment, msSinceSave: 0, lastBlockedMs: 0 }, false);
    if (decision !== 'skip' && !this.#isResumed(step)) cluster.beginSave().giveUp(error);
  }

  save(step: number, state: unknown, options: StepOptions): CommitFuture {
    return asOneSave(this.#options, () => this.#save(step, state, options));
  }

  #save(
    step: number,
    state: unknown,
    { metrics = {}, items, jsonItems, final: _, ...options }: StepOptions,
  ): CommitFuture {
    const at = performance.now();
    this.#checkIsNext(step);
    this.#blockUntilPendingAtMost(this.#maxPending - 1);

    const name = this.#directory.nameOf(step);
    const contents = this.#writer.layout.arrange(name, state, { metrics, items, jsonItems });
    const { layout, notes } = contents;
    const info = {
      step,
      ...this.#directory.pathsOf(name),
      metrics: Object.freeze({ ...metrics }),
      time: new Date(),
      items: [...layout.items.keys()],
    };
    setRecord(info, { layout, notes });
    const allOptions = { ...saveDefaultsOf(this.#options), ...options };
    const commit = this.#writer.save(info, contents, allOptions, at);
    this.ruleCheck?.noteSaved();
    this.#lastSave = { at, blockedMs: performance.now() - at, step };
    return commit;
  }

  /** After a preemption signal: blocks until this step is durable, unless that needs the event loop. */
  #saveLast(step: number, state: unknown, options: StepOptions): CommitFuture | undefined {
    // A save of this step that is under way counts only if it succeeds.
    if (step === this.#lastSave.step) this.#finishSavesIfPossible();
    const isSaved =
      step === this.#ledger.newest?.step &&
      (step === this.#lastSave.step || step === this.#restoredStep);
    const commit = isSaved ? undefined : this.save(step, state, { ...options, snapshot: 'copy' });
    this.#lastStep = step;
    this.#finishSavesIfPossible();
    return commit;
  }

  #finishSavesIfPossible(): void {
    try {
      this.#writer.blockUntilPendingAtMost(0);
    } catch {
      return; // The engine has refused the wait, and `shouldStop` is set once the event loop has run.
    }
    if (!this.#options.cluster) this.#writer.throwFailure();
  }

  #isResumed(step: number): boolean {
    return (
      step === this.#ledger.newest?.step &&
      step === this.#restoredStep &&
      step !== this.#lastSave.step
    );
  }

  #replaceQueued(step: number, state: unknown, options: StepOptions): void {
    const queued = this.#writer.pending.at(-1) as StepInfo;
    if (queued.step !== this.#optionalStep || step <= queued.step) return;
    if (this.#ledger.isValued(queued, options.metrics ?? {})) return;
    // A bad tree must not cost a good one.
    const { trees } = this.#writer.layout.arrange('', state, options);
    flatten(Object.fromEntries(trees), 'Cannot save the step', true);
    this.#writer.dropNewest();
  }

  #blockUntilPendingAtMost(count: number): void {
    this.#writer.blockUntilPendingAtMost(count);
    if (!this.#options.cluster) this.#writer.throwFailure();
  }

  #checkIsNext(step: number): void {
    const newest = this.#ledger.newest?.step ?? -1;
    if (step > newest) return;
    const exists = this.#ledger.get(step) !== undefined;
    throw new CheckpointError(
      exists ? 'ALREADY_EXISTS' : 'INVALID_ARGUMENT',
      `Cannot save step ${step} of ${this.#directory.path}: ${exists ? 'it is saved already' : `step ${newest} is later`}. ` +
        `To go on from an earlier point, await manager.rewind(${step - 1}), which deletes the steps after it`,
    );
  }
}

/** Notices signals also in a loop that never yields, and keeps them from ending the process. */
export class Preemption {
  readonly #watches: { name: NodeJS.Signals; handle: number; countAtStart: number }[];
  readonly #listener = (): void => {};

  constructor(signals: readonly NodeJS.Signals[]) {
    // A signal that this platform lacks never comes, so one list can serve all platforms.
    const known = signals.filter((name) => constants.signals[name] !== undefined);
    this.#watches = [...new Set(known)].map((name) => {
      // With a listener, Node installs its handler now and leaves it alone. Ours goes in front and
      // calls it, so that the program's own listeners still hear of the signal.
      if (isMainThread) process.on(name, this.#listener);
      const number = constants.signals[name];
      return {
        name,
        countAtStart: engine().signalCount(number),
        handle: engine().countSignal(number, isMainThread),
      };
    });
  }

  get happened(): boolean {
    return this.#watches.some(
      ({ name, countAtStart }) => engine().signalCount(constants.signals[name]) !== countAtStart,
    );
  }

  close(): void {
    for (const { name, handle } of this.#watches.splice(0)) {
      // First, since Node may remove our handler with its own, and another thread may still need ours.
      process.off(name, this.#listener);
      engine().release(handle);
    }
  }
}
