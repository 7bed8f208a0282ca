// The primary posts a new id, the others answer to it with theirs, and the primary's roster repeats
// those. So neither side can take what an earlier attempt has left for this one's.

import { CheckpointError } from '../../base/error.js';
import { failureOf } from '../../engine/service.js';
import type { Board } from './board.js';
import type { Notice } from './notice.js';

type Roster = NonNullable<Notice['roster']>;

async function admit(board: Board): Promise<Roster> {
  const { own, peers, setup } = board;
  const answerOf = (rank: number): Notice | undefined => {
    const notice = board.noticeOf(rank);
    return notice?.follows === own.id ? notice : undefined;
  };
  board.publish();
  try {
    await board.until({
      test() {
        const odd = peers.find((rank) => (answerOf(rank)?.terms ?? setup.terms) !== setup.terms);
        if (odd === undefined) return peers.every(answerOf) || undefined;
        throw new CheckpointError(
          'MISMATCH',
          `the primary has ${setup.terms}, but rank ${odd} has ${answerOf(odd)?.terms}`,
        );
      },
      late: () => peers.filter((rank) => !answerOf(rank)).map((rank) => [rank, 'joined']),
    });
  } catch (error) {
    own.refusal = { ...failureOf(error), rank: setup.rank };
    throw error;
  } finally {
    own.roster = setup.ranks.map((rank) =>
      rank === setup.rank
        ? [own.id, setup.devices]
        : [answerOf(rank)?.id ?? '', answerOf(rank)?.devices ?? []],
    );
    board.publish();
  }
  board.fixPeers();
  const shorten = (): void => {
    if (peers.some((rank) => board.noticeOf(rank)?.devices)) return;
    own.roster = undefined;
    board.observers.delete(shorten);
  };
  board.observers.add(shorten);
  return own.roster;
}

async function apply(board: Board): Promise<Roster> {
  const { own, setup } = board;
  Object.assign(own, { terms: setup.terms, devices: setup.devices });
  board.publish();
  const roster = await board.until({
    test() {
      const notice = board.noticeOf(setup.primary);
      if (notice?.id !== own.follows) {
        own.follows = notice?.id;
        board.publish();
      }
      if (!notice?.roster?.some(([id]) => id === own.id)) return undefined;
      if (notice.refusal) throw board.errorOf(notice.refusal);
      return notice.roster;
    },
    late: () => [
      [
        setup.primary,
        `admitted rank ${setup.rank}: it has not joined, or another process has this rank`,
      ],
    ],
    ms: setup.timeoutMs + setup.leaseMs, // The primary's own deadline says who is missing.
  });
  board.fixPeers();
  Object.assign(own, { terms: undefined, devices: undefined });
  board.publish();
  return roster;
}

/** Gives the ids of each rank's devices. */
export async function shakeHands(board: Board): Promise<(readonly string[])[]> {
  return (await (board.isPrimary ? admit(board) : apply(board))).map(([, devices]) => devices);
}
