import { setTimeout as sleep } from 'node:timers/promises';
import { traced } from '../base/diagnostics.js';
import { CheckpointError } from '../base/error.js';
import {
  anInteger,
  aSignal,
  checkArgument,
  checkOptions,
  isIntegerIn,
  oneOf,
} from '../base/options.js';
import type { CommitFuture } from '../checkpoint/commit-future.js';
import type { Restored } from '../checkpoint/restore.js';
import { runOperation } from '../engine/operation.js';
import { resolveAlias } from '../run/find-run.js';
import { stemOf } from '../run/layout.js';
import { Ledger } from '../run/ledger.js';
import { encodeMetrics, isSameRanking, type Metrics, type Ranking } from '../run/metrics.js';
import { everyNSteps, Policy } from '../run/policies.js';
import { notedRankings } from '../run/ranking.js';
import { alone, type Role } from '../run/role.js';
import { Run, type Which } from '../run/run.js';
import { finiteSteps, hasMetric, isSound, type StepInfo, stepExists } from '../run/step-info.js';
import { type Location, resolveLocation } from '../storage/location.js';
import { type FollowOptions, follow } from './follow.js';
import {
  checkManagerOptions,
  checkMetrics,
  checkStep,
  type ManagerOptions,
  mirrorOf,
  type ResumeOptions,
  type StepOptions,
  type StepRestoreOptions,
  someItems,
} from './options.js';
import {
  type Parts,
  prepareToRestore,
  restoreChosen,
  stepRestoreRules,
  verifyPlan,
  warnOfFallback,
} from './restore.js';
import { type Resumed, resume } from './resume.js';
import type { Weights } from './weights.js';
import { Writer } from './writer.js';

/** The work of `CheckpointManager.addMetrics`. It needs no lock, since it only adds a file to the step. */
export async function addMetrics(
  { run, writer }: Parts,
  step: number,
  metrics: Metrics,
): Promise<void> {
  if (writer) {
    await writer.settleSaves();
    // A copy that is under way would miss the new file.
    await writer.retention.mirrored(run.info(step)).catch(() => {});
    await run.readMetrics([run.info(step)]);
  } else {
    await run.poll();
    await run.refresh([run.info(step)]);
  }
  const info = run.info(step);
  checkMetrics(metrics, notedRankings(info));
  const context = `Cannot add metrics to step ${step} of ${run.path}`;
  if (run.wasGivenAnother(info))
    throw new CheckpointError('MISMATCH', `${context}: it has been saved again since it was read`);
  for (const [name, value] of Object.entries(metrics)) {
    // Steps may have been pruned for the sake of that value.
    if (hasMetric(info, name) && !Object.is(info.metrics[name], value)) {
      const message = `${context}: it has ${JSON.stringify(name)} already; use another name`;
      throw new CheckpointError('ALREADY_EXISTS', message);
    }
  }
  const text = encodeMetrics(metrics);
  let file = '';
  for (const path of [info.path, info.mirrorPath]) {
    if (path === undefined || !(await stepExists({ path }))) continue;
    file = (await runOperation({ context }, (addon) => addon.run.addMetrics(path, text))) || file;
  }
  if (file === '') throw new CheckpointError('NOT_FOUND', `${context}: it has been removed`);
  run.ledger.addMetrics(info, { [file]: text });
}

/** These are the options of {@link CheckpointManager.watch}. */
export interface WatchOptions {
  /** Only steps after this one are given. By default, all that are saved from now on. */
  readonly after?: number;
  /** How often the run is looked at. By default 1,000. */
  readonly pollMs?: number;
  /** Ends the iteration, as closing the manager does. */
  readonly signal?: AbortSignal;
}

/**
 * Gives the steps that appear in a run from this call on. After a rewind, that includes those that are
 * saved again. `update` brings the run's ledger up to date.
 */
function watchSteps(
  run: Run,
  update: () => void | Promise<void>,
  closing: AbortSignal,
  options: WatchOptions,
): AsyncGenerator<number, void> {
  const latest = run.latest()?.step ?? -1;
  let rewindsSeen = run.rewinds.length;
  return (async function* () {
    checkOptions('manager.watch()', options, {
      after: anInteger(-1),
      pollMs: anInteger(1, 2 ** 31 - 1),
      signal: aSignal,
    });
    const signal = AbortSignal.any([closing, ...(options.signal ? [options.signal] : [])]);
    const { after = -1, pollMs = 1000 } = options;
    let last = options.after ?? latest;
    while (!signal.aborted) {
      // The run is read again before each step, since a slow evaluator can fall behind the pruning.
      await update();
      last = Math.max(after, Math.min(last, ...run.rewinds.slice(rewindsSeen)));
      rewindsSeen = run.rewinds.length;
      const next = run.ledger.firstAfter(last, (info) => isSound(info) && !run.pending.has(info));
      if (signal.aborted) return;
      if (next) {
        last = next.step;
        run.noteGiven(next);
        yield last;
      } else {
        await sleep(pollMs, undefined, { signal }).catch(() => {});
      }
    }
  })();
}

/** The rankings of the options, each once. The first says which step is best. */
function rankingsOf({ best, keep = [], saveWhen = [] }: ManagerOptions): Ranking[] {
  const policies = [...keep, ...saveWhen].filter((rule) => rule instanceof Policy);
  return [best, ...policies.map(({ ranking }) => ranking)]
    .filter((ranking) => ranking !== undefined)
    .filter((ranking, i, all) => all.findIndex((other) => isSameRanking(other, ranking)) === i);
}

/**
 * A CheckpointManager holds the checkpoints of one training run, each in a directory named for its
 * step. A failure in the background that nobody has awaited is thrown once, by the next `save`,
 * `maybeSave`, `wait` or `close`.
 *
 * @example
 * const manager = await CheckpointManager.open('run', {
 *   saveWhen: [everyNSteps(100)],
 *   keep: [latestN(2)],
 * });
 * let { step = 0, state } = await manager.resume({ weights: new Float32Array(1000) });
 * while (step < 500) {
 *   state.weights[step] += 1;
 *   manager.maybeSave(++step, state);
 * }
 * await manager.close();
 * manager.steps; // => [400, 500]
 */
export class CheckpointManager implements AsyncDisposable {
  readonly #run: Run;
  readonly #role: Role;
  /** A read-only manager has none. */
  readonly #writer: Writer | undefined;
  readonly #options: ManagerOptions;
  readonly #rankings: readonly Ranking[];
  readonly #closing = new AbortController();
  #closed: Promise<void> | undefined;

  /**
   * Opens a run. Unless the manager is `readOnly`, it creates the directory if need be, and locks
   * it until `close`.
   *
   * @throws `ALREADY_EXISTS` The run has a writer.
   * @throws `NOT_FOUND` The manager is `readOnly`, the directory is not there, and `waitForRun` is
   *   not set.
   * @throws `INVALID_ARGUMENT` A policy is in the wrong list, such as `latestN` in `saveWhen`.
   * @throws `MISMATCH` The run and its mirror [have each gone on without the
   *   other](docs/recovery.md#stale-disks).
   */
  static open(location: Location, given: ManagerOptions = {}): Promise<CheckpointManager> {
    return traced(async () => {
      const path = resolveLocation(location);
      checkManagerOptions(given);
      const options = { ...given };
      const { saveWhen = [everyNSteps(1)], keep, readOnly, base } = options;
      const run = new Run(path, {
        stem: stemOf(options.stepPrefix),
        digits: options.stepDigits,
        mirrorPath: mirrorOf(path, options),
        mayBeMissing: options.waitForRun,
        ledger: readOnly ? undefined : new Ledger(saveWhen, keep, options.keepLastFinite),
      });
      const role = options.cluster?.roleIn(run.ledger) ?? alone(run.ledger);
      try {
        // A base that is missing is for the first save to judge.
        if (base !== undefined)
          options.base =
            (await resolveAlias(resolveLocation(base)).catch((error) =>
              error.code === 'NOT_FOUND' ? undefined : Promise.reject(error),
            )) ?? base;
        if (!readOnly) {
          const writer = await Writer.open(run, role, options, rankingsOf(options));
          return new CheckpointManager(run, role, writer, options);
        }
        await role.together('CheckpointManager.open()', async () => run.accept(await run.look()));
        return new CheckpointManager(run, role, undefined, options);
      } catch (error) {
        await role.close();
        throw error;
      }
    });
  }

  private constructor(run: Run, role: Role, writer: Writer | undefined, options: ManagerOptions) {
    if (!(run instanceof Run)) {
      throw new CheckpointError(
        'INVALID_ARGUMENT',
        'A CheckpointManager is not made with new; use await CheckpointManager.open(path, options)',
      );
    }
    this.#run = run;
    this.#role = role;
    this.#writer = writer;
    this.#options = options;
    this.#rankings = rankingsOf(options);
  }

  /** The run's absolute path. */
  get path(): string {
    return this.#run.path;
  }

  /**
   * The durable steps in order, damaged ones included. The list is current even in a loop that
   * never yields.
   */
  get steps(): number[] {
    return this.#run.steps.map(({ step }) => step);
  }

  /** The last of `steps`, or `undefined` if there is none. */
  get latestStep(): number | undefined {
    return this.#run.latest()?.step;
  }

  /**
   * The best of the steps that have a finite value of the metric; of equals, the earliest. Reading
   * it throws `INVALID_ARGUMENT` if neither the option `best` nor its default names a metric.
   */
  get bestStep(): number | undefined {
    return this.#run.byRank(this.#rankings.at(0))[0]?.step;
  }

  /** The newest step in which no leaf has stopped being finite. */
  get lastFiniteStep(): number | undefined {
    return finiteSteps(this.#run.steps).at(-1)?.step;
  }

  /** Whether a preemption signal has come and the step after it is durable. */
  get shouldStop(): boolean {
    return this.#writer?.shouldStop ?? false;
  }

  /**
   * Describes a step.
   *
   * @throws `NOT_FOUND` The run has no such step.
   */
  info(step: number): StepInfo {
    checkArgument('The step', step, anInteger(0));
    return this.#run.info(step);
  }

  /**
   * Gives the metrics of a step.
   *
   * @throws `NOT_FOUND` The run has no such step.
   */
  metrics(step: number): StepInfo['metrics'] {
    return this.info(step).metrics;
  }

  /**
   * Adds [metrics to a saved step](docs/manager.md#metrics-after-the-save), for `bestN` and
   * `bestStep` to count. A read-only manager may do so too, beside the run's writer.
   *
   * @throws `NOT_FOUND` The run has no such step.
   * @throws `ALREADY_EXISTS` The step has another value for one of the metrics.
   * @throws `MISMATCH` The step has been saved again since `watch` or `restore` gave it.
   */
  addMetrics(step: number, metrics: Metrics): Promise<void> {
    return traced(async () => {
      checkArgument('The step', step, anInteger(0));
      await addMetrics(this.#parts, step, metrics);
    });
  }

  /**
   * Saves a step, whatever `saveWhen` says. `state` is a tree, or a function that gives one.
   * Writing fails as in the function {@link save}.
   *
   * @throws `ALREADY_EXISTS` The step is saved already. [Free its
   *   name](docs/recovery.md#freeing-a-name) first.
   * @throws `INVALID_ARGUMENT` The run has a later step, the manager is read-only or closed, the
   *   step has neither a state nor items, or a metric that [ranks steps](docs/manager.md#ranking) is
   *   not a number.
   */
  save(step: number, state: unknown, options: StepOptions = {}): CommitFuture {
    this.#role.asOneSave(() => checkStep('manager.save()', step, options, this.#rankings));
    return this.#writable().save(step, state, options);
  }

  /**
   * Saves a step if a rule of `saveWhen` says so, and otherwise returns `undefined`. If `state` is
   * a function, it is called only for a step that is saved. It fails as
   * {@link CheckpointManager.save} does.
   */
  maybeSave(step: number, state: unknown, options: StepOptions = {}): CommitFuture | undefined {
    try {
      checkStep('manager.maybeSave()', step, options, this.#rankings);
    } catch (error) {
      if (isIntegerIn(step, 0)) this.#parts.writer?.decline(step, options?.final === true, error);
      throw error;
    }
    return this.#writable().maybeSave(step, state, options);
  }

  /**
   * Restores a step's state, or one of its items, once this manager's saves have ended. By default
   * it takes the latest step. Reading fails as in the function {@link restore}.
   *
   * @throws `NOT_FOUND` The run has no such step, or the step has no such item.
   */
  restore<T>(
    which: Which | undefined,
    options: StepRestoreOptions & { readonly into: T },
  ): Promise<T>;
  restore<T>(
    which: Which | undefined,
    options: StepRestoreOptions & { readonly like: T },
  ): Promise<Restored<T>>;
  restore<T = unknown>(which?: Which, options?: StepRestoreOptions): Promise<T>;
  restore(which: Which = 'latest', options: StepRestoreOptions = {}): Promise<unknown> {
    return traced(async () => {
      checkArgument('The step', which, [
        "a step, 'latest', 'best' or 'lastFinite'",
        (value) =>
          isIntegerIn(value, 0) || ['latest', 'best', 'lastFinite'].includes(value as string),
      ]);
      await this.#closed?.catch(() => {});
      checkOptions('manager.restore()', options, stepRestoreRules);
      await prepareToRestore(this.#parts, which);
      const demands = options.fallback ? 'files' : 'item';
      const restored = await restoreChosen(this.#parts, which, options, demands);
      warnOfFallback(restored);
      return restored.state;
    });
  }

  /**
   * Restores the latest step into the tensors of `initial`. Where nothing [looks like a
   * checkpoint](docs/recovery.md#what-counts-as-a-step), it gives `initial` and no step. A run that
   * cannot be read is an error, and never a fresh start.
   *
   * @throws `MISMATCH` `initial` does not fit the step, or the directory holds checkpoints that are
   *   not steps of this run.
   * @throws `CORRUPT` The latest step is damaged; or with `fallback`, all steps are.
   * @example
   * const manager = await CheckpointManager.open('run');
   * const initial = { weights: new Float32Array(4) };
   * await manager.save(7, initial, { items: { data: { position: 224 } } });
   *
   * const { step, items } = await manager.resume(initial, { items: { data: { position: 0 } } });
   * [step, items.data.position]; // => [7, 224]
   * await manager.close();
   */
  resume<T, Items extends object>(
    initial: T,
    options: ResumeOptions<Items> & { readonly items: Items },
  ): Promise<Resumed<T> & { items: Items }>;
  resume<T>(initial: T, options?: ResumeOptions): Promise<Resumed<T>>;
  resume<T>(initial: T, options: ResumeOptions = {}): Promise<Resumed<T>> {
    return traced(async () => {
      const { into: _into, like: _like, as: _as, mmap: _mmap, ...rules } = stepRestoreRules;
      const from = oneOf('latest', 'lastFinite');
      checkArgument('The initial state', initial, [
        'a tree',
        (value) => typeof value !== 'function' && !(value instanceof Promise),
      ]);
      checkOptions('manager.resume()', options, { from, items: someItems('templates'), ...rules });
      await this.#closed?.catch(() => {});
      return resume(this.#parts, initial, options);
    });
  }

  /**
   * [Deletes one step](docs/recovery.md#freeing-a-name), whatever `keep` says. Anything else that
   * has its name is set aside.
   *
   * @throws `NOT_FOUND` The run has no such step.
   */
  async delete(step: number): Promise<void> {
    checkArgument('The step', step, anInteger(0));
    await this.#remove(
      'delete()',
      (other) => other === step,
      () => this.#run.info(step),
    );
  }

  /**
   * Deletes every step after `step`, newest first, so that the run can go on from there. Anything else
   * that has the name of such a step is set aside.
   */
  async rewind(step: number): Promise<void> {
    checkArgument('The step', step, anInteger(-1));
    await this.#remove('rewind()', (other) => other > step);
  }

  /** Reads the directory again, to see what another process has done to it. */
  reload(): Promise<void> {
    return traced(async () => {
      if (this.#writer) await this.#writable().reload();
      else this.#run.accept(await this.#run.look({ anew: true }));
    });
  }

  /**
   * Gives each step that appears, for an evaluator beside the run's writer. After a rewind it gives
   * the steps that are saved again. In a run of n ≥ 200 steps, a step that another program adds may
   * show only after n/100 polls.
   */
  watch(options: WatchOptions = {}): AsyncGenerator<number, void> {
    const run = this.#run;
    const update = this.#writer ? () => run.catchUp() : () => run.poll();
    return watchSteps(run, update, this.#closing.signal, options);
  }

  /**
   * Gives the weights of the newest step, and then those of each newer step, for [a
   * server](docs/serve.md). It holds at most two copies, and fills a copy again only after all
   * holds on it have been released. While both copies are held, the next swap waits, with a warning
   * after 30 seconds. It then takes the newest step, and skips those in between. After a rewind, it
   * gives the step that is then the newest.
   *
   * Until it has given its first weights, it throws any error but that of a damaged step.
   * After that, a failure gives a warning and leaves the old weights in use. A step that is pruned
   * during its swap is passed over.
   *
   * A swap knows unchanged chunks by the [fingerprints](docs/manager.md#writing-only-what-changed)
   * that a step stores. It reads a step without them in full, and so does the first swap into each
   * copy. A tensor whose size has changed gets new memory, and the old is freed at once.
   */
  follow<T = unknown>(options: FollowOptions = {}): AsyncGenerator<Weights<T>, void> {
    return follow(() => this.#parts, this.#closing.signal, options) as AsyncGenerator<
      Weights<T>,
      void
    >;
  }

  /**
   * Resolves once a step is in the [mirror](docs/manager.md#a-disk-and-a-store) too, and rejects if
   * the present attempt to copy it fails.
   *
   * @throws `INVALID_ARGUMENT` This manager copies to no mirror.
   * @throws `ABORTED` The step was due for pruning before it was copied.
   */
  mirrored(step: number): Promise<void> {
    return traced(async () => {
      const writer = this.#writer;
      if (!writer || !this.#role.leads || !this.#run.mirrorPath) {
        throw new CheckpointError(
          'INVALID_ARGUMENT',
          `The manager of ${this.path} mirrors nothing; open it with { mirror }, not read-only, and in a cluster ask the primary`,
        );
      }
      await writer.retention.mirrored(this.info(step));
    });
  }

  /** Resolves once all saves, copies and pruning have ended. */
  wait(): Promise<void> {
    return traced(async () => this.#closed?.catch(() => {}) ?? this.#writer?.wait());
  }

  /**
   * Waits as `wait` does, and then unlocks the directory and stops catching signals.
   *
   * @throws `INVALID_ARGUMENT` Steps were offered, and [no rule could have saved
   *   one](docs/manager.md#rules-that-cannot-work).
   */
  close(): Promise<void> {
    if (this.#closed) return this.wait();
    this.#closing.abort();
    this.#closed = traced(async () => this.#writer?.close()).finally(() => this.#role.close());
    return this.#closed;
  }

  /** Closes the manager at the end of an `await using` block. */
  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  get #parts(): Parts {
    const writer = this.#closed ? undefined : this.#writer;
    return {
      ...{ run: this.#run, role: this.#role, writer },
      ...{ options: this.#options, ranking: this.#rankings.at(0) },
    };
  }

  #writable(): Writer {
    if (this.#writer && !this.#closed) return this.#writer;
    const problem = this.#closed ? 'is closed' : 'is read-only';
    throw new CheckpointError('INVALID_ARGUMENT', `The manager of ${this.path} ${problem}`);
  }

  /** Frees the names of some steps. `ifNone` is called if nothing has such a name. */
  #remove(call: string, goes: (step: number) => boolean, ifNone?: () => void): Promise<void> {
    return traced(async () => {
      const writer = this.#writable();
      await writer.remove(call, async (run) => {
        const plan = run.planRemoval(goes);
        if (plan.deleted.length + plan.setAside.length === 0) ifNone?.();
        const needed = plan.needed.filter((info) => !writer.hasJustSaved(info));
        await verifyPlan(run, { ...plan, needed });
        return plan;
      });
    });
  }
}
