export { CommitFuture, type CommitState, type SaveReport } from './checkpoint/commit-future.js';
export { type CheckpointInfo, inspect, type TensorInfo, verify } from './checkpoint/inspect.js';
export { type RestoreOptions, restore } from './checkpoint/restore.js';
export { type SaveOptions, save } from './checkpoint/save.js';
export {
  configure,
  type EngineOptions,
  type MemoryStats,
  memoryStats,
} from './engine/configure.js';
export type { Progress } from './engine/operation.js';
export { CheckpointError, type ErrorCode, type Problem } from './support/error.js';
export type { DType } from './tensor/dtype.js';
export type { TensorSpec } from './tensor/shape.js';
export { Tensor, tensor } from './tensor/tensor.js';
export { type ClassCodec, registerClass } from './tree/classes.js';
