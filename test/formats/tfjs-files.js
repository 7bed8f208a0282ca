import { writeFileSync } from 'node:fs';
import { join } from 'node:path';

/** Writes `model.json` and its shards as the converter lays them out. A group is its specs and its bytes. */
export function writeTfjs(directory, model, groups, shardBytes) {
  const weightsManifest = groups.map(([weights, bytes], group) => {
    const count = Math.ceil(bytes.length / shardBytes);
    const paths = Array.from(
      { length: count },
      (_, i) => `group${group + 1}-shard${i + 1}of${count}.bin`,
    );
    for (const [i, path] of paths.entries())
      writeFileSync(join(directory, path), bytes.subarray(i * shardBytes, (i + 1) * shardBytes));
    return { paths, weights };
  });
  writeFileSync(join(directory, 'model.json'), JSON.stringify({ ...model, weightsManifest }));
  return weightsManifest;
}
