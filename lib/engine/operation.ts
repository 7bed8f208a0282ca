import { warnOf } from '../base/diagnostics.js';
import { CheckpointError, callerError, withoutFrames } from '../base/error.js';
import type { Binding } from './binding.js';
import { blockUntil, callEngine, engine, errorFromFailure, listeners } from './engine.js';
import type { Milestone, Pending, ServiceFailure, Status } from './records.js';

/** How far a save, a restore or a verification has got, in bytes of tensors. */
export interface Progress {
  /** The bytes that are done. */
  readonly bytes: number;
  /** The bytes that the whole call covers. */
  readonly totalBytes: number;
}

/** Every long call takes these options. */
export interface Watch {
  /**
   * Stops the work, which then fails with `ABORTED`. A save that is already being published goes
   * on.
   */
  readonly signal?: AbortSignal;
  /**
   * Is told the progress on the event loop, as often as that gets a turn, and a last time when all
   * is done.
   */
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
  /** Whether a failure's message is a CheckpointError's, whose line breaks are all ours. */
  readonly hasLines?: boolean;
}

export type Start<T> = (addon: Binding) => Pending<T>;

export function abortedError(context: string, signal: AbortSignal | undefined): CheckpointError {
  const { message } = errorFromFailure(
    { code: 'ABORTED', message: 'it was aborted', errno: 0 },
    context,
  );
  return withoutFrames(new CheckpointError('ABORTED', message, { cause: signal?.reason }));
}

/**
 * Work that runs in the engine. The engine never waits for this side. It makes no promise until one
 * is asked for: in a loop that never yields, each reaction to a promise would stay queued.
 */
export class Operation<T> {
  /** The outcome. Set once the operation is known to be done. */
  outcome: Outcome<T> | undefined;
  readonly #options: OperationOptions;
  #handle: Pending<T> | undefined;
  readonly #onDone: (() => void)[] = [];
  readonly #progress: ProgressReporter;

  /** Throws if the engine refuses the request. If the signal is aborted already, it is done at once. */
  constructor(options: OperationOptions, start: Start<T>) {
    this.#options = options;
    this.#progress = new ProgressReporter(options.onProgress, options.totalBytes);
    if (options.signal?.aborted) {
      this.outcome = { error: abortedError(options.context, options.signal) };
      return;
    }
    this.#handle = callEngine(options.context, start);
    listeners.set(this.#handle, () => this.update());
    if (options.onProgress) engine().operation.reportProgress(this.#handle);
    options.signal?.addEventListener('abort', this.#onAbort);
  }

  /** What the engine knows it by. None once `outcome` is set. */
  get handle(): Pending<T> | undefined {
    return this.#handle;
  }

  /** Calls back once, as soon as the outcome is known: perhaps at once. */
  whenDone(callback: (outcome: Outcome<T>) => void): void {
    if (this.outcome) callback(this.outcome);
    else this.#onDone.push(() => this.whenDone(callback));
  }

  /** Never rejects. */
  ended(): Promise<Outcome<T>> {
    return new Promise((resolve) => this.whenDone(resolve));
  }

  /** Throws, and leaves the operation running, if it waits for this very thread. */
  blockUntil(milestone: Milestone): void {
    if (this.#handle !== undefined) blockUntil(this.#handle, milestone, this.#options.context);
    this.update();
  }

  /** Catches up with the engine, without waiting for the event loop. */
  update(): void {
    if (this.#handle !== undefined) this.#poll(this.#handle);
    // One by one, so that a callback which calls `update` has the remaining ones run first.
    while (this.outcome && this.#onDone.length > 0) this.#onDone.shift()?.();
  }

  #poll(handle: Pending<T>): void {
    const status = engine().operation.poll(handle);
    if (status.done) {
      this.#handle = undefined;
      listeners.delete(handle);
      this.#options.signal?.removeEventListener('abort', this.#onAbort);
      this.outcome = this.#outcomeOf(status);
    }
    if (status.released) this.#options.onReleased?.();
    if (status.failure === undefined) this.#progress.report(status.bytesDone);
  }

  /** Fails it, unless it is too late for that. By default with `ABORTED`. */
  abort(why?: ServiceFailure): void {
    if (this.#handle !== undefined) engine().operation.abort(this.#handle, why);
  }

  readonly #onAbort = (): void => this.abort();

  #outcomeOf({ failure, aborted, result, releasedMs = 0, elapsedMs = 0 }: Status<T>): Outcome<T> {
    const { context, signal, hasLines } = this.#options;
    if (failure === undefined) return { result: result as T, releasedMs, elapsedMs };
    return {
      error: aborted ? abortedError(context, signal) : errorFromFailure(failure, context, hasLines),
    };
  }
}

/** A ProgressReporter calls `onProgress` for each change. A broken progress bar must not cost a checkpoint. */
class ProgressReporter {
  #onProgress: Watch['onProgress'];
  readonly #totalBytes: number;
  #reportedBytes = -1;

  constructor(onProgress: Watch['onProgress'], totalBytes = 0) {
    this.#onProgress = onProgress;
    this.#totalBytes = totalBytes;
  }

  get isActive(): boolean {
    return this.#onProgress !== undefined;
  }

  /** `counted` may be past the total, since the engine counts scalars, and whole chunks. */
  report(counted: number): void {
    const [onProgress, totalBytes] = [this.#onProgress, this.#totalBytes];
    const bytes = Math.min(counted, totalBytes);
    if (onProgress === undefined || bytes === this.#reportedBytes) return;
    this.#reportedBytes = bytes;
    try {
      onProgress({ bytes, totalBytes });
    } catch (error) {
      this.#onProgress = undefined;
      warnOf(callerError('onProgress threw and is not called again', error));
    }
  }
}

/** A WatchGroup has several operations look like one to the caller's signal and `onProgress`. */
export class WatchGroup {
  readonly #signal: AbortSignal | undefined;
  readonly #progress: ProgressReporter;
  readonly #controllers: AbortController[] = [];
  #bytes = 0;

  constructor({ signal, onProgress }: Watch, totalBytes: number) {
    this.#signal = signal;
    this.#progress = new ProgressReporter(onProgress, totalBytes);
    signal?.addEventListener('abort', this.#onAbort);
  }

  /** The Watch of one more operation. */
  add(): Watch {
    let before = 0;
    const onProgress: Watch['onProgress'] = ({ bytes }) => {
      this.#bytes += bytes - before;
      before = bytes;
      this.#progress.report(this.#bytes);
    };
    const controller = this.#signal && new AbortController();
    if (controller) this.#controllers.push(controller);
    if (this.#signal?.aborted) this.#onAbort();
    return {
      signal: controller?.signal,
      onProgress: this.#progress.isActive ? onProgress : undefined,
    };
  }

  /** Reports that all is done, whatever the operations have counted. */
  complete(): void {
    this.#progress.report(Infinity);
  }

  end(): void {
    this.#signal?.removeEventListener('abort', this.#onAbort);
  }

  readonly #onAbort = (): void => {
    for (const controller of this.#controllers) controller.abort(this.#signal?.reason);
  };
}

export function resultOf<T>(outcome: Outcome<T>): T {
  if (outcome.error) throw outcome.error;
  return outcome.result;
}

export async function runOperation<T>(options: OperationOptions, start: Start<T>): Promise<T> {
  return resultOf(await new Operation(options, start).ended());
}
