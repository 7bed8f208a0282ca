// How a model's layers are connected. Nested models are flattened, and layers that change nothing at
// inference are left out, since a model is often served without them.

import { CheckpointError } from '../../base/error.js';
import { addToGroup, groupBy } from '../../base/group.js';
import { formatPath } from '../../tree/table.js';
import {
  givenNameOf,
  inOrderOfCreation,
  layersOf,
  type ModelPlace,
  type Place,
  placesIn,
} from './layers.js';
import type { TfLayer } from './types.js';

/** A Node is one use of a layer. Checkpoints store the nodes as JSON, each after those that feed it. */
interface Node {
  /** The layer's class and settings. */
  readonly kind: string;
  readonly from: readonly number[];
  /** The path of a layer that has weights. */
  readonly layer?: string;
  /** The given name of any other. */
  readonly name?: string;
  /** The graphs of the models that a layer wraps, if the order of their weights depends on how they were built. */
  readonly wraps?: string;
}

/** What is used of a model's symbolic tensors. */
interface SymbolicTensor {
  readonly sourceLayer: TfLayer & { inboundNodes: { inputTensors: SymbolicTensor[] }[] };
  readonly nodeIndex: number;
  readonly tensorIndex?: number;
}

/** The layers of a model that have weights, each with its node's fields or its own layers. */
type Members = ReadonlyMap<TfLayer | undefined, Members | Pick<Node, 'layer' | 'wraps'>>;

const IDLE = /^(Dropout|SpatialDropout1D|AlphaDropout|Gaussian(Noise|Dropout))$/;

/** The settings that tell branches of the same shapes apart. Changing the list unmatches stored graphs. */
const SETTINGS = ['strides', 'dilationRate', 'padding', 'poolSize', 'cropping', 'goBackwards'];

function kindOf(layer: TfLayer): string {
  const fields = Object(layer);
  const shapes = layer.weights.map((weight) => weight.read().shape.join('x')).sort();
  const settings = SETTINGS.map((key) => fields[key] || '');
  const activation = fields.activation?.getClassName?.();
  return [layer.getClassName(), activation, ...settings, ...shapes].filter(Boolean).join(' ');
}

export class Graph {
  readonly nodes: Node[] = [];
  /** For each node, the first node of its model. */
  readonly #roots: number[] = [];
  readonly #uses = new Map<string | undefined, number[]>();

  /** The graph of the models in a place. */
  static of(place: ModelPlace): Graph {
    const graph = new Graph();
    const membersOf = ({ children = [] }: ModelPlace): Members =>
      new Map(children.map((one) => [one.layer, one.children ? membersOf(one) : fieldsOf(one)]));
    const visit = (one: ModelPlace): void => {
      const root = { kind: formatPath(one.path), name: one.name, from: [] };
      if (one.layer && one.children) graph.#addModel(one.layer, root, membersOf(one));
      else if (one.children) one.children.forEach(visit);
      else if (fieldsOf(one).wraps) graph.#add({ ...root, ...fieldsOf(one) });
    };
    const fieldsOf = ({ path, wrapped = [] }: ModelPlace): Pick<Node, 'layer' | 'wraps'> => ({
      layer: formatPath(path),
      wraps: wrapped.map((model) => Graph.#ofWrapped(model)).join('') || undefined,
    });
    visit(place);
    return graph;
  }

  /** A wrapper's weights are numbered as they were made. That is certain only if the graph or names fix the order. */
  static #ofWrapped(model: TfLayer): string {
    const leavesOf = (layer: TfLayer): TfLayer[] => layersOf(layer)?.flatMap(leavesOf) ?? [layer];
    const leaves = inOrderOfCreation([...new Set(leavesOf(model))]);
    const membersOf = (layer: TfLayer): Members =>
      new Map(layersOf(layer)?.map((one) => [one, layersOf(one) ? membersOf(one) : fieldsOf(one)]));
    const fieldsOf = (one: TfLayer) =>
      leaves.includes(one) ? { layer: `${leaves.indexOf(one)}` } : {};
    const graph = new Graph();
    graph.#addModel(model, { kind: '', from: [] }, membersOf(model));
    const alike = groupBy([...leaves.keys()], (i) =>
      JSON.stringify([
        givenNameOf(leaves[i]),
        leaves[i].weights.map((one) => one.read().shape).sort(),
      ]),
    );
    return [...alike.values()].every((group) => graph.#isChain(group.map(String)))
      ? ''
      : JSON.stringify(graph.nodes.map(({ kind, from, layer }) => [kind, from, layer]));
  }

  /** Reads what {@link record} gave. */
  static parse(record: unknown = '[]'): Graph {
    const graph = new Graph();
    try {
      for (const node of JSON.parse(record as string) as Node[]) {
        if (!node.from.every((index) => Number.isInteger(index) && graph.nodes[index]))
          throw new Error('a node comes before its inputs');
        graph.#add(node);
      }
    } catch (cause) {
      throw new CheckpointError('CORRUPT', 'The saved layerGraph is no graph of layers', { cause });
    }
    return graph;
  }

  get isKnown(): boolean {
    return this.nodes.length > 0;
  }

  /** The graph as text, or nothing if the order of the layers in `place` says as much. */
  record(place: Place): string | undefined {
    const layers = placesIn(place).flatMap(({ children, path }) =>
      children ? [] : formatPath(path),
    );
    const isPlain = this.#isChain(layers) && this.nodes.every(({ wraps }) => !wraps);
    return isPlain ? undefined : JSON.stringify(this.nodes);
  }

  wrappedBy(layer: string): string | undefined {
    return this.nodes[this.#uses.get(layer)?.[0] as number]?.wraps;
  }

  /** Whether one layer's output reaches another. Gives nothing unless both are in one model. */
  feeds(first: string, second: string): boolean | undefined {
    const [starts, ends] = [this.#uses.get(first), this.#uses.get(second)];
    if (!starts || !ends || this.#roots[starts[0]] !== this.#roots[ends[0]]) return undefined;
    const reached = new Set(ends);
    for (const index of reached) {
      if (this.nodes[index].layer === first) return true;
      for (const input of this.nodes[index].from) if (input >= starts[0]) reached.add(input);
    }
    return false;
  }

  #isChain(layers: readonly string[]): boolean {
    return layers.every((layer, i) => i === 0 || this.feeds(layers[i - 1], layer) !== false);
  }

  #add(node: Node): number {
    const index = this.nodes.push(node) - 1;
    this.#roots.push(this.#roots[node.from[0]] ?? index);
    addToGroup(this.#uses, node.layer, index);
    return index;
  }

  #addModel(model: TfLayer, root: Node, members: Members): void {
    const from = [this.#add(root)];
    const inputs = ((Object(model).inputs ?? []) as SymbolicTensor[]).map(({ sourceLayer }, i) =>
      this.#add({ kind: `input ${i}`, name: givenNameOf(sourceLayer), from }),
    );
    const last = this.#apply(model, inputs.length > 0 ? inputs : from, members);
    const count = Object(model).outputs?.length ?? 0;
    this.#add({ kind: 'outputs', from: Array.from({ length: count }, (_, i) => last(i)) });
  }

  /** Adds one use of a layer. Gives a function for the node of each of its outputs. */
  #apply(
    layer: TfLayer,
    from: number[],
    member: ReturnType<Members['get']>,
  ): (output: number) => number {
    const layers = layersOf(layer);
    if (!layers) {
      const kind = kindOf(layer);
      if (IDLE.test(kind) || kind === 'Activation linear') return () => from[0];
      const fields = member && 'layer' in member ? member : { name: givenNameOf(layer) };
      const node = this.#add({ kind, from, ...fields });
      return (output) => (output ? this.#add({ kind: `output ${output}`, from: [node] }) : node);
    }
    const apply = (one: TfLayer, inputs: number[]) =>
      this.#apply(one, inputs, (member as Members | undefined)?.get(one));
    const { inputs, outputs } = layer as unknown as Record<string, SymbolicTensor[] | undefined>;
    // A Sequential takes over the tensors of a model that comes first in it. A custom layer has no graph.
    if ('add' in layer || !inputs || !outputs) {
      const [last] = layers.reduce((flow, one) => [apply(one, flow)(0)], from);
      return () => last;
    }
    const uses = new Map<object, (output: number) => number>();
    const nodeOf = (tensor: SymbolicTensor): number => {
      if (inputs.includes(tensor)) return from[inputs.indexOf(tensor)] ?? from[0];
      const use = tensor.sourceLayer.inboundNodes[tensor.nodeIndex];
      const output = uses.get(use) ?? apply(tensor.sourceLayer, use.inputTensors.map(nodeOf));
      uses.set(use, output);
      return output(tensor.tensorIndex ?? 0);
    };
    const results = outputs.map(nodeOf);
    return (output) => results[output];
  }
}

type Both<T> = readonly [own: T, saved: T];

/**
 * Gives the saved layer for each layer whose place in the graph is certain. Two nodes are the same if each
 * is the only one of its side that is computed in that way. Their inputs are then the same too, in order.
 * `labels` have what else must be equal in layers with weights.
 */
export function matchGraphs(
  graphs: Both<Graph>,
  labels: Both<ReadonlyMap<string, unknown>>,
): Map<string, string> {
  if (!graphs[1].isKnown) return new Map();
  const [own, saved] = graphs.map(({ nodes }) => nodes);
  const [names, savedNames] = [own, saved].map((nodes) => new Set(nodes.map(({ name }) => name)));
  const numbers = new Map<string, number>();
  const [nodesOf, savedNodesOf] = [own, saved].map((nodes, side) => {
    const computations: number[] = [];
    for (const { kind, from, layer, name } of nodes) {
      const label = (names.has(name) && savedNames.has(name) && name) || kind;
      const text = JSON.stringify([
        label,
        labels[side].get(layer as string),
        from.map((input) => computations[input]),
      ]);
      if (!numbers.has(text)) numbers.set(text, numbers.size);
      computations.push(numbers.get(text) as number);
    }
    return groupBy([...nodes.keys()], (index) => computations[index]);
  });
  const partners = own.map(() => new Set<number>());
  for (const [computation, [index, rival]] of nodesOf) {
    const others = savedNodesOf.get(computation);
    if (rival === undefined && others?.length === 1) partners[index].add(others[0]);
  }
  const pairs = new Map<string, [string, string]>();
  for (let index = own.length - 1; index >= 0; index--) {
    for (const partner of partners[index]) {
      for (const [i, input] of own[index].from.entries())
        partners[input].add(saved[partner].from[i]);
      const [layer, savedLayer] = [own[index].layer, saved[partner].layer];
      if (layer && savedLayer) pairs.set(JSON.stringify([layer, savedLayer]), [layer, savedLayer]);
    }
  }
  // A layer that only one side shares has two partners.
  const all = [...pairs.values()];
  const [byLayer, bySavedLayer] = [0, 1].map((side) => groupBy(all, (pair) => pair[side]));
  return new Map(
    all.filter(
      ([layer, savedLayer]) =>
        byLayer.get(layer)?.length === 1 && bySavedLayer.get(savedLayer)?.length === 1,
    ),
  );
}
