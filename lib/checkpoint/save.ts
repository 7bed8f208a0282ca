import { CallSite, events } from '../base/diagnostics.js';
import { CheckpointError } from '../base/error.js';
import { checkOptions, limits } from '../base/options.js';
import { canLend, engine } from '../engine/engine.js';
import type { Readers, SaveRequest, SaveStep } from '../engine/records.js';
import { type StepFacts, stepDocument } from '../format/orbax-step.js';
import type { PythonView } from '../format/python-view.js';
import { type Location, resolveLocation } from '../storage/location.js';
import { Loans } from '../tree/adapters.js';
import { flatten, unflatten } from '../tree/flatten.js';
import { asPrngKeys } from '../tree/leaves.js';
import { markOverlaps } from '../tree/overlaps.js';
import { checkNoProperties } from '../tree/properties.js';
import { castTrees } from '../tree/reshape.js';
import { type Tree, tooManyNodes } from '../tree/table.js';
import { CommitFuture } from './commit-future.js';
import {
  type LateShard,
  type Plan,
  planFor,
  type SourceData,
  supplyLater,
  trimPlans,
} from './plan.js';
import { asOneSave, type SaveRound } from './process-group.js';
import { catchUpWithSaves, RunningSave, type SaveFacts } from './running-save.js';
import {
  checkBase,
  checkShardings,
  replicaPolicy,
  type SaveOptions,
  saveRules,
} from './save-options.js';

/**
 * Saves a [tree](docs/api.md#trees) as a checkpoint directory. The snapshot is taken before the
 * call returns, so the tree may change at once, and the rest runs on the engine's threads. Await
 * the result to know that the checkpoint is durable.
 *
 * Bad arguments throw at once, before anything is written, and failures of the storage reject the
 * future. Saves to one path commit in the order of their calls. A second call does not block on the
 * first while the memory budget has room.
 *
 * @throws `INVALID_ARGUMENT` The tree holds something that cannot be saved, such as a function or a
 *   cycle, or the [path is refused](docs/api.md#local-paths).
 * @throws `ALREADY_EXISTS` The path holds a checkpoint and `overwrite` is not set, or it holds
 *   anything else.
 * @throws `NOT_FOUND` The `base` is not there.
 * @throws `MISMATCH` Replicas of a tensor differ, or the processes of a cluster disagree.
 * @throws `LIMIT` A [limit](docs/durability.md#limits) or the range of a cast is exceeded.
 * @throws `IO` The storage has failed, for example because it is full.
 * @throws `TIMEOUT` An object store or another process did not answer in time.
 * @throws `ABORTED` The `signal` has stopped the save before it was published.
 * @example
 * const state = { weights: new Float32Array(1000), step: 7 };
 * const commit = save('checkpoint', state);
 * state.weights.fill(1); // The snapshot has been taken.
 * (await commit).bytes; // => 4000
 */
export function save(location: Location, tree: unknown, options: SaveOptions = {}): CommitFuture {
  const [calledAt, site] = [performance.now(), new CallSite()];
  return asOneSave(options, () => {
    const path = resolveLocation(location);
    checkOptions('save()', options, saveRules);
    return new CommitFuture(
      startSave({ path, options, calledAt, site }, [{ name: '', state: tree }]),
    );
  });
}

export interface SaveCall {
  readonly path: string;
  /** The options, which have been checked. */
  readonly options: SaveOptions;
  readonly calledAt: number;
  readonly site?: CallSite;
  readonly step?: SaveStep & StepFacts;
  /** The text that the primary of a cluster tells the others once the save is committed. */
  readonly announcement?: string;
  /** The readers of a conversion's source. */
  readonly readers?: Readers;
}

/** An Item is one tree of a save, as the caller has it. */
export interface Item {
  /** The directory that it goes to. That is '' for the save's own, which comes last. */
  readonly name: string;
  readonly state: unknown;
  readonly python?: PythonView;
  /** The implementations of the PRNG keys that it had in the step before, by path. The save updates them. */
  readonly prngKeys?: Map<string, string>;
}

/** A FlatItem is one tree of a save as a table, with the bytes of its tensors in the order of their rows. */
interface FlatItem extends Pick<Item, 'name' | 'python'> {
  readonly tree: Tree;
  readonly contents: readonly SourceData[];
}

/** `otherNodes` are those of a step's plain files: a step is read as one tree, so they count to its limit. */
export function startSave(call: SaveCall, items: readonly Item[], otherNodes = 0): RunningSave {
  return startWrite(call, (loans) => {
    const flats = items.map(({ name, state }) => {
      const subject = items.length > 1 && name !== '' ? `the item ${name}` : 'the tree';
      const flat = flatten(state, `Cannot save ${subject}`, { sharing: true, loans });
      checkNoProperties(flat, `Cannot save ${subject}`);
      return flat;
    });
    let trees = flats.map(markOverlaps);
    if (trees.reduce((sum, { length }) => sum + length, otherNodes) > limits.nodes)
      throw tooManyNodes('The step');
    if (call.options.cast !== undefined)
      trees = castTrees(trees, call.options.cast, call.options.saturate);
    return items.map(({ name, python, prngKeys }, i) => {
      const tree = prngKeys ? withKnownKeys(trees[i], prngKeys) : trees[i];
      return { name, python, tree, contents: flats[i].contents };
    });
  });
}

/** Training makes new PRNG keys, so in a run they are known by their paths. */
function withKnownKeys(tree: Tree, known: Map<string, string>): Tree {
  const before = new Map(known);
  known.clear();
  return tree.mapLeaves((type, row) => {
    if (type.dtype !== 'uint32' || (before.size === 0 && !type.keyImplementation)) return type;
    const path = tree.keysOf(row).join('.');
    const keys = asPrngKeys(type, type.keyImplementation ?? before.get(path));
    if (keys.keyImplementation) known.set(path, keys.keyImplementation);
    return keys;
  });
}

/** The writer of checkpoints, under `save`, a manager's steps and `convert`. */
export function startWrite(
  call: SaveCall,
  flattenItems: (loans: Loans) => FlatItem[],
): RunningSave {
  const { path, options, calledAt, site } = call;
  const { warnAfterMs = 30_000, signal, onProgress } = options;
  events.saveStart.publish({ path });
  catchUpWithSaves(); // In a loop that never yields, nothing else gives their loans back.
  const round = options.cluster?.beginSave();
  const loans = new Loans(true);
  let running: RunningSave | undefined;
  let items: PlannedItem[] = [];
  try {
    const metadata = flattenMetadata(options.metadata ?? {});
    // The caller's getters and functions run first, and never once there are plans to keep valid.
    items = flattenItems(loans).map((item) => ({ ...item, plan: planOf(item, options) }));
    items = items.map((item) => ({ ...item, contents: loans.renewed(item.contents) }));
    const late: LateShard[] = [];
    const request = requestFor(call, items, metadata, late, round, loans);
    const facts = {
      path,
      ...totalsOf(items),
      calledAt,
      site,
      warnAfterMs,
      signal,
      onProgress,
      loans,
    };
    running = new RunningSave(facts, (addon) => addon.save.start(request));
    round?.follow(running.operation);
    supplyLater(running.operation, late); // The loans must still stand.
    if (request.snapshot !== 'borrow') running.blockUntilReleased();
    running.returnToCaller();
    return running;
  } catch (error) {
    if (running) running.withdraw(error);
    else round?.giveUp(error);
    loans.end();
    events.saveEnd.publish({ path, error });
    throw error;
  } finally {
    trimPlans(items.length);
  }
}

interface PlannedItem extends FlatItem {
  readonly plan: Plan;
}

function planOf({ tree, python }: FlatItem, options: SaveOptions): Plan {
  const { cluster, compression } = options;
  checkShardings(tree, cluster);
  return planFor(tree, {
    threads: engine().status().settings.threads,
    compress: compression !== 'none',
    replicas: replicaPolicy(options),
    ranks: cluster?.ranks ?? [0],
    rank: cluster?.rank ?? 0,
    python,
  });
}

/** The engine's request. Shards that a relay has to bring are appended to `late`. */
function requestFor(
  { path, step, options, readers, announcement = '' }: SaveCall,
  items: readonly PlannedItem[],
  metadata: Tree,
  late: LateShard[],
  round: SaveRound | undefined,
  { mustCopy }: Loans,
): SaveRequest {
  const { overwrite = false, compression, pinnedTransfer = false } = options;
  const { snapshot = 'copy', base } = options;
  const plainMetadata = unflatten(metadata);
  const isPlain = items.at(-1)?.name === '';
  checkBase(options, step?.incremental);
  return {
    ...{ path, overwrite, pinnedTransfer, readers },
    base: base === undefined ? '' : resolveLocation(base),
    items: items.map(({ name, tree, contents, plan }) => ({
      name,
      plan: plan.handle,
      sources: plan.sourcesOf(contents, tree.values, late),
      documents: [
        ...plan.documentsOf(tree, metadata),
        stepDocument(plainMetadata, name === '' ? step : undefined),
      ],
    })),
    snapshot: snapshot === 'borrow' && (mustCopy || !items.every(canBorrow)) ? 'copy' : snapshot,
    level: typeof compression === 'number' ? compression : 0,
    step: step && {
      ...step,
      documents: [...step.documents, ...(isPlain ? [] : [stepDocument(plainMetadata, step)])],
    },
    cluster: round?.requestFor(path, items, announcement),
  };
}

const canBorrow = ({ contents }: FlatItem): boolean =>
  contents.every((data) => !ArrayBuffer.isView(data) || canLend(data));

function totalsOf(
  items: readonly PlannedItem[],
): Pick<SaveFacts, 'bytes' | 'bytesByDevice' | 'trees' | 'valueCount'> {
  const bytesByDevice: Record<string, number> = {};
  for (const [device, bytes] of items.flatMap(({ plan }) => Object.entries(plan.bytesByDevice)))
    bytesByDevice[device] = (bytesByDevice[device] ?? 0) + bytes;
  return {
    bytes: items.reduce((sum, { plan }) => sum + plan.bytes, 0),
    bytesByDevice,
    valueCount: items.reduce((sum, { plan }) => sum + plan.valueTypes.length, 0),
    trees: new Map(items.map(({ name, plan }) => [name, plan.tree])),
  };
}

function flattenMetadata(metadata: object): Tree {
  const { tree } = flatten(metadata, 'Cannot save the metadata');
  const row = tree.types.findIndex(({ tag }) => tag === 'array' || tag === 'instance');
  if (row === -1) return tree;
  throw new CheckpointError(
    'INVALID_ARGUMENT',
    `The metadata holds a tensor or an instance of a class at ${tree.pathOf(row)}; put that in the tree`,
  );
}
