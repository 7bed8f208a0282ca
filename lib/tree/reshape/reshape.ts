import type { Node } from '../node.js';
import { mendRefs } from '../paths.js';
import { type Cast, castTrees } from './cast.js';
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
  return cast === undefined ? root : castTrees([root], cast)[0];
}
