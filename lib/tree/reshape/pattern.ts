import { CheckpointError } from '../../base/error.js';
import type { Node, Primitive } from '../node.js';
import { isOmitted } from '../omitted.js';
import { formatPath } from '../path.js';
import { entriesOf } from '../paths.js';

/** One step of a pattern. `text` of a `word` or an `index` may hold `*`. */
export type Segment =
  { readonly type: 'word' | 'index' | 'key'; readonly text: string } | { readonly type: 'deep' };

export interface PatternMatch {
  /** What each `*` and `**` stood for, in order. */
  readonly captures: readonly (readonly Primitive[])[];
  /** How many keys of the path it took, the last perhaps in part. */
  readonly keyCount: number;
  /** If that last key has dots and was matched word by word: its words that are left. */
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
  const segments: Segment[] = [];
  const step = /\[("(?:[^"\\]|\\.)*")\]|\[([^\]["]+)\]|(?:^|(?<!^)\.)([^.[\]]+)/y;
  try {
    while (text !== '(root)' && step.lastIndex < text.length) {
      const [, quoted, index, word] = step.exec(text) as RegExpExecArray;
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
  typeof key === 'bigint' ? `${key}n` : String(key);

function wordsOf(keys: readonly Primitive[]): Word[] {
  return keys.flatMap((key, keyIndex): Word[] =>
    typeof key === 'string' && key.includes('.')
      ? key.split('.').map((value) => ({ value, keyIndex, isDotted: true }))
      : [{ value: key, keyIndex, isDotted: false }],
  );
}

/** The reverse of {@link wordsOf}. */
function keysOf(words: readonly Word[]): Primitive[] {
  const keys = new Map<number, Primitive>();
  for (const { value, keyIndex } of words)
    keys.set(keyIndex, keys.has(keyIndex) ? `${keys.get(keyIndex)}.${value}` : value);
  return [...keys.values()];
}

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
      segment.type === 'word' || segment.type === 'index' ? compileGlob(segment.text) : undefined,
    );
  }

  /** Matches the shortest beginning of the path that it can. */
  match(keys: readonly Primitive[]): PatternMatch | undefined {
    const words = wordsOf(keys);
    const from = (position: number, at: number): PatternMatch | undefined => {
      const segment = this.segments[position];
      if (segment === undefined) return this.#end(words, at);
      const goOn = (next: number, captured: Primitive[][]): PatternMatch | undefined => {
        const rest = from(position + 1, next);
        return rest && { ...rest, captures: [...captured, ...rest.captures] };
      };
      if (segment.type === 'deep') {
        for (let next = at; next <= words.length; next++) {
          if (from(position + 1, next)) return goOn(next, [keysOf(words.slice(at, next))]);
        }
        return undefined;
      }
      if (at === words.length) return undefined;
      const { value, keyIndex } = words[at];
      if (segment.type === 'key') {
        if (keys[keyIndex] !== segment.text || words[at - 1]?.keyIndex === keyIndex)
          return undefined;
        return goOn(at + segment.text.split('.').length, []);
      }
      if (segment.text === '*') return goOn(at + 1, [[value]]);
      const parts = this.#globs[position]?.exec(textOfKey(value))?.slice(1);
      return (
        parts &&
        goOn(
          at + 1,
          parts.map((part) => [part]),
        )
      );
    };
    return from(0, 0);
  }

  /** Whether it spells out this very path, without wildcards. */
  names(keys: readonly Primitive[]): boolean {
    const match = this.wildcards === 0 ? this.match(keys) : undefined;
    return match?.keyCount === keys.length && !match.restOfKey?.length;
  }

  /** For a pattern that names nothing in a tree. It is no `NOT_FOUND`, which is about the checkpoint. */
  notFound(option: string, root: Node): CheckpointError {
    const paths = entriesOf(root).flatMap(([key, child]) =>
      isOmitted(child) ? [] : formatPath([key]),
    );
    const some = [...paths.slice(0, 8), ...(paths.length > 8 ? ['and more'] : [])].join(', ');
    return new CheckpointError(
      'INVALID_ARGUMENT',
      `The path ${this.text} in ${option} names nothing${some && `; the tree has ${some}`}. inspect lists all paths`,
    );
  }

  #end(words: readonly Word[], at: number): PatternMatch {
    if (at === 0) return { captures: [], keyCount: 0 };
    const { keyIndex, isDotted } = words[at - 1];
    const restOfKey =
      isDotted && this.segments.at(-1)?.type !== 'key'
        ? words.slice(at).flatMap((word) => (word.keyIndex === keyIndex ? String(word.value) : []))
        : undefined;
    return { captures: [], keyCount: keyIndex + 1, restOfKey };
  }
}

export function countWildcards(segments: readonly Segment[]): number {
  return segments.reduce((count, segment) => {
    if (segment.type === 'deep') return count + 1;
    return segment.type === 'key' ? count : count + segment.text.split('*').length - 1;
  }, 0);
}
