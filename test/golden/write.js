// Writes the golden checkpoints of a new format version. Usage: node test/golden/write.js VERSION
import { CheckpointManager, cpuDevices, devicePut, latestN, Mesh, save } from 'tensorkeep';
import { metadata, runState, shardedState, state } from './state.js';

const path = (suffix) => new URL(`v${process.argv[2]}${suffix}`, import.meta.url);
const mesh = new Mesh(cpuDevices(4), { data: 2, model: 2 });

await save(path(''), state, { metadata });
await save(path('-sharded'), await devicePut(shardedState, mesh.sharding(null, 'model')));

const run = await CheckpointManager.open(path('-run'), { keep: [latestN(1)] });
for (const step of [1, 2])
  run.save(step, runState(step), {
    metrics: { loss: Number.NaN },
    items: { data: { position: step } },
  });
await run.close();
