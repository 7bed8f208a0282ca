// Exports on a real file system, with the addon's system calls going wrong. Linux with glibc only.
import { execFileSync } from 'node:child_process';
import { readdirSync } from 'node:fs';
import { constants } from 'node:os';
import { dirname, join } from 'node:path';
import { exportSafetensors, restore } from 'tensorkeep';
import { describe, expect, test } from 'vitest';
import { outputOf, root, runScript } from '../support/child.js';
import { expectFailure } from '../support/data.js';
import { freshPath, scratch } from '../support/files.js';

function buildShim() {
  const shim = join(scratch(), 'inject.so');
  execFileSync('cc', ['-shared', '-fPIC', '-o', shim, join(root, 'test/faults/inject.c'), '-ldl']);
  return shim;
}

const stateOf = (version) => ({ a: Int32Array.of(version), b: Int32Array.of(version) });

async function versionAt(path) {
  const { a, b } = await restore(path);
  expect(b.data[0]).toBe(a.data[0]);
  return a.data[0];
}

const EXPORT =
  '(version) => exportSafetensors(path, { a: Int32Array.of(version), b: Int32Array.of(version) }, options)';

describe.each([
  ['a file', { overwrite: true }, ''],
  ['shards', { overwrite: true, maxShardBytes: 4 }, ''],
  ['shards, without exchange', { overwrite: true, maxShardBytes: 4 }, 'no-exchange'],
])('replacing %s', (_, options, mode) => {
  test('SIGKILL at each call leaves the old or the new, and a retry sweeps up', async () => {
    const [path, LD_PRELOAD, seen] = [freshPath(), buildShim(), new Set()];
    for (let at = 0; ; at++) {
      await exportSafetensors(path, stateOf(1), options);
      expect(readdirSync(dirname(path))).toEqual(['checkpoint']);
      const { code, signal } = await runScript({ path, options }, `await (${EXPORT})(2);`, {
        LD_PRELOAD,
        FAULT: `kill=${at} ${mode}`,
      });
      if (code === 0) break;
      expect(signal).toBe('SIGKILL');
      // Between two renames the old shards are aside, until an export puts them back.
      if (mode)
        await expectFailure(
          exportSafetensors(path, stateOf(3), { ...options, overwrite: false }),
          'ALREADY_EXISTS',
          /overwrite/,
        );
      seen.add(await versionAt(path));
    }
    expect([...seen]).toEqual([1, 2]);
  });

  test('a full disk at each call is reported, and leaves the old or the new', async () => {
    const [path, log] = [freshPath(), join(scratch(), 'log')];
    const failed = await outputOf(
      { path, parent: dirname(path), options, mode, log, errno: constants.errno.ENOSPC },
      `
      const write = ${EXPORT};
      const failed = new Set();
      for (let at = 0; ; at++) {
        await write(1);
        assert.deepEqual(fs.readdirSync(parent), ['checkpoint']);
        fs.writeFileSync(log, '');
        process.env.FAULT = 'fail=' + at + ':' + errno + ' ' + mode;
        const error = await write(2).then(() => undefined, (error) => error);
        process.env.FAULT = '';
        const call = fs.readFileSync(log, 'utf8');
        if (call === '') break;
        const { a, b } = await restore(path);
        assert.deepEqual([a.data[0], b.data[0]], error && a.data[0] === 1 ? [1, 1] : [2, 2]);
        if (error) assert.deepEqual([error.code, error.cause.code], ['IO', 'ENOSPC'], error.message);
        if (error) failed.add(call);
      }
      console.log([...failed].sort().join());`,
      { LD_PRELOAD: buildShim(), FAULT: '', FAULT_LOG: log },
    );
    expect(failed).toMatch(/mkdir,open,.*sync,write$/);
  });
});
