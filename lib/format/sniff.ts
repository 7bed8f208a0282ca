import { CheckpointError, type ErrorCode } from '../base/error.js';
import { decodeText, type Files, type FoundFile, startOf } from './files.js';

/** How much of a file's start tells what it is. A tar may name its first member in its third block. */
export const SNIFFED_BYTES = 1536;

/** Reads as much of a file's start as tells what it is. */
export const readHead = async (files: Files, file: FoundFile): Promise<Buffer> =>
  (await files.read([startOf(file, SNIFFED_BYTES)]))[0];

/** The kinds of content that can be read. Each has a row in lib/parsers/readers.ts. */
const readable = [
  'safetensors',
  'pytorch',
  'pickle',
  'gguf',
  'onnx',
  'index',
  'tfjs',
  'npy',
  'zip',
  'msgpack',
] as const;

export type ReadableContent = (typeof readable)[number];

/** What is often found in a checkpoint's place, and the way out. */
const refusals = {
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
  link: [
    'CORRUPT',
    'it is a symbolic link that was copied as text, not the file itself; copy again with links followed (cp -L)',
  ],
  zeros: [
    'CORRUPT',
    'it begins with zeros, as when a download has only reserved its room; fetch or copy it again',
  ],
  html: [
    'CORRUPT',
    "it is a web page or a server's error message, not a checkpoint; download it again from the direct link (on Hugging Face, /resolve/ and not /blob/), signed in if need be",
  ],
  archive: ['UNSUPPORTED', 'it is a compressed file or an archive; unpack it first'],
  hdf5: [
    'UNSUPPORTED',
    'it is an HDF5 file, which is not read; save its arrays with numpy.savez or as safetensors',
  ],
  ggml: [
    'UNSUPPORTED',
    'it is in one of the formats that ggml had before GGUF; use a GGUF file of the model',
  ],
  tensorflow: [
    'UNSUPPORTED',
    "it is part of a checkpoint or a SavedModel of TensorFlow's, which is not read; convert it with tensorflowjs_converter",
  ],
  flatbuffer: [
    'UNSUPPORTED',
    "it is a TensorFlow Lite model or in ONNX Runtime's own format, which are not read; use the model that it was made from",
  ],
  distributed: [
    'UNSUPPORTED',
    "it is one rank's part of a checkpoint of torch.distributed.checkpoint; give the directory with all of its files, or the .metadata in that",
  ],
  part: ['NOT_FOUND', 'it is one file of a checkpoint; give the directory that holds it'],
  unknown: [
    'UNSUPPORTED',
    'it is in none of the formats that are read: tensorkeep, Orbax, safetensors, PyTorch, GGUF, ONNX, TensorFlow.js, Flax msgpack, .npy and .npz',
  ],
} as const satisfies Record<string, readonly [ErrorCode, string]>;

type Refused = keyof typeof refusals;
export type Content = ReadableContent | Refused;

/** Whether it only says where the real file is. */
export const isPointer = (content: Content): content is 'lfs' | 'pointer' | 'link' =>
  ['lfs', 'pointer', 'link'].includes(content);

/** A Git LFS pointer has about 130 bytes. */
export const hasSizeOfPointer = ({ size }: FoundFile): boolean => size > 100 && size < 200;

/** Whether it is what a clone or a download leaves in place of any kind of file. */
export const isPlaceholder = (content: Content): content is Refused =>
  isPointer(content) || content === 'html' || content === 'empty';

export const isReadable = (content: Content): content is ReadableContent =>
  readable.some((one) => one === content);

// biome-ignore-start lint/suspicious/noControlCharactersInRegex: the signatures are bytes.
/** Tested in turn on a file's start, as Latin-1. */
const signatures: readonly (readonly [Content, RegExp])[] = [
  // First, since the header's length may spell any of the others.
  ['safetensors', /^[\s\S]{4}\0{4}([ \t\r\n]*\{|[ \t\r\n]{1000})/],
  ['npy', /^\x93NUMPY/],
  ['hdf5', /^\x89HDF/],
  ['gguf', /^GGUF/],
  ['ggml', /^(lmgg|fmgg|tjgg)/],
  ['flatbuffer', /^[\s\S]{4}(TFL3|ORTM)/],
  // The magic number of PyTorch's older layout, as each protocol pickles it.
  ['pytorch', /^(L119547037146038801333356L|\x80[\s\S]{1,10}\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19)/],
  ['pickle', /^(\x80[\x02-\x05]|\([dl]p\d+\n|[}\]]q[\0\x01]|c[\w.]+\n[\w.]+\n[pq(])/],
  // The version of ONNX's IR, and another field of a model.
  ['onnx', /^\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]/],
  // A map that starts with a key, a list, or a bare array.
  ['msgpack', /^([\x81-\x8f]|\xde[\s\S]{2}|\xdf[\s\S]{4})[\xa0-\xbf\xd9\xda]|^[\x91-\x9f\xdc\xdd]/],
  ['part', /^(tensorkeep \d|\{"(writer":"tensorkeep"|tree_metadata"|item_handlers"))/],
];
// biome-ignore-end lint/suspicious/noControlCharactersInRegex: the signatures are bytes.

/**
 * The patterns of names, for a file that its first bytes do not identify. An index that was edited
 * may not show what it is at once.
 */
const names: readonly (readonly [Content, RegExp])[] = [
  ['index', /\.index(\.\w+)?\.json$|^model_index\.json$|^(ndarray|tensor)-cache\.json$/],
  ['tfjs', /^model\.json$/],
  ['onnx', /\.onnx$/],
  ['tensorflow', /\.data-\d{5}-of-\d{5}$|(ckpt.*|^variables)\.index$|^saved_model\.pb$/],
];

const startsWith = (head: Buffer, hex: string): boolean =>
  head.toString('hex', 0, hex.length / 2) === hex;

/** Whether a file's start, as Latin-1, is that of PyTorch's first layout. A header of pax may come first. */
export const isTorchTar = (head: string): boolean =>
  head.startsWith('ustar', 257) &&
  /^(sys_info|pickle|tensors|storages)\0/.test(head.slice(head[156] === 'x' ? 1024 : 0));

/** What a file is, by its first bytes. */
export function sniff(head: Buffer, size: number): Content {
  if (size === 0) return 'empty';
  const latin1 = head.toString('latin1');
  const signed = signatures.find(([, pattern]) => pattern.test(latin1));
  if (signed) return signed[0];
  if (startsWith(head, '504b0304') || startsWith(head, '504b0506'))
    return /^[\s\S]{30}([^\0]*?\/)?data\.pkl/.test(latin1) ? 'pytorch' : 'zip';
  if (head[0] === 0x80 && size === 1) return 'msgpack';
  const extensionAt = head[0] === 0xd8 ? 1 : 1 + 2 ** (head[0] - 0xc7);
  if ([0xc7, 0xc8, 0xc9, 0xd8].includes(head[0]) && [1, 3].includes(head[extensionAt]))
    return 'msgpack';
  if (isTorchTar(latin1)) return 'pytorch';
  const packed = ['1f8b', '28b52ffd', 'fd377a58', '425a68', '377abcaf'];
  if (packed.some((magic) => startsWith(head, magic)) || latin1.startsWith('ustar', 257))
    return 'archive';

  if (size < 9 && head.includes(0)) return 'stub';

  const text = decodeText(head).trimStart();
  if (text.startsWith('version https://git-lfs')) return 'lfs';
  if (/^(\/annex\/objects\/|# xet version)/.test(text)) return 'pointer';
  if (/^(\.\.\/)+[\w./-]+$/.test(text)) return 'link';
  if (/^\{[\s\S]*"(weight_map|total_size)"/.test(text)) return 'index';
  if (
    /^\{[\s\S]*"(modelTopology|weightsManifest|(layers|graph)-model)"|^\[\s*\{\s*"(paths|weights)"/.test(
      text,
    )
  )
    return 'tfjs';
  const isPage =
    /^(<[!?a-z]|\{\s*"error"|entry not found|invalid username|access to model|repository not found)/i;
  return isPage.test(text) ? 'html' : 'unknown';
}

/** What a file is, by its first bytes or, where those do not tell, by its name. */
export function sniffFile(head: Buffer, { name, size }: FoundFile): Content {
  const content = sniff(head, size);
  // Such a file is several of PyTorch's, one after the other.
  if (/^(pytorch|archive|safetensors)$/.test(content) && name.endsWith('.distcp'))
    return 'distributed';
  if (content !== 'unknown') return content;
  const named = names.find(([, pattern]) => pattern.test(name))?.[0];
  return named !== 'tensorflow' && head.every((byte) => byte === 0) ? 'zeros' : (named ?? content);
}

export const adviceOn = (content: Refused): string => refusals[content][1];

export function unreadable({ name }: FoundFile, content: Refused): CheckpointError {
  return new CheckpointError(refusals[content][0], `${name}: ${adviceOn(content)}`);
}
