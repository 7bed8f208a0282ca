import {
  mkdtempSync,
  readdirSync,
  readFileSync,
  realpathSync,
  rmSync,
  statSync,
  writeFileSync,
} from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { onTestFinished } from 'vitest';

/** A directory that is removed when the test ends. */
export function scratch() {
  const directory = realpathSync(mkdtempSync(join(tmpdir(), 'tensorkeep-test-')));
  onTestFinished(() => rmSync(directory, { recursive: true, force: true }));
  return directory;
}

/** A path in such a directory, with nothing at it yet. */
export const freshPath = () => join(scratch(), 'checkpoint');

export function filesIn(directory) {
  return readdirSync(directory, { recursive: true })
    .filter((name) => statSync(join(directory, name)).isFile())
    .sort();
}

export const dataFilesIn = (directory) =>
  filesIn(directory).filter((name) => /^d\/.*\.\d+$/.test(name));

export function flipBit(file, byte, bit = 0) {
  const bytes = readFileSync(file);
  bytes[byte] ^= 1 << bit;
  writeFileSync(file, bytes);
}

export function crc32c(bytes) {
  let state = ~0;
  for (const byte of bytes) {
    state ^= byte;
    for (let bit = 0; bit < 8; bit++) state = (state >>> 1) ^ (state & 1 ? 0x82f63b78 : 0);
  }
  return ~state >>> 0;
}

const hexChecksum = (bytes) => crc32c(bytes).toString(16).padStart(8, '0');

/** Rewrites the seal and mends its own checksum, as a stranger could. */
export function forgeSeal(directory, change) {
  const file = join(directory, 'commit_success.txt');
  const body = change(readFileSync(file, 'utf8').slice(0, -8));
  writeFileSync(file, body + hexChecksum(Buffer.from(body)));
}

/** Rewrites a metadata file and mends its entry in the seal. */
export function forge(directory, name, change) {
  const bytes = Buffer.from(change(readFileSync(join(directory, name), 'utf8')));
  writeFileSync(join(directory, name), bytes);
  forgeSeal(directory, (seal) =>
    seal.replace(new RegExp(` ${name}:\\S+`), ` ${name}:${bytes.length}:${hexChecksum(bytes)}`),
  );
}
