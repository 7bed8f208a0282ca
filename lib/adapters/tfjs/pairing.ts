// Finds for each layer of a model the saved weights that belong to it.
import type { Problem } from '../../base/error.js';
import { formatPath, type Primitive } from '../../tree/node.js';
import { isVariable } from './adapter.js';
import type { TfLayer } from './types.js';
import { isLayer, type Weighted, type WeightTree, weightedLayers, weightsOf } from './weights.js';

type Path = readonly Primitive[];

/** The names that the user has given to layers, by the layers' paths. */
export type LayerNames = Readonly<Record<string, string>>;

/** A layer or a lone variable, with the part of the saved tree that it is to get. */
export interface Pair {
  readonly path: Path;
  readonly savedPath: Path;
  readonly variables: WeightTree;
  readonly values: unknown;
}

/** Nothing for a name that TensorFlow.js has generated, since that has a counter in it. */
function givenNameOf(layer: TfLayer): string | undefined {
  const kind = layer.getClassName();
  const stem = layer.name.replace(/\d+$/, '');
  // A layer is called `dense_Dense1`, and a model `model1` or `sequential_1`.
  const isGenerated =
    stem.endsWith(`_${kind.replace(/\d+$/, '')}`) ||
    (layer.layers !== undefined && [kind.toLowerCase(), 'sequential_'].includes(stem));
  return isGenerated && stem !== layer.name ? undefined : layer.name;
}

type Part = [key: string | number, part: Weighted, name?: string];

/** Nothing for a variable, or a layer that has no layers in it. */
function partsOf(model: Weighted): Part[] | undefined {
  if (isVariable(model)) return undefined;
  if (!isLayer(model)) return Array.isArray(model) ? [...model.entries()] : Object.entries(model);
  return (
    model.layers && weightedLayers(model.layers).map((layer, i) => [i, layer, givenNameOf(layer)])
  );
}

export function layerNamesIn(model: Weighted, path: Path): [path: string, name: string][] {
  return (partsOf(model) ?? []).flatMap(([key, part, name]) => {
    const inner = layerNamesIn(part, [...path, key]);
    return name === undefined ? inner : [[formatPath([...path, key]), name], ...inner];
  });
}

/**
 * For each of a model's layers, the position of its saved one. Equal names go together. The others
 * go in order; but of two that have different names, one has replaced the other, and gets nothing.
 */
function positionsOf(
  names: readonly (string | undefined)[],
  savedNames: readonly (string | undefined)[],
): (number | undefined)[] {
  const byName = new Map(savedNames.map((name, i) => [name, i]));
  const positions = names.map((name) => (name === undefined ? undefined : byName.get(name)));
  const taken = new Set(positions);
  const free = [...savedNames.keys()].filter((i) => !taken.has(i)).reverse();
  return positions.map((position, i) => {
    if (position !== undefined) return position;
    const next = free.pop();
    return names[i] === undefined || savedNames[next ?? -1] === undefined ? next : undefined;
  });
}

export class Pairing {
  readonly pairs: Pair[] = [];
  /** What only the model has, and what only the checkpoint has. */
  readonly missing: Problem[] = [];
  readonly unused: Problem[] = [];
  readonly #savedNames: LayerNames;

  constructor(model: Weighted, saved: unknown, savedNames: LayerNames) {
    this.#savedNames = savedNames;
    this.#visit(model, saved, ['model'], ['model']);
  }

  #visit(model: Weighted, values: unknown, path: Path, savedPath: Path): void {
    const parts = partsOf(model);
    const isList = isLayer(model) || Array.isArray(model);
    if (!parts || !(isList ? Array.isArray(values) : values?.constructor === Object)) {
      this.pairs.push({ path, savedPath, variables: weightsOf(model), values });
      return;
    }
    const saved = new Map<Primitive, unknown>(
      Array.isArray(values) ? values.entries() : Object.entries(values as object),
    );
    const savedNameOf = (key: Primitive): string | undefined =>
      this.#savedNames[formatPath([...savedPath, key])];
    const names = parts.map(([, , name]) => name);
    const savedKeys = isLayer(model)
      ? positionsOf(names, [...saved.keys()].map(savedNameOf))
      : parts.map(([key]) => key);
    const only = (at: Path, name: string | undefined, where: string): Problem => ({
      path: formatPath(at),
      message: `${name === undefined ? '' : `the layer ${JSON.stringify(name)} `}is only in the ${where}`,
    });
    for (const [i, [key, part]] of parts.entries()) {
      const [savedKey, counterpart] = [savedKeys[i], saved.get(savedKeys[i])];
      if (saved.delete(savedKey))
        this.#visit(part, counterpart, [...path, key], [...savedPath, savedKey]);
      else this.missing.push(only([...path, key], names[i], 'model'));
    }
    for (const key of saved.keys())
      this.unused.push(only([...savedPath, key], savedNameOf(key), 'checkpoint'));
  }
}
