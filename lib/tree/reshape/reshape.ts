import type { DType } from '../../base/dtype.js';
import { CheckpointError } from '../../base/error.js';
import { type Node, nodesOf } from '../node.js';
import { mendRefs } from '../paths.js';
import { type Cast, castTrees, goesWith } from './cast.js';
import { type Rename, renameTree } from './rename.js';
import { type Select, Selection } from './select.js';

export interface Reshaping {
  /** Paths or globs of the subtrees to read. One that begins with `!` is left out. */
  readonly select?: Select;
  /** New paths by old path or glob, or a function from a leaf's keys to its new ones. */
  readonly rename?: Rename;
  readonly cast?: Cast;
}

/**
 * Selects, then renames, then casts; each goes by the paths that the one before gives. Array nodes
 * keep the indices of their stored arrays. The result may hold the marks of `tree/omitted.ts`.
 *
 * With a template, a rename may find nothing: the template shows whether the result is right, and
 * the same call can then read checkpoints from before and after a change of names.
 */
export function reshape(
  saved: Node,
  { select, rename, cast }: Reshaping,
  hasTemplate = false,
): Node {
  let root = saved;
  if (select !== undefined) {
    const selection = new Selection(select);
    root = selection.apply(root);
    selection.checkUsed(saved);
  }
  if (rename !== undefined) root = renameTree(root, rename, !hasTemplate);
  if (root !== saved) root = mendRefs(root);
  if (typeof cast === 'string') warnIfIdle(root, cast);
  return cast === undefined ? root : castTrees([root], cast)[0];
}

/** Someone who asks for `int8` of a model in floats expects a smaller one, and would not get it. */
function warnIfIdle(root: Node, cast: DType): void {
  const dtypes = [...new Set(nodesOf(root).arrays.map(({ dtype }) => dtype))];
  if (dtypes.length === 0 || dtypes.some((dtype) => goesWith(dtype, cast))) return;
  process.emitWarning(
    new CheckpointError(
      'MISMATCH',
      `cast: '${cast}' changes nothing. A dtype alone applies only to tensors of its own family, and these are ${dtypes.join(', ')}. To cast across families, name each tensor or give a function`,
    ),
  );
}
