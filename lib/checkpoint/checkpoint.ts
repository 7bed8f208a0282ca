import { CheckpointError, type Problem, problemsError, within } from '../base/error.js';
import { groupBy } from '../base/group.js';
import type { Shape } from '../base/shape.js';
import { engine, errorFromFailure } from '../engine/engine.js';
import { abortedError, runOperation, type Watch, WatchGroup } from '../engine/operation.js';
import type { CacheUse, Damage, Held, Readers } from '../engine/records.js';
import { readUnitOf } from '../format/array-type.js';
import { resolveAlias } from '../run/find-run.js';
import { runAbove } from '../run/layout.js';
import type { Connection } from '../storage/location.js';
import { connect, type Source } from '../storage/location.js';
import type { Tree } from '../tree/table.js';
import { type Contents, openPath, parsers, readStore, type Store, type Target } from './open.js';
import type { SliceCache } from './slice-cache.js';

/** What a checkpoint is opened for, as in "Cannot restore". */
type Verb = 'restore' | 'verify' | 'inspect' | 'convert' | 'compare' | 'measure' | 'read';

export interface OpenOptions {
  readonly signal?: AbortSignal;
  /** Whether damage that leaves the tree readable is no error. */
  readonly rescue?: boolean;
}

export interface ReadOptions extends OpenOptions, Watch {
  /** Whether the arrays without a target are skipped. Otherwise they are checked. */
  readonly onlyTargets?: boolean;
  /** The size of what is read, for progress. By default that of all tensors. */
  readonly totalBytes?: number;
  /** Whether the targets' pages are still untouched. */
  readonly freshTargets?: boolean;
  /** What the read keeps for later ones, and takes from earlier ones. */
  readonly cache?: CacheUse;
  /** The chunks that the targets hold from earlier reads. */
  readonly held?: Held<'chunks'>;
  /** The arrays that are not checked, though they have no target. */
  readonly skipped?: readonly number[];
  /** Work for this thread while the engine reads. */
  readonly meanwhile?: () => void;
}

export interface DamageReport {
  /** The damaged tensors by the numbers of their arrays, in the tree's order. */
  readonly leaves: ReadonlyMap<number, Problem>;
  /** The damaged tensors, and then the damage that costs no tensor. */
  readonly all: readonly Problem[];
}

/** A Checkpoint is open for reading, whichever program wrote it and wherever it is. */
export class Checkpoint {
  readonly connection: Connection;
  /** The beginning of each error message. */
  readonly context: string;
  isClosed = false;
  /** The cache of the reads of single tensors. Set only for `openCheckpoint`. */
  cache: SliceCache | undefined;
  /** The default of the option `mmap`. */
  mapsByDefault = false;
  #contents!: Contents;
  readonly #handles: Held<'checkpoint'>[] = [];

  /** Opens a checkpoint once this thread's saves to it have ended. The caller closes it. */
  static async open(source: Source, verb: Verb, options: OpenOptions = {}): Promise<Checkpoint> {
    const { signal, rescue } = options;
    const connecting = connect(source);
    const connection = connecting instanceof Promise ? await connecting : connecting;
    const checkpoint = new Checkpoint(connection, verb);
    const opening = {
      context: '',
      signal,
      isLoneFile: connection.isLoneFile,
      nameUrls: connection.nameUrls,
      bypassesCache: verb === 'verify',
      handles: checkpoint.#handles,
    };
    try {
      checkpoint.#contents = await checkpoint.#untilAborted(signal, () =>
        openPath(connection.path, opening).catch((error) => {
          throw within(checkpoint.context, error);
        }),
      );
      if (!rescue) checkpoint.checkSound([]);
      return checkpoint;
    } catch (error) {
      await checkpoint.close();
      // A real `latest` comes first, also one that this thread is still saving.
      const isMissing = (error as CheckpointError).code === 'NOT_FOUND' && !connection.close;
      const step = isMissing ? await resolveAlias(connection.path) : undefined;
      if (step !== undefined) return Checkpoint.open(step, verb, options);
      throw await checkpoint.explain(error);
    }
  }

  /** Opens a checkpoint for the duration of `work`. */
  static async use<T>(
    source: Source,
    verb: Verb,
    options: OpenOptions,
    work: (checkpoint: Checkpoint) => T | Promise<T>,
  ): Promise<T> {
    const checkpoint = await Checkpoint.open(source, verb, options);
    try {
      return await checkpoint.#untilAborted(options.signal, async () => {
        const result = await work(checkpoint);
        await checkpoint.connection.finish?.();
        return result;
      });
    } catch (error) {
      throw await checkpoint.explain(error);
    } finally {
      await checkpoint.close();
    }
  }

  private constructor(connection: Connection, verb: Verb) {
    this.connection = connection;
    this.context = `Cannot ${verb} ${connection.name}`;
  }

  /** The name for messages and reports. */
  get path(): string {
    return this.connection.name;
  }

  get contents(): Contents {
    return this.#contents;
  }

  get tree(): Tree {
    return this.#contents.tree;
  }

  /** The size of the tensors in memory. */
  get bytes(): number {
    return this.tree.sourceBytes;
  }

  storedSizeOf(array: number): number {
    const { storedSizes, first } = this.storeOf(array);
    return storedSizes[array - first];
  }

  /** Reading less than this of an array costs as much as reading all of it. */
  chunkShapeOf(array: number): Shape {
    const { types, typeOf, first } = this.storeOf(array);
    return readUnitOf(types[typeOf[array - first]]);
  }

  /**
   * Reads arrays into their targets, and checks them. Each batch is made while those before it are being
   * read. Damage throws, unless `rescue` is set: it is then the result.
   */
  async read(batches: Iterable<readonly Target[]>, options: ReadOptions): Promise<Damage[]> {
    const { onlyTargets, totalBytes = this.bytes, onProgress } = options;
    const { freshTargets, rescue: pastDamage, signal, cache, held } = options;
    const { connection, context } = this;
    if (!onlyTargets && connection.expectWholeRead) await connection.expectWholeRead();
    const unread = onlyTargets ? undefined : this.#distinctArrays();
    if (unread) for (const array of options.skipped ?? []) unread[array] = 0;
    const reads: Promise<Damage[]>[] = [];
    const group = new WatchGroup({ signal, onProgress }, totalBytes);
    const start = (batch: readonly Target[]): void => {
      if (unread) for (const target of batch) unread[target[0]] = 0;
      for (const [store, own] of this.#byStore(batch)) {
        const settings = { context, totalBytes, freshTargets, pastDamage, cache, held };
        reads.push(readStore(store, own, Object.assign(settings, group.add())));
      }
    };

    // All start in this turn of the event loop, which gives them their place in the devices' order.
    try {
      for (const batch of batches) start(batch);
      const checks = unread ? checksOf(unread) : [];
      if (checks.length > 0 || reads.length === 0) start(checks);
      options.meanwhile?.();
    } finally {
      // None may still be writing to its targets when this rejects.
      await Promise.allSettled(reads);
      group.end();
    }
    const damage = (await Promise.all(reads)).flat();
    this.#checkCasts(damage);
    if (!options.rescue) this.checkSound(damage);
    return damage;
  }

  /** Reports the damage that reads have found, and that which was found on opening. */
  reportDamage(found: readonly Damage[]): DamageReport {
    const damage = [...this.#contents.damage, ...found];
    const leaves = new Map<number, Problem>();
    if (damage.length === 0) return { leaves, all: [] };
    const toProblem = ({ file, failure }: Damage): Problem => ({ file, message: failure.message });
    const byArray = new Map(damage.map((entry) => [entry.array, entry]));
    const { tree } = this;
    for (const row of tree.arrays) {
      const entry = byArray.get(tree.indices[row]);
      if (entry) leaves.set(tree.indices[row], { path: tree.pathOf(row), ...toProblem(entry) });
    }
    const others = damage.filter(({ array }) => array === undefined || !leaves.has(array));
    return { leaves, all: [...leaves.values(), ...others.map(toProblem)] };
  }

  /** Throws if reads have found damage, or the opening has. */
  checkSound(found: readonly Damage[]): void {
    const problems = this.reportDamage(found).all;
    if (problems.length === 0) return;
    const failures = [...this.#contents.damage, ...found].map(({ failure }) => failure);
    // What could not be read may be whole, so that alone is not called corrupt.
    if (failures.every(({ code }) => code !== 'CORRUPT')) {
      const { code, message, cause } = errorFromFailure(failures[0], this.context);
      throw new CheckpointError(code, message, { cause, problems });
    }
    throw problemsError(
      'CORRUPT',
      `${this.context}: it is damaged.`,
      problems,
      `Use another checkpoint, or restore with { rescue: true } to get the leaves that are whole.`,
    );
  }

  /** An error that names the true cause, if the files are gone, or only pointers to the real ones. */
  async explain(error: unknown): Promise<unknown> {
    const { path, close } = this.connection;
    const { code } = error as CheckpointError;
    // A step that is pruned while it is read loses its files one by one, which looks like damage.
    if (code === 'CORRUPT' && !close && (await isGone(path)))
      return new CheckpointError('NOT_FOUND', `${this.context}: it was removed while it was read`);
    return (await parsers.get()()).explainPlaceholders(path, error);
  }

  /** The users who may read the source, and so may read a copy of it. A step goes by its run too. */
  readers(): Promise<Readers> {
    return runOperation({ context: this.context }, (addon) =>
      addon.checkpoint.findReaders(
        this.#handles,
        runAbove(this.connection.path),
        this.#contents.folder?.weights,
      ),
    );
  }

  /** Releases the files and the connection. It may be called twice, and never rejects. */
  async close(): Promise<void> {
    this.isClosed = true;
    this.cache?.release();
    this.cache = undefined;
    for (const handle of this.#handles.splice(0)) engine().release(handle);
    await this.connection.close?.();
  }

  /**
   * An abort during `work` ends the connection. The engine waits for its reads, and a server that is
   * silent would otherwise hold up the abort.
   */
  async #untilAborted<T>(signal: AbortSignal | undefined, work: () => Promise<T>): Promise<T> {
    if (signal === undefined || this.connection.close === undefined) return work();
    const disconnect = (): void => void this.connection.close?.();
    signal.addEventListener('abort', disconnect);
    try {
      return await work();
    } catch (error) {
      throw signal.aborted ? abortedError(this.context, signal) : error;
    } finally {
      signal.removeEventListener('abort', disconnect);
    }
  }

  #checkCasts(found: readonly Damage[]): void {
    const misfits = found.filter(({ isOfCast }) => isOfCast);
    if (misfits.length === 0) return;
    const { leaves } = this.reportDamage(misfits);
    const problems = misfits.map(({ array, failure }) => ({
      path: leaves.get(array as number)?.path,
      message: failure.message,
    }));
    throw problemsError('LIMIT', `${this.context}: a cast does not fit.`, problems);
  }

  storeOf(array: number): Store {
    return this.#contents.stores.findLast(({ first }) => first <= array) as Store;
  }

  #byStore(batch: readonly Target[]): Iterable<[Store, readonly Target[]]> {
    const { stores } = this.#contents;
    if (stores.length === 1 || batch.length === 0) return [[stores[0], batch]];
    return groupBy(batch, ([array]) => this.storeOf(array));
  }

  /** Marks each array that holds bytes of its own. The others are further names for those. */
  #distinctArrays(): Uint8Array {
    const { stores, tree } = this.#contents;
    const marks = new Uint8Array(stores.reduce((sum, { typeOf }) => sum + typeOf.length, 0));
    for (const { types, typeOf, first } of stores) {
      const isScalar = types.map(({ shape }) => shape.length === 0);
      for (let i = 0; i < typeOf.length; i++) if (isScalar[typeOf[i]]) marks[first + i] = 1;
    }
    for (const row of tree.arrays) marks[tree.indices[row]] = 1;
    return marks;
  }
}

/** Targets that only check the marked arrays. */
function checksOf(marks: Uint8Array): Target[] {
  const targets: Target[] = [];
  for (let at = marks.indexOf(1); at !== -1; at = marks.indexOf(1, at + 1))
    targets.push([at, undefined]);
  return targets;
}

async function isGone(path: string): Promise<boolean> {
  try {
    const { handle } = await runOperation({ context: '' }, (addon) =>
      addon.checkpoint.open(path, false),
    );
    engine().release(handle);
    return false;
  } catch (error) {
    return (error as CheckpointError).code === 'NOT_FOUND';
  }
}
