import { CheckpointManager, registerAdapter, restore, type Tensor, toNumbers } from 'tensorkeep';
import { onnxAdapter } from 'tensorkeep/onnx';

export type * as jax from 'tensorkeep/jax';
export type * as tfjs from 'tensorkeep/tfjs';
export type * as webgpu from 'tensorkeep/webgpu';

registerAdapter(onnxAdapter());
await using manager = await CheckpointManager.open('run');
const { w } = await manager.restore('latest', {
  like: { w: { shape: [2], dtype: 'bfloat16' as const } },
});
export const half: Tensor<'bfloat16'> = w;
export const numbers: Float32Array = toNumbers(w);
// @ts-expect-error: there is no such dtype.
await restore('checkpoint', { cast: 'half' });
