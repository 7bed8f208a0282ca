import { CheckpointError } from '../base/error.js';
import { fileNames } from '../engine/engine.js';
import { type Files, type FoundFile, inBatches, joinName, startOf } from './files.js';
import { UNFINISHED_MARK } from './orbax/step.js';
import { type Content, isReadable, SNIFFED_BYTES, sniffFile, unreadable } from './sniff.js';

/** How much is looked at in search of a hint. */
const MAX_SEARCHED = 200;

/** Names decide only which file an error speaks of, and what a hint points at. */
const WEIGHTS_NAME = /\.(safetensors|npy|npz|msgpack|pt|pth|bin|ckpt|pkl|h5|gguf)$|\.index\.json$/;

const inNaturalOrder = new Intl.Collator('en', { numeric: true }).compare;

function listNames(names: readonly string[]): string {
  const sorted = names.toSorted(inNaturalOrder);
  return sorted.length > 20
    ? `${sorted.length - 20} earlier ones, and ${sorted.slice(-20).join(', ')}`
    : sorted.join(', ');
}

/** Those of the directories that are checkpoints or steps, ours or Orbax's. */
async function findCheckpoints(files: Files, directories: readonly string[]): Promise<string[]> {
  const marks = [fileNames().step, fileNames().orbaxTree, `default/${fileNames().orbaxTree}`];
  const finished = directories.filter((name) => !name.includes(UNFINISHED_MARK));
  const found = await files.find(
    finished.flatMap((name) => marks.map((mark) => `${name}/${mark}`)),
  );
  return finished.filter((_, i) =>
    marks.some((_, j) => found[i * marks.length + j].kind === 'file'),
  );
}

/** Breadth first, a few levels down: as deep as a snapshot lies in a Hugging Face cache. */
async function searchBelow(files: Files, top: readonly string[]): Promise<string[]> {
  let level = top;
  for (let depth = 0; depth < 3; depth++) {
    const hits: string[] = [];
    const next: string[] = [];
    for (const directory of level.slice(0, MAX_SEARCHED)) {
      const names = await files.list(directory).catch(() => []);
      if (
        names.some(
          (name) =>
            name === fileNames().step || name === fileNames().orbaxTree || WEIGHTS_NAME.test(name),
        )
      )
        hits.push(directory);
      const visible = names.filter((name) => !name.startsWith('.')).slice(0, MAX_SEARCHED);
      next.push(...visible.map((name) => joinName(directory, name)));
    }
    if (hits.length > 0) return hits;
    level = next;
  }
  return [];
}

interface Sniffed {
  readonly file: FoundFile;
  readonly content: Content;
  readonly listsSafetensors: boolean;
}

async function sniffAll(files: Files, entries: readonly FoundFile[]): Promise<Sniffed[]> {
  const all: Sniffed[] = [];
  for (const batch of inBatches(entries.filter(({ kind }) => kind === 'file'))) {
    const heads = await files.read(batch.map((file) => startOf(file, SNIFFED_BYTES)));
    batch.forEach((file, i) => {
      const listsSafetensors = heads[i]
        .toString('latin1')
        .replaceAll('\0', '')
        .includes('.safetensors');
      all.push({ file, content: sniffFile(heads[i], file), listsSafetensors });
    });
  }
  return all;
}

/** A model's directory often has the same weights in several formats, and then safetensors counts. */
function candidatesAmong(all: readonly Sniffed[]): Sniffed[] {
  const preferences: ((one: Sniffed) => boolean)[] = [
    ({ content, listsSafetensors }) => content === 'index' && listsSafetensors,
    ({ file }) => file.name.endsWith('.safetensors.index.json'),
    ({ content }) => content === 'safetensors',
    // These say why the weights are not there.
    ({ file, content }) => !isReadable(content) && file.name.endsWith('.safetensors'),
    ({ content }) => isReadable(content) && content !== 'index',
    ({ content }) => content === 'index',
  ];
  return preferences.map((test) => all.filter(test)).find((found) => found.length > 0) ?? [];
}

/** The one file that stands for a directory that is no checkpoint itself. Throws a hint if there is none. */
export async function chooseFile(files: Files, entries: readonly FoundFile[]): Promise<FoundFile> {
  const directories = entries.filter(({ kind }) => kind === 'directory').map(({ name }) => name);
  const checkpoints = await findCheckpoints(files, directories);
  if (checkpoints.length > 0) {
    const latest = checkpoints.toSorted(inNaturalOrder).at(-1);
    const isRun = checkpoints.every((name) => /\d$/.test(name));
    throw new CheckpointError(
      'NOT_FOUND',
      isRun
        ? `it is a run, with the steps ${listNames(checkpoints)}; give one of those directories, such as ${latest}, or use a CheckpointManager`
        : `it is one level too high; the checkpoints in it are ${listNames(checkpoints)}`,
    );
  }

  const all = await sniffAll(files, entries);
  const candidates = candidatesAmong(all);
  if (candidates.length === 1 || candidates.some(({ content }) => !isReadable(content))) {
    const [{ file, content }] = candidates;
    if (!isReadable(content) || !/-\d+-of-0*([2-9]|[1-9]\d+)\./.test(file.name)) return file;
  }
  if (candidates.length > 0) {
    const names = candidates.map(({ file }) => file.name);
    const areShards = names.every((name) => /-\d+-of-\d+\./.test(name));
    throw new CheckpointError(
      'NOT_FOUND',
      areShards
        ? `it has shards (${listNames(names)}) but not their index file; fetch that too, or give one of the shards`
        : `it holds several checkpoints; give one of ${listNames(names)}`,
    );
  }
  const accident = all.find(
    ({ file, content }) =>
      content === 'lfs' || (content !== 'unknown' && WEIGHTS_NAME.test(file.name)),
  );
  if (accident) throw unreadable(accident.file, accident.content);

  const pending = directories.filter((name) => name.includes(UNFINISHED_MARK));
  const below = await searchBelow(
    files,
    directories.filter((name) => !pending.includes(name)),
  );
  let hint = '';
  if (below.length > 0) hint = `, but may be too high: try ${listNames(below)}`;
  else if (pending.length > 0) hint = `, only what Orbax has not finished: ${listNames(pending)}`;
  throw new CheckpointError('NOT_FOUND', `the directory holds no checkpoint${hint}`);
}
