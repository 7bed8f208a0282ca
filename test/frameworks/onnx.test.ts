import { Tensor as HubTensor } from '@huggingface/transformers';
import ort from 'onnxruntime-node';
import { registerAdapter, restore, save } from 'tensorkeep';
import { onnxAdapter } from 'tensorkeep/onnx';
import { describe, expect, test } from 'vitest';
import { expectFailure, randomTensor, storage } from '../support/data.js';
import { freshPath } from '../support/files.js';
import { failToSave, plain, saved, saveHundredTimes } from './support.js';

registerAdapter(onnxAdapter());

const dtypes = Object.keys(storage).filter((dtype) => !/^(bfloat|float8|complex)/.test(dtype));

describe.each([
  ['ONNX Runtime', ort.Tensor],
  ['Transformers.js', HubTensor],
])('%s', (_, Tensor) => {
  test('every dtype is stored plainly, and comes back in the same class', async () => {
    const values = dtypes.flatMap((dtype) =>
      [[], [0, 2], [2, 3]].map((shape) => randomTensor(dtype, shape)),
    );
    const state = values.map(({ dtype, data, shape }) => new Tensor(dtype, data, [...shape]));
    const path = await saved(state);
    expect((await restore(path)).map(plain)).toEqual(values.map(plain));
    const read = (t) => [t instanceof Tensor, t.type, t.dims, t.data];
    expect((await restore(path, { like: state })).map(read)).toEqual(state.map(read));
  });

  test('a view at an offset is saved and filled, and nothing around it', async () => {
    const whole = Int32Array.of(1, 2, 3, 4);
    const view = new Tensor('int32', whole.subarray(1, 3), [2]);
    expect([...(await restore(await saved(view))).data]).toEqual([2, 3]);
    const { t } = await restore(await saved({ t: Int32Array.of(8, 9) }), { into: { t: view } });
    expect([t === view, ...whole]).toEqual([true, 1, 8, 9, 4]);
  });

  test('a tensor may be written to or disposed as soon as save returns', async () => {
    const t = new Tensor('float32', new Float32Array(1000), [1000]);
    await failToSave({ t });
    const paths = await saveHundredTimes((i) => {
      t.data.fill(i);
      return { t };
    });
    const last = save(freshPath(), { t });
    t.dispose();
    for (const [i, path] of paths.entries()) expect((await restore(path)).t.data[999]).toBe(i);
    expect((await restore((await last).path)).t.data[0]).toBe(99);
    await expectFailure(() => save(freshPath(), { t }), 'INVALID_ARGUMENT', /at t.*disposed/);
  });

  test.each([
    ['string', ['a', 'b']],
    ['int4', new Uint8Array(1)],
  ])('%s is refused with the way out', async (type, data) => {
    await expectFailure(
      () => save(freshPath(), { odd: new Tensor(type, data, [2]) }),
      'INVALID_ARGUMENT',
      new RegExp(`odd.*${type}.*data and dims`),
    );
  });
});

test('a tensor that says it is on a GPU is saved once it has been downloaded', async () => {
  const fakeBuffer = {};
  const download = async () => Float32Array.of(5);
  const t = ort.Tensor.fromGpuBuffer(fakeBuffer, { dataType: 'float32', dims: [1], download });
  await expectFailure(() => save(freshPath(), t), 'INVALID_ARGUMENT', /gpu-buffer.*getData/);
  await t.getData();
  expect([...(await restore(await saved(t))).data]).toEqual([5]);
});
