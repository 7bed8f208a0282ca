import { existsSync, readFileSync, statSync, truncateSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import {
  CheckpointError,
  CheckpointManager,
  convert,
  dispose,
  exportSafetensors,
  latestN,
  openCheckpoint,
  restore,
  save,
  tensor,
} from 'tensorkeep';
import { describe, expect, test } from 'vitest';
import { outputOf, root } from '../../support/child.js';
import { expectFailure, expectSame, MiB, randomTensor } from '../../support/data.js';
import { dataFilesIn, flipBit, freshPath, scratch } from '../../support/files.js';
import { safetensors } from '../../support/model-bytes.js';
import { serve, startHub } from '../../support/web.js';

const mmap = true;
const modelOf = (seed) => ({
  a: randomTensor('float32', [256, 256], seed),
  b: tensor(new Uint16Array(15).fill(0x3f80 + seed), { shape: [3, 5], dtype: 'bfloat16' }),
  c: randomTensor('int64', [], seed + 2),
});
const model = modelOf(1);

async function exported(tree = model) {
  const file = join(scratch(), 'model.safetensors');
  await exportSafetensors(file, tree);
  return file;
}

/** Disposes of a flat tree, and gives the names of the leaves that this has detached. */
function disposeAndList(tree) {
  const sizeOf = (leaf) => (leaf.data ?? leaf).byteLength;
  const filled = Object.keys(tree).filter((name) => sizeOf(tree[name]) > 0);
  dispose(tree);
  return filled.filter((name) => sizeOf(tree[name]) === 0).sort();
}

const mappingsOf = (path) =>
  readFileSync('/proc/self/maps', 'utf8')
    .split('\n')
    .filter((line) => line.includes(path)).length;

describe('what is mapped', () => {
  test('a file is mapped once, and each tensor has a buffer of its own', async () => {
    const file = await exported();
    const mapped = await restore(file, { mmap });
    expectSame(mapped, model);
    expect(mappingsOf(file)).toBe(1);
    expect(mapped.b.data.buffer.byteLength).toBe(30);
    expect(disposeAndList(mapped)).toEqual(['a', 'b', 'c']);
  });

  test.each([
    ['model.safetensors', true],
    ['sharded', true],
    ['model.gguf', true],
    ['gguf-split', true],
    ['model.pt', true],
    ['w.npy', false], // Big-endian and column-major.
    ['deflated.npz', false],
    ...[
      'stored.npz',
      'older.pt',
      'model.onnx',
      'onnx-external',
      'flax.msgpack',
      'chunked.msgpack',
      'orbax-files',
      'orbax-items',
      'protocol-5.pkl',
    ].map((name) => [name, undefined]),
  ])('%s gives what a read gives', async (name, isMapped) => {
    const path = join(root, 'test/formats/fixtures', name);
    const mapped = await restore(path, { mmap });
    if (isMapped !== undefined) expect(mappingsOf(path) > 0).toBe(isMapped);
    expectSame(mapped, await restore(path));
  });

  test('a tensor that is not aligned, packed or empty is copied', async () => {
    const header = JSON.stringify({
      byte: { dtype: 'U8', shape: [1], data_offsets: [0, 1] },
      odd: { dtype: 'U16', shape: [1], data_offsets: [1, 3] },
      packed: { dtype: 'F4', shape: [2], data_offsets: [3, 4] },
      even: { dtype: 'U32', shape: [1], data_offsets: [4, 8] },
      empty: { dtype: 'U32', shape: [0], data_offsets: [8, 8] },
    });
    const file = join(scratch(), 'odd.safetensors');
    writeFileSync(file, safetensors(header.padEnd(512), 'abcdefgh'));
    const mapped = await restore(file, { mmap });
    expectSame(mapped, await restore(file));
    expect(disposeAndList(mapped)).toEqual(['byte', 'even']);
  });

  test('templates, selections and casts apply, and progress reaches the end', async () => {
    const file = await exported();
    const like = { ...model, b: { shape: [4, 5], dtype: 'bfloat16' } };
    for (const [options, names] of [
      [{ cast: { a: 'float64' } }, ['b', 'c']],
      [{ select: 'b' }, ['b']],
      [{ rename: { a: 'z' } }, ['b', 'c', 'z']],
      [{ like, grow: true }, ['a', 'c']],
    ]) {
      const reports = [];
      const mapped = await restore(file, { ...options, mmap, onProgress: (p) => reports.push(p) });
      expectSame(mapped, await restore(file, options));
      expect(reports.at(-1).bytes).toBe(reports.at(-1).totalBytes);
      expect(disposeAndList(mapped)).toEqual(names);
    }
  });

  test('a write reaches neither the file, nor another call, nor an equal tensor', async () => {
    const path = freshPath();
    const twin = ({ data, shape, dtype }) => tensor(data.slice(), { shape, dtype });
    const state = { a: model.a, sameAsA: twin(model.a), c: model.c, sameAsC: twin(model.c) };
    await using manager = await CheckpointManager.open(path, { compression: 'none' });
    await manager.save(0, state);
    await manager.save(1, state);
    const [first, second] = [
      await manager.restore(1, { mmap }),
      await manager.restore(1, { mmap }),
    ];
    first.a.data.fill(0);
    first.c.data.fill(0n);
    expectSame([first.sameAsA, first.sameAsC], [model.a, model.c]);
    expectSame([second, await manager.restore(1)], [state, state]);
    expect(disposeAndList(first)).toEqual(expect.arrayContaining(['a', 'sameAsA']));
  });

  test('our own leaves keep their kinds, and only whole uncompressed chunks are mapped', async () => {
    const flat = Float32Array.of(1, 2, 3, 4);
    const state = {
      array: Float32Array.of(5, 6),
      buffer: Buffer.from('abcd'),
      raw: Uint8Array.of(1, 2, 3, 4).buffer,
      shared: new SharedArrayBuffer(4),
      large: randomTensor('uint8', [5 * MiB]),
      flat,
      view: flat.subarray(1),
    };
    const [plain, compressed] = [freshPath(), freshPath()];
    await save(plain, state, { compression: 'none' });
    await save(compressed, { zeros: new Float32Array(MiB / 4) });
    const mapped = await restore(plain, { mmap });
    expectSame(mapped, state);
    expect(mapped.view.buffer).toBe(mapped.flat.buffer);
    expect(disposeAndList(mapped)).toEqual(['array', 'buffer', 'raw']);
    expect(disposeAndList(await restore(compressed, { mmap }))).toEqual([]);
  });

  test('a handle maps whole tensors, which outlive it', async () => {
    const file = await exported();
    const handle = await openCheckpoint(file, { mmap });
    const entries = {};
    for await (const [name, one] of handle.entries({ cast: { b: 'float32' } })) entries[name] = one;
    const reads = {
      read: await handle.read('a'),
      get: await handle.get('a').read(),
      restore: (await handle.restore()).a,
      into: (await handle.restore({ into: modelOf(5) })).a,
      declined: await handle.read('a', { mmap: false }),
      shared: await handle.read('a', { shared: true }),
    };
    const slice = await handle.slice('a', [[0, 1]]);
    await handle.close();
    for (const one of Object.values(reads)) expectSame(one, model.a);
    expectSame(entries, await restore(file, { cast: { b: 'float32' } }));
    expect(disposeAndList({ ...reads, slice })).toEqual(['get', 'read', 'restore']);
    expect(disposeAndList(entries)).toEqual(['a', 'c']);

    await using plain = await openCheckpoint(file);
    const both = { asked: await plain.read('a', { mmap }), unasked: await plain.read('a') };
    expect(disposeAndList(both)).toEqual(['asked']);
  });

  test("the Hub's files are mapped once its cache has them", async () => {
    const folder = join(scratch(), 'model');
    await exportSafetensors(folder, model, { maxShardBytes: 1000 });
    (await startHub()).push(folder);
    await expectFailure(
      restore('hf://acme/tiny', { mmap }),
      'UNSUPPORTED',
      /fills the Hub's cache/,
    );
    await restore('hf://acme/tiny');
    const mapped = await restore('hf://acme/tiny', { mmap });
    expectSame(mapped, model);
    expect(disposeAndList(mapped)).toEqual(['a', 'b', 'c']);
  });
});

describe('what is refused', () => {
  test('sources that are not local, and options that contradict a mapping', async () => {
    const file = await exported();
    const url = `${(await serve(join(file, '..'))).url}/model.safetensors`;
    for (const source of [url, readFileSync(file)]) {
      await expectFailure(restore(source, { mmap }), 'UNSUPPORTED', /needs a local file/);
      await expectFailure(openCheckpoint(source, { mmap }), 'UNSUPPORTED', /needs a local file/);
    }
    await expectFailure(restore(file, { mmap, into: model }), 'INVALID_ARGUMENT', /with into/);
    await expectFailure(restore(file, { mmap, shared: true }), 'INVALID_ARGUMENT', /with shared/);
    await expectFailure(restore(file, { mmap: 1 }), 'INVALID_ARGUMENT', /mmap/);
    await expectFailure(restore(file, { mmap, signal: AbortSignal.abort() }), 'ABORTED', /aborted/);
  });

  test.each([
    ['a flipped bit', (file) => flipBit(file, 1000)],
    ['a file that is cut short', (file) => truncateSync(file, 1000)],
  ])('%s in a checkpoint of ours', async (_, damage) => {
    const path = freshPath();
    await save(path, { a: model.a }, { compression: 'none' });
    damage(join(path, dataFilesIn(path)[0]));
    await expectFailure(restore(path, { mmap }), 'CORRUPT', /damaged/);
    expect((await restore(path, { mmap, rescue: true })).a).toBeInstanceOf(CheckpointError);
  });

  test('a file that was cut short after its handle was opened', async () => {
    const file = await exported();
    await using handle = await openCheckpoint(file, { mmap });
    truncateSync(file, statSync(file).size - MiB / 8);
    await expectFailure(handle.read('a'), 'IO', /changed while/);
  });
});

describe('the life of a mapping', () => {
  test('tensors keep their values when their files are replaced or pruned', async () => {
    const [file, folder, own, run] = [await exported(), freshPath(), freshPath(), freshPath()];
    const [sharded, plain] = [{ maxShardBytes: 1000 }, { compression: 'none' }];
    await exportSafetensors(folder, model, sharded);
    await save(own, model, plain);
    await using manager = await CheckpointManager.open(run, {
      ...plain,
      keep: [latestN(1)],
      keepLastFinite: false,
    });
    await manager.save(0, model);
    const mapped = await Promise.all(
      [file, folder, own, `${run}/0`].map((path) => restore(path, { mmap })),
    );

    const [other, overwrite] = [modelOf(7), true];
    await exportSafetensors(folder, other, { ...sharded, overwrite });
    await save(own, other, { ...plain, overwrite });
    await convert(own, file, { overwrite });
    await manager.save(1, other);
    await manager.close();
    expect(existsSync(`${run}/0`)).toBe(false);
    for (const tree of mapped) expectSame(tree, model);
    expect(mappingsOf(`${file} (deleted)`)).toBe(1);
    expectSame(await restore(file, { mmap }), other);
  });

  test('dispose unmaps with the last tensor, and may be repeated', {
    tags: 'needs-pins',
  }, async () => {
    const file = await exported();
    const mapped = await restore(file, { mmap });
    dispose(mapped.a);
    expectSame([mapped.b, mapped.c], [model.b, model.c]);
    expect(mappingsOf(file)).toBe(1);
    dispose(mapped);
    expect(mappingsOf(file)).toBe(0);
    dispose(mapped);
    expect(mapped.a.data[0]).toBeUndefined();
    await expectFailure(() => save(freshPath(), mapped), 'INVALID_ARGUMENT', /no longer holds/);
  });

  test('the garbage collector unmaps once no view is left', async () => {
    const script = `
      const isMapped = () => fs.readFileSync('/proc/self/maps', 'utf8').includes(file);
      const collect = async () => { for (let i = 0; i < 3; i++) { gc(); await sleep(5); } };
      const held = [await restore(file, { mmap: true }).then(({ a }) => a.data.subarray(9, 10))];
      await collect();
      console.log(isMapped(), Object.is(held.pop()[0], (await restore(file)).a.data[9]));
      await collect();
      console.log(isMapped());`;
    expect(await outputOf({ file: await exported() }, script)).toBe('true true\nfalse');
  });

  test('a tensor may be disposed of under a save or a write, and its worker terminated', async () => {
    const large = { w: randomTensor('uint8', [8 * MiB]) };
    const values = { file: await exported(large), out: scratch() };
    const script = `
      let mapped = await restore(file, { mmap: true });
      const saving = save(out + '/borrowed', mapped, { snapshot: 'borrow' });
      dispose(mapped);
      await saving;

      mapped = await restore(file, { mmap: true });
      const output = await fs.promises.open(out + '/written', 'w');
      const writing = output.write(mapped.w.data);
      dispose(mapped);
      console.log((await writing).bytesWritten);
      await output.close();

      const worker = startWorker(\`
        const mapped = await restore(workerData.file, { mmap: true });
        save(workerData.out + '/ended', mapped, { snapshot: 'borrow' });
        parentPort.postMessage(mapped.w.data[5]);
        for (;;) await restore(workerData.file, { mmap: true });\`, { file, out });
      console.log(...(await once(worker, 'message')));
      await worker.terminate();`;
    expect(await outputOf(values, script)).toBe(`${8 * MiB}\n${large.w.data[5]}`);
    expectSame(await restore(join(values.out, 'borrowed')), large);
  });
});
