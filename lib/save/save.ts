import type { DType } from '../base/dtype.js';
import { CheckpointError } from '../base/error.js';
import { events } from '../base/events.js';
import { checkOptions } from '../base/options.js';
import { asOneSave, type SaveRound } from '../cluster/cluster.js';
import { factsOf } from '../cluster/facts.js';
import { DeviceTensor } from '../device/device-tensor.js';
import type { Binding, SaveStep } from '../engine/binding.js';
import { canLend, engine } from '../engine/engine.js';
import type { Readers } from '../engine/output-binding.js';
import { type StepFacts, stepDocument } from '../formats/orbax/layout.js';
import type { KeysByName } from '../formats/orbax/prng-keys.js';
import { type Location, resolveLocation } from '../storage/location.js';
import { type FlatTree, flatten } from '../tree/flatten.js';
import { Loans } from '../tree/loans.js';
import { formatPath, type Node, type Tree, walk } from '../tree/node.js';
import { keysAmong } from '../tree/prng-keys.js';
import { castTrees } from '../tree/reshape/cast.js';
import { unflatten } from '../tree/unflatten.js';
import { CommitFuture } from './commit-future.js';
import { type LateShard, supplyLater } from './late-sources.js';
import { likelyStructure, type Plan, planFor, trimPlans } from './plan.js';
import { checkShardings, replicaPolicy } from './replica-options.js';
import { catchUpWithSaves, RunningSave, type SaveFacts } from './running-save.js';
import { checkBase, type SaveOptions, saveRules } from './save-options.js';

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
  return asOneSave(options, () => {
    const path = resolveLocation(location);
    checkOptions('save()', options, saveRules);
    return new CommitFuture(startSave({ path, trees: new Map([['', tree]]), options, calledAt }));
  });
}

export interface SaveCall {
  readonly path: string;
  /** By the directory that each goes to. That is '' for the path itself, which comes last. */
  readonly trees: ReadonlyMap<string, unknown>;
  readonly step?: SaveStep & StepFacts;
  /** For each tree, the PRNG keys that it had in the step before. Brought up to date. */
  readonly prngKeys?: Map<string, KeysByName>;
  /** What the primary of a cluster tells the others once the save is committed. */
  readonly announcement?: string;
  /** The readers of a conversion's source. */
  readonly readers?: Readers;
  /** Checked already. */
  readonly options: SaveOptions;
  readonly calledAt: number;
}

interface Item {
  readonly name: string;
  readonly flat: FlatTree;
  readonly plan: Plan;
}

export function startSave(call: SaveCall): RunningSave {
  const { path, options, calledAt } = call;
  const { warnAfterMs = 30_000, signal, onProgress } = options;
  events.saveStart.publish({ path });
  catchUpWithSaves(); // In a loop that never yields, nothing else gives their loans back.
  const round = options.cluster?.beginSave();
  const loans = new Loans(true);
  let running: RunningSave | undefined;
  try {
    const metadata = flattenMetadata(options.metadata ?? {});
    const items = planItems(call, loans);
    const late: LateShard[] = [];
    const request = requestFor(call, items, metadata, late, round);
    const facts = { path, ...totalsOf(items), calledAt, warnAfterMs, signal, onProgress, loans };
    running = new RunningSave(facts, (addon) => addon.save(request));
    round?.follow(running.operation);
    supplyLater(running.operation, late); // While the loans still stand.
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
    trimPlans();
  }
}

/** What the engine is to do. Shards that a relay has to bring are appended to `late`. */
function requestFor(
  { path, step, options, readers, announcement = '' }: SaveCall,
  items: readonly Item[],
  metadata: Tree,
  late: LateShard[],
  round: SaveRound | undefined,
): Parameters<Binding['save']>[0] {
  const { overwrite = false, compression, checkReplicas = false, pinnedTransfer = false } = options;
  const { snapshot = 'copy' } = options;
  const plainMetadata = unflatten(metadata);
  const isPlain = items.at(-1)?.name === '';
  return {
    ...{ path, overwrite, checkReplicas, pinnedTransfer, readers },
    base: baseOf(options, step),
    items: items.map(({ name, flat, plan }) => ({
      name,
      plan: plan.handle,
      sources: plan.sourcesOf(flat, late),
      documents: [
        ...plan.documentsOf(flat, metadata),
        stepDocument(plainMetadata, name === '' ? step : undefined),
      ],
    })),
    snapshot: snapshot === 'borrow' && !items.every(canBorrow) ? 'copy' : snapshot,
    level: typeof compression === 'number' ? compression : 0,
    step: step && {
      ...step,
      documents: [...step.documents, ...(isPlain ? [] : [stepDocument(plainMetadata, step)])],
    },
    cluster: round && { ...round.request, facts: factsOf(path, items), announcement },
  };
}

function baseOf(options: SaveOptions, step: SaveStep | undefined): string {
  checkBase(options, step?.incremental);
  return options.base === undefined ? '' : resolveLocation(options.base);
}

function planItems({ trees, options, prngKeys }: SaveCall, loans: Loans): Item[] {
  const { cast, cluster, compression } = options;
  // The caller's getters and functions run here, and never once there are plans to keep valid.
  const flats = [...trees].map(([name, tree], i) =>
    flatten(
      tree,
      `Cannot save ${trees.size > 1 && name !== '' ? `the item ${name}` : 'the tree'}`,
      true,
      loans,
      likelyStructure(i, trees.size),
    ),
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
        threads: engine().status().settings.threads,
        compress: compression !== 'none',
        replicas: replicaPolicy(options),
        ranks: cluster?.ranks ?? [0],
        rank: cluster?.rank ?? 0,
        castFrom: castRoots && dtypesOf(flat.root),
        knownKeys: new Map<number | string, string>([
          ...(prngKeys?.get(name) ?? []),
          ...keysAmong(flat.objects),
        ]),
      },
    );
    prngKeys?.set(name, plan.prngKeys);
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

function totalsOf(
  items: readonly Item[],
): Pick<SaveFacts, 'bytes' | 'bytesByDevice' | 'roots' | 'valueCount'> {
  const bytesByDevice: Record<string, number> = {};
  for (const [device, bytes] of items.flatMap(({ plan }) => Object.entries(plan.bytesByDevice))) {
    bytesByDevice[device] = (bytesByDevice[device] ?? 0) + bytes;
  }
  const bytes = items.reduce((sum, { plan }) => sum + plan.bytes, 0);
  const valueCount = items.reduce((sum, { plan }) => sum + plan.valueCount, 0);
  return {
    bytes,
    bytesByDevice,
    valueCount,
    roots: new Map(items.map(({ name, plan }) => [name, plan.root])),
  };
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
