import type { Failure, Handle } from './binding.js';

/** What can be learnt of a path without reading a tensor. native/format/step_reader.h explains it. */
export interface StepFiles {
  readonly kind: 'absent' | 'directory' | 'file' | 'brokenLink';
  readonly head?: Buffer;
  readonly size: number;
  readonly names: readonly string[];
  readonly directories: readonly { readonly name: string; readonly names: readonly string[] }[];
  readonly isSealed: boolean;
  readonly stepText: string;
  readonly metricsText: string;
  readonly notesText: string;
  readonly damage?: Failure;
  readonly loss?: Failure;
}

/** native/run/run.h explains these. */
export interface RunOptions {
  readonly isMirror: boolean;
  /** The run's mirror, or the mirror's run, or ''. Its readers limit a directory that is new. */
  readonly counterpart: string;
  readonly isFollower: boolean;
  readonly keepsLastFinite: boolean;
  readonly keepsAll: boolean;
}

/** native/commit/foreign_files.h explains this. */
export interface StepOutline {
  readonly path: string;
  readonly trees: readonly string[];
  readonly files: readonly string[];
}

/** A file or directory that was set aside. */
export interface Moved {
  readonly from: string;
  readonly to: string;
}

/** native/run/retention_job.h explains these two. */
export interface RetentionRequest {
  readonly run: number;
  readonly mirror: number | undefined;
  readonly step: string;
  /** The step's save, unless that has ended. */
  readonly after: number | undefined;
  readonly expired: readonly StepOutline[];
  readonly needed: readonly string[];
}

export interface RetentionResult {
  readonly mirrored: boolean;
  readonly skipped: boolean;
  readonly removed: readonly string[];
  readonly setAside: readonly Moved[];
  readonly missing: readonly string[];
  readonly damage: readonly Failure[];
  readonly pruneFailure?: Failure;
}

/** What one save, or one removal, has lying about. */
export interface Leftover {
  readonly paths: readonly string[];
  /**
   * `dead`: removed, unless it is a dry run. `live`: its lock is held. `unknown`: there are no locks
   * here, or no permission. `displaced`: it has the only checkpoint of its path.
   */
  readonly state: 'dead' | 'live' | 'unknown' | 'displaced';
  /** On a store, where the data files lie outside `paths`. Without unfinished uploads. */
  readonly bytes?: number;
}

/** The part of the addon that looks after the directory of a run. */
export interface RunBinding {
  /** Locks a run's directory. */
  openRun(path: string, options: RunOptions): Handle<number>;
  closeRun(run: number): Handle<void>;
  /** Whether `openRun` would be refused. It creates nothing. */
  hasWriter(path: string): Handle<boolean>;
  /** The step that the next save is compared with, or ''; and its leaves that are not finite, if known. */
  setLatestStep(
    run: number,
    path: string,
    nonFinite: readonly (readonly [leaf: string, lastFiniteStep: number | null])[] | undefined,
  ): void;
  listRun(directory: string): Handle<string[]>;
  stepExists(path: string): Handle<boolean>;
  readSteps(directory: string, paths: readonly string[]): Handle<StepFiles[]>;
  /** What lies in a step and is no part of it, relative to the step. */
  findForeignFiles(step: StepOutline): Handle<string[]>;
  /** The result lists the steps' foreign files, which are set aside. */
  removeSteps(run: number, steps: readonly StepOutline[]): Handle<Moved[]>;
  /** Moves whatever is at a path of the run out of the way. Gives its new path, or '' if it is absent. */
  setAside(run: number, path: string): Handle<string>;
  /** Copies a step to the mirror if there is one, scrubs, and prunes. */
  retain(request: RetentionRequest): Handle<RetentionResult>;
  /** The leftovers of saves to paths directly in `directory`. */
  sweep(directory: string, dryRun: boolean): Handle<Leftover[]>;
}
