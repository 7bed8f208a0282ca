import type { Failure, Handle } from './binding.js';

export interface StepFiles {
  readonly isStep: boolean;
  /** Empty if the texts can be trusted. */
  readonly damage: string;
  readonly stepText: string;
  readonly metricsText: string;
  readonly names: readonly string[];
}

export interface Aftercare {
  readonly pruned: boolean;
  readonly damage: readonly Failure[];
}

/** The part of the addon that looks after the directory of a run. */
export interface RunBinding {
  /** Locks a run's directory. */
  openRun(path: string): Handle<number>;
  closeRun(run: number): void;
  readSteps(paths: readonly string[]): Handle<StepFiles[]>;
  removeSteps(run: number, paths: readonly string[]): Handle<number>;
  /** Once the save has committed: scrubs, and removes `doomed` if all of `needed` exist. */
  takeCareAfter(
    run: number,
    save: number,
    doomed: readonly string[],
    needed: readonly string[],
  ): Handle<Aftercare>;
  countSignal(signal: number, forward: boolean): number;
  stopCounting(handle: number): void;
  signalCount(signal: number): number;
}
