import { once } from 'node:events';
import { Agent, createServer, request as send } from 'node:http';
import { buffer } from 'node:stream/consumers';
import { onTestFinished } from 'vitest';

/**
 * A faulty proxy on loopback before a store, for one test. `proxy.rule({ method, url, headers })`
 * may take its time, and gives what becomes of a request:
 * - nothing: it is passed on;
 * - a status, or `{ status, code, message }`: it is refused so;
 * - 'silent': it gets no answer; 'reset': its connection is closed;
 * - 'lost': it is carried out, and the connection is closed in place of the answer;
 * - 'cut': the answer breaks off halfway; 'garbled': a bit of its body is flipped on the way in.
 */
export async function startProxy(endpoint) {
  const agent = new Agent({ keepAlive: true });
  const proxy = { rule: (_request) => undefined, requests: [], open: 0, mostOpen: 0, endpoint: '' };

  async function serve(request, response) {
    const { method, url, headers } = request;
    const body = await buffer(request);
    proxy.requests.push({ method, url, headers });
    const fate = await proxy.rule({ method, url, headers });
    if (fate === 'silent') return;
    if (fate === 'reset') return request.socket.destroy();
    if (typeof fate === 'number' || fate?.status) {
      const { status = fate, code = 'Injected', message = 'by the proxy' } = fate;
      response.writeHead(status, { 'content-type': 'application/xml' });
      return response.end(`<Error><Code>${code}</Code><Message>${message}</Message></Error>`);
    }
    if (fate === 'garbled') body[body.length >> 1] ^= 1;
    const [answer] = await once(
      send(endpoint, { method, path: url, headers, agent }).end(body),
      'response',
    );
    const bytes = await buffer(answer);
    if (fate === 'lost') return request.socket.destroy();
    response.writeHead(answer.statusCode, answer.headers);
    if (fate !== 'cut') return response.end(bytes);
    response.write(bytes.subarray(0, bytes.length >> 1), () => request.socket.destroy());
  }

  const server = createServer((request, response) =>
    serve(request, response).catch(() => request.socket.destroy()),
  );
  server.on('connection', (socket) => {
    proxy.mostOpen = Math.max(proxy.mostOpen, ++proxy.open);
    let counted = true;
    const closed = () => {
      if (counted) proxy.open--;
      counted = false;
    };
    socket.on('end', closed).on('close', closed);
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  proxy.endpoint = `http://127.0.0.1:${server.address().port}`;
  onTestFinished(() => {
    server.close();
    server.closeAllConnections();
    agent.destroy();
  });
  return proxy;
}
