import { engine, listeners } from '../engine/engine.js';
import { runOperation } from '../engine/operation.js';
import type { Held, Moved, RunOptions, StepOutline } from '../engine/records.js';
import { childOf, connectTo } from '../storage/location.js';
import { outlineOf } from './layout.js';
import type { RemovalPlan, Run } from './run.js';
import { isSound, recordOf } from './step-info.js';
import type { NumberedEntry } from './survey.js';

/** The engine removes this many steps in one call, so an interruption need not wait for more. */
const STEPS_AT_ONCE = 500;

/** The locks that are held. One that is a lease does not end with its process. */
const held = new Set<Held<'run'>>();

/** Spares the next process the wait for a lock to lapse, unless a write may still be on its way. */
function releaseAtExit(): void {
  if (listeners.size > 0) return;
  for (const run of held) engine().operation.block(engine().run.close(run), 'done', 2000);
}

/** What was moved to `set-aside`: an entry, or without `entry` a foreign file of a deleted step. */
export interface MovedAside extends Moved {
  readonly entry?: NumberedEntry;
}

/** A RunLock holds a run and its mirror for writing. A follower's holds nothing, and has no mirror. */
export class RunLock {
  /** The engine's handles, by the path of each place. */
  readonly #handles = new Map<string, Held<'run'>>();
  readonly #run: Run;

  /** Whether `take` would be refused now. Changes nothing. */
  static async isTaken({ path, mirrorPath }: Run): Promise<boolean> {
    const hasWriter = (place: string): Promise<boolean> =>
      runOperation({ context: `Cannot open ${place}` }, (addon) => addon.run.hasWriter(place));
    return (await hasWriter(path)) || (mirrorPath !== undefined && hasWriter(mirrorPath));
  }

  static async take(run: Run, { isFollower = false } = {}): Promise<RunLock> {
    const { path, mirrorPath, ledger } = run;
    const lock = new RunLock(run);
    const keepsAll = ledger.keepsAll && mirrorPath === undefined;
    const options = { isFollower, keepsLastFinite: ledger.keepsLastFinite, keepsAll };
    try {
      await lock.#open(path, { ...options, isMirror: false, counterpart: mirrorPath ?? '' });
      if (mirrorPath && !isFollower)
        await lock.#open(mirrorPath, { ...options, isMirror: true, counterpart: path });
    } catch (error) {
      await lock.release();
      throw error;
    }
    return lock;
  }

  private constructor(run: Run) {
    this.#run = run;
  }

  /** The engine's handle of the run's own directory. */
  get handle(): Held<'run'> {
    return this.#handleOf(this.#run.path);
  }

  get mirrorHandle(): Held<'run'> | undefined {
    const { mirrorPath = '' } = this.#run;
    return this.#handles.has(mirrorPath) ? this.#handleOf(mirrorPath) : undefined;
  }

  /** Tells the engine the steps of the run's reading, which the next save goes on from. */
  setSteps(): void {
    const { steps, surveys } = this.#run.reading;
    const sound = steps.filter(isSound).map((info) => ({ path: info.path, ...recordOf(info) }));
    const banked = ({ path, notes }: Pick<NumberedEntry, 'path' | 'notes'>) => ({
      path,
      bank: notes.bank ?? 0,
    });
    engine().run.setSteps(this.handle, sound.map(banked), sound.at(-1)?.notes.watched);
    const copies = surveys.at(1)?.steps.filter(({ condition }) => condition === 'sound') ?? [];
    const mirror = this.mirrorHandle;
    if (mirror !== undefined) engine().run.setSteps(mirror, copies.map(banked), undefined);
  }

  writeHistory(place: string, text: string): Promise<void> {
    return runOperation({ context: `Cannot write the history of ${place}` }, (addon) =>
      addon.run.writeHistory(this.#handleOf(place), text),
    );
  }

  /** Moves entries out of the run's way, in the order given. */
  async setAside(entries: readonly NumberedEntry[]): Promise<MovedAside[]> {
    const moved: MovedAside[] = [];
    for (const entry of entries) {
      const to = await runOperation({ context: `Cannot set ${entry.path} aside` }, (addon) =>
        addon.run.setAside(this.#handleOf(this.#placeOf(entry)), entry.path),
      );
      if (to !== '') moved.push({ from: entry.path, to, entry });
    }
    return moved;
  }

  /** Carries out a plan for the run's reading, which is out of date afterwards. */
  async carryOut(plan: RemovalPlan, signal?: AbortSignal): Promise<MovedAside[]> {
    // The history has to tell of the removal before any step is gone. But once both places have it,
    // only its place in `set-aside` says that a step is abandoned.
    const abandoned = new Set(plan.withdrawn.length > 0 ? this.#run.reading.abandoned : []);
    const moved = await this.setAside([...abandoned]);
    await this.#run.recordRemoval(this, plan);
    moved.push(...(await this.setAside(plan.setAside.filter((entry) => !abandoned.has(entry)))));
    for (const place of this.#handles.keys()) {
      const steps: StepOutline[] = plan.deleted
        .filter((entry) => this.#placeOf(entry) === place)
        .map(({ path, layout }) => outlineOf(path, layout));
      for (let i = 0; i < steps.length && !signal?.aborted; i += STEPS_AT_ONCE) {
        const files = await runOperation({ context: 'Cannot delete a step' }, (addon) =>
          addon.run.removeSteps(this.#handleOf(place), steps.slice(i, i + STEPS_AT_ONCE)),
        );
        moved.push(...files);
      }
    }
    return moved;
  }

  /** Never fails: a lock that a store does not take back lapses. */
  async release(): Promise<void> {
    const closing = [...this.#handles].map(([place, handle]) => {
      if (held.delete(handle) && held.size === 0) process.off('exit', releaseAtExit);
      return runOperation({ context: `Cannot close ${place}` }, (addon) =>
        addon.run.close(this.#handleOf(place)),
      );
    });
    await Promise.allSettled(closing);
  }

  async #open(place: string, options: RunOptions): Promise<void> {
    const context = `Cannot open ${place}`;
    const handle = await runOperation({ context }, (addon) => addon.run.open(place, options));
    this.#handles.set(place, handle);
    if (held.add(handle).size === 1) process.on('exit', releaseAtExit);
  }

  #handleOf(place: string): Held<'run'> {
    connectTo(place);
    return this.#handles.get(place) as Held<'run'>;
  }

  #placeOf({ name, path }: NumberedEntry): string {
    const run = this.#run;
    return path === childOf(run.path, name) ? run.path : (run.mirrorPath as string);
  }
}
