import * as tf from '@tensorflow/tfjs';
import { expectFailure } from '../support/data.js';
import '@tensorflow/tfjs-backend-wasm';
import { registerAdapter, restore, save, tensor } from 'tensorkeep';
import { tfjsAdapter } from 'tensorkeep/tfjs';
import { beforeEach, describe, expect, test } from 'vitest';
import { freshPath } from '../support/files.js';
import { failToSave, plain, saved, saveHundredTimes } from './support.js';

tf.enableProdMode();
registerAdapter(tfjsAdapter(tf));

function counts() {
  const { numTensors, numDataBuffers, numBytes } = tf.memory();
  return { numTensors, numDataBuffers, numBytes, inBackend: tf.backend().numDataIds() };
}
const read = (t) => [t instanceof tf.Tensor, t.dtype, t.shape, [...t.dataSync()]];

describe.each(['cpu', 'wasm'])('on %s', (backend) => {
  beforeEach(async () => {
    expect(await tf.setBackend(backend)).toBe(true);
  });

  test('every dtype, and views, are stored plainly and come back as tensors', async () => {
    const matrix = tf.tensor([1, 2, 3, 4, 5, 6], [3, 2]);
    const state = [
      matrix.slice(1, 2),
      matrix.transpose(),
      tf.tensor(Float32Array.of(9, 8, 7, 6).subarray(1, 3)),
      tf.tensor([-1, 2 ** 31 - 1], [2], 'int32'),
      matrix.greater(4).reshape([6]),
      tf.scalar(-0),
      tf.zeros([0, 3]),
    ];
    const path = await saved(state);
    expect((await restore(path)).map(plain)).toEqual([
      ['float32', [2, 2], [3, 4, 5, 6]],
      ['float32', [2, 3], [1, 3, 5, 2, 4, 6]],
      ['float32', [2], [8, 7]],
      ['int32', [2], [-1, 2 ** 31 - 1]],
      ['bool', [6], [0, 0, 0, 0, 1, 1]],
      ['float32', [], [-0]],
      ['float32', [0, 3], []],
    ]);
    expect((await restore(path, { like: state })).map(read)).toEqual(state.map(read));
  });

  test('100 saves between updates, and saves that fail, leave the counts as they were', async () => {
    const w = tf.tidy(() => tf.zeros([1000]).variable());
    const before = counts();
    const paths = await saveHundredTimes((i) => {
      tf.tidy(() => w.assign(tf.fill([1000], i)));
      expect(counts()).toEqual(before);
      return { w };
    });
    await failToSave({ w });
    expect(counts()).toEqual(before);
    for (const [i, path] of paths.entries()) expect((await restore(path)).w.data[999]).toBe(i);
  });

  test.each(['copy', 'borrow'])(
    'with %s, tf.tidy() may end and the heap may grow as soon as save returns',
    async (snapshot) => {
      const path = freshPath();
      tf.tidy(() => void save(path, tf.range(0, 2 ** 20), { snapshot }));
      tf.tidy(() => void [1, snapshot === 'copy' ? 16 : 48].map((n) => tf.fill([n * 2 ** 20], -1)));
      expect((await restore(path)).data.every((value, i) => value === i)).toBe(true);
    },
  );

  test('the array that a tensor was made from may be written to after save', async () => {
    const buffer = new Float32Array(2 ** 22).fill(1);
    const commit = save(freshPath(), tf.tensor(buffer));
    buffer.reverse().fill(2);
    expect((await restore((await commit).path)).data.includes(2)).toBe(false);
  });

  test('into assigns to variables, and replaces other tensors', async () => {
    const path = await saved({ w: Float32Array.of(1, 2), fixed: Float32Array.of(3) });
    const zeros = tf.zeros([2]);
    const into = { w: zeros.variable(), fixed: tf.zeros([1]) };
    const before = counts().numTensors;
    const { w, fixed } = await restore(path, { into });
    expect(w).toBe(into.w);
    expect([w, zeros, fixed, into.fixed].map((t) => t.arraySync())).toEqual([
      [1, 2],
      [0, 0],
      [3],
      [0],
    ]);
    expect(counts().numTensors).toBe(before + 1);
  });

  test('like makes new variables for variables, and they can be freed', async () => {
    const like = [true, false].map((trainable) => tf.variable(tf.zeros([1]), trainable));
    const before = counts();
    const back = await restore(await saved([Float32Array.of(1), Float32Array.of(2)]), { like });
    expect(back.map((v) => [v instanceof tf.Variable, v.trainable, v.arraySync()])).toEqual([
      [true, true, [1]],
      [true, false, [2]],
    ]);
    tf.dispose(back);
    expect(counts()).toEqual(before);
  });
});

test("like makes a tensor on the template's back end", async () => {
  await tf.setBackend('wasm');
  const like = tf.zeros([2]);
  await tf.setBackend('cpu');
  const before = tf.findBackend('wasm').numDataIds();
  const back = await restore(await saved(Float32Array.of(1, 2)), { like });
  expect(tf.findBackend('wasm').numDataIds()).toBe(before + 1);
  expect(back.add(1).arraySync()).toEqual([2, 3]);
});

test('complex numbers are interleaved', async () => {
  await tf.setBackend('cpu');
  const z = tf.complex([1, 2], [3, 4]);
  const before = counts();
  const path = await saved(z);
  expect(plain(await restore(path))).toEqual(['complex64', [2], [1, 3, 2, 4]]);
  const back = await restore(path, { like: z });
  expect(read(back)).toEqual(read(z));
  back.dispose();
  expect(counts()).toEqual(before);
});

test('a restore that fails half way frees the tensors that it made', async () => {
  await tf.setBackend('cpu');
  const like = [tf.zeros([1]), tf.complex([1], [2])];
  const path = await saved(like);
  await tf.setBackend('wasm'); // It has no complex numbers.
  const before = counts();
  await expectFailure(restore(path, { like }), 'INVALID_ARGUMENT', /Complex/);
  expect(counts()).toEqual(before);
});

test('a template that does not fit is not assigned to', async () => {
  const into = [tf.variable(tf.zeros([1])), tf.variable(tf.zeros([1]))];
  const path = await saved([Float32Array.of(1), tensor(Float64Array.of(1))]);
  await expectFailure(restore(path, { into }), 'MISMATCH', /float64\[1\]/);
  expect(into[0].arraySync()).toEqual([0]);
});

test('one variable cannot take two different values', async () => {
  const w = tf.variable(tf.zeros([1]));
  const path = await saved([Float32Array.of(1), Float32Array.of(2)]);
  await expectFailure(restore(path, { into: [w, w] }), 'MISMATCH', /\[1\]/);
});

test('strings and disposed tensors are refused with their paths', async () => {
  await expectFailure(
    () => save(freshPath(), { words: tf.tensor(['a']) }),
    'INVALID_ARGUMENT',
    /words.*string.*arraySync/,
  );
  const w = tf.variable(tf.zeros([1]));
  const path = await saved({ w });
  w.dispose();
  const refusal = ['INVALID_ARGUMENT', /\bw\b.*disposed/] as const;
  await expectFailure(() => save(freshPath(), { w }), ...refusal);
  await expectFailure(restore(path, { into: { w } }), ...refusal);
});
