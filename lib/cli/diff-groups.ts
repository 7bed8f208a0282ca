import { formatTable } from '../base/table.js';
import type { Distance, Figures } from './distance.js';
import type { Leaf } from './pair-leaves.js';
import { formatNumber, oneLine, paint } from './terminal.js';

export interface ComparedLeaf {
  readonly leaf: Leaf;
  /** If its numbers were compared. */
  readonly distance: Distance | undefined;
  readonly difference: { readonly change: 'removed' | 'added' | 'changed' } | undefined;
}

/** The leaves below one path. Its figures are of the tensors whose numbers were compared. */
export interface Group extends Partial<Figures> {
  readonly path: string;
  leaves: number;
  changed: number;
  removed: number;
  added: number;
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
    const figures = distance?.figures;
    if (!figures) continue;
    group.largest = Math.max(group.largest ?? 0, figures.largest);
    group.differing = (group.differing ?? 0) + figures.differing;
    group.of = (group.of ?? 0) + figures.of;
  }
  return [...groups.values()].filter(
    ({ changed, removed, added }) => changed + removed + added > 0,
  );
}

const count = (value = 0): string => value.toLocaleString('en-US');

export function figureCells({ largest, differing, of }: Partial<Figures>): string[] {
  if (largest === undefined) return [];
  return [`largest difference ${formatNumber(largest)}`, `in ${count(differing)} of ${count(of)}`];
}

export function formatGroups(groups: readonly Group[]): string {
  const rows = groups.map((group) => {
    const changes = (['changed', 'removed', 'added'] as const)
      .filter((change) => group[change] > 0)
      .map((change) => `${count(group[change])} ${change}`);
    return [
      paint('yellow', `~ ${oneLine(group.path)}`),
      `${changes.join(', ')} of ${count(group.leaves)}`,
      ...figureCells(group),
    ];
  });
  return formatTable(rows, 4);
}
