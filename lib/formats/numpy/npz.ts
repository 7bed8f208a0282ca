import { constants, inflateRawSync } from 'node:zlib';
import { CheckpointError } from '../../base/error.js';
import { byteSize } from '../../base/shape.js';
import { describe } from '../../base/text.js';
import type { Catalog } from '../catalog.js';
import type { Files, FoundFile } from '../files.js';
import { malformed } from '../json.js';
import { sniff, unreadable } from '../sniff.js';
import { type Parsed, StoredArray } from '../stored-tree.js';
import { MAX_NPY_HEADER_BYTES, NpyArrays } from './npy.js';
import { readZip, type ZipMember } from './zip.js';

/** Deflate cannot expand its input more than this. */
const MAX_EXPANSION = 1032;

/** Enough of a member to hold its .npy header. */
function expandStart({ name, isDeflated, stored }: ZipMember, start: Buffer): Buffer {
  if (!isDeflated) return start;
  try {
    // Nearly every header is in the first few bytes, and the rest may expand to megabytes.
    const [short, long] = [start.subarray(0, 512), start].map(
      (part) => () => inflateRawSync(part, { finishFlush: constants.Z_SYNC_FLUSH }),
    );
    const head = short();
    return head.length >= 12 && head.length >= 12 + head.readUInt16LE(8) ? head : long();
  } catch {
    throw malformed(stored.file.name, `${describe(name)} has a bad deflate stream`);
  }
}

/** A zip of .npy files, as numpy.savez and savez_compressed write it. */
export async function readNpz(files: Files, file: FoundFile, catalog: Catalog): Promise<Parsed> {
  const tree = new Map<string, unknown>();
  const arrays = new NpyArrays(catalog);
  for await (const batch of readZip(files, file)) {
    // Archivers add entries for directories, and the one of macOS notes of its own.
    const members = batch.filter(({ name }) => !/\/$|^__MACOSX\/|(^|\/)\.DS_Store$/.test(name));
    const starts = await files.read(
      members.map(({ stored }) => ({
        ...stored,
        length: Math.min(stored.length, MAX_NPY_HEADER_BYTES),
      })),
    );
    for (const [i, member] of members.entries()) {
      const { name, isDeflated, crc32, size, stored } = member;
      const head = expandStart(member, starts[i]);
      if (name.endsWith('data.pkl')) throw unreadable(file, 'pickle');
      const key = name.replace(/\.npy$/, '');
      const isNpy = sniff(head, size) === 'npy';
      if (!isNpy && key === name) {
        throw new CheckpointError(
          'UNSUPPORTED',
          `${file.name} is a zip archive with ${describe(name)} in it, which is no NumPy array; unpack it first`,
        );
      }
      const header = isNpy ? arrays.parse(name, head) : undefined;
      if (header === undefined)
        throw malformed(file.name, `the header of ${describe(name)} is damaged`);
      if (tree.has(key)) throw malformed(file.name, `it holds ${describe(key)} twice`);
      if (header instanceof StoredArray) {
        tree.set(key, header);
        continue;
      }
      const storage = {
        compression: isDeflated ? 'deflate' : 'none',
        check: 'crc32',
        headerBytes: header.length,
      } as const;
      const array = arrays.add(name, header, storage);
      if (
        size !== header.length + byteSize(array) ||
        size > stored.length * (isDeflated ? MAX_EXPANSION : 1)
      )
        throw malformed(file.name, `the size of ${describe(name)} does not fit its header`);
      catalog.addChunk(array, stored, { crc32 });
      tree.set(key, array);
    }
  }
  catalog.countFile(file);
  return { format: 'npz', tree, dataArrays: arrays.dataArrays, hasChecksums: true };
}
