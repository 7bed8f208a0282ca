import { writeSync } from 'node:fs';
import type { CheckpointError } from '../base/error.js';
import { events } from '../base/events.js';
import { printable } from '../base/text.js';
import { warnThatPinningWasRefused } from '../device/device.js';
import type { Saved } from '../engine/binding.js';
import { Operation, type Outcome, type Start, type Watch } from '../engine/operation.js';
import type { Node } from '../tree/node.js';
import type { Commit, CommitState, SaveReport } from './commit-future.js';
import { warnOfSlowSave } from './slow-save.js';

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

export function catchUpWithSaves(): void {
  for (const save of unfinished) {
    if (save.state() === 'pending') return; // Later ones have seldom ended.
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
  /** The structure of each item. */
  readonly roots: ReadonlyMap<string, Node>;
  readonly warnAfterMs: number | false;
  /** `performance.now()` when `save()` was called. */
  readonly calledAt: number;
  /** These are called as soon as it is known, without waiting for a promise. */
  readonly onReleased: () => void;
  readonly onEnd: () => void;
}

function reportOf(
  { path, bytes, bytesByDevice }: Omit<SaveFacts, 'roots'>,
  { result, releasedMs, elapsedMs }: Extract<Outcome<Saved>, { result: Saved }>,
  planMs: number,
  blockedMs: number,
): SaveReport {
  const { storedBytes, writtenBytes } = result;
  const begunMs = Math.max(result.begunMs, releasedMs);
  const writtenMs = Math.max(result.writtenMs, begunMs);
  const phases = {
    planMs,
    snapshotMs: releasedMs,
    queueMs: begunMs - releasedMs,
    writeMs: writtenMs - begunMs,
    commitMs: elapsedMs - writtenMs,
  };
  const totalMs = Math.max(blockedMs, planMs + elapsedMs);
  return {
    path,
    bytes,
    storedBytes,
    writtenBytes,
    blockedMs,
    totalMs,
    phases,
    bytesByDevice: { ...bytesByDevice },
  };
}

/** Follows one save through the engine, and sees to it that a failure is never lost. */
export class RunningSave implements Commit {
  readonly path: string;
  readonly outcome: Promise<SaveReport>;
  readonly released: Promise<void>;
  readonly operation: Operation<Saved>;
  #state: CommitState = 'pending';
  #error: CheckpointError | undefined;
  #observed = false;

  constructor({ roots: allRoots, ...facts }: SaveFacts, start: Start<Saved>) {
    const { path, bytes, calledAt, signal, onProgress } = facts;
    const roots = new Map(allRoots); // Emptied at the end, since the caller may keep the future for long.
    let onReleased = (): void => {};
    let settle = (_outcome: Outcome<Saved>): void => {};
    let blockedMs = 0;
    const planningMs = performance.now() - calledAt;
    this.path = path;
    this.released = new Promise((resolve) => {
      onReleased = () => {
        facts.onReleased();
        resolve();
      };
    });
    this.outcome = new Promise((resolve, reject) => {
      settle = (outcome) => {
        this.#end(outcome.error);
        facts.onEnd();
        if (outcome.error) {
          events.saveEnd.publish({ path, error: outcome.error });
          return reject(outcome.error);
        }
        const report = reportOf(facts, outcome, planningMs, blockedMs);
        if (outcome.result.pinningRefused) warnThatPinningWasRefused();
        if (facts.warnAfterMs !== false && report.totalMs > facts.warnAfterMs)
          warnOfSlowSave(report, roots);
        roots.clear();
        events.saveEnd.publish({ path, report });
        resolve(report);
      };
    });
    const context = `Cannot save ${path}`;
    this.operation = new Operation(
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
    this.operation.update();
    return this.#state;
  }

  markObserved(): void {
    this.#observed = true;
    if (this.#state !== 'pending') unfinished.delete(this);
  }

  /** Its failure, if nobody has heard of that. Now someone has. */
  takeUnobservedError(): CheckpointError | undefined {
    const error = this.#observed ? undefined : this.#error;
    this.markObserved();
    return error;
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
