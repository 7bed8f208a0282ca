import { CheckpointError } from '../base/error.js';
import type { Cluster } from './cluster.js';
import {
  COUNTERS_PER_MANAGER,
  type Decision,
  HORIZON,
  MAX_MANAGERS,
  OFFERED,
  POLLS,
  type Reason,
} from './setup.js';

const CONTEXT = 'Cannot agree on a step to save';

const offsetsInUse = new WeakMap<Cluster, Set<number>>();

/**
 * Lets one process make all save the same step, without a barrier at every step. In a poll, each
 * process's worker thread votes with the last step that its training loop has offered, and the step
 * after the highest vote is chosen: see worker/polls.ts.
 *
 * The loop writes its step and then reads the count of polls; the worker writes that count and then
 * reads the step. So either the vote includes a step, or the loop sees the poll at that step and
 * waits for the decision. No loop can pass the chosen step unaware.
 */
export class Agreement {
  readonly #cluster: Cluster;
  readonly #run: number;
  /** Where this run's counters begin in shared memory. */
  readonly #offset: number;
  #pollsSeen = 0n;
  #decisions: Decision[] = [];

  /** Every process must have made its Agreement before any process calls `requestSave`. */
  constructor(cluster: Cluster) {
    const used = offsetsInUse.get(cluster) ?? new Set<number>();
    if (used.size === MAX_MANAGERS)
      throw new CheckpointError('LIMIT', `A cluster can have ${MAX_MANAGERS} open managers`);
    let offset = 0;
    while (used.has(offset)) offset += COUNTERS_PER_MANAGER;
    this.#cluster = cluster;
    this.#offset = offset;
    this.#run = cluster.link.nextRound();
    cluster.link.askAndBlock(CONTEXT, 'openRun', [this.#run, offset]);
    offsetsInUse.set(cluster, used.add(offset));
  }

  /** Blocks until a step has been chosen for this reason. Call it before `offer`. */
  requestSave(reason: Reason): void {
    this.#catchUp();
    if (!this.#decisions.some((decision) => decision.reason === reason))
      this.#cluster.link.askAndBlock(CONTEXT, 'requestSave', [this.#run], [reason]);
  }

  /** Gives the reasons for which all processes save this step; none if they do not. Throws if the primary is gone. */
  offer(step: number): Reason[] {
    Atomics.store(this.#cluster.counters, this.#offset + OFFERED, BigInt(step));
    if (step > Atomics.load(this.#cluster.counters, this.#offset + HORIZON))
      this.#cluster.link.askAndBlock(CONTEXT, 'checkPrimary', [step]);
    this.#catchUp();
    const due = this.#decisions.filter(({ from }) => from <= step);
    this.#decisions = this.#decisions.filter(({ from }) => from > step);
    return due.map(({ reason }) => reason);
  }

  /** Call it in every process after a rewind, and then pass a barrier before the next `offer`. */
  noteRewound(): void {
    Atomics.store(this.#cluster.counters, this.#offset + OFFERED, -1n);
    this.#catchUp();
    this.#decisions = this.#decisions.map(({ reason }) => ({ reason, from: 0 }));
  }

  async close(): Promise<void> {
    await this.#cluster.link.ask(CONTEXT, 'closeRun', [this.#run]).catch(() => {});
    offsetsInUse.get(this.#cluster)?.delete(this.#offset);
  }

  /** Blocks for the decisions of all polls that this process has voted in. */
  #catchUp(): void {
    const polls = Atomics.load(this.#cluster.counters, this.#offset + POLLS);
    if (polls === this.#pollsSeen) return;
    const texts = this.#cluster.link.askAndBlock(CONTEXT, 'decisions', [
      this.#run,
      Number(polls - this.#pollsSeen),
    ]);
    this.#decisions.push(...texts.map((text) => JSON.parse(text)));
    this.#pollsSeen = polls;
  }
}
