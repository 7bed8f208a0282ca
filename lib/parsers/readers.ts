// The reader for each kind of file, and the JSON files that lead to other files.

import { CheckpointError } from '../base/error.js';
import { lazily } from '../base/plugin.js';
import { describe } from '../base/text.js';
import type { Catalog } from '../format/catalog.js';
import { type Files, type FoundFile, fieldsOf, readJson } from '../format/files.js';
import { malformed } from '../format/json.js';
import type { ReadableContent } from '../format/sniff.js';
import { type Parsed, Shared } from '../format/stored-tree.js';
import { LEFTOVERS } from '../tree/table.js';
import { readWholeSafetensors } from './dcp/detect.js';
import { findShards, readShards, relativeName, sniffShard } from './shards.js';
import { optimizerNotesOf, readTfjs } from './tfjs.js';

/** Flax's shards are nested, and their index joins the keys with slashes. */
function* leavesOf(
  tree: Map<string, unknown>,
  above: readonly string[],
): Generator<[string[], unknown]> {
  for (const [key, child] of tree) {
    if (child instanceof Map && child.size > 0) yield* leavesOf(child, [...above, key]);
    else yield [[...above, key], child];
  }
}

function entriesOf(shard: FoundFile, { format, tree }: Parsed): Iterable<[string[], unknown]> {
  const root = tree instanceof Shared ? tree.item : tree;
  if (!(root instanceof Map))
    throw malformed(shard.name, 'it is a shard, but has no tensors by name');
  return format === 'flax' ? leavesOf(root, []) : Array.from(root, ([key, leaf]) => [[key], leaf]);
}

/** Hugging Face's index of a sharded model, whose `weight_map` says in which file each tensor lies. */
async function readShardIndex(
  files: Files,
  index: FoundFile,
  catalog: Catalog,
  weightMap: unknown,
): Promise<Parsed> {
  const shardOf = new Map(Object.entries(fieldsOf(weightMap)));
  // Keras gives a list of files for each layer.
  const names = [...new Set([...shardOf.values()].flat())];
  if (names.length === 0 || !names.every((name) => typeof name === 'string'))
    throw malformed(index.name, 'its weight_map names no files');
  const shards = await findShards(files, index, names);
  const parts = await readShards(shards, async (shard) => {
    const content = await sniffShard(files, index, shard, [
      'safetensors',
      'pytorch',
      'pickle',
      'msgpack',
      'zip',
    ]);
    return (await readerOf(content))(files, shard, catalog);
  });

  if ([...shardOf.values()].some(Array.isArray)) {
    throw new CheckpointError(
      'UNSUPPORTED',
      `${index.name}: it lists several files for one weight, which is not read; open each of them on its own`,
    );
  }

  const leaves = new Map<string, [string[], unknown] | undefined>(
    [...shardOf.keys()].map((name) => [name, undefined]),
  );
  for (const [i, part] of parts.entries()) {
    for (const entry of entriesOf(shards[i], part)) {
      // Each of PyTorch's shards may have its own tensors that no name leads to.
      if (entry[0][0] === LEFTOVERS && !shardOf.has(LEFTOVERS)) entry[0].push(names[i]);
      const name = entry[0].join('/');
      // A tensor that the index does not know is kept, as Hugging Face's loader keeps it.
      if (shardOf.has(name) ? shardOf.get(name) === names[i] : !leaves.has(name))
        leaves.set(name, entry);
    }
  }
  const tree = new Map<string, unknown>();
  for (const [name, entry] of leaves) {
    if (entry === undefined)
      throw malformed(
        index.name,
        `it puts ${describe(name)} in ${shardOf.get(name)}, which lacks it`,
      );
    const [keys, leaf] = entry;
    let level = tree;
    for (const key of keys.slice(0, -1)) {
      if (!level.has(key)) level.set(key, new Map());
      level = level.get(key) as Map<string, unknown>;
      if (!(level instanceof Map))
        throw malformed(index.name, `${describe(name)} lies within a tensor`);
    }
    level.set(keys[keys.length - 1], leaf);
  }
  return {
    format: parts[0].format,
    tree,
    metadata: Object.fromEntries(
      parts.flatMap(({ metadata }) => Object.entries(fieldsOf(metadata))),
    ),
    dataArrays: parts.flatMap(({ dataArrays = [] }) => dataArrays),
    hasChecksums: parts.every(({ hasChecksums }) => hasChecksums),
  };
}

/** A manifest of TensorFlow.js is part of a `model.json`, or a file of its own. */
function manifestOf(json: unknown): unknown[] | undefined {
  const groups =
    Array.isArray(json) && 'paths' in fieldsOf(json[0]) ? json : fieldsOf(json).weightsManifest;
  return Array.isArray(groups) ? groups : undefined;
}

/** Why JSON that lists no weights is refused. */
function refusalOf({ name }: FoundFile, json: unknown): CheckpointError {
  const fields = fieldsOf(json);
  const refuse = (code: 'NOT_FOUND' | 'UNSUPPORTED' | 'CORRUPT', why: string) =>
    new CheckpointError(code, `${name}: ${why}`);
  const components = Object.keys(fields).filter((key) => {
    const value = fields[key];
    return (
      Array.isArray(value) &&
      typeof value[1] === 'string' &&
      !/Tokenizer|Scheduler|Processor|Extractor/.test(value[1])
    );
  });
  if ('_class_name' in fields && components.length > 0)
    return refuse(
      'NOT_FOUND',
      `it is the index of a pipeline of several models; give the directory of one: ${components.slice(0, 20).join(', ')}`,
    );
  if ('modelTopology' in fields)
    return refuse(
      'NOT_FOUND',
      'it is the topology of a TensorFlow.js model, with no weightsManifest',
    );
  if (Array.isArray(fields.records))
    return refuse(
      'UNSUPPORTED',
      "it is the index of MLC's tensor cache, which is not read; use the model that it was compiled from",
    );
  if (/\.index(\.\w+)?\.json$/.test(name))
    return refuse('CORRUPT', 'it is named as an index, but has no weight_map');
  return refuse(
    'UNSUPPORTED',
    'it is JSON that lists no weights, and so in none of the formats that are read; give the weights file, or its directory',
  );
}

/** A JSON file that says where the weights are. */
async function readJsonFile(files: Files, file: FoundFile, catalog: Catalog): Promise<Parsed> {
  const json = await readJson(files, file, catalog.budget, 4);
  catalog.countFile(file);
  const { weightsManifest: _, ...notes } = fieldsOf(json);
  const manifest = manifestOf(json);
  if (manifest) {
    const tree = await readTfjs(files, file, catalog, manifest);
    return { format: 'tfjs', tree, metadata: { ...notes, ...optimizerNotesOf(manifest) } };
  }
  if ('weight_map' in notes) return readShardIndex(files, file, catalog, notes.weight_map);
  throw refusalOf(file, json);
}

/** The files that such a JSON file lists. */
export async function listedBy(files: Files, file: FoundFile): Promise<string[]> {
  const json = await readJson(files, file);
  const names =
    manifestOf(json)?.flatMap((group) => fieldsOf(group).paths) ??
    Object.values(fieldsOf(fieldsOf(json).weight_map)).flat();
  return [...new Set(names)].flatMap((name) =>
    typeof name === 'string' ? relativeName(file, name) : [],
  );
}

export type Reader = (files: Files, file: FoundFile, catalog: Catalog) => Promise<Parsed>;

const pytorch = lazily(async () => (await import('./pytorch/pytorch.js')).readPytorch);
const json = async (): Promise<Reader> => readJsonFile;

const readers: Record<ReadableContent, () => Promise<Reader>> = {
  safetensors: async () => readWholeSafetensors,
  pytorch,
  pickle: pytorch,
  gguf: lazily(async () => (await import('./gguf.js')).readGguf),
  onnx: lazily(async () => (await import('./onnx.js')).readOnnx),
  index: json,
  tfjs: json,
  npy: lazily(async () => (await import('./sequence.js')).readSequence),
  zip: lazily(async () => (await import('./npz.js')).readNpz),
  msgpack: lazily(async () => (await import('./flax.js')).readFlax),
};

export const readerOf = (content: ReadableContent): Promise<Reader> => readers[content]();
