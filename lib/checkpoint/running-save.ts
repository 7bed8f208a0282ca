// A save from its start in the engine to its commit, and the warnings about one that is slow.

import { writeSync } from 'node:fs';
import { type CallSite, events, warn, warnOf } from '../base/diagnostics.js';
import type { CheckpointError } from '../base/error.js';
import { formatBytes, printable } from '../base/text.js';
import { blockUntil, errorFromFailure } from '../engine/engine.js';
import { Operation, type Outcome, type Start, type Watch } from '../engine/operation.js';
import type { Failure, Saved } from '../engine/records.js';
import { failureOf } from '../engine/service.js';
import type { Loans } from '../tree/adapters.js';
import { deviceSupport } from '../tree/sharded.js';
import { formatPath, type Primitive, type Tree } from '../tree/table.js';
import type { Commit, CommitState, SavePhases, SaveReport } from './commit-future.js';

/** A Subtree is a part of a saved tree, with what it holds. */
interface Subtree {
  readonly path: readonly Primitive[];
  readonly bytes: number;
  readonly leaves: number;
  readonly values: number;
  /** The subtrees in it, which are worked out when they are asked for. */
  children(): Subtree[];
}

function subtreeOf(tree: Tree, row: number, path: readonly Primitive[]): Subtree {
  if (tree.types[row].tag === 'instance') return subtreeOf(tree, row + 1, path);
  let [bytes, leaves, values] = [0, 0, 0];
  for (let at = row; at < tree.ends[row]; at++) {
    const type = tree.types[at];
    if (type.tag === 'array') bytes += type.bytes;
    if (type.tag === 'value') values++;
    if (tree.ends[at] === at + 1) leaves++;
  }
  const children = (): Subtree[] =>
    tree.childrenOf(row).map((child) => subtreeOf(tree, child, [...path, tree.keys[child]]));
  return { path, bytes, leaves, values, children };
}

/** The roots of a save's trees, which are given by item name. */
const rootsOf = (trees: ReadonlyMap<string, Tree>): Subtree[] =>
  [...trees].map(([item, tree]) => subtreeOf(tree, 0, trees.size > 1 && item !== '' ? [item] : []));

/** A leaf costs about as much time as this many bytes do. */
const weightOf = ({ bytes, leaves }: Subtree): number => bytes + 20_000 * leaves;

/** Goes down for as long as one child has more than a share of some measure. */
function narrow(part: Subtree, measure: (part: Subtree) => number, share: number): Subtree {
  const most = part.children().find((child) => measure(child) > share * measure(part));
  return most ? narrow(most, measure, share) : part;
}

const advice: Record<keyof SavePhases, string> = {
  planMs:
    'The tree has very many leaves: keep long lists of numbers in typed arrays, and leave out what need not be saved.',
  snapshotMs:
    "Raise the memoryBudget of configure() until the state fits, or save with snapshot: 'borrow'.",
  queueMs: 'It waited for earlier saves: save less often, or set whenBusy.',
  writeMs:
    'Leave out or share what is heavy, use a faster disk or more threads, or lower the compression level.',
  commitMs:
    'Syncing and replacing files is slow on this file system: save less often, or to a local disk.',
};

let warned = false;

/** Says once where the time of a slow save went. */
function warnOfSlowSave(
  { path, totalMs, phases }: SaveReport,
  trees: ReadonlyMap<string, Tree>,
): void {
  if (warned) return;
  warned = true;
  const times = Object.entries(phases) as [keyof SavePhases, number][];
  const [slowest] = times.reduce((a, b) => (b[1] > a[1] ? b : a));
  const parts = rootsOf(trees).flatMap((root) => (root.leaves > 1 ? root.children() : root));
  const heaviest = parts
    .sort((a, b) => weightOf(b) - weightOf(a))
    .slice(0, 5)
    .map((part) => narrow(part, weightOf, 0.8));
  const seconds = (ms: number): string => `${(ms / 1000).toFixed(2)} s`;
  warn('TENSORKEEP_SLOW_SAVE', `Saving ${path} took ${seconds(totalMs)}.`, {
    detail: [
      `Time: ${times.map(([phase, ms]) => `${phase.slice(0, -2)} ${seconds(ms)}`).join(', ')}.`,
      'Heaviest paths:',
      ...heaviest.map(
        (part) =>
          `  ${formatPath(part.path)}: ${formatBytes(part.bytes)} in ${part.leaves} ${part.leaves === 1 ? 'leaf' : 'leaves'}`,
      ),
      advice[slowest],
      'This is said once. warnAfterMs sets the threshold, and false turns it off.',
    ],
  });
}

/** Fewer primitives than this cost too little to speak of. */
const MANY_VALUES = 10_000;

/** About what Orbax's layout stores for each primitive, and the bytes that save in the same time. */
const BYTES_PER_VALUE = 200;
const TIME_PER_VALUE_IN_BYTES = 5000;

let warnedOfPlainLeaves = false;

/** Says once that most of a save's size or time went to primitives, each of which is stored by itself. */
function warnOfPlainLeaves(
  { path, bytes, storedBytes }: SaveReport,
  trees: ReadonlyMap<string, Tree>,
  valueCount: number,
): void {
  if (warnedOfPlainLeaves || valueCount < MANY_VALUES) return;
  const isMostOfSize = 2 * valueCount * BYTES_PER_VALUE > storedBytes;
  const isMostOfTime = valueCount * TIME_PER_VALUE_IN_BYTES > bytes;
  if (!isMostOfSize && !isMostOfTime) return;
  warnedOfPlainLeaves = true;
  const most = rootsOf(trees)
    .map((root) => narrow(root, ({ values }) => values, 0.5))
    .reduce((a, b) => (b.values > a.values ? b : a));
  warn(
    'TENSORKEEP_PLAIN_LEAVES',
    `Most of the ${isMostOfSize ? 'size' : 'time'} of saving ${path} went to plain numbers and strings: ${formatPath(most.path)} has ${most.values.toLocaleString('en-US')}.`,
    {
      detail: [
        'Each is stored as an array of its own. Keep numbers in a typed array, or give such data to a CheckpointManager as jsonItems.',
        'This is said once, and warnAfterMs: false turns it off.',
      ],
    },
  );
}

/** Saves that are running, and those that have failed with nobody looking. */
const running = new Set<RunningSave>();
const unobservedFailures = new Set<RunningSave>();
let watchingExit = false;

function reportUnfinished(exitCode: number): void {
  const lines = [...unobservedFailures, ...running].flatMap((save) => save.exitWarning() ?? []);
  if (lines.length === 0) return;
  if (!exitCode) process.exitCode = 1;
  try {
    writeSync(2, lines.map((line) => `tensorkeep: ${line}\n`).join(''));
  } catch {
    // With no standard error, the exit code is all that can be said.
  }
}

/**
 * Concludes the saves that have ended, without the event loop. Saves end in about the order of their
 * calls, so it stops at the 16th that is still running; a long queue would otherwise cost quadratic time.
 */
export function catchUpWithSaves(): void {
  let pending = 0;
  for (const save of running) if (save.state() === 'pending' && ++pending === 16) return;
}

let lastBaseFailure: string | undefined;

/** Warns that the base cannot be used: once for each cause, though every step of a run meets it. */
function warnOfBase(path: string, failure: Failure): void {
  if (failure.message === lastBaseFailure) return;
  lastBaseFailure = failure.message;
  warnOf(errorFromFailure(failure, `Saved ${path} without the help of its base`));
}

export interface SaveFacts extends Watch {
  readonly path: string;
  readonly bytes: number;
  readonly bytesByDevice: Readonly<Record<string, number>>;
  /** How many leaves are primitives. */
  readonly valueCount: number;
  /** The structure of each item. */
  readonly trees: ReadonlyMap<string, Tree>;
  readonly warnAfterMs: number | false;
  /** `performance.now()` when `save()` was called. */
  readonly calledAt: number;
  readonly site?: CallSite;
  /** What it has borrowed from frameworks. */
  readonly loans: Loans;
}

function reportOf(
  { path, bytes, bytesByDevice }: Pick<SaveFacts, 'path' | 'bytes' | 'bytesByDevice'>,
  { result, releasedMs, elapsedMs }: Extract<Outcome<Saved>, { result: Saved }>,
  planMs: number,
  blockedMs: number,
): SaveReport {
  const { storedBytes, writtenBytes, deviceSnapshotBytes } = result;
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
    deviceSnapshotBytes,
  };
}

/** Follows one save through the engine, and sees to it that a failure is never lost. */
export class RunningSave implements Commit {
  readonly path: string;
  readonly operation: Operation<Saved>;
  /** Dropped at the end, since the caller may keep the future for long. */
  #facts: SaveFacts | undefined;
  readonly #planningMs: number;
  #blockedMs = 0;
  #report: SaveReport | undefined;
  #observed = false;
  #isReleased = false;
  #released: Promise<void> | undefined;
  #onReleased: (() => void) | undefined;

  /** Starts it. Call `returnToCaller` next. */
  constructor(facts: SaveFacts, start: Start<Saved>) {
    const { path, bytes: totalBytes, calledAt, signal, onProgress } = facts;
    this.path = path;
    this.#facts = facts;
    this.#planningMs = performance.now() - calledAt;
    const onReleased = this.#release.bind(this);
    this.operation = new Operation(
      { context: `Cannot save ${path}`, totalBytes, signal, onProgress, onReleased },
      start,
    );
    running.add(this);
    if (!watchingExit) process.on('exit', reportUnfinished);
    watchingExit = true;
  }

  /**
   * Blocks until the tensors are released. It does not poll, since that would call the caller's
   * `onProgress` before `save` has returned.
   */
  blockUntilReleased(): void {
    const { handle } = this.operation;
    if (handle !== undefined) blockUntil(handle, 'released', `Cannot save ${this.path}`);
    this.#release();
  }

  returnToCaller(): void {
    this.#blockedMs = performance.now() - (this.#facts as SaveFacts).calledAt;
    this.operation.whenDone((outcome) => this.#end(outcome));
  }

  /**
   * Gives the save up when the call throws, in place of `returnToCaller`. Nothing is heard of it
   * again.
   */
  withdraw(why: unknown): void {
    running.delete(this);
    this.operation.abort(failureOf(why));
    this.blockUntilReleased();
  }

  state(): CommitState {
    this.operation.update();
    const { outcome } = this.operation;
    return outcome === undefined ? 'pending' : outcome.error ? 'failed' : 'committed';
  }

  whenEnded(onCommit: (report: SaveReport) => void, onFailure: (error: Error) => void): void {
    this.operation.whenDone(({ error }) =>
      error ? onFailure(error) : onCommit(this.#report as SaveReport),
    );
  }

  released(): Promise<void> {
    this.#released ??= new Promise((resolve) => {
      if (this.#isReleased) resolve();
      else this.#onReleased = resolve;
    });
    return this.#released;
  }

  markObserved(): void {
    this.#observed = true;
    unobservedFailures.delete(this);
  }

  /** Gives its error, once, if the save has failed and nobody has awaited it. */
  takeUnobservedError(): CheckpointError | undefined {
    return unobservedFailures.delete(this) ? this.operation.outcome?.error : undefined;
  }

  /** The line to print as the process exits, if the save is unfinished or has failed unobserved. */
  exitWarning(): string | undefined {
    if (this.state() === 'pending')
      return `exiting while the save of ${printable(this.path)} is still running; await it before process.exit()`;
    const error = this.operation.outcome?.error;
    return error && error.code !== 'ABORTED'
      ? `a save failed and nobody awaited it. ${error.message}`
      : undefined;
  }

  #release(): void {
    this.#facts?.loans.endBrief();
    this.#isReleased = true;
    this.#onReleased?.();
  }

  #end(outcome: Outcome<Saved>): void {
    const facts = this.#facts as SaveFacts;
    const { path, warnAfterMs, trees, loans } = facts;
    this.#release();
    this.#facts = undefined;
    running.delete(this);
    loans.end();
    if (outcome.error) {
      facts.site?.blame(outcome.error);
      // Whoever aborted it knows.
      if (!this.#observed && outcome.error.code !== 'ABORTED') unobservedFailures.add(this);
      events.saveEnd.publish({ path, error: outcome.error });
      return;
    }
    const report = reportOf(facts, outcome, this.#planningMs, this.#blockedMs);
    this.#report = report;
    if (outcome.result.pinningRefused) deviceSupport.get().warnThatPinningWasRefused();
    if (warnAfterMs !== false && report.totalMs > warnAfterMs) warnOfSlowSave(report, trees);
    if (warnAfterMs !== false) warnOfPlainLeaves(report, trees, facts.valueCount);
    if (outcome.result.baseFailure) warnOfBase(path, outcome.result.baseFailure);
    events.saveEnd.publish({ path, report });
  }
}
