// `tensorkeep bench`, on tiny inputs. No time is asserted.
import { lstatSync, readdirSync, readFileSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { pathToFileURL } from 'node:url';
import { CheckpointManager, exportSafetensors, registerClass, save, tensor } from 'tensorkeep';
import { describe, expect, test } from 'vitest';
import { cli, root, startNode } from './support/child.js';
import { weights } from './support/data.js';
import { freshPath, scratch } from './support/files.js';

const command = (...args) => [
  'dist/lib/cli/main.js',
  'bench',
  '--runs',
  '1',
  '--dir',
  scratch(),
  ...args,
];

/** Runs the benchmark as on a machine without Python. */
const bench = (...args) => startNode(command(...args), { TENSORKEEP_PEERS: scratch() }).ended;

const namesOf = ({ contenders }) => contenders.map(({ name }) => name);
const ours = ['tensorkeep, copy', 'tensorkeep, borrow', 'memcpy, raw I/O'];
const baselines = ['v8.serialize', 'safetensors in JS'];

test('every contender is measured on every workload and drawn, and nothing is left', {
  tags: 'long',
}, async () => {
  const [directory, chart] = [scratch(), join(scratch(), 'chart.svg')];
  const flags = ['--size', '1MB', '--threads', '3', '--dir', directory, '--svg', chart, '--json'];
  const { stdout, stderr } = await bench(...flags);
  expect(stderr).not.toContain('\r');
  const { threads, workloads } = JSON.parse(stdout);
  expect(threads).toBe(3);
  expect(workloads.map((result) => [result.workload, ...namesOf(result)])).toEqual([
    ['adam', ...ours, 'tensorkeep, 4 devices', ...baselines],
    ...['bf16', 'one', 'many'].map((name) => [name, ...ours, ...baselines]),
  ]);
  for (const { median } of workloads.flatMap(({ contenders }) => contenders))
    expect(Math.min(median.blockedMs, median.durableMs)).toBeGreaterThan(0);
  for (const { contenders } of workloads)
    expect(contenders[0].median.reservedMs).toBeGreaterThan(0);
  const labels = readFileSync(chart, 'utf8').match(/(?<=text-anchor="end">)[^<]+/g);
  expect(labels).toEqual(
    Array(4)
      .fill(['tensorkeep', ...baselines])
      .flat(),
  );
  expect(readdirSync(directory)).toEqual([]);
});

test('the other cases give their figures, and name the peers that they lack', {
  tags: 'long',
}, async () => {
  const figures = {
    kinds: 'half pruned: stored',
    codec: 'bfloat16EncodeGBps',
    threads: 'adamSave',
    loop: 'borrowMs',
    incremental: 'frozenMs',
    diff: 'sameBankMs',
    swap: 'swapMs',
    mmap: 'manyMs',
    rows: 'tensorkeepRowsMs',
  };
  const { stdout, stderr } = await bench(...Object.keys(figures), '--size', '1MB', '--json');
  const result = JSON.parse(stdout);
  for (const [name, key] of Object.entries(figures))
    expect(result[name][key], name).toBeGreaterThan(0);
  expect(stderr).toMatch(/Blosc2 is left out; install it with .*setup blosc2/);
});

test('--help explains each case, and each row and column that is printed', async () => {
  const [help, table, refusal] = await Promise.all([
    cli('bench', '--help'),
    bench('adam', '--size', '100kB', '--markdown'),
    bench('gpt'),
  ]);
  const [header, , title, ...rows] = table.stdout
    .match(/^\|.*/gm)
    .map((line) => line.slice(2, -2).split(' | '));
  expect(title[0]).toMatch(/^\*\*adam: .* in 444 tensors\*\*$/);
  expect(rows.map((row) => row.length)).toEqual(Array(6).fill(header.length));
  const cases = refusal.stderr.trim().split('The cases are ')[1].split(', ');
  for (const name of [...cases, ...header.slice(1), ...rows.map(([name]) => name)])
    expect(help.stdout).toMatch(new RegExp(`^  ${name}  +\\S`, 'm'));
});

test('a terminal sees each round on standard error, and the line is erased', async () => {
  const pretend = ['--import', 'data:text/javascript,process.stderr.isTTY = true'];
  const args = [...pretend, ...command('one', '--size', '100kB', '--no-baselines')];
  const { stdout, stderr } = await startNode(args, { TERM: 'xterm' }).ended;
  expect(stderr).toContain('\r[1/1] one: round 2 of 2, tensorkeep, borrow\x1b[K');
  expect(stderr.endsWith('\r\x1b[K')).toBe(true);
  expect(stdout).toMatch(/tensorkeep, copy .* ms/);
  expect(stdout).not.toMatch(/\r|v8/);
});

describe("a user's checkpoint", () => {
  const w = tensor(weights(6000), { shape: [20, 300] });
  const tree = {
    params: { w, tied: w },
    mask: tensor(Uint8Array.of(1, 0, 1), { dtype: 'bool' }),
    count: tensor(BigInt64Array.of(7n), { shape: [] }),
    empty: new Float32Array(0),
    note: 'no tensor',
  };
  const timeIt = async (...args) => {
    const { stdout, stderr } = await bench(...args, '--json');
    return { ...JSON.parse(stdout).workloads[0], stderr };
  };
  /** All that a write would change. */
  const stateOf = (directory) =>
    ['.', ...readdirSync(directory, { recursive: true })].map((name) => {
      const { size, mtimeNs, ctimeNs } = lstatSync(join(directory, name), { bigint: true });
      return [name, size, mtimeNs, ctimeNs];
    });

  test('is timed beside the original, and is not changed', async () => {
    const manager = await CheckpointManager.open(freshPath());
    await manager.save(3, tree);
    await manager.close();
    const before = stateOf(manager.path);
    const result = await timeIt(join(manager.path, 'latest'));
    expect(result).toMatchObject({ bytes: 24_011, leaves: 4 });
    expect(namesOf(result)).toEqual([...ours, 'the original (tensorkeep)', ...baselines]);
    expect(stateOf(manager.path)).toEqual(before);
  });

  test('gives as many tensors as fit into --size', async () => {
    const { path } = await save(freshPath(), tree);
    const result = await timeIt(path, '--size', '1kB', '--no-baselines');
    expect(result).toMatchObject({
      bytes: 11,
      stderr: expect.stringMatching(/only 3 of 4 tensors/),
    });
    expect(namesOf(result)).toEqual(ours);
  });

  test('may hold an instance of a class that only its own program knows', async () => {
    class Model {
      w = w;
    }
    registerClass(Model, {
      name: 'BenchModel',
      save: ({ w }) => ({ w }),
      restore: () => new Model(),
    });
    const { path } = await save(freshPath(), { model: new Model() });
    expect(await timeIt(path, '--no-baselines')).toMatchObject({
      bytes: 24_000,
      stderr: expect.stringMatching(/the original is not timed.*BenchModel/),
    });
  });

  test('is never the place to write to', async () => {
    const place = scratch();
    const [path, file, link] = ['saved', 'model.safetensors', 'link'].map((name) =>
      join(place, name),
    );
    await save(path, tree);
    await exportSafetensors(file, { w });
    symlinkSync(path, link, 'junction');
    const before = stateOf(place);
    const results = await Promise.all([
      bench(path, '--dir', path),
      bench(path, '--dir', join(link, 'new/below')),
      bench(file, '--svg', file),
    ]);
    for (const result of results)
      expect(result).toMatchObject({
        code: 2,
        stderr: expect.stringMatching(/would write into the checkpoint/),
      });
    expect(stateOf(place)).toEqual(before);
  });

  test('must have a tensor', async () => {
    const { path } = await save(freshPath(), { note: 'no tensor' });
    expect(await bench(path)).toMatchObject({
      code: 2,
      stderr: expect.stringMatching(/has no tensor to time/),
    });
  });
});

test.each([
  [['--size', 'big'], /such as 500MB/],
  [['--size', '900TB'], /at most/],
  [['--threads', '0'], /at least 1/],
  [['gpt'], /adam, bf16, one, many/],
  [['kinds', '--svg', 'chart.svg'], /--svg draws workloads/],
  [['--markdown', '--json'], /cannot be used with/],
])('the benchmark refuses %j', async (args, message) => {
  expect(await bench(...args)).toMatchObject({ code: 2, stderr: expect.stringMatching(message) });
});

test('the benchmark is found when a wrapper imports the command line', async () => {
  const wrapper = join(scratch(), 'wrapper.mjs');
  writeFileSync(wrapper, `import '${pathToFileURL(join(root, 'dist/lib/cli/main.js'))}';`);
  expect((await startNode([wrapper, 'bench', '--help']).ended).stdout).toContain('Workloads');
});

test('a failure is reported in the JSON, and ends with 3', async () => {
  const { code, stdout } = await bench('--json', '--dir', join(root, 'package.json/below'));
  expect([code, JSON.parse(stdout).error.code]).toEqual([3, 'IO']);
});

test.each(['SIGINT', 'SIGTERM'])('the benchmark cleans up and dies by %s', async (signal) => {
  const directory = scratch();
  const { child, ended } = startNode(
    command('one', '--size', '1MB', '--runs', '100000', '--dir', directory),
  );
  while (readdirSync(directory).length === 0 && child.exitCode === null) await sleep(5);
  child.kill(signal);
  expect(await ended).toMatchObject({ signal, stderr: '' });
  expect(readdirSync(directory)).toEqual([]);
});
