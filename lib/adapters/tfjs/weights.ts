import { invalidArgument } from '../../base/error.js';
import type { Primitive } from '../../tree/node.js';
import { isVariable } from './adapter.js';
import type { TfLayer, TfVariable } from './types.js';

/** A model, a layer, or variables in arrays and objects. */
export type Weighted = TfLayer | TfVariable | readonly Weighted[] | { [key: string]: Weighted };

export type WeightTree = TfVariable | WeightTree[] | { [key: string]: WeightTree };

export function isLayer(value: unknown): value is TfLayer {
  return typeof (value as { getWeights?: unknown } | undefined)?.getWeights === 'function';
}

export const weightedLayers = (layers: readonly TfLayer[]): TfLayer[] =>
  layers.filter(({ weights }) => weights.length > 0);

/**
 * The variables, under keys that are the same in every instance of a model: a model is the array of
 * its layers that have weights, and a layer is such as `{ kernel, bias }`. The framework's own names
 * have counters in them, and its order changes when layers are frozen.
 */
export function weightsOf(model: Weighted): WeightTree {
  if (isVariable(model)) return model;
  if (isLayer(model))
    return model.layers ? weightedLayers(model.layers).map(weightsOf) : named(model);
  if (Array.isArray(model)) return model.map(weightsOf);
  if (model?.constructor !== Object) {
    const expected = 'a LayersModel, a layer, or variables in arrays and objects';
    throw invalidArgument('The model of a TrainState', expected, model);
  }
  return Object.fromEntries(Object.entries(model).map(([key, item]) => [key, weightsOf(item)]));
}

/** Names recur within a bidirectional or stacked layer, and are then numbered as they were made. */
function named({ weights }: TfLayer): WeightTree {
  const variables = new Map<string, TfVariable>();
  for (const weight of [...new Set(weights)].sort((a, b) => a.id - b.id)) {
    const name = weight.originalName.slice(weight.originalName.lastIndexOf('/') + 1);
    let key = name;
    for (let count = 1; variables.has(key); count++) key = `${name}_${count}`;
    variables.set(key, weight.read() as TfVariable);
  }
  return Object.fromEntries(variables);
}

export function* variablesIn(
  tree: WeightTree,
  path: readonly Primitive[] = [],
): Generator<[path: readonly Primitive[], variable: TfVariable]> {
  if (isVariable(tree)) {
    yield [path, tree];
    return;
  }
  for (const [key, item] of Array.isArray(tree) ? tree.entries() : Object.entries(tree)) {
    yield* variablesIn(item, [...path, key]);
  }
}
