import {
  blockOf,
  castProblem,
  type DType,
  dtypeNames,
  dtypeOfClass,
  isDType,
  subByteBitsOf,
} from '../../base/dtype.js';
import { CheckpointError, callerError, invalidArgument } from '../../base/error.js';
import { oneOf, type Rule } from '../../base/options.js';
import type { TensorSpec } from '../../base/shape.js';
import { kindFits } from '../array-leaf.js';
import { codecNamed } from '../classes.js';
import type { ArrayKind, ArrayNode, Node, Primitive } from '../node.js';
import { formatPath } from '../node.js';
import { mapTree, walkEveryPath } from '../paths.js';
import { type ByPath, entriesOf, isByPath } from './by-path.js';
import { PatternSet } from './pattern.js';

/**
 * Which tensors change their dtype.
 *
 * - A dtype: those of its family (floats, signed integers, unsigned integers or complex numbers).
 *   Quantized dtypes, which are blocks and integers of less than a byte, also count as floats.
 * - Dtypes by path or glob: the same within each subtree, by the first entry that applies. A tensor
 *   whose path is spelt out is cast whatever its family.
 * - A function: each tensor for which it gives a dtype.
 */
export type Cast =
  DType | ByPath<DType> | ((leaf: TensorSpec & { readonly path: string }) => DType | undefined);

export const aCast: Rule = [
  "a dtype such as 'bfloat16', an object of dtypes by path, or a function",
  (value) => isDType(value) || typeof value === 'function' || isByPath(value, isDType),
];

const familyOf = (dtype: DType): string | undefined => /float|u?int|complex|bool/.exec(dtype)?.[0];

const isQuantized = (dtype: DType): boolean => Boolean(blockOf(dtype) ?? subByteBitsOf(dtype));

/** Whether a cast to a dtype that names no tensor applies to one of `from`. */
export const goesWith = (from: DType, to: DType): boolean =>
  familyOf(from) === familyOf(to) || (isQuantized(from) && familyOf(to) === 'float');

/** A bare typed array stays one where the dtype has a class in every version of Node. */
function kindAfterCast({ kind, shape }: ArrayNode, dtype: DType): ArrayKind {
  if (kind === 'Tensor' || dtype === 'float16') return 'Tensor';
  const kinds = Object.keys(dtypeOfClass) as ArrayKind[];
  return kinds.find((candidate) => kindFits(candidate, { shape, dtype })) ?? 'Tensor';
}

type Chooser = (node: ArrayNode, keys: readonly Primitive[]) => DType | undefined;

function askCaller(cast: Extract<Cast, (leaf: never) => unknown>): Chooser {
  return ({ shape, dtype }, keys) => {
    const path = formatPath(keys);
    let chosen: unknown;
    try {
      chosen = cast({ path, shape: [...shape], dtype });
    } catch (error) {
      throw callerError(`The function in cast failed at ${path}`, error);
    }
    if (chosen === undefined || isDType(chosen)) return chosen;
    throw invalidArgument(`What cast gives for ${path}`, oneOf(...dtypeNames)[0], chosen);
  };
}

/**
 * The trees as they are after the cast: array nodes keep their indices, and get a new dtype and
 * perhaps a new kind. A shared tensor stays one, and goes by the first of its paths that has a
 * dtype. Throws if a path in `cast` names no tensor in any of the trees.
 */
export function castTrees(roots: readonly Node[], cast: Cast): Node[] {
  const rules =
    typeof cast === 'function' ? [] : entriesOf(typeof cast === 'string' ? { '': cast } : cast);
  const paths = new PatternSet(rules.map(([path]) => path));
  const byRules: Chooser = (node, keys) => {
    const applies = (index: number): boolean =>
      goesWith(node.dtype, rules[index][1]) ||
      (keys.length > 0 && paths.patterns[index].names(keys));
    const first = paths.matching(keys).find(applies);
    return first === undefined ? undefined : rules[first][1];
  };
  const choose = typeof cast === 'function' ? askCaller(cast) : byRules;

  const results = roots.map((root) => {
    const changed = new Map<Node, Node>();
    const encoded = new Set<Node>(); // Arrays that hold no numbers.
    walkEveryPath(root, (node, keys) => {
      if (node.type === 'instance' && codecNamed(node.name)?.opaque)
        encoded.add(node.child.type === 'ref' ? node.child.target : node.child);
      const dtype =
        node.type === 'array' && !node.unreadable && !encoded.has(node)
          ? choose(node, keys)
          : undefined;
      if (node.type !== 'array' || dtype === undefined || changed.has(node)) return;
      const problem = castProblem(node.dtype, dtype);
      if (problem) throw new CheckpointError('INVALID_ARGUMENT', `${formatPath(keys)}: ${problem}`);
      const kind = dtype === node.dtype ? node.kind : kindAfterCast(node, dtype);
      changed.set(node, { ...node, dtype, kind });
    });
    return mapTree(root, (node) => changed.get(node) ?? node);
  });
  // A bare dtype is no mistake in a tree without tensors.
  const unused = paths.firstUnused(({ text }) => text !== '');
  if (unused) throw unused.notFound('cast', roots[0]);
  return results;
}
