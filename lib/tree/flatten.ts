// Converts between the caller's objects and the table.

import { CheckpointError, callerError } from '../base/error.js';
import { limits } from '../base/options.js';
import { describe } from '../base/text.js';
import { engine } from '../engine/engine.js';
import { adapt, adviceOnForeign, type Loans } from './adapters.js';
import { codecOf } from './classes.js';
import { LazyTensor } from './lazy-tensor.js';
import {
  asPrngKeys,
  type BuiltInKind,
  builtInKindOf,
  contentsOf,
  isArrayKind,
  isClonedTensor,
  isObject,
  isPrimitive,
  keyImplementations,
  leafTyper,
} from './leaves.js';
import { ShardedTensor, type TensorData } from './sharded.js';
import {
  type ArrayKind,
  type ClassType,
  type ContainerType,
  containerTypes,
  formatPath,
  hole,
  isContainer,
  type LeafType,
  leafType,
  type Primitive,
  REF,
  Tree,
  tooManyNodes,
} from './table.js';

/** A Container is one level of the caller's tree. A list has no keys. */
export interface Container {
  readonly type: ContainerType;
  readonly keys: readonly Primitive[] | undefined;
  readonly items: readonly unknown[];
}

/**
 * The contents of a container, or nothing for another kind. Throws a plain error, to which the
 * caller adds the path, if some of them would be left out.
 */
export function openContainer(
  kind: BuiltInKind | undefined,
  object: object,
): Container | undefined {
  switch (kind) {
    case 'Object':
    case 'BareObject': {
      for (const symbol of Object.getOwnPropertySymbols(object)) {
        if (Object.prototype.propertyIsEnumerable.call(object, symbol))
          throw new Error(`it has the key ${symbol.toString()}, and symbols cannot be saved`);
      }
      const keys = Object.keys(object);
      const items = keys.map((key) => (object as Record<string, unknown>)[key]);
      return { type: containerTypes[kind], keys, items };
    }
    case 'Array':
      return { type: containerTypes.Array, keys: undefined, items: elementsOf(object as []) };
    case 'Set':
      return { type: containerTypes.Set, keys: undefined, items: [...(object as Set<unknown>)] };
    case 'Map': {
      const map = object as Map<unknown, unknown>;
      const keys = [...map.keys()];
      return keys.every(isPrimitive)
        ? { type: containerTypes.Map, keys, items: [...map.values()] }
        : { type: containerTypes.MapEntries, keys: undefined, items: [...map] };
    }
    default:
      return undefined;
  }
}

const SHORT_ARRAY = 1024;

function elementsOf(array: readonly unknown[]): unknown[] {
  if (array.length > limits.nodes) throw tooManyNodes();
  // `Object.keys` makes a string for each index, and `findProperties` skips them.
  const isPlain = array.length > SHORT_ARRAY && engine().view.findProperties([array]) === -1;
  const last = isPlain ? undefined : Object.keys(array).at(-1); // Indices are listed first.
  if (last !== undefined && !(String(Number(last) >>> 0) === last && Number(last) < array.length)) {
    throw new Error(
      `it is an array with the property ${JSON.stringify(last)}, which would be lost; use an object`,
    );
  }
  const elements = [...array];
  for (let i = elements.indexOf(undefined); i !== -1; i = elements.indexOf(undefined, i + 1))
    if (!(i in array)) elements[i] = hole;
  return elements;
}

export const holdsClonedTensor = ({ type, keys = [], items }: Container): boolean =>
  type === containerTypes.Object && isClonedTensor(keys, items);

/** The reverse of {@link openContainer}. It may take over `items`. */
export function makeContainer(
  { kind }: ContainerType,
  keys: readonly Primitive[],
  items: unknown[],
): object {
  switch (kind) {
    case 'Array':
      for (let i = items.indexOf(hole); i !== -1; i = items.indexOf(hole, i + 1)) delete items[i];
      return items;
    case 'Set':
      return new Set(items);
    case 'MapEntries':
      return new Map(items as [unknown, unknown][]);
    case 'Map':
      return new Map(keys.map((key, i) => [key, items[i]]));
    default: {
      // Either way, a key such as `__proto__` is a key like any other. The second is faster to fill,
      // and the first to use.
      if (kind === 'Object' && items.length <= 128)
        return Object.fromEntries(keys.map((key, i) => [key, items[i]]));
      const object = Object.create(null);
      for (let i = 0; i < items.length; i++) object[keys[i] as string] = items[i];
      return kind === 'Object' ? Object.setPrototypeOf(object, Object.prototype) : object;
    }
  }
}

/** A StoredInstance is saved as an instance of a class, which need not be registered. */
export class StoredInstance {
  readonly name: string;
  readonly state: unknown;

  constructor(name: string, state: unknown) {
    this.name = name;
    this.state = state;
  }
}

/** A FlatTree is a tree with the caller's own tensors, not copies. Its arrays' indices number those. */
export interface FlatTree {
  readonly tree: Tree;
  readonly objects: readonly object[];
  readonly contents: readonly TensorData[];
  /** The numbers of the caller's own arrays whose buffer holds another of them too. */
  readonly inSharedBuffers: readonly number[];
}

export interface FlattenOptions {
  /** Whether an object that is met again becomes a ref. Otherwise it is taken apart again. */
  readonly sharing?: boolean;
  /** Where frameworks' tensors are borrowed. Without it, their contents are empty. */
  readonly loans?: Loans;
  /** Whether lazy tensors are taken. Their contents are empty. */
  readonly lazy?: boolean;
  /** Takes the leaves on the host in place of the tree, also those that have lost their buffers. */
  readonly takeView?: (leaf: object, kind: ArrayKind) => void;
}

/** A ViewIndex finds the leaves of a tree that lie in one buffer. */
class ViewIndex {
  readonly inSharedBuffers: number[] = [];
  readonly #tree: Tree;
  readonly #objects: readonly object[];
  readonly #contents: readonly TensorData[];
  /** For each buffer, the row of its only leaf, or the rows of several by their offsets. */
  readonly #rows = new Map<ArrayBufferLike, number | Map<number, number[]>>();
  /** The rows of the leaves whose buffer has several. */
  readonly #rowsOfObjects = new Map<object, number>();

  constructor(tree: Tree, objects: readonly object[], contents: readonly TensorData[]) {
    this.#tree = tree;
    this.#objects = objects;
    this.#contents = contents;
  }

  /** The row of an equal leaf. If there is none, this one must be the next that is added. */
  findOrAdd(item: object, view: ArrayBufferView, type: LeafType): number | undefined {
    const { indices, length: next } = this.#tree;
    let known = this.#rows.get(view.buffer);
    if (known === undefined) {
      this.#rows.set(view.buffer, next);
      return undefined;
    }
    if (typeof known === 'number') {
      this.inSharedBuffers.push(indices[known]);
      this.#rowsOfObjects.set(this.#objects[indices[known]], known);
      known = new Map([[(this.#contents[indices[known]] as ArrayBufferView).byteOffset, [known]]]);
      this.#rows.set(view.buffer, known);
    }
    const alike = known.get(view.byteOffset) ?? [];
    const equal =
      this.#rowsOfObjects.get(item) ??
      alike.find((row) => this.#tree.types[row] === type && type.bytes > 0);
    if (equal !== undefined) return equal;
    // An equal view that is missed here is still restored over the same bytes.
    known.set(view.byteOffset, [...alike.slice(-8), next]);
    this.#rowsOfObjects.set(item, next);
    this.inSharedBuffers.push(this.#contents.length);
    return undefined;
  }
}

const NO_BYTES = new Uint8Array(0);

/** Splits a tree into its table and its tensors, in one pass. `context` begins an error. */
export function flatten(root: unknown, context: string, options: FlattenOptions = {}): FlatTree {
  const { sharing, loans, lazy } = options;
  const tree = new Tree();
  const objects: object[] = [];
  const contents: TensorData[] = [];
  const typeOf = leafTyper();
  const rows = sharing ? new Map<object, number>() : undefined;
  const views = sharing ? new ViewIndex(tree, objects, contents) : undefined;
  const ancestors: object[] = [];
  /** The path is left as it is when something throws, so that it names the place. */
  const path: Primitive[] = [];

  function visit(item: unknown, key: Primitive): void {
    if (!isObject(item)) {
      if (!isPrimitive(item) && item !== hole)
        throw new Error(`it is a ${typeof item}; leave it out`);
      tree.addValue(key, item);
      return;
    }
    const kind = builtInKindOf(Object.getPrototypeOf(item));
    if (kind === 'Map' || kind === 'Set' || kind === 'Date') checkHasNoKeys(item, kind);
    if (kind === 'Date') tree.addValue(key, new Date((item as Date).getTime()));
    else if (isArrayKind(kind) && !(item instanceof ShardedTensor)) addView(item, key, kind);
    else if (rows?.has(item)) tree.add(REF, key, rows.get(item));
    else {
      const row = tree.length;
      if (kind === 'Tensor') addLeaf(item, key, typeOf(kind, item), item as ShardedTensor);
      else if (kind !== undefined || !tryForeignTensor(item, key)) descend(item, key, kind);
      rows?.set(item, row);
    }
  }

  /** Leaves of one type over the same bytes are one leaf, whichever objects stand for them. */
  function addView(item: object, key: Primitive, kind: ArrayKind): void {
    if (options.takeView) return void options.takeView(item, kind);
    const [type, view] = [typeOf(kind, item), contentsOf(kind, item) as ArrayBufferView];
    const first = views?.findOrAdd(item, view, type);
    if (first === undefined) addLeaf(item, key, type, view);
    else tree.add(REF, key, first);
  }

  function addLeaf(item: object, key: Primitive, given: LeafType, data: TensorData): void {
    const implementation = given.dtype === 'uint32' ? keyImplementations.get(item) : undefined;
    tree.add(implementation ? asPrngKeys(given, implementation) : given, key, objects.length);
    objects.push(item);
    contents.push(data);
  }

  function tryForeignTensor(item: object, key: Primitive): boolean {
    if (item instanceof LazyTensor) {
      if (!lazy)
        throw new Error(
          'it is a lazy tensor; await its read(), or use convert() or exportSafetensors()',
        );
      addLeaf(item, key, item.type, NO_BYTES);
      return true;
    }
    const adapted = item instanceof StoredInstance || codecOf(item) ? undefined : adapt(item);
    if (adapted === undefined) return false;
    const loan = loans?.borrow(adapted);
    const type = loan ? typeOf('Tensor', loan.tensor) : leafType({ ...adapted, kind: 'Tensor' });
    const data = loan ? contentsOf('Tensor', loan.tensor) : NO_BYTES;
    addLeaf(item, key, loan?.isHeld ? leafType({ ...type, residence: 'held' }) : type, data);
    return true;
  }

  function descend(item: object, key: Primitive, kind: BuiltInKind | undefined): void {
    if (ancestors.includes(item))
      throw new Error('it contains itself, and a cycle cannot be saved');
    if (ancestors.push(item) > limits.depth) {
      throw new CheckpointError(
        'LIMIT',
        `The tree is more than ${limits.depth} levels deep, under ${formatPath(path.slice(0, 8))}`,
      );
    }
    const container = openContainer(kind, item);
    if (container === undefined) addInstance(item, key);
    else if (holdsClonedTensor(container)) addView(item, key, 'Tensor');
    else addContainer(container, key);
    ancestors.pop();
  }

  function addContainer({ type, keys, items }: Container, key: Primitive): void {
    const row = tree.add(type, key);
    const depth = path.push(0) - 1;
    for (let i = 0; i < items.length; i++) {
      path[depth] = keys ? keys[i] : i;
      visit(items[i], path[depth]);
    }
    path.pop();
    tree.close(row);
  }

  function addInstance(item: object, key: Primitive): void {
    const codec = item instanceof StoredInstance ? undefined : (codecOf(item) ?? refuse(item));
    const { name } = codec ?? (item as StoredInstance);
    const staysAsItIs = codec?.opaque && !sharing;
    const row = tree.add({ tag: 'instance', name, template: staysAsItIs ? item : undefined }, key);
    if (staysAsItIs) tree.addValue(undefined, null);
    else visit(codec ? codec.save(item) : (item as StoredInstance).state, undefined);
    tree.close(row);
  }

  try {
    visit(root, undefined);
  } catch (error) {
    throw callerError(`${context} at ${formatPath(path)}`, error);
  }
  return { tree, objects, contents, inSharedBuffers: views?.inSharedBuffers ?? [] };
}

function checkHasNoKeys(item: object, kind: string): void {
  const [key] = Reflect.ownKeys({ ...item });
  if (key === undefined) return;
  throw new Error(
    `it is a ${kind} with the property ${describe(key)}, which would be lost; use an object`,
  );
}

function refuse(item: object): never {
  const remedy =
    item instanceof Promise
      ? 'await it first'
      : (adviceOnForeign(item) ?? 'register the class with registerClass(), or save plain data');
  throw new Error(`it is ${describe(item)}; ${remedy}`);
}

interface Builder {
  array?(row: number): unknown;
  /** `state` is the tree that the instance was saved as, and stands for it by default. */
  instance?(type: ClassType, state: unknown, row: number): unknown;
}

/** The reverse of `flatten`. */
export function unflatten(tree: Tree, { array, instance }: Builder = {}): unknown {
  const { types, ends, indices } = tree;
  const built: unknown[] | undefined = types.includes(REF) ? new Array(tree.length) : undefined;

  function build(row: number): unknown {
    const type = types[row];
    let item: unknown;
    if (type.tag === 'array') item = array?.(row);
    else if (type.tag === 'ref') item = built?.[indices[row]];
    else if (type.tag === 'instance')
      item = instance ? instance(type, build(row + 1), row) : build(row + 1);
    else item = isContainer(type) ? buildContainer(row, type) : tree.valueAt(row);
    if (built) built[row] = item;
    return item;
  }

  function buildContainer(row: number, type: ContainerType): object {
    const keys: Primitive[] = [];
    const items: unknown[] = [];
    for (let child = row + 1; child < ends[row]; child = ends[child]) {
      if (type.tag === 'keyed') keys.push(tree.keys[child]);
      items.push(build(child));
    }
    return makeContainer(type, keys, items);
  }

  return build(0);
}
