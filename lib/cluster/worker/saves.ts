// The requests that native/save/cluster_publisher.cc makes during a save. Each handler takes the save's
// round and the texts of the request, and gives the texts of the reply.

import { CheckpointError } from '../../base/error.js';
import type { Rounds } from './rounds.js';
import type { RoundState } from './status.js';

type Step = (
  rounds: Rounds,
  round: number,
  texts: readonly string[],
) => Promise<readonly string[] | undefined>;

const call = 'save()';

/** How long a process whose save has failed waits to hear whether the primary knows a deeper cause. */
const CAUSE_WAIT_MS = 1000;

const stageOf = (rounds: Rounds, rank: number, round: number): RoundState['stage'] | undefined =>
  rounds.membership.statusOf(rank)?.rounds[round]?.stage;

async function conclude(
  rounds: Rounds,
  round: number,
  outcome: Partial<RoundState>,
): Promise<undefined> {
  rounds.publish(round, { call, stage: 'ended', ...outcome });
  rounds.end(round);
  await rounds.membership.flush(); // The process may exit next, and its peers still need this status.
}

/** Withdraws a follower from a failed save. If the primary traces the failure to another rank, gives that cause. */
async function leave(
  rounds: Rounds,
  round: number,
  texts: readonly string[],
  disagrees: boolean,
): ReturnType<Step> {
  const { membership } = rounds;
  const failure = rounds.reportedFailure(round, texts);
  rounds.publish(round, { call, stage: 'ended', failure, disagrees });
  const cause = await rounds
    .awaitPrimary(round, call, 'answered', () => false, {
      ms: disagrees ? undefined : CAUSE_WAIT_MS,
    })
    .catch(() => membership.statusOf(membership.setup.primary)?.rounds[round]?.failure);
  await conclude(rounds, round, { failure, disagrees });
  if (!cause || !('rank' in cause) || cause.rank === membership.setup.rank) return undefined;
  const { code, message } = membership.errorOf(cause);
  return [code, message];
}

export const primarySteps: Record<string, Step> = {
  async invite(rounds, round, texts) {
    rounds.publish(round, { call, stage: 'writing', texts });
    return undefined;
  },

  async gather(rounds, round) {
    const state = rounds.membership.own.rounds[round];
    rounds.publish(round, { ...state, stage: 'gathering' });
    const { disagreeing } = await rounds.gather(round, call);
    rounds.publish(round, { ...state, stage: 'committing' });
    return disagreeing === undefined ? [] : [String(disagreeing)];
  },

  committed: (rounds, round, texts) => conclude(rounds, round, { texts }),

  async failed(rounds, round, texts) {
    const { membership } = rounds;
    const failure = rounds.reportedFailure(round, texts);
    await conclude(rounds, round, { failure });
    if (failure.code === 'TIMEOUT') return undefined;
    // The engine removes the save's directory next. A follower that still writes would leave files behind.
    const writers = (): number[] =>
      membership.peers.filter((rank) => stageOf(rounds, rank, round) === 'writing');
    await membership
      .until({
        test: () => writers().length === 0 || undefined,
        late: () => writers().map((rank) => [rank, '']),
        ms: membership.setup.leaseMs,
      })
      .catch(() => {});
    return undefined;
  },
};

export const followerSteps: Record<string, Step> = {
  async awaitInvite(rounds, round) {
    rounds.publish(round, { call, stage: 'writing' });
    // The primary begins a run's step only once the previous step has ended, however long that takes.
    const extendsDeadline = (): boolean => rounds.hasEarlier(round);
    return (
      await rounds.awaitPrimary(round, call, `called ${call}`, () => true, { extendsDeadline })
    ).texts;
  },

  async report(rounds, round) {
    rounds.publish(round, { call, stage: 'ready' });
    try {
      await rounds.awaitPrimary(
        round,
        call,
        'finished writing',
        ({ stage }) => stage !== 'writing',
      );
      await rounds.awaitGathering(round, call);
      const extendsDeadline = (): boolean => rounds.hasEarlier(round);
      const { texts } = await rounds.awaitPrimary(
        round,
        call,
        'committed',
        ({ stage }) => stage === 'ended',
        { extendsDeadline },
      );
      rounds.end(round);
      return texts;
    } catch (error) {
      const failure = rounds.membership.failureOf(error);
      const primaryHasEnded = stageOf(rounds, rounds.membership.setup.primary, round) === 'ended';
      await conclude(rounds, round, { failure });
      if (primaryHasEnded) throw error;
      const { code, message } = rounds.membership.errorOf(failure);
      throw new CheckpointError(
        code,
        `${message}. This process has written its part, so the primary may have committed; the path then holds the whole new checkpoint`,
      );
    }
  },

  withdraw: (rounds, round, texts) => leave(rounds, round, texts, false),
  disagree: (rounds, round, texts) => leave(rounds, round, texts, true),
};
