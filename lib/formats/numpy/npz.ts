import { constants, inflateRawSync } from 'node:zlib';
import { CheckpointError } from '../../base/error.js';
import { byteSize } from '../../base/shape.js';
import { describe } from '../../base/text.js';
import type { Catalog } from '../catalog.js';
import { type Files, type FoundFile, inBatches } from '../files.js';
import { malformed } from '../json.js';
import { readerOf } from '../readers.js';
import { sniff } from '../sniff.js';
import { type Parsed, StoredArray } from '../stored-tree.js';
import { findTorchPickle, MAX_EXPANSION, readZip, type ZipMember } from '../zip.js';
import { MAX_NPY_HEADER_BYTES, NpyArrays } from './npy.js';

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
  const all = await readZip(files, file);
  // PyTorch's pickle comes first, unless the archive was packed again.
  if (findTorchPickle(all)) return (await readerOf('pytorch'))(files, file, catalog);
  for (const members of inBatches(all)) {
    const starts = await files.read(
      members.map(({ stored }) => ({
        ...stored,
        length: Math.min(stored.length, MAX_NPY_HEADER_BYTES),
      })),
    );
    for (const [i, member] of members.entries()) {
      const { name, isDeflated, crc32, size, stored } = member;
      const head = expandStart(member, starts[i]);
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
