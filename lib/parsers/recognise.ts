import { CheckpointError } from '../base/error.js';
import { lazily } from '../base/plugin.js';
import { inNaturalOrder, listNames } from '../base/text.js';
import { fileNames } from '../engine/engine.js';
import type { Catalog } from '../format/catalog.js';
import {
  decodeText,
  type Files,
  type FoundFile,
  fieldsOf,
  joinName,
  LAST_FILE_MISSING,
} from '../format/files.js';
import {
  isJsonItem,
  readLooseItem,
  readStepMetadata,
  type StepMetadata,
  UNFINISHED_MARK,
} from '../format/orbax-step.js';
import { isReadable, readHead, sniffFile, unreadable } from '../format/sniff.js';
import type { Parsed } from '../format/stored-tree.js';
import {
  holdsCheckpoint,
  isIndexName,
  kindOfDirectory,
  type Listing,
  roleOf,
} from '../run/directory.js';
import { parseStepName, SET_ASIDE } from '../run/layout.js';
import { isDcpMetadata, readDcp, readDcpByListing, readDcpByMetadata } from './dcp/detect.js';
import { readOrbaxTree } from './orbax.js';
import { readerOf } from './readers.js';
import { ZARR_DOCUMENTS } from './zarr-store.js';

export { explainPlaceholders } from './placeholders.js';

/** How many directories are looked into. */
const MAX_SEARCHED = 200;

export const modelFolder = lazily(() => import('./model-folder.js'));

/** Reads a file by what it holds, whatever its name. */
export async function readFile(files: Files, file: FoundFile, catalog: Catalog): Promise<Parsed> {
  const head = await readHead(files, file);
  if (isDcpMetadata(head)) return readDcp(files, file, catalog);
  let content = sniffFile(head, file);
  // What makes JSON an index may come anywhere in it.
  if (content === 'unknown' && /^\s*[[{]\s*[{"]/.test(decodeText(head))) content = 'index';
  if (!isReadable(content)) throw unreadable(file, content);
  return (await readerOf(content))(files, file, catalog);
}

async function holdsZarrArray(files: Files, directories: readonly string[]): Promise<boolean> {
  const documents = directories.flatMap((name) => ZARR_DOCUMENTS.map((one) => `${name}/${one}`));
  return (await files.find(documents)).some(({ kind }) => kind === 'file');
}

/** Reads a directory, unless it is a step: the caller then opens each of its items. `name` is its own. */
export async function readDirectory(
  files: Files,
  catalog: Catalog,
  isItem: boolean,
  name = '',
): Promise<Parsed | StepMetadata> {
  const [treeFile, stepFile, defaultItem, manifest] = await files.find([
    fileNames().orbaxTree,
    fileNames().step,
    `default/${fileNames().orbaxTree}`,
    fileNames().manifest,
  ]);
  const stated = await readStepMetadata(files, catalog);
  if (treeFile.kind === 'file') {
    const parsed = await readOrbaxTree(files, catalog);
    const metadata = { ...fieldsOf(stated.metadata), ...fieldsOf(parsed.metadata) };
    return { ...parsed, metadata, committedAt: stated.committedAt };
  }
  // A web server has no listings, so what shows a step at once goes first.
  if (!isItem && (stated.handlers.size > 0 || defaultItem.kind === 'file')) return stated;
  const distributed = !isItem && (await readDcpByMetadata(files, catalog));
  if (distributed) return distributed;

  // A tree file of ours would have had the engine open the directory, so this one is no plain file.
  const all = (await files.list('')).filter((name) => name !== fileNames().tree);
  const names = all.filter(
    (name) => !name.startsWith('.') && name !== fileNames().step && name !== fileNames().seal,
  );
  const entries = await files.find(names);
  // Early versions of Orbax kept the tree in this file.
  const aggregate = entries.find(({ name, kind }) => name === 'checkpoint' && kind === 'file');
  if (aggregate && (isItem || manifest.kind === 'file')) return readFile(files, aggregate, catalog);
  const directories = entries.filter(({ kind }) => kind === 'directory').map(({ name }) => name);
  // An unzipped archive of TorchScript has several pickles, and this one leads to the others.
  const pickle = entries.find(({ name, kind }) => name === 'data.pkl' && kind === 'file');
  if (pickle && names.includes('constants.pkl')) return readFile(files, pickle, catalog);
  const finished = directories
    .filter((name) => !name.includes(UNFINISHED_MARK) && name !== SET_ASIDE)
    .sort(inNaturalOrder);
  const inner = await listEach(files, isItem ? [] : finished.slice(-MAX_SEARCHED));
  const kind = kindOfDirectory({ names: all, directories: inner }, name);
  if (
    kind === 'checkpoint' ||
    ((isItem || stepFile.kind === 'file') && (await holdsZarrArray(files, directories)))
  ) {
    throw new CheckpointError('CORRUPT', `${fileNames().orbaxTree}: ${LAST_FILE_MISSING}`);
  }
  if ((isItem && names.length > 0) || (isJsonItem(names) && entries[0].kind === 'file'))
    return readLooseItem(files, entries, catalog);
  if (kind === 'step' && directories.length > 0) return stated;
  const checkpoints = inner.filter(holdsCheckpoint).map(({ name }) => name);
  if (checkpoints.length > 0)
    throw tooHigh(checkpoints, finished.slice(0, -MAX_SEARCHED).filter(parseStepName));

  const sharded = await readDcpByListing(files, all, catalog);
  if (sharded) return sharded;
  const { findModel } = await modelFolder();
  const model = await findModel(files, entries, () => searchBelow(files, finished));
  if (model) return readFile(files, model, catalog);
  const below = await searchBelow(files, finished);
  const pending = directories.filter((name) => name.includes(UNFINISHED_MARK));
  let hint = '';
  if (below.length > 0) hint = `, but may be too high: try ${listNames(below)}`;
  else if (pending.length > 0) hint = `, only what Orbax has not finished: ${listNames(pending)}`;
  throw new CheckpointError('NOT_FOUND', `the directory holds no checkpoint${hint}`);
}

function listEach(files: Files, directories: readonly string[]): Promise<Listing['directories']> {
  return Promise.all(
    directories.map(async (name) => ({ name, names: await files.list(name).catch(() => []) })),
  );
}

/** `earlier` are named like steps, and were not looked into. */
function tooHigh(checkpoints: readonly string[], earlier: readonly string[]): CheckpointError {
  return new CheckpointError(
    'NOT_FOUND',
    checkpoints.every(parseStepName)
      ? `it is a run, with the steps ${listNames([...earlier, ...checkpoints])}; give one of those directories, such as ${checkpoints.at(-1)}, or put /latest after the run's path`
      : `it is one level too high; the checkpoints in it are ${listNames(checkpoints)}`,
  );
}

/** Finds directories for a hint. Breadth first, and as deep as a snapshot lies in a Hugging Face cache. */
async function searchBelow(files: Files, level: readonly string[], depth = 3): Promise<string[]> {
  const listed = await listEach(files, depth > 0 ? level.slice(0, MAX_SEARCHED) : []);
  const hits = listed.filter(
    (one) => holdsCheckpoint(one) || one.names.some((name) => roleOf(name) || isIndexName(name)),
  );
  if (hits.length > 0 || listed.length === 0) return hits.map(({ name }) => name);
  const next = listed.flatMap(({ name: directory, names }) =>
    names.filter((name) => !name.startsWith('.')).map((name) => joinName(directory, name)),
  );
  return searchBelow(files, next, depth - 1);
}
