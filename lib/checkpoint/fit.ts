// Fits a checkpoint's tree to a restore's options, and reports what does not fit. No target is touched.

import { warnOfProblems } from '../base/diagnostics.js';
import { callerError, type Problem, problemsError } from '../base/error.js';
import { checkFitsInMemory } from '../engine/machine.js';
import { allocateTensor } from '../tree/leaves.js';
import { dropOmitted, reshape } from '../tree/reshape.js';
import { type ClassType, checkReadable, leafType, type Tree } from '../tree/table.js';
import type { Checkpoint } from './checkpoint.js';
import { withNotes } from './flat-names.js';
import type { Target } from './open.js';
import type { RestoreOptions } from './restore-options.js';
import {
  type Composite,
  type Fit,
  lackedParts,
  type Match,
  matchTemplate,
  type PartialReport,
} from './template.js';

/** Reshapes the saved tree, and compares that with the template. Touches neither. */
export function fitTree({ context, contents }: Checkpoint, options: RestoreOptions): Fit {
  const {
    into,
    like,
    as: adapter,
    select,
    rename,
    partial,
    cast,
    saturate,
    grow,
    rescue,
  } = options;
  const template = into === undefined ? like : into;
  const reshaping = {
    select,
    rename,
    saturate,
    cast: typeof cast === 'boolean' ? undefined : cast,
  };
  const isExport = contents.format === 'safetensors';
  let { tree } = contents;
  let stored: Tree | undefined;
  try {
    if (isExport) tree = withNotes(tree, contents.metadata, template);
    if (select !== undefined || rename !== undefined) stored = tree;
    tree = reshape(tree, reshaping, template !== undefined);
  } catch (error) {
    throw callerError(context, error);
  }
  if (template !== undefined) {
    const allowed = {
      partial: Boolean(partial),
      casts: cast === true,
      saturates: saturate,
      grows: grow,
      isExport,
      stored,
    };
    const match = matchTemplate(tree, template, into === undefined ? 'like' : 'into', allowed);
    checkReadable(match.tree, context);
    checkMatch(match, tree, context);
    return match;
  }
  if (!rescue) checkReadable(tree, context);
  if (adapter)
    tree = tree.mapLeaves((type) =>
      type.kind === 'Tensor' ? leafType({ ...type, adapter }) : type,
    );
  tree = dropOmitted(tree);
  return { tree, objects: new Array(tree.length), contents: [], missing: [], unused: [] };
}

function onOneSide({ missing, unused }: PartialReport): Problem[] {
  return [
    ...missing.map((path) => ({ path, message: 'is missing, and stays as the template has it' })),
    ...unused.map((path) => ({ path, message: 'is unused' })),
  ];
}

function checkMatch(match: Match, saved: Tree, context: string): void {
  const { problems, remedies } = match;
  if (problems.length > 0) {
    throw problemsError(
      'MISMATCH',
      `${context}: the template does not fit, and was not touched.`,
      problems,
      ...remedies,
    );
  }
  // A wrong prefix would otherwise give a model that has learnt nothing.
  if (match.missing.length > 0 && saved.arrays.length > 0 && match.tree.arrays.length === 0) {
    throw problemsError(
      'MISMATCH',
      `${context}: it has no tensor in common with the template.`,
      onOneSide(match),
      `Use rename if they go by other names.`,
    );
  }
}

/** Calls the function in `partial`, which may throw to refuse. */
export function reportPartial(
  partial: (report: PartialReport) => void,
  paths: PartialReport,
  context: string,
): void {
  try {
    partial(paths);
  } catch (error) {
    throw callerError(`${context}: the function in partial refused`, error);
  }
}

/** Tells the caller what a partial restore leaves out. */
export function reportOneSided(
  paths: PartialReport,
  partial: RestoreOptions['partial'],
  { path, context }: Checkpoint,
): void {
  if (typeof partial === 'function') {
    reportPartial(partial, paths, context);
    return;
  }
  const problems = onOneSide(paths);
  if (problems.length === 0) return;
  warnOfProblems('MISMATCH', `${path} is restored in part.`, problems);
}

/** The rows of the instances whose template is a {@link Composite}. */
export const compositesOf = (tree: Tree): number[] =>
  tree.rowsOf('instance').filter((row) => {
    const { template } = tree.types[row] as ClassType;
    return template && lackedParts in template && tree.types[tree.resolve(row + 1)].tag === 'array';
  });

/**
 * A template's perRank() wants a value for each rank of its cluster. Only the saved bytes tell which
 * ranks have one, so those are read before any target is touched. This gives a path such as
 * `data (rank 2)` for each part that was not saved. Without `partial`, any is an error.
 */
export async function findLackedParts(
  checkpoint: Checkpoint,
  tree: Tree,
  composites: readonly number[],
  { partial, rescue, signal }: RestoreOptions,
): Promise<string[]> {
  const paths: string[] = [];
  for (const row of composites) {
    const template = (tree.types[row] as ClassType).template as Composite;
    const [type, array] = [tree.leafAt(tree.resolve(row + 1)), tree.indices[tree.resolve(row + 1)]];
    checkFitsInMemory(type.bytes, checkpoint.context);
    const saved = allocateTensor(type);
    const target: Target = [array, saved.data, type];
    const damage = await checkpoint.read([[target]], { onlyTargets: true, rescue, signal });
    if (checkpoint.reportDamage(damage).leaves.has(array)) continue;
    paths.push(...template[lackedParts](saved).map((part) => `${tree.pathOf(row)} (${part})`));
  }
  if (partial || paths.length === 0) return paths;
  const problems = paths.map((path) => ({ path, message: 'this rank saved no perRank() value' }));
  throw problemsError(
    'MISMATCH',
    `${checkpoint.context}: it was saved by other ranks than restore it, and the template was not touched.`,
    problems,
    `To let new ranks keep the template's value, pass partial in every process; .saved then has what each earlier rank saved.`,
  );
}
