import { types } from 'node:util';
import { callerError } from '../base/error.js';
import { callEngine, canLend, engine } from '../engine/engine.js';
import { isRemote, type Location, resolveLocation } from './location.js';

/**
 * Something to read a checkpoint from: a path, an `s3://`, `http(s)://` or `hf://` URL, a `Request`
 * for a URL that needs headers, or the bytes of a file.
 */
export type Source = Location | Request | ArrayBufferView | ArrayBufferLike;

/** A source that the engine can read, until `close`. */
export interface Connection {
  /** For messages and reports. It holds no credentials. */
  readonly name: string;
  /** For the engine. */
  readonly path: string;
  /** Whether it is a file with no directory around it. */
  readonly isLoneFile?: boolean;
  /** Says that all tensors are about to be read, so that a source with a cache can fill it. */
  expectWholeRead?(): Promise<void>;
  /** Call if the work has succeeded. Throws if what was fetched fails a last check. */
  finish?(): Promise<void>;
  /** Fails the reads that are under way. It may be called twice, and never rejects. */
  close?(): void | Promise<void>;
}

const isBytes = (source: unknown): source is ArrayBufferView | ArrayBufferLike =>
  ArrayBuffer.isView(source) || types.isAnyArrayBuffer(source);

/** By its tag, since naming the class makes Node load all of `fetch`. */
export const isRequest = (source: unknown): source is Request =>
  Object.prototype.toString.call(source) === '[object Request]';

/** A path is connected at once, so that its read keeps its place among this thread's saves. */
export function connect(source: Source): Connection | Promise<Connection> {
  if (isBytes(source)) return connectBytes(source);
  if (isRequest(source) || isRemote(source))
    return import('./remote/connect.js').then(({ connectRemote }) => connectRemote(source));
  const path = resolveLocation(source);
  return { name: path, path };
}

function connectBytes(bytes: ArrayBufferView | ArrayBufferLike): Connection {
  let view: DataView;
  try {
    view = ArrayBuffer.isView(bytes)
      ? new DataView(bytes.buffer, bytes.byteOffset, bytes.byteLength)
      : new DataView(bytes);
  } catch (error) {
    throw callerError('Cannot read the bytes', error);
  }
  const loan = callEngine('Cannot read the bytes', (addon) => addon.lendBytes(view, canLend(view)));
  let isOpen = true;
  const close = (): void => {
    if (isOpen) engine().release(loan.handle);
    isOpen = false;
  };
  return { name: '(bytes in memory)', path: loan.path, isLoneFile: true, close };
}
