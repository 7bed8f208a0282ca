import type { DType, TypedArray } from '../base/dtype.js';
import { CheckpointError } from '../base/error.js';
import { limits } from '../base/options.js';
import type { Shape, TensorSpec, Unreadable } from '../base/shape.js';
import { isPrimitive } from '../tree/leaves.js';
import {
  type ArrayKind,
  containerTypes,
  type LeafType,
  leafType,
  type Primitive,
  REF,
  Tree,
  VALUE,
} from '../tree/table.js';

export type ForeignFormat =
  | 'orbax'
  | 'safetensors'
  | 'pytorch'
  | 'dcp'
  | 'pickle'
  | 'gguf'
  | 'onnx'
  | 'tfjs'
  | 'flax'
  | 'npy'
  | 'npz';

/** An array of a catalog. */
export class StoredArray implements TensorSpec {
  readonly shape: Shape;
  readonly dtype: DType;
  readonly index: number;
  kind: ArrayKind = 'Tensor';
  /**
   * Makes the plain data, such as a number, that stands for the array in the tree. If this is set,
   * the array is read on opening.
   */
  toData: ((elements: TypedArray) => unknown) | undefined;
  unreadable: Unreadable | undefined;
  keyImplementation: string | undefined;
  /** What Python had, if not a NumPy array or an integer. */
  pythonType: string | undefined;

  constructor({ shape, dtype }: TensorSpec, index: number) {
    this.shape = shape;
    this.dtype = dtype;
    this.index = index;
  }
}

/** A PythonValue is plain data whose type in Python does not show in JavaScript, such as a float. */
export class PythonValue {
  readonly value: unknown;
  readonly pythonType: string;

  constructor(value: unknown, pythonType: string) {
    this.value = value;
    this.pythonType = pythonType;
  }
}

/** What a parser found. */
export interface Parsed {
  readonly format: ForeignFormat;
  /**
   * The tree. It is made of primitives, arrays, objects, Maps that stand for objects, StoredArrays
   * and PythonValues, any of which may be wrapped in a Shared.
   */
  readonly tree: unknown;
  /** The arrays in it that have `toData`. */
  readonly dataArrays?: readonly StoredArray[];
  readonly metadata?: unknown;
  readonly committedAt?: Date;
  /** Whether a changed bit in a tensor is sure to be noticed by `verify`. */
  readonly hasChecksums?: boolean;
}

export function tooDeep(): CheckpointError {
  return new CheckpointError('LIMIT', `The tree is more than ${limits.depth} levels deep`);
}

/** A number if that holds it exactly. */
export function toSafeNumber(value: number | bigint): number | bigint {
  return Number.isSafeInteger(Number(value)) ? Number(value) : value;
}

/** Items in row-major order, as nested arrays of a shape. */
export function nest(shape: Shape, items: readonly unknown[]): unknown {
  if (shape.length === 0) return items[0];
  if (items.length === 0) return [];
  const step = items.length / shape[0];
  return Array.from({ length: shape[0] }, (_, i) =>
    nest(shape.slice(1), items.slice(i * step, (i + 1) * step)),
  );
}

/** Marks an array or a container that comes at several places of a tree, and is one object in all. */
export class Shared {
  readonly item: unknown;
  /** The row that its first place has got. */
  row: number | undefined;

  constructor(item: unknown) {
    this.item = item;
  }
}

/** `data` has what stands for each of the `dataArrays`. */
export function toTree(parsed: unknown, data?: ReadonlyMap<StoredArray, unknown>): Tree {
  const tree = new Tree();
  const typesByShape = new Map<Shape, LeafType>(); // A catalog's arrays of one type share their shape.
  const typeOf = (array: StoredArray): LeafType => {
    const { kind, shape, dtype, unreadable, keyImplementation } = array;
    if (unreadable || keyImplementation) return leafType(array);
    const known = typesByShape.get(shape);
    if (known?.kind === kind && known.dtype === dtype) return known;
    return typesByShape.set(shape, leafType(array)).get(shape) as LeafType;
  };
  const visit = (item: unknown, key: Primitive, depth: number): void => {
    if (item instanceof StoredArray) {
      if (item.toData) visit(data?.get(item), key, depth);
      else tree.add(typeOf(item), key, item.index);
    } else if (isPrimitive(item)) tree.addValue(key, item);
    else if (item instanceof PythonValue) visit(item.value, key, depth);
    else if (item instanceof Shared) visitShared(item, key, depth);
    else visitContainer(item, key, depth);
  };
  const visitShared = (shared: Shared, key: Primitive, depth: number): void => {
    const row = tree.length;
    if (shared.row !== undefined) tree.add(REF, key, shared.row);
    else visit(shared.item, key, depth);
    if (tree.types[row] !== VALUE) shared.row = tree.resolve(row);
  };
  const visitContainer = (item: unknown, key: Primitive, depth: number): void => {
    const row = tree.length;
    if (depth === limits.depth) throw tooDeep();
    tree.add(Array.isArray(item) ? containerTypes.Array : containerTypes.Object, key);
    if (Array.isArray(item)) for (let i = 0; i < item.length; i++) visit(item[i], i, depth + 1);
    else if (item instanceof Map)
      for (const [own, child] of item) visit(child, String(own), depth + 1);
    else for (const own of Object.keys(item as object)) visit(Object(item)[own], own, depth + 1);
    tree.close(row);
  };
  visit(parsed, undefined, 0);
  return tree;
}
