import * as jax from '@jax-js/jax';
import * as tf from '@tensorflow/tfjs';
import '@tensorflow/tfjs-backend-wasm';
import { join } from 'node:path';
import { CheckpointManager, exportSafetensors, registerAdapter, restore, save } from 'tensorkeep';
import { jaxAdapter } from 'tensorkeep/jax';
import { tfjsAdapter } from 'tensorkeep/tfjs';
import { beforeAll, describe, expect, test } from 'vitest';
import { outputOf } from '../support/child.js';
import { freshPath, scratch } from '../support/files.js';
import { failToSave, saved } from './support.js';

const LENGTH = 2 ** 20;
const adapters = { jax: jaxAdapter(jax), tfjs: tfjsAdapter(tf) };

beforeAll(async () => {
  tf.enableProdMode();
  await Promise.all([jax.init('cpu', 'wasm'), tf.setBackend('wasm')]);
  for (const adapter of Object.values(adapters)) registerAdapter(adapter);
});

const filled = (value, length = LENGTH) => new Float32Array(length).fill(value);
const isAll = ({ data }, value) => data.length > 0 && data.every((one) => one === value);

/** Where a tensor's values are lent from. */
function placeOf(adapter, tensor) {
  const { data, release } = adapter.lend(tensor);
  release?.();
  return data;
}

const kinds = [
  ['jax-js on cpu', adapters.jax, (values) => jax.numpy.array(values, { device: 'cpu' })],
  ['jax-js on wasm', adapters.jax, (values) => jax.numpy.array(values, { device: 'wasm' })],
  ['TensorFlow.js on wasm', adapters.tfjs, (values) => tf.tensor(values)],
] as const;

describe.each(kinds)('%s', (_, adapter, make) => {
  test('a loan is the memory itself, and outlasts the tensor', () => {
    const { slice } = Uint8Array.prototype;
    const w = make(filled(1));
    const { data, renew, release } = adapter.lend(w);
    expect(placeOf(adapter, w).buffer === data.buffer).toBe(true);
    expect(Uint8Array.prototype.slice).toBe(slice);
    w.dispose();
    make(filled(2)).dispose();
    expect(isAll({ data: renew?.() ?? data }, 1)).toBe(true);
    release();
  });

  test('each step of a loop that never yields has its own values', async () => {
    await using manager = await CheckpointManager.open(scratch());
    for (let step = 0; step < 8; step++) {
      const w = make(filled(step));
      manager.save(step, { w });
      w.dispose();
    }
    await manager.wait();
    for (let step = 0; step < 8; step++)
      expect(isAll((await manager.restore(step)).w, step)).toBe(true);
  });
});

describe.each(kinds.slice(1))('the memory of %s', (_, adapter, make) => {
  /** Makes the memory grow, which detaches its views. */
  function grow(tensor) {
    const view = placeOf(adapter, tensor);
    make(new Float32Array(view.buffer.byteLength / 4)).dispose();
    expect(view.length).toBe(0);
  }

  test('may grow during the call, and after it', async () => {
    const w = make(filled(3));
    const state = {
      w,
      get later() {
        grow(w);
        return 1;
      },
    };
    const commit = save(freshPath(), state);
    const file = join(scratch(), 'w.safetensors');
    const exported = exportSafetensors(file, { w }, { snapshot: 'borrow' });
    grow(w);
    w.dispose();
    await exported;
    for (const path of [(await commit).path, file])
      expect(isAll((await restore(path)).w, 3)).toBe(true);
  });

  test('is reused after saves that succeed or fail', async () => {
    const places = new Set();
    for (let i = 0; i < 4; i++) {
      const w = make(filled(i, 2 ** 18));
      places.add(placeOf(adapter, w).byteOffset);
      await failToSave({ w });
      const commit = saved({ w });
      w.dispose();
      await commit;
    }
    expect(places.size).toBeLessThanOrEqual(2);
  });
});

test('a TensorFlow.js loan outlasts a move of the tensor to another back end', async () => {
  const w = tf.tensor(filled(4));
  const { renew, release } = adapters.tfjs.lend(w);
  await tf.setBackend('cpu');
  tf.dispose([w.reshape([2, -1]), w]);
  await tf.setBackend('wasm');
  tf.tensor(filled(5)).dispose();
  expect(isAll({ data: renew() }, 4)).toBe(true);
  release();
});

test('a jax-js whose back ends cannot be found lends its own copy', () => {
  const adapter = jaxAdapter({ ...jax, devicePut: undefined });
  const w = jax.numpy.array(filled(6, 4));
  placeOf(adapter, w).fill(0);
  expect(placeOf(adapter, w)).toEqual(filled(6, 4));
});

test('a WebAssembly memory that is nearly full is given back before save returns', async () => {
  const memory = new WebAssembly.Memory({ initial: 2 ** 16 - 16 });
  const renew = () => new Float32Array(memory.buffer, 0, LENGTH);
  class Block {
    releases = 0;
  }
  registerAdapter({
    name: 'block',
    owns: (value) => value instanceof Block,
    specOf: () => ({ shape: [LENGTH], dtype: 'float32' }),
    lend: (block) => ({ data: renew(), immutable: true, renew, release: () => block.releases++ }),
    create: () => new Block(),
  });
  const block = new Block();
  renew().fill(7);
  const commit = save(freshPath(), block, { snapshot: 'borrow' });
  expect(block.releases).toBe(1);
  renew().fill(8);
  expect(isAll(await restore((await commit).path), 7)).toBe(true);
});

test('arrays beyond the memory budget are copied, and their memory is free at once', async () => {
  const output = await outputOf(
    { path: freshPath() },
    `import * as jax from '@jax-js/jax';
    import { jaxAdapter } from 'tensorkeep/jax';
    const adapter = jaxAdapter(jax);
    registerAdapter(adapter);
    configure({ memoryBudget: 16 * MiB });
    const make = (value) => jax.numpy.array(new Float32Array(MiB).fill(value), { device: 'wasm' });
    const state = Array.from({ length: 10 }, (_, i) => make(i));
    const commit = save(path, state);
    jax.tree.dispose(state);
    const last = state.map(() => make(-1)).at(-1);
    const back = await restore((await commit).path);
    assert(back.every(({ data }, i) => data.every((value) => value === i)));
    console.log(Math.floor(adapter.lend(last).data.buffer.byteLength / MiB));`,
  );
  expect(Number(output)).toBe(40 + 16);
});
