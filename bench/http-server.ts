// A worker that serves one file on loopback as a distant server would. A request's path is the limit
// of its connection, in bytes a second.
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { createServer, type ServerResponse } from 'node:http';
import type { AddressInfo } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { parentPort, workerData } from 'node:worker_threads';

const PIECE_BYTES = 64 * 2 ** 10;

const { file, delayMs } = workerData as { file: string; delayMs: number };
const bytes = readFileSync(file);

/** No piece leaves before the time at which a link of that rate would have delivered it. */
async function sendAtRate(response: ServerResponse, body: Buffer, rate: number): Promise<void> {
  const start = performance.now();
  for (let sent = 0; sent < body.length && !response.destroyed; ) {
    const piece = body.subarray(sent, sent + PIECE_BYTES);
    sent += piece.length;
    const due = start + (1000 * sent) / rate;
    while (performance.now() < due) await sleep(due - performance.now());
    response.write(piece);
  }
  response.end();
}

const server = createServer(async (request, response) => {
  const [, first, last] = /^bytes=(\d+)-(\d+)$/.exec(request.headers.range ?? '') ?? [];
  const body = first ? bytes.subarray(Number(first), Number(last) + 1) : bytes;
  await sleep(delayMs);
  const range = `bytes ${first}-${Number(first) + body.length - 1}/${bytes.length}`;
  response.writeHead(first ? 206 : 200, {
    'content-length': body.length,
    etag: '"1"',
    ...(first && { 'content-range': range }),
  });
  await sendAtRate(response, body, Number(request.url?.slice(1)));
});
await once(server.listen(0, '127.0.0.1'), 'listening');
parentPort?.postMessage((server.address() as AddressInfo).port);
