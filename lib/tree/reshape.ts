// `select`, `rename` and `cast`, as functions from table to table.

import { warn } from '../base/diagnostics.js';
import {
  blockOf,
  castProblem,
  type DType,
  dtypeNames,
  dtypeOfClass,
  isDType,
  itemSizeOf,
  subByteBitsOf,
} from '../base/dtype.js';
import { CheckpointError, callerError, invalidArgument } from '../base/error.js';
import { memoize } from '../base/group.js';
import { oneOf, type Rule } from '../base/options.js';
import type { TensorSpec } from '../base/shape.js';
import { codecNamed } from './classes.js';
import { asPrngKeys, kindFits } from './leaves.js';
import { type ByPath, columnsOf, hasNamedChildren, isByPath, PatternSet } from './pattern.js';
import { cannotDequantize, isTorchQuantized } from './quantized.js';
import { type Rename, renameTree } from './rename.js';
import {
  type ArrayKind,
  containerTypes,
  formatPath,
  hole,
  LEFT_OUT,
  type LeafType,
  leafType,
  type Primitive,
  pathCounter,
  REF,
  Tree,
  TreeCopier,
  VALUE,
} from './table.js';

/** The [paths](docs/api.md#paths) of the subtrees to take. One that begins with `!` is left out. */
export type Select = string | readonly string[];

export const aSelection: Rule = [
  'a path or glob, or an array of at least one',
  (value) =>
    typeof value === 'string' ||
    (Array.isArray(value) &&
      value.length > 0 &&
      [...value].every((one) => typeof one === 'string')),
];

/**
 * A Cast says [which tensors change their dtype](docs/api.md#cast). It is one dtype for all tensors
 * of that dtype's family, dtypes by path, or a function that is asked about each tensor.
 */
export type Cast =
  DType | ByPath<DType> | ((leaf: TensorSpec & { readonly path: string }) => DType | undefined);

export const aCast: Rule = [
  "a dtype such as 'bfloat16', an object of dtypes by path, or a function",
  (value) => isDType(value) || typeof value === 'function' || isByPath(value, isDType),
];

export interface Reshaping {
  /**
   * The [paths of the subtrees to take](docs/api.md#select). One that begins with `!` is left out.
   */
  readonly select?: Select;
  /**
   * [New paths](docs/api.md#rename) by old path, or a function from a leaf's keys to its new ones.
   */
  readonly rename?: Rename;
  /** Says which tensors [change their dtype](docs/api.md#cast). */
  readonly cast?: Cast;
  /**
   * Makes a cast turn a number that is out of range into the nearest end of the range, instead of
   * failing.
   */
  readonly saturate?: boolean;
}

/**
 * Selects, then renames, then casts; each goes by the paths that the one before gives. Tensors keep
 * their indices. The result may have rows that are omitted.
 *
 * With a template, a rename may find nothing: the template shows whether the result is right, and
 * the same call can then read checkpoints from before and after a change of names.
 */
export function reshape(
  saved: Tree,
  { select, rename, cast, saturate }: Reshaping,
  hasTemplate = false,
): Tree {
  let tree = saved;
  if (select !== undefined) {
    const selection = new Selection(select);
    tree = selection.apply(tree);
    selection.checkUsed(saved);
  }
  if (rename !== undefined) tree = renameTree(tree, rename, !hasTemplate);
  if (typeof cast === 'string') warnIfIdle(tree, cast);
  return cast === undefined ? tree : castTrees([tree], cast, saturate)[0];
}

/** A Selection tells the leaves that are selected, and remembers which paths have named any. */
export class Selection {
  readonly #patterns: PatternSet;
  readonly #excludes: readonly boolean[];
  readonly #onlyExcludes: boolean;

  constructor(select: Select) {
    const texts = typeof select === 'string' ? [select] : select;
    this.#excludes = texts.map((text) => text.startsWith('!'));
    this.#patterns = new PatternSet(
      texts.map((text, i) => (this.#excludes[i] ? text.slice(1) : text)),
    );
    this.#onlyExcludes = !this.#excludes.includes(false);
  }

  takes(keys: readonly Primitive[]): boolean {
    const matching = this.#patterns.matching(keys);
    if (matching.some((index) => this.#excludes[index])) return false;
    return matching.length > 0 || this.#onlyExcludes;
  }

  /** Throws if a path has named nothing so far: it is most likely misspelt. */
  checkUsed(tree: Tree): void {
    this.#patterns.checkUsed('select', tree);
  }

  /** The tree with `LEFT_OUT` in place of what is not selected. */
  apply(from: Tree): Tree {
    const copier = new TreeCopier(from);
    const { to } = copier;
    const count = pathCounter();
    const keys: Primitive[] = [];
    /** Returns whether the subtree is taken whole. */
    const visit = (given: number, key: Primitive): boolean => {
      count();
      const row = from.resolve(given);
      if (!hasNamedChildren(from, row)) {
        const isTaken = this.takes(keys);
        if (isTaken) copier.copy(row, key);
        else to.add(LEFT_OUT, key);
        return isTaken;
      }
      const copy = to.add(from.types[row], key);
      const isInstance = from.types[row].tag === 'instance';
      let [isWhole, isEmpty] = [true, true];
      for (let child = row + 1; child < from.ends[row]; child = from.ends[child]) {
        const next = to.length;
        if (!isInstance) keys.push(from.keys[child]);
        isWhole = visit(child, from.keys[child]) && isWhole;
        if (!isInstance) keys.pop();
        isEmpty &&= to.types[next] === LEFT_OUT;
      }
      to.close(copy);
      if (isEmpty) to.replace(copy, LEFT_OUT);
      else if (isWhole) copier.noteWhole(row, copy);
      return isWhole;
    };
    visit(0, undefined);
    return to;
  }
}

/**
 * Takes out the rows that are omitted. Array elements keep their indices, so holes are left between
 * them. An instance that has lost a part becomes plain data, since its class expects it whole.
 */
export function dropOmitted(from: Tree): Tree {
  if (from.rowsOf('omitted').length === 0) return from;
  const isOmitted = (row: number): boolean => from.types[row].tag === 'omitted';
  const hasLostPart = from.subtreesWith(isOmitted);
  const to = new Tree();
  const copies = new Uint32Array(from.length);
  const visit = (row: number, key: Primitive): void => {
    const type = from.types[row];
    copies[row] = to.length;
    if (type === VALUE) to.addValue(key, from.valueAt(row));
    else if (type.tag === 'instance' && hasLostPart(row)) visit(row + 1, key);
    else copyWithChildren(row, key);
  };
  const copyWithChildren = (row: number, key: Primitive): void => {
    const type = from.types[row];
    const copy = to.add(type, key, type === REF ? copies[from.indices[row]] : from.indices[row]);
    const children = from.childrenOf(row);
    children.length = children.findLastIndex((child) => !isOmitted(child)) + 1;
    for (const child of children) {
      if (!isOmitted(child)) visit(child, from.keys[child]);
      else if (type.tag === 'list') to.addValue(from.keys[child], hole);
    }
    to.close(copy);
  };
  if (isOmitted(0)) to.add(containerTypes.Object, undefined);
  else visit(0, undefined);
  return to;
}

const familyOf = memoize((dtype: DType) => /float|u?int|complex|bool/.exec(dtype)?.[0]);

const isQuantized = (dtype: DType): boolean => Boolean(blockOf(dtype) ?? subByteBitsOf(dtype));

/** Whether a cast to a dtype that names no tensor applies to one of `from`. */
const goesWith = (from: DType, to: DType): boolean =>
  familyOf(from) === familyOf(to) || (isQuantized(from) && familyOf(to) === 'float');

/** A tensor of rank 0 is often a counter, which has to stay exact, and narrowing it saves nothing. */
const isNarrowedScalar = ({ shape, dtype }: LeafType, to: DType): boolean =>
  shape.length === 0 && itemSizeOf(to) <= itemSizeOf(dtype);

/** Someone who asks for `int8` of a model in floats expects a smaller one, and would not get it. */
function warnIfIdle(tree: Tree, cast: DType): void {
  const dtypeAt = (row: number): DType => tree.leafAt(row).dtype;
  if (tree.arrays.length === 0 || tree.arrays.some((row) => goesWith(dtypeAt(row), cast))) return;
  const dtypes = [...new Set(tree.arrays.map(dtypeAt))];
  warn(
    'MISMATCH',
    `cast: '${cast}' changes nothing. A dtype alone applies only to tensors of its own family, and these are ${dtypes.join(', ')}. To cast across families, name each tensor or give a function`,
  );
}

/** A bare typed array stays one where the dtype has a class in every version of Node. */
function typeAfterCast(source: LeafType, dtype: DType, saturates: boolean): LeafType {
  if (dtype === source.dtype) return source;
  const kinds = source.kind === 'Tensor' || dtype === 'float16' ? [] : Object.keys(dtypeOfClass);
  const kind = (kinds as ArrayKind[]).find((one) => kindFits(one, { ...source, dtype }));
  const type = leafType({ ...source, kind: kind ?? 'Tensor', dtype, source, saturates });
  return asPrngKeys(type, type.keyImplementation);
}

type Chooser = (type: LeafType, keys: readonly Primitive[]) => DType | undefined;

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
 * The trees as they are after the cast. A shared tensor stays one, and goes by the first of its paths
 * that has a dtype. Throws if a path in `cast` names no tensor in any of the trees.
 */
export function castTrees(trees: readonly Tree[], cast: Cast, saturates = false): Tree[] {
  const [texts, dtypes] =
    typeof cast === 'function'
      ? [[], []]
      : columnsOf(typeof cast === 'string' ? { '': cast } : cast);
  const paths = new PatternSet(texts);
  const byRules: Chooser = (type, keys) => {
    const applies = (index: number): boolean =>
      (goesWith(type.dtype, dtypes[index]) && !isNarrowedScalar(type, dtypes[index])) ||
      (keys.length > 0 && paths.spellsOut(index, keys));
    const first = paths.matching(keys).find(applies);
    return first === undefined ? undefined : dtypes[first];
  };
  const choose = typeof cast === 'function' ? askCaller(cast) : byRules;
  const castsOf = memoize((type: LeafType) =>
    memoize((to: DType) => typeAfterCast(type, to, saturates)),
  );

  const results = trees.map((tree) => {
    const chosen: (LeafType | undefined)[] = new Array(tree.length);
    const encoded = new Set<number>(); // These arrays hold no numbers.
    tree.forEachPath((row, keys) => {
      const type = tree.types[row];
      if (type.tag === 'instance' && codecNamed(type.name)?.opaque)
        encoded.add(tree.resolve(row + 1));
      if (
        isTorchQuantized(tree, row) &&
        paths.matching(keys).some((i) => goesWith('float32', dtypes[i]))
      )
        throw cannotDequantize(keys);
      if (type.tag !== 'array' || type.unreadable || encoded.has(row)) return;
      const dtype = choose(type, keys);
      if (dtype === undefined || chosen[row]) return;
      const problem = castProblem(type.dtype, dtype);
      if (problem) throw new CheckpointError('INVALID_ARGUMENT', `${formatPath(keys)}: ${problem}`);
      chosen[row] = castsOf(type)(dtype);
    });
    return tree.mapLeaves((type, row) => chosen[row] ?? type);
  });
  // A bare dtype is no mistake in a tree without tensors.
  paths.checkUsed('cast', trees[0], (text) => text !== '');
  return results;
}
