// DCP's `.metadata`: a pickle that maps each name and box to a range of a rank's file.

import { memoize } from '../../base/group.js';
import { isIntegerIn, limits } from '../../base/options.js';
import { type Box, elementCount, type Shape } from '../../base/shape.js';
import { describe } from '../../base/text.js';
import type { Budget } from '../../format/budget.js';
import type { Catalog } from '../../format/catalog.js';
import type { Files, FoundFile } from '../../format/files.js';
import { malformed } from '../../format/json.js';
import { Cursor } from '../cursor.js';
import { Call, type Pickle, RECORD_COST, readPickle } from '../pytorch/pickle.js';
import { dtypeNameOf } from '../pytorch/tensors.js';
import { entryOf, isPickledShape, nameOf } from '../pytorch/values.js';
import { RecordReader } from './records.js';

/** A Piece is what one rank wrote of an entry: a box of a tensor, or a value. A value's box has no axes. */
export interface Piece extends Box {
  readonly fileName: string;
  readonly offset: number;
  readonly length: number;
  /** The extensions that its bytes went through, such as `stream.zstd/1`; or ''. */
  readonly transforms: string;
}

export type Path = readonly (string | number)[];

/** An Entry is a leaf of the flattened state dict. */
export interface Entry {
  readonly name: string;
  /** The entry's place in the nested state dict. */
  readonly path: Path;
  /** PyTorch's dtype and the whole shape, unless it is a pickled value. */
  readonly tensor?: { readonly dtype: string; readonly shape: Shape };
  /** Empty boxes are left out. */
  readonly pieces: Piece[];
  /** Set if ranks describe it in different ways. */
  ranksDiffer?: boolean;
}

export interface Metadata {
  readonly entries: Entry[];
  readonly fileNames: ReadonlySet<string>;
}

/** Reads the pickle at the start of a file. */
export const readPickleOf = (
  files: Pick<Files, 'read'>,
  file: FoundFile,
  budget: Budget,
): Promise<Pickle> => readPickle(new Cursor(files, file, budget));

const stateOf = (object: unknown): unknown => (object instanceof Call ? object.state : undefined);

const NONE: readonly never[] = [];

/** The cost of each use of a shard's object, but for the first of a record, which is paid for. */
const RECORD_USE_COST = 6;

const entriesOf = (dict: unknown): readonly unknown[] =>
  dict instanceof Call ? dict.entries : NONE;

function* pairsOf(dict: unknown): Generator<[unknown, unknown]> {
  const entries = entriesOf(dict);
  for (let i = 0; i < entries.length; i += 2) yield [entries[i], entries[i + 1]];
}

/** A `torch.Size`, or a plain sequence in its place. */
function sizeOf(value: unknown): Shape | undefined {
  const size = value instanceof Call ? value.args[0] : value;
  return isPickledShape(size) ? size : undefined;
}

const isPath = (path: unknown): path is Path =>
  Array.isArray(path) &&
  path.length <= limits.depth &&
  typeof path[0] === 'string' &&
  path.every((key) => typeof key === 'string' || isIntegerIn(key, 0));

export async function readMetadata(
  files: Files,
  file: FoundFile,
  catalog: Catalog,
): Promise<Metadata> {
  catalog.countFile(file);
  const { budget } = catalog;
  const cursor = new Cursor(files, file, budget);
  const records = new RecordReader(cursor);
  const { root } = await readPickle(cursor, RECORD_COST, records);
  const attributeOf = (object: unknown, name: string): unknown =>
    typeof object === 'number' ? records.attributeOf(object, name) : entryOf(stateOf(object), name);
  let unused = records.count;
  const spendOnShards = (count: number): void => {
    budget.spend(Math.max(count - unused, 0) * RECORD_USE_COST);
    unused = Math.max(unused - count, 0);
  };
  const asText = (value: unknown, what: string): string => {
    if (typeof value === 'string') return value;
    throw malformed(file.name, `${what} is no text`);
  };
  const text = (value: unknown, what: string): string => {
    budget.spendText(asText(value, what).length);
    return value as string;
  };
  // Each shard repeats two names. A short one takes no longer to look up than its shard has paid for.
  const repeated = (value: unknown, what: string): string =>
    asText(value, what).length < 256 ? (value as string) : text(value, what);

  /** The index of each shard and then its place in a file, by name. */
  const places = new Map<string, unknown[]>();
  const pairs = entriesOf(attributeOf(root, 'storage_data'));
  spendOnShards(pairs.length);
  for (let i = 0; i < pairs.length; i += 2) {
    const name = repeated(attributeOf(pairs[i], 'fqn'), 'a name');
    if (!places.get(name)?.push(pairs[i], pairs[i + 1])) places.set(name, pairs.slice(i, i + 2));
  }

  const fileNames = new Set<string>();
  const transformsOf = memoize((descriptors: readonly unknown[]): string => {
    budget.spendText(descriptors.length);
    return descriptors.map((one) => text(one, "an extension's name")).join();
  });
  const rangeOf = (name: string, info: unknown): Omit<Piece, keyof Box> => {
    const [offset, length] = [attributeOf(info, 'offset'), attributeOf(info, 'length')];
    const descriptors = attributeOf(info, 'transform_descriptors') ?? NONE;
    if (!isIntegerIn(offset, 0) || !isIntegerIn(length, 0) || !Array.isArray(descriptors))
      throw malformed(file.name, `${describe(name)} has no valid place in a file`);
    const fileName = repeated(attributeOf(info, 'relative_path'), "a file's name");
    fileNames.add(fileName);
    return { fileName, offset, length, transforms: transformsOf(descriptors) };
  };
  const keyOf = memoize((start: Shape): string => start.join());
  const piecesOf = (name: string, boxes: readonly Box[]): Piece[] => {
    const own = places.get(name) ?? NONE;
    const ranges = new Map<string, Omit<Piece, keyof Box>>();
    for (let i = 0; i < own.length; i += 2)
      ranges.set(keyOf(sizeOf(attributeOf(own[i], 'offset')) ?? NONE), rangeOf(name, own[i + 1]));
    return boxes.map(({ start, shape }) => {
      const range = ranges.get(keyOf(start));
      if (!range)
        throw malformed(
          file.name,
          `it names no file for ${describe(name)} at [${start.join(', ')}]`,
        );
      const { fileName, offset, length, transforms } = range;
      return { start, shape, fileName, offset, length, transforms };
    });
  };
  const contentsOf = (name: string, stored: unknown): Pick<Entry, 'tensor' | 'pieces'> => {
    if (stored instanceof Call && nameOf(stored.callee)?.endsWith('.BytesStorageMetadata'))
      return { pieces: piecesOf(name, [{ start: NONE, shape: NONE }]) };
    const [shape, chunks] = [sizeOf(attributeOf(stored, 'size')), attributeOf(stored, 'chunks')];
    if (!shape || !Array.isArray(chunks))
      throw malformed(file.name, `${describe(name)} has no valid shape and boxes`);
    spendOnShards(chunks.length);
    const boxes = chunks.map((chunk): Box => {
      const [start, sizes] = [attributeOf(chunk, 'offsets'), attributeOf(chunk, 'sizes')].map(
        sizeOf,
      );
      if (start && sizes) return { start, shape: sizes };
      throw malformed(file.name, `${describe(name)} has no valid boxes`);
    });
    const pieces = piecesOf(
      name,
      boxes.filter(({ shape }) => elementCount(shape) > 0),
    );
    // The properties are pickled as a tuple, or by some versions as a dict.
    const properties = stateOf(attributeOf(stored, 'properties'));
    const dtype = Array.isArray(properties) ? properties[0] : entryOf(properties, 'dtype');
    return { tensor: { dtype: dtypeNameOf(dtype), shape }, pieces };
  };

  const described = attributeOf(root, 'state_dict_metadata');
  if (!(described instanceof Call)) throw malformed(file.name, 'it lists no entries');
  const stored = new Map<string, unknown>();
  for (const [name, value] of pairsOf(described)) stored.set(text(name, 'a name'), value);
  // The planner's paths come in the state dict's order. Other planners keep other things there.
  const paths = new Map<string, Path>();
  for (const [key, path] of pairsOf(attributeOf(root, 'planner_data')))
    if (typeof key === 'string' && isPath(path) && stored.has(text(key, 'a name')))
      paths.set(key, path);
  for (const name of stored.keys()) if (!paths.has(name)) paths.set(name, [name]);
  const entries = Array.from(paths, ([name, path]) => {
    budget.spend(path.length);
    for (const key of path) budget.spendText(String(key).length);
    return { name, path, ...contentsOf(name, stored.get(name)) };
  });
  return { entries, fileNames };
}
