// Views of jax-js's memory on `cpu` and `wasm`. jax-js has no call for that, so this uses its back
// ends, which are not public. Where they are not as expected, the result is jax-js's own copy.

import type { TypedArray } from '../base/dtype.js';

/** A HostBackend keeps arrays' bytes in slots. A slot is written once, and reused when its count is 0. */
export interface HostBackend {
  incRef(slot: number): void;
  decRef(slot: number): void;
  readSync(slot: number, start?: number, count?: number): Uint8Array;
}

/** A HeldSlot is a reference of our own to an array's bytes, which the caller cannot consume. */
interface HeldSlot {
  view(): Uint8Array;
  release(): void;
}

interface JaxModule {
  readonly numpy: { zeros(shape: number[], options?: object): { dispose(): void } };
  devicePut?(array: never, device: never): Promise<unknown>;
}

/** Finds a device's back end, which `devicePut` hands to an array's `_put` before it returns. */
export function findHostBackend(jax: JaxModule, device: string): HostBackend | undefined {
  if (device !== 'cpu' && device !== 'wasm') return undefined;
  let backend: Partial<HostBackend> | undefined;
  const probe = jax.numpy.zeros([1], { device });
  Reflect.set(probe, '_put', (given: HostBackend) => {
    backend = given;
  });
  jax.devicePut?.(probe as never, device as never).catch(() => {});
  probe.dispose();
  const methods = [backend?.incRef, backend?.decRef, backend?.readSync];
  return methods.every((method) => typeof method === 'function')
    ? (backend as HostBackend)
    : undefined;
}

/** Runs `work` with a method replaced. A method that cannot be replaced stays as it is. */
function withMethod<T>(owner: object, name: string, method: unknown, work: () => T): T {
  const original = Reflect.get(owner, name);
  Reflect.set(owner, name, method);
  try {
    return work();
  } finally {
    Reflect.set(owner, name, original);
  }
}

const typedArrayPrototype: object = Object.getPrototypeOf(Uint8Array.prototype);

/** Runs a back end's `readSync`, whose one `slice()` gives a view for that time. */
function readWithoutCopy(read: () => Uint8Array): { bytes: Uint8Array; isView: boolean } {
  let view: Uint8Array | undefined;
  function slice(this: Uint8Array, start?: number, end?: number): Uint8Array {
    view = this.subarray(start, end);
    return view;
  }
  const bytes = withMethod(typedArrayPrototype, 'slice', slice, read);
  return { bytes, isView: bytes.buffer === view?.buffer };
}

/**
 * Runs an array's `dataSync`, which computes what is pending and then reads one slot. If `slot` is
 * given back, `values` lie in it and it must be released. Otherwise they are a copy.
 */
export function readInPlace(
  backend: HostBackend | undefined,
  dataSync: () => TypedArray,
): { values: TypedArray; slot?: HeldSlot } {
  if (!backend) return { values: dataSync() };
  const { readSync } = backend;
  const held: HeldSlot[] = [];
  let lent: Uint8Array | undefined;
  const readAndHold: HostBackend['readSync'] = (slot, start, count) => {
    const read = (): Uint8Array => readSync.call(backend, slot, start, count);
    // A second read is not what dataSync is known to do.
    if (held.length > 0) return read();
    const { bytes, isView } = readWithoutCopy(read);
    if (!isView) return bytes;
    backend.incRef(slot);
    lent = bytes;
    held.push({ view: () => readWithoutCopy(read).bytes, release: () => backend.decRef(slot) });
    return bytes;
  };
  try {
    const values = withMethod(backend, 'readSync', readAndHold, dataSync);
    if (lent?.buffer !== values.buffer) return { values };
    const isWhole = lent.byteOffset === values.byteOffset && lent.length === values.byteLength;
    return isWhole ? { values, slot: held.pop() } : { values: values.slice() };
  } finally {
    held.pop()?.release();
  }
}
