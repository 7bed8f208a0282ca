import { connect, isIP, type Socket } from 'node:net';
import { connect as connectTls, createSecureContext, type SecureContext } from 'node:tls';
import { remedyFor, TransientError } from './failures.js';
import { basicLoginOf, hostOf, portOf } from './proxies.js';
import { type ReplyHead, ReplyParser } from './reply-parser.js';

/** A Route is the way to one origin. */
export interface Route {
  readonly origin: URL;
  readonly proxy: URL | undefined;
}

/** A Receiver takes what comes from a connection while it has the use of it. */
export interface Receiver {
  /** The place for the next bytes, if they have one. */
  nextPlace(): Uint8Array | undefined;
  /** `size` bytes have been read into that place. */
  placed(size: number): void;
  /** Takes bytes that had no place. They are valid only during the call. */
  receive(bytes: Buffer): void;
  /** The server has closed the connection, or with `error` it has failed. */
  hangUp(error?: Error): void;
}

/** All sockets of a thread share this memory, since each read is dealt with before the next. */
const SCRATCH = Buffer.allocUnsafeSlow(256 * 2 ** 10);
/** A reply's start is read in small steps, since what comes of the body along with the head is copied. */
const SMALL_SCRATCH = SCRATCH.subarray(0, 2 * 2 ** 10);

/** Bun and Deno do not let a socket read into memory of the caller's choice. */
const READS_IN_PLACE = !process.versions.bun && !process.versions.deno;

let secureContext: SecureContext | undefined;
/** The last TLS session with each origin. A new connection resumes it. */
const sessions = new Map<string, Buffer>();

/** The header line that gives a proxy the credentials in its URL, or ''. */
export function loginFor(proxy: URL): string {
  const login = basicLoginOf(proxy);
  return login ? `proxy-authorization: ${login}\r\n` : '';
}

/** Plain requests go to a proxy whole, since many proxies open tunnels only for https. */
export const isTunnel = ({ origin, proxy }: Route): boolean =>
  proxy !== undefined && origin.protocol === 'https:';

/** A Connection is a socket to an origin, or to the proxy before it. */
export class Connection {
  receiver: Receiver | undefined;
  /** Whether a body with no place is coming, which is read in large steps. */
  isStreaming = false;
  /** Resolves once the system has let go of all memory that the socket was given. */
  readonly closed: Promise<void>;
  /** Set while a tunnel is being opened. Nothing may be written until it has resolved. */
  opening: Promise<void> | undefined;
  /** How much to write at a time, so that progress shows. TLS does best with what fits the cache. */
  readonly sliceBytes: number;
  #socket: Socket;
  #onClosed!: () => void;

  constructor(route: Route) {
    this.closed = new Promise((resolve) => (this.#onClosed = resolve));
    const { origin, proxy } = route;
    this.sliceBytes = origin.protocol === 'https:' ? 2 ** 18 : 2 ** 20;
    if (proxy && isTunnel(route)) {
      this.#socket = this.#watch(open(proxy, {}));
      this.opening = new Promise((resolve) => this.#openTunnel(origin, proxy, resolve));
      return;
    }
    const onread = {
      buffer: () => this.receiver?.nextPlace() ?? (this.isStreaming ? SCRATCH : SMALL_SCRATCH),
      callback: (size: number, buffer: Uint8Array) => {
        if (buffer === SCRATCH || buffer === SMALL_SCRATCH)
          this.#receive(SCRATCH.subarray(0, size));
        else this.receiver?.placed(size);
      },
    };
    this.#socket = this.#watch(open(proxy ?? origin, READS_IN_PLACE ? { onread } : {}));
    this.#socket.on('data', this.#receive);
  }

  get isOpen(): boolean {
    return !this.#socket.destroyed;
  }

  /** `done` is called once the socket has finished with the bytes, also after a failure. */
  write(bytes: Uint8Array, done?: () => void): void {
    this.#socket.write(bytes, done);
  }

  setPaused(isPaused: boolean): void {
    if (isPaused) this.#socket.pause();
    else this.#socket.resume();
  }

  close(): void {
    this.receiver = undefined;
    this.#socket.destroy();
  }

  readonly #receive = (bytes: Buffer): void => {
    if (this.receiver) this.receiver.receive(bytes);
    else this.close(); // Nothing has been asked.
  };

  #hangUp(error?: Error): void {
    const { receiver } = this;
    this.close();
    receiver?.hangUp(error);
  }

  #watch(socket: Socket): Socket {
    return socket
      .on('error', (error) => this.#hangUp(error))
      .on('end', () => this.#hangUp())
      .on('close', () => {
        this.#hangUp(new TransientError('the connection was closed'));
        if (socket === this.#socket) this.#onClosed();
      });
  }

  #openTunnel(origin: URL, proxy: URL, opened: () => void): void {
    const socket = this.#socket;
    const onHead = ({ status }: ReplyHead): void => {
      if (status >= 300) {
        const why = `the proxy answered ${status} when asked for a tunnel`;
        throw remedyFor(status) === 'none' ? new Error(why) : new TransientError(why);
      }
      socket.off('data', onData);
      this.#socket = this.#watch(open(origin, { socket })).on('data', this.#receive);
      this.opening = undefined;
      opened();
    };
    const parser = new ReplyParser({ onHead, onBody: () => {} }, false);
    const onData = (bytes: Buffer): void => {
      try {
        parser.feed(bytes);
      } catch (error) {
        this.#hangUp(error as Error);
      }
    };
    const target = `${origin.hostname}:${portOf(origin)}`;
    socket.on('data', onData);
    socket.write(`CONNECT ${target} HTTP/1.1\r\nhost: ${target}\r\n${loginFor(proxy)}\r\n`);
  }
}

function open(url: URL, more: object): Socket {
  const options = { host: hostOf(url), port: portOf(url), ...more };
  if (url.protocol === 'http:') return connect(options).setNoDelay();
  secureContext ??= createSecureContext();
  const servername = isIP(options.host) ? undefined : options.host;
  const session = sessions.get(url.origin);
  return connectTls({ ...options, servername, secureContext, session })
    .on('session', (next) => sessions.set(url.origin, next))
    .on('error', () => sessions.delete(url.origin))
    .setNoDelay();
}
