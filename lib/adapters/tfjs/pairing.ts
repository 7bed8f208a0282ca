// Finds for each layer of a model the saved weights that belong to it.
import { CheckpointError, type Problem } from '../../base/error.js';
import { formatPath } from '../../tree/node.js';
import { isList, type LayerNames, type Part, type Path, partsOf } from './layer-names.js';
import { type Positions, positionsInChangedModel, positionsInSameModel } from './positions.js';
import { type Weighted, type WeightTree, weightsOf } from './weights.js';

export const CONTEXT = 'Cannot restore the model';

/** A layer or a lone variable, with the part of the saved tree that it is to get. */
export interface Pair {
  readonly path: Path;
  readonly savedPath: Path;
  /** Its own, and those of the models that it is in. */
  readonly names: readonly string[];
  readonly variables: WeightTree;
  readonly values: unknown;
}

type Own = Part<Weighted>;
type Saved = Part<unknown>;

/** The parts of a model and of its saved tree at one level, and how they go together. */
interface Level {
  readonly parts: readonly Own[];
  readonly savedParts: readonly Saved[];
  readonly positions: Positions;
}

const namesOf = (parts: readonly Part<unknown>[]) => parts.map(({ name }) => name);

export class Pairing {
  readonly pairs: Pair[] = [];
  /** What only the model has, and what only the checkpoint has. */
  readonly missing: Problem[] = [];
  readonly unused: Problem[] = [];
  readonly #savedNames: LayerNames;
  readonly #pairLayers: (parts: Own[], savedParts: Saved[]) => Level;

  /** @param kind Whether this is the model that was saved, or one that was made from it. */
  constructor(model: Weighted, saved: unknown, savedNames: LayerNames, kind: 'same' | 'changed') {
    this.#savedNames = savedNames;
    this.#pairLayers = kind === 'same' ? this.#inSameModel : this.#inChangedModel;
    this.#visit({ path: ['model'], content: model }, { path: ['model'], content: saved }, []);
  }

  #visit(own: Own, saved: Saved, outerNames: readonly string[]): void {
    const names = own.name === undefined ? outerNames : [...outerNames, own.name];
    const level = this.#levelOf(own, saved);
    if (!level) {
      const [variables, values] = [weightsOf(own.content), saved.content];
      this.pairs.push({ path: own.path, savedPath: saved.path, names, variables, values });
      return;
    }
    const only = ({ path, name }: Part<unknown>, where: string): Problem => ({
      path: formatPath(path),
      message: `${name === undefined ? '' : `the layer ${JSON.stringify(name)} `}is only in the ${where}`,
    });
    for (const [i, part] of level.parts.entries()) {
      const position = level.positions[i];
      if (position === undefined) this.missing.push(only(part, 'model'));
      else this.#visit(part, level.savedParts[position], names);
    }
    const taken = new Set(level.positions);
    for (const [i, part] of level.savedParts.entries())
      if (!taken.has(i)) this.unused.push(only(part, 'checkpoint'));
  }

  /** Nothing unless both are containers of one kind. */
  #levelOf(own: Own, saved: Saved): Level | undefined {
    const parts = partsOf(own);
    if (!parts) return undefined;
    if (isList(own.content)) {
      if (!Array.isArray(saved.content)) return undefined;
      return this.#pairLayers(parts, this.#savedPartsOf(saved));
    }
    if (saved.content?.constructor !== Object) return undefined;
    const savedParts = this.#savedPartsOf(saved);
    const byKey = new Map(savedParts.map(({ path }, i) => [path.at(-1), i]));
    return { parts, savedParts, positions: parts.map(({ path }) => byKey.get(path.at(-1))) };
  }

  #savedPartsOf({ path: outer, content: items }: Saved): Saved[] {
    const entries = Array.isArray(items) ? [...items.entries()] : Object.entries(items as object);
    return entries.map(([key, content]) => {
      const path = [...outer, key];
      return { path, name: this.#savedNames[formatPath(path)], content };
    });
  }

  #inSameModel(parts: Own[], savedParts: Saved[]): Level {
    const positions = positionsInSameModel(namesOf(parts), namesOf(savedParts));
    return { parts, savedParts, positions };
  }

  /** A base is often nested under its new head. So a model that one side lacks stands for its layers. */
  #inChangedModel(parts: Own[], savedParts: Saved[]): Level {
    const [names, savedNames] = [namesOf(parts), namesOf(savedParts)];
    const isIn = (all: readonly unknown[], name?: string): boolean =>
      name !== undefined && all.includes(name);
    const nested = parts.filter(({ name, content }) => isList(content) && !isIn(savedNames, name));
    const savedNested = savedParts.filter(
      ({ name, content }) => Array.isArray(content) && !isIn(names, name),
    );
    if ((nested.length === 0) !== (savedNested.length === 0)) {
      return this.#inChangedModel(
        parts.flatMap((part) => (nested.includes(part) ? (partsOf(part) ?? []) : part)),
        savedParts.flatMap((part) =>
          savedNested.includes(part) ? this.#savedPartsOf(part) : part,
        ),
      );
    }
    const positions = positionsInChangedModel(names, savedNames);
    if (positions) return { parts, savedParts, positions };
    const list = (all: typeof names): string => all.map((name) => name ?? '_').join(', ');
    throw new CheckpointError(
      'MISMATCH',
      `${CONTEXT}: it has the layers (${list(names)}) and the checkpoint (${list(savedNames)}), which leaves open how those with no name go together; ` +
        'restore the model as it was saved, and build the new one from its layers',
    );
  }
}
