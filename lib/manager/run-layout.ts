import { CheckpointError } from '../base/error.js';
import { isRecord } from '../base/options.js';
import type { Document } from '../engine/binding.js';
import { metricsDocument, type Ranking } from '../formats/metrics.js';
import {
  innerDirectoryOf,
  isTreeHandler,
  JSON_FILE,
  JSON_HANDLER,
  TREE_HANDLER,
  wrapsOneArray,
} from '../formats/orbax/handlers.js';
import type { StepFacts } from '../formats/orbax/layout.js';
import type { KeysByName } from '../formats/orbax/prng-keys.js';
import { stringifyPythonJson } from '../formats/python-json.js';
import {
  DEFAULT_ITEM,
  directoryOfItem,
  type ItemLayout,
  type StepLayout,
} from '../formats/run/layout.js';
import type { RunNotes } from '../formats/run/notes.js';
import { CheckpointReader } from '../restore/reader.js';
import { restore } from '../restore/restore.js';
import { childOf } from '../storage/location.js';
import { walk } from '../tree/node.js';
import type { StepOptions } from './options.js';
import { recordOf, type StepInfo } from './step-info.js';

/** A step's contents, sorted into its files and directories. */
export interface Arrangement extends Pick<StepFacts, 'handlers'> {
  readonly layout: StepLayout;
  readonly notes: RunNotes;
  /** By directory. */
  readonly trees: ReadonlyMap<string, unknown>;
  readonly documents: readonly Document[];
}

const JSON_ITEM: ItemLayout = { handler: JSON_HANDLER, files: [JSON_FILE] };

/** Files and directories of a plain checkpoint, beside which further items have to lie. */
const TAKEN_IN_PLAIN_STEP = /^(d|array_metadatas|checkpoint)$/;

const refuse = (message: string): CheckpointError =>
  new CheckpointError('INVALID_ARGUMENT', `Cannot save the step: ${message}`);

/**
 * How the next step of a run is to be stored: as the steps before it are, so that the program which
 * wrote those can read it.
 */
export class RunLayout {
  /** By the directory of each tree. Training makes new keys, so they are known by their places. */
  readonly prngKeys = new Map<string, KeysByName>();
  readonly #chosenMain: string | null | undefined;
  readonly #rankings: readonly Ranking[];
  #isPlain = false;
  #main = DEFAULT_ITEM;
  readonly #items = new Map<string, ItemLayout>();
  /** What Orbax's handlers for random keys keep beside the key. */
  readonly #keyNotes = new Map<string, unknown>();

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
    for (const [name, info] of holders) {
      const readFrom = (step: string): Promise<void> => this.#readKeys(name, info, step);
      await readFrom(info.path)
        .catch((error) => (info.mirrorPath ? readFrom(info.mirrorPath) : Promise.reject(error)))
        .catch((error: CheckpointError) => {
          // Restoring that step says what is wrong with it.
          if (error.code === 'IO' || error.code === 'TIMEOUT') throw error;
        });
    }
  }

  async #readKeys(name: string, info: StepInfo, step: string): Promise<void> {
    const { layout } = recordOf(info);
    const directory = directoryOfItem(layout, name);
    const path = directory === '' ? step : childOf(step, directory);
    if (directory.includes('/')) this.#keyNotes.set(name, await restore(`${path}_metadata`));
    if (!layout.items.get(name)?.mayHaveKeys) return;
    const keys = new Map<string, string>();
    await CheckpointReader.use(path, 'inspect', undefined, ({ tree }) =>
      walk(tree.root, (node, place) => {
        if (node.type === 'array' && node.keyImplementation)
          keys.set(place.join('.') || 'value', node.keyImplementation);
      }),
    );
    this.prngKeys.set(directory, keys);
  }

  /** Throws if the step cannot be stored. `name` is that of its directory. */
  arrange(name: string, state: unknown, options: StepOptions): Arrangement {
    const { items = {}, jsonItems = {}, metrics = {} } = options;
    const others = [...Object.keys(items), ...Object.keys(jsonItems)];
    const hasState = state !== undefined || others.length === 0;
    const isPlain = this.#chosenMain === null || (this.#chosenMain === undefined && this.#isPlain);
    const main = isPlain ? DEFAULT_ITEM : this.#mainBeside(hasState ? others : []);
    const clash = others.find(
      (item, i) => others.indexOf(item) < i || (isPlain && TAKEN_IN_PLAIN_STEP.test(item)),
    );
    if (clash) throw refuse(`the name "${clash}" is taken; give the item another`);

    const layouts = new Map<string, ItemLayout>();
    const layout = { isPlain: isPlain && hasState, main, items: layouts };
    const trees = new Map<string, unknown>();
    const documents: Document[] = [];
    const addTree = (item: string, tree: unknown): void => {
      const isStepItself = layout.isPlain && item === main;
      const files = isStepItself ? undefined : this.#filesAsBefore(item, tree);
      const handler = this.#handlerFor(item, tree, isStepItself);
      layouts.set(item, files ? (this.#items.get(item) as ItemLayout) : { handler });
      if (files) return void documents.push(...files);
      const directory = directoryOfItem(layout, item);
      trees.set(directory, wrapsOneArray(handler) ? { checkpoint: onlyArrayOf(tree) } : tree);
      if (innerDirectoryOf(handler))
        documents.push(
          jsonDocument(item, `${directory}_metadata/${JSON_FILE}`, this.#keyNotes.get(item)),
        );
    };
    for (const [item, tree] of Object.entries(items)) addTree(item, tree);
    for (const [item, value] of Object.entries(jsonItems)) {
      const before = this.#items.get(item);
      const { handler, files = [] } =
        before?.files?.length === 1 && isJsonFile(before.files[0]) ? before : JSON_ITEM;
      layouts.set(item, { handler, files });
      documents.push(jsonDocument(item, `${item}/${files[0]}`, value));
    }
    if (hasState) addTree(main, state);

    const handlers = Object.fromEntries([...layouts].map(([item, { handler }]) => [item, handler]));
    const { [main]: mainHandler, ...otherHandlers } = handlers;
    if (Object.keys(metrics).length > 0) {
      documents.push(metricsDocument(metrics));
      handlers.metrics = JSON_HANDLER;
    }
    const notes = {
      name,
      main,
      best: this.#rankings.at(0),
      rankings: this.#rankings.length > 1 ? this.#rankings : undefined,
      items: layout.isPlain ? otherHandlers : undefined,
    };
    return { layout, notes, trees, documents, handlers: layout.isPlain ? mainHandler : handlers };
  }

  /** For a step whose save has begun. */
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

  /** That of the item's last step, if it can read this tree. */
  #handlerFor(item: string, tree: unknown, isStepItself: boolean): string {
    const { handler = '', files } = this.#items.get(item) ?? {};
    if (handler === '' || files) return TREE_HANDLER;
    if (isTreeHandler(handler)) return handler;
    const fits = wrapsOneArray(handler) ? onlyArrayOf(tree) !== undefined : true;
    const isKnown = innerDirectoryOf(handler) ? this.#keyNotes.has(item) : true;
    return fits && isKnown && !isStepItself ? handler : TREE_HANDLER;
  }

  /** If the item was JSON or other plain files in its last step, and the value still fits those. */
  #filesAsBefore(item: string, value: unknown): Document[] | undefined {
    const { files = [] } = this.#items.get(item) ?? {};
    if (files.length === 0 || !files.every((file) => /^[\w-][\w.-]*$/.test(file))) return undefined;
    const isOneValue = files.length === 1 && isJsonFile(files[0]);
    if (
      !isOneValue &&
      !(isRecord(value) && `${Object.keys(value).sort()}` === `${files.toSorted()}`)
    )
      return undefined;
    try {
      return files.map((file) => {
        const contents = isOneValue ? value : Reflect.get(value as object, file);
        const name = `${item}/${file}`;
        if (isJsonFile(file)) return jsonDocument(item, name, contents);
        if (contents instanceof Uint8Array) return { name, parts: [contents] };
        throw refuse(`${name} is no Buffer`);
      });
    } catch (error) {
      if (error instanceof CheckpointError) return undefined;
      throw error;
    }
  }
}

const isJsonFile = (file: string): boolean => file === JSON_FILE || file.endsWith('.json');

function jsonDocument(item: string, name: string, value: unknown): Document {
  const text = stringifyPythonJson(value, `Cannot save the item ${item}`);
  return { name, parts: [Buffer.from(text, 'latin1')] };
}

/** An item of one array is restored as `{ checkpoint: array }`, and may be given in either form. */
function onlyArrayOf(tree: unknown): unknown {
  const isPlainObject = isRecord(tree) && Object.getPrototypeOf(tree) === Object.prototype;
  if (isPlainObject)
    return `${Object.keys(tree)}` === 'checkpoint' ? Reflect.get(tree, 'checkpoint') : undefined;
  return Array.isArray(tree) || tree instanceof Map ? undefined : tree;
}
