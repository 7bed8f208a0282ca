import { readFileSync } from 'node:fs';
import { convert, exportSafetensors, restore, save, tensor } from 'tensorkeep';
import { describe, expect, test } from 'vitest';
import { expectFailure, expectSame, MiB, noise } from '../support/data.js';
import { filesIn, freshPath } from '../support/files.js';
import { behindProxy, useMinio } from './rig.js';

const minio = useMinio();
const treeOf = (size, seed) => ({ a: tensor(noise(size, seed)), b: tensor(noise(size, seed + 1)) });

// Large files are copied within the store, and the largest in several parts.
describe.each([1000, 70 * MiB])('safetensors with tensors of %i bytes on a store', (size) => {
  test('are the same file as on a disk, and are replaced only when asked', async () => {
    const [prefix, path] = [minio.freshUrl(), `${freshPath()}.safetensors`];
    const url = `${prefix}/a b+é.safetensors`;
    await exportSafetensors(url, treeOf(size, 1));
    await expectFailure(exportSafetensors(url, treeOf(9, 3)), 'ALREADY_EXISTS', /overwrite/);
    for (const to of [url, path]) await exportSafetensors(to, treeOf(size, 5), { overwrite: true });
    expect((await minio.read(url)).equals(readFileSync(path))).toBe(true);
    expectSame(await restore(url), treeOf(size, 5));
    expect(await minio.filesIn(prefix)).toEqual(['a b+é.safetensors']);
    expect(await minio.uploadsIn(prefix)).toEqual([]);
  });

  test('are the same shards as on a disk, and none of the replaced ones stays', async () => {
    const [url, source, path] = [minio.freshUrl(), freshPath(), freshPath()];
    await exportSafetensors(url, { ...treeOf(9, 1), c: tensor(noise(9)) }, { maxShardBytes: 9 });
    await save(source, treeOf(size, 3));
    for (const to of [url, path])
      await convert(source, to, { maxShardBytes: size, overwrite: true });
    expect(await minio.filesIn(url)).toEqual(['commit_success.txt', ...filesIn(path)]);
    expectSame(
      [await restore(url), await restore(await minio.download(url, freshPath()))],
      [treeOf(size, 3), treeOf(size, 3)],
    );
    expect(await minio.uploadsIn(url)).toEqual([]);
  });

  test('do not replace a file that appears at the last moment', async () => {
    const proxy = await behindProxy(minio);
    const url = `${minio.freshUrl()}/m.safetensors`;
    proxy.rule = async ({ url: request, headers }) => {
      if (headers['if-none-match'] && !request.includes('.partial')) await minio.write(url, 'mine');
    };
    await expectFailure(
      exportSafetensors(url, treeOf(size, 1)),
      'ALREADY_EXISTS',
      /never replaced/,
    );
    expect(String(await minio.read(url))).toBe('mine');
  });
});

test('safetensors on a store replace nothing else', async () => {
  const [url, tree] = [minio.freshUrl(), treeOf(9, 1)];
  await save(url, tree);
  const sharded = { overwrite: true, maxShardBytes: 9 };
  await expectFailure(
    exportSafetensors(url, tree, sharded),
    'ALREADY_EXISTS',
    /no part of this export/,
  );
  await expectFailure(
    exportSafetensors(url, tree, { overwrite: true }),
    'ALREADY_EXISTS',
    /is a directory/,
  );
  expectSame(await restore(url), tree);
});
