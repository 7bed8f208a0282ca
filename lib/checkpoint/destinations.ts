import { byteLengthOf, copyBytes, sameBytes, type TypedArray } from '../base/dtype.js';
import { CheckpointError, callerError, problemsError } from '../base/error.js';
import { addToGroup, groupBy, memoize } from '../base/group.js';
import { canLend, engine } from '../engine/engine.js';
import { Forecast } from '../engine/forecast.js';
import { checkFitsInMemory } from '../engine/machine.js';
import { type Adapted, Loans } from '../tree/adapters.js';
import {
  type Allocator,
  allocateTensor,
  allocatorOf,
  contentsOf,
  type SharedMemory,
} from '../tree/leaves.js';
import { allocateOverlapping, overlappingGroups } from '../tree/overlaps.js';
import {
  deviceSupport,
  relayOf,
  reserveForRestore,
  residentBytes,
  ShardedTensor,
  type TensorData,
  targetShardsOf,
  toNativeArray,
} from '../tree/sharded.js';
import type { LeafType, Tree } from '../tree/table.js';
import type { Tensor } from '../tree/tensor.js';
import type { Target } from './open.js';
import { emptyShardOf, type RelayedTarget } from './relayed.js';
import { type Fit, isGrown } from './template.js';

/** The first batch ends at this many bytes or leaves, and each further one at twice as many. */
const FIRST_BATCH = { bytes: 16 * 2 ** 20, leaves: 512 };
const MOST_BATCH_LEAVES = 16_384;

type Bounce = readonly [row: number, buffer: Tensor];

/** The memory that a new leaf takes. On the host, the type's own count saves work for each leaf. */
const memoryOf = (type: LeafType): number =>
  type.sharding ? residentBytes(type, type.sharding) : type.bytes;

/** Destinations are where the arrays of one restore go: into the caller's leaves, or new ones. */
export class Destinations {
  /** The result's leaves, by row. A framework's tensor is known only at the end. */
  readonly objects: (object | undefined)[];
  /** The tensors that the engine cannot write to. */
  readonly relayed: RelayedTarget[] = [];
  /** Whether `objects` is complete once the last batch has been made. */
  readonly areKnownEarly: boolean = true;
  readonly #tree: Tree;
  readonly #context: string;
  /** The bytes of the caller's leaves and of new tensors on devices, by row. */
  readonly #contents: (TensorData | undefined)[];
  /** The buffers that bytes go to first if the engine cannot write where they belong, by row. */
  readonly #bounces = new Map<number, Tensor>();
  /** The targets on devices and the bounce buffers, which are all in the first batch. */
  readonly #prepared: Target[] = [];
  /** The rows of the other targets. Each is handed over, or made, while the engine reads those before. */
  readonly #onHost: number[] = [];
  /** The rows of new tensors that have to be disposed of, if the restore fails. */
  readonly #owned = new Set<number>();
  /** The rows of the caller's tensors that share memory, or are one tensor of a framework. */
  readonly #tied = new Set<number>();
  /** Whether the template has given the tensor, by row. */
  readonly #isGiven: Uint8Array;
  #isReading = false;
  #isEmptying = false;
  readonly #allocatorOf: (type: LeafType) => Allocator;
  readonly #forecast: Forecast;
  /** Tensors behind a relay are in no order of the engine, and must have no other work until the end. */
  #endReservation = (): void => {};

  /**
   * With `shared`, new leaves on the host are in shared memory. `filled` has the buffers that hold
   * their arrays already, by row.
   */
  constructor(
    { tree, objects, contents }: Fit,
    context: string,
    shared: SharedMemory,
    filled?: ReadonlyMap<number, ArrayBuffer>,
  ) {
    this.objects = objects;
    this.#tree = tree;
    this.#context = context;
    this.#contents = contents;
    this.#allocatorOf = memoize((type: LeafType) => allocatorOf(type, shared));
    for (const group of overlappingGroups(tree)) {
      if (group.some(([row]) => objects[row] !== undefined)) continue;
      for (const [row, leaf] of allocateOverlapping(tree, group, shared)) {
        objects[row] = leaf;
        contents[row] = contentsOf(this.#allocatorOf(tree.leafAt(row)).kind, leaf);
      }
    }
    const unsafe = this.#findUnsafeTargets();
    const others: number[] = [];
    const adapted = new Map<object | undefined, number>();
    this.#isGiven = new Uint8Array(tree.length);
    let newBytes = 0;
    for (const row of tree.arrays) {
      const type = tree.leafAt(row);
      const buffer = filled?.get(row);
      if (buffer) {
        objects[row] = this.#allocatorOf(type).over(buffer, 0);
        continue;
      }
      this.#checkIsIntact(row);
      if (objects[row]) this.#isGiven[row] = 1;
      if (type.adapter) this.areKnownEarly = false;
      if (type.adapter?.assign && objects[row]) {
        const twin = adapted.get(objects[row]);
        if (twin === undefined) adapted.set(objects[row], row);
        else this.#tied.add(twin).add(row);
      }
      if (contents[row] === undefined || unsafe.has(row)) newBytes += memoryOf(type);
      const isOnHost =
        contents[row] === undefined ? !type.sharding : ArrayBuffer.isView(contents[row]);
      (isOnHost && !type.adapter && !unsafe.has(row) ? this.#onHost : others).push(row);
    }
    this.#forecast = new Forecast(shared ? 0 : newBytes); // V8 does not count shared memory.
    checkFitsInMemory(newBytes, context);
    try {
      for (const row of others) this.#prepare(row, unsafe.has(row));
    } catch (error) {
      this.discard();
      throw error;
    }
    this.#endReservation = reserveForRestore(this.relayed.map(([, tensor]) => tensor));
  }

  /**
   * Copies the template's values into the bounce buffers of grown tensors, since a buffer replaces all
   * of its target. Gives a promise only if some have to come from a device.
   */
  seedGrown(): Promise<void> | undefined {
    const loans = new Loans(false);
    const copies: Promise<void>[] = [];
    for (const [row, { data: to }] of this.#bounces) {
      const spec = this.#tree.leafAt(row);
      if (!isGrown(spec)) continue;
      try {
        const adapted = { ...spec, object: this.objects[row] } as Adapted;
        const from = this.#contents[row] ?? contentsOf('Tensor', loans.borrow(adapted).tensor);
        if (ArrayBuffer.isView(from)) copyBytes(from, to);
        else copies.push(deviceSupport.get().transfer([{ spec, from, to }]));
      } catch (error) {
        const context = `${this.#context}: the template's values at ${this.#tree.pathOf(row)} cannot be read`;
        copies.push(Promise.reject(callerError(context, error)));
        break;
      }
      if (copies.length === 0) loans.end();
    }
    if (copies.length === 0) return undefined;
    return Promise.allSettled(copies).then(async () => {
      loans.end();
      await Promise.all(copies);
    });
  }

  /**
   * The bounce buffers of the caller's tensors that share memory. They are read first, for `checkTies`,
   * and `batches` has them again, so that one read has all of the restore's progress and damage.
   */
  tiedTargets(): Target[] {
    return [...this.#tied].map((row) =>
      this.#targetAt(row, (this.#bounces.get(row) as Tensor).data),
    );
  }

  /** Throws unless tensors that share memory were saved with the same values there. Leaves them as they are. */
  checkTies(damaged: ReadonlyMap<number, unknown>): void {
    const rows = [...this.#tied].filter((row) => !damaged.has(this.#tree.indices[row]));
    const bounced = rows.map((row): Bounce => [row, this.#bounces.get(row) as Tensor]);
    for (const row of rows) this.#checkIsIntact(row);
    const firstOf = new Map(
      bounced.toReversed().map(([row, { data }]) => [this.objects[row], data]),
    );
    const untied = bounced
      .filter(([row, { data }]) => !sameBytes(firstOf.get(this.objects[row]) as TypedArray, data))
      .flatMap(([row]) => (this.#isChangedInPlace(row) ? row : []));
    // Views can overlap in any way, so the copies are tried out and taken back.
    const copies = this.#copiesOf(bounced);
    const before = copies.map(({ to }) =>
      new Uint8Array(to.buffer, to.byteOffset, to.byteLength).slice(),
    );
    for (const { from, to } of copies) copyBytes(from, to);
    for (const { row, from, to } of copies) if (!sameBytes(from, to)) untied.push(row);
    for (const [i, { to }] of copies.entries()) copyBytes(before[i], to);
    const problems = [...new Set(untied)].map((row) => ({
      path: this.#tree.pathOf(row),
      message: 'shares memory with another target, but was saved with other values',
    }));
    if (problems.length === 0) return;
    throw problemsError('MISMATCH', `${this.#context}: the template does not fit.`, problems);
  }

  /**
   * Gives what the engine is to write to, and allocates the new leaves on the way. Making them takes
   * as long as reading them, and the engine reads the batches before meanwhile.
   */
  *batches(): Generator<Target[]> {
    const tree = this.#tree;
    this.#isReading = true;
    let batch = this.#prepared.splice(0);
    let [bytes, scale] = [0, 1];
    for (const row of this.#onHost) {
      const mostLeaves = Math.min(scale * FIRST_BATCH.leaves, MOST_BATCH_LEAVES);
      if (bytes >= scale * FIRST_BATCH.bytes || batch.length >= mostLeaves) {
        yield batch;
        [batch, bytes, scale] = [[], 0, 2 * scale];
      }
      const type = tree.leafAt(row);
      batch.push(this.#targetAt(row, this.#contents[row] ?? this.#allocate(row)));
      bytes += type.bytes;
    }
    this.#forecast.end();
    yield batch;
  }

  #allocate(row: number): TensorData {
    const type = this.#tree.leafAt(row);
    const { kind, allocate } = this.#allocatorOf(type);
    this.#forecast.beforeAllocating(type.bytes);
    this.objects[row] = allocate();
    return contentsOf(kind, this.objects[row]);
  }

  /** Frees the new tensors that the caller is not going to get: by default, all. */
  discard(isLost: (row: number) => boolean = () => true): void {
    this.#endReservation();
    this.#forecast.end();
    for (const row of this.#owned) {
      if (!isLost(row)) continue;
      this.#owned.delete(row);
      const object = this.objects[row] as object;
      if (object instanceof ShardedTensor) object.dispose();
      else this.#tree.leafAt(row).adapter?.dispose?.(object);
    }
  }

  /**
   * Call when the engine is done. Empties the bounce buffers, and checks that each target holds its bytes.
   * With `assign`, frameworks' tensors are changed in place where they can be.
   */
  async finish(damaged: ReadonlyMap<number, unknown>, assign: boolean): Promise<void> {
    const tree = this.#tree;
    const isDamaged = (row: number): boolean => damaged.size > 0 && damaged.has(tree.indices[row]);
    this.discard(isDamaged);
    for (const row of tree.arrays) if (!isDamaged(row)) this.#checkIsIntact(row);
    const bounced = [...this.#bounces].filter(([row]) => !isDamaged(row));
    this.#isEmptying = true;
    for (const { from, to } of this.#copiesOf(bounced)) copyBytes(from, to);
    await this.#adapt(bounced, assign);
  }

  /** The sentence that says which of the caller's tensors a failed restore has written to. */
  describeTouched(): string | undefined {
    const isTouched = (row: number): boolean =>
      this.#isGiven[row] === 1 && (this.#bounces.has(row) ? this.#isEmptying : this.#isReading);
    const rows = this.#tree.arrays.filter(isTouched);
    if (rows.length === 0) return 'The template was not touched.';
    const paths = rows.slice(0, 20).map((row) => this.#tree.pathOf(row));
    const others = rows.length > paths.length ? `, and ${rows.length - paths.length} more` : '';
    return `These tensors of the template may be partly overwritten: ${paths.join(', ')}${others}.`;
  }

  /** Call last, when nothing can fail any more. */
  countReferences(): void {
    for (const ref of this.#owned.size > 0 ? this.#tree.rowsOf('ref') : []) {
      const row = this.#tree.indices[ref];
      if (this.#owned.has(row))
        this.#tree.leafAt(row).adapter?.retain?.(this.objects[row] as object);
    }
  }

  /**
   * The rows of the caller's views that the engine must not write to: it cannot hold their memory, or
   * they have bytes in common, as tied weights do. Throws for a device tensor of the second kind.
   */
  #findUnsafeTargets(): Set<number> {
    const unsafe = new Set<number>();
    const views: ArrayBufferView[] = [];
    const rows: number[] = [];
    const onDevices: [row: number, ShardedTensor][] = [];
    for (const row of this.#tree.arrays) {
      const contents = this.#contents[row];
      if (contents === undefined) continue;
      if (ArrayBuffer.isView(contents)) {
        if (!canLend(contents)) unsafe.add(row);
        views.push(contents);
        rows.push(row);
        continue;
      }
      onDevices.push([row, contents]);
      for (const view of distinctViews(contents)) rows[views.push(view) - 1] = row;
    }
    const overlapping = views.length > 1 ? Array.from(engine().view.findOverlaps(views)) : [];
    for (const row of [...overlapping.map((nth) => rows[nth]), ...findSharedRanges(onDevices)]) {
      unsafe.add(row);
      this.#tied.add(row);
      if (ArrayBuffer.isView(this.#contents[row])) continue;
      throw new CheckpointError(
        'INVALID_ARGUMENT',
        `${this.#context}: the device tensor at ${this.#tree.pathOf(row)} shares memory with another target`,
      );
    }
    return unsafe;
  }

  /** A framework's tensor may be replaced instead. Its adapter tells when it is given the tensor's own values. */
  #isChangedInPlace(row: number): boolean {
    const { adapter, shape, dtype } = this.#tree.leafAt(row);
    const object = this.objects[row] as object;
    if (!adapter) return true;
    const loans = new Loans(false);
    try {
      const { tensor } = loans.borrow({ adapter, object, shape, dtype });
      return tensor instanceof ShardedTensor || adapter.assign?.(object, tensor) === true;
    } finally {
      loans.end();
    }
  }

  #copiesOf(bounced: readonly Bounce[]): { row: number; from: TypedArray; to: ArrayBufferView }[] {
    return bounced.flatMap(([row, { data: from }]) => {
      const to = this.#contents[row];
      return ArrayBuffer.isView(to) ? { row, from, to } : [];
    });
  }

  #checkIsIntact(row: number): void {
    const contents = this.#contents[row];
    if (contents === undefined) return;
    if (!ArrayBuffer.isView(contents)) contents.check('write');
    else if (byteLengthOf(contents) !== this.#tree.leafAt(row).bytes) {
      throw new CheckpointError(
        'INVALID_ARGUMENT',
        `${this.#context}: the buffer of ${this.#tree.pathOf(row)} was transferred or resized meanwhile`,
      );
    }
  }

  #prepare(row: number, isUnsafe: boolean): void {
    const type = this.#tree.leafAt(row);
    if (this.#contents[row] === undefined || isUnsafe)
      this.#forecast.beforeAllocating(memoryOf(type));
    if (this.#contents[row] === undefined && !type.adapter) {
      this.objects[row] = this.#contents[row] = this.#allocatorOf(type).allocate() as ShardedTensor;
      this.#owned.add(row);
    }
    let contents = this.#contents[row] as TensorData;
    if (relayOf(contents))
      return void this.relayed.push([this.#tree.indices[row], contents as ShardedTensor, type]);
    if (isUnsafe || type.adapter) {
      const bounce = allocateTensor(type);
      this.#bounces.set(row, bounce);
      contents = bounce.data;
    }
    this.#prepared.push(this.#targetAt(row, contents));
  }

  #targetAt(row: number, contents: TensorData): Target {
    const type = this.#tree.leafAt(row);
    // The engine fills only the part of a shard that lies within the stored array.
    let target = isGrown(type) ? targetShardsOf(contents, type) : toNativeArray(contents);
    // With no shards at all, the engine would read the array to check it.
    if (Array.isArray(target) && target.length === 0 && type.shape.length > 0)
      target = [emptyShardOf(type)];
    return [this.#tree.indices[row], target, type];
  }

  /** Gives the frameworks their values. */
  async #adapt(bounced: readonly Bounce[], assign: boolean): Promise<void> {
    const assigned = new Set<object>();
    for (const [row, values] of bounced) {
      const { adapter } = this.#tree.leafAt(row);
      if (!adapter) continue;
      const object = this.objects[row];
      try {
        if (object && (assigned.has(object) || (assign && adapter.assign?.(object, values)))) {
          assigned.add(object);
        } else {
          const created = object ? adapter.create(values, object) : adapter.createDefault?.(values);
          this.objects[row] = created instanceof Promise ? await created : created;
          this.#owned.add(row);
        }
      } catch (error) {
        throw callerError(
          `${this.#context}: the adapter ${adapter.name} failed at ${this.#tree.pathOf(row)}`,
          error,
        );
      }
    }
  }
}

/** The views of a tensor's shards. Replicas may be the same array, which then counts once. */
function distinctViews(tensor: ShardedTensor): ArrayBufferView[] {
  const byBuffer = groupBy(tensor.existingViews(), ({ buffer }) => buffer);
  return [...byBuffer.values()].flatMap((views) => [
    ...new Map(views.map((view) => [view.byteOffset, view])).values(),
  ]);
}

/** The rows of device tensors that come twice, or that overlap in memory which has no address here. */
function findSharedRanges(tensors: readonly [row: number, ShardedTensor][]): number[] {
  const byBuffer = new Map<object, { row: number; offset: number; size: number }[]>();
  for (const [row, tensor] of tensors) {
    addToGroup(byBuffer, tensor, { row, offset: 0, size: 1 });
    for (const { memory } of tensor.memoryShards()) {
      const { range } = memory;
      if (range?.size)
        addToGroup(byBuffer, range.buffer, { row, offset: range.offset, size: range.size });
    }
  }
  const shared = [...byBuffer.values()].filter(({ length }) => length > 1);
  return shared.flatMap((inBuffer) => {
    inBuffer.sort((a, b) => a.offset - b.offset);
    const clash = inBuffer.findIndex(({ row, offset, size }, i) => {
      const next = inBuffer[i + 1];
      const isReplica = next?.row === row && next.offset === offset;
      return next?.offset < offset + size && !isReplica;
    });
    return clash === -1 ? [] : inBuffer[clash].row;
  });
}
