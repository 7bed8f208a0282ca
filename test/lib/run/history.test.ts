import { cpSync, existsSync, renameSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { CheckpointManager } from 'tensorkeep';
import { beforeEach, describe, expect, test } from 'vitest';
import { cli, root } from '../../support/child.js';
import { expectFailure } from '../../support/data.js';
import { freshPath } from '../../support/files.js';
import { catchWarnings, namesIn, open, savedRun } from '../../support/runs.js';

let warnings = [];
beforeEach(() => {
  warnings = catchWarnings();
});

/** Opens a run, lets `work` use it, and gives the steps that it ends with. */
async function withManager(path, options, work = () => {}) {
  await using manager = await CheckpointManager.open(path, options);
  await work(manager);
  await manager.wait();
  return manager.steps;
}

describe('a disk that is stale', () => {
  test.each([
    ['a rewind', (manager) => manager.rewind(2), [1, 2]],
    ['a deletion', (manager) => manager.delete(2), [1, 3, 4]],
    ['a step that was saved again', (m) => m.rewind(2).then(() => m.save(3, 'new')), [1, 2, 3]],
  ])('does not undo %s', async (_, change, expected) => {
    const mirror = freshPath();
    const stale = await savedRun([1, 2, 3, 4], { mirror });
    await withManager(freshPath(), { mirror }, change);
    expect(await withManager(stale, { mirror, readOnly: true })).toEqual(expected);
    expect(await withManager(stale, { mirror })).toEqual(expected);
    expect(namesIn(mirror)).toEqual(expected.map(String));
    expect(warnings).toEqual([expect.stringMatching(/has gone on without these steps/)]);
    expect(namesIn(join(stale, 'set-aside')).length).toBeGreaterThan(0);
  });

  test('keeps a step that never reached the mirror, until the run has gone on without it', async () => {
    const mirror = freshPath();
    const stale = await savedRun([1, 2, 9], { mirror });
    rmSync(join(mirror, '9'), { recursive: true });
    await withManager(freshPath(), { mirror });
    expect(await withManager(stale, { mirror, readOnly: true })).toEqual([1, 2, 9]);
    await savedRun([3], { mirror });
    rmSync(join(mirror, '.tensorkeep-history')); // The step says what it follows.
    expect(await withManager(stale, { mirror })).toEqual([1, 2, 3]);
  });

  test('brings no dead branch back over the steps that the run went on from', async () => {
    const mirror = freshPath();
    const unmirror = (...steps) =>
      steps.map((step) => rmSync(join(mirror, `${step}`), { recursive: true }));
    const first = await savedRun([10, 20, 30, 40], { mirror });
    unmirror(30, 40);
    const second = await savedRun([25], { mirror });
    unmirror(25);
    await savedRun([50], { mirror }, first);
    for (const path of [second, first])
      expect(await withManager(path, { mirror })).toEqual([10, 20, 30, 40, 50]);
  });

  test('keeps its newer steps when an old one is deleted elsewhere', async () => {
    const mirror = freshPath();
    const stale = await savedRun([1, 2, 3], { mirror });
    rmSync(join(mirror, '3'), { recursive: true });
    await cli('rm', join(mirror, '1'), '--delete');
    expect(await withManager(stale, { mirror })).toEqual([2, 3]);
  });

  test("of the last release is refused with another run's mirror", async () => {
    const old = freshPath();
    cpSync(join(root, 'test/golden/v1-run'), old, { recursive: true });
    const other = await savedRun([1]);
    for (const [path, mirror] of [
      [old, other],
      [other, old],
    ])
      await expectFailure(open(path, { mirror }), 'MISMATCH', /hold different runs/);
  });

  test('of the last release does not undo a rewind either', async () => {
    const [stale, mirror] = [freshPath(), freshPath()];
    for (const place of [stale, mirror])
      cpSync(join(root, 'test/golden/v1-run'), place, { recursive: true });
    expect(await withManager(freshPath(), { mirror }, (manager) => manager.rewind(1))).toEqual([]);
    expect(await withManager(stale, { readOnly: true })).toEqual([2]);
    expect(await withManager(stale, { mirror })).toEqual([]);
  });
});

test('a rewind without the mirror holds once the mirror is back', async () => {
  const mirror = freshPath();
  const path = await savedRun([1, 2, 3], { mirror });
  await withManager(path, {}, (manager) => manager.rewind(1));
  expect(await withManager(path, { mirror })).toEqual([1]);
  expect(namesIn(join(mirror, 'set-aside'))).toEqual(['2', '3']);
});

test('places that have each gone on alone are refused, until one has lost its own steps', async () => {
  const mirror = freshPath();
  const path = await savedRun([1], { mirror });
  await savedRun([2], {}, path);
  await withManager(freshPath(), { mirror });
  await savedRun([3], { mirror });
  await expectFailure(open(path, { mirror }), 'MISMATCH', /have each gone on without the other/);
  rmSync(join(mirror, '3'), { recursive: true });
  expect(await withManager(path, { mirror })).toEqual([1, 2]);
  await expectFailure(open(await savedRun([7]), { mirror }), 'MISMATCH', /another mirror/);
});

describe('in one directory', () => {
  async function rewoundRun() {
    const path = await savedRun([1, 5]);
    const backup = freshPath();
    cpSync(join(path, '5'), backup, { recursive: true });
    await withManager(path, {}, (manager) => manager.rewind(1));
    return { path, putBack: () => renameSync(backup, join(path, '5')) };
  }

  test('a step that is put back counts again, and the run goes on from it', async () => {
    const { path, putBack } = await rewoundRun();
    putBack();
    await savedRun([6], {}, path);
    expect(await withManager(path, {})).toEqual([1, 5, 6]);
  });

  test('but not once the run has saved without it', async () => {
    const { path, putBack } = await rewoundRun();
    await savedRun([2], {}, path);
    putBack();
    expect((await cli('ls', path)).stdout).toMatch(
      /5 does not count as a step: it is from a branch/,
    );
    expect(await withManager(path, {})).toEqual([1, 2]);
  });

  test("another run's step, and a damaged history, cost nothing", async () => {
    const { path } = await rewoundRun();
    await savedRun([2], {}, path);
    cpSync(join(await savedRun([8]), '8'), join(path, '8'), { recursive: true });
    writeFileSync(join(path, '.tensorkeep-history'), '{"":');
    expect(await withManager(path, {})).toEqual([1, 2, 8]);
  });
});

describe('the command line', () => {
  test("sets the mirror's copies aside when it rewinds, and prunes only where it is told to", async () => {
    const mirror = freshPath();
    const path = await savedRun([1, 2, 3], { mirror });
    expect((await cli('rewind', join(path, '2'))).stdout).toMatch(/would set aside.*mirror's copy/);
    await cli('rewind', join(path, '2'), '--delete');
    await cli('gc', path, '--keep-latest', '1', '--delete');
    expect([namesIn(path), namesIn(mirror)]).toEqual([['2'], ['1', '2', 'set-aside']]);
    expect(await withManager(freshPath(), { mirror })).toEqual([1, 2]);
  });

  test('leaves the mirror of a copied run alone', async () => {
    const [mirror, copy] = [freshPath(), freshPath()];
    cpSync(await savedRun([1, 2], { mirror }), copy, { recursive: true });
    await cli('rewind', join(copy, '1'), '--delete');
    expect([namesIn(copy), namesIn(mirror)]).toEqual([['1'], ['1', '2']]);
  });

  test('refuses to go on without a mirror that cannot be read, unless it is told to', async () => {
    const mirror = freshPath();
    const path = await savedRun([1, 2], { mirror });
    rmSync(mirror, { recursive: true });
    expect((await cli('rm', join(path, '2'), '--delete')).stderr).toMatch(/mirror.*--no-mirror/);
    expect(existsSync(join(path, '2'))).toBe(true);
    await cli('rm', join(path, '2'), '--delete', '--no-mirror');
    expect(namesIn(path)).toEqual(['1']);
  });
});
