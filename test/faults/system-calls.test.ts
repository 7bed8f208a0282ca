// The shipped addon on a real file system, with its system calls going wrong. Linux with glibc only.
import { existsSync, readdirSync, readFileSync, symlinkSync } from 'node:fs';
import { constants } from 'node:os';
import { dirname, join } from 'node:path';
import { restore, save, verify } from 'tensorkeep';
import { beforeAll, expect, test, vi } from 'vitest';
import { outputOf, runScript, startScript } from '../support/child.js';
import { expectSame, noise } from '../support/data.js';
import { freshPath, scratch } from '../support/files.js';
import { buildShim, faulty } from './shim.js';

const stateOf = (version) => ({ version, w: noise(600_000, version), name: 'run' });
const saveVersion = (version) =>
  `await save(path, { version: ${version}, w: noise(600_000, ${version}), name: 'run' }, { overwrite: true });`;

beforeAll(buildShim);

async function versionAt(path) {
  const state = await restore(path).catch((error) =>
    error.code === 'NOT_FOUND' ? undefined : Promise.reject(error),
  );
  if (state) expectSame(state, stateOf(state.version));
  return state?.version;
}

test.each([
  ['a first save', undefined, ''],
  ['an overwrite', 1, ''],
  ['an overwrite without exchange, through a symbolic link', 1, 'no-exchange'],
])(
  'SIGKILL at each call of %s leaves the old or the new, and a retry sweeps up',
  async (name, before, fault) => {
    const seen = [];
    let wasVacant = false;
    for (let at = 0; ; at++) {
      const real = freshPath();
      const path = fault ? freshPath() : real;
      if (before) await save(real, stateOf(before));
      if (fault) symlinkSync(real, path);
      const { code, signal } = await runScript(
        { path },
        saveVersion(2),
        faulty(`kill=${at} ${fault}`),
      );
      if (code === 0) break;
      expect(signal).toBe('SIGKILL');
      wasVacant ||= !existsSync(real);
      seen.push(await versionAt(path));
      await save(path, stateOf(3), { overwrite: true });
      expect([await versionAt(path), readdirSync(dirname(real))]).toEqual([3, ['checkpoint']]);
    }
    console.log(`${name}: ${seen.length} kills`);
    expect([...new Set(seen)]).toEqual([before, 2]);
    expect(wasVacant).toBe(before === undefined || fault !== '');
  },
);

test.each(['ENOSPC', 'EIO', 'EMFILE', 'EACCES'])(
  '%s at each call is reported with its path, and nothing is lost or left',
  async (name) => {
    const [path, log] = [freshPath(), join(scratch(), 'log')];
    const output = await outputOf(
      { path, log, name, errno: constants.errno[name], parent: dirname(path) },
      `
    const failed = new Set();
    const withFault = async (fault, work) => {
      fs.writeFileSync(log, '');
      process.env.FAULT = fault;
      const error = await work().then(() => undefined, (error) => error);
      process.env.FAULT = '';
      assert.equal(memoryStats().used, 0);
      if (error) {
        assert.deepEqual([error.code, error.cause.code], ['IO', name], error.message);
        assert.match(error.message, new RegExp(': cannot [a-z ]+ ' + parent));
        failed.add(fs.readFileSync(log, 'utf8'));
      }
      return { error, struck: fs.readFileSync(log, 'utf8') !== '' };
    };
    let runs = 0;
    for (const mode of ['', 'no-exchange']) {
      for (let at = 0; ; at++, runs++) {
        ${saveVersion(1)}
        assert.deepEqual(fs.readdirSync(parent), ['checkpoint']);
        const { error, struck } = await withFault('fail=' + at + ':' + errno + ' ' + mode, async () => { ${saveVersion(2)} });
        if (!struck) break;
        assert.equal((await restore(path)).version, error ? 1 : 2);
        if (error) assert.deepEqual(fs.readdirSync(parent), ['checkpoint']);
      }
    }
    for (let at = 0; ; at++, runs++) {
      const { error, struck } = await withFault('fail=' + at + ':' + errno, () => restore(path));
      if (!struck) break;
      assert.ok(error);
    }
    console.log(runs, [...failed].sort().join());`,
      { ...faulty(''), FAULT_LOG: log },
    );
    console.log(`${name}: ${output}`);
    // From a rename, EMFILE is how gcsfuse refuses, so the save goes on in place.
    const calls =
      name === 'EMFILE' ? 'lock,mkdir,open,read' : 'exchange,lock,mkdir,open,read,rename';
    expect(output).toMatch(new RegExp(`^\\d{3} ${calls},sync,write$`));
  },
);

test.each(['flaky', 'no-direct', 'late-direct', 'flaky no-exchange'])(
  'every byte arrives when calls are %s',
  async (fault) => {
    const path = freshPath();
    await outputOf(
      { path },
      `${saveVersion(1)}${saveVersion(2)} assert.deepEqual((await restore(path)).w, noise(600_000, 2));`,
      faulty(fault),
    );
    expect(await versionAt(path)).toBe(2);
  },
);

test('the files of a live save are left alone, however long it stalls', async () => {
  const path = freshPath();
  const { child, ended } = startScript({ path }, saveVersion(2), faulty('stop=15'));
  try {
    await vi.waitFor(
      () => expect(readFileSync(`/proc/${child.pid}/stat`, 'utf8')).toMatch(/\) T /),
      { timeout: 60_000 },
    );
    await save(path, stateOf(1));
    expect(readdirSync(dirname(path))).toHaveLength(3);
  } finally {
    child.kill('SIGCONT');
  }
  expect(await ended).toMatchObject({ code: 0 });
  expect([await versionAt(path), readdirSync(dirname(path))]).toEqual([2, ['checkpoint']]);
});

test.each(['', 'no-exchange'])(
  'processes that race to one path always leave one whole checkpoint %s',
  async (fault) => {
    const path = freshPath();
    await save(path, stateOf(1));
    let racing = true;
    const writers = Promise.all(
      [1, 2, 3].map((version) =>
        outputOf({ path }, `for (let i = 0; i < 100; i++) ${saveVersion(version)}`, faulty(fault)),
      ),
    );
    const stop = () => {
      racing = false;
    };
    writers.then(stop, stop);
    while (racing) expect([1, 2, 3]).toContain(await versionAt(path));
    await writers;
    await verify(path);
    expect(readdirSync(dirname(path))).toEqual(['checkpoint']);
  },
);

test('where memory cannot be pinned, that is said once and all goes on unpinned', async () => {
  const path = freshPath();
  const { code, stdout, stderr } = await runScript(
    { path },
    `
    const w = await devicePut(noise(MiB), new Mesh(cpuDevices(2), { data: 2 }).sharding().withMemoryKind('pinned_host'));
    await save(path, w, { pinnedTransfer: true });
    console.log(w.memoryKind, memoryStats().devices['cpu:0'].unpinned_host.used);`,
    faulty('no-pinning'),
  );
  expect([code, stdout, stderr.match(/refuses to pin/g).length]).toEqual([
    0,
    'unpinned_host 1048576\n',
    1,
  ]);
  expectSame((await restore(path)).data, noise(2 ** 20));
});

test('no call leaves a file open that would keep Windows from renaming its directory', async () => {
  const [path, copy, run] = [freshPath(), freshPath(), freshPath()];
  const output = await outputOf(
    { path, copy, run },
    `
    const w = noise(600_000);
    const overwrite = () => save(path, { w }, { overwrite: true });
    await overwrite();
    for (const read of [
      () => restore(path),
      () => restoreSlice(path, 'w', [[0, 1]]),
      () => inspect(path),
      () => verify(path),
      () => convert(path, copy),
      () => assert.rejects(restore(path, { into: { w: new Uint8Array(1) } }), { code: 'MISMATCH' }),
    ]) {
      await read();
      await overwrite();
    }
    const handle = await openCheckpoint(path);
    await handle.read('w');
    await assert.rejects(overwrite(), (error) => error.cause.code === 'ETXTBSY');
    await handle.close();
    await overwrite();

    for (const steps of [[1, 2], [3, 4]]) {
      const manager = await CheckpointManager.open(run, { keep: [latestN(1)] });
      await manager.resume({ w });
      for (const step of steps) await manager.save(step, { w });
      await manager.close();
      console.log(fs.readdirSync(run).filter((name) => !name.startsWith('.')).join());
    }`,
    faulty('open-files no-exchange'),
  );
  expect(output).toBe('2\n4');
});
