import { type Container, isPrimitive, openContainer } from './container.js';
import {
  gap,
  hole,
  type KeyedNode,
  type ListNode,
  type Node,
  type Tree,
  type Value,
} from './node.js';
import { kindOf } from './template.js';

/** A tree that is one tensor has this name in a format of flat names. */
export const ROOT_NAME = 'value';

const namesOf = ({ keys, items }: Container): string[] =>
  items.map((_, i) => String(keys ? keys[i] : i));

/** The first of a name's beginnings, up to a dot, that is among `names`. */
function prefixAmong(name: string, names: { has(name: string): boolean }): string | undefined {
  for (let dot = name.indexOf('.'); dot !== -1; dot = name.indexOf('.', dot + 1))
    if (names.has(name.slice(0, dot))) return name.slice(0, dot);
  return undefined;
}

function hasNoLeaves(item: unknown, depth = 0): boolean {
  const container = isPrimitive(item) ? undefined : openContainer(kindOf(item), item as object);
  return depth < 32 && (container?.items.every((child) => hasNoLeaves(child, depth + 1)) ?? false);
}

/**
 * Lets names such as `layers.0.w` stand for the nested containers of a template, as they do in the
 * paths of `select`. So an export can be read back into the tree that it was made from.
 */
export class FlatNames {
  /** The nodes that have no kind of their own, and take that of the template's container. */
  readonly #groups = new Set<Node>();

  /** `root`, if given, is that of a format that has only flat names. */
  constructor(root?: Node) {
    if (root) this.#groups.add(root);
  }

  isGroup(node: Node): boolean {
    return this.#groups.has(node);
  }

  /** One level of the saved tree, grouped as the template's container is. */
  regroup(saved: KeyedNode | ListNode, container: Container): KeyedNode | ListNode {
    if (saved.type === 'list') return saved;
    const isGroup = this.isGroup(saved);
    if (!isGroup && !saved.keys.some((key) => typeof key === 'string' && key.includes('.')))
      return saved;
    const names = namesOf(container);
    const places = new Map(names.map((name, i) => [name, i]));
    const own = new Set(saved.keys.map(String));
    // An array's elements are grouped also where the template has fewer, so that a message can say so.
    const open = { has: (name: string) => !own.has(name) && (places.has(name) || !container.keys) };
    const children = new Map<unknown, Node>();
    saved.keys.forEach((key, i) => {
      const prefix =
        typeof key === 'string' && !places.has(key) ? prefixAmong(key, open) : undefined;
      if (prefix === undefined) {
        children.set(key, saved.children[i]);
        return;
      }
      if (!children.has(prefix)) children.set(prefix, this.#newGroup());
      const group = children.get(prefix) as Group;
      group.keys.push((key as string).slice(prefix.length + 1));
      group.children.push(saved.children[i]);
    });
    if (!isGroup)
      return { ...saved, keys: [...children.keys()] as string[], children: [...children.values()] };

    for (const [name, i] of places)
      if (!children.has(name) && hasNoLeaves(container.items[i]))
        children.set(name, this.#newGroup());
    const keys = [...children.keys()].map(String);
    if (container.keys) {
      const typed = keys.map((key) =>
        places.has(key) ? container.keys[places.get(key) as number] : key,
      );
      return { type: 'keyed', kind: container.kind, keys: typed, children: [...children.values()] };
    }
    const isIndex = (key: string): boolean =>
      /^(0|[1-9]\d*)$/.test(key) && Number(key) < keys.length + names.length;
    if (!keys.every(isIndex)) return saved;
    const length = keys.reduce((most, key) => Math.max(most, Number(key) + 1), 0);
    const elements = Array.from({ length }, (_, i) => children.get(String(i)) ?? gap);
    return { type: 'list', kind: container.kind, children: elements };
  }

  #newGroup(): Group {
    const group: Group = { type: 'keyed', kind: 'Object', keys: [], children: [] };
    this.#groups.add(group);
    return group;
  }
}

type Group = KeyedNode & { keys: string[]; children: Node[] };

/** An export keeps leaves that are no tensors as notes. Puts back those that lie within the template. */
export function withNotes({ root, values }: Tree, notes: Tree, template: unknown): Tree {
  const container = openContainer(kindOf(template), template as object);
  if (root.type !== 'keyed' || notes.root.type !== 'keyed' || !container) return { root, values };
  const names = new Set(namesOf(container));
  const taken = new Set(root.keys);
  const [keys, children, all] = [[...root.keys], [...root.children], [...values]];
  for (const [i, note] of notes.root.children.entries()) {
    const name = String(notes.root.keys[i]);
    if (note.type !== 'value' || taken.has(name)) continue;
    if (!names.has(name) && prefixAmong(name, names) === undefined) continue;
    keys.push(name);
    children.push({ type: 'value', index: all.push(notes.values[note.index]) - 1 });
  }
  return keys.length === taken.size
    ? { root, values }
    : { root: { ...root, keys, children }, values: all };
}

/** A note as a value of the type that the template has. Nothing if it does not spell one. */
export function parseNote(note: Value, like: unknown): { value: Value } | undefined {
  const text = String(note);
  if (typeof like === 'string') return { value: text };
  if (kindOf(like) === 'Date') {
    const date = new Date(text);
    return (date.toJSON() ?? 'Invalid Date') === text ? { value: date } : undefined;
  }
  if (typeof like === 'bigint' && /^-?\d+$/.test(text)) return { value: BigInt(text) };
  const value = [Number(text), true, false, null, undefined];
  const spelt = value.findIndex((one) => String(one) === text);
  if (spelt !== -1) return { value: value[spelt] };
  return like === null || like === undefined || like === hole ? { value: text } : undefined;
}
