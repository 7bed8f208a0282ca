// Each process publishes its whole state as one JSON text, which it replaces on every change. The
// primary reads every rank's status, and the followers read the primary's. A reader may miss a
// version, so each fact stays in the status until its readers have acknowledged it.

import { CheckpointError, type ErrorCode } from '../../base/error.js';
import { linesOf, printable } from '../../base/text.js';
import { failureOf } from '../../engine/service.js';
import type { Decision, Reason } from '../setup.js';

const MAX_MESSAGE_LENGTH = 4000;

export interface RankFailure {
  readonly code: ErrorCode;
  readonly message: string;
  /** The process in which the failure arose. */
  readonly rank: number;
}

/** A failure as the process `ownRank` throws it. */
export class RankError extends CheckpointError {
  readonly failure: RankFailure;

  constructor(failure: RankFailure, ownRank: number) {
    const { code, message, rank } = failure;
    const text = rank === ownRank ? message : `rank ${rank} reports: ${message}`;
    super(code, linesOf(text));
    this.failure = failure;
  }
}

/** A failure to publish. An error that another rank has reported stays that rank's. */
export function toFailure(error: unknown, ownRank: number): RankFailure {
  if (error instanceof RankError) return error.failure;
  const { code, message } = failureOf(error);
  const text = error instanceof CheckpointError ? message : printable(message);
  return { code, message: text.slice(0, MAX_MESSAGE_LENGTH), rank: ownRank };
}

/** How far a process has got with one round, which is a call that all processes make. */
export interface RoundState {
  /** The name of the call, such as `save()`. */
  readonly call: string;
  /**
   * The stage. Only the primary is ever `gathering` or `committing`, and only followers are
   * `ready`.
   */
  readonly stage: 'writing' | 'ready' | 'gathering' | 'committing' | 'ended';
  readonly texts?: readonly string[];
  readonly failure?: RankFailure;
  /** The follower's tree or options differ from the primary's. */
  readonly disagrees?: boolean;
}

/** A SaveRequest is one process's request that all save a step of a run. */
export interface SaveRequest {
  readonly run: number;
  readonly reason: Reason;
}

export interface Origin {
  readonly host: string;
  /** A text that is equal for processes that see each other's `pid`. */
  readonly pidSpace: string;
  readonly pid: number;
  readonly primary: number;
}

export interface RankStatus {
  /** Random, and new with each `joinCluster`, so no status of an earlier attempt can refer to it. */
  readonly id: string;
  /** Where the process runs, and its primary's rank. Earlier releases do not say. */
  readonly origin?: Origin;
  /** The settings that all processes must have in common. */
  terms?: string;
  /** The state of each round, by its number. */
  readonly rounds: Record<number, RoundState>;
  /** The process has ended all rounds below this. On the primary, so have all live followers. */
  finished: number;
  left?: boolean;
  /** The last step that the process offered in each of the most recently closed runs. */
  closedRuns?: readonly (readonly [run: number, step: number])[];
  /** `afterPoll` is the last poll that the process had voted in. Only a later one answers it. */
  saveRequest?: SaveRequest & { readonly afterPoll: number };
  vote?: { readonly number: number; readonly offered: number; readonly acknowledged?: boolean };

  // Only on the primary.
  /** The id and the devices of each rank, until all have joined. */
  roster?: readonly (readonly [id: string, devices: readonly string[]])[];
  /** Why the join has failed. */
  refusal?: RankFailure;
  poll?: SaveRequest & {
    readonly number: number;
    readonly decision?: Decision;
    readonly failure?: RankFailure;
  };

  // Only on followers.
  /** The id of the primary that it answers. */
  follows?: string;
  /** The ids of the process's devices, until it has joined. */
  devices?: readonly string[];
}

/** Gives `undefined` for a text that tensorkeep did not write. */
export function parseStatus(text: string): RankStatus | undefined {
  try {
    const status = JSON.parse(text);
    return typeof status.id === 'string' && status.rounds instanceof Object ? status : undefined;
  } catch {
    return undefined;
  }
}
