import { CheckpointError } from '../../base/error.js';
import type { Files, FoundFile } from '../files.js';
import { inNaturalOrder, listNames } from '../names.js';
import { UNFINISHED_MARK } from '../orbax/step.js';
import { kindOfDirectory } from './classify.js';
import { parseStepName, SET_ASIDE } from './names.js';

/** How many directories are looked into, the last first. */
const MAX_SEARCHED = 200;

/** For a directory that is to be read as one checkpoint: throws if it is a run, or holds checkpoints. */
export async function refuseRun(files: Files, entries: readonly FoundFile[]): Promise<void> {
  const directories = entries
    .filter(({ kind }) => kind === 'directory')
    .map(({ name }) => name)
    .filter((name) => !name.includes(UNFINISHED_MARK) && name !== SET_ASIDE)
    .sort(inNaturalOrder);
  const searched = directories.slice(-MAX_SEARCHED);
  const kinds = await Promise.all(searched.map((directory) => kindOf(files, directory)));
  const checkpoints = searched.filter((_, i) => kinds[i] === 'step' || kinds[i] === 'checkpoint');
  if (checkpoints.length === 0) return;
  const earlier = directories.slice(0, -MAX_SEARCHED).filter(parseStepName);
  throw new CheckpointError(
    'NOT_FOUND',
    checkpoints.every(parseStepName)
      ? `it is a run, with the steps ${listNames([...earlier, ...checkpoints])}; give one of those directories, such as ${checkpoints.at(-1)}, or use a CheckpointManager`
      : `it is one level too high; the checkpoints in it are ${listNames(checkpoints)}`,
  );
}

async function kindOf(files: Files, directory: string): Promise<string> {
  const list = (path: string): Promise<string[]> => files.list(path).catch(() => []);
  const names = await list(directory);
  const directories = names.includes('default')
    ? [{ name: 'default', names: await list(`${directory}/default`) }]
    : [];
  return kindOfDirectory({ names, directories });
}
