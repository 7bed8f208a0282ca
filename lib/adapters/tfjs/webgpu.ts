import type { TensorSpec } from '../../base/shape.js';
import type { GpuBuffer, GpuDevice } from '../../device/webgpu/api.js';
import { tensorFromWebGpu, webgpuDevice } from '../../device/webgpu/index.js';
import type { Loan } from '../../tree/adapters.js';
import type { Tf, TfTensor } from './types.js';

/** What is used of TensorFlow.js's WebGPU back end. Its `dataToGPU()` would make one more copy. */
export interface WebGpuBackend {
  readonly device: GpuDevice;
  readonly tensorMap: {
    get(dataId: object): { readonly values?: unknown; readonly resource?: Partial<GpuBuffer> };
  };
  readonly commandEncoder: unknown;
  endComputePassEncoder(): void;
  submitQueue(): void;
}

/** Nothing for a tensor whose values are on the host, or in a texture. */
export function lendFromGpu(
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
