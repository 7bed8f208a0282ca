import * as jaxJs from '@jax-js/jax';
import * as tf from '@tensorflow/tfjs';
import { atEnd, CheckpointManager, everyNSteps, onPreemption } from 'tensorkeep';

const [params, step] = [{ w: jaxJs.numpy.zeros([4]) }, 1];

tf.enableProdMode();
await tf.setBackend('cpu');
const withHead = (units) =>
  tf.sequential({
    layers: [tf.layers.dense({ inputShape: [3], units: 4 }), tf.layers.dense({ units })],
  });
const [model, withNewHead, loss] = [withHead(1), withHead(2), 'meanSquaredError'];
model.compile({ optimizer: 'adam', loss });
const [x, y] = [tf.ones([8, 3]), tf.ones([8, 1])];
