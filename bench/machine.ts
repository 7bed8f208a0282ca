// What the machine can do with no checkpointing in the way. Times are in milliseconds.
import { spawn } from 'node:child_process';
import { randomFillSync } from 'node:crypto';
import { constants, createReadStream } from 'node:fs';
import { type FileHandle, open, readdir, stat } from 'node:fs/promises';
import type { Socket } from 'node:net';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { finished } from 'node:stream/promises';
import { allocateOnDevices } from '../lib/devices/device-tensor.js';
import { cpuDevices, Mesh } from '../lib/index.js';
import { timed } from './rounds.js';

const TRANSFER_BYTES = 4 * 2 ** 20;
/** The files are as many as the threads of Node's own pool. */
const FILE_COUNT = 4;

/** Copies on this thread. */
export function copyAll(sources: readonly ArrayBufferView[], to: ArrayBuffer): void {
  let at = 0;
  for (const { buffer, byteOffset, byteLength } of sources) {
    new Uint8Array(to, at, byteLength).set(new Uint8Array(buffer, byteOffset, byteLength));
    at += byteLength;
  }
}

declare const WebAssembly: { Memory: new (pages: { initial: number }) => { buffer: ArrayBuffer } };
let transferMemory: Uint8Array | undefined;

/** Only WebAssembly's memory is aligned as direct I/O needs. */
function transferBuffer(file: number): Uint8Array {
  const initial = (FILE_COUNT * TRANSFER_BYTES) / 2 ** 16;
  transferMemory ??= randomFillSync(new Uint8Array(new WebAssembly.Memory({ initial }).buffer));
  return transferMemory.subarray(file * TRANSFER_BYTES, (file + 1) * TRANSFER_BYTES);
}

/** Calls `move` for each transfer of `bytes` in all, to files that are open side by side. */
async function timeTransfers(
  directory: string,
  bytes: number,
  flags: number,
  move: (file: FileHandle, buffer: Uint8Array) => Promise<unknown>,
): Promise<number> {
  const fileBytes = Math.ceil(bytes / FILE_COUNT / 4096) * 4096;
  const buffers = Array.from({ length: FILE_COUNT }, (_, i) => transferBuffer(i));
  const moveFile = async (buffer: Uint8Array, i: number): Promise<void> => {
    const path = join(directory, `${i}`);
    // Some file systems refuse direct I/O.
    const file = await open(path, flags | constants.O_DIRECT).catch(() => open(path, flags));
    try {
      for (let at = 0; at < fileBytes; at += buffer.length)
        await move(file, buffer.subarray(0, fileBytes - at));
      if (flags !== constants.O_RDONLY) await file.sync();
    } finally {
      await file.close();
    }
  };
  return (await timed(() => Promise.all(buffers.map(moveFile))))[0];
}

export function timeDurableWrite(directory: string, bytes: number): Promise<number> {
  const flags = constants.O_WRONLY | constants.O_CREAT;
  return timeTransfers(directory, bytes, flags, (file, buffer) => file.write(buffer));
}

/** Reads what `timeDurableWrite` has written. */
export async function timeColdRead(directory: string, bytes: number): Promise<number> {
  await dropFromPageCache(directory);
  return timeTransfers(directory, bytes, constants.O_RDONLY, (file, buffer) =>
    file.read(buffer, 0, buffer.length),
  );
}

/** The files at or below a path, with the links to files. */
async function filesAt(path: string): Promise<string[]> {
  if (!(await stat(path)).isDirectory()) return [path];
  return (await readdir(path, { recursive: true, withFileTypes: true }))
    .filter((entry) => entry.isFile() || entry.isSymbolicLink())
    .map(({ parentPath, name }) => join(parentPath, name));
}

/** Runs GNU dd for each line of its input. Node has no call that drops a file from the cache. */
const DROP_EACH =
  'while IFS= read -r file; do dd "if=$(printf %b "$file")" iflag=nocache count=0; echo $?; done';

let drop: ((file: string) => Promise<boolean>) | undefined;

function startDropper(): (file: string) => Promise<boolean> {
  const shell = spawn('sh', ['-c', DROP_EACH], { stdio: ['pipe', 'pipe', 'ignore'] });
  const output = shell.stdout as Socket;
  const replies = createInterface({ input: output })[Symbol.asyncIterator]();
  for (const idle of [shell, output]) idle.unref();
  return async (file) => {
    output.ref();
    shell.stdin.write(`${file.replaceAll('\\', '\\\\').replaceAll('\n', '\\n')}\n`);
    return (await replies.next().finally(() => output.unref())).value === '0';
  };
}

/**
 * Drops a file, or all that is in a directory. False where the system has no way to. The first call should
 * come while this process is small: after a fork, each page of the tensors faults on its next write.
 */
export async function dropFromPageCache(path: string): Promise<boolean> {
  if (process.platform !== 'linux') return false;
  drop ??= startDropper();
  for (const file of await filesAt(path)) await drop(file);
  return drop(path);
}

export async function readIntoPageCache(path: string): Promise<void> {
  for (const file of await filesAt(path))
    await finished(createReadStream(file, { highWaterMark: TRANSFER_BYTES }).resume());
}

/**
 * Takes memory from the system, touches it and gives it back. A hypervisor may reclaim memory that
 * has been free for a while, and the next to touch it then waits many times longer than a page fault
 * takes. This makes sure that is not the next measurement.
 */
export function warmFreeMemory(bytes: number): void {
  const PART = 2 ** 30;
  const [device] = cpuDevices(1);
  // A device's memory is on huge pages, as the engine's is, and is freed at once.
  const parts = Array.from({ length: Math.ceil(bytes / PART) }, (_, i) =>
    allocateOnDevices(
      { shape: [Math.min(PART, bytes - i * PART)], dtype: 'uint8' },
      new Mesh([device], { all: 1 }).sharding(),
    ),
  );
  for (const { shards } of parts) {
    const view = shards[0].data as Uint8Array;
    for (let at = 0; at < view.length; at += 4096) view[at] = 1;
  }
  for (const part of parts) part.dispose();
}
