// Needs about 17 GB of memory and 13 GB of disk, and Linux for its counts. Prints what it measures.
import { expect, test } from 'vitest';
import { outputOf } from '../support/child.js';
import { freshPath } from '../support/files.js';

const prelude = `
  const status = (name) => Number(new RegExp(name + ':\\\\s*(\\\\d+)').exec(fs.readFileSync('/proc/self/status', 'utf8'))[1]);
  // Like weights, with three noisy bytes; and no two places hold the same run of words.
  const wordAt = (i, seed) => {
    const mixed = Math.imul(i ^ (i >>> 15) ^ seed, 0x85ebca6b);
    return (Math.imul(mixed ^ (mixed >>> 13), 0xc2b2ae35) >>> 6) | 0x3c000000;
  };
  const fill = (words, seed) => { for (let i = 0; i < words.length; i++) words[i] = wordAt(i, seed); return words; };
  const holds = (words, seed) => { for (let i = 0; i < words.length; i++) if (words[i] !== wordAt(i, seed)) return false; return true; };`;

async function measure(body, values = {}) {
  const result = JSON.parse(
    await outputOf(
      { path: freshPath(), ...values },
      `${prelude} console.log(JSON.stringify(await (async () => {${body}})()));`,
    ),
  );
  console.log(result);
  return result;
}

test('leaves of over 2 GiB and of 5 GiB', async () => {
  const result = await measure(`
    configure({ memoryBudget: 1024 * MiB });
    const over2 = fill(new Int32Array(2 ** 29 + 5), 1);
    const five = tensor(fill(new Int32Array(5 * 2 ** 28), 2), { shape: [5, 2 ** 28] });
    const { bytes } = await save(path, { over2: over2.buffer, five });
    const back = await restore(path);
    return { bytes, whole: holds(new Int32Array(back.over2), 1) && holds(back.five.data, 2) };`);
  expect(result).toEqual({ bytes: 7 * 2 ** 30 + 20, whole: true });
});

test('a state of 15 GB under a budget of 512 MiB', async () => {
  const result = await measure(`
    configure({ memoryBudget: 512 * MiB });
    const state = Array.from({ length: 60 }, (_, i) => fill(new Int32Array(62_500_000), i << 26));
    const before = status('VmHWM');
    const { bytes, storedBytes } = await save(path, state);
    for (const leaf of state) leaf.fill(0);
    await restore(path, { into: state });
    return { bytes, storedBytes, whole: state.every((leaf, i) => holds(leaf, i << 26)), extraMiB: (status('VmHWM') - before) / 1024 };`);
  expect(result).toMatchObject({ bytes: 15e9, whole: true });
  expect(result.extraMiB).toBeLessThan(512 + 64);
});

/** The median slope over five samples. It ignores spikes, and the steps by which an allocator's pools grow. */
function slopeOf(samples, key: string): number {
  const slopes = samples
    .slice(5)
    .map((later, i) => (later[key] - samples[i][key]) / (later.step - samples[i].step))
    .sort((a, b) => a - b);
  return slopes[slopes.length >> 1];
}

test('6,000 saves leave memory, descriptors and threads flat', async () => {
  const { samples } = await measure(`
    const state = { w: weights(MiB), step: 0 };
    const samples = [];
    for (; state.step <= 6000; state.step++) {
      // A structure that keeps changing, so that no plan is of use twice.
      await save(path, { ...state, ['key' + state.step]: 1 }, { overwrite: true, snapshot: state.step % 2 ? 'copy' : 'borrow' });
      if (state.step % 10 === 0) {
        assert.equal((await restore(path)).step, state.step);
        await assert.rejects(save(path, 1), { code: 'ALREADY_EXISTS' });
      }
      if (state.step % 100 !== 0) continue;
      gc();
      await sleep(20);
      samples.push({ step: state.step, rssKiB: status('VmRSS'), heapKiB: process.memoryUsage().heapUsed >> 10, descriptors: fs.readdirSync('/proc/self/fd').length, threads: status('Threads') });
    }
    return { samples };`);
  // Caches and the allocator's pools fill in the first half. A leak goes on after that.
  const warm = samples.slice(samples.length >> 1);
  const perSave = { rssKiB: slopeOf(warm, 'rssKiB'), heapKiB: slopeOf(warm, 'heapKiB') };
  console.log({ perSave });
  expect(perSave.rssKiB).toBeLessThan(2); // Half a page.
  expect(perSave.heapKiB).toBeLessThan(0.1);
  const { descriptors, threads } = warm[0];
  for (const sample of warm) expect(sample).toMatchObject({ descriptors, threads });
});

test.each([250_000, 1_000_000])('%i leaves', async (count) => {
  const result = await measure(
    `
    const tree = Object.fromEntries(Array.from({ length: count / 1000 }, (_, group) =>
      ['group' + group, Object.fromEntries(Array.from({ length: 1000 }, (_, i) => ['w' + i, Int32Array.of(group, i)]))]));
    const { totalMs: saveMs } = await save(path, tree);
    const start = performance.now();
    const back = await restore(path);
    const restoreMs = performance.now() - start;
    const peakMiB = status('VmHWM') / 1024;
    assert.deepEqual(back, tree);
    return { leaves: (await verify(path)).tensors.length, saveMs, restoreMs, peakMiB };`,
    { count },
  );
  expect(result.leaves).toBe(count);
});
