import { readFileSync, writeFileSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { setFlagsFromString } from 'node:v8';
import { runInNewContext } from 'node:vm';
import { warmFreeMemory } from './machine.js';
import { bytesOf, type State } from './workloads.js';

/**
 * Frees the results of earlier measurements, so that the next one does not pay for that, and leaves
 * it warm free memory of twice the state's size.
 */
export async function settleMemory(state: State): Promise<void> {
  setFlagsFromString('--expose-gc');
  const collect: () => void = runInNewContext('gc');
  collect();
  await sleep(10); // Buffers are freed on another thread, which the second collection waits for.
  collect();
  warmFreeMemory(2 * bytesOf(state));
}

/**
 * Starts watching resident memory. The result tells how far it has risen at most since, in bytes,
 * or nothing on a system that cannot restart its high-water mark.
 */
export function watchPeakMemory(): () => number | undefined {
  const highWaterMark = (): number =>
    1024 * Number(/VmHWM:\s*(\d+)/.exec(readFileSync('/proc/self/status', 'utf8'))?.[1]);
  try {
    writeFileSync('/proc/self/clear_refs', '5');
    const start = highWaterMark();
    return () => highWaterMark() - start;
  } catch {
    return () => undefined;
  }
}
