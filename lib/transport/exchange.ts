import { Readable } from 'node:stream';
import { thisPackage } from '../base/package.js';
import { type Connection, isTunnel, loginFor, type Receiver, type Route } from './connection.js';
import { Stalled, TransientError } from './failures.js';
import type { Reply } from './reply.js';
import { type ReplyHead, type ReplyListener, ReplyParser } from './reply-parser.js';

export interface HttpRequest {
  readonly method: 'GET' | 'HEAD' | 'PUT' | 'POST' | 'PATCH' | 'DELETE';
  readonly origin: string;
  /** The path and the query, which are sent as they are. */
  readonly path: string;
  /** Names are in lower case. A header that is undefined is left out. */
  readonly headers?: Readonly<Record<string, string | undefined>>;
  /** The pieces of the body. A large body goes to the socket without a copy. */
  readonly body?: readonly Uint8Array[];
  /** Set if the reply may be left half read. It then counts against no limit on connections. */
  readonly isOpenEnded?: boolean;
  /** Set if the request only fetches credentials, so that it is no try at the work itself. */
  readonly isLogin?: boolean;
}

/** Fewer bytes than this are a trickle, and no progress. */
const PROGRESS_BYTES = 64 * 2 ** 10;
/** A smaller body is copied behind its head, which saves a packet. */
const SMALL_BYTES = 16 * 2 ** 10;
/** How far the server may get ahead of a reply's reader. */
const AHEAD_BYTES = 256 * 2 ** 10;

const sizeOf = ({ body = [] }: HttpRequest): number =>
  body.reduce((sum, piece) => sum + piece.length, 0);

function headOf(request: HttpRequest, route: Route): Buffer {
  const { method, path } = request;
  const { origin, proxy } = route;
  const size = sizeOf(request);
  const headers = {
    host: origin.host,
    'user-agent': `tensorkeep/${thisPackage().version}`,
    ...request.headers,
    'content-length': size > 0 || method.startsWith('P') ? String(size) : undefined,
    'transfer-encoding': undefined,
  };
  if (/[^!-~]/.test(path)) throw new Error('the path has a character that HTTP does not allow');
  let head =
    proxy && !isTunnel(route)
      ? `${method} ${origin.origin}${path} HTTP/1.1\r\n${loginFor(proxy)}`
      : `${method} ${path} HTTP/1.1\r\n`;
  for (const [name, value] of Object.entries(headers)) {
    if (value === undefined) continue;
    if (/[^!-9;-~]/.test(name) || /[^\t -~\x80-\xff]/.test(value))
      throw new Error(`the header ${name} has a character that HTTP does not allow`);
    head += `${name}: ${value}\r\n`;
  }
  return Buffer.from(`${head}\r\n`, 'latin1');
}

/** An Exchange is one request and its reply, under a time limit. */
export class Exchange implements Receiver, ReplyListener {
  readonly reply: Promise<Reply>;
  /** Resolves once the exchange is over, and no socket holds any of its memory. */
  readonly ended: Promise<void>;
  /** Whether a request that changes something has been handed to a socket. */
  mayHaveEffect = false;
  readonly #request: HttpRequest;
  readonly #head: Buffer;
  readonly #limitMs: number;
  readonly #parser: ReplyParser;
  #resolve!: (reply: Reply) => void;
  #reject!: (error: Error) => void;
  #onEnded!: () => void;
  #connection: Connection | undefined;
  #timer: NodeJS.Timeout | undefined;
  #trickled = 0;
  #isSent = false;
  #status = 0;
  /** The body goes to a stream or to a target, as its reader chooses. Until then it is kept. */
  readonly #early: Buffer[] = [];
  #stream: Readable | undefined;
  #target: Uint8Array | undefined;
  #received = 0;
  /** Whether the reader is behind, which is not the server's delay. */
  #isPaused = false;
  #isOver = false;
  #failure: Error | undefined;

  constructor(request: HttpRequest, route: Route, limitMs: number) {
    this.#request = request;
    this.#head = headOf(request, route);
    this.#limitMs = limitMs;
    this.#parser = new ReplyParser(this, request.method !== 'HEAD');
    this.ended = new Promise((resolve) => (this.#onEnded = resolve));
    this.reply = new Promise((resolve, reject) => {
      this.#resolve = resolve;
      this.#reject = reject;
    });
  }

  get isOver(): boolean {
    return this.#isOver;
  }

  /** Takes the use of a connection until `ended`. The connection is closed unless it can serve again. */
  start(connection: Connection): void {
    this.#connection = connection;
    connection.receiver = this;
    connection.isStreaming = false;
    this.#timer = setTimeout(
      () => this.#isPaused || this.cancel(new Stalled(this.#limitMs)),
      this.#limitMs,
    );
    void this.#send(connection);
  }

  /** Fails the exchange, unless the reply has come whole. */
  cancel(why?: Error): void {
    if (this.#isOver) return;
    this.#failure = why ?? new Error('the request was cancelled');
    this.#end(false);
    this.#reject(this.#failure);
    this.#stream?.destroy(this.#failure);
  }

  nextPlace(): Uint8Array | undefined {
    const target = this.#target;
    const end = Math.min(target?.length ?? 0, this.#received + this.#parser.bodyAhead);
    return end > this.#received ? target?.subarray(this.#received, end) : undefined;
  }

  placed(size: number): void {
    this.#received += size;
    this.#parser.skip(size);
    this.#advance(size);
  }

  receive(bytes: Buffer): void {
    try {
      this.#parser.feed(bytes);
    } catch (error) {
      this.cancel(error as Error);
    }
    this.#advance(bytes.length);
  }

  hangUp(error?: Error): void {
    if (!error && this.#parser.bodyAhead === Number.POSITIVE_INFINITY) this.#complete(false);
    else this.cancel(error ?? new TransientError('the server closed the connection'));
  }

  onHead({ status, headers }: ReplyHead): void {
    const stream = (): Readable => (this.#stream ??= this.#openStream());
    this.#status = status;
    this.#timer?.refresh();
    this.#resolve({
      status,
      header: (name) => headers.get(name),
      get body() {
        return stream();
      },
      readInto: (target) => this.#readInto(target),
    });
  }

  onBody(piece: Buffer): void {
    if (this.#isOver) return;
    const [target, at] = [this.#target, this.#received];
    this.#received += piece.length;
    if (target) {
      piece.copy(target, at);
      if (this.#received > target.length) this.#complete(false);
    } else if (this.#stream) {
      if (this.#connection) this.#connection.isStreaming = true;
      if (!this.#stream.push(Buffer.from(piece))) this.#setPaused(true);
    } else {
      this.#early.push(Buffer.from(piece));
      if (this.#received > AHEAD_BYTES) this.#setPaused(true);
    }
  }

  #advance(size: number): void {
    this.#trickled += size;
    if (this.#trickled >= PROGRESS_BYTES) {
      this.#trickled = 0;
      this.#timer?.refresh();
    }
    // After a 412, MinIO closes the connection without saying so, which would cost the next request a try.
    if (this.#parser.isDone)
      this.#complete(this.#parser.keepsConnection && this.#isSent && this.#status !== 412);
  }

  #openStream(): Readable {
    const stream = new Readable({
      highWaterMark: AHEAD_BYTES,
      read: () => this.#setPaused(false),
      destroy: (error, done) => {
        this.cancel(error ?? undefined);
        done(error);
      },
    });
    stream.on('error', () => {}); // Whoever reads it hears of the error.
    for (const piece of this.#early.splice(0)) stream.push(piece);
    if (this.#failure) stream.destroy(this.#failure);
    else if (this.#isOver) stream.push(null);
    return stream;
  }

  async #readInto({ buffer, byteOffset, length }: Uint8Array): Promise<number> {
    const target = new Uint8Array(buffer, byteOffset, length); // Slices of a Buffer cost more.
    this.#target = target;
    const streamed: Buffer | undefined = this.#stream?.read();
    let at = 0;
    for (const piece of streamed ? [streamed] : this.#early.splice(0)) at += piece.copy(target, at);
    if (this.#received > target.length) this.#complete(false);
    this.#setPaused(false);
    await this.ended;
    if (this.#failure) throw this.#failure;
    return Math.min(this.#received, target.length);
  }

  async #send(connection: Connection): Promise<void> {
    if (connection.opening) await connection.opening;
    const { method, body = [], isLogin } = this.#request;
    this.mayHaveEffect = method !== 'GET' && method !== 'HEAD' && !isLogin;
    const { sliceBytes } = connection;
    const isSmall = sizeOf(this.#request) <= SMALL_BYTES;
    connection.write(isSmall ? Buffer.concat([this.#head, ...body]) : this.#head);
    for (const piece of isSmall ? [] : body) {
      for (let at = 0; !this.#isOver && at < piece.length; at += sliceBytes) {
        const slice = piece.subarray(at, at + sliceBytes);
        await new Promise<void>((resolve) => connection.write(slice, resolve));
        this.#timer?.refresh();
      }
    }
    this.#isSent = true;
  }

  #setPaused(isPaused: boolean): void {
    if (this.#isOver || isPaused === this.#isPaused) return;
    this.#isPaused = isPaused;
    this.#timer?.refresh();
    this.#connection?.setPaused(isPaused);
  }

  #complete(keepsConnection: boolean): void {
    if (this.#isOver) return;
    this.#end(keepsConnection);
    this.#stream?.push(null);
  }

  #end(keepsConnection: boolean): void {
    const connection = this.#connection;
    this.#setPaused(false);
    this.#isOver = true;
    clearTimeout(this.#timer);
    this.#timer = undefined;
    if (connection) connection.receiver = undefined;
    if (!connection || keepsConnection) {
      this.#onEnded();
    } else {
      connection.close();
      void connection.closed.then(this.#onEnded);
    }
  }
}
