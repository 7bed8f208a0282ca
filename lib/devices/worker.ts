// The thread on which one device runs dispatched functions, one at a time.

import { on } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { workerData } from 'node:worker_threads';
import { arrayClassOf } from '../base/dtype.js';
import { attach, callEngine, engine, listeners, thisThread } from '../engine/engine.js';
import type { TurnBuffers } from '../engine/records.js';
import { BEGUN, type Reply, type Request, type WorkerSetup } from './worker-protocol.js';

const { port, state } = workerData as WorkerSetup;
attach(state);
thisThread.servesDevice = true;

/** An error that cannot be cloned still has a message. */
function cloneable(error: unknown): unknown {
  try {
    return structuredClone(error);
  } catch {
    return new Error(
      error instanceof Error ? error.message : 'it threw something that cannot be copied',
    );
  }
}

/** The modules that have loaded. Importing one again would take longer than the rest of a call. */
const modules = new Map<string, Record<string, unknown>>();

function fillShards({ shards, dtypes, boxes, boxOf }: Request, buffers: TurnBuffers): void {
  for (const [i, shard] of shards.entries()) {
    const { shape, start } = boxes[boxOf[i]];
    const data = new (arrayClassOf(dtypes[i]))(buffers[i] ?? new ArrayBuffer(0));
    Object.assign(shard, { dtype: dtypes[i], shape: [...shape], start: [...start], data });
  }
}

async function serve(request: Request): Promise<Reply> {
  const { token, module, exportName, args, cores } = request;
  const awaitTurn = (ms: number): TurnBuffers | undefined =>
    callEngine('Cannot use the device', (addon) => addon.device.awaitTurn(token, cores, ms));
  let buffers: TurnBuffers | undefined;
  let loading = true;
  try {
    // The module's own code runs on the device's cores too, and as the owner of the turn.
    buffers = awaitTurn(0);
    if (!modules.has(module)) modules.set(module, await import(module));
    const run = modules.get(module)?.[exportName];
    if (typeof run !== 'function') throw new Error(`${module} exports no function of that name`);
    while (!buffers) buffers = awaitTurn(50); // Between waits, the worker can be terminated.
    fillShards(request, buffers);
    loading = false;
    // Copied now, since the result may view memory that is about to be taken away.
    return { result: structuredClone(await run(...args)) };
  } catch (error) {
    return { error: cloneable(error), loading };
  } finally {
    engine().device.endTurn(token, buffers);
  }
}

/** The process must not end under a save that a function has left running, or its last output. */
const isIdle = (): boolean =>
  listeners.size + process.stdout.writableLength + process.stderr.writableLength === 0;

async function reportIdle(idleAfter: number): Promise<void> {
  while (!isIdle()) await sleep(5);
  port.postMessage({ idleAfter });
}

for await (const [request] of on(port, 'message')) {
  const begun = Atomics.add(state, BEGUN, 1) + 1;
  const reply = await serve(request);
  const idleAfter = isIdle() ? begun : undefined;
  port.postMessage({ idleAfter, ...reply });
  if (idleAfter === undefined) void reportIdle(begun);
}
