import type { NativeArray } from '../engine/binding.js';
import { engine, errorFromFailure } from '../engine/engine.js';
import { runOperation, type Watch } from '../engine/operation.js';
import type { Damage, Opened } from '../engine/read-binding.js';
import { parseTime } from '../format/orbax.js';
import { type OrbaxTree, parseOrbaxTree, parseZarr2Type } from '../format/orbax-reader.js';
import type { FindArray } from '../format/tree-file-reader.js';
import { parseTreeFile } from '../format/tree-file-reader.js';
import { type ArrayType, chunkCountOf, parseArrayType } from '../format/zarr.js';
import { CheckpointError, listProblems, type Problem } from '../support/error.js';
import { arrayClassOf, type DType } from '../tensor/dtype.js';
import { byteSize } from '../tensor/shape.js';
import { flatten } from '../tree/flatten.js';
import { type Tree, walk } from '../tree/node.js';
import { formatPath } from '../tree/path.js';
import { type Location, resolveLocation } from './location.js';
import { savesTo } from './running-save.js';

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
  readonly tree: Tree;
  readonly metadata: Tree;
  /** The size of the tensors in memory. */
  readonly bytes: number;
  readonly #opened: Opened;
  readonly #types: readonly ArrayType[];
  readonly #names: readonly string[];
  readonly #damage: Damage[];
  /** The arrays that hold bytes of their own: the others are further names for those. */
  readonly #distinct = new Set<number>();
  readonly #orbaxTree: OrbaxTree | undefined;

  /** Opens a checkpoint for the duration of `use`, once this thread's saves to it have ended. */
  static async use<T>(
    location: Location,
    verb: string,
    signal: AbortSignal | undefined,
    use: (reader: CheckpointReader) => T | Promise<T>,
  ): Promise<T> {
    const path = resolveLocation(location);
    const context = `Cannot ${verb} ${path}`;
    await savesTo(path);
    const opened = await runOperation({ context, signal }, (addon) => addon.open(path));
    try {
      let reader: CheckpointReader;
      try {
        reader = new CheckpointReader(path, context, opened);
      } catch (error) {
        throw error instanceof CheckpointError
          ? new CheckpointError(error.code, `${context}: ${error.message}`)
          : error;
      }
      await reader.#readOrbaxScalars();
      return await use(reader);
    } finally {
      engine().close(opened.handle);
    }
  }

  private constructor(path: string, context: string, opened: Opened) {
    this.path = path;
    this.context = context;
    this.#opened = opened;
    this.#damage = [...opened.damage];
    this.#types = opened.documents.map(opened.byOrbax ? parseZarr2Type : parseArrayType);
    this.#names = opened.names.split('\0').slice(0, -1);
    if (this.#names.length !== opened.documentOf.length) {
      throw new CheckpointError('CORRUPT', 'The index has a key with a NUL in it');
    }

    // Before anything is allocated for an array, its chunks have to exist.
    const chunkCounts = this.#types.map(chunkCountOf);
    const indexOf = new Map<string, number>();
    this.#names.forEach((name, index) => {
      const [expected, found] = [chunkCounts[opened.documentOf[index]], opened.chunkCounts[index]];
      if (found !== expected) {
        throw new CheckpointError(
          'CORRUPT',
          `The array ${JSON.stringify(name)} should have ${expected} chunks but has ${found}`,
        );
      }
      indexOf.set(name, index);
      if (this.#types[opened.documentOf[index]].shape.length === 0) this.#distinct.add(index);
    });

    let bytes = 0;
    const findArray: FindArray = (name) => {
      const index = indexOf.get(name);
      if (index === undefined) return undefined;
      const type = this.#types[opened.documentOf[index]];
      bytes += byteSize(type);
      this.#distinct.add(index);
      return { shape: type.shape, dtype: type.dtype, index };
    };
    this.#orbaxTree = opened.byOrbax
      ? parseOrbaxTree(opened.tree, opened.strings, findArray)
      : undefined;
    const { tree, metadata } = this.#orbaxTree
      ? { tree: this.#orbaxTree, metadata: flatten({}, context) }
      : parseTreeFile(opened.tree, findArray);
    this.tree = tree;
    this.metadata = metadata;
    this.bytes = bytes;
  }

  async #readOrbaxScalars(): Promise<void> {
    if (!this.#orbaxTree?.scalars.length) return;
    const { scalars, values } = this.#orbaxTree;
    const targets = scalars.map(
      ({ array }) => [array.index, new (arrayClassOf(array.dtype))(1)] as const,
    );
    await this.read({ targets, onlyTargets: true });
    this.checkWhole();
    scalars.forEach(({ value, array }, i) => {
      const [number] = targets[i][1];
      if (array.dtype === 'bool') values[value] = number !== 0;
      else values[value] = Number.isSafeInteger(Number(number)) ? Number(number) : number;
    });
  }

  /** Orbax's own chunks have none. */
  get hasChecksums(): boolean {
    return !this.#opened.byOrbax;
  }

  get storedBytes(): number {
    return this.#opened.storedBytes;
  }

  get committedAt(): Date | undefined {
    return parseTime(this.#opened.stepText.toString('latin1', 0, 4096), 'commit');
  }

  storedSizeOf(arrayIndex: number): number {
    return this.#opened.storedSizes[arrayIndex];
  }

  /** Reads and checks every array. Damage does not throw; ask for it afterwards. */
  async read(options: ReadOptions): Promise<void> {
    const {
      targets = [],
      onlyTargets,
      freshTargets = false,
      pastDamage = false,
      totalBytes = this.bytes,
      signal,
      onProgress,
    } = options;
    const checked = new Set(onlyTargets ? [] : this.#distinct);
    for (const [array] of targets) checked.delete(array);
    const damage = await runOperation(
      { context: this.context, totalBytes, signal, onProgress },
      (addon) =>
        addon.read({
          checkpoint: this.#opened.handle,
          types: this.#types,
          arrays: Uint32Array.from([...targets.map(([array]) => array), ...checked]),
          targets: targets.map(([, target]) => target),
          casts: targets.map(([array, , to]) => {
            const from = this.#types[this.#opened.documentOf[array]].dtype;
            return to === undefined || to === from ? undefined : { from, to };
          }),
          freshTargets,
          pastDamage,
        }),
    );
    for (const entry of damage) this.#damage.push(entry);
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
