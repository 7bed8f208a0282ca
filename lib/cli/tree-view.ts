import { inspect } from 'node:util';
import { addToGroup, memoize } from '../base/group.js';
import { formatSpec } from '../base/shape.js';
import { formatBytes, inNaturalOrder, printable } from '../base/text.js';
import type { Checkpoint } from '../checkpoint/checkpoint.js';
import type { ShardingInfo } from '../tree/sharded.js';
import {
  formatPath,
  hole,
  type LeafType,
  type Primitive,
  type Tree,
  VALUE,
  type Value,
} from '../tree/table.js';
import { findRepeats } from './repeats.js';
import type { Statistics } from './statistics.js';
import { formatCount, formatNumber, paint, plural } from './terminal.js';

/** A Child is a row of the tree, or a group of flat names, with its key. */
type Child = readonly [key: Primitive, part: number | readonly Child[]];

/** A dot with something on either side. */
const INNER_DOT = /(?<=[^.])\.(?=[^.])/;

export const isDotted = (key: Primitive): boolean => typeof key === 'string' && INNER_DOT.test(key);

/**
 * Makes one level of the tree that flat names stand for: `a.b` and `a.c` become `a`, with `b` and
 * `c` in it. A name that shares its start with no other stays as it is.
 */
function foldNames(children: readonly Child[]): Child[] {
  const folded: Child[] = [];
  const groups = new Map<string, Child[]>();
  for (const child of children) {
    const [key] = child;
    const dot = typeof key === 'string' ? key.search(INNER_DOT) : -1;
    if (dot === -1) folded.push(child);
    else addToGroup(groups, (key as string).slice(0, dot), child);
  }
  for (const [start, members] of groups) {
    const group = members.map(
      ([key, part]): Child => [(key as string).slice(start.length + 1), part],
    );
    folded.push(members.length === 1 ? members[0] : [start, group]);
  }
  return folded;
}

export const byName = ([a]: Child, [b]: Child): number => inNaturalOrder(String(a), String(b));

/** An array with more values than this, and nothing else, takes one line. */
const MAX_LISTED_VALUES = 8;

/** Names are folded no deeper, whatever a file has. */
const MAX_FOLDED_LEVELS = 32;

/** Whether a person chose the order of the keys. Other formats sort them as text, so `10` comes before `2`. */
export const hasOwnOrder = ({ contents: { format, tree } }: Checkpoint): boolean =>
  format === 'tensorkeep' && !tree.keys.some(isDotted);

export function formatValue(value: Value): string {
  if (value === hole) return '<empty>';
  return printable(inspect(value, { maxStringLength: 60, breakLength: Infinity }));
}

/** A sharding as text, such as `(*, model) on data=2, model=2`. */
function formatSharding({ axes, spec }: ShardingInfo): string {
  const parts = spec.map((entry) => [entry ?? []].flat().join('+') || '*');
  const mesh = Object.entries(axes).map(([name, size]) => `${name}=${size}`);
  const cut = parts.every((part) => part === '*') ? 'replicated' : `(${parts.join(', ')})`;
  return printable(mesh.length > 0 ? `${cut} on ${mesh.join(', ')}` : 'on one device');
}

function formatLeaf(type: LeafType): string {
  if (type.unreadable) return paint('red', 'cannot be read');
  return formatSpec(type) + (type.savedSharding ? ` ${formatSharding(type.savedSharding)}` : '');
}

function formatKey(key: Primitive): string {
  const isPlain = typeof key === 'string' && /^[\p{L}\p{N}_$./:@-]+$/u.test(key);
  return isPlain ? key : formatPath([key]);
}

function statisticsCells({ min, max, mean, nans, infinities }: Statistics): string[] {
  return [
    ...[min, max, mean].map((value) => (value === undefined ? '-' : formatNumber(value))),
    ...[nans, infinities].map((count) => (count > 0 ? paint('red', String(count)) : '0')),
  ];
}

export interface ViewOptions {
  /** How many levels to show. */
  readonly depth?: number;
  /** Whether repeated layers are shown as one, with their sizes added up. */
  readonly foldsRepeats?: boolean;
  /** The statistics of each array, by its index. */
  readonly statistics?: ReadonlyMap<number, Statistics>;
}

/** The rows of a table that shows a tree: a header, then each node with its sizes. */
export function treeRows(
  checkpoint: Checkpoint,
  tree: Tree,
  { depth = Infinity, foldsRepeats, statistics }: ViewOptions,
): string[][] {
  type Part = Child[1];
  const [describeLeaf, labelOf] = [memoize(formatLeaf), memoize(formatKey)];
  const arraysIn = (part: Part): number[] => {
    if (typeof part !== 'number') return part.flatMap(([, child]) => arraysIn(child));
    const arrays: number[] = [];
    for (let row = part; row < tree.ends[part]; row++)
      if (tree.types[row].tag === 'array') arrays.push(row);
    return arrays;
  };
  const sizeCells = (arrays: readonly number[]): string[] => [
    formatBytes(arrays.reduce((sum, row) => sum + tree.leafAt(row).bytes, 0)),
    formatBytes(arrays.reduce((sum, row) => sum + checkpoint.storedSizeOf(tree.indices[row]), 0)),
  ];
  const describeContainer = (part: Part, count: number, isOpen: boolean): string => {
    const { length } = arraysIn(part);
    if (length > 0) return paint('dim', plural(length, 'tensor'));
    return isOpen ? '' : paint('dim', plural(count, 'value'));
  };
  /** The cell that says what a part is. */
  const describePart = (row: Part, isOpen: boolean): string => {
    if (typeof row !== 'number') return describeContainer(row, row.length, isOpen);
    const type = tree.types[row];
    if (type.tag === 'value') return formatValue(tree.valueAt(row));
    if (type.tag === 'ref') return paint('dim', `same as ${tree.pathOf(tree.indices[row])}`);
    if (type.tag === 'instance') return `${printable(type.name)} ${describePart(row + 1, isOpen)}`;
    if (type.tag === 'array') return describeLeaf(type);
    const count = tree.childrenOf(row).length;
    if (count > 0) return describeContainer(row, count, isOpen);
    return type.tag === 'list' ? '[]' : '{}';
  };
  /** The cells of one row for parts that are alike. */
  const cellsOf = (parts: readonly Part[], isOpen: boolean): string[] => {
    const [what, arrays] = [describePart(parts[0], isOpen), parts.flatMap(arraysIn)];
    const leaf = leafBehind(tree, parts[0]);
    if (arrays.length === 0 || (leaf !== undefined && tree.leafAt(leaf).unreadable)) return [what];
    if (parts.length > 1) return [`${formatCount(parts.length)} × ${what}`, ...sizeCells(arrays)];
    const figures = leaf === undefined ? undefined : statistics?.get(tree.indices[leaf]);
    return [what, ...sizeCells(arrays), ...(figures ? statisticsCells(figures) : [])];
  };

  const header = [
    '',
    '',
    'size',
    'stored',
    ...(statistics ? ['min', 'max', 'mean', 'NaN', 'Inf'] : []),
  ];
  const rows = [header.map((cell) => paint('dim', cell))];
  const keepsOrder = hasOwnOrder(checkpoint);
  const childrenOf = (part: Part, level: number): Child[] => {
    let children = childrenToShow(tree, part);
    if (level < MAX_FOLDED_LEVELS) children = foldNames(children);
    return keepsOrder ? children : children.sort(byName);
  };
  /** All that the rows of a part would say, but for their sizes. */
  const structureOf = (part: Part, level: number): string => {
    if (leafBehind(tree, part) !== undefined) return describePart(part, false);
    const inner = childrenOf(part, level).map(
      ([key, child]) => `${labelOf(key)}\t${structureOf(child, level + 1)}\n`,
    );
    return `${describePart(part, false)}\t${inner.length}\n${inner.join('')}`;
  };
  /** The labels of the rows below parts that are alike, each with the parts that it stands for. */
  const branchesOf = (parts: readonly Part[], level: number): [string, Part[]][] => {
    if (leafBehind(tree, parts[0]) !== undefined) return [];
    const lists = parts.map((part) => childrenOf(part, level));
    const [children] = lists;
    const keys = children.map(([key]) => key);
    const repeats = foldsRepeats
      ? findRepeats(keys, (place) => structureOf(children[place][1], level + 1)).filter(
          ({ places }) => arraysIn(children[places[0]][1]).length > 0,
        )
      : [];
    const repeatAt = new Map(repeats.flatMap((it) => it.places.map((place) => [place, it])));
    return keys.flatMap((key, place): [string, Part[]][] => {
      const { label, places } = repeatAt.get(place) ?? { label: labelOf(key), places: [place] };
      if (places[0] !== place) return [];
      return [[label, lists.flatMap((list) => places.map((each) => list[each][1]))]];
    });
  };
  const show = (parts: readonly Part[], label: string, indent: string, level: number): void => {
    const branches = level < depth ? branchesOf(parts, level) : [];
    if (level > 0 || branches.length === 0)
      rows.push([label, ...cellsOf(parts, branches.length > 0)]);
    branches.forEach(([name, inner], i) => {
      const [branch, trunk] =
        level === 0 ? ['', ''] : i < branches.length - 1 ? ['├─ ', '│  '] : ['└─ ', '   '];
      show(inner, indent + branch + name, indent + trunk, level + 1);
    });
  };
  show([0], formatPath([]), '', 0);
  return rows;
}

/** The row of the array that a part is, or that an instance is saved as. */
function leafBehind(tree: Tree, part: Child[1]): number | undefined {
  if (typeof part !== 'number') return undefined;
  const { tag } = tree.types[part];
  if (tag === 'instance') return leafBehind(tree, part + 1);
  return tag === 'array' ? part : undefined;
}

function childrenToShow(tree: Tree, part: Child[1]): Child[] {
  if (typeof part !== 'number') return [...part];
  if (tree.types[part].tag === 'instance') return childrenToShow(tree, part + 1);
  const rows = tree.childrenOf(part).filter((row) => tree.types[row].tag !== 'omitted');
  const isSeries =
    tree.types[part].tag === 'list' && rows.every((row) => tree.types[row] === VALUE);
  return isSeries && rows.length > MAX_LISTED_VALUES
    ? []
    : rows.map((row) => [tree.keys[row], row]);
}
