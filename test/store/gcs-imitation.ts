// Google Cloud Storage's JSON API, after its documentation, as far as tensorkeep uses it. Where the
// documentation leaves the service a choice, this takes the awkward one: short pages, parts that are
// kept only in part, and rewrites that take two requests.

import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { createServer } from 'node:http';
import { buffer } from 'node:stream/consumers';

const BLOCK = 256 * 1024;
const PAGE = 20;

const TABLE = Int32Array.from({ length: 256 }, (_, byte) => {
  let crc = byte;
  for (let bit = 0; bit < 8; bit++) crc = (crc >>> 1) ^ (crc & 1 ? 0x82f63b78 : 0);
  return crc;
});

export function crc32c(bytes) {
  let crc = -1;
  for (let i = 0; i < bytes.length; i++) crc = (crc >>> 8) ^ TABLE[(crc ^ bytes[i]) & 255];
  const result = Buffer.alloc(4);
  result.writeInt32BE(~crc);
  return result.toString('base64');
}

function fail(status, reason, message) {
  throw { status, json: { error: { code: status, message, errors: [{ reason, message }] } } };
}

const absent = (name) => fail(404, 'notFound', `No such object: ${name}`);

class Bucket {
  #objects = new Map();
  #sessions = new Map();
  #generation = Date.now() * 1000;

  #check(name, { ifGenerationMatch }) {
    const generation = this.#objects.get(name)?.resource.generation ?? '0';
    if (ifGenerationMatch !== undefined && ifGenerationMatch !== generation)
      fail(412, 'conditionNotMet', 'A precondition did not hold.');
  }

  #store({ crc32c: given, ...properties }, bytes, query) {
    if (given !== undefined && given !== crc32c(bytes))
      fail(400, 'invalid', `Provided CRC32C "${given}" doesn't match calculated CRC32C.`);
    this.#check(properties.name, query);
    const resource = {
      ...properties,
      size: `${bytes.length}`,
      generation: `${++this.#generation}`,
      timeCreated: new Date().toISOString(),
    };
    this.#objects.set(resource.name, { resource, bytes });
    return resource;
  }

  get(name, query, { range }) {
    const { resource, bytes } = this.#objects.get(name) ?? absent(name);
    if (query.alt !== 'media') return { json: resource };
    const headers = {
      'x-goog-generation': resource.generation,
      'x-goog-stored-content-encoding': resource.contentEncoding ?? 'identity',
    };
    if (!range || resource.contentEncoding === 'gzip') return { headers, bytes };
    const [first, last] = range.match(/\d+/g).map(Number);
    if (first >= bytes.length) fail(416, 'requestedRangeNotSatisfiable', 'No such range.');
    const part = bytes.subarray(first, last + 1);
    headers['content-range'] = `bytes ${first}-${first + part.length - 1}/${bytes.length}`;
    return { status: 206, headers, bytes: part };
  }

  delete(name, query) {
    if (!this.#objects.has(name)) absent(name);
    this.#check(name, query);
    this.#objects.delete(name);
    return { status: 204 };
  }

  list({ prefix = '', delimiter, pageToken = '' }) {
    const entries = new Map();
    for (const name of [...this.#objects.keys()].filter((key) => key.startsWith(prefix)).sort()) {
      const end = delimiter ? name.indexOf(delimiter, prefix.length) + 1 : 0;
      const key = end ? name.slice(0, end) : name;
      if (key > pageToken) entries.set(key, end ? undefined : this.#objects.get(name).resource);
    }
    const page = [...entries.keys()].slice(0, PAGE);
    const unlessEmpty = (list) => (list.length > 0 ? list : undefined);
    const json = {
      kind: 'storage#objects',
      items: unlessEmpty(page.flatMap((key) => entries.get(key) ?? [])),
      prefixes: unlessEmpty(page.filter((key) => !entries.get(key))),
      nextPageToken: entries.size > PAGE ? page.at(-1) : undefined,
    };
    return { json };
  }

  insert(query, headers, body, url) {
    if (query.uploadType === 'resumable') {
      const id = randomUUID();
      const properties = { name: query.name, ...JSON.parse(body) };
      this.#sessions.set(id, { properties, query, pieces: [], size: 0 });
      return { headers: { location: `${url}&upload_id=${id}` } };
    }
    const boundary = /^multipart\/related; boundary=(.+)/.exec(headers['content-type'])[1];
    const [json, bytes] = body
      .toString('latin1')
      .replace(/^/, '\r\n')
      .split(`\r\n--${boundary}`)
      .slice(1, -1)
      .map((part) => Buffer.from(part.slice(part.indexOf('\r\n\r\n') + 4), 'latin1'));
    return { json: this.#store(JSON.parse(json), bytes, query) };
  }

  resume({ upload_id: id }, headers, body) {
    const session = this.#sessions.get(id) ?? fail(410, 'gone', 'The upload has ended.');
    if (session.resource) return { json: session.resource };
    const [, first = session.size, last = first - 1, total] =
      /^bytes (?:(\d+)-(\d+)|\*)\/(\d+|\*)$/.exec(headers['content-range']);
    if (first > session.size || last - first + 1 !== body.length)
      fail(400, 'invalid', 'The range does not continue the upload.');
    if (total === '*' && body.length % BLOCK !== 0)
      fail(400, 'invalid', 'Only the last request may end within a block.');
    const kept = body.subarray(session.size - first, session.size === 0 ? 3 * BLOCK : undefined);
    session.pieces.push(kept);
    session.size += kept.length;
    if (session.size !== Number(total))
      return { status: 308, headers: session.size ? { range: `bytes=0-${session.size - 1}` } : {} };
    this.#sessions.delete(id);
    const crc32c = /crc32c=([^,]+)/.exec(headers['x-goog-hash'])?.[1];
    const bytes = Buffer.concat(session.pieces);
    const resource = this.#store({ ...session.properties, crc32c }, bytes, session.query);
    this.#sessions.set(id, { resource });
    return { json: resource };
  }

  rewrite(from, name, query, body) {
    const { resource, bytes } = this.#objects.get(from) ?? absent(from);
    if (bytes.length > BLOCK && query.rewriteToken !== 'half')
      return { json: { done: false, rewriteToken: 'half' } };
    const given = JSON.parse(`${body}` || '{}');
    const properties = Object.keys(given).length > 0 ? given : resource;
    return { json: { done: true, resource: this.#store({ ...properties, name }, bytes, query) } };
  }
}

/** Serves one bucket on loopback. */
export async function startGcsImitation(bucketName) {
  const bucket = new Bucket();

  function answer({ method, url, headers }, body) {
    const { pathname, searchParams, href } = new URL(url, `http://${headers.host}`);
    const query = Object.fromEntries(searchParams);
    const route =
      /^(\/\w+)?\/storage\/v1\/b\/([^/]+)\/o(?:\/([^/]+)(?:\/rewriteTo\/b\/\2\/o\/([^/]+))?)?$/;
    const [, api, name, key, to] = route
      .exec(pathname)
      .map((part) => part && decodeURIComponent(part));
    if (name !== bucketName) fail(404, 'notFound', 'The specified bucket does not exist.');
    if (api === '/upload' && method === 'POST') return bucket.insert(query, headers, body, href);
    if (api === '/upload' && method === 'PUT') return bucket.resume(query, headers, body);
    if (method === 'POST') return bucket.rewrite(key, to, query, body);
    if (method === 'DELETE') return bucket.delete(key, query);
    return key ? bucket.get(key, query, headers) : bucket.list(query);
  }

  const server = createServer(async (request, response) => {
    const {
      status = 200,
      headers,
      json,
      bytes,
    } = await buffer(request)
      .then((body) => answer(request, body))
      .catch((error) =>
        error.status ? error : { status: 400, json: { error: { message: `${error}` } } },
      );
    const content = bytes ?? Buffer.from(JSON.stringify(json) ?? '');
    response.writeHead(status, { ...headers, 'content-length': content.length }).end(content);
  });
  server.keepAliveTimeout = 0;
  await once(server.listen(0, '127.0.0.1'), 'listening');
  return {
    endpoint: `http://127.0.0.1:${server.address().port}`,
    stop() {
      server.close();
      server.closeAllConnections();
    },
  };
}
