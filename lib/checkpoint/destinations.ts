import type { NativeArray } from '../engine/binding.js';
import { canLend } from '../engine/engine.js';
import { checkFitsInMemory, DeviceTensor, residentBytes } from '../sharding/device-tensor.js';
import { CheckpointError, listProblems } from '../support/error.js';
import { byteSize } from '../tensor/shape.js';
import { type ArrayLeaf, allocateLeaf, toNativeArray } from '../tree/array-leaf.js';
import { type ArrayNode, type Node, walk } from '../tree/node.js';
import { formatPath } from '../tree/path.js';

/** Where the arrays of one restore go: into the caller's leaves, or new ones. */
export class Destinations {
  /** What the engine writes to, each with the index of its stored array. */
  readonly arrays: [number, NativeArray][] = [];
  readonly #root: Node;
  readonly #context: string;
  readonly #targets: ReadonlyMap<number, ArrayLeaf>;
  /** New leaves. Where there is a target too, the bytes take a detour through the new one. */
  readonly #allocated = new Map<number, ArrayLeaf>();

  constructor(root: Node, targets: ReadonlyMap<number, ArrayLeaf>, context: string) {
    this.#root = root;
    this.#targets = targets;
    this.#context = context;
    const overlapping = findOverlapping(targets);
    const toAllocate: ArrayNode[] = [];
    walk(root, (node, path) => {
      if (node.type !== 'array') return;
      const contents = targets.get(node.index)?.contents;
      if (contents instanceof DeviceTensor && overlapping.has(node.index)) {
        throw new CheckpointError(
          'INVALID_ARGUMENT',
          `${context}: the device tensor at ${formatPath(path)} shares memory with another target`,
        );
      }
      if (
        contents instanceof DeviceTensor ||
        (contents && canLend(contents) && !overlapping.has(node.index))
      ) {
        this.arrays.push([node.source ?? node.index, toNativeArray(contents)]);
      } else {
        toAllocate.push(node);
      }
    });
    checkFitsInMemory(
      toAllocate.reduce((sum, node) => sum + residentBytes(node, node.sharding), 0),
      context,
    );
    try {
      for (const node of toAllocate) {
        const leaf = allocateLeaf(node.kind, node, node.sharding);
        this.#allocated.set(node.index, leaf);
        this.arrays.push([node.source ?? node.index, toNativeArray(leaf.contents)]);
      }
    } catch (error) {
      this.discard();
      throw error;
    }
  }

  /** Frees the new device tensors that the caller is not going to get: by default, all. */
  discard(isLost: (node: ArrayNode) => boolean = () => true): void {
    walk(this.#root, (node) => {
      const contents = node.type === 'array' && this.#allocated.get(node.index)?.contents;
      if (contents instanceof DeviceTensor && isLost(node as ArrayNode)) contents.dispose();
    });
  }

  leafOf({ index }: ArrayNode): object | undefined {
    return (this.#targets.get(index) ?? this.#allocated.get(index))?.object;
  }

  /** Call when the engine is done. Ends the detours, and checks that each target holds its bytes. */
  finish(damaged: ReadonlyMap<number, unknown>): void {
    const isDamaged = (node: ArrayNode): boolean => damaged.has(node.source ?? node.index);
    if (damaged.size > 0) this.discard(isDamaged);
    if (this.#targets.size === 0) return;
    const detours: { target: Buffer[]; source: Buffer[]; path: string }[] = [];
    walk(this.#root, (node, path) => {
      const target =
        node.type === 'array' && !isDamaged(node) && this.#targets.get(node.index)?.contents;
      if (target instanceof DeviceTensor) target.nativeShards();
      if (!target || target instanceof DeviceTensor) return;
      if (byteLengthOf(target) !== byteSize(node)) {
        throw new CheckpointError(
          'INVALID_ARGUMENT',
          `${this.#context}: the buffer of ${formatPath(path)} was transferred or resized meanwhile`,
        );
      }
      const source = this.#allocated.get(node.index);
      if (source)
        detours.push({
          target: slicesOf(target),
          source: slicesOf(source.contents as ArrayBufferView),
          path: formatPath(path),
        });
    });
    for (const { target, source } of detours)
      for (const [i, slice] of source.entries()) target[i].set(slice);
    const problems = detours
      .filter(({ target, source }) => source.some((slice, i) => !slice.equals(target[i])))
      .map(({ path }) => ({
        path,
        message: 'shares memory with another target, but was saved with other values',
      }));
    if (problems.length > 0) {
      throw new CheckpointError(
        'MISMATCH',
        `${this.#context}: the template does not fit.${listProblems(problems)}`,
        { problems },
      );
    }
  }
}

/** A DataView throws where a typed array is merely empty. */
function byteLengthOf(view: ArrayBufferView): number {
  try {
    return view.byteLength;
  } catch {
    return 0;
  }
}

/** In slices, since a Buffer ends at 4 GiB in Node 20. */
function slicesOf({ buffer, byteOffset, byteLength }: ArrayBufferView): Buffer[] {
  const slice = 2 ** 30;
  return Array.from({ length: Math.ceil(byteLength / slice) }, (_, i) =>
    Buffer.from(buffer, byteOffset + i * slice, Math.min(slice, byteLength - i * slice)),
  );
}

/** Targets that share bytes, as tied weights do. Threads must not decode into those at once. */
function findOverlapping(targets: ReadonlyMap<number, ArrayLeaf>): Set<number> {
  const byBuffer = new Map<object, { index: number; start: number; end: number }[]>();
  const add = (buffer: object, index: number, start: number, size: number): void => {
    if (size === 0) return;
    const ranges = byBuffer.get(buffer) ?? [];
    ranges.push({ index, start, end: start + size });
    byBuffer.set(buffer, ranges);
  };
  for (const [index, { contents }] of targets) {
    if (contents instanceof DeviceTensor) add(contents, index, 0, 1);
    for (const view of contents instanceof DeviceTensor ? contents.existingViews() : [contents]) {
      add(view.buffer, index, view.byteOffset, view.byteLength);
    }
  }
  const overlapping = new Set<number>();
  for (const ranges of byBuffer.values()) {
    let furthest = ranges.sort((a, b) => a.start - b.start)[0];
    for (const range of ranges.slice(1)) {
      // Replicas of one tensor may be the same array.
      const isReplica = range.index === furthest.index && range.start === furthest.start;
      if (range.start < furthest.end && !isReplica)
        overlapping.add(range.index).add(furthest.index);
      if (range.end > furthest.end) furthest = range;
    }
  }
  return overlapping;
}
