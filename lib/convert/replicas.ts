// Compares the replicas of a tree's tensors by a save that writes nothing.

import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { planFor, trimPlans } from '../checkpoint/plan.js';
import { replicaPolicy } from '../checkpoint/save-options.js';
import { engine } from '../engine/engine.js';
import { Operation } from '../engine/operation.js';
import type { Saved, SaveRequest } from '../engine/records.js';
import type { FlatTree } from '../tree/flatten.js';
import { type LeafType, leafType } from '../tree/table.js';

const EMPTY = leafType({ kind: 'Uint8Array', shape: [0], dtype: 'uint8' });

/** As in a save, only one replica is read of a device that the engine cannot reach. */
const hasReplicas = ({ sharding }: LeafType): boolean =>
  sharding !== undefined && sharding.replicaCount > 1 && !sharding.backend.relay;

/**
 * Starts the comparison, if there is any to make, of the arrays whose numbers are `wanted`. It takes its
 * place in the devices' order, and fails with `MISMATCH`. All replicas must be in this process.
 */
export function compareReplicas(
  { tree: all, contents }: FlatTree,
  wanted: readonly number[],
  context: string,
): Operation<Saved> | undefined {
  const compared = new Set(wanted.filter((array) => hasReplicas(all.leafAt(all.arrays[array]))));
  if (compared.size === 0) return undefined;
  // The other tensors stay as empty ones, so that an error has the right path.
  const tree = all.mapLeaves((type, row) => (compared.has(all.indices[row]) ? type : EMPTY));
  const empty = new Uint8Array(0);
  const sources = contents.map((data, array) => (compared.has(array) ? data : empty));
  const ranks = [...compared].map(
    (array) => all.leafAt(all.arrays[array]).sharding?.mesh.devices[0].rank,
  );
  const rank = ranks.find((one) => one !== undefined) ?? 0;
  try {
    const plan = planFor(tree, {
      threads: engine().status().settings.threads,
      compress: false,
      replicas: replicaPolicy({}),
      ranks: [rank],
      rank,
      onlyCompares: true,
    });
    const request: SaveRequest = {
      // The path only chooses the storage whose buffers it uses.
      path: join(tmpdir(), 'tensorkeep-replicas'),
      ...{ overwrite: false, snapshot: 'copy', level: 0, pinnedTransfer: false, base: '' },
      items: [
        {
          name: '',
          plan: plan.handle,
          sources: plan.sourcesOf(sources, tree.values, []),
          documents: [{ name: '', parts: [] }],
        },
      ],
    };
    return new Operation({ context }, (addon) => addon.save.start(request));
  } finally {
    trimPlans(1);
  }
}
