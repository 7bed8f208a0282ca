import { save, tensor } from 'tensorkeep';
import { expect, test } from 'vitest';
import { findRepeats } from '../../../dist/lib/cli/repeats.js';
import { cli, json } from '../../support/child.js';
import { freshPath } from '../../support/files.js';

const saved = async (tree) => (await save(freshPath(), tree, { compression: 'none' })).path;
const times = (count, make) => Array.from({ length: count }, (_, i) => make(i));
const dense = (width = 4) => ({
  w: tensor(new Float32Array(5 * width), { shape: [5, width] }),
  b: new Float32Array(width),
});

/** The rows of the tree that `inspect` prints, without their stored sizes and what follows. */
async function rowsOf(path, ...flags) {
  const { stdout } = await cli('inspect', path, ...flags);
  const lines = stdout.split('\n\n')[1].trimEnd().split('\n').slice(1);
  return lines.map((line) => line.replace(/(\d k?B) .*/, '$1').replace(/ +/g, ' '));
}

test('layers that are alike take the rows of one, with the sizes of all', async () => {
  const path = await saved({ layers: times(6, (i) => dense(i === 3 ? 2 : 4)) });
  expect(await rowsOf(path)).toEqual([
    'layers 12 tensors 528 B',
    '├─ [0..2,4..5] 5 × 2 tensors 480 B',
    '│ ├─ w 5 × float32[5, 4] 400 B',
    '│ └─ b 5 × float32[4] 80 B',
    '└─ [3] 2 tensors 48 B',
    ' ├─ w float32[5, 2] 40 B',
    ' └─ b float32[2] 8 B',
  ]);
  // A difference below the last level that is shown still keeps a layer apart.
  expect(await rowsOf(path, '--depth', '2')).toHaveLength(3);
  expect(await rowsOf(path, '--all')).toHaveLength(19);
  expect(await rowsOf(path, '--stats')).toHaveLength(19);
  expect((await json('inspect', path)).tensors).toHaveLength(12);
});

test('flat names fold at every level', async () => {
  const names = times(12, (i) => times(3, (j) => `h.${i}.expert_${j}`)).flat();
  const path = await saved(Object.fromEntries(names.map((name) => [name, new Int8Array(2)])));
  expect(await rowsOf(path)).toEqual([
    'h 36 tensors 72 B',
    '└─ {0..11} 12 × 3 tensors 72 B',
    ' └─ expert_{0..2} 36 × int8[2] 72 B',
  ]);
});

test('folding hides no other dtype, key or plain value', async () => {
  const w = () => new Float32Array(1);
  const path = await saved({
    dtypes: [w(), w(), new Int32Array(1)],
    keys: [{ a: w() }, { a: w() }, { b: w() }],
    counts: times(3, (count) => ({ w: w(), count })),
    values: [0, 0, 0],
  });
  expect(await rowsOf(path)).toEqual(await rowsOf(path, '--all'));
});

test.each([
  [['l1', 'l10', 'l2', 'head'], ['l{1..2,10}']],
  [['b00_in', 'b01_in', 'b02_in', 'b03_out'], ['b{00..02}_in']],
  [times(50, (i) => 2 * i), ['[0,2,4,…,98]']],
  [['a0', 'a1', 'b2'], []],
  [[-1, 0.5, 1, 2], []],
  [['\x1b0', '\x1b1', '\x1b2'], []],
])('the keys %j get the labels %j', (keys, labels) => {
  expect(findRepeats(keys, () => '').map(({ label }) => label)).toEqual(labels);
});
