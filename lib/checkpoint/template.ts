// Compares a saved tree with the caller's template, in one pass over both.

import { blockLengthOf, castProblem, isDTypeOrBlock } from '../base/dtype.js';
import { callerError, type Problem } from '../base/error.js';
import { memoize } from '../base/group.js';
import { formatSpec, isShape, sameShape, type TensorSpec } from '../base/shape.js';
import { describe } from '../base/text.js';
import { adapt, adviceOnForeign } from '../tree/adapters.js';
import { codecOf } from '../tree/classes.js';
import { type Container, flatten, holdsClonedTensor, openContainer } from '../tree/flatten.js';
import {
  type BuiltInKind,
  contentsOf,
  isArrayKind,
  isObject,
  isPrimitive,
  kindOf,
  leafTyper,
} from '../tree/leaves.js';
import { deviceSupport, ShardedTensor, type TensorData } from '../tree/sharded.js';
import {
  type ClassType,
  type ContainerType,
  formatPath,
  GAP,
  hole,
  isContainer,
  LEFT_OUT,
  type LeafType,
  leafType,
  type Primitive,
  REF,
  type RowType,
  type Tree,
  TreeCopier,
  VALUE,
  type Value,
} from '../tree/table.js';
import { Tensor } from '../tree/tensor.js';
import { type Level, levelAt, type Part, parseNote, ROOT_NAME, regroup } from './flat-names.js';
import { arrange, markOf, outlineOf, UnreadTensor } from './self-matching.js';

const optionalItems = new WeakSet<object>();

/**
 * Marks an object of a template to stay as it is, whatever the checkpoint has in its place, or
 * lacks.
 */
export function optional<T extends object>(item: T): T {
  optionalItems.add(item);
  return item;
}

const isOptional = (item: unknown): boolean => isObject(item) && optionalItems.has(item);

/** The key of the method of a {@link Composite}. */
export const lackedParts = Symbol('lackedParts');

/** An opaque instance in a template, such as a `perRank()`, whose parts are all saved in one tensor. */
export interface Composite {
  /** Names the parts that the instance wants and the tensor lacks, such as `rank 2`. */
  [lackedParts](saved: Tensor): string[];
}

/** `into` wants the template's own leaves; `like` only their kinds, so it also takes specs. */
type TemplateMode = 'into' | 'like';

export interface MatchOptions {
  /** Whether a path that only one side has is no problem. */
  readonly partial?: boolean;
  /** Whether another dtype is none. */
  readonly casts?: boolean;
  readonly saturates?: boolean;
  /** Whether a larger shape is none. */
  readonly grows?: boolean;
  /** Whether the saved tree is an export: it has only flat names, and its values are text. */
  readonly isExport?: boolean;
  /** The tree before `select` and `rename`, if either was given. */
  readonly stored?: Tree;
}

/** A PartialReport lists the subtrees that only the template or only the checkpoint has. */
export interface PartialReport {
  /** The paths that only the template has. The result has the template's own values there. */
  readonly missing: readonly string[];
  /** The paths that only the checkpoint has. They are not read. */
  readonly unused: readonly string[];
}

/** A Fit is what is to be restored. */
export interface Fit extends PartialReport {
  /**
   * The saved tree with the template's kinds, shapes and dtypes. What the template keeps of its own
   * counts among the values.
   */
  readonly tree: Tree;
  /** The template's leaves that are to be filled, and its frameworks' tensors, by row. */
  readonly objects: (object | undefined)[];
  /** The bytes of the leaves that are to be filled, by row. */
  readonly contents: (TensorData | undefined)[];
}

export interface Match extends Fit {
  /** The differences. If there are any, the rest means nothing. */
  readonly problems: readonly Problem[];
  /** Sentences that say which options would get past the problems. */
  readonly remedies: ReadonlySet<string>;
}

/** Finds every difference, and changes nothing. */
export function matchTemplate(
  saved: Tree,
  template: unknown,
  mode: TemplateMode,
  options: MatchOptions = {},
): Match {
  const matcher = new Matcher(saved, template, mode, options);
  try {
    matcher.visit(rootOf(saved, options), undefined, template);
    return matcher;
  } catch (error) {
    throw callerError(`Cannot use the template at ${formatPath(matcher.path)}`, error);
  }
}

const rootOf = (tree: Tree, { isExport }: MatchOptions): Part =>
  isExport && tree.types[0].tag === 'keyed' ? { ...levelAt(tree, 0), isGroup: true } : 0;

const KEEP_OWN =
  "To keep the template's own tensor where it cannot be filled, pass select: '!its.path'.";

class Matcher implements Match {
  readonly tree: Tree;
  readonly objects: Match['objects'];
  readonly contents: Match['contents'];
  readonly problems: Problem[] = [];
  readonly remedies = new Set<string>();
  readonly missing: string[] = [];
  readonly unused: string[] = [];
  readonly path: Primitive[] = [];
  readonly #saved: Tree;
  readonly #template: unknown;
  readonly #copier: TreeCopier;
  readonly #mode: TemplateMode;
  readonly #options: MatchOptions;
  readonly #typeOf = leafTyper();
  /** Marks the saved rows that have several paths. */
  readonly #isShared: Uint8Array;
  /** The result's row for each such saved row and each item of the template that it has met. */
  readonly #resultsOf = memoize((_row: number) => new Map<unknown, number>());
  #holdsTensors: ((row: number) => boolean) | undefined;

  constructor(saved: Tree, template: unknown, mode: TemplateMode, options: MatchOptions) {
    this.#saved = saved;
    this.#template = template;
    this.#copier = new TreeCopier(saved);
    this.#mode = mode;
    this.#options = options;
    this.tree = this.#copier.to;
    this.objects = new Array(saved.length);
    this.contents = new Array(saved.length);
    this.#isShared = new Uint8Array(saved.length);
    for (const target of new Set(saved.rowsOf('ref').map((row) => saved.indices[row])))
      this.#isShared.fill(1, target, saved.ends[target]);
  }

  /** What the checkpoint shares stays shared where the template shares it too, and is copied elsewhere. */
  visit(part: Part, key: Primitive, item: unknown): void {
    const type = typeof part === 'number' ? this.#saved.types[part] : undefined;
    if (type === LEFT_OUT || isOptional(item)) this.#keep(key, item);
    else if (type === GAP || part === undefined) this.#onlyInTemplate(key, item);
    else if (markOf(item)) this.#selfMatching(part, key, item);
    else if (typeof part !== 'number') this.#group(part, key, item);
    else if (type === VALUE || !this.#isShared[this.#saved.resolve(part)])
      this.#compare(this.#saved.resolve(part), key, item);
    else this.#shared(this.#saved.resolve(part), key, item);
  }

  #selfMatching(part: Part, key: Primitive, item: unknown): void {
    const { stored, partial: isPartial = false } = this.#options;
    const { template, type, problems, missing, unused } = arrange(
      item,
      outlineOf(this.#saved, part, item),
      stored ? outlineOf(stored, rootOf(stored, this.#options), this.#template) : undefined,
      { isInto: this.#mode === 'into', isPartial },
    );
    const prefix = this.path.length > 0 ? `${formatPath(this.path)}.` : '';
    for (const [paths, some] of [
      [undefined, problems],
      [this.missing, missing],
      [this.unused, unused],
    ] as const) {
      for (const { path, message } of some) {
        if (paths && isPartial) paths.push(prefix + path);
        else this.problems.push({ path: prefix + path, message });
      }
    }
    const added = this.tree.add(type, key);
    if (problems.length > 0) this.#keep(undefined, undefined);
    else this.visit(part, undefined, template);
    this.tree.close(added);
  }

  #shared(row: number, key: Primitive, item: unknown): void {
    const results = this.#resultsOf(row);
    const identity = item instanceof Tensor && this.#mode === 'like' ? item.data : item;
    const earlier = results.get(identity);
    if (earlier === undefined) {
      results.set(identity, this.tree.length);
      this.#compare(row, key, item);
    } else {
      this.tree.add(REF, key, this.tree.resolve(earlier));
    }
  }

  #compare(row: number, key: Primitive, item: unknown): void {
    const type = this.#saved.types[row];
    const kind = kindOf(item);
    if (type.tag === 'array') this.#tensor(row, key, item, kind);
    else if (type.tag === 'instance') this.#instance(row, key, item, kind);
    else if (type.tag !== 'value') this.#container(row, key, item, kind);
    else if (!isPrimitive(item) && item !== hole && kind !== 'Date') this.#differ(row, key, item);
    else if (this.#options.isExport) this.#note(row, key, item);
    else this.#copier.copy(row, key);
  }

  /** An export keeps a primitive as text, which is parsed as the template's type. */
  #note(row: number, key: Primitive, item: unknown): void {
    const text = this.#saved.valueAt(row);
    const parsed = parseNote(text, item);
    if (!parsed)
      this.#report(`the checkpoint has the note ${describe(text)}, the template ${describe(item)}`);
    this.#keep(key, parsed?.value);
  }

  #instance(row: number, key: Primitive, item: unknown, kind: BuiltInKind | undefined): void {
    const saved = this.#saved.types[row] as ClassType;
    const codec = kind === undefined && !isPrimitive(item) ? codecOf(item as object) : undefined;
    // Plain data in the template asks for plain data, which needs no class.
    if (codec === undefined) this.visit(row + 1, key, item);
    else if (codec.name !== saved.name) this.#differ(row, key, item);
    else {
      const added = this.tree.add(
        codec.opaque ? { ...saved, template: item as object } : saved,
        key,
      );
      if (codec.opaque) this.#copier.copy(row + 1, undefined);
      else this.visit(row + 1, undefined, codec.save(item as object));
      this.tree.close(added);
    }
  }

  /** Flat names have lost their classes, so the template's count. */
  #group(group: Level, key: Primitive, item: unknown): void {
    const kind = kindOf(item);
    const codec = kind === undefined && isObject(item) ? codecOf(item) : undefined;
    if (codec && !codec.opaque) {
      const added = this.tree.add({ tag: 'instance', name: codec.name }, key);
      this.visit(group, undefined, codec.save(item as object));
      this.tree.close(added);
      return;
    }
    const container = isSpec(item) ? undefined : openContainer(kind, item as object);
    const isRoot = this.path.length === 0 && group.keys.length === 1 && group.keys[0] === ROOT_NAME;
    const level = container ? regroup(group, container) : group;
    if (isRoot && !container) this.visit(group.parts[0], key, item);
    else if (container && sameFamily(level.type, container.type))
      this.#children(level, key, container);
    else {
      this.#reportMisfit(level.type, item);
      this.#keep(key, undefined);
    }
  }

  #container(row: number, key: Primitive, item: unknown, kind: BuiltInKind | undefined): void {
    const type = this.#saved.types[row] as ContainerType;
    const container = openContainer(kind, item as object);
    if (!container || !sameFamily(type, container.type)) this.#differ(row, key, item);
    else if (this.#isData(row, item)) this.#copier.copy(row, key);
    else this.#children(regroup(levelAt(this.#saved, row), container), key, container);
  }

  /** A collection without tensors, such as a history of losses, is data and not structure. */
  #isData(row: number, item: unknown): boolean {
    const { types } = this.#saved;
    if (familyOf(types[row] as ContainerType) === 'Object') return false;
    this.#holdsTensors ??= this.#saved.subtreesWith(
      (one) => types[one].tag === 'array' || types[one].tag === 'omitted',
    );
    return (
      !this.#holdsTensors(row) && flatten(item, 'within it', { sharing: true }).objects.length === 0
    );
  }

  #children({ type, keys, parts }: Level, key: Primitive, container: Container): void {
    if (type.tag !== container.type.tag) {
      this.#report('one of the two Maps has objects as keys and the other does not');
      this.#keep(key, undefined);
      return;
    }
    const { items } = container;
    const keyAt = (place: number): Primitive => (container.keys ? container.keys[place] : place);
    // A template's keys nearly always have the saved order, and then need no index.
    let places: Map<Primitive, number> | undefined;
    const added = this.tree.add(type, key);
    const depth = this.path.push(0) - 1;
    let inOrder = 0;
    for (let i = 0; i < parts.length; i++) {
      if (inOrder === i && i < items.length && keyAt(i) === keys[i]) inOrder++;
      else places ??= new Map(items.slice(i).map((_, nth) => [keyAt(i + nth), i + nth]));
      const place = places ? places.get(keys[i]) : i;
      places?.delete(keys[i]);
      this.path[depth] = keys[i];
      // The template's key is an interned string, with which the result is built faster.
      if (place !== undefined) this.visit(parts[i], keyAt(place), items[place]);
      else if (!this.#isOmitted(parts[i]))
        this.#onOneSide(this.unused, 'is in the checkpoint but not in the template');
    }
    const others = places?.values() ?? items.slice(inOrder).map((_, nth) => inOrder + nth);
    for (const place of others) {
      this.path[depth] = keyAt(place);
      this.#onlyInTemplate(keyAt(place), items[place]);
    }
    this.path.pop();
    this.tree.close(added);
  }

  #isOmitted(part: Part): boolean {
    return typeof part === 'number' ? this.#saved.types[part].tag === 'omitted' : !part;
  }

  #tensor(row: number, key: Primitive, item: unknown, given: BuiltInKind | undefined): void {
    const isClone =
      given === 'Object' && holdsClonedTensor(openContainer(given, item as object) as Container);
    const kind = isClone ? 'Tensor' : given;
    const isLeaf = isArrayKind(kind);
    const wanted = isLeaf ? this.#typeOf(kind, item as object) : this.#typeAskedBy(item, kind);
    if (wanted === undefined) {
      this.#differ(row, key, item);
      return;
    }
    const type = this.#fit(this.#saved.leafAt(row), wanted);
    const added = this.tree.add(type, key, this.#saved.indices[row]);
    if (wanted.adapter) this.objects[added] = item as object;
    if (!isLeaf || this.#mode !== 'into') return;
    if (item instanceof ShardedTensor) item.check('write');
    this.objects[added] = item as object;
    this.contents[added] = contentsOf(kind, item as object);
  }

  /** The type of a framework's tensor, or of a spec. */
  #typeAskedBy(item: unknown, kind: BuiltInKind | undefined): LeafType | undefined {
    if (item instanceof UnreadTensor) return leafType({ ...item, kind: 'Tensor' });
    const adapted = kind === undefined && isObject(item) ? adapt(item) : undefined;
    if (adapted) return leafType({ ...adapted, kind: 'Tensor' });
    if (this.#mode !== 'like' || !isSpec(item)) return undefined;
    const { shape, dtype, sharding: place } = item as TensorSpec & { sharding?: unknown };
    const sharding = place === undefined ? place : deviceSupport.get().layoutOf(place);
    if (place !== undefined && !sharding) {
      throw new Error(
        `its sharding must come from mesh.sharding() or be a device, but is ${describe(place)}`,
      );
    }
    sharding?.boxes(shape); // This checks that the two fit.
    return leafType({ kind: 'Tensor', shape, dtype, sharding });
  }

  /** The type of a saved tensor in the template's leaf. */
  #fit(saved: LeafType, { kind, shape, dtype, sharding, adapter }: LeafType): LeafType {
    const isSameSpec = dtype === saved.dtype && sameShape(shape, saved.shape);
    if (isSameSpec && kind === saved.kind && !sharding && !adapter) return saved;
    const source = saved.source ?? (isSameSpec ? undefined : saved);
    const { saturates } = this.#options;
    const type = leafType({ ...saved, kind, shape, dtype, sharding, adapter, source, saturates });
    if (!isSameSpec) this.#compareSpecs(saved, type);
    return type;
  }

  /** Reports a difference in shape or dtype, unless the options allow it. */
  #compareSpecs(saved: LeafType, wanted: LeafType): void {
    const { casts, grows } = this.#options;
    const hasGrown = isGrown(wanted);
    const obstacle = hasGrown ? growthProblem(saved, wanted, this.#mode === 'like') : undefined;
    const shapeFits = hasGrown ? !obstacle : sameShape(saved.shape, wanted.shape);
    if (shapeFits && !castProblem(saved.dtype, wanted.dtype)) {
      const [needsCast, needsGrow] = [saved.dtype !== wanted.dtype && !casts, hasGrown && !grows];
      if (needsCast) this.remedies.add("To convert to the template's dtypes, pass cast: true.");
      if (needsGrow) this.remedies.add('To restore into part of a larger tensor, pass grow: true.');
      if (!needsCast && !needsGrow) return;
      if (needsGrow) this.remedies.add(KEEP_OWN);
    } else {
      this.remedies.add(KEEP_OWN);
    }
    const reason =
      grows && !shapeFits
        ? `; ${obstacle ?? 'grow needs the same rank, and no dimension that is smaller'}`
        : '';
    this.#report(
      `the checkpoint has ${formatSpec(saved)}, the template ${formatSpec(wanted)}${reason}`,
    );
  }

  #keep(key: Primitive, item: unknown): void {
    this.tree.addValue(key, item as Value);
  }

  #onlyInTemplate(key: Primitive, item: unknown): void {
    if (!isOptional(item))
      this.#onOneSide(this.missing, 'is in the template but not in the checkpoint');
    this.#keep(key, item);
  }

  #onOneSide(paths: string[], message: string): void {
    if (this.#options.partial) {
      paths.push(formatPath(this.path));
    } else {
      this.#report(message);
      this.remedies.add('To restore what both have, pass partial; for other names, rename.');
    }
  }

  /** The saved subtree stays, so that a leaf in it that cannot be read is named first. */
  #differ(row: number, key: Primitive, item: unknown): void {
    this.#reportMisfit(this.#saved.types[row], item);
    this.#copier.copy(row, key);
  }

  #reportMisfit(saved: RowType, item: unknown): void {
    const advice = isObject(item) && !adapt(item) && adviceOnForeign(item);
    this.#report(
      `the checkpoint has ${describeType(saved)}, the template ${describe(item)}${advice ? `; ${advice}` : ''}`,
    );
  }

  #report(message: string): void {
    this.problems.push({ path: formatPath(this.path), message });
  }
}

function isSpec(item: unknown): item is TensorSpec {
  return (
    kindOf(item) === 'Object' &&
    isShape((item as TensorSpec).shape) &&
    isDTypeOrBlock((item as TensorSpec).dtype)
  );
}

/** Containers of one family can stand for each other. */
const familyOf = ({ kind }: ContainerType): string =>
  kind === 'BareObject' ? 'Object' : kind === 'MapEntries' ? 'Map' : kind;

const sameFamily = (a: ContainerType, b: ContainerType): boolean => familyOf(a) === familyOf(b);

function describeType(type: RowType): string {
  if (type.tag === 'array') return formatSpec(type);
  if (isContainer(type)) return `an instance of ${familyOf(type)}`;
  return type.tag === 'instance' ? `an instance of ${type.name}` : 'a primitive or a Date';
}

/** Whether a tensor has the rank of its stored array, is larger along some axis, and is smaller along none. */
export const isGrown = ({ shape, source }: LeafType): boolean =>
  source !== undefined &&
  shape.length === source.shape.length &&
  !sameShape(shape, source.shape) &&
  shape.every((length, axis) => length >= source.shape[axis]);

/** Why a saved array cannot grow into a larger one, if it cannot. A tensor that `isNew` has no values to keep. */
function growthProblem(saved: LeafType, grown: LeafType, isNew: boolean): string | undefined {
  const lastLength = grown.shape.at(-1) as number;
  const storedDType = (saved.source ?? saved).dtype;
  const blockLength = blockLengthOf(storedDType);
  if (lastLength % blockLength !== 0)
    return `the last dimension of ${storedDType} grows only by whole blocks of ${blockLength}`;
  if (saved.keyImplementation && lastLength !== saved.shape.at(-1))
    return 'the last dimension of a random key cannot grow';
  if (grown.sharding?.backend.relay)
    return `a tensor on ${grown.sharding.backend.name} cannot grow there; restore into one on the host, and devicePut() that`;
  if (isNew && grown.sharding?.memoryKind === 'disk')
    return 'a new tensor on disk has no values for the rest; use into in place of like';
  if (isNew && grown.dtype === 'float8_e8m0fnu')
    return `${grown.dtype} has no zero for the rest; use into in place of like`;
  return undefined;
}
