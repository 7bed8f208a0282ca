// What lasts for a process, so that each needs one of its own. The driver is the test double.
import { expect, test } from 'vitest';
import { outputOf, runScript } from '../support/child.js';
import { scratch } from '../support/files.js';

const withDriver = (body) => `
  import { call, count, endKernels, Framework, takeViolations } from './test/cuda/driver.js';
  const until = async (holds) => { while (!holds()) await sleep(5); };
  ${body}
  assert.equal(takeViolations(), '');`;

const run = (body) => outputOf({ directory: scratch() }, withDriver(body));

test.each([
  ['no GPU', 100, /^$/],
  ["only the toolkit's stub", 34, /^$/],
  ['a broken driver', 803, /^[^\n]*TENSORKEEP_CUDA_DRIVER.*SYSTEM_DRIVER_MISMATCH.*\n.*trace.*\n$/],
])('with %s there are no devices', async (_, result, warning) => {
  const { stdout, stderr } = await runScript(
    { result },
    withDriver(`call('doubleFail', 'cuInit', 0, 1, result);
      console.log(cudaDevices().length, cudaDevices().length);`),
  );
  expect(stdout).toBe('0 0\n');
  expect(stderr).toMatch(warning);
});

test('the driver is not loaded until devices are asked for', async () => {
  const printed = await outputOf(
    { directory: scratch() },
    `const isLoaded = () => fs.readFileSync('/proc/self/maps', 'utf8').includes('libcuda.so');
    await save(directory + '/a', await devicePut(noise(100), cpuDevices(1)[0]));
    console.log(isLoaded(), cudaDevices().length, isLoaded());`,
  );
  expect(printed).toBe('false 4 true');
});

test.each(['before', 'after'])('reserveBytes pins, %s a GPU is first used', async (order) => {
  await outputOf(
    { directory: scratch(), order },
    withDriver(`
      const reserve = () => configure({ threads: 2, memoryBudget: 512 * MiB, reserveBytes: 40 * MiB });
      const [gpu] = cudaDevices();
      if (order === 'before') reserve();
      assert.equal(count('openContexts'), 0);
      const w = await devicePut(noise(40 * MiB), gpu);
      if (order === 'after') reserve();
      const registrations = count('cuMemHostRegister_v2');
      await save(directory + '/a', { w });
      assert.equal(count('cuMemHostRegister_v2'), registrations);`),
  );
});

test('staging is pinned once, as far as it is used, and unpinned when it is given back', async () => {
  await run(`
    configure({ memoryBudget: 1024 * MiB });
    const w = await devicePut(noise(20 * MiB), cudaDevices()[0]);
    const pool = count('registeredBytes');
    await save(directory + '/a', { w });
    assert.equal(count('registeredBytes') - pool, 32 * MiB);
    const registrations = count('cuMemHostRegister_v2');
    await save(directory + '/b', { w });
    assert.equal(count('cuMemHostRegister_v2'), registrations);
    configure({ idleTimeoutMs: 0 });
    assert.equal(count('registeredBytes'), pool);
    await save(directory + '/c', { w });
    await until(() => count('registeredBytes') === pool);
    const pinned = await devicePut(w, 'pinned_host');
    assert.equal(pinned.shards[0].data.length, count('registeredBytes') - pool);
    pinned.dispose();
    assert.equal(count('registeredBytes'), pool);`);
});

test('a state larger than the budget streams through it', async () => {
  await run(`
    configure({ memoryBudget: 16 * MiB });
    const data = noise(48 * MiB);
    const w = await devicePut(data, cudaDevices()[0]);
    await save(directory + '/a', { w });
    const back = await restore(directory + '/a', { like: { w } });
    assert.ok(Buffer.compare((await deviceGet(back.w)).data, data) === 0);
    assert.ok(memoryStats().peak <= 16 * MiB);`);
});

test('where the driver pins nothing, all works, and pinned tensors come unpinned with a warning', async () => {
  const { code, stdout, stderr } = await runScript(
    { directory: scratch() },
    withDriver(`
      call('doubleFail', 'cuMemHostRegister_v2', 0, 1e9, 2);
      const w = await devicePut(noise(5 * MiB), cudaDevices()[0]);
      await save(directory + '/a', { w });
      const back = await restore(directory + '/a', { like: { w } });
      const parked = await devicePut(back.w, 'pinned_host');
      assert.ok(Buffer.compare(parked.shards[0].data, noise(5 * MiB)) === 0);
      console.log(parked.memoryKind);`),
  );
  expect(stderr).toMatch(/TENSORKEEP_UNPINNED/);
  expect([code, stdout]).toEqual([0, 'unpinned_host\n']);
});

test('a fault of the GPU is an error and never zeros, and what is on the host is still saved', async () => {
  await run(`
    const [gpu, other] = cudaDevices();
    const w = await devicePut(noise(MiB), gpu);
    const parked = await devicePut(w, 'pinned_host');
    const started = count('cuMemcpyDtoHAsync_v2');
    call('doubleAllowCopies', 0);
    const commit = save(directory + '/a', { w }, { snapshot: 'borrow' });
    await until(() => count('cuMemcpyDtoHAsync_v2') > started);
    call('doubleFault', 0);
    call('doubleAllowCopies', -1);
    const fault = { code: 'IO', message: /cuda:0 cannot .*ILLEGAL_ADDRESS/ };
    await assert.rejects(commit, fault);
    await assert.rejects(deviceGet(w), fault);
    await assert.rejects(devicePut(noise(1), gpu), fault);
    assert.deepEqual(fs.readdirSync(directory), []);
    await save(directory + '/b', { parked, moved: await devicePut(parked, other) });
    assert.deepEqual((await restore(directory + '/b')).moved.data, noise(MiB));`);
});

test('an owner lives as long as its tensor and the work on that, and no longer', async () => {
  await run(`
    const [gpu] = cudaDevices();
    const framework = new Framework(gpu);
    const buffer = { pointer: framework.upload(noise(8)), stream: framework.newStream() };
    const wrap = (owner) => {
      owner.tensor = tensorFromCuda([{ ...buffer, owner }], { shape: [8], dtype: 'uint8', sharding: gpu });
      return { weak: new WeakRef(owner), w: owner.tensor };
    };
    const held = wrap({});
    const survives = async () => { await sleep(1); gc(); return held.weak.deref() !== undefined; };
    assert.ok(await survives());
    framework.fill(buffer, 8, 3);
    const commit = save(directory + '/a', { w: held.w }, { snapshot: 'borrow' });
    held.w.dispose();
    held.w = undefined;
    assert.ok(await survives());
    endKernels();
    await commit;
    assert.ok(!(await survives()));`);
});

test('workers that are terminated in mid-save leave no memory behind', async () => {
  await run(`
    cudaDevices();
    for (let i = 0; i < 4; i++) {
      const worker = startWorker(\`
        const w = await devicePut(new Uint8Array(8 << 20), cudaDevices()[0]);
        for (;;) {
          const work = [save(workerData, { w }, { snapshot: 'borrow', overwrite: true }), deviceGet(w)];
          parentPort.postMessage('started');
          await Promise.all(work);
        }\`, directory + '/' + i);
      await once(worker, 'message');
      await worker.terminate();
    }
    await until(() => count('deviceBytes') === 0);`);
});

test('the process exits promptly while copies are stuck', async () => {
  const { code } = await runScript(
    { directory: scratch() },
    withDriver(`
      const w = await devicePut(noise(MiB), cudaDevices()[0]);
      call('doubleAllowCopies', 0);
      save(directory + '/a', { w }, { snapshot: 'borrow' });
      await until(() => count('cuMemcpyDtoHAsync_v2') > 0);
      process.exit(7);`),
  );
  expect(code).toBe(7);
});
