// Puts the tensors of a tree into the places that a writer has made for them.

import { unlessAborted } from '../base/abort.js';
import { copyBytes } from '../base/dtype.js';
import { CheckpointError, callerError, within } from '../base/error.js';
import { groupBy } from '../base/group.js';
import type { Checkpoint } from '../checkpoint/checkpoint.js';
import { type Handle, StoredTensor } from '../checkpoint/handle.js';
import type { SourceData } from '../checkpoint/plan.js';
import { shardsOf, startMoves, transfer } from '../devices/transfer.js';
import { abortedError, resultOf, runOperation, type Watch } from '../engine/operation.js';
import type { NativeArray } from '../engine/records.js';
import type { FlatTree } from '../tree/flatten.js';
import { LazyTensor } from '../tree/lazy-tensor.js';
import { allocateTensor } from '../tree/leaves.js';
import { ShardedTensor, type TensorData, targetShardsOf } from '../tree/sharded.js';
import type { IndexedLeaf, Tree } from '../tree/table.js';
import { castView } from '../tree/tensor.js';
import { ComputedTensor } from './computed.js';
import { compareReplicas } from './replicas.js';
import type { Snapshot } from './snapshot.js';

/** A Part is a tensor, with the dtype that it is to have, and the place for all of it. */
export interface Part {
  readonly leaf: IndexedLeaf;
  readonly to: NativeArray;
}

/** Progress is in bytes after any cast. `context` begins an error. */
export type Fill = (parts: readonly Part[], watch: Watch, context: string) => Promise<void>;

/** Progress is reported, and an abort noticed, after about this much. */
const BATCH_BYTES = 64 * 2 ** 20;
/** What is made for each part of a batch should die young. */
const BATCH_PARTS = 2048;
/** Computed tensors up to this footprint share their reads, which would cost more than their bytes. */
const SMALL_FOOTPRINT = 256 * 2 ** 10;
const BATCH_FOOTPRINT = 4 * 2 ** 20;

const bytesOf = (parts: readonly Part[]): number =>
  parts.reduce((sum, { leaf }) => sum + leaf.bytes, 0);

function* inBatches(
  parts: readonly Part[],
  maxBytes = BATCH_BYTES,
  sizeOf = ({ leaf }: Part): number => leaf.bytes,
): Generator<Part[]> {
  let [first, bytes] = [0, 0];
  for (let i = 0; i < parts.length; i++) {
    bytes += sizeOf(parts[i]);
    if (bytes < maxBytes && i + 1 - first < BATCH_PARTS && i < parts.length - 1) continue;
    yield parts.slice(first, i + 1);
    [first, bytes] = [i + 1, 0];
  }
}

async function readInto(
  checkpoint: Checkpoint,
  parts: readonly Part[],
  { signal, onProgress }: Watch,
): Promise<void> {
  const totalBytes = bytesOf(parts);
  const storedBytes = parts.reduce((sum, { leaf }) => sum + (leaf.source ?? leaf).bytes, 0);
  const report: Watch['onProgress'] = ({ bytes }) =>
    onProgress?.({
      bytes: Math.floor((bytes / Math.max(storedBytes, 1)) * totalBytes),
      totalBytes,
    });
  await checkpoint.read([parts.map(({ leaf, to }) => [leaf.index, to, leaf])], {
    onlyTargets: true,
    freshTargets: true,
    totalBytes: storedBytes,
    signal,
    onProgress: onProgress && report,
  });
}

/** What the host cannot reach, or has to cast or copy by itself, goes through its memory. */
async function prepare({ leaf, to }: Part, from: TensorData, context: string): Promise<TensorData> {
  const spec = leaf.source ?? leaf;
  if (from instanceof ShardedTensor) {
    if (from.sharding.isAddressable && spec.dtype === leaf.dtype && Array.isArray(to)) return from;
    const onHost = allocateTensor(spec).data;
    await transfer([{ spec, from, to: onHost }]);
    return prepare({ leaf, to }, onHost, context);
  }
  if (spec.dtype === leaf.dtype) return from;
  const cast = allocateTensor(leaf).data;
  castView(spec.dtype, from, leaf, cast, context);
  return cast;
}

async function writeLeaves(
  flat: FlatTree,
  parts: readonly Part[],
  { signal, onProgress }: Watch,
  context: string,
  snapshot: Snapshot | undefined,
): Promise<void> {
  const totalBytes = bytesOf(parts);
  let done = 0;
  const contextOf = ({ leaf }: Part): string =>
    `${context} at ${flat.tree.pathOf(flat.tree.arrays[leaf.index])}`;

  /** A failed read names its own leaf, and a number out of range does not. */
  const failureAt = (part: Part, error: unknown): unknown =>
    error instanceof CheckpointError && error.code === 'LIMIT'
      ? within(contextOf(part), error)
      : callerError(contextOf(part), error);

  /** Most tensors are ready, and a promise for each would cost more than a small one's copy. */
  function sourceOf(
    part: Part,
    copy: SourceData | Promise<SourceData | undefined> | undefined,
  ): SourceData | Promise<SourceData> {
    if (copy instanceof Promise) return copy.then((arrived) => sourceOf(part, arrived));
    const { index, source } = part.leaf;
    const from = copy ?? flat.contents[index];
    if (Array.isArray(from) || (ArrayBuffer.isView(from) && !source)) return from;
    return prepare(part, from as TensorData, source ? contextOf(part) : context);
  }

  async function write(batch: readonly Part[], made?: readonly TensorData[]): Promise<void> {
    const begun = batch.map((part, i) =>
      sourceOf(part, made?.[i] ?? snapshot?.copyOf(part.leaf.index)),
    );
    const sources = begun.some((one) => one instanceof Promise) ? await Promise.all(begun) : begun;
    const moves = batch.flatMap(({ leaf, to }, i) => {
      const from = sources[i];
      if (ArrayBuffer.isView(from) && ArrayBuffer.isView(to)) {
        if (from !== to) copyBytes(from, to);
        return [];
      }
      return {
        spec: leaf,
        from: Array.isArray(from) ? from : shardsOf(from as TensorData, leaf),
        to: ArrayBuffer.isView(to) ? targetShardsOf(to, leaf) : to,
      };
    });
    done += bytesOf(batch);
    const report = (): void => onProgress?.({ bytes: done, totalBytes });
    await runOperation({ context, signal, onProgress: onProgress && report }, startMoves(moves)[1]);
  }

  async function copyStored(handle: Handle, group: readonly Part[]): Promise<void> {
    const storedIn = ({ tree }: Checkpoint): Part[] =>
      group.map(({ leaf, to }) => {
        const { row } = (flat.objects[leaf.index] as StoredTensor).origin;
        return { leaf: { ...leaf, index: tree.indices[row] }, to };
      });
    const report: Watch['onProgress'] = ({ bytes }) =>
      onProgress?.({ bytes: done + bytes, totalBytes });
    await handle.use((checkpoint) =>
      readInto(checkpoint, storedIn(checkpoint), { signal, onProgress: onProgress && report }),
    );
    done += bytesOf(group);
  }

  async function make(lazy: LazyTensor, group: readonly Part[]): Promise<void> {
    const [{ leaf, to }] = group;
    const read = async (): Promise<TensorData> => {
      const isDirect = lazy instanceof ComputedTensor && ArrayBuffer.isView(to);
      if (!isDirect || leaf.source) return (await lazy.read()).data;
      await lazy.readInto(to);
      return to;
    };
    const aborted = (): Error => abortedError(context, signal);
    const data = await unlessAborted(read, signal, aborted).catch((error) => {
      throw failureAt(group[0], error);
    });
    // Its function may use the same buffer for the next tensor.
    await write(
      group,
      group.map(() => data),
    );
  }

  async function computeSmall(group: readonly Part[]): Promise<void> {
    const tensorOf = ({ leaf }: Part) => flat.objects[leaf.index] as ComputedTensor;
    for (const batch of inBatches(group, BATCH_FOOTPRINT, (part) => tensorOf(part).footprint)) {
      const compute = await ComputedTensor.readOperands(batch.map(tensorOf), signal);
      const made = batch.map((part) => {
        try {
          return compute(tensorOf(part)).data;
        } catch (error) {
          throw failureAt(part, error);
        }
      });
      await write(batch, made);
    }
  }

  const groups = groupBy(parts, (part) => {
    const leaf = flat.objects[part.leaf.index];
    if (leaf instanceof StoredTensor) return leaf.origin.handle;
    if (leaf instanceof ComputedTensor && leaf.footprint <= SMALL_FOOTPRINT) return 'small';
    return leaf instanceof LazyTensor ? leaf : undefined;
  });
  for (const [origin, group] of groups) {
    if (origin instanceof LazyTensor) await make(origin, group);
    else if (origin === 'small') await computeSmall(group);
    else if (origin) await copyStored(origin, group);
    else for (const batch of inBatches(group)) await write(batch);
  }
}

/** The Fill for the leaves of a checkpoint. The bytes go through the engine's buffers alone. */
export const fillFromCheckpoint =
  (checkpoint: Checkpoint): Fill =>
  (parts, watch) =>
    readInto(checkpoint, parts, watch);

/** The Fill for the leaves of `flat` that `wanted` has kept: in memory, on devices, stored or lazy. */
export function fillFromTree(flat: FlatTree, wanted: Tree, snapshot?: Snapshot): Fill {
  for (const from of flat.contents) {
    if (
      from instanceof ShardedTensor &&
      from.memoryShards().length < from.sharding.mesh.devices.length
    ) {
      throw new CheckpointError(
        'UNSUPPORTED',
        'Cannot export a tensor that lies in several processes; save it, and convert the checkpoint',
      );
    }
  }
  const arrays = wanted.arrays.map((row) => wanted.indices[row]);
  const compared = compareReplicas(flat, arrays, 'Cannot export the tree')?.ended();
  return async (parts, watch, context) => {
    const aborted = (): Error => abortedError(context, watch.signal);
    if (compared) resultOf(await unlessAborted(() => compared, watch.signal, aborted));
    await writeLeaves(flat, parts, watch, context, snapshot);
  };
}
