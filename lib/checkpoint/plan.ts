import { callEngine, engine } from '../engine/engine.js';
import { TextParts } from '../format/json.js';
import {
  type Document,
  layOutForOrbax,
  type OrbaxLayout,
  stringsDocument,
} from '../format/orbax.js';
import { type OrbaxValueType, orbaxScalars, orbaxValueType } from '../format/orbax-value.js';
import { encodeStructure, treeDocument } from '../format/tree-file-writer.js';
import { type ArrayType, planArrayType } from '../format/zarr.js';
import { limits } from '../support/limits.js';
import { byteSize } from '../tensor/shape.js';
import type { FlatTree } from '../tree/flatten.js';
import { type Node, sameStructure, type Tree } from '../tree/node.js';

/** All about a save that follows from the tree's structure. It holds none of the caller's data. */
export class Plan {
  readonly handle: number;
  /** Of the tensors. */
  readonly bytes: number;
  readonly leafCount: number;
  readonly #root: Node;
  readonly #valueTypes: readonly OrbaxValueType[];
  readonly #compress: boolean;
  readonly #layout: Pick<OrbaxLayout, 'scalars' | 'strings'>;
  readonly #structure: readonly Buffer[];

  constructor(root: Node, valueTypes: readonly OrbaxValueType[], compress: boolean) {
    const { arrays, scalars, strings, treeDocument: orbaxTree } = layOutForOrbax(root, valueTypes);
    this.#root = root;
    this.#valueTypes = valueTypes;
    this.#compress = compress;
    this.#layout = { scalars, strings };
    this.#structure = encodeStructure(root, arrays);
    this.bytes = arrays.reduce((sum, array) => sum + byteSize(array), 0);
    this.leafCount = arrays.length + valueTypes.length;

    const stored = [...arrays, ...scalars];
    const types: ArrayType[] = [];
    const typeNumbers = new Map<string, number>();
    const typeOf = Uint32Array.from(stored, (spec) => {
      const key = `${spec.dtype}:${spec.shape}`;
      if (!typeNumbers.has(key))
        typeNumbers.set(key, types.push(planArrayType(spec, compress)) - 1);
      return typeNumbers.get(key) as number;
    });
    const text = new TextParts("The tree's paths", limits.treeFileBytes);
    for (const { name } of stored) text.add(`${name}\0`);
    const names = Buffer.concat(text.finish());
    this.handle = callEngine('Cannot save the tree', (addon) =>
      addon.createPlan({ names, types, typeOf, documents: [orbaxTree] }),
    );
  }

  fits(root: Node, valueTypes: readonly OrbaxValueType[], compress: boolean): boolean {
    return (
      compress === this.#compress &&
      sameStructure(root, this.#root) &&
      valueTypes.every((type, i) => type === this.#valueTypes[i])
    );
  }

  /** The bytes of each array of the plan. */
  viewsOf({ views, values }: FlatTree): ArrayBufferView[] {
    return views.concat(orbaxScalars(this.#layout.scalars.map(({ index }) => values[index])));
  }

  /** The files that depend on the tree's values. */
  documentsOf({ values }: Tree, metadata: Tree): Document[] {
    const { strings } = this.#layout;
    const tree = treeDocument(this.#structure, values, metadata);
    return strings.length === 0 ? [tree] : [tree, stringsDocument(strings, values)];
  }
}

const MOST_CACHED_PLANS = 8;
const MOST_CACHED_LEAVES = 200_000;

/** Newest first. A training run saves one structure over and over, and planning blocks it. */
const cache: Plan[] = [];

/** Calls `use` with a plan for the tree, which is valid during that call. */
export function withPlan<T>({ root, values }: Tree, compress: boolean, use: (plan: Plan) => T): T {
  const valueTypes = values.map(orbaxValueType);
  const at = cache.findIndex((cached) => cached.fits(root, valueTypes, compress));
  const plan = at === -1 ? new Plan(root, valueTypes, compress) : cache.splice(at, 1)[0];
  try {
    return use(plan);
  } finally {
    cache.unshift(plan);
    let leaves = 0;
    const firstExcess = cache.findIndex(({ leafCount }, i) => {
      leaves += leafCount;
      return i === MOST_CACHED_PLANS || leaves > MOST_CACHED_LEAVES;
    });
    if (firstExcess !== -1)
      for (const { handle } of cache.splice(firstExcess)) engine().dropPlan(handle);
  }
}
