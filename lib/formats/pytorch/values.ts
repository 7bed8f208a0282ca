import { type Files, type Span, wholeOf } from '../files.js';
import { Bytes, Call, Global, Persistent } from './pickle.js';

/** Text, of Python 2 or 3. */
export function textOf(value: unknown): string | undefined {
  if (value instanceof Bytes) return value.text;
  return typeof value === 'string' ? value : undefined;
}

/** The name of a class or a function. PyTorch's older layout wraps a module's class with its source. */
export function nameOf(value: unknown): string | undefined {
  const inner =
    value instanceof Persistent && Array.isArray(value.id) && textOf(value.id[0]) === 'module'
      ? value.id[1]
      : value;
  return inner instanceof Global ? inner.name : undefined;
}

/** The value of a key in a dict. */
export function entryOf(dict: unknown, key: string): unknown {
  const entries = dict instanceof Call ? dict.entries : [];
  for (let i = 0; i < Math.min(entries.length, 64); i += 2)
    if (textOf(entries[i]) === key) return entries[i + 1];
  return undefined;
}

/** The bytes of a `bytes` that is short enough to have been kept while parsing. */
export function shortBytesOf(value: unknown): Buffer | undefined {
  if (value instanceof Bytes) return value.copy;
  const isEncoded = value instanceof Call && nameOf(value.callee) === '_codecs.encode';
  const text = isEncoded ? value.args[0] : value;
  return typeof text === 'string' && text.length < 256 ? Buffer.from(text, 'latin1') : undefined;
}

/** Finds where each `bytes` lies. Up to protocol 2, Python 3 writes one as text, which is decoded in memory. */
export class ByteStrings {
  readonly #files: Files;
  readonly #decoded = new Map<string, Span>();

  constructor(files: Files) {
    this.#files = files;
  }

  spanOf(value: unknown): Span | undefined {
    if (value instanceof Bytes) return value.span;
    if (typeof value === 'string') return this.#decode(value);
    if (!(value instanceof Call)) return undefined;
    const [first, encoding] = value.args;
    const name = nameOf(value.callee);
    if (name === 'builtins.bytes' || name === 'builtins.bytearray') {
      if (value.args.length === 0) return this.#decode('');
      if (
        first instanceof Bytes ||
        (first instanceof Call && nameOf(first.callee) === '_codecs.encode')
      )
        return this.spanOf(first);
    } else if (name !== '_codecs.encode') return undefined;
    const isLatin1 = typeof first === 'string' && /^latin-?1$/.test(textOf(encoding) ?? '');
    return isLatin1 ? this.#decode(first) : undefined;
  }

  /** Once for each text, however often the pickle refers to it. */
  #decode(text: string): Span {
    if (!this.#decoded.has(text))
      this.#decoded.set(
        text,
        wholeOf(this.#files.addContents('its pickle', Buffer.from(text, 'latin1'))),
      );
    return this.#decoded.get(text) as Span;
  }
}
