import { limits } from '../base/limits.js';
import { tooManyNodes } from './container.js';
import { type InstanceNode, type Node, type Primitive, type RefNode, walk } from './node.js';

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

/**
 * Rebuilds a tree, children first. `change` gets each node with its children changed, and the node
 * as it was; the two are the same if nothing within has changed. Refs follow their targets.
 */
export function mapTree(root: Node, change: (node: Node, original: Node) => Node): Node {
  const results = new Map<Node, Node>();
  const withNewParts = (node: Node): Node => {
    if (node.type === 'array' || node.type === 'value') return node;
    if (node.type === 'ref') {
      const target = visit(node.target);
      return target === node.target ? node : { ...node, target };
    }
    if (node.type === 'instance') {
      const child = visit(node.child);
      return child === node.child ? node : { ...node, child };
    }
    const children = node.children.map(visit);
    return children.every((child, i) => child === node.children[i]) ? node : { ...node, children };
  };
  const visit = (node: Node): Node => {
    const result = results.get(node) ?? change(withNewParts(node), node);
    results.set(node, result);
    return result;
  };
  return visit(root);
}

/** What a node is, seen through refs and instances. */
export function contentOf(node: Node): Exclude<Node, RefNode | InstanceNode> {
  if (node.type === 'ref') return contentOf(node.target);
  return node.type === 'instance' ? contentOf(node.child) : node;
}

/** The children by key. A leaf has none, and neither has what only keeps an order, such as a Set. */
export function entriesOf(node: Node): (readonly [key: Primitive, child: Node])[] {
  const content = contentOf(node);
  if (content.type === 'keyed') return content.children.map((child, i) => [content.keys[i], child]);
  return content.type === 'list' && content.kind === 'Array' ? [...content.children.entries()] : [];
}

/** Other content in the same instances. */
export function withContent(node: Node, content: Node): Node {
  if (node.type === 'ref') return withContent(node.target, content);
  return node.type === 'instance' ? { ...node, child: withContent(node.child, content) } : content;
}

/** After parts were moved or dropped: the first place of each shared node holds it, and later ones a ref. */
export function mendRefs(root: Node): Node {
  const refs = new Map<Node, RefNode>();
  let count = 0;
  const visit = (given: Node): Node => {
    const node = given.type === 'ref' ? given.target : given;
    const ordinal = count++;
    if (node.type === 'value') return node;
    const ref = refs.get(node);
    if (ref) return ref;
    let target = node;
    if (node.type === 'instance') target = { ...node, child: visit(node.child) };
    else if ('children' in node) target = { ...node, children: node.children.map(visit) };
    refs.set(node, { type: 'ref', target, ordinal });
    return target;
  };
  return visit(root);
}
