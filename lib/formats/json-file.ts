import { CheckpointError } from '../base/error.js';
import type { Catalog } from './catalog.js';
import { type Files, type FoundFile, fieldsOf, readJson } from './files.js';
import { readShardIndex } from './shard-index.js';
import { relativeName } from './shards.js';
import type { Parsed } from './stored-tree.js';
import { optimizerNotesOf, readTfjs } from './tfjs/tfjs.js';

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
export async function readJsonFile(
  files: Files,
  file: FoundFile,
  catalog: Catalog,
): Promise<Parsed> {
  const json = await readJson(files, file);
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
