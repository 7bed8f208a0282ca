import { once } from 'node:events';
import { Agent, createServer, request as send } from 'node:http';
import { buffer } from 'node:stream/consumers';
import { S3Client } from '@aws-sdk/client-s3';
import { onTestFinished } from 'vitest';
import { credentials } from './minio.js';

/** Signs a request anew, after its headers were changed. */
async function signed(method, url, { authorization: _, ...headers }) {
  const signer = await new S3Client({ credentials, region: 'us-east-1' }).config.signer();
  const { pathname: path, searchParams } = new URL(url, 'http://store');
  const query = Object.fromEntries(searchParams);
  return (await signer.sign({ method, path, query, headers, protocol: 'http:' })).headers;
}

/**
 * A faulty proxy on loopback before a store, for one test. `proxy.rule({ method, url, headers })`
 * may take its time, and gives what becomes of a request:
 * - nothing: it is passed on;
 * - a status, or `{ status, code, message, headers }`: it is refused so;
 * - `{ passWith, headers }`: it is passed on with `passWith` in place of its own headers, and the
 *   answer gains `headers`;
 * - a function: it is passed on, and the function may change the text of the answer;
 * - 'silent': it gets no answer; 'reset': its connection is closed;
 * - 'lost': it is carried out, and the connection is closed in place of the answer;
 * - 'cut': the answer breaks off halfway; 'garbled': a bit of its body is flipped on the way in.
 *
 * MinIO closes a connection soon after a 412, unannounced. The proxy does so at the worst moment:
 * when the next request is on it.
 */
export async function startProxy(endpoint, host = '127.0.0.1') {
  const agent = new Agent({ keepAlive: true });
  const spent = new WeakSet();
  const proxy = { rule: (_request) => undefined, requests: [], open: 0, mostOpen: 0, endpoint: '' };

  async function serve(request, response) {
    const { method, url, headers } = request;
    const body = await buffer(request);
    proxy.requests.push({ method, url, headers, size: body.length });
    if (spent.has(request.socket)) return request.socket.destroy();
    const fate = await proxy.rule({ method, url, headers, size: body.length });
    if (fate === 'silent') return;
    if (fate === 'reset') return request.socket.destroy();
    if (typeof fate === 'number' || fate?.status) {
      const { status = fate, code = 'Injected', message = 'by the proxy' } = fate;
      response.writeHead(status, { 'content-type': 'application/xml', ...fate.headers });
      return response.end(`<Error><Code>${code}</Code><Message>${message}</Message></Error>`);
    }
    if (fate === 'garbled') body[body.length >> 1] ^= 1;
    const sent = fate?.passWith ? await signed(method, url, fate.passWith) : headers;
    const [answer] = await once(
      send(endpoint, { method, path: url, headers: sent, agent }).end(body),
      'response',
    );
    if (answer.statusCode === 412) {
      const { socket } = answer;
      answer.once('end', () => socket.destroy());
      spent.add(request.socket);
    }
    const bytes = await buffer(answer);
    if (fate === 'lost') return request.socket.destroy();
    if (typeof fate === 'function')
      return response.writeHead(answer.statusCode).end(fate(`${bytes}`));
    response.writeHead(answer.statusCode, { ...answer.headers, ...fate?.headers });
    if (fate !== 'cut') return response.end(bytes);
    response.write(bytes.subarray(0, bytes.length >> 1), () => request.socket.destroy());
  }

  const server = createServer((request, response) =>
    serve(request, response).catch(() => request.socket.destroy()),
  );
  // A connection can be accepted before the end of the one that it replaces has been read.
  async function noteOpen() {
    let lasting = proxy.open;
    for (let turn = 0; turn < 4; turn++) {
      await new Promise(setImmediate);
      lasting = Math.min(lasting, proxy.open);
    }
    proxy.mostOpen = Math.max(proxy.mostOpen, lasting);
  }
  server.on('connection', (socket) => {
    proxy.open++;
    void noteOpen();
    let counted = true;
    const closed = () => {
      if (counted) proxy.open--;
      counted = false;
    };
    socket.on('end', closed).on('close', closed);
  });
  await once(server.listen(0, host), 'listening');
  proxy.endpoint = `http://${host}:${server.address().port}`;
  onTestFinished(() => {
    server.close();
    server.closeAllConnections();
    agent.destroy();
  });
  return proxy;
}
