import { truncateSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import {
  configure,
  exportSafetensors,
  fromNumbers,
  memoryStats,
  openCheckpoint,
  restoreSlice,
  save,
  tensor,
} from 'tensorkeep';
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { root } from '../../support/child.js';
import { expectFailure, expectSame, MiB, noise, randomTensor } from '../../support/data.js';
import { dataFilesIn, flipBit, freshPath, scratch } from '../../support/files.js';
import { bytes } from '../../support/model-bytes.js';
import { expectRowsOfWholeReads, rowsOf } from '../../support/rows.js';
import { serve } from '../../support/web.js';

/** Three chunks of 1,024 rows. */
const table = randomTensor('float32', [3072, 1024]);
const small = fromNumbers([1, 2, 3, 4, 500, 6], { dtype: 'float32', shape: [3, 2] });
const writers = Object.entries({ tensorkeep: save, safetensors: exportSafetensors });
const rowAt = (handle, row, options?) => handle.slice('table', [[row, row + 1]], options);

async function open(source) {
  const handle = await openCheckpoint(source);
  onTestFinished(() => handle.close());
  return handle;
}

async function opened(tree, write = save) {
  const path = freshPath();
  await write(path, tree);
  return Object.assign(await open(path), { at: path });
}

async function served(write) {
  const directory = scratch();
  await write(join(directory, 'model'), { table });
  const site = await serve(directory);
  const handle = await open(`${site.url}/model`);
  Object.assign(site, { requests: [], bytesSent: 0 });
  return { site, handle };
}

describe('rows', () => {
  test('report all of their bytes at last, also if repeated or widened', async () => {
    const handle = await opened({ small });
    const onProgress = vi.fn();
    await handle.rows('small', [0, 0, 1, 2], { cast: 'float64', onProgress });
    expect(onProgress).toHaveBeenLastCalledWith({ bytes: 64, totalBytes: 64 });
  });

  test.each(writers)('come in the order given, with repeats: %s', async (_, write) => {
    const wide = randomTensor('uint8', [3, 2, 2_500_000]);
    const handle = await opened({ table, wide, flat: Int16Array.of(5, 6, 7) }, write);
    const scattered = Array.from({ length: 900 }, (_, i) => (i * 1237) % 3072);
    const all = Array.from({ length: 3072 }, (_, i) => 3071 - i);
    for (const indices of [[3071, 0, 1024, 1023, 0], [], scattered, all])
      expectSame(await handle.rows('table', indices), rowsOf(table, indices));
    expectSame(await handle.get('wide').rows([2, 0, 2]), rowsOf(wide, [2, 0, 2]));
    expectSame((await handle.rows('flat', [2, 0])).data, Int16Array.of(7, 5));
  });

  test.each([
    ...['chunked.msgpack', 'deflated.npz', 'stored.npz', 'model.gguf', 'model.onnx', 'model.pt'],
    ...['older.pt', 'orbax-files', 'orbax-items', 'sharded', 'w.npy'],
  ])('of %s are those of a whole read', (name) =>
    expectRowsOfWholeReads(join(root, 'test/formats/fixtures', name)),
  );

  test.each([
    ['<i4', 'True', '5000, 3'],
    ['>i4', 'True', '5, 3, 1000'],
    ['>i4', 'False', '5000, 3'],
  ])('of an array of %s with fortran_order %s and shape %s', async (code, order, shape) => {
    const header = `{'descr': '${code}', 'fortran_order': ${order}, 'shape': (${shape})}\n`;
    const file = join(scratch(), 'w.npy');
    writeFileSync(file, bytes('\x93NUMPY\x01\0', [header.length, 0], header, noise(60_000)));
    await expectRowsOfWholeReads(file);
    await expectRowsOfWholeReads(file, undefined, { cast: 'float64' });
  });

  test('take any integer typed array, as it is at the call', async () => {
    const handle = await opened({ small });
    for (const indices of [Uint8Array.of(2, 0), Int32Array.of(2, 0), BigInt64Array.of(2n, 0n)]) {
      const reading = handle.rows('small', indices);
      indices.reverse();
      expectSame(await reading, rowsOf(small, [2, 0]));
    }
  });

  test.each(writers)('are cast, saturated, shared and aborted: %s', async (_, write) => {
    const handle = await opened({ small }, write);
    expectSame(
      (await handle.rows('small', [1, 0], { cast: 'int8' })).data,
      Int8Array.of(3, 4, 1, 2),
    );
    await expectFailure(handle.rows('small', [2], { cast: 'int8' }), 'LIMIT', /does not fit/);
    const { data } = await handle.rows('small', [2], {
      cast: 'int8',
      saturate: true,
      shared: true,
    });
    expect([...data]).toEqual([127, 6]);
    expect(data.buffer).toBeInstanceOf(SharedArrayBuffer);
    await expectFailure(
      handle.rows('small', [2], { signal: AbortSignal.abort() }),
      'ABORTED',
      /abort/,
    );
  });

  test('refuse what is no row', async () => {
    const handle = await opened({ small, scalar: tensor(Float32Array.of(1), { shape: [] }) });
    for (const index of [3, -1, 0.5, Number.NaN, '1', undefined, 2n ** 63n])
      await expectFailure(
        handle.rows('small', [0, index]),
        'INVALID_ARGUMENT',
        /Index 1 .* below 3/,
      );
    for (const indices of [1, Float32Array.of(1), new Set([1]), undefined])
      await expectFailure(handle.rows('small', indices), 'INVALID_ARGUMENT', /array of integers/);
    await expectFailure(handle.rows('scalar', [0]), 'INVALID_ARGUMENT', /has no rows/);
  });

  test('over HTTP take one request for each group of neighbours', async () => {
    const { site, handle } = await served(exportSafetensors);
    const indices = [3010, 1500, 1520, 3000, 1510];
    expectSame(await handle.rows('table', indices), rowsOf(table, indices));
    expect(site.requests).toHaveLength(2);
    expect(site.bytesSent).toBeLessThan(MiB / 4);
  });

  test('of a file that was cut short are an error', async () => {
    const handle = await opened({ table }, exportSafetensors);
    await handle.rows('table', [0]);
    truncateSync(handle.at, MiB);
    await expectFailure(handle.rows('table', [5, 3000]), 'IO', /changed while it was being read/);
  });
});

describe('into', () => {
  const zeros = (shape, dtype = 'float32') =>
    fromNumbers(Array(shape.reduce((a, b) => a * b)).fill(0), { shape, dtype });

  test.each(writers)('is filled and returned: %s', async (_, write) => {
    const handle = await opened({ small, flat: Int32Array.of(7, 8) }, write);
    const into = zeros([2, 2]);
    expect(await handle.rows('small', [2, 0], { into })).toBe(into);
    expectSame(into, rowsOf(small, [2, 0]));
    expectSame(await handle.slice('small', [[0, 2]], { into }), rowsOf(small, [0, 1]));
    expectSame(await restoreSlice(handle.at, 'small', [[1, 3]], { into }), rowsOf(small, [1, 2]));
    const doubles = zeros([3, 2], 'float64');
    await handle.read('small', { into: doubles, cast: true });
    expect([...doubles.data]).toEqual([...small.data]);
    const resizable = new Int32Array(new ArrayBuffer(8, { maxByteLength: 16 }));
    await handle.read('flat', { into: resizable });
    expect([...resizable]).toEqual([7, 8]);
  });

  test('must fit, and is otherwise not touched', async () => {
    const handle = await opened({ small });
    for (const [into, message] of [
      [zeros([2, 3]), /gives float32\[3, 2\], and into is float32\[2, 3\]/],
      [zeros([3, 2], 'float64'), /pass cast: true/],
      [tensor(new Float32Array(6)), /into is float32\[6\]/],
    ]) {
      await expectFailure(handle.read('small', { into }), 'MISMATCH', message);
      expect(into.data.some(Boolean)).toBe(false);
    }
    for (const into of [null, [], { shape: [3, 2], dtype: 'float32' }])
      await expectFailure(
        handle.read('small', { into }),
        'INVALID_ARGUMENT',
        /a Tensor or a typed/,
      );
    await expectFailure(handle.read('small', { cast: true }), 'INVALID_ARGUMENT', /needs into/);
  });

  test('that is transferred meanwhile is an error', async () => {
    const handle = await opened({ small });
    const into = zeros([3, 2]);
    const reading = handle.read('small', { into });
    structuredClone(into.data.buffer, { transfer: [into.data.buffer] });
    await expectFailure(reading, 'INVALID_ARGUMENT', /transferred/);
    await expectFailure(handle.read('small', { into }), 'INVALID_ARGUMENT', /transferred/);
  });
});

describe('the cache', () => {
  test.each(writers)('spares adjacent slices their requests: %s', async (_, write) => {
    const { site, handle } = await served(write);
    for (let row = 1000; row < 1100; row++)
      expectSame(await rowAt(handle, row), rowsOf(table, [row]));
    expect(site.requests.length).toBeLessThan(10);
  });

  test('counts in the budget, is left alone by whole reads, and is freed on close', async () => {
    configure({ memoryBudget: 256 * MiB });
    const handle = await opened({ table });
    await handle.read('table');
    await handle.slice('table', [[0, 2048]]);
    expect(memoryStats().used).toBe(0);
    await Promise.all([handle.rows('table', [1, 2000]), rowAt(handle, 5)]);
    await handle.restore();
    expect(memoryStats().used).toBe(8 * MiB);
    await handle.close();
    expect(memoryStats().used).toBe(0);
  });

  test('gives way to a save, and to newer chunks', async () => {
    configure({ memoryBudget: 20 * MiB });
    const handle = await opened({ table });
    for (const row of [0, 1024, 2048, 1])
      expectSame(await rowAt(handle, row), rowsOf(table, [row]));
    expect(memoryStats().used).toBe(4 * MiB);
    await save(freshPath(), noise(40 * MiB), { compression: 1 });
    expect(memoryStats().used).toBe(0);
    expect(memoryStats().pooled).toBeLessThanOrEqual(20 * MiB);
    expectSame(await rowAt(handle, 2), rowsOf(table, [2]));
  });

  test('serves reads that overlap, evict each other and are aborted', async () => {
    configure({ memoryBudget: 20 * MiB });
    const handle = await opened({ table });
    const reads = Array.from({ length: 120 }, async (_, i) => {
      const [indices, stop] = [[(i * 701) % 3072, (i * 13) % 3072], new AbortController()];
      if (i % 3 === 0) setTimeout(() => stop.abort(), i / 6);
      await handle.rows('table', indices, { signal: stop.signal }).then(
        (rows) => expectSame(rows, rowsOf(table, indices)),
        (error) => expect(error.code).toBe('ABORTED'),
      );
    });
    await Promise.all([...reads, save(freshPath(), noise(8 * MiB))]);
    await handle.close();
    expect(memoryStats().used).toBe(0);
  });

  test('goes back to the system with other idle memory', async () => {
    configure({ idleTimeoutMs: 20 });
    onTestFinished(() => configure({ idleTimeoutMs: 1e9 }));
    const handle = await opened({ table });
    await rowAt(handle, 0);
    await vi.waitFor(() => expect(memoryStats().pooled).toBe(0), { timeout: 60_000 });
    expectSame(await rowAt(handle, 1), rowsOf(table, [1]));
  });

  test('keeps no damaged chunk', async () => {
    const handle = await opened({ table: randomTensor('float32', [64, 1024]) });
    flipBit(join(handle.at, dataFilesIn(handle.at)[0]), 200_000);
    for (const row of [0, 1]) await expectFailure(rowAt(handle, row), 'CORRUPT', /checksum/);
    expect(memoryStats().used).toBe(0);
  });

  test('lets the event loop have turns, and reports progress', async () => {
    const handle = await opened({ table });
    const onProgress = vi.fn();
    await rowAt(handle, 0);
    await rowAt(handle, 1, { onProgress });
    expect(onProgress).toHaveBeenLastCalledWith({ bytes: 4096, totalBytes: 4096 });
    const turn = vi.fn();
    setImmediate(turn);
    for (let row = 0; row < 200; row++) await rowAt(handle, row);
    expect(turn).toHaveBeenCalled();
  });
});
