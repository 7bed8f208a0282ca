import { Agreement } from '../cluster/agreement.js';
import type { Cluster } from '../cluster/cluster.js';
import type { Ledger } from './ledger.js';
import type { SaveMoment } from './policies.js';

/** What becomes of a step that the loop offers. `last` saves it because of a preemption. */
export type SaveDecision = 'skip' | 'save' | 'last';

export interface SaveDecider {
  decide(moment: SaveMoment, isPreempted: boolean): SaveDecision;
  /** In a cluster, call it only while no process is offering steps. */
  noteRewound?(): void;
  close?(): Promise<void>;
}

export function localDecider(ledger: Ledger): SaveDecider {
  return {
    decide: (moment, isPreempted) =>
      isPreempted ? 'last' : ledger.wantsSave(moment) ? 'save' : 'skip',
  };
}

/** Gives the same decisions in all processes. They must pass a barrier before the first decision. */
export function clusterDecider(ledger: Ledger, cluster: Cluster): SaveDecider {
  const agreement = new Agreement(cluster);
  return {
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
