import { cpuDevices, devicePut, dispose, Mesh, runOn, tensor } from 'tensorkeep';
import { expect, test } from 'vitest';

const programs = new URL('../../support/programs.js', import.meta.url);
const devices = cpuDevices(2);

test('each device gets its own shards of tensors that differ in dtype and mesh, or are empty there', async () => {
  const mesh = new Mesh(devices, { model: 2 });
  const reversed = new Mesh(devices.toReversed(), { model: 2 });
  const tensors = [
    await devicePut(Int32Array.of(1, 2), mesh.sharding('model')),
    await devicePut(Uint8Array.of(3, 4), mesh.sharding('model')),
    await devicePut(Int32Array.of(5, 6), reversed.sharding('model')),
    await devicePut(tensor(Float32Array.of(7, 8), { dtype: 'complex64' }), mesh.sharding('model')),
  ];
  expect(await runOn(mesh, programs, 'echo', tensors)).toEqual([
    [
      { data: Int32Array.of(1), dtype: 'int32', shape: [1], start: [0] },
      { data: Uint8Array.of(3), dtype: 'uint8', shape: [1], start: [0] },
      { data: Int32Array.of(6), dtype: 'int32', shape: [1], start: [1] },
      { data: Float32Array.of(7, 8), dtype: 'complex64', shape: [1], start: [0] },
    ],
    [
      { data: Int32Array.of(2), dtype: 'int32', shape: [1], start: [1] },
      { data: Uint8Array.of(4), dtype: 'uint8', shape: [1], start: [1] },
      { data: Int32Array.of(5), dtype: 'int32', shape: [1], start: [0] },
      { data: Float32Array.of(), dtype: 'complex64', shape: [0], start: [1] },
    ],
  ]);
  dispose(tensors);
});
