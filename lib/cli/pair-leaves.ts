import type { ArrayNode, Tree, Value } from '../tree/node.js';
import { formatPath } from '../tree/node.js';
import { walkEveryPath } from '../tree/paths.js';
import { textOfKey } from '../tree/reshape/pattern.js';
import { Selection } from '../tree/reshape/select.js';

export interface Leaf {
  readonly path: string;
  /** Its keys joined with dots, as formats without nesting have them. */
  readonly flatName: string;
  readonly content:
    | { readonly array: ArrayNode }
    | { readonly value: Value }
    | { readonly empty: '{}' | '[]' };
}

function leavesOf({ root, values }: Tree, selection: Selection | undefined): Leaf[] {
  const leaves: Leaf[] = [];
  walkEveryPath(root, (node, keys) => {
    let content: Leaf['content'];
    if (node.type === 'array') content = { array: node };
    else if (node.type === 'value') content = { value: values[node.index] };
    else if ('children' in node && node.children.length === 0)
      content = { empty: node.type === 'keyed' ? '{}' : '[]' };
    else return;
    if (selection?.takes(keys) ?? true)
      leaves.push({ path: formatPath(keys), flatName: keys.map(textOfKey).join('.'), content });
  });
  return leaves;
}

/**
 * The leaves of two trees side by side, in the order of the first. Those without a partner at their
 * path are paired by their flat names, so that a checkpoint can be compared with its export.
 */
export function pairLeaves(
  a: Tree,
  b: Tree,
  select: readonly string[] | undefined,
): [Leaf | undefined, Leaf | undefined][] {
  const selection = select && new Selection(select);
  const first = leavesOf(a, selection);
  const unpaired = new Set(leavesOf(b, selection));
  selection?.checkUsed(a.root);
  const partners = new Map<Leaf, Leaf>();
  for (const name of ['path', 'flatName'] as const) {
    const byName = new Map([...unpaired].map((leaf) => [leaf[name], leaf]));
    for (const leaf of first) {
      const partner = partners.has(leaf) ? undefined : byName.get(leaf[name]);
      if (partner && unpaired.delete(partner)) partners.set(leaf, partner);
    }
  }
  return [
    ...first.map((leaf): [Leaf, Leaf | undefined] => [leaf, partners.get(leaf)]),
    ...[...unpaired].map((leaf): [undefined, Leaf] => [undefined, leaf]),
  ];
}
