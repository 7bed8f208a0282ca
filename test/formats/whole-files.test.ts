import { copyFileSync, mkdtempSync, readFileSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import {
  CheckpointError,
  convert,
  inspect,
  openCheckpoint,
  restore,
  restoreSlice,
  verify,
} from 'tensorkeep';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { expectFailure } from '../support/data.js';
import { flipBit, scratch } from '../support/files.js';
import { callerOf, describeTree } from './support.js';

const root = mkdtempSync(join(tmpdir(), 'tensorkeep-whole-'));
const at = (name) => join(root, name);
const valuesOf = ({ data }) => [...data];
let expected = {};

beforeAll(() => {
  expected = callerOf('models', 'whole_files.py')('write', { root });
});
afterAll(() => rmSync(root, { recursive: true }));

function copyOf(name) {
  const copy = join(scratch(), name);
  copyFileSync(at(name), copy);
  return copy;
}

/** A copy of a file with one bit flipped, where it first has `bytes`. */
function damaged(name, bytes = Buffer.from(Float32Array.of(100, 101).buffer)) {
  const copy = copyOf(name);
  flipBit(copy, readFileSync(copy).indexOf(bytes));
  return copy;
}

test('rare layouts, appended saves and arrays of objects read as Python reads them', async () => {
  expect(Object.keys(expected)).toHaveLength(14);
  for (const [name, tree] of Object.entries(expected)) {
    expect(describeTree(await restore(at(name))), name).toEqual(tree);
    expect((await verify(at(name))).hasChecksums, name).toBe(name.endsWith('.npz'));
  }
});

test("a tensor's attributes are in the tree if they hold a tensor, and else in the metadata", async () => {
  const { scaled, flagged, tagged, bare } = await restore(at('attributes.pt'));
  expect([scaled.__tensor__, scaled.scales.rows, tagged.mask, flagged, bare].map(valuesOf)).toEqual(
    [[1, 1], [0.5], [1], [1], [1]],
  );
  expect((await inspect(at('attributes.pt'))).metadata).toEqual({
    flagged: {
      __class__: 'torch.nn.parameter.Parameter',
      axis: 1,
      itself: { __cycle__: 'flagged' },
    },
    bare: { __class__: '__main__.Tagged' },
  });
});

test.each([
  ['attributes.pt', [9]],
  ['key.pt', [4n]],
  ['spare.pth', [4, 5]],
])('a tensor of %s that no path leads to is read', async (name, values) => {
  const { __unreferenced__ } = await restore(at(name));
  expect(Object.values(__unreferenced__).map(valuesOf)).toEqual([values]);
});

test.each([
  ['orphan.pt', /archive\/data\/1.*nothing refers to/, 'w'],
  ['older-stray.pt', /9 stray bytes/, 'step'],
])('bytes of %s that mean nothing are listed, and can be left out', async (name, message, key) => {
  await expectFailure(verify(at(name)), 'UNSUPPORTED', message);
  await expectFailure(
    convert(at(name), at('converted')),
    'UNSUPPORTED',
    "select: '!__unreferenced__'",
  );
  expect(Object.keys(await restore(at(name), { select: '!__unreferenced__' }))).toEqual([key]);
});

test.each([
  ['zip-twice.pt', 'UNSUPPORTED', /several zip archives.*split it at byte \d+/],
  ['twice.npz', 'UNSUPPORTED', /several zip archives/],
  ['zip-and-pickle.pt', 'UNSUPPORTED', /other bytes after its zip archive/],
  ['duplicate.pt', 'CORRUPT', /holds 'archive\/data\/0' twice/],
  ['agent.zip', 'UNSUPPORTED', /unpack it first, and give one of 'policy.pth'/],
])('%s is refused for what it is', (name, code, message) =>
  expectFailure(inspect(at(name)), code, message),
);

test('a pickle that was taken out of its zip says so', () => {
  const lone = join(scratch(), 'data.pkl');
  copyFileSync(at('net/data.pkl'), lone);
  return expectFailure(restore(lone), 'NOT_FOUND', /out of PyTorch's zip/);
});

test("TorchScript's constants and extra files are read, also unzipped", async () => {
  const script = await restore(at('script.pt'));
  expect(script.__constants__.map(({ data }) => data.length).sort()).toEqual([3, 6]);
  expect(String(script.__extra_files__['labels.txt'])).toBe('cat');
  expect(await restore(at('script'))).toEqual(script);
  expect((await restore(at('mobile.ptl'))).__constants__).toEqual(script.__constants__);
  const { tensors } = await verify(at('traced.pt'));
  expect(tensors.map(({ path }) => path)).toEqual(['weight', 'bias']);
});

describe('checksums', () => {
  test.each([
    ['views.pt', 'b'],
    ['view-and-whole.pt', 'all'],
  ])('a flipped bit in %s costs each view of its storage', async (name, second) => {
    expect((await verify(at(name))).hasChecksums).toBe(true);
    const file = damaged(name);
    const { problems } = await expectFailure(verify(file), 'CORRUPT', /checksum/);
    expect(problems.map(({ path }) => path)).toEqual(['a', second]);
    await expectFailure(restore(file), 'CORRUPT', /checksum/);
    await expectFailure(restore(file, { select: '!other' }), 'CORRUPT', /checksum/);
    for (const output of ['copy', 'copy.safetensors'])
      await expectFailure(convert(file, join(scratch(), output)), 'CORRUPT', /checksum/);
    const rescued = await restore(file, { rescue: true });
    expect([rescued.a, rescued[second]]).toEqual([
      expect.any(CheckpointError),
      expect.any(CheckpointError),
    ]);
    expect(valuesOf(rescued.other)).toEqual([1, 1]);
    expect(valuesOf(await restoreSlice(file, 'a', [[1, 3]]))).toEqual([1, 2]);
  });

  test('a tensor that is read in pieces is checked with the last of them', async () => {
    const handle = await openCheckpoint(damaged('whole.pt'));
    await handle.slice('all', [[0, 500]]);
    await expectFailure(handle.slice('all', [[500, 1000]]), 'CORRUPT', /checksum/);
    await handle.close();
  });

  test('members that hold no tensor are checked too', async () => {
    const file = copyOf('net.pt');
    const bytes = readFileSync(file);
    const header = bytes.indexOf('net/version') - 30;
    flipBit(file, header + 30 + bytes.readUInt16LE(header + 26) + bytes.readUInt16LE(header + 28));
    await expectFailure(verify(file), 'CORRUPT', /checksum/);
  });

  test("a tar's headers are checked", () =>
    expectFailure(inspect(damaged('ustar.pth', 'tensors')), 'CORRUPT', /header.*is damaged/));
});

test('a cast to floats does not pass over a quantized tensor', async () => {
  const file = at('quantized.pt');
  for (const cast of ['float32', { layer: 'bfloat16' }, { 'layer.w': 'float32' }] as const)
    await expectFailure(restore(file, { cast }), 'UNSUPPORTED', /layer\.w is a quantized tensor/);
  await expectFailure(
    convert(file, join(scratch(), 'copy'), { cast: 'float16' }),
    'UNSUPPORTED',
    /quantized/,
  );
  expect((await restore(file, { cast: { b: 'float16' } })).b.dtype).toBe('float16');
  expect((await restore(file, { cast: 'float16', select: '!layer' })).b.dtype).toBe('float16');
});
