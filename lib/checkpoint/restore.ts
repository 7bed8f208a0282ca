import { events, traced, warnOfProblems } from '../base/diagnostics.js';
import type { DType, TypedArray } from '../base/dtype.js';
import { CheckpointError, callerError, type Problem, withNote } from '../base/error.js';
import { checkOptions } from '../base/options.js';
import type { Shape } from '../base/shape.js';
import type { Held } from '../engine/records.js';
import type { Source } from '../storage/location.js';
import { codecNamed } from '../tree/classes.js';
import { flatten, unflatten } from '../tree/flatten.js';
import { keyImplementations } from '../tree/leaves.js';
import {
  deviceSupport,
  type PlaceOnDevices,
  reserveForRestore,
  type TensorOnDevices,
} from '../tree/sharded.js';
import type { ClassType, Tree } from '../tree/table.js';
import type { Tensor } from '../tree/tensor.js';
import { Checkpoint, type DamageReport } from './checkpoint.js';
import { Destinations } from './destinations.js';
import { compositesOf, findLackedParts, fitTree, reportOneSided } from './fit.js';
import { checkMappingOptions, type Mapping, mapLeaves, wantsMapping } from './mapping.js';
import { readWithRelayed } from './relayed.js';
import { checkTemplateOptions, type RestoreOptions, restoreRules } from './restore-options.js';
import type { Fit } from './template.js';

/**
 * The tree that a `like` template of type `T` restores as. It is `T` with a `Tensor` or a
 * `DeviceTensor` in place of each `{ shape, dtype }`.
 */
export type Restored<T> = T extends
  | Tensor
  | TensorOnDevices
  | TypedArray
  | DataView
  | ArrayBufferLike
  | Date
  | { dispose(): void } // A framework's tensor.
  | ((...args: never) => unknown)
  ? T
  : T extends { readonly shape: Shape; readonly dtype: infer D extends string }
    ? T extends { readonly sharding: PlaceOnDevices }
      ? TensorOnDevices<D extends DType ? D : DType>
      : Tensor<D extends DType ? D : DType>
    : T extends Map<infer K, infer V>
      ? Map<K, Restored<V>>
      : T extends Set<infer V>
        ? Set<Restored<V>>
        : { -readonly [K in keyof T]: Restored<T[K]> };

/** The key of an internal option: a function that gives a Recycling for each try at a restore. */
export const recycled = Symbol('recycled');

/** A Recycling has a restore fill the shared memory of an earlier one. */
export interface Recycling {
  /** Gives the memory of the next new leaf. */
  readonly allocate: (bytes: number) => SharedArrayBuffer;
  /** Frees the earlier memory that no leaf has got. Called once all are allocated. */
  freeUnused(): void;
  /** The engine's record of the chunks in that memory, which need not be read again. */
  readonly chunks: Held<'chunks'>;
  /** Whether none of it has been used yet. */
  readonly isFresh: boolean;
}

/**
 * Reads a checkpoint, a step of a run, or [another program's file](docs/other-formats.md), and
 * resolves to its tree. It first waits for this thread's saves to the same path. Every checksum is
 * verified, except those of a [mapped](docs/sources.md#mapping) zip.
 *
 * @throws `NOT_FOUND` There is no checkpoint at the source.
 * @throws `INVALID_ARGUMENT` A path in `select`, `rename` or `cast` matches nothing, or two leaves
 *   are renamed to one path.
 * @throws `MISMATCH` The template does not fit. `problems` lists every difference, and no target
 *   has been touched.
 * @throws `CORRUPT` A file is damaged or missing. `problems` lists the leaves that are lost.
 * @throws `UNSUPPORTED` The format, its version or a leaf cannot be read, or a class is not
 *   registered.
 * @throws `LIMIT` A [limit](docs/other-formats.md#what-is-refused), the machine's memory or the
 *   range of a cast is exceeded.
 * @throws `IO` The storage has failed, or a file changed while it was read.
 * @throws `TIMEOUT` An object store or a web server did not answer in time.
 * @throws `ABORTED` The `signal` has stopped it.
 * @example
 * await save('checkpoint', { weights: Float32Array.of(1, 2), step: 7 });
 * await restore('checkpoint', { select: 'step' }); // => { step: 7 }
 *
 * const weights = new Float32Array(2);
 * const { step } = await restore('checkpoint', { into: { weights, step: 0 } });
 * [step, ...weights]; // => [7, 1, 2]
 */
export function restore<T>(
  source: Source,
  options: RestoreOptions & { readonly into: T },
): Promise<T>;
export function restore<T>(
  source: Source,
  options: RestoreOptions & { readonly like: T },
): Promise<Restored<T>>;
export function restore<T = unknown>(source: Source, options?: RestoreOptions): Promise<T>;
export function restore(source: Source, options: RestoreOptions = {}): Promise<unknown> {
  return restoreWith(options, (work) => Checkpoint.use(source, 'restore', options, work));
}

/** `withCheckpoint` calls its argument with the open checkpoint, and gives that call's result. */
export function restoreWith(
  options: RestoreOptions,
  withCheckpoint: (work: (checkpoint: Checkpoint) => Promise<unknown>) => Promise<unknown>,
): Promise<unknown> {
  return traced(async () => {
    checkOptions('restore()', options, restoreRules);
    checkTemplateOptions(options);
    checkMappingOptions(options);
    const { into } = options;
    const calledAt = performance.now();
    // A restore takes its place in a device's order only once the checkpoint is open.
    const release = reserveForRestore(
      into !== undefined && deviceSupport.get().isInUse() ? leavesOf(into) : [],
    );
    const work = async (checkpoint: Checkpoint): Promise<unknown> => {
      release();
      const fit = fitTree(checkpoint, options);
      let { missing } = fit;
      const composites = compositesOf(fit.tree);
      if (composites.length > 0) {
        const lacked = findLackedParts(checkpoint, fit.tree, composites, options);
        missing = missing.concat(await whileReserved(fit, lacked));
      }
      reportOneSided({ missing, unused: fit.unused }, options.partial, checkpoint);
      const bytes = fit.tree.sourceBytes;
      const read = (mapping?: Mapping): Promise<unknown> =>
        readTree(checkpoint, fit, bytes, options, mapping);
      const result = await (wantsMapping(checkpoint, options)
        ? mapLeaves(checkpoint, fit.tree, options, read)
        : read());
      const totalMs = performance.now() - calledAt;
      events.restoreEnd.publish({ path: checkpoint.path, bytes, totalMs });
      return result;
    };
    return withCheckpoint(work).finally(release);
  });
}

/** Throws what a restore would throw before it reads anything. */
export function checkTemplate(source: Source, options: RestoreOptions): Promise<unknown> {
  return Checkpoint.use(source, 'restore', options, async (checkpoint) =>
    fitTree(checkpoint, options),
  );
}

/** Keeps other work off the device targets while something is awaited before the read. */
const whileReserved = <T>({ contents }: Fit, work: Promise<T>): Promise<T> =>
  work.finally(reserveForRestore(contents));

function leavesOf(template: unknown): readonly object[] {
  try {
    return flatten(template, '', { sharing: true }).objects;
  } catch {
    return []; // A partial restore takes anything in a template, and any other says what is wrong.
  }
}

async function readTree(
  checkpoint: Checkpoint,
  fit: Fit,
  totalBytes: number,
  options: RestoreOptions & { readonly [recycled]?: () => Recycling },
  mapping?: Mapping,
): Promise<unknown> {
  const { into, select, partial, rescue = false, shared = false, signal, onProgress } = options;
  const { tree } = fit;
  checkClasses(tree, checkpoint.context);
  const recycling = options[recycled]?.();
  const destinations = new Destinations(
    fit,
    checkpoint.context,
    recycling?.allocate ?? shared,
    mapping?.buffers,
  );
  // Classes and adapters need the tensors' values, and a rescue has to know which are damaged.
  const buildsEarly = destinations.areKnownEarly && !rescue && tree.rowsOf('instance').length === 0;
  let result: unknown;
  const build = (damaged: DamageReport['leaves'] = new Map()): void => {
    result = buildResult(tree, destinations.objects, damaged);
  };
  try {
    const seeding = into === undefined ? undefined : destinations.seedGrown();
    if (seeding) await whileReserved(fit, seeding);
    const tied = into === undefined ? [] : destinations.tiedTargets();
    if (tied.length > 0) {
      const reading = checkpoint.read([tied], { onlyTargets: true, rescue, signal });
      destinations.checkTies(checkpoint.reportDamage(await whileReserved(fit, reading)).leaves);
    }
    const found = await readWithRelayed(checkpoint, destinations.batches(), destinations.relayed, {
      ...{ totalBytes, rescue, signal, onProgress },
      ...mapping?.forRest(totalBytes, onProgress),
      onlyTargets: select !== undefined || Boolean(partial),
      freshTargets: recycling?.isFresh ?? into === undefined,
      held: recycling?.chunks,
      meanwhile() {
        recycling?.freeUnused();
        if (buildsEarly) build();
      },
    });
    const damage = checkpoint.reportDamage(found);
    if (damage.all.length > 0) {
      warnOfProblems(
        'CORRUPT',
        `${checkpoint.path} is damaged, and was rescued in part.`,
        damage.all,
      );
    }
    await destinations.finish(damage.leaves, into !== undefined);
    if (!buildsEarly) build(damage.leaves);
    destinations.countReferences();
    return result;
  } catch (error) {
    destinations.discard();
    const touched = into === undefined ? undefined : destinations.describeTouched();
    throw touched ? withNote(error, touched) : error;
  }
}

function checkClasses(tree: Tree, context: string): void {
  for (const row of tree.rowsOf('instance')) {
    const { name } = tree.types[row] as ClassType;
    if (codecNamed(name)) continue;
    throw new CheckpointError(
      'UNSUPPORTED',
      `${context}: ${tree.pathOf(row)} is an instance of ${JSON.stringify(name)}; call registerClass() for it first`,
    );
  }
}

function buildResult(
  tree: Tree,
  objects: Destinations['objects'],
  damaged: DamageReport['leaves'],
): unknown {
  const problemAt = (row: number): Problem | undefined =>
    damaged.size > 0 && tree.types[row].tag === 'array'
      ? damaged.get(tree.indices[row])
      : undefined;
  const holdsDamage = damaged.size > 0 ? tree.subtreesWith((row) => !!problemAt(row)) : undefined;
  return unflatten(tree, {
    array(row) {
      const problem = problemAt(row);
      if (problem) {
        const message = `${problem.path} is damaged: ${problem.message}`;
        return new CheckpointError('CORRUPT', message, { problems: [problem] });
      }
      const { keyImplementation } = tree.leafAt(row);
      if (keyImplementation) keyImplementations.set(objects[row] as object, keyImplementation);
      return objects[row];
    },
    instance({ name, template }, state, row) {
      // A class cannot be expected to cope with an error in place of a tensor.
      if (holdsDamage?.(row)) return state;
      try {
        return codecNamed(name)?.restore(state, template);
      } catch (error) {
        throw callerError(`Cannot restore an instance of ${JSON.stringify(name)}`, error);
      }
    },
  });
}
