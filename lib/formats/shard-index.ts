import { CheckpointError } from '../base/error.js';
import { describe } from '../base/text.js';
import type { Catalog } from './catalog.js';
import { type Files, type FoundFile, fieldsOf } from './files.js';
import { malformed } from './json.js';
import { readerOf } from './readers.js';
import { findShards, readEach, sniffShard } from './shards.js';
import { type Parsed, Shared } from './stored-tree.js';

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
export async function readShardIndex(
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
  const parts = await readEach(shards, async (shard) => {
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
