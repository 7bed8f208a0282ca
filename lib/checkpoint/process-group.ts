// What saves and runs know of a cluster. lib/cluster implements it.

import type { Rule } from '../base/options.js';
import type { Operation } from '../engine/operation.js';
import type { ClusterRequest } from '../engine/records.js';
import type { Ledger } from '../run/ledger.js';
import type { Role } from '../run/role.js';
import type { MeshDevice } from '../tree/sharded.js';
import type { Tree } from '../tree/table.js';

/** A SaveRound is one process's part in one save. */
export interface SaveRound {
  requestFor(path: string, items: readonly RoundItem[], announcement: string): ClusterRequest;
  /** Call one of these two. The second tells the others of a save that the engine never got. */
  follow(save: Operation<unknown>): void;
  giveUp(error: unknown): void;
}

/** A RoundItem is a tree that the processes must agree on. */
export interface RoundItem {
  readonly name: string;
  readonly tree: Tree;
  /** The same object for each save of one structure. */
  readonly plan: { readonly options: { readonly compress: boolean; readonly replicas: object } };
}

/** A ProcessGroup is the processes that save together. {@link joinCluster} gives one. */
export abstract class ProcessGroup {
  /** This process's rank. */
  abstract readonly rank: number;
  /** The ranks that take part, in order. */
  abstract readonly ranks: readonly number[];
  /** @internal */
  abstract has(device: MeshDevice): boolean;
  /** @internal Runs what leads to `beginSave`. If that throws first, the others' save fails too. */
  abstract asOneSave<T>(work: () => T): T;
  /** @internal */
  abstract beginSave(): SaveRound;
  /** @internal This process's part in writing a run. */
  abstract roleIn(ledger: Ledger): Role;
}

export const aCluster: Rule = [
  'a cluster, as from await joinCluster()',
  (value) => value instanceof ProcessGroup,
];

/** {@link ProcessGroup.asOneSave}, for options that have not been checked and may name no cluster. */
export function asOneSave<T>(options: { readonly cluster?: unknown }, work: () => T): T {
  return options?.cluster instanceof ProcessGroup ? options.cluster.asOneSave(work) : work();
}
