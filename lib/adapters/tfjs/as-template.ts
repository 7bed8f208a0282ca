// Lets a TrainState's tree serve as a template, with the pairing that load() goes by.

import type { Problem } from '../../base/error.js';
import { mapValues } from '../../base/group.js';
import type { TensorSpec } from '../../base/shape.js';
import {
  type Arrangement,
  type Fields,
  type MatchRequest,
  UnreadTensor,
} from '../../checkpoint/self-matching.js';
import { optional } from '../../checkpoint/template.js';
import { kindOf } from '../../tree/leaves.js';
import { formatPath } from '../../tree/table.js';
import { specOf } from './adapter.js';
import { type Path, placesIn, variablesIn } from './layers.js';
import { assignStates, fitOptimizer, itemAt, statesPath, withStates } from './loading.js';
import { type ModelState, statesOf, type TrainTree } from './model-state.js';
import type { OptimizerTree } from './optimizer.js';
import { Pairing, savedPlaceOf } from './pairing.js';
import type { TfTensor } from './types.js';

/** A copy of a tree, with the given items at their paths. `otherwise` gives each remaining leaf. */
function replaced(
  tree: unknown,
  path: Path,
  items: Map<string, unknown>,
  otherwise: (leaf: unknown) => unknown,
): unknown {
  const visit = (item: unknown, key: string | number): unknown =>
    replaced(item, [...path, key], items, otherwise);
  if (items.has(formatPath(path))) return items.get(formatPath(path));
  if (Array.isArray(tree)) return Array.from(tree, visit);
  return kindOf(tree) === 'Object' ? mapValues(tree as Fields, visit) : otherwise(tree);
}

const OWN_KEYS = ['model', 'optimizer', 'layerNames', 'layerGraph', 'layerStates'] as const;

/** Whether a template has the model's weights where `tree()` put them. */
const holdsWeights = (template: Fields, { place }: ModelState): boolean =>
  [...variablesIn(place.values, place.path)].every(
    ([path, variable]) => itemAt(template, path) === variable,
  );

/**
 * Puts a template that holds the parts of `tree()` in the checkpoint's order. With `into`, the result
 * has the parts of `newTree()`, once the optimizer and the RNNs have their states too.
 */
export function arrangeTemplate(
  state: ModelState,
  { template: given, selected, stored, isInto, isPartial }: MatchRequest,
  newTree: () => TrainTree,
): Arrangement {
  if (!holdsWeights(given, state))
    throw new Error(
      "it has a part of a TrainState's tree(), whose layers are matched together; give all of it, and leave parts out with select",
    );
  const tree = state.tree();
  // Tensors that `rename` has moved are where the caller wants them.
  const { layerNames, layerGraph } = tree;
  const saved = (stored ?? {
    ...selected,
    model: selected.model ?? ('model' in selected ? tree.model : undefined),
    layerNames,
    layerGraph,
  }) as TrainTree;
  const { pairs, missing, unused, ambiguous } = new Pairing(
    state,
    saved,
    isPartial ? 'changed' : 'same',
  );
  const problems = [...ambiguous];
  const skip = (): object => optional({});
  const template: Record<string, unknown> = { ...given };
  for (const key of OWN_KEYS) {
    if (key !== 'optimizer' || tree.optimizer) delete template[key];
    if (key in selected && (key !== 'optimizer' || (tree.optimizer && given.optimizer)))
      template[key] = skip();
  }
  const variables = new Map(pairs.map(({ own, saved }) => [formatPath(saved.path), own.values]));
  template.model = replaced(saved.model, ['model'], variables, skip);

  const stateful = withStates(pairs, selected);
  if (stateful.length > 0) {
    const ask = (states: TfTensor[]) =>
      isInto ? states.map((one) => new UnreadTensor(specOf(one))) : states;
    const states = new Map(
      stateful.map(({ own, saved }) => [
        formatPath(statesPath(saved)),
        mapValues(statesOf(own), ask),
      ]),
    );
    template.layerStates = replaced(selected.layerStates, ['layerStates'], states, skip);
  }

  let moved: OptimizerTree<TensorSpec> | undefined;
  const isLeftOut = 'optimizer' in selected && selected.optimizer === undefined;
  if (state.optimizer && given.optimizer && !isLeftOut && problems.length === 0) {
    const fit = fitOptimizer(state, pairs, saved.optimizer);
    moved = fit.moved;
    missing.push(...fit.problems);
    if (moved) template.optimizer = state.optimizer.template(moved, !isInto);
  }

  const finish = (restored: Fields): Fields => {
    const result: Record<string, unknown> = { ...restored };
    if (moved) {
      const own = tree.optimizer as OptimizerTree<unknown>;
      const { slots, iterations, learningRate, scalars } =
        restored.optimizer as OptimizerTree<unknown>;
      const read = moved.slots
        .map(({ weight }, i) => ({ weight, values: slots[i].values }))
        .filter(({ values }) => !Object.values(values).some((one) => one instanceof UnreadTensor));
      const isUnread = slots === itemAt(template, ['optimizer', 'slots']);
      tree.optimizer = {
        ...own,
        iterations,
        learningRate,
        scalars,
        slots: isUnread ? own.slots : read,
      };
    }
    if (isInto) {
      assignStates(state, stateful, restored);
      if (moved) state.optimizer?.load(state.tf, tree.optimizer as OptimizerTree<unknown>);
    }
    const items = new Map(
      [
        ...pairs.map(({ own, saved }) => [own.path, saved.path]),
        ...stateful.map(({ own, saved }) => [statesPath(own), statesPath(saved)]),
      ].map(([to, from]) => [formatPath(to), itemAt(restored, from)]),
    );
    const parts = isInto ? newTree() : (replaced(tree, [], items, (leaf) => leaf) as TrainTree);
    for (const key of OWN_KEYS) {
      if (key in parts && key in given) result[key] = parts[key];
      else if (key !== 'optimizer' || tree.optimizer) delete result[key];
    }
    return result;
  };
  // What `select` has left out need not be on both sides.
  const leftOut = new Set(
    placesIn(savedPlaceOf(selected.model, ['model'], {}))
      .filter(({ values }) => values === undefined && 'model' in selected)
      .map(({ path }) => formatPath(path)),
  );
  const counts = ({ path = '' }: Problem): boolean =>
    ![...path.matchAll(/[.[]|$/g)].some(({ index }) => leftOut.has(path.slice(0, index)));
  return {
    template,
    problems,
    missing: missing.filter(counts),
    unused: unused.filter(counts),
    finish,
  };
}
