import { CheckpointError } from '../../base/error.js';
import { formatSpec, isShape } from '../../base/shape.js';
import { describe } from '../../base/text.js';
import { packedLayout, packedSizeOf } from '../array-type.js';
import type { Catalog } from '../catalog.js';
import { safetensorsDtypes, unknownDtype } from '../dtypes.js';
import {
  cutShort,
  decodeJson,
  type Files,
  type FoundFile,
  fieldsOf,
  readJson,
  startOf,
} from '../files.js';
import { malformed } from '../json.js';
import { SNIFFED_BYTES, sniff, unreadable } from '../sniff.js';
import type { Parsed, StoredArray } from '../stored-tree.js';

/** The format's own limit. */
export const MAX_HEADER_BYTES = 100_000_000;

const dtypeOfCode = new Map(
  [...safetensorsDtypes].map(([dtype, code]) => [code as unknown, dtype]),
);

/**
 * The length of a header, that header as JSON, and then the tensors with no gaps between them.
 * Tensors that are not `wanted` are checked and left out.
 */
export async function readSafetensors(
  files: Files,
  file: FoundFile,
  catalog: Catalog,
  isWanted: (name: string) => boolean = () => true,
): Promise<Parsed & { tree: Map<string, StoredArray> }> {
  const length = Number((await files.read([startOf(file, 8)]))[0].readBigUInt64LE());
  if (length > MAX_HEADER_BYTES) {
    throw new CheckpointError(
      'LIMIT',
      `${file.name} has a header of ${length} bytes; the limit is ${MAX_HEADER_BYTES}`,
    );
  }
  const start = 8 + length;
  if (start > file.size) throw cutShort(file, start);
  const [header] = await files.read([{ file, offset: 8, length }]);
  const entries = fieldsOf(decodeJson(file.name, header));
  const names = Object.keys(entries).filter((name) => name !== '__metadata__');

  const tree = new Map<string, StoredArray>();
  const ranges = names.map((name) => {
    const { dtype: code, shape, data_offsets: range } = fieldsOf(entries[name]);
    if (!isShape(shape) || !isShape(range) || range.length !== 2)
      throw malformed(file.name, `${describe(name)} has no valid shape and offsets`);
    const dtype = dtypeOfCode.get(code);
    const size = range[1] - range[0];
    if (dtype === undefined ? size < 0 : size !== packedSizeOf({ shape, dtype })) {
      const spec = formatSpec({ shape: shape.slice(0, 32), dtype: dtype ?? 'unknown' });
      throw malformed(file.name, `${describe(name)} is ${spec}, but takes ${size} bytes`);
    }
    if (!isWanted(name)) return range;
    const span = { file, offset: start + range[0], length: size };
    const array = dtype
      ? catalog.addWhole(packedLayout(shape, dtype), span)
      : catalog.addUnreadable(unknownDtype(name, code).message, code, shape);
    if (!dtype) catalog.check(array, span);
    tree.set(name, array);
    return range;
  });

  let end = 0;
  for (const range of ranges.sort((a, b) => a[0] - b[0] || a[1] - b[1])) {
    if (range[0] !== end)
      throw malformed(file.name, `its tensors overlap or leave a gap at byte ${start + end}`);
    end = range[1];
  }
  if (start + end < file.size)
    throw malformed(file.name, `${file.size - start - end} stray bytes follow its tensors`);
  catalog.countFile(file);
  return { format: 'safetensors', tree, metadata: entries.__metadata__ };
}

/** An index says in which of the files beside it each tensor lies. */
export async function readSafetensorsIndex(
  files: Files,
  index: FoundFile,
  catalog: Catalog,
): Promise<Parsed> {
  const shardOf = new Map(
    Object.entries(fieldsOf(fieldsOf(await readJson(files, index)).weight_map)),
  );
  const names = [...new Set(shardOf.values())];
  if (names.length === 0 || !names.every((name) => typeof name === 'string'))
    throw malformed(index.name, 'its weight_map names no files');
  catalog.countFile(index);
  const shards = await files.find(names);
  const missing = shards.filter(({ kind }) => kind !== 'file').map(({ name }) => name);
  if (missing.length > 0) {
    throw new CheckpointError(
      'CORRUPT',
      `${missing.length} of the ${names.length} files that ${index.name} lists are missing, first ${missing[0]}; fetch them into the same directory`,
      { problems: missing.map((file) => ({ file, message: 'the file is missing' })) },
    );
  }

  const tree = new Map<string, unknown>([...shardOf.keys()].map((name) => [name, undefined]));
  let metadata = {};
  for (const shard of shards) {
    const content = sniff((await files.read([startOf(shard, SNIFFED_BYTES)]))[0], shard.size);
    if (content !== 'safetensors') throw unreadable(shard, content);
    // A tensor that the index does not know is kept, as Hugging Face's loader keeps it.
    const isWanted = (name: string): boolean =>
      shardOf.has(name) ? shardOf.get(name) === shard.name : !tree.has(name);
    const parsed = await readSafetensors(files, shard, catalog, isWanted);
    for (const [name, array] of parsed.tree) tree.set(name, array);
    metadata = { ...metadata, ...fieldsOf(parsed.metadata) };
  }
  for (const [name, array] of tree) {
    if (array === undefined)
      throw malformed(
        index.name,
        `it puts ${describe(name)} in ${shardOf.get(name)}, which lacks it`,
      );
  }
  return { format: 'safetensors', tree, metadata };
}
