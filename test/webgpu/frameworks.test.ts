import { registerAdapter, restore, save } from 'tensorkeep';
import { jaxAdapter } from 'tensorkeep/jax';
import { TrainState, tfjsAdapter } from 'tensorkeep/tfjs';
import { expect, test } from 'vitest';
import { failToSave, plain, saved, saveHundredTimes } from '../frameworks/support.js';
import { freshPath } from '../support/files.js';
import './gpu.js';

// They look for navigator.gpu as they load.
const jax = await import('@jax-js/jax');
const tf = await import('@tensorflow/tfjs');
await import('@tensorflow/tfjs-backend-webgpu');
await jax.init('webgpu');
jax.defaultDevice('webgpu');
await tf.setBackend('webgpu');
tf.env().set('WEBGPU_CPU_FORWARD', false);
registerAdapter(jaxAdapter(jax));
registerAdapter(tfjsAdapter(tf));
const np = jax.numpy;

const usedGpu = ({ bytesByDevice }) => Object.keys(bytesByDevice).map((id) => id.split(':')[0]);

test('jax-js arrays are read on the device, lazy and strided ones too', async () => {
  const grid = np.arange(6).astype(np.float32).reshape([2, 3]);
  const tree = {
    turned: grid.ref.transpose(),
    row: grid.ref.slice(1),
    mask: grid.greater(2),
    ints: np.arange(3).mul(-1),
  };
  const report = await save(freshPath(), tree);
  expect(usedGpu(report)).toEqual(['webgpu']);
  expect(Object.values(await restore(report.path)).map(plain)).toEqual([
    ['float32', [3, 2], [0, 3, 1, 4, 2, 5]],
    ['float32', [3], [3, 4, 5]],
    ['bool', [2, 3], [0, 0, 0, 1, 1, 1]],
    ['int32', [3], [0, -1, -2]],
  ]);
  await failToSave(tree);
  expect(Object.values(tree).map(({ refCount }) => refCount)).toEqual([1, 1, 1, 1]);
  const { turned, mask } = await restore(report.path, { like: tree });
  expect([turned.device, await turned.jsAsync(), (await mask.jsAsync())[1]]).toEqual([
    'webgpu',
    [
      [0, 3],
      [1, 4],
      [2, 5],
    ],
    [true, true, true],
  ]);
});

test('100 saves of jax-js arrays whose buffers are recycled at once each hold their own values', async () => {
  let w = np.arange(2000).astype(np.float32);
  const seen = [];
  const paths = await saveHundredTimes(() => {
    w = w.add(1);
    seen.push(w);
    return { w };
  });
  expect(seen.map(({ refCount }) => refCount)).toEqual([...Array(99).fill(0), 1]);
  for (const [i, path] of paths.entries())
    expect((await restore(path)).w.data[1999]).toBe(2000 + i);
});

test('TensorFlow.js tensors are read on the device, after the kernels that make them', async () => {
  const x = tf.tensor([1, 2, 3]).mul(2);
  const tree = { x, mask: x.greater(3), ints: x.cast('int32'), pairs: tf.complex(x, x.neg()) };
  const { numTensors } = tf.memory();
  const report = await save(freshPath(), tree);
  await failToSave(tree);
  expect([usedGpu(report), tf.memory().numTensors]).toEqual([['webgpu'], numTensors]);
  expect(Object.values(await restore(report.path)).map(plain)).toEqual([
    ['float32', [3], [2, 4, 6]],
    ['bool', [3], [0, 1, 1]],
    ['int32', [3], [2, 4, 6]],
    ['complex64', [3], [2, -2, 4, -4, 6, -6]],
  ]);
  expect(await (await restore(report.path, { like: tree })).x.add(1).array()).toEqual([3, 5, 7]);
  expect(plain(await restore(await saved(tf.tensor([5]))))).toEqual(['float32', [1], [5]]); // Not uploaded yet.
});

test('100 saves of a TensorFlow.js variable leak nothing, and each holds its own values', async () => {
  const w = tf.tidy(() => tf.zeros([2000]).add(0).variable());
  const counts = () => [tf.memory().numTensors, tf.memory().numDataBuffers];
  const before = counts();
  const paths = await saveHundredTimes(() => {
    tf.tidy(() => void w.assign(w.add(1)));
    return { w };
  });
  expect(counts()).toEqual(before);
  for (const [i, path] of paths.entries()) expect((await restore(path)).w.data[1999]).toBe(i + 1);
});

test('a TensorFlow.js model with Adam resumes bit for bit', async () => {
  const [x, y] = [
    tf.tensor([
      [1, 2],
      [3, 5],
    ]),
    tf.tensor([[1], [0]]),
  ];
  const build = () => {
    const model = tf.sequential({ layers: [tf.layers.dense({ units: 1, inputShape: [2] })] });
    model.compile({ optimizer: 'adam', loss: 'meanSquaredError' });
    return model;
  };
  const train = async (model) => [await model.trainOnBatch(x, y), await model.trainOnBatch(x, y)];
  const [first, second] = [build(), build()];
  await train(first);
  const commit = new TrainState(tf, first).save(freshPath());
  const unbroken = await train(first);
  await new TrainState(tf, second).restore((await commit).path);
  expect(await train(second)).toEqual(unbroken);
});
