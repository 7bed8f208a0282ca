// What a Node program does without a checkpointer. Neither way compresses or has checksums.

import { closeSync, fsyncSync, openSync, readFileSync, readSync, writeFileSync } from 'node:fs';
import { mkdir, stat } from 'node:fs/promises';
import { join } from 'node:path';
import { deserialize, serialize } from 'node:v8';
import { slicesOf } from '../lib/base/dtype.js';
import { safetensorsDtypes } from '../lib/format/array-type.js';
import type { Contender } from './contender.js';
import { watchPeakMemory } from './memory.js';
import { type Arrays, arraysOf, checkEqual, timeColdRestore } from './node-contenders.js';
import { note } from './progress.js';
import { processorTimed, timed } from './rounds.js';
import { bytesOf, type State } from './workloads.js';

/** A PlainFormat keeps a state in one file. */
interface PlainFormat {
  readonly name: string;
  /** Takes the snapshot. What the returned function writes no longer depends on the state. */
  snapshot(state: State, file: number): (() => void) | undefined;
  read(file: number): Arrays;
}

const v8Format: PlainFormat = {
  name: 'v8.serialize',
  snapshot(state, file) {
    const bytes = serialize(arraysOf(state));
    return () => writeFileSync(file, bytes);
  },
  read: (file) => deserialize(readFileSync(file)),
};

function readNext(file: number, length: number): Buffer {
  const bytes = Buffer.allocUnsafeSlow(length);
  for (const slice of slicesOf(bytes))
    if (readSync(file, slice) < slice.length) throw new Error('The safetensors file ends early');
  return bytes;
}

/** The tensors are written from where they lie, and each is read into a buffer of its own. */
const safetensorsFormat: PlainFormat = {
  name: 'safetensors in JS',
  snapshot(state, file) {
    let end = 0;
    const entries = Object.entries(state).map(([name, { dtype, shape, data }]) => {
      const offsets = [end, end + data.byteLength];
      end = offsets[1];
      return [name, { dtype: safetensorsDtypes.get(dtype) ?? 'U8', shape, data_offsets: offsets }];
    });
    const header = Buffer.from(JSON.stringify(Object.fromEntries(entries)));
    const views = [BigUint64Array.of(BigInt(header.length)), header];
    for (const slice of [...views, ...Object.values(arraysOf(state))].flatMap(slicesOf))
      writeFileSync(file, slice);
    return undefined;
  },
  read(file) {
    const length = Number(readNext(file, 8).readBigUInt64LE());
    const header: Record<string, { data_offsets: number[] }> = JSON.parse(
      readNext(file, length).toString(),
    );
    return Object.fromEntries(
      Object.entries(header).map(([name, { data_offsets: offsets }]) => [
        name,
        readNext(file, offsets[1] - offsets[0]),
      ]),
    );
  },
};

function withFile<T>(path: string, flags: string, work: (file: number) => T): T {
  const file = openSync(path, flags);
  try {
    return work(file);
  } finally {
    closeSync(file);
  }
}

function plainContender({ name, snapshot, read }: PlainFormat, state: State): Contender {
  /** Gives the time for which the caller could not have gone on. */
  const write = (file: number): number => {
    const start = performance.now();
    const finish = snapshot(state, file);
    const blockedMs = performance.now() - start;
    finish?.();
    fsyncSync(file);
    return blockedMs;
  };
  return {
    name,
    async round(directory) {
      const path = join(directory, 'state');
      await mkdir(directory);
      const peakMemory = watchPeakMemory();
      const [processorMs, [durableMs, blockedMs]] = await processorTimed(() =>
        timed(() => withFile(path, 'wx', write)),
      );
      const extraMemoryBytes = peakMemory();
      const [restoreMs, back] = await timeColdRestore(directory, state, async () =>
        withFile(path, 'r', read),
      );
      checkEqual(name, arraysOf(state), back);
      const { size: storedBytes } = await stat(path);
      return { processorMs, blockedMs, durableMs, restoreMs, storedBytes, extraMemoryBytes };
    },
  };
}

/** Tells whether `readFileSync` can read tensors of so many bytes. If not, it notes that `user` is left out. */
export function fitsOneRead(bytes: number, user: string): boolean {
  const fits = bytes <= 2 ** 31 - 2 ** 26;
  if (!fits) note(`${user} is left out: Node reads no file over 2 GiB in one piece`);
  return fits;
}

export function baselineContenders(state: State): Contender[] {
  const formats = fitsOneRead(bytesOf(state), v8Format.name)
    ? [v8Format, safetensorsFormat]
    : [safetensorsFormat];
  return formats.map((format) => plainContender(format, state));
}
