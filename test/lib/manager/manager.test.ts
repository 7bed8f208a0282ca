import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import { existsSync, mkdirSync, readdirSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import {
  atEnd,
  atSteps,
  bestN,
  CheckpointManager,
  cpuDevices,
  devicePut,
  everyNSeconds,
  everyNSteps,
  latestN,
  onImprovement,
  overheadBudget,
  restore,
  runOn,
} from 'tensorkeep';
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { outputOf, runScript, startScript } from '../../support/child.js';
import { expectFailure, expectSame, noise } from '../../support/data.js';
import { dataFilesIn, flipBit, freshPath } from '../../support/files.js';

const byLoss = { metric: 'loss', mode: 'min' };
const stateAt = (step) => ({ step, w: noise(2000, step) });
const onDisk = ({ path }) =>
  readdirSync(path)
    .filter((name) => !/^\.tensorkeep-(writer|history)$/.test(name))
    .sort((a, b) => a - b);

async function open(options = {}, path = freshPath()) {
  const manager = await CheckpointManager.open(path, options);
  onTestFinished(() => manager.close());
  return manager;
}

async function withSteps(steps, options = {}) {
  const manager = await open(options);
  for (const step of steps) manager.save(step, stateAt(step));
  await manager.wait();
  return manager;
}

function warnings() {
  const spy = vi.spyOn(process, 'emitWarning').mockImplementation(() => {});
  onTestFinished(() => spy.mockRestore());
  return spy.mock.calls;
}

/** A state whose saves cannot go on until `release` is called. */
async function stuckState() {
  const [device] = cpuDevices(1);
  const w = await devicePut(noise(10), device);
  const counter = new Int32Array(new SharedArrayBuffer(4));
  void runOn(device, new URL('../../support/programs.js', import.meta.url), 'meet', counter, 2);
  return { w, release: () => Atomics.add(counter, 0, 2) };
}

describe('steps', () => {
  test('are listed, ranked and restored, also after reopening', async () => {
    const options = { best: byLoss, stepPrefix: 'checkpoint', stepDigits: 4 };
    const first = await open(options);
    expect([first.steps, first.latestStep, first.bestStep]).toEqual([[], undefined, undefined]);
    for (const [step, loss] of [
      [0, 3],
      [5, 1],
      [12, 2],
    ])
      first.save(step, stateAt(step), { metrics: { loss }, items: { data: { position: step } } });
    expectSame(await first.restore(), stateAt(12));
    const info = first.info(5);
    await first.close();
    expect(onDisk(first).sort()).toEqual(['checkpoint_0000', 'checkpoint_0005', 'checkpoint_0012']);

    const second = await open(options, first.path);
    expect([second.steps, second.latestStep, second.bestStep, second.info(5)]).toEqual([
      [0, 5, 12],
      12,
      5,
      info,
    ]);
    expectSame(
      [await second.restore('best'), await second.restore(0, { item: 'data' })],
      [stateAt(5), { position: 0 }],
    );
    expectSame(await restore(join(info.path, 'default')), stateAt(5));
    expectSame(await restore(info.path), { data: { position: 5 }, default: stateAt(5) });
    await expectFailure(second.restore(4), 'NOT_FOUND', /no step 4; the latest are 0, 5, 12/);
    await expectFailure(second.restore(5, { item: 'config' }), 'NOT_FOUND', /data, default/);
  });

  test('are never saved twice or out of order without a rewind', async () => {
    const manager = await withSteps([1, 3, 5]);
    await expectFailure(() => manager.save(5, 0), 'ALREADY_EXISTS', /rewind\(4\)/);
    await expectFailure(() => manager.maybeSave(5, 0), 'ALREADY_EXISTS', /saved already/);
    await expectFailure(
      () => manager.save(2, 0),
      'INVALID_ARGUMENT',
      /step 5 is later.*rewind\(1\)/,
    );
    const rewinding = manager.rewind(1);
    await expectFailure(() => manager.save(9, 0), 'INVALID_ARGUMENT', /busy with rewind/);
    await rewinding;
    await manager.save(2, 'again');
    await manager.delete(1);
    expect([manager.steps, onDisk(manager), await manager.restore()]).toEqual([
      [2],
      ['2'],
      'again',
    ]);
  });

  test('resume starts afresh only where there is nothing like a step', async () => {
    const manager = await open();
    writeFileSync(join(manager.path, 'log.txt'), '');
    const initial = stateAt(0);
    expect(await manager.resume(initial)).toEqual({ step: undefined, state: initial });
    await manager.save(4, stateAt(4));
    await manager.close();
    const again = await open({}, manager.path);
    expectSame(await again.resume(initial), { step: 4, state: stateAt(4) });
    expect(again.maybeSave(4, initial)).toBeUndefined();
    await expectFailure(
      (await open({ stepPrefix: 'x', readOnly: true }, manager.path)).resume(initial),
      'MISMATCH',
      /like x_7, but it has "4"/,
    );
  });

  test('fall back past damage only when asked, and say so', async () => {
    const manager = await withSteps([1, 2, 3]);
    const spoil = (step) =>
      flipBit(
        join(
          manager.path,
          `${step}/default`,
          dataFilesIn(join(manager.path, `${step}/default`))[0],
        ),
        99,
      );
    spoil(3);
    rmSync(join(manager.path, '2/default'), { recursive: true });
    await expectFailure(manager.resume(stateAt(0)), 'CORRUPT', /3\/default/);
    const warned = warnings();
    expectSame(await manager.restore('latest', { fallback: true }), stateAt(1));
    expect(warned[0][0].message).toMatch(
      /Restored step 1, since these are damaged: .*3, .*2\. Call rewind\(1\)/,
    );
    await manager.close();
    expectSame(await manager.resume(stateAt(0), { fallback: true }), {
      step: 1,
      state: stateAt(1),
    });
    const reopened = await open({}, manager.path);
    await expectFailure(() => reopened.maybeSave(3, 0), 'ALREADY_EXISTS', /rewind/);
    spoil(1);
    await expectFailure(
      manager.resume(stateAt(0), { fallback: true }),
      'CORRUPT',
      /All 3 steps are damaged/,
    );
  });

  test('that have lost their own files are damaged, not absent', async () => {
    const manager = await withSteps([1, 2]);
    for (const name of ['commit_success.txt', '_CHECKPOINT_METADATA', 'default/_METADATA'])
      rmSync(join(manager.path, '2', name));
    await manager.reload();
    await expectFailure(manager.resume(stateAt(0)), 'CORRUPT', /_METADATA/);
  });

  test('have one writer, any number of readers, and no lock left by a crash', async () => {
    const path = freshPath();
    const { child, ended } = startScript(
      { path },
      `await (await CheckpointManager.open(path)).save(1, 1); console.log('ready'); await sleep(1e6);`,
    );
    await new Promise((resolve) => child.stdout.once('data', resolve));
    try {
      await expectFailure(
        CheckpointManager.open(path),
        'ALREADY_EXISTS',
        /another CheckpointManager .* readOnly/,
      );
      const reader = await open({ readOnly: true }, path);
      expect(reader.steps).toEqual([1]);
      await expectFailure(() => reader.save(2, 1), 'INVALID_ARGUMENT', /read-only/);
    } finally {
      child.kill('SIGKILL');
    }
    await ended;
    const writer = await open({}, path);
    await writer.close();
    await expectFailure(() => writer.save(2, 1), 'INVALID_ARGUMENT', /closed/);
    await expectFailure(
      CheckpointManager.open(freshPath(), { readOnly: true }),
      'NOT_FOUND',
      /no such directory/,
    );
  });

  test('of another process reach an evaluator in order', async () => {
    const path = freshPath();
    mkdirSync(path);
    const reader = await open({ readOnly: true }, path);
    const writing = outputOf(
      { path },
      `const run = await CheckpointManager.open(path); for (const step of [1, 2, 3]) { await run.save(step, step, { metrics: { step } }); await sleep(20); }`,
    );
    const seen = [];
    for await (const step of reader.watch({ pollMs: 5 })) {
      seen.push([await reader.restore(step), reader.metrics(step).step]);
      if (step === 3) await reader.close();
    }
    await writing;
    expect(seen).toEqual([
      [1, 1],
      [2, 2],
      [3, 3],
    ]);
  });
});

describe('when to save', () => {
  const losses = [5, 4, 4, Number.NaN, 6, 3, undefined, 3, 7];

  test.each([
    [[everyNSteps(4)], [0, 4, 8]],
    [
      [atSteps([1, 7]), atEnd(5)],
      [1, 5, 7, 8],
    ],
    [[onImprovement(byLoss)], [0, 1, 5]],
    [
      [({ metrics }) => metrics.loss > 5, everyNSeconds(1e6)],
      [4, 8],
    ],
  ])('is the union of the rules: %#', async (saveWhen, expected) => {
    const manager = await open({ saveWhen });
    const saved = losses.flatMap((loss, step) =>
      manager.maybeSave(step, step, { metrics: { loss }, final: step === 8 }) ? step : [],
    );
    await manager.wait();
    expect([saved, manager.steps]).toEqual([expected, expected]);
  });

  test('follows the clock, and under a budget the cost of the last save', async () => {
    let now = 0;
    const clock = vi.spyOn(performance, 'now').mockImplementation(() => now);
    onTestFinished(() => clock.mockRestore());
    const savedUnder = async (rule, costOf) => {
      const manager = await open({ saveWhen: [rule], warnAfterMs: false });
      for (let step = 1; step <= 40; step++) {
        now += 1000;
        manager.maybeSave(step, {
          get slow() {
            now += costOf(step);
            return 1;
          },
        });
      }
      await manager.wait();
      return manager.steps;
    };
    expect(await savedUnder(everyNSeconds(15), () => 0)).toEqual([15, 30]);
    expect(await savedUnder(overheadBudget(0.02), (step) => (step < 10 ? 100 : 300))).toEqual([
      1, 6, 11, 26,
    ]);
  });

  test.each(['SIGTERM', 'SIGUSR1'])(
    'is at once on %s, in a loop that never yields',
    async (signal) => {
      const path = freshPath();
      const output = await outputOf(
        { path, signal },
        `
      process.on(signal, () => console.log('heard too'));
      const manager = await CheckpointManager.open(path, { saveWhen: [onPreemption()] });
      let step = 0;
      while (!manager.shouldStop) {
        if (++step === 100) process.kill(process.pid, signal);
        manager.maybeSave(step, { step });
      }
      assert.deepEqual([manager.steps, fs.existsSync(path + '/' + step)], [[step], true]);
      await sleep(50);
      await manager.close();`,
      );
      expect(output).toBe('heard too');
    },
  );

  test('saves the step again if its pending save fails, even when the caller has heard of that', async () => {
    await outputOf(
      { path: freshPath() },
      `
      const manager = await CheckpointManager.open(path, { saveWhen: [onPreemption()] });
      fs.writeFileSync(path + '/1', 'in the way');
      manager.save(0, noise(32 * MiB));
      manager.save(1, { step: 1 }).catch(() => {});
      process.kill(process.pid, 'SIGTERM');
      assert.throws(() => { while (!manager.shouldStop) manager.maybeSave(1, { step: 1 }); }, { code: 'ALREADY_EXISTS' });
      assert.equal(manager.shouldStop, false);
      fs.rmSync(path + '/1');
      manager.maybeSave(1, { step: 1 });
      assert.deepEqual([manager.shouldStop, manager.steps], [true, [0, 1]]);
      await manager.close();`,
    );
  });

  test("still hears signals on a worker once the main thread's manager is closed", async () => {
    await outputOf(
      { paths: [freshPath(), freshPath()] },
      `
      const manager = await CheckpointManager.open(paths[0], { saveWhen: [onPreemption()] });
      const worker = startWorker(\`
        const manager = await CheckpointManager.open(workerData, { saveWhen: [onPreemption()] });
        parentPort.postMessage('open');
        for (let step = 0; !manager.shouldStop; step++) manager.maybeSave(step, { step });
        await manager.close();\`, paths[1]);
      await once(worker, 'message');
      await manager.close();
      process.kill(process.pid, 'SIGTERM');
      assert.deepEqual(await once(worker, 'exit'), [0]);`,
    );
  });

  test("passes signals on to the main thread's listener when one of two workers' managers is closed", async () => {
    await outputOf(
      { paths: [freshPath(), freshPath()] },
      `
      const [first, second] = paths.map((path) => startWorker(\`
        const manager = await CheckpointManager.open(workerData, { saveWhen: [onPreemption()] });
        parentPort.postMessage('open');
        await new Promise((resolve) => parentPort.once('message', resolve));
        manager.maybeSave(1, { step: 1 });
        await manager.close();
        parentPort.postMessage(manager.steps);\`, path));
      await Promise.all([once(first, 'message'), once(second, 'message')]);
      const heard = once(process, 'SIGTERM');
      first.postMessage('end');
      assert.deepEqual(await once(first, 'message'), [[]]);
      process.kill(process.pid, 'SIGTERM');
      await heard;
      second.postMessage('end');
      assert.deepEqual(await once(second, 'message'), [[1]]);`,
    );
  });

  test('leaves signals as they were once it is closed', async () => {
    const { signal } = await runScript(
      { path: freshPath() },
      `
      await (await CheckpointManager.open(path, { saveWhen: [onPreemption()] })).close();
      process.kill(process.pid, 'SIGTERM');
      await sleep(60_000);`,
    );
    expect(signal).toBe('SIGTERM');
  });
});

describe('what to keep', () => {
  test('is the best 2 and the latest 1 while the loss worsens, whatever odd metrics come, also after reopening', async () => {
    const options = { keep: [latestN(1), bestN(2, byLoss)] };
    const first = await open(options);
    const losses = [2, 1, 3, Number.NaN, -Infinity, Infinity, null, undefined, 2, 9];
    losses.forEach((loss, step) => void first.save(step, step, { metrics: { loss } }));
    await first.close();
    expect([first.steps, onDisk(first)]).toEqual([
      [0, 1, 9],
      ['0', '1', '9'],
    ]);
    const second = await open(options, first.path);
    second.save(10, 10);
    await second.wait();
    expect([second.steps, second.bestStep]).toEqual([[0, 1, 10], 1]);
  });

  test.each([
    [[], [9]],
    [
      [everyNSteps(4), atSteps([1])],
      [1, 4, 8, 9],
    ],
    [[({ step }, all) => step === all.at(-1).step - 1], [8, 9]],
    [[everyNSeconds(1e6)], [1, 9]],
  ])('is the union of the rules, and the latest: %#', async (keep, expected) => {
    const manager = await withSteps([1, 2, 3, 4, 5, 6, 7, 8, 9], { keep });
    expect([manager.steps, onDisk(manager)]).toEqual([expected, expected.map(String)]);
  });

  test('is pruned while the JavaScript thread is busy, and published', async () => {
    const pruned = [];
    const listener = ({ paths }) => pruned.push(...paths);
    subscribe('tensorkeep:prune', listener);
    onTestFinished(() => unsubscribe('tensorkeep:prune', listener));
    const manager = await withSteps([1], { keep: [latestN(1)] });
    manager.save(2, 2);
    const deadline = Date.now() + 100_000;
    while (onDisk(manager).join() !== '2' && Date.now() < deadline);
    expect(onDisk(manager)).toEqual(['2']);
    await manager.wait();
    expect(pruned).toEqual([join(manager.path, '1')]);
  });

  test('survives steps that were removed by hand, and spares what is no step or has damaged metrics', async () => {
    const first = await open();
    for (const step of [1, 2, 3]) first.save(step, stateAt(0), { metrics: { loss: step } });
    await first.close();
    flipBit(join(first.path, '2/metrics/metrics'), 8, 2);
    mkdirSync(join(first.path, '0'));
    const manager = await open({ keep: [bestN(1, byLoss)] }, first.path);
    for (const step of [4, 5, 6]) {
      for (const gone of [1, step - 1])
        rmSync(join(manager.path, `${gone}`), { recursive: true, force: true });
      await manager.save(step, stateAt(0), { metrics: { loss: 10 - step } });
      await manager.wait();
    }
    expect([manager.steps, onDisk(manager)]).toEqual([
      [2, 6],
      ['0', '2', '6'],
    ]);
    expect(manager.info(2).damage).toMatch(/checksum/);
  });

  test('is not something else that was in the way of a step', async () => {
    const manager = await open({ keep: [latestN(1)], maxPending: 3, snapshot: 'borrow' });
    mkdirSync(join(manager.path, '2'));
    writeFileSync(join(manager.path, '2/notes.txt'), 'mine');
    const { w, release } = await stuckState();
    for (const step of [1, 2, 3]) manager.save(step, w);
    release();
    await expectFailure(manager.wait(), 'ALREADY_EXISTS', /not a checkpoint/);
    expect([manager.steps, onDisk(manager)]).toEqual([[3], ['2', '3']]);
  });

  test('is not pruned for the sake of a step that failed', async () => {
    const manager = await open({ keep: [bestN(1, byLoss)], snapshot: 'borrow' });
    await manager.save(1, 1, { metrics: { loss: 2 } });
    const { w, release } = await stuckState();
    const controller = new AbortController();
    manager.save(2, w, { metrics: { loss: 1 }, signal: controller.signal });
    manager.save(3, 3, { metrics: { loss: 3 } });
    controller.abort();
    release();
    await manager.wait();
    expect([manager.steps, manager.bestStep, onDisk(manager)]).toEqual([[1, 3], 1, ['1', '3']]);
  });
});

describe('when storage falls behind', () => {
  test.each([
    ['skip', [1, 2]],
    ['replace', [1, 4]],
  ])('%s', async (whenBusy, expected) => {
    const manager = await open({ whenBusy, snapshot: 'borrow' });
    const { w, release } = await stuckState();
    for (const step of [1, 2, 3, 4]) manager.maybeSave(step, step === 1 ? w : step);
    expect([
      manager.steps,
      existsSync(join(manager.path, '2')),
      existsSync(join(manager.path, '4')),
    ]).toEqual([[], false, false]);
    release();
    await manager.wait();
    expect([manager.steps, onDisk(manager)]).toEqual([expected, expected.map(String)]);
  });

  test('replace spares a step that is pinned, best, or saved outright', async () => {
    const manager = await open({
      whenBusy: 'replace',
      keep: [atSteps([2]), bestN(1, byLoss), ({ step }) => step === 6],
    });
    const state = noise(8e6);
    for (let step = 1; step <= 8; step++)
      manager[step === 6 ? 'save' : 'maybeSave'](step, state, {
        metrics: { loss: step === 4 ? 0 : 9 },
      });
    await manager.wait();
    expect(manager.steps).toEqual([2, 4, 6, 8]);
  });

  test('wait keeps the unfinished saves to the limit', async () => {
    const manager = await open({ maxPending: 3 });
    const commits = [];
    for (let step = 0; step < 30; step++) {
      commits.push(manager.maybeSave(step, step));
      expect(commits.slice(0, -3).every(({ state }) => state === 'committed')).toBe(true);
    }
  });

  test.each(['save', 'wait', 'close'])('a failure surfaces once, at the next %s', async (call) => {
    const manager = await withSteps([1], { keep: [latestN(1)] });
    writeFileSync(join(manager.path, '2'), '');
    const commit = manager.save(2, 2);
    await vi.waitFor(() => expect(commit.state).toBe('failed'), { timeout: 60_000 });
    await expectFailure(() => manager[call](3, 3), 'ALREADY_EXISTS', /Cannot save .*2/);
    await manager.wait();
    expect(manager.steps).toEqual([1]);
  });
});

test.each([
  [() => open({ keepLatest: 3 }), /no option "keepLatest"/],
  [() => open({ keep: latestN(3) }), /an array, such as \[latestN\(3\)\]/],
  [() => open({ keep: [atEnd()] }), /other than onImprovement, atEnd/],
  [() => open({ saveWhen: [latestN(1)] }), /other than latestN/],
  [() => open({ stepPrefix: '../x' }), /stepPrefix/],
  [() => open({ whenBusy: 'replace', maxPending: 1 }), /at least 2/],
  [() => everyNSteps(0), /at least 1/],
  [() => bestN(1, { metric: 'loss' }), /mode .* 'min', 'max'/],
  [() => overheadBudget(2), /such as 0.02/],
  [async () => (await open()).save(1.5, 0), /step must be an integer/],
  [async () => (await open()).save(1, 0, { items: { '../x': 1 } }), /items/],
  [async () => (await open()).save(1, 0, { items: { data: () => {} } }), /the item data/],
  [async () => (await open()).bestStep, /best: \{ metric, mode \}/],
])('bad input names its cause: %#', (work, message) =>
  expectFailure(work, 'INVALID_ARGUMENT', message),
);

test('a subscriber to the end of a save finds the step in the manager', async () => {
  const manager = await open();
  const seen = [];
  const look = () => seen.push(manager.latestStep);
  subscribe('tensorkeep:save:end', look);
  onTestFinished(() => unsubscribe('tensorkeep:save:end', look));
  for (const step of [1, 2]) await manager.save(step, stateAt(step));
  expect(seen).toEqual([1, 2]);
});
