import type { Failure, Handle } from './binding.js';

export interface StepFiles {
  readonly isStep: boolean;
  /** Empty if the texts can be trusted. */
  readonly damage: string;
  readonly stepText: string;
  readonly metricsText: string;
  readonly names: readonly string[];
}

/** The paths of steps to remove, provided that those that were counted on all exist. */
export interface CarePlan {
  readonly expired: readonly string[];
  readonly needed: readonly string[];
}

export interface Aftercare {
  /** Of the expired, those that are gone now; and of the needed. */
  readonly removed: readonly string[];
  readonly missing: readonly string[];
  readonly damage: readonly Failure[];
  /** After a mirror: whether the step is there now, and what kept the pruning from ending. */
  readonly mirrored?: boolean;
  readonly failure?: Failure;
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
  closeRun(run: number): Handle<unknown>;
  listNames(directory: string): Handle<string[]>;
  stepExists(path: string): Handle<boolean>;
  readSteps(paths: readonly string[]): Handle<StepFiles[]>;
  removeSteps(run: number, paths: readonly string[]): Handle<number>;
  /** Once the save has committed: scrubs and prunes. */
  takeCareAfter(run: number, save: number, plan: CarePlan): Handle<Aftercare>;
  /** Once the save `after` has committed: copies a step, and then scrubs and prunes both runs. */
  mirrorStep(
    request: CarePlan & { run: number; mirror: number; step: string; after: number | undefined },
  ): Handle<Aftercare>;
  /** The leftovers of saves to paths directly in `directory`. */
  sweep(directory: string, dryRun: boolean): Handle<Leftover[]>;
  /** For the whole process. The settings come back with each request to the service `s3`. */
  configureS3(settings: string, leaseMs: number): void;
  countSignal(signal: number, forward: boolean): number;
  stopCounting(handle: number): void;
  signalCount(signal: number): number;
}
