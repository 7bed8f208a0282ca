// Lays out and writes safetensors files.

import { traced } from '../base/diagnostics.js';
import { itemSizeOf } from '../base/dtype.js';
import { CheckpointError } from '../base/error.js';
import { memoize } from '../base/group.js';
import {
  aBoolean,
  aFunction,
  anInteger,
  aSignal,
  checkOptions,
  isRecord,
  oneOf,
  type Rule,
} from '../base/options.js';
import type { Shape } from '../base/shape.js';
import { describe, printable } from '../base/text.js';
import { ROOT_NAME } from '../checkpoint/flat-names.js';
import { abortedError, type Watch } from '../engine/operation.js';
import type { PlannedFile, Readers } from '../engine/records.js';
import { packedSizeOf, safetensorsDtypes } from '../format/array-type.js';
import { Budget } from '../format/budget.js';
import { decodeCountedJson } from '../format/files.js';
import { orbaxString } from '../format/orbax-layout.js';
import { MAX_HEADER_BYTES, TENSOR_COST } from '../parsers/safetensors.js';
import { type Location, resolveLocation } from '../storage/location.js';
import { Loans } from '../tree/adapters.js';
import { flatten } from '../tree/flatten.js';
import { checkNoProperties } from '../tree/properties.js';
import {
  formatPath,
  hole,
  type IndexedLeaf,
  type LeafType,
  type Primitive,
  type Tree,
  VALUE,
} from '../tree/table.js';
import { checkDestination } from './destination.js';
import { type Fill, fillFromTree } from './fill.js';
import { writeOutput } from './output.js';
import { Snapshot } from './snapshot.js';
import { fillSpans, type Span, spansOf } from './spans.js';

/** The limit on the number of shards, each of which is open until the commit. */
const MAX_SHARDS = 10_000;

interface Named {
  readonly name: string;
  readonly leaf: IndexedLeaf;
  /** The tensor's size in the file. */
  readonly size: number;
}

interface SafetensorsLayout {
  readonly files: readonly PlannedFile[];
  /** What goes into each part of the files. A shared tensor comes once for each of its paths. */
  readonly spans: readonly Span[];
  readonly tensorCount: number;
  readonly bytes: number;
}

/** The format's notes are all text. */
function toText(value: unknown): string {
  if (value instanceof Date) return orbaxString(value);
  // A lone surrogate, which may stand for a byte of another encoding, has no UTF-8.
  if (typeof value !== 'object' || value === null)
    return String(value).replace(/\p{Cs}/gu, printable);
  return JSON.stringify(value, (_, item) => {
    if (item instanceof Map || item instanceof Set) return [...item];
    return typeof item === 'bigint' ? String(item) : item;
  });
}

function problemWith(leaf: LeafType): string | undefined {
  if (leaf.unreadable) return `cannot be read: ${leaf.unreadable.reason}`;
  const advice = 'cast it, or leave it out';
  if (!safetensorsDtypes.has(leaf.dtype))
    return `is ${leaf.dtype}, which safetensors lacks; ${advice}`;
  if (Number.isInteger(packedSizeOf(leaf))) return undefined;
  return `is ${leaf.dtype}, which safetensors packs, and does not fill whole bytes; ${advice}`;
}

/** An Owner has a name in the file: a leaf, by its keys, or something else, in words. */
type Owner = readonly Primitive[] | string;

/** Names each leaf by its keys, joined with dots. Those that are no tensors become notes. */
function nameLeaves(
  tree: Tree,
  metadata: object,
  context: string,
): { tensors: Named[]; notes: Map<string, string> } {
  const tensors: Named[] = [];
  const notes = new Map(
    Object.entries(metadata).map(([key, value]) => [key.toWellFormed(), toText(value)]),
  );
  const tensorOwners = new Map<string, Owner>([['__metadata__', "the format's own entry"]]);
  const noteOwners = new Map<string, Owner>(
    [...notes.keys()].map((key) => [key, 'an entry of the metadata']),
  );
  const traitsOf = memoize((type: LeafType) => ({
    problem: problemWith(type),
    size: packedSizeOf(type),
  }));
  tree.forEachPath((row, keys) => {
    const isTensor = tree.types[row].tag === 'array';
    if (!isTensor && (tree.types[row] !== VALUE || tree.valueAt(row) === hole)) return;
    const name = keys.length === 0 ? ROOT_NAME : keys.map(String).join('.').toWellFormed();
    if (!isTensor && notes.get(name) === toText(tree.valueAt(row))) return;
    const owners = isTensor ? tensorOwners : noteOwners;
    const owner = owners.get(name);
    if (owner) {
      throw new CheckpointError(
        'INVALID_ARGUMENT',
        `${context}: ${formatPath(keys)} and ${typeof owner === 'string' ? owner : formatPath(owner)} would both be called ${describe(name)}; rename one, or leave it out`,
      );
    }
    owners.set(name, [...keys]);
    if (!isTensor) return void notes.set(name, toText(tree.valueAt(row)));
    const { problem, size } = traitsOf(tree.leafAt(row));
    if (problem)
      throw new CheckpointError('UNSUPPORTED', `${context}: ${formatPath(keys)} ${problem}`);
    tensors.push({ name, leaf: tree.indexedLeafAt(row), size });
  });
  return { tensors, notes };
}

/**
 * Divides the tensors into shards, in the tree's order. One that is too large has a shard to
 * itself.
 */
function dealIntoShards(tensors: readonly Named[], maxBytes: number): Named[][] {
  const shards: Named[][] = [[]];
  let bytes = 0;
  for (const tensor of tensors) {
    bytes += tensor.size;
    if (bytes > maxBytes && shards[shards.length - 1].length > 0) {
      shards.push([]);
      bytes = tensor.size;
    }
    shards[shards.length - 1].push(tensor);
  }
  return shards;
}

/** A header with fewer tensors is far within the budget of our own reader. */
const MANY_TENSORS = 100_000;

function checkCanBeRead(header: Buffer, context: string): void {
  try {
    decodeCountedJson('the header', header.subarray(8), new Budget(), TENSOR_COST);
  } catch (cause) {
    const message = `${context}: it has too many tensors for one file to be read back; write shards`;
    throw new CheckpointError('LIMIT', message, { cause });
  }
}

/** The header keeps the tree's order. The data has the widest elements first, which aligns them all. */
function layOutFile(
  tensors: readonly Named[],
  notes: ReadonlyMap<string, string>,
  context: string,
): { header: Buffer; leaves: IndexedLeaf[] } {
  const stored = tensors.toSorted((a, b) => itemSizeOf(b.leaf.dtype) - itemSizeOf(a.leaf.dtype));
  const starts = new Map<Named, number>();
  let end = 0;
  for (const tensor of stored) {
    starts.set(tensor, end);
    end += tensor.size;
  }
  const shapeText = memoize((shape: Shape) => JSON.stringify(shape));
  const fields = tensors.map((tensor) => {
    const { name, leaf, size } = tensor;
    const start = starts.get(tensor) as number;
    const type = `"dtype":"${safetensorsDtypes.get(leaf.dtype)}","shape":${shapeText(leaf.shape)}`;
    return `${JSON.stringify(name)}:{${type},"data_offsets":[${start},${start + size}]}`;
  });
  if (notes.size > 0) fields.unshift(`"__metadata__":${JSON.stringify(Object.fromEntries(notes))}`);
  const textBytes = fields.reduce((sum, field) => sum + Buffer.byteLength(field) + 1, 2);
  const length = 8 * Math.ceil(textBytes / 8);
  if (length > MAX_HEADER_BYTES) {
    throw new CheckpointError(
      'LIMIT',
      `${context}: the header would have ${length} bytes, and the limit is ${MAX_HEADER_BYTES}; write shards, or leave long texts out`,
    );
  }
  const header = Buffer.alloc(8 + length, ' ');
  header.writeBigUInt64LE(BigInt(length));
  header.write(`{${fields.join(',')}}`, 8);
  if (tensors.length > MANY_TENSORS) checkCanBeRead(header, context);
  return { header, leaves: stored.map(({ leaf }) => leaf) };
}

/**
 * Plans the files: one, or with `maxShardBytes` shards and an index, named as Hugging Face's
 * libraries name them.
 */
function layOutSafetensors(
  tree: Tree,
  metadata: object,
  maxShardBytes: number | undefined,
  stem: string,
  context: string,
): SafetensorsLayout {
  const { tensors, notes } = nameLeaves(tree, metadata, context);
  if (tensors.length === 0)
    throw new CheckpointError('INVALID_ARGUMENT', `${context}: the tree holds no tensors`);
  const shards = dealIntoShards(tensors, maxShardBytes ?? Number.POSITIVE_INFINITY);
  if (shards.length > MAX_SHARDS) {
    throw new CheckpointError(
      'LIMIT',
      `${context}: that makes ${shards.length} shards, and the limit is ${MAX_SHARDS}; raise maxShardBytes`,
    );
  }
  const pad = (number: number): string => String(number).padStart(5, '0');
  const names = shards.map((_, i) => `${stem}-${pad(i + 1)}-of-${pad(shards.length)}.safetensors`);
  const laidOut = shards.map((shard) => layOutFile(shard, notes, context));
  const spans = spansOf(laidOut.map(({ leaves }) => leaves));
  const files = laidOut.map(
    ({ header }, i): PlannedFile => ({
      name: names[i],
      header,
      sizes: spans[i].map(({ size }) => size),
    }),
  );
  const bytes = tensors.reduce((sum, { size }) => sum + size, 0);
  if (maxShardBytes !== undefined) {
    const places = shards.flatMap((shard, i) => shard.map(({ name }) => [name, names[i]]));
    const index = { metadata: { total_size: bytes }, weight_map: Object.fromEntries(places) };
    const header = Buffer.from(`${JSON.stringify(index, null, 2)}\n`);
    files.push({ name: `${stem}.safetensors.index.json`, header, sizes: [] });
  }
  return { files, spans: spans.flat(), tensorCount: tensors.length, bytes };
}

/** A ConvertReport describes what a conversion or an export has written. */
export interface ConvertReport {
  /** The destination's absolute path. */
  readonly path: string;
  /** The format that was written. */
  readonly format: 'tensorkeep' | 'safetensors';
  /** How many tensors were written. */
  readonly tensorCount: number;
  /** The size of the tensors in memory. */
  readonly bytes: number;
  /** The size of the files. */
  readonly storedBytes: number;
  /** What became of each file, if the source is a model's folder. A whole directory ends in a slash. */
  readonly files?: Readonly<Record<'converted' | 'copied' | 'left', readonly string[]>>;
}

const bytesOf = (spans: readonly Span[]): number =>
  spans.reduce((sum, { leaves }) => leaves.reduce((sum, { bytes }) => sum + bytes, sum), 0);

interface WriteOptions extends Watch {
  readonly metadata: object;
  readonly overwrite?: boolean;
  readonly maxShardBytes?: number;
  /** Files to put beside the weights, which then go into a directory even without shards. */
  readonly companions?: readonly PlannedFile[];
  /** The name of the weights in a directory, without `.safetensors`. */
  readonly stem?: string;
  /** The folder whose modes the files of the same names keep. */
  readonly original?: string;
  /** The last check of the source. If it throws, nothing is published. */
  readonly check?: () => Promise<void>;
  /** The readers of a conversion's source. */
  readonly readers?: Readers;
}

/** Lets `fill` put the tensors into the files. */
export async function writeSafetensors(
  path: string,
  tree: Tree,
  {
    metadata,
    overwrite = false,
    maxShardBytes,
    companions,
    stem = 'model',
    original,
    readers,
    check,
    signal,
    onProgress,
  }: WriteOptions,
  fill: Fill,
): Promise<ConvertReport> {
  const context = `Cannot export to ${path}`;
  const {
    files: weights,
    spans,
    tensorCount,
    bytes,
  } = layOutSafetensors(tree, metadata, maxShardBytes, stem, context);
  const totalBytes = bytesOf(spans);
  const isSharded = maxShardBytes !== undefined;
  const isDirectory = isSharded || companions !== undefined;
  const files = [
    ...(isSharded ? weights : [{ ...weights[0], name: `${stem}.safetensors` }]),
    ...(companions ?? []),
  ];
  let [filledSpans, filledBytes] = [0, 0];
  const output = { path, overwrite, isDirectory, files, readers, original, check };
  await writeOutput(output, async (parts) => {
    const group = spans.slice(filledSpans, filledSpans + parts.length);
    const report: Watch['onProgress'] = (progress) =>
      onProgress?.({ bytes: filledBytes + progress.bytes, totalBytes });
    await fillSpans(group, parts, fill, { signal, onProgress: onProgress && report }, context);
    if (signal?.aborted) throw abortedError(context, signal);
    filledSpans += group.length;
    filledBytes += bytesOf(group);
  });
  const storedBytes = files.reduce((sum, { header }) => sum + header.length, bytes);
  return { path, format: 'safetensors', tensorCount, bytes, storedBytes };
}

/** These are the options of {@link exportSafetensors}. */
export interface ExportOptions extends Watch {
  /**
   * Replaces an earlier result of the same kind, atomically. Any other file is never replaced, nor
   * is a directory that holds one.
   */
  readonly overwrite?: boolean;
  /**
   * Writes a directory of up to 10,000 shards, `model-00001-of-00003.safetensors` and so on, with
   * `model.safetensors.index.json`. Each holds at most this many bytes of tensors, and a larger
   * tensor gets a shard to itself.
   */
  readonly maxShardBytes?: number;
  /**
   * Strings for the file's metadata. Some loaders want `{ format: 'pt' }`. `convert` adds them to
   * the source's own.
   */
  readonly metadata?: Readonly<Record<string, string>>;
  /** `'copy'` (the default) copies the tensors before the call returns. With `'borrow'`, leave them alone until it resolves. */
  readonly snapshot?: 'copy' | 'borrow';
}

export const exportRules: Record<keyof Omit<ExportOptions, 'snapshot'>, Rule> = {
  overwrite: aBoolean,
  maxShardBytes: anInteger(1),
  metadata: [
    'an object of strings',
    (value) => isRecord(value) && Object.values(value).every((text) => typeof text === 'string'),
  ],
  signal: aSignal,
  onProgress: aFunction,
};

/**
 * [Writes](docs/other-formats.md#writing) a tree from memory or from devices as safetensors, with
 * its keys joined by dots. The tensors may change as soon as the call returns; lazy tensors are
 * read later, one at a time. It resolves once the result is durable, and until then the destination
 * is unchanged.
 *
 * @throws `INVALID_ARGUMENT` Two leaves would get one name, or the destination's name promises
 *   another format.
 * @throws `ALREADY_EXISTS` The destination is taken, and `overwrite` is not set or cannot replace
 *   it.
 * @throws `UNSUPPORTED` Safetensors lacks a tensor's dtype.
 * @throws `IO` The storage has failed.
 * @example
 * const params = { dense: { bias: new Float32Array(4) } };
 * await exportSafetensors('model.safetensors', params, { metadata: { format: 'pt' } });
 * (await inspect('model.safetensors')).tensors.length; // => 1
 */
export function exportSafetensors(
  location: Location,
  tree: unknown,
  options: ExportOptions = {},
): Promise<ConvertReport> {
  return traced(async () => {
    const path = resolveLocation(location);
    checkOptions('exportSafetensors()', options, {
      ...exportRules,
      snapshot: oneOf('copy', 'borrow'),
    });
    checkDestination(path, 'safetensors', options.maxShardBytes);
    const loans = new Loans(false);
    try {
      const flat = flatten(tree, 'Cannot export the tree', { sharing: true, loans, lazy: true });
      checkNoProperties(flat, 'Cannot export the tree');
      using snapshot = new Snapshot(`Cannot export to ${path}`);
      // Its comparison of replicas comes before the snapshot in the devices' order.
      const fill = fillFromTree(flat, flat.tree, snapshot);
      if (options.snapshot !== 'borrow') snapshot.take(flat, path);
      const { metadata = {} } = options;
      return await writeSafetensors(path, flat.tree, { ...options, metadata }, fill);
    } finally {
      loans.end();
    }
  });
}
