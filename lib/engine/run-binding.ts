import type { Failure, Handle } from './binding.js';

export interface StepFiles {
  readonly isStep: boolean;
  /** Empty if the texts can be trusted. */
  readonly damage: string;
  readonly stepText: string;
  readonly metricsText: string;
  readonly names: readonly string[];
}

/** native/run/retention_job.h explains these two. */
export interface RetentionRequest {
  readonly run: number;
  readonly mirror: number | undefined;
  readonly step: string;
  /** The step's save, unless that has ended. */
  readonly after: number | undefined;
  readonly expired: readonly string[];
  readonly needed: readonly string[];
}

export interface RetentionResult {
  readonly mirrored: boolean;
  readonly removed: readonly string[];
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
  openRun(path: string): Handle<number>;
  closeRun(run: number): Handle<void>;
  listRun(directory: string): Handle<string[]>;
  stepExists(path: string): Handle<boolean>;
  readSteps(directory: string, paths: readonly string[]): Handle<StepFiles[]>;
  removeSteps(run: number, paths: readonly string[]): Handle<void>;
  /** Copies a step to the mirror if there is one, scrubs, and prunes. */
  retain(request: RetentionRequest): Handle<RetentionResult>;
  /** The leftovers of saves to paths directly in `directory`. */
  sweep(directory: string, dryRun: boolean): Handle<Leftover[]>;
}
