import { constants } from 'node:os';
import type { ErrorCode } from '../base/error.js';
import { fileNames } from '../engine/engine.js';
import type { StepFiles } from '../engine/records.js';
import { ARRAY_NOTES } from '../format/orbax-layout.js';
import {
  innerDirectoryOf,
  isAboutStep,
  isTreeHandler,
  parseStepMetadata,
  parseTime,
  type StepMetadata,
  UNFINISHED_MARK,
} from '../format/orbax-step.js';
import { typesOfJson } from '../format/python-json.js';
import { PYTHON_TYPES_FILE } from '../format/python-view.js';
import { sniff } from '../format/sniff.js';
import { isFileOfTree, isModelName, type Kind, kindOfDirectory } from './directory.js';
import {
  DEFAULT_ITEM,
  type ItemLayout,
  isItemName,
  mainItemAmong,
  type StepLayout,
} from './layout.js';
import { type Metrics, parseMetrics } from './metrics.js';
import { parseStepNotes, type StepNotes } from './notes.js';

export { type Kind, kindOfDirectory };

/** Whether a path can serve as a step. `sound` says nothing of its tensors, which were not read. */
type Condition = 'sound' | 'damaged' | 'unfinished' | 'foreign';

export interface Finding {
  readonly kind: Kind;
  readonly condition: Condition;
  /** Why it is not sound. The code is CORRUPT unless the files may well be whole, and cannot be read. */
  readonly problem?: { readonly code: ErrorCode; readonly message: string };
  /** The damage lies within items, so the others and the metrics can still be trusted. */
  readonly isOnlyInItems?: boolean;
  readonly layout: StepLayout;
  readonly metrics: Metrics;
  /** Whether Orbax has stored metrics with the step. It does not record what it ranked them by. */
  readonly isRankedByOrbax?: boolean;
  readonly notes: StepNotes;
  /** When its save began. */
  readonly time: Date | undefined;
  /** Equal for copies of one save. Empty if it has lost its metadata, or is too old to have any. */
  readonly saveId: string;
}

/** The engine lists no more directories of a step than this. */
const MOST_DIRECTORIES = 1000;

function kindOfFile(name: string, { head = Buffer.alloc(0), size }: StepFiles): Kind {
  const content = sniff(head, size);
  // Flax wrote each step as one such file before it used Orbax.
  if (content === 'msgpack' && !/\.[a-z]/i.test(name)) return 'checkpoint';
  if (content === 'part') return 'part';
  const isData = /^(npy|zip|archive|pickle|hdf5)$/.test(content);
  const isWeights = /^(safetensors|gguf)$/.test(content) || isModelName(name);
  return isWeights || (isData && /ckpt|checkpoint|step|epoch|^\d+(\.|$)/i.test(name))
    ? 'model'
    : 'other';
}

const NO_CONTENTS = {
  layout: { isPlain: false, main: undefined, items: new Map() },
  metrics: {},
  notes: {},
  time: undefined,
  saveId: '',
} as const;

const verdicts = {
  part: ['damaged', 'it is only part of a checkpoint, without any of its metadata files'],
  run: ['foreign', 'it is a run, with steps of its own'],
  folder: ['foreign', 'it is a folder of checkpoints'],
  model: ['foreign', "it holds another program's weights"],
  empty: ['unfinished', 'it is empty'],
  other: ['foreign', 'it is not a checkpoint'],
} as const;

const corrupt = (message: string): Finding['problem'] => ({ code: 'CORRUPT', message });

/** Says what the thing with this name and these files is, and whether it can serve as a step. */
export function classify(name: string, files: StepFiles): Finding {
  const isLoop = files.damage?.errno === constants.errno.ELOOP && files.names.length === 0;
  if (files.kind === 'brokenLink' || isLoop) {
    const problem = corrupt('it is a link to something that is not there');
    return { ...NO_CONTENTS, kind: 'other', condition: 'damaged', problem };
  }
  if (files.damage && files.names.length === 0)
    return { ...NO_CONTENTS, kind: 'other', condition: 'damaged', problem: files.damage };
  const kind = files.kind === 'file' ? kindOfFile(name, files) : kindOfDirectory(files, name);
  if (name.includes(UNFINISHED_MARK)) {
    const problem = corrupt('Orbax has not finished saving it');
    return { ...NO_CONTENTS, kind, condition: 'unfinished', problem };
  }
  if (kind === 'step' || kind === 'checkpoint') return examine(kind, files);
  const [condition, message] = verdicts[kind];
  return { ...NO_CONTENTS, kind, condition, problem: corrupt(message) };
}

function examine(kind: 'step' | 'checkpoint', files: StepFiles): Finding {
  let { damage }: { damage?: Finding['problem'] } = files;
  const attempt = <T>(file: string, parse: (text: string) => T, text: string): T => {
    try {
      return parse(damage ? '' : text);
    } catch {
      damage = corrupt(`${file} is not JSON, or is cut short`);
      return parse('');
    }
  };
  const orbax = attempt(
    fileNames().step,
    (text) => parseStepMetadata(Buffer.from(text)),
    files.stepText,
  );
  const notes = attempt('_STEP_NOTES', parseStepNotes, files.notesText);
  const metrics = attempt(fileNames().metrics, parseMetrics, files.metricsText);
  let layout = layoutOf(kind, files, orbax, notes);
  if (!files.isSealed && files.metricsText !== '')
    layout = {
      ...layout,
      metricTypes: attempt(
        fileNames().metrics,
        (text) => typesOfJson(text || '{}'),
        files.metricsText,
      ),
    };
  const time = parseTime(files.stepText, 'init');
  const saveId = files.stepText.match(/(?<=_timestamp_nsecs": ?)\d+/g)?.join() ?? '';
  const isRankedByOrbax =
    !files.isSealed && (orbax.handlers.has('metrics') || files.metricsText !== '');
  const found = { kind, layout, metrics, isRankedByOrbax, notes, time, saveId };

  const sign = damage ? undefined : signOfUnfinishedSave(files, orbax);
  if (sign) return { ...found, condition: 'unfinished', problem: corrupt(sign) };
  damage ??= lossOfOwnFiles(files, orbax);
  if (damage) return { ...found, condition: 'damaged', problem: damage };
  const problem = files.loss ?? lossInItems(files, layout);
  if (problem) return { ...found, condition: 'damaged', problem, isOnlyInItems: true };
  return { ...found, condition: 'sound' };
}

function layoutOf(kind: Kind, files: StepFiles, orbax: StepMetadata, notes: StepNotes): StepLayout {
  const contents = new Map(files.directories.map(({ name, names }) => [name, names]));
  const isPlain = kind === 'checkpoint';
  let handlers: Iterable<readonly [string, string]> = orbax.handlers;
  if (isPlain) handlers = [...Object.entries(notes.items ?? {}), [DEFAULT_ITEM, orbax.handler]];
  else if (orbax.handlers.size === 0) handlers = [...contents.keys()].map((name) => [name, '']);

  const items = new Map<string, ItemLayout>();
  for (const [name, handler] of handlers) {
    if (!isItemName(name) || isAboutStep(name, handler)) continue;
    const isStepItself = isPlain && name === DEFAULT_ITEM;
    const all = isStepItself ? files.names : (contents.get(name) ?? []);
    const names = all.filter((file) => !file.startsWith('.') && file !== fileNames().seal);
    const isLoose =
      !isStepItself &&
      names.length > 0 &&
      (handler === '' || !isTreeHandler(handler)) &&
      !names.some((file) => isFileOfTree(file) || /^(checkpoint|d|\w+_random_key)$/.test(file));
    const mayHaveKeys = names.includes(ARRAY_NOTES) || innerDirectoryOf(handler) !== undefined;
    const isOwnTree = names.some(
      files.isSealed ? isFileOfTree : (file) => file === fileNames().tree,
    );
    items.set(name, isLoose ? { handler, files: names } : { handler, mayHaveKeys, isOwnTree });
  }
  const main = isPlain ? DEFAULT_ITEM : (notes.main ?? mainItemAmong(items, !files.isSealed));
  if (!files.isSealed) return { isPlain, main, items, typesIn: 'items' };
  return {
    isPlain,
    main,
    items,
    ...(files.names.includes(PYTHON_TYPES_FILE) && { typesIn: 'file' }),
  };
}

/** Where Orbax cannot rename, it writes a step in place, and commits it with one more file. */
function signOfUnfinishedSave(files: StepFiles, orbax: StepMetadata): string | undefined {
  const { seal, step } = fileNames();
  if (files.names.includes(seal) || orbax.writer === 'tensorkeep') return undefined;
  if (orbax.isUnfinished) return `Orbax has not finished saving it: ${step} has no time of commit`;
  const pending = files.names.find((name) => name.includes(UNFINISHED_MARK));
  if (pending) return `Orbax has not finished saving it: it holds ${pending}`;
  const commitsByFile = files.directories.some(
    ({ names }) => names.includes(seal) && !names.includes(fileNames().tree),
  );
  return commitsByFile && orbax.writer === 'orbax'
    ? `Orbax has not finished saving it: its items have a ${seal}, and it has none`
    : undefined;
}

/** Orbax's steps have no seal, and its oldest no metadata either. Ours always have both. */
function lossOfOwnFiles(files: StepFiles, orbax: StepMetadata): Finding['problem'] {
  const { seal, step, tree } = fileNames();
  if (files.isSealed) return undefined;
  const hasOwnItem = files.directories.some(({ names }) => names.includes(tree));
  const isOurs =
    orbax.writer === 'tensorkeep' ||
    files.names.some((name) => name === tree || name === '_CHECKSUMS' || name === '_STEP_NOTES') ||
    (hasOwnItem && orbax.writer === undefined);
  if (!isOurs) return undefined;
  if (files.names.includes(seal)) return corrupt(`${seal} is not the seal that it was saved with`);
  return corrupt(
    files.names.includes(step) ? `it has lost ${seal}` : `it has lost ${seal} and ${step}`,
  );
}

/** What a listing shows to be missing. The engine has already compared each seal with its files. */
function lossInItems(files: StepFiles, layout: StepLayout): Finding['problem'] {
  if (files.kind === 'file') return undefined;
  if (layout.items.size === 0 && files.directories.length === 0) return corrupt('it has no items');
  const { seal, orbaxTree, manifest } = fileNames();
  const contents = new Map(files.directories.map(({ name, names }) => [name, names]));
  for (const [item, { handler, files: looseFiles, isOwnTree }] of layout.items) {
    const isStepItself = layout.isPlain && item === layout.main;
    const names = isStepItself ? files.names : contents.get(item);
    if (!names && files.isSealed && contents.size === MOST_DIRECTORIES) continue;
    if (!names && !isTreeHandler(handler) && files.names.includes(item)) continue; // It may be empty.
    if (!names) return corrupt(`it has lost its item ${item}`);
    if (looseFiles || !(isTreeHandler(handler) || isOwnTree)) continue;
    // Early versions of Orbax kept the tree in `checkpoint`.
    const needed = files.isSealed ? [seal] : names.includes('checkpoint') ? [] : [orbaxTree];
    if (names.some((name) => name === 'd' || name.startsWith('ocdbt.process_')))
      needed.push(manifest);
    const lost = needed.find((name) => !names.includes(name));
    if (lost) return corrupt(`${isStepItself ? '' : `${item}/`}${lost} is missing`);
  }
  return undefined;
}
