// Trains a linear model with Adam, saves as it goes, stops, and resumes from the checkpoint.
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { restore, save, tensor } from 'tensorkeep';

const [inputs, outputs] = [64, 512];

function newState() {
  const zeros = () => tensor(new Float32Array(outputs * inputs), { shape: [outputs, inputs] });
  return {
    weights: zeros(),
    adam: { m: zeros(), v: zeros() },
    rng: Uint32Array.of(1),
    step: 0,
    loss: Number.NaN,
  };
}

function random(rng) {
  rng[0] = Math.imul(rng[0], 1664525) + 1013904223;
  return rng[0] / 2 ** 31 - 1;
}

/** One step towards the weights sin(0), sin(1), and so on. */
function trainStep(state) {
  const [w, m, v] = [state.weights.data, state.adam.m.data, state.adam.v.data];
  const x = Float32Array.from({ length: inputs }, () => random(state.rng));
  state.step++;
  state.loss = 0;
  const rate =
    (0.05 * 0.994 ** state.step * Math.sqrt(1 - 0.999 ** state.step)) / (1 - 0.9 ** state.step);
  for (let row = 0; row < w.length; row += inputs) {
    const error = x.reduce((sum, value, i) => sum + (w[row + i] - Math.sin(row + i)) * value, 0);
    state.loss += error ** 2 / outputs;
    for (let i = row; i < row + inputs; i++) {
      const gradient = error * x[i - row];
      m[i] = 0.9 * m[i] + 0.1 * gradient;
      v[i] = 0.999 * v[i] + 0.001 * gradient ** 2;
      w[i] -= (rate * m[i]) / (Math.sqrt(v[i]) + 1e-8);
    }
  }
}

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
