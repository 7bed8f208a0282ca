import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import * as tf from '@tensorflow/tfjs';
import { inspect, restore } from 'tensorkeep';
import { expect, test } from 'vitest';
import { writeTfjs } from '../formats/tfjs-files.js';
import { expectSame, noise } from '../support/data.js';
import { scratch } from '../support/files.js';

tf.enableProdMode();

/** Compares a restore with what TensorFlow.js's own loader gives. */
async function expectWeights(directory, manifest) {
  const load = tf.io.weightsLoaderFactory(async (paths) =>
    paths.map((path) => Uint8Array.from(readFileSync(path)).buffer),
  );
  const [theirs, ours] = [await load(manifest, directory), await restore(directory)];
  expect(Object.keys(ours)).toEqual(Object.keys(theirs));
  for (const [name, weight] of Object.entries(theirs)) {
    expect([ours[name].dtype, ours[name].shape], name).toEqual([weight.dtype, weight.shape]);
    expectSame(ours[name].data, weight.dataSync());
  }
}

test.each([4 * 2 ** 20, 100_001])('a layers model in shards of %i bytes', async (shardBytes) => {
  const directory = scratch();
  const layers = [
    tf.layers.dense({ units: 1100, inputShape: [1200] }),
    tf.layers.batchNormalization(),
  ];
  let saved = {};
  await tf
    .sequential({ layers })
    .save(tf.io.withSaveHandler(async (artifacts) => (saved = artifacts)));
  const { weightSpecs, weightData, ...model } = saved;
  await expectWeights(
    directory,
    writeTfjs(directory, model, [[weightSpecs, new Uint8Array(weightData)]], shardBytes),
  );
  expect(await inspect(join(directory, 'model.json'))).toMatchObject({
    format: 'tfjs',
    metadata: {
      format: 'layers-model',
      modelTopology: JSON.parse(JSON.stringify(model.modelTopology)),
    },
  });
});

// Only the Python converter quantizes, so these specs and bytes are the test's own.
test.each([3, 171, 2 ** 20])(
  'a quantized graph model in shards of %i bytes',
  async (shardBytes) => {
    const directory = scratch();
    const { specs, data } = await tf.io.encodeWeights({
      flags: tf.tensor([true, false, true]),
      'dense/kernel': tf.randomNormal([6, 11]),
      complex: tf.complex([1, 2, 3], [4, 5, 6]),
      scalar: tf.scalar(7, 'int32'),
    });
    const scaled = (dtype, stored) => ({
      name: `${dtype} as ${stored}`,
      shape: stored === 'uint8' ? [16, 16] : [128],
      dtype,
      quantization: { dtype: stored, min: -3.5, scale: dtype === 'int32' ? 0.25 : 0.0137 },
    });
    const quantized = ['float32', 'int32'].flatMap((dtype) => [
      scaled(dtype, 'uint8'),
      scaled(dtype, 'uint16'),
    ]);
    quantized.push({
      name: 'halves',
      shape: [128],
      dtype: 'float32',
      quantization: { dtype: 'float16' },
    });
    const finite = noise(5 * 256).map((byte, i) => (i >= 1024 && i % 2 ? byte & 0xbf : byte));
    const groups = [
      [specs, new Uint8Array(data)],
      [quantized, finite],
    ];
    await expectWeights(
      directory,
      writeTfjs(directory, { format: 'graph-model' }, groups, shardBytes),
    );
  },
);

test('strings, whose size only the shards tell, and the weights after them', async () => {
  const directory = scratch();
  const text = [
    ['a', 'é'],
    ['', 'word'],
  ];
  const { specs, data } = await tf.io.encodeWeights({
    text: tf.tensor(text),
    after: tf.tensor([1, 2]),
  });
  writeTfjs(directory, {}, [[specs, new Uint8Array(data)]], 7);
  const { text: ours, after } = await restore(directory);
  expect([ours, [...after.data]]).toEqual([text, [1, 2]]);
});
