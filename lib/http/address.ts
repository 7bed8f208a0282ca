// Where a connection leads. Addresses are plain data, since they go to the service's thread.

import { readFileSync } from 'node:fs';
import { join, resolve } from 'node:path';
import { unescape as percentDecode } from 'node:querystring';
import { CheckpointError, invalidArgument } from '../base/error.js';
import { redactLocation } from '../base/text.js';
import { expandHome } from '../storage/local-path.js';
import { type Proxies, proxiesFromEnvironment } from '../transport/proxies.js';

/** An Access says how to talk to a server. */
export interface Access {
  readonly url: string;
  /** These headers are sent to the origin of `url`, and to no other. */
  readonly headers: Readonly<Record<string, string>>;
  readonly proxies: Proxies;
}

/** `url` is that of a file or a directory. */
export interface WebAddress extends Access {
  readonly kind: 'web';
  /** What the engine calls that file or directory. */
  readonly root: string;
}

/** `url` is the Hub's endpoint. */
export interface HubAddress extends Access {
  readonly kind: 'hub';
  readonly type: 'models' | 'datasets' | 'spaces' | 'kernels';
  /** `owner/name`. */
  readonly repository: string;
  readonly revision: string;
  /** The path within the repository, or '' for all of it. */
  readonly root: string;
  /** The repository's own directory in the cache. */
  readonly cache: string;
  /** Whether no request may be made. */
  readonly isOffline: boolean;
}

export type Address = WebAddress | HubAddress;

/** Encodes a path as a browser does. A store's signature needs `!'()*` encoded too, which is another URL. */
export const encodePath = (name: string): string =>
  name.split('/').map(encodeURIComponent).join('/');

/** Splits a URL's path after its last slash, which Firebase Storage and others spell as `%2F`. */
export function splitAtFolder(path: string): [folder: string, name: string] {
  const folder = /^.*(\/|%2F)/i.exec(path)?.[0] ?? '';
  return [folder, path.slice(folder.length)];
}

// hf:// URLs, and the environment variables that Hugging Face's own libraries go by.

const { env } = process;

/** A revision with a slash is percent-encoded, but for the two kinds that the Hub itself makes. */
const HUB_URL =
  /^hf:\/\/(?:(models|datasets|spaces|kernels)\/)?([\w.-]+\/[\w.-]+)(?:@(refs\/(?:pr|convert)\/[^/]+|[^/]+))?(?:\/(.*))?$/is;

export const isCommit = (revision: unknown): revision is string =>
  typeof revision === 'string' && /^[0-9a-f]{40}$/.test(revision);

/** Whether a name stays within the directory that it is joined to, on any platform. */
export const staysWithin = (name: string): boolean =>
  name.isWellFormed() && !/(^|\/)\.\.?(\/|$)|[\\\0]/.test(name);

const isOn = (value = ''): boolean => /^(1|on|yes|true)$/i.test(value);

const isOffline = (): boolean => isOn(env.HF_HUB_OFFLINE || env.TRANSFORMERS_OFFLINE);

const VARIABLE =
  process.platform === 'win32' ? /\$(\w+)|\$\{(.*?)\}|%(.*?)%/g : /\$(\w+)|\$\{(.*?)\}/g;

/** Expands `~` and then variables, as Python does: one that is not set stays as it is written. */
function absolute(path: string): string {
  const expand = (written: string, ...names: unknown[]): string => {
    const name = names.find((one) => one !== undefined) as string;
    return Object.hasOwn(env, name) ? (env[name] as string) : written;
  };
  return resolve(expandHome(path).replace(VARIABLE, expand));
}

const hubHome = (): string =>
  absolute(env.HF_HOME || join(env.XDG_CACHE_HOME || '~/.cache', 'huggingface'));

function readTextIfThere(path: string): string | undefined {
  try {
    return readFileSync(path, 'utf8').trim();
  } catch (cause) {
    const { code = '', message } = cause as NodeJS.ErrnoException;
    if (['ENOENT', 'ENOTDIR', 'EISDIR'].includes(code)) return undefined;
    throw new CheckpointError('IO', `Cannot read ${path}: ${message}`, { cause });
  }
}

function authorization(): { authorization?: string } {
  if (isOffline() || isOn(env.HF_HUB_DISABLE_IMPLICIT_TOKEN)) return {};
  const token =
    (env.HF_TOKEN || env.HUGGING_FACE_HUB_TOKEN)?.trim() ||
    readTextIfThere(absolute(env.HF_TOKEN_PATH || join(hubHome(), 'token')));
  return token ? { authorization: `Bearer ${token}` } : {};
}

function endpoint(): string {
  const url = env.HF_ENDPOINT || 'https://huggingface.co';
  if (/^https?:/i.test(url) && URL.canParse(url)) return url.replace(/\/+$/, '');
  throw new CheckpointError('INVALID_ARGUMENT', 'HF_ENDPOINT must be an http:// or https:// URL');
}

export function parseHubUrl(text: string, headers: Record<string, string>): HubAddress {
  if (/^hf:\/\/buckets\//i.test(text))
    throw new CheckpointError(
      'UNSUPPORTED',
      `Cannot read ${redactLocation(text)}: the Hub's buckets are not read, only its repositories; download the files, and give their path`,
    );
  const [, kind = 'models', repository, ...rest] = HUB_URL.exec(text) ?? [];
  const [revision, path] = [rest[0] ?? 'main', rest[1] ?? ''].map((part) => percentDecode(part));
  // A query would become part of a name, which errors show.
  if (
    repository === undefined ||
    text.includes('?') ||
    ![repository, revision, path].every(staysWithin)
  )
    throw invalidArgument(
      'A URL of the Hub',
      'hf://owner/name[@revision][/path], with no credentials or query',
      redactLocation(text),
    );
  const type = kind.toLowerCase() as HubAddress['type'];
  const caches = env.HF_HUB_CACHE || env.HUGGINGFACE_HUB_CACHE || join(hubHome(), 'hub');
  return {
    kind: 'hub',
    url: endpoint(),
    type,
    repository,
    revision,
    root: path.split('/').filter(Boolean).join('/'),
    cache: join(absolute(caches), `${type}--${repository.replace('/', '--')}`),
    isOffline: isOffline(),
    headers: { ...authorization(), ...headers },
    proxies: proxiesFromEnvironment(),
  };
}

/** The commit that a revision named when the cache last saw it. */
export function lastCommitOf({ cache, revision }: HubAddress): string | undefined {
  const commit = isCommit(revision) ? revision : readTextIfThere(join(cache, 'refs', revision));
  return isCommit(commit) ? commit : undefined;
}
