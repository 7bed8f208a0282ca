// A Location is a path or a URL, resolved. A Scheme connects to the URLs of one kind.

import { tmpdir } from 'node:os';
import { dirname } from 'node:path';
import { fileURLToPath } from 'node:url';
import { types } from 'node:util';
import { CheckpointError, callerError, invalidArgument } from '../base/error.js';
import { Plugin } from '../base/plugin.js';
import { redactLocation } from '../base/text.js';
import { callEngine, canLend, engine } from '../engine/engine.js';
import { enginePath, resolveLocalPath } from './local-path.js';

/** Where a checkpoint is: the path of its directory, a `file:` URL, or an `s3://`, `gs://` or `az://` URL. */
export type Location = string | URL;

/** A HandleRead is one read or iteration through a handle, which its source checks as a unit. */
export interface HandleRead {
  /** Call if the read has succeeded. Throws if it may have mixed two versions of a file, or fails a hash. */
  confirm(): Promise<void>;
  /** Call once, however the read has ended. It never rejects. */
  end(): Promise<void>;
}

/** A Connection is a source that the engine can read, until `close`. */
export interface Connection {
  /** The name for messages and reports. It holds no credentials. */
  readonly name: string;
  /** The path for the engine. */
  readonly path: string;
  /** Whether the source is a file with no directory around it. */
  readonly isLoneFile?: boolean;
  /** Set for a web server: see `Files`. */
  readonly nameUrls?: (urls: ReadonlyMap<string, string>) => Promise<void>;
  /**
   * Says that all tensors are about to be read, so that a source with a cache can fill it. Unless that
   * `isSure`, only the files that turn out to be read whole are checked and kept.
   */
  expectWholeRead?(isSure?: boolean): Promise<void>;
  /**
   * Says that a handle is open, and throws if the opening may have mixed two versions of a file. An
   * unversioned source can change between two reads without a sign.
   */
  endOpening?(): Promise<{ isUnversioned: boolean }>;
  /** Announces a read through a handle. `isWhole` says that it is of all tensors. */
  beginRead?(isWhole: boolean): HandleRead | undefined;
  /** Call if the work has succeeded. Throws if what was fetched fails a last check. */
  finish?(): Promise<void>;
  /** Fails the reads that are under way. It may be called twice, and never rejects. */
  close?(): void | Promise<void>;
}

/** A Scheme is a kind of URL. native/commit/schemes.cc has the engine's side of each. */
export interface Scheme {
  /** Set for an object store, which serves wherever a path does. */
  readonly store?: {
    /** Gives the URL as the engine takes it. */
    parse(location: Location): string;
    /** Makes sure that the engine can reach the store. */
    start(): void;
  };
  /** Set for a web server or a hub, from which one checkpoint is read at a time. */
  readonly connect?: (source: Location | Request) => Promise<Connection>;
}

/** The schemes besides `file`, by name. */
export const schemes = new Plugin<ReadonlyMap<string | undefined, Scheme>>();

const schemeOf = (text: string): string | undefined =>
  /^([a-z][a-z0-9+.-]+):\/\//i.exec(text)?.[1].toLowerCase();

/** The way to read from a location, if it is the URL of a web server or a hub. */
export function connectorOf(location: Location): Scheme['connect'] {
  const text = location instanceof URL ? location.href : location;
  return typeof text === 'string' ? schemes.get().get(schemeOf(text))?.connect : undefined;
}

/** Replaces the store's worker if it has died since the location was resolved. */
export function connectTo(path: string): void {
  schemes.get().get(schemeOf(path))?.store?.start();
}

/**
 * The absolute path, fixed now so that a later `process.chdir()` does not move it; or the
 * URL in a store, which the engine can reach from now on. Either has `/` between its names, on
 * Windows too.
 */
export function resolveLocation(location: Location): string {
  const text = location instanceof URL ? location.href : location;
  if (typeof text !== 'string' || text === '')
    throw invalidArgument('The path', 'a string that is not empty, or a URL', text);
  const scheme = schemeOf(text);
  const url = schemes.get().get(scheme)?.store?.parse(location);
  if (url !== undefined) {
    connectTo(url);
    return url;
  }
  if (scheme !== undefined && scheme !== 'file') {
    const purpose = connectorOf(text) ? ' for anything but reading one checkpoint' : '';
    throw new CheckpointError(
      'UNSUPPORTED',
      `Cannot use ${scheme}:// URLs${purpose}; give the path of a directory, or an s3://, gs:// or az:// URL`,
    );
  }
  return resolveLocalPath(scheme === 'file' ? pathOfFileUrl(text) : text);
}

function pathOfFileUrl(url: string): string {
  try {
    return fileURLToPath(url);
  } catch (error) {
    // Node's error holds the whole URL, so it is not passed on as the cause.
    const message = `Cannot use the path ${redactLocation(url)}: ${(error as Error).message}`;
    throw new CheckpointError('INVALID_ARGUMENT', message);
  }
}

/** A resolved location as `node:fs` takes it, or nothing if it is no file system's. */
export function localPathOf(path: string): string | undefined {
  return schemeOf(path) === undefined ? path : undefined;
}

/**
 * Where temporary files go on their way to a resolved location. The system's own directory is often
 * in memory, so it serves only if there is none beside the location.
 */
export function spoolDirectoryFor(path: string): string {
  return localPathOf(path) ? dirname(path) : enginePath(tmpdir());
}

/** What follows the last `/` of a path. */
export const lastNameOf = (path: string): string => path.slice(path.lastIndexOf('/') + 1);

/** What comes before the last `/` of a path, or ''. */
export const parentOf = (path: string): string => path.slice(0, Math.max(path.lastIndexOf('/'), 0));

/** A name within a resolved location. */
export function childOf(path: string, name: string): string {
  return path.endsWith('/') ? path + name : `${path}/${name}`;
}

/**
 * Something to read a checkpoint from: a path, a store's URL, an `http(s)://` or `hf://` URL, a `Request`
 * for a URL that needs headers, or the bytes of a file.
 */
export type Source = Location | Request | ArrayBufferView | ArrayBufferLike;

const isBytes = (source: unknown): source is ArrayBufferView | ArrayBufferLike =>
  ArrayBuffer.isView(source) || types.isAnyArrayBuffer(source);

/** Recognizes a Request by its tag, since naming the class makes Node load all of `fetch`. */
export const isRequest = (source: unknown): source is Request =>
  Object.prototype.toString.call(source) === '[object Request]';

/** A path is connected at once, so that its read keeps its place among this thread's saves. */
export function connect(source: Source): Connection | Promise<Connection> {
  if (isBytes(source)) return connectBytes(source);
  // A request for any other kind of URL is refused where requests are understood.
  const connector = connectorOf(isRequest(source) ? 'http://' : source);
  if (connector) return connector(source);
  const path = resolveLocation(source as Location);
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
  const loan = callEngine('Cannot read the bytes', (addon) =>
    addon.checkpoint.lendBytes(view, canLend(view)),
  );
  let isOpen = true;
  const close = (): void => {
    if (isOpen) engine().release(loan.handle);
    isOpen = false;
  };
  return { name: '(bytes in memory)', path: loan.path, isLoneFile: true, close };
}
