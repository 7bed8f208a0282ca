// All that a process has to say, as one JSON text that it replaces. The primary reads everyone's,
// and the others read the primary's. Whatever it says stays until its readers have taken note.
import type { ErrorCode } from '../../base/error.js';
import type { Decision, Reason } from '../setup.js';

export interface Fault {
  readonly code: ErrorCode;
  readonly message: string;
  /** The process that first reported it. */
  readonly rank: number;
}

/** How far a process has got with one of the calls that all make. */
export interface Entry {
  /** Such as `save()`. */
  readonly call: string;
  /** Only the primary gathers and commits, and only the others get ready. */
  readonly stage: 'writing' | 'ready' | 'gathering' | 'committing' | 'ended';
  readonly texts?: readonly string[];
  readonly fault?: Fault;
  readonly disagrees?: boolean;
}

export interface Wish {
  readonly run: number;
  readonly reason: Reason;
}

export interface Notice {
  /** Random, and new with each `joinCluster`. Nothing from an earlier attempt can refer to it. */
  readonly id: string;
  terms?: string;
  /** By round. */
  readonly rounds: Record<number, Entry>;
  /** It is done with all rounds below this, and the primary no longer has them. */
  finished: number;
  left?: boolean;
  /** The last step that it has offered in each of the runs that it has closed last. */
  closedRuns?: readonly (readonly [run: number, step: number])[];

  // The primary's.
  /** The id and the devices of each rank, until all have joined. */
  roster?: readonly (readonly [id: string, devices: readonly string[]])[];
  refusal?: Fault;
  poll?: Wish & { readonly number: number; readonly decision?: Decision; readonly fault?: Fault };

  // The others'.
  /** The primary's id. */
  follows?: string;
  /** Until it has joined. */
  devices?: readonly string[];
  wish?: Wish & { readonly afterPoll: number };
  vote?: { readonly number: number; readonly offered: number; readonly heard?: boolean };
}

/** Nothing for a text that no process of ours has written. */
export function parseNotice(text: string): Notice | undefined {
  try {
    const notice = JSON.parse(text);
    return typeof notice.id === 'string' && notice.rounds instanceof Object ? notice : undefined;
  } catch {
    return undefined;
  }
}
