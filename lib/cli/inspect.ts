import { inspect as show } from 'node:util';
import type { Command } from 'commander';
import { blockOf } from '../base/dtype.js';
import { elementCount } from '../base/shape.js';
import { formatBytes, formatTable, printable } from '../base/text.js';
import { Checkpoint } from '../checkpoint/checkpoint.js';
import {
  describeTensor,
  describeUnreadable,
  type Summary,
  summarize,
} from '../checkpoint/inspect.js';
import { configure } from '../engine/configure.js';
import { reshape } from '../tree/reshape.js';
import { hole, type Tree } from '../tree/table.js';
import {
  budgetOption,
  type HeaderFlags,
  headerOption,
  parseCount,
  selectOption,
  subcommand,
  withHeaders,
} from './arguments.js';
import { readInPieces } from './read-pieces.js';
import { type Statistics, Tally } from './statistics.js';
import { formatTime, paint, plural, printJson, withProgress } from './terminal.js';
import { treeRows } from './tree-view.js';

interface InspectFlags extends HeaderFlags {
  readonly select?: string[];
  readonly depth?: number;
  readonly all?: true;
  readonly top: number;
  readonly stats?: true;
  readonly budget?: number;
  readonly json?: true;
}

export function inspectCommand(): Command {
  return subcommand(
    'inspect',
    "show a checkpoint's tree, with shapes, dtypes, sizes and shardings",
    ['runs/a/100 --depth 2', 'model.safetensors --select "**.bias" --stats', 'hf://owner/name'],
  )
    .argument('<path>', 'a checkpoint, a step of a run, a file of another format, or a URL')
    .addOption(selectOption())
    .option('--depth <levels>', 'show only this many levels', parseCount)
    .option('--all', 'list each of the repeated layers, which are otherwise shown as one')
    .option('--top <count>', 'how many of the heaviest tensors to name', parseCount, 5)
    .option('--stats', 'read the tensors, for their min, max, mean, NaNs and infinities')
    .addOption(headerOption())
    .addOption(budgetOption())
    .action((path: string, flags: InspectFlags) => {
      configure({ memoryBudget: flags.budget });
      const source = withHeaders(path, flags);
      return Checkpoint.use(source, 'inspect', {}, (checkpoint) => inspect(checkpoint, flags));
    });
}

async function measure(checkpoint: Checkpoint, tree: Tree): Promise<Map<number, Statistics>> {
  const tallies = tree.arrays
    .map((row) => tree.indexedLeafAt(row))
    .filter(({ unreadable, dtype }) => !unreadable && !blockOf(dtype)?.isOpaque)
    .map((leaf) => new Tally(leaf));
  await withProgress('Reading', (onProgress) => readInPieces([checkpoint], tallies, onProgress));
  return new Map(tallies.map((tally) => [tally.leaves[0].index, tally.result()]));
}

const readableIn = (tree: Tree): number[] =>
  tree.arrays.filter((row) => !tree.leafAt(row).unreadable);

async function inspect(checkpoint: Checkpoint, flags: InspectFlags): Promise<void> {
  const tree = reshape(checkpoint.tree, { select: flags.select });
  const statistics = flags.stats && (await measure(checkpoint, tree));
  const info = summarize(checkpoint);
  const stored = checkpoint.tree;
  const unreadable = stored.arrays
    .filter((row) => stored.leafAt(row).unreadable)
    .map((row) => describeUnreadable(stored, row));
  const tensors = readableIn(tree);
  const statisticsAt = (row: number): Statistics | undefined => statistics?.get(tree.indices[row]);
  const heaviest = tensors
    .toSorted((a, b) => tree.leafAt(b).bytes - tree.leafAt(a).bytes)
    .slice(0, flags.top)
    .map((row) => describeTensor(checkpoint, tree, row));
  if (flags.json) {
    printJson({
      ...info,
      tensors: tensors.map((row) => ({
        ...describeTensor(checkpoint, tree, row),
        stats: statisticsAt(row),
      })),
      unreadable,
      values: tree
        .rowsOf('value')
        .map((row) => ({ path: tree.pathOf(row), value: tree.valueAt(row) }))
        .filter(({ value }) => value !== hole),
      heaviest: heaviest.map(({ path }) => path),
    });
    return;
  }
  // Statistics differ from layer to layer.
  const foldsRepeats = !flags.all && !statistics;
  const rows = treeRows(checkpoint, tree, { depth: flags.depth, foldsRepeats, statistics });
  const sections = [formatSummary(info, stored), formatTable(rows, 2)];
  if (tensors.length > heaviest.length) {
    const share = (bytes: number): string => `${((100 * bytes) / (info.bytes || 1)).toFixed(1)}%`;
    const lines = heaviest.map(({ path, bytes }) => [
      `  ${path}`,
      formatBytes(bytes),
      share(bytes),
    ]);
    sections.push(`${paint('bold', 'Heaviest')}\n${formatTable(lines)}`);
  }
  if (unreadable.length > 0) {
    const lines = unreadable.map(({ path, reason }) => printable(`  ${path}: ${reason}`));
    sections.push([paint('bold', 'Cannot be read'), ...lines].join('\n'));
  }
  if (statistics) {
    const nonFinite = tensors.filter((row) => {
      const { nans = 0, infinities = 0 } = statisticsAt(row) ?? {};
      return nans + infinities > 0;
    });
    const [first] = nonFinite;
    sections.push(
      first !== undefined
        ? paint(
            'red',
            `NaN or infinity in ${plural(nonFinite.length, 'tensor')}, first in ${tree.pathOf(first)}`,
          )
        : paint('green', 'No NaN and no infinity.'),
    );
    const skipped = tensors.filter((row) => !statisticsAt(row)).length;
    if (skipped > 0) sections.push(`Not measured, for their dtype: ${plural(skipped, 'tensor')}.`);
  }
  console.log(sections.join('\n\n'));
}

function formatSummary(info: Summary, tree: Tree): string {
  const tensors = readableIn(tree);
  const elements = tensors.reduce((sum, row) => sum + elementCount(tree.leafAt(row).shape), 0);
  const saved = info.committedAt ? `, saved ${formatTime(info.committedAt)}` : '';
  const metadata = show(info.metadata, {
    breakLength: Infinity,
    compact: true,
    maxArrayLength: 8, // GGUF has a whole vocabulary there.
    maxStringLength: 200,
  });
  return [
    `${paint('bold', printable(info.path))} (${info.format}${saved})`,
    `${plural(tensors.length, 'tensor')}, ${plural(elements, 'element')}, ${formatBytes(info.bytes)}; ${formatBytes(info.storedBytes)} stored`,
    ...(Object.keys(info.metadata).length > 0 ? [`metadata: ${printable(metadata)}`] : []),
  ].join('\n');
}
