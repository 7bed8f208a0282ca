import { CheckpointError } from '../../base/error.js';
import type { Catalog } from '../../format/catalog.js';
import type { Files, FoundFile } from '../../format/files.js';
import { isTorchTar, readHead } from '../../format/sniff.js';
import type { Parsed } from '../../format/stored-tree.js';
import { readSequence } from '../sequence.js';
import { findTorchPickle, readZip } from '../zip.js';
import { findUnzipped, readArchive } from './archive.js';
import { readTar } from './tar.js';

async function readLayout(files: Files, file: FoundFile, catalog: Catalog): Promise<Parsed> {
  const head = (await readHead(files, file)).toString('latin1');
  if (isTorchTar(head)) return readTar(files, file, catalog);
  if (!head.startsWith('PK')) {
    const unzipped = await findUnzipped(files, file);
    return unzipped
      ? readArchive(files, file, catalog, unzipped, file.name)
      : readSequence(files, file, catalog);
  }
  const members = await readZip(files, file);
  const main = findTorchPickle(members);
  if (main) return readArchive(files, file, catalog, members, main.name);
  throw new CheckpointError(
    'UNSUPPORTED',
    `${file.name} is a zip archive with PyTorch's files deep inside it; unpack it first`,
  );
}

/** Reads a pickle, or any layout of `torch.save`. */
export async function readPytorch(
  files: Files,
  file: FoundFile,
  catalog: Catalog,
): Promise<Parsed> {
  const parsed = await readLayout(files, file, catalog);
  // Last, since parts of the file were counted under its name.
  catalog.countFile(file);
  return parsed;
}
