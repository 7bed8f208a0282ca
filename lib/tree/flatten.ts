import { CheckpointError, callerError } from '../base/error.js';
import { limits } from '../base/limits.js';
import { describe } from '../base/text.js';
import type { TensorData } from '../device/device-tensor.js';
import { type Adapted, adapt, adviceOnForeign } from './adapters.js';
import { type ArrayLeaf, isArrayKind, toArrayLeaf } from './array-leaf.js';
import { codecOf } from './classes.js';
import { isPrimitive, openContainer, tooManyNodes } from './container.js';
import { builtInKindOf } from './kinds.js';
import type { Loans } from './loans.js';
import {
  type ArrayNode,
  formatPath,
  hole,
  type Node,
  type Primitive,
  type RefNode,
  type Tree,
  type Value,
} from './node.js';
import { ArrayStandIn, InstanceStandIn } from './stand-ins.js';

export interface FlatTree extends Tree {
  /** The leaf of each array node, and its bytes: the caller's own, not copies. */
  readonly objects: readonly object[];
  readonly contents: readonly TensorData[];
}

/**
 * Splits a tree into its structure, its values and its arrays. `context` begins an error. With
 * `sharing`, an object that is met again becomes a ref; without, it is taken apart again.
 * Frameworks' tensors are borrowed into `loans`; without that, their contents are empty.
 */
export function flatten(tree: unknown, context: string, sharing = false, loans?: Loans): FlatTree {
  const flattener = new Flattener(sharing, loans);
  try {
    const { values, objects, contents } = flattener;
    return { root: flattener.visit(tree), values, objects, contents };
  } catch (error) {
    throw callerError(`${context} at ${formatPath(flattener.path)}`, error);
  }
}

class Flattener {
  readonly values: Value[] = [];
  readonly objects: object[] = [];
  readonly contents: TensorData[] = [];
  /** Left as it is when something throws, so that it names the place. */
  readonly path: Primitive[] = [];
  readonly #ancestors: object[] = [];
  readonly #seen: Map<object, RefNode> | undefined;
  readonly #loans: Loans | undefined;
  #nodes = 0;

  constructor(sharing: boolean, loans: Loans | undefined) {
    this.#loans = loans;
    this.#seen = sharing ? new Map() : undefined;
  }

  visit(item: unknown): Node {
    if (++this.#nodes > limits.nodes) throw tooManyNodes();
    if (typeof item !== 'object' || item === null) {
      if (!isPrimitive(item) && item !== hole)
        throw new Error(`it is a ${typeof item}; leave it out`);
      return this.#value(item);
    }
    const ref = this.#seen?.get(item);
    if (ref) return ref;
    const ordinal = this.#nodes - 1;
    const target = this.#object(item);
    if (target.type !== 'value') this.#seen?.set(item, { type: 'ref', target, ordinal });
    return target;
  }

  #object(item: object): Node {
    const kind = builtInKindOf(Object.getPrototypeOf(item));
    if (isArrayKind(kind)) return this.#array(item, toArrayLeaf(kind, item));
    if (item instanceof ArrayStandIn) {
      const node = this.#array(item, { ...toArrayLeaf('Tensor', item.tensor), kind: item.kind });
      return { ...node, isStandIn: true };
    }
    if (item instanceof InstanceStandIn)
      return { type: 'instance', name: item.name, child: this.visit(item.state) };
    const adapted = kind === undefined && codecOf(item) === undefined ? adapt(item) : undefined;
    if (adapted) return this.#adapted(adapted);
    if (kind === 'Date') return this.#value(new Date((item as Date).getTime()));

    if (this.#ancestors.includes(item))
      throw new Error('it contains itself, and a cycle cannot be saved');
    if (this.#ancestors.push(item) > limits.depth) {
      const start = formatPath(this.path.slice(0, 8));
      throw new CheckpointError(
        'LIMIT',
        `The tree is more than ${limits.depth} levels deep, under ${start}`,
      );
    }
    const container = openContainer(kind, item);
    let node: Node;
    if (container === undefined) {
      node = this.#instance(item);
    } else if (container.keys === undefined) {
      node = { type: 'list', kind: container.kind, children: this.#children(container.items) };
    } else {
      const { keys, items } = container;
      node = { type: 'keyed', kind: container.kind, keys, children: this.#children(items, keys) };
    }
    this.#ancestors.pop();
    return node;
  }

  #array(
    item: object,
    { kind, contents, shape, dtype, sharding }: ArrayLeaf,
    held = false,
  ): ArrayNode {
    this.objects.push(item);
    const index = this.contents.push(contents) - 1;
    return { type: 'array', kind, shape, dtype, sharding, held, index };
  }

  #adapted(adapted: Adapted): Node {
    const leaf = this.#loans?.borrow(adapted);
    if (leaf) return this.#array(adapted.object, leaf, leaf.held);
    return this.#array(adapted.object, { ...adapted, kind: 'Tensor', contents: new Uint8Array(0) });
  }

  #value(value: Value): Node {
    return { type: 'value', index: this.values.push(value) - 1 };
  }

  #children(items: readonly unknown[], keys?: readonly Primitive[]): Node[] {
    const depth = this.path.push(0) - 1;
    const children = items.map((item, i) => {
      this.path[depth] = keys ? keys[i] : i;
      return this.visit(item);
    });
    this.path.pop();
    return children;
  }

  #instance(item: object): Node {
    const codec = codecOf(item);
    if (codec === undefined) {
      const remedy =
        item instanceof Promise
          ? 'await it first'
          : (adviceOnForeign(item) ??
            'register the class with registerClass(), or save plain data');
      throw new Error(`it is ${describe(item)}; ${remedy}`);
    }
    if (codec.opaque && !this.#seen)
      return { type: 'instance', name: codec.name, child: this.#value(null), template: item };
    return { type: 'instance', name: codec.name, child: this.visit(codec.save(item)) };
  }
}
