import { CheckpointError } from '../../base/error.js';
import { type ArrayNode, formatPath, type Node, type Primitive } from '../node.js';
import { walkEveryPath } from '../paths.js';
import { checkReadable } from '../unreadable.js';
import { Pattern, textOfKey } from './pattern.js';

interface Place {
  readonly node: ArrayNode;
  readonly keys: readonly Primitive[];
}

/** For each tree, its tensors by their keys joined with dots. */
const indexes = new WeakMap<Node, Map<string, Place[]>>();

function indexOf(root: Node): Map<string, Place[]> {
  const known = indexes.get(root);
  if (known) return known;
  const index = new Map<string, Place[]>();
  walkEveryPath(root, (node, keys) => {
    if (node.type !== 'array') return;
    const name = keys.map(textOfKey).join('.');
    if (!index.has(name)) index.set(name, []);
    index.get(name)?.push({ node, keys: [...keys] });
  });
  indexes.set(root, index);
  return index;
}

/**
 * The one tensor that a path names, in any spelling that `select` takes. Where that would take
 * several, the spelling of `inspect` decides. Only the first call for a tree walks it.
 */
export function findTensor(root: Node, path: string, context: string): ArrayNode {
  const pattern = new Pattern(path);
  const index = indexOf(root);
  const name = pattern.segments.map((part) => ('text' in part ? part.text : '')).join('.');
  const candidates = pattern.wildcards > 0 ? [...index.values()].flat() : (index.get(name) ?? []);
  const exact = candidates.filter(({ keys }) => formatPath(keys) === path);
  const found = exact.length > 0 ? exact : candidates.filter(({ keys }) => pattern.match(keys));
  if (found.length === 0) {
    throw new CheckpointError(
      'NOT_FOUND',
      `${context}: it has no tensor at ${path}; inspect() lists the paths`,
    );
  }
  if (found.length > 1) {
    const [first, second] = found.map(({ keys }) => formatPath(keys));
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      `${context}: ${path} names ${found.length} tensors, such as ${first} and ${second}; give one`,
    );
  }
  checkReadable(found[0].node, context, found[0].keys);
  return found[0].node;
}
