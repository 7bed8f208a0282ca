// The option `mmap`: tensors that are views of a file's pages, and are not read.

import { constants } from 'node:buffer';
import { CheckpointError } from '../base/error.js';
import { groupBy } from '../base/group.js';
import { byteSize, type Shape, type TensorSpec } from '../base/shape.js';
import { callEngine } from '../engine/engine.js';
import { runOperation, type Watch } from '../engine/operation.js';
import { localPathOf } from '../storage/location.js';
import { allocatorOf } from '../tree/leaves.js';
import { leafType, type Tree } from '../tree/table.js';
import type { Tensor } from '../tree/tensor.js';
import type { Checkpoint, ReadOptions } from './checkpoint.js';
import type { Store, Target } from './open.js';

interface MappingOptions extends Watch {
  readonly mmap?: boolean;
  readonly shared?: boolean;
  readonly into?: unknown;
}

/** A Candidate is a whole array that may be mapped, and the caller's number for it. */
type Candidate = readonly [key: number, array: number, wanted: TensorSpec];

export function checkMappingOptions({ mmap, shared, into }: MappingOptions): void {
  if (!mmap || (!shared && into === undefined)) return;
  const reason = shared
    ? 'shared; let each worker map the file, and they share its pages'
    : 'into, since a mapping makes new tensors; use like';
  throw new CheckpointError('INVALID_ARGUMENT', `mmap cannot be combined with ${reason}`);
}

/** Whether a read is to map its tensors. Throws if it is, and the source or the system cannot. */
export function wantsMapping(checkpoint: Checkpoint, options: MappingOptions): boolean {
  checkMappingOptions(options);
  const { mmap = checkpoint.mapsByDefault, shared, into } = options;
  if (!mmap || shared || into !== undefined) return false;
  const refuse = (reason: string): CheckpointError =>
    new CheckpointError('UNSUPPORTED', `${checkpoint.context}: ${reason}`);
  if (process.platform === 'win32')
    throw refuse('mmap is not supported on Windows, where a mapped file cannot be replaced');
  // The engine knows which of the Hub's files are in its cache.
  if (localPathOf(checkpoint.connection.path) === undefined && !checkpoint.path.startsWith('hf://'))
    throw refuse('mmap needs a local file; convert() makes one of any source');
  return true;
}

/** A Mapping is the arrays that one call has mapped. */
export class Mapping {
  /** The buffer of each mapped array, by its candidate's key. */
  readonly buffers = new Map<number, ArrayBuffer>();
  readonly #arrays: number[] = [];
  #bytes = 0;

  /** Maps what it can, and calls `finish` to read the rest. If that fails, nothing stays mapped. */
  static async use<T>(
    checkpoint: Checkpoint,
    candidates: readonly Candidate[],
    signal: AbortSignal | undefined,
    finish: (mapping: Mapping) => Promise<T>,
  ): Promise<T> {
    const mapping = new Mapping();
    try {
      await mapping.#map(checkpoint, candidates, signal);
      return await finish(mapping);
    } catch (error) {
      mapping.#unmap();
      throw error;
    }
  }

  /** The options for reading the other arrays. Its progress counts the mapped ones as done. */
  forRest(totalBytes: number, onProgress: Watch['onProgress']): ReadOptions {
    return {
      skipped: this.#arrays,
      totalBytes: totalBytes - this.#bytes,
      onProgress:
        onProgress && (({ bytes }) => onProgress({ bytes: this.#bytes + bytes, totalBytes })),
    };
  }

  async #map(
    checkpoint: Checkpoint,
    candidates: readonly Candidate[],
    signal: AbortSignal | undefined,
  ): Promise<void> {
    const { context } = checkpoint;
    const storeOf = ([, array]: Candidate): Store => checkpoint.storeOf(array);
    const checks: Target[] = [];
    for (const [{ handle, types, typeOf, first }, inStore] of groupBy(candidates, storeOf)) {
      // Node's limit for a Buffer is also that for a buffer over native memory.
      const wanted = inStore.filter(
        ([, array, spec]) =>
          spec.dtype === types[typeOf[array - first]].dtype &&
          byteSize(spec) <= constants.MAX_LENGTH,
      );
      const arrays = new Uint32Array(wanted.map(([, array]) => array - first));
      const buffers = await runOperation({ context, signal }, (addon) =>
        addon.mapping.map(handle, arrays),
      );
      for (const [i, buffer] of buffers.entries()) {
        if (buffer === undefined) continue;
        const [key, array] = wanted[i];
        this.buffers.set(key, buffer);
        this.#arrays.push(array);
        this.#bytes += buffer.byteLength;
        if (types[typeOf[arrays[i]]].codec.check === 'crc32c') checks.push([array, undefined]);
      }
    }
    if (checks.length === 0) return;
    // A checkpoint of ours gives the saved bytes or an error. The ordinary read reports any damage.
    const damage = await checkpoint.read([checks], { onlyTargets: true, rescue: true, signal });
    if (damage.length > 0) this.#unmap();
  }

  #unmap(): void {
    callEngine('', (addon) => addon.mapping.unmap([...this.buffers.values()]));
    this.buffers.clear();
    this.#arrays.length = 0;
    this.#bytes = 0;
  }
}

/** Maps the leaves of a restore that are plain memory of their own, by row. `read` makes the result. */
export function mapLeaves<T>(
  checkpoint: Checkpoint,
  tree: Tree,
  { signal }: Watch,
  read: (mapping: Mapping) => Promise<T>,
): Promise<T> {
  const candidates: Candidate[] = [];
  for (const row of tree.arrays) {
    const type = tree.leafAt(row);
    const { source, sharding, adapter, overlap, kind } = type;
    if (!source && !sharding && !adapter && !overlap && kind !== 'SharedArrayBuffer')
      candidates.push([row, tree.indices[row], type]);
  }
  return Mapping.use(checkpoint, candidates, signal, read);
}

/** Maps the tensors that are wanted whole, and gets the others from `read`. */
export function mapTensors<Read extends TensorSpec & { array: number; start?: Shape }>(
  checkpoint: Checkpoint,
  wanted: readonly Read[],
  options: MappingOptions,
  read: (from: Checkpoint, rest: readonly Read[], options: MappingOptions) => Promise<Tensor[]>,
): Promise<Tensor[]> {
  const candidates = wanted.flatMap((one, i): Candidate[] =>
    one.start ? [] : [[i, one.array, one]],
  );
  if (candidates.length === 0) return read(checkpoint, wanted, { ...options, mmap: false });
  return Mapping.use(checkpoint, candidates, options.signal, async (mapping) => {
    const totalBytes = wanted.reduce((sum, spec) => sum + byteSize(spec), 0);
    const { onProgress } = mapping.forRest(totalBytes, options.onProgress);
    const rest = wanted.filter((_, i) => !mapping.buffers.has(i));
    const copies =
      rest.length > 0 || onProgress
        ? await read(checkpoint, rest, { ...options, mmap: false, onProgress })
        : [];
    let next = 0;
    return wanted.map(({ shape, dtype }, i) => {
      const buffer = mapping.buffers.get(i);
      if (buffer === undefined) return copies[next++];
      return allocatorOf(leafType({ kind: 'Tensor', shape, dtype })).over(buffer, 0) as Tensor;
    });
  });
}
