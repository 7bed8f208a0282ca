import { CheckpointError } from '../base/error.js';
import { fileNames } from '../engine/engine.js';
import { type Files, type FoundFile, joinName } from './files.js';
import { inNaturalOrder, listNames } from './names.js';
import { UNFINISHED_MARK } from './orbax/step.js';
import { lazily } from './readers.js';

/** How much is looked at in search of a hint. */
const MAX_SEARCHED = 200;

/** What a hint points at. */
const WEIGHTS_NAME =
  /\.(safetensors|npy|npz|msgpack|pt|pth|bin|ckpt|pkl|h5|gguf|onnx)$|(\.index|^model)\.json$/;

export const modelFolder = lazily(() => import('./model-folder.js'));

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

  const pending = directories.filter((name) => name.includes(UNFINISHED_MARK));
  const finished = directories.filter((name) => !name.includes(UNFINISHED_MARK));
  const { findModel } = await modelFolder();
  const model = await findModel(files, entries, () => searchBelow(files, finished));
  if (model) return model;

  const below = await searchBelow(files, finished);
  let hint = '';
  if (below.length > 0) hint = `, but may be too high: try ${listNames(below)}`;
  else if (pending.length > 0) hint = `, only what Orbax has not finished: ${listNames(pending)}`;
  throw new CheckpointError('NOT_FOUND', `the directory holds no checkpoint${hint}`);
}
