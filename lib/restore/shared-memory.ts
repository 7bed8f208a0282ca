import { arrayClassOf, type DataOf, type DType, type TypedArrayClass } from '../base/dtype.js';
import { CheckpointError } from '../base/error.js';
import { byteSize, formatSpec, type TensorSpec } from '../base/shape.js';
import { Tensor } from '../base/tensor.js';
import { formatBytes } from '../base/text.js';
import { type ArrayLeaf, toArrayLeaf } from '../tree/array-leaf.js';
import type { ArrayKind } from '../tree/node.js';

function viewOf(buffer: SharedArrayBuffer, ArrayClass: TypedArrayClass): object {
  return new ArrayClass(buffer, 0, buffer.byteLength / ArrayClass.BYTES_PER_ELEMENT);
}

/** Like `allocateLeaf`, with a SharedArrayBuffer for each leaf, so that posting one posts no other. */
export function allocateShared(kind: ArrayKind, spec: TensorSpec): ArrayLeaf {
  try {
    const buffer = new SharedArrayBuffer(byteSize(spec));
    if (kind === 'ArrayBuffer' || kind === 'SharedArrayBuffer')
      return toArrayLeaf('SharedArrayBuffer', buffer);
    if (kind === 'Buffer') return toArrayLeaf(kind, Buffer.from(buffer));
    if (kind === 'DataView') return toArrayLeaf(kind, new DataView(buffer));
    if (kind in globalThis && kind !== 'Tensor')
      return toArrayLeaf(kind, viewOf(buffer, Reflect.get(globalThis, kind)));
    const data = viewOf(buffer, arrayClassOf(spec.dtype)) as DataOf<DType>;
    return toArrayLeaf('Tensor', new Tensor(data, spec.shape, spec.dtype));
  } catch (cause) {
    throw new CheckpointError(
      'LIMIT',
      `Cannot allocate ${formatSpec(spec)} (${formatBytes(byteSize(spec))}) in shared memory: ${(cause as Error).message}`,
      { cause },
    );
  }
}
