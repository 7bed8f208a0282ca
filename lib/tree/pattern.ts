// Paths and globs, as `select`, `rename`, `cast` and handles take them.

import { types } from 'node:util';
import { CheckpointError } from '../base/error.js';
import { addToGroup } from '../base/group.js';
import { isRecord } from '../base/options.js';
import { containerTypes, formatPath, type Primitive, type Tree } from './table.js';

/**
 * Rules by [path](docs/api.md#paths), which apply in order. An object puts keys such as `0` first,
 * so for those pass a `Map`.
 */
export type ByPath<T> = Readonly<Record<string, T>> | ReadonlyMap<string, T>;

export function columnsOf<T>(rules: ByPath<T>): [paths: string[], values: T[]] {
  if (types.isMap(rules)) return [[...rules.keys()], [...rules.values()]] as [string[], T[]];
  const paths = Object.keys(rules);
  return [paths, paths.map((path) => (rules as Record<string, T>)[path])];
}

export function isByPath(rules: unknown, accepts: (value: unknown) => boolean): boolean {
  if (!isRecord(rules) && !types.isMap(rules)) return false;
  const [paths, values] = columnsOf(rules as ByPath<unknown>);
  return paths.every((path) => typeof path === 'string') && values.every(accepts);
}

/** Whether paths go on below a row. They end at what only keeps an order, such as a Set. */
export function hasNamedChildren(tree: Tree, row: number): boolean {
  const content = tree.contentOf(row);
  const type = tree.types[content];
  return (
    tree.ends[content] > content + 1 && (type.tag === 'keyed' || type === containerTypes.Array)
  );
}

/** The error for a path that names nothing in a tree. It is no `NOT_FOUND`, which is about the checkpoint. */
export function namesNothing(text: string, option: string, tree: Tree): CheckpointError {
  const children = hasNamedChildren(tree, 0) ? tree.childrenOf(tree.contentOf(0)) : [];
  const present = children.filter((row) => tree.types[row].tag !== 'omitted');
  const paths = present.slice(0, 8).map((row) => formatPath([tree.keys[row]]));
  const some = [...paths, ...(present.length > 8 ? ['and more'] : [])].join(', ');
  return new CheckpointError(
    'INVALID_ARGUMENT',
    `The path ${text} in ${option} names nothing${some && `; the tree has ${some}`}. inspect lists all paths`,
  );
}

/** A Segment is one step of a pattern. The `text` of a `word` or an `index` may hold `*`. */
export type Segment =
  { readonly type: 'word' | 'index' | 'key'; readonly text: string } | { readonly type: 'deep' };

export interface PatternMatch {
  /** What each `*` and `**` stood for, in order. */
  readonly captures: (readonly Primitive[])[];
  /** How many keys of the path it took, the last perhaps in part. */
  readonly keyCount: number;
  /** The words that are left of the last key, if it has dots and was matched word by word. */
  readonly restOfKey?: readonly string[];
}

/** A key, or one of the parts between its dots. */
interface Word {
  readonly value: Primitive;
  readonly keyIndex: number;
  readonly isDotted: boolean;
}

/** The steps of a path as `inspect` spells it, or of a pattern. The empty text is the root. */
export function parseSegments(text: string): Segment[] {
  if (/^\w+(\.\w+)*$/.test(text))
    return text.split('.').map((word) => ({ type: 'word', text: word }));
  const segments: Segment[] = [];
  const step = /\[("(?:[^"\\]|\\.)*")\]|\[([^\]["]+)\]|(?:^|(?<!^)\.)([^.[\]]+)/y;
  try {
    while (text !== '(root)' && step.lastIndex < text.length) {
      const { 1: quoted, 2: index, 3: word } = step.exec(text) as RegExpExecArray;
      if (quoted) segments.push({ type: 'key', text: JSON.parse(quoted) });
      else if (index) segments.push({ type: 'index', text: index });
      else segments.push(word === '**' ? { type: 'deep' } : { type: 'word', text: word });
    }
  } catch {
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      `${JSON.stringify(text)} is not a path; write it like params.layers[3].w, params["a.b"], params.*.w or **.w`,
    );
  }
  return segments;
}

export const textOfKey = (key: Primitive): string =>
  typeof key === 'string' ? key : typeof key === 'bigint' ? `${key}n` : String(key);

function wordsOf(keys: readonly Primitive[]): Word[] {
  const words: Word[] = [];
  for (let keyIndex = 0; keyIndex < keys.length; keyIndex++) {
    const key = keys[keyIndex];
    if (typeof key !== 'string' || !key.includes('.'))
      words.push({ value: key, keyIndex, isDotted: false });
    else for (const value of key.split('.')) words.push({ value, keyIndex, isDotted: true });
  }
  return words;
}

/** The reverse of {@link wordsOf}. */
function keysOf(words: readonly Word[]): Primitive[] {
  const keys: Primitive[] = [];
  words.forEach(({ value, keyIndex }, i) => {
    keys.push(i > 0 && words[i - 1].keyIndex === keyIndex ? `${keys.pop()}.${value}` : value);
  });
  return keys;
}

const isGlob = (segment: Segment): segment is Segment & { text: string } =>
  (segment.type === 'word' || segment.type === 'index') && segment.text.includes('*');

function compileGlob(text: string): RegExp {
  const literals = text.split('*').map((part) => part.replace(/[^\w]/g, '\\$&'));
  return new RegExp(`^${literals.join('(.*)')}$`, 's');
}

/**
 * Names subtrees. `*` stands for any text within a key, and `**` for any number of keys. A key with
 * dots in it, as PyTorch's are, matches as if it were nested.
 */
export class Pattern {
  readonly text: string;
  readonly segments: readonly Segment[];
  /** How many `*` and `**` it has. */
  readonly wildcards: number;
  readonly #globs: readonly (RegExp | undefined)[];

  constructor(text: string) {
    this.text = text;
    this.segments = parseSegments(text);
    this.wildcards = countWildcards(this.segments);
    this.#globs = this.segments.map((segment) =>
      isGlob(segment) && segment.text !== '*' ? compileGlob(segment.text) : undefined,
    );
  }

  /** Matches the shortest beginning of the path that it can. */
  match(keys: readonly Primitive[]): PatternMatch | undefined {
    const words = wordsOf(keys);
    const from = (position: number, at: number): PatternMatch | undefined => {
      const segment = this.segments[position];
      if (segment === undefined) return this.#end(words, at);
      if (segment.type === 'deep') {
        for (let next = at; next <= words.length; next++) {
          const rest = from(position + 1, next);
          rest?.captures.unshift(keysOf(words.slice(at, next)));
          if (rest) return rest;
        }
        return undefined;
      }
      if (at === words.length) return undefined;
      const { value, keyIndex } = words[at];
      if (segment.type === 'key') {
        if (keys[keyIndex] !== segment.text || words[at - 1]?.keyIndex === keyIndex)
          return undefined;
        return from(position + 1, at + segment.text.split('.').length);
      }
      if (!segment.text.includes('*'))
        return textOfKey(value) === segment.text ? from(position + 1, at + 1) : undefined;
      const glob = this.#globs[position];
      const parts = glob ? glob.exec(textOfKey(value))?.slice(1) : [value];
      const rest = parts && from(position + 1, at + 1);
      rest?.captures.unshift(...(parts ?? []).map((part) => [part]));
      return rest;
    };
    return from(0, 0);
  }

  #end(words: readonly Word[], at: number): PatternMatch {
    if (at === 0) return { captures: [], keyCount: 0 };
    const { keyIndex, isDotted } = words[at - 1];
    const restOfKey =
      isDotted && this.segments.at(-1)?.type !== 'key'
        ? words
            .filter((word, i) => i >= at && word.keyIndex === keyIndex)
            .map(({ value }) => String(value))
        : undefined;
    return { captures: [], keyCount: keyIndex + 1, restOfKey };
  }
}

export function countWildcards(segments: readonly Segment[]): number {
  return segments.reduce((count, segment) => {
    if (segment.type === 'deep') return count + 1;
    return isGlob(segment) ? count + segment.text.split('*').length - 1 : count;
  }, 0);
}

/**
 * A node of a trie of patterns, which is run as a nondeterministic automaton. The symbols are words
 * and the wildcard is `**`; below `globs`, they are the characters of one word, and it is `*`.
 */
class State {
  /** Most states have one literal edge, which then needs no Map. */
  #symbol?: string;
  #next?: State;
  #others?: Map<string, State>;
  /** Entered without a symbol, and stays active on any symbol. */
  wildcard?: State;
  isWildcard = false;
  /** The edge for a word that is just `*`. */
  anyWord?: State;
  globs?: State;
  /** Where the words go on, if a glob ends here. */
  afterGlob?: State;
  /** The indices of the patterns that end here. */
  patterns?: number[];
  /** The last list of active states that it was added to. */
  #activeIn?: State[];

  /** Adds the edge if it is new. No symbol means the wildcard. */
  extend(symbol?: string): State {
    if (symbol === undefined) {
      this.wildcard ??= new State();
      this.wildcard.isWildcard = true;
      return this.wildcard;
    }
    let next = this.#after(symbol);
    if (next) return next;
    next = new State();
    if (this.#next) this.#others = (this.#others ?? new Map()).set(symbol, next);
    else [this.#symbol, this.#next] = [symbol, next];
    return next;
  }

  #after(symbol: string): State | undefined {
    return symbol === this.#symbol ? this.#next : this.#others?.get(symbol);
  }

  /** The states that are active after the symbols. `visit` sees every state on the way. */
  run(symbols: readonly string[], visit?: (state: State) => void): State[] {
    let active: State[] = [];
    const enter = (first: State | undefined): void => {
      for (let state = first; state && state.#activeIn !== active; state = state.wildcard) {
        state.#activeIn = active;
        active.push(state);
        visit?.(state);
      }
    };
    enter(this);
    for (const symbol of symbols) {
      if (active.length === 0) break;
      const before = active;
      active = [];
      for (const state of before) {
        if (state.isWildcard) enter(state);
        enter(state.#after(symbol));
        enter(state.anyWord);
        if (state.globs) for (const end of state.globs.run(symbol.split(''))) enter(end.afterGlob);
      }
    }
    return active;
  }
}

/** The words of a path without wildcards or quotes, joined by dots. Nothing for any other text. */
function literalOf(text: string): string | undefined {
  if (text === '(root)' || !/^(?:[^.[\]*"]+|\[\d+\])(?:\.[^.[\]*"]+|\[\d+\])*$/.test(text))
    return undefined;
  return text.includes('[') ? text.replace(/^\[|\]/g, '').replaceAll('[', '.') : text;
}

/** A number such as 1.5 is one word, so its dot becomes a character that no literal has. */
const wordsInLiteral = (key: Primitive): string =>
  typeof key === 'string' ? key : textOfKey(key).replace('.', '*');

const NO_MATCHES: readonly number[] = [];

/**
 * A PatternSet finds the patterns that match a path, without trying the others. Literal paths are
 * looked up by their text, and the rest are run as one automaton.
 */
export class PatternSet {
  readonly texts: readonly string[];
  /** The texts, each as a literal or else as a pattern. */
  readonly #parsed: readonly (string | Pattern)[];
  readonly #byLiteral = new Map<string, number[]>();
  readonly #literalLengths = new Set<number>();
  #automaton: State | undefined;
  readonly #isUsed: Uint8Array;

  constructor(texts: readonly string[]) {
    this.texts = texts;
    this.#isUsed = new Uint8Array(texts.length);
    this.#parsed = texts.map((text) => literalOf(text) ?? new Pattern(text));
    this.#parsed.forEach((parsed, index) => {
      if (typeof parsed !== 'string') {
        this.#addToAutomaton(parsed, index);
        return;
      }
      addToGroup(this.#byLiteral, parsed, index);
      this.#literalLengths.add(parsed.length);
    });
  }

  /** The indices of the patterns that match the path or a beginning of it, in ascending order. */
  matching(keys: readonly Primitive[]): readonly number[] {
    let indices = NO_MATCHES;
    const add = (more: readonly number[] | undefined): void => {
      if (more) indices = indices.length === 0 ? more : indices.concat(more).sort((a, b) => a - b);
    };
    if (this.#byLiteral.size > 0 && keys.length > 0) {
      let name = wordsInLiteral(keys[0]);
      for (let i = 1; i < keys.length; i++) name += `.${wordsInLiteral(keys[i])}`;
      for (let dot = name.indexOf('.'); dot !== -1; dot = name.indexOf('.', dot + 1))
        if (this.#literalLengths.has(dot)) add(this.#byLiteral.get(name.slice(0, dot)));
      add(this.#byLiteral.get(name));
    }
    if (this.#automaton) add(this.#run(this.#automaton, keys));
    for (const index of indices) this.#isUsed[index] = 1;
    return indices;
  }

  /** How a pattern that `matching` has given matches the path. */
  match(index: number, keys: readonly Primitive[]): PatternMatch {
    const parsed = this.#parsed[index];
    if (typeof parsed !== 'string') return parsed.match(keys) as PatternMatch;
    let [keyCount, length] = [0, -1];
    while (length < parsed.length) length += 1 + textOfKey(keys[keyCount++]).length;
    const last = textOfKey(keys[keyCount - 1]);
    if (!last.includes('.')) return { captures: [], keyCount };
    const restOfKey = last
      .slice(last.length - (length - parsed.length))
      .split('.')
      .slice(1);
    return { captures: [], keyCount, restOfKey };
  }

  /** Whether a pattern that `matching` has given spells out this very path, without wildcards. */
  spellsOut(index: number, keys: readonly Primitive[]): boolean {
    const { keyCount, captures, restOfKey } = this.match(index, keys);
    return captures.length === 0 && keyCount === keys.length && !restOfKey?.length;
  }

  /** Throws for the first pattern that `matching` has never given. It is most likely misspelt. */
  checkUsed(option: string, tree: Tree, counts = (_text: string) => true): void {
    const unused = this.texts.find((text, index) => !this.#isUsed[index] && counts(text));
    if (unused !== undefined) throw namesNothing(unused, option, tree);
  }

  #addToAutomaton({ segments }: Pattern, index: number): void {
    this.#automaton ??= new State();
    let state = this.#automaton;
    for (const segment of segments) {
      if (segment.type === 'deep') state = state.extend();
      else if (segment.type === 'key')
        for (const word of segment.text.split('.')) state = state.extend(word);
      else if (!segment.text.includes('*')) state = state.extend(segment.text);
      else if (segment.text === '*') state = state.anyWord ??= new State();
      else {
        state = state.globs ??= new State();
        for (const one of segment.text.split(''))
          state = state.extend(one === '*' ? undefined : one);
        state = state.afterGlob ??= new State();
      }
    }
    if (!state.patterns?.push(index)) state.patterns = [index];
  }

  #run(automaton: State, keys: readonly Primitive[]): number[] {
    const ends = new Set<readonly number[]>();
    const words = wordsOf(keys).map(({ value }) => textOfKey(value));
    automaton.run(words, ({ patterns }) => patterns && ends.add(patterns));
    const indices: number[] = [];
    for (const patterns of ends) {
      for (const index of patterns) {
        // The automaton does not tell the quoted key ["a.b"] from a.b.
        const pattern = this.#parsed[index] as Pattern;
        if (!pattern.text.includes('"') || pattern.match(keys)) indices.push(index);
      }
    }
    return ends.size > 1 ? indices.sort((a, b) => a - b) : indices;
  }
}
