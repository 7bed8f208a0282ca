import {
  arrayClassOf,
  type DataOf,
  type DType,
  dtypeOfClass,
  type TypedArray,
  type TypedArrayClass,
} from '../base/dtype.js';
import { CheckpointError } from '../base/error.js';
import { byteSize, dataLengthOf, formatSpec, type TensorSpec } from '../base/shape.js';
import { hasLostBuffer, Tensor } from '../base/tensor.js';
import { formatBytes } from '../base/text.js';
import { allocateOnDevices, DeviceTensor, type TensorData } from '../device/device-tensor.js';
import type { Sharding } from '../device/sharding.js';
import type { NativeArray } from '../engine/binding.js';
import type { ArrayKind } from './node.js';

/** A leaf that holds a tensor, whatever its class. */
export interface ArrayLeaf extends TensorSpec {
  readonly kind: ArrayKind;
  /** What the tree holds. */
  readonly object: object;
  readonly contents: TensorData;
  readonly sharding?: Sharding;
}

const byteKinds: readonly unknown[] = ['Buffer', 'ArrayBuffer', 'SharedArrayBuffer', 'DataView'];

export function isArrayKind(kind: unknown): kind is ArrayKind {
  return (
    kind === 'Tensor' ||
    byteKinds.includes(kind) ||
    (typeof kind === 'string' && Object.hasOwn(dtypeOfClass, kind))
  );
}

/** Whether a leaf of this kind can have that shape and dtype. */
export function kindFits(kind: ArrayKind, { shape, dtype }: TensorSpec): boolean {
  if (kind === 'Tensor') return true;
  return (
    shape.length === 1 &&
    dtype === (byteKinds.includes(kind) ? 'uint8' : Reflect.get(dtypeOfClass, kind))
  );
}

/** Throws a plain error, to which the caller adds the path, if the leaf has lost its buffer. */
export function toArrayLeaf(kind: ArrayKind, object: object): ArrayLeaf {
  switch (kind) {
    case 'Tensor': {
      if (object instanceof DeviceTensor) {
        return {
          kind,
          object,
          contents: object,
          shape: object.shape,
          dtype: object.dtype,
          sharding: object.sharding,
        };
      }
      const { data, shape, dtype } = object as Tensor;
      if (data.length !== dataLengthOf({ shape, dtype })) {
        throw new Error(
          `its buffer was transferred or resized, and no longer holds ${formatSpec({ shape, dtype })}`,
        );
      }
      return { kind, object, contents: data, shape, dtype };
    }
    case 'ArrayBuffer':
    case 'SharedArrayBuffer':
    case 'DataView': {
      const view = kind === 'DataView' ? (object as DataView) : new DataView(object as ArrayBuffer);
      return { kind, object, contents: view, shape: [view.byteLength], dtype: 'uint8' };
    }
    default: {
      const array = object as TypedArray;
      const { length } = array;
      if (length === 0 && hasLostBuffer(array))
        throw new Error('its buffer was transferred or shrunk');
      // Older versions of Node-API do not know Float16Array.
      const view =
        kind === 'Float16Array' ? new Uint16Array(array.buffer, array.byteOffset, length) : array;
      return {
        kind,
        object,
        contents: view,
        shape: [length],
        dtype: kind === 'Buffer' ? 'uint8' : dtypeOfClass[kind],
      };
    }
  }
}

export function toNativeArray(contents: TensorData): NativeArray {
  return contents instanceof DeviceTensor ? contents.nativeShards() : contents;
}

/** A leaf that is yet to be filled; with a sharding, on devices. */
export function allocateLeaf(kind: ArrayKind, spec: TensorSpec, sharding?: Sharding): ArrayLeaf {
  if (sharding) return toArrayLeaf('Tensor', allocateOnDevices(spec, sharding));
  // A Float16Array comes back as a Tensor where there is no such class.
  const available = kind === 'Float16Array' && !(kind in globalThis) ? 'Tensor' : kind;
  try {
    return toArrayLeaf(available, allocate(available, spec));
  } catch (cause) {
    throw new CheckpointError(
      'LIMIT',
      `Cannot allocate ${formatSpec(spec)} (${formatBytes(byteSize(spec))}): ${(cause as Error).message}`,
      { cause },
    );
  }
}

function allocate(kind: ArrayKind, { shape, dtype }: TensorSpec): object {
  switch (kind) {
    case 'Tensor': {
      const data = new (arrayClassOf(dtype))(dataLengthOf({ shape, dtype }));
      return new Tensor(data as DataOf<DType>, shape, dtype);
    }
    case 'Buffer':
      return Buffer.alloc(shape[0]);
    case 'DataView':
      return new DataView(new ArrayBuffer(shape[0]));
    default:
      return new (Reflect.get(globalThis, kind) as TypedArrayClass)(shape[0]);
  }
}
