import {
  cpSync,
  mkdtempSync,
  readFileSync,
  renameSync,
  rmSync,
  statSync,
  truncateSync,
  writeFileSync,
} from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import {
  convert,
  exportSafetensors,
  inspect,
  openCheckpoint,
  restore,
  restoreSlice,
  toNumbers,
  verify,
} from 'tensorkeep';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { cli } from '../support/child.js';
import { expectFailure, expectSame } from '../support/data.js';
import { filesIn, flipBit, freshPath, scratch } from '../support/files.js';
import { expectRowsOfWholeReads } from '../support/rows.js';
import { serve } from '../support/web.js';
import { dcp, describeTree } from './support.js';

const root = mkdtempSync(join(tmpdir(), 'tensorkeep-test-'));
const at = (...names) => join(root, ...names);
const shard = (rank, part = 1, parts = 1) =>
  `shard-0000${rank}-model-0000${part}-of-0000${parts}.safetensors`;
let expected: Record<string, Record<string, object>>;

beforeAll(() => {
  expected = dcp('write', { root });
}, 120_000);
afterAll(() => rmSync(root, { recursive: true }));

function copyOf(name, ...without) {
  const path = freshPath();
  cpSync(at(name), path, { recursive: true });
  for (const file of without) rmSync(join(path, file));
  return path;
}

describe('what four processes of PyTorch have saved', () => {
  test.each([
    ['nested', true],
    ['flat', true],
    ['views', false],
    ['large', true],
    ['file-each', true],
    ['zstd', true],
    ['zstd-large', true],
    ['per-rank', true],
    ['per-rank-zstd', true],
    ['unchecked', false],
    ['unchecked-zstd', false],
    ['inner-safetensors', false],
    ['safetensors', false],
    ['safetensors-parts', false],
  ])('%s restores, verifies and converts', async (name, hasChecksums) => {
    expect(describeTree(await restore(at(name)))).toEqual(expected[name]);
    const storedBytes = filesIn(at(name)).reduce(
      (sum, file) => sum + statSync(at(name, file)).size,
      0,
    );
    expect(await inspect(at(name))).toMatchObject({ format: 'dcp', hasChecksums, storedBytes });
    await verify(at(name));
    const { path } = await convert(at(name), freshPath());
    expect(describeTree(await restore(path))).toEqual(expected[name]);
  });

  test("100,000 tensors are within the parsers' budget", { tags: 'long' }, async () =>
    expect((await inspect(at('many'))).tensors).toHaveLength(100_000),
  );

  test('so are 400 tensors on 512 ranks', { tags: 'long' }, async () => {
    const name = 'model.layers.399.mlp.down_proj.weight';
    const { [name]: last } = await restore(at('wide'), { select: `["${name}"]` });
    expect(last.shape).toEqual([1024, 2]);
    expect([...last.data]).toEqual(Array.from({ length: 2048 }, (_, i) => i % 4));
  });

  test.each(['flat', 'safetensors'])("%s with a config becomes a model's folder", async (name) => {
    const from = copyOf(name);
    writeFileSync(join(from, 'config.json'), '{"model_type":"bert"}');
    const { path, files } = await convert(from, freshPath(), { format: 'safetensors' });
    expect(filesIn(path)).toEqual(['config.json', 'model.safetensors']);
    expect(files).toEqual({ converted: filesIn(at(name)), copied: ['config.json'], left: [] });
  });

  test('keys keep the order of the state dict', async () => {
    expect(Object.keys((await restore(at('nested'))).tensors)).toEqual(
      Object.keys(expected.nested.tensors),
    );
  });

  test.each(['flat', 'large', 'zstd-large', 'safetensors'])(
    '%s becomes one safetensors file',
    async (name) => {
      const { path } = await convert(at(name), join(scratch(), 'model.safetensors'));
      expect(describeTree(await restore(path))).toEqual(expected[name]);
      expect((await inspect(path)).metadata).not.toHaveProperty('DCP_SHARDING_INFO');
    },
  );

  test.each([
    ['nested', 'tensors.pinwheel', (row, column) => 9 * row + column],
    ['nested', 'tensors.transposed', (row, column) => 9 * row + column],
    ['zstd', 'tensors.transposed', (row, column) => 9 * row + column],
    ['views', 'repeated', (row) => 9 * row],
  ])('slices and casts of %s %s cross its boxes', async (name, leaf, valueAt) => {
    const handle = await openCheckpoint(at(name));
    for (let top = 0; top < 7; top++)
      for (let left = 0; left < 9; left++) {
        const [bottom, right] = [Math.min(top + 4, 7), Math.min(left + 5, 9)];
        const wanted = [];
        for (let row = top; row < bottom; row++)
          for (let column = left; column < right; column++) wanted.push(valueAt(row, column));
        const { data } = await handle.slice(leaf, [
          [top, bottom],
          [left, right],
        ]);
        expect([...data]).toEqual(wanted);
      }
    await handle.close();
    await expectRowsOfWholeReads(at(name), [leaf]);
    const cast = await restoreSlice(at(name), leaf, [], { cast: 'float64' });
    expect([...toNumbers(cast)]).toEqual(
      Array.from({ length: 63 }, (_, i) => valueAt(Math.floor(i / 9), i % 9)),
    );
  });

  test('diff compares elements, however they were sharded and stored', async () => {
    expect(await cli('diff', at('zstd'), at('per-rank'))).toMatchObject({ code: 0 });
    const changed = copyOf('safetensors');
    flipBit(join(changed, shard(4)), statSync(join(changed, shard(4))).size - 1);
    expect(await cli('diff', at('flat'), changed)).toMatchObject({ code: 1 });
  });

  test.each([
    ['nested', ''],
    ['nested', '/.metadata'],
    ['zstd', ''],
    ['per-rank', ''],
    ['per-rank', '/__2.metadata'],
  ])('%s%s opens on a server that lists nothing', async (name, file) => {
    const site = await serve(root);
    expect(describeTree(await restore(`${site.url}/${name}${file}`))).toEqual(expected[name]);
  });

  test('opening takes a few requests for each file, not one for each tensor', async () => {
    const site = await serve(root);
    await inspect(`${site.url}/flat`);
    expect(site.requests.filter(({ url }) => url.endsWith('__1_0.distcp')).length).toBeLessThan(4);
  });
});

describe('a part does not pass for the whole', () => {
  test.each([
    ['nested', '__2_0.distcp'],
    ['nested', '.metadata'],
    ['zstd', '.metadata'],
    ['per-rank', '__0.metadata'],
    ['per-rank', '__1.metadata'],
    ['per-rank', '__3.metadata'],
    ['per-rank', '__3_0.distcp'],
    ['per-rank', '__3.metadata', '__3_0.distcp'],
    ['safetensors', shard(1)],
    ['safetensors', shard(3)],
    ['safetensors', shard(4)],
    ['safetensors', shard(2), shard(3), shard(4)],
    ['safetensors-parts', shard(2, 2, 2)],
    ['safetensors-parts', shard(4, 1, 2)],
  ])('%s without %s names it', async (name, ...lost) => {
    await expectFailure(restore(copyOf(name, ...lost)), 'CORRUPT', lost[0]);
  });

  test.each([
    ['nested', '__0_0.distcp'],
    ['zstd', '__1_0.distcp'],
    ['inner-safetensors', '__1_0.distcp'],
    ['safetensors', shard(1)],
  ])('%s/%s is refused alone', async (name, file) => {
    await expectFailure(restore(at(name, file)), 'UNSUPPORTED', /one rank's part/);
  });

  test('a shard is refused by its offsets too, and the file of a single process is not', async () => {
    await expectFailure(
      restore(readFileSync(at('safetensors', shard(2)))),
      'UNSUPPORTED',
      /one rank's part/,
    );
    expect(describeTree(await restore(at('one-process')))).toEqual(expected['one-process']);
  });

  test('boxes that leave a gap or overlap are refused', async () => {
    await expectFailure(inspect(at('gap')), 'CORRUPT', /rows.* leave a gap: they hold 27 of 30/);
    await expectFailure(
      inspect(at('overlap')),
      'CORRUPT',
      /overlap: \[0:4, 0:3\] and \[3:6, 0:3\]/,
    );
  });

  test('what differs between ranks is not taken from one of them', async () => {
    for (const select of ['own', 'value'])
      await expectFailure(
        restore(at('disagreeing'), { select }),
        'UNSUPPORTED',
        /ranks saved different values/,
      );
    expect([...(await restore(at('disagreeing'), { select: 'same' })).same.data]).toEqual([1, 1]);
  });

  test("another program's .metadata, or a consolidated model, leaves a folder what it was", async () => {
    const [folder, state] = [copyOf('flat'), await restore(at('one-process'))];
    await exportSafetensors(join(folder, 'model.safetensors'), state);
    writeFileSync(join(folder, 'config.json'), '{}');
    expectSame(await restore(folder), state);
    const other = scratch();
    renameSync(join(folder, 'model.safetensors'), join(other, 'weights.safetensors'));
    writeFileSync(join(other, '.metadata'), 'project_type: app\n');
    expectSame(await restore(other), state);
  });
});

describe('damage', () => {
  test.each(['large', 'zstd-large'])('a changed bit in %s is found by its CRC-32', async (name) => {
    const path = copyOf(name);
    flipBit(join(path, '__2_0.distcp'), 1_000_000);
    await expectFailure(restore(path), 'CORRUPT', /__2_0\.distcp/);
    await expectFailure(
      convert(path, join(scratch(), 'model.safetensors')),
      'CORRUPT',
      /__2_0\.distcp/,
    );
  });

  test("a changed bit in a tensor's header costs only that tensor", async () => {
    const path = copyOf('flat');
    const file = join(path, '__3_0.distcp');
    flipBit(file, readFileSync(file).indexOf('FloatStorage'));
    await expectFailure(restore(path), 'CORRUPT', /__3_0\.distcp.*checksum/);
    const rescued = describeTree(await restore(path, { select: 'columns', rescue: true }));
    expect(rescued).toEqual({ columns: expected.flat.columns });
  });

  test.each([
    ['flat', '__1_0.distcp'],
    ['flat', '.metadata'],
    ['per-rank-zstd', '__1_0.distcp'],
    ['inner-safetensors', '__1_0.distcp'],
    ['safetensors', shard(2)],
  ])('%s with %s cut short says so', async (name, file) => {
    const path = copyOf(name);
    truncateSync(join(path, file), statSync(join(path, file)).size - 10);
    await expectFailure(restore(path), 'CORRUPT', new RegExp(`${file}.*cut short`));
  });
});
