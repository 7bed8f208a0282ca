// An Orbax step: its metadata file, its items, and the handlers that wrote them.

import { types } from 'node:util';
import { CheckpointError } from '../base/error.js';
import { limits } from '../base/options.js';
import { engine, fileNames } from '../engine/engine.js';
import type { Document } from '../engine/records.js';
import type { Catalog } from './catalog.js';
import {
  decodeJson,
  decodeText,
  type Files,
  type FoundFile,
  fieldsOf,
  readJson,
  wholeOf,
} from './files.js';
import { GUARD, orbaxString } from './orbax-layout.js';
import type { Parsed } from './stored-tree.js';

/** The classes by which Orbax writes and reads the items of a step, as _CHECKPOINT_METADATA names them. */

const PACKAGE = 'orbax.checkpoint._src.handlers';

export const TREE_HANDLER = `${PACKAGE}.standard_checkpoint_handler.StandardCheckpointHandler`;
export const JSON_HANDLER = `${PACKAGE}.json_checkpoint_handler.JsonCheckpointHandler`;
export const GUARD_HANDLER = `${PACKAGE}.composite_checkpoint_handler.CompositeCheckpointHandler`;

/** The file in which the handler for JSON keeps its value. */
export const JSON_FILE = 'metadata';

const classOf = (handler: string): string => handler.slice(handler.lastIndexOf('.') + 1);

/** True also of '', since steps that are too old to name their handlers mostly hold trees. */
export const isTreeHandler = (handler: string): boolean =>
  /^((Standard|PyTree)(Checkpoint)?Handler)?$/.test(classOf(handler));

export const isJsonHandler = (handler: string): boolean =>
  /^Json(Checkpoint)?Handler$/.test(classOf(handler));

/** The names under which Orbax's handlers for JSON save by default. */
export const isJsonFileName = (name: string): boolean => name === JSON_FILE || name === 'data.json';

/** Whether a file of an item that is no tree is read as JSON. */
export const holdsJson = (name: string): boolean => name === JSON_FILE || name.endsWith('.json');

/** Whether the item is one leaf, which the v1 API of Orbax 0.11 puts into a list. */
export const listsOneLeaf = (handler: string): boolean => handler.includes('.leaf_handler.');

const INNER_DIRECTORIES = new Map([
  ['JaxRandomKeyCheckpointHandler', 'jax_random_key'],
  ['NumpyRandomKeyCheckpointHandler', 'np_random_key'],
]);

/** The handlers for random keys put their tree in this directory, and some JSON in another beside it. */
export const innerDirectoryOf = (handler: string): string | undefined =>
  INNER_DIRECTORIES.get(classOf(handler));

/** Whether the item is one array, which Orbax puts into a tree of one leaf. */
export const wrapsOneArray = (handler: string): boolean =>
  /^(Array|JaxRandomKey)CheckpointHandler$/.test(classOf(handler));

/**
 * Whether an entry of a step is about the step, and no part of what was saved: a manager's metrics,
 * the guard, or the `descriptor` that some builds of Orbax name, with or without writing it.
 */
export function isAboutStep(name: string, handler: string): boolean {
  if (name === 'metrics') return /Json|Metrics|^$/.test(classOf(handler));
  if (name === GUARD) return true;
  return name === 'descriptor' && /Descriptor/.test(classOf(handler));
}

export interface StepFacts {
  /** Orbax's class for each item; or for the tree, if the step is a plain checkpoint. */
  readonly handlers: Readonly<Record<string, string>> | string;
  readonly time: Date;
}

/**
 * Orbax's metadata file for a checkpoint or a step. `metadata` holds no tensors, classes or cycles.
 */
export function stepDocument(metadata: unknown, step?: StepFacts): Document {
  const custom = JSON.stringify(metadata, toPlainJson);
  if (Buffer.byteLength(custom) > limits.metadataBytes) {
    throw new CheckpointError(
      'LIMIT',
      `The metadata takes more than ${limits.metadataBytes / 2 ** 20} MiB`,
    );
  }
  const now = BigInt(step?.time.getTime() ?? Date.now()) * 1_000_000n;
  const start = '{"commit_timestamp_nsecs":';
  const text =
    `${start}${'1'.repeat(19)},"init_timestamp_nsecs":${now},"item_handlers":${JSON.stringify(step?.handlers ?? TREE_HANDLER)},` +
    `"metrics":{},"performance_metrics":{},"custom_metadata":${custom}}`;
  if (text.length > 2 ** 20) decodeJson(fileNames().step, Buffer.from(text)); // It must fit a reader's budget.
  return { name: fileNames().step, parts: [Buffer.from(text)], timestampAt: start.length };
}

function toPlainJson(_key: string, value: unknown): unknown {
  if (types.isMap(value) || types.isSet(value)) return [...value];
  if (typeof value === 'bigint' || (typeof value === 'number' && !Number.isFinite(value)))
    return orbaxString(value);
  return value;
}

/** When a save began or was committed, from the text of a step document. */
export function parseTime(stepText: string, of: 'init' | 'commit'): Date | undefined {
  const digits = new RegExp(`"${of}_timestamp_nsecs": ?(\\d{7,19})\\b`).exec(stepText)?.[1];
  return digits === undefined ? undefined : new Date(Number(digits.slice(0, -6)));
}

export const UNFINISHED_MARK = '.orbax-checkpoint-tmp';

/** What a directory's _CHECKPOINT_METADATA says. */
export interface StepMetadata {
  /** The class that wrote each item, if the directory is a step. */
  readonly handlers: ReadonlyMap<string, string>;
  /** The class that wrote it, if the directory is one tree. */
  readonly handler: string;
  /** The program that wrote the step's metadata file, or nothing if there is no such file. */
  readonly writer: 'tensorkeep' | 'orbax' | undefined;
  readonly metadata: unknown;
  readonly committedAt: Date | undefined;
  readonly isUnfinished: boolean;
}

export function parseStepMetadata(bytes: Buffer): StepMetadata {
  const json = fieldsOf(bytes.length === 0 ? {} : decodeJson(fileNames().step, bytes));
  const handlers = Object.entries(fieldsOf(json.item_handlers));
  const isOurs = Object.keys(json)[0] === 'commit_timestamp_nsecs';
  return {
    handlers: new Map(handlers.map(([item, name]) => [item, typeof name === 'string' ? name : ''])),
    handler: typeof json.item_handlers === 'string' ? json.item_handlers : '',
    writer: bytes.length === 0 ? undefined : isOurs ? 'tensorkeep' : 'orbax',
    metadata: json.custom_metadata,
    committedAt: parseTime(decodeText(bytes).replace(/:\s+/g, ':'), 'commit'),
    isUnfinished: json.commit_timestamp_nsecs === null,
  };
}

export function unfinished(sign: string): CheckpointError {
  return new CheckpointError(
    'CORRUPT',
    `Orbax has not finished this checkpoint: ${sign}. Wait for its save, or use an earlier step`,
  );
}

/** Throws if it says that the save never ended. */
export async function readStepMetadata(files: Files, catalog: Catalog): Promise<StepMetadata> {
  const [file, commitFile] = await files.find([fileNames().step, fileNames().seal]);
  if (file.size > engine().maxStepFileBytes)
    throw new CheckpointError(
      'LIMIT',
      `${fileNames().step} is larger than ${engine().maxStepFileBytes / 2 ** 20} MiB`,
    );
  catalog.countFile(file);
  const step = parseStepMetadata(
    file.size === 0 ? Buffer.alloc(0) : (await files.read([wholeOf(file)]))[0],
  );
  if (step.isUnfinished && commitFile.kind !== 'file')
    throw unfinished(`${fileNames().step} has no time of commit`);
  return step;
}

/** The entries in `item_handlers`, of which the metrics are one. */
const MAX_ITEMS = 10_000;

export function checkItemCount(count: number): void {
  if (count > MAX_ITEMS)
    throw new CheckpointError('LIMIT', `The step has more than ${MAX_ITEMS} items`);
}

/** An item of a step, and where its contents are. */
export interface StepItem {
  readonly name: string;
  readonly directory: string;
  /** Whether it is one array, which Orbax puts into a tree of one leaf. */
  readonly isWrapped: boolean;
}

/** The items that a step's metadata names; or if that is too old to name any, its directories. */
export async function listItems(files: Files, { handlers }: StepMetadata): Promise<StepItem[]> {
  // Otherwise a small file could have one directory opened under any number of names.
  if ([...handlers.keys()].some((name) => /^\.?$|\//.test(name)))
    throw new CheckpointError(
      'CORRUPT',
      `${fileNames().step} names an item that is no directory of the step`,
    );
  checkItemCount(handlers.size);
  const found = await files.find(handlers.size > 0 ? [...handlers.keys()] : await files.list(''));
  const names = found
    .filter(
      ({ name, kind }) => handlers.size > 0 || (kind === 'directory' && !name.startsWith('.')),
    )
    .map(({ name }) => name);
  const pending = names.find((name) => name.includes(UNFINISHED_MARK));
  if (pending) throw unfinished(`it holds ${pending}`);
  return names
    .filter((name) => !isAboutStep(name, handlers.get(name) ?? ''))
    .map((name) => {
      const handler = handlers.get(name) ?? '';
      const inner = innerDirectoryOf(handler);
      const directory = inner ? `${name}/${inner}` : name;
      return { name, directory, isWrapped: wrapsOneArray(handler) };
    });
}

export const isJsonItem = (names: readonly string[]): boolean =>
  names.length === 1 && isJsonFileName(names[0]);

/**
 * An item that is no tree. One JSON file is its value; of anything else, such as a data loader's
 * state, each file is kept by name, as its JSON or its bytes.
 */
export async function readLooseItem(
  files: Files,
  entries: readonly FoundFile[],
  catalog: Catalog,
): Promise<Parsed> {
  const tree = new Map<string, unknown>();
  for (const file of entries) {
    if (file.kind !== 'file') {
      throw new CheckpointError(
        'UNSUPPORTED',
        `it holds ${file.name}, and is neither a tree nor plain files; restore each of the step's other directories on its own`,
      );
    }
    catalog.countFile(file);
    if (holdsJson(file.name)) {
      const value = await readJson(files, file, catalog.budget);
      if (entries.length === 1) return { format: 'orbax', tree: value };
      tree.set(file.name, value);
    } else {
      tree.set(file.name, catalog.addBuffer(file.size, wholeOf(file)));
    }
  }
  return { format: 'orbax', tree };
}
