// The start of the zip that `torch.save` writes for one tensor. It is read from front to back, since a
// compressed stream gives no access to the list of members at its end.

import { crc32 } from 'node:zlib';
import { malformed } from '../../format/json.js';
import { CENTRAL, LOCAL } from '../zip.js';

/** A data descriptor follows each member: this signature, the CRC-32, and two sizes. */
const DESCRIPTOR = Buffer.from('PK\x07\x08', 'latin1');
export const DESCRIPTOR_BYTES = 16;

interface Member {
  readonly bytes: Buffer;
  readonly crc32: number;
}

/** A ZipStart is the members that come before the first storage. */
export interface ZipStart {
  /** The members by their names within the archive's directory. */
  readonly members: ReadonlyMap<string, Member>;
  /** The storage's key and the place of its first byte, unless the zip has no storage. */
  readonly storage?: { readonly key: string; readonly offset: number };
}

/** The CRC-32 in a descriptor of a member of `size` bytes, or nothing if the bytes are no such thing. */
export function crc32Of(descriptor: Buffer, size: number): number | undefined {
  const isOne =
    descriptor.length >= DESCRIPTOR_BYTES &&
    descriptor.readUInt32LE(0) === DESCRIPTOR.readUInt32LE(0) &&
    descriptor.readUInt32LE(8) === size % 2 ** 32;
  return isOne ? descriptor.readUInt32LE(4) : undefined;
}

function memberAt(head: Buffer, start: number): Member | undefined {
  for (
    let end = head.indexOf(DESCRIPTOR, start);
    end >= 0;
    end = head.indexOf(DESCRIPTOR, end + 1)
  ) {
    const crc32 = crc32Of(head.subarray(end), end - start);
    if (crc32 !== undefined) return { bytes: head.subarray(start, end), crc32 };
  }
  return undefined;
}

/** Gives nothing if `head` ends too early, or is no such zip. */
export function parseZipStart(head: Buffer): ZipStart | undefined {
  const members = new Map<string, Member>();
  for (let at = 0; at + LOCAL.size <= head.length; ) {
    if (head.readUInt32LE(at) === CENTRAL.signature) return { members };
    const nameEnd = at + LOCAL.size + head.readUInt16LE(at + 26);
    const offset = nameEnd + head.readUInt16LE(at + 28);
    const isStored = head.readUInt32LE(at) === LOCAL.signature && head.readUInt16LE(at + 8) === 0;
    if (!isStored || offset > head.length) return undefined;
    const path = head.toString('latin1', at + LOCAL.size, nameEnd);
    const name = path.slice(path.indexOf('/') + 1);
    if (name.startsWith('data/')) return { members, storage: { key: name.slice(5), offset } };
    const member = memberAt(head, offset);
    if (!member) return undefined;
    members.set(name, member);
    at = offset + member.bytes.length + DESCRIPTOR_BYTES;
  }
  return undefined;
}

/** Throws if a member does not match its CRC-32. Gives false if PyTorch was told to leave those out. */
export function checkMembers(file: string, { members }: ZipStart): boolean {
  if ([...members.values()].every((member) => member.crc32 === 0)) return false;
  for (const member of members.values())
    if (crc32(member.bytes) !== member.crc32)
      throw malformed(file, "a tensor's header does not match its checksum");
  return true;
}
