import { join } from 'node:path';
import { cpuDevices, deviceGet, devicePut, dispose, restore, save } from 'tensorkeep';
import { expect, onTestFinished, test, vi } from 'vitest';
import { engine } from '../../../dist/lib/engine/engine.js';
import { Forecast } from '../../../dist/lib/engine/forecast.js';
import { MiB } from '../../support/data.js';
import { dataFilesIn, flipBit, freshPath } from '../../support/files.js';

/** Gives a function that lists, after each change, how far V8's count is above the truth. */
function watchSurplus() {
  const adjust = vi.spyOn(engine().view, 'adjustExternalMemory');
  onTestFinished(() => adjust.mockRestore());
  return () => {
    let surplus = 0;
    const history = adjust.mock.calls.map(([change]) => (surplus += change));
    adjust.mockClear();
    return history;
  };
}

function expectBalanced(history) {
  expect([history.length > 1, Math.min(...history), history.at(-1)]).toEqual([true, 0, 0]);
}

test.each([
  ['many small buffers', Array(3000).fill(MiB)],
  ['buffers of any size', [1, 0, 2000, 40, 40, 3, 900, 63, 65, 1].map((size) => size * MiB)],
])("V8's count never falls below the truth, and ends at it: %s", (_, sizes) => {
  const takeHistory = watchSurplus();
  for (const count of [sizes.length, 2]) {
    const forecast = new Forecast(sizes.reduce((a, b) => a + b));
    for (const size of sizes.slice(0, count)) forecast.beforeAllocating(size);
    forecast.end();
    expectBalanced(takeHistory());
  }
});

test('restores and moves withdraw what they have announced, also when they fail', async () => {
  const [path, tree] = [freshPath(), Array.from({ length: 80 }, () => new Uint8Array(MiB))];
  await save(path, tree, { compression: 'none' });
  const takeHistory = watchSurplus();
  await restore(path);
  expectBalanced(takeHistory());
  const placed = await devicePut(tree, cpuDevices(1)[0]);
  expectBalanced(takeHistory());
  await deviceGet(placed);
  expectBalanced(takeHistory());
  dispose(placed);
  flipBit(join(path, dataFilesIn(path)[0]), 10);
  await expect(restore(path)).rejects.toMatchObject({ code: 'CORRUPT' });
  expectBalanced(takeHistory());
});
