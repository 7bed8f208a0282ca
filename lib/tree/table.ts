// The one form of a tree under save, restore, templates, rules and handles.

import type { TypedArrayName } from '../base/dtype.js';
import { CheckpointError, problemsError } from '../base/error.js';
import { limits } from '../base/options.js';
import { byteSize, type TensorSpec, type Unreadable } from '../base/shape.js';
import { printable } from '../base/text.js';
import type { Adapter } from './adapters.js';
import type { ShardingInfo, ShardLayout } from './sharded.js';

export type Primitive = string | number | bigint | boolean | null | undefined;

/** The value that stands for a missing element of a sparse array. */
export const hole: unique symbol = Symbol('hole');

/** A Value is a leaf that holds no tensor. */
export type Value = Primitive | Date | typeof hole;

/** An ArrayKind is the class of a leaf that holds a tensor. */
export type ArrayKind =
  TypedArrayName | 'Tensor' | 'Buffer' | 'ArrayBuffer' | 'SharedArrayBuffer' | 'DataView';

/** A LeafType is all that a tree knows of a tensor. Tensors that are alike have one in common. */
export interface LeafType extends TensorSpec {
  readonly tag: 'array';
  readonly kind: ArrayKind;
  readonly bytes: number;
  /** The type of the data that the tensor is made from, if that has another dtype or shape. */
  readonly source?: LeafType;
  /** Whether the cast from the source gives the ends of the range for numbers outside it. */
  readonly saturates?: boolean;
  /** The tensor's place in memory that it shares with others, all of which have the same `group`. */
  readonly overlap?: { readonly group: object; readonly offset: number };
  /** The devices that the tensor is on, or is to go to. */
  readonly sharding?: ShardLayout;
  /** The sharding that a checkpoint has recorded. */
  readonly savedSharding?: ShardingInfo;
  /** A save needs no snapshot of bytes that are `held` unchanged, or `spilled` to a file. */
  readonly residence?: 'held' | 'spilled';
  /** The adapter that makes the leaf in a restore. */
  readonly adapter?: Adapter;
  /** The reason why a file's leaf cannot be read. The shape and dtype then mean nothing. */
  readonly unreadable?: Unreadable;
  /** The implementation of JAX's PRNG keys, if the tensor is their data. */
  readonly keyImplementation?: string;
}

/** An IndexedLeaf is a tensor apart from its tree: its type, and its number among its source's arrays. */
export interface IndexedLeaf extends LeafType {
  readonly index: number;
}

export function leafType(fields: Omit<LeafType, 'tag' | 'bytes'>): LeafType {
  const { kind, shape, dtype, source, sharding, savedSharding, residence } = fields;
  const { adapter, unreadable, keyImplementation, saturates, overlap } = fields;
  return {
    tag: 'array',
    kind,
    // The tensors of a type share its shape.
    shape: Object.isFrozen(shape) ? shape : Object.freeze([...shape]),
    dtype,
    bytes: byteSize(fields),
    source,
    saturates,
    overlap,
    sharding,
    savedSharding,
    residence,
    adapter,
    unreadable,
    keyImplementation,
  };
}

export interface KeyedType {
  readonly tag: 'keyed';
  /** A `BareObject` has no prototype. */
  readonly kind: 'Object' | 'BareObject' | 'Map';
}

interface ListType {
  readonly tag: 'list';
  /** `MapEntries` is a Map with objects among its keys, as a list of pairs. */
  readonly kind: 'Array' | 'Set' | 'MapEntries';
}

export type ContainerType = KeyedType | ListType;

/** An instance of a registered class has one child: the state that the class saves. */
export interface ClassType {
  readonly tag: 'instance';
  readonly name: string;
  /** The instance that a restore's template has here, or one that a move leaves as it is. */
  readonly template?: object;
}

export const VALUE = { tag: 'value' } as const;

/** A ref is an object that the tree has already had under another path. */
export const REF = { tag: 'ref' } as const;

/** The mark of what a selection has left out. A template keeps what it has there. */
export const LEFT_OUT = { tag: 'omitted' } as const;

/** The mark of an array's element where renaming has put nothing. */
export const GAP = { tag: 'omitted' } as const;

export type RowType =
  LeafType | ContainerType | ClassType | typeof VALUE | typeof REF | typeof LEFT_OUT;

export const containerTypes = {
  Object: { tag: 'keyed', kind: 'Object' },
  BareObject: { tag: 'keyed', kind: 'BareObject' },
  Map: { tag: 'keyed', kind: 'Map' },
  Array: { tag: 'list', kind: 'Array' },
  Set: { tag: 'list', kind: 'Set' },
  MapEntries: { tag: 'list', kind: 'MapEntries' },
} as const satisfies Record<string, ContainerType>;

export const isContainer = (type: RowType): type is ContainerType =>
  type.tag === 'keyed' || type.tag === 'list';

export function tooManyNodes(subject = 'The tree'): CheckpointError {
  return new CheckpointError(
    'LIMIT',
    `${subject} has more than ${limits.nodes} leaves and containers`,
  );
}

interface Columns {
  readonly types: RowType[];
  readonly keys: Primitive[];
  readonly ends: Uint32Array;
  readonly indices: Uint32Array;
  readonly values: Value[];
}

/**
 * A Tree is a table with a row for each node, parents first. It holds no tensor's data. Rows are added
 * until it is whole, and from then on it is only read.
 */
export class Tree implements Columns {
  readonly types: RowType[];
  /** Each row's key in its container: a list's child has its index. */
  readonly keys: Primitive[];
  /** The row after each row's subtree. This column and the next may be longer than the tree. */
  ends: Uint32Array;
  /** The number of an array among its source's, that of a value, or the row that a ref means. */
  indices: Uint32Array;
  readonly values: Value[];
  #rowsByTag: Partial<Record<RowType['tag'], number[]>> | undefined;
  #parents: Uint32Array | undefined;

  constructor({
    types = [],
    keys = [],
    ends = new Uint32Array(16),
    indices = new Uint32Array(16),
    values = [],
  }: Partial<Columns> = {}) {
    this.types = types;
    this.keys = keys;
    this.ends = ends;
    this.indices = indices;
    this.values = values;
  }

  get length(): number {
    return this.types.length;
  }

  /** Adds a row. A container or an instance is then given its children, and closed. */
  add(type: RowType, key: Primitive, index = 0): number {
    const row = this.types.length;
    if (row === this.ends.length) this.#grow();
    this.types.push(type);
    this.keys.push(key);
    this.ends[row] = row + 1;
    this.indices[row] = index;
    return row;
  }

  addValue(key: Primitive, value: Value): number {
    return this.add(VALUE, key, this.values.push(value) - 1);
  }

  close(row: number): void {
    this.ends[row] = this.types.length;
  }

  /** Takes back the last subtree, and adds one row under its key. */
  replace(row: number, type: RowType, index = 0): void {
    const key = this.keys[row];
    this.types.length = this.keys.length = row;
    this.add(type, key, index);
  }

  /** The same tree with other types for its tensors. */
  mapLeaves(change: (type: LeafType, row: number) => LeafType): Tree {
    const types = this.types.slice();
    for (const row of this.arrays) types[row] = change(this.leafAt(row), row);
    return new Tree({ ...this, types });
  }

  rowsOf(tag: RowType['tag']): readonly number[] {
    this.#rowsByTag ??= {};
    let rows = this.#rowsByTag[tag];
    if (rows) return rows;
    rows = this.#rowsByTag[tag] = [];
    const { types } = this;
    for (let row = 0; row < types.length; row++) if (types[row].tag === tag) rows.push(row);
    return rows;
  }

  /** The rows of the tensors. A shared tensor has one, at its first path. */
  get arrays(): readonly number[] {
    return this.rowsOf('array');
  }

  /** The size of the tensors' data, before any cast or growth. */
  get sourceBytes(): number {
    let bytes = 0;
    for (const row of this.arrays) bytes += (this.leafAt(row).source ?? this.leafAt(row)).bytes;
    return bytes;
  }

  leafAt(row: number): LeafType {
    return this.types[row] as LeafType;
  }

  indexedLeafAt(row: number): IndexedLeaf {
    return { index: this.indices[row], ...this.leafAt(row) };
  }

  valueAt(row: number): Value {
    return this.values[this.indices[row]];
  }

  /** The row that a ref means. Any other row means itself. */
  resolve(row: number): number {
    return this.types[row] === REF ? this.indices[row] : row;
  }

  /** The row that is seen through refs and instances. */
  contentOf(row: number): number {
    const resolved = this.resolve(row);
    return this.types[resolved].tag === 'instance' ? this.contentOf(resolved + 1) : resolved;
  }

  childrenOf(row: number): number[] {
    const children: number[] = [];
    const { ends } = this;
    for (let child = row + 1; child < ends[row]; child = ends[child]) children.push(child);
    return children;
  }

  /** The keys on the way to a row. */
  keysOf(row: number): Primitive[] {
    this.#parents ??= this.#findParents();
    const keys: Primitive[] = [];
    for (let at = row; at > 0; at = this.#parents[at])
      if (this.types[this.#parents[at]].tag !== 'instance') keys.push(this.keys[at]);
    return keys.reverse();
  }

  pathOf(row: number): string {
    return formatPath(this.keysOf(row));
  }

  /**
   * Makes a function that tells whether a row's subtree has a row that passes the test, also behind
   * refs.
   */
  subtreesWith(test: (row: number) => boolean): (row: number) => boolean {
    const before = new Uint32Array(this.length + 1);
    const has = (row: number): boolean => before[this.ends[row]] > before[row];
    for (let row = 0; row < this.length; row++) {
      const passes = this.types[row] === REF ? has(this.indices[row]) : test(row);
      before[row + 1] = before[row] + Number(passes);
    }
    return has;
  }

  /** Visits each row but the refs, once for each of its paths. `keys` is reused. */
  forEachPath(visit: (row: number, keys: readonly Primitive[]) => void): void {
    const count = pathCounter();
    const keys: Primitive[] = [];
    const descend = (given: number): void => {
      count();
      const row = this.resolve(given);
      visit(row, keys);
      if (this.types[row].tag === 'instance') descend(row + 1);
      else
        for (let child = row + 1; child < this.ends[row]; child = this.ends[child]) {
          keys.push(this.keys[child]);
          descend(child);
          keys.pop();
        }
    };
    descend(0);
  }

  #grow(): void {
    const { ends, indices } = this;
    if (ends.length >= limits.nodes) throw tooManyNodes();
    const capacity = Math.min(4 * ends.length, limits.nodes);
    this.ends = new Uint32Array(capacity);
    this.indices = new Uint32Array(capacity);
    this.ends.set(ends);
    this.indices.set(indices);
  }

  #findParents(): Uint32Array {
    const parents = new Uint32Array(this.length);
    for (let row = 0; row < this.length; row++)
      for (let child = row + 1; child < this.ends[row]; child = this.ends[child])
        parents[child] = row;
    return parents;
  }
}

/** A TreeCopier adds parts of one tree to another. What is shared and copied whole stays shared. */
export class TreeCopier {
  readonly from: Tree;
  readonly to = new Tree();
  /** The row of the first whole copy of each row, if the tree shares any. */
  readonly #copies: Map<number, number> | undefined;

  constructor(from: Tree) {
    this.from = from;
    this.#copies = from.types.includes(REF) ? new Map() : undefined;
  }

  copy(given: number, key: Primitive): number {
    const { from, to } = this;
    const row = from.resolve(given);
    if (from.types[row] === VALUE) return to.addValue(key, from.valueAt(row));
    const first = this.#copies?.get(row);
    if (first !== undefined) return to.add(REF, key, first);
    const copy = to.add(from.types[row], key, from.indices[row]);
    for (let child = row + 1; child < from.ends[row]; child = from.ends[child])
      this.copy(child, from.keys[child]);
    to.close(copy);
    this.noteWhole(row, copy);
    return copy;
  }

  /** Notes that the last subtree has turned out to be a whole copy of a row. */
  noteWhole(row: number, copy: number): void {
    if (this.#copies === undefined) return;
    const first = this.#copies.get(row);
    if (first !== undefined) this.to.replace(copy, REF, first);
    else if (this.from.types[row].tag !== 'omitted') this.#copies.set(row, copy);
  }
}

/** The subtree at a row, as a tree of its own. */
export function subtreeAt(tree: Tree, row: number): Tree {
  const copier = new TreeCopier(tree);
  copier.copy(row, undefined);
  return copier.to;
}

/** Counts the rows of a walk that follows refs, where a small tree can have very many paths. */
export function pathCounter(): () => void {
  let count = 0;
  return () => {
    if (++count > limits.nodes) throw tooManyNodes();
  };
}

function formatKey(key: Primitive, depth: number): string {
  if (typeof key !== 'string') return `[${key}${typeof key === 'bigint' ? 'n' : ''}]`;
  if (/^[A-Za-z_$][\w$]*$/.test(key)) return depth === 0 ? key : `.${key}`;
  return /^[\w.]*$/.test(key) ? `["${key}"]` : `[${printable(JSON.stringify(key))}]`;
}

/** A place in a tree as JavaScript would spell it, such as `params.layers[3]["a.b"]`. */
export function formatPath(keys: readonly Primitive[]): string {
  if (keys.length === 0) return '(root)';
  return keys.length === 1 ? formatKey(keys[0], 0) : keys.map(formatKey).join('');
}

/** The key under which a tree has what its file holds and no path leads to. */
export const LEFTOVERS = '__unreferenced__';

/** The path to leave out so as to be rid of a leaf that cannot be read. Leftovers all go together. */
export const pathToLeaveOut = (path: string): string =>
  path.replace(new RegExp(`(?<=(^|\\.)${LEFTOVERS})[.[].*`, 's'), '');

/** Throws `UNSUPPORTED` if a tree has leaves that are listed but cannot be read, and names them all. */
export function checkReadable(tree: Tree, context: string, rows = tree.arrays): void {
  const problems = rows
    .filter((row) => tree.leafAt(row).unreadable)
    .map((row) => ({ path: tree.pathOf(row), message: `${tree.leafAt(row).unreadable?.reason}` }));
  if (problems.length === 0) return;
  const advice =
    rows === tree.arrays && tree.length > 1
      ? [
          `To read the others, leave these out, as with select: '!${pathToLeaveOut(problems[0].path)}'.`,
        ]
      : [];
  throw problemsError(
    'UNSUPPORTED',
    `${context}: it has leaves that cannot be read.`,
    problems,
    ...advice,
  );
}
