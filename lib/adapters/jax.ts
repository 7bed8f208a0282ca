import { arrayClassOf, type DType, type TypedArray, viewAs } from '../base/dtype.js';
import { invalidArgument } from '../base/error.js';
import { memoize } from '../base/group.js';
import { elementCount, type TensorSpec } from '../base/shape.js';
import type { Adapter, Loan } from '../tree/adapters.js';
import type { Tensor } from '../tree/tensor.js';
import type { GpuBuffer, GpuDevice } from '../webgpu/api.js';
import { tensorFromWebGpu, webgpuDevice } from '../webgpu/index.js';
import { findHostBackend, type HostBackend, readInPlace } from './jax-memory.js';

/**
 * A JaxArray is an array of jax-js, as far as the adapter uses it. Reading one consumes a
 * reference.
 *
 * @opaque
 */
export interface JaxArray {
  readonly shape: readonly number[];
  readonly dtype: string;
  readonly device: string;
  readonly weakType: boolean;
  readonly ref: JaxArray;
  readonly refCount: number;
  dataSync(): ArrayBufferView;
  gpuBufferSync(): unknown;
  dispose(): void;
}

/**
 * Jax is the module `@jax-js/jax`, as far as the adapter uses it.
 *
 * @opaque
 */
export interface Jax {
  readonly Array: abstract new (...args: never) => JaxArray;
  readonly numpy: {
    array(values: unknown, options?: object): JaxArray;
    zeros(shape: number[], options?: object): JaxArray;
  };
  defaultDevice(): string;
  getWebGPUDevice(): unknown;
}

const DTYPES: readonly DType[] = ['float16', 'float32', 'float64', 'int32', 'uint32', 'bool'];

/**
 * Makes the adapter that lets trees hold [jax-js arrays](docs/frameworks.md#jax-js). Saving takes
 * none of the caller's references.
 *
 * @throws `INVALID_ARGUMENT` The argument is not the module `@jax-js/jax`.
 * @example
 * import * as jax from '@jax-js/jax';
 *
 * registerAdapter(jaxAdapter(jax));
 * const params = { w: jax.numpy.ones([2]) };
 * await save('checkpoint', params);
 * (await restore('checkpoint', { like: params })).w.js(); // => [1, 1]
 */
export function jaxAdapter(jax: Jax): Adapter<JaxArray> {
  if (typeof jax?.Array !== 'function' || typeof jax.numpy?.array !== 'function') {
    throw invalidArgument('The argument of jaxAdapter()', "the module '@jax-js/jax'", jax);
  }
  const backendOf = memoize((device: string) => findHostBackend(jax, device));
  return {
    name: 'jax-js',
    owns: (value) => value instanceof jax.Array,
    specOf,
    lend(array) {
      if (array.refCount <= 0) {
        throw new Error('it has been disposed or consumed; pass array.ref to what consumed it');
      }
      const spec = specOf(array);
      if (elementCount(spec.shape) === 0) return { data: new (arrayClassOf(spec.dtype))(0) };
      if (array.device === 'webgpu') return lendBuffer(jax, array);
      return lendFromHost(array, backendOf(array.device));
    },
    create: (values, like) => create(jax, values, like),
    createDefault(values) {
      if (DTYPES.includes(values.dtype)) return create(jax, values, undefined);
      throw new Error(`jax-js has no ${values.dtype}; give the tensor another dtype with cast`);
    },
    retain: (array) => void array.ref,
    dispose: (array) => array.dispose(),
  };
}

function specOf({ shape, dtype }: JaxArray): TensorSpec {
  return { shape, dtype: dtype as DType };
}

/** Lets `consume` have a reference of its own. jax-js keeps that when it throws, so it is undone. */
function withReference<T>(array: JaxArray, consume: (array: JaxArray) => T): T {
  const count = array.refCount;
  try {
    return consume(array.ref);
  } finally {
    if (array.refCount > count) array.dispose();
  }
}

/** The reference keeps jax-js from recycling the buffer before its copy is submitted. */
function lendBuffer(jax: Jax, array: JaxArray): Loan {
  const buffer = withReference(array, (own) => own.gpuBufferSync()) as GpuBuffer;
  const data = tensorFromWebGpu([buffer], {
    sharding: webgpuDevice(jax.getWebGPUDevice() as GpuDevice),
    ...specOf(array),
    wideBools: true,
  });
  const kept = array.ref;
  return {
    data,
    release() {
      data.dispose();
      kept.dispose();
    },
  };
}

function lendFromHost(array: JaxArray, backend: HostBackend | undefined): Loan {
  if (array.dtype === 'float16') checkHasFloat16();
  const { dtype } = specOf(array);
  const read = (): TypedArray => withReference(array, (own) => own.dataSync() as TypedArray);
  if (dtype === 'bool')
    return { data: new Uint8Array(read() as Int32Array), immutable: true, isPrivate: true };
  const { values, slot } = readInPlace(backend, read);
  return {
    data: viewAs(dtype, values),
    immutable: true,
    isPrivate: true,
    renew: slot && array.device === 'wasm' ? () => viewAs(dtype, slot.view()) : undefined,
    release: slot?.release,
  };
}

function create(jax: Jax, { shape, dtype, data }: Tensor, like: JaxArray | undefined): JaxArray {
  // Naming a device commits the array to it, which arrays on the default device seldom are.
  const device = like?.device === jax.defaultDevice() ? undefined : like?.device;
  const options = { shape: [...shape], dtype, device };
  if (data.length === 0) return jax.numpy.zeros(options.shape, options);
  if (like?.weakType && shape.length === 0 && dtype === 'float32') {
    return jax.numpy.array(data[0], { device });
  }
  switch (dtype) {
    case 'bool':
      return jax.numpy.array(new Int32Array(data as Uint8Array), options);
    case 'float16': {
      checkHasFloat16();
      const Float16 = Reflect.get(globalThis, 'Float16Array');
      return jax.numpy.array(new Float16(data.buffer, data.byteOffset, data.length), options);
    }
    case 'float64':
      return withFloat16Defined(() => jax.numpy.array(data, options));
    default:
      return jax.numpy.array(data, options);
  }
}

function checkHasFloat16(): void {
  if ('Float16Array' in globalThis) return;
  throw new Error(
    'jax-js needs Float16Array for float16 on the host; use Node 24, or astype() to float32',
  );
}

/** jax-js asks whether data is a Float16Array before it tries Float64Array, even where there is none. */
function withFloat16Defined<T>(make: () => T): T {
  if ('Float16Array' in globalThis) return make();
  Reflect.set(globalThis, 'Float16Array', class {});
  try {
    return make();
  } finally {
    Reflect.deleteProperty(globalThis, 'Float16Array');
  }
}
