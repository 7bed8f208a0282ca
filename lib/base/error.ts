import { describe, linesOf, printableLines, redact } from './text.js';

/** The code of a {@link CheckpointError}. [Errors](docs/api.md#errors) says what each one means. */
export type ErrorCode =
  | 'INVALID_ARGUMENT'
  | 'NOT_FOUND'
  | 'ALREADY_EXISTS'
  | 'CORRUPT'
  | 'MISMATCH'
  | 'UNSUPPORTED'
  | 'LIMIT'
  | 'IO'
  | 'TIMEOUT'
  | 'ABORTED';

/** A Problem is one of several things that are wrong at once. */
export interface Problem {
  /** The place in the tree, such as `params.layers[3].w`. Absent if no leaf is affected. */
  readonly path?: string;
  /** The damaged file, relative to the checkpoint; or the directory of a damaged step. */
  readonly file?: string;
  /** What is wrong there. */
  readonly message: string;
}

/** A file that a model's index names may be a signed URL. */
function redactProblem(problem: Problem): Problem {
  const [file, message] = [problem.file && redact(problem.file), redact(problem.message)];
  if (file === problem.file && message === problem.message) return problem;
  return { ...problem, ...(file !== undefined && { file }), message };
}

/**
 * Every failure of tensorkeep is a CheckpointError. Tell them apart by `code`. `cause` holds the
 * system's error if there is one, such as `{ code: 'ENOSPC' }`, and the stack of a rejection leads
 * to your call.
 *
 * @example
 * const error = await restore('nowhere').catch((error) => error);
 * error instanceof CheckpointError && error.code; // => 'NOT_FOUND'
 */
export class CheckpointError extends Error {
  /** The name of the class. */
  override readonly name = 'CheckpointError';
  /** The kind of failure. */
  readonly code: ErrorCode;
  /** Every difference of a `MISMATCH`, or every damaged leaf and file of a `CORRUPT`. */
  readonly problems: readonly Problem[];

  /** Makes an error. A message of several lines is given as an array. */
  constructor(
    code: ErrorCode,
    message: string | readonly string[],
    options: {
      /** The error that led to this one. */
      cause?: unknown;
      /** The things that are wrong, if there are several. */
      problems?: readonly Problem[];
    } = {},
  ) {
    super(
      printableLines([message].flat().map(redact)),
      'cause' in options ? { cause: options.cause } : undefined,
    );
    this.code = code;
    this.problems = options.problems?.map(redactProblem) ?? [];
  }
}

/**
 * Makes an error safe to keep. Until its stack has been read, an error holds every function that
 * was running, and through their closures perhaps a whole training state.
 */
export function withoutFrames<E extends Error>(error: E): E {
  return Object.assign(error, { stack: error.stack });
}

/** "`name` must be `expected`, but is ...". */
export function invalidArgument(
  name: string,
  expected: string,
  received: unknown,
): CheckpointError {
  return new CheckpointError(
    'INVALID_ARGUMENT',
    `${name} must be ${expected}, but is ${describe(received)}`,
  );
}

/** Says where something went wrong. What a caller's own code threw, such as a getter, is the cause. */
export function callerError(what: string, cause: unknown): CheckpointError {
  if (cause instanceof CheckpointError && cause.code !== 'INVALID_ARGUMENT') return cause;
  const reason = cause instanceof Error ? cause.message : describe(cause);
  const message =
    cause instanceof CheckpointError ? prefixed(`${what}: `, reason) : `${what}: ${reason}`;
  return new CheckpointError('INVALID_ARGUMENT', message, { cause });
}

/** Gives a CheckpointError with other lines for its message. Any other error stays as it is. */
function reworded(error: unknown, reword: (message: string) => string[]): unknown {
  if (!(error instanceof CheckpointError)) return error;
  const { code, message, cause, problems } = error;
  return new CheckpointError(code, reword(message), {
    problems,
    ...(cause !== undefined && { cause }),
  });
}

export const withNote = (error: unknown, note: string): unknown =>
  reworded(error, (message) => [...linesOf(message), note]);

/** Says of an error that it has happened in `place`. */
export const within = (place: string, error: unknown): unknown =>
  reworded(error, (message) => prefixed(`${place}: `, message));

/** The lines of a message that lists problems. */
export function withProblems(
  summary: string,
  problems: readonly Problem[],
  ...advice: string[]
): string[] {
  const most = 200;
  const lines = problems
    .slice(0, most)
    .map(({ path, file, message }) =>
      [path, file, message].filter((part) => part !== undefined).join(': '),
    );
  if (problems.length > most) lines.push(`and ${problems.length - most} more, in error.problems`);
  return [summary, ...lines.map((line) => `  ${line}`), ...advice];
}

/** An error that has problems, and lists them in its message. */
export function problemsError(
  code: ErrorCode,
  summary: string,
  problems: readonly Problem[],
  ...advice: string[]
): CheckpointError {
  return new CheckpointError(code, withProblems(summary, problems, ...advice), { problems });
}

/** The lines of a message that goes on with that of another CheckpointError. */
export function prefixed(prefix: string, message: string): string[] {
  const [first, ...rest] = linesOf(message);
  return [prefix + first, ...rest];
}
