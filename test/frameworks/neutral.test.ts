import { Tensor as HubTensor } from '@huggingface/transformers';
import * as jax from '@jax-js/jax';
import * as tf from '@tensorflow/tfjs';
import ort from 'onnxruntime-node';
import { registerAdapter, restore, save, tensor } from 'tensorkeep';
import { jaxAdapter } from 'tensorkeep/jax';
import { onnxAdapter } from 'tensorkeep/onnx';
import { TrainState, tfjsAdapter } from 'tensorkeep/tfjs';
import { expect, test } from 'vitest';
import { describe, python } from '../orbax/python.js';
import { outputOf } from '../support/child.js';
import { expectFailure } from '../support/data.js';
import { freshPath } from '../support/files.js';
import { plain, saved } from './support.js';

tf.enableProdMode();
await tf.setBackend('cpu');

const values = {
  w: tensor(Float32Array.of(1.5, -2, 3, 4, 5, 6), { shape: [2, 3] }),
  count: tensor(Int32Array.of(-7), { shape: [] }),
  mask: tensor(Uint8Array.of(1, 0, 1), { dtype: 'bool' }),
};
const mapValues = (tree, map) =>
  Object.fromEntries(Object.entries(tree).map(([key, leaf]) => [key, map(leaf)]));

const makers = {
  jax: ({ dtype, shape, data }) =>
    jax.numpy.array(dtype === 'bool' ? Int32Array.from(data) : data, { shape, dtype }),
  tfjs: ({ dtype, shape, data }) => tf.tensor(data, shape, dtype),
  ort: ({ dtype, shape, data }) => new ort.Tensor(dtype, data, shape),
  transformers: ({ dtype, shape, data }) => new HubTensor(dtype, data, shape),
};
const states = Object.values(makers).map((make) => mapValues(values, make));
const read = (t) => [t.constructor, t.dtype ?? t.type, t.shape ?? t.dims, [...valuesOf(t)]];
const valuesOf = (t) => (t.ref ?? t).dataSync?.() ?? t.data;

// Adapters cannot be unregistered, so this comes first.
test('without its adapter, a tensor is refused with the name of the adapter', async () => {
  const path = await saved(values);
  const cases = [
    [states[0], /jaxAdapter.*tensorkeep\/jax|tensorkeep\/jax.*jaxAdapter/],
    [states[1], /tfjsAdapter/],
    [mapValues(states[1], (t) => t.variable()), /tfjsAdapter/],
    [states[2], /onnxAdapter/],
    [states[3], /onnxAdapter/],
  ];
  for (const [state, hint] of cases) {
    await expectFailure(() => save(freshPath(), state), 'INVALID_ARGUMENT', hint);
    await expect(restore(path, { like: state })).rejects.toThrow(hint);
    await expect(restore(path, { into: state })).rejects.toThrow(hint);
  }
  const model = tf.sequential({ layers: [tf.layers.dense({ inputShape: [1], units: 1 })] });
  for (const part of [model, tf.train.adam()]) {
    expect(() => save(freshPath(), { part })).toThrow(/TrainState/);
  }
});

const saveAll = () => {
  for (const adapter of [jaxAdapter(jax), tfjsAdapter(tf), onnxAdapter()]) registerAdapter(adapter);
  return Promise.all(states.map((state) => saved(state)));
};

test('what one framework saved restores in every other', async () => {
  for (const path of await saveAll()) {
    for (const like of states) {
      expect(mapValues(await restore(path, { like }), read)).toEqual(mapValues(like, read));
    }
  }
});

test('it restores in a process without frameworks, which the adapters do not load', async () => {
  const paths = await saveAll();
  const output = await outputOf(
    { paths },
    `import { createRequire } from 'node:module';
    for (const name of ['jax', 'tfjs', 'onnx']) await import('tensorkeep/' + name);
    const loaded = Object.keys(createRequire(import.meta.url).cache);
    assert.deepEqual(loaded.filter((file) => /tensorflow|onnxruntime/.test(file)), []);
    const trees = await Promise.all(paths.map((path) => restore(path)));
    console.log(JSON.stringify(trees.map((tree) => Object.values(tree).map(${plain}))));`,
  );
  expect(JSON.parse(output)).toEqual(paths.map(() => Object.values(values).map(plain)));
});

test('it restores in Orbax, and so does a model with its optimizer', async () => {
  const paths = await saveAll();
  const model = tf.sequential({ layers: [tf.layers.dense({ inputShape: [3], units: 1 })] });
  model.compile({ optimizer: 'adam', loss: 'meanSquaredError' });
  await model.trainOnBatch(states[1].w, tf.ones([2, 1]));
  const { path } = await new TrainState(tf, model).save(freshPath());

  const [trained, ...results] = python('restore', { paths: [path, ...paths] });
  expect(results).toEqual(paths.map(() => ({ tree: mapValues(values, describe) })));
  const digest = (t) => describe({ dtype: t.dtype, shape: t.shape, data: t.dataSync() });
  const [kernel, bias] = model.getWeights().map(digest);
  const m = digest(model.optimizer.accumulatedFirstMoment[0].variable);
  expect(trained.tree).toMatchObject({
    model: [{ kernel, bias }],
    optimizer: { iterations: 1, slots: [{ weight: 'model[0].kernel', values: { m } }, {}] },
  });
});
