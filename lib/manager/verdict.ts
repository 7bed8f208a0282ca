import { Agreement } from '../cluster/agreement.js';
import type { Cluster } from '../cluster/cluster.js';
import type { Ledger } from './ledger.js';
import type { SaveMoment } from './policies.js';

/** What becomes of a step that the loop offers. The `last` is saved because of a preemption. */
export type Verdict = 'skip' | 'save' | 'last';

export interface Judge {
  decide(moment: SaveMoment, isPreempted: boolean): Verdict;
  /** In a cluster, call it while no process is in its loop. */
  noteRewound?(): void;
  close?(): Promise<void>;
}

export function loneJudge(ledger: Ledger): Judge {
  return {
    decide: (moment, isPreempted) =>
      isPreempted ? 'last' : ledger.wantsSave(moment) ? 'save' : 'skip',
  };
}

/** Gives the same verdicts in all processes. They must meet before the first. */
export function clusterJudge(ledger: Ledger, cluster: Cluster): Judge {
  const agreement = new Agreement(cluster);
  return {
    decide(moment, isPreempted) {
      if (isPreempted) agreement.wish('preemption');
      else if (cluster.isPrimary && ledger.wantsSave(moment, 'time')) agreement.wish('time');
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
