import { isIntegerIn } from '../base/options.js';
import type { WatchedLeaf } from '../engine/records.js';
import { fieldsOf } from '../format/files.js';
import { withinBudget } from '../format/json-cost.js';
import type { Ranking } from './metrics.js';

/** A Branch is the steps that one writer saves in a row, from an open or a removal on. */
export interface Branch {
  /** The id of the run. Copies of the run have it too. */
  readonly run: string;
  /** A later branch has a higher number. */
  readonly number: number;
  readonly id: string;
  /** The step that its first save follows, or -1. */
  readonly after: number;
  /** The id of the newest branch among the steps up to `after`, if they have one. */
  readonly parent?: string;
  /** Whether its writer had the mirror, whose history then gave it its number. */
  readonly isMirrored?: true;
  /** Set if it is no writer's, but the record of a removal: the steps up to `after` that went. */
  readonly removed?: readonly number[];
  /** Whether that removal also took all steps after `after`. */
  readonly isRewind?: true;
}

/** What a manager records in a step's _STEP_NOTES, which docs/format.md specifies. */
export interface StepNotes {
  /** The name that the step was saved under. */
  readonly name?: string;
  /** The item that holds the state. */
  readonly main?: string;
  /** The further items of a step that is a plain checkpoint, each with Orbax's handler for it. */
  readonly items?: Readonly<Record<string, string>>;
  readonly best?: Ranking;
  /** All rankings of the manager, if it had others than `best`. */
  readonly rankings?: readonly Ranking[];
  /** The metrics that an evaluator is going to add. */
  readonly awaitMetrics?: readonly string[];
  readonly branch?: Branch;
  /** The engine fills in the rest: native/run/run.h explains banks. */
  readonly bank?: number;
  /** The leaves that hold NaN or infinity. Without the list, nobody has looked. */
  readonly watched?: readonly WatchedLeaf[];
}

/** The members of the JSON object that the engine does not write itself, each after a comma. */
export function encodeStepNotes(notes: Omit<StepNotes, 'bank' | 'watched'>): string {
  return JSON.stringify(notes).slice(1, -1).replace(/^./, ',$&');
}

const isText = (value: unknown): value is string => typeof value === 'string';

function parseRanking(json: unknown): Ranking | undefined {
  const { metric, mode } = fieldsOf(json);
  return isText(metric) && (mode === 'min' || mode === 'max') ? { metric, mode } : undefined;
}

export function parseBranch(json: unknown): Branch | undefined {
  const { run, number, id, after, parent, isMirrored, removed, isRewind } = fieldsOf(json);
  if (!isText(run) || !isText(id) || !isIntegerIn(number, 1) || !isIntegerIn(after, -1))
    return undefined;
  const steps = Array.isArray(removed) && removed.filter((step) => isIntegerIn(step, 0));
  return {
    ...{ run, number, id, after },
    ...(isText(parent) && { parent }),
    ...(isMirrored === true && { isMirrored }),
    ...(steps && { removed: steps }),
    ...(isRewind === true && { isRewind }),
  };
}

/** Steps without `watched` do not say which kinds of number are usual for a leaf. */
function parseWatched(nonFinite: unknown, watched: unknown): WatchedLeaf[] {
  const present = fieldsOf(nonFinite);
  return Object.entries({ ...present, ...fieldsOf(watched) }).map(([name, json]) => {
    const [usual, step] = Array.isArray(json) ? json : [json === null ? 0 : 1, json];
    return {
      name,
      usual: isIntegerIn(usual, 0, 15) ? usual : 0,
      lastGoodStep: isIntegerIn(step, 0) ? step : undefined,
      isAbsent: !Object.hasOwn(present, name),
    };
  });
}

/** Leaves out what is of the wrong type. Throws if the text is neither empty nor JSON. */
export function parseStepNotes(text: string): StepNotes {
  const fields = fieldsOf(JSON.parse(withinBudget(text || '{}')));
  const { name, main, items, best, rankings, awaitMetrics, nonFinite } = fields;
  return {
    name: isText(name) ? name : undefined,
    main: isText(main) ? main : undefined,
    items: Object.fromEntries(
      Object.entries(fieldsOf(items)).map(([item, handler]) => [item, String(handler)]),
    ),
    best: parseRanking(best),
    rankings: Array.isArray(rankings)
      ? rankings.flatMap((one) => parseRanking(one) ?? [])
      : undefined,
    awaitMetrics: Array.isArray(awaitMetrics) ? awaitMetrics.filter(isText) : undefined,
    branch: parseBranch(fields.branch),
    bank: fields.bank === 1 ? 1 : 0,
    watched: nonFinite === undefined ? undefined : parseWatched(nonFinite, fields.watched),
  };
}
