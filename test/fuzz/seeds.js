// Writes valid inputs for metadata.js to start from. Usage: node seeds.js DIRECTORY
import { mkdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { cpuDevices, devicePut } from 'tensorkeep';
import {
  encodeStructure,
  treeDocument,
} from '../../dist/lib/formats/tensorkeep/tree-file-writer.js';
import { planArrayType } from '../../dist/lib/formats/zarr/plan.js';
import { flatten } from '../../dist/lib/tree/flatten.js';
import { state } from '../golden/state.js';

const sharded = await devicePut(new Uint8Array(2), cpuDevices(1)[0]);
const names = ['a', 'bb', 'ccc'].map((name) => ({ name }));
const trees = [state.containers, state.instance, state.a, ...state.values, sharded].map((part) => {
  const { root, values } = flatten([part, part], 'a seed', true);
  return Buffer.concat(
    treeDocument(encodeStructure(root, names), values, flatten({}, 'a seed')).parts,
  );
});
const arrayTypes = [true, false].map(
  (compress) => planArrayType({ shape: [3000, 700], dtype: 'float32' }, compress).document,
);

const metrics = '{"loss": NaN, "note": "Infinity"}';

mkdirSync(process.argv[2], { recursive: true });
for (const [i, seed] of [...trees, ...arrayTypes, metrics].entries())
  writeFileSync(join(process.argv[2], `seed-${i}`), seed);
