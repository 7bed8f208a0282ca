import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import * as tensorkeep from 'tensorkeep';
import { expect, test } from 'vitest';
import { root, startNode } from './support/child.js';

const read = (path) => readFileSync(join(root, path), 'utf8');

/** The names that the declarations export and that have no value. */
const exportedTypes = [...read('dist/lib/index.d.ts').matchAll(/^export (?:type )?\{(.*?)\}/gms)]
  .flatMap(([, list]) => list.match(/\w+(?=\s*(?:,|$))/g))
  .filter((name) => !(name in tensorkeep))
  .sort();

test('the declarations accept the right uses, and refuse the wrong ones', async () => {
  const { code, stdout } = await startNode(['node_modules/typescript/bin/tsc', '-p', 'test/types'])
    .ended;
  expect({ code, stdout }).toEqual({ code: 0, stdout: '' });
});

test('every exported type is among those uses', () => {
  const used = new Set(read('test/types/api.ts').match(/(?<=\btk\.)\w+/g));
  expect(exportedTypes.filter((name) => !used.has(name))).toEqual([]);
});

test('the exported types are the promised ones', () => {
  expect(exportedTypes).toMatchInlineSnapshot(`
    [
      "Adapter",
      "Cast",
      "CheckpointHandle",
      "CheckpointInfo",
      "ClassCodec",
      "Cluster",
      "ClusterOptions",
      "CommitState",
      "ConvertOptions",
      "ConvertReport",
      "DType",
      "DataOf",
      "Device",
      "EngineOptions",
      "EntriesOptions",
      "ErrorCode",
      "EtcdOptions",
      "ExportOptions",
      "Format",
      "KeepRule",
      "LazyTensor",
      "Loan",
      "LocalShard",
      "ManagerOptions",
      "MemoryKind",
      "MemoryStats",
      "Metrics",
      "PartialReport",
      "PerRank",
      "Placement",
      "Policy",
      "Problem",
      "Progress",
      "Ranking",
      "Rename",
      "RestoreOptions",
      "Restored",
      "S3Options",
      "SaveMoment",
      "SaveOptions",
      "SavePhases",
      "SaveReport",
      "SaveRule",
      "Select",
      "Shape",
      "Shard",
      "Sharding",
      "ShardingInfo",
      "SliceRange",
      "Source",
      "StepInfo",
      "StepOptions",
      "StepRestoreOptions",
      "StoredTensor",
      "TensorInfo",
      "TensorReadOptions",
      "TensorSpec",
      "UnreadableInfo",
    ]
  `);
});
