// Uses the test double of the CUDA driver as a framework would, and works its controls. Plain
// JavaScript, so that child processes can import it too.
import { createRequire } from 'node:module';

const callDriver = createRequire(import.meta.url)('../../build-dev/cuda/call.node');

const toNative = (value) => {
  if (typeof value === 'string') return Buffer.from(`${value}\0`);
  return typeof value === 'number' ? BigInt(value) : value;
};

/** Calls a function of libcuda.so.1, and returns its register as it is. */
export const call = (symbol, ...values) => callDriver(symbol, ...values.map(toNative));

function succeed(symbol, ...values) {
  const result = BigInt.asIntN(32, call(symbol, ...values));
  if (result !== 0n) throw new Error(`${symbol} returned ${result}`);
}

/** What a function writes to its first parameter. */
function made(run) {
  const out = new BigUint64Array(1);
  run(out);
  return out[0];
}

export const count = (name) => Number(call('doubleCount', name));

/** The misuses that the double has seen since the last call. */
export function takeViolations() {
  const text = Buffer.alloc(4096);
  return text.toString('utf8', 0, Number(call('doubleTakeViolations', text, text.length)));
}

/** One GPU, as a framework sees it. */
export class Framework {
  #context;

  constructor({ ordinal }) {
    succeed('cuInit', 0);
    const device = made((out) => succeed('cuDeviceGet', out, ordinal));
    this.#context = made((out) => succeed('cuDevicePrimaryCtxRetain', out, device));
  }

  run(symbol, ...values) {
    succeed('cuCtxPushCurrent_v2', this.#context);
    try {
      succeed(symbol, ...values);
    } finally {
      made((out) => succeed('cuCtxPopCurrent_v2', out));
    }
  }

  newStream() {
    return made((out) => this.run('cuStreamCreate', out, 1));
  }

  upload(data) {
    const pointer = made((out) => this.run('cuMemAlloc_v2', out, data.byteLength));
    this.run('cuMemcpyHtoDAsync_v2', pointer, data, data.byteLength, 0);
    return pointer;
  }

  download(pointer, size) {
    const bytes = new Uint8Array(size);
    this.run('cuMemcpyDtoH_v2', bytes, pointer, size);
    return bytes;
  }

  /** Queues a kernel that fills memory after `ms`, or with none, after `endKernels`. */
  fill({ pointer, stream }, size, value, ms = -1) {
    this.run('doubleLaunchKernel', stream, ms);
    this.run('cuMemsetD8Async', pointer, value, size, stream);
  }
}

export const endKernels = () => call('doubleEndKernels');
