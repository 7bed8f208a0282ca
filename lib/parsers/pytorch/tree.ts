import { limits } from '../../base/options.js';
import { elementCount } from '../../base/shape.js';
import { type Budget, MAX_HASHED_LENGTH } from '../../format/budget.js';
import type { Catalog } from '../../format/catalog.js';
import type { Files, FoundFile } from '../../format/files.js';
import { nest, type Parsed, Shared, StoredArray } from '../../format/stored-tree.js';
import { isPrimitive } from '../../tree/leaves.js';
import { formatPath, LEFTOVERS } from '../../tree/table.js';
import { NpyArrays } from '../npy.js';
import { Call, Global, Persistent, type Pickle } from './pickle.js';
import { dtypeNameOf, type StorageRef, Tensors } from './tensors.js';
import {
  ByteStrings,
  nameOf,
  numpyNameOf,
  objectArrayOf,
  PickledArrays,
  scalarOf,
  shortBytesOf,
  textOf,
} from './values.js';

/** Leaves room for the containers that a restore puts around a tree. */
const MAX_DEPTH = limits.depth - 16;

const DICTS = /^(builtins\.dict|collections\.(OrderedDict|defaultdict|Counter))$/;
const LISTS = /^(builtins\.(list|tuple|set|frozenset)|collections\.deque|torch\.Size)$/;

/** The calls that make a tensor or an array. */
const TENSORS =
  /^(torch\.(_utils|_?tensor)\._rebuild_|numpy\.(multiarray\._reconstruct|numeric\._frombuffer)$|jax\._src\.array\._reconstruct_array$)/;

/** A place in a list takes about this much of the memory of an object. */
const SLOT = 1 / 4;

/** Adds an entry. If its name is taken, it gets a number. */
function putNew(map: Map<string, unknown>, name: string, value: unknown): void {
  let key = name;
  while (map.has(key)) key = `${key}#${map.size}`;
  map.set(key, value);
}

/** A key as Python prints it. One that is an object of its own goes by its place in the dict. */
function keyOf(key: unknown, place: number): string {
  const print = (given: unknown): string | undefined => {
    const one = scalarOf(given) ?? given;
    if (typeof one === 'boolean') return one ? 'True' : 'False';
    if (one === null) return 'None';
    if (typeof one === 'bigint' && BigInt.asIntN(1024, one) !== one) return undefined; // Slow to print.
    if (isPrimitive(one)) return String(one);
    return textOf(one) ?? nameOf(one) ?? shortBytesOf(one)?.toString('latin1');
  };
  if (!Array.isArray(key)) return print(key) ?? `#${place}`;
  const parts = key
    .slice(0, 33)
    .map((one) => (textOf(one) === undefined ? print(one) : `'${textOf(one)}'`));
  const isPlain =
    key.length <= 32 && parts.every((part) => part !== undefined && part.length < 256);
  return isPlain ? `(${parts.join(', ')}${key.length === 1 ? ',' : ''})` : `#${place}`;
}

/**
 * Turns what a pickle asks for into a tree. A fixed list of constructors is understood. Any other
 * call becomes an object with the name of its class in `__class__`, and with what it was given.
 */
export class TreeBuilder {
  readonly bytes: ByteStrings;
  readonly arrays: NpyArrays;
  readonly #catalog: Catalog;
  readonly #budget: Budget;
  readonly #tensors: Tensors;
  readonly #numpy: PickledArrays;
  readonly #built = new Map<unknown, unknown>();
  /** What is being built, each with the length of its path. */
  readonly #open = new Map<unknown, number>();
  readonly #path: (string | number)[] = [];
  /** What the file holds and its tree does not lead to, by name. */
  readonly #leftovers = new Map<string, unknown>();
  /** The attributes of tensors that are plain data, by the tensor's path. */
  readonly #attributes = new Map<string, unknown>();
  readonly #plainCopies = new Map<Shared, Shared | undefined>();
  #pathLength = 0;
  #storages: ReadonlyMap<unknown, StorageRef> = new Map();

  constructor(files: Files, file: FoundFile, catalog: Catalog) {
    this.bytes = new ByteStrings(files, file);
    this.#catalog = catalog;
    this.#budget = catalog.budget;
    this.arrays = new NpyArrays(catalog);
    this.#tensors = new Tensors(file, catalog);
    this.#numpy = new PickledArrays(catalog, this.arrays);
  }

  /** `storages` has the values in the pickle that stand for one. */
  build(root: unknown, storages: ReadonlyMap<unknown, StorageRef>): unknown {
    this.#storages = storages;
    return this.#visit(root);
  }

  /** Builds a pickle's root, and keeps the tensors that this does not reach as leftovers. */
  buildAll({ root, calls }: Pickle, storages: ReadonlyMap<unknown, StorageRef>): unknown {
    const tree = this.build(root, storages);
    const keep = (value: unknown): void => {
      const [key, arrays] = [String(this.#leftovers.size), this.#catalog.typeOf.length];
      this.#path.push(LEFTOVERS);
      const built = this.#child(key, value);
      this.#path.pop();
      // Python pickles a tensor that refers to itself twice, and drops one of those.
      if (this.#catalog.typeOf.length > arrays) putNew(this.#leftovers, key, built);
    };
    // Backwards, since a call comes after those that make its arguments.
    for (const call of calls.toReversed())
      if (!this.#built.has(call) && TENSORS.test(numpyNameOf(call.callee) ?? '')) keep(call);
    for (const [value, ref] of storages) if (!this.#tensors.isUsed(ref)) keep(value);
    return tree;
  }

  /** Lists bytes that cannot be read as a leftover. */
  addLeftover(name: string, reason: string): void {
    this.#budget.spend(4);
    putNew(this.#leftovers, name, this.#catalog.addUnreadable(reason, 'file'));
  }

  /** Adds `parts` and the leftovers to the root. If that is no object, it goes into one as `__value__`. */
  finish(root: unknown, parts = new Map<string, unknown>()): Omit<Parsed, 'format'> {
    let tree = root;
    if (this.#leftovers.size > 0) parts.set(LEFTOVERS, this.#leftovers);
    if (parts.size > 0) {
      const own = root instanceof Shared ? root.item : root;
      const hasRoom = own instanceof Map && ![...parts.keys()].some((key) => own.has(key));
      tree = new Map([...(hasRoom ? own : new Map([['__value__', root]])), ...parts]);
    }
    const { dataArrays } = this.arrays;
    const metadata = Object.fromEntries(this.#attributes);
    return { tree, metadata, dataArrays, hasChecksums: this.#tensors.hasChecksums };
  }

  #child(key: string | number, value: unknown): unknown {
    const length = typeof key === 'string' ? key.length : 1;
    this.#path.push(key);
    this.#pathLength += length;
    const child = this.#visit(value);
    this.#pathLength -= length;
    this.#path.pop();
    return child;
  }

  #visit(value: unknown): unknown {
    this.#budget.spend(SLOT);
    const text = value instanceof Global ? value.name : textOf(value);
    if (text !== undefined) {
      this.#budget.spendText(text.length);
      return text;
    }
    if (isPrimitive(value)) return value;
    this.#budget.spendText(this.#pathLength); // A key is in the path of all that lies below it.
    // Python has one object for equal short tuples, such as Adam's betas. Arrays can be changed.
    if (
      Object.isFrozen(value) &&
      Array.isArray(value) &&
      value.length <= 32 &&
      value.every(isPrimitive)
    )
      return this.#list(value);
    if (this.#built.has(value)) return this.#built.get(value);
    const depth = this.#open.get(value);
    if (depth !== undefined)
      return { __cycle__: formatPath(this.#path.slice(0, depth).map(shorten)) };
    if (Math.max(this.#open.size, this.#path.length) >= MAX_DEPTH)
      return this.#catalog.addUnreadable(`it lies more than ${MAX_DEPTH} levels deep`, 'object');

    this.#budget.spend();
    this.#open.set(value, this.#path.length);
    const made = this.#make(value);
    this.#open.delete(value);
    const result = isPrimitive(made) || made instanceof Shared ? made : new Shared(made);
    this.#built.set(value, result);
    return result;
  }

  #make(value: unknown): unknown {
    if (Array.isArray(value)) return this.#list(value);
    const storage = this.#storages.get(value);
    if (storage) return this.#tensors.whole(storage);
    if (value instanceof Persistent)
      return nameOf(value) ?? { __persistent_id__: this.#child('__persistent_id__', value.id) };
    const span = this.bytes.spanOf(value);
    if (span) return this.#catalog.addBuffer(span.length, span);
    const call = unwrap(value as Call);
    // One long list may be the argument of many calls, so arguments count as well as nodes.
    const [first] = call.args;
    this.#budget.spend(SLOT * (call.args.length + (Array.isArray(first) ? first.length : 0)));
    const objects = objectArrayOf(call);
    if (objects) {
      const { shape, items } = objects;
      this.#budget.spend(
        elementCount(shape.slice(0, -1)) * SLOT * shape.length + items.length * SLOT,
      );
      return this.#visit(nest(shape, items));
    }
    const name = nameOf(call.callee) ?? '';
    return (
      this.#fromTorch(name, call) ??
      scalarOf(call) ??
      this.#fromNumpy(call) ??
      this.#fromPython(name, call) ??
      this.#genericObject(call)
    );
  }

  #list(items: readonly unknown[]): unknown[] {
    return items.map((item, i) => this.#child(i, item));
  }

  /**
   * Adds pairs to `object`. A key that comes again has its last value, as in Python. Another key whose
   * text is taken, as `1` is by `'1'`, gets angle brackets.
   */
  #fill(object: Map<string, unknown>, entries: readonly unknown[]): Map<string, unknown> {
    const values = new Map<unknown, unknown>();
    let longKeys = 0;
    for (let i = 0; i < entries.length; i += 2) {
      const [key, text] = [entries[i], textOf(entries[i])];
      this.#budget.spend(SLOT * (1 + (Array.isArray(key) ? Math.min(key.length, 33) : 0)));
      const length = text?.length ?? 0;
      this.#budget.spendText(length > MAX_HASHED_LENGTH ? length * ++longKeys : length);
      values.set(Number.isNaN(key) ? new Global('NaN') : (text ?? key), entries[i + 1]);
    }
    let place = 0;
    for (const [given, value] of values) {
      let key = keyOf(given, place);
      const isTaken = (): boolean => object.has(key) || (key !== given && values.has(key));
      if (key !== given) this.#budget.spendText(key.length);
      if (isTaken()) key = `<${key}>`;
      while (isTaken()) key = `${key}#${place}`;
      object.set(key, this.#child(key, value));
      place++;
    }
    return object;
  }

  /** A copy that shares nothing with the tree, or nothing if the node holds an array. */
  #plainCopy(node: unknown, depth = 0): unknown {
    if (isPrimitive(node)) return node;
    if (node instanceof StoredArray || depth > MAX_DEPTH) return undefined;
    if (node instanceof Shared) {
      if (!this.#plainCopies.has(node)) {
        const copy = this.#plainCopy(node.item, depth);
        this.#plainCopies.set(node, copy === undefined ? undefined : new Shared(copy));
      }
      return this.#plainCopies.get(node);
    }
    const pairs = node instanceof Map ? [...node] : Object.entries(node as object);
    this.#budget.spend(1 + SLOT * pairs.length);
    for (const pair of pairs) {
      pair[1] = this.#plainCopy(pair[1], depth + 1);
      if (pair[1] === undefined) return undefined;
    }
    return Array.isArray(node) ? pairs.map(([, value]) => value) : new Map(pairs);
  }

  /**
   * A tensor of the class `type`, with attributes. If those hold an array, it becomes an object of them
   * and `__tensor__`. Otherwise it stays a tensor, and they go into the metadata.
   */
  #withState(tensor: unknown, type: unknown, state: unknown): unknown {
    const object = this.#genericObject(Object.assign(new Call(type), { state: state ?? null }));
    const plain = this.#plainCopy(object);
    if (plain === undefined) return this.#fill(object, ['__tensor__', tensor]);
    if (this.#path[0] !== LEFTOVERS)
      putNew(this.#attributes, formatPath(this.#path.map(shorten)), plain);
    return this.#visit(tensor);
  }

  #fromTorch(name: string, { args, state }: Call): unknown {
    const storage = this.#storages.get(args[0]);
    const place = args.slice(1, 4);
    switch (name) {
      case 'torch._utils._rebuild_tensor':
      case 'torch._utils._rebuild_tensor_v2':
        return this.#tensors.view(storage, place, args[6]);
      case 'torch._utils._rebuild_tensor_v3':
        return this.#tensors.view(storage, place, args[7], dtypeNameOf(args[6]));
      case 'torch._utils._rebuild_parameter_with_state':
        return this.#withState(args[0], new Global('torch.nn.parameter.Parameter'), args[3]);
      case 'torch.nn.parameter.Parameter':
        // Before version 0.4, the tensor was the first part of the state.
        return this.#visit(args[0] ?? (Array.isArray(state) ? state[0] : undefined));
      case 'torch._utils._rebuild_parameter':
      case 'torch._utils._rebuild_device_tensor_from_cpu_tensor':
      case 'torch._utils._rebuild_device_tensor_from_numpy':
      case 'torch._utils._rebuild_xla_tensor':
      case 'torch.jit._pickle.build_boollist':
      case 'torch.jit._pickle.build_doublelist':
      case 'torch.jit._pickle.build_intlist':
      case 'torch.jit._pickle.build_tensorlist':
      case 'torch.jit._pickle.restore_type_tag':
      case 'torch.serialization._get_layout':
        return this.#visit(args[0]);
      case 'torch._tensor._rebuild_from_type':
      case 'torch._tensor._rebuild_from_type_v2':
      case 'torch.tensor._rebuild_from_type': {
        // A tensor with attributes, or of a subclass. One that only wraps other tensors has them in its state.
        const inner = new Call(args[0], Array.isArray(args[2]) ? args[2] : []);
        const isWrapper = nameOf(args[0]) === 'torch._utils._rebuild_wrapper_subclass';
        return isWrapper
          ? this.#genericObject(Object.assign(new Call(args[1]), { state: args[3] }))
          : this.#withState(inner, args[1], args[3]);
      }
      case 'torch._utils._rebuild_qtensor':
        return {
          __class__: name,
          int_repr: this.#tensors.view(storage, place),
          quantizer: this.#child('quantizer', args[4] ?? null),
        };
      case 'torch._utils._rebuild_meta_tensor_no_storage':
        return this.#catalog.addUnreadable(
          'it was on the meta device, and so has no data',
          dtypeNameOf(args[0]),
          args[1],
        );
      case 'torch.device':
        return args.length <= 2 && args.every(isShortPrimitive) ? args.join(':') : undefined;
      default: {
        // Before version 0.2, a tensor was an object whose state is a view.
        const isEarly =
          /^torch\.(cuda\.)?\w+Tensor$/.test(name) &&
          Array.isArray(state) &&
          this.#storages.has(state[0]);
        return isEarly
          ? this.#tensors.view(this.#storages.get(state[0]), state.slice(1, 4))
          : undefined;
      }
    }
  }

  #fromNumpy({ callee, args, state }: Call): unknown {
    const add = (dtype: unknown, shape: unknown, order: unknown, data: unknown) =>
      this.#numpy.add(dtype, shape, order, this.bytes.spanOf(data));
    switch (numpyNameOf(callee)) {
      case 'numpy.multiarray._reconstruct': {
        if (!Array.isArray(state) || state.length !== 5) return undefined;
        return add(state[2], state[1], state[3] === true ? 'F' : 'C', state[4]);
      }
      case 'numpy.numeric._frombuffer':
        return add(args[1], args[2], args[3] === 'K' ? args[4] : args[3], args[0]);
      case 'numpy.multiarray.scalar':
        return add(args[0], [], 'C', args[1]);
      case 'jax._src.array._reconstruct_array': {
        const call = new Call(args[0], Array.isArray(args[1]) ? args[1] : []);
        return this.#visit(Object.assign(call, { state: args[2] }));
      }
      default:
        return undefined;
    }
  }

  #fromPython(name: string, { args, items, entries }: Call): unknown {
    const [first] = args;
    if (DICTS.test(name)) {
      // Python 2 gives an OrderedDict its pairs as an argument, and every version a Counter its dict.
      const pairs = Array.isArray(first)
        ? first.flatMap((pair) => (Array.isArray(pair) ? [pair[0], pair[1]] : []))
        : [];
      const given =
        first instanceof Call && name !== 'collections.defaultdict' ? first.entries : pairs;
      return this.#fill(new Map(), given.concat(entries));
    }
    if (LISTS.test(name)) return this.#list(Array.isArray(first) ? first.concat(items) : items);
    if (name === 'builtins.complex' && args.length === 2 && args.every(isPrimitive))
      return { real: first, imag: args[1] };
    return undefined;
  }

  #genericObject({ callee, args, keywords, state, items, entries }: Call): Map<string, unknown> {
    const object = new Map([['__class__', this.#child('__class__', callee)]]);
    const put = (key: string, value: unknown): unknown => object.set(key, this.#child(key, value));
    if (args.length > 0) put('__args__', args);
    if (keywords instanceof Call && keywords.entries.length > 0) put('__kwargs__', keywords);
    if (items.length > 0) put('__items__', items);
    // The state is usually a dict of attributes; or a pair of such dicts, for a class with slots.
    const dicts = (Array.isArray(state) && state.length === 2 ? state : [state]).filter(
      (one) => one !== null,
    );
    const isDict = (one: unknown): one is Call =>
      one instanceof Call && DICTS.test(nameOf(one.callee) ?? '') && one.args.length === 0;
    if (entries.length === 0 && dicts.every(isDict))
      return this.#fill(
        object,
        dicts.flatMap((one) => one.entries),
      );
    if (state !== null) put('__state__', state);
    return this.#fill(object, entries);
  }
}

const isShortPrimitive = (value: unknown): boolean =>
  typeof value === 'string' ? value.length < 256 : isPrimitive(value);

const shorten = (key: string | number): string | number =>
  typeof key === 'string' ? key.slice(0, 100) : key;

/** Up to protocol 1, an object is made by a function that gets its class, a base class and that one's value. */
function unwrap(call: Call): Call {
  const name = nameOf(call.callee);
  const [type, base, value] = call.args;
  if (name !== 'copyreg._reconstructor' && name !== 'copyreg.__newobj__') return call;
  const { state, items, entries } = call;
  if (name === 'copyreg.__newobj__')
    return Object.assign(new Call(type, call.args.slice(1)), { state, items, entries });
  const inner = Object.assign(new Call(type), { state, items, entries });
  if (nameOf(base) === 'builtins.dict' && value instanceof Call)
    return Object.assign(inner, { entries: value.entries });
  if (nameOf(base) === 'builtins.list' && Array.isArray(value))
    return Object.assign(inner, { items: value });
  const args = nameOf(base) === 'builtins.tuple' && Array.isArray(value) ? value : [value];
  return value === null || value === undefined ? inner : Object.assign(inner, { args });
}
