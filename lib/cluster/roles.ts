// The roles of a run's writer in a cluster, and how the processes agree on the steps to save.

import { CheckpointError } from '../base/error.js';
import type { Ledger } from '../run/ledger.js';
import { encodeMetrics, parseMetrics } from '../run/metrics.js';
import { alone, type Role } from '../run/role.js';
import type { StepInfo } from '../run/step-info.js';
import type { Link } from './link.js';
import {
  COUNTERS_PER_MANAGER,
  type Decision,
  HORIZON,
  MAX_MANAGERS,
  OFFERED,
  POLLS,
  type Reason,
} from './setup.js';

/** A Member is what a role needs of its process's Cluster. */
interface Member extends Pick<Role, 'together' | 'asOneSave'> {
  readonly isPrimary: boolean;
  readonly link: Link;
  readonly counters: BigInt64Array;
  followPrimary(call: string, answer: () => boolean): boolean;
}

const CONTEXT = 'Cannot agree on a step to save';

const offsetsInUse = new WeakMap<Member, Set<number>>();

/**
 * Lets one process make all save the same step, without a barrier at every step. In a poll, each
 * process's worker thread votes with the last step that its training loop has offered, and the step
 * after the highest vote is chosen: see worker/polls.ts.
 *
 * The loop writes its step and then reads the count of polls; the worker writes that count and then
 * reads the step. So either the vote includes a step, or the loop sees the poll at that step and
 * waits for the decision. No loop can pass the chosen step unaware.
 */
class Agreement {
  readonly #cluster: Member;
  readonly #run: number;
  /** Where this run's counters begin in shared memory. */
  readonly #offset: number;
  #pollsSeen = 0n;
  #decisions: Decision[] = [];

  /** Every process must have made its Agreement before any process calls `requestSave`. */
  constructor(cluster: Member) {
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

/** An Announcement has what only the primary decides. Each process may have passed metrics of its own. */
interface Announcement {
  readonly metrics: string;
  readonly time: number;
  /** The steps that are pruned next, provided that all of `needed` were saved. */
  readonly expired: readonly number[];
  readonly needed: readonly number[];
}

/** The processes must pass a barrier before the first decision. */
function member(cluster: Member, ledger: Ledger): Role {
  const agreement = new Agreement(cluster);
  return {
    ...alone(ledger),
    leads: cluster.isPrimary,
    isAlone: false,
    together: (call, work) => cluster.together(call, work),
    async broadcast(call, text) {
      const { link } = cluster;
      return (
        await link.ask(`Cannot finish ${call}`, 'broadcast', [link.nextRound()], [call, text])
      )[0];
    },
    asOneSave: (work) => cluster.asOneSave(work),
    decide(moment, isPreempted) {
      if (isPreempted) agreement.requestSave('preemption');
      else if (cluster.isPrimary && ledger.wantsSave(moment, 'time')) agreement.requestSave('time');
      const reasons = agreement.offer(moment.step);
      if (reasons.includes('preemption')) return 'last';
      const isWanted =
        reasons.length > 0 ||
        ledger.wantsSave(moment, 'step') ||
        (ledger.hasRuleBy('anything') &&
          cluster.followPrimary(`maybeSave(${moment.step})`, () =>
            ledger.wantsSave(moment, 'anything'),
          ));
      return isWanted ? 'save' : 'skip';
    },
    noteRewound: () => agreement.noteRewound(),
    close: () => agreement.close(),
  };
}

export function primary(cluster: Member, ledger: Ledger): Role {
  const numbers = (steps: readonly StepInfo[]): number[] => steps.map(({ step }) => step);
  return {
    ...member(cluster, ledger),
    announce: ({ metrics, time }, { expired, needed }) =>
      JSON.stringify({
        metrics: encodeMetrics(metrics),
        time: time.getTime(),
        expired: numbers(expired),
        needed: expired.length === 0 ? [] : numbers(needed),
      } satisfies Announcement),
  };
}

export function follower(cluster: Member, ledger: Ledger): Role {
  return {
    ...member(cluster, ledger),
    receive(text, info) {
      const { metrics, time, expired, needed }: Announcement = JSON.parse(text);
      Object.assign(info, { metrics: Object.freeze(parseMetrics(metrics)), time: new Date(time) });
      if (expired.length === 0 || !needed.every((step) => ledger.get(step))) return;
      const spared = ledger.spared(info.step);
      const due = expired.flatMap((step) => ledger.get(step) ?? []);
      ledger.forget(due.filter((step) => !spared.includes(step)));
    },
  };
}
