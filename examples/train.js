// Trains a linear model with Adam, saves as it goes, stops, and resumes from the checkpoint.
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { restore, save } from 'tensorkeep';
import { newState, trainStep } from './model.js';

async function train(state, lastStep, path) {
  const commits = [];
  while (state.step < lastStep) {
    trainStep(state);
    if (state.step % 100 !== 0) continue;
    console.log(`  step ${state.step}: loss ${state.loss.toPrecision(3)}`);
    commits.push(save(path, state, { overwrite: true })); // Not awaited: training goes on at once.
  }
  const { blockedMs, totalMs } = (await Promise.all(commits)).at(-1);
  console.log(
    `  The last save blocked for ${blockedMs.toFixed(1)} ms and was durable after ${totalMs.toFixed(1)} ms.`,
  );
}

const directory = mkdtempSync(join(tmpdir(), 'tensorkeep-example-'));
const path = join(directory, 'run');

console.log('Training, and stopping halfway');
await train(newState(), 300, path);

const resumed = await restore(path, { into: newState() });
console.log(`Resumed at step ${resumed.step}`);
await train(resumed, 600, path);
rmSync(directory, { recursive: true });

const unbroken = newState();
while (unbroken.step < 600) trainStep(unbroken);
if (!isDeepStrictEqual(resumed, unbroken))
  throw new Error('The resumed run differs from an unbroken one');
console.log('The result equals that of an unbroken run, bit for bit.');
