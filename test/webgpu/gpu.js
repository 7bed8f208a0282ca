// Real Dawn. Plain JavaScript, so that child processes can import it.
import { create, globals } from 'webgpu';

Object.assign(globalThis, globals);
// Dawn crashes if its instance is collected, so that stays reachable.
Object.defineProperty(globalThis, 'navigator', {
  value: { gpu: create([]), userAgent: '' },
  configurable: true,
});

export async function newDevice() {
  const adapter = await navigator.gpu.requestAdapter();
  if (!adapter)
    throw new Error('There is no WebGPU adapter; run this through scripts/with-lavapipe');
  return adapter.requestDevice();
}

export function bufferWith(
  device,
  view,
  usage = GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST,
) {
  const buffer = device.createBuffer({
    size: Math.ceil(view.byteLength / 4) * 4,
    usage,
    mappedAtCreation: true,
  });
  new Uint8Array(buffer.getMappedRange()).set(
    new Uint8Array(view.buffer, view.byteOffset, view.byteLength),
  );
  buffer.unmap();
  return buffer;
}

/** Without tensorkeep. */
export async function bytesIn(device, buffer) {
  const staging = device.createBuffer({
    size: buffer.size,
    usage: GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST,
  });
  const encoder = device.createCommandEncoder();
  encoder.copyBufferToBuffer(buffer, 0, staging, 0, buffer.size);
  device.queue.submit([encoder.finish()]);
  await staging.mapAsync(GPUMapMode.READ);
  const bytes = new Uint8Array(staging.getMappedRange()).slice();
  staging.destroy();
  return bytes;
}
