import type { Ledger, Pruning } from './ledger.js';
import type { SaveMoment } from './policies.js';
import type { StepInfo } from './step-info.js';

/** What becomes of a step that the loop offers. `last` saves it because of a preemption. */
type SaveDecision = 'skip' | 'save' | 'last';

/** A Role is a process's part in writing a run: alone, or as the primary or a follower of a cluster. */
export interface Role {
  /** Whether this process holds the locks, and mirrors, prunes and removes steps. */
  readonly leads: boolean;
  /**
   * Whether an earlier failure may keep a save from starting. The processes of a cluster hear of it at
   * different steps, and none may miss a save because of that.
   */
  readonly isAlone: boolean;
  /** Runs `work`, which fails in every process if it fails in one. */
  together<T>(call: string, work: () => Promise<T>): Promise<T>;
  /** Gives the leader's text to every process. */
  broadcast(call: string, text: string): Promise<string>;
  /** Runs what leads to a save. If that throws, the save fails in every process. */
  asOneSave<T>(work: () => T): T;
  /** Gives the same decision in every process. */
  decide(moment: SaveMoment, isPreempted: boolean): SaveDecision;
  /** The text that the others are told once a step is committed, or ''. */
  announce(info: StepInfo, pruning: Pruning): string;
  /** Takes in that text. */
  receive(announcement: string, info: StepInfo): void;
  /** Call it only while no process is offering steps. */
  noteRewound(): void;
  close(): Promise<void>;
}

export function alone(ledger: Ledger): Role {
  return {
    leads: true,
    isAlone: true,
    together: (_call, work) => work(),
    broadcast: async (_call, text) => text,
    asOneSave: (work) => work(),
    decide: (moment, isPreempted) =>
      isPreempted ? 'last' : ledger.wantsSave(moment) ? 'save' : 'skip',
    announce: () => '',
    receive() {},
    noteRewound() {},
    async close() {},
  };
}
