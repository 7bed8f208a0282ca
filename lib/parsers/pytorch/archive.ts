// The zip that `torch.save` and `torch.jit.save` write: a pickle, and a member for each storage.

import type { Catalog } from '../../format/catalog.js';
import { type Files, type FoundFile, joinName, wholeOf } from '../../format/files.js';
import type { Parsed, StoredArray } from '../../format/stored-tree.js';
import { checkSizes, type Member, openMember, readMember, storageOf } from '../zip.js';
import { readPickle } from './pickle.js';
import { resolveStorages } from './tensors.js';
import { TreeBuilder } from './tree.js';

/**
 * The members that hold versions and code. The tensors in `bytecode/` are copies of constants, and the
 * inputs of a trace are stored without their data.
 */
const BOOKKEEPING =
  /^((\.data\/)?(version|serialization_id)|\.format_version|\.storage_alignment|code\/.*|(bytecode|traced_inputs|\w*debug\w*)(\.pkl|\/.*))$/;

/** A whole read checks each scalar of a catalog, so one that ends a member has all of it checked. */
function addCheck(catalog: Catalog, member: Member): void {
  const { size, stored, crc32 } = member;
  if (size === 0 || crc32 === undefined) return;
  const scalar = { shape: [], dtype: 'uint8', headerBytes: size - 1 } as const;
  catalog.addWhole({ ...scalar, ...storageOf(member) }, stored, { crc32 });
}

const addBuffer = (catalog: Catalog, member: Member): StoredArray =>
  catalog.addBuffer(member.size, member.stored, storageOf(member), { crc32: member.crc32 });

/** Reads the members of an archive, whose pickle is called `main`. */
export async function readArchive(
  files: Files,
  file: FoundFile,
  catalog: Catalog,
  members: readonly Member[],
  main: string,
): Promise<Parsed> {
  const prefix = main.slice(0, -'data.pkl'.length);
  // PyTorch writes 0 for each checksum if told to, and for those of the storages under `skip_data`.
  const isUnchecked = members.some(({ name, crc32 }) => name === main && crc32 === 0);
  const byName = new Map<string, Member>(
    members.map((one) => [
      one.name,
      isUnchecked || one.crc32 === 0 ? { ...one, crc32: undefined } : one,
    ]),
  );
  const unused = new Set(byName.values());
  const take = (name: string): Member | undefined => {
    const member = byName.get(prefix + name);
    if (member && unused.delete(member)) checkSizes(member);
    return member;
  };
  const byteOrder = take('byteorder');
  const isBigEndian = byteOrder && String(await readMember(files, byteOrder)) === 'big';

  const builder = new TreeBuilder(files, file, catalog);
  const read = async (name: string): Promise<unknown> => {
    const member = take(`${name}.pkl`);
    if (member === undefined) return undefined;
    const cursor = await openMember(files, catalog, member);
    const pickle = await readPickle(cursor);
    if (cursor.remaining > 0)
      builder.addLeftover(member.name, `${cursor.remaining} stray bytes follow its pickle`);
    const storages = resolveStorages(file, catalog, pickle, (key) => {
      const found = take(`${name}/${key}`);
      return found && { isBigEndian, ...found };
    });
    return builder.buildAll(pickle, storages);
  };

  const tree = await read('data');
  const parts = new Map<string, unknown>();
  // TorchScript keeps the weights of a frozen module here.
  const constants = await read('constants');
  if (constants && !(Array.isArray(constants) && constants.length === 0))
    parts.set('__constants__', constants);
  const extras = new Map<string, StoredArray>();
  for (const member of unused) {
    const name = member.name.startsWith(prefix) ? member.name.slice(prefix.length) : '';
    checkSizes(member);
    if (BOOKKEEPING.test(name)) addCheck(catalog, member);
    else if (name.startsWith('extra/')) extras.set(name.slice(6), addBuffer(catalog, member));
    else builder.addLeftover(member.name, 'it is a member of the archive that nothing refers to');
  }
  if (extras.size > 0) parts.set('__extra_files__', extras);
  return { format: 'pytorch', ...builder.finish(tree, parts) };
}

/** If `file` is the pickle of an archive that was unzipped, the files of that archive. */
export async function findUnzipped(files: Files, file: FoundFile): Promise<Member[] | undefined> {
  const directory = /^(?:(.*)\/)?data\.pkl$/.exec(file.name);
  if (!directory || files.isLoneFile) return undefined;
  const at = (name: string): string => joinName(directory[1] ?? '', name);
  const filesAt = async (names: readonly string[]): Promise<FoundFile[]> =>
    (await files.find(names)).filter(({ kind }) => kind === 'file');
  if ((await filesAt(['version', '.data/version'].map(at))).length === 0) return undefined;

  const names = ['byteorder', 'data.pkl', 'constants.pkl'].map(at);
  for (const { name, kind } of await files.find(['data', 'constants', 'extra'].map(at))) {
    if (kind !== 'directory') continue;
    for (const entry of await files.list(name))
      if (!entry.startsWith('.')) names.push(joinName(name, entry));
  }
  return (await filesAt(names)).map((one) => ({
    name: one.name,
    isDeflated: false,
    crc32: undefined,
    size: one.size,
    stored: wholeOf(one),
  }));
}
