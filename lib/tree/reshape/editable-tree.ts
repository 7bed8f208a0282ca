// A tree in which moving a subtree costs nothing for the siblings that stay.
//
// The moves of one call happen at once. Afterwards each key of a container stands where the first
// leaf below it stood before, so a renamed key keeps its place. To that end siblings have ranks, and
// a new rank can be made next to any other without renumbering.

import { CheckpointError } from '../../base/error.js';
import { limits } from '../../base/limits.js';
import { tooManyNodes } from '../container.js';
import type { Node, Primitive } from '../node.js';
import { formatPath, gap, leftOut } from '../node.js';
import { contentOf, entriesOf, pathCounter, withContent } from '../paths.js';
import { textOfKey } from './pattern.js';

type Keys = readonly Primitive[];

/** Compared element by element, with 0 for a missing one. */
type Rank = readonly number[];

function compare(a: Rank, b: Rank): number {
  for (let i = 0; i < a.length || i < b.length; i++)
    if (a[i] !== b[i] && (a[i] || b[i])) return (a[i] ?? 0) - (b[i] ?? 0);
  return 0;
}

/** A randomized meldable heap of a container's children. Stale items go when they reach the top. */
interface Heap {
  readonly entry: Entry;
  readonly rank: Rank;
  left?: Heap;
  right?: Heap;
}

function meld(a: Heap | undefined, b: Heap | undefined): Heap | undefined {
  if (!a || !b) return a ?? b;
  if (compare(b.rank, a.rank) < 0) return meld(b, a);
  if (Math.random() < 0.5) a.left = meld(a.left, b);
  else a.right = meld(a.right, b);
  return a;
}

const isIndex = (key: Primitive): boolean => /^(0|[1-9]\d*)$/.test(textOfKey(key));

const holdsKeys = ({ kind }: Entry): boolean => !!kind && kind !== 'Set' && kind !== 'MapEntries';

function collision(at: Entry, from: Keys): CheckpointError {
  return new CheckpointError(
    'INVALID_ARGUMENT',
    `rename gives ${formatPath(at.keys())} two things to hold, one of them from ${formatPath(from)}; ` +
      'rename the other first, or leave it out with select',
  );
}

/** Shared by all leaves, and never added to. */
const noChildren = new Map<Primitive, Entry>();

/** A place in the tree, and what it holds. */
export class Entry {
  rank: Rank = [];
  /** What it holds; once changed, only the model for its class. */
  node: Node | undefined;
  /** The kind of container, such as `Map`. */
  kind: string | undefined;
  isChanged = true;
  children = noChildren;
  #heap: Heap | undefined;
  #isInHeap = false;
  /** The last round in which a subtree went into or through it. */
  reachedIn = 0;
  /** The last round in which it was made or filled. Later subtrees go after what it holds. */
  filledIn = 0;

  constructor(
    public parent?: Entry,
    public key?: Primitive,
  ) {}

  /** Expands a shared node under each of its paths. */
  load(node: Node, count: () => void): this {
    count();
    const content = contentOf(node);
    this.node = node;
    this.kind = 'children' in content ? content.kind : undefined;
    this.isChanged = false;
    const children = entriesOf(node).map(([key, child]) => this.add(key).load(child, count));
    for (let i = children.length - 1; i >= 0; i--) children[i].setRank([i]);
    return this;
  }

  /** Only a Map tells 1 from '1'. */
  idOf(key: Primitive): Primitive {
    return this.kind === 'Map' ? key : textOfKey(key);
  }

  add(key: Primitive): Entry {
    const child = new Entry(this, key);
    if (this.children === noChildren) this.children = new Map();
    this.children.set(this.idOf(key), child);
    return child;
  }

  setRank(rank: Rank): void {
    if (this.#isInHeap && rank === this.rank) return;
    this.rank = rank;
    this.#isInHeap = true;
    if (this.parent) this.parent.#heap = meld({ entry: this, rank }, this.parent.#heap);
  }

  /** Takes over what `other` holds. Without `other`, it is left with only the model. */
  take(other?: Entry): this {
    if (other) ({ node: this.node, kind: this.kind } = other);
    this.isChanged = other?.isChanged ?? true;
    this.children = other?.children ?? noChildren;
    this.#heap = other ? other.#heap : undefined;
    for (const child of this.children.values()) child.parent = this;
    return this;
  }

  /** An empty container is a leaf too. */
  get isLeaf(): boolean {
    return !this.isChanged && this.children.size === 0;
  }

  /** Whether it holds any leaf that is not left out. */
  hasContent(): boolean {
    return this.isLeaf ? this.node !== leftOut : this.first() !== undefined;
  }

  /** The first child that has content. */
  first(): Entry | undefined {
    for (let top = this.#heap; top; top = this.#heap = meld(top.left, top.right)) {
      if (top.rank !== top.entry.rank) continue;
      if (top.entry.hasContent()) return top.entry;
      top.entry.#isInHeap = false;
    }
    return undefined;
  }

  /** The entries from the root to this one. */
  lineage(): Entry[] {
    const entries = this.parent?.lineage() ?? [];
    entries.push(this);
    return entries;
  }

  keys(): Primitive[] {
    const keys = this.parent?.keys();
    keys?.push(this.key);
    return keys ?? [];
  }

  isWithin(root: Entry): boolean {
    const { parent } = this;
    if (!parent) return this === root;
    return parent.children.get(parent.idOf(this.key)) === this && parent.isWithin(root);
  }

  leaves(found: Entry[] = []): Entry[] {
    if (this.isLeaf) found.push(this);
    for (const child of this.children.values()) child.leaves(found);
    return found;
  }

  /** In their order, with those that are left out last. */
  sortedChildren(): Entry[] {
    const isLast = ({ node }: Entry): number => Number(node === leftOut);
    return [...this.children.values()].sort(
      (a, b) => isLast(a) - isLast(b) || compare(a.rank, b.rank),
    );
  }

  /** A subtree within which nothing has moved is the node that it was, so that it stays shared. */
  toNode(): Node {
    if (!this.isChanged) return this.node as Node;
    const entries = this.sortedChildren();
    let content: Node;
    if (this.kind === 'Array') {
      const length = entries.reduce((most, { key }) => Math.max(most, Number(key) + 1), 0);
      const children = new Array<Node>(length).fill(gap);
      for (const entry of entries) children[Number(entry.key)] = entry.toNode();
      content = { type: 'list', kind: 'Array', children };
    } else {
      const keys = entries.map(({ key }) => key);
      const children = entries.map((entry) => entry.toNode());
      content = { type: 'keyed', kind: this.kind as 'Object', keys, children };
    }
    return this.node ? withContent(this.node, content) : content;
  }
}

/** A subtree on its way, and the place that it has left. */
interface Move {
  readonly subtree: Entry;
  readonly from: Keys;
  readonly to: Keys;
  readonly lineage: readonly Entry[];
  /** The depth of the deepest container in `lineage` that keeps a leaf from before the subtree. */
  keepsEarlierAt: number;
}

/** Whether a subtree came from before an entry (negative), from within it (0), or from after it. */
type Side = number;

export class EditableTree {
  readonly root: Entry;
  /** Counts the calls of `move`. Ranks are made from it. */
  #round = 0;
  /** Orders the ranks that are made next to each other in one round. */
  #ordinal = 0;
  // The rest holds for one round.
  /** The children that get a new rank, by container. The old ranks hold until all subtrees are in. */
  #placed = new Map<Entry, { entry: Entry; rank: Rank }[]>();
  #arrived: Entry[] = [];
  /** What was at a vacated place. A container that is made there again keeps its kind and class. */
  #models = new Map<Entry, Entry>();
  /** The containers that another of a different kind was merged into. */
  #retyped = new Set<Entry>();
  /** Paths to mark as left out at the end, unless something else has taken them. */
  #leftOut: Keys[] = [];

  constructor(root: Node) {
    this.root = new Entry().load(root, pathCounter());
  }

  /**
   * Moves subtrees, of which none is within another, to new paths. Containers that meet are merged,
   * and leaves that meet are an error. Gives the entries whose leaves have new paths.
   */
  move(destinations: ReadonlyMap<Entry, Keys>): Entry[] {
    this.#round++;
    this.#placed = new Map();
    this.#arrived = [];
    this.#models = new Map();
    this.#leftOut = [];
    const moves = [...destinations].map(([entry, to]) => this.#detach(entry, to));
    moves.sort(({ lineage: a }, { lineage: b }) => {
      const fork = a.findIndex((entry, depth) => entry !== b[depth]);
      return compare(a[fork].rank, b[fork].rank);
    });
    for (const move of moves) {
      move.keepsEarlierAt = move.lineage.findLastIndex((entry, depth) => {
        const first = entry.first();
        return first && compare(first.rank, move.lineage[depth + 1].rank) < 0;
      });
    }
    for (const move of moves) {
      if (move.subtree.node === leftOut) this.#leftOut.push(move.to);
      else this.#put(this.root, 0, 0, move.to, move.subtree, move);
    }

    for (const container of this.#retyped) this.#placedIn(container);
    for (const [container, placed] of this.#placed) this.#settle(container, placed);
    for (const { lineage } of moves) {
      const emptied = lineage.find((entry) => !entry.hasContent());
      if (!emptied?.isWithin(this.root)) continue;
      if (emptied.leaves().length > 0) this.#leftOut.push(emptied.keys());
      emptied.parent?.children.delete(emptied.parent.idOf(emptied.key));
    }
    for (const keys of this.#leftOut) this.#markLeftOut(keys);
    return this.#arrived;
  }

  #placedIn(container: Entry): { entry: Entry; rank: Rank }[] {
    const placed = this.#placed.get(container) ?? [];
    this.#placed.set(container, placed);
    return placed;
  }

  #isTaken(entry: Entry | undefined): boolean {
    return !!entry && (entry.reachedIn === this.#round || entry.hasContent());
  }

  #noteFilled(entry: Entry): void {
    if (entry.filledIn !== this.#round && entry.parent?.filledIn !== this.#round)
      this.#arrived.push(entry);
    entry.filledIn = this.#round;
  }

  #detach(entry: Entry, to: Keys): Move {
    if (to.length > limits.depth)
      throw new CheckpointError('LIMIT', `rename gives a path of more than ${limits.depth} keys`);
    const lineage = entry.lineage();
    const subtree = new Entry().take(entry);
    this.#models.set(entry.take(), subtree);
    for (const each of lineage) each.isChanged = true;
    return { subtree, from: entry.keys(), to, lineage, keepsEarlierAt: -1 };
  }

  /** Whether the subtree of a move comes before all that the entry at `depth` holds. */
  #comesFirst(entry: Entry, depth: number, side: Side, { keepsEarlierAt }: Move): boolean {
    if (entry.reachedIn === this.#round) return false;
    return side < 0 || (side === 0 && keepsEarlierAt < depth) || !entry.hasContent();
  }

  /** Puts `subtree` at the path `rest` below `entry`, which is at `depth`. */
  #put(entry: Entry, depth: number, side: Side, rest: Keys, subtree: Entry, move: Move): void {
    const isFree = !this.#isTaken(entry);
    const isFirst = this.#comesFirst(entry, depth, side, move);
    entry.reachedIn = this.#round;
    if (isFree && rest.length === 0) {
      for (const leaf of entry.leaves()) this.#leftOut.push(leaf.keys());
      this.#noteFilled(entry.take(subtree));
      return;
    }
    if (!isFree && entry.isLeaf && !holdsKeys(entry)) throw collision(entry, move.from);
    if (rest.length === 0) {
      if (!holdsKeys(subtree)) throw collision(entry, move.from);
      if (subtree.isLeaf && entry.isLeaf) {
        if (isFirst) entry.take(subtree);
        return;
      }
      if (isFirst) this.#remodel(entry, subtree, move.from);
    }
    if (entry.kind === undefined) entry.node = undefined;
    entry.isChanged = true;
    const sideHere = entry.filledIn === this.#round || entry === move.lineage.at(-1) ? 1 : side;
    if (rest.length > 0) this.#descend(entry, depth, sideHere, rest, subtree, move);
    for (const part of rest.length > 0 ? [] : subtree.sortedChildren()) {
      if (part.node === leftOut) this.#leftOut.push([...entry.keys(), part.key]);
      else this.#descend(entry, depth, sideHere, [part.key], part, move);
    }
  }

  /** Goes on into the child with the first key of `rest`, and moves that forward if need be. */
  #descend(entry: Entry, depth: number, side: Side, rest: Keys, subtree: Entry, move: Move): void {
    const round = this.#round;
    const child = entry.children.get(entry.idOf(rest[0])) ?? this.#addChild(entry, rest[0]);
    const source = side === 0 ? move.lineage[depth + 1] : undefined;
    const childSide = child === source ? 0 : source ? compare(source.rank, child.rank) || 1 : side;
    if (this.#comesFirst(child, depth + 1, childSide, move)) {
      let rank = child.rank;
      if (!source) rank = [side < 0 ? -round : limits.nodes + round, this.#ordinal++];
      else if (child !== source) {
        const isAfter = move.keepsEarlierAt > depth || source.reachedIn === round;
        // The later the round, the nearer to the sibling that the subtree came from.
        rank = [...source.rank, (isAfter ? 1 : -1) / round, this.#ordinal++];
      }
      child.key = rest[0];
      this.#placedIn(entry).push({ entry: child, rank });
    }
    this.#put(child, depth + 1, childSide, rest.slice(1), subtree, move);
  }

  #addChild(container: Entry, key: Primitive): Entry {
    const child = container.add(key);
    const model = this.#models.get(container)?.children.get(container.idOf(key));
    child.node = model?.node;
    child.kind = model?.kind;
    if (model) this.#models.set(child, model);
    this.#noteFilled(child);
    return child;
  }

  /** Of two containers that are merged, the earlier gives the kind and the class. */
  #remodel(container: Entry, model: Entry, from: Keys): void {
    container.node = model.node;
    if (container.kind === model.kind) return;
    container.kind = model.kind;
    this.#retyped.add(container);
    const children = [...container.children.values()];
    container.children = new Map();
    for (const child of children) {
      const id = container.idOf(child.key);
      if (!this.#isTaken(container.children.get(id))) container.children.set(id, child);
      else if (this.#isTaken(child)) throw collision(child, from);
    }
  }

  /** An array stays one while its keys are indices. Any other but a Map becomes one if they are numbers. */
  #settle(container: Entry, placed: readonly { entry: Entry; rank: Rank }[]): void {
    const { kind, children } = container;
    const isRetyped = this.#retyped.delete(container);
    const fits = (child: Entry | undefined): boolean =>
      !child ||
      ((kind === 'Array' || typeof child.key === 'number') && isIndex(child.key)) ||
      !this.#isTaken(child);
    const isArray =
      kind !== 'Map' &&
      placed.every(({ entry }) => fits(entry)) &&
      ((kind === 'Array' && !isRetyped) ||
        (fits(container.first()) && [...children.values()].every(fits)));
    container.kind = isArray ? 'Array' : kind === 'Map' || kind === 'BareObject' ? kind : 'Object';
    if (!isArray) for (const { entry, rank } of placed) entry.setRank(rank);
    if (kind === 'Map') return;
    const isNewKind = isRetyped || container.kind !== kind;
    for (const child of isNewKind ? children.values() : placed.map(({ entry }) => entry)) {
      if (!isArray) child.key = textOfKey(child.key);
      else if (!isIndex(child.key)) children.delete(textOfKey(child.key));
      else if (Number(child.key) >= limits.nodes) throw tooManyNodes();
      else {
        child.key = Number(child.key);
        child.setRank([child.key]);
      }
    }
  }

  #markLeftOut(keys: Keys): void {
    let entry = this.root;
    for (const key of keys) {
      if (!entry.hasContent()) break;
      if (entry.isLeaf || (entry.kind === 'Array' && !isIndex(key))) return;
      if (entry.kind === 'Array' && Number(key) >= limits.nodes) throw tooManyNodes();
      entry.isChanged = true;
      const id = entry.idOf(key);
      entry = entry.children.get(id) ?? entry.add(entry.kind === 'Array' ? Number(key) : id);
    }
    if (!entry.hasContent()) this.#arrived.push(entry.take(new Entry().load(leftOut, () => {})));
  }
}
