import fs from 'node:fs';
import { join } from 'node:path';
import { CheckpointManager, exportSafetensors, latestN, save } from 'tensorkeep';
import { expect, test } from 'vitest';
import { cli, json } from '../../support/child.js';
import { freshPath, scratch } from '../../support/files.js';
import { byLoss, catchWarnings, namesIn, open, rot, savedRun } from '../../support/runs.js';

/** Steps 1, 2 and so on, each of which holds its loss. */
async function trial(path, losses) {
  await using manager = await CheckpointManager.open(path, { best: byLoss });
  for (const [i, loss] of losses.entries())
    manager.save(i + 1, { w: Float32Array.of(loss) }, { metrics: { loss } });
  return path;
}

test('ls and verify account for all that looks like a step, and rewind clears it', async () => {
  const run = await savedRun([1, 2]);
  fs.rmSync(join(run, '2/commit_success.txt'));
  fs.cpSync(join(run, '1'), join(run, '1.bak'), { recursive: true });
  fs.mkdirSync(join(run, '3.orbax-checkpoint-tmp'));
  fs.writeFileSync(join(run, '4'), 'mine');
  const [listed, verified] = await Promise.all([json('ls', run), json('verify', run)]);
  expect(listed).toMatchObject({
    steps: [{ step: 1 }, { step: 2, damage: 'it has lost commit_success.txt' }],
    others: [
      { name: '3.orbax-checkpoint-tmp', condition: 'unfinished' },
      { name: '4', condition: 'foreign' },
      { name: '1.bak', condition: 'sound' },
    ],
  });
  const statuses = verified.checkpoints.map(({ status }) => status);
  expect(statuses).toEqual(['ok', 'damaged', 'unfinished', 'foreign', 'ok']);

  const planned = await json('rewind', join(run, '1'));
  expect(namesIn(run)).toHaveLength(5);
  expect(await json('rewind', join(run, '1'), '--delete')).toMatchObject({
    ...planned,
    dryRun: false,
  });
  expect([namesIn(run), namesIn(join(run, 'set-aside'))]).toEqual([
    ['1', '1.bak', 'set-aside'],
    ['3.orbax-checkpoint-tmp', '4'],
  ]);
});

test('a dry run tells of each refusal that --delete would meet', async () => {
  const writer = await open(await savedRun([1, 2]));
  const gc = ['gc', writer.path, '--keep-latest', '1'];
  const rm = ['rm', join(writer.path, '1')];
  expect(await json(...gc)).toMatchObject({ steps: [], refusal: { code: 'ALREADY_EXISTS' } });
  await writer.close();
  rot(join(writer.path, '2/default'));
  const [{ refusal }, { error }] = [await json(...rm), await json(...rm, '--delete')];
  expect([refusal.code, refusal, namesIn(writer.path)]).toEqual(['CORRUPT', error, ['1', '2']]);
  await cli('rm', join(writer.path, 'latest'), '--delete');
  expect(namesIn(writer.path)).toEqual(['1']);
  expect((await cli(...rm, '--delete')).stderr).toMatch(/without a sound step/);
});

test('trials are ranked, steps have aliases, and divergence is shown and spared', async () => {
  catchWarnings();
  const sweep = scratch();
  await trial(join(sweep, 'a'), [4, 3]);
  const run = await trial(join(sweep, 'b'), [5, 1, 2, Number.NaN]);
  const [ranked, listed, diff, gc] = await Promise.all([
    json('ls', sweep),
    cli('ls', run),
    json('diff', join(run, 'best'), join(run, 'lastFinite')),
    json('gc', run, '--keep-latest', '1'),
  ]);
  expect(ranked.trials).toMatchObject([
    { name: 'b', bestStep: 2, metrics: { loss: 1 }, lastFiniteStep: 3 },
    { name: 'a', bestStep: 2 },
  ]);
  expect(listed.stdout).toMatch(/Step 4 has NaN or infinity in w; the last finite step is 3/);
  expect(diff).toMatchObject({ a: join(run, '2'), b: join(run, '3') });
  expect(gc.steps.map(({ step }) => step)).toEqual([1, 2]);
});

test('flat names fold into a tree and sort as people count, and a diff sums up and sorts', async () => {
  const changes = { 1: 2, 2: 3, 10: 1 };
  const layers = (scale) =>
    Object.fromEntries(
      Object.entries(changes).map(([i, change]) => [
        `h${i}`,
        { b: Float32Array.of(0), w: Float32Array.of(scale * change) },
      ]),
    );
  const file = join(scratch(), 'model.safetensors');
  await exportSafetensors(file, { layers: layers(0) });
  const { path } = await save(freshPath(), { layers: layers(1) });
  const [tree, diff] = await Promise.all([
    cli('inspect', file, '--depth', '2', '--all'),
    json('diff', file, path, '--depth', '2', '--sort', 'change'),
  ]);
  expect(tree.stdout).toMatch(/^layers .*\n├─ h1 .*\n├─ h2 .*\n└─ h10 /m);
  expect(diff.groups.map(({ path, largest, leaves }) => [path, largest, leaves])).toEqual([
    ['layers.h2', 3, 2],
    ['layers.h1', 2, 2],
    ['layers.h10', 1, 2],
  ]);
});

test('rm of a name beside a step leaves the step', async () => {
  const run = await savedRun([1, 7]);
  fs.renameSync(join(await savedRun([7]), '7'), join(run, '007'));
  const leftover = join(run, '7.orbax-checkpoint-tmp-3');
  expect((await cli('rm', leftover, '--delete')).stderr).toMatch(/has no step 7.orbax/);
  fs.mkdirSync(leftover);
  expect((await cli('rm', leftover, join(run, '007'), '--delete')).code).toBe(0);
  expect(namesIn(run)).toEqual(['1', '7', 'set-aside']);
});

test('a step that another links to stays as long as that does', async () => {
  const run = await savedRun([4, 5]);
  fs.symlinkSync('5', join(run, '100'));
  expect((await cli('rm', join(run, '5'), '--delete')).stderr).toMatch(/100 is a link to step 5/);
  await cli('gc', run, '--keep-latest', '1', '--delete');
  expect(namesIn(run)).toEqual(['5', '100']);
  const manager = await open(run, { keep: [latestN(2)] });
  await expect(manager.delete(5)).rejects.toThrow(/100 is a link to step 5/);
  const stepsAfter = async (step) => {
    await manager.save(step, step);
    await manager.wait();
    return namesIn(run).join();
  };
  expect([await stepsAfter(101), await stepsAfter(102)]).toEqual(['5,100,101', '101,102']);
});

test('where the last finite step is damaged or gone, the one before is not pruned', async () => {
  catchWarnings();
  const diverged = () => trial(freshPath(), [1, 2, Number.NaN, Number.NaN]);
  const gc = (run) => cli('gc', run, '--keep-latest', '1', '--delete');
  const [rotten, damaged, managed] = [await diverged(), await diverged(), await diverged()];
  rot(join(rotten, '2/default'));
  expect((await gc(rotten)).stderr).toMatch(/step 2, which was to stay, cannot be read/);
  fs.rmSync(join(damaged, '2/default'), { recursive: true });
  await gc(damaged);
  const manager = await open(managed, { keep: [latestN(1)] });
  await manager.delete(2);
  await manager.save(5, { w: Float32Array.of(Number.NaN) });
  await manager.wait();
  const left = [rotten, damaged, managed].map((run) => namesIn(run).join());
  expect(left).toEqual(['1,2,3,4', '1,2,4', '1,5']);
});
