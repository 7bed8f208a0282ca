// The names of a run's steps, and the layout of the items in a step.

import type { StepOutline } from '../engine/records.js';
import {
  innerDirectoryOf,
  isJsonFileName,
  isJsonHandler,
  isTreeHandler,
  JSON_FILE,
  UNFINISHED_MARK,
  wrapsOneArray,
} from '../format/orbax-step.js';
import type { PythonTypes } from '../format/python-view.js';
import { childOf, localPathOf } from '../storage/location.js';

/** Where a run keeps what it has moved out of the way. native/format/layout.h has the same name. */
export const SET_ASIDE = 'set-aside';

/** A name such as `7`, `checkpoint_0007` or `7.orbax-checkpoint-tmp`. */
interface StepName {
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

/** The item that holds the state, unless a run has another name for it. */
export const DEFAULT_ITEM = 'default';

/** Orbax's v1 API calls it `state`, and before 0.12 `pytree`. */
export const MAIN_ITEMS = [DEFAULT_ITEM, 'state', 'pytree'];

export interface ItemLayout {
  /** The class by which Orbax reads it, or '' if the step does not say. */
  readonly handler: string;
  /** If it is no tree, its files. One file of JSON is the item's value. */
  readonly files?: readonly string[];
  /** Whether the item has the file in which Orbax notes PRNG keys. */
  readonly mayHaveKeys?: boolean;
  /** Whether the item is a tree that we wrote, whichever handler Python reads it by. */
  readonly isOwnTree?: boolean;
}

/** How a step holds its trees. A run is continued in the layout of its newest step. */
export interface StepLayout {
  /** Whether the step's directory is itself the main item's checkpoint, as in Flax's runs. */
  readonly isPlain: boolean;
  /** The item that holds the state, if that is known. The step need not have it. */
  readonly main: string | undefined;
  readonly items: ReadonlyMap<string, ItemLayout>;
  /** Where Python's types show: in the `items` of a step that Python wrote, or in the `file` of one of ours. */
  readonly typesIn?: 'items' | 'file';
  /** The types of the metrics, in a step that Python wrote. */
  readonly metricTypes?: PythonTypes;
}

export function isItemName(name: unknown): boolean {
  return typeof name === 'string' && /^[A-Za-z0-9][\w-]{0,99}$/.test(name) && name !== 'metrics';
}

/** The main item of a step that does not record it. Only Orbax's programs give their one tree a name of their own. */
export function mainItemAmong(items: StepLayout['items'], isOrbax: boolean): string | undefined {
  const trees = [...items].filter(([, { handler, files }]) => !files && isTreeHandler(handler));
  return (
    MAIN_ITEMS.find((name) => items.has(name)) ??
    (isOrbax && trees.length === 1 ? trees[0][0] : undefined)
  );
}

/** Where an item's contents are within its step; '' for the step itself. */
export function directoryOfItem({ isPlain, main, items }: StepLayout, name: string): string {
  if (isPlain && name === main) return '';
  const inner = innerDirectoryOf(items.get(name)?.handler ?? '');
  return inner ? `${name}/${inner}` : name;
}

export function pathOfItem(step: string, layout: StepLayout, name: string): string {
  const directory = directoryOfItem(layout, name);
  return directory === '' ? step : childOf(step, directory);
}

/** Tells the engine where a step's items are, so that it removes those and nothing else. */
export function outlineOf(path: string, layout: StepLayout): StepOutline {
  const [trees, files]: string[][] = [[], []];
  for (const [name, { handler, files: looseFiles, isOwnTree }] of layout.items) {
    const directory = directoryOfItem(layout, name);
    if (innerDirectoryOf(handler)) files.push(`${directory}_metadata/${JSON_FILE}`);
    const holdsTree = isTreeHandler(handler) || wrapsOneArray(handler) || innerDirectoryOf(handler);
    if ((holdsTree && !looseFiles) || isOwnTree) {
      trees.push(directory);
    } else if (handler === '' || isJsonHandler(handler)) {
      // A handler for JSON writes one file, whose name the program may have chosen.
      const isChosenName = handler !== '' && looseFiles?.length === 1;
      const own = looseFiles?.filter((file) => isChosenName || isJsonFileName(file)) ?? [];
      files.push(...own.map((file) => `${name}/${file}`));
    } else {
      files.push(name); // Only its own handler knows the names in it.
    }
  }
  return { path, trees, files };
}
