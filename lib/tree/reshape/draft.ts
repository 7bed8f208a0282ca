import { CheckpointError } from '../../base/error.js';
import { limits } from '../../base/limits.js';
import { tooManyNodes } from '../container.js';
import type { Node, Primitive } from '../node.js';
import { gap, leftOut } from '../omitted.js';
import { formatPath } from '../path.js';
import { contentOf, entriesOf, withContent } from '../paths.js';
import { textOfKey } from './pattern.js';

const isIndex = (key: Primitive): boolean => /^(0|[1-9]\d*)$/.test(textOfKey(key));

/** A tree that is put together from subtrees, each at a path of its own. */
export class Draft {
  readonly #keys: readonly Primitive[];
  /** What was here before. A container that is still here stays of its kind and class. */
  #model: Node | undefined;
  #modelChildren: Map<Primitive, Node> | undefined;
  /** Either one subtree, or children. */
  #whole: Node | undefined;
  readonly #children = new Map<Primitive, Draft>();

  constructor(model: Node | undefined, keys: readonly Primitive[] = []) {
    this.#model = model;
    this.#keys = keys;
  }

  /** Containers at one path are merged. Throws if two leaves meet. */
  put(keys: readonly Primitive[], node: Node, from: readonly Primitive[]): void {
    if (keys.length > 0) {
      this.#open(from);
      this.#child(keys[0]).put(keys.slice(1), node, from);
    } else if (this.#whole === undefined && this.#children.size === 0) {
      this.#whole = node;
    } else {
      this.#merge(node, from);
    }
  }

  /** Marks a place as left out, unless something else has taken it. Call it after every `put`. */
  markLeftOut(keys: readonly Primitive[]): void {
    if (keys.length === 0) {
      if (this.#children.size === 0) this.#whole ??= leftOut;
      return;
    }
    if (this.#whole && entriesOf(this.#whole).length === 0) return;
    this.#open(keys);
    if (isIndex(keys[0]) || this.#children.size === 0 || !this.#isArray())
      this.#child(keys[0]).markLeftOut(keys.slice(1));
  }

  finish(): Node {
    if (this.#whole) return this.#whole;
    const drafts = [...this.#children.values()];
    const children = drafts.map((draft) => draft.finish());
    if (children.every((child) => child === leftOut)) return leftOut;
    const keys = drafts.map((draft) => draft.#keys.at(-1));
    let content: Node;
    if (this.#isArray()) {
      const length = keys.reduce((most: number, key) => Math.max(most, Number(key) + 1), 0);
      if (length > limits.nodes) throw tooManyNodes();
      const elements = new Array<Node>(length).fill(gap);
      for (const [i, key] of keys.entries()) elements[Number(key)] = children[i];
      content = { type: 'list', kind: 'Array', children: elements };
    } else {
      const former = this.#formerKind();
      const kind = former === 'Map' || former === 'BareObject' ? former : 'Object';
      content = { type: 'keyed', kind, keys: [...this.#children.keys()], children };
    }
    return this.#model && this.#formerKind() ? withContent(this.#model, content) : content;
  }

  #formerKind(): string | undefined {
    const content = this.#model && contentOf(this.#model);
    return content && 'children' in content ? content.kind : undefined;
  }

  #isArray(): boolean {
    const kind = this.#formerKind();
    return (
      kind !== 'Map' &&
      [...this.#children.values()].every((draft) => {
        const key = draft.#keys.at(-1);
        return isIndex(key) && (kind === 'Array' || typeof key === 'number');
      })
    );
  }

  #child(key: Primitive): Draft {
    // Only a Map tells 1 from '1'.
    const idOf = (one: Primitive): Primitive =>
      this.#formerKind() === 'Map' ? one : textOfKey(one);
    this.#modelChildren ??= new Map(
      this.#model && entriesOf(this.#model).map(([one, child]) => [idOf(one), child]),
    );
    const id = idOf(key);
    const child =
      this.#children.get(id) ?? new Draft(this.#modelChildren.get(id), [...this.#keys, key]);
    this.#children.set(id, child);
    return child;
  }

  /** Makes room for more children beside those of the subtree that is here. */
  #open(from: readonly Primitive[]): void {
    const whole = this.#whole;
    if (whole === undefined) return;
    this.#whole = undefined;
    this.#model = whole;
    this.#modelChildren = undefined;
    this.#merge(whole, from);
  }

  #merge(node: Node, from: readonly Primitive[]): void {
    const content = contentOf(node);
    if (content.type !== 'keyed' && !(content.type === 'list' && content.kind === 'Array')) {
      throw new CheckpointError(
        'INVALID_ARGUMENT',
        `rename gives ${formatPath(this.#keys)} two things to hold, one of them from ${formatPath(from)}; ` +
          'rename the other first, or leave it out with select',
      );
    }
    this.#open(from);
    for (const [key, child] of entriesOf(node))
      if (child !== gap) this.#child(key).put([], child, from);
  }
}
