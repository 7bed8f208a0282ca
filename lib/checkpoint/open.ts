// Finds out what is at a path, and parses it into a tree over the engine's arrays.

import { setImmediate } from 'node:timers/promises';
import { arrayClassOf } from '../base/dtype.js';
import { CheckpointError, problemsError, within } from '../base/error.js';
import { Plugin } from '../base/plugin.js';
import { elementCount } from '../base/shape.js';
import type { Binding } from '../engine/binding.js';
import { callEngine, fileNames } from '../engine/engine.js';
import { abortedError, type OperationOptions, runOperation } from '../engine/operation.js';
import type {
  ArrayType,
  CacheUse,
  Damage,
  DecodedTreeFile,
  EngineCast,
  FoundFile,
  Held,
  NativeArray,
  Opened,
  Pending,
} from '../engine/records.js';
import { inItems } from '../format/array-type.js';
import { Catalog } from '../format/catalog.js';
import { type Files, fieldsOf } from '../format/files.js';
import { malformed } from '../format/json.js';
import { type FilesOptions, NativeFiles } from '../format/native-files.js';
import {
  listItems,
  parseStepMetadata,
  parseTime,
  type StepItem,
  type StepMetadata,
  UNFINISHED_MARK,
  unfinished,
} from '../format/orbax-step.js';
import { SNIFFED_BYTES } from '../format/sniff.js';
import { type ForeignFormat, type Parsed, toTree } from '../format/stored-tree.js';
import { toTrees } from '../format/tree-file.js';
import { parseOwnArrayType } from '../format/zarr.js';
import { lastNameOf, localPathOf } from '../storage/location.js';
import { containerTypes, type LeafType, REF, subtreeAt, Tree, VALUE } from '../tree/table.js';

/**
 * The [format](docs/other-formats.md#what-is-read) of a checkpoint. A step that both Orbax and
 * tensorkeep wrote to is `'orbax'`.
 */
export type Format = 'tensorkeep' | ForeignFormat;

/** Parsers read other programs' files. lib/parsers implements this. */
interface Parsers {
  readFile(files: Files, file: FoundFile, catalog: Catalog): Promise<Parsed>;
  /** Reads a directory called `name`, unless it is a step: the caller then opens each of its items. */
  readDirectory(
    files: Files,
    catalog: Catalog,
    isItem: boolean,
    name?: string,
  ): Promise<Parsed | StepMetadata>;
  /** Gives a better error than this one, if the files at a path only point to the real ones. */
  explainPlaceholders(path: string, error: unknown): Promise<unknown>;
}

export const parsers = new Plugin<() => Promise<Parsers>>();

/** A Store is the arrays of one directory or file that the engine has open. A step has one for each item. */
export interface Store {
  readonly handle: Held<'checkpoint'>;
  readonly types: readonly ArrayType[];
  /** The number of each array's type. `storedSizes` also has an entry for each array. */
  readonly typeOf: ArrayLike<number>;
  readonly storedSizes: ArrayLike<number>;
  readonly checksums?: Catalog['checksums'];
  /** The store's directory within what was opened, with a slash, or ''. */
  readonly prefix: string;
  /** The number of its first array among those of all stores. */
  readonly first: number;
}

/** Contents are what a checkpoint holds, whoever wrote it. */
export interface Contents {
  readonly format: Format;
  /** The tree, whose tensors have the numbers of the stores' arrays. */
  readonly tree: Tree;
  readonly stores: readonly Store[];
  readonly metadata: Tree;
  readonly committedAt: Date | undefined;
  readonly storedBytes: number;
  /** Whether a changed bit in a tensor is sure to be noticed. */
  readonly hasChecksums: boolean;
  /** The directory that was opened, if some of its files were taken for the model's `weights`. */
  readonly folder?: { readonly files: Files; readonly weights: readonly string[] };
  /** The damage that was found on opening. */
  readonly damage: readonly Damage[];
}

/** A stored array, where it goes (nowhere, to only check it), and the dtype to cast it to. */
export type Target = readonly [array: number, target: NativeArray | undefined, to?: CastTo];

export type CastTo = Pick<LeafType, 'dtype' | 'saturates'>;

export interface StoreReadOptions extends OperationOptions {
  /** Whether the targets' pages are still untouched. */
  readonly freshTargets?: boolean;
  readonly pastDamage?: boolean;
  readonly held?: Held<'chunks'>;
  readonly cache?: CacheUse;
}

const locatedIn = ({ prefix, first }: Store, damage: Damage): Damage => ({
  ...damage,
  file: prefix + damage.file,
  array: damage.array === undefined ? undefined : first + damage.array,
});

/** Reads targets that all lie in one store, and gives the damage that it has met. */
export function readStore(
  store: Store,
  wanted: readonly Target[],
  options: StoreReadOptions,
): Promise<Damage[]> {
  const { freshTargets = false, pastDamage = false, cache, held } = options;
  const { handle: checkpoint, types, typeOf, first } = store;
  const targets = wanted.concat(store.checksums?.dueWith(wanted, first) ?? []);
  const arrays = new Uint32Array(targets.length);
  const casts: EngineCast[] = []; // Sparse.
  const unreadable: Damage[] = [];
  const memories = targets.map((target, i) => {
    arrays[i] = target[0] - first;
    const type = types[typeOf[arrays[i]]];
    if (type.unreadable) {
      const failure = { code: 'UNSUPPORTED', message: type.unreadable, errno: 0 } as const;
      unreadable.push({ file: '.', failure, array: arrays[i] });
    }
    const to = target[2];
    if (to && to.dtype !== type.dtype)
      casts[i] = { from: type.dtype, to: to.dtype, saturates: to.saturates };
    return inItems(type, target[1]);
  });
  const reading = runRead(options, (addon) =>
    addon.checkpoint.read({
      checkpoint,
      arrays,
      targets: memories,
      casts,
      freshTargets,
      pastDamage,
      cache,
      held,
    }),
  );
  return withDamageOf(store, reading, unreadable);
}

let cachedReads = 0;

/** Runs a read, which the cache may serve at once. */
async function runRead(
  options: OperationOptions,
  start: (addon: Binding) => Pending<Damage[]> | undefined,
): Promise<Damage[]> {
  const { context, signal, totalBytes = 0 } = options;
  if (signal?.aborted) throw abortedError(context, signal);
  const pending = callEngine(context, start);
  if (pending !== undefined) return runOperation(options, () => pending);
  // A loop of such reads would otherwise never let timers and sockets have a turn.
  if (++cachedReads % 64 === 0) await setImmediate();
  options.onProgress?.({ bytes: totalBytes, totalBytes });
  return [];
}

/**
 * Waits for a read, and gives its damage. It is apart from `readStore` so that the list of targets
 * is not kept until the read ends.
 */
async function withDamageOf(
  store: Store,
  reading: Promise<Damage[]>,
  known: Damage[],
): Promise<Damage[]> {
  const found = await reading;
  return (store.checksums?.spread(found) ?? found)
    .concat(known)
    .map((damage) => locatedIn(store, damage));
}

/** An Opening is what the steps of opening one path have in common. */
export interface Opening extends FilesOptions {
  /** Whether tensors come from the disk even if the page cache has them. */
  readonly bypassesCache: boolean;
  /** The handles of all that has been opened, for the caller to release. */
  readonly handles: Held<'checkpoint'>[];
}

/** How much of a file is read as it is opened. That saves a small one a trip for each part of its header. */
const headBytesOf = (path: string): number => (localPathOf(path) ? 16 * 1024 : SNIFFED_BYTES);

export async function openPath(
  path: string,
  opening: Opening,
  isItem = false,
  isRetry = false,
): Promise<Contents> {
  const opened = await runOperation(opening, (addon) =>
    addon.checkpoint.open(path, opening.bypassesCache, headBytesOf(path)),
  );
  opening.handles.push(opened.handle);
  if (opened.treeFile) return ownContents(opened, opened.treeFile);
  const files = new NativeFiles(opened.handle, opening, opened.head);
  if (opened.kind === 'own') {
    if (isItem) throw malformed(fileNames().tree, 'it is missing');
    const { stepText, storedBytes, damage } = opened;
    const step = { storedBytes, damage, isSealed: true };
    return openStep(path, files, parseStepMetadata(stepText), step, opening);
  }
  const { readFile, readDirectory } = await parsers.get()();
  const catalog = new Catalog();
  if (opened.head) {
    const { file } = opened.head;
    return foreignContents(files, catalog, await readFile(files, file, catalog), opening);
  }
  // A checkpoint of ours that was just committed must not be read as Orbax's, without checksums.
  if (!isRetry && (await files.find([fileNames().tree]))[0].kind === 'file')
    return openPath(path, opening, isItem, true);
  const lastNames = path.split('/').slice(-2);
  if (lastNames.some((name) => name.includes(UNFINISHED_MARK)))
    throw unfinished(`its name has ${UNFINISHED_MARK} in it`);
  const found = await readDirectory(files, catalog, isItem, lastNameOf(path));
  if (!('tree' in found)) {
    const step = { storedBytes: catalog.storedBytes, damage: [], isSealed: false };
    return openStep(path, files, found, step, opening);
  }
  const contents = await foreignContents(files, catalog, found, opening);
  return found.format === 'orbax'
    ? contents
    : { ...contents, folder: { files, weights: catalog.fileNames } };
}

function ownContents(opened: Opened, treeFile: DecodedTreeFile): Contents {
  const { handle, documentOf: typeOf, storedSizes, storedBytes, damage } = opened;
  const types = opened.documents.map(parseOwnArrayType);
  // Before anything is allocated for an array, its chunks have to exist.
  callEngine('', (addon) => addon.checkpoint.setArrays(handle, types));
  return {
    format: 'tensorkeep',
    ...toTrees(treeFile, (number) => types[number]),
    stores: [{ handle, types, typeOf, storedSizes, prefix: '', first: 0 }],
    committedAt: parseTime(opened.stepText.toString('latin1', 0, 4096), 'commit'),
    storedBytes,
    hasChecksums: true,
    damage,
  };
}

/** Tells the engine of the arrays that a parser has found, and reads those that stand for plain data. */
async function foreignContents(
  { handle }: NativeFiles,
  catalog: Catalog,
  parsed: Parsed,
  opening: Opening,
): Promise<Contents> {
  const { types, typeOf, storedSizes, damage, storedBytes, chunkRows, checksums } = catalog;
  const { format, dataArrays = [], committedAt, hasChecksums = false } = parsed;
  callEngine('', (addon) =>
    addon.checkpoint.setArrays(handle, types, new Uint32Array(typeOf), new Float64Array(chunkRows)),
  );
  const store: Store = { handle, types, typeOf, storedSizes, checksums, prefix: '', first: 0 };
  const targets = dataArrays.map(
    ({ index, dtype, shape }) => [index, new (arrayClassOf(dtype))(elementCount(shape))] as const,
  );
  if (targets.length > 0) {
    const indices = new Set<number | undefined>(dataArrays.map(({ index }) => index));
    const lost = [
      ...damage.filter(({ array }) => indices.has(array)),
      ...(await readStore(store, targets, opening)),
    ];
    const problems = lost.map(({ file, failure }) => ({ file, message: failure.message }));
    if (lost.length > 0)
      throw problemsError(lost[0].failure.code, 'its scalars cannot be read.', problems);
  }
  const data = new Map(dataArrays.map((array, i) => [array, array.toData?.(targets[i][1])]));
  const [tree, metadata] = [toTree(parsed.tree, data), toTree(fieldsOf(parsed.metadata))];
  return {
    format,
    tree,
    stores: [store],
    metadata,
    committedAt,
    storedBytes,
    hasChecksums,
    damage,
  };
}

async function openItem(
  step: string,
  { name, directory, isWrapped }: StepItem,
  opening: Opening,
): Promise<Contents> {
  try {
    const contents = await openPath(`${step}/${directory}`, opening, true);
    const { tree } = contents;
    const isOneLeaf = isWrapped && tree.types[0].tag === 'keyed' && tree.childrenOf(0).length === 1;
    return isOneLeaf ? { ...contents, tree: subtreeAt(tree, 1) } : contents;
  } catch (error) {
    if ((error as CheckpointError).code === 'NOT_FOUND')
      throw new CheckpointError('CORRUPT', `the step has lost its item ${name}`);
    throw within(`item ${name}`, error);
  }
}

/** Adds an item's rows to its step's tree. The item's arrays are numbered from `firstArray` on. */
function appendItem(step: Tree, item: Tree, name: string, firstArray: number): void {
  const firstRow = step.length;
  for (const [row, type] of item.types.entries()) {
    const key = row === 0 ? name : item.keys[row];
    const index = item.indices[row] + (type === REF ? firstRow : firstArray);
    const added =
      type === VALUE ? step.addValue(key, item.valueAt(row)) : step.add(type, key, index);
    step.ends[added] = item.ends[row] + firstRow;
  }
}

/** Opens a step as one tree: that of its only item, or an object of its items by name. */
async function openStep(
  path: string,
  files: NativeFiles,
  stated: StepMetadata,
  step: { storedBytes: number; damage: readonly Damage[]; isSealed: boolean },
  opening: Opening,
): Promise<Contents> {
  const listed = await listItems(files, stated);
  if (listed.length === 0) throw new CheckpointError('CORRUPT', 'it is a step with no items');
  const items: Contents[] = [];
  const stores: Store[] = [];
  const joined = new Tree();
  joined.add(containerTypes.Object, undefined);
  let first = 0;
  for (const item of listed) {
    const contents = await openItem(path, item, opening);
    if (listed.length > 1) appendItem(joined, contents.tree, item.name, first);
    // Each item's metadata may take a whole budget, and only the first of a format is used.
    const { metadata } = items.find(({ format }) => format === contents.format) ?? contents;
    items.push({ ...contents, metadata });
    stores.push({ ...contents.stores[0], prefix: `${item.directory}/`, first });
    first += contents.stores[0].typeOf.length;
  }
  joined.close(0);

  const own = items.find(({ format }) => format === 'tensorkeep');
  // The seal of a step covers its JSON items.
  const isOurs = items.every(
    ({ format }, i) => format === 'tensorkeep' || (step.isSealed && stores[i].typeOf.length === 0),
  );
  // Only Orbax's steps have no seal. Without this, one item would pass for the whole of a step.
  const hasLostSeal = !step.isSealed && stated.writer !== 'orbax' && own !== undefined;
  const failure = { code: 'CORRUPT', message: 'the file is missing', errno: 0 } as const;
  const metadata = fieldsOf(stated.metadata);
  // Our items have the step's metadata as it was given, and not only as JSON.
  const usesItemMetadata = (isOurs && own) || Object.keys(metadata).length === 0;
  return {
    format: isOurs ? 'tensorkeep' : 'orbax',
    tree: listed.length > 1 ? joined : items[0].tree,
    stores,
    metadata: usesItemMetadata ? (own ?? items[0]).metadata : toTree(metadata),
    committedAt: stated.committedAt,
    storedBytes: items.reduce((sum, { storedBytes }) => sum + storedBytes, step.storedBytes),
    hasChecksums: isOurs,
    damage: [
      ...(hasLostSeal ? [{ file: fileNames().seal, failure }] : step.damage),
      ...items.flatMap(({ damage }, i) => damage.map((one) => locatedIn(stores[i], one))),
    ],
  };
}
