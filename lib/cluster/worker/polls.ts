import { failureOf } from '../../engine/service.js';
import { type Decision, OFFERED, POLLS, type Reason } from '../setup.js';
import type { Board } from './board.js';
import type { Fault, Notice, Wish } from './notice.js';

type Poll = NonNullable<Notice['poll']>;

const MAX_CLOSED_RUNS = 64;

const lastStepIn = (notice: Notice | undefined, run: number): number =>
  notice?.closedRuns?.find(([number]) => number === run)?.[1] ?? -1;

interface Run {
  readonly slot: number;
  /** One for each poll that has ended and that the loop has not taken. */
  readonly outcomes: (Decision | Fault)[];
}

/**
 * Chooses the step that all processes save when one wishes it: see ../agreement.ts. The primary
 * holds one poll at a time, and begins the next when all have heard the decision.
 */
export class Polls {
  readonly #board: Board;
  readonly #runs = new Map<number, Run>();
  /** The number of the last poll for each run and reason. */
  readonly #granted = new Map<string, number>();
  #isPolling = false;

  constructor(board: Board) {
    this.#board = board;
    board.observers.add(() =>
      board.isPrimary ? void this.#lead() : this.#follow(board.noticeOf(board.setup.primary)?.poll),
    );
  }

  openRun(run: number, slot: number): void {
    Atomics.store(this.#board.setup.slots, slot + OFFERED, -1n);
    Atomics.store(this.#board.setup.slots, slot + POLLS, 0n);
    this.#runs.set(run, { slot, outcomes: [] });
  }

  closeRun(run: number): void {
    const { own } = this.#board;
    own.closedRuns = [...(own.closedRuns ?? []), [run, this.#offered(run)] as const].slice(
      -MAX_CLOSED_RUNS,
    );
    this.#runs.delete(run);
  }

  closeAll(): void {
    for (const run of this.#runs.keys()) this.closeRun(run);
  }

  /** Until a poll for that reason has ended. */
  async wish(run: number, reason: Reason): Promise<void> {
    const board = this.#board;
    const { outcomes } = this.#runs.get(run) as Run;
    const isAnswer = (outcome: Decision | Fault): boolean =>
      !('reason' in outcome) || outcome.reason === reason;
    board.own.wish = { run, reason, afterPoll: board.own.vote?.number ?? 0 };
    board.publish();
    try {
      await this.#awaitPrimary(() => outcomes.some(isAnswer));
    } finally {
      board.own.wish = undefined;
    }
  }

  /** The next `count` decisions. Throws if a poll has failed. */
  async decisions(run: number, count: number): Promise<Decision[]> {
    const { outcomes } = this.#runs.get(run) as Run;
    await this.#awaitPrimary(() => outcomes.length >= count);
    return outcomes.slice(0, count).map((outcome) => {
      if ('from' in outcome) return outcomes.shift() as Decision;
      throw this.#board.errorOf(outcome); // It stays, since the others may have gone on without it.
    });
  }

  async #awaitPrimary(test: () => boolean): Promise<void> {
    const { primary, timeoutMs, leaseMs } = this.#board.setup;
    await this.#board.until({
      test: () => test() || undefined,
      late: () => [[primary, 'chosen a step']],
      ms: timeoutMs + leaseMs,
    });
  }

  #offered(run: number): number {
    const { own, setup } = this.#board;
    const open = this.#runs.get(run);
    return open ? Number(Atomics.load(setup.slots, open.slot + OFFERED)) : lastStepIn(own, run);
  }

  #follow(poll: Poll | undefined): void {
    const { own, setup } = this.#board;
    if (poll === undefined) return;
    const run = this.#runs.get(poll.run);
    if (own.vote?.number !== poll.number) {
      if (run) Atomics.add(setup.slots, run.slot + POLLS, 1n);
      own.vote = { number: poll.number, offered: this.#offered(poll.run) };
      this.#board.publish();
    }
    const outcome = poll.decision ?? poll.fault;
    if (outcome === undefined || own.vote.heard) return;
    run?.outcomes.push(outcome);
    own.vote = { ...own.vote, heard: true };
    this.#board.publish();
  }

  async #lead(): Promise<void> {
    const board = this.#board;
    if (this.#isPolling) return;
    const keyOf = ({ run, reason }: Wish): string => `${run} ${reason}`;
    const wish = [board.own, ...board.peers.map((rank) => board.noticeOf(rank))]
      .map((notice) => notice?.wish)
      .find((each) => each && each.afterPoll >= (this.#granted.get(keyOf(each)) ?? 0));
    if (!wish) return;
    this.#isPolling = true;
    const poll = { run: wish.run, reason: wish.reason, number: (board.own.poll?.number ?? 0) + 1 };
    this.#granted.set(keyOf(wish), poll.number);
    const post = (now: Poll): void => {
      board.own.poll = now;
      this.#follow(now);
    };
    const voteOf = (rank: number): Notice['vote'] => {
      const vote = board.noticeOf(rank)?.vote;
      return vote?.number === poll.number ? vote : undefined;
    };
    const untilAll = (test: (rank: number) => unknown, phase: string): Promise<unknown> =>
      board.until({
        test: () => board.peers.every(test) || undefined,
        late: () => board.peers.filter((rank) => !test(rank)).map((rank) => [rank, phase]),
      });
    post(poll);
    try {
      await untilAll(
        (rank) => voteOf(rank) || board.noticeOf(rank)?.left,
        'voted on a step to save',
      );
      const votes = board.peers.map(
        (rank) => voteOf(rank)?.offered ?? lastStepIn(board.noticeOf(rank), poll.run),
      );
      post({
        ...poll,
        decision: {
          reason: poll.reason,
          from: Math.max(board.own.vote?.offered ?? -1, ...votes) + 1,
        },
      });
    } catch (error) {
      post({ ...poll, fault: { ...failureOf(error), rank: board.setup.rank } });
    }
    await untilAll((rank) => voteOf(rank)?.heard || !board.isPresent(rank), '').catch(() => {});
    this.#isPolling = false;
    void this.#lead();
  }
}
