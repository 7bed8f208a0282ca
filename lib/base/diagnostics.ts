import { channel } from 'node:diagnostics_channel';
import { CheckpointError, type ErrorCode, type Problem, withProblems } from './error.js';
import { linesOf, printableLines } from './text.js';

/** docs/manager.md lists what each message holds. */
export const events = {
  saveStart: channel('tensorkeep:save:start'),
  saveEnd: channel('tensorkeep:save:end'),
  restoreEnd: channel('tensorkeep:restore:end'),
  prune: channel('tensorkeep:prune'),
};

/** A warning has the code of the error that it would have been, or one of its own. docs/api.md lists them. */
type WarningCode =
  | ErrorCode
  | `TENSORKEEP_${
      | 'CUDA_DRIVER'
      | 'DIVERGED'
      | 'GPU_STAGING'
      | 'IDLE_RULE'
      | 'OTHER_RANKS'
      | 'PLAIN_LEAVES'
      | 'SET_ASIDE'
      | 'SLOW_SAVE'
      | 'UNPINNED'}`;

/** Emits a process warning. Node prints the `detail` below the message. */
export function warn(
  code: WarningCode,
  message: string | readonly string[],
  {
    detail,
    ...options
  }: { detail?: string | readonly string[]; cause?: unknown; problems?: readonly Problem[] } = {},
): void {
  const warning = new CheckpointError(code as ErrorCode, message, options);
  process.emitWarning(
    Object.assign(warning, { name: 'CheckpointWarning', detail: detail && printableLines(detail) }),
  );
}

/** Warns of a failure that the work goes on past. */
export function warnOf({ code, message, cause, problems }: CheckpointError): void {
  warn(code, linesOf(message), { problems, ...(cause !== undefined && { cause }) });
}

/** Warns of problems, and lists them in the message. */
export function warnOfProblems(
  code: WarningCode,
  summary: string,
  problems: readonly Problem[],
): void {
  warn(code, withProblems(summary, problems), { problems });
}

/** A CallSite is where a public call came from. Failures arise on the event loop, far from that. */
export class CallSite {
  declare readonly stack: string;

  constructor() {
    Error.captureStackTrace(this, CallSite);
  }

  /** Gives an error of ours this stack in place of its own. */
  blame<E>(error: E): E {
    if (error instanceof CheckpointError)
      error.stack = `${error.name}: ${error.message}${this.stack.replace(/^.*/, '')}`;
    return error;
  }
}

/** Runs the work of a public call, so that a rejection has the caller in its stack. */
export function traced<T>(work: () => Promise<T>): Promise<T> {
  const site = new CallSite();
  return work().catch((error) => {
    throw site.blame(error);
  });
}
