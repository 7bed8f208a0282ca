import { tmpdir } from 'node:os';
import { dirname } from 'node:path';
import { fileURLToPath } from 'node:url';
import { CheckpointError, invalidArgument } from '../base/error.js';
import { redactLocation } from '../base/redact.js';
import { enginePath, resolveLocalPath } from './local-path.js';
import { parseS3Url, startS3 } from './s3.js';

/** Where a checkpoint is: the path of its directory, a `file:` URL, or `s3://bucket/prefix`. */
export type Location = string | URL;

interface Scheme {
  /** The URL as the engine takes it. */
  parse(location: Location): string;
  /** Makes sure that the engine can reach the storage. */
  connect(): void;
}

/** The storages besides file systems. native/commit/schemes.cc has the engine's side of each. */
const schemes = new Map<string | undefined, Scheme>([
  ['s3', { parse: parseS3Url, connect: startS3 }],
]);

const schemeOf = (text: string): string | undefined =>
  /^([a-z][a-z0-9+.-]+):\/\//i.exec(text)?.[1].toLowerCase();

/** Whether it is the URL of a web server or a hub. Those are only read, through `connect`. */
export function isRemote(location: Location): boolean {
  const text = location instanceof URL ? location.href : location;
  return typeof text === 'string' && /^(https?|hf):\/\//i.test(text);
}

/** For a resolved location that is used long after: replaces a worker that has died since. */
export function connectTo(path: string): void {
  schemes.get(schemeOf(path))?.connect();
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
  const url = schemes.get(scheme)?.parse(location);
  if (url !== undefined) {
    connectTo(url);
    return url;
  }
  if (scheme !== undefined && scheme !== 'file') {
    const purpose = isRemote(text) ? ' for anything but reading one checkpoint' : '';
    throw new CheckpointError(
      'UNSUPPORTED',
      `Cannot use ${scheme}:// URLs${purpose}; give the path of a directory, or s3://bucket/prefix`,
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

/** A name within a resolved location. */
export function childOf(path: string, name: string): string {
  return path.endsWith('/') ? path + name : `${path}/${name}`;
}
