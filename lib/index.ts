import './plugins.js';

export type { DataOf, DType, TypedArray } from './base/dtype.js';
export { CheckpointError, type ErrorCode, type Problem } from './base/error.js';
export type { Shape, TensorSpec } from './base/shape.js';
export {
  CommitFuture,
  type CommitState,
  type SavePhases,
  type SaveReport,
} from './checkpoint/commit-future.js';
export type { CheckpointHandle, EntriesOptions, StoredTensor } from './checkpoint/handle.js';
export { openCheckpoint } from './checkpoint/handle.js';
export type { UnreadableInfo } from './checkpoint/inspect.js';
export { type CheckpointInfo, inspect, type TensorInfo, verify } from './checkpoint/inspect.js';
export type { Format } from './checkpoint/open.js';
export type { ProcessGroup } from './checkpoint/process-group.js';
export { type Restored, restore } from './checkpoint/restore.js';
export type { RestoreOptions } from './checkpoint/restore-options.js';
export { save } from './checkpoint/save.js';
export type { ReplicaOptions, SaveOptions } from './checkpoint/save-options.js';
export type { TensorReadOptions } from './checkpoint/slices.js';
export { restoreSlice, type SliceRange } from './checkpoint/slices.js';
export type { PartialReport } from './checkpoint/template.js';
export type { Cluster } from './cluster/cluster.js';
export { type ClusterOptions, joinCluster } from './cluster/join.js';
export type { PerRank } from './cluster/per-rank.js';
export type { EtcdOptions } from './cluster/setup.js';
export { matmul, weightedSum } from './convert/arithmetic.js';
export { type ConvertOptions, convert } from './convert/convert.js';
export { concatenate, split, transpose } from './convert/rearrange.js';
export type { ConvertReport } from './convert/safetensors.js';
export { type ExportOptions, exportSafetensors } from './convert/safetensors.js';
export type { AssembleOptions } from './devices/assemble.js';
export { tensorFromShards } from './devices/assemble.js';
export type { CudaBuffer, CudaDeviceOptions, FromCudaOptions } from './devices/cuda.js';
export { cudaDevices, tensorFromCuda } from './devices/cuda.js';
export type { CpuDeviceOptions, MemoryKind, Platform } from './devices/device.js';
export { cpuDevices, type Device, type MemoryStats, memoryStats } from './devices/device.js';
export { DeviceTensor, type Shard } from './devices/device-tensor.js';
export { runOn } from './devices/dispatch.js';
export type { Sharding } from './devices/mesh.js';
export { Mesh } from './devices/mesh.js';
export type { OnDevices, OnHost, WalkOptions } from './devices/placement.js';
export {
  deviceGet,
  devicePut,
  dispose,
  type Placement,
  setMesh,
  walkOffloaded,
} from './devices/placement.js';
export type { LocalShard } from './devices/worker-protocol.js';
export { configure, type EngineOptions } from './engine/configure.js';
export type { Progress, Watch } from './engine/operation.js';
export type { MemoryUse } from './engine/records.js';
export type { FollowOptions } from './manager/follow.js';
export type { WatchOptions } from './manager/manager.js';
export { CheckpointManager } from './manager/manager.js';
export type {
  ManagerOptions,
  ResumeOptions,
  StepOptions,
  StepRestoreOptions,
} from './manager/options.js';
export type { Resumed, SetAside } from './manager/resume.js';
export { release, type Weights } from './manager/weights.js';
export type { KeepRule, SaveRule } from './run/ledger.js';
export type { Metrics } from './run/metrics.js';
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
} from './run/policies.js';
export type { Which } from './run/run.js';
export type { Divergence, StepInfo } from './run/step-info.js';
export type { Location, Source } from './storage/location.js';
export { type AzureOptions, configureAzure } from './stores/azure-settings.js';
export { configureGcs, type GcsOptions } from './stores/gcs-settings.js';
export { configureS3, type S3Options } from './stores/s3-settings.js';
export { type Adapter, type Loan, registerAdapter } from './tree/adapters.js';
export { type ClassCodec, registerClass } from './tree/classes.js';
export { type LazyTensor, lazyTensor } from './tree/lazy-tensor.js';
export type { ByPath } from './tree/pattern.js';
export type { Rename } from './tree/rename.js';
export type { Cast, Select } from './tree/reshape.js';
export type { AxisSpec, ShardingInfo } from './tree/sharded.js';
export type { ArrayKind } from './tree/table.js';
export type { TensorOptions } from './tree/tensor.js';
export { fromNumbers, setNumbers, Tensor, tensor, toNumbers } from './tree/tensor.js';
