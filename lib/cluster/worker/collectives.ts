import type { Rounds } from './rounds.js';
import type { RankFailure } from './status.js';

/** Waits until all processes have called it. If any passes a failure, all throw that failure. */
export async function barrier(
  rounds: Rounds,
  round: number,
  call: string,
  failure: RankFailure | undefined,
): Promise<void> {
  const { membership } = rounds;
  try {
    if (failure) throw membership.errorOf(failure);
    rounds.publish(round, { call, stage: membership.isPrimary ? 'gathering' : 'ready' });
    if (membership.isPrimary) {
      await rounds.gather(round, call);
      rounds.publish(round, { call, stage: 'ended' });
    } else {
      await rounds.awaitPrimary(round, call, `called ${call}`, () => true);
      await rounds.awaitGathering(round, call);
    }
  } catch (error) {
    rounds.publish(round, { call, stage: 'ended', failure: membership.failureOf(error) });
    throw error;
  } finally {
    rounds.end(round);
    await membership.flush(); // The process may exit next, and its peers still need this status.
  }
}

/** Gives all processes the primary's text. The primary waits for nobody. */
export async function broadcast(
  rounds: Rounds,
  round: number,
  call: string,
  text: string,
): Promise<readonly string[]> {
  try {
    if (!rounds.membership.isPrimary)
      return (await rounds.awaitPrimary(round, call, `called ${call}`, () => true)).texts ?? [];
    rounds.publish(round, { call, stage: 'ended', texts: [text] });
    return [text];
  } finally {
    rounds.end(round);
  }
}
