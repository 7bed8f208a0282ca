// The benchmark's Python peers get the very tensors that tensorkeep saves. No time is asserted.
import { save, tensor } from 'tensorkeep';
import { expect, test } from 'vitest';
import { json } from '../support/child.js';
import { weights } from '../support/data.js';
import { freshPath, scratch } from '../support/files.js';

test("a peer stores all bytes of a user's checkpoint, whatever their dtypes", async () => {
  const { path, bytes } = await save(freshPath(), {
    w: tensor(weights(60_000), { shape: [200, 300] }),
    half: tensor(new Uint16Array(1000), { dtype: 'float16' }),
    wide: tensor(new Float64Array(2000), { dtype: 'complex128' }),
    scalar: tensor(Int8Array.of(7), { shape: [] }),
    empty: new Float32Array(0),
  });
  const flags = ['--runs', '1', '--dir', scratch(), '--no-baselines', '--peers', 'safetensors'];
  const { name, median } = (await json('bench', path, ...flags)).workloads[0].contenders.at(-1);
  expect(name).toBe('safetensors');
  // The rest is the header.
  expect(median.storedBytes - bytes).toBeGreaterThan(0);
  expect(median.storedBytes - bytes).toBeLessThan(500);
});
