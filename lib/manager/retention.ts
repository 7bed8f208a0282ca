import { CheckpointError } from '../base/error.js';
import { events } from '../base/events.js';
import { errorFromFailure } from '../engine/engine.js';
import { Operation, type Outcome, type Start } from '../engine/operation.js';
import type { Aftercare, CarePlan } from '../engine/run-binding.js';
import type { Ledger, Pruning } from './ledger.js';
import type { RunLock } from './run-lock.js';
import { type StepInfo, stepExists } from './step-directory.js';

interface Care extends Pruning {
  readonly info: StepInfo;
  readonly operation: Operation<Aftercare>;
  /** Once this is set, `ended` resolves. */
  readonly outcome: () => Outcome<Aftercare> | undefined;
  readonly ended: Promise<Outcome<Aftercare>>;
}

/** What a caretaker needs of the run's writer. */
export interface Saves {
  readonly pending: readonly StepInfo[];
  catchUp(): void;
}

/**
 * Follows what comes after each save: the copy to the mirror, the scrub and the pruning. All of that
 * is handed to the engine with the save, so none of it waits for this thread.
 */
export class Caretaker {
  /** Of pruning. Whoever takes one out reports it. */
  readonly failures: CheckpointError[] = [];
  readonly #ledger: Ledger;
  readonly #saves: Saves;
  readonly #run: RunLock;
  readonly #mirror: RunLock | undefined;
  #cares: Care[] = [];
  /** Steps whose last try at the mirror has failed. */
  readonly #unmirrored = new Map<StepInfo, CheckpointError>();
  #lookingForMissing: Promise<unknown> | undefined;

  constructor(ledger: Ledger, saves: Saves, run: RunLock, mirror: RunLock | undefined) {
    this.#ledger = ledger;
    this.#saves = saves;
    this.#run = run;
    this.#mirror = mirror;
  }

  /** For a save that has just begun. */
  follow(info: StepInfo, save: number, pruning: Pruning): void {
    this.mirror([...this.#unmirrored.keys()]);
    this.#start(info, save, pruning);
  }

  /** Copies durable steps to the mirror, and prunes after the last. */
  mirror(steps: readonly StepInfo[], pruning: Pruning = { expired: [], needed: [] }): void {
    for (const info of steps) {
      this.#unmirrored.delete(info);
      this.#start(info, undefined, info === steps.at(-1) ? pruning : { expired: [], needed: [] });
    }
  }

  /** Until the step's present try at the mirror has ended. */
  async mirrored(info: StepInfo): Promise<void> {
    const outcome = await this.#cares.find((care) => care.info === info)?.ended;
    const error = outcome ? outcome.error : this.#unmirrored.get(info);
    if (error) throw error;
    if (outcome?.error === undefined && outcome?.result.mirrored === false)
      throw new CheckpointError('ABORTED', `Cannot mirror ${info.path}: its save did not commit`);
  }

  /** Gives each step that is not in the mirror one more try, and throws if any fails. */
  async finishMirroring(): Promise<void> {
    if (this.#unmirrored.size === 0) return;
    this.mirror([...this.#unmirrored.keys()], this.#ledger.pruning());
    await this.settle();
    for (const error of this.#unmirrored.values()) throw error;
  }

  /** Takes those that have ended. Each implies that its save has, which `between` then sees too. */
  catchUp(between: () => void): void {
    for (const { operation } of this.#cares) operation.update();
    const ended = this.#cares.filter(({ outcome }) => outcome() !== undefined);
    this.#cares = this.#cares.filter(({ outcome }) => outcome() === undefined);
    between();
    for (const care of ended) this.#conclude(care);
  }

  async settle(): Promise<void> {
    for (this.#saves.catchUp(); this.#cares.length > 0; this.#saves.catchUp())
      await Promise.all(this.#cares.map(({ ended }) => ended));
    await this.#lookingForMissing;
  }

  /** For steps that are being removed, or are about to be read again. */
  giveUp(steps: readonly StepInfo[]): void {
    for (const info of steps) this.#unmirrored.delete(info);
  }

  /** After a removal that failed somewhere. One that cannot be looked for stays. */
  async forgetMissing(steps: readonly StepInfo[]): Promise<void> {
    const exists = await Promise.all(steps.map((info) => stepExists(info).catch(() => true)));
    this.#forget(steps.filter((_, i) => !exists[i]));
  }

  #start(info: StepInfo, save: number | undefined, { expired, needed: kept }: Pruning): void {
    // If an earlier save fails, what was expired for its sake has to stay.
    const earlier = this.#saves.pending.filter((pending) => !expired.includes(pending));
    const needed = expired.length === 0 ? [] : [...new Set([...kept, ...earlier])];
    const plan: CarePlan = {
      expired: expired.map(({ path }) => path),
      needed: needed.map(({ path }) => path),
    };
    const [run, mirror] = [this.#run.handle, this.#mirror?.handle];
    const start: Start<Aftercare> = (addon) =>
      mirror === undefined
        ? addon.takeCareAfter(run, save as number, plan)
        : addon.mirrorStep({ ...plan, run, mirror, step: info.path, after: save });
    const context = `Cannot ${mirror === undefined ? 'prune after saving' : 'mirror'} ${info.path}`;
    let outcome: Outcome<Aftercare> | undefined;
    let resolve = (_outcome: Outcome<Aftercare>): void => {};
    const ended = new Promise<Outcome<Aftercare>>((given) => {
      resolve = given;
    });
    const operation = new Operation({ context }, start, (result) => {
      outcome = result;
      resolve(result);
    });
    this.#cares.push({ info, expired, needed, operation, ended, outcome: () => outcome });
    void ended.then(() => this.#saves.catchUp());
  }

  #conclude({ info, expired, needed, outcome: outcomeOf }: Care): void {
    const outcome = outcomeOf() as Outcome<Aftercare>;
    if (outcome.error) {
      if (this.#mirror) this.#failMirroring(info, outcome.error);
      else this.#failPruning(expired, outcome.error);
      return;
    }
    const { removed, missing, damage, failure } = outcome.result;
    if (failure)
      this.#failPruning(
        expired,
        errorFromFailure(failure, `Cannot prune after saving ${info.path}`),
      );
    const gone = new Set(removed);
    this.#ledger.forget(expired.filter(({ path }) => gone.has(path)));
    if (removed.length > 0) events.prune.publish({ paths: removed });
    this.#forget(needed.filter(({ path }) => missing.includes(path))); // Removed by hand, perhaps.
    for (const { message } of damage) {
      const advice =
        'Earlier steps may share the damage, so none was pruned. The next save to begin writes that data anew';
      process.emitWarning(
        new CheckpointError(
          'CORRUPT',
          `Step ${info.step} has inherited damaged data: ${message}. ${advice}`,
        ),
      );
    }
  }

  #failPruning(expired: readonly StepInfo[], error: CheckpointError): void {
    this.failures.push(error);
    this.#lookingForMissing = Promise.all([this.#lookingForMissing, this.forgetMissing(expired)]);
  }

  /** The step is safe on the disk, so this is no reason to stop the training. */
  #failMirroring(info: StepInfo, error: CheckpointError): void {
    if (this.#ledger.get(info.step) !== info) return;
    this.#unmirrored.set(info, error);
    const advice = 'The step stays on the disk, and is tried again with the next save';
    process.emitWarning(new CheckpointError(error.code, `${error.message}. ${advice}`));
    if (error.code === 'NOT_FOUND')
      this.#lookingForMissing = Promise.all([this.#lookingForMissing, this.forgetMissing([info])]);
  }

  #forget(steps: readonly StepInfo[]): void {
    const { pending } = this.#saves;
    const gone = steps.filter(
      (info) => this.#ledger.get(info.step) === info && !pending.includes(info),
    );
    this.giveUp(gone);
    this.#ledger.remove(gone);
  }
}
