import { CheckpointError, invalidArgument } from '../../base/error.js';
import { aBoolean, aFunction, anInteger, checkArgument, checkOptions } from '../../base/options.js';
import { allocateOnDevices, DeviceTensor } from '../../device/device-tensor.js';
import type { Move } from '../../device/transfer.js';
import { transfer } from '../../device/transfer.js';
import { flatten } from '../flatten.js';
import { formatPath, walk } from '../node.js';

export interface WalkOptions {
  /** How many paths are brought in ahead of the one being visited. By default 1. */
  readonly prefetch?: number;
  /** Whether changes go back to where the tensors are parked. By default they do. */
  readonly writeBack?: boolean;
}

type LeafOf<T, Depth extends unknown[] = []> = T extends DeviceTensor
  ? T
  : Depth['length'] extends 8
    ? DeviceTensor
    : T extends Iterable<infer Item> & object
      ? LeafOf<Item, [...Depth, 0]>
      : T extends object
        ? LeafOf<T[keyof T], [...Depth, 0]>
        : never;

/** For each tree, the type of its tensors, if that is known. */
type Leaves<Trees> = {
  -readonly [I in keyof Trees]: [LeafOf<Trees[I]>] extends [never]
    ? DeviceTensor
    : LeafOf<Trees[I]>;
};

/** The tensors of each tree, by path. */
function zip(trees: readonly unknown[]): [path: string, leaves: DeviceTensor[]][] {
  const byPath = new Map<string, DeviceTensor[]>();
  const parked = new Set<DeviceTensor>();
  for (const tree of trees) {
    const { root, objects } = flatten(tree, 'Cannot walk the tree');
    walk(root, (node, keys) => {
      if (node.type !== 'array') return;
      const [path, leaf] = [formatPath(keys), objects[node.index]];
      if (!(leaf instanceof DeviceTensor))
        throw invalidArgument(`The leaf ${path}`, 'on devices', leaf);
      leaf.check();
      // Its second copy would be fetched before the first is written back.
      if (parked.has(leaf))
        throw new CheckpointError(
          'INVALID_ARGUMENT',
          `The offloaded tensor at ${path} is in the trees twice`,
        );
      if (leaf.memoryKind !== 'device') parked.add(leaf);
      byPath.set(path, [...(byPath.get(path) ?? []), leaf]);
    });
  }
  const lonely = [...byPath].find(([, leaves]) => leaves.length < trees.length);
  if (lonely)
    throw new CheckpointError(
      'MISMATCH',
      `Cannot walk the trees: not all have a tensor at ${lonely[0]}`,
    );
  return [...byPath];
}

/** The tensors of one path, with copies in device memory of those that are parked elsewhere. */
class Fetched {
  readonly leaves: DeviceTensor[] = [];
  readonly arrived: Promise<void>;
  readonly #moves: (Move & { readonly to: DeviceTensor })[] = [];

  constructor(parked: readonly DeviceTensor[]) {
    this.arrived = this.#fetch(parked);
    this.arrived.catch(() => {}); // Awaited when its turn comes, unless the walk has failed by then.
  }

  writeBack(): Promise<void> {
    return transfer(this.#moves.map(({ spec, from, to }) => ({ spec, from: to, to: from })));
  }

  dispose(): void {
    for (const { to } of this.#moves) to.dispose();
  }

  async #fetch(parked: readonly DeviceTensor[]): Promise<void> {
    for (const from of parked) {
      const to =
        from.memoryKind === 'device'
          ? from
          : allocateOnDevices(from, from.sharding.withMemoryKind('device'));
      this.leaves.push(to);
      if (to !== from) this.#moves.push({ spec: from, from, to });
    }
    await transfer(this.#moves);
  }
}

/**
 * Walks trees of one structure together, path by path, so that only a few of their offloaded
 * tensors are in device memory at a time. `visit` gets each tree's tensor in device memory, until
 * it has ended. The next path is brought in, and the one before is written back, in the devices'
 * order: so that overlaps with what `visit` does on this thread, though not with its `runOn`.
 *
 * @example
 * await walkOffloaded([params, m, v], ([p, m, v]) => adamUpdate(p, m, v));
 */
export async function walkOffloaded<const Trees extends readonly unknown[]>(
  trees: Trees,
  visit: (leaves: Leaves<Trees>, path: string) => unknown,
  options: WalkOptions = {},
): Promise<void> {
  checkArgument('The trees of walkOffloaded()', trees, ['an array of trees', Array.isArray]);
  checkArgument('The visitor of walkOffloaded()', visit, aFunction);
  checkOptions('walkOffloaded()', options, { prefetch: anInteger(0), writeBack: aBoolean });
  const { prefetch = 1, writeBack = true } = options;
  const entries = zip(trees);
  const ahead: Fetched[] = [];
  let written: Promise<void> = Promise.resolve();
  try {
    for (const [i, [path]] of entries.entries()) {
      for (const [, parked] of entries.slice(i + ahead.length, i + prefetch + 1))
        ahead.push(new Fetched(parked));
      await ahead[0].arrived;
      await visit([...ahead[0].leaves] as Leaves<Trees>, path);
      await written;
      if (writeBack) written = ahead[0].writeBack();
      written.catch(() => {}); // Awaited in the next round, or below.
      ahead.shift()?.dispose();
    }
  } finally {
    for (const fetched of ahead) fetched.dispose();
    await Promise.allSettled([written, ...ahead.map(({ arrived }) => arrived)]);
  }
  await written;
}
