import type { Device } from '../device/device.js';
import { knownDevices } from '../device/device.js';
import type { Watch } from '../engine/operation.js';
import type { DeviceTensor } from '../sharding/device-tensor.js';
import { reserveForRestore } from '../sharding/device-tensor.js';
import type { Sharding } from '../sharding/sharding.js';
import { CheckpointError, callerError, listProblems, type Problem } from '../support/error.js';
import { aBoolean, aFunction, anything, aSignal, checkOptions } from '../support/options.js';
import type { DType, TypedArray } from '../tensor/dtype.js';
import type { Shape } from '../tensor/shape.js';
import type { Tensor } from '../tensor/tensor.js';
import { codecNamed } from '../tree/classes.js';
import { flatten } from '../tree/flatten.js';
import { type Match, matchTemplate } from '../tree/match.js';
import { type Node, someNode, type Tree, walk } from '../tree/node.js';
import { formatPath } from '../tree/path.js';
import { unflatten } from '../tree/unflatten.js';
import { Destinations } from './destinations.js';
import { events } from './events.js';
import type { Location } from './location.js';
import { CheckpointReader } from './reader.js';

export interface RestoreOptions extends Watch {
  /**
   * A tree of the saved structure whose tensors are filled in place. Its containers and primitives
   * are not changed: the saved ones are in the result.
   */
  readonly into?: unknown;
  /**
   * A tree of the saved structure that says what kind of leaf to make. `{ shape, dtype }` makes a
   * Tensor, and with a `sharding`, a DeviceTensor.
   */
  readonly like?: unknown;
  /** Go on past damage, with a warning. Each damaged leaf comes back as a CheckpointError. */
  readonly rescue?: boolean;
}

/** What a `like` template of type `T` restores as. */
export type Restored<T> = T extends
  | Tensor
  | DeviceTensor
  | TypedArray
  | DataView
  | ArrayBufferLike
  | Date
  | { dispose(): void } // A framework's tensor.
  | ((...args: never) => unknown)
  ? T
  : T extends { readonly shape: Shape; readonly dtype: infer D extends string }
    ? T extends { readonly sharding: Sharding | Device }
      ? DeviceTensor<D extends DType ? D : DType>
      : Tensor<D extends DType ? D : DType>
    : T extends Map<infer K, infer V>
      ? Map<K, Restored<V>>
      : T extends Set<infer V>
        ? Set<Restored<V>>
        : { -readonly [K in keyof T]: Restored<T[K]> };

export const restoreRules = {
  into: anything,
  like: anything,
  rescue: aBoolean,
  signal: aSignal,
  onProgress: aFunction,
};

/**
 * Reads a checkpoint, checking every checksum. A template is compared with the whole saved
 * structure before any of it is touched.
 *
 * @example
 * const state = await restore('runs/a');
 * state = await restore('runs/a', { into: state });
 */
export function restore<T>(
  location: Location,
  options: RestoreOptions & { readonly into: T },
): Promise<T>;
export function restore<T>(
  location: Location,
  options: RestoreOptions & { readonly like: T },
): Promise<Restored<T>>;
export function restore<T = unknown>(location: Location, options?: RestoreOptions): Promise<T>;
export async function restore(location: Location, options: RestoreOptions = {}): Promise<unknown> {
  checkOptions('restore()', options, restoreRules);
  const { into, like, signal } = options;
  if (into !== undefined && like !== undefined) {
    throw new CheckpointError('INVALID_ARGUMENT', 'restore() takes either into or like, not both');
  }
  const calledAt = performance.now();
  // A restore takes its place in a device's order only once the checkpoint is open.
  const release = reserveForRestore(
    into !== undefined && knownDevices.size > 0
      ? flatten(into, 'Cannot use the template', true).objects
      : [],
  );
  const use = (reader: CheckpointReader): Promise<unknown> => {
    release();
    return restoreFrom(reader, options).then((tree) => {
      events.restoreEnd.publish({
        path: reader.path,
        bytes: reader.bytes,
        totalMs: performance.now() - calledAt,
      });
      return tree;
    });
  };
  return CheckpointReader.use(location, 'restore', signal, use).finally(release);
}

async function restoreFrom(
  reader: CheckpointReader,
  { into, like, rescue = false, signal, onProgress }: RestoreOptions,
): Promise<unknown> {
  if (!rescue) reader.checkWhole();
  const { root, targets } = match(reader, into, like);
  checkClasses(root, reader.context);
  const destinations = new Destinations(root, targets, reader.context);
  try {
    await reader.read({
      targets: destinations.arrays,
      freshTargets: into === undefined,
      pastDamage: rescue,
      signal,
      onProgress,
    });

    if (!rescue) reader.checkWhole();
    const damage = reader.damage();
    if (damage.all.length > 0) {
      const message = `${reader.path} is damaged, and was rescued in part.${listProblems(damage.all)}`;
      process.emitWarning(new CheckpointError('CORRUPT', message, { problems: damage.all }));
    }
    await destinations.finish(damage.leaves, into !== undefined);
    const tree = build({ root, values: reader.tree.values }, destinations, damage.leaves);
    destinations.countReferences();
    return tree;
  } catch (error) {
    destinations.discard();
    throw error;
  }
}

function match(
  { tree, context }: CheckpointReader,
  into: unknown,
  like: unknown,
): Omit<Match, 'problems'> {
  if (into === undefined && like === undefined) return { root: tree.root, targets: new Map() };
  const { problems, ...matched } =
    into === undefined
      ? matchTemplate(tree.root, like, 'like')
      : matchTemplate(tree.root, into, 'into');
  if (problems.length === 0) return matched;
  throw new CheckpointError(
    'MISMATCH',
    `${context}: the template does not fit, and was not touched.${listProblems(problems)}`,
    { problems },
  );
}

function checkClasses(root: Node, context: string): void {
  walk(root, (node, path) => {
    if (node.type !== 'instance' || codecNamed(node.name) !== undefined) return;
    throw new CheckpointError(
      'UNSUPPORTED',
      `${context}: ${formatPath(path)} is an instance of ${JSON.stringify(node.name)}; call registerClass() for it first`,
    );
  });
}

function build(
  tree: Tree,
  destinations: Destinations,
  damaged: ReadonlyMap<number, Problem>,
): unknown {
  const known = new Map<Node, boolean>();
  const isDamaged = (part: Node): boolean => {
    const test = (node: Node): boolean =>
      node.type === 'ref'
        ? isDamaged(node.target)
        : node.type === 'array' && damaged.has(node.source ?? node.index);
    if (!known.has(part)) known.set(part, someNode(part, test));
    return known.get(part) as boolean;
  };
  return unflatten(tree, {
    array(node) {
      const problem = damaged.get(node.source ?? node.index);
      if (problem === undefined) return destinations.leafOf(node);
      return new CheckpointError('CORRUPT', `${problem.path} is damaged: ${problem.message}`, {
        problems: [problem],
      });
    },
    instance({ name, child, template }, state) {
      // A class cannot be expected to cope with an error in place of a tensor.
      if (damaged.size > 0 && isDamaged(child)) return state;
      try {
        return codecNamed(name)?.restore(state, template);
      } catch (error) {
        throw callerError(`Cannot restore an instance of ${JSON.stringify(name)}`, error);
      }
    },
  });
}
