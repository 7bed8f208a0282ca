// The names that the user has given to layers, as opposed to those that TensorFlow.js generates.
import { formatPath, type Primitive } from '../../tree/node.js';
import { isVariable } from './adapter.js';
import type { TfLayer } from './types.js';
import { isLayer, type Weighted, weightedLayers } from './weights.js';

export type Path = readonly Primitive[];

/** The names that the user has given to layers, by the layers' paths. */
export type LayerNames = Readonly<Record<string, string>>;

/** A place in a model or in a saved tree, and what is there. */
export interface Part<Content> {
  readonly path: Path;
  readonly name?: string;
  readonly content: Content;
}

const lettersOf = (text: string): string => text.toLowerCase().replace(/^private_|[\d_]/g, '');

/** Nothing for a name that TensorFlow.js has generated, since that has a counter in it. */
function givenNameOf(layer: TfLayer): string | undefined {
  const kind = layer.getClassName();
  const stem = layer.name.replace(/\d+$/, '');
  // A layer is called `conv2d_Conv2D1`, and a model `model1` or `sequential_1`.
  const isGenerated =
    stem !== layer.name &&
    (layer.layers
      ? [kind.toLowerCase(), 'sequential_'].includes(stem)
      : stem.endsWith(`_${kind.replace(/\d+$/, '')}`) &&
        lettersOf(stem) === lettersOf(kind + kind));
  return isGenerated ? undefined : layer.name;
}

/**
 * A wrapper, such as `timeDistributed` or `rnn`, is saved as one layer. It is known by the name of
 * what it wraps, or if that has several layers, by their names in order: `tower(q, _, k)`.
 */
function nameWithInnerNamesOf(layer: TfLayer): string | undefined {
  const { layers, layer: wrapped, cell, cells } = layer as TfLayer & Record<string, unknown>;
  const inner = (layers ? weightedLayers(layers) : [wrapped, cell, cells].flat().filter(isLayer))
    .filter(({ name }) => name !== layer.name) // A built-in RNN gives its cell its own name.
    .map(nameWithInnerNamesOf);
  const own = givenNameOf(layer);
  if (inner.every((name) => name === undefined)) return own;
  if (own === undefined && inner.length === 1) return inner[0];
  return `${own ?? ''}(${inner.map((name) => name ?? '_').join(', ')})`;
}

function nameOf(item: Weighted): string | undefined {
  if (!isLayer(item)) return undefined;
  return item.layers ? givenNameOf(item) : nameWithInnerNamesOf(item);
}

/** Whether its weights are saved as an array. */
export const isList = (item: Weighted): boolean =>
  isLayer(item) ? item.layers !== undefined : Array.isArray(item);

/** Nothing for a variable, or a layer that is no model. */
export function partsOf({ path, content }: Part<Weighted>): Part<Weighted>[] | undefined {
  if (isVariable(content)) return undefined;
  const items = isLayer(content) ? content.layers && weightedLayers(content.layers) : content;
  if (Array.isArray(items))
    return items.map((item, i) => ({ path: [...path, i], name: nameOf(item), content: item }));
  return (
    items && Object.entries(items).map(([key, item]) => ({ path: [...path, key], content: item }))
  );
}

export function layerNamesIn(model: Part<Weighted>): [path: string, name: string][] {
  return (partsOf(model) ?? []).flatMap((part) => {
    const inner = layerNamesIn(part);
    return part.name === undefined ? inner : [[formatPath(part.path), part.name], ...inner];
  });
}
