// Uses the adapters with the frameworks' own types. It is compiled, not run.
import * as jax from '@jax-js/jax';
import * as tf from '@tensorflow/tfjs';
import * as ort from 'onnxruntime-node';
import { CheckpointManager, registerAdapter, restore } from 'tensorkeep';
import { jaxAdapter } from 'tensorkeep/jax';
import { onnxAdapter } from 'tensorkeep/onnx';
import { checkpointHandler, modelJsonHandler, TrainState, tfjsAdapter } from 'tensorkeep/tfjs';

registerAdapter(tfjsAdapter(tf));
registerAdapter(jaxAdapter(jax));
registerAdapter(onnxAdapter());
for (const as of [tfjsAdapter(tf), jaxAdapter(jax), onnxAdapter(ort.Tensor)])
  await restore('a', { as });

const model = await tf.loadLayersModel(checkpointHandler('a'));
await model.save(checkpointHandler('a', { overwrite: true }), { includeOptimizer: true });
await model.save(modelJsonHandler('b'));

const x = tf.zeros([1]);
const train = new TrainState(tf, model);
await model.fit(x, x, { epochs: 2, ...(await train.resumeFit(await CheckpointManager.open('c'))) });
const { callbacks } = await train.resumeFit(await CheckpointManager.open('c'));
callbacks.push({ onBatchEnd: (_, logs) => console.log(logs?.loss) });
await model.fit(x, x, { callbacks: [tf.callbacks.earlyStopping(), ...callbacks] });
await train.restore('a', { partial: ({ missing }) => missing.length });
new TrainState(tf, tf.sequential(), null);
new TrainState(tf, tf.layers.dense({ units: 1 }));
new TrainState(tf, { w: [tf.variable(x)] }, tf.train.adam());
// @ts-expect-error: a tensor cannot be assigned to.
new TrainState(tf, { x });

(await restore('a', { like: { x } })).x satisfies tf.Tensor;
(await restore('a', { like: [jax.numpy.zeros([1])] }))[0] satisfies jax.Array;
