import { engine, listeners } from '../engine/engine.js';
import { runOperation } from '../engine/operation.js';
import type { Moved, RunOptions, StepOutline } from '../engine/run-binding.js';
import { connectTo, localPathOf } from '../storage/location.js';
import { recordOf, type StepInfo } from './step-info.js';

/** Locks on a store, which do not end with their process. */
const leased = new Set<number>();

/** Spares the next process the wait for a lock to lapse, unless a write may still be on its way. */
function releaseAtExit(): void {
  if (listeners.size > 0) return;
  for (const run of leased) engine().block(engine().closeRun(run), 'done', 2000);
}

/** The directory of a run, held for writing; by a follower in a cluster, under the primary's lock. */
export class RunLock {
  readonly #path: string;
  readonly #handle: number;

  /** Whether `take` would be refused now. Changes nothing. */
  static isTaken(path: string): Promise<boolean> {
    return runOperation({ context: `Cannot open ${path}` }, (addon) => addon.hasWriter(path));
  }

  static async take(path: string, given: Partial<RunOptions> = {}): Promise<RunLock> {
    const options = {
      isMirror: false,
      counterpart: '',
      isFollower: false,
      keepsLastFinite: true,
      keepsAll: false,
      ...given,
    };
    const context = `Cannot open ${path}`;
    return new RunLock(
      path,
      await runOperation({ context }, (addon) => addon.openRun(path, options)),
    );
  }

  private constructor(path: string, handle: number) {
    this.#path = path;
    this.#handle = handle;
    if (!localPathOf(path) && leased.add(handle).size === 1) process.on('exit', releaseAtExit);
  }

  /** For the engine. */
  get handle(): number {
    connectTo(this.#path);
    return this.#handle;
  }

  /** Removes steps in the order given. Gives their foreign files, which are set aside. */
  remove(steps: readonly StepOutline[]): Promise<Moved[]> {
    return runOperation({ context: 'Cannot delete a step' }, (addon) =>
      addon.removeSteps(this.handle, steps),
    );
  }

  /** Moves what is at a path of the run out of its way. Gives the new path, or '' if nothing was there. */
  setAside(path: string): Promise<string> {
    return runOperation({ context: `Cannot set ${path} aside` }, (addon) =>
      addon.setAside(this.handle, path),
    );
  }

  /** The step that the next save is compared with, for what is unchanged and what is no longer finite. */
  setLatest(info: StepInfo | undefined): void {
    engine().setLatestStep(this.handle, info?.path ?? '', info && recordOf(info).notes.nonFinite);
  }

  /** Never fails: a lock that a store does not take back lapses. */
  async release(): Promise<void> {
    if (leased.delete(this.#handle) && leased.size === 0) process.off('exit', releaseAtExit);
    await runOperation({ context: `Cannot close ${this.#path}` }, (addon) =>
      addon.closeRun(this.handle),
    ).catch(() => {});
  }
}
