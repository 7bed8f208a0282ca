// What a model and its optimizer hold at one moment, and the tree that is saved of it.

import { formatPath } from '../../tree/table.js';
import { Graph } from './graph.js';
import {
  isLayer,
  type LayerNames,
  type ModelPlace,
  placeOf,
  placesIn,
  variablesIn,
  type Weighted,
} from './layers.js';
import { OptimizerState } from './optimizer.js';
import type { Tf, TfLayer, TfOptimizer, TfTensor, TfVariable } from './types.js';

/**
 * The tree `{ model, optimizer }`, with `layerNames`, `layerGraph` and `layerStates` where the
 * model has them.
 */
export type TrainTree = {
  model: unknown;
  optimizer?: unknown;
  layerNames?: LayerNames;
  /** How the layers are connected, if the model has parallel branches. */
  layerGraph?: string;
  /** The states of stateful RNNs, by the layers' paths. */
  layerStates?: Record<string, unknown>;
};

export const statesOf = ({ rnns = new Map() }: ModelPlace): Record<string, TfTensor[]> =>
  Object.fromEntries([...rnns].map(([key, rnn]) => [key, [...rnn.states_]]));

export class ModelState {
  readonly tf: Tf;
  readonly place: ModelPlace;
  readonly graph: Graph;
  readonly optimizer: OptimizerState | undefined;

  /** @param optimizer By default, the one that the model is compiled with. */
  constructor(tf: Tf, model: Weighted, optimizer: TfOptimizer | null | undefined) {
    this.tf = tf;
    this.place = placeOf(model);
    this.graph = Graph.of(this.place);
    const compiled = isLayer(model) ? model.optimizer : undefined;
    const used = optimizer === undefined ? compiled : optimizer;
    if (!used) return;
    const variables = [...variablesIn(this.place.values, this.place.path)];
    const weights = new Map(variables.map(([path, variable]) => [formatPath(path), variable]));
    const fitted = used === compiled ? (model as TfLayer).trainableWeights : undefined;
    this.optimizer = new OptimizerState(
      used,
      weights,
      fitted?.map((one) => one.read() as TfVariable),
    );
  }

  tree(): TrainTree {
    const places = placesIn(this.place);
    const byPath = <T>(
      entryOf: (place: ModelPlace) => T | undefined,
    ): Record<string, T> | undefined => {
      const entries = places
        .map((place) => [formatPath(place.path), entryOf(place)])
        .filter(([, value]) => value !== undefined);
      return entries.length > 0 ? Object.fromEntries(entries) : undefined;
    };
    const layerNames = byPath(({ name }) => name);
    const layerGraph = this.graph.record(this.place);
    const layerStates = byPath((place) => (place.rnns?.size ? statesOf(place) : undefined));
    return {
      model: this.place.values,
      ...(this.optimizer && { optimizer: this.optimizer.tree() }),
      ...(layerNames && { layerNames }),
      ...(layerGraph && { layerGraph }),
      ...(layerStates && { layerStates }),
    };
  }
}
