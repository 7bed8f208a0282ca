import { CheckpointError, type ErrorCode } from '../base/error.js';
import { decodeText, type FoundFile } from './files.js';

/** How much of a file's start tells what it is. */
export const SNIFFED_BYTES = 1024;

const readable = ['safetensors', 'index', 'npy', 'zip', 'msgpack'] as const;

const FROM_PYTORCH =
  'In Python, and only if you trust it: safetensors.torch.save_file(torch.load(path, weights_only=True), "model.safetensors")';

/** What is often found in a checkpoint's place, and the way out. */
const accidents = {
  empty: ['CORRUPT', 'the file is empty, as after a download that failed; fetch or copy it again'],
  stub: [
    'CORRUPT',
    'the file ends after a few bytes, as after a download that broke off; fetch or copy it again',
  ],
  lfs: [
    'CORRUPT',
    'it is a Git LFS pointer, not the file itself; run "git lfs pull" in its repository',
  ],
  pointer: [
    'CORRUPT',
    'it is a pointer of git-annex or Xet, not the file itself; fetch that, as with "git annex get"',
  ],
  html: [
    'CORRUPT',
    "it is a web page or a server's error message, not a checkpoint; download it again from the direct link (on Hugging Face, /resolve/ and not /blob/), signed in if need be",
  ],
  pickle: [
    'UNSUPPORTED',
    `it is a Python pickle, as torch.save writes, and pickles are never run. ${FROM_PYTORCH}`,
  ],
  archive: ['UNSUPPORTED', 'it is a compressed file or an archive; unpack it first'],
  hdf5: [
    'UNSUPPORTED',
    'it is an HDF5 file, which is not read; save its arrays with numpy.savez or as safetensors',
  ],
  gguf: [
    'UNSUPPORTED',
    'it is a GGUF file, which is not read; use the safetensors of the same model',
  ],
  part: ['NOT_FOUND', 'it is one file of a checkpoint; give the directory that holds it'],
  unknown: [
    'UNSUPPORTED',
    'it is in none of the formats that are read: tensorkeep, Orbax, safetensors, Flax msgpack, .npy and .npz',
  ],
} as const satisfies Record<string, readonly [ErrorCode, string]>;

export type Content = (typeof readable)[number] | keyof typeof accidents;

export const isReadable = (content: Content): boolean => readable.some((one) => one === content);

/** Tested in turn on a file's start, as Latin-1. */
const signatures: readonly (readonly [Content, RegExp])[] = [
  // First, since the header's length may spell any of the others.
  ['safetensors', /^[\s\S]{4}\0{4}\{/],
  ['npy', /^\x93NUMPY/],
  ['hdf5', /^\x89HDF/],
  ['gguf', /^GGUF/],
  // A map that starts with a key, a list, or a bare array.
  ['msgpack', /^([\x81-\x8f]|\xde[\s\S]{2}|\xdf[\s\S]{4})[\xa0-\xbf\xd9\xda]|^[\x91-\x9f\xdc\xdd]/],
  ['part', /^(tensorkeep \d|\{"(writer":"tensorkeep"|tree_metadata"|item_handlers"))/],
];

const startsWith = (head: Buffer, hex: string): boolean =>
  head.toString('hex', 0, hex.length / 2) === hex;

/** What a file is, by its first bytes. */
export function sniff(head: Buffer, size: number): Content {
  if (size === 0) return 'empty';
  const latin1 = head.toString('latin1');
  const signed = signatures.find(([, pattern]) => pattern.test(latin1));
  if (signed) return signed[0];
  if (startsWith(head, '504b0304') || startsWith(head, '504b0506'))
    return /^[\s\S]{30}[^\0]*?data\.pkl/.test(latin1) ? 'pickle' : 'zip';
  if (head[0] === 0x80 && size === 1) return 'msgpack';
  if (head[0] === 0x80 && head[1] >= 2 && head[1] <= 5) return 'pickle';
  const extensionAt = head[0] === 0xd8 ? 1 : 1 + 2 ** (head[0] - 0xc7);
  if ([0xc7, 0xc8, 0xc9, 0xd8].includes(head[0]) && [1, 3].includes(head[extensionAt]))
    return 'msgpack';
  const packed = ['1f8b', '28b52ffd', 'fd377a58', '425a68', '377abcaf'];
  if (packed.some((magic) => startsWith(head, magic)) || latin1.startsWith('ustar', 257))
    return 'archive';

  if (size < 9 && head.includes(0)) return 'stub';

  const text = decodeText(head).trimStart();
  if (text.startsWith('version https://git-lfs')) return 'lfs';
  if (/^(\/annex\/objects\/|# xet version)/.test(text)) return 'pointer';
  if (/^\{[\s\S]*"(weight_map|total_size)"/.test(text)) return 'index';
  const isPage =
    /^(<[!?a-z]|\{\s*"error"|entry not found|invalid username|access to model|repository not found)/i;
  return isPage.test(text) ? 'html' : 'unknown';
}

/** An index that was edited may not show what it is at once. Its name then earns it a closer look. */
export function sniffFile(head: Buffer, { name, size }: FoundFile): Content {
  const content = sniff(head, size);
  return content === 'unknown' && name.endsWith('.index.json') ? 'index' : content;
}

export function unreadable({ name }: FoundFile, content: Content): CheckpointError {
  const [code, message] = Object.hasOwn(accidents, content)
    ? accidents[content as keyof typeof accidents]
    : (['UNSUPPORTED', 'an index may list only safetensors files; open it on its own'] as const);
  return new CheckpointError(code, `${name}: ${message}`);
}

export const adviceOn = (content: keyof typeof accidents): string => accidents[content][1];
