import { CheckpointError } from '../base/error.js';
import { fileNames } from '../engine/engine.js';
import { type Files, type FoundFile, joinName } from './files.js';
import { listNames } from './names.js';
import { UNFINISHED_MARK } from './orbax/step.js';
import { lazily } from './readers.js';
import { refuseRun } from './run/refuse-run.js';

/** How much is looked at in search of a hint. */
const MAX_SEARCHED = 200;

/** What a hint points at. */
const WEIGHTS_NAME =
  /\.(safetensors|npy|npz|msgpack|pt|pth|bin|ckpt|pkl|h5|gguf|onnx)$|(\.index|^model)\.json$/;

export const modelFolder = lazily(() => import('./model-folder.js'));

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
  await refuseRun(files, entries);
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
