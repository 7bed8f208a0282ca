import { type DType, itemSizeOf } from '../../base/dtype.js';
import { byteSize, elementCount, formatSpec, type Shape } from '../../base/shape.js';
import { checkSize, type Layout, packedLayout } from '../array-type.js';
import type { Catalog } from '../catalog.js';
import type { Span } from '../files.js';
import { malformed } from '../json.js';
import type { StoredArray } from '../stored-tree.js';

/** The bytes that tensors are views of. */
export interface Storage {
  readonly stored: Span;
  /** When expanded. */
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

/** If the view has neither gaps nor repeats, the order of its axes in the storage, slowest first. */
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
  /** Whether each view so far is all of a storage that has a checksum. */
  hasChecksums = true;
  readonly #catalog: Catalog;

  constructor(catalog: Catalog) {
    this.#catalog = catalog;
  }

  /** With `holdsPairs`, the view is of bytes, and each holds two elements of `float4_e2m1fn`. */
  add(storage: Storage, view: View, holdsPairs = false): StoredArray {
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
      ...spec,
      ...(isBigEndian && { isBigEndian }),
      ...(order && !isRowMajor && { order }),
    };
    const refuse = (reason: string): StoredArray =>
      catalog.addUnreadable(reason, spec.dtype, spec.shape);
    if (holdsPairs && (!isRowMajor || isDeflated))
      return refuse(
        'it is packed, and a view or compressed; save tensor.contiguous() with torch.save',
      );
    if (order && length === storage.size && crc32 !== undefined) {
      const compression = isDeflated ? 'deflate' : 'none';
      return catalog.addWhole({ ...layout, compression, check: 'crc32' }, stored, { crc32 });
    }
    if (isDeflated)
      return refuse(
        'it is part of a storage that was compressed afterwards; zip the archive again with zip -0',
      );
    this.hasChecksums = false;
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
