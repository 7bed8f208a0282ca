import { itemSizeOf } from '../../base/dtype.js';
import { CheckpointError } from '../../base/error.js';
import { describe } from '../../base/text.js';
import type { PlannedFile } from '../../engine/output-binding.js';
import { ROOT_NAME } from '../../tree/flat-names.js';
import { type ArrayNode, formatPath, hole, type Tree } from '../../tree/node.js';
import { walkEveryPath } from '../../tree/paths.js';
import { packedSizeOf } from '../array-type.js';
import { safetensorsDtypes } from '../dtypes.js';
import { MAX_HEADER_BYTES } from './reader.js';

/** Each shard is open until the commit. */
const MAX_SHARDS = 10_000;

interface Named {
  readonly name: string;
  readonly node: ArrayNode;
}

export interface SafetensorsLayout {
  readonly files: readonly PlannedFile[];
  /** What goes into each part of the files. A shared tensor comes once for each of its paths. */
  readonly nodes: readonly ArrayNode[];
  readonly bytes: number;
}

/** The format's notes are all text. */
function toText(value: unknown): string {
  if (value instanceof Date) return value.toJSON() ?? 'Invalid Date';
  if (typeof value !== 'object' || value === null) return String(value).toWellFormed();
  return JSON.stringify(value, (_, item) => {
    if (item instanceof Map || item instanceof Set) return [...item];
    return typeof item === 'bigint' ? String(item) : item;
  });
}

function problemWith(node: ArrayNode): string | undefined {
  if (node.unreadable) return `cannot be read: ${node.unreadable.reason}`;
  const advice = 'cast it, or leave it out';
  if (!safetensorsDtypes.has(node.dtype))
    return `is ${node.dtype}, which safetensors lacks; ${advice}`;
  if (Number.isInteger(packedSizeOf(node))) return undefined;
  return `is ${node.dtype}, which safetensors packs, and does not fill whole bytes; ${advice}`;
}

/** Names each leaf by its keys, joined with dots. Those that are no tensors become notes. */
function nameLeaves(
  { root, values }: Tree,
  metadata: object,
  context: string,
): { tensors: Named[]; notes: Map<string, string> } {
  const tensors: Named[] = [];
  const notes = new Map(
    Object.entries(metadata).map(([key, value]) => [key.toWellFormed(), toText(value)]),
  );
  const tensorOwners = new Map([['__metadata__', "the format's own entry"]]);
  const noteOwners = new Map([...notes.keys()].map((key) => [key, 'an entry of the metadata']));
  walkEveryPath(root, (node, keys) => {
    if (node.type !== 'array' && (node.type !== 'value' || values[node.index] === hole)) return;
    const name = keys.length === 0 ? ROOT_NAME : keys.map(String).join('.').toWellFormed();
    const path = formatPath(keys);
    if (node.type === 'value' && notes.get(name) === toText(values[node.index])) return;
    const owners = node.type === 'array' ? tensorOwners : noteOwners;
    if (owners.has(name)) {
      throw new CheckpointError(
        'INVALID_ARGUMENT',
        `${context}: ${path} and ${owners.get(name)} would both be called ${describe(name)}; rename one, or leave it out`,
      );
    }
    owners.set(name, path);
    if (node.type === 'value') notes.set(name, toText(values[node.index]));
    else {
      const problem = problemWith(node);
      if (problem) throw new CheckpointError('UNSUPPORTED', `${context}: ${path} ${problem}`);
      tensors.push({ name, node });
    }
  });
  return { tensors, notes };
}

/** In the tree's order. A tensor that is too large has a shard to itself. */
function dealIntoShards(tensors: readonly Named[], maxBytes: number): Named[][] {
  const shards: Named[][] = [[]];
  let bytes = 0;
  for (const tensor of tensors) {
    bytes += packedSizeOf(tensor.node);
    if (bytes > maxBytes && shards[shards.length - 1].length > 0) {
      shards.push([]);
      bytes = packedSizeOf(tensor.node);
    }
    shards[shards.length - 1].push(tensor);
  }
  return shards;
}

/** The header keeps the tree's order. The data has the widest elements first, which aligns them all. */
function layOutFile(
  tensors: readonly Named[],
  notes: ReadonlyMap<string, string>,
  context: string,
): { header: Buffer; nodes: ArrayNode[] } {
  const stored = tensors.toSorted((a, b) => itemSizeOf(b.node.dtype) - itemSizeOf(a.node.dtype));
  const ranges = new Map<Named, number[]>();
  let end = 0;
  for (const tensor of stored) {
    const start = end;
    end += packedSizeOf(tensor.node);
    ranges.set(tensor, [start, end]);
  }
  const entries = tensors.map((tensor): [string, unknown] => {
    const { dtype, shape } = tensor.node;
    return [
      tensor.name,
      { dtype: safetensorsDtypes.get(dtype), shape, data_offsets: ranges.get(tensor) },
    ];
  });
  if (notes.size > 0) entries.unshift(['__metadata__', Object.fromEntries(notes)]);
  const fields = entries.map(([name, value]) => `${JSON.stringify(name)}:${JSON.stringify(value)}`);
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
  return { header, nodes: stored.map(({ node }) => node) };
}

/** One file; or with `maxShardBytes`, shards and an index, named as Hugging Face's libraries name them. */
export function layOutSafetensors(
  tree: Tree,
  metadata: object,
  maxShardBytes: number | undefined,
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
  const names = shards.map((_, i) => `model-${pad(i + 1)}-of-${pad(shards.length)}.safetensors`);
  const laidOut = shards.map((shard) => layOutFile(shard, notes, context));
  const files = laidOut.map(
    ({ header, nodes }, i): PlannedFile => ({
      name: names[i],
      header,
      sizes: nodes.map(packedSizeOf),
    }),
  );
  const bytes = tensors.reduce((sum, { node }) => sum + packedSizeOf(node), 0);
  if (maxShardBytes !== undefined) {
    const places = shards.flatMap((shard, i) => shard.map(({ name }) => [name, names[i]]));
    const index = { metadata: { total_size: bytes }, weight_map: Object.fromEntries(places) };
    const header = Buffer.from(`${JSON.stringify(index, null, 2)}\n`);
    files.push({ name: 'model.safetensors.index.json', header, sizes: [] });
  }
  return { files, nodes: laidOut.flatMap(({ nodes }) => nodes), bytes };
}
