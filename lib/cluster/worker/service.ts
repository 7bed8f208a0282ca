// The worker thread of a cluster. Heartbeats, deadlines and commits all run here, whatever the
// caller's thread is doing.
import type { Serve } from '../../engine/service.js';
import type { ClusterSetup, Reason } from '../setup.js';
import { Board } from './board.js';
import { DirectoryCoordinator } from './directory.js';
import { EtcdCoordinator } from './etcd.js';
import { shakeHands } from './handshake.js';
import { announce, meet } from './meetings.js';
import { Polls } from './polls.js';
import { Rounds } from './rounds.js';
import { followerSteps, primarySteps } from './saves.js';

export default async function start(setup: ClusterSetup): Promise<Serve> {
  const { coordinator: where } = setup;
  const board = new Board(
    typeof where === 'string'
      ? new DirectoryCoordinator(where, setup)
      : await EtcdCoordinator.connect(where, setup),
    setup,
  );
  const rounds = new Rounds(board);
  let polls: Polls;

  async function answer(
    verb: string,
    [number, more]: readonly number[],
    texts: readonly string[],
  ): Promise<readonly string[] | undefined> {
    switch (verb) {
      case 'join': {
        const roster = await shakeHands(board);
        polls = new Polls(board);
        await board.flush();
        return [JSON.stringify(roster)];
      }
      case 'leave':
      case 'exit':
        if (verb === 'leave' && board.isPrimary && polls) await rounds.drain();
        polls?.closeAll();
        board.own.left = true;
        board.publish();
        await board.flush();
        return void board.stop();
      case 'meet':
        return void (await meet(
          rounds,
          number,
          texts[0],
          texts.length > 1 ? rounds.faultOf(texts.slice(1)) : undefined,
        ));
      case 'announce':
        return announce(rounds, number, texts[0], texts[1]);
      case 'openRun':
        rounds.end(number);
        return void polls.openRun(number, more);
      case 'closeRun':
        return void polls.closeRun(number);
      case 'wish':
        return void (await polls.wish(number, texts[0] as Reason));
      case 'decisions':
        return (await polls.decisions(number, more)).map((decision) => JSON.stringify(decision));
      default:
        return (board.isPrimary ? primarySteps : followerSteps)[verb](rounds, number, texts);
    }
  }
  return async ({ verb, numbers, texts }) => ({ texts: await answer(verb, numbers, texts) });
}
