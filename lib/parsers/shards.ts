import { unescape as percentDecode } from 'node:querystring';
import { CheckpointError } from '../base/error.js';
import { describe } from '../base/text.js';
import { type Files, type FoundFile, startOf } from '../format/files.js';
import {
  type Content,
  isPlaceholder,
  isReadable,
  readHead,
  SNIFFED_BYTES,
  sniff,
  sniffFile,
  unreadable,
} from '../format/sniff.js';

/** The files of one model. ONNX can have one for each tensor. */
export const MAX_SHARDS = 100_000;

/** How many shards have their headers read at once. Over a network, each takes round trips. */
const SHARDS_AT_ONCE = 8;

/** A name that a file gives for another, as a path below its directory. */
export function relativeName(owner: FoundFile, name: string): string {
  const parts = name.split(/[/\\]/).filter((part, i) => part !== '.' && (part !== '' || i === 0));
  if (
    parts.length > 0 &&
    parts[0] !== '' &&
    !parts.includes('..') &&
    !/^[a-z][a-z\d+.-]*:([/\\]|$)|^[a-z]:|\0/i.test(name)
  )
    return parts.join('/');
  throw new CheckpointError(
    'CORRUPT',
    `${owner.name} names a file outside the checkpoint: ${describe(name)}`,
  );
}

/**
 * Names for paths that are relative URLs on a web server, and names of files anywhere else. A name
 * leaves the query out, which may be a signature.
 */
export async function namesOfUrls(
  files: Files,
  owner: FoundFile,
  paths: readonly string[],
): Promise<readonly string[]> {
  if (files.nameUrls === undefined || paths.length > MAX_SHARDS) return paths;
  const urls = new Map<string, string>();
  const names = paths.map((path, i) => {
    // A URL's parser drops these characters, also from between two dots.
    const url = path.replace(/[\t\n\r]/g, '');
    let name = relativeName(owner, percentDecode(url.replace(/[?#].*/s, '')).toWellFormed());
    while (name === owner.name || (urls.get(name) ?? url) !== url) name += ` (${i + 1})`;
    urls.set(name, url);
    return name;
  });
  await files.nameUrls(urls);
  return names;
}

/** The files that `owner` names. Throws if one is not there, or would be outside its directory. */
export async function findShards(
  files: Files,
  owner: FoundFile,
  names: readonly string[],
): Promise<FoundFile[]> {
  if (names.length > MAX_SHARDS)
    throw new CheckpointError('LIMIT', `${owner.name} lists more than ${MAX_SHARDS} files`);
  const shards = await files.find(names.map((name) => relativeName(owner, name)));
  const missing = shards.filter(({ kind }) => kind !== 'file').map(({ name }) => name);
  if (missing.length === 0) return shards;
  if (files.isLoneFile) {
    throw new CheckpointError(
      'UNSUPPORTED',
      `its weights are in other files, such as ${missing[0]}; give its path or URL`,
    );
  }
  throw new CheckpointError(
    'CORRUPT',
    `${missing.length} of the ${names.length} files that ${owner.name} lists are missing, first ${missing[0]}; fetch them into the same directory`,
    { problems: missing.map((file) => ({ file, message: 'the file is missing' })) },
  );
}

/** What a shard is. Throws unless that is one of `expected`. */
export async function sniffShard<C extends Content>(
  files: Files,
  owner: FoundFile,
  shard: FoundFile,
  expected: readonly C[],
): Promise<C> {
  const content = sniffFile(await readHead(files, shard), shard);
  if (expected.includes(content as C)) return content as C;
  if (!isReadable(content)) throw unreadable(shard, content);
  throw new CheckpointError(
    'UNSUPPORTED',
    `${shard.name}: it is of another format than ${owner.name} can list; open it on its own`,
  );
}

/**
 * Throws if a placeholder is the reason why files of bare bytes do not have the size that they
 * should.
 */
export async function checkNoPlaceholders(
  files: Files,
  shards: readonly FoundFile[],
  isRefused = isPlaceholder,
): Promise<void> {
  const heads = await files.read(shards.map((shard) => startOf(shard, SNIFFED_BYTES)));
  for (const [i, shard] of shards.entries()) {
    const content = sniff(heads[i], shard.size);
    if (isRefused(content)) throw unreadable(shard, content);
  }
}

/** Reads several shards at a time. The failure, if any, is that of the first one in their order. */
export async function readShards<T>(
  shards: readonly FoundFile[],
  read: (shard: FoundFile) => Promise<T>,
): Promise<T[]> {
  const results: T[] = [];
  for (let at = 0; at < shards.length; at += SHARDS_AT_ONCE) {
    for (const outcome of await Promise.allSettled(
      shards.slice(at, at + SHARDS_AT_ONCE).map(read),
    )) {
      if (outcome.status === 'rejected') throw outcome.reason;
      results.push(outcome.value);
    }
  }
  return results;
}
