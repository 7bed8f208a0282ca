// Loads a restored tree into a model. Every problem is found before anything changes.

import { warnOfProblems } from '../../base/diagnostics.js';
import { invalidArgument, type Problem, problemsError } from '../../base/error.js';
import type { TensorSpec } from '../../base/shape.js';
import { reportPartial } from '../../checkpoint/fit.js';
import type { RestoreOptions } from '../../checkpoint/restore-options.js';
import { matchTemplate } from '../../checkpoint/template.js';
import { flatten } from '../../tree/flatten.js';
import { formatPath } from '../../tree/table.js';
import { Tensor } from '../../tree/tensor.js';
import { assignVariable, createTensor } from './adapter.js';
import { type Path, variablesIn } from './layers.js';
import { type ModelState, statesOf, type TrainTree } from './model-state.js';
import type { OptimizerTree } from './optimizer.js';
import { type Pair, Pairing } from './pairing.js';

export const CONTEXT = 'Cannot restore the model';

const WEIGHTS_ALONE = 'or pass null as the optimizer to restore the weights alone';

export const itemAt = (tree: unknown, path: Path): unknown =>
  path.reduce<unknown>((node, key) => Object(node)[key as string], tree);

function refuseIfAny(
  problems: readonly Problem[],
  why = 'it does not fit, and was not touched',
): void {
  if (problems.length === 0) return;
  throw problemsError('MISMATCH', `${CONTEXT}: ${why}.`, problems);
}

/** Compares saved values with a template. The problems' paths begin with `path`. */
function differences(path: Path, saved: unknown, template: unknown): Problem[] {
  const { tree, objects } = flatten({ _: saved }, CONTEXT);
  const nonTensor = objects.find((leaf) => !(leaf instanceof Tensor));
  if (nonTensor) {
    const expected = 'a Tensor, as restore() gives without a template';
    throw invalidArgument('Each tensor given to load()', expected, nonTensor);
  }
  return matchTemplate(tree, { _: template }, 'like').problems.map((problem) => ({
    ...problem,
    path: formatPath(path) + problem.path?.slice(1),
  }));
}

const weightProblems = ({ own, saved }: Pair): Problem[] =>
  differences(own.path, saved.values, own.values);

function assignWeights({ tf }: ModelState, pairs: readonly Pair[]): void {
  for (const { own, saved } of pairs) {
    for (const [path, variable] of variablesIn(own.values))
      assignVariable(tf, variable, itemAt(saved.values, path) as Tensor);
  }
}

// The states of RNNs. A model is often trained without them and served with them, or the other way round.

export const statesPath = ({ path }: { path: Path }): Path => ['layerStates', formatPath(path)];

/** The pairs that have states on both sides. */
export const withStates = (pairs: readonly Pair[], tree: unknown): Pair[] =>
  pairs.filter(({ own, saved }) => own.rnns?.size && itemAt(tree, statesPath(saved)));

const stateProblems = ({ own, saved }: Pair, tree: unknown): Problem[] =>
  differences(statesPath(own), itemAt(tree, statesPath(saved)), statesOf(own));

export function assignStates({ tf }: ModelState, pairs: readonly Pair[], tree: unknown): void {
  for (const { own, saved } of pairs) {
    for (const [key, rnn] of own.rnns ?? []) {
      const states = itemAt(tree, [...statesPath(saved), key]) as unknown[];
      if (!states.every((state) => state instanceof Tensor)) continue; // `select` has left it out.
      tf.tidy(() => rnn.resetStates(states.map((state) => createTensor(tf, state))));
    }
  }
}

/** The saved optimizer with the model's own paths, and why it does not fit. */
export function fitOptimizer(
  { optimizer }: ModelState,
  pairs: readonly Pair[],
  given: unknown,
): { moved?: OptimizerTree<TensorSpec>; problems: Problem[] } {
  const refuse = (message: string) => ({
    problems: [{ path: 'optimizer', message: `${message}, ${WEIGHTS_ALONE}` }],
  });
  const saved = given as OptimizerTree<TensorSpec> | undefined;
  if (!optimizer) return saved ? refuse('the model has none; compile it first') : { problems: [] };
  if (saved?.name !== optimizer.name || !Array.isArray(saved.slots))
    return refuse(
      `the checkpoint has ${saved?.name ?? 'none'}, the model ${optimizer.name}; use the same`,
    );
  const moves = new Map<unknown, string>();
  for (const pair of pairs) {
    for (const [inner] of variablesIn(pair.own.values))
      moves.set(
        formatPath([...pair.saved.path, ...inner]),
        formatPath([...pair.own.path, ...inner]),
      );
  }
  const movedPaths = (paths: readonly string[]): string[] =>
    Object.values(paths ?? []).map((path) => moves.get(path) ?? '');
  const moved = {
    ...saved,
    trainable: movedPaths(saved.trainable),
    ...(saved.frozen && { frozen: movedPaths(saved.frozen) }),
    slots: saved.slots.map((slot) => ({ ...slot, weight: moves.get(slot?.weight) ?? null })),
  };
  if (moved.slots.length > 0 && !optimizer.trainsTheSameAs(moved))
    return refuse('it trained other weights; freeze the same layers');
  if (
    moved.slots.some(({ weight }) => weight === null) &&
    [...moves].some(([from, to]) => from !== to)
  )
    return refuse(
      'it has slots for unknown weights, and its layers had another order; build them in that order',
    );
  return { moved, problems: [] };
}

export function loadWhole(state: ModelState, tree: TrainTree, hasOptimizer: boolean): void {
  const { pairs, missing, unused, ambiguous } = new Pairing(state, tree, 'same');
  refuseIfAny(ambiguous);
  refuseIfAny([...pairs.flatMap(weightProblems), ...missing, ...unused]);
  const stateful = withStates(pairs, tree);
  const { moved, problems } = fitOptimizer(state, pairs, hasOptimizer ? tree.optimizer : undefined);
  refuseIfAny([
    ...stateful.flatMap((pair) => stateProblems(pair, tree)),
    ...(moved ? differences(['optimizer'], moved, state.optimizer?.template(moved)) : problems),
  ]);
  assignWeights(state, pairs);
  assignStates(state, stateful, tree);
  if (moved) state.optimizer?.load(state.tf, moved);
}

/** A layer's weights are taken whole or not at all: a head's bias means nothing without its kernel. */
export function loadPart(
  state: ModelState,
  tree: TrainTree,
  partial: NonNullable<RestoreOptions['partial']>,
): void {
  const { pairs, missing, unused, ambiguous } = new Pairing(state, tree, 'changed');
  refuseIfAny(ambiguous);
  const misfits = new Set(pairs.filter((pair) => weightProblems(pair).length > 0));
  const fitting = pairs.filter((pair) => !misfits.has(pair));
  const stateful = withStates(fitting, tree);
  const otherStates = stateful.filter((pair) => stateProblems(pair, tree).length > 0);
  const problems = [
    ...[...misfits].flatMap(weightProblems),
    ...otherStates.flatMap((pair) => stateProblems(pair, tree)),
    ...missing,
    ...unused,
  ];
  if (fitting.length === 0) refuseIfAny(problems, 'it has no layer in common with the checkpoint');
  const pathsOf = (some: Problem[], side: keyof Pair): string[] => [
    ...[...misfits].map((pair) => formatPath(pair[side].path)),
    ...otherStates.map((pair) => formatPath(statesPath(pair[side]))),
    ...some.map(({ path }) => path as string),
  ];
  if (typeof partial === 'function')
    reportPartial(
      partial,
      { missing: pathsOf(missing, 'own'), unused: pathsOf(unused, 'saved') },
      CONTEXT,
    );
  else if (problems.length > 0)
    warnOfProblems('MISMATCH', 'The model is restored in part.', problems);
  assignWeights(state, fitting);
  assignStates(
    state,
    stateful.filter((pair) => !otherStates.includes(pair)),
    tree,
  );
}
