import { CheckpointError } from '../../base/error.js';
import { limits } from '../../base/limits.js';
import { engine } from '../../engine/engine.js';
import { tooManyNodes } from '../../tree/container.js';
import { cutShort, type Files, type FoundFile, type Span } from '../files.js';
import { malformed } from '../json.js';
import { tooDeep, toSafeNumber } from '../stored-tree.js';

/** Binary data, which is skipped and not read. */
export class Binary {
  readonly span: Span;

  constructor(span: Span) {
    this.span = span;
  }
}

/** Makes the value of an extension. `contents` reads its bytes as one more value. */
export type ReadExtension = (
  type: number,
  span: Span,
  contents: () => Promise<unknown>,
) => Promise<unknown>;

const WINDOW_BYTES = 64 * 1024;
/** A marker, a length and an extension's type; or a marker and a number. */
const LONGEST_HEAD = 9;

/** Reads MessagePack through a small window, since the arrays in it may take any number of gigabytes. */
export class MsgpackReader {
  readonly #files: Files;
  readonly #file: FoundFile;
  readonly #readExtension: ReadExtension;
  #window: Buffer = Buffer.alloc(0);
  #windowAt = 0;
  #position = 0;
  #items = 0;
  #textBytes = 0;

  constructor(files: Files, file: FoundFile, readExtension: ReadExtension) {
    this.#files = files;
    this.#file = file;
    this.#readExtension = readExtension;
  }

  /** Maps come as Maps with strings for keys. */
  async readAll(): Promise<unknown> {
    const value = await this.#value(0);
    if (this.#position < this.#file.size)
      throw this.#malformed(`${this.#file.size - this.#position} stray bytes follow its tree`);
    return value;
  }

  async #value(depth: number): Promise<unknown> {
    // An array takes several items, and a chunked one a few more levels.
    if (++this.#items > 4 * limits.nodes) throw tooManyNodes();
    if (depth > limits.depth + 8) throw tooDeep();
    if (!this.#holds(LONGEST_HEAD)) await this.#load(LONGEST_HEAD);
    const marker = this.#unsigned(1);
    if (marker < 0x80) return marker;
    if (marker < 0x90) return this.#map(marker - 0x80, depth);
    if (marker < 0xa0) return this.#list(marker - 0x90, depth);
    if (marker < 0xc0) return this.#text(marker - 0xa0);
    if (marker === 0xc0) return null;
    if (marker === 0xc1) throw this.#malformed(`byte ${this.#position - 1} starts no value`);
    if (marker < 0xc4) return marker === 0xc3;
    if (marker < 0xc7) return new Binary(this.#skip(this.#unsigned(2 ** (marker - 0xc4))));
    if (marker < 0xca) return this.#extension(this.#unsigned(2 ** (marker - 0xc7)), depth);
    if (marker === 0xca) return this.#take(4).readFloatBE();
    if (marker === 0xcb) return this.#take(8).readDoubleBE();
    if (marker < 0xcf) return this.#unsigned(2 ** (marker - 0xcc));
    if (marker === 0xcf) return toSafeNumber(this.#take(8).readBigUInt64BE());
    if (marker < 0xd3) return this.#take(2 ** (marker - 0xd0)).readIntBE(0, 2 ** (marker - 0xd0));
    if (marker === 0xd3) return toSafeNumber(this.#take(8).readBigInt64BE());
    if (marker < 0xd9) return this.#extension(2 ** (marker - 0xd4), depth);
    if (marker < 0xdc) return this.#text(this.#unsigned(2 ** (marker - 0xd9)));
    if (marker < 0xde) return this.#list(this.#unsigned(2 * 2 ** (marker - 0xdc)), depth);
    if (marker < 0xe0) return this.#map(this.#unsigned(2 * 2 ** (marker - 0xde)), depth);
    return marker - 0x100;
  }

  async #list(length: number, depth: number): Promise<unknown[]> {
    const items: unknown[] = [];
    while (items.length < length) items.push(await this.#value(depth + 1));
    return items;
  }

  async #map(size: number, depth: number): Promise<Map<string, unknown>> {
    const map = new Map<string, unknown>();
    while (map.size < size) {
      const key = await this.#value(depth + 1);
      if (typeof key === 'object' || map.has(String(key)))
        throw this.#malformed(`the key before byte ${this.#position} is no text, or comes twice`);
      map.set(String(key), await this.#value(depth + 1));
    }
    return map;
  }

  async #text(length: number): Promise<string> {
    if (this.#position + length > this.#file.size)
      throw cutShort(this.#file, this.#position + length);
    this.#textBytes += length;
    if (this.#textBytes > engine().maxTreeFileBytes)
      throw new CheckpointError(
        'LIMIT',
        `${this.#file.name} has more than ${engine().maxTreeFileBytes} bytes of text`,
      );
    if (!this.#holds(length)) await this.#load(length);
    return this.#take(length).toString();
  }

  async #extension(length: number, depth: number): Promise<unknown> {
    const type = this.#unsigned(1);
    const span = this.#skip(length);
    const value = await this.#readExtension(type, span, async () => {
      this.#position = span.offset;
      return this.#value(depth + 1);
    });
    if (this.#position !== span.offset + length)
      throw this.#malformed(
        `the value at byte ${span.offset} does not have the length that it declares`,
      );
    return value;
  }

  #holds(length: number): boolean {
    const end = Math.min(this.#position + length, this.#file.size);
    return this.#position >= this.#windowAt && end <= this.#windowAt + this.#window.length;
  }

  async #load(least: number): Promise<void> {
    const offset = this.#position;
    const length = Math.min(Math.max(least, WINDOW_BYTES), this.#file.size - offset);
    [this.#window] = await this.#files.read([{ file: this.#file, offset, length }]);
    this.#windowAt = offset;
  }

  #skip(length: number): Span {
    const offset = this.#position;
    this.#position += length;
    if (this.#position > this.#file.size) throw cutShort(this.#file, this.#position);
    return { file: this.#file, offset, length };
  }

  /** Bytes that the window holds, if the file does. */
  #take(length: number): Buffer {
    const at = this.#skip(length).offset - this.#windowAt;
    return this.#window.subarray(at, at + length);
  }

  #unsigned(width: number): number {
    return this.#take(width).readUIntBE(0, width);
  }

  #malformed(what: string): CheckpointError {
    return malformed(this.#file.name, what);
  }
}
