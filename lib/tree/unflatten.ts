import { makeContainer } from './container.js';
import type { ArrayNode, InstanceNode, Node, Tree } from './node.js';

export interface Builder {
  array?(node: ArrayNode): unknown;
  /** `state` is the tree that the instance was saved as, and stands for it by default. */
  instance?(node: InstanceNode, state: unknown): unknown;
}

/** The reverse of `flatten`. */
export function unflatten({ root, values }: Tree, builder: Builder = {}): unknown {
  const build = (node: Node): unknown => {
    switch (node.type) {
      case 'array':
        return builder.array?.(node);
      case 'value':
        return values[node.index];
      case 'instance':
        return builder.instance ? builder.instance(node, build(node.child)) : build(node.child);
      default:
        return makeContainer(node, node.children.map(build));
    }
  };
  return build(root);
}
