import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { inspect, restore } from 'tensorkeep';
import { expect, test } from 'vitest';
import { compactMetadata, zip } from '../../fuzz/dcp-seeds.js';
import { expectFailure } from '../../support/data.js';
import { scratch } from '../../support/files.js';

function checkpointOf(metadata) {
  const folder = scratch();
  writeFileSync(join(folder, '.metadata'), metadata, 'latin1');
  writeFileSync(join(folder, '__0_0.distcp'), zip, 'latin1');
  return folder;
}

test('shards are read across frames and the ends of reads', async () => {
  const { a } = await restore(checkpointOf(compactMetadata({ shards: 5000 })));
  expect(a.shape).toEqual([10_000, 2]);
  expect(Buffer.from(a.data.buffer).toString()).toBe('aaccbbdd'.repeat(5000));
});

test('a place past 4 GiB is not taken for a nearer one', () =>
  expectFailure(
    restore(checkpointOf(compactMetadata({ place: '\x8a\x05\0\0\0\0\x01' }))),
    'CORRUPT',
    /__0_0.distcp.*cut short/,
  ));

test('a negative place is refused', () =>
  expectFailure(
    inspect(checkpointOf(compactMetadata({ place: 'J\xff\xff\xff\xff' }))),
    'CORRUPT',
    /no valid place/,
  ));

test('a shard counts each time that it is referred to', () =>
  expectFailure(inspect(checkpointOf(compactMetadata({ repeats: 500_000 }))), 'LIMIT', /budget/));
