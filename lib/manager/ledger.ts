import { callerError } from '../base/error.js';
import { linksAmong } from './links.js';
import { Policy, type SaveMoment, scoreOf, type Tracker } from './policies.js';
import { divergedLeaves, isSound, recordOf, type StepInfo } from './step-info.js';

export type SaveRule = Policy | ((moment: SaveMoment) => boolean);
/** A function is asked about each step that nothing else keeps, at every save. */
export type KeepRule = Policy | ((info: StepInfo, all: readonly StepInfo[]) => boolean);

/** What a rule goes by. Only the step is sure to be the same in all processes of a cluster. */
export type Basis = 'step' | 'time' | 'anything';

function basisOf(rule: SaveRule): Basis {
  if (!(rule instanceof Policy) || rule.ranking) return 'anything';
  return rule.isTimed ? 'time' : 'step';
}

export interface Pruning {
  readonly expired: readonly StepInfo[];
  /** Steps whose being kept is why the others need not be. */
  readonly needed: readonly StepInfo[];
}

function ask(name: string, question: () => boolean): boolean {
  try {
    return question();
  } catch (error) {
    throw callerError(`A function in ${name} failed`, error);
  }
}

function lastFiniteSteps(info: StepInfo | undefined): number[] {
  return [...new Set(info && divergedLeaves(recordOf(info)).map(([, step]) => step))];
}

/**
 * The steps of a run, those still being saved among them, and what the policies make of them. The
 * work for a new step does not grow with the number of steps that are kept for good.
 */
export class Ledger {
  readonly keepsLastFinite: boolean;
  readonly #saveWhen: readonly SaveRule[];
  readonly #keep: readonly KeepRule[] | undefined;
  readonly #steps = new Map<number, StepInfo>();
  /** The same, in the order of their numbers. */
  #ordered: StepInfo[] = [];
  /** Those that are not kept for good. */
  readonly #candidates = new Set<StepInfo>();
  #links: [link: StepInfo, holder: StepInfo][] = [];
  #savers: Tracker[] = [];
  #keepers: Tracker[] = [];
  /** The functions in `keep` that have been asked, and whether each has returned more than `undefined`. */
  readonly #answered = new Map<KeepRule, boolean>();

  /** Without `keep`, every step is kept. */
  constructor(
    saveWhen: readonly SaveRule[],
    keep: readonly KeepRule[] | undefined,
    keepsLastFinite = true,
  ) {
    this.keepsLastFinite = keepsLastFinite;
    this.#saveWhen = saveWhen;
    this.#keep = keep;
  }

  get newest(): StepInfo | undefined {
    return this.#ordered.at(-1);
  }

  newestExcept(ignored: readonly StepInfo[]): StepInfo | undefined {
    return this.#ordered.findLast((info) => !ignored.includes(info));
  }

  all(): StepInfo[] {
    return [...this.#ordered];
  }

  get(step: number): StepInfo | undefined {
    return this.#steps.get(step);
  }

  reset(steps: readonly StepInfo[]): void {
    this.#steps.clear();
    this.#candidates.clear();
    this.#ordered = [];
    this.#links = this.#keep === undefined ? [] : linksAmong(steps);
    this.#savers = this.#saveWhen.map((rule) =>
      rule instanceof Policy
        ? rule.track()
        : { wantsSave: (moment) => ask('saveWhen', () => rule(moment)) },
    );
    this.#keepers = (this.#keep ?? []).flatMap((rule) =>
      rule instanceof Policy ? rule.track() : [],
    );
    for (const info of steps) this.add(info);
  }

  /** Its number must be the highest. */
  add(info: StepInfo): void {
    this.#steps.set(info.step, info);
    this.#ordered.push(info);
    if (info.damage !== undefined) return;
    for (const saver of this.#savers) saver.add?.(info);
    const forGood = this.#keepers.filter((keeper) => keeper.add?.(info)).length > 0;
    if (this.#keep !== undefined && !forGood) this.#candidates.add(info);
  }

  /** For steps that the policies may have counted on. */
  remove(gone: readonly StepInfo[]): void {
    const set = new Set(gone);
    if (set.size > 0) this.reset(this.all().filter((info) => !set.has(info)));
  }

  /** For steps that {@link pruning} had expired. */
  forget(pruned: readonly StepInfo[]): void {
    for (const info of pruned) {
      if (this.#steps.get(info.step) !== info) continue;
      this.#candidates.delete(info);
      this.#steps.delete(info.step);
      this.#ordered.splice(this.#ordered.lastIndexOf(info), 1);
    }
  }

  /** Whether a rule would keep a step though the next had these metrics: it is pinned, or better. */
  isValued(info: StepInfo, nextMetrics: StepInfo['metrics']): boolean {
    if (this.#keep === undefined) return false;
    const isBetter = (rule: KeepRule): boolean =>
      rule instanceof Policy &&
      rule.ranking !== undefined &&
      scoreOf(info.metrics, rule.ranking) < scoreOf(nextMetrics, rule.ranking);
    const policies = this.#keep.filter((rule) => rule instanceof Policy);
    return (
      !this.#candidates.has(info) ||
      policies.some((rule, i) => isBetter(rule) && this.#keepers[i].current?.().includes(info))
    );
  }

  /** By default, any rule. */
  wantsSave(moment: SaveMoment, basis?: Basis): boolean {
    return this.#savers.some(
      (saver, i) => (!basis || basisOf(this.#saveWhen[i]) === basis) && saver.wantsSave?.(moment),
    );
  }

  hasRuleBy(basis: Basis): boolean {
    return this.#saveWhen.some((rule) => basisOf(rule) === basis);
  }

  /** The reasons why the last {@link pruning} has kept more steps than the rules were meant to. */
  doubts(): string[] {
    const doubts = this.#keepers.flatMap((keeper) => keeper.doubt?.() ?? []);
    if (this.#keep?.some((rule) => this.#answered.get(rule) === false))
      doubts.push(
        'A function in keep has returned only undefined, so it keeps every step until it returns true or false.',
      );
    return doubts;
  }

  /** What can go once all steps are durable. The newest always stays, and so does the newest sound one. */
  pruning(): Pruning {
    const kept = new Set([
      ...this.#keepers.flatMap((keeper) => keeper.current?.() ?? []),
      ...this.#ordered.slice(-1),
    ]);
    const lastSound = this.#ordered.findLast(isSound);
    if (lastSound) kept.add(lastSound);
    if (this.keepsLastFinite) for (const info of this.#finiteSubstitutes()) kept.add(info);
    const custom = (this.#keep ?? []).filter((rule) => typeof rule === 'function');
    const all = custom.length > 0 ? this.all() : [];
    for (const rule of custom) {
      const others = [...this.#candidates].filter((info) => !kept.has(info));
      for (const info of others) {
        const answer = ask('keep', () => rule(info, all));
        if (answer) kept.add(info);
        this.#answered.set(rule, this.#answered.get(rule) || answer !== undefined);
      }
      // A function that lacks its `return`, or reads a misspelt metric, must not expire every step.
      if (!this.#answered.get(rule)) for (const info of others) kept.add(info);
    }
    for (const [link, holder] of this.#links) {
      const stays = kept.has(link) || !this.#candidates.has(link);
      if (stays && this.get(link.step) === link && this.get(holder.step) === holder)
        kept.add(holder);
    }
    return { expired: [...this.#candidates].filter((info) => !kept.has(info)), needed: [...kept] };
  }

  /**
   * The steps that the engine does not prune, though they have expired: the last finite step of each
   * leaf that has diverged by `step`. Only the engine knows of those in time, while a save is pending.
   */
  spared(step = Infinity): StepInfo[] {
    if (!this.keepsLastFinite) return [];
    const newest = this.#ordered.findLast((info) => info.step <= step && isSound(info));
    return lastFiniteSteps(newest).flatMap((finite) => this.get(finite) ?? []);
  }

  /** Where a leaf's last finite step is lost, the step before takes its place. */
  #finiteSubstitutes(): StepInfo[] {
    const noted = this.#ordered.findLast((info) => recordOf(info).notes.nonFinite && isSound(info));
    return lastFiniteSteps(noted).flatMap((step) => {
      const info = this.get(step);
      if (info && isSound(info)) return [];
      return this.#ordered.findLast((other) => other.step < step && isSound(other)) ?? [];
    });
  }
}
