// Four workers answer requests from one copy of a model, while a trainer saves new steps of it.
// Usage: node examples/serve.js [megabytes of the model]
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { isMainThread, parentPort, Worker } from 'node:worker_threads';
import { CheckpointManager, latestN, release } from 'tensorkeep';

const LAST_STEP = 20;

/** Stands for another process. Only the head of its model learns. */
async function train(path, megabytes) {
  const body = Float32Array.from({ length: megabytes * 250_000 }, Math.random);
  const head = new Float32Array(1000);
  const run = await CheckpointManager.open(path, { keep: [latestN(3)] });
  for (let step = 1; step <= LAST_STEP; step++) {
    await run.save(step, { body, head: head.fill(step) });
    await sleep(20);
  }
  await run.close();
}

async function serve(path, workers) {
  const run = await CheckpointManager.open(path, { readOnly: true, waitForRun: true });
  for await (const weights of run.follow({ pollMs: 10 })) {
    for (const worker of workers) worker.postMessage(weights.hold(worker));
    release(weights); // Only the workers use them.
    console.log(`Serving step ${weights.step}.`);
    if (weights.step === LAST_STEP) break;
  }
  await run.close();
}

function answerRequests() {
  let model;
  parentPort.on('message', (next) => {
    release(model);
    model = next;
  });
  setInterval(() => {
    if (model?.state.head.some((weight) => weight !== model.step))
      throw new Error('The weights changed while they were held');
  }, 1);
}

if (isMainThread) {
  const directory = mkdtempSync(join(tmpdir(), 'tensorkeep-example-'));
  const path = join(directory, 'run');
  const workers = Array.from({ length: 4 }, () => new Worker(new URL(import.meta.url)));
  await Promise.all([train(path, Number(process.argv[2] ?? 100)), serve(path, workers)]);
  await Promise.all(workers.map((worker) => worker.terminate()));
  rmSync(directory, { recursive: true });
} else {
  answerRequests();
}
