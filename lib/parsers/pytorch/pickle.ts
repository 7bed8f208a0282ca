import { isUtf8 } from 'node:buffer';
import { CheckpointError } from '../../base/error.js';
import type { Span } from '../../format/files.js';
import { malformed } from '../../format/json.js';
import { toSafeNumber } from '../../format/stored-tree.js';
import type { Cursor } from '../cursor.js';

// A pickle is a program that builds objects. This reader only records what it asks for: a call
// becomes a `Call`, and a name a `Global`. Nothing is looked up, and nothing is run.

/** A class or a function, as `module.name`. */
export class Global {
  constructor(readonly name: string) {}
}

/**
 * Stays in the file, and a short one has a `copy` too. `text` is set for the `str` of Python 2, which
 * serves as text and as bytes, if it is UTF-8.
 */
export class Bytes {
  constructor(
    readonly span: Span,
    readonly copy?: Buffer,
    readonly text?: string,
  ) {}
}

/** Refers to something outside the pickle, as PyTorch does to a storage. */
export class Persistent {
  constructor(readonly id: unknown) {}
}

/** Most calls have no arguments, no items or no entries, and share this in their place. */
const NONE: readonly unknown[] = Object.freeze([]);

/** An object that is made by calling something, and is then filled. A plain dict is one too. */
export class Call {
  state: unknown = null;
  /** What was appended to it. */
  items = NONE;
  /** What was assigned to it: a key, its value, and so on. */
  entries = NONE;

  constructor(
    readonly callee: unknown,
    readonly args = NONE,
    readonly keywords?: unknown,
  ) {}
}

const DICT = new Global('builtins.dict');

/** Tuples are frozen, and lists and sets are not. */
const tuple = (items: unknown[]): readonly unknown[] => Object.freeze(items);

/** An opcode and the longest argument of a fixed size; or a short string. */
const LONGEST_HEAD = 2 + 255;
/** Costs in a budget's objects. A tensor takes about 30 opcodes. */
const COST = {
  opcode: 0.4,
  float: 1,
  sparseMemo: 6,
  object: 1.5,
  call: 6,
  bytes: 8,
  line: 6,
  growth: 0,
};
/** The costs of a pickle of which no tree is built, so that only the reader's own objects count. */
export const RECORD_COST = { ...COST, opcode: 0.3, call: 2, growth: 2 };
const MAX_DIGITS = 4300;

const ESCAPES: Readonly<Record<string, string>> = { n: '\n', r: '\r', t: '\t' };

export interface Pickle {
  readonly root: unknown;
  /** Every call and persistent id in the pickle, whether or not `root` leads to them. */
  readonly calls: readonly Call[];
  readonly persistents: readonly Persistent[];
}

/** A Memo holds the objects that a pickle may refer to again, by number. */
export interface Memo {
  readonly size: number;
  get(key: number): unknown;
  set(key: number, value: unknown): void;
}

class ArrayMemo implements Memo {
  size = 0;
  readonly #values: unknown[] = [];

  get(key: number): unknown {
    return this.#values[key];
  }

  set(key: number, value: unknown): void {
    if (this.#values[key] === undefined) this.size++;
    this.#values[key] = value;
  }
}

/** A Shortcut reads the instances of some classes by itself, and keeps the memo. */
export interface Shortcut {
  readonly memo: Memo;
  /** Takes what was just recalled. If that is such a class, it may read on and give the instance. */
  read(recalled: unknown): unknown;
}

/** Reads one pickle of protocol 0 to 5, as Python's `pickletools` describes them. */
export const readPickle = (cursor: Cursor, cost = COST, shortcut?: Shortcut): Promise<Pickle> =>
  new Machine(cursor, cost, shortcut).run();

class Machine {
  readonly #cursor: Cursor;
  readonly #cost: typeof COST;
  readonly #stack: unknown[] = [];
  readonly #marks: number[] = [];
  readonly #memo: Memo;
  readonly #shortcut?: Shortcut;
  readonly #calls: Call[] = [];
  readonly #persistents: Persistent[] = [];

  constructor(cursor: Cursor, cost: typeof COST, shortcut?: Shortcut) {
    this.#cursor = cursor;
    this.#cost = cost;
    this.#memo = shortcut?.memo ?? new ArrayMemo();
    this.#shortcut = shortcut;
  }

  async run(): Promise<Pickle> {
    const [cursor, cost] = [this.#cursor, this.#cost];
    for (;;) {
      cursor.budget.spend(cost.opcode);
      if (!cursor.holds(LONGEST_HEAD)) await cursor.load(LONGEST_HEAD);
      const opcode = String.fromCharCode(this.#unsigned(1));
      if (opcode === '.')
        return { root: this.#pop(), calls: this.#calls, persistents: this.#persistents };
      if (this.#rearrange(opcode)) continue;
      const made = this.#make(opcode);
      const value = made instanceof Promise ? await made : made;
      const isNew = typeof value === 'object' && value !== null && !'ghjp2'.includes(opcode);
      if (isNew) cursor.budget.spend(value instanceof Call ? cost.call : cost.object);
      this.#stack.push(value);
    }
  }

  /** The opcodes that make no new value. Gives false for the others. */
  #rearrange(opcode: string): boolean {
    switch (opcode) {
      case '\x80': // PROTO
        if (this.#unsigned(1) > 5) throw this.#malformed('a protocol later than 5');
        break;
      case '\x95': // FRAME
        this.#cursor.step(8);
        break;
      case '(': // MARK
        this.#marks.push(this.#stack.length);
        break;
      case '0': // POP
        if (this.#marks.at(-1) === this.#stack.length) this.#marks.pop();
        else this.#pop();
        break;
      case '1': // POP_MARK
        this.#popToMark();
        break;
      case 'q': // BINPUT
      case 'r': // LONG_BINPUT
        this.#remember(this.#unsigned(opcode === 'q' ? 1 : 4));
        break;
      case '\x94': // MEMOIZE
        this.#remember(this.#memo.size);
        break;
      case 'a': // APPEND
        this.#append(this.#popSome(1));
        break;
      case 'e': // APPENDS
      case '\x90': // ADDITEMS
        this.#append(this.#popToMark());
        break;
      case 's': // SETITEM
        this.#assign(this.#popSome(2));
        break;
      case 'u': // SETITEMS
        this.#assign(this.#popToMark());
        break;
      case 'b': {
        // BUILD
        const state = this.#pop();
        this.#topCall().state = state;
        break;
      }
      case '\x98': // READONLY_BUFFER
        break;
      default:
        return false;
    }
    return true;
  }

  /** The value that an opcode pushes, or a promise of it. */
  #make(opcode: string): unknown {
    const cursor = this.#cursor;
    switch (opcode) {
      case 'N': // NONE
        return null;
      case '\x88': // NEWTRUE
      case '\x89': // NEWFALSE
        return opcode === '\x88';
      case 'K': // BININT1
        return this.#unsigned(1);
      case 'M': // BININT2
        return this.#unsigned(2);
      case 'J': // BININT
        return this.#unsigned(4) | 0;
      case '\x8a': // LONG1
        return this.#integer(this.#unsigned(1));
      case '\x8b': // LONG4
        return this.#longInteger(this.#unsigned(4));
      case 'G': // BINFLOAT
        cursor.budget.spend(COST.float);
        return cursor.window.readDoubleBE(cursor.step(8));
      case '\x8c': // SHORT_BINUNICODE
        return cursor.text(this.#unsigned(1), true);
      case 'X': // BINUNICODE
        return cursor.text(this.#unsigned(4), true);
      case '\x8d': // BINUNICODE8
        return cursor.text(this.#unsigned(8), true);
      case 'C': // SHORT_BINBYTES
        return this.#shortBytes(this.#unsigned(1));
      case 'B': // BINBYTES
        return new Bytes(cursor.skip(this.#unsigned(4)));
      case '\x8e': // BINBYTES8
      case '\x96': // BYTEARRAY8
        return new Bytes(cursor.skip(this.#unsigned(8)));
      case 'U': // SHORT_BINSTRING
        return this.#shortBytes(this.#unsigned(1), true);
      case 'T': // BINSTRING
        return this.#oldString(this.#unsigned(4));
      case ']': // EMPTY_LIST
      case '\x8f': // EMPTY_SET
        return [];
      case 'l': // LIST
        return this.#popToMark();
      case ')': // EMPTY_TUPLE
        return tuple([]);
      case '\x85': // TUPLE1
      case '\x86': // TUPLE2
      case '\x87': // TUPLE3
        return tuple(this.#popSome(opcode.charCodeAt(0) - 0x84));
      case 't': // TUPLE
      case '\x91': // FROZENSET
        return tuple(this.#popToMark());
      case '}': // EMPTY_DICT
        return new Call(DICT);
      case 'd': // DICT
        return this.#assign(this.#popToMark(), new Call(DICT));
      case '2': // DUP
        return this.#top();
      case 'h': // BINGET
        return this.#recall(this.#unsigned(1));
      case 'j': // LONG_BINGET
        return this.#recall(this.#unsigned(4));
      case '\x93': // STACK_GLOBAL
        return this.#global(this.#popSome(2));
      case '\x82': // EXT1
      case '\x83': // EXT2
      case '\x84': // EXT4
        return new Global(
          `copyreg.extension_${this.#unsigned(2 ** (opcode.charCodeAt(0) - 0x82))}`,
        );
      case 'R': // REDUCE
      case '\x81': // NEWOBJ
        return this.#call(this.#popSome(2));
      case '\x92': // NEWOBJ_EX
        return this.#call(this.#popSome(3));
      case 'o': {
        // OBJ
        const [callee, ...args] = this.#popToMark();
        return this.#call([callee, args]);
      }
      case 'Q': // BINPERSID
        return this.#persistent(this.#pop());
      case '\x97': // NEXT_BUFFER
        throw this.#malformed('a buffer that was kept apart from the pickle');
      default:
        if (!'ILFSVPgpci'.includes(opcode)) throw this.#malformed('no opcode');
        return this.#line().then((line) => this.#makeFromLine(opcode, line));
    }
  }

  /** The opcodes of protocol 0, whose arguments are lines of text. */
  async #makeFromLine(opcode: string, line: string): Promise<unknown> {
    const fromHex = (hex: string): string =>
      String.fromCodePoint(Math.min(Number(`0x${hex}`), 0x10ffff));
    const { budget } = this.#cursor;
    for (let at = line.indexOf('\\'); at !== -1; at = line.indexOf('\\', at + 1)) budget.spend(2);
    if (opcode === 'I' || opcode === 'L') budget.spend(line.length / 4);
    switch (opcode) {
      case 'I': // INT
      case 'L': // LONG
        if (line === '00' || line === '01') return line === '01';
        if (!/^-?\d+L?$/.test(line) || line.length > MAX_DIGITS)
          throw this.#malformed('no integer');
        return toSafeNumber(BigInt(line.replace('L', '')));
      case 'F': // FLOAT
        return Number(line.replace('inf', 'Infinity'));
      case 'S': // STRING
        return line
          .slice(1, -1)
          .replace(/\\(?:x([\da-f]{2})|(.))/gi, (_, hex, one) =>
            hex ? fromHex(hex) : (ESCAPES[one] ?? one),
          );
      case 'V': // UNICODE
        return line.replace(/\\(u[\da-fA-F]{4}|U[\da-fA-F]{8})/g, (_, hex) =>
          fromHex(hex.slice(1)),
        );
      case 'P': // PERSID
        return this.#persistent(line);
      case 'g': // GET
        return this.#recall(Number(line));
      case 'p': // PUT
        this.#remember(Number(line));
        return this.#pop();
      case 'c': // GLOBAL
        return this.#global([line, await this.#line()]);
      default: // INST
        return this.#call([this.#global([line, await this.#line()]), this.#popToMark()]);
    }
  }

  async #line(): Promise<string> {
    const cursor = this.#cursor;
    cursor.budget.spend(COST.line);
    for (let most = 256; ; most *= 4) {
      if (!cursor.holds(most)) await cursor.load(most);
      const at = cursor.step(0);
      const length = cursor.window.subarray(at, at + most).indexOf('\n');
      cursor.expectText(length === -1 ? most : length);
      if (length !== -1) return cursor.take(length + 1).toString('latin1', 0, length);
    }
  }

  #unsigned(width: number): number {
    const at = this.#cursor.step(width);
    const { window } = this.#cursor;
    if (width === 1) return window[at];
    return width === 8 ? Number(window.readBigUInt64LE(at)) : window.readUIntLE(at, width);
  }

  #integer(length: number): number | bigint {
    this.#cursor.budget.spend(COST.bytes + length / 4);
    const hex = Buffer.from(this.#cursor.take(length)).reverse().toString('hex');
    return toSafeNumber(BigInt.asIntN(8 * length, BigInt(`0x0${hex}`)));
  }

  async #longInteger(length: number): Promise<number | bigint> {
    if (length > MAX_DIGITS) throw this.#malformed(`an integer of more than ${MAX_DIGITS} bytes`);
    if (!this.#cursor.holds(length)) await this.#cursor.load(length);
    return this.#integer(length);
  }

  #shortBytes(length: number, isText = false): Bytes {
    const cursor = this.#cursor;
    cursor.expectText(length);
    cursor.budget.spend(COST.bytes);
    const span = { file: cursor.file, offset: cursor.position, length };
    const copy = Buffer.from(cursor.take(length));
    return new Bytes(span, copy, isText && isUtf8(copy) ? copy.toString() : undefined);
  }

  /** A long one is most likely an array's data, and is left in the file. */
  async #oldString(length: number): Promise<Bytes> {
    const cursor = this.#cursor;
    if (length > 64 * 1024) return new Bytes(cursor.skip(length));
    if (!cursor.holds(length)) await cursor.load(length);
    const { span, text } = this.#shortBytes(length, true);
    return new Bytes(span, undefined, text);
  }

  #global(parts: readonly unknown[]): Global {
    if (parts.some((part) => typeof part !== 'string' || part.length > 1024))
      throw this.#malformed('a class with no valid name');
    this.#cursor.budget.spend(COST.call + (parts as string[]).join().length / 16);
    // Up to protocol 2, Python writes the names that these modules had in Python 2.
    const name = parts
      .join('.')
      .replace(/^__builtin__\./, 'builtins.')
      .replace(/^copy_reg\./, 'copyreg.');
    // Its arrays lie between the opcodes, where only its own code finds them.
    if (/joblib\.numpy_pickle\.NumpyArrayWrapper$/.test(name))
      throw new CheckpointError(
        'UNSUPPORTED',
        `${this.#cursor.file.name} was written by joblib, whose files are not read; save the arrays with numpy.savez`,
      );
    return new Global(name);
  }

  #call([callee, args, keywords]: readonly unknown[]): Call {
    if (!Array.isArray(args)) throw this.#malformed('a call whose arguments are no tuple');
    const call = new Call(callee, args.length > 0 ? args : NONE, keywords);
    this.#calls.push(call);
    return call;
  }

  #persistent(id: unknown): Persistent {
    const persistent = new Persistent(id);
    this.#persistents.push(persistent);
    return persistent;
  }

  #remember(key: number): void {
    if (key >>> 0 !== key) throw this.#malformed('a reference that is no index');
    // Writers count up, those of Python 2 from 1. Any other order makes the array a hash table.
    if (key > this.#memo.size + 1) this.#cursor.budget.spend(COST.sparseMemo);
    this.#memo.set(key, this.#top());
  }

  #recall(key: number): unknown {
    const value = this.#memo.get(key);
    if (value === undefined) throw this.#malformed('a reference to nothing');
    return this.#shortcut?.read(value) ?? value;
  }

  #append(items: readonly unknown[]): void {
    const top = this.#top();
    if (Array.isArray(top) && !Object.isFrozen(top)) this.#extend(top, items);
    else this.#topCall().items = this.#extend(this.#topCall().items, items);
  }

  #assign(entries: readonly unknown[], target = this.#topCall()): Call {
    if (entries.length % 2 !== 0) throw this.#malformed('a key with no value');
    for (let i = 0; i < entries.length; i += 2) {
      const key = entries[i];
      if (typeof key === 'string') this.#cursor.budget.spendKey(key);
    }
    target.entries = this.#extend(target.entries, entries);
    return target;
  }

  /** A call's first items or entries are kept as they are, since an array that grows has room to spare. */
  #extend(list: readonly unknown[], more: readonly unknown[]): readonly unknown[] {
    if (list === NONE) return more;
    this.#cursor.budget.spend(this.#cost.growth);
    for (const item of more) (list as unknown[]).push(item);
    return list;
  }

  #topCall(): Call {
    const top = this.#top();
    if (top instanceof Call) return top;
    throw this.#malformed('a change to something that cannot change');
  }

  #top(): unknown {
    this.#checkStack(1);
    return this.#stack[this.#stack.length - 1];
  }

  #pop(): unknown {
    this.#checkStack(1);
    return this.#stack.pop();
  }

  #popSome(count: number): unknown[] {
    this.#checkStack(count);
    return this.#stack.splice(-count);
  }

  #popToMark(): unknown[] {
    const mark = this.#marks.pop();
    if (mark === undefined) throw this.#malformed('the end of a list that has no start');
    return this.#stack.splice(mark);
  }

  #checkStack(count: number): void {
    if (this.#stack.length - count < (this.#marks.at(-1) ?? 0))
      throw this.#malformed('an opcode that lacks its operands');
  }

  #malformed(what: string): CheckpointError {
    return malformed(
      this.#cursor.file.name,
      `its pickle has ${what} before byte ${this.#cursor.position}`,
    );
  }
}
