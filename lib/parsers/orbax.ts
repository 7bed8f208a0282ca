// Checkpoints that Orbax wrote.

import { CheckpointError } from '../base/error.js';
import { limits } from '../base/options.js';
import { describe } from '../base/text.js';
import { fileNames } from '../engine/engine.js';
import type { Budget } from '../format/budget.js';
import type { Catalog } from '../format/catalog.js';
import { type Files, fieldsOf, LAST_FILE_MISSING, readJson } from '../format/files.js';
import { malformed } from '../format/json.js';
import { ARRAY_NOTES_FILE } from '../format/orbax-layout.js';
import {
  type Parsed,
  PythonValue,
  type StoredArray,
  tooDeep,
  toSafeNumber,
} from '../format/stored-tree.js';
import { lastNameOf, parentOf } from '../storage/location.js';
import { type Locate, locateFiles, ZARR_DOCUMENTS, ZarrStore } from './zarr-store.js';

/** Costs in a budget's objects. A leaf's includes the records of its array. */
const COST = { leaf: 12, branch: 6 };

/** The implementations of a tree's PRNG keys, by the names of their arrays. */
export async function readKeys(files: Files, catalog: Catalog): Promise<Map<string, string>> {
  const keys = new Map<string, string>();
  const [file] = await files.find([ARRAY_NOTES_FILE]);
  if (file.kind !== 'file') return keys;
  catalog.countFile(file);
  const { array_metadatas: entries } = fieldsOf(await readJson(files, file));
  for (const entry of Array.isArray(entries) ? entries : []) {
    const { param_name: name, ext_metadata: notes } = fieldsOf(fieldsOf(entry).array_metadata);
    const { random_key_impl: implementation } = fieldsOf(notes);
    if (typeof name === 'string' && typeof implementation === 'string')
      keys.set(name, implementation);
  }
  return keys;
}

interface Branch {
  isList?: boolean;
  leaf?: { value: unknown };
  readonly children: Map<string, Branch>;
}

interface Leaf {
  readonly branch: Branch;
  /** The keys on the way to it, joined. */
  readonly name: string;
  readonly type: unknown;
  readonly isSkipped: boolean;
}

/** Tuples become arrays, and None `null`. */
const EMPTY_VALUES = new Map<unknown, unknown>([
  ['None', null],
  ['NamedTuple', new PythonValue(null, 'NamedTuple')],
  ['Dict', {}],
  ['List', []],
  ['Tuple', new PythonValue([], 'Tuple')],
]);

function assemble({ leaf, isList, children }: Branch): unknown {
  if (leaf && children.size > 0) throw malformed(fileNames().orbaxTree, 'a leaf has children');
  if (leaf) return leaf.value;
  if (!isList) return new Map(Array.from(children, ([key, child]) => [key, assemble(child)]));
  return Array.from(children, (_, i) => {
    const child = children.get(String(i));
    if (child === undefined) throw malformed(fileNames().orbaxTree, 'a list has a gap');
    return assemble(child);
  });
}

function parseLeaves(root: Branch, entries: unknown, budget: Budget): Leaf[] {
  return Object.values(fieldsOf(entries)).map((entry) => {
    const { key_metadata: steps, value_metadata: value } = fieldsOf(entry);
    if (!Array.isArray(steps) || !steps.every((step) => typeof step?.key === 'string'))
      throw malformed(fileNames().orbaxTree, 'an entry has no keys');
    if (steps.length > limits.depth) throw tooDeep();
    let branch = root;
    for (const { key, key_type: keyType } of steps) {
      branch.isList = keyType === 1;
      budget.spendKey(key);
      if (!branch.children.has(key)) {
        budget.spend(COST.branch);
        branch.children.set(key, { children: new Map() });
      }
      branch = branch.children.get(key) as Branch;
    }
    const name = steps.map(({ key }) => key).join('.');
    budget.spendKey(name);
    const { value_type: type, skip_deserialize: isSkipped } = fieldsOf(value);
    return {
      branch,
      name,
      type,
      isSkipped: isSkipped === true,
    };
  });
}

/** TensorStore takes a slash in a name as one more level of the JSON. */
function stringNamed(strings: unknown, name: string): string {
  const text = name.split('/').reduce((parent, key) => Object(parent)[key], strings);
  if (typeof text !== 'string') throw malformed('_strings.json', `it lacks ${describe(name)}`);
  return text;
}

function standForScalar(array: StoredArray): boolean {
  if (array.shape.length > 0 || !/^(bool|u?int\d+|float(32|64))$/.test(array.dtype)) return false;
  array.toData = ([number]) => (array.dtype === 'bool' ? number !== 0 : toSafeNumber(number));
  if (array.dtype.startsWith('float')) array.pythonType = 'float';
  return true;
}

interface Store {
  readonly locate: Locate;
  /** The names of the arrays that it holds beside these. */
  arraysBeside(listed: ReadonlyMap<string, unknown>): Promise<string[]>;
}

function storeOfFiles(files: Files): Store {
  const locate = locateFiles(files);
  const arraysBeside: Store['arraysBeside'] = async (listed) => {
    const names = await files.list('').catch((error) => {
      if (error.code === 'UNSUPPORTED') return []; // A web server has no listings.
      throw error;
    });
    const others = (await files.find(names.filter((name) => !listed.has(name)))).filter(
      ({ kind }) => kind === 'directory',
    );
    const found = await locate(
      others.flatMap(({ name }) => ZARR_DOCUMENTS.map((one) => `${name}/${one}`)),
    );
    return others.filter((_, i) => found[2 * i] ?? found[2 * i + 1]).map(({ name }) => name);
  };
  return { locate, arraysBeside };
}

async function openStore(files: Files, catalog: Catalog, usesOcdbt: unknown): Promise<Store> {
  const [manifest] = await files.find([fileNames().manifest]);
  if (usesOcdbt === false || (usesOcdbt !== true && manifest.kind !== 'file'))
    return storeOfFiles(files);
  if (manifest.kind !== 'file') {
    throw new CheckpointError('CORRUPT', `${manifest.name}: ${LAST_FILE_MISSING}`);
  }
  const store = await files.listOcdbt(catalog.budget);
  for (const file of store.files) catalog.countFile(file);
  return {
    locate: async (keys) => keys.map((key) => store.values.get(key)),
    async arraysBeside(listed) {
      const names = new Set<string>();
      for (const key of store.values.keys())
        if (ZARR_DOCUMENTS.includes(lastNameOf(key))) names.add(parentOf(key));
      return [...names].filter((name) => !listed.has(name));
    },
  };
}

/** An array that the tree does not mention is listed at its top, so that the rest cannot pass for the whole. */
function addUnlisted(root: Branch, names: readonly string[], catalog: Catalog): void {
  const { orbaxTree } = fileNames();
  for (const name of names) {
    if (root.isList || root.leaf || root.children.has(name))
      throw malformed(orbaxTree, `it does not list the stored array ${describe(name)}`);
    const reason = `the array is stored, but ${orbaxTree} does not say where it belongs`;
    const leaf = { value: catalog.addUnreadable(reason, undefined) };
    root.children.set(name, { leaf, children: new Map() });
  }
}

/** A directory with Orbax's description of a tree, and a Zarr array for each tensor and scalar. */
export async function readOrbaxTree(files: Files, catalog: Catalog): Promise<Parsed> {
  const [treeFile, stringsFile] = await files.find([fileNames().orbaxTree, '_strings.json']);
  const { budget } = catalog;
  const json = fieldsOf(await readJson(files, treeFile, budget, COST.leaf));
  const root: Branch = { children: new Map() };
  const leaves = parseLeaves(root, json.tree_metadata, budget);
  if (leaves.length === 0) throw malformed(fileNames().orbaxTree, 'it describes no tree');
  const strings =
    leaves.some(({ type }) => type === 'string') && (await readJson(files, stringsFile, budget));
  for (const file of [treeFile, stringsFile]) catalog.countFile(file);

  const stored = new Map<string, Leaf>();
  for (const leaf of leaves) {
    const { branch, name, type } = leaf;
    if (branch.leaf || stored.has(name))
      throw malformed(fileNames().orbaxTree, `it names ${describe(name)} twice`);
    if (leaf.isSkipped && !EMPTY_VALUES.has(type)) throw oldOrbaxLayout();
    branch.leaf = {
      value: type === 'string' ? stringNamed(strings, name) : EMPTY_VALUES.get(type),
    };
    // Other types are those of handlers for arrays, Orbax's or a program's own.
    if (branch.leaf.value === undefined) stored.set(name, leaf);
  }

  const dataArrays: StoredArray[] = [];
  // A tree without arrays need not have a store.
  const usesOcdbt = stored.size > 0 ? json.use_ocdbt : undefined;
  const { locate, arraysBeside } = await openStore(files, catalog, usesOcdbt);
  addUnlisted(root, await arraysBeside(stored), catalog);
  if (stored.size > 0) {
    const store = new ZarrStore(
      files,
      catalog,
      locate,
      json.store_array_data_equal_to_fill_value !== true,
    );
    const arrays = await store.addArrays([...stored.keys()]);
    const keys = arrays.some(({ dtype }) => dtype === 'uint32') && (await readKeys(files, catalog));
    [...stored.values()].forEach(({ branch, name, type }, i) => {
      branch.leaf = { value: arrays[i] };
      if (keys) arrays[i].keyImplementation = keys.get(name);
      if (type === 'scalar' && standForScalar(arrays[i])) dataArrays.push(arrays[i]);
      else if (type === 'scalar' || type === 'jax.Array') arrays[i].pythonType = type;
    });
  }
  return { format: 'orbax', tree: assemble(root), dataArrays, metadata: json.custom_metadata };
}

export function oldOrbaxLayout(): CheckpointError {
  return new CheckpointError(
    'UNSUPPORTED',
    'it has the layout of early versions of Orbax, with part of the tree in a msgpack file; restore it with Orbax and save it again',
  );
}
