// Trains a TensorFlow.js model with Adam, stops, and resumes in a new process.
// Usage: tfjs.js [cpu | wasm]
import * as tf from '@tensorflow/tfjs';
import '@tensorflow/tfjs-backend-wasm';
import { CheckpointManager, everyNSteps, latestN } from 'tensorkeep';
import { TrainState } from 'tensorkeep/tfjs';
import { stopAndResume } from './stop-and-resume.js';

tf.enableProdMode(); // No advice on the terminal.
await tf.setBackend(process.argv[2] ?? 'cpu');

function newModel() {
  const dense = (seed, options) =>
    tf.layers.dense({ kernelInitializer: tf.initializers.glorotNormal({ seed }), ...options });
  const model = tf.sequential({
    layers: [
      dense(1, { inputShape: [2], units: 16, activation: 'tanh' }),
      tf.layers.batchNormalization(),
      dense(2, { units: 1 }),
    ],
  });
  model.compile({ optimizer: tf.train.adam(0.02), loss: 'meanSquaredError' });
  return model;
}

// TensorFlow.js has no random state to save, so the step seeds the data.
const batch = (step) =>
  tf.tidy(() => {
    const x = tf.randomNormal([32, 2], 0, 1, 'float32', step);
    return [x, x.sum(1, true).sin()];
  });

async function train(directory, lastStep) {
  const manager = await CheckpointManager.open(directory, {
    saveWhen: [everyNSteps(10)],
    keep: [latestN(2)],
  });
  const model = newModel();
  const state = new TrainState(tf, model);
  let step = (await state.resume(manager)) ?? 0;

  const losses = [];
  while (step++ < lastStep) {
    const [x, y] = batch(step);
    losses.push(await model.trainOnBatch(x, y));
    tf.dispose([x, y]);
    manager.maybeSave(step, state.tree());
  }
  await manager.close();
  return losses;
}

await stopAndResume(train, 100);
