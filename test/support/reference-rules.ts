// Path rules in their plainest form: every rule is tried on every path, and each rename rule builds
// the whole tree anew. That costs rules times leaves, but is easy to check against the docs.
import { gap, leftOut } from '../../dist/lib/tree/node.js';
import { contentOf, entriesOf, withContent } from '../../dist/lib/tree/paths.js';
import { parseSegments, textOfKey } from '../../dist/lib/tree/reshape/pattern.js';

/** What a pattern's wildcards stand for in the shortest beginning of a path that it matches. */
export function match(pattern: string, keys) {
  const segments = parseSegments(pattern);
  const words = keys.flatMap((key, at) =>
    (typeof key === 'string' ? key.split('.') : [key]).map((value) => ({ value, at })),
  );
  const keysOf = (some) =>
    [...new Set(some.map(({ at }) => at))].map((key) => {
      const values = some.filter(({ at }) => at === key).map(({ value }) => value);
      return values.length === 1 ? values[0] : values.join('.');
    });
  const from = (position, i, captures) => {
    const segment = segments[position];
    if (!segment) return { captures, taken: words.slice(0, i), left: words.slice(i) };
    if (segment.type === 'deep') {
      for (let end = i; end <= words.length; end++) {
        const found = from(position + 1, end, [...captures, keysOf(words.slice(i, end))]);
        if (found) return found;
      }
      return undefined;
    }
    if (i === words.length) return undefined;
    const { value, at } = words[i];
    if (segment.type === 'key') {
      const isWholeKey = keys[at] === segment.text && words[i - 1]?.at !== at;
      return isWholeKey ? from(position + 1, i + keys[at].split('.').length, captures) : undefined;
    }
    const glob = new RegExp(`^${segment.text.replaceAll('*', '(.*)')}$`);
    const parts = segment.text === '*' ? [value] : glob.exec(textOfKey(value))?.slice(1);
    return parts && from(position + 1, i + 1, [...captures, ...parts.map((part) => [part])]);
  };
  return from(0, 0, []);
}

function destination(oldPath, newPath, keys) {
  const found = match(oldPath, keys);
  if (!found) return undefined;
  const next = () => found.captures.shift();
  const renamed = parseSegments(newPath).flatMap(({ type, text }) => {
    if (type === 'key') return text;
    if (type === 'deep' || (type === 'word' && text === '*')) return next();
    const filled = text.replaceAll('*', () => next().map(textOfKey).join('.'));
    return type === 'index' && /^\d+$/.test(filled) ? Number(filled) : filled;
  });
  const above = keys.length - 1;
  if (!String(keys[above]).includes('.') || parseSegments(oldPath).at(-1)?.type === 'key')
    return renamed;
  const words = [...renamed.slice(above), ...found.left.map(({ value }) => value)];
  return [...renamed.slice(0, above), ...(words.length > 0 ? [words.join('.')] : [])];
}

const isIndex = (key) => /^(0|[1-9]\d*)$/.test(textOfKey(key));

/** A tree that is put together from subtrees. `models` have been at its place, the latest first. */
class Builder {
  whole;
  children = new Map();

  constructor(
    public models,
    public key?,
  ) {}

  get kind() {
    const content = this.models[0] && contentOf(this.models[0]);
    return content && 'children' in content && content.kind;
  }

  get isArray() {
    const fits = ({ key }) => isIndex(key) && (this.kind === 'Array' || typeof key === 'number');
    return this.kind !== 'Map' && [...this.children.values()].every(fits);
  }

  child(key) {
    const idOf = (one) => (this.kind === 'Map' ? one : textOfKey(one));
    const models = this.models
      .flatMap((node) => entriesOf(node))
      .flatMap(([one, node]) => (idOf(one) === idOf(key) ? node : []));
    if (!this.children.has(idOf(key))) this.children.set(idOf(key), new Builder(models, key));
    return this.children.get(idOf(key));
  }

  open() {
    if (!this.whole) return;
    this.models.unshift(this.whole);
    this.whole = undefined;
    this.merge(this.models[0]);
  }

  merge(node) {
    if (!('children' in contentOf(node))) throw new Error('two things to hold');
    const isEmpty = (one) => 'children' in contentOf(one) && entriesOf(one).length === 0;
    if (this.whole && isEmpty(this.whole) && isEmpty(node)) return;
    this.open();
    for (const [key, child] of entriesOf(node)) if (child !== gap) this.child(key).put([], child);
  }

  put(keys, node) {
    if (keys.length > 0) {
      this.open();
      this.child(keys[0]).put(keys.slice(1), node);
    } else if (!this.whole && this.children.size === 0) this.whole = node;
    else this.merge(node);
  }

  markLeftOut(keys) {
    if (keys.length === 0 && this.children.size === 0) this.whole ??= leftOut;
    if (keys.length === 0 || (this.whole && entriesOf(this.whole).length === 0)) return;
    this.open();
    if (isIndex(keys[0]) || this.children.size === 0 || !this.isArray)
      this.child(keys[0]).markLeftOut(keys.slice(1));
  }

  finish() {
    if (this.whole) return this.whole;
    const keys = [...this.children.keys()];
    const children = [...this.children.values()].map((child) => child.finish());
    if (children.every((child) => child === leftOut)) return leftOut;
    const kind = ['Map', 'BareObject'].includes(this.kind) ? this.kind : 'Object';
    let content: object = { type: 'keyed', kind, keys, children };
    if (this.isArray) {
      const elements = [];
      for (const [i, key] of keys.entries()) elements[key] = children[i];
      content = {
        type: 'list',
        kind: 'Array',
        children: Array.from(elements, (one) => one ?? gap),
      };
    }
    return this.kind ? withContent(this.models[0], content) : content;
  }
}

export function rename(root, rules: Record<string, string>, mustMatch: boolean) {
  return Object.entries(rules).reduce((tree, [oldPath, newPath]) => {
    const placesIn = (node, from) => {
      if (node === gap) return [];
      const to = destination(oldPath, newPath, from);
      if (to) return [{ to, node, isMoved: true }];
      const within = entriesOf(node).flatMap(([key, child]) => placesIn(child, [...from, key]));
      return within.some(({ isMoved }) => isMoved) ? within : [{ to: from, node }];
    };
    const places = placesIn(tree, []);
    if (mustMatch && !places.some(({ isMoved }) => isMoved))
      throw new Error(`${oldPath} in rename names nothing`);
    const builder = new Builder([tree]);
    for (const { to, node } of places) if (node !== leftOut) builder.put(to, node);
    for (const { to, node } of places) if (node === leftOut) builder.markLeftOut(to);
    return builder.finish();
  }, root);
}
