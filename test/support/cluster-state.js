// A state for clusters of any size. Plain JavaScript, so that child processes can import it.
import assert from 'node:assert/strict';
import { devicePut, Mesh, tensor } from 'tensorkeep';
import { noise, weights } from './values.js';

/** As one process restores it. */
export function expectedState(version) {
  const of = (...shape) =>
    tensor(
      weights(
        shape.reduce((a, b) => a * b),
        version + shape[0],
      ),
      { shape },
    );
  return {
    version,
    two: of(2),
    five: of(5),
    seven: of(7, 3),
    rows: of(601, 257),
    columns: of(300, 1009),
    replicated: of(512, 512),
    host: tensor(noise(500_000, version)),
  };
}

export function shardedState(cluster, version) {
  const mesh = new Mesh(cluster.devices, { all: cluster.devices.length });
  const { host, ...rest } = expectedState(version);
  const specs = { columns: [null, 'all'], replicated: [] };
  return devicePut(rest, ({ path }) => mesh.sharding(...(specs[path] ?? ['all']))).then(
    (placed) => ({ ...placed, host }),
  );
}

/** Throws unless this process's shards hold that version. */
export async function shardsMatch(cluster, state, version) {
  const contentsOf = (tree) =>
    Object.entries(tree).map(([key, leaf]) => [
      key,
      leaf.shards?.map(({ data, start }) => [start, data]) ?? leaf,
    ]);
  const expected = await shardedState(cluster, version);
  assert.deepEqual(contentsOf(state), contentsOf(expected));
  return expected;
}
