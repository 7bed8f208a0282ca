import { inNaturalOrder } from '../formats/names.js';
import type { KeyedNode, Node, Primitive } from '../tree/node.js';

export type Child = readonly [key: Primitive, node: Node];

/** A dot with something on either side. */
const INNER_DOT = /(?<=[^.])\.(?=[^.])/;

export const isDotted = (key: Primitive): boolean => typeof key === 'string' && INNER_DOT.test(key);

/**
 * One level of the tree that flat names stand for: `a.b` and `a.c` become `a`, with `b` and `c` in it.
 * A name that shares its start with no other stays as it is.
 */
export function foldNames(children: readonly Child[]): Child[] {
  const folded: Child[] = [];
  const groups = new Map<string, Child[]>();
  for (const child of children) {
    const [key] = child;
    const start = isDotted(key) ? (key as string).split(INNER_DOT, 1)[0] : undefined;
    if (start === undefined) folded.push(child);
    else groups.get(start)?.push(child) ?? groups.set(start, [child]);
  }
  for (const [start, members] of groups) {
    const group: KeyedNode = {
      type: 'keyed',
      kind: 'Object',
      keys: members.map(([key]) => (key as string).slice(start.length + 1)),
      children: members.map(([, node]) => node),
    };
    folded.push(members.length === 1 ? members[0] : [start, group]);
  }
  return folded;
}

export const byName = ([a]: Child, [b]: Child): number => inNaturalOrder(String(a), String(b));
