import { byteSize } from '../base/shape.js';
import { formatBytes, printable } from '../base/text.js';
import type { Node, Primitive } from '../tree/node.js';
import { formatPath } from '../tree/node.js';
import type { SavePhases, SaveReport } from './commit-future.js';

interface Weighed {
  readonly path: Primitive[];
  readonly bytes: number;
  readonly leaves: number;
  readonly heaviestChild?: Weighed;
}

/** A leaf costs about as much time as this many bytes do. */
const weightOf = ({ bytes, leaves }: Weighed): number => bytes + 20_000 * leaves;

function childrenOf(node: Node, path: Primitive[]): Weighed[] {
  if (node.type === 'instance') return childrenOf(node.child, path);
  if (node.type !== 'keyed' && node.type !== 'list') return [];
  return node.children.map((child, i) =>
    weigh(child, [...path, node.type === 'keyed' ? node.keys[i] : i]),
  );
}

function weigh(node: Node, path: Primitive[]): Weighed {
  if (node.type === 'instance') return weigh(node.child, path);
  const children = childrenOf(node, path);
  if (children.length === 0)
    return { path, bytes: node.type === 'array' ? byteSize(node) : 0, leaves: 1 };
  const sum = (key: 'bytes' | 'leaves'): number =>
    children.reduce((total, child) => total + child[key], 0);
  const heaviestChild = children.reduce((a, b) => (weightOf(b) > weightOf(a) ? b : a));
  return { path, bytes: sum('bytes'), leaves: sum('leaves'), heaviestChild };
}

/** Goes down for as long as one child is nearly all of it. */
function narrow(part: Weighed): Weighed {
  return part.heaviestChild && weightOf(part.heaviestChild) > 0.8 * weightOf(part)
    ? narrow(part.heaviestChild)
    : part;
}

const advice: Record<keyof SavePhases, string> = {
  planMs:
    'The tree has very many leaves: keep long lists of numbers in typed arrays, and leave out what need not be saved.',
  snapshotMs:
    "Raise the memoryBudget of configure() until the state fits, or save with snapshot: 'borrow'.",
  queueMs: 'It waited for earlier saves: save less often, or set whenBusy.',
  writeMs:
    'Leave out or share what is heavy, use a faster disk or more threads, or lower the compression level.',
  commitMs:
    'Syncing and replacing files is slow on this file system: save less often, or to a local disk.',
};

let warned = false;

/** Says once where the time of a slow save went. `roots` are its trees, by item name. */
export function warnOfSlowSave(
  { path, totalMs, phases }: SaveReport,
  roots: ReadonlyMap<string, Node>,
): void {
  if (warned) return;
  warned = true;
  const times = Object.entries(phases) as [keyof SavePhases, number][];
  const [slowest] = times.reduce((a, b) => (b[1] > a[1] ? b : a));
  const parts = [...roots].flatMap(([item, root]) => {
    const prefix = roots.size > 1 ? [item] : [];
    const children = childrenOf(root, prefix);
    return children.length > 0 ? children : [weigh(root, prefix)];
  });
  const heaviest = parts
    .sort((a, b) => weightOf(b) - weightOf(a))
    .slice(0, 5)
    .map(narrow);
  const seconds = (ms: number): string => `${(ms / 1000).toFixed(2)} s`;
  process.emitWarning(`Saving ${printable(path)} took ${seconds(totalMs)}.`, {
    code: 'TENSORKEEP_SLOW_SAVE',
    detail: [
      `Time: ${times.map(([phase, ms]) => `${phase.slice(0, -2)} ${seconds(ms)}`).join(', ')}.`,
      'Heaviest paths:',
      ...heaviest.map(
        (part) =>
          `  ${formatPath(part.path)}: ${formatBytes(part.bytes)} in ${part.leaves} ${part.leaves === 1 ? 'leaf' : 'leaves'}`,
      ),
      advice[slowest],
      'This is said once. warnAfterMs sets the threshold, and false turns it off.',
    ].join('\n'),
  });
}

/** Fewer primitives than this cost too little to speak of. */
const MANY_VALUES = 10_000;

/** About what Orbax's layout stores for each primitive, and the bytes that save in the same time. */
const BYTES_PER_VALUE = 200;
const TIME_PER_VALUE_IN_BYTES = 5000;

let warnedOfPlainLeaves = false;

function countValues(node: Node): number {
  if (node.type === 'instance') return countValues(node.child);
  if (!('children' in node)) return Number(node.type === 'value');
  return node.children.reduce((sum, child) => sum + countValues(child), 0);
}

/** Goes down for as long as one child has most of the primitives. */
function findValues(node: Node, path: Primitive[]): { path: Primitive[]; count: number } {
  if (node.type === 'instance') return findValues(node.child, path);
  const count = countValues(node);
  const at =
    'children' in node ? node.children.findIndex((one) => 2 * countValues(one) > count) : -1;
  if (at === -1 || !('children' in node)) return { path, count };
  return findValues(node.children[at], [...path, node.type === 'keyed' ? node.keys[at] : at]);
}

/** Says once that most of a save's size or time went to primitives, each of which is stored by itself. */
export function warnOfPlainLeaves(
  { path, bytes, storedBytes }: SaveReport,
  roots: ReadonlyMap<string, Node>,
  valueCount: number,
): void {
  if (warnedOfPlainLeaves || valueCount < MANY_VALUES) return;
  const isMostOfSize = 2 * valueCount * BYTES_PER_VALUE > storedBytes;
  const isMostOfTime = valueCount * TIME_PER_VALUE_IN_BYTES > bytes;
  if (!isMostOfSize && !isMostOfTime) return;
  warnedOfPlainLeaves = true;
  const most = [...roots]
    .map(([item, root]) => findValues(root, roots.size > 1 && item !== '' ? [item] : []))
    .reduce((a, b) => (b.count > a.count ? b : a));
  process.emitWarning(
    `Most of the ${isMostOfSize ? 'size' : 'time'} of saving ${printable(path)} went to plain numbers and strings: ${formatPath(most.path)} has ${most.count.toLocaleString('en-US')}.`,
    {
      code: 'TENSORKEEP_PLAIN_LEAVES',
      detail:
        'Each is stored as an array of its own. Keep numbers in a typed array, or give such data to a CheckpointManager as jsonItems.\n' +
        'This is said once, and warnAfterMs: false turns it off.',
    },
  );
}
