import { isUtf8 } from 'node:buffer';
import { crc32, inflateRawSync } from 'node:zlib';
import { CheckpointError } from '../base/error.js';
import { describe } from '../base/text.js';
import { engine } from '../engine/engine.js';
import type { Layout } from '../format/array-type.js';
import type { Budget } from '../format/budget.js';
import type { Catalog } from '../format/catalog.js';
import {
  cutShort,
  type Files,
  type FoundFile,
  inBatches,
  isInItsFile,
  type Span,
  wholeOf,
} from '../format/files.js';
import { malformed } from '../format/json.js';
import { Cursor } from './cursor.js';

export interface ZipMember {
  readonly name: string;
  readonly isDeflated: boolean;
  readonly crc32: number;
  /** The size when expanded. */
  readonly size: number;
  readonly stored: Span;
}

/** A Member may lack its checksum. */
export type Member = Omit<ZipMember, 'crc32'> & { readonly crc32: number | undefined };

/** Deflate cannot expand its input more than this. */
const MAX_EXPANSION = 1032;

// The records of PKWARE's APPNOTE: each one's signature, and its size without names and extras.
export const LOCAL = { signature: 0x04034b50, size: 30 };
export const CENTRAL = { signature: 0x02014b50, size: 46 };
const END = { signature: 0x06054b50, size: 22 };
const LOCATOR_64 = { signature: 0x07064b50, size: 20 };
const END_64 = { signature: 0x06064b50, size: 56 };
/** A member may be followed by its checksum and its sizes. */
const MAX_DESCRIPTOR_BYTES = 24;
const MAX_NAME_BYTES = 4096;

function isAt(bytes: Buffer, at: number, { signature, size }: typeof LOCAL): boolean {
  return at >= 0 && at + size <= bytes.length && bytes.readUInt32LE(at) === signature;
}

const read64 = (bytes: Buffer, at: number): number => Number(bytes.readBigUInt64LE(at));

/** The list of members. `count` has only the low 16 bits of their number, or is 0xffff for many. */
type Directory = Span & { readonly count: number };

/** The error for bytes that belong to no member, and end before `end`. */
async function unclaimed(
  files: Files,
  file: FoundFile,
  start: number,
  end: number,
): Promise<CheckpointError> {
  const length = Math.min(END.size, end - start);
  const [last] = await files.read([{ file, offset: end - length, length }]);
  if (!isAt(last, 0, END))
    return malformed(file.name, `its bytes ${start} to ${end} belong to no member`);
  return new CheckpointError(
    'UNSUPPORTED',
    `${file.name} holds several zip archives, as when one save is appended to another; split it at byte ${end}, where the last begins`,
  );
}

async function findDirectory(files: Files, file: FoundFile): Promise<Directory> {
  const length = Math.min(file.size, END_64.size + LOCATOR_64.size + END.size + 0xffff);
  const [tail] = await files.read([{ file, offset: file.size - length, length }]);
  for (let end = length - END.size; end >= 0; end--) {
    if (!isAt(tail, end, END)) continue;
    const end64 = end - LOCATOR_64.size - END_64.size;
    const is64 = isAt(tail, end64, END_64) && isAt(tail, end - LOCATOR_64.size, LOCATOR_64);
    const directory = is64
      ? { file, offset: read64(tail, end64 + 48), length: read64(tail, end64 + 40) }
      : { file, offset: tail.readUInt32LE(end + 16), length: tail.readUInt32LE(end + 12) };
    // The record ends the file, but for its comment. If padding follows, it must adjoin its directory.
    const isLast = end + END.size + tail.readUInt16LE(end + 20) === length;
    const start = file.size - length + (is64 ? end64 : end);
    const shift = start - directory.offset - directory.length;
    if (!isLast && (directory.length === 0 || shift !== 0)) continue;
    // An archive that was appended to other bytes counts its offsets from its own start.
    if (shift > 0) throw await unclaimed(files, file, 0, shift);
    const rest = tail.subarray(end + END.size + tail.readUInt16LE(end + 20));
    if (/[^\0\s]/.test(rest.toString('latin1'))) {
      throw new CheckpointError(
        'UNSUPPORTED',
        `${file.name} has ${rest.length} other bytes after its zip archive, as when one save is appended to another; split it at byte ${file.size - rest.length}`,
      );
    }
    return { ...directory, count: tail.readUInt16LE(end + 10) };
  }
  throw cutShort(file);
}

/** The expanded size, the stored size and the offset. Those that need 64 bits are in an extra field. */
function sizesOf(record: Buffer, extras: Buffer): number[] {
  let at = 0;
  while (at + 4 <= extras.length && extras.readUInt16LE(at) !== 1)
    at += 4 + extras.readUInt16LE(at + 2);
  at += 4;
  return [24, 20, 42].map((field) => {
    const value = record.readUInt32LE(field);
    if (value !== 0xffffffff || at + 8 > extras.length) return value;
    at += 8;
    return read64(extras, at - 8);
  });
}

/** Parses the central directory. Each member's span still starts at its local header. */
function* parseDirectory(file: FoundFile, directory: Buffer): Generator<ZipMember> {
  for (let at = 0; at < directory.length; ) {
    if (!isAt(directory, at, CENTRAL)) throw malformed(file.name, 'its list of members is damaged');
    const record = directory.subarray(at);
    const extrasAt = CENTRAL.size + record.readUInt16LE(28);
    const commentAt = extrasAt + record.readUInt16LE(30);
    at += commentAt + record.readUInt16LE(32);
    if (at > directory.length) throw malformed(file.name, 'its list of members is damaged');
    const nameBytes = record.subarray(CENTRAL.size, extrasAt);
    if (nameBytes.length > MAX_NAME_BYTES)
      throw new CheckpointError(
        'LIMIT',
        `${file.name} has a name of more than ${MAX_NAME_BYTES} bytes`,
      );
    const name = nameBytes.toString(isUtf8(nameBytes) ? 'utf8' : 'latin1');
    const method = record.readUInt16LE(10);
    if ((record.readUInt16LE(8) & 1) !== 0 || (method !== 0 && method !== 8)) {
      throw new CheckpointError(
        'UNSUPPORTED',
        `${file.name}: ${describe(name)} is encrypted, or compressed with another method than deflate; unpack it first`,
      );
    }
    const [size, length, offset] = sizesOf(record, record.subarray(extrasAt, commentAt));
    yield {
      name,
      isDeflated: method === 8,
      crc32: record.readUInt32LE(16),
      size,
      stored: { file, offset, length },
    };
  }
}

/** The members of a zip file, with the place of their bytes. Throws if they are not all that it holds. */
export async function readZip(files: Files, file: FoundFile): Promise<ZipMember[]> {
  const directory = await findDirectory(files, file);
  if (!isInItsFile(directory)) throw malformed(file.name, 'its list of members lies outside it');
  if (directory.length > engine().maxTreeFileBytes)
    throw new CheckpointError(
      'LIMIT',
      `${file.name} lists its members in more than ${engine().maxTreeFileBytes} bytes`,
    );
  // Members that overlap could make a small file stand for any amount of work.
  let room = directory.offset;
  const all: ZipMember[] = [];
  const extents: [start: number, end: number][] = [];
  const names = new Set<string>();
  for (const members of inBatches(parseDirectory(file, (await files.read([directory]))[0]))) {
    for (const { stored } of members) {
      room -= LOCAL.size + stored.length;
      if (room < 0 || stored.offset + LOCAL.size > directory.offset)
        throw malformed(file.name, 'its members overlap, or lie outside it');
    }
    const headers = await files.read(
      members.map(({ stored }) => ({ ...stored, length: LOCAL.size })),
    );
    members.forEach((member, i) => {
      const header = headers[i];
      const offset =
        member.stored.offset + LOCAL.size + header.readUInt16LE(26) + header.readUInt16LE(28);
      if (!isAt(header, 0, LOCAL) || offset + member.stored.length > directory.offset)
        throw malformed(file.name, `the header of ${describe(member.name)} is damaged`);
      if (names.size === names.add(member.name).size && !member.name.endsWith('/'))
        throw malformed(file.name, `it holds ${describe(member.name)} twice`);
      extents.push([member.stored.offset, offset + member.stored.length]);
      all.push({ ...member, stored: { file, offset, length: member.stored.length } });
    });
  }
  // A damaged length in one record hides the records after it.
  if (directory.count !== 0xffff && directory.count !== all.length % 0x10000)
    throw malformed(file.name, 'its list of members is damaged');
  let end = 0;
  extents.sort(([a], [b]) => a - b).push([directory.offset, file.size]);
  for (const [start, next] of extents) {
    if (start < end) throw malformed(file.name, 'its members overlap, or lie outside it');
    if (start - end > MAX_DESCRIPTOR_BYTES) throw await unclaimed(files, file, end, start);
    end = next;
  }
  // Archivers add entries for directories, and the one of macOS notes of its own.
  return all.filter(({ name, size }) =>
    name.endsWith('/') ? size > 0 : !/^__MACOSX\/|(^|\/)\.DS_Store$/.test(name),
  );
}

/** Throws unless a member's stored bytes can expand to its size. */
export function checkSizes({ name, size, stored, isDeflated }: Member): void {
  if (isDeflated ? size > stored.length * MAX_EXPANSION : size !== stored.length)
    throw malformed(stored.file.name, `the sizes of ${describe(name)} do not agree`);
}

/** How the engine decodes and checks a member. */
export const storageOf = (
  member: Partial<Pick<Member, 'isDeflated' | 'crc32'>>,
): Partial<Layout> => ({
  compression: member.isDeflated ? 'deflate' : 'none',
  check: member.crc32 === undefined ? 'none' : 'crc32',
});

/** A member that is parsed, and so is read whole and checked now. */
export async function readMember(files: Files, member: Member): Promise<Buffer> {
  const { name, size, stored, isDeflated } = member;
  const most = engine().maxTreeFileBytes;
  if (Math.max(size, stored.length) > most) {
    throw new CheckpointError(
      'LIMIT',
      `${stored.file.name}: ${describe(name)} has ${size} bytes; the limit is ${most}. Save large NumPy arrays as tensors`,
    );
  }
  let [bytes] = await files.read([stored]);
  try {
    if (isDeflated) bytes = inflateRawSync(bytes, { maxOutputLength: Math.max(size, 1) });
  } catch {
    throw malformed(stored.file.name, `${describe(name)} has a bad deflate stream`);
  }
  if (member.crc32 !== undefined && crc32(bytes) !== member.crc32)
    throw malformed(stored.file.name, `${describe(name)} does not match its checksum`);
  return bytes;
}

/** A cursor that ends where `span` does. */
export const cursorOver = (
  files: Pick<Files, 'read'>,
  { file, offset, length }: Span,
  budget: Budget,
): Cursor => new Cursor(files, { ...file, size: offset + length }, budget, offset);

/** A cursor over a member that has been read and checked. The engine can read the spans that it gives. */
export async function openMember(files: Files, catalog: Catalog, member: Member): Promise<Cursor> {
  const { isDeflated, stored, size } = member;
  checkSizes(member);
  if (isDeflated) catalog.budget.spendText(size);
  const bytes = await readMember(files, member);
  const span = isDeflated ? wholeOf(files.addContents(stored.file.name, bytes)) : stored;
  const read = async ([{ offset }]: readonly Span[]): Promise<Buffer[]> => [
    bytes.subarray(offset - span.offset),
  ];
  return cursorOver({ read }, span, catalog.budget);
}

/** The pickle that makes a zip one of PyTorch's. */
export const findTorchPickle = (members: readonly ZipMember[]): ZipMember | undefined =>
  members.find(({ name }) => /^([^/]*\/)?data\.pkl$/.test(name));
