// Leaves that have bytes in common, such as a flat buffer and views of it, are each saved whole, and
// restored over one buffer again.

import { arrayClassOf } from '../base/dtype.js';
import { groupBy } from '../base/group.js';
import { checkFitsInMemory } from '../engine/machine.js';
import type { FlatTree } from './flatten.js';
import { allocatorOf, newBuffer, type SharedMemory } from './leaves.js';
import { type LeafType, leafType, type Tree } from './table.js';

/** Each offset keeps its remainder by this, so that every view stays aligned. */
const ALIGNMENT = 8;

/** A Member is a leaf of a group, and the offset of its first byte. */
export type Member = [row: number, offset: number];

/** Divides the leaves of one buffer into groups that have no gaps, and counts each from its own start. */
function groupsOf(tree: Tree, members: Member[]): Member[][] {
  const groups: Member[][] = [];
  let [start, end] = [0, 0];
  for (const [row, offset] of members.sort((a, b) => a[1] - b[1])) {
    const { bytes } = tree.leafAt(row);
    if (bytes === 0) continue;
    if (offset >= end) {
      groups.push([]);
      start = offset - (offset % ALIGNMENT);
    }
    groups[groups.length - 1].push([row, offset - start]);
    end = Math.max(end, offset + bytes);
  }
  return groups.filter(({ length }) => length > 1);
}

/** The tree with an `overlap` for each leaf that has one. */
export function markOverlaps({ tree, contents, inSharedBuffers }: FlatTree): Tree {
  const viewOf = (array: number): ArrayBufferView => contents[array] as ArrayBufferView;
  const overlaps = new Map<number, LeafType['overlap']>();
  for (const arrays of groupBy(inSharedBuffers, (array) => viewOf(array).buffer).values()) {
    const all = arrays.map((array): Member => [tree.arrays[array], viewOf(array).byteOffset]);
    for (const members of groupsOf(tree, all)) {
      const group = {};
      for (const [row, offset] of members) overlaps.set(row, { group, offset });
    }
  }
  if (overlaps.size === 0) return tree;
  return tree.mapLeaves((type, row) => {
    const overlap = overlaps.get(row);
    return overlap ? leafType({ ...type, overlap }) : type;
  });
}

const offsetOf = ({ overlap }: LeafType): number => overlap?.offset ?? 0;

/**
 * The groups of a tree. A leaf that is left out, cast, grown or off the host has left its group,
 * and those that only it has joined are apart.
 */
export function overlappingGroups(tree: Tree): Member[][] {
  const rows = tree.arrays.filter((row) => {
    const { overlap, source, sharding, adapter } = tree.leafAt(row);
    return overlap && !source && !sharding && !adapter;
  });
  const memberAt = (row: number): Member => [row, offsetOf(tree.leafAt(row))];
  const groups = groupBy(rows, (row) => tree.leafAt(row).overlap?.group);
  return [...groups.values()].flatMap((group) => groupsOf(tree, group.map(memberAt)));
}

/** Whether the offsets of a group's leaves are such as a save records. */
export function areSoundOffsets(types: readonly LeafType[]): boolean {
  const most = types.reduce((sum, { bytes }) => sum + bytes, ALIGNMENT);
  return types.every(
    (type) =>
      offsetOf(type) <= most && offsetOf(type) % arrayClassOf(type.dtype).BYTES_PER_ELEMENT === 0,
  );
}

/** New leaves for a group, over one buffer. A leaf that is a buffer has to be all of that. */
export function allocateOverlapping(
  tree: Tree,
  members: readonly Member[],
  shared: SharedMemory,
): Map<number, object> {
  const types = members.map(([row]) => tree.leafAt(row));
  const size = members.reduce((end, [, offset], i) => Math.max(end, offset + types[i].bytes), 0);
  checkFitsInMemory(size, 'Cannot restore leaves that share memory');
  const buffer = newBuffer(size, shared || types.some(({ kind }) => kind === 'SharedArrayBuffer'));
  const fits = ({ kind, bytes }: LeafType): boolean =>
    !kind.endsWith('ArrayBuffer') || bytes === size;
  return new Map(
    members.flatMap(([row, offset], i) =>
      fits(types[i]) ? [[row, allocatorOf(types[i]).over(buffer, offset)]] : [],
    ),
  );
}
