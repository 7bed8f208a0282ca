import { limits } from '../support/limits.js';
import { tooManyNodes } from '../tree/container.js';
import { type Node, type Primitive, walk } from '../tree/node.js';

/** Counts the nodes of a walk that follows refs, where a small tree can have very many paths. */
export function pathCounter(): () => void {
  let count = 0;
  return () => {
    if (++count > limits.nodes) throw tooManyNodes();
  };
}

/** Like `walk`, but visits a shared node under each of its paths, and never a ref. */
export function walkEveryPath(
  root: Node,
  visit: (node: Node, path: readonly Primitive[]) => void,
): void {
  const count = pathCounter();
  const walkFrom = (start: Node, above: readonly Primitive[]): void =>
    walk(start, (node, keys) => {
      count();
      const path = above.length === 0 ? keys : [...above, ...keys];
      if (node.type === 'ref') walkFrom(node.target, [...path]);
      else visit(node, path);
    });
  walkFrom(root, []);
}
