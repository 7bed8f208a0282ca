import { partsOf } from '../base/dtype.js';
import { elementCount } from '../base/shape.js';
import { formatTable } from '../base/table.js';
import type { Distance } from './distance.js';
import type { Leaf } from './pair-leaves.js';
import { formatNumber, oneLine, paint } from './terminal.js';

export interface ComparedLeaf {
  readonly leaf: Leaf;
  /** If its numbers were compared. */
  readonly distance: Distance | undefined;
  readonly difference: { readonly change: 'removed' | 'added' | 'changed' } | undefined;
}

/** The leaves below one path. The last three are of the tensors whose numbers were compared. */
export interface Group {
  readonly path: string;
  leaves: number;
  changed: number;
  removed: number;
  added: number;
  largest?: number;
  differing?: number;
  of?: number;
}

/** The groups that differ, by the first `depth` parts of their dotted names. */
export function sumUp(compared: readonly ComparedLeaf[], depth: number): Group[] {
  const groups = new Map<string, Group>();
  for (const { leaf, distance, difference } of compared) {
    const path = leaf.flatName.split('.', depth).join('.') || leaf.path;
    const group = groups.get(path) ?? { path, leaves: 0, changed: 0, removed: 0, added: 0 };
    groups.set(path, group);
    group.leaves++;
    if (difference) group[difference.change]++;
    if (!distance) continue;
    const [{ shape, dtype }] = distance.nodes;
    group.largest = Math.max(group.largest ?? 0, distance.largest);
    group.differing = (group.differing ?? 0) + distance.count;
    group.of = (group.of ?? 0) + elementCount(shape) * partsOf(dtype);
  }
  return [...groups.values()].filter(
    ({ changed, removed, added }) => changed + removed + added > 0,
  );
}

export function formatGroups(groups: readonly Group[]): string {
  const count = (value = 0): string => value.toLocaleString('en-US');
  const rows = groups.map((group) => {
    const { path, leaves, largest, differing, of } = group;
    const changes = (['changed', 'removed', 'added'] as const)
      .filter((change) => group[change] > 0)
      .map((change) => `${count(group[change])} ${change}`);
    const row = [
      paint('yellow', `~ ${oneLine(path)}`),
      `${changes.join(', ')} of ${count(leaves)}`,
    ];
    if (largest === undefined) return row;
    return [
      ...row,
      `largest difference ${formatNumber(largest)}`,
      `in ${count(differing)} of ${count(of)}`,
    ];
  });
  return formatTable(rows, 4);
}
