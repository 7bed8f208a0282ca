export {
  CommitFuture,
  type CommitState,
  type SavePhases,
  type SaveReport,
} from './checkpoint/commit-future.js';
export type { Format } from './checkpoint/contents.js';
export { type CheckpointInfo, inspect, type TensorInfo, verify } from './checkpoint/inspect.js';
export { type Restored, type RestoreOptions, restore } from './checkpoint/restore.js';
export { restoreSlice, type SliceRange } from './checkpoint/restore-slice.js';
export { save } from './checkpoint/save.js';
export type { SaveOptions } from './checkpoint/save-options.js';
export type { Cluster } from './cluster/cluster.js';
export { type ClusterOptions, joinCluster } from './cluster/join.js';
export type { PerRank } from './cluster/per-rank.js';
export type { EtcdOptions } from './cluster/setup.js';
export { cudaDevices } from './device/cuda.js';
export { cpuDevices, type Device, type MemoryKind } from './device/device.js';
export { type MemoryStats, memoryStats } from './device/memory-stats.js';
export type { LocalShard } from './device/worker-protocol.js';
export { configure, type EngineOptions } from './engine/configure.js';
export type { Progress } from './engine/operation.js';
export type { Metrics } from './format/metrics.js';
export { type ConvertOptions, convert } from './interop/convert.js';
export { type ExportOptions, exportSafetensors } from './interop/export.js';
export type { ConvertReport } from './interop/safetensors-writer.js';
export type { KeepRule, SaveRule } from './manager/ledger.js';
export { CheckpointManager } from './manager/manager.js';
export type { ManagerOptions, StepOptions, StepRestoreOptions } from './manager/options.js';
export {
  atEnd,
  atSteps,
  bestN,
  everyNSeconds,
  everyNSteps,
  latestN,
  onImprovement,
  onPreemption,
  overheadBudget,
  type Policy,
  type Ranking,
  type SaveMoment,
} from './manager/policies.js';
export type { StepInfo } from './manager/step-directory.js';
export { walkOffloaded } from './placement/offload.js';
export { deviceGet, devicePut, dispose, type Placement, setMesh } from './placement/put.js';
export { runOn } from './placement/run-on.js';
export type { Cast } from './reshape/cast.js';
export { fromNumbers, setNumbers, toNumbers } from './reshape/numbers.js';
export type { Rename } from './reshape/rename.js';
export type { Select } from './reshape/select.js';
export { tensorFromShards } from './sharding/assemble.js';
export { DeviceTensor, type Shard } from './sharding/device-tensor.js';
export { tensorFromCuda } from './sharding/from-cuda.js';
export { Mesh } from './sharding/mesh.js';
export type { Sharding, ShardingInfo } from './sharding/sharding.js';
export { configureS3, type S3Options } from './storage/s3.js';
export { CheckpointError, type ErrorCode, type Problem } from './support/error.js';
export type { DataOf, DType } from './tensor/dtype.js';
export type { Shape, TensorSpec } from './tensor/shape.js';
export { Tensor, tensor } from './tensor/tensor.js';
export { type Adapter, type Loan, registerAdapter } from './tree/adapters.js';
export { type ClassCodec, registerClass } from './tree/classes.js';
export type { PartialReport } from './tree/match.js';
