import { type DType, isDType, subByteBitsOf, type TypedArray, viewAs } from '../base/dtype.js';
import type { TensorSpec } from '../base/shape.js';
import type { Adapter } from '../tree/adapters.js';
import type { Tensor } from '../tree/tensor.js';

/**
 * An OnnxTensor is a tensor of ONNX Runtime or of Transformers.js.
 *
 * @opaque
 */
export interface OnnxTensor {
  readonly type: string;
  readonly dims: readonly number[];
  readonly location: string;
  readonly data: unknown;
}

type OnnxClass = new (type: string, data: TypedArray, dims: number[]) => OnnxTensor;

/**
 * Makes the adapter that lets trees hold the tensors of ONNX Runtime and of Transformers.js. It
 * knows them by their properties, since a program often has several copies of their classes.
 *
 * @param TensorClass The class of the tensors to make. Only the option `as` needs it.
 * @example
 * import { Tensor as OrtTensor } from 'onnxruntime-node';
 *
 * registerAdapter(onnxAdapter());
 * await save('checkpoint', { cache: new OrtTensor('float32', [1, 2], [1, 2]) });
 * const cache = new OrtTensor('float32', [0, 0], [1, 2]);
 * await restore('checkpoint', { into: { cache } });
 * cache.data; // => Float32Array.of(1, 2)
 */
export function onnxAdapter(TensorClass?: new (...args: never) => OnnxTensor): Adapter<OnnxTensor> {
  return {
    name: 'onnx',
    owns(value) {
      const { type, dims, location } = value as Partial<OnnxTensor>;
      // `data` is a getter that may throw.
      return (
        typeof type === 'string' &&
        typeof location === 'string' &&
        Array.isArray(dims) &&
        'data' in value
      );
    },
    specOf,
    lend: (tensor) => ({ data: bitsOf(tensor) }),
    create: (values, like) => create(like.constructor, values),
    ...(TensorClass && { createDefault: (values: Tensor) => create(TensorClass, values) }),
    assign(target, { data }) {
      if (!isOnHost(target)) return false;
      bitsOf(target).set(data as never);
      return true;
    },
  };
}

function create(TensorClass: unknown, { dtype, data, shape }: Tensor): OnnxTensor {
  if (!isSameInOnnx(dtype))
    throw new Error(
      `ONNX Runtime holds ${dtype} in another form; give the tensor another dtype with cast`,
    );
  try {
    return new (TensorClass as OnnxClass)(dtype, data, [...shape]);
  } catch (cause) {
    const advice = 'give the tensor another dtype with cast';
    throw new Error(`its class takes no ${dtype} (${(cause as Error).message}); ${advice}`, {
      cause,
    });
  }
}

/** ONNX Runtime packs integers of less than a byte, where a Tensor gives each a byte. */
const isSameInOnnx = (type: string): type is DType => isDType(type) && !subByteBitsOf(type);

function specOf({ type, dims }: OnnxTensor): TensorSpec {
  if (isSameInOnnx(type)) return { shape: dims, dtype: type };
  throw new Error(`a tensor of ${type} cannot be saved as one; save its data and dims instead`);
}

function isOnHost({ location }: OnnxTensor): boolean {
  return location === 'cpu' || location === 'cpu-pinned';
}

/** The tensor's own memory. */
function bitsOf(tensor: OnnxTensor): TypedArray {
  if (tensor.location === 'none') throw new Error('it has been disposed');
  if (!isOnHost(tensor)) {
    throw new Error(
      `its data is in a ${tensor.location}; await getData() on the ONNX Runtime tensor first`,
    );
  }
  const data = tensor.data as TypedArray;
  // Where there is a Float16Array, that is what the tensor holds.
  return tensor.type === 'float16' ? viewAs('float16', data) : data;
}
