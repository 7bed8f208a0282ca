import { CheckpointError, invalidArgument } from '../support/error.js';
import { aFunction, checkArgument, checkOptions, type Rule } from '../support/options.js';
import { builtInKindOf } from './kinds.js';

/** How the instances of a class are saved and restored. */
export interface ClassCodec<Instance, State> {
  /** Identifies the class in checkpoints, so it must stay the same when the class is renamed. */
  readonly name: string;
  /** Returns a tree. Its tensors should be the instance's own, so that `into` can fill them. */
  save(instance: Instance): State;
  restore(state: State): Instance;
}

type AnyCodec = ClassCodec<object, unknown>;

const byPrototype = new Map<unknown, AnyCodec>();
const byName = new Map<string, AnyCodec>();

const aName: Rule = [
  'a string that is not empty',
  (value) => typeof value === 'string' && value !== '',
];
const rules = { name: aName, save: aFunction, restore: aFunction };

/**
 * Lets trees hold instances of a class. Subclasses are registered on their own.
 *
 * @example
 * registerClass(Adam, {
 *   name: 'Adam',
 *   save: (adam) => ({ m: adam.m, v: adam.v, t: adam.t }),
 *   restore: ({ m, v, t }) => new Adam(m, v, t),
 * });
 */
export function registerClass<Instance extends object, State>(
  type: { readonly prototype: Instance; readonly name: string },
  codec: ClassCodec<Instance, State>,
): void {
  if (
    typeof type !== 'function' ||
    typeof (type as { prototype?: unknown }).prototype !== 'object'
  ) {
    throw invalidArgument('The first argument of registerClass()', 'a class', type);
  }
  const { prototype, name: className } = type as { prototype: Instance; name: string };
  checkOptions('registerClass()', codec, rules);
  for (const option of ['name', 'save', 'restore'] as const) {
    checkArgument(`The option ${option} of registerClass()`, codec[option], rules[option]);
  }
  if (builtInKindOf(prototype) !== undefined) {
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      `${className} is saved as it is and cannot be registered`,
    );
  }
  const holder = byName.get(codec.name);
  if (holder !== undefined && holder !== byPrototype.get(prototype)) {
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      `The name ${JSON.stringify(codec.name)} is registered for another class; choose another`,
    );
  }
  // A copy, so that one codec object can be told from the next by identity.
  const entry: AnyCodec = {
    name: codec.name,
    save: (instance) => codec.save(instance as Instance),
    restore: (state) => codec.restore(state as State),
  };
  byPrototype.set(prototype, entry);
  byName.set(entry.name, entry);
}

export function codecOf(instance: object): AnyCodec | undefined {
  return byPrototype.get(Object.getPrototypeOf(instance));
}

export function codecNamed(name: string): AnyCodec | undefined {
  return byName.get(name);
}
