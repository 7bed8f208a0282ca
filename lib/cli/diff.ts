import { isDeepStrictEqual } from 'node:util';
import { type Command, InvalidArgumentError, Option } from 'commander';
import { partsOf } from '../base/dtype.js';
import { CheckpointError, listProblems } from '../base/error.js';
import { formatSpec, sameShape } from '../base/shape.js';
import { formatTable } from '../base/table.js';
import { configure } from '../engine/configure.js';
import { inNaturalOrder } from '../formats/names.js';
import { CheckpointReader } from '../restore/reader.js';
import { budgetOption, parseCount, selectOption, subcommand } from './arguments.js';
import { figureCells, formatGroups, sumUp } from './diff-groups.js';
import { Distance, type Figures, type Tolerance } from './distance.js';
import { exitCodes } from './exit.js';
import { type Leaf, pairLeaves } from './pair-leaves.js';
import { withProgress } from './progress.js';
import { readInPieces } from './read-pieces.js';
import { paint, printJson } from './terminal.js';
import { formatValue, hasOwnOrder } from './tree-view.js';

interface DiffFlags extends Tolerance {
  readonly select?: string[];
  readonly structure?: true;
  readonly sort?: 'name' | 'change';
  readonly depth?: number;
  readonly budget?: number;
  readonly json?: true;
}

export interface Difference extends Partial<Figures> {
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
      return CheckpointReader.use(a, 'compare', undefined, (first) =>
        CheckpointReader.use(b, 'compare', undefined, (second) => diff(first, second, flags)),
      );
    });
}

function describe({ content }: Leaf): string {
  if ('array' in content) {
    const { dtype, shape } = content.array.unreadable ?? content.array;
    return shape ? formatSpec({ dtype, shape }) : dtype;
  }
  return 'value' in content ? formatValue(content.value) : content.empty;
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
  throw new CheckpointError(
    'UNSUPPORTED',
    `Some leaves cannot be read.${listProblems(problems)}\nPass --structure, or leave them out, as with --select '!${problems[0].path}'.`,
    { problems },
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
    'array' in a.content ? describe(a) === describe(b) : isDeepStrictEqual(a.content, b.content);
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

async function diff(a: CheckpointReader, b: CheckpointReader, flags: DiffFlags): Promise<void> {
  a.checkWhole();
  b.checkWhole();
  const pairs = pairLeaves(a.tree, b.tree, flags.select);
  if (!flags.structure) checkComparable(pairs);
  const distances = pairs.map(([one, other]) => distanceFor(one, other, flags));
  const readings = distances.filter((distance) => distance !== undefined);
  await withProgress('Comparing', (onProgress) => readInPieces([a, b], readings, onProgress));

  const compared = pairs.map(([one, other], i) => ({
    leaf: (one ?? other) as Leaf,
    distance: distances[i],
    difference: differenceOf(one, other, distances[i]),
  }));
  const order = flags.sort ?? (hasOwnOrder(a) ? undefined : 'name');
  if (order) compared.sort((x, y) => inNaturalOrder(x.leaf.flatName, y.leaf.flatName));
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
