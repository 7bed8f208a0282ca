import { callEngine } from '../engine/engine.js';
import { type OperationOptions, runOperation, type Start } from '../engine/operation.js';
import type { FileHead, Held } from '../engine/records.js';
import type { Budget } from './budget.js';
import type { Files, FoundFile, Span } from './files.js';

/** How many calls share a long list. An object store takes long to answer each item. */
const MAX_CALLS = 8;

/** A key's string and its entry in a Map, in a budget's objects. */
const KEY_COST = 1.25;

export interface FilesOptions extends OperationOptions, Pick<Files, 'isLoneFile' | 'nameUrls'> {}

/** The files of what the engine has open. */
export class NativeFiles implements Files {
  readonly handle: Held<'checkpoint'>;
  readonly isLoneFile?: boolean;
  readonly nameUrls: Files['nameUrls'];
  readonly #options: OperationOptions;
  readonly #head: FileHead | undefined;

  /** Reads that lie within `head` are served from it. */
  constructor(handle: Held<'checkpoint'>, options: FilesOptions, head?: FileHead) {
    this.#head = head;
    this.isLoneFile = options.isLoneFile;
    this.nameUrls = options.nameUrls;
    this.handle = handle;
    this.#options = options;
  }

  find(names: readonly string[]): Promise<FoundFile[]> {
    return this.#runOnParts(
      names,
      (part) => (addon) => addon.checkpoint.findFiles(this.handle, part),
    );
  }

  async list(directory: string): Promise<string[]> {
    return (
      await runOperation(this.#options, (addon) =>
        addon.checkpoint.listFiles(this.handle, directory),
      )
    ).sort();
  }

  async read(spans: readonly Span[]): Promise<Buffer[]> {
    const head = this.#head;
    const isInHead = ({ file, offset, length }: Span): boolean =>
      file.number === head?.file.number &&
      offset >= 0 &&
      length >= 0 &&
      offset + length <= head.bytes.length;
    if (head && spans.every(isInHead))
      return spans.map(({ offset, length }) => head.bytes.subarray(offset, offset + length));
    return this.#runOnParts(spans, (part) => {
      const rows = new Float64Array(3 * part.length);
      for (const [i, { file, offset, length }] of part.entries())
        rows.set([file.number, offset, length], 3 * i);
      return (addon) => addon.checkpoint.readFiles(this.handle, rows);
    });
  }

  addContents(name: string, bytes: Uint8Array): FoundFile {
    return callEngine(this.#options.context, (addon) =>
      addon.checkpoint.addContents(this.handle, name, bytes),
    );
  }

  async listOcdbt(budget: Budget): ReturnType<Files['listOcdbt']> {
    const {
      keys,
      values: rows,
      files,
    } = await runOperation(this.#options, (addon) => addon.checkpoint.listOcdbt(this.handle));
    for (const file of files) budget.allowFor(file);
    budget.spendText(keys.length);
    budget.spend((KEY_COST * rows.length) / 3);
    const places = new Map<string, number>();
    for (const [i, key] of keys.split('\0', rows.length / 3).entries()) {
      budget.spendKey(key);
      places.set(key, 3 * i);
    }
    const get = (key: string): Span | undefined => {
      const at = places.get(key);
      if (at === undefined) return undefined;
      return { file: files[rows[at]], offset: rows[at + 1], length: rows[at + 2] };
    };
    return { values: { keys: () => places.keys(), get }, files: files.slice(1) };
  }

  async #runOnParts<T, R>(
    items: readonly T[],
    startOf: (part: readonly T[]) => Start<R[]>,
  ): Promise<R[]> {
    const size = Math.max(Math.ceil(items.length / MAX_CALLS), 16);
    const calls = Array.from({ length: Math.ceil(items.length / size) }, (_, i) =>
      runOperation(this.#options, startOf(items.slice(i * size, (i + 1) * size))),
    );
    return (await Promise.all(calls)).flat() as R[];
  }
}
