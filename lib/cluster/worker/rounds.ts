import { CheckpointError } from '../../base/error.js';
import type { Board, Wait } from './board.js';
import type { Entry, Fault } from './notice.js';

const MAX_MESSAGE_LENGTH = 4000;

/** The calls that all processes make, numbered in their order, and when they can be forgotten. */
export class Rounds {
  readonly board: Board;
  /** This process is done with all rounds below this, and with those in the set. */
  #next = 0;
  readonly #ended = new Set<number>();

  constructor(board: Board) {
    this.board = board;
    board.observers.add(() => this.#forget());
  }

  post(round: number, entry: Entry): void {
    this.board.own.rounds[round] = entry;
    this.board.publish();
  }

  /** This process will not look at the round again. */
  end(round: number): void {
    this.#ended.add(round);
    while (this.#ended.delete(this.#next)) this.#next++;
    this.#forget();
  }

  hasEarlier(round: number): boolean {
    return this.#next < round;
  }

  /** Throws if the rank has made another call in this round. */
  entryOf(rank: number, round: number, call: string): Entry | undefined {
    const notice = this.board.noticeOf(rank);
    const entry = notice?.rounds[round];
    if (entry === undefined && !this.board.isPrimary && round < (notice?.finished ?? 0))
      throw new CheckpointError(
        'TIMEOUT',
        `rank ${rank} has taken this process for dead, and gone on`,
      );
    if (entry === undefined || entry.call === call || (entry.fault && !this.board.isPrimary))
      return entry;
    throw new CheckpointError(
      'MISMATCH',
      `rank ${rank} has called ${entry.call} where rank ${this.board.setup.rank} has called ${call}; all must make the same calls in the same order`,
    );
  }

  /** `texts` are a code and a message. One that another rank has reported stays that rank's. */
  faultOf([code, message]: readonly string[]): Fault {
    const [, rank = this.board.setup.rank, rest = message] =
      /^rank (\d+) reports: (.*)/s.exec(message) ?? [];
    return {
      code: code as Fault['code'],
      message: rest.slice(0, MAX_MESSAGE_LENGTH),
      rank: Number(rank),
    };
  }

  /** On the primary: until all others are ready, or one has failed. Gives one that disagrees. */
  gather(round: number, call: string): Promise<{ disagreeing?: number }> {
    const { board } = this;
    const entries = (): [number, Entry | undefined][] =>
      board.peers.map((rank) => [rank, this.entryOf(rank, round, call)]);
    return board.until({
      test() {
        const all = entries();
        const [rank, { fault, disagrees } = {} as Entry] =
          all.find(([, entry]) => entry?.fault) ?? [];
        if (disagrees) return { disagreeing: rank };
        if (fault) throw board.errorOf(fault);
        return all.every(([, entry]) => entry?.stage === 'ready') ? {} : undefined;
      },
      late: () =>
        entries().flatMap(([rank, entry]) =>
          entry?.stage === 'ready'
            ? []
            : [[rank, entry ? 'finished writing' : `called ${call}`] as const],
        ),
    });
  }

  /** On the others: until the primary's entry passes the test. Throws its failure. */
  awaitPrimary(
    round: number,
    call: string,
    phase: string,
    test: (entry: Entry) => boolean,
    rest: Pick<Wait<Entry>, 'ms' | 'excused'> = {},
  ): Promise<Entry> {
    const { board } = this;
    return board.until({
      test: () => {
        const entry = this.entryOf(board.setup.primary, round, call);
        if (entry?.fault) throw board.errorOf(entry.fault);
        return entry && test(entry) ? entry : undefined;
      },
      late: () => [[board.setup.primary, phase]],
      ...rest,
    });
  }

  /** On the others, while the primary gathers. Its own deadline comes first, and names the late rank. */
  awaitGathering(round: number, call: string): Promise<Entry> {
    const { timeoutMs, leaseMs } = this.board.setup;
    return this.awaitPrimary(
      round,
      call,
      `heard from all ranks in ${call}`,
      ({ stage }) => stage !== 'gathering',
      { ms: timeoutMs + leaseMs },
    );
  }

  /** On the primary: until all that are alive have heard all that it had to say. */
  async drain(): Promise<void> {
    const { board } = this;
    const test = (): true | undefined =>
      (board.own.finished >= this.#next && board.own.roster === undefined) || undefined;
    await board
      .until({ test, late: () => [], ms: Math.min(board.setup.leaseMs, 5000) })
      .catch(() => {});
  }

  #forget(): void {
    const { board } = this;
    const { own, peers } = board;
    const finishedBy = (rank: number): number => board.noticeOf(rank)?.finished ?? 0;
    if (board.isPrimary) {
      own.finished = Math.max(
        own.finished,
        Math.min(this.#next, ...peers.filter((rank) => board.isPresent(rank)).map(finishedBy)),
      );
    } else if (own.finished < this.#next) {
      own.finished = this.#next;
      board.publish();
    }
    // What a process has said stays until the primary has dropped the round.
    const floor = board.isPrimary ? own.finished : Math.min(own.finished, finishedBy(peers[0]));
    for (const round of Object.keys(own.rounds).map(Number))
      if (round < floor) delete own.rounds[round];
  }
}
