import { CheckpointError, callerError, invalidArgument } from '../../base/error.js';
import type { Rule } from '../../base/options.js';
import { isPrimitive } from '../container.js';
import type { Node, Primitive } from '../node.js';
import { formatPath, leftOut } from '../node.js';
import { type ByPath, entriesOf, isByPath } from './by-path.js';
import { EditableTree, type Entry } from './editable-tree.js';
import {
  countWildcards,
  type Pattern,
  type PatternMatch,
  PatternSet,
  parseSegments,
  type Segment,
  textOfKey,
} from './pattern.js';

type Keys = readonly Primitive[];

/**
 * Where saved subtrees go.
 *
 * - New paths by old path or glob, applied one after another. Each `*` and `**` in a new path is
 *   what the next one in the old path stood for. The empty path is the root.
 * - A function from the keys on the way to each leaf to its new keys, or `undefined` to leave it.
 */
export type Rename = ByPath<string> | ((keys: Keys) => Keys | undefined);

export const aRenaming: Rule = [
  'an object of new paths by old path, or a function',
  (value) => typeof value === 'function' || isByPath(value, (path) => typeof path === 'string'),
];

function fillIn(segments: readonly Segment[], captures: readonly Keys[]): Primitive[] {
  let next = 0;
  const keys: Primitive[] = [];
  for (const segment of segments) {
    if (segment.type === 'key') keys.push(segment.text);
    else if (segment.type === 'deep' || (segment.type === 'word' && segment.text === '*'))
      keys.push(...captures[next++]);
    else {
      let { text } = segment;
      if (text.includes('*'))
        text = text.replaceAll('*', () => captures[next++].map(textOfKey).join('.'));
      keys.push(segment.type === 'index' && /^\d+$/.test(text) ? Number(text) : text);
    }
  }
  return keys;
}

function byRule(pattern: Pattern, newPath: string): (match: PatternMatch) => Keys {
  const segments = parseSegments(newPath);
  if (countWildcards(segments) > pattern.wildcards) {
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      `In rename, ${newPath} has more wildcards than ${pattern.text} can fill`,
    );
  }
  return (match) => {
    const renamed = fillIn(segments, match.captures);
    if (match.restOfKey === undefined) return renamed;
    // A key with dots stays one key.
    const above = match.keyCount - 1;
    const words = [...renamed.slice(above).map(textOfKey), ...match.restOfKey];
    return [...renamed.slice(0, above), ...(words.length > 0 ? [words.join('.')] : [])];
  };
}

function askCaller(rename: (keys: Keys) => unknown, keys: Keys): Keys | undefined {
  let renamed: unknown;
  try {
    renamed = rename([...keys]);
  } catch (error) {
    throw callerError(`The function in rename failed at ${formatPath(keys)}`, error);
  }
  if (renamed === undefined) return undefined;
  if (!Array.isArray(renamed) || !renamed.every(isPrimitive))
    throw invalidArgument(`What rename gives for ${formatPath(keys)}`, 'an array of keys', renamed);
  const isSame = renamed.length === keys.length && renamed.every((key, i) => key === keys[i]);
  return isSame ? undefined : [...renamed];
}

/** The tree's refs then need mending. With `mustMatch`, a rule that names nothing is an error. */
export function renameTree(root: Node, rename: Rename, mustMatch: boolean): Node {
  const tree = new EditableTree(root);
  if (typeof rename === 'function') {
    const moves = new Map<Entry, Keys>();
    for (const leaf of tree.root.leaves()) {
      const to = leaf.node === leftOut ? undefined : askCaller(rename, leaf.keys());
      if (to) moves.set(leaf, to);
    }
    tree.move(moves);
    return tree.root.toNode();
  }

  // Each leaf is queued for the rules that match it, again whenever it has moved. So a rule costs
  // only as much as it moves.
  const rules = entriesOf(rename);
  const paths = new PatternSet(rules.map(([oldPath]) => oldPath));
  const queues = rules.map((): Entry[] => []);
  let arrived = [tree.root];
  paths.patterns.forEach((pattern, index) => {
    for (const entry of arrived)
      for (const leaf of entry.leaves())
        for (const later of paths.matching(leaf.keys()))
          if (later >= index) queues[later].push(leaf);
    const destination = byRule(pattern, rules[index][1]);
    const moves = new Map<Entry, Keys>();
    for (const leaf of queues[index].splice(0)) {
      const match = leaf.isWithin(tree.root) ? pattern.match(leaf.keys()) : undefined;
      if (match) moves.set(leaf.lineage()[match.keyCount], destination(match));
    }
    if (moves.size === 0 && mustMatch) throw pattern.notFound('rename', tree.root.toNode());
    arrived = tree.move(moves);
  });
  return tree.root.toNode();
}
