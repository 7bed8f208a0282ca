import { CheckpointError, callerError } from '../base/error.js';
import type { Binding, Handle, Status } from './binding.js';
import { blockUntil, callEngine, engine, errorFromFailure, listeners } from './engine.js';

/** How far a save, a restore or a verification has got, in bytes of tensors. */
export interface Progress {
  readonly bytes: number;
  readonly totalBytes: number;
}

/** The options that every long call takes. */
export interface Watch {
  /** Stops the work, which then fails with `ABORTED`. */
  readonly signal?: AbortSignal;
  /** Called on the event loop, as often as that gets a turn, and last when all is done. */
  readonly onProgress?: (progress: Progress) => void;
}

export type Outcome<T> =
  | {
      readonly result: T;
      readonly releasedMs: number;
      readonly elapsedMs: number;
      readonly error?: undefined;
    }
  | { readonly error: CheckpointError };

export interface OperationOptions extends Watch {
  /** Begins each error message, such as "Cannot save /runs/a". */
  readonly context: string;
  readonly totalBytes?: number;
  readonly onReleased?: () => void;
}

export type Start<T> = (addon: Binding) => Handle<T>;

function abortedError(context: string, signal: AbortSignal | undefined): CheckpointError {
  return new CheckpointError('ABORTED', `${context}: it was aborted`, { cause: signal?.reason });
}

/** Work that runs in the engine. The engine never waits for this side. */
export class Operation<T> {
  #options: OperationOptions;
  readonly #onDone: (outcome: Outcome<T>) => void;
  #handle: Handle<T> | undefined;
  #reportedBytes = -1;

  /** Throws if the engine refuses the request. Otherwise `onDone` is called once, perhaps at once. */
  constructor(options: OperationOptions, start: Start<T>, onDone: (outcome: Outcome<T>) => void) {
    this.#options = options;
    this.#onDone = onDone;
    if (options.signal?.aborted) {
      options.onReleased?.();
      onDone({ error: abortedError(options.context, options.signal) });
      return;
    }
    this.#handle = callEngine(options.context, start);
    listeners.set(this.#handle, () => this.update());
    options.signal?.addEventListener('abort', this.abort);
  }

  /** Until it is known to be done. */
  get handle(): number | undefined {
    return this.#handle;
  }

  blockUntilDone(): void {
    if (this.#handle !== undefined) blockUntil(this.#handle, 'done');
    this.update();
  }

  /** Catches up with the engine, without waiting for the event loop. */
  update(): void {
    const handle = this.#handle;
    if (handle === undefined) return;
    const status = engine().poll(handle);
    if (status.done) {
      this.#handle = undefined;
      listeners.delete(handle);
      this.#options.signal?.removeEventListener('abort', this.abort);
    }
    if (status.released) this.#options.onReleased?.();
    if (status.failure === undefined) this.#reportProgress(status);
    if (status.done) this.#onDone(this.#outcomeOf(status));
  }

  readonly abort = (): void => {
    if (this.#handle !== undefined) engine().abort(this.#handle);
  };

  #outcomeOf({ failure, result, releasedMs = 0, elapsedMs = 0 }: Status<T>): Outcome<T> {
    const { context, signal } = this.#options;
    if (failure === undefined) return { result: result as T, releasedMs, elapsedMs };
    return {
      error:
        failure.code === 'ABORTED' && failure.message === 'it was aborted' // And not by another process.
          ? abortedError(context, signal)
          : errorFromFailure(failure, context),
    };
  }

  #reportProgress({ bytesDone }: Status<T>): void {
    const { onProgress, totalBytes = 0 } = this.#options;
    const bytes = Math.min(bytesDone, totalBytes); // The engine counts scalars, and whole chunks.
    if (onProgress === undefined || bytes === this.#reportedBytes) return;
    this.#reportedBytes = bytes;
    try {
      onProgress({ bytes, totalBytes });
    } catch (error) {
      // A broken progress bar must not cost a checkpoint.
      this.#options = { ...this.#options, onProgress: undefined };
      process.emitWarning(callerError('onProgress threw and is not called again', error));
    }
  }
}

export function runOperation<T>(options: OperationOptions, start: Start<T>): Promise<T> {
  return new Promise((resolve, reject) => {
    new Operation(options, start, (outcome) =>
      outcome.error ? reject(outcome.error) : resolve(outcome.result),
    );
  });
}
