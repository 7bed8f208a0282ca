// Finds for each layer of a model the saved weights that belong to it.
import type { Problem } from '../../base/error.js';
import { formatPath } from '../../tree/node.js';
import { childrenOf, isList, type LayerNames, type Path, type Place } from './layer-names.js';
import { type Likeness, matchLayers, type Outline } from './match-layers.js';
import { type Weighted, type WeightTree, weightsOf } from './weights.js';

/** A layer or a lone variable, with the part of the saved tree that it is to get. */
export interface Pair {
  readonly path: Path;
  readonly savedPath: Path;
  /** Its own name, and those of the models that it is in. */
  readonly names: readonly string[];
  readonly variables: WeightTree;
  readonly values: unknown;
}

type Own = Place<Weighted>;
type Saved = Place<unknown>;

export class Pairing {
  readonly pairs: Pair[] = [];
  /** What only the model has, and what only the checkpoint has. */
  readonly missing: Problem[] = [];
  readonly unused: Problem[] = [];
  readonly #savedNames: LayerNames;
  readonly #likeness: Likeness;

  constructor(model: Weighted, saved: unknown, savedNames: LayerNames, likeness: Likeness) {
    this.#savedNames = savedNames;
    this.#likeness = likeness;
    this.#visit({ path: ['model'], content: model }, { path: ['model'], content: saved }, []);
  }

  #visit(own: Own, saved: Saved, names: readonly string[]): void {
    const children = childrenOf(own);
    if (isList(own.content) && Array.isArray(saved.content)) this.#visitModel(own, saved);
    else if (children && !isList(own.content) && saved.content?.constructor === Object)
      this.#visitObject(children, saved);
    else {
      const [variables, values] = [weightsOf(own.content), saved.content];
      this.pairs.push({ path: own.path, savedPath: saved.path, names, variables, values });
    }
  }

  #visitModel(own: Own, saved: Saved): void {
    const outlineOf = (place: Own): Outline<Own> => ({
      place,
      inner: isList(place.content) ? childrenOf(place)?.map(outlineOf) : undefined,
    });
    const savedOutlineOf = (place: Saved): Outline<Saved> => ({
      place,
      inner: Array.isArray(place.content)
        ? this.#savedChildrenOf(place).map(savedOutlineOf)
        : undefined,
    });
    const { matches, unused } = matchLayers(outlineOf(own), savedOutlineOf(saved), this.#likeness);
    const isNestedAlike = this.#likeness === 'same' ? nestingCheck() : () => true;
    for (const [{ place, name, names }, savedLayer] of matches) {
      if (!savedLayer) this.missing.push(onlyIn('model', place, name));
      else if (isNestedAlike(place.path, savedLayer.place.path))
        this.#visit(place, savedLayer.place, names);
      else {
        const message = `is nested otherwise in the checkpoint, at ${formatPath(savedLayer.place.path)}`;
        this.missing.push({ path: formatPath(place.path), message });
      }
    }
    for (const { place, name } of unused) this.unused.push(onlyIn('checkpoint', place, name));
  }

  #visitObject(children: readonly Own[], saved: Saved): void {
    const byKey = new Map(this.#savedChildrenOf(saved).map((place) => [place.path.at(-1), place]));
    for (const child of children) {
      const counterpart = byKey.get(child.path.at(-1));
      byKey.delete(child.path.at(-1));
      if (counterpart) this.#visit(child, counterpart, []);
      else this.missing.push(onlyIn('model', child));
    }
    for (const place of byKey.values()) this.unused.push(onlyIn('checkpoint', place));
  }

  #savedChildrenOf({ path: outer, content: items }: Saved): Saved[] {
    const entries = Array.isArray(items) ? [...items.entries()] : Object.entries(items as object);
    return entries.map(([key, content]) => {
      const path = [...outer, key];
      return { path, name: this.#savedNames[formatPath(path)], content };
    });
  }
}

/** Gives a test that matched layers are equally deep, and that siblings are so on both sides. */
function nestingCheck(): (path: Path, savedPath: Path) => boolean {
  const [savedParents, parents] = [new Map<string, string>(), new Map<string, string>()];
  return (path, savedPath) => {
    const [parent, savedParent] = [path, savedPath].map((one) => formatPath(one.slice(0, -1)));
    if (!savedParents.has(parent) && !parents.has(savedParent)) {
      savedParents.set(parent, savedParent);
      parents.set(savedParent, parent);
    }
    return path.length === savedPath.length && savedParents.get(parent) === savedParent;
  };
}

function onlyIn(side: string, { path }: Saved, name?: string): Problem {
  const layer = name === undefined ? '' : `the layer ${JSON.stringify(name)} `;
  return { path: formatPath(path), message: `${layer}is only in the ${side}` };
}
