import { canLend } from '../engine/engine.js';
import { machineLimits } from '../engine/machine.js';
import { CheckpointError, listProblems } from '../support/error.js';
import { formatBytes } from '../support/text.js';
import { byteSize } from '../tensor/shape.js';
import { type ArrayLeaf, allocateLeaf } from '../tree/array-leaf.js';
import { type ArrayNode, type Node, walk } from '../tree/node.js';
import { formatPath } from '../tree/path.js';

/** Where the arrays of one restore go: into the caller's leaves, or new ones. */
export class Destinations {
  /** What the engine writes to, by the index of each array node. */
  readonly views = new Map<number, ArrayBufferView>();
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
    walk(root, (node) => {
      if (node.type !== 'array') return;
      const view = targets.get(node.index)?.view;
      if (view && canLend(view) && !overlapping.has(node.index)) this.views.set(node.index, view);
      else toAllocate.push(node);
    });

    const bytes = toAllocate.reduce((sum, node) => sum + byteSize(node), 0);
    const { memory } = machineLimits();
    if (bytes > memory) {
      throw new CheckpointError(
        'LIMIT',
        `${context}: its tensors need ${formatBytes(bytes)}, and this process can have ${formatBytes(memory)}`,
      );
    }
    for (const node of toAllocate) {
      const leaf = allocateLeaf(node.kind, node);
      this.#allocated.set(node.index, leaf);
      this.views.set(node.index, leaf.view);
    }
  }

  leafOf({ index }: ArrayNode): object | undefined {
    return (this.#targets.get(index) ?? this.#allocated.get(index))?.object;
  }

  /** Call when the engine is done. Ends the detours, and checks that each target holds its bytes. */
  finish(isDamaged: (index: number) => boolean): void {
    if (this.#targets.size === 0) return;
    const detours: { target: Buffer[]; source: Buffer[]; path: string }[] = [];
    walk(this.#root, (node, path) => {
      const target =
        node.type === 'array' && !isDamaged(node.index) && this.#targets.get(node.index);
      if (!target) return;
      if (byteLengthOf(target.view) !== byteSize(node)) {
        throw new CheckpointError(
          'INVALID_ARGUMENT',
          `${this.#context}: the buffer of ${formatPath(path)} was transferred or resized meanwhile`,
        );
      }
      const source = this.#allocated.get(node.index);
      if (source)
        detours.push({
          target: slicesOf(target.view),
          source: slicesOf(source.view),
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
  const byBuffer = new Map<ArrayBufferLike, { index: number; start: number; end: number }[]>();
  for (const [index, { view }] of targets) {
    if (view.byteLength === 0) continue;
    const ranges = byBuffer.get(view.buffer) ?? [];
    ranges.push({ index, start: view.byteOffset, end: view.byteOffset + view.byteLength });
    byBuffer.set(view.buffer, ranges);
  }
  const overlapping = new Set<number>();
  for (const ranges of byBuffer.values()) {
    let furthest = ranges.sort((a, b) => a.start - b.start)[0];
    for (const range of ranges.slice(1)) {
      if (range.start < furthest.end) overlapping.add(range.index).add(furthest.index);
      if (range.end > furthest.end) furthest = range;
    }
  }
  return overlapping;
}
