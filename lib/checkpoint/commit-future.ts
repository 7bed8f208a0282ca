/**
 * The phases say where a save's time went. They may overlap, so each counts from the end of the one
 * before.
 */
export interface SavePhases {
  /** The time to walk and describe the tree. In a manager it includes waiting for room. */
  readonly planMs: number;
  /** The time until the tensors were released. */
  readonly snapshotMs: number;
  /** The time spent waiting for an earlier step of the run. */
  readonly queueMs: number;
  /** The time to encode and write the chunks. */
  readonly writeMs: number;
  /** The time to write the index, sync, publish, and remove what was replaced. */
  readonly commitMs: number;
}

/** A SaveReport describes a save that has committed. */
export interface SaveReport {
  /** The checkpoint's absolute path. */
  readonly path: string;
  /** The size of the tensors in memory. */
  readonly bytes: number;
  /** The size of the checkpoint's files. */
  readonly storedBytes: number;
  /** How many of the stored bytes were written, and not shared with an earlier step or a base. */
  readonly writtenBytes: number;
  /** Where the time went. */
  readonly phases: SavePhases;
  /** How long `save()` took to return. */
  readonly blockedMs: number;
  /** The time from the call until the checkpoint was durable. */
  readonly totalMs: number;
  /** How many of the bytes were taken from each device; ordinary memory is `host`. */
  readonly bytesByDevice: Readonly<Record<string, number>>;
  /** How many of the bytes fitted in the GPUs' own memory, with `snapshot: 'device'`. Otherwise 0. */
  readonly deviceSnapshotBytes: number;
}

/** The state of a save: under way, durable, or failed. */
export type CommitState = 'pending' | 'committed' | 'failed';

/** The save behind a future. */
export interface Commit {
  /** Calls one of the two as soon as the save has ended: perhaps at once. */
  whenEnded(onCommit: (report: SaveReport) => void, onFailure: (error: Error) => void): void;
  released(): Promise<void>;
  blockUntilReleased(): void;
  state(): CommitState;
  /** Someone is going to hear of the outcome. */
  markObserved(): void;
}

/**
 * Whether the handler of an unobserved failure is still queued. In a loop that never yields, all of
 * those would stay queued, so later futures reject only when they are asked.
 */
let isSilencing = false;

/**
 * A CommitFuture is a promise of a {@link SaveReport}, which resolves once the checkpoint is
 * durable. Nobody has to await it: the save goes on by itself, and keeps the process alive. A
 * failure that nobody has awaited is not an unhandled rejection. It is printed when the process
 * exits, and the exit code is not zero.
 *
 * @example
 * const weights = new Float32Array(1000);
 * const commit = save('checkpoint', { weights }, { snapshot: 'borrow' });
 * await commit.released;
 * weights.fill(1);
 * await commit;
 * commit.state; // => 'committed'
 */
export class CommitFuture extends Promise<SaveReport> {
  readonly #commit: Commit;
  /** Set while a failure waits for someone to ask. */
  #reject: (() => void) | undefined;
  #isObserved = false;

  /** @internal */
  constructor(commit: Commit) {
    let settlers!: [(report: SaveReport) => void, (error: Error) => void];
    super((...given) => {
      settlers = given;
    });
    const [resolve, reject] = settlers;
    this.#commit = commit;
    commit.whenEnded(resolve, (error) => {
      this.#reject = () => reject(error);
      if (this.#isObserved) this.#reject();
      else if (!isSilencing) this.#rejectInSilence();
    });
  }

  /** An unhandled rejection would end the training. */
  #rejectInSilence(): void {
    isSilencing = true;
    super.then(undefined, () => {
      isSilencing = false;
    });
    this.#reject?.();
  }

  /** @internal */
  static override get [Symbol.species](): PromiseConstructor {
    return Promise;
  }

  /** The state of the save, which is current even in a loop that never yields. */
  get state(): CommitState {
    return this.#commit.state();
  }

  /**
   * Resolves once the tree's tensors may be changed again. It never rejects, even if the save
   * fails.
   */
  get released(): Promise<void> {
    return this.#commit.released();
  }

  /** Blocks until `released` would resolve. It is for a loop that never yields. */
  releasedSync(): void {
    this.#commit.blockUntilReleased();
  }

  /**
   * Works as on any promise. A failure is then the caller's to handle, and is not printed at exit.
   */
  // biome-ignore lint/suspicious/noThenProperty: `await`, `catch` and `finally` all come through here.
  override then<Fulfilled = SaveReport, Rejected = never>(
    onFulfilled?: ((report: SaveReport) => Fulfilled | PromiseLike<Fulfilled>) | null,
    onRejected?: ((reason: unknown) => Rejected | PromiseLike<Rejected>) | null,
  ): Promise<Fulfilled | Rejected> {
    this.#commit.markObserved();
    this.#isObserved = true;
    this.#reject?.();
    return super.then(onFulfilled, onRejected);
  }
}
