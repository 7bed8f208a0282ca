import { once } from 'node:events';
import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { Worker } from 'node:worker_threads';
import { exportSafetensors, restore } from '../lib/index.js';
import { type Scenario, timed } from './contender.js';
import { milliseconds, ratio } from './report.js';
import { generate, leafSpecs } from './workloads.js';

const DELAY_MS = 30;
const MEGABYTES_A_SECOND = [25, 50, 100];

/**
 * Restores a file from a loopback server that delays each reply and limits each connection, against
 * one `fetch` of it. Each is timed once and on new connections; the first also starts our worker.
 */
export const http: Scenario = async ({ directory, size = 500e6 }) => {
  const file = join(directory, 'served.safetensors');
  await exportSafetensors(file, generate(leafSpecs('adam', size)));
  const server = new Worker(new URL('http-server.js', import.meta.url), {
    workerData: { file, delayMs: DELAY_MS },
  });
  const figures: Record<string, number> = {};
  const lines: string[] = [];
  // A proxy would be timed too, and `fetch` uses none.
  const { no_proxy: noProxy } = process.env;
  process.env.no_proxy = '*';
  try {
    const [port] = await once(server, 'message');
    for (const rate of MEGABYTES_A_SECOND) {
      const url = `http://127.0.0.1:${port}/${rate * 1e6}`;
      const [restoreMs] = await timed(() => restore(url));
      const [fetchMs] = await timed(async () => (await fetch(url)).arrayBuffer());
      Object.assign(figures, { [`restoreAt${rate}Ms`]: restoreMs, [`fetchAt${rate}Ms`]: fetchMs });
      lines.push(
        `at ${rate} MB/s a restore takes ${milliseconds(restoreMs)} and one fetch ${milliseconds(fetchMs)} (${ratio(fetchMs, restoreMs)})`,
      );
    }
  } finally {
    if (noProxy === undefined) delete process.env.no_proxy;
    else process.env.no_proxy = noProxy;
    await server.terminate();
    await rm(file);
  }
  const summary = `with ${DELAY_MS} ms of delay and a limit for each connection: ${lines.join('; ')}.`;
  return { figures, summary };
};
