import { mkdir } from 'node:fs/promises';
import { sameBytes } from '../lib/base/dtype.js';
import { engine } from '../lib/engine/engine.js';
import { cpuDevices, deviceGet, devicePut, dispose, Mesh, restore, save } from '../lib/index.js';
import type { Contender, Sample } from './contender.js';
import { copyAll, dropFromPageCache, timeColdRead, timeDurableWrite } from './machine.js';
import { settleMemory, watchPeakMemory } from './memory.js';
import { processorTimed, timed } from './rounds.js';
import { bytesOf, type State } from './workloads.js';

export type Arrays = Record<string, ArrayBufferView>;

export function arraysOf(state: State): Arrays {
  return Object.fromEntries(Object.entries(state).map(([name, { data }]) => [name, data]));
}

/** A time counts only if the right bytes came back. */
export function checkEqual(name: string, expected: Arrays, found: Arrays): void {
  for (const [key, view] of Object.entries(expected))
    if (!sameBytes(view, found[key])) throw new Error(`${name} restored ${key} wrongly`);
}

export async function timeColdRestore<T>(
  path: string,
  state: State,
  work: () => Promise<T>,
): Promise<[number, T]> {
  await dropFromPageCache(path);
  await settleMemory(state);
  return timed(work);
}

export async function timeSave(
  path: string,
  tree: unknown,
  snapshot: 'copy' | 'borrow',
  isFirst: boolean,
): Promise<Sample> {
  if (isFirst) engine().configure(engine().status().settings); // Gives back the pooled memory.
  const peakMemory = watchPeakMemory();
  const start = performance.now();
  let blockedMs = 0;
  const [processorMs, { storedBytes }] = await processorTimed(() => {
    const commit = save(path, tree, { snapshot });
    blockedMs = performance.now() - start;
    return commit;
  });
  const durableMs = performance.now() - start;
  return { blockedMs, durableMs, storedBytes, processorMs, extraMemoryBytes: peakMemory() };
}

/** Saves columns cut in two and replicated twice, and restores rows cut in four. */
export function shardedContender(state: State): Contender {
  const name = 'tensorkeep, 4 devices';
  const mesh = new Mesh(cpuDevices(4), { data: 2, model: 2 });
  const rows = mesh.sharding(['data', 'model']);
  const like = Object.fromEntries(
    Object.entries(state).map(([key, { shape, dtype }]) => [key, { shape, dtype, sharding: rows }]),
  );
  return {
    name,
    async round(path, isFirst) {
      const placed = await devicePut(state, ({ shape }) =>
        mesh.sharding(...shape.slice(1).map(() => null), 'model'),
      );
      await settleMemory(state);
      const saved = await timeSave(path, placed, 'copy', isFirst);
      dispose(placed);
      const [restoreMs, back] = await timeColdRestore(path, state, () => restore(path, { like }));
      const [restoreIntoMs] = await timeColdRestore(path, state, () =>
        restore(path, { into: back }),
      );
      checkEqual(name, arraysOf(state), arraysOf(await deviceGet(back)));
      dispose(back);
      return { ...saved, restoreMs, restoreIntoMs };
    },
  };
}

export function tensorkeepContender(state: State, snapshot: 'copy' | 'borrow'): Contender {
  const name = `tensorkeep, ${snapshot}`;
  return {
    name,
    async round(path, isFirst) {
      const saved = await timeSave(path, state, snapshot, isFirst);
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

/** A memcpy of the state on one thread, and a raw write and read of as many bytes as tensorkeep stored. */
export function limitsContender(state: State, storedBytes: () => number): Contender {
  const views = Object.values(arraysOf(state));
  const target = new ArrayBuffer(bytesOf(state));
  return {
    name: 'memcpy, raw I/O',
    async round(path, isFirst) {
      await mkdir(path);
      if (isFirst) copyAll(views, target); // Faults the target in.
      const [processorMs, [blockedMs]] = await processorTimed(() =>
        timed(() => copyAll(views, target)),
      );
      return {
        processorMs,
        blockedMs,
        durableMs: await timeDurableWrite(path, storedBytes()),
        restoreMs: await timeColdRead(path, storedBytes()),
      };
    },
  };
}
