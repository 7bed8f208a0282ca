// The hot swap: follows a run with two copies of its weights, and fills the one that is idle.

import { setTimeout as sleep } from 'node:timers/promises';
import { warn } from '../base/diagnostics.js';
import { CheckpointError, prefixed } from '../base/error.js';
import { groupBy } from '../base/group.js';
import { anInteger, checkOptions, oneOf } from '../base/options.js';
import { type Recycling, recycled } from '../checkpoint/restore.js';
import { engine } from '../engine/engine.js';
import type { Held } from '../engine/records.js';
import { notedRanking, rankSteps } from '../run/ranking.js';
import { isSameSave, type Which } from '../run/run.js';
import { finiteSteps, isSound, type StepInfo, stepExists } from '../run/step-info.js';
import { aCast, type Reshaping } from '../tree/reshape.js';
import type { StepRestoreOptions } from './options.js';
import { type Parts, prepareToRestore, restoreStep, stepRestoreRules } from './restore.js';
import { isInUse, Weights } from './weights.js';

/**
 * These are the options of {@link CheckpointManager.follow}. `select` leaves the rest of a step,
 * such as an optimizer's state, unread.
 */
export interface FollowOptions extends Reshaping, Pick<StepRestoreOptions, 'item'> {
  /**
   * The step to serve. `'best'` serves the best step, and `'lastFinite'` none in which a leaf has
   * diverged. By default `'latest'`.
   */
  readonly from?: Exclude<Which, number>;
  /** How often the run is looked at. By default 1,000. */
  readonly pollMs?: number;
  /** Ends the iteration, as closing the manager does. The weights stay usable. */
  readonly signal?: AbortSignal;
}

/** A swap that has waited this long for an idle copy gives a warning. */
const PATIENCE_MS = 30_000;
const IDLE_POLL_MS = 2;

/** A Copy is the memory of one set of weights. */
class Copy {
  readonly #buffers: SharedArrayBuffer[] = [];
  readonly #chunks: Held<'chunks'> = engine().checkpoint.trackChunks();
  #weights: Weights | undefined;

  get isIdle(): boolean {
    return !this.#weights || !isInUse(this.#weights);
  }

  get isEmpty(): boolean {
    return this.#buffers.length === 0;
  }

  async fill(step: number, restore: (options: object) => Promise<unknown>): Promise<Weights> {
    this.#weights = new Weights(step, await restore({ [recycled]: () => this.#recycle() }));
    return this.#weights;
  }

  close(): void {
    engine().release(this.#chunks);
  }

  /** Buffers are handed out in the order of the last time, so each leaf of an unchanged tree gets its own again. */
  #recycle(): Recycling {
    const isFresh = this.isEmpty;
    const used = this.#buffers;
    const spare = groupBy(used.splice(0).reverse(), ({ byteLength }) => byteLength);
    return {
      chunks: this.#chunks,
      isFresh,
      allocate(bytes) {
        used.push(spare.get(bytes)?.pop() ?? new SharedArrayBuffer(bytes));
        return used[used.length - 1];
      },
      // The garbage collector would free a buffer late, and only once it had run in every worker.
      freeUnused() {
        for (const buffer of [...spare.values()].flat())
          engine().view.discard(new DataView(buffer));
      },
    };
  }
}

/** A Follower has the state of one call of `follow`. */
class Follower {
  readonly #parts: () => Parts;
  readonly #options: FollowOptions;
  readonly #signal: AbortSignal;
  readonly #copies = [new Copy(), new Copy()];
  #given: StepInfo | undefined;
  /** The steps that could not be restored, and are not tried again. */
  readonly #refused = new Map<number, StepInfo>();
  #lastWarning = '';

  constructor(parts: () => Parts, options: FollowOptions, signal: AbortSignal) {
    this.#parts = parts;
    this.#options = options;
    this.#signal = signal;
  }

  /** The next weights, or nothing once the signal is aborted. */
  async next(): Promise<Weights | undefined> {
    const signal = this.#signal;
    while (!signal.aborted) {
      try {
        const weights = await this.#swap();
        if (weights) return weights;
      } catch (error) {
        if (signal.aborted) break;
        if (!this.#given) throw error;
        this.#warnOf(error, `Cannot follow ${this.#parts().run.path} for now. `);
      }
      await this.#pause(this.#options.pollMs ?? 1000);
    }
    return undefined;
  }

  close(): void {
    for (const copy of this.#copies) copy.close();
  }

  /** Gives nothing if no step is due. */
  async #swap(): Promise<Weights | undefined> {
    const { from: _from, pollMs: _pollMs, ...reshaping } = this.#options;
    let triedOnce: StepInfo | undefined;
    for (let info = await this.#due(); info; info = await this.#due()) {
      // One copy is enough for a caller that releases it before the next step comes.
      const idle = this.#copies.filter(({ isIdle }) => isIdle);
      const copy = idle.find(({ isEmpty }) => !isEmpty) ?? idle.at(0);
      if (!copy) {
        await this.#untilOneIsIdle(info.step);
        continue;
      }
      const { run, options } = this.#parts();
      try {
        const weights = await copy.fill(info.step, (recycling) =>
          restoreStep(info, {
            options: { ...reshaping, ...recycling, signal: this.#signal },
            mainItem: options.mainItem,
            demands: 'item',
          }),
        );
        run.noteGiven(info);
        [this.#given, this.#lastWarning] = [info, ''];
        return weights;
      } catch (error) {
        const { code } = error as CheckpointError;
        if (code === 'IO' || code === 'TIMEOUT' || code === 'ABORTED') throw error;
        // A step that is gone was pruned for a newer one, or its run is away for a while. One that
        // is there may have come back in mid-read, which looks like damage, and so gets a second try.
        if (code === 'NOT_FOUND' || code === 'CORRUPT') {
          if (!(await stepExists(info))) return undefined;
          if (!isSame(info, triedOnce)) {
            triedOnce = info;
            continue;
          }
        }
        if (!this.#given && code !== 'CORRUPT') throw error;
        this.#warnOf(error, `Step ${info.step} is not swapped in. `);
        this.#refused.set(info.step, info);
      }
    }
    return undefined;
  }

  /** Looks at the run, and gives the step to serve, unless that is being served. */
  async #due(): Promise<StepInfo | undefined> {
    this.#signal.throwIfAborted();
    const parts = this.#parts();
    const { run, writer } = parts;
    const { from } = this.#options;
    await (writer ? run.catchUp() : run.poll());
    for (const step of this.#refused.keys()) if (!run.ledger.get(step)) this.#refused.delete(step);
    if (from === 'best' && run.latest()) await prepareToRestore(parts, from);
    const isCandidate = (info: StepInfo): boolean => !isSame(info, this.#refused.get(info.step));
    const [info, given] = [this.#preferredThat(isCandidate), this.#given];
    if (!info || isSame(info, given)) return undefined;
    // A refused step must not bring back an earlier or worse one when the given one has been pruned.
    const isFallback = given && info !== this.#preferredThat(() => true);
    return isFallback && !this.#isPreferred(info, given) ? undefined : info;
  }

  /** The step that `from` names, among those that pass a test. */
  #preferredThat(passes: (info: StepInfo) => boolean): StepInfo | undefined {
    const { run, ranking } = this.#parts();
    const { from } = this.#options;
    if (from === 'best') return run.latest() && run.byRank(ranking).find(passes);
    if (from === 'lastFinite') return finiteSteps(run.steps).findLast(passes);
    return run.ledger.newestThat((info) => !run.pending.has(info) && passes(info));
  }

  #isPreferred(info: StepInfo, to: StepInfo): boolean {
    const { run, ranking } = this.#parts();
    const best = this.#options.from === 'best' && (ranking ?? notedRanking(run.steps));
    return best ? rankSteps([to, info], best)[0] === info : info.step > to.step;
  }

  async #untilOneIsIdle(step: number): Promise<void> {
    const message = `Step ${step} of ${this.#parts().run.path} waits to be swapped in, since both copies of the weights are held; call release() on the old ones, in every worker too`;
    const timer = setTimeout(() => warn('TIMEOUT', message), PATIENCE_MS);
    while (!this.#signal.aborted && !this.#copies.some(({ isIdle }) => isIdle))
      await this.#pause(IDLE_POLL_MS);
    clearTimeout(timer);
  }

  /** Warns of a failure, unless that repeats the last one. */
  #warnOf(error: unknown, prefix: string): void {
    if (!(error instanceof CheckpointError)) throw error;
    const { code, message, problems } = error;
    if (message !== this.#lastWarning) warn(code, prefixed(prefix, message), { problems });
    this.#lastWarning = message;
  }

  #pause(ms: number): Promise<void> {
    return sleep(ms, undefined, { signal: this.#signal }).catch(() => {});
  }
}

/** A step that another program is still writing looks damaged, and counts as new once it is whole. */
const isSame = (a: StepInfo, b: StepInfo | undefined): boolean =>
  a.step === b?.step && isSameSave(a, b) && isSound(a) === isSound(b);

/** The work of `CheckpointManager.follow`. */
export async function* follow(
  parts: () => Parts,
  closing: AbortSignal,
  options: FollowOptions,
): AsyncGenerator<Weights, void> {
  const { select, rename, saturate, item, signal } = stepRestoreRules;
  checkOptions('manager.follow()', options, {
    ...{ select, rename, cast: aCast, saturate, item, signal },
    from: oneOf('latest', 'best', 'lastFinite'),
    pollMs: anInteger(1, 2 ** 31 - 1),
  });
  const ending = AbortSignal.any([closing, ...(options.signal ? [options.signal] : [])]);
  const follower = new Follower(parts, { ...options }, ending);
  try {
    for (let weights = await follower.next(); weights; weights = await follower.next())
      yield weights;
  } finally {
    follower.close();
  }
}
