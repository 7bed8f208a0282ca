import { resolve } from 'node:path';
import { fileURLToPath } from 'node:url';
import { CheckpointError, callerError, invalidArgument } from '../base/error.js';
import { parseS3Url, startS3 } from './s3.js';

/** Where a checkpoint is: the path of its directory, a `file:` URL, or `s3://bucket/prefix`. */
export type Location = string | URL;

/**
 * The absolute path, fixed now so that a later `process.chdir()` does not move it; or the
 * URL in a store, which the engine can reach from now on.
 */
export function resolveLocation(location: Location): string {
  const text = location instanceof URL ? location.href : location;
  if (typeof text !== 'string' || text === '')
    throw invalidArgument('The path', 'a string that is not empty, or a URL', text);
  const scheme = /^([a-z][a-z0-9+.-]+):\/\//i.exec(text)?.[1].toLowerCase();
  if (scheme === 's3') {
    const url = parseS3Url(location);
    startS3();
    return url;
  }
  if (scheme !== undefined && scheme !== 'file') {
    throw new CheckpointError(
      'UNSUPPORTED',
      `Cannot use ${scheme}:// URLs; give the path of a directory, or s3://bucket/prefix`,
    );
  }
  let path: string;
  try {
    path = resolve(scheme === 'file' ? fileURLToPath(text) : text);
  } catch (error) {
    throw callerError(`Cannot use the path ${text}`, error);
  }
  if (path.includes('\0') || !path.isWellFormed())
    throw invalidArgument('The path', 'well-formed text without NUL', text);
  return path;
}

/** Whether a resolved location is in a store, and so out of reach of `node:fs` and `node:path`. */
export function isRemote(path: string): boolean {
  return path.startsWith('s3://');
}

/** A name within a resolved location. */
export function childOf(path: string, name: string): string {
  return path.endsWith('/') ? path + name : `${path}/${name}`;
}
