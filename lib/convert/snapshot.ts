import { copyBytes } from '../base/dtype.js';
import type { SourceData } from '../checkpoint/plan.js';
import { Dispatcher } from '../devices/dispatch.js';
import { shardsOf, startMoves, transfer } from '../devices/transfer.js';
import { callEngine, engine } from '../engine/engine.js';
import {
  Operation,
  type Outcome,
  resultOf,
  runOperation,
  type Start,
} from '../engine/operation.js';
import type { Held, NativeShard } from '../engine/records.js';
import { spoolDirectoryFor } from '../storage/location.js';
import type { FlatTree } from '../tree/flatten.js';
import { LazyTensor } from '../tree/lazy-tensor.js';
import { allocateTensor } from '../tree/leaves.js';
import { relayOf, ShardedTensor, type TensorData, wholeShardOf } from '../tree/sharded.js';
import type { IndexedLeaf } from '../tree/table.js';

function runBlocking<T>(context: string, start: Start<T>): T {
  const operation = new Operation({ context }, start);
  operation.blockUntil('done');
  return resultOf(operation.outcome as NonNullable<typeof operation.outcome>);
}

/** A smaller tensor of the host's is copied in less time than the engine takes to be told of it. */
export const SMALL_BYTES = 16 * 1024;
const MAX_PACKED_BYTES = 2 ** 30;

/**
 * A Snapshot is a copy of a tree's tensors for an export, but for lazy ones. What is past half of the
 * memory budget goes to a spill file.
 */
export class Snapshot implements Disposable {
  readonly #context: string;
  readonly #parts: Held<'memory'>[] = [];
  /** The function that gives each array's copy, by the array's number. */
  readonly #copies = new Map<number, () => SourceData | Promise<SourceData>>();
  /** The small tensors, one after the other, and by the number of each array where it ends there. */
  #packed = new Uint8Array(0);
  #ends = new Uint32Array(0);
  #taken: Promise<Outcome<void>> | undefined;

  constructor(context: string) {
    this.#context = context;
  }

  /** Blocks until the tensors may change. `path` is where the export goes. */
  take(flat: FlatTree, path: string): void {
    const { tree, objects, contents } = flat;
    const [inMemory, spilled]: IndexedLeaf[][] = [[], []];
    let room = engine().status().settings.memoryBudget / 2;
    room -= this.#pack(flat, Math.min(room, MAX_PACKED_BYTES));
    for (const row of tree.arrays) {
      if (this.#packedSizeOf(tree.indices[row]) > 0) continue;
      const leaf = tree.indexedLeafAt(row);
      const from = contents[leaf.index];
      if (objects[leaf.index] instanceof LazyTensor || leaf.bytes === 0) continue;
      // A GPU copies only to the host's memory.
      const maySpill = !(from instanceof ShardedTensor) || from.sharding.isAddressable;
      if (relayOf(from)) this.#readBack(leaf, from);
      else if (leaf.bytes > room && maySpill) spilled.push(leaf);
      else room -= inMemory[inMemory.push(leaf) - 1].bytes;
    }
    const sizesOf = (leaves: IndexedLeaf[]): number[] => leaves.map(({ bytes }) => bytes);
    const context = this.#context;
    const add = (parts: Held<'memory'>[]): void => {
      for (const part of parts) this.#parts.push(part);
    };
    add(callEngine(context, (addon) => addon.output.reserve(sizesOf(inMemory))));
    if (spilled.length > 0)
      add(
        runBlocking(context, (addon) =>
          addon.output.spill(spoolDirectoryFor(path), sizesOf(spilled)),
        ),
      );
    const moves = inMemory.concat(spilled).map((leaf, i) => {
      const to = [wholeShardOf(leaf, this.#parts[i])];
      this.#copies.set(leaf.index, i < inMemory.length ? () => to : () => this.#load(leaf, to));
      return { spec: leaf, from: shardsOf(contents[leaf.index], leaf), to };
    });
    const isOnHost = ({ spec }: (typeof moves)[number]): boolean => spec.sharding === undefined;
    runBlocking(context, startMoves(moves.filter(isOnHost))[1]);
    const ofDevices = new Operation(
      { context },
      startMoves(moves.filter((move) => !isOnHost(move)))[1],
    );
    this.#taken = ofDevices.ended();
    // The copies have their place in the devices' order, and a dispatched function may take long.
    if (!Dispatcher.isAnyBusy()) ofDevices.blockUntil('done');
  }

  /** The copy of an array in the host's memory, if it has one. */
  copyOf(array: number): SourceData | Promise<SourceData | undefined> {
    if (this.#packedSizeOf(array) > 0) return this.#placeOf(array);
    return Promise.resolve(this.#taken).then((taken) => {
      if (taken) resultOf(taken);
      return this.#copies.get(array)?.();
    });
  }

  [Symbol.dispose](): void {
    for (const part of this.#parts.splice(0)) engine().release(part);
  }

  /** Copies the small tensors, up to `most` bytes. Gives their size. */
  #pack({ tree, contents }: FlatTree, most: number): number {
    let size = 0;
    this.#ends = Uint32Array.from(contents, (from, array) => {
      const { bytes } = tree.leafAt(tree.arrays[array]);
      const isSmall = bytes < SMALL_BYTES && ArrayBuffer.isView(from) && from.byteLength === bytes;
      if (isSmall && size + bytes <= most) size += bytes;
      return size;
    });
    this.#packed = new Uint8Array(size);
    for (const [array, from] of contents.entries())
      if (this.#packedSizeOf(array) > 0) copyBytes(from as ArrayBufferView, this.#placeOf(array));
    return size;
  }

  #packedSizeOf(array: number): number {
    return (this.#ends[array] ?? 0) - (this.#ends[array - 1] ?? 0);
  }

  #placeOf(array: number): Uint8Array {
    return this.#packed.subarray(this.#ends[array - 1], this.#ends[array]);
  }

  /** The copy takes its place in the GPU's queue at once, and arrives through the event loop. */
  #readBack(spec: IndexedLeaf, from: TensorData): void {
    const to = allocateTensor(spec).data;
    const arrival = transfer([{ spec, from, to }]).then(() => to);
    arrival.catch(() => {}); // The export may fail before it asks.
    this.#copies.set(spec.index, () => arrival);
  }

  async #load(spec: IndexedLeaf, from: readonly NativeShard[]): Promise<SourceData> {
    const { data } = allocateTensor(spec);
    const [, start] = startMoves([{ spec, from, to: [wholeShardOf(spec, data)] }]);
    await runOperation({ context: this.#context }, start);
    return data;
  }
}
