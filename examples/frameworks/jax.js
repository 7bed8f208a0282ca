// Trains a small jax-js network with Adam, stops, and resumes in a new process.
import * as jax from '@jax-js/jax';
import { CheckpointManager, everyNSteps, latestN, registerAdapter } from 'tensorkeep';
import { jaxAdapter } from 'tensorkeep/jax';
import { stopAndResume } from './stop-and-resume.js';

const { numpy: np, random, tree } = jax;
await jax.init('wasm');
registerAdapter(jaxAdapter(jax));

function newState() {
  const [key, first, second] = random.split(random.key(0), 3);
  const params = {
    hidden: random.normal(first, [2, 16]),
    output: random.normal(second, [16, 1]).mul(0.1),
  };
  const zeros = () => tree.map((array) => np.zeros(array.shape), params);
  return { params, m: zeros(), v: zeros(), key };
}

const lossAndGradients = jax.valueAndGrad(({ hidden, output }, x) => {
  const wanted = np.sin(x.ref.sum(1, { keepdims: true }));
  return np.square(np.matmul(np.tanh(np.matmul(x, hidden)), output).sub(wanted)).mean();
});

const trainStep = jax.jit((state, rate) => {
  const [key, batchKey] = random.split(state.key);
  const x = random.normal(batchKey, [32, 2]);
  const [loss, gradients] = lossAndGradients(tree.ref(state.params), x);
  const m = tree.map((m, g) => m.mul(0.9).add(g.ref.mul(0.1)), state.m, gradients);
  const v = tree.map((v, g) => v.mul(0.999).add(np.square(g).mul(0.001)), state.v, gradients);
  const update = (p, m, v) => p.sub(m.ref.mul(rate.ref).div(np.sqrt(v.ref).add(1e-8)));
  const params = tree.map(update, state.params, m, v);
  rate.dispose();
  return [{ params, m, v, key }, loss];
});

async function train(directory, lastStep) {
  const manager = await CheckpointManager.open(directory, {
    saveWhen: [everyNSteps(10)],
    keep: [latestN(2)],
  });
  const initial = newState();
  let { step = 0, state } = await manager.resume(initial);
  if (state !== initial) tree.dispose(initial); // Arrays are immutable, so these are new ones.

  const losses = [];
  while (step++ < lastStep) {
    const rate = (0.02 * Math.sqrt(1 - 0.999 ** step)) / (1 - 0.9 ** step);
    const [next, loss] = trainStep(state, rate); // Consumes arrays that are still being saved.
    state = next;
    losses.push(loss.item());
    manager.maybeSave(step, state);
  }
  tree.dispose(state);
  await manager.close();
  return losses;
}

await stopAndResume(train, 100);
