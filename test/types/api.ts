// Uses the public types as a program would, through the built declarations. It is compiled, not run.
import * as tk from 'tensorkeep';

type Equal<A, B> =
  (<T>() => T extends A ? 1 : 2) extends <T>() => T extends B ? 1 : 2 ? true : false;

/** `typeOf(value).is<T>()` compiles only if the type is exactly `T`, so `any` does not pass. */
declare function typeOf<Actual>(value: Actual): {
  is<Expected>(...mismatch: Equal<Actual, Expected> extends true ? [] : [actual: never]): void;
};

// @ts-expect-error: the check itself refuses a wider type.
typeOf(1 as number).is<unknown>();
// @ts-expect-error: and it refuses `any`.
typeOf(JSON.parse('1')).is<number>();

// Tensors

const floats = new Float32Array(4);
const w = tk.tensor(floats, { shape: [2, 2] });
const half = tk.tensor(new Uint16Array(4), { dtype: 'bfloat16' });
typeOf(w).is<tk.Tensor<'float32'>>();
typeOf(w.shape).is<tk.Shape>();
typeOf(half.data).is<tk.DataOf<'bfloat16'>>();
typeOf(tk.toNumbers(half)).is<Float32Array>();
typeOf(tk.toNumbers(tk.tensor(new Int32Array(1)))).is<Float64Array>();
typeOf(tk.fromNumbers([1], { dtype: 'float16' })).is<tk.Tensor<'float16'>>();
typeOf(tk.fromNumbers([1], { dtype: (w as tk.Tensor).dtype })).is<tk.Tensor>();
w satisfies tk.TensorSpec;
// @ts-expect-error: bfloat16 is held in a Uint16Array.
tk.tensor(floats, { dtype: 'bfloat16' });
// @ts-expect-error: there is no such dtype.
'half' satisfies tk.DType;
// @ts-expect-error: numbers are real.
tk.fromNumbers([1], { dtype: 'complex64' });
// @ts-expect-error: a tensor keeps its shape.
w.shape = [4];

// Saving

const state = { w, bias: floats, step: 0 };
const commit = tk.save(new URL('file:///a'), state, {
  snapshot: 'borrow',
  compression: 3,
  onProgress: (progress) => typeOf(progress).is<tk.Progress>(),
} satisfies tk.SaveOptions);
typeOf(commit).is<tk.CommitFuture>();
commit.releasedSync();
typeOf(commit.state).is<tk.CommitState>();
typeOf(await commit).is<tk.SaveReport>();
typeOf((await commit).phases).is<tk.SavePhases>();
// @ts-expect-error: there is no such mode.
tk.save('a', state, { snapshot: 'move' });
// @ts-expect-error: the option is misspelt.
tk.save('a', state, { overWrite: true });
// @ts-expect-error: a save has no template to take dtypes from.
tk.save('a', state, { cast: true });

// Restoring

const [device] = tk.cpuDevices(1);
const mesh = new tk.Mesh([device], { data: 1 });
const sharding = mesh.sharding('data', null);

typeOf(await tk.restore('a')).is<unknown>();
typeOf(await tk.restore<{ step: number }>('a')).is<{ step: number }>();
typeOf(await tk.restore('a', { into: state })).is<typeof state>();
const like = {
  host: { shape: [2], dtype: 'bfloat16' as const },
  sharded: { shape: [2, 2], dtype: 'int8' as const, sharding },
  anyDType: { shape: [2], dtype: 'int8' },
  layers: [{ bias: floats }],
  byName: new Map([['a', { shape: [1], dtype: 'bool' as const }]]),
  when: new Date(),
};
const restored = await tk.restore('a', { like });
typeOf(restored).is<tk.Restored<typeof like>>();
typeOf(restored.host).is<tk.Tensor<'bfloat16'>>();
typeOf(restored.sharded).is<tk.DeviceTensor<'int8'>>();
typeOf(restored.anyDType).is<tk.Tensor>();
typeOf(restored.layers[0].bias).is<typeof floats>();
typeOf(restored.byName).is<Map<string, tk.Tensor<'bool'>>>();
typeOf(restored.when).is<Date>();

await tk.restore('a', {
  select: ['params', '!**.bias'] satisfies tk.Select,
  rename: ((keys) => keys.slice(1)) satisfies tk.Rename,
  cast: (({ path, dtype }) => (path === 'w' ? 'float16' : dtype)) satisfies tk.Cast,
  partial: (report) => typeOf(report).is<tk.PartialReport>(),
} satisfies tk.RestoreOptions);
// @ts-expect-error: there is no such dtype.
await tk.restore('a', { cast: { w: 'half' } });
// @ts-expect-error: a function gives keys, not a path.
await tk.restore('a', { rename: () => 'w' });

const ranges: tk.SliceRange[] = [[0, 1], null];
typeOf(await tk.restoreSlice<'int8'>('a', 'w', ranges)).is<tk.Tensor<'int8'>>();
// @ts-expect-error: a range has a start and a stop.
await tk.restoreSlice('a', 'w', [[0]]);

const info = await tk.inspect('a');
typeOf(info).is<tk.CheckpointInfo>();
typeOf(await tk.verify('a')).is<tk.CheckpointInfo>();
typeOf(info.format).is<tk.Format>();
typeOf(info.tensors[0]).is<tk.TensorInfo>();
typeOf(info.tensors[0].savedSharding).is<tk.ShardingInfo | undefined>();

declare const error: tk.CheckpointError;
typeOf(error.code).is<tk.ErrorCode>();
typeOf(error.problems).is<readonly tk.Problem[]>();
// @ts-expect-error: there is no such code.
'ENOENT' satisfies tk.ErrorCode;

// Devices

typeOf(device).is<tk.Device>();
typeOf(sharding).is<tk.Sharding>();
const placed = await tk.devicePut(state, sharding satisfies tk.Placement);
typeOf(placed).is<{
  w: tk.DeviceTensor<'float32'>;
  bias: tk.DeviceTensor<'float32'>;
  step: number;
}>();
typeOf(placed.w.shards[0]).is<tk.Shard<'float32'>>();
typeOf(placed.w.memoryKind).is<tk.MemoryKind>();
typeOf((await tk.deviceGet(placed)).bias).is<tk.Tensor<'float32'>>();
typeOf(tk.tensorFromShards([half.data], { shape: [2, 2], dtype: 'float16', sharding })).is<
  tk.DeviceTensor<'float16'>
>();
typeOf(await tk.runOn<number>(device, 'step.js', 'sum', placed.w)).is<number>();
typeOf(await tk.runOn<number>(mesh, 'step.js', 'sum', placed.w)).is<number[]>();
declare const shard: tk.LocalShard<Float32Array>;
typeOf(shard.data).is<Float32Array>();
declare const shardByDType: tk.LocalShard<'bfloat16'>;
typeOf(shardByDType.data).is<tk.DataOf<'bfloat16'>>();
await tk.walkOffloaded([placed, [new Map([['w', placed.w]])], {} as unknown], (leaves) => {
  typeOf(leaves[0].dtype).is<'float32'>();
  typeOf(leaves[1]).is<tk.DeviceTensor<'float32'>>();
  typeOf(leaves[2]).is<tk.DeviceTensor>();
});
typeOf(tk.memoryStats()).is<tk.MemoryStats>();
// @ts-expect-error: there is no such kind of memory.
await tk.devicePut(state, 'host');
// @ts-expect-error: a function runs on a device or a mesh.
await tk.runOn(sharding, 'step.js', 'sum');
// @ts-expect-error: a tensor on devices has shards, and no data of its own.
placed.w.data;

// Managers

const best: tk.Ranking = { metric: 'loss', mode: 'min' };
const saveWhen: tk.SaveRule[] = [
  tk.everyNSteps(10) satisfies tk.Policy,
  (moment) => (moment satisfies tk.SaveMoment).final,
];
const keep: tk.KeepRule[] = [tk.bestN(1, best), ({ step }, all) => step === all[0].step];
await using manager = await tk.CheckpointManager.open('run', {
  saveWhen,
  keep,
  best,
} satisfies tk.ManagerOptions);
typeOf(
  manager.save(1, state, { metrics: { loss: 1 } } satisfies tk.StepOptions),
).is<tk.CommitFuture>();
typeOf(manager.maybeSave(2, state)).is<tk.CommitFuture | undefined>();
typeOf(manager.info(1)).is<tk.StepInfo>();
typeOf(manager.metrics(1)).is<tk.Metrics>();
typeOf(await manager.restore(1, { item: 'data' } satisfies tk.StepRestoreOptions)).is<unknown>();
typeOf(await manager.restore('best', { into: state })).is<typeof state>();
typeOf(await manager.restore('latest', { like })).is<typeof restored>();
const resumed = await manager.resume(state, { fallback: true });
typeOf(resumed.step).is<number | undefined>();
typeOf(resumed.state).is<typeof state>();
typeOf(resumed.setAside?.[0].path).is<string | undefined>();
for await (const step of manager.watch()) typeOf(step).is<number>();
// @ts-expect-error: a manager comes from open().
new tk.CheckpointManager();
// @ts-expect-error: a step is a number, 'latest' or 'best'.
await manager.restore('last');
// @ts-expect-error: the initial state is the template.
await manager.resume(state, { into: state });
// @ts-expect-error: a step is never replaced.
manager.save(1, state, { overwrite: true });
// @ts-expect-error: the mode is min or max.
tk.bestN(1, { metric: 'loss', mode: 'lowest' });

// Clusters

await using cluster = await tk.joinCluster({
  coordinator: 'etcd://host/job',
  etcd: { username: 'a', password: 'b' } satisfies tk.EtcdOptions,
} satisfies tk.ClusterOptions);
typeOf(cluster).is<tk.Cluster>();
typeOf(cluster.perRank({ seed: 1 })).is<tk.PerRank<{ seed: number }>>();
// @ts-expect-error: the coordinator is required.
await tk.joinCluster({ rank: 0 });
// @ts-expect-error: internal members are not declared.
cluster.link;

// Other formats, and settings

const exporting: tk.ExportOptions = { maxShardBytes: 1e9 };
const converting: tk.ConvertOptions = { ...exporting, format: 'safetensors', select: 'params' };
typeOf(await tk.exportSafetensors('a.safetensors', state, exporting)).is<tk.ConvertReport>();
typeOf(await tk.convert('a', 'b', converting)).is<tk.ConvertReport>();
tk.configure({ threads: 2 } satisfies tk.EngineOptions);
tk.configureS3({ region: 'here' } satisfies tk.S3Options);
tk.configureGcs({ credentials: { type: 'service_account' } } satisfies tk.GcsOptions);
tk.configureAzure({ account: 'ours' } satisfies tk.AzureOptions);
// @ts-expect-error: safetensors' metadata holds only strings.
await tk.exportSafetensors('a.safetensors', state, { metadata: { step: 1 } });
// @ts-expect-error: sizes are in bytes.
tk.configure({ memoryBudget: '1GB' });

// Open checkpoints

const handle = await tk.openCheckpoint(new Uint8Array(8) satisfies tk.Source);
typeOf(handle).is<tk.CheckpointHandle>();
const kernel = handle.get<'float32'>('w');
typeOf(kernel).is<tk.StoredTensor<'float32'>>();
typeOf(tk.transpose(kernel)).is<tk.LazyTensor<'float32'>>();
typeOf(tk.transpose(w)).is<tk.Tensor<'float32'>>();
typeOf(tk.weightedSum([w, tk.matmul(w, w)], [1, 2])).is<tk.Tensor<'float32'>>();
typeOf(tk.weightedSum([kernel, tk.matmul(kernel, w)], [1, 2])).is<tk.LazyTensor<'float32'>>();
const narrowed = await kernel.read({ cast: 'float16' });
typeOf(narrowed).is<tk.Tensor<'float16'>>();
for await (const entry of handle.entries({ shared: true }))
  typeOf(entry).is<[name: string, tensor: tk.Tensor]>();
typeOf(handle.unreadable[0].reason).is<string>();
// @ts-expect-error: a lazy tensor makes the dtype that it has declared.
tk.lazyTensor({ shape: [1], dtype: 'float32' }, () => new Int8Array(1));

// Classes and frameworks

class Counter {
  constructor(readonly count: number) {}
}
const codec: tk.ClassCodec<Counter, number> = {
  name: 'Counter',
  save: ({ count }) => count,
  restore: (count) => new Counter(count),
};
tk.registerClass(Counter, codec);
// @ts-expect-error: restore gives an instance.
tk.registerClass(Counter, { ...codec, restore: (count: number) => count });

const adapter: tk.Adapter<{ values: Float32Array }> = {
  name: 'plain',
  owns: (value) => 'values' in value,
  specOf: ({ values }) => ({ shape: [values.length], dtype: 'float32' }),
  lend: ({ values }): tk.Loan => ({ data: values }),
  create: ({ data }) => ({ values: data as Float32Array }),
};
tk.registerAdapter(adapter);
tk.registerAdapter({ ...adapter, owns: (value: Counter) => value.count > 0 });
// @ts-expect-error: a loan holds a typed array.
tk.registerAdapter({ ...adapter, lend: () => ({ data: [1] }) });

// Every type of an argument or a result has a name.

type Last<F> = F extends (...args: [...infer _, infer L]) => unknown ? L : never;
type OptionsOf<F extends (...args: never) => unknown> = Last<
  (...args: Required<Parameters<F>>) => 0
>;
declare function named<T>(): <Actual extends T>() => Actual;

named<tk.Location>()<Parameters<typeof tk.save>[0]>();
named<tk.Watch>()<tk.RestoreOptions>();
named<tk.ReplicaOptions>()<tk.SaveOptions>();
named<tk.ProcessGroup>()<tk.Cluster>();
named<tk.TensorOptions>()<{ shape: [1]; dtype: 'int8' }>();
named<tk.TensorReadOptions>()<OptionsOf<typeof handle.read>>();
named<tk.EntriesOptions>()<OptionsOf<typeof handle.entries>>();
named<tk.UnreadableInfo>()<tk.CheckpointInfo['unreadable'][0]>();
named<tk.ArrayKind>()<tk.TensorInfo['kind']>();
named<tk.TypedArray>()<tk.Tensor['data']>();
named<tk.Rename>()<tk.ByPath<string>>();
named<tk.Which>()<'latest' | 3>();
named<tk.ResumeOptions>()<{ fallback: true }>();
named<tk.Resumed<typeof state>>()<typeof resumed>();
named<tk.SetAside>()<NonNullable<typeof resumed.setAside>[0]>();
named<tk.FollowOptions>()<OptionsOf<typeof manager.follow>>();
named<tk.Weights>()<ReturnType<tk.Weights['hold']>>();
named<tk.WatchOptions>()<OptionsOf<typeof manager.watch>>();
named<tk.Divergence>()<NonNullable<tk.StepInfo['diverged']>>();
named<tk.Platform>()<tk.Device['platform']>();
named<tk.AxisSpec>()<tk.Sharding['spec'][0]>();
named<tk.MemoryUse>()<{ used: 0; peak: 0 }>();
named<tk.CpuDeviceOptions>()<OptionsOf<typeof tk.cpuDevices>>();
named<tk.CudaDeviceOptions>()<OptionsOf<typeof tk.cudaDevices>>();
named<readonly tk.CudaBuffer[] | tk.CudaBuffer>()<Parameters<typeof tk.tensorFromCuda>[0]>();
named<tk.FromCudaOptions<tk.DType>>()<OptionsOf<typeof tk.tensorFromCuda>>();
named<tk.AssembleOptions>()<OptionsOf<typeof tk.tensorFromShards>>();
named<tk.WalkOptions>()<OptionsOf<typeof tk.walkOffloaded>>();
named<tk.OnDevices<typeof state>>()<typeof placed>();
named<tk.OnHost<tk.DeviceTensor<'int8'>>>()<tk.Tensor<'int8'>>();
