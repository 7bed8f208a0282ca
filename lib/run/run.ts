import { CheckpointError } from '../base/error.js';
import { childOf, lastNameOf } from '../storage/location.js';
import { type History, nextBranch, reconcile } from './history.js';
import { parseStepName } from './layout.js';
import { checkNoLinkIsLost, Ledger } from './ledger.js';
import type { Ranking } from './metrics.js';
import type { Branch } from './notes.js';
import { type Change, Place } from './place.js';
import { notedRanking, rankSteps, warnOfLostMetrics } from './ranking.js';
import { finiteSteps, infoOf, isSound, recordOf, type StepInfo } from './step-info.js';
import { conflictWith, type NumberedEntry, type Survey } from './survey.js';

/** Which names a step of a run, by its number or by its role. */
export type Which = number | 'latest' | 'best' | 'lastFinite';

interface RunSetup {
  /** What comes before a step's number. */
  readonly stem: string;
  /** The width of a step's number. By default, as the run's steps are padded. */
  readonly digits?: number;
  readonly mirrorPath?: string;
  /** Whether a directory that is not there has no steps, and is no error. */
  readonly mayBeMissing?: boolean;
  /** The ledger. By default one that keeps every step. */
  readonly ledger?: Ledger;
}

/** A Reading is what one look at a run and its mirror found. */
export interface Reading {
  /** The steps of both places together, in order. */
  readonly steps: StepInfo[];
  /** The steps that are sound here, and not in the mirror. */
  readonly unmirrored: StepInfo[];
  /** The steps whose two copies have different late metrics. */
  readonly unevenlyScored: StepInfo[];
  /** The run's survey, and then the mirror's. Abandoned steps are among their extras. */
  readonly surveys: readonly Survey[];
  readonly abandoned: readonly NumberedEntry[];
  readonly history: History;
  /** The contents of each place's file of histories. */
  readonly histories: readonly ReadonlyMap<string, History>[];
}

/** A RemovalPlan says what is to leave a run. Its entries may be in either place. */
export interface RemovalPlan {
  /** The steps to delete, in that order. */
  readonly deleted: readonly NumberedEntry[];
  /** The entries to move out of the way. */
  readonly setAside: readonly NumberedEntry[];
  /** The steps that the run relies on afterwards. Nothing should go unless they verify. */
  readonly needed: readonly StepInfo[];
  /** The numbers that leave the run for good, so that no stale copy may bring them back. */
  readonly withdrawn: readonly number[];
}

interface HistoryWriter {
  writeHistory(place: string, text: string): Promise<void>;
}

/** An evaluator scores a step soon after it has got it, so only the latest are remembered. */
const MOST_GIVEN = 1000;

const ABANDONED = {
  condition: 'foreign',
  problem: { code: 'MISMATCH', message: 'it is from a branch that the run has left behind' },
} as const;

/** A Run is the steps of one training, in a directory and its mirror. It takes no lock. */
export class Run {
  readonly path: string;
  readonly mirrorPath: string | undefined;
  readonly stem: string;
  readonly ledger: Ledger;
  /** The steps in the ledger that are still being saved, oldest first. */
  readonly pending = new Set<StepInfo>();
  /** For each time that saves were taken back, the step after which they were. */
  readonly rewinds: number[] = [];
  /** The last whole look. The ledger has what has happened since. */
  reading!: Reading;
  /** Brings the ledger up to date with the writer's saves, without the event loop. */
  catchUp = (): void => {};
  readonly #places: readonly Place[];
  readonly #chosenDigits: number | undefined;
  #digits = 1;
  readonly #given = new Map<number, StepInfo>();
  /** The look that is under way. Looks take turns, since each changes the places. */
  #looking: Promise<unknown> = Promise.resolve();

  constructor(path: string, { stem, digits, mirrorPath, mayBeMissing = false, ledger }: RunSetup) {
    this.path = path;
    this.mirrorPath = mirrorPath;
    this.stem = stem;
    this.ledger = ledger ?? new Ledger([], undefined);
    this.#chosenDigits = digits;
    // A reader on another machine has only the mirror.
    this.#places = [
      new Place(path, stem, mayBeMissing || mirrorPath !== undefined),
      ...(mirrorPath === undefined ? [] : [new Place(mirrorPath, stem, mayBeMissing)]),
    ];
  }

  /** `listing` has the names in the directory, if the caller has them. */
  static async read(path: string, setup: RunSetup, listing?: readonly string[]): Promise<Run> {
    const run = new Run(path, setup);
    run.accept(await run.look({ listing }));
    return run;
  }

  /** The name of a step that is yet to be saved. */
  nameOf(step: number): string {
    return this.stem + String(step).padStart(this.#chosenDigits ?? this.#digits, '0');
  }

  pathsOf(name: string): Pick<StepInfo, 'path' | 'mirrorPath'> {
    const path = childOf(this.path, name);
    return this.mirrorPath === undefined
      ? { path }
      : { path, mirrorPath: childOf(this.mirrorPath, name) };
  }

  /** The steps whose saves have committed, in order. */
  get steps(): StepInfo[] {
    this.catchUp();
    return this.ledger.all().filter((info) => !this.pending.has(info));
  }

  /** The survey of the run's own directory. */
  get survey(): Survey {
    return this.reading.surveys[0];
  }

  latest(): StepInfo | undefined {
    this.catchUp();
    return this.ledger.newestThat((info) => !this.pending.has(info));
  }

  info(step: number): StepInfo {
    this.catchUp();
    const info = this.ledger.get(step);
    if (info) return info;
    const latest = this.steps.slice(-10).map((one) => one.step);
    const known = latest.length === 0 ? 'it has none' : `the latest are ${latest.join(', ')}`;
    throw new CheckpointError('NOT_FOUND', `${this.path} has no step ${step}; ${known}`);
  }

  /** The steps that have the metric, best first. By default it is the one that the steps record. */
  byRank(ranking = notedRanking(this.steps)): StepInfo[] {
    if (ranking) return rankSteps(this.steps, ranking);
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      'No metric says which step is best; open the manager with { best: { metric, mode } }',
    );
  }

  /** The step that `which` names, and then those that a fallback would try. */
  choose(which: Which, ranking?: Ranking): StepInfo[] {
    if (which === 'lastFinite') return finiteSteps(this.steps).reverse();
    if (which !== 'best') {
      const newest = which === 'latest' ? Infinity : this.info(which).step;
      return this.steps.filter(({ step }) => step <= newest).reverse();
    }
    const ranked = this.byRank(ranking);
    warnOfLostMetrics(this.steps);
    return ranked;
  }

  /** Reads what may have changed, or everything `anew`. The ledger stays as it is. */
  look({ anew, listing }: { anew?: boolean; listing?: readonly string[] } = {}): Promise<Reading> {
    return this.#inTurn(async () => {
      for (const [i, place] of this.#places.entries()) {
        if (anew) place.forget();
        await place.list(i === 0 ? listing : undefined);
      }
      return this.#combine();
    });
  }

  /** Puts the steps of a reading into the ledger. No save may be pending. */
  accept(reading: Reading): void {
    const { steps } = reading;
    const newest = this.ledger.newest?.step ?? -1;
    let same = steps.at(-1)?.step ?? -1;
    for (const info of steps) {
      const old = this.ledger.get(info.step);
      if (old && isSameSave(old, info)) this.ledger.addMetrics(info, recordOf(old).lateMetrics);
      else if (info.step <= newest && isSound(info) && (!old || isSound(old)))
        same = Math.min(same, info.step - 1);
    }
    if (same < newest) this.rewinds.push(same);
    this.reading = reading;
    this.ledger.reset(steps);
  }

  /** Brings a reader's ledger up to date, at a cost that goes by what is new. */
  poll(): Promise<void> {
    return this.#inTurn(async () => {
      const changes: Change[] = [];
      try {
        for (const place of this.#places) changes.push(...(await place.poll()));
      } finally {
        const stepOf = ({ before, after }: Change): number => (after ?? before)?.step as number;
        changes.sort((a, b) => stepOf(a) - stepOf(b));
        if (!changes.every((change) => this.#tryToApply(change)))
          this.accept(await this.#combine());
      }
    });
  }

  /** Reads a reader's newest step again, and the late metrics of some others. A change has all read. */
  async refresh(scored: Iterable<StepInfo> = []): Promise<void> {
    const { newest } = this.ledger;
    if (await this.readMetrics([...scored, ...(newest ? [newest] : [])]))
      this.accept(await this.look());
  }

  /** Reads the late metrics of some steps, and tells whether one is not as it was last read. */
  async readMetrics(steps: readonly StepInfo[]): Promise<boolean> {
    const names = steps.map(nameOfStep);
    const changes = await this.#inTurn(() =>
      Promise.all(this.#places.map((place) => place.reread(names))),
    );
    for (const [i, info] of steps.entries()) {
      for (const copy of this.#places.flatMap((place) => place.entry(names[i]) ?? []))
        if (isSameSave(info, infoOf(copy))) this.ledger.addMetrics(info, copy.lateMetrics);
    }
    return changes.flat().length > 0;
  }

  /** Notes the save that the caller has been given under its number. */
  noteGiven(info: StepInfo): void {
    this.#given.delete(info.step);
    if (this.#given.set(info.step, info).size > MOST_GIVEN)
      this.#given.delete(this.#given.keys().next().value as number);
  }

  /** Whether the caller knows another save under a step's number. */
  wasGivenAnother(info: StepInfo): boolean {
    return !isSameSave(info, this.#given.get(info.step) ?? info);
  }

  /** The branch on which the run goes on from its newest step, or from `after`. */
  nextBranch(after = this.ledger.newest?.step ?? -1): Branch {
    const branchOf = (info: StepInfo | undefined): Branch | undefined =>
      info && recordOf(info).notes.branch;
    const newest = this.ledger.newestThat((info) => info.step <= after && !!branchOf(info));
    const branch = nextBranch(this.reading.history, branchOf(newest), after);
    return this.mirrorPath === undefined ? branch : { ...branch, isMirrored: true };
  }

  /**
   * Records a removal, or that a writer's branch has begun. The latter only gets its number: it counts
   * once it has saved, so that opening a run elsewhere abandons nothing.
   */
  async recordBranch(lock: HistoryWriter, branch: Branch): Promise<void> {
    const isRemoval = branch.removed !== undefined;
    const { path, mirrorPath: mirror, reading } = this;
    const branches = [...reading.history.branches, ...(isRemoval ? [branch] : [])];
    const history = { ...reading.history, ...(mirror && { path, mirror }), branches };
    // The mirror comes first, since it outlasts the disk.
    for (const [i, place] of [...this.#places.entries()].reverse()) {
      const recorded = reading.histories[i].get(this.stem);
      const count = isRemoval || mirror ? branch.number : history.count;
      const isCurrent =
        !recorded || (recorded.count === count && recorded.branches.length === branches.length);
      if (!isRemoval && !mirror && isCurrent) continue;
      const all = new Map(reading.histories[i]).set(this.stem, { ...history, count });
      await lock.writeHistory(place.path, JSON.stringify(Object.fromEntries(all)));
    }
  }

  /**
   * Plans to free the names of some steps, the newest first, so that a removal that is cut off has only
   * rewound the run. Anything else that has such a name is set aside.
   */
  planRemoval(goes: (step: number) => boolean): RemovalPlan {
    const { steps, surveys, abandoned } = this.reading;
    checkNoLinkIsLost(steps, goes);
    const chosen = (list: 'steps' | 'extras'): NumberedEntry[] =>
      surveys.flatMap((survey) => survey[list].filter(({ step }) => goes(step)).reverse());
    const going = steps.filter(({ step }) => goes(step));
    const staying = steps.findLast((info) => !goes(info.step) && isSound(info));
    return {
      deleted: chosen('steps'),
      setAside: [...new Set([...chosen('extras'), ...abandoned])],
      needed: staying && going.some(isSound) ? [staying] : [],
      withdrawn: going.map(({ step }) => step),
    };
  }

  /** Plans to delete the steps that the rules of another ledger do not keep, the oldest first. */
  planPruning(ledger: Ledger): RemovalPlan {
    ledger.reset(this.steps);
    const { expired, needed } = ledger.pruning(Infinity);
    const spared = ledger.spared().filter(isSound);
    const going = new Set(expired.filter((info) => !spared.includes(info)).map(({ step }) => step));
    return {
      deleted: this.reading.surveys.flatMap(({ steps }) => steps.filter((e) => going.has(e.step))),
      setAside: [],
      needed: going.size > 0 ? [...new Set([...needed, ...spared])] : [],
      withdrawn: [],
    };
  }

  /** Records a plan in the history, before it is carried out. */
  async recordRemoval(lock: HistoryWriter, { withdrawn }: RemovalPlan): Promise<void> {
    if (withdrawn.length === 0) return;
    const going = new Set(withdrawn);
    const after = this.ledger.newestThat(({ step }) => !going.has(step))?.step ?? -1;
    const removed = withdrawn.filter((step) => step < after);
    const isRewind = removed.length < withdrawn.length || undefined;
    await this.recordBranch(lock, { ...this.nextBranch(after), removed, isRewind });
  }

  #inTurn<T>(work: () => Promise<T>): Promise<T> {
    const result = this.#looking.then(work);
    this.#looking = result.catch(() => {});
    return result;
  }

  /** Applies a change that is only the run going on: a step that follows, a copy, or a pruning. */
  #tryToApply({ before, after }: Change): boolean {
    const { name, step } = (after ?? before) as NumberedEntry;
    const known = this.ledger.get(step);
    const newest = this.ledger.newest;
    const copies = this.#places.flatMap((place) => place.entry(name) ?? []);
    const hasExtra = ({ extras }: Survey): boolean => extras.some((extra) => extra.step === step);
    if ((before && after) || !newest || this.reading.surveys.some(hasExtra)) return false;
    if (copies.some((copy) => copy.condition !== 'sound' || copy.saveId !== copies[0].saveId))
      return false;
    if (known) {
      if (!isSound(known) || known.path !== this.pathsOf(name).path) return false;
      if (copies.length > 0) return isSameSave(known, infoOf(copies[0]));
      if (known !== newest) this.ledger.forget([known]);
      return known !== newest;
    }
    if (!after) return copies.length === 0;
    const [last] = this.#places.flatMap((place) => place.entry(nameOfStep(newest)) ?? []);
    const isOnSameBranch = last?.notes.branch?.id === after.notes.branch?.id;
    if (step < newest.step || !last || !isOnSameBranch || conflictWith(last, after)) return false;
    this.ledger.add(infoOf(after, this.pathsOf(name)));
    return true;
  }

  async #combine(): Promise<Reading> {
    const histories = await Promise.all(this.#places.map((place) => place.readHistories()));
    const found = this.#places.map((place) => place.survey());
    const { abandoned, history } = reconcile(
      found.map((survey, i) => ({ ...survey, history: histories[i].get(this.stem) })),
    );
    const marked: NumberedEntry[] = [];
    const surveys = found.map((survey) => {
      const left = survey.steps
        .filter((one) => abandoned.has(one))
        .map((one) => ({ ...one, ...ABANDONED }));
      marked.push(...left);
      const extras = [...survey.extras, ...left].sort((a, b) => a.step - b.step);
      return { ...survey, steps: survey.steps.filter((one) => !abandoned.has(one)), extras };
    });
    this.#learnPadding(surveys.toReversed().flatMap(({ steps }) => steps));
    return { ...this.#merge(surveys), surveys, abandoned: marked, history, histories };
  }

  /** Orbax finds only the steps that are padded as it expects. */
  #learnPadding(steps: readonly NumberedEntry[]): void {
    if (steps.length === 0) return;
    // A number that fills the width says nothing of it: 1000 may follow 0500.
    let narrowest = Number.POSITIVE_INFINITY;
    this.#digits = 1;
    for (const { name, step } of steps.toReversed()) {
      const digits = parseStepName(name)?.digits ?? 1;
      if (digits > 1 && digits <= narrowest) this.#digits = digits;
      if (digits > 1) return;
      narrowest = Math.min(narrowest, `${step}`.length);
    }
  }

  #merge([local, mirror]: readonly Survey[]): Pick<
    Reading,
    'steps' | 'unmirrored' | 'unevenlyScored'
  > {
    const [unmirrored, unevenlyScored]: StepInfo[][] = [[], []];
    if (!mirror)
      return { steps: local.steps.map((entry) => infoOf(entry)), unmirrored, unevenlyScored };
    const inTheWay = new Map([...local.extras, ...local.steps].map((one) => [one.name, one]));
    const steps = new Map<number, StepInfo>();
    const copies = new Map(mirror.steps.map((copy) => [copy.step, copy]));
    for (const copy of mirror.steps) {
      const problem = inTheWay.get(copy.name)?.problem?.message;
      steps.set(copy.step, infoOf(copy, this.pathsOf(copy.name), problem));
    }
    for (const entry of local.steps) {
      const copy = copies.get(entry.step);
      const isCopied = copy?.condition === 'sound';
      if (isCopied && entry.condition !== 'sound') continue;
      if (isCopied && Number(copy.time ?? 0) !== Number(entry.time ?? 0)) {
        throw new CheckpointError(
          'MISMATCH',
          `${entry.path} and ${copy.path} are from different saves; remove the one that is not wanted, or use another mirror`,
        );
      }
      const paths = this.pathsOf(entry.name);
      const info = infoOf(entry, isCopied ? { ...paths, mirrorPath: copy.path } : paths);
      if (
        isCopied &&
        `${Object.keys(entry.lateMetrics ?? {})}` !== `${Object.keys(copy.lateMetrics ?? {})}`
      ) {
        this.ledger.addMetrics(info, copy.lateMetrics);
        unevenlyScored.push(info);
      }
      steps.set(entry.step, info);
      if (!isCopied && entry.condition === 'sound') unmirrored.push(info);
    }
    return {
      steps: [...steps.values()].sort((a, b) => a.step - b.step),
      unmirrored,
      unevenlyScored,
    };
  }
}

const nameOfStep = ({ path }: StepInfo): string => lastNameOf(path);

export const isSameSave = (a: StepInfo, b: StepInfo): boolean =>
  Number(a.time) === Number(b.time) &&
  recordOf(a).notes.branch?.id === recordOf(b).notes.branch?.id;
