import { devicePut, restore, save, tensor } from 'tensorkeep';
import { create } from 'webgpu';

const adapter = await create([]).requestAdapter();
if (!adapter) throw new Error('There is no GPU');
const gpu = await adapter.requestDevice();
const buffer = gpu.createBuffer({ size: 4 * 768 * 768, usage: GPUBufferUsage.COPY_SRC });
const hostTensor = tensor(new Float32Array(4));
