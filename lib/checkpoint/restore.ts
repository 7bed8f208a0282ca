import { events, traced, warnOfProblems } from '../base/diagnostics.js';
import type { DType, TypedArray } from '../base/dtype.js';
import {
  CheckpointError,
  callerError,
  type Problem,
  problemsError,
  withNote,
} from '../base/error.js';
import {
  aBoolean,
  aFunction,
  anything,
  aSignal,
  checkOptions,
  type Rule,
} from '../base/options.js';
import type { Shape } from '../base/shape.js';
import { checkFitsInMemory } from '../engine/machine.js';
import type { Watch } from '../engine/operation.js';
import type { Held } from '../engine/records.js';
import type { Source } from '../storage/location.js';
import type { Adapter } from '../tree/adapters.js';
import { codecNamed } from '../tree/classes.js';
import { flatten, unflatten } from '../tree/flatten.js';
import { allocateTensor, keyImplementations } from '../tree/leaves.js';
import { aRenaming } from '../tree/rename.js';
import {
  aCast,
  aSelection,
  type Cast,
  dropOmitted,
  type Reshaping,
  reshape,
} from '../tree/reshape.js';
import {
  deviceSupport,
  type PlaceOnDevices,
  reserveForRestore,
  type TensorOnDevices,
} from '../tree/sharded.js';
import { type ClassType, checkReadable, leafType, type Tree } from '../tree/table.js';
import type { Tensor } from '../tree/tensor.js';
import { Checkpoint, type DamageReport } from './checkpoint.js';
import { Destinations } from './destinations.js';
import { withNotes } from './flat-names.js';
import { checkMappingOptions, type Mapping, mapLeaves, wantsMapping } from './mapping.js';
import type { Target } from './open.js';
import { readWithRelayed } from './relayed.js';
import {
  type Composite,
  type Fit,
  lackedParts,
  type Match,
  matchTemplate,
  type PartialReport,
} from './template.js';

/**
 * These are the options of {@link restore}. `into` and `like` are the two kinds of
 * [template](docs/api.md#templates).
 */
export interface RestoreOptions extends Watch, Omit<Reshaping, 'cast'> {
  /**
   * A tree of the saved structure whose tensors are filled in place. The result holds those same
   * tensors and the saved values. The template's own containers and values do not change.
   */
  readonly into?: unknown;
  /**
   * A tree of the saved structure that says what kind of leaf to make. `{ shape, dtype }` stands
   * for a `Tensor`, and with a `sharding`, for a `DeviceTensor`. The `tree` that {@link inspect}
   * gives will do.
   */
  readonly like?: unknown;
  /**
   * An [adapter](docs/frameworks.md), such as `tfjsAdapter(tf)`, whose framework's tensors the
   * result holds in place of `Tensor`s. It is for a restore without a template.
   */
  readonly as?: Adapter;
  /**
   * Lets the template and the checkpoint have [different paths](docs/api.md#partial). `true` lists
   * them in a warning. A function gets them before anything is read, and may throw to refuse.
   */
  readonly partial?: boolean | ((report: PartialReport) => void);
  /**
   * Says which tensors [change their dtype](docs/api.md#cast). `true` casts to the dtypes of the
   * template.
   */
  readonly cast?: Cast | boolean;
  /** Lets a template's tensor be [larger than the saved one](docs/api.md#grow) along any axes. */
  readonly grow?: boolean;
  /**
   * Goes on past [damage](docs/durability.md#damage), with a warning. Each lost leaf comes back as
   * a `CheckpointError`.
   */
  readonly rescue?: boolean;
  /**
   * Puts each new leaf in a `SharedArrayBuffer`, so that [a worker](docs/sources.md#workers) gets
   * it without a copy.
   */
  readonly shared?: boolean;
  /**
   * Makes tensors views of a private [mapping](docs/sources.md#mapping) of a local file, where
   * their stored bytes allow it. {@link dispose} unmaps them.
   */
  readonly mmap?: boolean;
}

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

const orBoolean = ([expected, accepts]: Rule): Rule => [
  `true, false, or ${expected}`,
  (value) => typeof value === 'boolean' || accepts(value),
];

export const restoreRules = {
  into: anything,
  like: anything,
  as: [
    'an adapter with createDefault(), such as tfjsAdapter(tf), jaxAdapter(jax) or onnxAdapter(ort.Tensor)',
    (value) => typeof Object(value).createDefault === 'function',
  ] satisfies Rule,
  select: aSelection,
  rename: aRenaming,
  partial: orBoolean(aFunction),
  cast: orBoolean(aCast),
  saturate: aBoolean,
  grow: aBoolean,
  rescue: aBoolean,
  shared: aBoolean,
  mmap: aBoolean,
  signal: aSignal,
  onProgress: aFunction,
};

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

function checkTemplateOptions({ into, like, as, partial, cast, grow }: RestoreOptions): void {
  const refuse = (message: string) => new CheckpointError('INVALID_ARGUMENT', message);
  if (into !== undefined && like !== undefined)
    throw refuse('restore() takes either into or like, not both');
  if (as !== undefined && (into ?? like) !== undefined)
    throw refuse('as is for a restore without a template, since that says what tensors to make');
  if (into !== undefined || like !== undefined) return;
  if (partial) throw refuse('partial needs a template, into or like; without one, use select');
  if (grow) throw refuse('grow needs a template, into or like, which gives the larger shapes');
  if (cast === true)
    throw refuse(
      "cast: true needs a template, into or like; without one, give a dtype such as 'float32'",
    );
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

/** Reshapes the saved tree, and compares that with the template. Touches neither. */
function fitTree({ context, contents }: Checkpoint, options: RestoreOptions): Fit {
  const {
    into,
    like,
    as: adapter,
    select,
    rename,
    partial,
    cast,
    saturate,
    grow,
    rescue,
  } = options;
  const template = into === undefined ? like : into;
  const reshaping = {
    select,
    rename,
    saturate,
    cast: typeof cast === 'boolean' ? undefined : cast,
  };
  const isExport = contents.format === 'safetensors';
  let { tree } = contents;
  let stored: Tree | undefined;
  try {
    if (isExport) tree = withNotes(tree, contents.metadata, template);
    if (select !== undefined || rename !== undefined) stored = tree;
    tree = reshape(tree, reshaping, template !== undefined);
  } catch (error) {
    throw callerError(context, error);
  }
  if (template !== undefined) {
    const allowed = {
      partial: Boolean(partial),
      casts: cast === true,
      saturates: saturate,
      grows: grow,
      isExport,
      stored,
    };
    const match = matchTemplate(tree, template, into === undefined ? 'like' : 'into', allowed);
    checkReadable(match.tree, context);
    checkMatch(match, tree, context);
    return match;
  }
  if (!rescue) checkReadable(tree, context);
  if (adapter)
    tree = tree.mapLeaves((type) =>
      type.kind === 'Tensor' ? leafType({ ...type, adapter }) : type,
    );
  tree = dropOmitted(tree);
  return { tree, objects: new Array(tree.length), contents: [], missing: [], unused: [] };
}

function onOneSide({ missing, unused }: PartialReport): Problem[] {
  return [
    ...missing.map((path) => ({ path, message: 'is missing, and stays as the template has it' })),
    ...unused.map((path) => ({ path, message: 'is unused' })),
  ];
}

function checkMatch(match: Match, saved: Tree, context: string): void {
  const { problems, remedies } = match;
  if (problems.length > 0) {
    throw problemsError(
      'MISMATCH',
      `${context}: the template does not fit, and was not touched.`,
      problems,
      ...remedies,
    );
  }
  // A wrong prefix would otherwise give a model that has learnt nothing.
  if (match.missing.length > 0 && saved.arrays.length > 0 && match.tree.arrays.length === 0) {
    throw problemsError(
      'MISMATCH',
      `${context}: it has no tensor in common with the template.`,
      onOneSide(match),
      `Use rename if they go by other names.`,
    );
  }
}

/** Calls the function in `partial`, which may throw to refuse. */
export function reportPartial(
  partial: (report: PartialReport) => void,
  paths: PartialReport,
  context: string,
): void {
  try {
    partial(paths);
  } catch (error) {
    throw callerError(`${context}: the function in partial refused`, error);
  }
}

/** Tells the caller what a partial restore leaves out. */
function reportOneSided(
  paths: PartialReport,
  partial: RestoreOptions['partial'],
  { path, context }: Checkpoint,
): void {
  if (typeof partial === 'function') {
    reportPartial(partial, paths, context);
    return;
  }
  const problems = onOneSide(paths);
  if (problems.length === 0) return;
  warnOfProblems('MISMATCH', `${path} is restored in part.`, problems);
}

/** The rows of the instances whose template is a {@link Composite}. */
const compositesOf = (tree: Tree): number[] =>
  tree.rowsOf('instance').filter((row) => {
    const { template } = tree.types[row] as ClassType;
    return template && lackedParts in template && tree.types[tree.resolve(row + 1)].tag === 'array';
  });

/**
 * A template's perRank() wants a value for each rank of its cluster. Only the saved bytes tell which
 * ranks have one, so those are read before any target is touched. This gives a path such as
 * `data (rank 2)` for each part that was not saved. Without `partial`, any is an error.
 */
async function findLackedParts(
  checkpoint: Checkpoint,
  tree: Tree,
  composites: readonly number[],
  { partial, rescue, signal }: RestoreOptions,
): Promise<string[]> {
  const paths: string[] = [];
  for (const row of composites) {
    const template = (tree.types[row] as ClassType).template as Composite;
    const [type, array] = [tree.leafAt(tree.resolve(row + 1)), tree.indices[tree.resolve(row + 1)]];
    checkFitsInMemory(type.bytes, checkpoint.context);
    const saved = allocateTensor(type);
    const target: Target = [array, saved.data, type];
    const damage = await checkpoint.read([[target]], { onlyTargets: true, rescue, signal });
    if (checkpoint.reportDamage(damage).leaves.has(array)) continue;
    paths.push(...template[lackedParts](saved).map((part) => `${tree.pathOf(row)} (${part})`));
  }
  if (partial || paths.length === 0) return paths;
  const problems = paths.map((path) => ({ path, message: 'this rank saved no perRank() value' }));
  throw problemsError(
    'MISMATCH',
    `${checkpoint.context}: it was saved by other ranks than restore it, and the template was not touched.`,
    problems,
    `To let new ranks keep the template's value, pass partial in every process; .saved then has what each earlier rank saved.`,
  );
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
