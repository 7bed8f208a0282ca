import { CheckpointError, listProblems, type Problem } from '../base/error.js';
import { formatPath, type Node, nodesOf, type Primitive, walk } from './node.js';

/**
 * Throws `UNSUPPORTED` if a tree has leaves that are listed but cannot be read, and names them all.
 * `above` is the path of `root`, if that is part of a tree.
 */
export function checkReadable(root: Node, context: string, above: readonly Primitive[] = []): void {
  if (!nodesOf(root).arrays.some(({ unreadable }) => unreadable)) return;
  const problems: Problem[] = [];
  walk(root, (node, keys) => {
    if (node.type === 'array' && node.unreadable)
      problems.push({ path: formatPath([...above, ...keys]), message: node.unreadable.reason });
  });
  const advice =
    root.type === 'array'
      ? ''
      : `\nTo read the others, leave these out, as with select: '!${problems[0].path}'.`;
  throw new CheckpointError(
    'UNSUPPORTED',
    `${context}: it has leaves that cannot be read.${listProblems(problems)}${advice}`,
    { problems },
  );
}
