import {
  chmodSync,
  existsSync,
  lstatSync,
  mkdirSync,
  readdirSync,
  statSync,
  symlinkSync,
  writeFileSync,
} from 'node:fs';
import { dirname, join } from 'node:path';
import { pathToFileURL } from 'node:url';
import {
  CommitFuture,
  cpuDevices,
  devicePut,
  Mesh,
  registerAdapter,
  restore,
  save,
  tensor,
} from 'tensorkeep';
import { describe, expect, test, vi } from 'vitest';
import { expectFailure, expectSame, MiB, noise, weights } from '../../support/data.js';
import { filesIn, freshPath, scratch } from '../../support/files.js';

describe('the snapshot', () => {
  test('holds the values from the time of the call', async () => {
    const path = freshPath();
    const make = () => ({
      large: noise(24 * MiB),
      nested: {
        step: 1,
        when: new Date(1),
        list: [tensor(new Int32Array(new SharedArrayBuffer(400)).fill(3))],
      },
    });
    const state = make();
    const commit = save(path, state);
    state.large.fill(0);
    state.nested.step++;
    state.nested.when.setTime(2);
    state.nested.list.pop().data.fill(0);
    await commit;
    expectSame(await restore(path), make());
  });

  test('of a borrowed tree is complete once it is released', async () => {
    const path = freshPath();
    const state = { w: noise(24 * MiB), step: 1 };
    const commit = save(path, state, { snapshot: 'borrow' });
    state.step++;
    await commit.released;
    state.w.fill(0);
    await commit;
    expectSame(await restore(path), { w: noise(24 * MiB), step: 1 });
  });
});

describe('the commit future', () => {
  test('is a promise of a report', async () => {
    const path = freshPath();
    const commit = save(pathToFileURL(path), { w: noise(1000), step: 1 });
    expect(commit).toBeInstanceOf(Promise);
    expect(commit).toBeInstanceOf(CommitFuture);
    const [report] = await Promise.all([commit.finally(() => {}), commit.released]);
    const storedBytes = filesIn(path).reduce(
      (sum, name) => sum + statSync(join(path, name)).size,
      0,
    );
    expect(report).toMatchObject({ path, bytes: 1000, storedBytes, bytesByDevice: { host: 1000 } });
    expect(report.totalMs).toBeGreaterThanOrEqual(report.blockedMs);
    expect(commit.state).toBe('committed');
  });

  test('commits while the JavaScript thread never yields', () => {
    const path = freshPath();
    const commit = save(path, noise(16 * MiB), { snapshot: 'borrow' });
    const deadline = Date.now() + 100_000;
    while (!existsSync(path) && Date.now() < deadline);
    while (commit.state === 'pending' && Date.now() < deadline);
    expect(commit.state).toBe('committed');
  });

  test('fails with its cause, and releases the tree all the same', async () => {
    const file = join(scratch(), 'file');
    writeFileSync(file, '');
    const commit = save(join(file, 'below'), noise(MiB), { snapshot: 'borrow' });
    await commit.released;
    const error = await expectFailure(commit, 'IO', /file.*Not a directory \(ENOTDIR\)/);
    expect(error.cause.code).toBe('ENOTDIR');
    expect(commit.state).toBe('failed');
  });

  test('reports rising progress that ends with the total', async () => {
    const seen = [];
    await save(
      freshPath(),
      { w: noise(20 * MiB), step: 1 },
      { onProgress: (progress) => seen.push(progress) },
    );
    expect(seen.at(-1)).toEqual({ bytes: 20 * MiB, totalBytes: 20 * MiB });
    expect(seen).toEqual(seen.toSorted((a, b) => a.bytes - b.bytes));
  });

  test('survives a progress callback that throws', async () => {
    const warn = vi.spyOn(process, 'emitWarning').mockImplementation(() => {});
    await save(freshPath(), noise(MiB), { onProgress: () => JSON.parse('?') });
    expect(warn).toHaveBeenCalledOnce();
    warn.mockRestore();
  });

  test('can be aborted before and during the save, and then leaves nothing', async () => {
    const path = freshPath();
    const early = await expectFailure(
      save(path, 1, { signal: AbortSignal.abort('why') }),
      'ABORTED',
      /aborted/,
    );
    expect(early.cause).toBe('why');
    const controller = new AbortController();
    const commit = save(path, noise(64 * MiB), { signal: controller.signal, compression: 19 });
    controller.abort();
    await expectFailure(commit, 'ABORTED', /aborted/);
    expect(readdirSync(dirname(path))).toEqual([]);
  });
});

describe('the path', () => {
  test('may have missing parents, be an empty directory, or have any name', async () => {
    const names = ['a/b/c/', ' $(x) *?"\n', '😀'.repeat(63)];
    for (const path of [scratch(), ...names.map((name) => join(scratch(), name))]) {
      await save(path, 1);
      await save(path, 2, { overwrite: true });
      expect(await restore(path)).toBe(2);
    }
  });

  test('keeps its checkpoint unless overwrite is set, and then its permissions', async () => {
    const path = freshPath();
    await save(path, 1);
    chmodSync(path, 0o700);
    await expectFailure(save(path, 2), 'ALREADY_EXISTS', /overwrite: true/);
    expect(await restore(path)).toBe(1);
    writeFileSync(join(path, '.DS_Store'), '');
    await save(path, 3, { overwrite: true });
    expect(await restore(path)).toBe(3);
    expect(statSync(path).mode & 0o777).toBe(0o700);
    expect(readdirSync(dirname(path))).toEqual(['checkpoint']);
  });

  test('is never replaced if anything but a checkpoint would be lost', async () => {
    const directory = scratch();
    mkdirSync(join(directory, 'photos/d'), { recursive: true });
    await save(join(directory, 'annotated'), 1);
    for (const file of ['file', 'photos/_METADATA', 'annotated/notes.txt'])
      writeFileSync(join(directory, file), 'mine');
    const before = filesIn(directory);
    const refusals = {
      file: /not a directory/,
      photos: /not a checkpoint/,
      annotated: /"notes.txt"/,
      '.': /not a checkpoint/,
    };
    for (const [name, message] of Object.entries(refusals)) {
      await expectFailure(
        save(join(directory, name), 2, { overwrite: true }),
        'ALREADY_EXISTS',
        message,
      );
    }
    expect(filesIn(directory)).toEqual(before);
  });

  test('takes saves in call order, however it is spelt, and a restore waits for them', async () => {
    const path = freshPath();
    const link = join(scratch(), 'latest');
    await save(path, 0);
    symlinkSync(path, link);
    const commits = [
      save(link, noise(40 * MiB), { overwrite: true }),
      save(link, 'second', { overwrite: true }),
      save(path, 'last', { overwrite: true }),
    ];
    expect(await restore(path)).toBe('last');
    await Promise.all(commits);
    expect(await restore(link)).toBe('last');
    expect(lstatSync(link).isSymbolicLink()).toBe(true);
  });

  test('goes to the first of two saves that may not overwrite', async () => {
    const path = freshPath();
    const [first, second] = await Promise.allSettled([save(path, noise(20 * MiB)), save(path, 2)]);
    expect([first.status, second.reason.code]).toEqual(['fulfilled', 'ALREADY_EXISTS']);
  });
});

test.each([
  ['', {}, 'INVALID_ARGUMENT', /path must be/],
  [7, {}, 'INVALID_ARGUMENT', /but is 7/],
  ['a\0b', {}, 'INVALID_ARGUMENT', /NUL/],
  ['hdfs://host/run', {}, 'UNSUPPORTED', /hdfs:\/\//],
  [null, { overwite: true }, 'INVALID_ARGUMENT', /no option "overwite"; its options are overwrite/],
  [null, { overwrite: 'yes' }, 'INVALID_ARGUMENT', /true or false, but is 'yes'/],
  [null, { snapshot: 'lend' }, 'INVALID_ARGUMENT', /'copy', 'borrow'/],
  [null, { compression: 23 }, 'INVALID_ARGUMENT', /from 1 to 22/],
  [null, { metadata: [] }, 'INVALID_ARGUMENT', /a plain object/],
  [
    null,
    { metadata: { w: new Int8Array(1) } },
    'INVALID_ARGUMENT',
    /metadata holds a tensor .* at w/,
  ],
  [null, null, 'INVALID_ARGUMENT', /must be an object/],
])('bad arguments throw at once: %j %j', (path, options, code, message) => {
  expect(() => save(path ?? freshPath(), 1, options)).toThrow(
    expect.objectContaining({ code, message: expect.stringMatching(message) }),
  );
});

test('a cast on save stores what the same cast on restore gives, from the host and from devices', async () => {
  const w = tensor(weights(1501 * 1003), { shape: [1501, 1003] });
  const sharding = new Mesh(cpuDevices(3), { x: 3 }).sharding(null, 'x');
  const tree = {
    w,
    bare: weights(7),
    onDevices: await devicePut(w, sharding),
    count: Int32Array.of(16777217),
    rate: 0.1,
  };
  const { path } = await save(freshPath(), tree);
  for (const cast of ['bfloat16', 'float16', 'float64']) {
    for (const snapshot of ['copy', 'borrow']) {
      const report = await save(freshPath(), tree, { cast, snapshot });
      expectSame(await restore(report.path), await restore(path, { cast }));
      expect((await restore(report.path)).w.dtype).toBe(cast);
    }
  }
});

test('what an adapter calls immutable is kept until the commit in place of a copy, and released once', {
  tags: 'needs-borrow',
}, async () => {
  class Frozen {
    values = noise(3 * 2 ** 20);
    releases = 0;
  }
  registerAdapter({
    name: 'frozen',
    owns: (value) => value instanceof Frozen,
    specOf: ({ values }) => ({ shape: [values.length], dtype: 'uint8' }),
    lend: (frozen) => ({ data: frozen.values, immutable: true, release: () => frozen.releases++ }),
    create: ({ data }) => Object.assign(new Frozen(), { values: data }),
  });
  const frozen = new Frozen();
  const commit = save(freshPath(), { frozen });
  expect(frozen.releases).toBe(0);
  const back = await restore((await commit).path, { like: { frozen } });
  expect(frozen.releases).toBe(1);
  expectSame(back.frozen.values, frozen.values);
});

test('after releasedSync(), a loop that never yields may change what a save has borrowed', async () => {
  const w = noise(40 * MiB);
  const commit = save(freshPath(), { w }, { snapshot: 'borrow' });
  commit.releasedSync();
  w.fill(0);
  expectSame(await restore((await commit).path), { w: noise(40 * MiB) });
  commit.releasedSync();
});

test('a large save that nobody waits for ends all the same', () => {
  const commit = save(freshPath(), { w: noise(40 * MiB) }, { snapshot: 'borrow' });
  while (commit.state === 'pending');
  expect(commit.state).toBe('committed');
});

test('a tree that differs a little from the one before is saved as it is', async () => {
  const [a, b] = [noise(8, 1), noise(8, 2)];
  const trees = [
    { x: a, y: [b, 1] },
    { x: a, y: [b, 'one'] },
    { x: a, z: [b, 1] },
    { z: a, x: [b, 1] },
    { z: a, x: [a, 1] },
    { z: a, x: [b, 1, 2] },
    { z: 1, x: [b, 1, 2] },
    { z: 1, x: new Set([b, 1, 2]) },
    { z: tensor(a), x: [b] },
    { z: tensor(a, { shape: [2, 4] }), x: [b] },
    { z: tensor(a, { shape: [2, 4], dtype: 'bool' }), x: [Buffer.from(b)] },
    new Map(Object.entries({ z: a, x: [b] })),
  ];
  for (const tree of [...trees, ...trees.toReversed()])
    expectSame(await restore((await save(freshPath(), tree)).path), tree);
});
