// Recognises the checkpoints of torch.distributed.checkpoint (DCP). Their readers are loaded on demand.

import { CheckpointError } from '../../base/error.js';
import { lazily } from '../../base/plugin.js';
import type { Catalog } from '../../format/catalog.js';
import { type Files, type FoundFile, LAST_FILE_MISSING } from '../../format/files.js';
import { isPlaceholder, readHead, sniff, unreadable } from '../../format/sniff.js';
import type { Parsed } from '../../format/stored-tree.js';
import { readSafetensors } from '../safetensors.js';
import { DATA_FILE, METADATA, rankMetadataName, SHARD_FILE } from './names.js';
import { savedOffsetsOf } from './sharding-info.js';

export const dcpReaders = lazily(() => import('./dcp.js'));

/** A consolidated model, which is the one to open in a folder that has both. */
const CONSOLIDATED = ['model.safetensors', 'model.safetensors.index.json'];

/** Whether a file begins as the pickle of DCP's class `Metadata`. Other programs use the file's name too. */
export const isDcpMetadata = (head: Buffer): boolean =>
  head[0] === 0x80 &&
  /^.{2,13}torch\.distributed\.(_shard\.)?checkpoint\.metadata.{1,3}Metadata/s.test(
    head.toString('latin1', 0, 100),
  );

/** Reads the whole checkpoint that a file of metadata belongs to. */
export const readDcp = async (files: Files, file: FoundFile, catalog: Catalog): Promise<Parsed> =>
  (await dcpReaders()).readCheckpoint(files, file, catalog);

/** Reads a directory if it has DCP's metadata. This needs no listing. */
export async function readDcpByMetadata(
  files: Files,
  catalog: Catalog,
): Promise<Parsed | undefined> {
  const isFile = ({ kind }: FoundFile): boolean => kind === 'file';
  const file = (await files.find([METADATA, rankMetadataName(0)])).find(isFile);
  if (!file || !isDcpMetadata(await readHead(files, file))) return undefined;
  if ((await files.find(CONSOLIDATED)).some(isFile)) return undefined;
  return readDcp(files, file, catalog);
}

/** Reads a directory of ranks' safetensors files. Throws if it has ranks' files that lack their metadata. */
export async function readDcpByListing(
  files: Files,
  names: readonly string[],
  catalog: Catalog,
): Promise<Parsed | undefined> {
  if (CONSOLIDATED.some((name) => names.includes(name))) return undefined;
  const shards = names.filter((name) => SHARD_FILE.test(name));
  if (shards.length > 0) return (await dcpReaders()).readSafetensorsShards(files, shards, catalog);
  if (!names.some((name) => DATA_FILE.test(name))) return undefined;

  const isPerRank = !names.includes(METADATA) && names.some((name) => name.endsWith(METADATA));
  const [file] = await files.find([isPerRank ? rankMetadataName(0) : METADATA]);
  const content = file.kind === 'file' && sniff(await readHead(files, file), file.size);
  if (content && isPlaceholder(content)) throw unreadable(file, content);
  const message = content
    ? 'it is not the metadata of torch.distributed.checkpoint'
    : LAST_FILE_MISSING;
  throw new CheckpointError('CORRUPT', `${file.name}: ${message}`, {
    problems: [{ file: file.name, message }],
  });
}

/** Reads a safetensors file, unless it holds one rank's parts of tensors. */
export async function readWholeSafetensors(
  files: Files,
  file: FoundFile,
  catalog: Catalog,
): Promise<Parsed> {
  const parsed = await readSafetensors(files, file, catalog);
  const offsets = savedOffsetsOf(file, parsed);
  if (offsets && (SHARD_FILE.test(file.name) || [...offsets.values()].flat().some((at) => at > 0)))
    throw unreadable(file, 'distributed');
  return parsed;
}
