// Files as the real writers make them are mapped where the docs say so.
import { join } from 'node:path';
import { dispose, restore } from 'tensorkeep';
import { expect, test } from 'vitest';
import { expectSame } from '../support/data.js';
import { scratch } from '../support/files.js';
import { callerOf } from './support.js';

test('the files of NumPy, PyTorch and safetensors', async () => {
  const directory = scratch();
  callerOf('models', 'mapping.py')('write', directory);
  const expected = {
    'plain.npy': ['w'],
    'views.pt': ['half', 'rows', 'whole'],
    'mixed.safetensors': ['bytes', 'doubles', 'half'],
  };
  for (const [name, mapped] of Object.entries(expected)) {
    const treeOf = async (options) => {
      const found = await restore(join(directory, name), options);
      return name.endsWith('.npy') ? { w: found } : found;
    };
    const [tree, read] = [await treeOf({ mmap: true }), await treeOf()];
    expectSame(tree, read);
    tree.whole?.data.fill(0);
    expectSame(tree.rows, read.rows);
    dispose(tree);
    expect(
      Object.keys(tree)
        .filter((key) => tree[key].data.length === 0)
        .sort(),
    ).toEqual(mapped);
  }
});
