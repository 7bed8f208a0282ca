import type { DType } from '../base/dtype.js';
import type { ArrayType, NativeArray } from '../engine/binding.js';
import { type OperationOptions, runOperation } from '../engine/operation.js';
import type { Damage } from '../engine/read-binding.js';

/** A stored array, where it goes (nowhere, to only check it), and the dtype to cast it to. */
export type Target = readonly [array: number, target: NativeArray | undefined, dtype?: DType];

/** The arrays of one checkpoint that the engine has open. */
export interface ArrayStore {
  readonly handle: number;
  readonly types: readonly ArrayType[];
  /** These two have an entry for each array. */
  readonly typeOf: ArrayLike<number>;
  readonly storedSizes: ArrayLike<number>;
  /** What was found on opening. */
  readonly damage: readonly Damage[];
  /** Its directory within what was opened, with a slash, or ''. */
  readonly prefix: string;
}

export interface StoreReadOptions extends OperationOptions {
  readonly freshTargets?: boolean;
  readonly pastDamage?: boolean;
}

export function readArrays(
  { handle, types, typeOf }: ArrayStore,
  targets: readonly Target[],
  { freshTargets = false, pastDamage = false, ...options }: StoreReadOptions,
): Promise<Damage[]> {
  return runOperation(options, (addon) =>
    addon.read({
      checkpoint: handle,
      arrays: Uint32Array.from(targets, ([array]) => array),
      targets: targets.map(([, target]) => target),
      casts: targets.map(([array, , to]) => {
        const from = types[typeOf[array]].dtype;
        return to === undefined || to === from ? undefined : { from, to };
      }),
      freshTargets,
      pastDamage,
    }),
  );
}
