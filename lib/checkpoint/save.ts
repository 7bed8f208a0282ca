import type { Saved, SaveStep } from '../engine/binding.js';
import { blockUntil, canLend } from '../engine/engine.js';
import type { Start, Watch } from '../engine/operation.js';
import { type StepFacts, stepDocument } from '../format/orbax.js';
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
import { Loans } from '../tree/loans.js';
import { type Tree, walk } from '../tree/node.js';
import { formatPath } from '../tree/path.js';
import { unflatten } from '../tree/unflatten.js';
import { CommitFuture } from './commit-future.js';
import { events } from './events.js';
import { type Location, resolveLocation } from './location.js';
import { type Plan, planFor, trimPlans } from './plan.js';
import { type ReplicaOptions, replicaPolicy, replicaRules } from './replica-options.js';
import { catchUpWithSaves, RunningSave, type SaveFacts } from './running-save.js';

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
  /** The first save that takes longer warns, and says why. By default 30,000; `false` for never. */
  readonly warnAfterMs?: number | false;
}

export const saveRules: Record<keyof SaveOptions, Rule> = {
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
  warnAfterMs: [
    'a number of milliseconds, or false',
    (value) => value === false || (typeof value === 'number' && value >= 0),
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
  checkOptions('save()', options, saveRules);
  return new CommitFuture(startSave({ path, trees: new Map([['', tree]]), options, calledAt }));
}

export interface SaveCall {
  readonly path: string;
  /** One tree named '', or the items of a step. */
  readonly trees: ReadonlyMap<string, unknown>;
  readonly step?: SaveStep & StepFacts;
  /** Checked already. */
  readonly options: SaveOptions;
  readonly calledAt: number;
}

export function startSave({ path, trees, step, options, calledAt }: SaveCall): RunningSave {
  const {
    overwrite = false,
    snapshot = 'copy',
    compression = 'auto',
    warnAfterMs = 30_000,
    signal,
    onProgress,
  } = options;
  const { checkReplicas = false, pinnedTransfer = false } = options;
  events.saveStart.publish({ path });
  catchUpWithSaves(); // In a loop that never yields, nothing else gives their loans back.
  const loans = new Loans(false);
  try {
    const metadata = flattenMetadata(options.metadata ?? {});
    const plainMetadata = unflatten(metadata);
    // The caller's getters and classes run here, and never once there are plans to keep valid.
    const flats = [...trees].map(([name, tree]) => ({
      name,
      flat: flatten(
        tree,
        `Cannot save ${trees.size > 1 ? `the item ${name}` : 'the tree'}`,
        true,
        loans,
      ),
    }));
    const planOptions = { compress: compression !== 'none', replicas: replicaPolicy(options) };
    const planned = flats.map((item) => ({ ...item, plan: planFor(item.flat, planOptions) }));
    const items = planned.map(({ name, flat, plan }) => ({
      name,
      plan: plan.handle,
      sources: plan.sourcesOf(flat),
      documents: [...plan.documentsOf(flat, metadata), stepDocument(plainMetadata)],
    }));

    const borrow =
      snapshot === 'borrow' &&
      flats.every(({ flat }) =>
        flat.contents.every((contents) => contents instanceof DeviceTensor || canLend(contents)),
      );
    // Devices may be busy with dispatched calls, which need looking after while this one waits.
    const waitHere = !borrow && planned.some(({ plan }) => plan.usesDevices);
    const request = {
      ...{ path, overwrite, checkReplicas, pinnedTransfer, items },
      borrow: borrow || waitHere,
      level: typeof compression === 'number' ? compression : 0,
      step: step && {
        ...step,
        documents: [...step.documents, stepDocument(plainMetadata, step)],
      },
    };
    const start: Start<Saved> = (addon) => {
      const operation = addon.save(request);
      if (waitHere) blockUntil(operation, 'released');
      if (!borrow) loans.endBrief();
      return operation;
    };
    return new RunningSave(
      {
        path,
        ...totalsOf(planned),
        calledAt,
        warnAfterMs,
        signal,
        onProgress,
        onReleased: () => loans.endBrief(),
        onEnd: () => loans.end(),
      },
      start,
    );
  } catch (error) {
    loans.end();
    events.saveEnd.publish({ path, error });
    throw error;
  } finally {
    trimPlans();
  }
}

function totalsOf(
  items: readonly { name: string; plan: Plan }[],
): Pick<SaveFacts, 'bytes' | 'bytesByDevice' | 'roots'> {
  const bytesByDevice: Record<string, number> = {};
  for (const [device, bytes] of items.flatMap(({ plan }) => Object.entries(plan.bytesByDevice))) {
    bytesByDevice[device] = (bytesByDevice[device] ?? 0) + bytes;
  }
  const bytes = items.reduce((sum, { plan }) => sum + plan.bytes, 0);
  return { bytes, bytesByDevice, roots: new Map(items.map(({ name, plan }) => [name, plan.root])) };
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
