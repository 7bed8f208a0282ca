// Writes a cluster's golden checkpoint. Usage: mpirun -np 2 node test/golden/write-cluster.js VERSION MEETING_DIRECTORY
import { devicePut, joinCluster, Mesh, save } from 'tensorkeep';
import { clusterState, ownState } from './state.js';

const cluster = await joinCluster({ coordinator: process.argv[3] });
const state = await devicePut(
  clusterState,
  new Mesh(cluster.devices, { model: 2 }).sharding('model'),
);
const own = cluster.perRank(ownState(cluster.rank));
await save(new URL(`v${process.argv[2]}-cluster`, import.meta.url), { ...state, own }, { cluster });
await cluster.close();
