import { failureOf } from '../../engine/service.js';
import type { Fault } from './notice.js';
import type { Rounds } from './rounds.js';

/** Until all processes have come. If one brings a failure, all get it. */
export async function meet(
  rounds: Rounds,
  round: number,
  call: string,
  fault: Fault | undefined,
): Promise<void> {
  const { board } = rounds;
  try {
    if (fault) throw board.errorOf(fault);
    rounds.post(round, { call, stage: board.isPrimary ? 'gathering' : 'ready' });
    if (board.isPrimary) {
      await rounds.gather(round, call);
      rounds.post(round, { call, stage: 'ended' });
    } else {
      await rounds.awaitPrimary(round, call, `called ${call}`, () => true);
      await rounds.awaitGathering(round, call);
    }
  } catch (error) {
    const { code, message } = failureOf(error);
    rounds.post(round, { call, stage: 'ended', fault: rounds.faultOf([code, message]) });
    throw error;
  } finally {
    rounds.end(round);
    await board.flush(); // The process may exit next.
  }
}

/** Gives all processes the primary's text. The primary waits for nobody. */
export async function announce(
  rounds: Rounds,
  round: number,
  call: string,
  text: string,
): Promise<readonly string[]> {
  try {
    if (!rounds.board.isPrimary)
      return (await rounds.awaitPrimary(round, call, `called ${call}`, () => true)).texts ?? [];
    rounds.post(round, { call, stage: 'ended', texts: [text] });
    return [text];
  } finally {
    rounds.end(round);
  }
}
