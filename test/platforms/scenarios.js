// What must work on every platform and runtime, in plain JavaScript since Vitest does not run on all
// of them. It starts few processes, which take seconds under an emulator.
//
//   node test/platforms/scenarios.js [PATTERN]
//
// TEST_LAUNCHER is the command that starts the runtime again, as JSON, if that takes more than its
// path. If TEST_HANDOVER names a directory, `theirs` is read there and `ours` is left there.
import assert from 'node:assert/strict';
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import * as fs from 'node:fs';
import { createServer } from 'node:http';
import { tmpdir } from 'node:os';
import { dirname, join, relative } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { fileURLToPath, pathToFileURL } from 'node:url';
import { Worker } from 'node:worker_threads';
import * as tk from 'tensorkeep';
import { weights } from '../support/values.js';
import { stateAt } from './programs.js';
import { sample } from './sample.js';

const here = (path) => fileURLToPath(new URL(path, import.meta.url));
const programs = new URL('programs.js', import.meta.url);
const isWindows = process.platform === 'win32';
const lacks = (facility) => process.env.TENSORKEEP_WITHOUT?.split(',').includes(facility);

const bytesOf = ({ buffer, byteOffset, byteLength }) => Buffer.from(buffer, byteOffset, byteLength);
const assertBytes = (actual, expected) => assert.ok(bytesOf(actual).equals(bytesOf(expected)));

function assertSample(tree) {
  const expected = sample();
  assert.deepEqual(tree.plain, expected.plain);
  assert.deepEqual(Object.keys(tree.tensors), Object.keys(expected.tensors));
  for (const [name, { data, dtype, shape }] of Object.entries(expected.tensors)) {
    assert.deepEqual([tree.tensors[name].dtype, tree.tensors[name].shape], [dtype, shape]);
    assertBytes(tree.tensors[name].data, data);
  }
}

const assertWhole = ({ step, w }) => assertBytes(w, stateAt(step).w);

/** Its output goes to a file, since Node under Wine cannot inherit a pipe of Unix. */
function start(directory, ...args) {
  const [command, ...prefix] = JSON.parse(process.env.TEST_LAUNCHER ?? 'null') ?? [
    process.execPath,
  ];
  const log = `${directory}.log`;
  const output = fs.openSync(log, 'w');
  const child = spawn(command, [...prefix, ...args], { stdio: ['ignore', output, output] });
  fs.closeSync(output);
  const ended = once(child, 'exit').then(([code]) => ({
    code,
    text: fs.readFileSync(log, 'utf8'),
  }));
  return { child, ended };
}

async function untilReady(path, ended) {
  let end;
  ended.then((how) => {
    end = how;
  });
  while (!fs.existsSync(`${path}.ready`)) {
    assert.equal(end, undefined);
    await sleep(10);
  }
  fs.rmSync(`${path}.ready`);
}

const scenarios = {
  async 'every dtype comes back, however it is saved and restored'(directory) {
    for (const options of [
      {},
      { snapshot: 'borrow' },
      { compression: 'none' },
      { compression: 3 },
    ]) {
      const path = join(directory, `${Object.values(options)}-`);
      await tk.save(path, sample(), options);
      await tk.verify(path);
      assertSample(await tk.restore(path));
    }
    const into = sample();
    for (const { data } of Object.values(into.tensors)) bytesOf(data).fill(0);
    await tk.restore(join(directory, '-'), { into });
    assertSample(into);
  },

  async 'checkpoints travel between platforms'(directory) {
    for (const name of ['v1', 'v1-sharded', 'v1-cluster', 'v1-run/2'])
      await tk.verify(here(`../golden/${name}`));
    const handover = process.env.TEST_HANDOVER ?? directory;
    await tk.save(join(handover, 'ours'), sample());
    assertSample(await tk.restore(join(handover, handover === directory ? 'ours' : 'theirs')));
  },

  async "other programs' files are read and written, and casts round alike"(directory) {
    const [deflated, stored] = ['deflated', 'stored'].map((name) =>
      here(`../formats/fixtures/${name}.npz`),
    );
    assert.deepEqual(await tk.restore(deflated), await tk.restore(stored));
    const file = join(directory, 'model.safetensors');
    const w = Float32Array.from({ length: 64 }, (_, i) => [1, -2.5, 65519, 1 + 2 ** -11][i % 4]);
    await tk.exportSafetensors(file, { w: new Float32Array(1) });
    await tk.exportSafetensors(file, { w }, { overwrite: true });
    const halves = Uint16Array.from(w, (_, i) => [0x3c00, 0xc100, 0x7bff, 0x3c00][i % 4]);
    assertBytes((await tk.restore(file, { cast: 'float16' })).w.data, halves);
    await assert.rejects(tk.restore(file, { cast: 'float8_e4m3fn' }), { code: 'LIMIT' });
  },

  async 'paths may be long, in any script, relative or URLs'(directory) {
    const long = join(directory, 'données 模型 🧠', ...Array(4).fill('x'.repeat(90)), 'step');
    await tk.save(long, stateAt(1));
    assert.ok(fs.existsSync(join(long, 'commit_success.txt')));
    for (const path of [pathToFileURL(long), relative('.', long)])
      assert.equal((await tk.restore(path)).step, 1);
  },

  async 'a save goes through a link'(directory) {
    const [target, link] = [join(directory, 'target'), join(directory, 'link')];
    await tk.save(target, stateAt(2));
    try {
      fs.symlinkSync(target, link, 'junction');
    } catch (error) {
      if (error.code === 'ENOTSUP') return 'Wine makes no links';
      throw error;
    }
    await tk.save(link, stateAt(3), { overwrite: true });
    assert.equal((await tk.restore(target)).step, 3);
  },

  async 'saves to names that differ only in case commit in order'(directory) {
    // Whether or not the file system takes these for one name, the last call wins.
    const [upper, lower] = [join(directory, 'Case'), join(directory, 'case')];
    await Promise.all([
      tk.save(upper, { step: 4, w: weights(2e6) }, { overwrite: true }),
      tk.save(lower, { step: 5 }, { overwrite: true }),
    ]);
    assert.equal((await tk.restore(lower)).step, 5);
  },

  async "failures have their code, and the system's"(directory) {
    await assert.rejects(tk.restore(join(directory, 'absent')), { code: 'NOT_FOUND' });
    await tk.save(join(directory, 'a'), 1);
    await assert.rejects(tk.save(join(directory, 'a'), 2), { code: 'ALREADY_EXISTS' });
    fs.writeFileSync(join(directory, 'file'), '');
    const { code, cause } = await tk.save(join(directory, 'file', 'a'), 1).catch((error) => error);
    assert.equal(code, 'IO');
    assert.match(cause.code, /^(ENOTDIR|ENOENT)$/);
    if (isWindows) await assert.rejects(tk.save(join(directory, 'a:stream'), 1), { code: 'IO' });
  },

  async 'a buffer that is transferred in mid-flight gives the right bytes or an error'(directory) {
    const path = join(directory, 'a');
    const arrays = () => Array.from({ length: 200 }, () => new Uint32Array(16384).fill(3));
    const kept = [];
    const takeAway = (tree) => {
      for (const { buffer } of tree.toReversed()) {
        const moved = buffer.transfer?.(16) ?? structuredClone(buffer, { transfer: [buffer] });
        kept.push(moved, new Uint32Array(16000).fill(7));
      }
    };
    const borrowed = arrays();
    const commit = tk.save(path, borrowed, { snapshot: 'borrow' });
    takeAway(borrowed);
    await commit;
    for (const array of await tk.restore(path)) assertBytes(array, new Uint32Array(16384).fill(3));

    const into = arrays();
    let taken = false;
    const restored = tk.restore(path, { into }).then(
      () => assert.ok(!taken),
      ({ code }) => assert.match(code, /INVALID_ARGUMENT|MISMATCH/),
    );
    await Promise.race([restored, sleep(3)]);
    taken = true;
    takeAway(into);
    await restored;
    for (const array of kept.filter(ArrayBuffer.isView)) assert.ok(array.every((x) => x === 7));
  },

  async 'an overwrite beside a reader, and a kill, leave a whole checkpoint'(directory) {
    const path = join(directory, 'a');
    for (const steps of [6, 2]) {
      const { child, ended } = start(directory, fileURLToPath(programs), 'overwriteForEver', path);
      await untilReady(path, ended);
      for (let step = 0; step < steps; await sleep(20)) {
        const state = await tk.restore(path);
        assertWhole(state);
        assert.equal(child.exitCode, null);
        step = state.step;
      }
      child.kill('SIGKILL');
      assert.equal((await ended).text, '');
      assertWhole(await tk.restore(path));
    }
    await tk.save(path, stateAt(0), { overwrite: true });
    if (!lacks('locks')) assert.deepEqual(fs.readdirSync(directory), ['a']);
  },

  async 'a manager links, prunes, locks and resumes'(directory) {
    const frozen = weights(1e6);
    const manager = await tk.CheckpointManager.open(directory, { keep: [tk.latestN(2)] });
    if (!lacks('locks'))
      await assert.rejects(tk.CheckpointManager.open(directory), { code: 'ALREADY_EXISTS' });
    let report;
    for (let step = 1; step <= 4; step++)
      report = await manager.save(step, { frozen, step }, { items: { data: { at: step } } });
    assert.equal(report.writtenBytes < 1e6, !lacks('hard-links'));
    await manager.close();
    assert.deepEqual(
      fs
        .readdirSync(directory)
        .filter((name) => !/^\.tensorkeep-(writer|history)$/.test(name))
        .sort(),
      ['3', '4'],
    );
    const again = await tk.CheckpointManager.open(directory);
    const { step, state } = await again.resume({ frozen: new Float32Array(1e6), step: 0 });
    assert.deepEqual([step, state.step], [4, 4]);
    assertBytes(state.frozen, frozen);
    assert.deepEqual(await again.restore(3, { item: 'data' }), { at: 3 });
    await again.close();
  },

  async 'a manager sets a damaged step aside, and goes on'(directory) {
    const manager = await tk.CheckpointManager.open(directory);
    for (const step of [1, 2]) await manager.save(step, stateAt(step));
    await manager.close();
    fs.rmSync(join(directory, '2/default/manifest.ocdbt'));
    const again = await tk.CheckpointManager.open(directory);
    const { state, setAside } = await again.resume(stateAt(0), { fallback: true });
    assert.deepEqual([state.step, setAside.map(({ step }) => step)], [1, [2]]);
    assert.ok(fs.existsSync(setAside[0].path));
    await again.save(2, stateAt(2));
    assertWhole(await again.restore(2));
    await again.close();
  },

  async 'a model is read from a web server, in ranges, and from memory'(directory) {
    const w = weights(1e6);
    await tk.exportSafetensors(join(directory, 'a.safetensors'), { w });
    const bytes = fs.readFileSync(join(directory, 'a.safetensors'));
    assertBytes((await tk.restore(bytes)).w.data, w);
    const server = createServer(({ headers }, response) => {
      const [first, asked] = headers.range.match(/\d+/g).map(Number);
      const last = Math.min(asked, bytes.length - 1);
      response.writeHead(206, {
        etag: '"a"',
        'content-range': `bytes ${first}-${last}/${bytes.length}`,
      });
      response.end(bytes.subarray(first, last + 1));
    });
    await once(server.listen(0, '127.0.0.1'), 'listening');
    try {
      const url = `http://127.0.0.1:${server.address().port}/a.safetensors`;
      const own = await fetch(url, { headers: { range: 'bytes=0-0' } }).catch((error) => error);
      if (own.cause?.code === 'UNKNOWN') return "Node's own fetch cannot connect, as under Wine 8";
      assertBytes((await tk.restore(url)).w.data, w);
    } finally {
      server.close();
      server.closeAllConnections();
    }
  },

  async 'a loop that never yields saves when it is preempted'(directory) {
    if (isWindows) return 'Node cannot press Ctrl-C for a child';
    const path = join(directory, 'run');
    const { child, ended } = start(directory, fileURLToPath(programs), 'trainUntilPreempted', path);
    await untilReady(path, ended);
    process.kill(child.pid, 'SIGTERM');
    assert.deepEqual(await ended, { code: 0, text: 'stopped\n' });
    assert.ok(
      (await (await tk.CheckpointManager.open(path, { readOnly: true })).restore()).step > 0,
    );
  },

  async 'workers save, and may be terminated in mid-save'(directory) {
    const [first, second] = [join(directory, 'a'), join(directory, 'b')];
    const saver = new Worker(programs, { workerData: { program: ['saveAndReport', first] } });
    assert.deepEqual(await once(saver, 'message'), ['saved']);
    assertWhole(await tk.restore(first));
    const looper = new Worker(programs, { workerData: { program: ['overwriteForEver', second] } });
    await untilReady(second, once(looper, 'exit'));
    await looper.terminate();
    assertWhole(await tk.restore(second));
    await tk.save(second, stateAt(0), { overwrite: true });
  },

  async 'tensors go to devices, are worked on there, and come back'(directory) {
    const mesh = new tk.Mesh(tk.cpuDevices(2), { x: 2 });
    const values = Float32Array.from({ length: 10_000 }, (_, i) => i);
    for (const kind of ['device', 'pinned_host', 'disk']) {
      const placed = await tk.devicePut(values, mesh.sharding('x').withMemoryKind(kind));
      assertBytes((await tk.deviceGet(placed)).data, values);
      placed.dispose();
    }
    const w = await tk.devicePut(values, mesh.sharding('x'));
    await tk.runOn(mesh, programs, 'addToShard', w, 1);
    await tk.save(directory, { w });
    w.dispose();
    assertBytes(
      (await tk.restore(directory)).w.data,
      values.map((x) => x + 1),
    );
  },

  async "a tensor over the caller's arrays gives its bytes or an error, whatever befalls them"() {
    const sharding = new tk.Mesh(tk.cpuDevices(1), { x: 1 }).sharding();
    const fives = new Uint32Array(50_000).fill(5);
    const kept = [];
    for (const takeAway of [
      () => {},
      (buffer) => buffer.transfer?.(16),
      (buffer) => structuredClone(buffer, { transfer: [buffer] }).transfer?.(16),
      (buffer) => ArrayBuffer.prototype.transfer?.call(buffer, 16),
    ]) {
      const own = fives.slice();
      const wrapped = tk.tensorFromShards([own], { shape: [50_000], sharding });
      try {
        takeAway(own.buffer);
      } catch (error) {
        assert.match(error.name, /TypeError|DataCloneError/);
      }
      kept.push(new Uint32Array(49_000).fill(7));
      await tk.deviceGet(wrapped).then(
        ({ data }) => assertBytes(data, fives),
        ({ code }) => assert.deepEqual([code, own.length], ['INVALID_ARGUMENT', 0]),
      );
    }
  },

  async 'a cluster commits through its service thread'(directory) {
    const cluster = await tk.joinCluster({
      coordinator: join(directory, 'meet'),
      rank: 0,
      size: 1,
    });
    await tk.save(join(directory, 'a'), stateAt(9), { cluster });
    await cluster.close();
    assertWhole(await tk.restore(join(directory, 'a')));
  },

  async 'the command line inspects and verifies'(directory) {
    const root = dirname(fileURLToPath(import.meta.resolve('tensorkeep/package.json')));
    const { bin } = JSON.parse(fs.readFileSync(join(root, 'package.json'), 'utf8'));
    const run = (...args) => start(directory, join(root, bin.tensorkeep), ...args).ended;
    await tk.save(directory, stateAt(1));
    const inspected = await run('inspect', directory);
    assert.match(inspected.text, /w +uint32\[300000\]/);
    assert.equal(inspected.code, 0);
    const data = fs.readdirSync(join(directory, 'd')).find((name) => !name.endsWith('.index'));
    fs.writeFileSync(join(directory, 'd', data), 'damage', { flag: 'r+' });
    assert.equal((await run('verify', directory)).code, 1);
  },
};

const top = fs.mkdtempSync(join(tmpdir(), 'tensorkeep-platform-'));
const counts = { passed: 0, failed: 0, skipped: 0 };
for (const [i, [name, scenario]] of Object.entries(scenarios).entries()) {
  if (!new RegExp(process.argv[2] ?? '').test(name)) continue;
  const directory = join(top, String(i));
  fs.mkdirSync(directory);
  const [outcome, detail] = await scenario(directory).then(
    (whyNot) => (whyNot ? ['skipped', `: ${whyNot}`] : ['passed', '']),
    (error) => ['failed', `\n${error.stack}`],
  );
  counts[outcome]++;
  console.log(`${outcome}: ${name}${detail}`);
}
fs.rmSync(top, { recursive: true });
console.log(`${counts.passed} passed, ${counts.failed} failed, ${counts.skipped} skipped`);
process.exitCode = counts.failed === 0 ? 0 : 1;
