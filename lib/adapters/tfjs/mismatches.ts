// Whether what was saved fits a model and its optimizer. Nothing here changes either.
import { CheckpointError, invalidArgument, listProblems, type Problem } from '../../base/error.js';
import { Tensor } from '../../base/tensor.js';
import { reportPartial } from '../../restore/fit.js';
import type { RestoreOptions } from '../../restore/restore.js';
import { flatten } from '../../tree/flatten.js';
import { matchTemplate } from '../../tree/match.js';
import { formatPath } from '../../tree/node.js';
import { CONTEXT } from './match-layers.js';
import type { OptimizerState, OptimizerTree } from './optimizer.js';
import type { Pair, Pairing } from './pairing.js';
import type { TfVariable } from './types.js';
import { variablesIn } from './weights.js';

export const weightsAlone = 'or pass null as the optimizer to restore the weights alone';

function differences(saved: unknown, template: unknown): Problem[] {
  const { root, objects } = flatten(saved, CONTEXT);
  const nonTensor = objects.find((leaf) => !(leaf instanceof Tensor));
  if (nonTensor) {
    const expected = 'a Tensor, as restore() gives without a template';
    throw invalidArgument('Each tensor given to load()', expected, nonTensor);
  }
  return [...matchTemplate(root, template, 'like').problems];
}

export function mismatchesOf({ path, values, variables }: Pair): Problem[] {
  return differences({ _: values }, { _: variables }).map((problem) => ({
    ...problem,
    path: formatPath(path) + problem.path?.slice(1),
  }));
}

/** A layer is taken whole or not at all: a head's bias means nothing without its kernel. */
export function fittingPairs(
  pairing: Pairing,
  partial: NonNullable<RestoreOptions['partial']>,
): Pair[] {
  const mismatched = new Set(pairing.pairs.filter((pair) => mismatchesOf(pair).length > 0));
  const problems = [
    ...[...mismatched].flatMap(mismatchesOf),
    ...pairing.missing,
    ...pairing.unused,
  ];
  if (mismatched.size === pairing.pairs.length) {
    const message = `${CONTEXT}: it has no layer in common with the checkpoint.`;
    throw new CheckpointError('MISMATCH', message + listProblems(problems), { problems });
  }
  const pathsOf = (some: Problem[], side: 'path' | 'savedPath'): string[] => [
    ...[...mismatched].map((pair) => formatPath(pair[side])),
    ...some.map(({ path }) => path as string),
  ];
  if (typeof partial === 'function') {
    const missing = pathsOf(pairing.missing, 'path');
    reportPartial(partial, { missing, unused: pathsOf(pairing.unused, 'savedPath') }, CONTEXT);
  } else if (problems.length > 0) {
    const message = `The model is restored in part.${listProblems(problems)}`;
    process.emitWarning(new CheckpointError('MISMATCH', message, { problems }));
  }
  return pairing.pairs.filter((pair) => !mismatched.has(pair));
}

/** For a tree with no names: warns if named layers could have been swapped without a mismatch. */
export function warnOfLookalikes(pairs: readonly Pair[]): void {
  const firstOfShape = new Map<string, Pair>();
  for (const pair of pairs) {
    const shapes = JSON.stringify([...variablesIn(pair.variables)].map(([, { shape }]) => shape));
    const first = firstOfShape.get(shapes) ?? pair;
    firstOfShape.set(shapes, first);
    if (shapes === '[]' || String(first.names) === String(pair.names)) continue;
    process.emitWarning(
      `The saved tree has no layerNames, so layers go by position. ${formatPath(first.path)} and ${formatPath(pair.path)} have the same shapes, and must be in the order in which they were saved`,
      { code: 'TENSORKEEP_NO_LAYER_NAMES' },
    );
    return;
  }
}

/** The optimizer's state as it would be if the layers had been in the model's order. */
export function movedState(
  state: OptimizerTree<Tensor>,
  pairs: readonly Pair[],
): OptimizerTree<Tensor> {
  const moves = new Map<string | null, { weight: string; layer: number; layers: number[] }>();
  const layersWith = new Map<TfVariable, number[]>(); // Several, if a layer is shared.
  for (const [layer, { path, savedPath, variables }] of pairs.entries()) {
    for (const [inner, variable] of variablesIn(variables)) {
      const layers = layersWith.get(variable) ?? [];
      layersWith.set(variable, layers);
      layers.push(layer);
      const weight = formatPath([...path, ...inner]);
      moves.set(formatPath([...savedPath, ...inner]), { weight, layer, layers });
    }
  }
  const newPathOf = (weight: string | null): string | null => moves.get(weight)?.weight ?? null;
  const sorted = <T>(items: readonly T[], layerOf: (item: T) => number | undefined): T[] =>
    items
      .map((item) => ({ item, layer: layerOf(item) ?? 0 }))
      .sort((a, b) => a.layer - b.layer)
      .map(({ item }) => item);
  const movedPaths = (paths: readonly string[]): string[] =>
    sorted(paths, (path) => moves.get(path)?.layer).map(newPathOf) as string[];
  // A shared weight has one slot for each of its places, all under one path and with equal values.
  const slots = sorted(state.slots, ({ weight }) => moves.get(weight)?.layers.shift());
  return {
    ...state,
    trainable: movedPaths(state.trainable),
    ...(state.frozen && { frozen: movedPaths(state.frozen) }),
    slots: slots.map((slot) => ({ ...slot, weight: newPathOf(slot.weight) })),
  };
}

export function optimizerProblems(saved?: OptimizerTree<Tensor>, own?: OptimizerState): Problem[] {
  const problem = (message: string): Problem[] => [{ path: 'optimizer', message }];
  if (!saved && !own) return [];
  if (!own) return problem(`the model has none; compile it first, ${weightsAlone}`);
  if (saved?.name !== own.name || !Array.isArray(saved.slots)) {
    return problem(
      `the checkpoint has ${saved?.name ?? 'none'}, the model ${own.name}; use the same, ${weightsAlone}`,
    );
  }
  const template = own.template(saved);
  if (saved.slots.length > 0 && !own.trainsTheSameAs(saved)) {
    return problem(`it trained other weights; freeze the same layers, ${weightsAlone}`);
  }
  return differences({ optimizer: saved }, { optimizer: template });
}
