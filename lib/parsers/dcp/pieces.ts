// What lies in the ranges of the ranks' files: each is a whole file of `torch.save`.

import { CheckpointError } from '../../base/error.js';
import type { Shape } from '../../base/shape.js';
import { engine } from '../../engine/engine.js';
import { Catalog, partOfFile, type Stored } from '../../format/catalog.js';
import { type Files, type FoundFile, type Span, wholeOf } from '../../format/files.js';
import { malformed } from '../../format/json.js';
import { SNIFFED_BYTES, sniff } from '../../format/sniff.js';
import { type Parsed, Shared, StoredArray } from '../../format/stored-tree.js';
import { readPytorch } from '../pytorch/pytorch.js';
import { parseStorageId } from '../pytorch/tensors.js';
import { TreeBuilder } from '../pytorch/tree.js';
import { readPickleOf } from './metadata.js';
import { expand, filesFor, firstBytesOf, lastBytesOf } from './ranges.js';
import { readRankHeader, type Shard } from './safetensors.js';
import {
  checkMembers,
  crc32Of,
  DESCRIPTOR_BYTES,
  parseZipStart,
  type ZipStart,
} from './zip-start.js';

/** A Range is where a piece of the entry `name` lies. */
export interface Range extends Span {
  readonly name: string;
  readonly isCompressed: boolean;
}

/**
 * What a tensor's range holds. `fingerprint` is the same for equal elements, if the file has
 * checksums. `start` is where the file itself says that they belong.
 */
export type Content =
  | (Stored & {
      readonly isChecked?: boolean;
      readonly fingerprint?: string;
      readonly start?: Shape;
    })
  | { readonly unreadable: string };

/** What the start of a zip says. The chunks' offsets count from the start of its storage. */
interface Header {
  readonly id: number;
  readonly stored: Stored;
  readonly storageBytes: number;
  /** Whether a read of all its elements checks a CRC-32. */
  readonly isChecked: boolean;
}

/** A StorageContent is the content of an uncompressed zip. It is small, since there can be a million. */
class StorageContent {
  readonly #header: Header;
  readonly #file: FoundFile;
  readonly #offset: number;
  readonly #crc32: number;

  constructor(header: Header, file: FoundFile, offset: number, crc32: number) {
    this.#header = header;
    this.#file = file;
    this.#offset = offset;
    this.#crc32 = crc32 | 0; // A signed one needs no box.
  }

  get type(): Stored['type'] {
    return this.#header.stored.type;
  }

  get chunks(): Stored['chunks'] {
    const [file, crc32] = [this.#file, this.#crc32 >>> 0];
    return this.#header.stored.chunks.map(({ offset, length, number, first }) => ({
      file,
      offset: this.#offset + offset,
      length,
      number,
      first,
      crc32,
    }));
  }

  get isChecked(): boolean {
    return this.#header.isChecked;
  }

  get fingerprint(): string | undefined {
    return this.isChecked ? `${this.#header.id} ${this.#crc32}` : undefined;
  }
}

/** What PyTorch writes before and after a tensor's storage usually fits this. */
const END_BYTES = 1536;
const MAX_HEAD_BYTES = 64 * 1024;
/** A zstd stream gives nothing until its first block is whole. */
const FIRST_BLOCK_BYTES = 129 * 1024;
/** A value up to this size is read with its neighbours. */
const SMALL_VALUE_BYTES = 64 * 1024;

export const NO_PLAIN_TENSOR = 'its shards are no plain tensors; save them dequantized and dense';

export const endsOfTensor = (span: Range): Span[] =>
  span.isCompressed
    ? [firstBytesOf(span, FIRST_BLOCK_BYTES)]
    : [firstBytesOf(span, END_BYTES), lastBytesOf(span, END_BYTES)];

export const startOfValue = (span: Range): Span[] => [firstBytesOf(span, SMALL_VALUE_BYTES)];

const isZip = (head: Buffer): boolean => head.toString('latin1', 0, 4) === 'PK\x03\x04';

const damaged = ({ file, offset }: Span): CheckpointError =>
  malformed(file.name, `the bytes from ${offset} on are no tensor of torch.save`);

/** A PieceReader finds the elements of tensors and parses values. Equal headers are parsed once. */
export class PieceReader {
  readonly #files: Files;
  readonly #catalog: Catalog;
  readonly #headers = new Map<string, Header | string>();
  /** The shards of each file of `SerializationFormat.SAFETENSORS`, whose one header describes all of them. */
  readonly #tables = new Map<string, Map<string, Shard>>();

  constructor(files: Files, catalog: Catalog) {
    this.#files = files;
    this.#catalog = catalog;
  }

  /** Takes the bytes of `endsOfTensor`. Throws `CORRUPT` for damage that costs only this tensor. */
  async tensor(span: Range, [first, last]: readonly Buffer[]): Promise<Content> {
    const { isCompressed } = span;
    let head = isCompressed ? expand(span.file, first, END_BYTES) : first;
    if (!isZip(head)) return this.#fromSafetensors(span);
    let zip = parseZipStart(head);
    if (!zip) {
      const most = MAX_HEAD_BYTES + (isCompressed ? FIRST_BLOCK_BYTES : 0);
      [head] = await this.#files.read([firstBytesOf(span, most)]);
      if (isCompressed) head = expand(span.file, head, MAX_HEAD_BYTES);
      zip = parseZipStart(head);
    }
    if (!zip) throw damaged(span);
    if (!zip.storage) return { unreadable: NO_PLAIN_TENSOR };

    const headerBytes = zip.storage.offset;
    const key = `${isCompressed} ${head.toString('latin1', 0, headerBytes)}`;
    let header = this.#headers.get(key);
    if (header === undefined) {
      this.#catalog.budget.spendText(key.length);
      header = await this.#parseHeader(span, zip, headerBytes);
      this.#headers.set(key, header);
    }
    if (typeof header === 'string') return { unreadable: header };
    if (isCompressed)
      return { type: header.stored.type, chunks: [span], isChecked: header.isChecked };

    const rest = span.length - headerBytes - header.storageBytes;
    if (rest < DESCRIPTOR_BYTES) throw damaged(span);
    const [descriptor] =
      rest <= last.length
        ? [last.subarray(-rest)]
        : await this.#files.read([firstBytesOf(lastBytesOf(span, rest), DESCRIPTOR_BYTES)]);
    const crc32 = crc32Of(descriptor, header.storageBytes);
    if (crc32 === undefined) throw damaged(span);
    return new StorageContent(header, span.file, span.offset + headerBytes, crc32);
  }

  /** Takes the bytes of `startOfValue`. Throws `UNSUPPORTED` if the value cannot be read. */
  async value(span: Range, first: Buffer): Promise<Parsed> {
    let bytes = first.length === span.length ? first : undefined;
    let file: FoundFile = partOfFile(firstBytesOf(span, span.length));
    if (span.isCompressed) {
      bytes = await this.#expandValue(span, bytes);
      file = this.#files.addContents(span.file.name, bytes);
    }
    if (sniff((bytes ?? first).subarray(0, SNIFFED_BYTES), file.size) === 'pytorch')
      return readPytorch(filesFor(this.#files, file, bytes), file, this.#catalog);
    throw new CheckpointError(
      'UNSUPPORTED',
      `the bytes of ${span.file.name} from ${span.offset} on are damaged, or a planner wrote them without torch.save`,
    );
  }

  async #expandValue(span: Span, whole?: Buffer): Promise<Buffer> {
    const most = engine().maxTreeFileBytes;
    if (span.length <= most) {
      const stream = whole ?? (await this.#files.read([span]))[0];
      for (let room = 4 * span.length + END_BYTES; ; room *= 4) {
        const bytes = expand(span.file, stream, Math.min(room, most));
        this.#catalog.budget.spendText(bytes.length);
        if (bytes.length === most) break;
        if (bytes.length < room) return bytes;
      }
    }
    throw new CheckpointError('UNSUPPORTED', `it is a compressed value of more than ${most} bytes`);
  }

  /** In this variant, the range of each tensor of a file starts at one safetensors header. */
  async #fromSafetensors(span: Range): Promise<Content> {
    const { name, file, offset } = span;
    const key = `${offset} ${file.name}`;
    if (!this.#tables.has(key)) {
      this.#tables.set(key, new Map()); // A damaged header is read only once.
      const rest = { file, offset, length: file.size - offset };
      const [head] = await this.#files.read([firstBytesOf(rest, SNIFFED_BYTES)]);
      if (sniff(head, rest.length) !== 'safetensors') throw damaged(span);
      const { shards } = await readRankHeader(this.#files, partOfFile(rest), this.#catalog);
      this.#tables.set(key, new Map(shards.map((shard) => [shard.name, shard])));
    }
    const shard = this.#tables.get(key)?.get(name);
    if (!shard) throw damaged(span);
    return shard.array.unreadable ? { unreadable: shard.array.unreadable.reason } : shard;
  }

  /** Has PyTorch's reader describe the tensor in a catalog of its own. Gives a reason if it cannot be read. */
  async #parseHeader(range: Range, zip: ZipStart, headerBytes: number): Promise<Header | string> {
    const hasChecksums = checkMembers(range.file.name, zip);
    const bytes = zip.members.get('data.pkl')?.bytes;
    if (!bytes) throw damaged(range);
    const holder = { ...range.file, size: bytes.length };
    const files = filesFor(this.#files, holder, bytes);
    const { root, persistents } = await this.#catalog.budget.briefly((budget) =>
      readPickleOf(files, holder, budget),
    );
    const id =
      persistents.length === 1 ? parseStorageId(persistents[0].id, this.#catalog) : undefined;
    if (!id || id.key !== zip.storage?.key) return NO_PLAIN_TENSOR;

    const size = id.count * id.itemSize;
    const file = { ...range.file, size };
    const isBigEndian = String(zip.members.get('byteorder')?.bytes) === 'big';
    // Each piece has a CRC-32 of its own, which takes the place of this one.
    const storage = {
      stored: wholeOf(file),
      size,
      isBigEndian,
      crc32: hasChecksums ? 1 : undefined,
    };
    const own = new Catalog(this.#catalog.budget);
    const built = new TreeBuilder(files, file, own).build(
      root,
      new Map([[persistents[0], { ...id, storage }]]),
    );
    const array = built instanceof Shared ? built.item : built;
    if (!(array instanceof StoredArray)) return NO_PLAIN_TENSOR;
    if (array.unreadable) return array.unreadable.reason;

    let stored = own.storedIn(file)[array.index];
    const isChecked = stored.type.codec.check === 'crc32';
    if (range.isCompressed) {
      const { type, chunks } = stored;
      if (type.codec.strides || type.codec.packing || chunks[0]?.length !== size)
        return 'it is compressed, and packed or a view with gaps; save it without the ZStandard extension';
      const check = 'zipDescriptor';
      stored = {
        chunks,
        type: { ...type, codec: { ...type.codec, compression: 'zstd', check, headerBytes } },
      };
    }
    return { id: this.#headers.size, stored, storageBytes: size, isChecked };
  }
}
