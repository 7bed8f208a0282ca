// Restoring into a framework's tensors with no template.
import * as jax from '@jax-js/jax';
import * as tf from '@tensorflow/tfjs';
import * as ort from 'onnxruntime-node';
import { fromNumbers, restore } from 'tensorkeep';
import { jaxAdapter } from 'tensorkeep/jax';
import { onnxAdapter } from 'tensorkeep/onnx';
import { tfjsAdapter } from 'tensorkeep/tfjs';
import { expect, test } from 'vitest';
import { expectFailure } from '../support/data.js';
import { saved } from './support.js';

tf.enableProdMode();
await tf.setBackend('cpu');

const w = fromNumbers([1, 2], { dtype: 'float32', shape: [2, 1] });
const half = fromNumbers([0.5], { dtype: 'bfloat16' });
const tree = { w, tied: w, half, rng: new Uint32Array([7]), step: 3 };

test.each([
  ['TensorFlow.js', tfjsAdapter(tf), tf.Tensor, (t) => t.dataSync()],
  ['jax-js', jaxAdapter(jax), jax.Array, (t) => t.dataSync()],
  ['ONNX Runtime', onnxAdapter(ort.Tensor), ort.Tensor, (t) => t.data],
])('each Tensor becomes one of %s, and the rest stays', async (_, as, Class, valuesOf) => {
  const path = await saved(tree);
  const back = await restore(path, { as, cast: 'float32' });
  expect([back.w instanceof Class, back.tied === back.w]).toEqual([true, true]);
  expect([back.w, back.tied, back.half].map((t) => [...valuesOf(t)])).toEqual([
    [1, 2],
    [1, 2],
    [0.5],
  ]);
  expect([back.rng, back.step]).toEqual([tree.rng, 3]);
  await expectFailure(
    restore(path, { as }),
    'INVALID_ARGUMENT',
    /failed at half.*bfloat16.*with cast/,
  );
});

test('a restore that fails leaves no tensor behind', async () => {
  const [path, before] = [await saved(tree), tf.memory().numTensors];
  await expectFailure(restore(path, { as: tfjsAdapter(tf) }), 'INVALID_ARGUMENT', /with cast/);
  expect(tf.memory().numTensors).toBe(before);
});

test('a template beside it, and an adapter that cannot make tensors, are refused', async () => {
  const path = await saved(tree);
  await expectFailure(
    restore(path, { as: tfjsAdapter(tf), like: tree }),
    'INVALID_ARGUMENT',
    /without a template/,
  );
  await expectFailure(restore(path, { as: onnxAdapter() }), 'INVALID_ARGUMENT', /ort.Tensor/);
});
