// Renaming maps each leaf's path through the rules, and then builds the tree once, in the old order.

import { CheckpointError, callerError, invalidArgument } from '../base/error.js';
import { memoize } from '../base/group.js';
import type { Rule } from '../base/options.js';
import { limits } from '../base/options.js';
import { isPrimitive } from './leaves.js';
import {
  type ByPath,
  columnsOf,
  countWildcards,
  hasNamedChildren,
  isByPath,
  namesNothing,
  type PatternMatch,
  PatternSet,
  parseSegments,
  type Segment,
  textOfKey,
} from './pattern.js';
import {
  type ContainerType,
  containerTypes,
  formatPath,
  GAP,
  isContainer,
  LEFT_OUT,
  type Primitive,
  pathCounter,
  type Tree,
  TreeCopier,
  tooManyNodes,
} from './table.js';

/** The keys on the way from the root to a leaf. */
type Keys = readonly Primitive[];

/**
 * A Rename says [where saved subtrees go](docs/api.md#rename). It is either new paths by old path,
 * which are applied one after another, or a function from the keys of each leaf to its new keys.
 * The function returns `undefined` to leave a leaf where it is.
 */
export type Rename = ByPath<string> | ((keys: Keys) => Keys | undefined);

export const aRenaming: Rule = [
  'an object of new paths by old path, or a function',
  (value) => typeof value === 'function' || isByPath(value, (path) => typeof path === 'string'),
];

/** A Route is the way to a leaf. */
interface Route {
  readonly keys: Keys;
  /**
   * The saved rows whose kind and class the places on the path are to have: one for the root, and
   * one after each key. The last is the leaf's own. A container that a rule has only named has
   * none.
   */
  readonly models: readonly (number | undefined)[];
}

/** Puts other keys in place of a route's first `count`. What lies below those moves along. */
function redirect({ keys, models }: Route, count: number, start: Keys): Route {
  if (start.length > limits.depth)
    throw new CheckpointError('LIMIT', `rename gives a path of more than ${limits.depth} keys`);
  const route = { keys: [...start], models: [] as (number | undefined)[] };
  for (let depth = 0, isSame = true; depth < start.length; depth++) {
    route.models.push(isSame && depth < count ? models[depth] : undefined);
    isSame &&= depth < count && textOfKey(start[depth]) === textOfKey(keys[depth]);
  }
  for (let depth = count; depth < keys.length; depth++) route.keys.push(keys[depth]);
  for (let depth = count; depth < models.length; depth++) route.models.push(models[depth]);
  return route;
}

function fillIn(segments: readonly Segment[], captures: readonly Keys[]): Primitive[] {
  let next = 0;
  const keys: Primitive[] = [];
  for (const segment of segments) {
    if (segment.type === 'key') keys.push(segment.text);
    else if (segment.type === 'deep' || (segment.type === 'word' && segment.text === '*'))
      keys.push(...captures[next++]);
    else {
      let { text } = segment;
      if (text.includes('*'))
        text = text.replaceAll('*', () => captures[next++].map(textOfKey).join('.'));
      keys.push(segment.type === 'index' && /^\d+$/.test(text) ? Number(text) : text);
    }
  }
  return keys;
}

/** The keys that take the place of those that a pattern has matched. */
function destinationOf(segments: readonly Segment[], match: PatternMatch): Keys {
  const renamed = fillIn(segments, match.captures);
  if (match.restOfKey === undefined) return renamed;
  // A key with dots stays one key.
  const above = match.keyCount - 1;
  const words = [...renamed.slice(above).map(textOfKey), ...match.restOfKey];
  return [...renamed.slice(0, above), ...(words.length > 0 ? [words.join('.')] : [])];
}

/** Rules are tried by an index, so each costs only as much as it moves. */
class Rules {
  readonly #oldPaths: PatternSet;
  readonly #newPaths: readonly (readonly Segment[])[];
  readonly #isUsed: Uint8Array;

  constructor(rules: ByPath<string>) {
    const [oldPaths, newPaths] = columnsOf(rules);
    this.#oldPaths = new PatternSet(oldPaths);
    this.#newPaths = newPaths.map(parseSegments);
    this.#isUsed = new Uint8Array(oldPaths.length);
    newPaths.forEach((path, i) => {
      if (!path.includes('*')) return;
      if (countWildcards(this.#newPaths[i]) <= countWildcards(parseSegments(oldPaths[i]))) return;
      throw new CheckpointError(
        'INVALID_ARGUMENT',
        `In rename, ${path} has more wildcards than ${oldPaths[i]} can fill`,
      );
    });
  }

  apply(route: Route): Route {
    let moved = route;
    for (let last = -1; ; ) {
      const rule = this.#oldPaths.matching(moved.keys).find((index) => index > last);
      if (rule === undefined) return moved;
      const match = this.#oldPaths.match(rule, moved.keys);
      moved = redirect(moved, match.keyCount, destinationOf(this.#newPaths[rule], match));
      this.#isUsed[rule] = 1;
      last = rule;
    }
  }

  checkUsed(renamed: Tree): void {
    const unused = this.#isUsed.indexOf(0);
    if (unused !== -1) throw namesNothing(this.#oldPaths.texts[unused], 'rename', renamed);
  }
}

function askCaller(rename: (keys: Keys) => unknown, route: Route): Route {
  const { keys } = route;
  let renamed: unknown;
  try {
    renamed = rename([...keys]);
  } catch (error) {
    throw callerError(`The function in rename failed at ${formatPath(keys)}`, error);
  }
  if (renamed === undefined) return route;
  if (!Array.isArray(renamed) || !renamed.every(isPrimitive))
    throw invalidArgument(`What rename gives for ${formatPath(keys)}`, 'an array of keys', renamed);
  return redirect(route, keys.length, renamed);
}

const isIndex = (key: Primitive): boolean => /^(0|[1-9]\d*)$/.test(textOfKey(key));

/** A Place is a node of the new tree, before it has a row. */
interface Place {
  readonly key: Primitive;
  /** The saved row that gives its kind and class, or that it holds. */
  model: number | undefined;
  /** Whether no route has brought the model, which is only the container that was saved here. */
  isInherited: boolean;
  /** The places in it, by their keys. A leaf has no such Map. */
  children: Map<Primitive, Place> | undefined;
}

const newPlace = (key: Primitive): Place => ({
  key,
  model: undefined,
  isInherited: false,
  children: undefined,
});

/** A Draft is the new tree while leaves are put into it. The first to reach a container gives its kind. */
class Draft {
  readonly #from: Tree;
  readonly #copier: TreeCopier;
  readonly #root: Place = newPlace(undefined);
  /** The saved containers that routes have brought to some place. */
  readonly #brought = new Set<number | undefined>();
  /** The children of saved containers, by the text of their keys. */
  readonly #savedChildrenOf = memoize((row: number) => {
    const children = this.#from.childrenOf(this.#from.contentOf(row));
    return new Map(children.map((child) => [textOfKey(this.#from.keys[child]), child]));
  });

  constructor(from: Tree) {
    this.#from = from;
    this.#copier = new TreeCopier(from);
  }

  /** Containers that meet are merged, and leaves that meet are an error. */
  put({ keys, models }: Route, origin: Keys): void {
    let place = this.#root;
    let above: number | undefined;
    for (let depth = 0; depth < keys.length; depth++) {
      if (place.children === undefined) {
        if (place.model !== undefined && !this.#takesKeys(place.model))
          throw collision(keys.slice(0, depth), origin);
        place.isInherited = place.model === undefined && models[depth] === undefined;
        place.model ??= models[depth] ?? this.#containerIn(above, place.key);
        place.children = new Map();
      }
      this.#bring(models[depth], place);
      above = place.model;
      place = this.#childOf(place, keys[depth]);
    }
    const leaf = models[keys.length] as number;
    if (this.#takesKeys(leaf)) this.#bring(leaf, place);
    if (place.model === undefined && place.children === undefined) place.model = leaf;
    else if (!this.#takesKeys(leaf) || !(place.children || this.#takesKeys(place.model as number)))
      throw collision(keys, origin);
  }

  /** Marks a path as left out, unless something else has taken it. Call it after every `put`. */
  putLeftOut({ keys, models }: Route): void {
    let place = this.#root;
    for (const key of keys) {
      if (place.children === undefined) break;
      if (!isIndex(key) && this.#typeOf(place) === containerTypes.Array) return;
      place = this.#childOf(place, key);
    }
    if (place.children === undefined) place.model ??= models[keys.length];
  }

  finish(): Tree {
    this.#add(this.#root, undefined);
    return this.#copier.to;
  }

  #bring(container: number | undefined, place: Place): void {
    if (container === place.model) place.isInherited = false;
    this.#brought.add(container);
  }

  #kindOf(model: number | undefined): string | undefined {
    const type = model === undefined ? undefined : this.#from.types[this.#from.contentOf(model)];
    return type && isContainer(type) ? type.kind : undefined;
  }

  #takesKeys(model: number): boolean {
    const kind = this.#kindOf(model);
    return kind !== undefined && kind !== 'Set' && kind !== 'MapEntries';
  }

  /** The saved container that was at a place, if any. */
  #containerIn(parent: number | undefined, key: Primitive): number | undefined {
    const row = parent === undefined ? parent : this.#savedChildrenOf(parent).get(textOfKey(key));
    return row !== undefined && this.#takesKeys(row) ? this.#from.resolve(row) : undefined;
  }

  #childOf(place: Place, key: Primitive): Place {
    // Only a Map tells 1 from '1'.
    const id =
      typeof key === 'string' || this.#kindOf(place.model) === 'Map' ? key : textOfKey(key);
    let child = place.children?.get(id);
    if (child) return child;
    child = newPlace(key);
    place.children?.set(id, child);
    return child;
  }

  /** An array stays one while its keys are indices. Any other but a Map becomes one if they are numbers. */
  #typeOf({ model, children }: Place): ContainerType {
    const kind = this.#kindOf(model);
    if (kind === 'Map') return containerTypes.Map;
    for (const { key } of children?.values() ?? []) {
      if (!((kind === 'Array' || typeof key === 'number') && isIndex(key)))
        return kind === 'BareObject' ? containerTypes.BareObject : containerTypes.Object;
    }
    return containerTypes.Array;
  }

  /** Adds the rows of a place. Returns whether it is just what its model was, and so stays shared. */
  #add(place: Place, key: Primitive, state?: number): boolean {
    const { from, to } = this.#copier;
    // A container that has moved away has taken its kind and class along.
    if (place.isInherited && this.#brought.has(place.model)) place.model = undefined;
    const model = state ?? place.model;
    if (place.children === undefined) {
      this.#copier.copy(model as number, key);
      return true;
    }
    const isInstance = model !== undefined && from.types[model].tag === 'instance';
    const row = to.add(isInstance ? from.types[model] : this.#typeOf(place), key);
    const isWhole = isInstance
      ? this.#add(place, undefined, from.resolve(model + 1))
      : this.#addChildren(place.children, to.types[row] as ContainerType, model);
    to.close(row);
    if (isWhole) this.#copier.noteWhole(model as number, row);
    return isWhole;
  }

  #addChildren(children: Map<Primitive, Place>, type: ContainerType, model = -1): boolean {
    const { from, to } = this.#copier;
    const places = [...children.values()];
    if (type.tag === 'list') places.sort((a, b) => Number(a.key) - Number(b.key));
    let isWhole = type === from.types[model];
    let [saved, length] = [model + 1, 0];
    for (const place of places) {
      let { key } = place;
      if (type.tag === 'list') {
        key = Number(key);
        if (key >= limits.nodes) throw tooManyNodes();
        while (length++ < key) to.add(GAP, length - 1);
      } else if (type.kind !== 'Map') key = textOfKey(key);
      isWhole &&= saved < from.ends[model] && from.keys[saved] === key;
      isWhole = this.#add(place, key) && isWhole && from.resolve(saved) === place.model;
      if (isWhole) saved = from.ends[saved];
    }
    return isWhole && saved === from.ends[model];
  }
}

function collision(at: Keys, origin: Keys): CheckpointError {
  return new CheckpointError(
    'INVALID_ARGUMENT',
    `rename gives ${formatPath(at)} two things to hold, one of them from ${formatPath(origin)}; ` +
      'rename the other first, or leave it out with select',
  );
}

/**
 * Gives a tree's leaves their new paths. With `mustMatch`, a rule that names nothing is an error.
 */
export function renameTree(tree: Tree, rename: Rename, mustMatch: boolean): Tree {
  const rules = typeof rename === 'function' ? undefined : new Rules(rename);
  const draft = new Draft(tree);
  const leftOut: Route[] = [];
  const count = pathCounter();
  const route = { keys: [] as Primitive[], models: [] as number[] };
  const visit = (row: number): void => {
    count();
    route.models.push(tree.resolve(row));
    if (hasNamedChildren(tree, row)) {
      for (const child of tree.childrenOf(tree.contentOf(row))) {
        route.keys.push(tree.keys[child]);
        visit(child);
        route.keys.pop();
      }
    } else if (tree.types[row] === LEFT_OUT) {
      leftOut.push(redirect(rules?.apply(route) ?? route, 0, []));
    } else {
      const moved = typeof rename === 'function' ? askCaller(rename, route) : rules?.apply(route);
      draft.put(moved as Route, route.keys);
    }
    route.models.pop();
  };
  visit(0);
  for (const marked of leftOut) draft.putLeftOut(marked);
  const renamed = draft.finish();
  if (mustMatch) rules?.checkUsed(renamed);
  return renamed;
}
