import { formatPath, type Node, someNode, walk } from '../../tree/node.js';

/** Beyond this many repeated nodes, spelling out shared containers costs more than the data does. */
const MAX_REPEATED_NODES = 10_000;

/**
 * Orbax knows nothing of shared objects, so its tree repeats them, with each tensor as another name
 * for the same chunks. Where that would be too much, a repeated container becomes a note: a string
 * value, numbered from `valueCount` on, that says where the first is.
 */
export function spellOutRefs(root: Node, valueCount: number): { root: Node; notes: string[] } {
  const notes: string[] = [];
  if (!someNode(root, ({ type }) => type === 'ref')) return { root, notes };

  const sizes = new Map<Node, number>();
  const sizeOf = (node: Node): number => {
    if (node.type === 'ref') return sizeOf(node.target);
    if (node.type === 'instance') return 1 + sizeOf(node.child);
    if (!('children' in node)) return 1;
    if (!sizes.has(node))
      sizes.set(
        node,
        node.children.reduce((sum, child) => sum + sizeOf(child), 1),
      );
    return sizes.get(node) as number;
  };
  let repeated = 0;
  const paths = new Map<Node, string>();
  walk(root, (node) => {
    if (node.type !== 'ref') return;
    repeated += sizeOf(node.target) - 1;
    paths.set(node.target, '');
  });
  walk(root, (node, path) => paths.has(node) && paths.set(node, formatPath(path)));

  const spell = (node: Node): Node => {
    if (node.type === 'instance') return { ...node, child: spell(node.child) };
    if ('children' in node) return { ...node, children: node.children.map(spell) };
    if (node.type !== 'ref') return node;
    if (repeated <= MAX_REPEATED_NODES || sizeOf(node.target) === 1) return spell(node.target);
    return {
      type: 'value',
      index: valueCount + notes.push(`(the same object as ${paths.get(node.target)})`) - 1,
    };
  };
  return { root: spell(root), notes };
}
