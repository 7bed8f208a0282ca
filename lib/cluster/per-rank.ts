import { warn } from '../base/diagnostics.js';
import { copyBytes, isDType } from '../base/dtype.js';
import { CheckpointError } from '../base/error.js';
import { byteSize, checkShape } from '../base/shape.js';
import { describe } from '../base/text.js';
import { lackedParts } from '../checkpoint/template.js';
import { tensorFromShards } from '../devices/assemble.js';
import type { Sharding } from '../devices/mesh.js';
import { callEngine } from '../engine/engine.js';
import { encodeTreeFile, toTrees } from '../format/tree-file.js';
import { adapt, Loans, registerAdapter } from '../tree/adapters.js';
import { codecNamed, setCodec } from '../tree/classes.js';
import { flatten, unflatten } from '../tree/flatten.js';
import { allocatorOf, contentsOf, isObject, kindOf } from '../tree/leaves.js';
import { Tensor } from '../tree/tensor.js';

const HEADER_BYTES = 8;

/** Encodes a small tree as one row of bytes. docs/format.md specifies it. */
function encodeRow(rank: number, tree: unknown, maxBytes: number): Uint8Array {
  const loans = new Loans(false);
  try {
    const { tree: table, contents } = flatten(tree, 'within it', { sharing: true, loans });
    const offsets: number[] = [];
    let dataBytes = 0;
    const names = table.arrays.map((row) => {
      const { dtype, shape, bytes, sharding } = table.leafAt(row);
      if (sharding)
        throw new Error('perRank() takes no tensors on devices; shard those over cluster.devices');
      offsets.push(dataBytes);
      dataBytes += bytes;
      return `${dtype}:${shape}:${offsets.at(-1)}`;
    });
    const text = encodeTreeFile(table, names);
    const start = HEADER_BYTES + text.length;
    if (start + dataBytes > maxBytes) {
      throw new CheckpointError(
        'LIMIT',
        `A perRank() value takes ${start + dataBytes} bytes, and has room for ${maxBytes}; pass a larger maxBytes in every process`,
      );
    }
    const row = Buffer.alloc(maxBytes);
    row.writeUInt32LE(rank, 0);
    row.writeUInt32LE(text.length, 4);
    row.set(text, HEADER_BYTES);
    contents.forEach((view, i) => {
      const { byteLength } = view as ArrayBufferView;
      copyBytes(view as ArrayBufferView, row.subarray(start + offsets[i]).subarray(0, byteLength));
    });
    return row;
  } finally {
    loans.end();
  }
}

const cutShort = (): CheckpointError =>
  new CheckpointError('CORRUPT', 'A perRank() value is cut short');

function rankOfRow(row: Buffer): number {
  if (row.length < HEADER_BYTES) throw cutShort();
  return row.readUInt32LE(0);
}

/** Reads a row that may be hostile. */
function decodeRow(row: Buffer): [rank: number, tree: unknown] {
  const rank = rankOfRow(row);
  const start = HEADER_BYTES + row.readUInt32LE(4);
  if (start > row.length) throw cutShort();
  const views: Buffer[] = [];
  let end = start;
  const file = callEngine('', (addon) => addon.tree.decodeFile(row.subarray(HEADER_BYTES, start)));
  const specs = file.names.map((name) => {
    const [dtype, lengths = '', offset] = name.split(':');
    const shape = lengths === '' ? [] : lengths.split(',').map(Number);
    checkShape('A shape in a perRank() value', shape);
    if (!isDType(dtype) || start + Number(offset) !== end)
      throw new CheckpointError('CORRUPT', `A perRank() value has no array ${describe(name)}`);
    const size = byteSize({ shape, dtype });
    end += size;
    if (end > row.length) throw cutShort();
    views.push(row.subarray(end - size, end));
    return { shape, dtype };
  });
  const { tree } = toTrees(file, (nth) => specs[nth]);
  const value = unflatten(tree, {
    array(at) {
      const { kind, allocate } = allocatorOf(tree.leafAt(at));
      const leaf = allocate();
      copyBytes(views[tree.indices[at]], contentsOf(kind, leaf) as ArrayBufferView);
      return leaf;
    },
    instance({ name }, state) {
      const codec = codecNamed(name);
      if (codec && !codec.opaque) return codec.restore(state);
      throw new CheckpointError(
        'UNSUPPORTED',
        `A perRank() value holds an instance of ${JSON.stringify(name)}; call registerClass() for it first`,
      );
    },
  });
  return [rank, value];
}

/** A process's place in its cluster. */
interface Seat {
  readonly rank: number;
  readonly rows: Sharding;
  readonly maxBytes: number;
}

/**
 * A PerRank is a leaf of which each process of a cluster has its own value. Make one with
 * {@link Cluster.perRank}.
 */
export class PerRank<T = unknown> {
  /**
   * This process's value. A restore gives it only if the template has a `cluster.perRank()` there.
   */
  value: T;
  /** The value that each rank saved, after a restore. */
  readonly saved: ReadonlyMap<number, T>;
  readonly #origin: Seat | Tensor;

  /** @internal Outside a cluster, it keeps the rows that it was restored from. */
  constructor(value: T, origin: Seat | Tensor, saved: ReadonlyMap<number, T> = new Map()) {
    this.value = value;
    this.saved = saved;
    this.#origin = origin;
  }

  /** @internal The cluster's ranks that saved no row. Every process finds the same ones. */
  [lackedParts](rows: Tensor): string[] {
    if (this.#origin instanceof Tensor) return [];
    const saved = new Set(splitRows(rows).map(rankOfRow));
    return ranksOf(this.#origin)
      .filter((rank) => !saved.has(rank))
      .map((rank) => `rank ${rank}`);
  }

  static {
    setCodec(PerRank.prototype, {
      name: 'tensorkeep.PerRank',
      opaque: true,
      save(instance) {
        const { value } = instance as PerRank;
        const origin = (instance as PerRank).#origin;
        if (origin instanceof Tensor && value !== undefined)
          throw new Error(
            'its value has been set, but it belongs to no cluster; make a new one with cluster.perRank()',
          );
        return origin instanceof Tensor
          ? origin
          : new OwnRow(encodeRow(origin.rank, value, origin.maxBytes), origin.rows);
      },
      restore(rows, template) {
        const saved = new Map(splitRows(rows).map(decodeRow));
        const seat = template && (template as PerRank).#origin;
        if (!seat || seat instanceof Tensor) return new PerRank(undefined, rows as Tensor, saved);
        warnOfAbsentRanks(saved, seat);
        const like = (template as PerRank).value;
        // A rank without a row gets this far only with the option partial.
        return new PerRank(
          saved.has(seat.rank) ? toFrameworks(saved.get(seat.rank), like) : like,
          seat,
          saved,
        );
      },
    });
  }
}

/** Through an adapter, the tensor over it lives just as long as the save needs it. */
class OwnRow {
  readonly bytes: Uint8Array;
  readonly rows: Sharding;

  constructor(bytes: Uint8Array, rows: Sharding) {
    this.bytes = bytes;
    this.rows = rows;
  }

  get shape(): number[] {
    return [this.rows.mesh.devices.length, this.bytes.length];
  }
}

registerAdapter<OwnRow>({
  name: 'tensorkeep.PerRank',
  owns: (value) => value instanceof OwnRow,
  specOf: ({ shape }) => ({ shape, dtype: 'uint8' }),
  lend({ bytes, shape, rows }) {
    const data = tensorFromShards([bytes], { shape, sharding: rows });
    return { data, release: () => data.dispose() };
  },
  create: (_values, like) => like,
});

const ranksOf = ({ rows }: Seat): number[] => rows.mesh.devices.map(({ rank }) => rank as number);

function splitRows(rows: unknown): Buffer[] {
  if (
    !(rows instanceof Tensor) ||
    rows.dtype !== 'uint8' ||
    rows.shape.length !== 2 ||
    rows.shape[1] === 0
  )
    throw new CheckpointError('CORRUPT', 'A perRank() value is not stored as rows of bytes');
  const [count, width] = rows.shape;
  const { buffer, byteOffset } = rows.data;
  return Array.from({ length: count }, (_, i) =>
    Buffer.from(buffer, byteOffset + i * width, width),
  );
}

/** The tree with a framework's tensors, such as random keys, wherever `like` has some. */
function toFrameworks(tree: unknown, like: unknown): unknown {
  if (!isObject(like)) return tree;
  if (tree instanceof Tensor) {
    const created = adapt(like)?.adapter.create(tree, like) ?? tree;
    if (created instanceof Promise) throw new Error('perRank() cannot wait for an adapter');
    return created;
  }
  const convert = (item: unknown, key: PropertyKey): unknown =>
    toFrameworks(item, Reflect.get(like, key));
  if (Array.isArray(tree)) return tree.map(convert);
  return kindOf(tree) === 'Object'
    ? Object.fromEntries(
        Object.entries(tree as object).map(([key, item]) => [key, convert(item, key)]),
      )
    : tree;
}

function warnOfAbsentRanks(saved: ReadonlyMap<number, unknown>, seat: Seat): void {
  const absent = saved.size - ranksOf(seat).filter((rank) => saved.has(rank)).length;
  if (absent === 0) return;
  warn(
    'TENSORKEEP_OTHER_RANKS',
    `A perRank() value was saved by ${saved.size} ranks, and this cluster lacks ${absent} of them. ` +
      'Their values are only in .saved, which the next save does not keep.',
  );
}
