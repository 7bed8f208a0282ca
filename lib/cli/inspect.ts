import { inspect as show } from 'node:util';
import type { Command } from 'commander';
import { blockOf } from '../base/dtype.js';
import { byteSize, elementCount } from '../base/shape.js';
import { formatTable } from '../base/table.js';
import { formatBytes } from '../base/text.js';
import { configure } from '../engine/configure.js';
import { type CheckpointInfo, describeCheckpoint, type TensorInfo } from '../restore/inspect.js';
import { CheckpointReader } from '../restore/reader.js';
import { formatPath, hole, isOmitted, type Node, nodesOf, type Value, walk } from '../tree/node.js';
import { reshape } from '../tree/reshape/reshape.js';
import { budgetOption, parseCount, selectOption, subcommand } from './arguments.js';
import { type HeaderFlags, headerOption, withHeaders } from './headers.js';
import { withProgress } from './progress.js';
import { readInPieces } from './read-pieces.js';
import { type Statistics, Tally } from './statistics.js';
import { formatTime, oneLine, paint, plural, printJson } from './terminal.js';
import { treeRows } from './tree-view.js';

interface InspectFlags extends HeaderFlags {
  readonly select?: string[];
  readonly depth?: number;
  readonly top: number;
  readonly stats?: true;
  readonly budget?: number;
  readonly json?: true;
}

type Listed = TensorInfo & { readonly stats?: Statistics };

export function inspectCommand(): Command {
  return subcommand(
    'inspect',
    "show a checkpoint's tree, with shapes, dtypes, sizes and shardings",
    ['runs/a/100 --depth 2', 'model.safetensors --select "**.bias" --stats', 'hf://owner/name'],
  )
    .argument('<path>', 'a checkpoint, a step of a run, a file of another format, or a URL')
    .addOption(selectOption())
    .option('--depth <levels>', 'show only this many levels', parseCount)
    .option('--top <count>', 'how many of the heaviest tensors to name', parseCount, 5)
    .option('--stats', 'read the tensors, for their min, max, mean, NaNs and infinities')
    .addOption(headerOption())
    .addOption(budgetOption())
    .action((path: string, flags: InspectFlags) => {
      configure({ memoryBudget: flags.budget });
      const source = withHeaders(path, flags);
      return CheckpointReader.use(source, 'inspect', undefined, (reader) => inspect(reader, flags));
    });
}

async function measure(reader: CheckpointReader, root: Node): Promise<Map<number, Statistics>> {
  const tallies: Tally[] = [];
  for (const node of nodesOf(root).arrays)
    if (!node.unreadable && !blockOf(node.dtype)?.isOpaque) tallies.push(new Tally(node));
  await withProgress('Reading', (onProgress) => readInPieces([reader], tallies, onProgress));
  return new Map(tallies.map((tally) => [tally.nodes[0].index, tally.result()]));
}

function listLeaves(reader: CheckpointReader, root: Node, statistics?: Map<number, Statistics>) {
  const tensors: Listed[] = [];
  const values: { path: string; value: Value }[] = [];
  walk(root, (node, keys) => {
    if (node.type === 'array' && !node.unreadable) {
      const { kind, dtype, shape, savedSharding, index } = node;
      const sizes = { bytes: byteSize(node), storedBytes: reader.storedSizeOf(index) };
      const stats = statistics?.get(index);
      tensors.push({ path: formatPath(keys), kind, dtype, shape, ...sizes, savedSharding, stats });
    } else if (node.type === 'value' && !isOmitted(node)) {
      const value = reader.tree.values[node.index];
      if (value !== hole) values.push({ path: formatPath(keys), value });
    }
  });
  return { tensors, values };
}

async function inspect(reader: CheckpointReader, flags: InspectFlags): Promise<void> {
  reader.checkWhole();
  const root = reshape(reader.tree.root, { select: flags.select });
  const statistics = flags.stats && (await measure(reader, root));
  const { tree: _, ...info } = describeCheckpoint(reader);
  const { tensors, values } = listLeaves(reader, root, statistics);
  const heaviest = tensors.toSorted((a, b) => b.bytes - a.bytes).slice(0, flags.top);
  if (flags.json) {
    printJson({ ...info, tensors, values, heaviest: heaviest.map(({ path }) => path) });
    return;
  }
  const rows = treeRows(reader, root, { depth: flags.depth, statistics });
  const sections = [summary(info), formatTable(rows, 2)];
  if (tensors.length > heaviest.length) {
    const share = (bytes: number): string => `${((100 * bytes) / (info.bytes || 1)).toFixed(1)}%`;
    const lines = heaviest.map(({ path, bytes }) => [
      `  ${path}`,
      formatBytes(bytes),
      share(bytes),
    ]);
    sections.push(`${paint('bold', 'Heaviest')}\n${formatTable(lines)}`);
  }
  if (info.unreadable.length > 0) {
    const lines = info.unreadable.map(({ path, reason }) => oneLine(`  ${path}: ${reason}`));
    sections.push([paint('bold', 'Cannot be read'), ...lines].join('\n'));
  }
  if (statistics) {
    const nonFinite = tensors.filter(({ stats }) => stats && stats.nans + stats.infinities > 0);
    const [first] = nonFinite;
    sections.push(
      first
        ? paint(
            'red',
            `NaN or infinity in ${plural(nonFinite.length, 'tensor')}, first in ${first.path}`,
          )
        : paint('green', 'No NaN and no infinity.'),
    );
    const skipped = tensors.filter(({ stats }) => !stats).length;
    if (skipped > 0) sections.push(`Not measured, for their dtype: ${plural(skipped, 'tensor')}.`);
  }
  console.log(sections.join('\n\n'));
}

function summary(info: Omit<CheckpointInfo, 'tree'>): string {
  const elements = info.tensors.reduce((sum, { shape }) => sum + elementCount(shape), 0);
  const saved = info.committedAt ? `, saved ${formatTime(info.committedAt)}` : '';
  const metadata = show(info.metadata, {
    breakLength: Infinity,
    compact: true,
    maxArrayLength: 8, // GGUF has a whole vocabulary there.
    maxStringLength: 200,
  });
  return [
    `${paint('bold', oneLine(info.path))} (${info.format}${saved})`,
    `${plural(info.tensors.length, 'tensor')}, ${plural(elements, 'element')}, ${formatBytes(info.bytes)}; ${formatBytes(info.storedBytes)} stored`,
    ...(Object.keys(info.metadata).length > 0 ? [`metadata: ${oneLine(metadata)}`] : []),
  ].join('\n');
}
