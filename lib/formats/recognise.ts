import { CheckpointError } from '../base/error.js';
import { fileNames } from '../engine/engine.js';
import type { Catalog } from './catalog.js';
import { chooseFile } from './directory.js';
import { decodeText, type Files, type FoundFile, fieldsOf, startOf } from './files.js';
import { isJsonItem, readLooseItem, readStepNotes, type StepNotes } from './orbax/step.js';
import { readOrbaxTree } from './orbax/tree.js';
import { readerOf } from './readers.js';
import { isReadable, SNIFFED_BYTES, sniffFile, unreadable } from './sniff.js';
import type { Parsed } from './stored-tree.js';

/** Reads a file by what it holds, whatever its name. */
export async function readFile(files: Files, file: FoundFile, catalog: Catalog): Promise<Parsed> {
  const [head] = await files.read([startOf(file, SNIFFED_BYTES)]);
  let content = sniffFile(head, file);
  // What makes JSON an index may come anywhere in it.
  if (content === 'unknown' && /^\s*[[{]\s*[{"]/.test(decodeText(head))) content = 'index';
  if (!isReadable(content)) throw unreadable(file, content);
  return (await readerOf(content))(files, file, catalog);
}

async function holdsZarrArray(files: Files, entries: readonly FoundFile[]): Promise<boolean> {
  const directories = entries.filter(({ kind }) => kind === 'directory');
  const documents = directories.flatMap(({ name }) => [`${name}/.zarray`, `${name}/zarr.json`]);
  return (await files.find(documents)).some(({ kind }) => kind === 'file');
}

/** Reads a directory, unless it is a step: the caller then opens each of its items. */
export async function readDirectory(
  files: Files,
  catalog: Catalog,
  isItem: boolean,
): Promise<Parsed | StepNotes> {
  const [treeFile, stepFile, defaultItem, manifest] = await files.find([
    fileNames().orbaxTree,
    fileNames().step,
    `default/${fileNames().orbaxTree}`,
    fileNames().manifest,
  ]);
  const notes = await readStepNotes(files, catalog);
  if (treeFile.kind === 'file') {
    const parsed = await readOrbaxTree(files, catalog);
    const metadata = { ...fieldsOf(notes.metadata), ...fieldsOf(parsed.metadata) };
    return { ...parsed, metadata, committedAt: notes.committedAt };
  }
  if (!isItem && (notes.handlers.size > 0 || defaultItem.kind === 'file')) return notes;

  const names = (await files.list('')).filter(
    (name) => !name.startsWith('.') && name !== fileNames().step && name !== fileNames().seal,
  );
  const entries = await files.find(names);
  // Early versions of Orbax kept the tree in this file.
  const aggregate = entries.find(({ name, kind }) => name === 'checkpoint' && kind === 'file');
  if (aggregate && (isItem || manifest.kind === 'file')) return readFile(files, aggregate, catalog);
  const isOfTree =
    manifest.kind === 'file' ||
    names.includes('_sharding') ||
    names.includes('_strings.json') ||
    ((isItem || stepFile.kind === 'file') && (await holdsZarrArray(files, entries)));
  if (isOfTree)
    throw new CheckpointError(
      'CORRUPT',
      `${fileNames().orbaxTree}: the file is missing, so the save did not finish or the copy is not whole`,
    );
  if ((isItem && names.length > 0) || (isJsonItem(names) && entries[0].kind === 'file'))
    return readLooseItem(files, entries, catalog);
  if (!isItem && stepFile.kind === 'file' && entries.some(({ kind }) => kind === 'directory'))
    return notes;
  return readFile(files, await chooseFile(files, entries), catalog);
}
