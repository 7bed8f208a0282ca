import type { DType } from '../base/dtype.js';
import { CheckpointError, listProblems, type Problem } from '../base/error.js';
import { byteSize, type Shape } from '../base/shape.js';
import type { ArrayType, NativeArray } from '../engine/binding.js';
import { errorFromFailure } from '../engine/engine.js';
import type { Watch } from '../engine/operation.js';
import type { Damage } from '../engine/read-binding.js';
import { readUnitOf } from '../formats/array-type.js';

import { type Location, resolveLocation } from '../storage/location.js';
import { formatPath, nodesOf, type Tree, walk } from '../tree/node.js';
import { type ArrayStore, readArrays, type Target } from './array-store.js';
import type { Contents, Format } from './contents.js';
import { Opener } from './open.js';

export interface ReadOptions extends Watch {
  /** Where stored arrays go, by index, and the dtype to cast each to. The others are only checked. */
  readonly targets?: readonly (readonly [array: number, target: NativeArray, dtype?: DType])[];
  /** Whether to skip the others instead. */
  readonly onlyTargets?: boolean;
  /** For progress; by default, of all tensors. */
  readonly totalBytes?: number;
  readonly freshTargets?: boolean;
  readonly pastDamage?: boolean;
}

/** An open checkpoint whose metadata has been checked. Array nodes index its stored arrays. */
export class CheckpointReader {
  readonly path: string;
  /** Begins each error message. */
  readonly context: string;
  readonly format: Format;
  readonly tree: Tree;
  readonly metadata: Tree;
  /** The size of the tensors in memory. */
  readonly bytes: number;
  readonly storedBytes: number;
  readonly committedAt: Date | undefined;
  /** Each with the index of its first array. */
  readonly #stores: (ArrayStore & { readonly first: number })[] = [];
  readonly #damage: Damage[];
  /** By index, 1 for each array that holds bytes of its own: the others are further names for those. */
  readonly #isDistinct: Uint8Array;

  /** Opens a checkpoint for the duration of `use`, once this thread's saves to it have ended. */
  static async use<T>(
    location: Location,
    verb: 'restore' | 'verify' | 'inspect' | 'convert' | 'compare' | 'measure',
    signal: AbortSignal | undefined,
    use: (reader: CheckpointReader) => T | Promise<T>,
  ): Promise<T> {
    const path = resolveLocation(location);
    const context = `Cannot ${verb} ${path}`;

    const opener = new Opener(signal, verb === 'verify');
    try {
      return await use(new CheckpointReader(path, context, await opener.open(path, context)));
    } finally {
      opener.close();
    }
  }

  private constructor(path: string, context: string, contents: Contents) {
    this.path = path;
    this.context = context;
    this.format = contents.format;
    this.tree = contents.tree;
    this.metadata = contents.metadata;
    this.storedBytes = contents.storedBytes;
    this.committedAt = contents.committedAt;
    this.#damage = [...contents.damage];
    this.#isDistinct = new Uint8Array(
      contents.stores.reduce((sum, { typeOf }) => sum + typeOf.length, 0),
    );
    let first = 0;
    for (const store of contents.stores) {
      this.#stores.push({ ...store, first });
      this.#record(store, first, store.damage);
      const isScalar = store.types.map(({ shape }) => shape.length === 0);
      for (let i = 0; i < store.typeOf.length; i++)
        if (isScalar[store.typeOf[i]]) this.#isDistinct[first + i] = 1;
      first += store.typeOf.length;
    }
    let bytes = 0;
    for (const node of nodesOf(this.tree.root).arrays) {
      bytes += byteSize(node);
      this.#isDistinct[node.index] = 1;
    }
    this.bytes = bytes;
  }

  /** Whether a changed bit in a tensor is sure to be noticed. */
  get hasChecksums(): boolean {
    return this.format === 'tensorkeep' || this.format === 'npz';
  }

  /** The store that holds an array, and its index there. */
  locate(arrayIndex: number): { store: ArrayStore; index: number; type: ArrayType } {
    const store = this.#stores.findLast(({ first }) => first <= arrayIndex) ?? this.#stores[0];
    const index = arrayIndex - store.first;
    return { store, index, type: store.types[store.typeOf[index]] };
  }

  storedSizeOf(arrayIndex: number): number {
    const { store, index } = this.locate(arrayIndex);
    return store.storedSizes[index];
  }

  /** Reading less than this of an array costs as much as reading all of it. */
  chunkShapeOf(arrayIndex: number): Shape {
    return readUnitOf(this.locate(arrayIndex).type);
  }

  /** Reads and checks every array. Damage does not throw; ask for it afterwards. */
  async read(options: ReadOptions): Promise<void> {
    const { targets = [], onlyTargets, totalBytes = this.bytes, onProgress } = options;
    const { freshTargets, pastDamage, signal } = options;
    const all: Target[] = targets.slice();
    if (!onlyTargets) {
      const toCheck = this.#isDistinct.slice();
      for (const target of targets) toCheck[target[0]] = 0;
      for (let at = toCheck.indexOf(1); at !== -1; at = toCheck.indexOf(1, at + 1))
        all.push([at, undefined]);
    }

    // All start at once, which gives them their place in the devices' order.
    const done = this.#stores.map(() => 0);
    const reads = this.#stores.map(async (store, i) => {
      const { first, typeOf } = store;
      const own =
        this.#stores.length === 1
          ? all
          : all
              .filter(([array]) => array >= first && array < first + typeOf.length)
              .map(([array, target, dtype]): Target => [array - first, target, dtype]);
      const report: Watch['onProgress'] = ({ bytes }) => {
        done[i] = bytes;
        onProgress?.({
          bytes: Math.min(
            done.reduce((sum, part) => sum + part),
            totalBytes,
          ),
          totalBytes,
        });
      };
      const watch = { context: this.context, totalBytes, signal, onProgress: onProgress && report };
      this.#record(
        store,
        first,
        await readArrays(store, own, { ...watch, freshTargets, pastDamage }),
      );
    });
    // None may still be writing to its targets when this rejects.
    await Promise.allSettled(reads);
    await Promise.all(reads);
  }

  #record({ prefix }: ArrayStore, first: number, damage: readonly Damage[]): void {
    for (const { file, failure, array } of damage)
      this.#damage.push({
        file: prefix + file,
        failure,
        array: array === undefined ? undefined : first + array,
      });
  }

  /** What was found damaged so far: leaves by the index of their node, in tree order, and the rest. */
  damage(): { leaves: Map<number, Problem>; all: Problem[] } {
    const leaves = new Map<number, Problem>();
    if (this.#damage.length === 0) return { leaves, all: [] };
    const toProblem = ({ file, failure }: Damage): Problem => ({ file, message: failure.message });
    const byArray = new Map(this.#damage.map((entry) => [entry.array, entry]));
    walk(this.tree.root, (node, path) => {
      const entry = node.type === 'array' && byArray.get(node.index);
      if (entry) leaves.set(node.index, { path: formatPath(path), ...toProblem(entry) });
    });
    const others = this.#damage.filter(({ array }) => array === undefined || !leaves.has(array));
    return { leaves, all: [...leaves.values(), ...others.map(toProblem)] };
  }

  /** Throws if any damage was found so far. */
  checkWhole(): void {
    const problems = this.damage().all;
    if (problems.length === 0) return;
    // What could not be read may be whole, so that alone is not called corrupt.
    if (this.#damage.every(({ failure }) => failure.code !== 'CORRUPT')) {
      const { code, message, cause } = errorFromFailure(this.#damage[0].failure, this.context);
      throw new CheckpointError(code, message, { cause, problems });
    }
    throw new CheckpointError(
      'CORRUPT',
      `${this.context}: it is damaged.${listProblems(problems)}\n` +
        'Use another checkpoint, or restore with { rescue: true } to get the leaves that are whole.',
      { problems },
    );
  }
}
