// Test doubles on loopback: a web server for a directory, and a Hub that follows the documented API.
import { createHash } from 'node:crypto';
import { once } from 'node:events';
import { readFileSync, statSync } from 'node:fs';
import { createServer } from 'node:http';
import { join } from 'node:path';
import { onTestFinished, vi } from 'vitest';
import { filesIn, scratch } from './files.js';

const digest = (kind, ...parts) =>
  parts.reduce((hash, part) => hash.update(part), createHash(kind)).digest('hex');

/** Sets variables of the environment until the test ends. */
export function setEnv(variables) {
  for (const [name, value] of Object.entries(variables)) vi.stubEnv(name, value);
  onTestFinished(() => void vi.unstubAllEnvs());
}

/** `requests` has each that has come, and `bytesSent` counts what `sendBytes` has sent. */
export async function listen(handle, create = createServer) {
  for (const name of ['http_proxy', 'https_proxy', 'no_proxy'])
    setEnv({ [name]: undefined, [name.toUpperCase()]: undefined });
  const site = { requests: [], bytesSent: 0 };
  site.server = create((request, response) => {
    site.requests.push(request);
    handle(request, Object.assign(response, { site }));
  });
  await once(site.server.listen(0, '127.0.0.1'), 'listening');
  onTestFinished(() => void site.server.close().closeAllConnections());
  return Object.assign(site, { url: `http://127.0.0.1:${site.server.address().port}` });
}

/** Answers with the range that was asked for. With `cutAfter`, the connection then breaks. */
export function sendBytes(request, response, bytes, { headers = {}, cutAfter } = {}) {
  const [, first, last] = /^bytes=(\d+)-(\d*)$/.exec(request.headers.range ?? '') ?? [];
  if (first >= bytes.length) return response.writeHead(416).end();
  const part = bytes.subarray(Number(first ?? 0), last ? Number(last) + 1 : undefined);
  const range = `bytes ${first}-${Number(first) + part.length - 1}/${bytes.length}`;
  response.writeHead(first ? 206 : 200, {
    'content-length': part.length,
    ...(first && { 'content-range': range }),
    ...headers,
  });
  response.site.bytesSent += Math.min(part.length, cutAfter ?? part.length);
  if (cutAfter < part.length) response.write(part.subarray(0, cutAfter), () => response.destroy());
  else response.end(part);
}

export const pathOf = ({ url }) => decodeURIComponent(new URL(url, 'http://loopback').pathname);

/** Lists nothing. */
export function sendFile(request, response, directory, options = {}) {
  const file = join(directory, pathOf(request));
  const stats = statSync(file, { throwIfNoEntry: false });
  if (!stats?.isFile()) return response.writeHead(options.absent ?? 404).end();
  const headers = { etag: `"${stats.ino}-${stats.mtimeMs}"` };
  sendBytes(request, response, readFileSync(file), { headers, ...options });
}

export const serve = (directory, options) =>
  listen((request, response) => sendFile(request, response, directory, options));

export const HUB_TOKEN = 'hf_dummy';

/**
 * Has the one repository `acme/tiny`, and points the environment at itself and at an empty cache.
 * Large files come from `cdn`, another origin, by URLs that serve only the range that the Hub was
 * asked for, if any. `push(directory)` makes a commit. Without `listsBlobs` it is a mirror that lists
 * only names. Either server's `intercept` may answer a request itself, and then returns something.
 */
export async function startHub({ listsBlobs = true, usesXet = false, pageSize = 1000 } = {}) {
  const commits = new Map();
  const refs = new Map();
  const blobs = new Map();
  const cdn = await listen((request, response) => {
    if (cdn.intercept?.(request, response)) return;
    const signed = new URL(request.url, cdn.url).searchParams.get('range');
    if (signed && signed !== request.headers.range) return response.writeHead(403).end();
    const [, sha, hash] = pathOf(request).split('/');
    // huggingface_hub tells a CDN by its host name alone, and so wants these from this one too.
    const headers = { 'x-repo-commit': sha, etag: `"${hash}"` };
    sendBytes(request, response, blobs.get(hash), { headers });
  });
  const hub = await listen((request, response) => {
    if (hub.intercept?.(request, response)) return;
    const refuse = (status, code) => response.writeHead(status, { 'x-error-code': code }).end();
    const { pathname, searchParams } = new URL(request.url, hub.url);
    const tree = /^\/api\/models\/acme\/tiny\/tree\/([^/]+)\/?(.*)$/.exec(pathname);
    if (tree && !listsBlobs) return response.writeHead(404).end();
    const [, revision = 'main', name] =
      tree ??
      /^\/api\/models\/acme\/tiny(?:\/revision\/([^/]+))?$/.exec(pathname) ??
      /^\/acme\/tiny\/resolve\/([^/]+)\/(.+)$/.exec(pathname) ??
      [];
    if (!pathname.includes('/acme/tiny') || request.headers.authorization !== `Bearer ${HUB_TOKEN}`)
      return refuse(401, 'RepoNotFound');
    const sha = refs.get(decodeURIComponent(revision)) ?? revision;
    const files = commits.get(sha);
    if (!files) return refuse(404, 'RevisionNotFound');
    if (tree) return sendTree(new URL(request.url, hub.url), response, files, name);
    if (name === undefined) {
      const hasDetails = listsBlobs && /^true$/i.test(searchParams.get('blobs'));
      const siblings = files
        .slice(0, pageSize)
        .map((file) => (hasDetails ? file : { rfilename: file.rfilename }));
      response.end(JSON.stringify({ id: 'acme/tiny', sha, siblings }));
      return hub.afterListing?.();
    }
    const file = files.find(({ rfilename }) => rfilename === decodeURIComponent(name));
    if (!file) return refuse(404, 'EntryNotFound');
    const headers = { 'x-repo-commit': sha, etag: `"${file.blobId}"` };
    if (!file.lfs) return sendBytes(request, response, blobs.get(file.blobId), { headers });
    const { sha256, size } = file.lfs;
    const linked = { 'x-linked-etag': `"${sha256}"`, 'x-linked-size': size };
    const location = `${cdn.url}/${sha}/${sha256}?range=${request.headers.range ?? ''}`;
    response.writeHead(302, { ...headers, ...linked, location }).end();
  });

  function sendTree(url, response, files, directory) {
    const prefix = directory && `${decodeURIComponent(directory)}/`;
    const isRecursive = /^true$/i.test(url.searchParams.get('recursive'));
    const entries = new Map();
    for (const { rfilename: path, size, blobId: oid, lfs } of files) {
      if (!path.startsWith(prefix)) continue;
      const [first, ...rest] = path.slice(prefix.length).split('/');
      if (rest.length > 0) entries.set(first, { type: 'directory', path: prefix + first, oid });
      if (rest.length > 0 && !isRecursive) continue;
      const large = lfs && { lfs: { oid: lfs.sha256, size, pointerSize: lfs.pointerSize } };
      const xetHash = usesXet ? lfs?.sha256 : undefined;
      entries.set(`/${path}`, { type: 'file', path, size, oid, ...large, xetHash });
    }
    if (entries.size === 0)
      return response.writeHead(404, { 'x-error-code': 'EntryNotFound' }).end();
    const end = Number(url.searchParams.get('cursor')) + pageSize;
    url.searchParams.set('cursor', end);
    if (end < entries.size) response.setHeader('link', `<${url}>; rel="next"`);
    response.end(JSON.stringify([...entries.values()].slice(end - pageSize, end)));
  }

  function push(directory, revision = 'main') {
    const files = filesIn(directory).map((name) => {
      const bytes = readFileSync(join(directory, name));
      const { length: size } = bytes;
      const blobId = digest('sha1', `blob ${size}\0`, bytes);
      const isLarge = !/\.(json|txt|md)$/.test(name);
      const lfs = isLarge ? { sha256: digest('sha256', bytes), size, pointerSize: 134 } : undefined;
      blobs.set(lfs?.sha256 ?? blobId, bytes);
      return { rfilename: name.replaceAll('\\', '/'), size, blobId, lfs };
    });
    const sha = digest('sha1', JSON.stringify(files));
    commits.set(sha, files);
    refs.set(revision, sha);
    return sha;
  }

  const home = scratch();
  for (const name of Object.keys(process.env))
    if (/^(HF|HUGGING_?FACE|TRANSFORMERS)_/.test(name)) setEnv({ [name]: undefined });
  setEnv({ HF_ENDPOINT: hub.url, HF_TOKEN: HUB_TOKEN, HF_HOME: home });
  return Object.assign(hub, { cdn, blobs, push, cache: join(home, 'hub', 'models--acme--tiny') });
}
