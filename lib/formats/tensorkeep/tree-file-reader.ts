import { CheckpointError } from '../../base/error.js';
import { limits } from '../../base/limits.js';
import { isIntegerIn } from '../../base/options.js';
import type { TensorSpec } from '../../base/shape.js';
import { describe } from '../../base/text.js';
import { isAxisSpec, type ShardingInfo } from '../../device/sharding.js';
import { fileNames } from '../../engine/engine.js';
import { isArrayKind, kindFits } from '../../tree/array-leaf.js';
import { isPrimitive, tooManyNodes } from '../../tree/container.js';
import { hole, type KeyedNode, type Node, type Tree, type Value } from '../../tree/node.js';
import { hasMoreItemsThan, malformed, parseJson } from '../json.js';
import type { KeysByName } from '../orbax/prng-keys.js';

/** Finds a stored array by name. Its `index` becomes that of the array node. */
export type FindArray = (name: string) => (TensorSpec & { readonly index: number }) | undefined;

/** Reads a file that may be hostile. */
export function parseTreeFile(file: Buffer, findArray: FindArray): { tree: Tree; metadata: Tree } {
  if (hasMoreItemsThan(file, 12 * limits.nodes)) throw tooManyNodes();
  const json = parseJson(fileNames().tree, file.toString());
  return {
    tree: parseTree(json.tree, findArray, parsePrngKeys(json.prngKeys)),
    metadata: parseTree(json.metadata, () => undefined),
  };
}

function parsePrngKeys(json: unknown = []): KeysByName {
  const pairs = listIn(json).map(listIn);
  if (pairs.every((pair) => pair.length === 2 && pair.every((part) => typeof part === 'string')))
    return new Map(pairs as [string, string][]);
  throw malformed(fileNames().tree, 'its PRNG keys are not pairs of names');
}

function listIn(json: unknown): unknown[] {
  if (!Array.isArray(json))
    throw malformed(fileNames().tree, `${describe(json)} stands for a list`);
  if (json.length > limits.nodes) throw tooManyNodes();
  return json;
}

function parseValue(json: unknown): Value {
  if (isPrimitive(json)) return json;
  const [tag, content] = listIn(json);
  if (tag === 'undefined') return undefined;
  if (tag === 'hole') return hole;
  if (tag === 'Date' && (typeof content === 'number' || content === null))
    return new Date(content ?? Number.NaN);
  if (tag === 'number' && typeof content === 'string') return Number(content);
  if (tag === 'bigint' && typeof content === 'string' && /^-?[0-9a-f]+$/.test(content)) {
    return content.startsWith('-') ? -BigInt(`0x${content.slice(1)}`) : BigInt(`0x${content}`);
  }
  throw malformed(fileNames().tree, `${describe(json)} is no value`);
}

function parseKeys(kind: KeyedNode['kind'], json: unknown, count: number): KeyedNode['keys'] {
  const keys = listIn(json).map(parseValue);
  if (
    keys.length !== count ||
    new Set(keys).size !== count ||
    !keys.every(isPrimitive) ||
    (kind !== 'Map' && !keys.every((key) => typeof key === 'string'))
  ) {
    throw malformed(fileNames().tree, `the keys of a ${kind} do not fit it`);
  }
  return keys;
}

function parseSharding(json: unknown): ShardingInfo | undefined {
  if (json === undefined) return undefined;
  const { axes, spec } = (json ?? {}) as Partial<ShardingInfo>;
  if (
    typeof axes === 'object' &&
    axes !== null &&
    Object.values(axes).every((size) => isIntegerIn(size, 1)) &&
    Array.isArray(spec) &&
    spec.every(isAxisSpec)
  ) {
    return { axes, spec };
  }
  throw malformed(fileNames().tree, 'a sharding is invalid');
}

function isPair(node: Node): boolean {
  return node.type === 'list' && node.kind === 'Array' && node.children.length === 2;
}

function parseTree(json: unknown, findArray: FindArray, prngKeys?: KeysByName): Tree {
  const parts = json as { root?: unknown; values?: unknown } | null | undefined;
  const values = listIn(parts?.values).map(parseValue);
  const used = new Set<number>();
  /** Parents first. A node has its place once it is complete, so no ref can make a cycle. */
  const nodes: (Node | undefined)[] = [];
  const parse = (item: unknown, depth: number, inArray = false): Node => {
    const ordinal = nodes.push(undefined) - 1;
    if (ordinal >= limits.nodes) throw tooManyNodes();
    nodes[ordinal] = parseNode(item, depth, inArray);
    return nodes[ordinal];
  };

  const parseNode = (item: unknown, depth: number, inArray: boolean): Node => {
    if (depth > limits.depth)
      throw new CheckpointError('LIMIT', `The tree is more than ${limits.depth} levels deep`);
    if (typeof item === 'number' && item in values && (inArray || values[item] !== hole)) {
      return { type: 'value', index: item };
    }
    const [kind, first, second] = listIn(item);
    if (isArrayKind(kind) && typeof first === 'string') {
      const array = findArray(first);
      if (array === undefined)
        throw malformed(fileNames().tree, `the index has no array ${describe(first)}`);
      const { shape, dtype, index } = array;
      if (used.has(index) || !kindFits(kind, array)) {
        throw malformed(
          fileNames().tree,
          `the array ${describe(first)} is named twice, or is no ${kind}`,
        );
      }
      used.add(index);
      const savedSharding = parseSharding(second);
      const node = { type: 'array', kind, shape, dtype, savedSharding, index } as const;
      const keyImplementation = prngKeys?.get(first);
      return keyImplementation === undefined ? node : { ...node, keyImplementation };
    }
    if (kind === 'Ref' && typeof first === 'number') {
      const target = nodes[first];
      if (target && target.type !== 'value' && target.type !== 'ref')
        return { type: 'ref', target, ordinal: first };
    }
    if (kind === 'Instance' && typeof first === 'string') {
      return { type: 'instance', name: first, child: parse(second, depth + 1) };
    }
    const children = listIn(first).map((child) => parse(child, depth + 1, kind === 'Array'));
    if (kind === 'Object' || kind === 'BareObject' || kind === 'Map') {
      return { type: 'keyed', kind, keys: parseKeys(kind, second, children.length), children };
    }
    if (kind === 'Array' || kind === 'Set' || (kind === 'MapEntries' && children.every(isPair))) {
      return { type: 'list', kind, children };
    }
    throw malformed(fileNames().tree, `${describe(kind)} is no kind of node`);
  };
  return { root: parse(parts?.root, 0), values };
}
