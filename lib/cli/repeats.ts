// Finds the repeated layers among the children of a node, for `inspect` to show as one.
import { groupBy } from '../base/group.js';
import type { Primitive } from '../tree/table.js';

/** A Repeat is siblings that are alike, and whose keys differ only in a number. */
export interface Repeat {
  /** The places of the siblings among all children, in order. */
  readonly places: readonly number[];
  /** Their keys as one, such as `layer_{0..31}` or `[0..3,6]`. */
  readonly label: string;
}

/** A pair of siblings is as quickly read whole. */
const MIN_REPEATS = 3;

/** A label with more ranges than this leaves out those in the middle. */
const MAX_RANGES = 12;

/** The text before a key's last number, the number, and the text after it. */
const NUMBERED = /^([\p{L}\p{N}_$./:@-]*?)(?<!\d)(\d{1,9})([\p{L}_$./:@-]*)$/u;

const groupsOf = <T>(items: readonly T[], keyOf: (item: T) => string): T[][] =>
  [...groupBy(items, keyOf).values()].filter((group) => group.length >= MIN_REPEATS);

function formatRanges(numbers: readonly string[]): string {
  const ranges: string[][] = [];
  for (const number of numbers.toSorted((a, b) => Number(a) - Number(b))) {
    const range = ranges.at(-1);
    if (range && Number(range.at(-1)) + 1 === Number(number)) range[1] = number;
    else ranges.push([number]);
  }
  const texts = ranges.map((range) => range.join('..'));
  return (texts.length > MAX_RANGES ? [...texts.slice(0, 3), '…', texts.at(-1)] : texts).join(',');
}

/** Siblings are alike if `structureAt` gives the same text for their places. */
export function findRepeats(
  keys: readonly Primitive[],
  structureAt: (place: number) => string,
): Repeat[] {
  const numbered = keys.flatMap((key, place) => {
    const [, before, number, after] = NUMBERED.exec(String(key)) ?? [];
    if (number === undefined) return [];
    const isIndex = typeof key === 'number';
    const [start, end] = isIndex ? [`[${before}`, `${after}]`] : [`${before}{`, `}${after}`];
    return [{ place, number, start, end }];
  });
  return groupsOf(numbered, ({ start, end }) => start + end)
    .flatMap((family) => groupsOf(family, ({ place }) => structureAt(place)))
    .map((group) => ({
      places: group.map(({ place }) => place),
      label: group[0].start + formatRanges(group.map(({ number }) => number)) + group[0].end,
    }));
}
