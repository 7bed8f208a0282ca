// A worker that passes TCP connections on to a server as a distant one would see them: late, and
// each at a limited rate. It posts the loopback port on which it listens.
import { type AddressInfo, connect, createServer, type Socket } from 'node:net';
import { parentPort, workerData } from 'node:worker_threads';

export interface SlowLink {
  readonly host: string;
  readonly port: number;
  /** The delay of a round trip. */
  readonly delayMs: number;
  readonly bytesPerSecond: number;
}

const { host, port, delayMs, bytesPerSecond } = workerData as SlowLink;

/** How far the sender may get ahead of what has been put on the line. */
const BUFFER_MS = 20;

function carry(from: Socket, to: Socket): void {
  const queue: [dueAt: number, bytes: Buffer | undefined][] = [];
  let busyUntil = 0;
  const deliver = (): void => {
    while (queue.length > 0 && queue[0][0] <= performance.now()) {
      const [, bytes] = queue.shift() as (typeof queue)[number];
      if (bytes) to.write(bytes);
      else to.end();
    }
    if (busyUntil - performance.now() < BUFFER_MS) from.resume();
    if (queue.length > 0) setTimeout(deliver, Math.max(queue[0][0] - performance.now(), 2));
  };
  const send = (bytes?: Buffer): void => {
    const now = performance.now();
    busyUntil = Math.max(busyUntil, now) + (1000 * (bytes?.length ?? 0)) / bytesPerSecond;
    if (busyUntil - now > 2 * BUFFER_MS) from.pause();
    if (queue.push([busyUntil + delayMs / 2, bytes]) === 1) deliver();
  };
  from.setNoDelay();
  from.on('data', send).on('end', send);
  from.on('error', () => to.destroy());
}

const server = createServer({ allowHalfOpen: true }, (near) => {
  const far = connect({ host, port, allowHalfOpen: true });
  carry(near, far);
  carry(far, near);
}).listen(0, '127.0.0.1', () => parentPort?.postMessage((server.address() as AddressInfo).port));
