import { mkdir } from 'node:fs/promises';
import { sameBytes, slicesOf } from '../lib/base/dtype.js';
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

/**
 * Damages the target of a restore throughout, so that a restore that does nothing fails its check.
 * Zeros stay as they are, since a write could make their pages resident.
 */
function spoil(leaves: readonly { data: ArrayBufferView }[]): void {
  for (const bytes of leaves.flatMap(({ data }) => slicesOf(data)))
    for (let at = 0; at < bytes.length; at += 255) if (bytes[at] !== 0) bytes[at] = 0;
}

/** Runs `work`, which restores into `target`, and checks that it brings back all of `expected`. */
export async function checkRestoreInto<T>(
  name: string,
  expected: State,
  target: State,
  work: () => Promise<T>,
): Promise<T> {
  spoil(Object.values(target));
  const result = await work();
  checkEqual(name, arraysOf(expected), arraysOf(target));
  return result;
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
      const check = async (): Promise<void> =>
        checkEqual(name, arraysOf(state), arraysOf(await deviceGet(back)));
      await check();
      spoil(Object.values(back).flatMap(({ shards }) => shards));
      const [restoreIntoMs] = await timeColdRestore(path, state, () =>
        restore(path, { into: back }),
      );
      await check();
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
      if (snapshot === 'borrow') {
        checkEqual(name, arraysOf(state), arraysOf(await restore<State>(path)));
        return saved;
      }

      const [restoreMs, back] = await timeColdRestore(path, state, () => restore<State>(path));
      checkEqual(name, arraysOf(state), arraysOf(back));
      const [restoreIntoMs] = await checkRestoreInto(name, state, back, () =>
        timeColdRestore(path, state, () => restore(path, { into: back })),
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
