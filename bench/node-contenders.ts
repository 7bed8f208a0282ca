import { mkdir, open, readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { deserialize, serialize } from 'node:v8';
import { engine } from '../lib/engine/engine.js';
import { restore, save } from '../lib/index.js';
import { type Contender, timed } from './contender.js';
import { settleMemory, watchPeakMemory } from './memory.js';
import type { State } from './workloads.js';

type Arrays = Record<string, ArrayBufferView>;

function arraysOf(state: State): Arrays {
  return Object.fromEntries(Object.entries(state).map(([name, { data }]) => [name, data]));
}

/** A time counts only if the right bytes came back. */
function checkEqual(name: string, expected: Arrays, found: Arrays): void {
  const bytesOf = (view: ArrayBufferView, at: number): Buffer =>
    Buffer.from(view.buffer, view.byteOffset + at, Math.min(2 ** 30, view.byteLength - at));
  for (const [key, view] of Object.entries(expected)) {
    for (let at = 0; at < view.byteLength; at += 2 ** 30) {
      if (!bytesOf(view, at).equals(bytesOf(found[key], at)))
        throw new Error(`${name} restored ${key} wrongly`);
    }
  }
}

async function timeColdRestore<T>(
  path: string,
  state: State,
  work: () => Promise<T>,
): Promise<[number, T]> {
  engine().dropFromPageCache(path);
  await settleMemory(state);
  return timed(work);
}

export function tensorkeepContender(state: State, snapshot: 'copy' | 'borrow'): Contender {
  const name = `tensorkeep, ${snapshot}`;
  return {
    name,
    async round(path, isFirst) {
      if (isFirst) engine().configure(engine().settings()); // Gives back the pooled memory.
      const peakMemory = watchPeakMemory();
      const start = performance.now();
      const commit = save(path, state, { snapshot });
      const blockedMs = performance.now() - start;
      const { storedBytes } = await commit;
      const saved = {
        blockedMs,
        durableMs: performance.now() - start,
        storedBytes,
        extraMemoryBytes: peakMemory(),
      };
      if (snapshot === 'borrow') return saved;

      const [restoreMs, back] = await timeColdRestore(path, state, () => restore<State>(path));
      checkEqual(name, arraysOf(state), arraysOf(back));
      const [restoreIntoMs] = await timeColdRestore(path, state, () =>
        restore(path, { into: back }),
      );
      return { ...saved, restoreMs, restoreIntoMs };
    },
  };
}

interface Compressor {
  compress(bytes: Buffer): Buffer;
  decompress(bytes: Buffer): Buffer;
}

/** What a Node program does without a checkpointer. */
export function serializeContender(state: State, zstd?: Compressor): Contender {
  const name = zstd ? 'v8.serialize + zstd-napi' : 'v8.serialize';
  const arrays = arraysOf(state);
  return {
    name,
    async round(path) {
      const file = join(path, 'state');
      await mkdir(path);
      const peakMemory = watchPeakMemory();
      const [blockedMs, bytes] = await timed(() =>
        zstd ? zstd.compress(serialize(arrays)) : serialize(arrays),
      );
      const [writeMs] = await timed(async () => {
        const handle = await open(file, 'wx');
        await handle.writeFile(bytes);
        await handle.sync();
        await handle.close();
      });
      const saved = {
        blockedMs,
        durableMs: blockedMs + writeMs,
        storedBytes: bytes.length,
        extraMemoryBytes: peakMemory(),
      };
      const [restoreMs, back] = await timeColdRestore(path, state, async () => {
        const stored = await readFile(file);
        return deserialize(zstd ? zstd.decompress(stored) : stored);
      });
      checkEqual(name, arrays, back);
      return { ...saved, restoreMs };
    },
  };
}

/** A parallel memcpy of the state, and a raw write and read of as many bytes as tensorkeep stored. */
export function limitsContender(state: State, storedBytes: () => number): Contender {
  const views = Object.values(arraysOf(state));
  const { threads } = engine().settings();
  const target = new DataView(
    new ArrayBuffer(views.reduce((sum, view) => sum + view.byteLength, 0)),
  );
  return {
    name: 'limit of the machine',
    async round(path, isFirst) {
      await mkdir(path);
      if (isFirst) engine().timeMemcpy(views, target, threads); // Faults the target in.
      return {
        blockedMs: engine().timeMemcpy(views, target, threads),
        durableMs: engine().timeDurableWrite(
          path,
          storedBytes(),
          Math.min(Math.max(threads, 4), 16),
        ),
        restoreMs: engine().timeColdRead(path),
      };
    },
  };
}
