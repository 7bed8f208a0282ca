// Learns from a run's steps how they are laid out and what Python had in them, and lays out the next.

import { CheckpointError } from '../base/error.js';
import { memoize } from '../base/group.js';
import { isRecord, limits } from '../base/options.js';
import { Checkpoint } from '../checkpoint/checkpoint.js';
import { parsers } from '../checkpoint/open.js';
import { restore } from '../checkpoint/restore.js';
import type { Item } from '../checkpoint/save.js';
import { engine } from '../engine/engine.js';
import { runOperation } from '../engine/operation.js';
import type { Document } from '../engine/records.js';
import { Catalog } from '../format/catalog.js';
import { decodeText, type Files, fieldsOf, readJson, wholeOf } from '../format/files.js';
import { NativeFiles } from '../format/native-files.js';
import { GUARD, guardDocument, isOnOneDevice } from '../format/orbax-layout.js';
import {
  checkItemCount,
  GUARD_HANDLER,
  holdsJson,
  innerDirectoryOf,
  isJsonHandler,
  isTreeHandler,
  JSON_FILE,
  JSON_HANDLER,
  listsOneLeaf,
  type StepFacts,
  TREE_HANDLER,
  wrapsOneArray,
} from '../format/orbax-step.js';
import { encodePythonJson, typesOfJson } from '../format/python-json.js';
import {
  PYTHON_TYPES_FILE,
  type PythonTypes,
  type PythonView,
  typesAt,
  typesOf,
} from '../format/python-view.js';
import type { Parsed } from '../format/stored-tree.js';
import {
  DEFAULT_ITEM,
  directoryOfItem,
  type ItemLayout,
  pathOfItem,
  type StepLayout,
} from '../run/layout.js';
import { metricsDocument, type Ranking } from '../run/metrics.js';
import type { StepNotes } from '../run/notes.js';
import { recordOf, type StepInfo } from '../run/step-info.js';
import { lastNameOf } from '../storage/location.js';
import { tooManyNodes } from '../tree/table.js';
import type { StepOptions } from './options.js';

async function withFiles<T>(
  path: string,
  use: (files: Files, kind: string) => Promise<T>,
): Promise<T> {
  const options = { context: `Cannot read ${path}` };
  const { handle, kind } = await runOperation(options, (addon) =>
    addon.checkpoint.open(path, false),
  );
  try {
    return await use(new NativeFiles(handle, options), kind);
  } finally {
    engine().release(handle);
  }
}

/** The views that a step of ours has recorded, by item. */
function readRecordedViews(step: string): Promise<[string, PythonView][]> {
  return withFiles(step, async (files) => {
    const json = await readJson(files, (await files.find([PYTHON_TYPES_FILE]))[0]);
    return Object.entries(fieldsOf(json)).map(([item, view]) => {
      const { types, isLeaf } = fieldsOf(view) as PythonView;
      return [item, { types, isLeaf }];
    });
  });
}

/** The view of an item that Python wrote. `path` is its directory, or Flax's file. */
function readView(path: string, item: ItemLayout): Promise<PythonView> {
  return withFiles(path, async (files, kind) => {
    if (item.files) return viewOfFiles(files, item.files);
    const { readFile, readDirectory } = await parsers.get()();
    if (kind === 'file') {
      const [file] = await files.find([lastNameOf(path)]);
      return viewOfTree(await readFile(files, file, new Catalog()), false);
    }
    const parsed = (await readDirectory(files, new Catalog(), true)) as Parsed;
    const [file] = await files.find(['_sharding']);
    const shardings = file.kind === 'file' ? fieldsOf(await readJson(files, file)) : {};
    return viewOfTree(parsed, Object.values(shardings).every(isOnOneDevice));
  });
}

/** A tree that took several devices may not fit on one, so its tensors go back as NumPy arrays. */
function viewOfTree({ tree, format }: Parsed, fitsOneDevice: boolean): PythonView {
  const types = typesOf(tree, (leaf) => {
    const { pythonType } = Object(leaf);
    return pythonType === 'jax.Array' && !fitsOneDevice ? undefined : pythonType;
  });
  const isLeaf = format === 'orbax' && !(tree instanceof Map) && !Array.isArray(tree);
  return isLeaf ? { types, isLeaf } : { types };
}

async function viewOfFiles(files: Files, names: readonly string[]): Promise<PythonView> {
  const byFile: [string, PythonView['types']][] = [];
  for (const file of await files.find(names.filter(holdsJson))) {
    if (file.kind !== 'file') continue;
    await readJson(files, file); // It refuses what is too large, or no JSON.
    byFile.push([file.name, typesOfJson(decodeText((await files.read([wholeOf(file)]))[0]))]);
  }
  return { types: names.length === 1 ? byFile[0]?.[1] : Object.fromEntries(byFile) };
}

/** A step's contents, sorted into its files and directories. */
interface Arrangement extends Pick<StepFacts, 'handlers'> {
  readonly layout: StepLayout;
  readonly notes: StepNotes;
  readonly trees: readonly Item[];
  /** The count of nodes that the plain files are read as. */
  readonly otherNodes: number;
  readonly documents: readonly Document[];
}

const JSON_ITEM: ItemLayout = { handler: JSON_HANDLER, files: [JSON_FILE] };

const ALSO_JSON: PythonView = { isJson: true };

/** The key of the metrics among the views. No item has this name. */
const METRICS = 'metrics';

/** Files and directories of a plain checkpoint, beside which further items have to lie. */
const TAKEN_IN_PLAIN_STEP = /^(d|array_metadatas|checkpoint)$/;

const refuse = (message: string): CheckpointError =>
  new CheckpointError('INVALID_ARGUMENT', `Cannot save the step: ${message}`);

/**
 * How the next step of a run is to be stored: as the steps before it are, so that the program which
 * wrote those can read it.
 */
export class RunLayout {
  /** The PRNG keys of each tree, by its directory. */
  readonly #prngKeysOf = memoize((_directory: string) => new Map<string, string>());
  readonly #chosenMain: string | null | undefined;
  readonly #rankings: readonly Ranking[];
  #isPlain = false;
  #main = DEFAULT_ITEM;
  readonly #items = new Map<string, ItemLayout>();
  /** What Orbax's handlers for random keys keep beside the key. */
  readonly #keyNotes = new Map<string, unknown>();
  /** How Python had each item that came from it, and the file in which each step hands that on. */
  readonly #views = new Map<string, PythonView>();
  #viewsDocument: Document | undefined;

  /** `mainItem` is the manager's option. The first of `rankings` says which step is best. */
  constructor(mainItem: string | null | undefined, rankings: readonly Ranking[]) {
    this.#chosenMain = mainItem;
    this.#rankings = rankings;
  }

  /** Takes sound steps, in order. With none, the layout stays as it is. */
  async follow(steps: readonly StepInfo[]): Promise<void> {
    const holders = new Map<string, StepInfo>();
    for (const info of steps) {
      const { isPlain, main, items } = recordOf(info).layout;
      if (main === undefined || items.has(main)) this.#isPlain = isPlain;
      this.#main = main ?? this.#main;
      for (const [name, item] of items) {
        this.#items.set(name, item);
        holders.set(name, info);
      }
    }
    await this.#learnViews(steps);
    for (const [name, info] of holders)
      await readEitherCopy(info, (step) => this.#readKeys(name, info, step));
  }

  /** A step of ours has the views of all items so far, so the steps before it need not be read. */
  async #learnViews(steps: readonly StepInfo[]): Promise<void> {
    const views = new Map<string, PythonView>();
    let metricTypes = {};
    for (const info of steps.toReversed()) {
      const { layout } = recordOf(info);
      metricTypes = { ...fieldsOf(layout.metricTypes), ...metricTypes };
      for (const [name, item] of layout.typesIn === 'items' ? layout.items : []) {
        if (views.has(name)) continue;
        const read = (step: string) => readView(pathOfItem(step, layout, name), item);
        views.set(name, (await readEitherCopy(info, read)) ?? {});
      }
      const recorded = layout.typesIn === 'file' && (await readEitherCopy(info, readRecordedViews));
      if (!recorded) continue;
      for (const [name, view] of recorded) if (!views.has(name)) views.set(name, view);
      break;
    }
    if (views.size === 0) return;
    views.set(METRICS, {
      types: { ...fieldsOf(views.get(METRICS)?.types), ...metricTypes } as PythonTypes,
    });
    for (const [name, view] of views) this.#views.set(name, view);
    const text = JSON.stringify(Object.fromEntries(this.#views));
    this.#viewsDocument = { name: PYTHON_TYPES_FILE, parts: [Buffer.from(text)] };
  }

  async #readKeys(name: string, info: StepInfo, step: string): Promise<void> {
    const { layout } = recordOf(info);
    const directory = directoryOfItem(layout, name);
    const path = pathOfItem(step, layout, name);
    if (directory.includes('/')) this.#keyNotes.set(name, await restore(`${path}_metadata`));
    if (!layout.items.get(name)?.mayHaveKeys) return;
    const keys = this.#prngKeysOf(directory);
    await Checkpoint.use(path, 'inspect', { rescue: true }, ({ tree }) => {
      keys.clear();
      for (const row of tree.arrays) {
        const { keyImplementation } = tree.leafAt(row);
        if (keyImplementation) keys.set(tree.keysOf(row).join('.'), keyImplementation);
      }
    });
  }

  /** Throws if the step cannot be stored. `name` is that of its directory. */
  arrange(name: string, state: unknown, options: StepOptions): Arrangement {
    const { items = {}, jsonItems = {}, metrics = {} } = options;
    const others = [...Object.keys(items), ...Object.keys(jsonItems)];
    const hasState = state !== undefined;
    if (!hasState && others.length === 0)
      throw refuse('its state is undefined; pass a tree, or a function that returns one');
    const isPlain = this.#chosenMain === null || (this.#chosenMain === undefined && this.#isPlain);
    const main = isPlain ? DEFAULT_ITEM : this.#mainBeside(hasState ? others : []);
    const clash =
      Object.keys(jsonItems).find((item) => Object.hasOwn(items, item)) ??
      others.find((item) => isPlain && TAKEN_IN_PLAIN_STEP.test(item));
    if (clash) throw refuse(`the name "${clash}" is taken; give the item another`);

    const layouts = new Map<string, ItemLayout>();
    const layout = { isPlain: isPlain && hasState, main, items: layouts };
    const trees: Item[] = [];
    const documents: Document[] = [];
    let otherNodes = 0;
    const addFiles = (files: readonly ItemFile[]): void => {
      for (const { name, parts, nodes } of files) {
        documents.push({ name, parts });
        otherNodes += nodes;
      }
      if (otherNodes > limits.nodes) throw tooManyNodes('The step');
    };
    let needsGuard = false;
    const addTree = (item: string, tree: unknown): void => {
      const isStepItself = layout.isPlain && item === main;
      const files = isStepItself ? undefined : this.#filesAsBefore(item, tree);
      if (files) {
        layouts.set(item, this.#items.get(item) as ItemLayout);
        return void addFiles(files);
      }
      const isRival = hasState && this.#passesForState(item, layout);
      const isAlsoJson = isRival && fitsJson(tree);
      needsGuard ||= isRival && !isAlsoJson;
      const handler = isAlsoJson ? JSON_HANDLER : this.#handlerFor(item, tree, isStepItself);
      layouts.set(item, { handler, isOwnTree: true });
      const directory = directoryOfItem(layout, item);
      const view = isAlsoJson ? ALSO_JSON : this.#views.get(item);
      const prngKeys = this.#prngKeysOf(directory);
      trees.push({ name: directory, state: wrappedFor(handler, tree), python: view, prngKeys });
      if (innerDirectoryOf(handler))
        addFiles([jsonFile(item, `${directory}_metadata/${JSON_FILE}`, this.#keyNotes.get(item))]);
    };
    for (const [item, tree] of Object.entries(items)) addTree(item, tree);
    for (const [item, value] of Object.entries(jsonItems)) {
      const before = this.#items.get(item);
      const { handler, files = [] } =
        before?.files?.length === 1 &&
        holdsJson(before.files[0]) &&
        canBeSealed(item, before.files[0])
          ? before
          : JSON_ITEM;
      layouts.set(item, { handler, files });
      addFiles([jsonFile(item, `${item}/${files[0]}`, value, this.#views.get(item)?.types)]);
    }
    if (hasState) addTree(main, state);
    if (this.#viewsDocument) documents.push(this.#viewsDocument);

    const handlers = Object.fromEntries([...layouts].map(([item, { handler }]) => [item, handler]));
    const { [main]: mainHandler, ...otherHandlers } = handlers;
    if (Object.keys(metrics).length > 0) {
      documents.push(metricsDocument(metrics, this.#views.get(METRICS)?.types));
      handlers.metrics = JSON_HANDLER;
    }
    if (needsGuard) {
      documents.push(guardDocument(layout.isPlain ? null : main));
      handlers[GUARD] = GUARD_HANDLER;
    }
    checkItemCount(Object.keys(handlers).length);
    const notes = {
      name,
      main,
      best: this.#rankings.at(0),
      rankings: this.#rankings.length > 1 ? this.#rankings : undefined,
      items: layout.isPlain ? otherHandlers : undefined,
    };
    return {
      layout,
      notes,
      trees,
      otherNodes,
      documents,
      handlers: layout.isPlain ? mainHandler : handlers,
    };
  }

  /** Takes over the layout of a step whose save has begun. */
  note({ isPlain, main, items }: StepLayout): void {
    this.#isPlain ||= isPlain;
    this.#main = main ?? this.#main;
    for (const [name, item] of items) this.#items.set(name, item);
  }

  #mainBeside(others: readonly string[]): string {
    const main = this.#chosenMain ?? this.#main;
    if (!others.includes(main)) return main;
    if (this.#chosenMain === undefined) return DEFAULT_ITEM;
    throw refuse(
      `"${main}" is the main item, which holds the state; give the other item another name`,
    );
  }

  /**
   * Whether Orbax's `v1.load` would take this tree for the state. It goes by the alphabet, and prefers
   * any item to a plain checkpoint. An item that came from Python stays as Python had it.
   */
  #passesForState(item: string, { isPlain, main }: StepLayout): boolean {
    if (main !== DEFAULT_ITEM || item === main || this.#views.has(item)) return false;
    return isPlain || item < main;
  }

  /** The handler of the item's last step, if it can read this tree. */
  #handlerFor(item: string, tree: unknown, isStepItself: boolean): string {
    const { handler = '', files } = this.#items.get(item) ?? {};
    if (handler === '' || files || isJsonHandler(handler)) return TREE_HANDLER;
    if (isTreeHandler(handler)) return handler;
    const fits = !isWrapping(handler) || onlyLeafOf(handler, tree) !== undefined;
    const isKnown = innerDirectoryOf(handler) ? this.#keyNotes.has(item) : true;
    return fits && isKnown && !isStepItself ? handler : TREE_HANDLER;
  }

  /** The item's files, if it was JSON or other plain files in its last step, and the value still fits those. */
  #filesAsBefore(item: string, value: unknown): ItemFile[] | undefined {
    const { files = [] } = this.#items.get(item) ?? {};
    if (files.length === 0 || !files.every((file) => canBeSealed(item, file))) return undefined;
    const isOneValue = files.length === 1 && holdsJson(files[0]);
    const types = this.#views.get(item)?.types;
    if (
      !isOneValue &&
      !(isRecord(value) && `${Object.keys(value).sort()}` === `${files.toSorted()}`)
    )
      return undefined;
    try {
      return files.map((file) => {
        const contents = isOneValue ? value : Reflect.get(value as object, file);
        const name = `${item}/${file}`;
        if (isOneValue) return jsonFile(item, name, contents, types);
        if (holdsJson(file)) return jsonFile(item, name, contents, typesAt(types, file), 1);
        if (contents instanceof Uint8Array) return { name, parts: [contents], nodes: 2 };
        throw refuse(`${name} is no Buffer`);
      });
    } catch (error) {
      if ((error as CheckpointError).code === 'INVALID_ARGUMENT') return undefined;
      throw error;
    }
  }
}

/** Whether a seal may list a file of this name: StaysInside in native/format/seal.cc. */
const canBeSealed = (item: string, file: string): boolean =>
  /^[\w-][\w.-]*$/.test(file) && `${item}/${file}`.length <= 255;

/** Reads from a step, or else from its mirror. Gives nothing if both are damaged: a restore says how. */
function readEitherCopy<T>(
  { path, mirrorPath }: StepInfo,
  read: (step: string) => Promise<T>,
): Promise<T | undefined> {
  return read(path)
    .catch((error) => (mirrorPath ? read(mirrorPath) : Promise.reject(error)))
    .catch((error: CheckpointError) => {
      if (error.code === 'IO' || error.code === 'TIMEOUT') throw error;
      return undefined;
    });
}

/** A file of an item that is no tree, with the count of nodes that it is read as. */
type ItemFile = Document & { readonly nodes: number };

function jsonFile(
  item: string,
  name: string,
  value: unknown,
  types?: PythonTypes,
  depth = 0,
): ItemFile {
  const options = {
    subject: `the item ${item}`,
    maxBytes: engine().maxTreeFileBytes,
    types,
    depth,
  };
  const { parts, nodes } = encodePythonJson(value, options);
  return { name, parts, nodes: nodes + depth };
}

function fitsJson(value: unknown): boolean {
  try {
    jsonFile('', '', value);
    return true;
  } catch {
    return false; // Saving it as a tree says what is wrong with it, if anything is.
  }
}

/** Whether the handler keeps one leaf in a container: `{ checkpoint: leaf }`, or `[leaf]`. */
const isWrapping = (handler: string): boolean => wrapsOneArray(handler) || listsOneLeaf(handler);

function wrappedFor(handler: string, tree: unknown): unknown {
  if (!isWrapping(handler)) return tree;
  const leaf = onlyLeafOf(handler, tree);
  return listsOneLeaf(handler) ? [leaf] : { checkpoint: leaf };
}

/** The leaf of a wrapped item, which is restored in its container, and may be given with or without it. */
function onlyLeafOf(handler: string, tree: unknown): unknown {
  if (Array.isArray(tree)) return listsOneLeaf(handler) && tree.length === 1 ? tree[0] : undefined;
  const isPlainObject = isRecord(tree) && Object.getPrototypeOf(tree) === Object.prototype;
  if (!isPlainObject) return tree instanceof Map ? undefined : tree;
  const isWrapped = wrapsOneArray(handler) && `${Object.keys(tree)}` === 'checkpoint';
  return isWrapped ? Reflect.get(tree, 'checkpoint') : undefined;
}
