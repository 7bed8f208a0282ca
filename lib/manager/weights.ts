// Weights are lent out by `follow`, and come back from any thread.

import { setTimeout as sleep } from 'node:timers/promises';
import type { Worker } from 'node:worker_threads';
import { CheckpointError, invalidArgument } from '../base/error.js';
import { checkArgument } from '../base/options.js';

const POLL_MS = 2;

/** A Hold is shared memory, so that it can be posted to a worker and released there. */
interface Hold {
  /** 1 until this hold is released. */
  readonly isHeld: Int32Array;
  /** The number of holds on the step's tensors. */
  readonly count: Int32Array;
}

const newCounter = (): Int32Array => new Int32Array(new SharedArrayBuffer(4));

/** The holds that were made for each worker, and may not have been released. */
const heldByWorkers = new WeakMap<Worker, Weights[]>();

function releaseAtExit(worker: Worker, weights: Weights): void {
  const earlier = heldByWorkers.get(worker);
  if (!earlier) worker.once('exit', () => heldByWorkers.get(worker)?.forEach(release));
  heldByWorkers.set(worker, [...(earlier ?? []).filter(isHeld), weights]);
  if (worker.threadId === -1) release(weights);
}

const isHeld = ({ token }: Weights): boolean => Atomics.load(token.isHeld, 0) === 1;

/** Whether any hold on the same tensors has yet to be released. */
export const isInUse = (weights: Weights): boolean => Atomics.load(weights.token.count, 0) > 0;

/**
 * Weights are one hold on the tensors of a step that `manager.follow` has given. The tensors stay as
 * they are until every hold on them has been released, and are then filled with a later step.
 */
export class Weights<T = unknown> implements Disposable {
  /** The step that the tensors hold. */
  readonly step: number;
  /** The step's tree. Its tensors are in shared memory. */
  readonly state: T;
  /** @internal */
  readonly token: Hold;

  /** @internal */
  constructor(step: number, state: T, count = newCounter()) {
    this.step = step;
    this.state = state;
    this.token = { isHeld: newCounter().fill(1), count };
    Atomics.add(count, 0, 1);
  }

  /**
   * Makes one more hold on the same tensors, for a request or to post to a worker. A hold that is made
   * for a `worker` is also released when that exits.
   */
  hold(worker?: Worker): Weights<T> {
    if (worker !== undefined)
      checkArgument('The worker', worker, ['a Worker', (value) => 'threadId' in Object(value)]);
    if (!isHeld(this)) {
      const message = `Cannot hold the weights of step ${this.step}: they have been released`;
      throw new CheckpointError('INVALID_ARGUMENT', message);
    }
    const weights = new Weights(this.step, this.state, this.token.count);
    if (worker) releaseAtExit(worker, weights);
    return weights;
  }

  /** Resolves once every hold on these tensors has been released, this one included. */
  async allReleased(): Promise<void> {
    while (isInUse(this)) await sleep(POLL_MS);
  }

  /** Releases this hold at the end of a `using` block. */
  [Symbol.dispose](): void {
    release(this);
  }
}

/**
 * Releases a hold on weights, in any thread. Do not use its tensors afterwards. A second call does
 * nothing, and neither does one with `undefined`, as before the first swap.
 *
 * @throws `INVALID_ARGUMENT` The argument did not come from {@link CheckpointManager.follow} or
 *   {@link Weights.hold}.
 * @example
 * const run = await CheckpointManager.open('run');
 * await run.save(1, { weights: new Float32Array(4) });
 *
 * let model;
 * for await (const next of run.follow()) {
 *   release(model);
 *   model = next;
 *   if (model.step === 1) break;
 * }
 * release(model);
 * await run.close();
 */
export function release(weights: Pick<Weights, 'step' | 'state'> | undefined): void {
  if (weights === undefined) return;
  const { token } = Object(weights) as Partial<Weights>;
  if (!(token?.isHeld instanceof Int32Array))
    throw invalidArgument('The argument of release()', 'weights from manager.follow()', weights);
  if (Atomics.exchange(token.isHeld, 0, 0) === 1) Atomics.sub(token.count, 0, 1);
}
