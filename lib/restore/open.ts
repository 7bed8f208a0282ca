import { arrayClassOf } from '../base/dtype.js';
import { CheckpointError, listProblems } from '../base/error.js';
import { limits } from '../base/limits.js';
import { elementCount } from '../base/shape.js';
import { printable } from '../base/text.js';
import { callEngine, engine } from '../engine/engine.js';
import { type OperationOptions, runOperation } from '../engine/operation.js';
import type { Damage, Opened } from '../engine/read-binding.js';
import { Catalog } from '../formats/catalog.js';
import { fieldsOf } from '../formats/files.js';
import {
  type Item,
  listItems,
  parseStepNotes,
  type StepNotes,
  UNFINISHED_MARK,
  unfinished,
} from '../formats/orbax/step.js';
import { readDirectory, readFile } from '../formats/recognise.js';
import { type Parsed, toTree } from '../formats/stored-tree.js';
import { TREE_FILE } from '../formats/tensorkeep/tree-file-writer.js';
import { tooManyNodes } from '../tree/container.js';
import { walk } from '../tree/node.js';
import { type ArrayStore, readArrays } from './array-store.js';
import { type Contents, joinItems, type OpenItem, ownContents } from './contents.js';
import { NativeFiles } from './native-files.js';

/** Opens whatever is at a path, and keeps it open until `close`. */
export class Opener {
  readonly #options: OperationOptions;
  readonly #handles: number[] = [];

  constructor(options: OperationOptions) {
    this.#options = options;
  }

  async open(path: string): Promise<Contents> {
    const { context } = this.#options;
    try {
      return await this.#open(path, false);
    } catch (error) {
      throw error instanceof CheckpointError ? within(`${context}: `, error, context) : error;
    }
  }

  close(): void {
    for (const handle of this.#handles.splice(0)) engine().close(handle);
  }

  async #open(path: string, isItem: boolean): Promise<Contents> {
    let opened: Opened;
    try {
      opened = await runOperation(this.#options, (addon) => addon.open(path));
    } catch (error) {
      if ((error as CheckpointError).code !== 'NOT_FOUND') throw error;
      return this.#openForeign(path, isItem, error);
    }
    this.#handles.push(opened.handle);
    if (opened.tree.length > 0 || isItem) return ownContents(opened);
    return this.#openStep(path, parseStepNotes(opened.stepText), opened.storedBytes, opened.damage);
  }

  #files(directory: string): NativeFiles {
    const files = new NativeFiles(directory, this.#options);
    this.#handles.push(files.handle);
    return files;
  }

  async #openForeign(path: string, isItem: boolean, notFound: unknown): Promise<Contents> {
    const catalog = new Catalog();
    let files = this.#files(path);
    const [self, ourTree] = await files.find(['', TREE_FILE]);
    // One of ours that was committed just now must not be read as Orbax's, without its checksums.
    if (self.kind === 'absent' || ourTree.kind !== 'absent') throw notFound;
    const slash = path.lastIndexOf('/');
    if (self.kind === 'file') {
      files = this.#files(path.slice(0, Math.max(slash, 1)));
      const [file] = await files.find([path.slice(slash + 1)]);
      return this.#finish(files, catalog, await readFile(files, file, catalog));
    }
    if (
      path
        .split('/')
        .slice(-2)
        .some((name) => name.includes(UNFINISHED_MARK))
    )
      throw unfinished(`its name has ${UNFINISHED_MARK} in it`);
    const found = await readDirectory(files, catalog, isItem);
    return 'tree' in found
      ? this.#finish(files, catalog, found)
      : this.#openStep(path, found, catalog.storedBytes, []);
  }

  /** Tells the engine of the arrays, and reads those that stand for plain data. */
  async #finish({ handle }: NativeFiles, catalog: Catalog, parsed: Parsed): Promise<Contents> {
    const { types, typeOf, storedSizes, damage, storedBytes } = catalog;
    const { format, dataArrays = [], committedAt } = parsed;
    callEngine(this.#options.context, (addon) =>
      addon.setArrays(handle, Uint32Array.from(typeOf), Float64Array.from(catalog.chunkRows)),
    );
    const store: ArrayStore = { handle, types, typeOf, storedSizes, damage, prefix: '' };
    const targets = dataArrays.map(
      ({ index, dtype, shape }) => [index, new (arrayClassOf(dtype))(elementCount(shape))] as const,
    );
    if (targets.length > 0) {
      const indices = new Set<number | undefined>(dataArrays.map(({ index }) => index));
      const lost = [
        ...damage.filter(({ array }) => indices.has(array)),
        ...(await readArrays(store, targets, this.#options)),
      ];
      const problems = lost.map(({ file, failure }) => ({ file, message: failure.message }));
      if (lost.length > 0)
        throw new CheckpointError(
          lost[0].failure.code,
          `its scalars cannot be read.${listProblems(problems)}`,
          { problems },
        );
    }
    const data = new Map(dataArrays.map((array, i) => [array, array.toData?.(targets[i][1])]));
    const metadata = toTree(fieldsOf(parsed.metadata));
    return {
      format,
      tree: toTree(parsed.tree, data),
      stores: [store],
      metadata,
      committedAt,
      storedBytes,
      damage: [],
    };
  }

  async #openStep(
    path: string,
    notes: StepNotes,
    storedBytes: number,
    damage: readonly Damage[],
  ): Promise<Contents> {
    const items: OpenItem[] = [];
    let nodes = 0;
    for (const item of await listItems(this.#files(path), notes)) {
      items.push(await this.#openItem(path, item));
      walk(items[items.length - 1].tree.root, () => nodes++);
      if (nodes > limits.nodes) throw tooManyNodes();
    }
    if (items.length === 0) throw new CheckpointError('CORRUPT', 'it is a step with no items');
    const { committedAt, metadata } = notes;
    return joinItems(items, { committedAt, metadata: fieldsOf(metadata), storedBytes, damage });
  }

  async #openItem(step: string, { name, directory, isWrapped }: Item): Promise<OpenItem> {
    try {
      const contents = await this.#open(`${step}/${directory}`, true);
      const { root, values } = contents.tree;
      const isOneLeaf = isWrapped && root.type === 'keyed' && root.children.length === 1;
      return {
        ...contents,
        name,
        directory,
        tree: { root: isOneLeaf ? root.children[0] : root, values },
      };
    } catch (error) {
      if (!(error instanceof CheckpointError)) throw error;
      if (error.code === 'NOT_FOUND')
        throw new CheckpointError('CORRUPT', `the step has lost its item ${name}`);
      throw within(`item ${name}: `, error, this.#options.context);
    }
  }
}

/** The same error with another start. Those from the engine start with the `context` already. */
function within(start: string, error: CheckpointError, context: string): CheckpointError {
  const { code, message, cause, problems } = error;
  const own = `${printable(context)}: `;
  const rest = message.startsWith(own) ? message.slice(own.length) : message;
  return new CheckpointError(code, start + rest, {
    problems,
    ...(cause !== undefined && { cause }),
  });
}
