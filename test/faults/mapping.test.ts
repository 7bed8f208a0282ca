import { beforeAll, expect, test } from 'vitest';
import { outputOf } from '../support/child.js';
import { freshPath } from '../support/files.js';
import { buildShim, faulty } from './shim.js';

beforeAll(buildShim);

test('where files cannot be renamed, one that is mapped is not rewritten', async () => {
  const script = `
    const write = (version) =>
      exportSafetensors(path, { a: noise(2000, version), b: noise(2000) }, { maxShardBytes: 2000, overwrite: true });
    await write(1);
    const mapped = await restore(path, { mmap: true });
    console.log(await write(2).catch((error) => error.message));
    assert.deepEqual(mapped.a.data, noise(2000, 1));
    dispose(mapped);
    await write(3);
    assert.deepEqual((await restore(path)).a.data, noise(2000, 3));`;
  expect(await outputOf({ path: freshPath() }, script, faulty('no-rename'))).toMatch(/is mapped/);
});
