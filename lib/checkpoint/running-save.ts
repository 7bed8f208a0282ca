import { writeSync } from 'node:fs';
import { warnThatPinningWasRefused } from '../device/device.js';
import type { Saved } from '../engine/binding.js';
import { Operation, type Outcome, type Start, type Watch } from '../engine/operation.js';
import type { CheckpointError } from '../support/error.js';
import { printable } from '../support/text.js';
import type { Commit, CommitState, SaveReport } from './commit-future.js';

/** Saves that are running, or have failed with nobody looking. */
const unfinished = new Set<RunningSave>();
let watchingExit = false;

function reportUnfinished(exitCode: number): void {
  const lines = [...unfinished].flatMap((save) => save.lastWords() ?? []);
  if (lines.length === 0) return;
  if (!exitCode) process.exitCode = 1;
  try {
    writeSync(2, lines.map((line) => `tensorkeep: ${line}\n`).join(''));
  } catch {
    // With no standard error, the exit code is all that can be said.
  }
}

/** Resolves when this thread's running saves to a path have ended, however they end. */
export async function savesTo(path: string): Promise<void> {
  await Promise.allSettled(
    [...unfinished].filter((save) => save.path === path).map((save) => save.outcome),
  );
}

export interface SaveFacts extends Watch {
  readonly path: string;
  readonly bytes: number;
  readonly bytesByDevice: Readonly<Record<string, number>>;
  /** `performance.now()` when `save()` was called. */
  readonly calledAt: number;
}

/** Follows one save through the engine, and sees to it that a failure is never lost. */
export class RunningSave implements Commit {
  readonly path: string;
  readonly outcome: Promise<SaveReport>;
  readonly released: Promise<void>;
  readonly #operation: Operation<Saved>;
  #state: CommitState = 'pending';
  #error: CheckpointError | undefined;
  #observed = false;

  constructor(
    { path, bytes, bytesByDevice, calledAt, signal, onProgress }: SaveFacts,
    start: Start<Saved>,
  ) {
    let onReleased = (): void => {};
    let settle = (_outcome: Outcome<Saved>): void => {};
    let blockedMs = 0;
    const planningMs = performance.now() - calledAt;
    this.path = path;
    this.released = new Promise((resolve) => {
      onReleased = resolve;
    });
    this.outcome = new Promise((resolve, reject) => {
      settle = (outcome) => {
        this.#end(outcome.error);
        if (outcome.error) return reject(outcome.error);
        if (outcome.result.pinningRefused) warnThatPinningWasRefused();
        const totalMs = Math.max(blockedMs, planningMs + outcome.elapsedMs);
        resolve({
          path,
          bytes,
          storedBytes: outcome.result.storedBytes,
          blockedMs,
          totalMs,
          bytesByDevice: { ...bytesByDevice },
        });
      };
    });
    const context = `Cannot save ${path}`;
    this.#operation = new Operation(
      { context, totalBytes: bytes, signal, onProgress, onReleased },
      start,
      settle,
    );
    if (this.#state === 'pending') unfinished.add(this);
    if (!watchingExit) process.on('exit', reportUnfinished);
    watchingExit = true;
    blockedMs = performance.now() - calledAt;
  }

  state(): CommitState {
    this.#operation.update();
    return this.#state;
  }

  markObserved(): void {
    this.#observed = true;
    if (this.#state !== 'pending') unfinished.delete(this);
  }

  /** What must be said about it as the process exits, when no promise can be heard any more. */
  lastWords(): string | undefined {
    if (this.state() === 'pending') {
      return `exiting while the save of ${printable(this.path)} is still running; await it before process.exit()`;
    }
    return this.#error && `a save failed and nobody awaited it. ${this.#error.message}`;
  }

  #end(error: CheckpointError | undefined): void {
    this.#state = error ? 'failed' : 'committed';
    this.#error = error?.code === 'ABORTED' ? undefined : error; // Whoever aborted it knows.
    if (this.#observed || this.#error === undefined) unfinished.delete(this);
  }
}
