import { formatBytes, formatTable, printable } from '../lib/base/text.js';
import { plural } from '../lib/cli/terminal.js';
import type { Sample } from './contender.js';
import type { ContenderResult } from './run.js';

export interface WorkloadResult {
  readonly workload: string;
  readonly bytes: number;
  readonly leaves: number;
  readonly contenders: readonly ContenderResult[];
}

export function milliseconds(ms: number | undefined): string {
  return ms === undefined ? '' : `${ms.toFixed(ms < 100 ? 1 : 0)} ms`;
}

export function ratio(a: number | undefined, b: number | undefined, digits = 2): string {
  return `${((a ?? Number.NaN) / (b ?? Number.NaN)).toFixed(digits)}x`;
}

export const percent = (share: number): string => `${(100 * share).toFixed(1)}%`;

interface Column {
  /** The column's explanation in `--help`. */
  readonly description: string;
  cell(result: ContenderResult, bytes: number): string;
}

export const columns: Record<string, Column> = {
  processor: {
    description: 'processor time of a save on all threads, until it is durable',
    cell: ({ median }) => milliseconds(median.processorMs),
  },
  blocked: {
    description: 'time until the call of a save returns, and your loop goes on',
    cell: ({ median }) => milliseconds(median.blockedMs),
  },
  '1st save': {
    description: 'blocked time of the first save, which has to get its memory',
    cell: ({ first }) => milliseconds(first.blockedMs),
  },
  reserved: {
    description: 'blocked time right after configure({ reserveBytes }), with warm code',
    cell: ({ median }) => milliseconds(median.reservedMs),
  },
  durable: {
    description: 'time from the call until the checkpoint is synced to the disk',
    cell: ({ median }) => milliseconds(median.durableMs),
  },
  restore: {
    description: 'time to read all into new tensors, from a cold page cache',
    cell: ({ median }) => milliseconds(median.restoreMs),
  },
  into: {
    description: 'time to read all into tensors that exist, also cold',
    cell: ({ median }) => milliseconds(median.restoreIntoMs),
  },
  stored: {
    description: "size on the disk, as a share of the tensors' size in memory",
    cell: ({ median: { storedBytes } }, bytes) =>
      storedBytes === undefined ? '' : percent(storedBytes / bytes),
  },
  memory: {
    description: 'rise of resident memory during the first save (Linux only)',
    cell: ({ first: { extraMemoryBytes } }) =>
      extraMemoryBytes === undefined ? '' : formatBytes(extraMemoryBytes),
  },
};

/** The compared columns are those that every rival has. Each is a panel of the chart. */
export const comparedColumns = [
  { column: 'processor', key: 'processorMs', title: 'Processor time of a save' },
  { column: 'blocked', key: 'blockedMs', title: 'Blocked' },
  { column: 'durable', key: 'durableMs', title: 'Durable' },
  { column: 'restore', key: 'restoreMs', title: 'Cold restore' },
] as const;

export const titleOf = ({ workload, bytes, leaves }: WorkloadResult): string =>
  `${printable(workload)}: ${formatBytes(bytes)} in ${plural(leaves, 'tensor')}`;

/** The contenders that save without tensorkeep. */
export const rivalsOf = ({ contenders }: WorkloadResult): ContenderResult[] =>
  contenders
    .slice(3)
    .filter(({ name, median }) => !name.startsWith('tensorkeep') && median.durableMs !== undefined);

const rowsOf = ({ contenders, bytes }: WorkloadResult): string[][] =>
  contenders.map((result) => [
    result.name,
    ...Object.values(columns).map(({ cell }) => cell(result, bytes)),
  ]);

/** Compares a default save and restore with the machine's limits, and with the best rival in each column. */
function comparisonsOf(result: WorkloadResult): string[] {
  const [ours, , limit] = result.contenders.map(({ median }) => median);
  const rivals = rivalsOf(result);
  const list = (compare: (key: keyof Sample) => string): string =>
    comparedColumns.map(({ column, key }) => `${column} ${compare(key)}`).join(', ');
  const againstBest = (key: keyof Sample): string => {
    const [best] = rivals.toSorted((a, b) => Number(a.median[key]) - Number(b.median[key]));
    return `${ratio(best.median[key], ours[key])} (${best.name})`;
  };
  return [
    `Against memcpy and raw I/O, tensorkeep takes: ${list((key) => ratio(ours[key], limit[key]))}.`,
    ...(rivals.length > 0
      ? [`Against tensorkeep, the best of the others takes: ${list(againstBest)}.`]
      : []),
  ];
}

export function formatWorkload(result: WorkloadResult): string {
  const table = formatTable([['', ...Object.keys(columns)], ...rowsOf(result)]);
  return [titleOf(result), table, ...comparisonsOf(result)].join('\n');
}

/** One Markdown table for all workloads, with their comparisons as a list below it. */
export function formatMarkdown(results: readonly WorkloadResult[]): string {
  const escaped = (text: string): string => printable(text).replace(/[\\|*_`<[]/g, '\\$&');
  const names = Object.keys(columns);
  const rows = [
    ['', ...names],
    ['---', ...names.map(() => '---:')],
    ...results.flatMap((result) => [
      [`**${escaped(titleOf(result))}**`, ...names.map(() => '')],
      ...rowsOf(result),
    ]),
  ];
  return [
    ...rows.map((cells) => `| ${cells.join(' | ')} |`),
    '',
    ...results.map(
      (result) => `- **${escaped(result.workload)}:** ${comparisonsOf(result).join(' ')}`,
    ),
  ].join('\n');
}
