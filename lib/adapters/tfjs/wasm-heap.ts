// Loans from the heap of TensorFlow.js's wasm back end. A reference to a tensor would not keep its
// block: a move to another back end frees that whatever the count. So freeing itself is put off.

import type { arrayClassOf, TypedArray } from '../../base/dtype.js';
import type { Loan } from '../../tree/adapters.js';
import type { TfTensor } from './types.js';

/** What is used of TensorFlow.js's wasm back end, little of which is public. */
export interface WasmBackend {
  readonly wasm: { readonly HEAPU8: Uint8Array; _free(address: number): void };
  readonly dataIdMap: { get(dataId: object): { memoryOffset: number; dtype: string } };
  write(values: TypedArray, shape: number[], dtype: string): object;
  disposeData(dataId: object): boolean;
}

/** Keeps the block at an address allocated. The function that it returns ends that. */
type Hold = (address: number) => () => void;

function deferFrees({ wasm }: WasmBackend): Hold {
  wasm._free(0); // Emscripten's stub replaces itself when it is first called.
  const free = wasm._free;
  const blocks = new Map<number, { holds: number; isFreed: boolean }>();
  wasm._free = (address) => {
    const block = blocks.get(address);
    if (block) block.isFreed = true;
    else free(address);
  };
  return (address) => {
    const block = blocks.get(address) ?? { holds: 0, isFreed: false };
    blocks.set(address, block);
    block.holds++;
    return () => {
      if (--block.holds > 0) return;
      blocks.delete(address);
      if (block.isFreed) free(address);
    };
  };
}

/** Gives a Hold if, on trial, a held block keeps its values through disposal and a new allocation. */
function findHold(backend: WasmBackend): Hold | undefined {
  try {
    const hold = deferFrees(backend);
    const write = (value: number): object =>
      backend.write(new Int32Array(16).fill(value), [16], 'int32');
    const first = write(1);
    const { memoryOffset } = backend.dataIdMap.get(first);
    const release = hold(memoryOffset);
    backend.disposeData(first);
    backend.disposeData(write(2));
    const kept = new Int32Array(backend.wasm.HEAPU8.buffer, memoryOffset, 16);
    const isKept = kept.every((value) => value === 1);
    release();
    return isKept ? hold : undefined;
  } catch {
    return undefined;
  }
}

const holds = new WeakMap<WasmBackend, Hold | undefined>();

/** Lends a tensor's values where they lie. Gives nothing if the back end is not as expected. */
export function lendFromHeap(
  backend: WasmBackend,
  { dataId, dtype, size }: TfTensor,
  ArrayClass: ReturnType<typeof arrayClassOf>,
): Loan | undefined {
  if (!holds.has(backend)) holds.set(backend, findHold(backend));
  const hold = holds.get(backend);
  if (!hold || dtype === 'complex64') return undefined;
  const { wasm, dataIdMap } = backend;
  const { memoryOffset, dtype: storedType } = dataIdMap.get(dataId);
  if (storedType !== dtype) return undefined;
  const renew = (): TypedArray => new ArrayClass(wasm.HEAPU8.buffer, memoryOffset, size);
  return { data: renew(), immutable: true, renew, release: hold(memoryOffset) };
}
