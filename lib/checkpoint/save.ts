import type { Saved } from '../engine/binding.js';
import { blockUntilReleased, canLend } from '../engine/engine.js';
import type { Start, Watch } from '../engine/operation.js';
import { stepDocument } from '../format/orbax.js';
import { DeviceTensor } from '../sharding/device-tensor.js';
import { CheckpointError } from '../support/error.js';
import {
  aBoolean,
  aFunction,
  aSignal,
  checkOptions,
  isIntegerIn,
  oneOf,
  type Rule,
} from '../support/options.js';
import { flatten } from '../tree/flatten.js';
import { builtInKindOf } from '../tree/kinds.js';
import { type Tree, walk } from '../tree/node.js';
import { formatPath } from '../tree/path.js';
import { unflatten } from '../tree/unflatten.js';
import { CommitFuture } from './commit-future.js';
import { type Location, resolveLocation } from './location.js';
import { withPlan } from './plan.js';
import { type ReplicaOptions, replicaPolicy, replicaRules } from './replica-options.js';
import { RunningSave } from './running-save.js';

export interface SaveOptions extends Watch, ReplicaOptions {
  /** Replace a checkpoint that is already there, atomically. Nothing else is ever replaced. */
  readonly overwrite?: boolean;
  /**
   * `'copy'` (the default) takes a snapshot before `save` returns. `'borrow'` returns at once, and
   * the caller leaves the tensors alone until `await commit.released`.
   */
  readonly snapshot?: 'copy' | 'borrow';
  /** `'auto'` (the default) compresses what is worth it. A zstd level from 1 to 22 tries harder. */
  readonly compression?: 'auto' | 'none' | number;
  /** Notes that `inspect` returns and Orbax shows. Like a tree, but with no tensors or classes. */
  readonly metadata?: Readonly<Record<string, unknown>>;
}

const rules: Record<keyof SaveOptions, Rule> = {
  overwrite: aBoolean,
  snapshot: oneOf('copy', 'borrow'),
  compression: [
    "'auto', 'none' or a zstd level from 1 to 22",
    (value) => value === 'auto' || value === 'none' || isIntegerIn(value, 1, 22),
  ],
  metadata: [
    'a plain object',
    (value) =>
      value !== null && /^(Bare)?Object$/.test(builtInKindOf(Object.getPrototypeOf(value)) ?? ''),
  ],
  signal: aSignal,
  onProgress: aFunction,
  ...replicaRules,
};

/**
 * Saves a tree as a checkpoint directory. The snapshot is taken before this returns, so the tree
 * may change at once; the rest runs on the engine's threads. Await the result to know that the
 * checkpoint is durable. Bad arguments throw, and failures of the file system reject.
 *
 * @example
 * const commit = save('runs/a', state);
 * trainMore(state);
 * await commit;
 */
export function save(location: Location, tree: unknown, options: SaveOptions = {}): CommitFuture {
  const calledAt = performance.now();
  const path = resolveLocation(location);
  checkOptions('save()', options, rules);
  const {
    overwrite = false,
    snapshot = 'copy',
    compression = 'auto',
    signal,
    onProgress,
  } = options;
  const metadata = flattenMetadata(options.metadata ?? {});
  const flat = flatten(tree, 'Cannot save the tree');
  const borrow =
    snapshot === 'borrow' &&
    flat.contents.every((contents) => contents instanceof DeviceTensor || canLend(contents));

  return withPlan(
    flat,
    { compress: compression !== 'none', replicas: replicaPolicy(options) },
    (plan) => {
      // Devices may be busy with dispatched calls, which need looking after while this one waits.
      const waitHere = !borrow && plan.usesDevices;
      const request = {
        path,
        overwrite,
        borrow: borrow || waitHere,
        level: typeof compression === 'number' ? compression : 0,
        plan: plan.handle,
        sources: plan.sourcesOf(flat),
        checkReplicas: options.checkReplicas ?? false,
        pinnedTransfer: options.pinnedTransfer ?? false,
        documents: [...plan.documentsOf(flat, metadata), stepDocument(unflatten(metadata))],
      };
      const start: Start<Saved> = (addon) => {
        const operation = addon.save(request);
        if (waitHere) blockUntilReleased(operation);
        return operation;
      };
      const { bytes, bytesByDevice } = plan;
      return new CommitFuture(
        new RunningSave({ path, bytes, bytesByDevice, calledAt, signal, onProgress }, start),
      );
    },
  );
}

function flattenMetadata(metadata: object): Tree {
  const flat = flatten(metadata, 'Cannot save the metadata');
  walk(flat.root, (node, path) => {
    if (node.type !== 'array' && node.type !== 'instance') return;
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      `The metadata holds a tensor or an instance of a class at ${formatPath(path)}; put that in the tree`,
    );
  });
  return flat;
}
