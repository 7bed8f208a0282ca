// PyTorch's tensors, which are views of storages.

import { type DType, isDType, itemSizeOf } from '../../base/dtype.js';
import { isIntegerIn } from '../../base/options.js';
import { byteSize, elementCount, formatSpec, type Shape } from '../../base/shape.js';
import { describe } from '../../base/text.js';
import { checkSize, type Layout, packedLayout } from '../../format/array-type.js';
import type { Catalog } from '../../format/catalog.js';
import type { FoundFile, Span } from '../../format/files.js';
import { malformed } from '../../format/json.js';
import { Shared, type StoredArray } from '../../format/stored-tree.js';
import { storageOf } from '../zip.js';
import { Global, type Pickle } from './pickle.js';
import { entryOf, isPickledShape, nameOf, textOf } from './values.js';

/** The bytes that tensors are views of. */
export interface Storage {
  readonly stored: Span;
  /** The size when expanded. */
  readonly size: number;
  readonly isDeflated?: boolean;
  readonly isBigEndian?: boolean;
  readonly crc32?: number;
}

/** The offset and the strides count elements. */
export interface View {
  readonly dtype: DType;
  readonly offset: number;
  readonly shape: Shape;
  readonly strides: readonly number[];
}

/** A view with gaps is read in chunks that hold, and reach over, at most this much. */
const MAX_CHUNK_BYTES = 2 * 2 ** 20;

const axesByStride = ({ shape, strides }: View): number[] =>
  shape.map((_, axis) => axis).sort((a, b) => strides[b] - strides[a] || a - b);

/** The elements from the first of a box to its last. */
const reachOf = (shape: Shape, strides: readonly number[]): number =>
  shape.reduce((sum, length, axis) => sum + (length - 1) * strides[axis], 1);

/** The order of a view's axes in the storage, slowest first, if it has neither gaps nor repeats. */
function denseOrderOf(view: View): number[] | undefined {
  const { shape, strides } = view;
  const long = axesByStride(view).filter((axis) => shape[axis] > 1);
  let expected = 1;
  for (const axis of long.toReversed()) {
    if (strides[axis] !== expected) return undefined;
    expected *= shape[axis];
  }
  // The stride of an axis of length 1 means nothing, so such an axis keeps its place.
  return shape.map((length, axis) => (length > 1 ? (long.shift() as number) : axis));
}

function chunkShapeOf(view: View): number[] {
  const most = MAX_CHUNK_BYTES / itemSizeOf(view.dtype);
  const chunk = view.shape.map(() => 1);
  for (const axis of axesByStride(view).reverse()) {
    const byReach = (most - reachOf(chunk, view.strides)) / view.strides[axis] + 1;
    const limit = Math.floor(Math.min(most / elementCount(chunk), byReach || Infinity));
    const length = view.shape[axis];
    chunk[axis] = Math.ceil(length / Math.ceil(length / limit));
  }
  return chunk;
}

/** Turns views of storages into the arrays of a catalog. */
export class Views {
  /** Whether each view so far is of a storage that has a checksum. */
  hasChecksums = true;
  readonly #catalog: Catalog;
  /** The views that are all of their storage, until that has a checker. */
  readonly #whole = new Map<Storage, StoredArray[]>();
  /** An array of all bytes of each storage that has a view of a part. It is in no tree. */
  readonly #checkers = new Map<Storage, StoredArray>();

  constructor(catalog: Catalog) {
    this.#catalog = catalog;
  }

  /**
   * Adds the array of a view. With `holdsPairs`, the view is of bytes, and each holds two elements
   * of `float4_e2m1fn`.
   */
  add(storage: Storage, view: View, holdsPairs = false): StoredArray {
    const array = this.#addView(storage, view, holdsPairs);
    if (array.unreadable || storage.size === 0) return array;
    if (storage.crc32 === undefined) this.hasChecksums = false;
    else this.#protect(storage, array);
    return array;
  }

  /** Puts a view under its storage's checksum. */
  #protect(storage: Storage, array: StoredArray): void {
    const catalog = this.#catalog;
    let checker = this.#checkers.get(storage);
    if (checker === undefined) {
      const whole = this.#whole.get(storage) ?? [];
      if (catalog.types[catalog.typeOf[array.index]].codec.check === 'crc32') {
        whole.push(array);
        this.#whole.set(storage, whole);
        return;
      }
      const layout = { shape: [storage.size], dtype: 'uint8', ...storageOf(storage) } as const;
      checker = catalog.addWhole(layout, storage.stored, { crc32: storage.crc32 });
      this.#checkers.set(storage, checker);
      for (const { index } of whole) catalog.checksums.cover(checker.index, index);
    }
    catalog.checksums.cover(checker.index, array.index);
  }

  #addView(storage: Storage, view: View, holdsPairs: boolean): StoredArray {
    const { dtype, offset, shape, strides } = view;
    const { stored, isDeflated, isBigEndian, crc32 } = storage;
    const catalog = this.#catalog;
    checkSize(view);
    const spec = holdsPairs
      ? packedLayout([...shape.slice(0, -1), 2 * (shape.at(-1) ?? 1)], 'float4_e2m1fn')
      : { shape, dtype };
    if (byteSize(view) === 0) return catalog.addArray(spec);
    const itemSize = itemSizeOf(dtype);
    const length = reachOf(shape, strides) * itemSize;
    if (offset * itemSize + length > storage.size)
      throw malformed(stored.file.name, `a view of ${formatSpec(view)} reaches past its storage`);

    const order = denseOrderOf(view);
    const isRowMajor = order?.every((axis, place) => axis === place);
    const layout: Layout = {
      ...(isBigEndian && { isBigEndian }),
      ...(order && !isRowMajor && { order }),
      ...spec,
    };
    const refuse = (reason: string): StoredArray =>
      catalog.addUnreadable(reason, spec.dtype, spec.shape);
    if (holdsPairs && (!isRowMajor || isDeflated))
      return refuse(
        'it is packed, and a view or compressed; save tensor.contiguous() with torch.save',
      );
    if (order && length === storage.size)
      return catalog.addWhole(Object.assign(storageOf(storage), layout), stored, { crc32 });
    if (isDeflated)
      return refuse(
        'it is part of a storage that was compressed afterwards; zip the archive again with zip -0',
      );
    const span = { file: stored.file, offset: stored.offset + offset * itemSize, length };
    return order ? catalog.addWhole(layout, span) : this.#addStrided(layout, view, span);
  }

  #addStrided(layout: Layout, view: View, { file, offset }: Span): StoredArray {
    const { shape, strides } = view;
    const itemSize = itemSizeOf(view.dtype);
    const chunkShape = chunkShapeOf(view);
    const counts = shape.map((length, axis) => Math.ceil(length / chunkShape[axis]));
    this.#catalog.expectChunks(elementCount(counts));
    this.#catalog.expectUnstored(Math.max(byteSize(view) - reachOf(shape, strides) * itemSize, 0));
    const byteStrides = strides.map((stride, axis) => (shape[axis] > 1 ? stride * itemSize : 0));
    const array = this.#catalog.addArray({ ...layout, chunkShape, strides: byteStrides });
    for (let number = 0; number < elementCount(counts); number++) {
      let [start, length] = [offset, itemSize];
      for (let axis = shape.length - 1, rest = number; axis >= 0; axis--) {
        const first = (rest % counts[axis]) * chunkShape[axis];
        rest = Math.floor(rest / counts[axis]);
        start += first * byteStrides[axis];
        length += (Math.min(chunkShape[axis], shape[axis] - first) - 1) * byteStrides[axis];
      }
      this.#catalog.addChunk(array, { file, offset: start, length }, { number });
    }
    return array;
  }
}

/** The dtypes by the first word of a storage's class. Quantized storages hold integers. */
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

/** PyTorch's keys are numbers. */
const MAX_KEY_LENGTH = 255;

/** What a pickle says of a storage. */
interface StorageId {
  readonly key: string;
  /** A `DType`, or else the name of the storage's class. */
  readonly dtype: string;
  readonly itemSize: number;
  /** The length in elements. Early versions had views of storages, which start at `offset`. */
  readonly count: number;
  readonly offset: number;
}

export interface StorageRef extends StorageId {
  readonly storage: Storage;
  /** In the tar layout an id may stand for a tensor: its offset, shape and strides. */
  readonly place?: readonly unknown[];
}

/** What the values in a pickle stand for. */
export type Storages = Map<unknown, StorageRef>;

/** With protocol 0, an id is the text that Python prints for its tuple. */
function parsePrintedId(text: string): unknown[] | undefined {
  const parts = /^\('storage', <class '([\w.]+)'>, '(\w+)', '([^']*)', (\d+)/.exec(text);
  return parts
    ? ['storage', new Global(parts[1]), parts[2], parts[3], Number(parts[4])]
    : undefined;
}

/** The elements of a storage, by the name of its class. */
export function elementsOf(className = ''): Pick<StorageId, 'dtype' | 'itemSize'> {
  const dtype = DTYPE_OF_STORAGE.get(
    /^torch\.(?:\w+\.)?_?(\w+)Storage$/.exec(className)?.[1] ?? '',
  );
  return { dtype: dtype ?? className, itemSize: dtype ? itemSizeOf(dtype) : 1 };
}

export function parseStorageId(id: unknown, { budget }: Catalog): StorageId | undefined {
  if (typeof id === 'string') budget.spendText(id.length);
  const parts = typeof id === 'string' ? parsePrintedId(id) : id;
  if (!Array.isArray(parts) || textOf(parts[0]) !== 'storage') return undefined;
  const [, type, name, , count, view] = parts;
  const key = textOf(name);
  const offset = Array.isArray(view) ? view[1] : 0;
  if (key === undefined || !isIntegerIn(count, 0) || !isIntegerIn(offset, 0)) return undefined;
  if (key.length > MAX_KEY_LENGTH) return undefined;
  return { key, ...elementsOf(nameOf(type)), count, offset };
}

/** Finds the storage of each persistent id. `find` is asked once for each key. */
export function resolveStorages(
  file: FoundFile,
  catalog: Catalog,
  { persistents }: Pickle,
  find: (key: string) => Storage | undefined,
): Storages {
  const storages: Storages = new Map();
  const byKey = new Map<string, Storage>();
  for (const persistent of persistents) {
    const id = parseStorageId(persistent.id, catalog);
    if (id === undefined) continue;
    const storage = byKey.get(id.key) ?? find(id.key);
    if (storage === undefined)
      throw malformed(file.name, `it lacks the storage ${describe(id.key)}`);
    byKey.set(id.key, storage);
    storages.set(persistent, { storage, ...id });
  }
  return storages;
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
  /** The storages and the places that have been asked for. */
  readonly #used = new Set<unknown>();

  constructor(file: FoundFile, catalog: Catalog) {
    this.#file = file;
    this.#catalog = catalog;
    this.#views = new Views(catalog);
  }

  get hasChecksums(): boolean {
    return this.#views.hasChecksums;
  }

  isUsed({ place, storage }: StorageRef): boolean {
    return this.#used.has(place ?? storage);
  }

  /** A storage on its own is a tensor of one dimension. */
  whole(ref: StorageRef): unknown {
    return this.view(ref, ref.place ?? [0, [ref.count - ref.offset], [1]]);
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
      isPickledShape(shape) &&
      isPickledShape(strides) &&
      shape.length === strides.length;
    if (!isValid)
      throw malformed(this.#file.name, 'a tensor in it has no valid storage, shape and strides');
    this.#used.add(ref.storage).add(ref.place);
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
    this.#catalog.budget.spendText(key.length);
    if (!tied.has(key)) {
      const view = { dtype: element, offset, shape, strides };
      tied.set(key, new Shared(this.#views.add(ref.storage, view, holdsPairs)));
    }
    return tied.get(key);
  }
}
