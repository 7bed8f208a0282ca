import { CheckpointError } from '../support/error.js';
import { limits } from '../support/limits.js';
import { describe } from '../support/text.js';
import { type DType, dtypeNames, isDType, itemSizeOf } from '../tensor/dtype.js';
import { byteSize, isShape } from '../tensor/shape.js';
import { tooManyNodes } from '../tree/container.js';
import type { ArrayNode, Node, Value } from '../tree/node.js';
import { hasMoreItemsThan, malformed, parseJson } from './json.js';
import type { FindArray } from './tree-file-reader.js';
import type { ArrayType } from './zarr.js';

const FILE = '_METADATA';

/** A dtype from its NumPy code, such as `<f4`; those that NumPy lacks go by name. */
function dtypeOf(code: unknown): DType | undefined {
  if (isDType(code)) return code;
  const [, letter, size] = /^[<|]([biufc])(\d+)$/.exec(typeof code === 'string' ? code : '') ?? [];
  const stem = { b: 'bool', i: 'int', u: 'uint', f: 'float', c: 'complex' }[letter as string];
  return dtypeNames.find(
    (name) => name === (stem === 'bool' ? stem : `${stem}${8 * Number(size)}`),
  );
}

/** Reads a Zarr v2 `.zarray` from a file that may be hostile. */
export function parseZarr2Type(document: string): ArrayType {
  const {
    shape,
    chunks: chunkShape,
    dtype: code,
    compressor,
    filters,
    order,
  } = parseJson('.zarray', document);
  if (
    !isShape(shape) ||
    !isShape(chunkShape) ||
    shape.length !== chunkShape.length ||
    chunkShape.includes(0)
  ) {
    throw malformed('.zarray', 'its shape or chunk shape is invalid');
  }
  const dtype = dtypeOf(code);
  const codec = compressor === null ? 'raw' : (compressor as { id?: unknown } | undefined)?.id;
  if (
    dtype === undefined ||
    order !== 'C' ||
    filters !== null ||
    (codec !== 'raw' && codec !== 'zstd')
  ) {
    throw new CheckpointError(
      'UNSUPPORTED',
      `An array has dtype ${describe(code)}, order ${describe(order)} and codec ${describe(codec)}; only little-endian, row-major arrays with zstd or no codec are read`,
    );
  }
  if (
    shape.length > limits.rank ||
    byteSize({ shape: chunkShape, dtype }) > 2 ** 32 ||
    byteSize({ shape, dtype }) > Number.MAX_SAFE_INTEGER
  ) {
    throw new CheckpointError(
      'LIMIT',
      `An array is past the limits of rank ${limits.rank}, 4 GiB a chunk, or 2^53 bytes`,
    );
  }
  return {
    shape,
    dtype,
    chunkShape,
    itemSize: itemSizeOf(dtype),
    shuffleWidth: 0,
    foreignCodec: codec,
    document,
  };
}

export interface OrbaxTree {
  readonly root: Node;
  readonly values: Value[];
  /** Values that are stored as arrays, and are still to be read. */
  readonly scalars: readonly { readonly value: number; readonly array: ArrayNode }[];
}

interface Branch {
  isList?: boolean;
  leaf?: Node;
  readonly children: Map<string, Branch>;
}

function toNode({ leaf, isList, children }: Branch): Node {
  if (leaf && children.size === 0) return leaf;
  if (!isList)
    return {
      type: 'keyed',
      kind: 'Object',
      keys: [...children.keys()],
      children: [...children.values()].map(toNode),
    };
  const elements = Array.from(children, (_, i) => children.get(String(i)));
  if (!elements.every((element) => element !== undefined))
    throw malformed(FILE, 'a list has a gap');
  return { type: 'list', kind: 'Array', children: elements.map(toNode) };
}

/** Reads the tree of a checkpoint that Orbax wrote. Tuples become arrays, and None `null`. */
export function parseOrbaxTree(file: Buffer, stringsFile: Buffer, findArray: FindArray): OrbaxTree {
  if ([file, stringsFile].some((json) => hasMoreItemsThan(json, 12 * limits.nodes)))
    throw tooManyNodes();
  const json = parseJson(FILE, file.toString().trim());
  if (json.use_ocdbt === false)
    throw new CheckpointError(
      'UNSUPPORTED',
      "Of Orbax's own layouts, only the default is read: OCDBT with Zarr v2",
    );
  const strings = parseJson('_strings.json', stringsFile.toString().trim() || '{}');
  const values: Value[] = [];
  const scalars: OrbaxTree['scalars'][number][] = [];
  const used = new Set<number>();
  const valueNode = (value: Value): Node => ({ type: 'value', index: values.push(value) - 1 });

  const leafOf = (type: unknown, name: string): Node => {
    if (type === 'None' || type === 'NamedTuple') return valueNode(null);
    if (type === 'Dict' || type === 'List' || type === 'Tuple')
      return toNode({ isList: type !== 'Dict', children: new Map() });
    if (type === 'string') {
      const text = name.split('/').reduce((parent: unknown, key) => Object(parent)[key], strings);
      if (typeof text !== 'string') throw malformed('_strings.json', `it lacks ${describe(name)}`);
      return valueNode(text);
    }
    if (type !== 'np.ndarray' && type !== 'jax.Array' && type !== 'scalar') {
      throw new CheckpointError(
        'UNSUPPORTED',
        `The leaf ${describe(name)} is of the type ${describe(type)}, which is not read`,
      );
    }
    const stored = findArray(name);
    if (stored === undefined || used.has(stored.index))
      throw malformed(FILE, `the array ${describe(name)} is missing, or named twice`);
    used.add(stored.index);
    const array: ArrayNode = { type: 'array', kind: 'Tensor', ...stored };
    if (
      type !== 'scalar' ||
      array.shape.length > 0 ||
      !/^(bool|u?int\d+|float(32|64))$/.test(array.dtype)
    )
      return array;
    scalars.push({ value: values.length, array });
    return valueNode(undefined);
  };

  const root: Branch = { children: new Map() };
  for (const entry of Object.values(Object(json.tree_metadata))) {
    const { key_metadata: steps, value_metadata: value } = Object(entry);
    if (!Array.isArray(steps) || !steps.every((step) => typeof step?.key === 'string'))
      throw malformed(FILE, 'an entry has no keys');
    if (steps.length > limits.depth)
      throw new CheckpointError('LIMIT', `The tree is more than ${limits.depth} levels deep`);
    let branch = root;
    for (const { key, key_type: keyType } of steps) {
      branch.isList = keyType === 1;
      if (!branch.children.has(key)) branch.children.set(key, { children: new Map() });
      branch = branch.children.get(key) as Branch;
    }
    branch.leaf = leafOf(value?.value_type, steps.map(({ key }) => key).join('.'));
  }
  if (root.children.size === 0) throw malformed(FILE, 'it describes no tree');
  return { root: toNode(root), values, scalars };
}
