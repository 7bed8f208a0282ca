import { resolve } from 'node:path';
import { fileURLToPath } from 'node:url';
import { CheckpointError, callerError, invalidArgument } from '../support/error.js';

/** Where a checkpoint is: the path of its directory, or a `file:` URL. */
export type Location = string | URL;

/** The absolute path, fixed now so that a later `process.chdir()` does not move it. */
export function resolveLocation(location: Location): string {
  const text = location instanceof URL ? location.href : location;
  if (typeof text !== 'string' || text === '')
    throw invalidArgument('The path', 'a string that is not empty, or a URL', text);
  const scheme = /^([a-z][a-z0-9+.-]+):\/\//i.exec(text)?.[1].toLowerCase();
  if (scheme !== undefined && scheme !== 'file') {
    throw new CheckpointError(
      'UNSUPPORTED',
      `Cannot use ${scheme}:// URLs; give the path of a directory`,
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
