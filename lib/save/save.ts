import type { DType } from '../base/dtype.js';
import { CheckpointError } from '../base/error.js';
import { events } from '../base/events.js';
import { limits } from '../base/limits.js';
import { checkOptions } from '../base/options.js';
import { factsOf } from '../cluster/facts.js';
import { DeviceTensor } from '../device/device-tensor.js';
import type { GpuMemory } from '../device/gpu-queue.js';
import type { Saved, SaveStep } from '../engine/binding.js';
import {
  ACTIVE_JOBS,
  blockUntil,
  canLend,
  engine,
  listeners,
  needsEventLoop,
  refuseToBlockOn,
} from '../engine/engine.js';
import type { Start } from '../engine/operation.js';
import { type StepFacts, stepDocument } from '../formats/orbax/layout.js';
import { type Location, resolveLocation } from '../storage/location.js';
import { type FlatTree, flatten } from '../tree/flatten.js';
import { Loans } from '../tree/loans.js';
import { type Node, type Tree, walk } from '../tree/node.js';
import { formatPath } from '../tree/path.js';
import { castTrees } from '../tree/reshape/cast.js';
import { unflatten } from '../tree/unflatten.js';
import { CommitFuture } from './commit-future.js';
import { GpuSources } from './late-sources.js';
import { type Plan, planFor, trimPlans } from './plan.js';
import { checkShardings, replicaPolicy } from './replica-options.js';
import { catchUpWithSaves, RunningSave, type SaveFacts } from './running-save.js';
import { type SaveOptions, saveRules } from './save-options.js';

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

interface Item {
  readonly name: string;
  readonly flat: FlatTree;
  readonly plan: Plan;
}

/** What a save has borrowed. It holds nothing else, since the caller may keep the future for long. */
class Borrowed {
  readonly loans = new Loans(true);
  gpu: GpuSources | undefined;

  readonly onReleased = (): void => this.loans.endBrief();
  readonly onEnd = (): void => {
    this.loans.end();
    this.gpu?.end();
  };
}

export function startSave({ path, trees, step, options, calledAt }: SaveCall): RunningSave {
  const { overwrite = false, compression = 'auto', warnAfterMs = 30_000 } = options;
  const { checkReplicas = false, pinnedTransfer = false, signal, onProgress } = options;
  events.saveStart.publish({ path });
  catchUpWithSaves(); // In a loop that never yields, nothing else gives their loans back.
  const turn = options.cluster?.enlist();
  const borrowed = new Borrowed();
  const { onReleased, onEnd } = borrowed;
  try {
    const metadata = flattenMetadata(options.metadata ?? {});
    const plainMetadata = unflatten(metadata);
    const planned = planItems(trees, options, borrowed.loans);
    const late: GpuMemory[] = [];
    const items = planned.map(({ name, flat, plan }) => ({
      name,
      plan: plan.handle,
      sources: plan.sourcesOf(flat, late),
      documents: [...plan.documentsOf(flat, metadata), stepDocument(plainMetadata)],
    }));
    const borrow = options.snapshot === 'borrow' && planned.every(canBorrow);
    // Devices may be busy with dispatched calls, which need looking after while this one waits.
    const waitHere = !borrow && planned.some(({ plan }) => plan.usesDevices);
    if (!borrow) checkCanBlock(planned, step !== undefined);
    const request = {
      ...{ path, overwrite, checkReplicas, pinnedTransfer, items },
      borrow: borrow || waitHere,
      level: typeof compression === 'number' ? compression : 0,
      step: step && { ...step, documents: [...step.documents, stepDocument(plainMetadata, step)] },
      cluster: turn && { ...turn.request, facts: factsOf(path, planned) },
    };
    let hasStarted = false; // Not if the signal is aborted already.
    const start: Start<Saved> = (addon) => {
      if (late.length > 0) borrowed.gpu = new GpuSources(late);
      const operation = addon.save(request);
      hasStarted = true;
      if (waitHere) blockUntil(operation, 'released');
      if (!borrow) onReleased();
      return operation;
    };
    const facts = { path, ...totalsOf(planned), calledAt, warnAfterMs };
    const running = new RunningSave({ ...facts, signal, onProgress, onReleased, onEnd }, start);
    borrowed.gpu?.feed(running.operation);
    if (hasStarted) turn?.follow(running.outcome);
    else turn?.giveUp(new CheckpointError('ABORTED', 'it was aborted'));
    return running;
  } catch (error) {
    onEnd();
    turn?.giveUp(error);
    events.saveEnd.publish({ path, error });
    throw error;
  } finally {
    trimPlans();
  }
}

function planItems(trees: SaveCall['trees'], options: SaveOptions, loans: Loans): Item[] {
  const { cast, cluster, compression } = options;
  // The caller's getters and functions run here, and never once there are plans to keep valid.
  const flats = [...trees].map(([name, tree]) =>
    flatten(tree, `Cannot save ${trees.size > 1 ? `the item ${name}` : 'the tree'}`, true, loans),
  );
  const castRoots =
    cast === undefined
      ? undefined
      : castTrees(
          flats.map(({ root }) => root),
          cast,
        );
  return [...trees.keys()].map((name, i) => {
    const flat = flats[i];
    checkShardings(flat, options);
    const plan = planFor(
      { root: castRoots?.[i] ?? flat.root, values: flat.values },
      {
        compress: compression !== 'none',
        replicas: replicaPolicy(options),
        ranks: cluster?.ranks ?? [0],
        rank: cluster?.rank ?? 0,
        castFrom: castRoots && dtypesOf(flat.root),
      },
    );
    return { name, flat, plan };
  });
}

function dtypesOf(root: Node): DType[] {
  const dtypes: DType[] = [];
  walk(root, (node) => {
    if (node.type === 'array') dtypes[node.index] = node.dtype;
  });
  return dtypes;
}

function canBorrow({ flat }: Item): boolean {
  return flat.contents.every((contents) => contents instanceof DeviceTensor || canLend(contents));
}

/** A snapshot that does not fit is encoded at once, and that may have to wait for earlier saves. */
function checkCanBlock(items: readonly Item[], isStep: boolean): void {
  if (!needsEventLoop() || !(isStep || listeners.size >= ACTIVE_JOBS)) return;
  const { used, stagingRoom } = engine().memoryStats();
  const slack = used > 0 ? limits.chunkBytes : 0; // The room may be in pieces.
  if (items.reduce((sum, { plan }) => sum + plan.stagedBytes, slack) > stagingRoom)
    refuseToBlockOn();
}

function totalsOf(items: readonly Item[]): Pick<SaveFacts, 'bytes' | 'bytesByDevice' | 'roots'> {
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
