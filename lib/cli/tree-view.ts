import { inspect } from 'node:util';
import { byteSize, formatSpec } from '../base/shape.js';
import { formatBytes } from '../base/text.js';
import type { ShardingInfo } from '../device/sharding.js';
import type { CheckpointReader } from '../restore/reader.js';
import {
  type ArrayNode,
  formatPath,
  hole,
  isOmitted,
  type Node,
  type Primitive,
  someNode,
  type Value,
  walk,
} from '../tree/node.js';
import { byName, type Child, foldNames, isDotted } from './fold-names.js';
import type { Statistics } from './statistics.js';
import { formatNumber, oneLine, paint, plural } from './terminal.js';

/** An array with more values than this, and nothing else, takes one line. */
const MAX_LISTED_VALUES = 8;

/** Names are folded no deeper, whatever a file has. */
const MAX_FOLDED_LEVELS = 32;

/** Whether a person chose the order of the keys. Other formats sort them as text, so `10` comes before `2`. */
export function hasOwnOrder({ format, tree }: CheckpointReader): boolean {
  const hasFlatNames = someNode(
    tree.root,
    (node) => node.type === 'keyed' && node.keys.some(isDotted),
  );
  return format === 'tensorkeep' && !hasFlatNames;
}

export function formatValue(value: Value): string {
  if (value === hole) return '<empty>';
  return oneLine(inspect(value, { maxStringLength: 60, breakLength: Infinity }));
}

/** Such as `(*, model) on data=2, model=2`. */
function formatSharding({ axes, spec }: ShardingInfo): string {
  const parts = spec.map((entry) => [entry ?? []].flat().join('+') || '*');
  const mesh = Object.entries(axes).map(([name, size]) => `${name}=${size}`);
  const cut = parts.every((part) => part === '*') ? 'replicated' : `(${parts.join(', ')})`;
  return oneLine(mesh.length > 0 ? `${cut} on ${mesh.join(', ')}` : 'on one device');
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
  /** By array index. */
  readonly statistics?: ReadonlyMap<number, Statistics>;
}

/** The rows of a table that shows a tree: a header, then each node with its sizes. */
export function treeRows(
  reader: CheckpointReader,
  root: Node,
  { depth = Infinity, statistics }: ViewOptions,
): string[][] {
  const paths = new Map<Node, string>();
  const shared = new Set<Node>();
  walk(root, (node) => node.type === 'ref' && shared.add(node.target));
  walk(root, (node, keys) => shared.has(node) && paths.set(node, formatPath(keys)));

  const sizeCells = (arrays: readonly ArrayNode[]): string[] => [
    formatBytes(arrays.reduce((sum, node) => sum + byteSize(node), 0)),
    formatBytes(arrays.reduce((sum, { index }) => sum + reader.storedSizeOf(index), 0)),
  ];
  const cellsOf = (node: Node, isOpen: boolean): string[] => {
    if (node.type === 'value') return [formatValue(reader.tree.values[node.index])];
    if (node.type === 'ref') return [paint('dim', `same as ${paths.get(node.target)}`)];
    if (node.type === 'instance') {
      const [what, ...sizes] = cellsOf(node.child, isOpen);
      return [`${oneLine(node.name)} ${what}`, ...sizes];
    }
    if (node.type === 'array') {
      if (node.unreadable) return [paint('red', 'cannot be read')];
      const sharding = node.savedSharding ? ` ${formatSharding(node.savedSharding)}` : '';
      const figures = statistics?.get(node.index);
      return [
        formatSpec(node) + sharding,
        ...sizeCells([node]),
        ...(figures ? statisticsCells(figures) : []),
      ];
    }
    const arrays: ArrayNode[] = [];
    walk(node, (part) => part.type === 'array' && arrays.push(part));
    if (arrays.length > 0)
      return [paint('dim', plural(arrays.length, 'tensor')), ...sizeCells(arrays)];
    if (node.children.length === 0) return [node.type === 'keyed' ? '{}' : '[]'];
    return [isOpen ? '' : paint('dim', plural(node.children.length, 'value'))];
  };

  const header = [
    '',
    '',
    'size',
    'stored',
    ...(statistics ? ['min', 'max', 'mean', 'NaN', 'Inf'] : []),
  ];
  const rows = [header.map((cell) => paint('dim', cell))];
  const keepsOrder = hasOwnOrder(reader);
  const show = (node: Node, label: string, indent: string, level: number): void => {
    let children = level < depth ? childrenToShow(node) : [];
    if (level < MAX_FOLDED_LEVELS) children = foldNames(children);
    if (!keepsOrder) children.sort(byName);
    if (level > 0 || children.length === 0)
      rows.push([label, ...cellsOf(node, children.length > 0)]);
    children.forEach(([key, child], i) => {
      const [branch, trunk] =
        level === 0 ? ['', ''] : i < children.length - 1 ? ['├─ ', '│  '] : ['└─ ', '   '];
      show(child, indent + branch + formatKey(key), indent + trunk, level + 1);
    });
  };
  show(root, formatPath([]), '', 0);
  return rows;
}

function childrenToShow(node: Node): Child[] {
  if (node.type === 'instance') return childrenToShow(node.child);
  if (!('children' in node)) return [];
  const children = node.children
    .map((child, i): Child => [node.type === 'keyed' ? node.keys[i] : i, child])
    .filter(([, child]) => !isOmitted(child));
  const isSeries = node.type === 'list' && children.every(([, { type }]) => type === 'value');
  return isSeries && children.length > MAX_LISTED_VALUES ? [] : children;
}
