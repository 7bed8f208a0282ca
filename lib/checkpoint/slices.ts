// Finding single tensors by their paths, and reading all or part of them.

import { types } from 'node:util';
import { traced } from '../base/diagnostics.js';
import {
  blockOf,
  castProblem,
  type DataOf,
  type DType,
  dtypeNames,
  type TypedArray,
} from '../base/dtype.js';
import { CheckpointError, invalidArgument } from '../base/error.js';
import { addToGroup } from '../base/group.js';
import {
  aBoolean,
  aFunction,
  anything,
  aSignal,
  checkOptions,
  isIntegerIn,
  oneOf,
  type Rule,
} from '../base/options.js';
import {
  type Box,
  byteSize,
  formatSpec,
  type Shape,
  sameShape,
  shapeProblem,
  type TensorSpec,
} from '../base/shape.js';
import { Forecast } from '../engine/forecast.js';
import { checkFitsInMemory } from '../engine/machine.js';
import { type Watch, WatchGroup } from '../engine/operation.js';
import type { CacheUse } from '../engine/records.js';
import type { Source } from '../storage/location.js';
import { allocateTensor } from '../tree/leaves.js';
import { Pattern, textOfKey } from '../tree/pattern.js';
import { checkReadable, formatPath, type Primitive, type Tree } from '../tree/table.js';
import { hasLostBuffer, type Tensor } from '../tree/tensor.js';
import { Checkpoint } from './checkpoint.js';
import { asTensor, checkFits, fill } from './into.js';
import { mapTensors, wantsMapping } from './mapping.js';
import type { Target } from './open.js';

/** Part of a dimension, from `start` up to but not including `stop`; or `null` for all of it. */
export type SliceRange = readonly [start: number, stop: number] | null;

/**
 * An array or an integer typed array of places along a tensor's first dimension, in any order and
 * with repeats.
 */
export type RowIndices =
  | readonly (number | bigint)[]
  | Int8Array
  | Uint8Array
  | Uint8ClampedArray
  | Int16Array
  | Uint16Array
  | Int32Array
  | Uint32Array
  | BigInt64Array
  | BigUint64Array;

/** These are the options for reading one tensor, or a part of one. */
export interface TensorReadOptions<D extends DType = DType> extends Watch {
  /** The dtype to give the tensor, of any family. `true` casts to the dtype of `into`. */
  readonly cast?: D | true;
  /**
   * A `Tensor` in the host's memory to fill in place of a new one, or a typed array for a result of
   * one dimension. Another shape or dtype is a `MISMATCH`, and leaves it untouched.
   */
  readonly into?: Tensor<D> | DataOf<D>;
  /**
   * Makes the cast turn a number that is out of range into the nearest end of the range, instead of
   * failing.
   */
  readonly saturate?: boolean;
  /** Puts the tensor in a SharedArrayBuffer, so that a worker gets it without a copy. */
  readonly shared?: boolean;
  /**
   * [Maps](docs/sources.md#mapping) a whole tensor, as `restore` does. A part of a tensor is always
   * a copy.
   */
  readonly mmap?: boolean;
}

const [dtypeText, isDTypeName] = oneOf(...dtypeNames);

export const tensorReadRules = {
  cast: [`${dtypeText}, or true`, (value) => value === true || isDTypeName(value)] satisfies Rule,
  into: anything,
  saturate: aBoolean,
  shared: aBoolean,
  mmap: aBoolean,
  signal: aSignal,
  onProgress: aFunction,
};

/**
 * Restores part of one tensor, and reads only the chunks that the part touches. For many slices use
 * {@link openCheckpoint}, which parses the checkpoint once. Reading fails as in {@link restore}.
 *
 * @param leafPath A [path](docs/api.md#paths) that matches one tensor.
 * @param ranges A range for each dimension. Dimensions without one are read whole.
 * @throws `NOT_FOUND` There is no tensor at `leafPath`.
 * @throws `INVALID_ARGUMENT` `leafPath` matches several tensors, or a range lies outside the
 *   tensor.
 * @example
 * await save('checkpoint', { embed: tensor(new Float32Array(4000), { shape: [1000, 4] }) });
 * (await restoreSlice('checkpoint', 'embed', [[100, 200]])).shape; // => [100, 4]
 */
export function restoreSlice<D extends DType = DType>(
  source: Source,
  leafPath: string,
  ranges: readonly SliceRange[] = [],
  options: TensorReadOptions<D> = {},
): Promise<Tensor<D>> {
  return traced(async () => {
    checkTensorPath(leafPath);
    checkOptions('restoreSlice()', options, tensorReadRules);
    return Checkpoint.use(source, 'restore', options, (checkpoint) => {
      const row = new TensorIndex(checkpoint.tree).find(leafPath, checkpoint.context);
      return readSlice(checkpoint, row, ranges, options) as Promise<Tensor<D>>;
    });
  });
}

function boxOf(spec: TensorSpec, ranges: readonly SliceRange[]): Box {
  if (!Array.isArray(ranges) || ranges.length > spec.shape.length) {
    throw invalidArgument(
      `The ranges for ${formatSpec(spec)}`,
      `an array of at most ${spec.shape.length}`,
      ranges,
    );
  }
  const bounds = spec.shape.map((length, axis) => {
    const range: unknown = ranges[axis] ?? [0, length];
    if (
      Array.isArray(range) &&
      range.length === 2 &&
      isIntegerIn(range[0], 0) &&
      isIntegerIn(range[1], range[0], length)
    )
      return range;
    throw invalidArgument(
      `The range for dimension ${axis} of ${formatSpec(spec)}`,
      `null or [start, stop] within 0 to ${length}`,
      range,
    );
  });
  return {
    start: bounds.map(([start]) => start),
    shape: bounds.map(([start, stop]) => stop - start),
  };
}

/** A TensorRead is the part of a stored array that is wanted. Without a `start`, it is all of it. */
export interface TensorRead extends TensorSpec {
  readonly array: number;
  readonly start?: Shape;
  /** The rows to gather. `start` is then all zeros. */
  readonly rows?: Float64Array;
}

function allocateAll(wanted: readonly TensorSpec[], context: string, shared?: boolean): Tensor[] {
  const problem = wanted.map(shapeProblem).find(Boolean);
  if (problem) throw new CheckpointError('INVALID_ARGUMENT', `${context}: ${problem}`);
  const totalBytes = totalSizeOf(wanted);
  checkFitsInMemory(totalBytes, context);
  const forecast = new Forecast(shared ? 0 : totalBytes);
  try {
    return wanted.map((spec) => {
      forecast.beforeAllocating(byteSize(spec));
      return allocateTensor(spec, shared);
    });
  } finally {
    forecast.end();
  }
}

const totalSizeOf = (specs: readonly TensorSpec[]): number =>
  specs.reduce((sum, spec) => sum + byteSize(spec), 0);

async function readInto(
  checkpoint: Checkpoint,
  wanted: readonly TensorRead[],
  tensors: readonly Tensor[],
  { saturate: saturates, signal, onProgress, into }: Omit<TensorReadOptions, 'cast'>,
  cache?: CacheUse,
): Promise<void> {
  const targets = wanted.map(({ array, start, rows, shape, dtype }, i): Target => {
    const memory = tensors[i].data;
    return [array, start ? [{ start, shape, memory, rows }] : memory, { dtype, saturates }];
  });
  const totalBytes = totalSizeOf(wanted);
  const freshTargets = into === undefined;
  const options = { totalBytes, signal, onlyTargets: true, freshTargets, cache };
  // The engine counts stored bytes, which are fewer if a cast widens them or rows are repeated.
  const progress = onProgress && new WatchGroup({ onProgress }, totalBytes);
  await checkpoint.read([targets], { onProgress: progress?.add().onProgress, ...options });
  progress?.complete();
}

/** Reads into new Tensors. */
export async function readTensors(
  checkpoint: Checkpoint,
  wanted: readonly TensorRead[],
  options: Omit<TensorReadOptions, 'cast' | 'into'>,
): Promise<Tensor[]> {
  if (wantsMapping(checkpoint, options))
    return mapTensors(checkpoint, wanted, options, readTensors);
  const tensors = allocateAll(wanted, checkpoint.context, options.shared);
  await readInto(checkpoint, wanted, tensors, options);
  return tensors;
}

/** Reads some or all of the tensor in a row of the tree, into a new Tensor or into the caller's. */
async function readPart(
  checkpoint: Checkpoint,
  row: number,
  { shape, start, rows }: Pick<TensorRead, 'shape' | 'start' | 'rows'>,
  options: TensorReadOptions,
): Promise<Tensor> {
  const { context, tree } = checkpoint;
  const stored = tree.leafAt(row);
  const into = options.into === undefined ? undefined : asTensor(options.into, context);
  const dtype = options.cast === true ? into?.dtype : (options.cast ?? stored.dtype);
  if (dtype === undefined) {
    const message = "cast: true needs into; without that, give a dtype such as 'float32'";
    throw new CheckpointError('INVALID_ARGUMENT', message);
  }
  const problem = castProblem(stored.dtype, dtype);
  if (problem) throw new CheckpointError('INVALID_ARGUMENT', `${context}: ${problem}`);
  const wanted = { array: tree.indices[row], shape, dtype, start, rows };
  if (into) checkFits(into, wanted, stored.dtype, context);
  if (wantsMapping(checkpoint, options) && !start)
    return (await readTensors(checkpoint, [wanted], options))[0];
  const offset = start && !rows ? (start[0] * stored.bytes) / stored.shape[0] : undefined;
  const cache = start && checkpoint.cache?.useFor(wanted.array, offset);
  const read = (to: Tensor): Promise<unknown> =>
    readInto(checkpoint, [wanted], [to], options, cache);
  if (into) return fill(into, context, read);
  const [made] = allocateAll([wanted], context, options.shared);
  await read(made);
  return made;
}

export function readSlice(
  checkpoint: Checkpoint,
  row: number,
  ranges: readonly SliceRange[],
  options: TensorReadOptions,
): Promise<Tensor> {
  const type = checkpoint.tree.leafAt(row);
  const box = boxOf(type, ranges);
  return readPart(
    checkpoint,
    row,
    sameShape(box.shape, type.shape) ? { shape: box.shape } : box,
    options,
  );
}

/** The indices as the engine takes them. */
function rowsOf(spec: TensorSpec, indices: RowIndices): Float64Array {
  const { shape, dtype } = spec;
  if (shape.length < (blockOf(dtype) ? 2 : 1)) {
    const reason = shape.length === 0 ? 'it is a scalar' : 'its only dimension is in blocks';
    throw new CheckpointError('INVALID_ARGUMENT', `${formatSpec(spec)} has no rows: ${reason}`);
  }
  const isIntegers =
    types.isTypedArray(indices) && !indices[Symbol.toStringTag].startsWith('Float');
  if (!Array.isArray(indices) && (!isIntegers || hasLostBuffer(indices as TypedArray)))
    throw invalidArgument(
      'The indices of rows()',
      'an array or a typed array of integers',
      indices,
    );
  const rows = new Float64Array(indices.length);
  for (let i = 0; i < rows.length; i++) {
    const given = indices[i];
    const index = typeof given === 'bigint' ? Number(given) : given;
    if (!isIntegerIn(index, 0, shape[0] - 1)) {
      const name = `Index ${i} of the rows of ${formatSpec(spec)}`;
      throw invalidArgument(name, `an integer of at least 0 and below ${shape[0]}`, given);
    }
    rows[i] = index;
  }
  return rows;
}

export function readRows(
  checkpoint: Checkpoint,
  row: number,
  indices: RowIndices,
  options: TensorReadOptions,
): Promise<Tensor> {
  const type = checkpoint.tree.leafAt(row);
  const rows = rowsOf(type, indices);
  const shape = [rows.length, ...type.shape.slice(1)];
  return readPart(checkpoint, row, { shape, start: shape.map(() => 0), rows }, options);
}

interface IndexEntry {
  readonly keys: readonly Primitive[];
  readonly row: number;
}

export const joinKeys = (keys: readonly Primitive[]): string =>
  keys.length === 1 ? textOfKey(keys[0]) : keys.map(textOfKey).join('.');

const sameKeys = (a: readonly Primitive[], b: readonly Primitive[]): boolean =>
  a.length === b.length && a.every((key, i) => Object.is(key, b[i]));

function tryToParse(text: string): Pattern | undefined {
  try {
    return new Pattern(text);
  } catch {
    return undefined; // The text may still be a name, such as `a[`.
  }
}

export function checkTensorPath(path: string): void {
  if (typeof path !== 'string')
    throw invalidArgument('The path of the leaf', "a string such as 'params.w'", path);
}

/** A TensorIndex finds a tensor by any path that `select` takes for it, or by its keys joined with dots. */
export class TensorIndex {
  readonly #tree: Tree;
  readonly #byName = new Map<string, IndexEntry[]>();
  /** The rows that `find` has given for names, since parsing a path costs more than a cached slice. */
  readonly #found = new Map<string, number>();

  constructor(tree: Tree) {
    this.#tree = tree;
    tree.forEachPath((row, keys) => {
      if (tree.types[row].tag !== 'array') return;
      const name = joinKeys(keys);
      const entry = { keys: [...keys], row };
      addToGroup(this.#byName, name, entry);
    });
  }

  /** The keys joined with dots; or the path as `inspect` has it, if that would name another. */
  nameOf(keys: readonly Primitive[]): string {
    const name = joinKeys(keys);
    const [only, other] = this.#matching(name);
    const isSound = keys.length > 0 && !other && sameKeys(only.keys, keys);
    return isSound ? name : formatPath(keys);
  }

  has(path: string): boolean {
    return this.#matching(path).length === 1;
  }

  /** The tensor's row. */
  find(path: string, context: string): number {
    const known = this.#found.get(path);
    if (known !== undefined) return known;
    const found = this.#matching(path);
    if (found.length === 1) {
      checkReadable(this.#tree, context, [found[0].row]);
      if (this.#byName.has(path)) this.#found.set(path, found[0].row);
      return found[0].row;
    }
    if (found.length === 0) {
      throw new CheckpointError(
        'NOT_FOUND',
        `${context}: it has no tensor at ${path}; inspect() lists the paths`,
      );
    }
    const some = found.slice(0, 8).map(({ keys }) => formatPath(keys));
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      `${context}: ${path} stands for ${found.length} tensors; give one, such as ${some.join(', ')}`,
    );
  }

  #matching(text: string): readonly IndexEntry[] {
    const named = this.#byName.get(text);
    // Only a text with brackets can spell another name than itself.
    if (named?.length === 1 && !/[[(]/.test(text)) return named;
    const pattern = tryToParse(text);
    if (pattern === undefined) return named ?? [];
    const fits = ({ keys }: IndexEntry): boolean => {
      const match = pattern.match(keys);
      return match?.keyCount === keys.length && !match.restOfKey?.length;
    };
    if (pattern.wildcards > 0) return named ?? [...this.#byName.values()].flat().filter(fits);
    const words = pattern.segments.map((segment) => ('text' in segment ? segment.text : ''));
    const spelt = this.#byName.get(words.join('.'))?.filter(fits) ?? [];
    const exact = spelt.length > 1 ? spelt.filter(({ keys }) => formatPath(keys) === text) : [];
    return [exact, spelt].find(({ length }) => length > 0) ?? named ?? [];
  }
}
