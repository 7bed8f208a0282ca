import * as jax from '@jax-js/jax';
import { registerAdapter, restore, save, tensor } from 'tensorkeep';
import { jaxAdapter } from 'tensorkeep/jax';
import { beforeAll, describe, expect, test } from 'vitest';
import { outputOf } from '../support/child.js';
import { expectFailure } from '../support/data.js';
import { freshPath, scratch } from '../support/files.js';
import { failToSave, plain, saved, saveHundredTimes } from './support.js';

const { numpy: np, tree } = jax;
const hadFloat16 = 'Float16Array' in globalThis;
const counts = (state) => tree.leaves(state).map((array) => array.refCount);

beforeAll(async () => {
  await jax.init('cpu', 'wasm');
  registerAdapter(jaxAdapter(jax));
});

describe.each(['cpu', 'wasm'])('on %s', (device) => {
  const array = (values, dtype?) => np.array(values, { device, dtype });
  const matrix = () => array([1, 2, 3, 4, 5, 6]).reshape([2, 3]);

  test('every dtype is stored plainly, and comes back on the device', async () => {
    const state = {
      float32: matrix(),
      float64: array([1, 2]).astype('float64').div(3),
      int32: array([-1, 2 ** 31 - 1], 'int32'),
      uint32: array([0, 2 ** 32 - 1], 'uint32'),
      bool: array([true, false, true]),
      scalar: array(-0, 'float32'),
      empty: np.zeros([0, 3], { device }),
    };
    const path = await saved(state);
    expect(Object.values(await restore(path)).map(plain)).toEqual([
      ['float32', [2, 3], [1, 2, 3, 4, 5, 6]],
      ['float64', [2], [1 / 3, 2 / 3]],
      ['int32', [2], [-1, 2 ** 31 - 1]],
      ['uint32', [2], [0, 2 ** 32 - 1]],
      ['bool', [3], [1, 0, 1]],
      ['float32', [], [-0]],
      ['float32', [0, 3], []],
    ]);
    const read = (a) => [a instanceof jax.Array, a.device, a.dtype, a.shape, a.refCount, a.js()];
    const back = await restore(path, { like: state });
    expect(Object.values(back).map(read)).toEqual(Object.values(state).map(read));
    expect('Float16Array' in globalThis).toBe(hadFloat16);
  });

  test('lazy, transposed, sliced and broadcast arrays give their logical values', async () => {
    const path = await saved([
      matrix().mul(2),
      matrix().transpose(),
      matrix().slice([1, 2], [1, 3]),
      matrix().slice(0),
      np.broadcastTo(array([7, 8]), [2, 2]),
      np.eye(2, undefined, { device }),
    ]);
    expect((await restore(path)).map(({ data }) => [...data])).toEqual([
      [2, 4, 6, 8, 10, 12],
      [1, 4, 2, 5, 3, 6],
      [5, 6],
      [1, 2, 3],
      [7, 8, 7, 8],
      [1, 0, 0, 1],
    ]);
  });

  test('100 saves, and saves that fail, take and leave no reference', async () => {
    const state = { w: matrix().mul(2), mask: array([true, false]), twice: matrix().ref };
    await saveHundredTimes(() => state);
    await failToSave(state);
    expect(counts(state)).toEqual([1, 1, 2]);
    expect(state.w.dataSync()).toEqual(Float32Array.of(2, 4, 6, 8, 10, 12));
  });

  test.each(['copy', 'borrow'])(
    'with %s, an array may be consumed and its memory reused or grown at once',
    async (snapshot) => {
      const values = Float32Array.from({ length: 2 ** 20 }, (_, i) => i);
      const w = array(values);
      const commit = save(freshPath(), w, { snapshot });
      w.dispose();
      tree.dispose([1, 32].map((times) => array(new Float32Array(times * 2 ** 20).fill(-1))));
      const { data } = await restore((await commit).path);
      expect(data.every((value, i) => value === i)).toBe(true);
    },
  );
});

test('into gives new arrays, and leaves the template its references', async () => {
  const zeros = np.zeros([2]);
  const template = { m: zeros.ref, v: zeros };
  const path = await saved({ m: np.array([1, 2]), v: np.array([3, 4]) });
  const { m, v } = await restore(path, { into: template });
  expect([m.js(), v.js(), zeros.refCount]).toEqual([[1, 2], [3, 4], 2]);
});

test('an array in several places comes back with a reference for each', async () => {
  const params = { w: np.array([1, 2]) };
  const state = { params, best: tree.ref(params) };
  const back = await restore(await saved(state), { like: state });
  tree.dispose(back.params);
  expect(back.best.w.js()).toEqual([1, 2]);
  expect(back.best.w.refCount).toBe(0);
});

test('a scalar is as weakly typed as its template', async () => {
  const like = [np.array(0), np.array(0, { dtype: 'float32' })];
  const back = await restore(await saved([np.array(0.5), np.array(0.5)]), { like });
  expect(back.map((a) => [a.weakType, a.js()])).toEqual([
    [true, 0.5],
    [false, 0.5],
  ]);
});

test('an array restored on the default device mixes with those on another', async () => {
  const back = await restore(await saved(np.array([1, 2])), { like: np.zeros([2]) });
  expect(back.add(np.array([1, 3], { device: 'cpu' })).js()).toEqual([2, 5]);
});

test('a consumed array is refused with its path', async () => {
  const w = np.array([1, 2]);
  w.sum().dispose();
  await expectFailure(
    () => save(freshPath(), { params: { w } }),
    'INVALID_ARGUMENT',
    /params\.w.*consumed.*\.ref/,
  );
});

test('an array that cannot be computed keeps its reference', async () => {
  const w = np.array([1, 2], { device: 'wasm' }).astype('float16').astype('float32');
  await expectFailure(() => save(freshPath(), { w }), 'INVALID_ARGUMENT', /at w.*wasm/);
  expect(w.refCount).toBe(1);
});

test('float16 works where there is a Float16Array, and says so where there is not', async () => {
  const like = np.array([1, 2], { device: 'cpu' }).astype('float16');
  const path = await saved(tensor(Uint16Array.of(0x3c00, 0x4000), { dtype: 'float16' }));
  if (hadFloat16) {
    expect((await restore(path, { like })).js()).toEqual([1, 2]);
    expect(await restore(await saved(like))).toEqual(await restore(path));
  } else {
    const refusal = ['INVALID_ARGUMENT', /Float16Array.*Node 24/] as const;
    await expectFailure(restore(path, { like }), ...refusal);
    await expectFailure(() => save(freshPath(), like), ...refusal);
  }
});

test('a loop that never yields keeps no copies of finished saves', async () => {
  const growth = await outputOf(
    { directory: scratch() },
    `import * as jax from '@jax-js/jax';
    import { jaxAdapter } from 'tensorkeep/jax';
    registerAdapter(jaxAdapter(jax));
    const w = jax.numpy.array(new Float32Array(MiB));
    const commits = [];
    const before = process.memoryUsage().arrayBuffers;
    for (let i = 0; i < 100; i++) {
      commits.push(save(directory + '/run', { w }, { overwrite: true }));
      while (commits[i].state === 'pending');
    }
    gc();
    gc();
    console.log((process.memoryUsage().arrayBuffers - before) / MiB);`,
  );
  expect(Number(growth)).toBeLessThan(20);
});

test('the adapter wants the whole module', async () => {
  await expectFailure(() => jaxAdapter(np), 'INVALID_ARGUMENT', /@jax-js\/jax/);
});
