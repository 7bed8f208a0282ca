// HTTP/1.1 replies, as in RFC 9112. Node's and undici's parsers need every byte to pass through them,
// while this one says how many of the next bytes are body, so that those can be read into their place.

export interface ReplyHead {
  readonly status: number;
  /** The headers, by name in lower case. The values of a repeated header are joined with commas. */
  readonly headers: ReadonlyMap<string, string>;
}

export interface ReplyListener {
  onHead(head: ReplyHead): void;
  /** `piece` is valid only during the call. */
  onBody(piece: Buffer): void;
}

/** The limit on a reply's head, and on what may stand between two chunks or after the last. */
const MAX_TEXT_BYTES = 64 * 2 ** 10;

type State =
  'status' | 'header' | 'body' | 'chunk size' | 'chunk' | 'chunk end' | 'trailer' | 'done';

const malformed = (what: string): Error => new Error(`the server's answer ${what}`);

/** A ReplyParser reads one reply. It throws if that is malformed. */
export class ReplyParser {
  /** How many of the next bytes belong to the body. Infinite if only the connection's end tells. */
  bodyAhead = 0;
  /** Whether the connection can carry another request after this reply. */
  keepsConnection = false;
  readonly #listener: ReplyListener;
  readonly #expectsBody: boolean;
  #state: State = 'status';
  #status = 0;
  #headers = new Map<string, string>();
  #lastName = '';
  #line = '';
  #textBytes = 0;

  constructor(listener: ReplyListener, expectsBody: boolean) {
    this.#listener = listener;
    this.#expectsBody = expectsBody;
  }

  get isDone(): boolean {
    return this.#state === 'done';
  }

  feed(bytes: Buffer): void {
    let at = 0;
    while (at < bytes.length && !this.isDone)
      at = this.bodyAhead > 0 ? this.#takeBody(bytes, at) : this.#takeText(bytes, at);
    if (at < bytes.length) this.keepsConnection = false;
  }

  /** Counts bytes of the body that went elsewhere. They are no more than `bodyAhead`. */
  skip(size: number): void {
    this.bodyAhead -= size;
    this.#textBytes = 0;
    if (this.bodyAhead === 0) this.#state = this.#state === 'chunk' ? 'chunk end' : 'done';
  }

  #takeBody(bytes: Buffer, at: number): number {
    const end = Math.min(bytes.length, at + this.bodyAhead);
    this.skip(end - at);
    this.#listener.onBody(bytes.subarray(at, end));
    return end;
  }

  #takeText(bytes: Buffer, at: number): number {
    const end = bytes.indexOf(10, at) + 1 || bytes.length;
    this.#textBytes += end - at;
    if (this.#textBytes > MAX_TEXT_BYTES) throw malformed('has headers that are too long');
    this.#line += bytes.toString('latin1', at, end);
    if (this.#state === 'status' && !/^(HTTP\/|H?T?T?P?$|\r?\n?$)/.test(this.#line))
      throw malformed('is not HTTP; check the scheme and the port');
    if (bytes[end - 1] !== 10) return end;
    const line = this.#line.slice(0, this.#line.endsWith('\r\n') ? -2 : -1);
    this.#line = '';
    this.#takeLine(line);
    return end;
  }

  #takeLine(line: string): void {
    if (this.#state === 'header') {
      if (line === '') this.#endHead();
      else this.#takeHeader(line);
    } else if (this.#state === 'status') {
      if (line === '') return;
      const [, version, status] = /^HTTP\/1\.([01]) ([1-9]\d\d)(?: |$)/.exec(line) ?? [];
      if (status === undefined) throw malformed('is not HTTP/1');
      [this.#state, this.#status, this.#headers] = ['header', Number(status), new Map()];
      this.keepsConnection = version === '1';
    } else if (this.#state === 'chunk size') {
      const [, size] = /^0*([0-9a-f]{1,12})[ \t]*(?:;|$)/i.exec(line) ?? [];
      if (size === undefined) throw malformed('has a chunk with no size');
      this.bodyAhead = Number.parseInt(size, 16);
      this.#state = this.bodyAhead > 0 ? 'chunk' : 'trailer';
    } else if (this.#state === 'chunk end') {
      if (line !== '') throw malformed('has a chunk that is longer than its size');
      this.#state = 'chunk size';
    } else if (line === '') {
      this.#state = 'done';
    }
  }

  #takeHeader(line: string): void {
    // A line that begins with a space continues the one before.
    const isFolded = /^[ \t]/.test(line);
    const colon = isFolded ? 0 : line.indexOf(':');
    if (colon < 0) throw malformed('has a header with no name');
    const name = isFolded ? this.#lastName : line.slice(0, colon).trimEnd().toLowerCase();
    const text = line.slice(colon + 1);
    const value = (/[\x80-\xff]/.test(text) ? `${Buffer.from(text, 'latin1')}` : text).trim();
    const earlier = this.#headers.get(name) ?? value;
    this.#headers.set(name, earlier === value ? value : earlier + (isFolded ? ' ' : ', ') + value);
    this.#lastName = name;
  }

  #endHead(): void {
    const [status, headers] = [this.#status, this.#headers];
    if (status < 200) {
      this.#state = 'status';
      return;
    }
    const [coding, length] = [headers.get('transfer-encoding'), headers.get('content-length')];
    if (!this.#expectsBody || status === 204 || status === 304) {
      this.#state = 'done';
    } else if (coding !== undefined) {
      if (coding.toLowerCase() !== 'chunked') throw malformed('has an unknown transfer coding');
      if (length !== undefined) throw malformed('has both chunks and a length');
      this.#state = 'chunk size';
    } else {
      if (length !== undefined && !/^\d{1,15}$/.test(length)) throw malformed('has no one length');
      this.bodyAhead = Number(length ?? Number.POSITIVE_INFINITY);
      this.#state = this.bodyAhead > 0 ? 'body' : 'done';
    }
    if (/\bclose\b/i.test(headers.get('connection') ?? '')) this.keepsConnection = false;
    this.#listener.onHead({ status, headers });
  }
}
