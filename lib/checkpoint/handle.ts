import { traced } from '../base/diagnostics.js';
import type { DType } from '../base/dtype.js';
import { CheckpointError, callerError } from '../base/error.js';
import { memoize } from '../base/group.js';
import { aBoolean, aFunction, aSignal, checkArgument, checkOptions } from '../base/options.js';
import { engine } from '../engine/engine.js';
import type { Source } from '../storage/location.js';
import { makeContainer, StoredInstance } from '../tree/flatten.js';
import { LazyTensor } from '../tree/lazy-tensor.js';
import { aCast, aSelection, type Reshaping, reshape } from '../tree/reshape.js';
import {
  checkReadable,
  isContainer,
  type Primitive,
  pathCounter,
  type Tree,
} from '../tree/table.js';
import type { Tensor } from '../tree/tensor.js';
import { Checkpoint } from './checkpoint.js';
import { type CheckpointInfo, describeCheckpoint } from './inspect.js';
import { wantsMapping } from './mapping.js';
import { type Restored, restoreWith } from './restore.js';
import type { RestoreOptions } from './restore-options.js';
import { SliceCache } from './slice-cache.js';
import {
  checkTensorPath,
  type RowIndices,
  readRows,
  readSlice,
  readTensors,
  type SliceRange,
  TensorIndex,
  type TensorRead,
  type TensorReadOptions,
  tensorReadRules,
} from './slices.js';

/** Closes the files of handles that were dropped while open. */
const dropped = new FinalizationRegistry((checkpoint: Checkpoint) => void checkpoint.close());

/**
 * Parses a checkpoint once, and gives a [handle](docs/sources.md#a-handle) that keeps it open until
 * `close`. Use it to read many tensors or slices, or a model that is larger than memory. `signal`
 * stops only the opening, and `mmap` is the default of the handle's reads.
 *
 * @throws `NOT_FOUND` There is no checkpoint at the source.
 * @throws `CORRUPT` Its metadata is damaged.
 * @throws `UNSUPPORTED` Its format, or its version of that, cannot be read.
 * @example
 * await save('checkpoint', { embed: tensor(Float32Array.of(1, 2, 3, 4), { shape: [2, 2] }) });
 *
 * const model = await openCheckpoint('checkpoint');
 * model.keys(); // => ['embed']
 * (await model.rows('embed', [1, 0])).data; // => Float32Array.of(3, 4, 1, 2)
 * await model.close();
 */
export function openCheckpoint(
  source: Source,
  options: Pick<TensorReadOptions, 'mmap' | 'signal'> = {},
): Promise<CheckpointHandle> {
  return traced(async () => {
    checkOptions('openCheckpoint()', options, { mmap: aBoolean, signal: aSignal });
    const checkpoint = await Checkpoint.open(source, 'read', options);
    try {
      checkpoint.mapsByDefault = wantsMapping(checkpoint, options);
      const opened = await checkpoint.connection.endOpening?.();
      // A slice could otherwise join cached bytes of one version to new bytes of another.
      if (!opened?.isUnversioned) checkpoint.cache = new SliceCache();
      const handle = handleOf(checkpoint);
      dropped.register(handle, checkpoint, handle);
      return handle;
    } catch (error) {
      await checkpoint.close();
      throw error;
    }
  });
}

/** These are the options of {@link CheckpointHandle.entries}. */
export interface EntriesOptions
  extends Pick<Reshaping, 'select' | 'cast'>,
    Pick<TensorReadOptions, 'saturate' | 'shared' | 'mmap' | 'signal'> {}

/** An iteration reads small tensors together, up to this much, since each read has its latency. */
const MAX_BATCH_BYTES = 32 * 2 ** 20;

/**
 * A StoredTensor is a tensor of an open checkpoint that has not been read. Where it is written
 * unchanged, it is never in memory whole. Get one from {@link CheckpointHandle.get}.
 */
export class StoredTensor<D extends DType = DType> extends LazyTensor<D> {
  readonly #handle: Handle;
  readonly #row: number;

  /** @internal */
  constructor(handle: Handle, tree: Tree, row: number) {
    super(tree.leafAt(row), () => this.slice([]));
    this.#handle = handle;
    this.#row = row;
  }

  /** @internal */
  get origin(): { handle: Handle; row: number } {
    return { handle: this.#handle, row: this.#row };
  }

  /** Reads the whole tensor. */
  override read<To extends DType = D>(options: TensorReadOptions<To> = {}): Promise<Tensor<To>> {
    return this.slice([], options);
  }

  /** Reads part of the tensor, as {@link CheckpointHandle.slice} does. */
  override async slice<To extends DType = D>(
    ranges: readonly SliceRange[],
    options: TensorReadOptions<To> = {},
  ): Promise<Tensor<To>> {
    checkOptions('The read of a tensor', options, tensorReadRules);
    const read = this.#handle.use((checkpoint) =>
      readSlice(checkpoint, this.#row, ranges, options),
    );
    return read as Promise<Tensor<To>>;
  }

  /** Gathers rows of the tensor, as {@link CheckpointHandle.rows} does. */
  async rows<To extends DType = D>(
    indices: RowIndices,
    options: TensorReadOptions<To> = {},
  ): Promise<Tensor<To>> {
    checkOptions('rows()', options, tensorReadRules);
    const read = this.#handle.use((checkpoint) =>
      readRows(checkpoint, this.#row, indices, options),
    );
    return read as Promise<Tensor<To>>;
  }
}

/** The methods of a {@link CheckpointHandle}. */
export class Handle {
  readonly #checkpoint: Checkpoint;
  readonly #index: TensorIndex;
  readonly #storedAt = memoize((row: number) => new StoredTensor(this, this.#checkpoint.tree, row));
  readonly #reads = new Set<Promise<unknown>>();
  #closing: Promise<void> | undefined;

  /** @internal */
  constructor(checkpoint: Checkpoint) {
    this.#checkpoint = checkpoint;
    this.#index = new TensorIndex(checkpoint.tree);
  }

  /**
   * Gives the [name](docs/sources.md#a-handle) of each tensor, in the tree's order. A tied tensor
   * is listed under each of its names.
   */
  keys(): string[] {
    const names: string[] = [];
    const { tree } = this.#checkpoint;
    tree.forEachPath((row, keys) => {
      const type = tree.types[row];
      if (type.tag === 'array' && !type.unreadable) names.push(this.#index.nameOf(keys));
    });
    return names;
  }

  /** Says whether a path names exactly one tensor. */
  has(path: string): boolean {
    checkTensorPath(path);
    return this.#index.has(path);
  }

  /**
   * Gives one tensor unread: its shape and dtype, and the means to read it later.
   *
   * @throws `NOT_FOUND` There is no tensor at the path.
   * @throws `INVALID_ARGUMENT` The path matches several tensors.
   */
  get<D extends DType = DType>(path: string): StoredTensor<D> {
    checkTensorPath(path);
    return this.#storedAt(this.#index.find(path, this.#checkpoint.context)) as StoredTensor<D>;
  }

  /**
   * Reads one tensor. Reading fails as in {@link restore}.
   *
   * @throws `NOT_FOUND` There is no tensor at the path.
   * @throws `INVALID_ARGUMENT` The path matches several tensors, or the handle is closed.
   */
  read<D extends DType = DType>(path: string, options?: TensorReadOptions<D>): Promise<Tensor<D>> {
    return this.slice(path, [], options);
  }

  /** Reads part of one tensor, as {@link restoreSlice} does. */
  async slice<D extends DType = DType>(
    path: string,
    ranges: readonly SliceRange[],
    options?: TensorReadOptions<D>,
  ): Promise<Tensor<D>> {
    return this.get(path).slice(ranges, options);
  }

  /**
   * Gathers the rows at `indices` along the first dimension into one tensor. Each chunk that they
   * need is read and decoded once.
   *
   * @throws `INVALID_ARGUMENT` An index lies outside the tensor.
   */
  async rows<D extends DType = DType>(
    path: string,
    indices: RowIndices,
    options?: TensorReadOptions<D>,
  ): Promise<Tensor<D>> {
    return this.get(path).rows(indices, options);
  }

  /** Reads the tree, as the function {@link restore} does. */
  restore<T>(options: RestoreOptions & { readonly into: T }): Promise<T>;
  restore<T>(options: RestoreOptions & { readonly like: T }): Promise<Restored<T>>;
  restore<T = unknown>(options?: RestoreOptions): Promise<T>;
  restore(options: RestoreOptions = {}): Promise<unknown> {
    return restoreWith(options, (work) =>
      this.use(work, options.select === undefined && !options.partial),
    );
  }

  /** Reads each tensor when the loop comes to it, and gives it with its name. */
  async *entries(options: EntriesOptions = {}): AsyncGenerator<[name: string, tensor: Tensor]> {
    const { saturate, shared, mmap, signal } = tensorReadRules;
    const rules = { select: aSelection, cast: aCast, saturate, shared, mmap, signal };
    checkOptions('entries()', options, rules);
    const { connection } = this.#checkpoint;
    const batches = this.#planBatches(options);
    const whole = options.select === undefined ? connection.beginRead?.(true) : undefined;
    try {
      if (options.select === undefined) await this.use(async () => connection.expectWholeRead?.());
      for (const batch of batches) {
        const tensors = await this.use((checkpoint) => readTensors(checkpoint, batch, options));
        for (const { keys } of batch) yield [this.#index.nameOf(keys), tensors.shift() as Tensor];
      }
      if (options.select === undefined) await this.use(async () => whole?.confirm());
    } finally {
      await whole?.end();
    }
  }

  /** Lets `for await` go through the handle's `entries()`. */
  [Symbol.asyncIterator](): AsyncGenerator<[name: string, tensor: Tensor]> {
    return this.entries();
  }

  /**
   * Gives the saved tree, with what `change` returns in place of each tensor, or by default the
   * {@link StoredTensor}. It reads nothing. The result is for [surgery](docs/surgery.md).
   */
  map<T = unknown>(change: (tensor: StoredTensor, name: string) => unknown = (same) => same): T {
    checkArgument('The argument of map()', change, aFunction);
    const { tree } = this.#checkpoint;
    const count = pathCounter();
    const build = (given: number, keys: readonly Primitive[]): unknown => {
      count();
      const row = tree.resolve(given);
      const type = tree.types[row];
      if (type.tag === 'instance') return new StoredInstance(type.name, build(row + 1, keys));
      if (type.tag === 'array') {
        const stored = this.#storedAt(row);
        return type.unreadable ? stored : change(stored, this.#index.nameOf(keys));
      }
      if (!isContainer(type)) return tree.valueAt(row);
      const children = tree.childrenOf(row);
      const own = children.map((child) => tree.keys[child]);
      const items = children.map((child, i) => build(child, [...keys, own[i]]));
      return makeContainer(type, own, items);
    };
    return build(0, []) as T;
  }

  /** Lets the reads that are under way end, and then closes the files. */
  close(): Promise<void> {
    dropped.unregister(this); // The registry would keep the whole tree until a full collection.
    this.#closing ??= Promise.allSettled(this.#reads).then(() => this.#checkpoint.close());
    return this.#closing;
  }

  /** Closes the handle at the end of an `await using` block. */
  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** @internal Runs a read that `close` waits for. `isWhole` says that it is of all tensors. */
  use<T>(read: (checkpoint: Checkpoint) => Promise<T>, isWhole = false): Promise<T> {
    return traced(async () => {
      const checkpoint = this.#checkpoint;
      if (this.#closing || checkpoint.isClosed)
        throw new CheckpointError('INVALID_ARGUMENT', `${checkpoint.context}: it has been closed`);
      const result = read(checkpoint);
      const remote = checkpoint.connection.beginRead?.(isWhole);
      const reading = remote
        ? result
            .then(remote.confirm)
            .finally(remote.end)
            .then(() => result)
        : result;
      this.#reads.add(reading);
      try {
        return await reading;
      } catch (error) {
        throw await checkpoint.explain(error);
      } finally {
        this.#reads.delete(reading);
      }
    });
  }

  #planBatches({ select, cast }: EntriesOptions): (TensorRead & { keys: Primitive[] })[][] {
    const { context } = this.#checkpoint;
    let tree: Tree;
    try {
      tree = reshape(this.#checkpoint.tree, { select, cast });
    } catch (error) {
      throw callerError(context, error);
    }
    checkReadable(tree, context);
    const most = Math.min(MAX_BATCH_BYTES, engine().status().settings.memoryBudget / 4);
    const batches: (TensorRead & { keys: Primitive[] })[][] = [];
    let batchBytes = Number.POSITIVE_INFINITY;
    tree.forEachPath((row, keys) => {
      if (tree.types[row].tag !== 'array') return;
      const { shape, dtype, bytes } = tree.leafAt(row);
      batchBytes += bytes;
      if (batchBytes > most) {
        batches.push([]);
        batchBytes = bytes;
      }
      batches[batches.length - 1].push({ array: tree.indices[row], shape, dtype, keys: [...keys] });
    });
    return batches;
  }
}

/**
 * A CheckpointHandle is an open checkpoint, which can be read piece by piece. The `path` that its
 * methods take is a tensor's name, or a [path](docs/api.md#paths) that matches one tensor.
 */
export type CheckpointHandle = CheckpointInfo & Handle;

export function handleOf(checkpoint: Checkpoint): CheckpointHandle {
  return Object.assign(new Handle(checkpoint), describeCheckpoint(checkpoint));
}
