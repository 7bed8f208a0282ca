import { localPathOf } from '../../storage/location.js';
import { UNFINISHED_MARK } from '../orbax/step.js';

/** Where a run keeps what it has moved out of the way. native/format/layout.h has the same name. */
export const SET_ASIDE = 'set-aside';

/** A name such as `7`, `checkpoint_0007` or `7.orbax-checkpoint-tmp`. */
export interface StepName {
  /** All before the number. The steps of one run have the same. */
  readonly stem: string;
  readonly step: number;
  /** How wide zeros make the number; 1 if it begins with none. */
  readonly digits: number;
}

/** Nothing if the name does not end in a whole number, as `checkpoint_0.5` and `checkpoint_-1` do not. */
export function parseStepName(name: string): StepName | undefined {
  const [, stem, number] = /^(|.*[^\d.])(\d+)$/s.exec(name.split(UNFINISHED_MARK)[0]) ?? [];
  const step = Number(number);
  if (!Number.isSafeInteger(step) || /^\.|(^|_)-$/.test(stem)) return undefined;
  return { stem, step, digits: number.startsWith('0') ? number.length : 1 };
}

/** The stem that a `stepPrefix` gives. */
export const stemOf = (prefix: string | undefined): string => (prefix ? `${prefix}_` : '');

/** The `stepPrefix` that gives a stem, '' for none; or nothing if no manager names steps so. */
export function prefixOf(stem: string): string | undefined {
  return /^(\w[\w.-]{0,99}_)?$/.test(stem) ? stem.slice(0, -1) : undefined;
}

/** The run in which a path lies, if it is named like a step or an item of one; otherwise ''. */
export function runAbove(path: string): string {
  const names = path.split('/');
  const isStep = (name = ''): boolean => prefixOf(parseStepName(name)?.stem ?? '?') !== undefined;
  const at = [-1, -2].find((i) => isStep(names.at(i)));
  return at === undefined || !localPathOf(path) ? '' : names.slice(0, at).join('/');
}

/** The greatest number in a name of any form, or -1. */
export function greatestNumberIn(name: string): number {
  return Math.max(-1, ...(name.match(/\d+/g) ?? []).map(Number));
}
