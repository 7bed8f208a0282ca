// Several processes train one sharded tensor, and any number of them resumes it.
//
//   mpirun -np 4 node examples/cluster.js /tmp/run 20
//   mpirun -np 3 node examples/cluster.js /tmp/run 30
import {
  CheckpointManager,
  devicePut,
  everyNSteps,
  joinCluster,
  latestN,
  Mesh,
  onPreemption,
} from 'tensorkeep';

const [directory, lastStep] = [process.argv[2], Number(process.argv[3])];
const cluster = await joinCluster({ coordinator: `${directory}.meet` });
const mesh = new Mesh(cluster.devices, { model: cluster.size });
const manager = await CheckpointManager.open(directory, {
  cluster,
  saveWhen: [everyNSteps(10), onPreemption()],
  keep: [latestN(2)],
});

const initial = { w: await devicePut(new Float32Array(1_000_003), mesh.sharding('model')) };
let { step = 0, state } = await manager.resume(initial);
if (cluster.isPrimary) console.log(`${cluster.size} ranks start at step ${step}`);

while (step < lastStep && !manager.shouldStop) {
  for (const { data } of state.w.shards) for (let i = 0; i < data.length; i++) data[i] += 1;
  manager.maybeSave(++step, state);
}

if (cluster.isPrimary) {
  const { w } = await manager.restore();
  console.log(`every weight is ${[...new Set(w.data)].join(' or ')}`);
}
await manager.close();
await cluster.close();
