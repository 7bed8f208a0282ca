import { CheckpointError } from '../../base/error.js';
import { engine } from '../../engine/engine.js';
import { type Files, type FoundFile, type Span, wholeOf } from '../files.js';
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
  readonly #file: FoundFile;
  /** By the call, where there is one: V8 hashes a long string by its length alone. */
  readonly #decoded = new Map<Call | string, Span>();
  #decodedBytes = 0;

  constructor(files: Files, file: FoundFile) {
    this.#files = files;
    this.#file = file;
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
    return isLatin1 ? this.#decode(first, value) : undefined;
  }

  /** Once for each object, however often the pickle refers to it. */
  #decode(text: string, object: Call | string = text): Span {
    const known = this.#decoded.get(object);
    if (known) return known;
    const [{ name }, most] = [this.#file, engine().maxTreeFileBytes];
    this.#decodedBytes += text.length;
    if (this.#decodedBytes > most)
      throw new CheckpointError(
        'LIMIT',
        `${name} has more than ${most} bytes that are written as text`,
      );
    const span = wholeOf(this.#files.addContents(name, Buffer.from(text, 'latin1')));
    this.#decoded.set(object, span);
    return span;
  }
}
