import type { Rule } from '../../base/options.js';
import { hole, isOmitted, leftOut, type Node, type Primitive, type Tree } from '../node.js';
import { contentOf, entriesOf, mapTree, pathCounter, withContent } from '../paths.js';
import { PatternSet } from './pattern.js';

/** Paths or globs of the subtrees to take. One that begins with `!` is left out. */
export type Select = string | readonly string[];

export const aSelection: Rule = [
  'a path or glob, or an array of at least one',
  (value) =>
    typeof value === 'string' ||
    (Array.isArray(value) &&
      value.length > 0 &&
      [...value].every((one) => typeof one === 'string')),
];

/** Tells the leaves that are selected, and remembers which paths named any. */
export class Selection {
  readonly #patterns: PatternSet;
  readonly #excludes: readonly boolean[];
  readonly #onlyExcludes: boolean;

  constructor(select: Select) {
    const texts = [select].flat();
    this.#patterns = new PatternSet(texts.map((text) => text.replace(/^!/, '')));
    this.#excludes = texts.map((text) => text.startsWith('!'));
    this.#onlyExcludes = !this.#excludes.includes(false);
  }

  takes(keys: readonly Primitive[]): boolean {
    const matching = this.#patterns.matching(keys);
    if (matching.some((index) => this.#excludes[index])) return false;
    return matching.length > 0 || this.#onlyExcludes;
  }

  /** Throws if a path has named nothing so far: it is most likely misspelt. */
  checkUsed(root: Node): void {
    const unused = this.#patterns.firstUnused();
    if (unused) throw unused.notFound('select', root);
  }

  /** The tree with `leftOut` in place of what is not selected. Its refs need mending. */
  apply(root: Node): Node {
    const count = pathCounter();
    const visit = (node: Node, keys: readonly Primitive[]): Node => {
      count();
      const entries = entriesOf(node);
      if (entries.length === 0) return this.takes(keys) ? node : leftOut;
      const children = entries.map(([key, child]) => visit(child, [...keys, key]));
      if (children.every((child, i) => child === entries[i][1])) return node;
      if (children.every((child) => child === leftOut)) return leftOut;
      return withContent(node, { ...contentOf(node), children } as Node);
    };
    return visit(root, []);
  }
}

/**
 * Takes out the marks of what was omitted. Array elements keep their indices, so holes are left
 * between them. An instance that has lost a part becomes plain data, since its class expects it whole.
 */
export function dropOmitted({ root, values }: Tree): Tree {
  if (root === leftOut)
    return { root: { type: 'keyed', kind: 'Object', keys: [], children: [] }, values };
  const aHole: Node = { type: 'value', index: values.length };
  const drop = (node: Node, original: Node): Node => {
    if (node.type === 'instance') return node === original ? node : node.child;
    if (!('children' in node && node.children.some(isOmitted))) return node;
    if (node.type === 'keyed') {
      const isKept = (_: unknown, i: number): boolean => !isOmitted(node.children[i]);
      return { ...node, keys: node.keys.filter(isKept), children: node.children.filter(isKept) };
    }
    const length = node.children.findLastIndex((child) => !isOmitted(child)) + 1;
    const children = node.children.slice(0, length);
    return { ...node, children: children.map((child) => (isOmitted(child) ? aHole : child)) };
  };
  return { root: mapTree(root, drop), values: [...values, hole] };
}
