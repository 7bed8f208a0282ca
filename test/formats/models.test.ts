import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import {
  convert,
  exportSafetensors,
  fromNumbers,
  inspect,
  restore,
  restoreSlice,
  tensor,
  toNumbers,
  verify,
} from 'tensorkeep';
import { describe, expect, test } from 'vitest';
import { expectFailure, expectSame, noise } from '../support/data.js';
import { flipBit, scratch } from '../support/files.js';
import { expectRowsOfWholeReads } from '../support/rows.js';
import { describeTree, models } from './support.js';

async function expectTrees(root, expected) {
  for (const [name, tree] of Object.entries(expected)) {
    expect(describeTree(await restore(join(root, name))), name).toEqual(tree);
    await verify(join(root, name));
  }
}

/** A box of a tensor of two or three dimensions, cut out in JavaScript. */
function cut({ shape, data }, ranges) {
  const inside = (_, flat) =>
    shape.every((length, axis) => {
      const at = Math.floor(flat / shape.slice(axis + 1).reduce((a, b) => a * b, 1)) % length;
      return !ranges[axis] || (at >= ranges[axis][0] && at < ranges[axis][1]);
    });
  return data.filter(inside);
}

describe('PyTorch', () => {
  test('both layouts in every protocol, views, shards and plain pickles read as torch.load reads them', async () => {
    const root = scratch();
    const expected = models('write_torch', { root });
    expect(Object.keys(expected)).toHaveLength(22);
    await expectTrees(root, expected);

    const at = (name) => join(root, name);
    const { model, optimizer } = await restore(at('zip-2.pt'));
    expect(model['1.weight']).toBe(model['0.weight']);
    expect(optimizer.param_groups[0].betas).toEqual([0.9, 0.999]);
    const summaries = await Promise.all(
      ['whole.pt', 'sharded', 'large.ckpt', 'unchecked.pt', 'plain-5.pkl'].map((name) =>
        inspect(at(name)),
      ),
    );
    expect(summaries.map(({ format, hasChecksums }) => `${format} ${hasChecksums}`)).toEqual([
      'pytorch true',
      'pytorch true',
      'pytorch true',
      'pytorch false',
      'pickle false',
    ]);

    const views = await restore(at('large.ckpt'));
    const ranges = [
      [1, 3],
      [2, 150],
    ];
    for (const name of ['transposed', 'window', 'stepped', 'expanded'])
      expectSame(
        (await restoreSlice(at('large.ckpt'), name, ranges)).data,
        cut(views[name], ranges),
      );
    await expectRowsOfWholeReads(at('large.ckpt'), ['transposed', 'window', 'stepped', 'expanded']);

    await convert(at('zip-2.pt'), at('converted'));
    expect(describeTree(await restore(at('converted')))).toEqual(expected['zip-2.pt']);
    await convert(at('zip-2.pt'), at('tied.safetensors'), { select: 'model' });
    expectSame(await restore(at('tied.safetensors'), { like: { model } }), { model });

    flipBit(at('large.ckpt'), 9_000_000);
    await expectFailure(restore(at('large.ckpt'), { select: 'whole' }), 'CORRUPT', /checksum/);
  });

  test('other objects are inert data, and nothing is run', async () => {
    const root = scratch();
    const linear = models('write_torch_objects', { root });
    const at = (name) => join(root, name);
    for (const name of ['objects-1.pt', 'objects-2.pt', 'objects-5.pt', 'objects-older.pt']) {
      const { module, ...others } = await restore(at(name));
      expect(others, name).toEqual({
        trap: { __class__: 'posix.mkdir', __args__: [at('sprung')] },
        parent: {
          __class__: 'argparse.Namespace',
          name: 'parent',
          child: { __class__: 'argparse.Namespace', parent: { __cycle__: 'parent' } },
        },
        point: { __class__: '__main__.Point', __args__: [1, 2] },
        slots: { __class__: '__main__.Slots', a: 1 },
        settings: { __class__: '__main__.Settings', rate: 0.5 },
        keys: { '<1>': 'number', 1: 'text' },
        numbers: [2n ** 70n, -(2n ** 70n), Infinity, { real: 1, imag: 2 }],
      });
      expect(module.__class__).toBe('torch.nn.modules.linear.Linear');
      expect(describeTree(module._parameters)).toEqual(linear);
    }
    expect(existsSync(at('sprung'))).toBe(false);
    expect(describeTree(await restore(at('script.pt')))).toMatchObject(linear);
    expect(describeTree((await restore(at('frozen.pt'))).__constants__)).toContain(linear.bias);

    const { unreadable } = await inspect(at('odd.pt'));
    expect(unreadable.map(({ path, dtype, shape }) => `${path} ${dtype} ${shape}`)).toEqual([
      'meta float32 2,3',
      'conjugate complex64 1',
      'bits bits8 2',
    ]);
    const odd = await restore(at('odd.pt'), { select: unreadable.map(({ path }) => `!${path}`) });
    expect(odd.pairs).toMatchObject({ dtype: 'float4_e2m1fn', shape: [1, 4] });
    expect([...toNumbers(odd.pairs)]).toEqual([0.5, 1, 6, -6]);
    expect([[...odd.quantized.int_repr.data], odd.quantized.quantizer]).toEqual([
      [5, 7],
      ['torch.per_tensor_affine', 0.25, 3],
    ]);
    expect([...odd.sparse.__args__[1][1].data]).toEqual([1, 1]);
  });
});

test('other zips are refused for what they are, and a stray member spoils no .npz', async () => {
  const root = scratch();
  models('write_other_zips', { root });
  await expectFailure(inspect(join(root, 'model.pt2')), 'UNSUPPORTED', /torch.export/);
  await expectFailure(inspect(join(root, 'model.keras')), 'UNSUPPORTED', /Keras/);
  const npz = join(root, 'notes.npz');
  expect((await inspect(npz)).unreadable).toMatchObject([{ reason: 'it is no NumPy array' }]);
  expectSame((await restore(npz, { select: 'w' })).w.data, Float64Array.of(1, 1));
});

test("GGUF's bytes, values and keys are those of the gguf package", async () => {
  const root = scratch();
  const expected = models('write_gguf', { root });
  expect(Object.keys(expected)).toHaveLength(6);
  const opaque = /^iq[123]/;
  for (const [name, { stored, values, keys }] of Object.entries(expected)) {
    const path = join(root, name);
    expect(describeTree(await restore(path)), name).toEqual(stored);
    expect((await verify(path)).metadata).toEqual(keys);
    const select = Object.keys(values).filter((kind) => !opaque.test(kind));
    for (const [i, cast] of select.length > 0 ? ['float32', 'bfloat16'].entries() : []) {
      const wanted = Object.fromEntries(select.map((kind) => [kind, values[kind][i]]));
      expect(describeTree(await restore(path, { select, cast })), `${name} as ${cast}`).toEqual(
        wanted,
      );
    }
  }

  const [model, large] = [join(root, 'model.gguf'), join(root, 'large.gguf')];
  await expectFailure(
    restore(model, { cast: 'float32' }),
    'INVALID_ARGUMENT',
    /iq2_xxs cannot be cast/,
  );
  const { q4_k: values } = await restore(large, { select: 'q4_k', cast: 'float32' });
  const ranges = [
    [1, 2],
    [17, 9000],
    [256, 512],
  ];
  expectSame(toNumbers(await restoreSlice(large, 'q4_k', ranges)), cut(values, ranges));
  for (const cast of [undefined, 'float32'])
    await expectRowsOfWholeReads(large, ['q4_k'], { cast });
  await expectFailure(
    restoreSlice(large, 'q4_k', [null, null, [0, 32]]),
    'INVALID_ARGUMENT',
    /multiples? of 256/,
  );

  for (const name of ['converted', 'converted.safetensors']) {
    const to = join(root, name);
    await expectFailure(convert(large, to), 'UNSUPPORTED', /q8_0.*cast/);
    await convert(large, to, { cast: 'float32' });
    expectSame((await restore(to, { select: 'q4_k' })).q4_k, values);
  }
});

test("ONNX's initializers of every type, however they are stored, are those of the onnx package", async () => {
  const root = scratch();
  const expected = models('write_onnx', { root });
  expect(Object.keys(expected['typed.onnx'])).toHaveLength(30);
  await expectTrees(root, expected);
  expect((await inspect(join(root, 'raw.onnx'))).metadata).toMatchObject({
    producer_name: 'test',
    opset_import: { 'ai.onnx': expect.any(Number) },
    metadata_props: { licence: 'none' },
  });
  const { 'large 22': nibbles } = await restore(join(root, 'raw.onnx'));
  const ranges = [
    [1999, 2002],
    [1, 4],
  ];
  for (const name of ['raw.onnx', 'typed.onnx'])
    expectSame(
      (await restoreSlice(join(root, name), '["large 22"]', ranges)).data,
      cut(nibbles, ranges),
    );
  await expectRowsOfWholeReads(join(root, 'raw.onnx'), ['large 22']);
});

test('casts from and to the small dtypes are those of ml_dtypes', () => {
  const names = 'e3m4 e4m3 e4m3fn e4m3fnuz e4m3b11fnuz e5m2 e5m2fnuz e8m0fnu'
    .split(' ')
    .map((kind) => `float8_${kind}`)
    .concat('float6_e2m3fn', 'float6_e3m2fn', 'float4_e2m1fn', 'int4', 'uint4', 'int2', 'uint2');
  const { probes, dtypes } = models('small_dtypes', { names });
  const numbers = new Float32Array(Uint8Array.from(Buffer.from(probes, 'hex')).buffer);
  for (const dtype of names) {
    const { values, narrowed } = dtypes[dtype];
    const patterns = tensor(Uint8Array.from(values.keys()), { dtype });
    expect([...toNumbers(patterns)], dtype).toEqual(
      values.map((text) => Number(text.replace('inf', 'Infinity'))),
    );
    const ours = fromNumbers(numbers, { dtype, saturate: true }).data;
    const theirs = Buffer.from(narrowed, 'hex');
    expect([...numbers.filter((_, i) => ours[i] !== theirs[i]).slice(0, 5)], dtype).toEqual([]);
  }
});

test('the safetensors package reads the small dtypes that we write, and we those that it writes', async () => {
  const [ours, theirs] = ['ours', 'theirs'].map((name) => join(scratch(), `${name}.safetensors`));
  const tree = {
    ...Object.fromEntries(
      ['float8_e4m3fnuz', 'float8_e5m2fnuz', 'float8_e8m0fnu'].map((dtype) => [
        dtype,
        tensor(noise(6), { dtype }),
      ]),
    ),
    nibbles: tensor(Uint8Array.of(1, 2, 7, 15), { dtype: 'float4_e2m1fn', shape: [1, 4] }),
  };
  await exportSafetensors(ours, tree);
  expect(models('exchange_safetensors', { ours, theirs }).nibbles).toBe(
    'torch.float4_e2m1fn_x2[1, 2]',
  );
  expect(readFileSync(theirs).includes(Buffer.of(0x21, 0xf7))).toBe(true);
  expectSame(await restore(theirs), tree);
});
