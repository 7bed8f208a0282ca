import { formatTable } from '../lib/base/text.js';
import { columns } from './report.js';
import { scenarios } from './scenarios.js';
import { workloads } from './workloads.js';

const contenders = {
  'tensorkeep, copy': 'the defaults, but idleTimeoutMs is an hour',
  'tensorkeep, borrow': "save() with snapshot: 'borrow'",
  'memcpy, raw I/O': 'a copy on one thread; direct I/O of the stored size',
  'tensorkeep, 4 devices': 'adam on a mesh of CPU devices; restores reshard it',
  'the original': 'your checkpoint, restored where it lies',
  'v8.serialize': 'one buffer, written to one file',
  'safetensors in JS': 'a plain writer and reader on node:fs',
  'orbax, flax, ...': "Python's, with --peers; a name alone means the defaults",
};

function section(title: string, rows: Record<string, string | { description: string }>): string {
  const cells = Object.entries(rows).map(([name, row]) => [
    `  ${name}`,
    typeof row === 'string' ? row : row.description,
  ]);
  return `\n${title}:\n${formatTable(cells, 2)}`;
}

/** The part of `--help` that explains the cases, and how to read a workload's table. */
export const explanations = [
  section('Workloads, each saved and restored by all contenders in turns', {
    ...workloads,
    '<checkpoint>': 'the tensors of your own checkpoint or model, which is only read',
  }),
  section('Other cases, each with a report of its own', scenarios),
  section("Rows of a workload's table", contenders),
  section('Columns, in which less is better', columns),
].join('\n');
