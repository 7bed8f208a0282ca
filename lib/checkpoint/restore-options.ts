import { CheckpointError } from '../base/error.js';
import { aBoolean, aFunction, anything, aSignal, type Rule } from '../base/options.js';
import type { Watch } from '../engine/operation.js';
import type { Adapter } from '../tree/adapters.js';
import { aRenaming } from '../tree/rename.js';
import { aCast, aSelection, type Cast, type Reshaping } from '../tree/reshape.js';
import type { PartialReport } from './template.js';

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

export function checkTemplateOptions({
  into,
  like,
  as,
  partial,
  cast,
  grow,
}: RestoreOptions): void {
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
