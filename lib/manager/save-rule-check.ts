import { CheckpointError } from '../base/error.js';
import { printable } from '../base/text.js';
import { listNames } from '../formats/names.js';
import type { Ledger, SaveRule } from './ledger.js';
import { Policy, type SaveMoment } from './policies.js';

/** The checks of managers that have been offered steps, and have neither saved nor been closed. */
const unsaved = new Set<SaveRuleCheck>();

/** A program need not close its manager, so its exit is the last chance to fail. */
function failAtExit(): void {
  for (const check of unsaved) {
    const error = check.error();
    if (!error) continue;
    console.error(`tensorkeep: ${error.message}`);
    process.exitCode ||= 1;
  }
}

/** A SaveRuleCheck finds the rules of `saveWhen` that could not have saved any step of a loop. */
export class SaveRuleCheck {
  readonly #path: string;
  readonly #ledger: Ledger;
  /** Without `onPreemption`, which saves nothing in a run that goes well. */
  readonly #rules: readonly SaveRule[];
  readonly #isForPreemptionOnly: boolean;
  /** The policies that have been offered what they need. */
  readonly #satisfied = new Set<Policy>();
  #lastOffer: SaveMoment | undefined;
  #hasSaved = false;

  constructor(path: string, saveWhen: readonly SaveRule[], ledger: Ledger) {
    this.#path = path;
    this.#ledger = ledger;
    this.#rules = saveWhen.filter((rule) => !(rule instanceof Policy && rule.signals));
    this.#isForPreemptionOnly = saveWhen.length > 0 && this.#rules.length === 0;
  }

  noteOffer(moment: SaveMoment): void {
    this.#lastOffer = moment;
    for (const rule of this.#rules)
      if (rule instanceof Policy && rule.need?.isMet(moment)) this.#satisfied.add(rule);
    if (this.#hasSaved || unsaved.has(this)) return;
    if (unsaved.add(this).size === 1) process.on('exit', failAtExit);
  }

  noteSaved(): void {
    this.#hasSaved = true;
    this.#stopWatchingExit();
  }

  /** The error with which the run ends, if it has saved nothing and no rule could have. */
  error(): CheckpointError | undefined {
    if (!this.#lastOffer || this.#hasSaved || this.#isForPreemptionOnly) return undefined;
    const lacks = this.#rules.map((rule) => this.#lackOf(rule));
    if (lacks.includes(undefined)) return undefined;
    return new CheckpointError(
      'INVALID_ARGUMENT',
      `No step was saved in ${this.#path}, since ${lacks.join(', and ') || 'saveWhen has no rules'}. ${this.#describeLastOffer()}`,
    );
  }

  /** Throws that error. If other rules could save, it warns of a metric that never came. */
  conclude(): void {
    this.#stopWatchingExit();
    const error = this.error();
    if (error) throw error;
    for (const rule of this.#lastOffer ? this.#rules : []) {
      const lack = rule instanceof Policy && rule.ranking && this.#lackOf(rule);
      if (!lack) continue;
      process.emitWarning(printable(`In ${this.#path}, ${lack}. ${this.#describeLastOffer()}`), {
        code: 'TENSORKEEP_IDLE_RULE',
      });
    }
  }

  #lackOf(rule: SaveRule): string | undefined {
    if (rule instanceof Policy) return this.#satisfied.has(rule) ? undefined : rule.need?.lack;
    return this.#ledger.hasAnswered(rule)
      ? undefined
      : 'a function in saveWhen returned only undefined';
  }

  #describeLastOffer(): string {
    const { step, metrics } = this.#lastOffer as SaveMoment;
    const names = listNames(Object.keys(metrics));
    return `The last call was for step ${step}, with ${names ? `the metrics ${names}` : 'no metrics'}.`;
  }

  #stopWatchingExit(): void {
    if (unsaved.delete(this) && unsaved.size === 0) process.off('exit', failAtExit);
  }
}
