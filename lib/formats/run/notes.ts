import { isIntegerIn } from '../../base/options.js';
import { fieldsOf } from '../files.js';
import type { Ranking } from '../metrics.js';

/** What a manager records in a step's _STEP_NOTES, which docs/format.md specifies. */
export interface RunNotes {
  /** The name that the step was saved under. */
  readonly name?: string;
  /** The item that holds the state. */
  readonly main?: string;
  /** The further items of a step that is a plain checkpoint, each with Orbax's handler for it. */
  readonly items?: Readonly<Record<string, string>>;
  readonly best?: Ranking;
  /** All rankings of the manager, if it had others than `best`. */
  readonly rankings?: readonly Ranking[];
  /**
   * The leaves that hold NaN or infinity, as `<item>/<array>`. Each has the last step in which it was
   * finite, or null if it never was. The engine fills this in, and without it nobody has looked.
   */
  readonly nonFinite?: readonly (readonly [leaf: string, lastFiniteStep: number | null])[];
}

/** The members of the JSON object that the engine does not write itself, each after a comma. */
export function encodeRunNotes(notes: Omit<RunNotes, 'nonFinite'>): string {
  return JSON.stringify(notes).slice(1, -1).replace(/^./, ',$&');
}

const isText = (value: unknown): value is string => typeof value === 'string';

function parseRanking(json: unknown): Ranking | undefined {
  const { metric, mode } = fieldsOf(json);
  return isText(metric) && (mode === 'min' || mode === 'max') ? { metric, mode } : undefined;
}

/** Leaves out what is of the wrong type. Throws if the text is neither empty nor JSON. */
export function parseRunNotes(text: string): RunNotes {
  const { name, main, items, best, rankings, nonFinite } = fieldsOf(JSON.parse(text || '{}'));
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
    nonFinite:
      nonFinite === undefined
        ? undefined
        : Object.entries(fieldsOf(nonFinite)).map(([leaf, step]) => [
            leaf,
            isIntegerIn(step, 0) ? step : null,
          ]),
  };
}
