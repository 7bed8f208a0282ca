import type { DType } from '../base/dtype.js';
import type { ArrayType, NativeArray } from '../engine/binding.js';
import { type OperationOptions, runOperation } from '../engine/operation.js';
import type { Cast, Damage } from '../engine/read-binding.js';
import { inItems } from '../formats/array-type.js';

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

export async function readArrays(
  { handle, types, typeOf }: ArrayStore,
  targets: readonly Target[],
  { freshTargets = false, pastDamage = false, ...options }: StoreReadOptions,
): Promise<Damage[]> {
  const arrays = new Uint32Array(targets.length);
  const casts: Cast[] = []; // Sparse.
  const unreadable: Damage[] = [];
  const memories = targets.map((target, i) => {
    arrays[i] = target[0];
    const type = types[typeOf[arrays[i]]];
    if (type.unreadable) {
      const failure = { code: 'UNSUPPORTED', message: type.unreadable, errno: 0 } as const;
      unreadable.push({ file: '.', failure, array: target[0] });
    }
    const from = type.dtype;
    const to = target[2] ?? from;
    if (to !== from) casts[i] = { from, to };
    return inItems(type, target[1]);
  });
  const damage = await runOperation(options, (addon) =>
    addon.read({ checkpoint: handle, arrays, targets: memories, casts, freshTargets, pastDamage }),
  );
  return damage.concat(unreadable);
}
