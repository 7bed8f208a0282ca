import { CheckpointError, callerError, invalidArgument } from '../../base/error.js';
import { limits } from '../../base/limits.js';
import { isRecord, type Rule } from '../../base/options.js';
import { isPrimitive } from '../container.js';
import type { Node, Primitive } from '../node.js';
import { gap, leftOut } from '../omitted.js';
import { formatPath } from '../path.js';
import { entriesOf, pathCounter } from '../paths.js';
import { Draft } from './draft.js';
import { countWildcards, Pattern, parseSegments, type Segment, textOfKey } from './pattern.js';

type Keys = readonly Primitive[];

/**
 * Where saved subtrees go.
 *
 * - New paths by old path or glob, applied one after another. Each `*` and `**` in a new path is
 *   what the next one in the old path stood for. The empty path is the root.
 * - A function from the keys on the way to each leaf to its new keys, or `undefined` to leave it.
 */
export type Rename = Readonly<Record<string, string>> | ((keys: Keys) => Keys | undefined);

export const aRenaming: Rule = [
  'an object of new paths by old path, or a function',
  (value) =>
    typeof value === 'function' ||
    (isRecord(value) && Object.values(value).every((path) => typeof path === 'string')),
];

/** Asked about each node, parents first, until it gives new keys. */
type Mover = (keys: Keys, node: Node) => Keys | undefined;

/** Gives `root` itself if nothing moves. */
function move(root: Node, whereTo: Mover): Node {
  const count = pathCounter();
  const places: { from: Keys; to: Keys; node: Node }[] = [];
  const visit = (node: Node, from: Keys): boolean => {
    count();
    if (node === gap) return false;
    const to = whereTo(from, node);
    const entries = to ? [] : entriesOf(node);
    const first = places.length;
    if (entries.filter(([key, child]) => visit(child, [...from, key])).length > 0) return true;
    // A subtree within which nothing moves is placed whole, so that it stays shared.
    places.length = first;
    places.push({ from, to: to ?? from, node });
    return to !== undefined;
  };
  if (!visit(root, [])) return root;
  const draft = new Draft(root);
  for (const { from, to, node } of places) {
    if (to.length > limits.depth)
      throw new CheckpointError('LIMIT', `rename gives a path of more than ${limits.depth} keys`);
    if (node !== leftOut) draft.put(to, node, from);
  }
  for (const { to, node } of places) if (node === leftOut) draft.markLeftOut(to);
  return draft.finish();
}

function fillIn(segments: readonly Segment[], captures: readonly Keys[]): Primitive[] {
  let next = 0;
  return segments.flatMap((segment) => {
    if (segment.type === 'key') return segment.text;
    if (segment.type === 'deep' || (segment.type === 'word' && segment.text === '*'))
      return captures[next++];
    const text = segment.text.replaceAll('*', () => captures[next++].map(textOfKey).join('.'));
    return segment.type === 'index' && /^\d+$/.test(text) ? Number(text) : text;
  });
}

function byRule(pattern: Pattern, newPath: string): Mover {
  const segments = parseSegments(newPath);
  if (countWildcards(segments) > pattern.wildcards) {
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      `In rename, ${newPath} has more wildcards than ${pattern.text} can fill`,
    );
  }
  return (keys) => {
    const match = pattern.match(keys);
    if (match === undefined) return undefined;
    const renamed = fillIn(segments, match.captures);
    if (match.restOfKey === undefined) return renamed;
    // A key with dots stays one key.
    const above = match.keyCount - 1;
    const words = [...renamed.slice(above).map(textOfKey), ...match.restOfKey];
    return [...renamed.slice(0, above), ...(words.length > 0 ? [words.join('.')] : [])];
  };
}

function byFunction(rename: (keys: Keys) => unknown): Mover {
  return (keys, node) => {
    if (node === leftOut || entriesOf(node).length > 0) return undefined;
    let renamed: unknown;
    try {
      renamed = rename([...keys]);
    } catch (error) {
      throw callerError(`The function in rename failed at ${formatPath(keys)}`, error);
    }
    if (renamed === undefined) return undefined;
    if (!Array.isArray(renamed) || !renamed.every(isPrimitive))
      throw invalidArgument(
        `What rename gives for ${formatPath(keys)}`,
        'an array of keys',
        renamed,
      );
    const isSame = renamed.length === keys.length && renamed.every((key, i) => key === keys[i]);
    return isSame ? undefined : [...renamed];
  };
}

/** The tree's refs then need mending. With `mustMatch`, a rule that names nothing is an error. */
export function renameTree(root: Node, rename: Rename, mustMatch: boolean): Node {
  if (typeof rename === 'function') return move(root, byFunction(rename));
  return Object.entries(rename).reduce((tree, [oldPath, newPath]) => {
    const pattern = new Pattern(oldPath);
    const renamed = move(tree, byRule(pattern, newPath));
    if (renamed === tree && mustMatch) throw pattern.notFound('rename', tree);
    return renamed;
  }, root);
}
