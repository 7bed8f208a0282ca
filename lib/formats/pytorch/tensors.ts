import { type DType, isDType, itemSizeOf } from '../../base/dtype.js';
import { limits } from '../../base/limits.js';
import { isIntegerIn } from '../../base/options.js';
import { isShape } from '../../base/shape.js';
import type { Catalog } from '../catalog.js';
import type { FoundFile } from '../files.js';
import { malformed } from '../json.js';
import { Shared } from '../stored-tree.js';
import { Global } from './pickle.js';
import { type Storage, Views } from './storage.js';
import { entryOf, nameOf, textOf } from './values.js';

/** By the first word of a storage's class. Quantized storages hold integers. */
const DTYPE_OF_STORAGE: ReadonlyMap<string, DType> = new Map([
  ['Double', 'float64'],
  ['Float', 'float32'],
  ['Half', 'float16'],
  ['BFloat16', 'bfloat16'],
  ['Long', 'int64'],
  ['Int', 'int32'],
  ['Short', 'int16'],
  ['Char', 'int8'],
  ['Byte', 'uint8'],
  ['Bool', 'bool'],
  ['ComplexDouble', 'complex128'],
  ['ComplexFloat', 'complex64'],
  ['QInt32', 'int32'],
  ['QInt8', 'int8'],
  ['QUInt8', 'uint8'],
  ['Untyped', 'uint8'],
]);

/** What a pickle says of a storage. */
export interface StorageId {
  readonly key: string;
  /** A `DType`, or else the name of the storage's class. */
  readonly dtype: string;
  readonly itemSize: number;
  /** In elements. Early versions had views of storages, which start at `offset`. */
  readonly count: number;
  readonly offset: number;
}

export interface StorageRef extends StorageId {
  readonly storage: Storage;
}

/** With protocol 0, an id is the text that Python prints for its tuple. */
function parsePrintedId(text: string): unknown[] | undefined {
  const parts = /^\('storage', <class '([\w.]+)'>, '(\w+)', '([^']*)', (\d+)/.exec(text);
  return parts
    ? ['storage', new Global(parts[1]), parts[2], parts[3], Number(parts[4])]
    : undefined;
}

export function parseStorageId(id: unknown): StorageId | undefined {
  const parts = typeof id === 'string' ? parsePrintedId(id) : id;
  if (!Array.isArray(parts) || textOf(parts[0]) !== 'storage') return undefined;
  const [, type, name, , count, view] = parts;
  const [className = '', key] = [nameOf(type), textOf(name)];
  const offset = Array.isArray(view) ? view[1] : 0;
  if (key === undefined || !isIntegerIn(count, 0) || !isIntegerIn(offset, 0)) return undefined;
  const dtype = DTYPE_OF_STORAGE.get(
    /^torch\.(?:\w+\.)?_?(\w+)Storage$/.exec(className)?.[1] ?? '',
  );
  return { key, dtype: dtype ?? className, itemSize: dtype ? itemSizeOf(dtype) : 1, count, offset };
}

/** `torch.float32` as `float32`. The names of PyTorch's dtypes are ours, where we have them. */
export const dtypeNameOf = (dtype: unknown): string =>
  nameOf(dtype)?.replace(/^torch\./, '') ?? 'unknown';

/** Makes the arrays that PyTorch's `_rebuild_tensor` functions would make. */
export class Tensors {
  readonly #file: FoundFile;
  readonly #catalog: Catalog;
  readonly #views: Views;
  /** Equal views of one storage are tied weights, and become one tensor. */
  readonly #tied = new Map<Storage, Map<string, Shared>>();

  constructor(file: FoundFile, catalog: Catalog) {
    this.#file = file;
    this.#catalog = catalog;
    this.#views = new Views(catalog);
  }

  get hasChecksums(): boolean {
    return this.#views.hasChecksums;
  }

  /** A storage on its own is a tensor of one dimension. */
  whole(ref: StorageRef): unknown {
    return this.view(ref, [0, [ref.count - ref.offset], [1]]);
  }

  /** `place` has the offset, the shape and the strides. `flags` is a tensor's own metadata. */
  view(
    ref: StorageRef | undefined,
    place: readonly unknown[],
    flags?: unknown,
    dtype = ref?.dtype,
  ): unknown {
    const [first, shape, strides] = place;
    const isValid =
      ref &&
      isIntegerIn(first, 0) &&
      Array.isArray(shape) &&
      Array.isArray(strides) &&
      shape.length === strides.length &&
      shape.length <= 2 * limits.rank &&
      isShape(shape) &&
      isShape(strides);
    if (!isValid)
      throw malformed(this.#file.name, 'a tensor in it has no valid storage, shape and strides');
    const refuse = (reason: string): unknown => this.#catalog.addUnreadable(reason, dtype, shape);
    if (entryOf(flags, 'conj') || entryOf(flags, 'neg'))
      return refuse('it is a conjugated or negated view; save tensor.resolve_conj().resolve_neg()');
    const holdsPairs = dtype === 'float4_e2m1fn_x2';
    const element = holdsPairs ? 'uint8' : dtype;
    // PyTorch's integers of a few bits are only names for bytes, with no agreed packing.
    if (!isDType(element) || (/^u?int\d$/.test(element) && !element.endsWith('8')))
      return refuse(
        `it has PyTorch's dtype ${dtype}, which is not known; view it as uint8 in Python`,
      );

    const offset = ref.offset + first;
    const tied = this.#tied.get(ref.storage) ?? new Map<string, Shared>();
    this.#tied.set(ref.storage, tied);
    const key = `${dtype} ${offset} ${shape} ${strides}`;
    if (!tied.has(key)) {
      const view = { dtype: element, offset, shape, strides };
      tied.set(key, new Shared(this.#views.add(ref.storage, view, holdsPairs)));
    }
    return tied.get(key);
  }
}
