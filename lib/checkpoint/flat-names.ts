// Names such as `layers.0.w` stand for the nested containers of a template, as they do in the paths
// of `select`. So an export can be read back into the tree that it was made from.

import { orbaxString } from '../format/orbax-layout.js';
import { type Container, openContainer } from '../tree/flatten.js';
import { isPrimitive, kindOf } from '../tree/leaves.js';
import {
  type ContainerType,
  containerTypes,
  hole,
  type Primitive,
  subtreeAt,
  type Tree,
  VALUE,
  type Value,
} from '../tree/table.js';

/** A Level is a container of the saved tree, or some flat names that are grouped like one. */
export interface Level {
  readonly type: ContainerType;
  readonly keys: Primitive[];
  readonly parts: Part[];
  /** Whether it has no kind of its own, and takes that of the template's container. */
  readonly isGroup: boolean;
}

/** A Part is a saved row, a group, or nothing for an element that no name stands for. */
export type Part = number | Level | undefined;

export function levelAt(tree: Tree, row: number): Level {
  const parts = tree.childrenOf(row);
  const keys = parts.map((child) => tree.keys[child]);
  return { type: tree.types[row] as ContainerType, keys, parts, isGroup: false };
}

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

const newGroup = (): Level => ({ type: containerTypes.Object, keys: [], parts: [], isGroup: true });

/** Groups one level of the saved tree as the template's container is grouped. */
export function regroup(saved: Level, container: Container): Level {
  const { isGroup } = saved;
  if (saved.type.tag === 'list') return saved;
  const { keys: wanted } = container;
  if (wanted?.length === saved.keys.length && wanted.every((key, i) => key === saved.keys[i]))
    return isGroup ? { ...saved, type: container.type } : saved;
  if (!isGroup && !saved.keys.some((key) => typeof key === 'string' && key.includes('.')))
    return saved;
  const names = namesOf(container);
  const places = new Map(names.map((name, i) => [name, i]));
  const own = new Set(saved.keys.map(String));
  // An array's elements are grouped also where the template has fewer, so that a message can say so.
  const open = { has: (name: string) => !own.has(name) && (places.has(name) || !wanted) };
  const parts = new Map<Primitive, Part>();
  for (const [i, key] of saved.keys.entries()) {
    const prefix = typeof key === 'string' && !places.has(key) ? prefixAmong(key, open) : undefined;
    if (prefix === undefined) {
      parts.set(key, saved.parts[i]);
      continue;
    }
    if (!parts.has(prefix)) parts.set(prefix, newGroup());
    const group = parts.get(prefix) as Level;
    group.keys.push((key as string).slice(prefix.length + 1));
    group.parts.push(saved.parts[i]);
  }
  if (!isGroup) return { ...saved, keys: [...parts.keys()], parts: [...parts.values()] };

  for (const [name, i] of places)
    if (!parts.has(name) && hasNoLeaves(container.items[i])) parts.set(name, newGroup());
  const texts = [...parts.keys()].map(String);
  const level = { type: container.type, isGroup };
  if (wanted) {
    const keys = texts.map((key) => (places.has(key) ? wanted[places.get(key) as number] : key));
    return { ...level, keys, parts: [...parts.values()] };
  }
  const isIndex = (key: string): boolean =>
    /^(0|[1-9]\d*)$/.test(key) && Number(key) < texts.length + names.length;
  if (!texts.every(isIndex)) return saved;
  const length = texts.reduce((most, key) => Math.max(most, Number(key) + 1), 0);
  const keys = Array.from({ length }, (_, i) => i);
  return { ...level, keys, parts: keys.map((i) => parts.get(String(i))) };
}

/** An export keeps leaves that are no tensors as notes. Puts back those that lie within the template. */
export function withNotes(tree: Tree, notes: Tree, template: unknown): Tree {
  const container = notes.length > 1 && openContainer(kindOf(template), template as object);
  if (tree.types[0].tag !== 'keyed' || notes.types[0].tag !== 'keyed' || !container) return tree;
  const names = new Set(namesOf(container));
  const taken = new Set(levelAt(tree, 0).keys);
  const wanted = notes.childrenOf(0).filter((row) => {
    const name = String(notes.keys[row]);
    if (notes.types[row] !== VALUE || taken.has(name)) return false;
    return names.has(name) || prefixAmong(name, names) !== undefined;
  });
  if (wanted.length === 0) return tree;
  const longer = subtreeAt(tree, 0);
  for (const row of wanted) longer.addValue(String(notes.keys[row]), notes.valueAt(row));
  longer.close(0);
  return longer;
}

/** A note as a value of the type that the template has. Nothing if it does not spell one. */
export function parseNote(note: Value, like: unknown): { value: Value } | undefined {
  const text = String(note);
  if (typeof like === 'string') return { value: text };
  if (kindOf(like) === 'Date') {
    const date = new Date(text);
    return orbaxString(date) === text ? { value: date } : undefined;
  }
  if (typeof like === 'bigint' && /^-?\d+$/.test(text)) return { value: BigInt(text) };
  const value = [Number(text), true, false, null, undefined];
  const spelt = value.findIndex((one) => String(one) === text);
  if (spelt !== -1) return { value: value[spelt] };
  return like === null || like === undefined || like === hole ? { value: text } : undefined;
}
