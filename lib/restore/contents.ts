import { CheckpointError } from '../base/error.js';
import { callEngine } from '../engine/engine.js';
import type { Damage, Opened } from '../engine/read-binding.js';
import type { Files } from '../formats/files.js';
import { parseTime } from '../formats/orbax/layout.js';
import { type ForeignFormat, toTree } from '../formats/stored-tree.js';
import { parseTreeFile } from '../formats/tensorkeep/tree-file-reader.js';
import { parseOwnArrayType } from '../formats/zarr/document.js';
import type { Node, Tree, Value } from '../tree/node.js';
import { mapTree, mendRefs } from '../tree/paths.js';
import type { ArrayStore } from './array-store.js';

/** What a checkpoint is stored as. A step that both Orbax and tensorkeep wrote to is `'orbax'`. */
export type Format = 'tensorkeep' | ForeignFormat;

/** What an open checkpoint holds, whoever wrote it. */
export interface Contents {
  readonly format: Format;
  /** Its array nodes index the arrays of the stores, numbered through. */
  readonly tree: Tree;
  readonly stores: readonly ArrayStore[];
  readonly metadata: Tree;
  readonly committedAt: Date | undefined;
  readonly storedBytes: number;
  /** By default, only our own format has them. */
  readonly hasChecksums?: boolean;
  /** The directory that was opened, if one of its files was taken for the model. */
  readonly folder?: Files;
  /** What is not within a store. */
  readonly damage: readonly Damage[];
}

export function ownContents(opened: Opened): Contents {
  const types = opened.documents.map(parseOwnArrayType);
  for (const { shape } of types) Object.freeze(shape); // So that their tensors can share them.
  const names = opened.names.split('\0').slice(0, -1);
  if (names.length !== opened.documentOf.length)
    throw new CheckpointError('CORRUPT', 'The index has a key with a NUL in it');

  // Before anything is allocated for an array, its chunks have to exist.
  callEngine('', (addon) => addon.setArrays(opened.handle, types));
  const indexOf = new Map<string, number>();
  for (let index = 0; index < names.length; index++) indexOf.set(names[index], index);
  const { tree, metadata } = parseTreeFile(opened.tree, (name) => {
    const index = indexOf.get(name);
    if (index === undefined) return undefined;
    const { shape, dtype } = types[opened.documentOf[index]];
    return { shape, dtype, index };
  });
  const { handle, documentOf: typeOf, storedSizes, storedBytes, damage } = opened;
  return {
    format: 'tensorkeep',
    tree,
    stores: [{ handle, types, typeOf, storedSizes, damage, prefix: '' }],
    metadata,
    committedAt: parseTime(opened.stepText.toString('latin1', 0, 4096), 'commit'),
    storedBytes,
    damage: [],
  };
}

export interface OpenItem extends Contents {
  readonly name: string;
  readonly directory: string;
}

/** A step as one tree: that of its only item, or an object of its items by name. */
export function joinItems(
  items: readonly OpenItem[],
  step: Pick<Contents, 'committedAt' | 'storedBytes' | 'damage'> & {
    readonly metadata: unknown;
    readonly isSealed: boolean;
  },
): Contents {
  let values: Value[] = [];
  const stores: ArrayStore[] = [];
  const roots = items.map((item) => {
    const arrays = stores.reduce((sum, { typeOf }) => sum + typeOf.length, 0);
    const root = mapTree(item.tree.root, (node) => {
      if (node.type === 'array') return { ...node, index: node.index + arrays };
      return node.type === 'value' ? { ...node, index: node.index + values.length } : node;
    });
    values = values.concat(item.tree.values);
    stores.push(...item.stores.map((store) => ({ ...store, prefix: `${item.directory}/` })));
    return root;
  });
  const all: Node = {
    type: 'keyed',
    kind: 'Object',
    keys: items.map(({ name }) => name),
    children: roots,
  };
  const own = items.find(({ format }) => format === 'tensorkeep');
  // The seal of a step covers its JSON items.
  const isOurs = items.every(
    ({ format, stores }) =>
      format === 'tensorkeep' || (step.isSealed && stores[0].typeOf.length === 0),
  );
  return {
    committedAt: step.committedAt,
    damage: step.damage,
    format: isOurs ? 'tensorkeep' : 'orbax',
    tree: { root: items.length === 1 ? roots[0] : mendRefs(all), values },
    stores,
    // Our items have the step's metadata as it was given, and not only as JSON.
    metadata:
      (isOurs && own) || Object.keys(Object(step.metadata)).length === 0
        ? (own ?? items[0]).metadata
        : toTree(step.metadata),
    storedBytes: items.reduce((sum, { storedBytes }) => sum + storedBytes, step.storedBytes),
  };
}
