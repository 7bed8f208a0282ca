// Reads a checkpoint of torch.distributed.checkpoint (DCP): joins the ranks' pieces into tensors and values.

import { isDType } from '../../base/dtype.js';
import { CheckpointError } from '../../base/error.js';
import { groupBy } from '../../base/group.js';
import { type Box, formatSpec, type Shape } from '../../base/shape.js';
import { describe } from '../../base/text.js';
import { checkSize, unknownDtype } from '../../format/array-type.js';
import type { Catalog, Tile } from '../../format/catalog.js';
import {
  describeCut,
  type Files,
  type FoundFile,
  isInItsFile,
  type Span,
} from '../../format/files.js';
import { malformed } from '../../format/json.js';
import type { Parsed, StoredArray } from '../../format/stored-tree.js';
import { findShards } from '../shards.js';
import { type Entry, readMetadata } from './metadata.js';
import { RANK_METADATA, rankMetadataName } from './names.js';
import { nestLeaves } from './nest.js';
import {
  type Content,
  endsOfTensor,
  NO_PLAIN_TENSOR,
  PieceReader,
  type Range,
  startOfValue,
} from './pieces.js';
import { forEachRead, haveSameBytes } from './ranges.js';
import { readAllRanks } from './ranks.js';
import { checkTiling, formatBox } from './tiling.js';

export { readSafetensorsShards } from './safetensors.js';

/** A Shard is a piece whose file has been found, with what has been learnt of it. */
interface Shard extends Range, Box {
  content?: Content;
  /** Why its bytes are of no use, if they are damaged. */
  damage?: string;
}

/** A Leaf is an entry with its shards. */
interface Leaf {
  readonly entry: Entry;
  /** A shard for each box. */
  readonly shards: readonly Shard[];
  /** The further shards with one of those boxes, each after the first that has it. */
  readonly replicas: readonly (readonly [Shard, Shard])[];
  value?: Parsed;
  /** Why it cannot be read. */
  refusal?: string;
}

const ZSTD = /^stream\.zstd\/1(\.\d+)*$/;
const RANKS_DIFFER =
  'the ranks saved different values under its name; give each rank a key of its own';

/** One element of PyTorch's `float4_e2m1fn_x2` is two of ours along the last axis. */
const PAIRS = 'float4_e2m1fn_x2';
const inPairs = (lengths: Shape, ofScalar: number): Shape => [
  ...lengths.slice(0, -1),
  2 * (lengths.at(-1) ?? ofScalar),
];

const allOf = ({ shards, replicas }: Leaf): readonly Shard[] =>
  replicas.length > 0 ? shards.concat(replicas.map(([, replica]) => replica)) : shards;

function refusalOf({ ranksDiffer, pieces }: Entry): string | undefined {
  if (ranksDiffer) return RANKS_DIFFER;
  const unknown = pieces.find(({ transforms }) => transforms !== '' && !ZSTD.test(transforms));
  return (
    unknown &&
    `it went through the extension ${describe(unknown.transforms)}, which is not known; save it without`
  );
}

/** Takes the pieces out of the entry, so that they can be freed. */
function toLeaf(entry: Entry, fileOf: ReadonlyMap<string, FoundFile>, mayRepeat: boolean): Leaf {
  const [{ name }, refusal] = [entry, refusalOf(entry)];
  const all = entry.pieces
    .splice(0)
    .map(({ start, shape, fileName, offset, length, transforms }): Shard => {
      const [file, isCompressed] = [fileOf.get(fileName) as FoundFile, transforms !== ''];
      const damage = isInItsFile({ file, offset, length }) ? undefined : describeCut(file);
      return { name, start, shape, file, offset, length, isCompressed, damage, content: undefined };
    });
  if (!mayRepeat) return { entry, shards: all, replicas: [], refusal };
  const boxes = [...groupBy(all, formatBox).values()];
  const replicas = boxes.flatMap(([first, ...others]) =>
    others.map((one) => [first, one] as const),
  );
  return { entry, shards: boxes.map(([first]) => first), replicas, refusal };
}

/** Notes a failure that costs only this shard. */
function noteFailure(shard: Shard, error: unknown): void {
  const code = error instanceof CheckpointError && error.code;
  // The report of damage names the file already.
  if (code === 'CORRUPT')
    shard.damage = (error as Error).message.replace(shard.file.name, 'it').replace(/^it: /, '');
  else if (code === 'UNSUPPORTED') shard.content = { unreadable: (error as Error).message };
  else throw error;
}

/** A pickled value; or a tensor in one piece that is an object of several, as a quantized one. */
function isValue({ entry, shards }: Leaf): boolean {
  const content = shards.length === 1 && shards[0].content;
  return (
    !entry.tensor ||
    (content && 'unreadable' in content && content.unreadable === NO_PLAIN_TENSOR) === true
  );
}

async function readContents(
  files: Files,
  leaves: readonly Leaf[],
  catalog: Catalog,
): Promise<void> {
  const reader = new PieceReader(files, catalog);
  const readable = leaves.filter(({ refusal }) => !refusal);
  const isSound = ({ damage }: Shard): boolean => !damage;
  const tensors = readable.flatMap((leaf) => (leaf.entry.tensor ? allOf(leaf) : []));
  await forEachRead(files, tensors.filter(isSound), endsOfTensor, async (shard, ends) => {
    try {
      shard.content = await reader.tensor(shard, ends);
    } catch (error) {
      noteFailure(shard, error);
    }
  });
  const values = new Map(readable.filter(isValue).map((leaf) => [leaf.shards[0], leaf]));
  await forEachRead(
    files,
    [...values.keys()].filter(isSound),
    startOfValue,
    async (shard, [start]) => {
      try {
        (values.get(shard) as Leaf).value = await reader.value(shard, start);
      } catch (error) {
        noteFailure(shard, error);
      }
    },
  );
}

const fingerprintOf = ({ content }: Shard): string | undefined =>
  content && 'fingerprint' in content ? content.fingerprint : undefined;

/** The range of a tensor in safetensors starts at its file's header, and so is not its bytes. */
const bytesOf = (shard: Shard): Span =>
  (shard.content && 'start' in shard.content && shard.content.chunks[0]) || shard;

/** Refuses the leaves whose replicas differ: by their checksums, or else byte by byte. */
async function compareReplicas(
  files: Files,
  leaves: readonly Leaf[],
  storedBytes: number,
): Promise<void> {
  let unread = storedBytes;
  const agree = async (a: Shard, b: Shard): Promise<boolean> => {
    if (fingerprintOf(a) && fingerprintOf(b)) return fingerprintOf(a) === fingerprintOf(b);
    unread -= bytesOf(b).length;
    if (unread < 0) throw malformed(b.file.name, 'the ranges of its replicas overlap');
    return haveSameBytes(files, bytesOf(a), bytesOf(b));
  };
  for (const leaf of leaves) {
    if (allOf(leaf).some(({ damage }) => damage)) continue;
    for (const [first, other] of leaf.replicas)
      if (!leaf.refusal && !(await agree(first, other))) leaf.refusal = RANKS_DIFFER;
  }
}

/** The value or the array that stands for a leaf in the tree. */
function join(leaf: Leaf, catalog: Catalog): unknown {
  const {
    entry: { name, tensor },
    shards,
    value,
    refusal,
  } = leaf;
  const hasPairs = tensor?.dtype === PAIRS;
  const dtype = hasPairs ? 'float4_e2m1fn' : (tensor?.dtype ?? 'object');
  const shape = hasPairs ? inPairs(tensor.shape, 1) : (tensor?.shape ?? []);
  const refuse = (reason: string): StoredArray =>
    catalog.addUnreadable(reason, dtype, tensor && shape);
  const lose = ({ file }: Shard, message: string): StoredArray => {
    const array = catalog.addArray(
      isDType(dtype) ? { shape, dtype } : { shape: [0], dtype: 'uint8' },
    );
    catalog.lose(array, file.name, message);
    return array;
  };
  if (refusal) return refuse(refusal);
  const damaged = allOf(leaf).find(({ damage }) => damage);
  if (damaged) return lose(damaged, damaged.damage as string);
  if (value) return value.tree;

  const tiles: Tile[] = [];
  for (const shard of shards) {
    const content = shard.content as Content;
    if ('unreadable' in content) return refuse(content.unreadable);
    const start = hasPairs ? inPairs(shard.start, 0) : shard.start;
    const expected = formatSpec({ dtype, shape: hasPairs ? inPairs(shard.shape, 1) : shard.shape });
    const found = formatSpec(content.type);
    if (found !== expected || (content.start && `${content.start}` !== `${start}`))
      return lose(
        shard,
        `it holds another shard, of ${found}, in place of ${formatBox(shard)} of ${dtype}`,
      );
    tiles.push({ type: content.type, chunks: content.chunks, start });
  }
  if (!isDType(dtype)) return refuse(unknownDtype(name, dtype).message);
  return tiles.length > 0
    ? catalog.addTiled({ shape, dtype }, tiles)
    : catalog.addArray({ shape, dtype });
}

/** `file` is the checkpoint's metadata, or that of any of its ranks. */
export async function readCheckpoint(
  files: Files,
  file: FoundFile,
  catalog: Catalog,
): Promise<Parsed> {
  const perRank = RANK_METADATA.test(file.name)
    ? await readAllRanks(files, file, catalog)
    : undefined;
  const { entries, fileNames } = perRank ?? (await readMetadata(files, file, catalog));
  const names = [...fileNames];
  const found = await findShards(files, file, names);
  for (const one of found) catalog.countFile(one);
  const fileOf = new Map(names.map((name, i) => [name, found[i]]));

  const gapHint = perRank && `; is ${rankMetadataName(perRank.ranks)} missing?`;
  const leaves = entries.map((entry) => {
    const leaf = toLeaf(entry, fileOf, perRank !== undefined);
    if (!entry.tensor || entry.ranksDiffer) return leaf;
    checkSize({ shape: entry.tensor.shape, dtype: 'uint8' });
    checkTiling(entry.name, entry.tensor.shape, leaf.shards, gapHint);
    return leaf;
  });
  await readContents(files, leaves, catalog);
  // Again, since values in memory were counted under their files' names.
  for (const one of found) catalog.countFile(one);
  if (perRank) await compareReplicas(files, leaves, catalog.storedBytes);

  const tree = nestLeaves(
    new Map(leaves.map((leaf) => [leaf.entry, join(leaf, catalog)])),
    catalog.budget,
  );
  const isChecked = ({ content }: Shard): boolean | undefined =>
    !content || 'unreadable' in content || content.isChecked;
  return {
    format: 'dcp',
    tree,
    dataArrays: leaves.flatMap(({ value }) => value?.dataArrays ?? []),
    hasChecksums: leaves.every(({ value, shards }) =>
      value ? value.hasChecksums : shards.every(isChecked),
    ),
  };
}
