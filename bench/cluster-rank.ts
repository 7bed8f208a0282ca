// One process of the scenario `cluster`. It restores a state in two layouts, and saves each.
import { join } from 'node:path';
import { inspect, joinCluster, Mesh, restore, save } from '../lib/index.js';

const [directory] = process.argv.slice(2);
const source = join(directory, 'source');
await using cluster = await joinCluster({ coordinator: join(directory, 'meet') });
const mesh = new Mesh(cluster.devices, { data: 2, model: 2 });
const like = Object.fromEntries(
  (await inspect(source)).tensors.map(({ path, shape, dtype }) => [
    path,
    { shape, dtype, sharding: mesh.sharding('model') },
  ]),
);
const written: number[] = [];
for (const options of [{}, { like }]) {
  const state = await restore(source, options);
  written.push(
    (await save(join(directory, 'target'), state, { cluster, overwrite: true })).writtenBytes,
  );
}
console.log(JSON.stringify(written));
