import { finished } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { expect, onTestFinished, test, vi } from 'vitest';
import { peerFailure, requestToken } from '../../../dist/lib/stores/oauth.js';
import { pauseAskedBy, StatusError } from '../../../dist/lib/transport/failures.js';
import { proxyFor } from '../../../dist/lib/transport/proxies.js';
import { pauseAfter, Transport } from '../../../dist/lib/transport/transport.js';
import { MiB, noise } from '../../support/data.js';
import { listen } from '../../support/web.js';

const direct = { httpProxy: '', httpsProxy: '', noProxy: '' };
const bytes = Buffer.from(noise(3 * MiB));

/** Gives a function that sends one request to a server with this handler, and uses the reply. */
async function clientOf(handle, options = {}) {
  const site = await listen(handle);
  const transport = new Transport({ proxies: direct, maxAttempts: 1, ...options });
  onTestFinished(() => transport.close());
  const ask = (request, use) =>
    transport.retry(
      async ({ send }) =>
        use(await send({ method: 'GET', origin: site.url, path: '/', ...request })),
      { explain: (error) => error },
    );
  return { ask, site };
}

test.each([
  ['a length', (response) => response.end(bytes)],
  [
    'chunks',
    (response) => {
      for (let at = 0; at < bytes.length; at += 50_001)
        response.write(bytes.subarray(at, at + 50_001));
      response.end();
    },
  ],
  [
    'no length',
    ({ socket }) => socket.end(Buffer.concat([Buffer.from('HTTP/1.1 200 OK\r\n\r\n'), bytes])),
  ],
])('a body with %s goes into its place, and nowhere beyond', async (_, send) => {
  const { ask } = await clientOf((_, response) => send(response));
  for (const room of [10, MiB + 1, bytes.length, bytes.length + 9]) {
    const memory = Buffer.alloc(room + 2, 7);
    const size = await ask({}, (reply) => reply.readInto(memory.subarray(1, -1)));
    const expected = Buffer.alloc(room + 2, 7);
    expect(size).toBe(bytes.copy(expected, 1, 0, room));
    expect(memory.equals(expected)).toBe(true);
  }
  expect((await ask({}, ({ body }) => buffer(body))).equals(bytes)).toBe(true);
});

test('one connection serves requests of all kinds in a row', async () => {
  const { ask, site } = await clientOf(async (request, response) =>
    response.end(await buffer(request)),
  );
  const read = ({ body }) => buffer(body);
  for (const body of [[], [bytes.subarray(0, 5)], [bytes.subarray(0, 5), bytes]]) {
    expect((await ask({ method: 'PUT', body }, read)).equals(Buffer.concat(body))).toBe(true);
    await ask({ method: 'HEAD' }, read);
  }
  expect(new Set(site.requests.map(({ socket }) => socket)).size).toBe(1);
});

test('a body that breaks off or stalls is an error', async () => {
  const { ask } = await clientOf(
    ({ url }, response) => {
      response.writeHead(200, { 'content-length': MiB });
      response.write(bytes.subarray(0, 99_999), () => url === '/cut' && response.socket.end());
    },
    { timeoutMs: 500 },
  );
  const read = (reply) => reply.readInto(Buffer.alloc(MiB));
  await expect(ask({ path: '/cut' }, read)).rejects.toThrow(/closed the connection/);
  await expect(ask({ path: '/stall' }, read)).rejects.toThrow(/no progress for 500 ms/);
});

test('a socket leaves its target alone once the attempt has ended', async () => {
  const responses = [];
  const { ask } = await clientOf((_, response) => {
    responses.push(response.writeHead(200, { 'content-length': bytes.length }));
    response.write(bytes.subarray(0, 99_999));
  });
  const memory = Buffer.alloc(bytes.length);
  await ask({}, async (reply) => {
    reply.readInto(memory).catch(() => {});
    await vi.waitUntil(() => memory.subarray(0, 99_999).equals(bytes.subarray(0, 99_999)));
  });
  memory.fill(0);
  await new Promise((done) => finished(responses[0].end(bytes.subarray(99_999)), done));
  await ask({}, () => {}); // A round trip, in which a socket that was still open would read.
  expect(memory.equals(Buffer.alloc(bytes.length))).toBe(true);
});

test('a connection is given up when the answer comes before the body has gone', async () => {
  const { ask, site } = await clientOf((request, response) => {
    request.socket.pause();
    request.socket.write('HTTP/1.1 403 No\r\ncontent-length: 0\r\n\r\n');
    response.on('error', () => {});
  });
  const upload = () => ask({ method: 'PUT', body: Array(20).fill(bytes) }, ({ status }) => status);
  expect([await upload(), await upload()]).toEqual([403, 403]);
  expect(new Set(site.requests.map(({ socket }) => socket)).size).toBe(2);
});

test('a line break in a header or a path is refused, and the value is not shown', async () => {
  const { ask, site } = await clientOf((_, response) => response.end());
  await expect(ask({ headers: { a: 'secret\r\nb: c' } })).rejects.toThrow(/^the header a has a/);
  await expect(ask({ path: '/a\r\nb' })).rejects.toThrow(/the path/);
  expect(site.requests).toEqual([]);
});

const put = ({ send }, origin) => send({ method: 'PUT', origin, path: '/' });

test.each([
  ['a write', true, put],
  ['no request', false, () => {}],
  ['a read', false, ({ send }, origin) => send({ method: 'GET', origin, path: '/' })],
  ['a request for a token', false, (attempt, url) => requestToken(attempt, 'a key', url, {})],
  ['a refused tunnel', false, (attempt, url) => put(attempt, url.replace('http', 'https'))],
])('after a try that failed with %s, the next is a repetition: %s', async (_, expected, begin) => {
  const site = await listen((_, response) => response.writeHead(503).end());
  site.server.on('connect', (_, socket) => socket.end('HTTP/1.1 503 No\r\n\r\n'));
  const transport = new Transport({ proxies: { ...direct, httpsProxy: site.url } });
  let tries = 0;
  const work = async (attempt) => {
    if (++tries > 1) return attempt.repeated;
    await begin(attempt, site.url);
    throw peerFailure('a package', '', true);
  };
  expect(await transport.retry(work, { explain: (error) => error })).toBe(expected);
});

test.each([
  [503, { 'retry-after': '7' }, 7000],
  [429, { 'retry-after': '7', ratelimit: '"api";r=0;t=9' }, 7000],
  [429, { ratelimit: '"day";r=50;t=9000, "api";r=0;t=9' }, 9000],
  [429, { ratelimit: 'limit=10, remaining=0, reset=5' }, 5000],
  [429, { 'ratelimit-reset': '3' }, 3000],
  [503, { ratelimit: '"api";r=0;t=9' }, undefined],
  [503, { 'retry-after': '1.5' }, 1500],
  [429, { 'ratelimit-reset': '2.5' }, 2500],
  [503, { 'retry-after': new Date(9000).toUTCString(), date: new Date(2000).toUTCString() }, 7000],
  [429, { 'retry-after': 'soon' }, undefined],
])('%i with %j asks for a pause of %s ms', (status, headers, ms) => {
  expect(pauseAskedBy({ status, header: (name) => headers[name] })).toBe(ms);
});

test.each(['0', '0.001', '-1', new Date(0).toUTCString()])(
  'Retry-After: %s does not shorten the backoff',
  (after) => {
    const reply = { status: 503, header: (name) => ({ 'retry-after': after })[name] };
    expect(pauseAfter(new StatusError('', reply), 4, 0)).toBeGreaterThanOrEqual(400);
  },
);

test.each([
  ['*', 'https://a.test', true],
  ['b.test, .a.test', 'https://x.a.test', true],
  ['A.test', 'https://x.a.test', true],
  ['a.test', 'https://xa.test', false],
  ['a.test:443', 'https://a.test', true],
  ['a.test:80', 'https://a.test', false],
  ['10.0.0.0/8', 'http://10.1.2.3:9000', true],
  ['10.0.0.0/8', 'http://11.1.2.3', false],
  ['::1', 'http://[::1]:9000', true],
  ['[::1]:9000', 'http://[::1]:9000', true],
  ['', 'http://a.test', false],
])('with NO_PROXY=%s, that %s is reached directly is %s', (noProxy, origin, isDirect) => {
  const proxy = proxyFor(new URL(origin), { ...direct, httpProxy: 'proxy.test:1', noProxy });
  expect(proxy?.href).toBe(isDirect ? undefined : 'http://proxy.test:1/');
});
