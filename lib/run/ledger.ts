import { realpathSync } from 'node:fs';
import { basename, dirname, join } from 'node:path';
import { CheckpointError, callerError } from '../base/error.js';
import { groupBy } from '../base/group.js';
import { fileNames } from '../engine/engine.js';
import type { LateMetrics } from '../engine/records.js';
import { localPathOf } from '../storage/location.js';
import { Policy, type SaveMoment, type Tracker } from './policies.js';
import { rankSteps, scoreOf } from './ranking.js';
import { awaitsMetrics, isSound, recordOf, type StepInfo, setRecord } from './step-info.js';

/** A metric may come only with the first evaluation, so fewer kept steps are no cause for doubt. */
export const MANY_STEPS = 20;

/** A rule of `saveWhen` is a policy, or a function that says whether to save a step. */
export type SaveRule = Policy | ((moment: SaveMoment) => boolean);
/**
 * A rule of `keep` is a policy, or a function that says whether a step stays. At every save, a
 * function is asked about each step that nothing else keeps.
 */
export type KeepRule = Policy | ((info: StepInfo, all: readonly StepInfo[]) => boolean);

/** What a rule goes by. Only the step is sure to be the same in all processes of a cluster. */
type Basis = 'step' | 'time' | 'anything';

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
  const watched = (info && recordOf(info).notes.watched) ?? [];
  return [...new Set(watched.flatMap(({ lastGoodStep }) => lastGoodStep ?? []))];
}

/**
 * The steps of a run, those still being saved among them, and what the policies make of them. The
 * work for a new step does not grow with the number of steps, unless `keep` has a function.
 */
export class Ledger {
  readonly keepsLastFinite: boolean;
  /** The steps that may yet get a score. */
  readonly awaiting = new Set<StepInfo>();
  /** How often a step has gained metrics. */
  rescorings = 0;
  readonly #saveWhen: readonly SaveRule[];
  readonly #keep: readonly KeepRule[] | undefined;
  readonly #steps = new Map<number, StepInfo>();
  /** The steps in the order of their numbers. */
  #ordered: StepInfo[] = [];
  /** The steps that are not kept for good. */
  readonly #candidates = new Set<StepInfo>();
  /** The candidates that no policy is known to hold. */
  readonly #unheld = new Set<StepInfo>();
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

  get keepsAll(): boolean {
    return this.#keep === undefined;
  }

  /** Whether a step's metrics can decide whether it is kept. */
  get keepsByMetrics(): boolean {
    return this.#keep?.some((rule) => !(rule instanceof Policy) || rule.ranking) ?? false;
  }

  newestThat(test: (info: StepInfo) => boolean): StepInfo | undefined {
    return this.#ordered.findLast(test);
  }

  firstAfter(step: number, test: (info: StepInfo) => boolean): StepInfo | undefined {
    for (let i = this.#indexAfter(step); i < this.#ordered.length; i++)
      if (test(this.#ordered[i])) return this.#ordered[i];
    return undefined;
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
    this.#unheld.clear();
    this.awaiting.clear();
    this.#ordered = [];
    this.#links = this.#keep === undefined ? [] : linksAmong(steps);
    const release = (info: StepInfo): void => {
      if (this.#candidates.has(info)) this.#unheld.add(info);
    };
    this.#savers = this.#saveWhen.map((rule) =>
      rule instanceof Policy
        ? rule.track(() => {})
        : { wantsSave: (moment) => ask('saveWhen', () => rule(moment)) },
    );
    this.#keepers = (this.#keep ?? []).flatMap((rule) =>
      rule instanceof Policy ? rule.track(release) : [],
    );
    for (const info of steps) this.add(info);
  }

  /** Adds a step, whose number must be the highest. */
  add(info: StepInfo): void {
    this.#steps.set(info.step, info);
    this.#ordered.push(info);
    if (info.damage !== undefined) return;
    for (const saver of this.#savers) saver.add?.(info);
    const forGood = this.#keepers.filter((keeper) => keeper.add?.(info)).length > 0;
    if (awaitsMetrics(info)) this.awaiting.add(info);
    if (this.#keep === undefined || forGood) return;
    this.#candidates.add(info);
    this.#unheld.add(info);
  }

  /** Gives a step the late metrics that it does not have yet. It need not be in the ledger. */
  addMetrics(info: StepInfo, texts: LateMetrics = {}): void {
    const record = recordOf(info);
    const known = record.lateMetrics ?? {};
    const added = Object.entries(texts).filter(
      ([name, text]) => !known[name] && known[name] !== text,
    );
    if (added.length === 0) return;
    setRecord(info, { ...record, lateMetrics: { ...known, ...Object.fromEntries(added) } });
    if (this.get(info.step) !== info || !isSound(info)) return;
    this.rescorings++;
    if (awaitsMetrics(info)) this.awaiting.add(info);
    else this.awaiting.delete(info);
    for (const tracker of [...this.#savers, ...this.#keepers]) tracker.rescore?.(info);
  }

  /** Removes steps that the policies may have counted on. */
  remove(gone: readonly StepInfo[]): void {
    const set = new Set(gone);
    if (set.size > 0) this.reset(this.all().filter((info) => !set.has(info)));
  }

  /** Removes steps that {@link pruning} had expired. */
  forget(pruned: readonly StepInfo[]): void {
    for (const info of pruned) {
      if (this.#steps.get(info.step) !== info) continue;
      this.#candidates.delete(info);
      this.#unheld.delete(info);
      this.awaiting.delete(info);
      this.#steps.delete(info.step);
      this.#ordered.splice(this.#indexAfter(info.step) - 1, 1);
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
      policies.some((rule, i) => isBetter(rule) && this.#keepers[i].holds?.(info))
    );
  }

  /** Whether a rule with this basis wants the step saved; without a basis, whether any does. */
  wantsSave(moment: SaveMoment, basis?: Basis): boolean {
    return this.#savers.some(
      (saver, i) => (!basis || basisOf(this.#saveWhen[i]) === basis) && saver.wantsSave?.(moment),
    );
  }

  /** For each rule that ranks, the `needed` steps that it holds, and the `expired` ones, the best first. */
  rankingsOf({ needed, expired }: Pruning): { best: StepInfo[]; runnersUp: StepInfo[] }[] {
    const policies = (this.#keep ?? []).filter((rule) => rule instanceof Policy);
    return policies.flatMap(({ ranking }, i) =>
      ranking
        ? {
            best: needed.filter((info) => this.#keepers[i].holds?.(info)),
            runnersUp: rankSteps(expired, ranking),
          }
        : [],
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
    const [oldest] = this.awaiting;
    if (this.#keep && this.awaiting.size > MANY_STEPS)
      doubts.push(
        `${this.awaiting.size} steps are kept until they get their metrics, such as step ${oldest.step}.`,
      );
    return doubts;
  }

  /**
   * What can go once all steps are durable. The newest always stays, and so does the newest sound one.
   * Of the steps that a rule keeps, only the `checked` foremost are among the needed.
   */
  pruning(checked = MANY_STEPS + 1): Pruning {
    for (const info of this.#unheld)
      if (this.#keepers.some((keeper) => keeper.holds?.(info))) this.#unheld.delete(info);
    const kept = new Set(this.#ordered.slice(-1));
    const lastSound = this.#ordered.findLast(isSound);
    if (lastSound) kept.add(lastSound);
    if (this.keepsLastFinite) for (const info of this.#finiteSubstitutes()) kept.add(info);
    const needed = [
      ...this.#keepers.flatMap((keeper) => keeper.foremost?.(checked) ?? []),
      ...kept,
    ];
    const unheld = [...this.#unheld]
      .filter((info) => !this.awaiting.has(info))
      .sort((a, b) => a.step - b.step);
    const custom = (this.#keep ?? []).filter((rule) => typeof rule === 'function');
    const all = custom.length > 0 ? this.all() : [];
    for (const rule of custom) {
      const others = unheld.filter((info) => !kept.has(info));
      for (const info of others) {
        const answer = ask('keep', () => rule(info, all));
        if (answer) kept.add(info);
        this.#answered.set(rule, this.#answered.get(rule) || answer !== undefined);
      }
      // A function that lacks its `return`, or reads a misspelt metric, must not expire every step.
      if (!this.#answered.get(rule)) for (const info of others) kept.add(info);
    }
    for (const [link, holder] of this.#links) {
      const stays = kept.has(link) || !unheld.includes(link);
      if (stays && this.get(link.step) === link && this.get(holder.step) === holder)
        kept.add(holder);
    }
    return {
      expired: unheld.filter((info) => !kept.has(info)),
      needed: [...new Set([...needed, ...[...kept].slice(-checked)])],
    };
  }

  /**
   * The steps that the engine does not prune, though they have expired: the last finite step of each
   * leaf that has diverged by `step`. Only the engine knows of those in time, while a save is pending.
   */
  spared(step = Infinity): StepInfo[] {
    if (!this.keepsLastFinite) return [];
    const newest = this.#ordered.findLast((info) => info.step <= step && isSound(info));
    const named = lastFiniteSteps(newest).flatMap((finite) => this.get(finite) ?? []);
    return [...named, ...this.#lastUndiverged(newest)];
  }

  /** The place in `#ordered` of the first step that is later than `step`. */
  #indexAfter(step: number): number {
    let [low, high] = [0, this.#ordered.length];
    while (low < high) {
      const middle = (low + high) >>> 1;
      if (this.#ordered[middle].step > step) high = middle;
      else low = middle + 1;
    }
    return low;
  }

  /** Where a leaf's last finite step is lost, the step before takes its place. */
  #finiteSubstitutes(): StepInfo[] {
    const noted = this.#ordered.findLast((info) => recordOf(info).notes.watched && isSound(info));
    const substitutes = lastFiniteSteps(noted).flatMap((step) => {
      const info = this.get(step);
      if (info && isSound(info)) return [];
      return this.#ordered.findLast((other) => other.step < step && isSound(other)) ?? [];
    });
    return [...substitutes, ...this.#lastUndiverged(noted)];
  }

  /** The last step before one that has diverged. It may lack the leaf, whose own last step may be gone. */
  #lastUndiverged(diverged: StepInfo | undefined): StepInfo[] {
    const isEarlier = (info: StepInfo): boolean => info.step < (diverged?.step ?? 0);
    const found =
      diverged?.diverged &&
      this.newestThat((info) => isEarlier(info) && isSound(info) && !info.diverged);
    return found ? [found] : [];
  }
}

/** The real path, or nothing for what is not there or not on a disk. */
function realPathOf(path: string): string | undefined {
  const local = localPathOf(path);
  try {
    return local && realpathSync.native(local);
  } catch {
    return undefined;
  }
}

/** The steps that are symbolic links to another of them, or made of such, each with that other. */
function linksAmong(steps: readonly StepInfo[]): [link: StepInfo, holder: StepInfo][] {
  // Only steps that were saved at one time can be one save, so others cost no system call.
  const byTime = groupBy(steps, ({ time }) => Number(time));
  const twins = steps.filter(({ time }) => byTime.get(Number(time))?.length !== 1).filter(isSound);
  const run = twins.length > 0 && realPathOf(dirname(twins[0].path));
  if (!run) return [];
  // Their own names are not resolved, since removing a link removes nothing else.
  const byPlace = new Map(twins.map((info) => [join(run, basename(info.path)), info]));
  return twins.flatMap((link): [StepInfo, StepInfo][] => {
    const file = realPathOf(`${link.path}/${fileNames().step}`);
    const holder = byPlace.get(file ? dirname(file) : (realPathOf(link.path) ?? ''));
    return holder && holder !== link ? [[link, holder]] : [];
  });
}

/** Refuses to let a step go while one that stays is a link to it. */
export function checkNoLinkIsLost(
  steps: readonly StepInfo[],
  goes: (step: number) => boolean,
): void {
  for (const [link, holder] of linksAmong(steps)) {
    if (goes(holder.step) && !goes(link.step))
      throw new CheckpointError(
        'INVALID_ARGUMENT',
        `Step ${link.step} is a link to step ${holder.step}, and would be lost with it`,
      );
  }
}
