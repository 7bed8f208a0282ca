import { arrayClassOf, isDType, type TypedArray } from '../../base/dtype.js';
import { invalidArgument } from '../../base/error.js';
import type { TensorSpec } from '../../base/shape.js';
import type { Adapter, Loan } from '../../tree/adapters.js';
import type { Tensor } from '../../tree/tensor.js';
import type { GpuBuffer, GpuDevice } from '../../webgpu/api.js';
import { tensorFromWebGpu, webgpuDevice } from '../../webgpu/index.js';
import type { Tf, TfDType, TfTensor, TfVariable } from './types.js';
import { lendFromHeap, type WasmBackend } from './wasm-heap.js';

/** What is used of TensorFlow.js's WebGPU back end. Its `dataToGPU()` would make one more copy. */
interface WebGpuBackend {
  readonly device: GpuDevice;
  readonly tensorMap: {
    get(dataId: object): { readonly values?: unknown; readonly resource?: Partial<GpuBuffer> };
  };
  readonly commandEncoder: unknown;
  endComputePassEncoder(): void;
  submitQueue(): void;
}

/** Lends a tensor's values from the GPU. Gives nothing if they are on the host, or in a texture. */
function lendFromGpu(
  tf: Tf,
  backend: WebGpuBackend,
  tensor: TfTensor,
  spec: TensorSpec,
): Loan | undefined {
  if (tensor.dtype === 'complex64') return lendInterleaved(tf, backend, tensor, spec);
  const { values, resource } = backend.tensorMap.get(tensor.dataId);
  if (values || !resource?.mapAsync) return undefined;
  if (backend.commandEncoder) {
    // The kernels that produce it have to come before the copy.
    backend.endComputePassEncoder();
    backend.submitQueue();
  }
  const data = tensorFromWebGpu([resource as GpuBuffer], {
    sharding: webgpuDevice(backend.device),
    ...spec,
    wideBools: true,
  });
  return { data, release: () => data.dispose() };
}

/** TensorFlow.js keeps the two parts apart. */
function lendInterleaved(
  tf: Tf,
  backend: WebGpuBackend,
  tensor: TfTensor,
  spec: TensorSpec,
): Loan | undefined {
  const flat = (part: TfTensor): TfTensor => tf.reshape(part, [tensor.size]);
  const pairs = tf.tidy(() =>
    tf.keep(tf.stack([flat(tf.real(tensor)), flat(tf.imag(tensor))], 1)),
  ) as TfTensor;
  const isHere = tf.engine().state.tensorInfo.get(pairs.dataId)?.backend === backend;
  const loan = isHere ? lendFromGpu(tf, backend, pairs, spec) : undefined;
  if (!loan) return void pairs.dispose();
  return {
    data: loan.data,
    release() {
      loan.release?.();
      pairs.dispose();
    },
  };
}

/**
 * Makes the adapter that lets trees hold the [tensors and variables of
 * TensorFlow.js](docs/frameworks.md#tensors).
 *
 * @throws `INVALID_ARGUMENT` The argument is not the module `@tensorflow/tfjs`.
 * @example
 * import * as tf from '@tensorflow/tfjs';
 *
 * registerAdapter(tfjsAdapter(tf));
 * await save('checkpoint', { w: tf.ones([2]) });
 * const w = tf.variable(tf.zeros([2]));
 * await restore('checkpoint', { into: { w } });
 * w.arraySync(); // => [1, 1]
 */
export function tfjsAdapter(tf: Tf): Adapter<TfTensor> {
  if (typeof tf?.Tensor !== 'function' || typeof tf.engine !== 'function') {
    throw invalidArgument('The TensorFlow.js argument', "the module '@tensorflow/tfjs'", tf);
  }
  return {
    name: 'tfjs',
    owns: (value) => value instanceof tf.Tensor,
    specOf,
    lend: (tensor) => lend(tf, tensor),
    create: (values, like) =>
      isVariable(like)
        ? createVariable(tf, values, like.trainable)
        : createTensor(tf, values, backendOf(tf, like)),
    createDefault(values) {
      if (isTfDType(values.dtype)) return createTensor(tf, values);
      throw new Error(
        `TensorFlow.js has no ${values.dtype}; give the tensor another dtype with cast`,
      );
    },
    assign(target, values) {
      if (isVariable(target)) assignVariable(tf, target, values);
      return isVariable(target);
    },
    dispose: (tensor) => tensor.dispose(),
  };
}

export const isTfDType = (dtype: string): dtype is TfDType =>
  ['float32', 'int32', 'bool', 'complex64'].includes(dtype);

export const isTensor = (value: unknown): value is TfTensor =>
  typeof (value as TfTensor | undefined)?.dataSync === 'function';

export function isVariable(value: unknown): value is TfVariable {
  return isTensor(value) && typeof (value as TfVariable).assign === 'function';
}

export function specOf({ shape, dtype }: TfTensor): TensorSpec {
  if (isDType(dtype)) return { shape, dtype };
  throw new Error(`a checkpoint has no ${dtype} tensors; save its arraySync() instead`);
}

function backendOf(tf: Tf, { dataId }: TfTensor): unknown {
  return tf.engine().state.tensorInfo.get(dataId)?.backend;
}

function lend(tf: Tf, tensor: TfTensor): Loan {
  if (tensor.isDisposed) throw new Error('it has been disposed, perhaps by tf.tidy()');
  const ArrayClass = arrayClassOf(specOf(tensor).dtype);
  if (tensor.size === 0) return { data: new ArrayClass(0) };
  const backend = backendOf(tf, tensor);
  const { webgpu, wasm } = tf.engine().registry;
  const loan =
    backend === webgpu
      ? lendFromGpu(tf, backend as WebGpuBackend, tensor, specOf(tensor))
      : backend === wasm && lendFromHeap(backend as WasmBackend, tensor, ArrayClass);
  if (loan) return loan;
  const values = tensor.dataSync() as TypedArray;
  // A few kernels leave a plain array, or one of another type.
  if (values.constructor !== ArrayClass) {
    const data = new ArrayClass(values.length);
    data.set(values as never);
    return { data, immutable: true };
  }
  // The wasm back end gives a copy. The others give the live array, which may be the very one that
  // the user passed to tf.tensor() and goes on writing to.
  return { data: values, immutable: backend === wasm };
}

/** Makes a tensor, by default on the current back end. */
export function createTensor(tf: Tf, { data, shape, dtype }: Tensor, backend?: unknown): TfTensor {
  const engine = tf.engine();
  if (dtype !== 'complex64') return engine.makeTensor(data, [...shape], dtype, backend);
  const part = (which: number): TfTensor => {
    const values = new Float32Array(data.length / 2);
    for (let i = 0; i < values.length; i++) values[i] = data[2 * i + which] as number;
    return engine.makeTensor(values, [...shape], 'float32');
  };
  return tf.tidy(() => tf.complex(part(0), part(1))) as TfTensor;
}

// TensorFlow.js counts a variable's data on the current back end, so it has to be made there.

export function createVariable(tf: Tf, values: Tensor, trainable: boolean): TfVariable {
  return tf.tidy(() => createTensor(tf, values).variable(trainable)) as TfVariable;
}

export function assignVariable(tf: Tf, variable: TfVariable, values: Tensor): void {
  // TensorFlow.js would take the assignment, and leak it.
  if (variable.isDisposed) throw new Error(`the variable ${variable.name} has been disposed`);
  tf.tidy(() => variable.assign(createTensor(tf, values)));
}
