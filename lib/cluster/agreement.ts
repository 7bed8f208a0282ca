import { CheckpointError } from '../base/error.js';
import type { Cluster } from './cluster.js';
import { type Decision, MAX_MANAGERS, OFFERED, POLLS, type Reason, SLOT_LENGTH } from './setup.js';

const CONTEXT = 'Cannot agree on a step to save';

const slotsInUse = new WeakMap<Cluster, Set<number>>();

/**
 * Lets one process have all save the same step, without their meeting at every step. Each one's
 * worker thread votes with the last step that its loop has offered, and the step after the highest
 * is chosen: worker/polls.ts.
 *
 * The loop writes its step and then reads the count of polls; the worker writes that count and then
 * reads the step. So a loop gets past the step in its vote only by waiting for the decision.
 */
export class Agreement {
  readonly #cluster: Cluster;
  readonly #run: number;
  readonly #slot: number;
  #pollsSeen = 0n;
  #decisions: Decision[] = [];

  /** Every process must have made its own before any calls `wish`. */
  constructor(cluster: Cluster) {
    const used = slotsInUse.get(cluster) ?? new Set<number>();
    if (used.size === MAX_MANAGERS)
      throw new CheckpointError('LIMIT', `A cluster can have ${MAX_MANAGERS} open managers`);
    let slot = 0;
    while (used.has(slot)) slot += SLOT_LENGTH;
    this.#cluster = cluster;
    this.#slot = slot;
    this.#run = cluster.link.nextRound();
    cluster.link.askAndBlock(CONTEXT, 'openRun', [this.#run, slot]);
    slotsInUse.set(cluster, used.add(slot));
  }

  /** Blocks until a step is chosen, unless one is already. Call it before offering the step. */
  wish(reason: Reason): void {
    this.#catchUp();
    if (!this.#decisions.some((decision) => decision.reason === reason))
      this.#cluster.link.askAndBlock(CONTEXT, 'wish', [this.#run], [reason]);
  }

  /** Why all processes save this step, if they do. */
  offer(step: number): Reason[] {
    Atomics.store(this.#cluster.slots, this.#slot + OFFERED, BigInt(step));
    this.#catchUp();
    const due = this.#decisions.filter(({ from }) => from <= step);
    this.#decisions = this.#decisions.filter(({ from }) => from > step);
    return due.map(({ reason }) => reason);
  }

  /** Call it in every process, and have them meet before they go on. */
  noteRewound(): void {
    Atomics.store(this.#cluster.slots, this.#slot + OFFERED, -1n);
    this.#catchUp();
    this.#decisions = this.#decisions.map(({ reason }) => ({ reason, from: 0 }));
  }

  async close(): Promise<void> {
    await this.#cluster.link.ask(CONTEXT, 'closeRun', [this.#run]).catch(() => {});
    slotsInUse.get(this.#cluster)?.delete(this.#slot);
  }

  #catchUp(): void {
    const polls = Atomics.load(this.#cluster.slots, this.#slot + POLLS);
    if (polls === this.#pollsSeen) return;
    const texts = this.#cluster.link.askAndBlock(CONTEXT, 'decisions', [
      this.#run,
      Number(polls - this.#pollsSeen),
    ]);
    this.#decisions.push(...texts.map((text) => JSON.parse(text)));
    this.#pollsSeen = polls;
  }
}
