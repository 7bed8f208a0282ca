import { isDeepStrictEqual } from 'node:util';
import { type Command, InvalidArgumentError, Option } from 'commander';
import { partsOf } from '../base/dtype.js';
import { problemsError } from '../base/error.js';
import { memoize } from '../base/group.js';
import { formatSpec, sameShape } from '../base/shape.js';
import { formatTable, inNaturalOrder, printable } from '../base/text.js';
import { Checkpoint } from '../checkpoint/checkpoint.js';
import { joinKeys } from '../checkpoint/slices.js';
import { configure } from '../engine/configure.js';
import { Selection } from '../tree/reshape.js';
import {
  formatPath,
  type IndexedLeaf,
  type LeafType,
  pathToLeaveOut,
  type Tree,
  type Value,
} from '../tree/table.js';
import { budgetOption, parseCount, selectOption, subcommand } from './arguments.js';
import { leaveOutCommon } from './common-chunks.js';
import { Distance, type Figures, type Tolerance } from './distance.js';
import { exitCodes } from './program.js';
import { readInPieces } from './read-pieces.js';
import { formatCount, formatNumber, paint, printJson, withProgress } from './terminal.js';
import { formatValue, hasOwnOrder } from './tree-view.js';

export interface Leaf {
  readonly path: string;
  /** The leaf's keys joined with dots, as formats without nesting have them. */
  readonly flatName: string;
  /** A tensor's dtype and shape, as text. */
  readonly arrayType: string | undefined;
  readonly content:
    | { readonly array: IndexedLeaf }
    | { readonly value: Value }
    | { readonly empty: '{}' | '[]' };
}

const describeArray = memoize((type: LeafType): string => {
  const { dtype, shape } = type.unreadable ?? type;
  return shape ? formatSpec({ dtype, shape }) : dtype;
});

function leavesOf(tree: Tree, selection: Selection | undefined): Leaf[] {
  const leaves: Leaf[] = [];
  tree.forEachPath((row, keys) => {
    const type = tree.types[row];
    let content: Leaf['content'];
    if (type.tag === 'array') content = { array: tree.indexedLeafAt(row) };
    else if (type.tag === 'value') content = { value: tree.valueAt(row) };
    else if (tree.ends[row] === row + 1) content = { empty: type.tag === 'keyed' ? '{}' : '[]' };
    else return;
    if (selection && !selection.takes(keys)) return;
    const arrayType = type.tag === 'array' ? describeArray(type) : undefined;
    leaves.push({ path: formatPath(keys), flatName: joinKeys(keys), arrayType, content });
  });
  return leaves;
}

/**
 * The leaves of two trees side by side, in the order of the first. Those without a partner at their
 * path are paired by their flat names, so that a checkpoint can be compared with its export.
 */
function pairLeaves(
  a: Tree,
  b: Tree,
  select: readonly string[] | undefined,
): [Leaf | undefined, Leaf | undefined][] {
  const selection = select && new Selection(select);
  const first = leavesOf(a, selection);
  const unpaired = new Set(leavesOf(b, selection));
  selection?.checkUsed(a);
  const partners = new Map<Leaf, Leaf>();
  for (const name of ['path', 'flatName'] as const) {
    const byName = new Map<string, Leaf>();
    for (const leaf of unpaired) byName.set(leaf[name], leaf);
    for (const leaf of first) {
      const partner = partners.has(leaf) ? undefined : byName.get(leaf[name]);
      if (partner && unpaired.delete(partner)) partners.set(leaf, partner);
    }
  }
  return [
    ...first.map((leaf): [Leaf, Leaf | undefined] => [leaf, partners.get(leaf)]),
    ...[...unpaired].map((leaf): [undefined, Leaf] => [undefined, leaf]),
  ];
}

interface ComparedLeaf {
  readonly leaf: Leaf;
  /** The distance, if the numbers were compared. */
  readonly distance: Distance | undefined;
  readonly difference: { readonly change: 'removed' | 'added' | 'changed' } | undefined;
}

/** The leaves below one path. Its figures are of the tensors whose numbers were compared. */
export interface Group extends Partial<Figures> {
  readonly path: string;
  leaves: number;
  changed: number;
  removed: number;
  added: number;
}

/** The groups that differ, by the first `depth` parts of their dotted names. */
function sumUp(compared: readonly ComparedLeaf[], depth: number): Group[] {
  const groups = new Map<string, Group>();
  for (const { leaf, distance, difference } of compared) {
    const path = leaf.flatName.split('.', depth).join('.') || leaf.path;
    const group = groups.get(path) ?? { path, leaves: 0, changed: 0, removed: 0, added: 0 };
    groups.set(path, group);
    group.leaves++;
    if (difference) group[difference.change]++;
    const figures = distance?.figures;
    if (!figures) continue;
    group.largest = Math.max(group.largest ?? 0, figures.largest);
    group.differing = (group.differing ?? 0) + figures.differing;
    group.of = (group.of ?? 0) + figures.of;
  }
  return [...groups.values()].filter(
    ({ changed, removed, added }) => changed + removed + added > 0,
  );
}

function figureCells({ largest, differing, of }: Partial<Figures>): string[] {
  if (largest === undefined) return [];
  return [
    `largest difference ${formatNumber(largest)}`,
    `in ${formatCount(differing)} of ${formatCount(of)}`,
  ];
}

function formatGroups(groups: readonly Group[]): string {
  const rows = groups.map((group) => {
    const changes = (['changed', 'removed', 'added'] as const)
      .filter((change) => group[change] > 0)
      .map((change) => `${formatCount(group[change])} ${change}`);
    return [
      paint('yellow', `~ ${printable(group.path)}`),
      `${changes.join(', ')} of ${formatCount(group.leaves)}`,
      ...figureCells(group),
    ];
  });
  return formatTable(rows, 4);
}

interface DiffFlags extends Tolerance {
  readonly select?: string[];
  readonly structure?: true;
  readonly sort?: 'name' | 'change';
  readonly depth?: number;
  readonly budget?: number;
  readonly json?: true;
}

interface Difference extends Partial<Figures> {
  readonly path: string;
  readonly change: 'removed' | 'added' | 'changed';
  /** What each side has, as text. */
  readonly a?: string;
  readonly b?: string;
}

function parseTolerance(text: string): number {
  if (text.trim() !== '' && Number(text) >= 0 && Number(text) < Infinity) return Number(text);
  throw new InvalidArgumentError('Give a number of at least 0, such as 1e-6.');
}

export function diffCommand(): Command {
  return subcommand(
    'diff',
    'compare two checkpoints: their structure, and the largest difference in each leaf',
    [
      'runs/a/100 runs/a/200 --select params',
      'runs/a/best runs/a/latest --depth 2 --sort change',
      'runs/a/100 model.safetensors --atol 1e-6',
    ],
  )
    .argument('<a>', 'a checkpoint, a step of a run, or a file of another format')
    .argument('<b>', 'another')
    .addOption(selectOption())
    .option('--atol <number>', 'numbers within atol + rtol * |b| count as equal', parseTolerance, 0)
    .option('--rtol <number>', 'see --atol', parseTolerance, 0)
    .option('--structure', 'read no tensors: compare only paths, shapes, dtypes and plain values')
    .addOption(
      new Option('--sort <order>', 'by name, or with the largest difference first').choices([
        'name',
        'change',
      ]),
    )
    .option('--depth <levels>', 'sum up what lies deeper', parseCount)
    .addOption(budgetOption())
    .action((a: string, b: string, flags: DiffFlags) => {
      configure({ memoryBudget: flags.budget });
      return Checkpoint.use(a, 'compare', {}, (first) =>
        Checkpoint.use(b, 'compare', {}, (second) => diff(first, second, flags)),
      );
    });
}

function describe({ content, arrayType }: Leaf): string {
  if ('value' in content) return formatValue(content.value);
  return 'empty' in content ? content.empty : (arrayType as string);
}

/** A leaf that cannot be read must not pass for equal to its partner. */
function checkComparable(pairs: readonly [Leaf | undefined, Leaf | undefined][]): void {
  const reasonOf = ({ content }: Leaf): string | undefined =>
    'array' in content ? content.array.unreadable?.reason : undefined;
  const problems = pairs.flatMap(([a, b]) => {
    const message = a && b && (reasonOf(a) ?? reasonOf(b));
    return message ? { path: a.path, message } : [];
  });
  if (problems.length === 0) return;
  throw problemsError(
    'UNSUPPORTED',
    `Some leaves cannot be read.`,
    problems,
    `Pass --structure, or leave them out, as with --select '!${pathToLeaveOut(problems[0].path)}'.`,
  );
}

function distanceFor(
  a: Leaf | undefined,
  b: Leaf | undefined,
  flags: DiffFlags,
): Distance | undefined {
  if (flags.structure || !a || !b || !('array' in a.content && 'array' in b.content))
    return undefined;
  const [one, other] = [a.content.array, b.content.array];
  const isComparable =
    sameShape(one.shape, other.shape) && partsOf(one.dtype) === partsOf(other.dtype);
  return isComparable ? new Distance(one, other, flags) : undefined;
}

function differenceOf(
  a: Leaf | undefined,
  b: Leaf | undefined,
  distance?: Distance,
): Difference | undefined {
  if (a === undefined) return b && { path: b.path, change: 'added', b: describe(b) };
  if (b === undefined) return { path: a.path, change: 'removed', a: describe(a) };
  const looksSame =
    'array' in a.content ? a.arrayType === b.arrayType : isDeepStrictEqual(a.content, b.content);
  if (looksSame && !distance?.differs) return undefined;
  const changed = { path: a.path, change: 'changed', a: describe(a), b: describe(b) } as const;
  return { ...changed, ...distance?.figures };
}

function rowOf({ path, change, a, b, ...figures }: Difference): string[] {
  if (change === 'added') return [paint('green', `+ ${path}`), b as string];
  if (change === 'removed') return [paint('red', `- ${path}`), a as string];
  const types = a === b ? (a as string) : `${a} -> ${b}`;
  return [paint('yellow', `~ ${path}`), types, ...figureCells(figures)];
}

/** What has no size, such as a leaf that only one side has, comes last. */
function largestFirst(a: { largest?: number }, b: { largest?: number }): number {
  const [first, second] = [a.largest ?? -1, b.largest ?? -1];
  return Number(first < second) - Number(first > second);
}

async function diff(a: Checkpoint, b: Checkpoint, flags: DiffFlags): Promise<void> {
  const pairs = pairLeaves(a.tree, b.tree, flags.select);
  if (!flags.structure) checkComparable(pairs);
  const distances = pairs.map(([one, other]) => distanceFor(one, other, flags));
  const readings = distances.filter((distance) => distance !== undefined);
  await withProgress('Comparing', async (onProgress) => {
    await leaveOutCommon([a, b], readings, onProgress);
    await readInPieces([a, b], readings, onProgress);
  });

  const compared = pairs.map(([one, other], i) => ({
    leaf: (one ?? other) as Leaf,
    distance: distances[i],
    difference: differenceOf(one, other, distances[i]),
  }));
  const order = flags.sort ?? (hasOwnOrder(a) ? undefined : 'name');
  if (order && compared.some(({ difference }) => difference))
    compared.sort((x, y) => inNaturalOrder(x.leaf.flatName, y.leaf.flatName));
  const differences = compared.flatMap(({ difference }) => difference ?? []);
  const groups = flags.depth === undefined ? undefined : sumUp(compared, flags.depth);
  if (order === 'change') for (const list of [differences, groups]) list?.sort(largestFirst);
  if (differences.length > 0) process.exitCode = exitCodes.found;
  if (flags.json) {
    printJson({ a: a.path, b: b.path, leaves: pairs.length, differences, groups });
    return;
  }
  const counts = (['changed', 'removed', 'added'] as const).map(
    (change) => `${differences.filter((one) => one.change === change).length} ${change}`,
  );
  const same = `${pairs.length - differences.length} ${flags.structure ? 'alike (tensors were not read)' : 'equal'}`;
  if (differences.length > 0)
    console.log(`${groups ? formatGroups(groups) : formatTable(differences.map(rowOf), 4)}\n`);
  console.log(
    differences.length > 0
      ? `Leaves: ${[...counts, same].join(', ')}.`
      : `No differences. Leaves: ${same}.`,
  );
}
