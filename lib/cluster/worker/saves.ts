// What native/save/cluster_publisher.cc asks in the course of a save. Each takes the save's round and
// the request's texts, and gives the reply's.

import { CheckpointError } from '../../base/error.js';
import { failureOf } from '../../engine/service.js';
import type { Entry } from './notice.js';
import type { Rounds } from './rounds.js';

type Step = (
  rounds: Rounds,
  round: number,
  texts: readonly string[],
) => Promise<readonly string[] | undefined>;

const call = 'save()';

/** How long a process whose save has failed waits to hear whether the primary knows a deeper cause. */
const VERDICT_MS = 1000;

const stageOf = (rounds: Rounds, rank: number, round: number): Entry['stage'] | undefined =>
  rounds.board.noticeOf(rank)?.rounds[round]?.stage;

async function conclude(
  rounds: Rounds,
  round: number,
  outcome: Partial<Entry>,
): Promise<undefined> {
  rounds.post(round, { call, stage: 'ended', ...outcome });
  rounds.end(round);
  await rounds.board.flush(); // The process may exit next.
}

/** Leaves a save, and gives the primary's account of its failure if that is another's. */
async function leave(
  rounds: Rounds,
  round: number,
  texts: readonly string[],
  disagrees: boolean,
): ReturnType<Step> {
  const { board } = rounds;
  const fault = rounds.faultOf(texts);
  rounds.post(round, { call, stage: 'ended', fault, disagrees });
  const verdict = await rounds
    .awaitPrimary(round, call, 'answered', () => false, { ms: disagrees ? undefined : VERDICT_MS })
    .catch(() => board.noticeOf(board.setup.primary)?.rounds[round]?.fault);
  await conclude(rounds, round, { fault, disagrees });
  if (!verdict || !('rank' in verdict) || verdict.rank === board.setup.rank) return undefined;
  const { code, message } = board.errorOf(verdict);
  return [code, message];
}

export const primarySteps: Record<string, Step> = {
  async invite(rounds, round, texts) {
    rounds.post(round, { call, stage: 'writing', texts });
    return undefined;
  },

  async gather(rounds, round) {
    const entry = rounds.board.own.rounds[round];
    rounds.post(round, { ...entry, stage: 'gathering' });
    const { disagreeing } = await rounds.gather(round, call);
    rounds.post(round, { ...entry, stage: 'committing' });
    return disagreeing === undefined ? [] : [String(disagreeing)];
  },

  committed: (rounds, round, texts) => conclude(rounds, round, { texts }),

  async failed(rounds, round, texts) {
    const { board } = rounds;
    const fault = rounds.faultOf(texts);
    await conclude(rounds, round, { fault });
    if (fault.code === 'TIMEOUT') return undefined;
    // The directory is removed next, which is complete only if nobody still writes to it.
    const writers = (): number[] =>
      board.peers.filter((rank) => stageOf(rounds, rank, round) === 'writing');
    await board
      .until({
        test: () => writers().length === 0 || undefined,
        late: () => writers().map((rank) => [rank, '']),
        ms: board.setup.leaseMs,
      })
      .catch(() => {});
    return undefined;
  },
};

export const followerSteps: Record<string, Step> = {
  async attend(rounds, round) {
    rounds.post(round, { call, stage: 'writing' });
    // The primary begins a run's step only once the one before has ended.
    const excused = (): boolean => rounds.hasEarlier(round);
    return (await rounds.awaitPrimary(round, call, `called ${call}`, () => true, { excused }))
      .texts;
  },

  async report(rounds, round) {
    rounds.post(round, { call, stage: 'ready' });
    try {
      await rounds.awaitPrimary(
        round,
        call,
        'finished writing',
        ({ stage }) => stage !== 'writing',
      );
      await rounds.awaitGathering(round, call);
      const excused = (): boolean => rounds.hasEarlier(round);
      const { texts } = await rounds.awaitPrimary(
        round,
        call,
        'committed',
        ({ stage }) => stage === 'ended',
        { excused },
      );
      rounds.end(round);
      return texts;
    } catch (error) {
      const { code, message } = failureOf(error);
      const isVerdict = stageOf(rounds, rounds.board.setup.primary, round) === 'ended';
      await conclude(rounds, round, { fault: rounds.faultOf([code, message]) });
      if (isVerdict) throw error;
      throw new CheckpointError(
        code,
        `${message}. This process has written its share, so the primary may have committed; the path then holds the whole new checkpoint`,
      );
    }
  },

  withdraw: (rounds, round, texts) => leave(rounds, round, texts, false),
  disagree: (rounds, round, texts) => leave(rounds, round, texts, true),
};
