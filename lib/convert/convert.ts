// Converts any source to a checkpoint or to safetensors, within the memory budget.

import { traced } from '../base/diagnostics.js';
import { blockOf } from '../base/dtype.js';
import { CheckpointError, callerError } from '../base/error.js';
import { memoize } from '../base/group.js';
import { aBoolean, aFunction, checkOptions, oneOf } from '../base/options.js';
import { checkNoBlocks } from '../base/shape.js';
import { Checkpoint } from '../checkpoint/checkpoint.js';
import { CommitFuture } from '../checkpoint/commit-future.js';
import { type CheckpointHandle, handleOf } from '../checkpoint/handle.js';
import { type SaveCall, startWrite } from '../checkpoint/save.js';
import { type SaveOptions, saveRules } from '../checkpoint/save-options.js';
import { engine } from '../engine/engine.js';
import { runOperation, type Watch } from '../engine/operation.js';
import type { Held, NativeArray, Readers } from '../engine/records.js';
import {
  type Location,
  resolveLocation,
  type Source,
  spoolDirectoryFor,
} from '../storage/location.js';
import { Loans } from '../tree/adapters.js';
import { type FlatTree, flatten, unflatten } from '../tree/flatten.js';
import { allocateTensor } from '../tree/leaves.js';
import { markOverlaps } from '../tree/overlaps.js';
import { checkNoProperties } from '../tree/properties.js';
import { aRenaming } from '../tree/rename.js';
import { aCast, aSelection, dropOmitted, type Reshaping, reshape } from '../tree/reshape.js';
import { wholeShardOf } from '../tree/sharded.js';
import {
  checkReadable,
  type IndexedLeaf,
  type LeafType,
  leafType,
  type Tree,
} from '../tree/table.js';
import { checkDestination, isSafetensorsName } from './destination.js';
import { type Fill, fillFromCheckpoint, fillFromTree } from './fill.js';
import { accountFor, planFolder } from './folder.js';
import {
  type ConvertReport,
  type ExportOptions,
  exportRules,
  writeSafetensors,
} from './safetensors.js';

/** Room is where arrays wait between reading and saving them. */
interface Room {
  readonly contents: readonly NativeArray[];
  /** The handles of the parts of files, unless the arrays are in memory. */
  readonly spilled?: readonly Held<'memory'>[];
  /** Whether those are the source's own files, which need no filling. */
  readonly isSource?: boolean;
}

/** The arrays where they lie, if a save can take all of them from there with no cast or check. */
async function findInSource(
  { contents, context }: Checkpoint,
  leaves: readonly IndexedLeaf[],
): Promise<Held<'memory'>[]> {
  const [{ handle, types, typeOf, checksums }, ...otherStores] = contents.stores;
  const isAsStored = ({ index, dtype }: IndexedLeaf): boolean => {
    const type = types[typeOf[index]];
    return type.dtype === dtype && !type.unreadable && !checksums?.isGrouped(index);
  };
  if (otherStores.length > 0 || !leaves.every(isAsStored)) return [];
  const arrays = Uint32Array.from(leaves, ({ index }) => index);
  return runOperation({ context }, (addon) => addon.output.findInSource(handle, arrays));
}

/** Arrays of this mean size are read faster together than each from its own part of a file. */
const SMALL_ARRAY_BYTES = 256 * 2 ** 10;

async function makeRoom(
  path: string,
  leaves: readonly IndexedLeaf[],
  source: Checkpoint | undefined,
): Promise<Room> {
  const sizes = leaves.map(({ bytes }) => bytes);
  const total = sizes.reduce((sum, size) => sum + size, 0);
  const fits = total <= engine().status().settings.memoryBudget / 4;
  const areSmall = fits && total <= SMALL_ARRAY_BYTES * leaves.length;
  const found = source && !areSmall ? await findInSource(source, leaves) : [];
  const isSource = found.length > 0;
  if (fits && !isSource) return { contents: leaves.map((leaf) => allocateTensor(leaf).data) };
  const spilled = isSource
    ? found
    : await runOperation({ context: `Cannot save ${path}` }, (addon) =>
        addon.output.spill(spoolDirectoryFor(path), sizes),
      );
  return { contents: leaves.map((leaf, i) => [wholeShardOf(leaf, spilled[i])]), spilled, isSource };
}

/** Saves a tree whose arrays `fill` gives. That is the first half of the progress. */
async function writeCheckpoint(
  path: string,
  tree: Tree,
  options: Pick<SaveOptions, 'overwrite' | 'compression' | 'metadata' | 'signal' | 'onProgress'> & {
    readonly readers: Readers;
    /** The checkpoint that the tree's arrays are numbered by, unless it was transformed. */
    readonly source?: Checkpoint;
    readonly check?: () => Promise<void>;
  },
  fill: Fill,
): Promise<ConvertReport> {
  const { overwrite, compression, metadata, signal, onProgress, readers } = options;
  const context = `Cannot save ${path}`;
  checkReadable(tree, context);
  const blocks = tree.arrays.find((row) => blockOf(tree.leafAt(row).dtype));
  if (blocks !== undefined)
    checkNoBlocks(tree.leafAt(blocks).dtype, `${context}: ${tree.pathOf(blocks)}`, 'a checkpoint');
  const half =
    (halvesDone: number): Watch['onProgress'] =>
    (progress) => {
      const { bytes, totalBytes } = progress;
      onProgress?.({ bytes: Math.floor((halvesDone * totalBytes + bytes) / 2), totalBytes });
    };

  const leaves = tree.arrays.map((row) => tree.indexedLeafAt(row));
  const { contents, spilled, isSource } = await makeRoom(path, leaves, options.source);
  try {
    const parts = leaves.map((leaf, i) => ({ leaf, to: contents[i] }));
    if (!isSource) await fill(parts, { signal, onProgress: half(0) }, context);
    await options.check?.();
    const filled = tree.mapLeaves(
      memoize(({ kind, shape, dtype, keyImplementation, source, overlap }: LeafType) =>
        leafType({
          kind,
          shape,
          dtype,
          keyImplementation,
          overlap: source ? undefined : overlap,
          residence: spilled && 'spilled',
        }),
      ),
    );
    const call: SaveCall = {
      ...{ path, readers, calledAt: performance.now() },
      options: {
        ...{ overwrite, compression, metadata, signal },
        onProgress: isSource ? onProgress : half(1),
        snapshot: 'borrow',
        warnAfterMs: false,
      },
    };
    const save = startWrite(call, () => [{ name: '', tree: filled, contents }]);
    const { bytes, storedBytes } = await new CommitFuture(save);
    return { path, format: 'tensorkeep', tensorCount: leaves.length, bytes, storedBytes };
  } finally {
    for (const part of spilled ?? []) engine().release(part);
  }
}

/** These are the options of {@link convert}. */
export interface ConvertOptions
  extends Omit<ExportOptions, 'snapshot'>,
    Reshaping,
    Pick<SaveOptions, 'compression'> {
  /**
   * The format to write. By default it is safetensors if the destination ends in `.safetensors` or
   * `maxShardBytes` is given.
   */
  readonly format?: ConvertReport['format'];
  /**
   * Gives the tree to write, or a promise of it, [in place of the source's own](docs/surgery.md).
   * `select`, `rename` and `cast` apply to that tree.
   */
  readonly transform?: (source: CheckpointHandle) => unknown;
  /**
   * Whether the source's own metadata goes along. By default it does, unless `select` is given.
   * What loaders need always does: a `format` such as `'pt'`, and `lora_adapter_metadata`.
   */
  readonly keepMetadata?: boolean;
}

const rules = {
  format: oneOf('tensorkeep', 'safetensors'),
  transform: aFunction,
  keepMetadata: aBoolean,
  select: aSelection,
  rename: aRenaming,
  cast: aCast,
  saturate: aBoolean,
  compression: saveRules.compression,
  ...exportRules,
};

function chooseFormat(path: string, options: ConvertOptions): ConvertReport['format'] {
  const { maxShardBytes, compression = 'none' } = options;
  const isImplied = maxShardBytes !== undefined || isSafetensorsName(path);
  const { format = isImplied ? 'safetensors' : 'tensorkeep' } = options;
  if (format === 'safetensors' && compression !== 'none')
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      'safetensors has no compression; leave that option out',
    );
  if (format === 'tensorkeep' && maxShardBytes !== undefined)
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      'Only safetensors is written in shards of a given size; leave that option out',
    );
  checkDestination(path, format, maxShardBytes);
  return format;
}

/**
 * [Writes](docs/other-formats.md#writing) anything that {@link restore} reads as a checkpoint or as
 * safetensors, within the memory budget. It resolves once the result is durable, and until then the
 * destination is unchanged. A [model's folder](docs/surgery.md#a-models-folder) keeps the files
 * that its library loads. Reading fails as in {@link restore}, and writing as in {@link save} or
 * {@link exportSafetensors}.
 *
 * @throws `INVALID_ARGUMENT` The destination's name promises another format, or `compression` is
 *   given for safetensors.
 * @throws `ALREADY_EXISTS` The destination is taken, and `overwrite` is not set or cannot replace
 *   it.
 * @example
 * await save('checkpoint', { params: { w: new Float32Array(8) }, step: 7 });
 * const report = await convert('checkpoint', 'model.safetensors', {
 *   select: 'params',
 *   cast: 'bfloat16',
 * });
 * [report.tensorCount, report.bytes]; // => [1, 16]
 */
export function convert(
  source: Source,
  destination: Location,
  options: ConvertOptions = {},
): Promise<ConvertReport> {
  return traced(async () => {
    const path = resolveLocation(destination);
    checkOptions('convert()', options, rules);
    const format = chooseFormat(path, options);
    return Checkpoint.use(source, 'convert', options, (checkpoint) =>
      writeConverted(checkpoint, path, format, options),
    );
  });
}

async function transformed(
  checkpoint: Checkpoint,
  transform: NonNullable<ConvertOptions['transform']>,
  loans: Loans,
): Promise<FlatTree> {
  let tree: unknown;
  try {
    tree = await transform(handleOf(checkpoint));
  } catch (error) {
    throw callerError(`${checkpoint.context}: the function in transform failed`, error);
  }
  if (typeof tree !== 'object' || tree === null) {
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      `${checkpoint.context}: the function in transform must return a tree, such as source.map() gives`,
    );
  }
  const context = `${checkpoint.context}: the tree from transform`;
  const flat = flatten(tree, context, { sharing: true, loans, lazy: true });
  checkNoProperties(flat, context);
  return { ...flat, tree: markOverlaps(flat) };
}

/** Loaders of safetensors go by these entries: whose layout the tensors have, and a LoRA's scale. */
const isNeededToLoad = ([key, value]: [string, unknown]): boolean =>
  key === 'lora_adapter_metadata' ||
  (key === 'format' && ['pt', 'tf', 'flax', 'mlx', 'np'].includes(value as string));

function metadataOf({ contents }: Checkpoint, options: ConvertOptions): Record<string, unknown> {
  const { keepMetadata = options.select === undefined } = options;
  const own = Object.entries(unflatten(contents.metadata) as object);
  return {
    ...Object.fromEntries(keepMetadata ? own : own.filter(isNeededToLoad)),
    ...options.metadata,
  };
}

/** The work of `convert`, once its options are checked and its source is open. */
async function writeConverted(
  checkpoint: Checkpoint,
  path: string,
  format: ConvertReport['format'],
  options: ConvertOptions,
): Promise<ConvertReport> {
  const { transform, select, rename, cast, maxShardBytes } = options;
  const loans = new Loans(false);
  try {
    await checkpoint.connection.expectWholeRead?.(!transform && select === undefined);
    const flat = transform && (await transformed(checkpoint, transform, loans));
    const tree = dropOmitted(reshape((flat ?? checkpoint).tree, options));
    const fill = flat ? fillFromTree(flat, tree) : fillFromCheckpoint(checkpoint);
    const metadata = metadataOf(checkpoint, options);
    const readers = await checkpoint.readers();
    const mayBeFolder = format === 'safetensors' && !isSafetensorsName(path);
    const folder = mayBeFolder
      ? await planFolder(checkpoint, {
          isSharded: maxShardBytes !== undefined,
          isRenamed: rename !== undefined || transform !== undefined,
          recast: cast === undefined && !transform ? undefined : tree,
        })
      : undefined;
    const files = await accountFor(checkpoint, folder?.companions);
    // `transformers` wants to be told whose layout the tensors have.
    const layout = folder && { format: checkpoint.contents.format === 'flax' ? 'flax' : 'pt' };
    const check = checkpoint.connection.finish;
    const source = flat ? undefined : checkpoint;
    const all = {
      ...options,
      ...folder,
      metadata: { ...layout, ...metadata },
      readers,
      check,
      source,
    };
    const write = format === 'tensorkeep' ? writeCheckpoint : writeSafetensors;
    return { ...(await write(path, tree, all, fill)), ...(files && { files }) };
  } finally {
    loans.end();
  }
}
