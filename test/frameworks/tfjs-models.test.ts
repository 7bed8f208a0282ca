// Whole models: the IO handlers, fit(), layers' names and fine-tuning.
import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import * as tf from '@tensorflow/tfjs';
import {
  atEnd,
  bestN,
  CheckpointManager,
  convert,
  everyNSteps,
  exportSafetensors,
  inspect,
  onPreemption,
  restore,
} from 'tensorkeep';
import { checkpointHandler, modelJsonHandler, TrainState } from 'tensorkeep/tfjs';
import { describe, expect, test } from 'vitest';
import { expectFailure } from '../support/data.js';
import { dataFilesIn, flipBit, freshPath } from '../support/files.js';
import { catchWarnings } from '../support/runs.js';
import { saved } from './support.js';

tf.enableProdMode();
await tf.setBackend('cpu');

const x = tf.randomNormal([8, 3], 0, 1, 'float32', 1);
const y = x.sin();
const weights = (model) => model.getWeights().map((w) => w.arraySync());
const savedModel = (model) => saved(new TrainState(tf, model).tree());

/** Each layer is a name, or the settings in which it differs. */
function newModel(layers = [{}, {}], optimizer = tf.train.momentum(0.05, 0.9)) {
  const dense = (layer) =>
    tf.layers.dense({ inputShape: [3], units: 3, ...(layer.length ? { name: layer } : layer) });
  const model = tf.sequential({ layers: layers.map(dense) });
  model.compile({ optimizer, loss: 'meanSquaredError' });
  return model;
}

async function train(model, epochs, more = {}) {
  await model.fit(x, y, { epochs, shuffle: false, verbose: 0, ...more });
  return model;
}

describe.each([checkpointHandler, modelJsonHandler])('%o', (handler) => {
  test('keeps the architecture, the optimizer and the notes', async () => {
    const [path, original] = [freshPath(), await train(newModel(), 3)];
    original.setUserDefinedMetadata({ labels: ['é'] });
    await original.save(handler(path), { includeOptimizer: true });
    const loaded = await tf.loadLayersModel(handler(path));
    expect(loaded.getUserDefinedMetadata()).toEqual({ labels: ['é'] });
    expect(weights(await train(loaded, 3))).toEqual(weights(await train(original, 3)));
  });

  test('replaces a model only if told to', async () => {
    const [path, second] = [freshPath(), newModel([{}])];
    await newModel().save(handler(path));
    await expectFailure(second.save(handler(path)), 'ALREADY_EXISTS', /overwrite: true/);
    await second.save(handler(path, { overwrite: true }));
    expect(weights(await tf.loadLayersModel(handler(path)))).toEqual(weights(second));
  });
});

test("TensorFlow.js's own loader for browsers reads an export, and so does convert", async () => {
  const [path, copy, model] = [freshPath(), freshPath(), await train(newModel(), 1)];
  await model.save(modelJsonHandler(path), { includeOptimizer: true });
  expect(readdirSync(path).sort()).toEqual(['model.json', 'weights.bin']);
  const fetchFunc = async (url) => new Response(readFileSync(join(path, url.split('/').at(-1))));
  const fetched = await tf.loadLayersModel(
    tf.io.http('http://localhost/model.json', { fetchFunc }),
  );
  await convert(path, copy);
  const converted = await tf.loadLayersModel(checkpointHandler(copy));
  const expected = weights(await train(model, 2));
  for (const other of [fetched, converted])
    expect(weights(await train(other, 2))).toEqual(expected);
});

test('an export never replaces safetensors, and a checkpoint takes no cast', async () => {
  const path = freshPath();
  await exportSafetensors(path, { w: new Float32Array(4) }, { maxShardBytes: 1000 });
  const replacing = newModel().save(modelJsonHandler(path, { overwrite: true }));
  await expectFailure(replacing, 'ALREADY_EXISTS', /safetensors.*would be lost/);
  expect(() => checkpointHandler(path, { cast: 'bfloat16' })).toThrow(/cast/);
});

test('weights of every dtype keep their values, also when they are out of line or empty', async () => {
  const values = {
    flags: tf.tensor([1, 0, 1], [3], 'bool'),
    1: tf.tensor([1.5]),
    none: tf.zeros([0, 2]),
    count: tf.scalar(7, 'int32'),
    wave: tf.complex([1], [2]),
  };
  const named = ['flags', 1, 'none', 'count', 'wave'].map((key) => ({
    name: `${key}`,
    tensor: values[key],
  }));
  const { data: weightData, specs: weightSpecs } = await tf.io.encodeWeights(named);
  const handler = checkpointHandler(freshPath());
  await handler.save({ modelTopology: {}, weightData, weightSpecs });
  const loaded = await handler.load();
  const back = tf.io.decodeWeights(loaded.weightData, loaded.weightSpecs);
  for (const { name, tensor } of named) expect(String(back[name])).toBe(String(tensor));
});

test('damage, and a checkpoint with no architecture, are named', async () => {
  const [path, model] = [freshPath(), newModel([{ units: 500 }])];
  await model.save(checkpointHandler(path));
  flipBit(join(path, dataFilesIn(path)[0]), 100);
  await expectFailure(tf.loadLayersModel(checkpointHandler(path)), 'CORRUPT', /checksum/);
  const bare = checkpointHandler(await savedModel(model));
  await expectFailure(tf.loadLayersModel(bare), 'MISMATCH', /no architecture.*TrainState/);
});

describe('fit', () => {
  async function fitOn(path, model, epochs, options, onEpochBegin = () => {}) {
    await using manager = await CheckpointManager.open(path, options);
    const { initialEpoch, callbacks } = await new TrainState(tf, model).resumeFit(manager);
    await train(model, epochs, { initialEpoch, callbacks: [...callbacks, { onEpochBegin }] });
    return { initialEpoch, steps: manager.steps, loss: manager.metrics(manager.latestStep).loss };
  }

  test('goes on at the right epoch, and ends as an unbroken one does', async () => {
    const [path, first, second, unbroken] = [freshPath(), newModel(), newModel(), newModel()];
    unbroken.setWeights(first.getWeights());
    const options = {
      saveWhen: [everyNSteps(2)],
      keep: [bestN(9, { metric: 'loss', mode: 'min' })],
    };
    expect(await fitOn(path, first, 5, options)).toMatchObject({ initialEpoch: 0, steps: [2, 4] });
    const { history } = await unbroken.fit(x, y, { epochs: 6, shuffle: false, verbose: 0 });
    const expected = { initialEpoch: 4, steps: [2, 4, 6], loss: history.loss[5] };
    expect(await fitOn(path, second, 6, options)).toEqual(expected);
    expect(weights(second)).toEqual(weights(unbroken));
  });

  test.each([
    [4, [2, 4]],
    [5, [2, 4, 5]],
  ])('tells atEnd() of the last of %i epochs', async (epochs, steps) => {
    const options = { saveWhen: [everyNSteps(2), atEnd()] };
    expect((await fitOn(freshPath(), newModel(), epochs, options)).steps).toEqual(steps);
  });

  test('leaves the last step alone if another callback has saved it', async () => {
    const model = newModel();
    await using manager = await CheckpointManager.open(freshPath(), { saveWhen: [atEnd()] });
    const state = new TrainState(tf, model);
    const { callbacks } = await state.resumeFit(manager);
    const onEpochEnd = (epoch) =>
      void manager.save(epoch + 1, state.tree(), { metrics: { own: 1 } });
    await train(model, 2, { callbacks: [...callbacks, { onEpochEnd }] });
    expect([manager.steps, manager.metrics(2)]).toEqual([[1, 2], { own: 1 }]);
  });

  test('stops after the epoch in which it is preempted', async () => {
    const preempt = (epoch) => void (epoch === 2 && process.kill(process.pid, 'SIGUSR2'));
    const options = { saveWhen: [onPreemption(['SIGUSR2'])] };
    expect((await fitOn(freshPath(), newModel(), 50, options, preempt)).steps).toEqual([3]);
  });
});

describe('layers', () => {
  /** Two branches of one shape, which come among the layers in the order of `names`. */
  function branches(names, optimizer = tf.train.adam(0.01)) {
    const input = tf.input({ shape: [3] });
    const activations = { a: 'tanh', b: 'sigmoid' };
    const parts = names.map((name) =>
      tf.layers.dense({ name, units: 3, activation: activations[name] }).apply(input),
    );
    const model = tf.model({ inputs: input, outputs: tf.layers.add().apply(parts) });
    model.compile({ optimizer, loss: 'meanSquaredError' });
    return model;
  }
  const byName = (model) => ['a', 'b'].map((name) => weights(model.getLayer(name)));

  test('go by the names that the user gave them, and so do their slots', async () => {
    const [original, swapped] = [await train(branches(['a', 'b']), 3), branches(['b', 'a'])];
    const path = await savedModel(original);
    await new TrainState(tf, swapped).restore(path);
    expect(byName(await train(swapped, 3))).toEqual(byName(await train(original, 3)));
    const withOwnLoop = new TrainState(tf, swapped, swapped.optimizer);
    await expectFailure(withOwnLoop.restore(path), 'MISMATCH', /another order/);
  });

  test('with other names are refused, and with a name on one side go by position', async () => {
    const original = newModel(['a', {}]);
    const path = await savedModel(original);
    const renamed = new TrainState(tf, newModel(['c', 'b'])).restore(path);
    await expectFailure(renamed, 'MISMATCH', /layer "c" is only in the model/);
    const model = newModel([{}, 'b']);
    await new TrainState(tf, model).restore(path);
    expect(weights(model)).toEqual(weights(original));
  });

  test('in a checkpoint with no names go by position', async () => {
    const [original, model] = [newModel(['a', 'b']), newModel(['a', 'b'])];
    const { layerNames, ...tree } = new TrainState(tf, original).tree();
    expect(layerNames).toEqual({ 'model[0]': 'a', 'model[1]': 'b' });
    await new TrainState(tf, model).restore(await saved(tree));
    expect(weights(model)).toEqual(weights(original));

    const template = newModel(['a', 'b']);
    const into = { ...new TrainState(tf, template, null).tree() };
    await restore(await saved({ model: tree.model }), { into });
    expect(weights(template)).toEqual(weights(original));
  });

  test('go by names that are only like generated ones', async () => {
    const [original, model] = [newModel(['dense1', 'dense2']), newModel(['dense2', 'dense1'])];
    await new TrainState(tf, model).restore(await savedModel(original));
    expect(weights(model.layers[0])).toEqual(weights(original.layers[1]));
  });

  test('keep their places behind one that was replaced', async () => {
    const [original, model] = [newModel(['stem', {}, {}]), newModel(['new_stem', {}, {}])];
    await new TrainState(tf, model).restore(await savedModel(original), { partial: () => {} });
    expect(weights(model).slice(2)).toEqual(weights(original).slice(2));
  });

  test('have no names on record where TensorFlow.js generated them', async () => {
    const input = tf.input({ shape: [2, 2, 3] });
    const inner = tf.input({ shape: [3] });
    const outputs = [
      tf.layers.conv2d({ filters: 3, kernelSize: 2 }),
      tf.layers.flatten(),
      newModel(),
      tf.model({ inputs: inner, outputs: tf.layers.batchNormalization().apply(inner) }),
    ].reduce((flow, layer) => layer.apply(flow), input);
    const path = await savedModel(tf.model({ inputs: input, outputs }));
    expect(Object.keys((await inspect(path)).tree)).toEqual(['model']);
  });

  test.each([
    ['another width', [{}, {}], [{}, { units: 5 }]],
    ['another name', ['base', 'head'], ['base', 'new_head']],
  ])('are fine-tuned under a head with %s', async (_, before, after) => {
    const [original, model] = [await train(newModel(before), 1), newModel(after, 'adam')];
    const [path, head] = [await savedModel(original), weights(model.layers[1])];
    const reports = [];
    await new TrainState(tf, model).restore(path, { partial: (report) => reports.push(report) });
    expect(reports).toEqual([{ missing: ['model[1]'], unused: ['model[1]'] }]);
    expect(weights(model)).toEqual([...weights(original.layers[0]), ...head]);
    expect(model.optimizer.iterations).toBe(0);
  });

  test('that are left out are warned of, and one must fit', async () => {
    const path = await savedModel(newModel(['base', 'head']));
    const warnings = catchWarnings();
    new TrainState(tf, newModel(['base'])).load(await restore(path), { partial: true });
    await new Promise(setImmediate);
    expect(warnings).toEqual([expect.stringMatching(/"head" is only in the checkpoint/)]);
    const stranger = new TrainState(tf, newModel(['other'])).restore(path, { partial: true });
    await expectFailure(stranger, 'MISMATCH', /no layer in common/);
  });
});
