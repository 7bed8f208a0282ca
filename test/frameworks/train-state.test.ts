import * as tf from '@tensorflow/tfjs';
import { CheckpointManager, inspect, restore } from 'tensorkeep';
import { TrainState } from 'tensorkeep/tfjs';
import { expect, test } from 'vitest';
import { expectFailure } from '../support/data.js';
import { dataFilesIn, flipBit, freshPath } from '../support/files.js';
import { saved, saveHundredTimes } from './support.js';

tf.enableProdMode();
await tf.setBackend('cpu');

const x = tf.randomNormal([8, 3], 0, 1, 'float32', 1);
const y = x.sum(1, true).sin();

/** Each has other generated names and other random weights. */
function newModel(optimizer = tf.train.adam(0.01), units = 4) {
  const kernelConstraint = tf.constraints.unitNorm({});
  const model = tf.sequential({
    layers: [
      tf.layers.dense({ inputShape: [3], units, activation: 'tanh', kernelConstraint }),
      tf.layers.batchNormalization(),
      tf.layers.activation({ activation: 'relu' }),
      tf.layers.dense({ units: 1 }),
    ],
  });
  if (optimizer) model.compile({ optimizer, loss: 'meanSquaredError' });
  return model;
}

async function train(model, steps) {
  for (let i = 0; i < steps; i++) await model.trainOnBatch(x, y);
  return model;
}

const weights = (model) => model.getWeights().map((w) => w.arraySync());
const savedModel = (model) => saved(new TrainState(tf, model).tree());

test.each(
  Object.entries({
    sgd: () => tf.train.sgd(0.05),
    momentum: () => tf.train.momentum(0.05, 0.9, true),
    adagrad: () => tf.train.adagrad(0.05),
    adadelta: () => tf.train.adadelta(0.5),
    rmsprop: () => tf.train.rmsprop(0.01, 0.9, 0.5),
    'centered rmsprop': () => tf.train.rmsprop(0.01, 0.9, 0.5, undefined, true),
    adam: () => tf.train.adam(0.01),
    adamax: () => tf.train.adamax(0.01, 0.9, 0.999, undefined, 0.1),
  }),
)('%s goes on bit for bit in another instance', async (_, newOptimizer) => {
  const path = freshPath();
  const original = await train(newModel(newOptimizer()), 30);
  const commit = new TrainState(tf, original).save(path);
  await train(original, 5);
  await commit;

  const resumed = newModel(newOptimizer());
  await new TrainState(tf, resumed).restore(path);
  expect(weights(await train(resumed, 5))).toEqual(weights(original));
  expect(resumed.optimizer.iterations).toBe(35);
  expect(await restore(await savedModel(resumed))).toEqual(
    await restore(await savedModel(original)),
  );
});

test('a checkpoint from before the first step empties the slots again', async () => {
  const model = newModel();
  const path = await savedModel(model);
  const before = tf.memory().numTensors;
  const expected = weights(await train(model, 3));
  await new TrainState(tf, model).restore(path);
  expect(tf.memory().numTensors).toBe(before);
  expect(weights(await train(model, 3))).toEqual(expected);
});

test('100 saves and 10 restores leave the counts as they were', async () => {
  const state = new TrainState(tf, await train(newModel(tf.train.momentum(0.1, 0.9)), 1));
  const before = tf.memory().numTensors;
  const paths = await saveHundredTimes(() => state.tree());
  for (const path of paths.slice(-10)) await state.restore(path);
  expect(tf.memory().numTensors).toBe(before);
});

test('a learning rate that a schedule has changed is restored', async () => {
  const original = newModel(tf.train.sgd(0.1));
  original.optimizer.setLearningRate(0.003);
  const resumed = newModel(tf.train.sgd(0.1));
  await new TrainState(tf, resumed).restore(await savedModel(original));
  expect(weights(await train(resumed, 1))).toEqual(weights(await train(original, 1)));
});

test('keys hold no generated name, in nested, bidirectional and frozen layers too', async () => {
  const build = () => {
    const input = tf.input({ shape: [2, 3] });
    const layer = tf.layers.simpleRNN({ units: 3, useBias: false });
    const both = tf.layers.bidirectional({ layer, mergeMode: 'sum' }).apply(input);
    const head = tf.sequential({ layers: [tf.layers.dense({ inputShape: [3], units: 1 })] });
    return tf.model({ inputs: input, outputs: head.apply(both) });
  };
  const original = build();
  const path = await savedModel(original);
  expect((await inspect(path)).tensors.map(({ path }) => path)).toEqual([
    'model[0].kernel',
    'model[0].recurrent_kernel',
    'model[0].kernel_1',
    'model[0].recurrent_kernel_1',
    'model[1][0].kernel',
    'model[1][0].bias',
  ]);
  const other = build();
  other.layers[1].forwardLayer.trainable = false;
  await new TrainState(tf, other).restore(path);
  const input = tf.randomNormal([1, 2, 3]);
  expect(other.predict(input).arraySync()).toEqual(original.predict(input).arraySync());
});

test('bare variables resume with optimizer.minimize(), from a manager', async () => {
  const begin = () => {
    const variables = { w: tf.variable(tf.randomNormal([3, 1])), b: [tf.variable(tf.scalar(0))] };
    const optimizer = tf.train.adam(0.1);
    const loss = () => x.matMul(variables.w).add(variables.b[0]).sub(y).square().mean();
    const step = () => optimizer.minimize(loss, true).arraySync();
    return { step, state: new TrainState(tf, variables, optimizer) };
  };
  const manager = await CheckpointManager.open(freshPath());
  const [original, resumed] = [begin(), begin()];
  expect(await original.state.resume(manager)).toBeUndefined();
  original.step();
  await manager.save(1, { ...original.state.tree(), epoch: 0 });
  expect(await resumed.state.resume(manager)).toBe(1);
  expect([1, 2, 3].map(resumed.step)).toEqual([1, 2, 3].map(original.step));
  await manager.close();
});

test("the framework's own getWeights() names restored slots after the new weights", async () => {
  const model = newModel();
  await new TrainState(tf, model).restore(await savedModel(await train(newModel(), 1)));
  expect((await model.optimizer.getWeights())[1].name).toBe(`${model.weights[0].name}/m`);
});

test('with null for the optimizer, the weights are restored alone', async () => {
  const original = await train(newModel(), 2);
  const model = newModel(tf.train.sgd(0.1));
  await new TrainState(tf, model, null).restore(await savedModel(original));
  expect([weights(model), model.optimizer.iterations]).toEqual([weights(original), 0]);
});

const frozen = (model) => {
  model.layers[0].trainable = false;
  return model;
};

test.each([
  ['another width', () => newModel(undefined, 5), /model\[0\]\.kernel.*\[3, 4\].*\[3, 5\]/],
  ['another optimizer', () => newModel(tf.train.sgd(0.1)), /has RMSProp, the model SGD/],
  ['no optimizer', () => newModel(null), /compile it first/],
  ['other slots', () => newModel(tf.train.rmsprop(0.1, 0.9, 0, undefined, true)), /values\.mg/],
  ['a frozen layer', () => frozen(newModel(tf.train.rmsprop(0.1))), /freeze the same layers/],
])('a model with %s is refused, and not touched', async (_, build, message) => {
  const path = await savedModel(await train(newModel(tf.train.rmsprop(0.01)), 1));
  const model = build();
  const before = weights(model);
  await expectFailure(new TrainState(tf, model).restore(path), 'MISMATCH', message);
  expect(weights(model)).toEqual(before);
});

test('a damaged checkpoint does not touch the model', async () => {
  const path = await savedModel(newModel(undefined, 500));
  flipBit(`${path}/${dataFilesIn(path)[0]}`, 100);
  const model = newModel(undefined, 500);
  const before = weights(model);
  await expectFailure(new TrainState(tf, model).restore(path), 'CORRUPT', /./);
  expect(weights(model)).toEqual(before);
});

test('what it cannot save or load is refused', async () => {
  class Lion extends tf.Optimizer {
    static className = 'Lion';
  }
  const model = newModel();
  const state = new TrainState(tf, model);
  await expectFailure(() => new TrainState(tf, model, new Lion()), 'UNSUPPORTED', /not Lion/);
  await expectFailure(() => new TrainState(tf, model, 'adam'), 'INVALID_ARGUMENT', /Optimizer/);
  await expectFailure(() => new TrainState(tf, { x }), 'INVALID_ARGUMENT', /variables/);
  await expectFailure(() => new TrainState(model), 'INVALID_ARGUMENT', /@tensorflow\/tfjs/);
  await expectFailure(() => state.load({ params: {} }), 'MISMATCH', /no key "model"/);
  await expectFailure(() => state.load(state.tree()), 'INVALID_ARGUMENT', /without a template/);
});
