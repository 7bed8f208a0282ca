import { makeContainer } from './container.js';
import { type ArrayNode, type InstanceNode, type Node, nodesOf, type Tree } from './node.js';

export interface Builder {
  array?(node: ArrayNode): unknown;
  /** `state` is the tree that the instance was saved as, and stands for it by default. */
  instance?(node: InstanceNode, state: unknown): unknown;
}

/** The reverse of `flatten`. */
export function unflatten({ root, values }: Tree, builder: Builder = {}): unknown {
  const built = nodesOf(root).refs.length > 0 ? new Map<Node, unknown>() : undefined;
  const build = (node: Node): unknown => {
    if (built === undefined) return make(node);
    if (!built.has(node)) built.set(node, make(node));
    return built.get(node);
  };
  const make = (node: Node): unknown => {
    switch (node.type) {
      case 'array':
        return builder.array?.(node);
      case 'value':
        return values[node.index];
      case 'ref':
        return build(node.target);
      case 'instance':
        return builder.instance ? builder.instance(node, build(node.child)) : build(node.child);
      default:
        return makeContainer(node, node.children.map(build));
    }
  };
  return build(root);
}
