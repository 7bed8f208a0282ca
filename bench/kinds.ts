import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { formatTable } from '../lib/base/text.js';
import {
  type DType,
  fromNumbers,
  restore,
  type SaveOptions,
  save,
  type Tensor,
  toNumbers,
} from '../lib/index.js';
import type { Scenario } from './contender.js';
import { copyAll, dropFromPageCache } from './machine.js';
import { checkRestoreInto } from './node-contenders.js';
import { showStep } from './progress.js';
import { percent } from './report.js';
import { medianFigures, processorTimed } from './rounds.js';
import { defaultSize, generate, type State, totalBytes } from './workloads.js';

const LEAF_COUNT = 8;

/** How to make a leaf's numbers from normal ones with a deviation of 1, and how it is saved. */
interface Kind {
  readonly dtype: DType;
  readonly value: (normal: number, index: number, normals: Float32Array) => number;
  /** The dtype that the numbers are rounded to first. */
  readonly precision?: DType;
  readonly options?: SaveOptions;
}

const weight = (normal: number): number => 0.02 * normal;

export const dataKinds: Record<string, Kind> = {
  float32: { dtype: 'float32', value: weight },
  bfloat16: { dtype: 'bfloat16', value: weight },
  float16: { dtype: 'float16', value: weight },
  float8: { dtype: 'float8_e4m3fn', value: (normal) => 60 * normal },
  int8: { dtype: 'int8', value: (normal) => 30 * normal },
  'bfloat16 as float32': { dtype: 'float32', value: weight, precision: 'bfloat16' },
  'half pruned': { dtype: 'float32', value: (x) => (Math.abs(x) < 0.675 ? 0 : weight(x)) },
  '90% pruned': { dtype: 'float32', value: (x) => (Math.abs(x) < 1.645 ? 0 : weight(x)) },
  'rows of zeros': { dtype: 'float32', value: (x, i, all) => (all[i >> 9] < 0 ? 0 : weight(x)) },
  'repeated rows': { dtype: 'float32', value: (_, i, all) => weight(all[i % 10_000]) },
  mask: { dtype: 'bool', value: (normal) => Number(normal > 0) },
  tokens: { dtype: 'int32', value: () => 50_000 ** Math.random() },
  'cast to bfloat16': { dtype: 'float32', value: weight, options: { cast: 'bfloat16' } },
  'cast to float8': { dtype: 'float32', value: weight, options: { cast: 'float8_e4m3fn' } },
};

function makeLeaf({ dtype, value, precision }: Kind, bytes: number): Tensor {
  const count = Math.ceil(bytes / fromNumbers([0], { dtype }).data.byteLength);
  const normals = generate([{ name: 'w', shape: [count], dtype: 'float32', deviation: 1 }]).w
    .data as Float32Array;
  const numbers = normals.map(value);
  const rounded = precision ? toNumbers(fromNumbers(numbers, { dtype: precision })) : numbers;
  return fromNumbers(rounded, { dtype, saturate: true });
}

export function makeLeaves(name: string, bytes: number): Tensor[] {
  showStep(`preparing ${name}`);
  return Array.from({ length: LEAF_COUNT }, () => makeLeaf(dataKinds[name], bytes / LEAF_COUNT));
}

const stateOf = (leaves: readonly Tensor[]): State => Object.fromEntries(leaves.entries());

/** The medians for one kind of data. Only `blockedMs` is wall time; the others are processor time. */
export async function timeKind(
  name: string,
  leaves: readonly Tensor[],
  { directory, runs }: { directory: string; runs: number },
): Promise<Record<'copyMs' | 'saveMs' | 'blockedMs' | 'restoreMs' | 'stored', number>> {
  const { options } = dataKinds[name];
  const path = join(directory, 'kind');
  const copies = new ArrayBuffer(totalBytes(leaves));
  let into: Tensor[] | undefined;
  let expected: readonly Tensor[] | undefined;
  const views = leaves.map(({ data }) => data);
  return medianFigures(name, runs, async () => {
    const [copyMs] = await processorTimed(() => copyAll(views, copies));
    const [saveMs, report] = await processorTimed(() => save(path, leaves, options));
    into ??= await restore<Tensor[]>(path);
    // A cast changes the bytes, so its original is a restore to new tensors.
    expected ??= options ? await restore<Tensor[]>(path) : leaves;
    const [restoreMs] = await checkRestoreInto(name, stateOf(expected), stateOf(into), async () => {
      await dropFromPageCache(path);
      return processorTimed(() => restore(path, { into }));
    });
    await rm(path, { recursive: true });
    const { blockedMs, storedBytes, bytes } = report;
    return { copyMs, saveMs, blockedMs, restoreMs, stored: storedBytes / bytes };
  });
}

/** The processor time of saves and restores for each kind of data, in copies of it on one thread. */
export const kinds: Scenario = async ({ size = defaultSize(2 ** 28), ...options }) => {
  const figures: Record<string, number> = {};
  const rows = [['', 'save', 'blocked', 'restore into', 'stored']];
  for (const name of Object.keys(dataKinds)) {
    const { copyMs, stored, ...times } = await timeKind(name, makeLeaves(name, size), options);
    const multiples = {
      save: times.saveMs / copyMs,
      blocked: times.blockedMs / copyMs,
      restore: times.restoreMs / copyMs,
    };
    for (const [key, figure] of Object.entries({ ...multiples, stored }))
      figures[`${name}: ${key}`] = figure;
    rows.push([name, ...Object.values(multiples).map((one) => one.toFixed(1)), percent(stored)]);
  }
  return {
    figures,
    summary: `processor time, and for "blocked" wall time, in memcpys on one thread\n${formatTable(rows)}`,
  };
};
