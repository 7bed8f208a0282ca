// The three objects that DCP's metadata has for each shard. They take 70 opcodes together, and a
// checkpoint can have a million shards, so they are read without the pickle reader's stack.

import { limits } from '../../base/options.js';
import { malformed } from '../../format/json.js';
import type { Cursor } from '../cursor.js';
import { Global, type Memo, type Shortcut } from '../pytorch/pickle.js';

const MODULE = 'torch.distributed.checkpoint';
const CLASSES = [
  `${MODULE}.metadata.ChunkStorageMetadata`,
  `${MODULE}.metadata.MetadataIndex`,
  `${MODULE}.filesystem._StorageInfo`,
].map((name) => new Global(name));
/** The attributes that are kept, for each of the classes. */
const ATTRIBUTES = [
  ['offsets', 'sizes'],
  ['fqn', 'offset'],
  ['relative_path', 'offset', 'length', 'transform_descriptors'],
];
const TORCH_SIZE = new Global('torch.Size');

/** The first values of every pickle. They stand for their copies, and are quicker to compare. */
const KNOWN = [undefined, null, TORCH_SIZE, ...CLASSES, ...new Set(ATTRIBUTES.flat())];
/** `NOTHING` stands for a failure, and in the memo for an object that no pickler refers to again. */
const [NOTHING, NONE, SIZE] = [0, 1, 2];
const ATTRIBUTE_NUMBERS = ATTRIBUTES.map((names) => names.map((name) => KNOWN.indexOf(name)));

const isSame = (known: unknown, value: unknown): boolean =>
  known instanceof Global ? value instanceof Global && value.name === known.name : known === value;

const PAGE_BITS = 14;
const PAGE_SIZE = 2 ** PAGE_BITS;

/** A Column is a list of integers outside the heap. It grows without being copied. */
class Column {
  length = 0;
  readonly #pages: Int32Array[] = [];

  get(index: number): number {
    return this.#pages[index >> PAGE_BITS][index & (PAGE_SIZE - 1)];
  }

  set(index: number, value: number): void {
    this.#pages[index >> PAGE_BITS][index & (PAGE_SIZE - 1)] = value;
  }

  push(value: number): void {
    if (this.length >> PAGE_BITS === this.#pages.length)
      this.#pages.push(new Int32Array(PAGE_SIZE));
    this.set(this.length++, value);
  }
}

const Op = {
  mark: 0x28,
  emptyTuple: 0x29,
  int4: 0x4a,
  int1: 0x4b,
  int2: 0x4d,
  none: 0x4e,
  reduce: 0x52,
  emptyList: 0x5d,
  append: 0x61,
  build: 0x62,
  get1: 0x68,
  get4: 0x6a,
  tuple: 0x74,
  setItems: 0x75,
  emptyDict: 0x7d,
  newObject: 0x81,
  tuple1: 0x85,
  long1: 0x8a,
  shortText: 0x8c,
  memoize: 0x94,
  frame: 0x95,
} as const;

/** Costs in a budget's objects. A record's includes a third of all that is later made for its shard. */
const COST = {
  record: 1.6,
  perByte: 1 / 56,
  perEntry: 0.2,
  perAxis: 0.08,
  value: 2,
  miss: 3,
  name: 0.5,
};
const MAX_ATTRIBUTES = 4;

/**
 * A RecordReader reads such an object if it is laid out as Python's pickler does from protocol 4 on, and
 * leaves any other to the pickle reader. In the pickle, a record is a negative integer, of which DCP has
 * none of its own. Its attributes go by numbers: equal values mostly share one, and a small integer is
 * its own complement.
 */
export class RecordReader implements Shortcut, Memo {
  readonly memo: Memo = this;
  /** The number of records that were read. */
  count = 0;
  readonly #cursor: Cursor;
  readonly #values: unknown[] = [...KNOWN];
  /** The number of the value of each entry of the memo. */
  readonly #entries = new Column();
  /** For each record, its class and then the numbers of its attributes. */
  readonly #records = new Column();
  /** The number of the last size or text with each hash. */
  readonly #recent: Int32Array;
  readonly #lengths: number[] = [];
  #bytes: Buffer;
  #at = 0;

  constructor(cursor: Cursor) {
    this.#cursor = cursor;
    this.#bytes = cursor.window;
    this.#recent = new Int32Array(2 ** (32 - Math.clz32(Math.min(cursor.file.size / 16, 2 ** 19))));
  }

  get size(): number {
    return this.#entries.length;
  }

  get(key: number): unknown {
    const number = key >= 0 && key < this.size ? this.#entries.get(key) : NOTHING;
    return number < 0 ? number : this.#values[number];
  }

  set(key: number, value: unknown): void {
    if (key > this.size) throw malformed(this.#cursor.file.name, 'its pickle skips a reference');
    const mayBeKnown = typeof value === 'string' || value instanceof Global;
    const known = mayBeKnown ? KNOWN.findIndex((one) => isSame(one, value)) : -1;
    if (mayBeKnown) this.#cursor.budget.spend(COST.name);
    if (key === this.size) this.#entries.push(NOTHING);
    this.#entries.set(key, known === -1 ? this.#values.push(value) - 1 : known);
  }

  read(recalled: unknown): number | undefined {
    const type = CLASSES.indexOf(recalled as Global);
    if (type === -1) return undefined;
    const cursor = this.#cursor;
    const entry = this.size;
    const row = this.#records.length;
    const first = cursor.step(0);
    this.#bytes = cursor.window;
    this.#at = first;
    const isRead = this.#record(type);
    const bytes = this.#at - first;
    const least = isRead ? COST.record : COST.miss;
    cursor.budget.spend(Math.max(least, bytes * COST.perByte, (this.size - entry) * COST.perEntry));
    if (!isRead) {
      this.#entries.length = entry;
      this.#records.length = row;
      return undefined;
    }
    this.count++;
    this.#entries.set(entry, ~row);
    cursor.step(bytes);
    return ~row;
  }

  /** An attribute of a record. Nothing for any other number. */
  attributeOf(record: number, name: string): unknown {
    const records = this.#records;
    const row = ~record;
    if (row < 0 || row >= records.length) return undefined;
    const field = ATTRIBUTES[records.get(row)]?.indexOf(name) ?? -1;
    if (field === -1 || row + 1 + field >= records.length) return undefined;
    const number = records.get(row + 1 + field);
    return number < 0 ? ~number : this.#values[number];
  }

  #record(type: number): boolean {
    const isBegun =
      this.#take(Op.emptyTuple) &&
      this.#take(Op.newObject) &&
      this.#memoize(NOTHING) &&
      this.#take(Op.emptyDict) &&
      this.#memoize(NOTHING) &&
      this.#take(Op.mark);
    if (!isBegun) return false;
    const records = this.#records;
    const names = ATTRIBUTE_NUMBERS[type];
    records.push(type);
    const first = records.length;
    for (let field = 0; field < names.length; field++) records.push(NOTHING);
    for (let i = 0; !this.#take(Op.setItems); i++) {
      const name = i < MAX_ATTRIBUTES ? this.#recall() : NOTHING;
      const value = name === NOTHING ? NOTHING : this.#value();
      if (value === NOTHING) return false;
      for (let field = 0; field < names.length; field++)
        if (names[field] === name) records.set(first + field, value);
    }
    return this.#take(Op.build);
  }

  #value(): number {
    switch (this.#peek()) {
      case Op.get1:
      case Op.get4: {
        const value = this.#recall();
        return value === SIZE ? this.#torchSize() : value;
      }
      case Op.shortText:
        return this.#text();
      case Op.emptyList:
        return this.#listOfOne();
      default: {
        if (this.#take(Op.none)) return NONE;
        const integer = this.#integer();
        if (integer === undefined) return NOTHING;
        return integer < 2 ** 31 ? ~integer : this.#values.push(integer) - 1;
      }
    }
  }

  /** Gives the next opcode, or nothing at the window's end. A frame may begin before any. */
  #peek(): number | undefined {
    if (this.#bytes[this.#at] === Op.frame) this.#at += 9;
    return this.#bytes[this.#at];
  }

  #take(opcode: number): boolean {
    if (this.#peek() !== opcode) return false;
    this.#at++;
    return true;
  }

  #memoize(value: number): boolean {
    this.#entries.push(value);
    return this.#take(Op.memoize);
  }

  /** Bytes past the window's end count as zeros here, and the next opcode then fails. */
  #unsigned(width: number): number {
    let value = 0;
    for (let i = width - 1; i >= 0; i--) value = 256 * value + (this.#bytes[this.#at + i] | 0);
    this.#at += width;
    return value;
  }

  /** Gives nothing for a negative one. */
  #integer(): number | undefined {
    if (this.#take(Op.int1)) return this.#unsigned(1);
    if (this.#take(Op.int2)) return this.#unsigned(2);
    const width = this.#take(Op.int4) ? 4 : this.#take(Op.long1) ? this.#unsigned(1) : 0;
    const isNatural = width > 0 && width <= 6 && this.#bytes[this.#at + width - 1] < 0x80;
    return isNatural ? this.#unsigned(width) : undefined;
  }

  #recall(): number {
    const width = this.#take(Op.get1) ? 1 : this.#take(Op.get4) ? 4 : 0;
    const key = this.#unsigned(width);
    return width > 0 && key < this.size ? Math.max(this.#entries.get(key), NOTHING) : NOTHING;
  }

  #slotOf(hash: number): number {
    return (Math.imul(hash ^ (hash >>> 15), 0x85ebca6b) >>> 10) & (this.#recent.length - 1);
  }

  #add(slot: number, value: string | readonly unknown[]): void {
    const { budget } = this.#cursor;
    if (typeof value === 'string') budget.spendText(value.length);
    budget.spend(COST.value + (typeof value === 'string' ? 0 : value.length / 4));
    this.#recent[slot] = this.#values.push(value) - 1;
  }

  /** Reads text if it is ASCII. */
  #text(): number {
    this.#at++;
    const length = this.#unsigned(1);
    const bytes = this.#bytes;
    const start = this.#at;
    this.#at += length;
    if (this.#at > bytes.length) return NOTHING;
    if (length > 100) this.#cursor.budget.spend((length - 100) * COST.perByte);
    let hash = 0;
    for (let i = 0; i < length; i++) hash = Math.imul(hash ^ bytes[start + i], 0x01000193);
    const slot = this.#slotOf(hash);
    const known = this.#values[this.#recent[slot]];
    let same = -1;
    if (typeof known === 'string' && known.length === length)
      for (same = 0; same < length && known.charCodeAt(same) === bytes[start + same]; ) same++;
    if (same < length) {
      for (let i = 0; i < length; i++) if (bytes[start + i] >= 0x80) return NOTHING;
      this.#add(slot, bytes.toString('latin1', start, start + length));
    }
    return this.#memoize(this.#recent[slot]) ? this.#recent[slot] : NOTHING;
  }

  /** The number of a frozen array of `items`. */
  #tupleOf(items: readonly unknown[], count: number, hash: number): number {
    const slot = this.#slotOf(hash);
    const known = this.#values[this.#recent[slot]];
    let same = -1;
    if (Array.isArray(known) && known.length === count)
      for (same = 0; same < count && known[same] === items[same]; ) same++;
    if (same < count) this.#add(slot, Object.freeze(items.slice(0, count)));
    return this.#recent[slot];
  }

  /** Reads the arguments and the call of `torch.Size`, and gives the lengths in its place. */
  #torchSize(): number {
    const lengths = this.#lengths;
    const hasMark = this.#take(Op.mark);
    let count = 0;
    let hash = 1;
    if (!this.#take(Op.emptyTuple)) {
      do {
        const length = count < limits.rank ? this.#integer() : undefined;
        if (length === undefined || (count === 3 && !hasMark)) return NOTHING;
        if (count >= 3) this.#cursor.budget.spend(COST.perAxis);
        lengths[count++] = length;
        hash = Math.imul(hash ^ (hash >>> 13) ^ length, 0x01000193);
      } while (!this.#take(hasMark ? Op.tuple : Op.tuple1 + count - 1));
      if (!this.#memoize(NOTHING)) return NOTHING;
    } else if (hasMark) return NOTHING;
    if (!this.#take(Op.tuple1) || !this.#memoize(NOTHING) || !this.#take(Op.reduce)) return NOTHING;
    const size = this.#tupleOf(lengths, count, hash);
    return this.#memoize(size) ? size : NOTHING;
  }

  /** Reads a list of one text, as the names of a shard's extensions usually are. */
  #listOfOne(): number {
    this.#at++;
    const entry = this.size;
    if (!this.#memoize(NOTHING)) return NOTHING;
    const item = this.#peek() === Op.shortText ? this.#text() : this.#recall();
    if (typeof this.#values[item] !== 'string' || !this.#take(Op.append)) return NOTHING;
    this.#entries.set(entry, this.#tupleOf([this.#values[item]], 1, item));
    return this.#entries.get(entry);
  }
}
