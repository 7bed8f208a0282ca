import { isAscii, isUtf8 } from 'node:buffer';
import { CheckpointError } from '../base/error.js';
import { engine } from '../engine/engine.js';
import type { FoundFile } from '../engine/records.js';
import { Budget } from './budget.js';
import { malformed } from './json.js';
import { spendOnJson } from './json-cost.js';
import { parsePythonJson } from './python-json.js';

export type { FoundFile };

/** Bytes of a file. */
export interface Span {
  readonly file: FoundFile;
  readonly offset: number;
  readonly length: number;
}

/** Where the value of each key of a store lies. */
export interface StoreValues {
  keys(): Iterable<string>;
  get(key: string): Span | undefined;
}

/**
 * Files is all that the parsers see of the storage: one directory, whose contents may be hostile.
 * Names are relative to it, and symbolic links are followed.
 */
export interface Files {
  /** Whether there is just one file, with no directory around it. */
  readonly isLoneFile?: boolean;
  /** Set on a web server. Has each name stand for a URL that is relative to the opened file's. */
  readonly nameUrls?: (urls: ReadonlyMap<string, string>) => Promise<void>;
  find(names: readonly string[]): Promise<FoundFile[]>;
  /** Sorted. The directory itself is ''. */
  list(directory: string): Promise<string[]>;
  /** Throws if a file ends before its span does. */
  read(spans: readonly Span[]): Promise<Buffer[]>;
  /** Lets bytes that a parser has made serve as a file, for the spans of chunks. They are copied. */
  addContents(name: string, bytes: Uint8Array): FoundFile;
  /** The keys of the OCDBT store in the directory. Their files may be too short, or absent. */
  listOcdbt(budget: Budget): Promise<{ values: StoreValues; files: readonly FoundFile[] }>;
}

export const wholeOf = (file: FoundFile): Span => ({ file, offset: 0, length: file.size });

export function startOf(file: FoundFile, most: number): Span {
  return { file, offset: 0, length: Math.min(most, file.size) };
}

export const isInItsFile = ({ file, offset, length }: Span): boolean =>
  offset + length <= file.size;

export const joinName = (directory: string, name: string): string =>
  directory === '' ? name : `${directory}/${name}`;

/** Splits items into batches, for work that takes memory for each item in flight. */
export function* inBatches<T>(items: Iterable<T>): Generator<T[]> {
  let batch: T[] = [];
  for (const item of items) {
    if (batch.push(item) < 4096) continue;
    yield batch;
    batch = [];
  }
  if (batch.length > 0) yield batch;
}

/** The words for a file that its writer makes last, and that is not there. */
export const LAST_FILE_MISSING =
  'the file is missing, so the save did not finish or the copy is not whole';

export function describeCut(file: FoundFile, neededSize?: number): string {
  const sizes =
    neededSize === undefined
      ? `after ${file.size}`
      : `after ${file.size} of at least ${neededSize}`;
  return `the file is cut short ${sizes} bytes, as by a download that broke off; fetch or copy it again`;
}

export function cutShort(file: FoundFile, neededSize?: number): CheckpointError {
  return new CheckpointError('CORRUPT', `${file.name}: ${describeCut(file, neededSize)}`);
}

/** Text as an editor or a shell may have saved it again: with a byte-order mark, perhaps as UTF-16. */
export function decodeText(bytes: Buffer): string {
  const mark = bytes.toString('hex', 0, 2);
  if (mark === 'feff')
    return decodeText(Buffer.from(bytes.subarray(0, bytes.length & ~1)).swap16());
  return bytes.toString(mark === 'fffe' ? 'utf16le' : 'utf8').replace(/^\ufeff/, '');
}

/** Where JSON.parse stopped, and why. */
function explainSyntax(text: string, { message }: Error): string {
  const position = /at position (\d+)/.exec(message)?.[1];
  if (position === undefined) return message.replace(/, (\.\.\.)?".*/s, '').replace(/\s+/g, ' '); // Without its quote.
  let line = 1;
  for (let i = Number(position) - 1; i >= 0; i--) if (text.charCodeAt(i) === 0x0a) line++;
  return message.replace(/(in JSON )?at position.*/, `on line ${line}`);
}

/**
 * Parses JSON as Python writes it. `perName` is the objects that the caller will make for each name in
 * it, such as a tensor's. `keyCount` is that of the outermost object, with any keys that come twice.
 */
export function decodeCountedJson(
  name: string,
  bytes: Buffer,
  budget: Budget,
  perName?: number,
): { json: unknown; keyCount: number } {
  const isPlain = isAscii(bytes);
  budget.allowFor({ name, size: bytes.length });
  // One character past Latin-1 makes all of a string take two bytes each.
  budget.spendText(isPlain ? bytes.length : 2 * bytes.length);
  const text = isPlain ? bytes.toString('latin1') : decodeText(bytes);
  const keyCount = spendOnJson(text, budget, perName);
  let json: unknown;
  try {
    json = parsePythonJson(text);
  } catch (error) {
    throw malformed(
      name,
      `it is not JSON, or is cut short: ${explainSyntax(text, error as Error)}`,
    );
  }
  // Valid JSON begins with such a byte only as the mark of UTF-16.
  if (bytes[0] < 0xfe && !isUtf8(bytes)) throw malformed(name, 'its text is not UTF-8');
  return { json, keyCount };
}

/** Give the source's `budget` unless the result is dropped soon, here and to `readJson`. */
export const decodeJson = (name: string, bytes: Buffer, budget = new Budget()): unknown =>
  decodeCountedJson(name, bytes, budget).json;

export async function readJson(
  files: Files,
  file: FoundFile,
  budget = new Budget(),
  perName?: number,
): Promise<unknown> {
  if (file.kind !== 'file')
    throw new CheckpointError('CORRUPT', `${file.name}: the file is missing`);
  if (file.size > engine().maxTreeFileBytes) {
    throw new CheckpointError(
      'LIMIT',
      `${file.name} has ${file.size} bytes; the limit is ${engine().maxTreeFileBytes}`,
    );
  }
  const [bytes] = await files.read([wholeOf(file)]);
  return decodeCountedJson(file.name, bytes, budget, perName).json;
}

/** The fields of a JSON object, and none of anything else. */
export function fieldsOf(json: unknown): Readonly<Record<string, unknown>> {
  const isObject = typeof json === 'object' && json !== null && !Array.isArray(json);
  return isObject ? (json as Record<string, unknown>) : {};
}
