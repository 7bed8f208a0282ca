import type { TypedArrayName } from '../base/dtype.js';
import { sameShape, type TensorSpec, type Unreadable } from '../base/shape.js';
import { printable } from '../base/text.js';
import type { Sharding, ShardingInfo } from '../device/sharding.js';
import type { Adapted } from './adapters.js';

export type Primitive = string | number | bigint | boolean | null | undefined;

/** Stands for a missing element of a sparse array. */
export const hole: unique symbol = Symbol('hole');

/** A leaf that holds no tensor. */
export type Value = Primitive | Date | typeof hole;

/** The class of a leaf that holds a tensor. */
export type ArrayKind =
  TypedArrayName | 'Tensor' | 'Buffer' | 'ArrayBuffer' | 'SharedArrayBuffer' | 'DataView';

export interface ArrayNode extends TensorSpec {
  readonly type: 'array';
  readonly kind: ArrayKind;
  /** Where a Tensor is, or is to go, if on devices. */
  readonly sharding?: Sharding;
  /** In a tree from a checkpoint, where it was. */
  readonly savedSharding?: ShardingInfo;
  /** In a save: its bytes cannot change, so they are encoded where they are and not copied first. */
  readonly held?: boolean;
  /** In a save: its sharding says only where its bytes are, and is not recorded. */
  readonly isStandIn?: boolean;
  /** In a restore, the adapter that makes the leaf, and the template's tensor if there is one. */
  readonly adapted?: Pick<Adapted, 'adapter'> & Partial<Adapted>;
  /** In a restore that makes several copies of one stored array, the index of that. */
  readonly source?: number;
  /** In a tree from a file, set if the leaf cannot be read. The shape and dtype then mean nothing. */
  readonly unreadable?: Unreadable;
  /** In a tree from a checkpoint: it is the data of JAX's PRNG keys of this implementation. */
  readonly keyImplementation?: string;
  /** Its place in the tree's list of arrays. */
  readonly index: number;
}

export interface ValueNode {
  readonly type: 'value';
  /** Its place in the tree's list of values. */
  readonly index: number;
}

export interface KeyedNode {
  readonly type: 'keyed';
  /** A `BareObject` has no prototype. */
  readonly kind: 'Object' | 'BareObject' | 'Map';
  readonly keys: readonly Primitive[];
  readonly children: readonly Node[];
}

export interface ListNode {
  readonly type: 'list';
  /** `MapEntries` is a Map with objects among its keys, as a list of pairs. */
  readonly kind: 'Array' | 'Set' | 'MapEntries';
  readonly children: readonly Node[];
}

/** An instance of a registered class. */
export interface InstanceNode {
  readonly type: 'instance';
  readonly name: string;
  readonly child: Node;
  /** In a restore, the instance that the template has here. In a move, one that stays as it is. */
  readonly template?: object;
}

/** An object that the tree has already had under another path. */
export interface RefNode {
  readonly type: 'ref';
  readonly target: Node;
  /** How many nodes come before the target, parents first. */
  readonly ordinal: number;
}

/** The structure of a tree. It holds no data, so it can be kept and compared cheaply. */
export type Node = ArrayNode | ValueNode | KeyedNode | ListNode | InstanceNode | RefNode;

/** A structure with its values. */
export interface Tree {
  readonly root: Node;
  readonly values: readonly Value[];
}

export function sameStructure(a: Node, b: Node): boolean {
  if (a === b) return true;
  switch (a.type) {
    case 'array':
      return (
        b.type === 'array' &&
        a.kind === b.kind &&
        a.dtype === b.dtype &&
        a.held === b.held &&
        sameShape(a.shape, b.shape) &&
        a.sharding?.key === b.sharding?.key
      );
    case 'value':
      return b.type === 'value';
    case 'ref':
      return b.type === 'ref' && a.ordinal === b.ordinal;
    case 'instance':
      return b.type === 'instance' && a.name === b.name && sameStructure(a.child, b.child);
    case 'list':
      return b.type === 'list' && sameChildren(a, b);
    case 'keyed':
      return (
        b.type === 'keyed' &&
        sameChildren(a, b) &&
        a.keys.every((key, i) => Object.is(key, b.keys[i]))
      );
  }
}

function sameChildren(a: KeyedNode | ListNode, b: KeyedNode | ListNode): boolean {
  return (
    a.kind === b.kind &&
    a.children.length === b.children.length &&
    a.children.every((child, i) => sameStructure(child, b.children[i]))
  );
}

/** Does not follow refs. */
export function someNode(node: Node, test: (node: Node) => boolean): boolean {
  if (test(node)) return true;
  if (node.type === 'instance') return someNode(node.child, test);
  return 'children' in node && node.children.some((child) => someNode(child, test));
}

/** The nodes of a tree that are of three types, each in the order of `walk`. */
export interface NodesByType {
  readonly arrays: readonly ArrayNode[];
  readonly instances: readonly InstanceNode[];
  readonly refs: readonly RefNode[];
}

const listings = new WeakMap<Node, NodesByType>();

/** Walks each tree only once, which counts when it has a million leaves. */
export function nodesOf(root: Node): NodesByType {
  const known = listings.get(root);
  if (known) return known;
  const nodes = {
    arrays: [] as ArrayNode[],
    instances: [] as InstanceNode[],
    refs: [] as RefNode[],
  };
  const visit = (node: Node): void => {
    if (node.type === 'array') nodes.arrays.push(node);
    else if (node.type === 'ref') nodes.refs.push(node);
    else if (node.type === 'instance') {
      nodes.instances.push(node);
      visit(node.child);
    } else if (node.type !== 'value') node.children.forEach(visit);
  };
  visit(root);
  listings.set(root, nodes);
  return nodes;
}

/** Visits every node once, parents first. `path` is reused, so it is valid only during the visit. */
export function walk(root: Node, visit: (node: Node, path: readonly Primitive[]) => void): void {
  const path: Primitive[] = [];
  const descend = (node: Node): void => {
    visit(node, path);
    if (node.type === 'instance') descend(node.child);
    if (node.type !== 'keyed' && node.type !== 'list') return;
    for (let i = 0; i < node.children.length; i++) {
      path.push(node.type === 'keyed' ? node.keys[i] : i);
      descend(node.children[i]);
      path.pop();
    }
  };
  descend(root);
}

/** Stands where a selection has left something out. A template keeps what it has there. */
export const leftOut: ValueNode = { type: 'value', index: -1 };

/** Stands in an array where renaming has put nothing. */
export const gap: ValueNode = { type: 'value', index: -2 };

export const isOmitted = (node: Node): boolean => node === leftOut || node === gap;

/** A place in a tree as JavaScript would spell it, such as `params.layers[3]["a.b"]`. */
export function formatPath(path: readonly Primitive[]): string {
  if (path.length === 0) return '(root)';
  return path
    .map((key, depth) => {
      if (typeof key !== 'string') return `[${key}${typeof key === 'bigint' ? 'n' : ''}]`;
      if (!/^[A-Za-z_$][\w$]*$/.test(key)) return `[${printable(JSON.stringify(key))}]`;
      return depth === 0 ? key : `.${key}`;
    })
    .join('');
}
