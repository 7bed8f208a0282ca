// The one place that decides what a directory is. It goes by names alone.

import { fileNames } from '../engine/engine.js';
import type { StepFiles } from '../engine/records.js';
import { DEFAULT_ITEM, MAIN_ITEMS, parseStepName } from './layout.js';

const SUFFIXES = {
  /** Weights, in a format that is read or that has a refusal of its own. */
  weights: 'safetensors msgpack pt pth ckpt gguf onnx distcp',
  /** Weights, in a format that is never read. */
  otherWeights: 'h5 keras tflite ot pt2 nemo',
  /** Weights or data, in a format that is read. */
  arrays: 'npy npz',
  /** Weights or data, in a format that is never read. */
  otherData: 'hdf5 pb',
  /** Anything at all, so that only the stem or the contents can tell. */
  bytes: 'bin pkl tar',
} as const;

type Role = keyof typeof SUFFIXES;

const roles = new Map(
  Object.entries(SUFFIXES).flatMap(([role, suffixes]) =>
    suffixes.split(' ').map((suffix) => [`.${suffix}`, role as Role]),
  ),
);

export const roleOf = (name: string): Role | undefined =>
  roles.get(name.slice(name.lastIndexOf('.')));

export const isIndexName = (name: string): boolean =>
  /\.index(\.\w+)?\.json$|^model(_index)?\.json$/.test(name);

/** Whether the name alone shows a file to be a model's, and not data. */
export function isModelName(name: string): boolean {
  const role = roleOf(name);
  return (
    role === 'weights' ||
    role === 'otherWeights' ||
    (role === 'bytes' && name.startsWith('pytorch_model'))
  );
}

/**
 * What a path holds. A `step` has items, each in a directory; a `checkpoint` is one tree; a `part` is
 * only some files of either; a `folder` holds checkpoints that are neither its steps nor its items;
 * and a `model` is weights in a format that no run is made of.
 */
export type Kind = 'step' | 'checkpoint' | 'part' | 'run' | 'folder' | 'model' | 'empty' | 'other';

/** A directory's names, and those of the directories in it. */
export type Listing = Pick<StepFiles, 'names' | 'directories'>;

type Inner = Listing['directories'][number];

export const isFileOfTree = (name: string): boolean =>
  name === fileNames().tree ||
  name === fileNames().orbaxTree ||
  name === fileNames().manifest ||
  /^(_CHECKSUMS|_sharding|_strings\.json|array_metadatas|ocdbt\.process_\d+)$/.test(name);

const isFileOfStep = (name: string): boolean =>
  name === fileNames().step || name === fileNames().seal || name === '_STEP_NOTES';

/** Whether a directory is a checkpoint or a step. Orbax's oldest steps have nothing but their item. */
export const holdsCheckpoint = ({ name, names }: Inner): boolean =>
  names.some((file) => isFileOfTree(file) || isFileOfStep(file)) ||
  (names.includes(DEFAULT_ITEM) && parseStepName(name) !== undefined);

const holdsMetrics = ({ name, names }: Inner): boolean =>
  names.some((file) => `${name}/${file}` === fileNames().metrics);

const isRemnant = (inner: Inner): boolean =>
  inner.name === 'd'
    ? inner.names.some((name) => /^[0-9a-f]{16,}(\.\d+|\.index|\.fingerprints)?$/.test(name))
    : inner.names.includes('d') || holdsMetrics(inner);

/** Whether the checkpoints in a directory that has no file of a step are its items all the same. */
function areItems(
  checkpoints: readonly Inner[],
  { names, directories }: Listing,
  own: string,
): boolean {
  if (directories.some(holdsMetrics) || /^\d+$|(^|_)(ckpt|checkpoint|step)_\d+$/.test(own))
    return true;
  if (parseStepName(own) && checkpoints.some(({ name }) => MAIN_ITEMS.includes(name))) return true;
  // Orbax gives a tree that is saved by itself the file of a step, and an item none.
  const standsAlone = (file: string): boolean =>
    file === fileNames().step || file === fileNames().tree;
  const holdsSteps = (inner: Inner): boolean => inner.names.some((name) => /(^|_)\d+$/.test(name));
  return (
    !names.some(isModelName) &&
    !directories.some((inner) =>
      checkpoints.includes(inner) ? inner.names.some(standsAlone) : holdsSteps(inner),
    )
  );
}

/** `name` is the directory's own. It helps to tell a step that has lost all its files from a folder. */
export function kindOfDirectory(listing: Listing, name = ''): Kind {
  const { names, directories } = listing;
  if (names.some(isFileOfTree)) return 'checkpoint';
  const checkpoints = directories.filter(holdsCheckpoint);
  // Where a marker commits, an exported model has a seal too, and its directories are no items.
  const isExport = names.some(isModelName) && checkpoints.length === 0;
  if (names.some((file) => isFileOfStep(file) && !(isExport && file === fileNames().seal)))
    return 'step';
  if (checkpoints.some((inner) => inner.name === DEFAULT_ITEM)) return 'step';
  if (checkpoints.some((inner) => parseStepName(inner.name))) return 'run';
  if (checkpoints.length > 0) return areItems(checkpoints, listing, name) ? 'step' : 'folder';
  if (directories.some(isRemnant)) return 'part';
  // Flax's steps may be files, which only their names give away.
  if (names.some((file) => /^(checkpoint|ckpt)_\d+$/.test(file))) return 'run';
  if (names.some(isModelName)) return 'model';
  return names.every((file) => file.startsWith('.')) ? 'empty' : 'other';
}
