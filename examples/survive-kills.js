// Trains under a CheckpointManager in a child process, which is killed at random moments and started
// again until it is done. The result equals that of a run that was never interrupted.
import { fork } from 'node:child_process';
import { once } from 'node:events';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { isDeepStrictEqual } from 'node:util';
import { atEnd, bestN, CheckpointManager, everyNSteps, latestN, onPreemption } from 'tensorkeep';
import { newState, trainStep } from './model.js';

const lastStep = 1000;

async function train(directory) {
  const manager = await CheckpointManager.open(directory, {
    saveWhen: [everyNSteps(7), atEnd(lastStep), onPreemption()],
    keep: [latestN(1), bestN(1, { metric: 'loss', mode: 'min' })],
  });
  const { state } = await manager.resume(newState());
  process.send(state.step);
  while (state.step < lastStep && !manager.shouldStop) {
    trainStep(state);
    manager.maybeSave(state.step, state, { metrics: { loss: state.loss } });
  }
  await manager.close();
  process.disconnect();
}

async function supervise() {
  const directory = mkdtempSync(join(tmpdir(), 'tensorkeep-example-'));
  for (let attempt = 1, code = null; code === null; attempt++) {
    const child = fork(fileURLToPath(import.meta.url), [directory]);
    child.once('message', (step) => {
      console.log(`Training from step ${step}`);
      setTimeout(() => child.kill('SIGKILL'), (1 + 20 * Math.random()) * attempt).unref();
    });
    [code] = await once(child, 'exit');
    if (code === null) console.log('  killed');
    if (code) throw new Error('The training failed');
  }

  const result = await (await CheckpointManager.open(directory, { readOnly: true })).restore();
  rmSync(directory, { recursive: true });
  const unbroken = newState();
  while (unbroken.step < lastStep) trainStep(unbroken);
  if (!isDeepStrictEqual(result, unbroken))
    throw new Error('The result differs from that of an unbroken run');
  console.log('The result equals that of an unbroken run, bit for bit.');
}

await (process.send ? train(process.argv[2]) : supervise());
