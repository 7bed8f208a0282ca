import type { DType } from '../base/dtype.js';
import { CheckpointError, callerError } from '../base/error.js';
import { aBoolean, aFunction, aSignal, checkArgument, checkOptions } from '../base/options.js';
import { byteSize } from '../base/shape.js';
import type { Tensor } from '../base/tensor.js';
import { engine } from '../engine/engine.js';
import { makeContainer } from '../tree/container.js';
import { LazyTensor } from '../tree/lazy-tensor.js';
import type { ArrayNode, Node, Primitive } from '../tree/node.js';
import { pathCounter, walkEveryPath } from '../tree/paths.js';
import { aCast } from '../tree/reshape/cast.js';
import { type Reshaping, reshape } from '../tree/reshape/reshape.js';
import { aSelection } from '../tree/reshape/select.js';
import { InstanceStandIn } from '../tree/stand-ins.js';
import { checkReadable } from '../tree/unreadable.js';
import { type CheckpointInfo, describeCheckpoint } from './inspect.js';
import {
  readSlice,
  readTensors,
  type SliceRange,
  type TensorReadOptions,
  tensorReadRules,
} from './read-tensors.js';
import type { CheckpointReader } from './reader.js';
import { type Restored, type RestoreOptions, restoreWith } from './restore.js';
import { checkTensorPath, TensorIndex } from './tensor-index.js';

export interface EntriesOptions
  extends Pick<Reshaping, 'select' | 'cast'>,
    Pick<TensorReadOptions, 'shared' | 'signal'> {}

/** An iteration reads small tensors together, up to this much, since each read has its latency. */
const MAX_BATCH_BYTES = 32 * 2 ** 20;

/** A tensor of an open checkpoint. Where it is written unchanged, it is never in memory whole. */
export class StoredTensor<D extends DType = DType> extends LazyTensor<D> {
  readonly #handle: Handle;
  readonly #node: ArrayNode;

  /** @internal */
  constructor(handle: Handle, node: ArrayNode) {
    super(node as ArrayNode & { dtype: D }, () => this.slice([]));
    this.#handle = handle;
    this.#node = node;
  }

  /** @internal */
  get origin(): { handle: Handle; node: ArrayNode } {
    return { handle: this.#handle, node: this.#node };
  }

  override read<To extends DType = D>(options: TensorReadOptions<To> = {}): Promise<Tensor<To>> {
    return this.slice([], options);
  }

  /** Reads only the chunks that the ranges touch. Dimensions without a range are whole. */
  override async slice<To extends DType = D>(
    ranges: readonly SliceRange[],
    options: TensorReadOptions<To> = {},
  ): Promise<Tensor<To>> {
    checkOptions('The read of a tensor', options, tensorReadRules);
    const read = this.#handle.use((reader) => readSlice(reader, this.#node, ranges, options));
    return read as Promise<Tensor<To>>;
  }
}

/** The methods of a {@link CheckpointHandle}. A `path` is as `select` takes it, or a name. */
export class Handle {
  readonly #reader: CheckpointReader;
  readonly #index: TensorIndex;
  readonly #stored = new Map<ArrayNode, StoredTensor>();
  readonly #reads = new Set<Promise<unknown>>();
  #closing: Promise<void> | undefined;

  /** @internal */
  constructor(reader: CheckpointReader) {
    this.#reader = reader;
    this.#index = new TensorIndex(reader.tree.root);
  }

  /** The name of each tensor, in the tree's order. A tied tensor has several. */
  keys(): string[] {
    const names: string[] = [];
    walkEveryPath(this.#reader.tree.root, (node, keys) => {
      if (node.type === 'array' && !node.unreadable) names.push(this.#index.nameOf(keys));
    });
    return names;
  }

  has(path: string): boolean {
    checkTensorPath(path);
    return this.#index.has(path);
  }

  /** The tensor's shape and dtype, and the means to read it later. */
  get<D extends DType = DType>(path: string): StoredTensor<D> {
    checkTensorPath(path);
    return this.#storedAs(this.#index.find(path, this.#reader.context)) as StoredTensor<D>;
  }

  read<D extends DType = DType>(path: string, options?: TensorReadOptions<D>): Promise<Tensor<D>> {
    return this.slice(path, [], options);
  }

  /** Reads only the chunks that the ranges touch. Dimensions without a range are whole. */
  async slice<D extends DType = DType>(
    path: string,
    ranges: readonly SliceRange[],
    options?: TensorReadOptions<D>,
  ): Promise<Tensor<D>> {
    return this.get(path).slice(ranges, options);
  }

  /** As the function `restore`. */
  restore<T>(options: RestoreOptions & { readonly into: T }): Promise<T>;
  restore<T>(options: RestoreOptions & { readonly like: T }): Promise<Restored<T>>;
  restore<T = unknown>(options?: RestoreOptions): Promise<T>;
  restore(options: RestoreOptions = {}): Promise<unknown> {
    return restoreWith(options, (use) =>
      this.use(async (reader) => {
        const tree = await use(reader);
        if (options.select === undefined && !options.partial)
          await reader.source.connection.finish?.();
        return tree;
      }),
    );
  }

  /** Reads each tensor when the loop comes to it, and gives it with its name. */
  async *entries(options: EntriesOptions = {}): AsyncGenerator<[name: string, tensor: Tensor]> {
    const rules = { select: aSelection, cast: aCast, shared: aBoolean, signal: aSignal };
    checkOptions('entries()', options, rules);
    const { connection } = this.#reader.source;
    const batches = this.#planBatches(options);
    if (options.select === undefined) await this.use(async () => connection.expectWholeRead?.());
    for (const batch of batches) {
      const tensors = await this.use((reader) => readTensors(reader, batch, options));
      for (const { keys } of batch) yield [this.#index.nameOf(keys), tensors.shift() as Tensor];
    }
    if (options.select === undefined) await this.use(async () => connection.finish?.());
  }

  [Symbol.asyncIterator](): AsyncGenerator<[name: string, tensor: Tensor]> {
    return this.entries();
  }

  /**
   * The saved tree, with what `change` gives in place of each tensor: by default, the StoredTensor.
   * It reads nothing. The result is for `exportSafetensors`, or for the `transform` of `convert`.
   */
  map<T = unknown>(change: (tensor: StoredTensor, name: string) => unknown = (same) => same): T {
    checkArgument('The argument of map()', change, aFunction);
    const { root, values } = this.#reader.tree;
    const count = pathCounter();
    const build = (node: Node, keys: readonly Primitive[]): unknown => {
      count();
      switch (node.type) {
        case 'array':
          return node.unreadable
            ? this.#storedAs(node)
            : change(this.#storedAs(node), this.#index.nameOf(keys));
        case 'value':
          return values[node.index];
        case 'ref':
          return build(node.target, keys);
        case 'instance':
          return new InstanceStandIn(node.name, build(node.child, keys));
        default:
          return makeContainer(
            node,
            node.children.map((child, i) =>
              build(child, [...keys, node.type === 'keyed' ? node.keys[i] : i]),
            ),
          );
      }
    };
    return build(root, []) as T;
  }

  /** Lets the reads that are under way end, and then closes the files. */
  close(): Promise<void> {
    this.#closing ??= Promise.allSettled(this.#reads).then(() => this.#reader.source.close());
    return this.#closing;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** @internal Each read has a reader of its own, so that its failure spoils no other. */
  async use<T>(read: (reader: CheckpointReader) => Promise<T>): Promise<T> {
    const { context, source } = this.#reader;
    if (this.#closing || source.isClosed)
      throw new CheckpointError('INVALID_ARGUMENT', `${context}: it has been closed`);
    const reading = read(this.#reader.fork());
    this.#reads.add(reading);
    try {
      return await reading;
    } catch (error) {
      throw await source.explain(error);
    } finally {
      this.#reads.delete(reading);
    }
  }

  #storedAs(node: ArrayNode): StoredTensor {
    const stored = this.#stored.get(node) ?? new StoredTensor(this, node);
    this.#stored.set(node, stored);
    return stored;
  }

  #planBatches({ select, cast }: EntriesOptions): { node: ArrayNode; keys: Primitive[] }[][] {
    const { tree, context } = this.#reader;
    let root: Node;
    try {
      root = reshape(tree.root, { select, cast });
    } catch (error) {
      throw callerError(context, error);
    }
    checkReadable(root, context);
    const most = Math.min(MAX_BATCH_BYTES, engine().status().settings.memoryBudget / 4);
    const batches: { node: ArrayNode; keys: Primitive[] }[][] = [];
    let bytes = Number.POSITIVE_INFINITY;
    walkEveryPath(root, (node, keys) => {
      if (node.type !== 'array') return;
      bytes += byteSize(node);
      if (bytes > most) {
        batches.push([]);
        bytes = byteSize(node);
      }
      batches[batches.length - 1].push({ node, keys: [...keys] });
    });
    return batches;
  }
}

/** An open checkpoint: what `inspect` tells of it, and the means to read it piece by piece. */
export type CheckpointHandle = CheckpointInfo & Handle;

export function handleOf(reader: CheckpointReader): CheckpointHandle {
  return Object.assign(new Handle(reader), describeCheckpoint(reader));
}
