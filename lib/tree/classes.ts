import { CheckpointError, invalidArgument } from '../base/error.js';
import { aFunction, aName, checkOptions } from '../base/options.js';
import { builtInKindOf } from './leaves.js';

/** A ClassCodec says how the instances of a class are saved and restored. */
export interface ClassCodec<Instance, State> {
  /** Identifies the class in checkpoints, so it must stay the same when the class is renamed. */
  readonly name: string;
  /** Returns a tree. Its tensors should be the instance's own, so that `into` can fill them. */
  save(instance: Instance): State;
  /** Makes an instance from the tree that `save` returned. */
  restore(state: State): Instance;
}

/** What the library's own classes can say besides. */
interface OwnCodec extends Omit<ClassCodec<object, unknown>, 'restore'> {
  /**
   * Whether the state is data and not structure: a template says nothing about it, and is not
   * filled.
   */
  readonly opaque?: boolean;
  restore(state: unknown, template?: object): object;
}

const byPrototype = new Map<unknown, OwnCodec>();
const byName = new Map<string, OwnCodec>();

const rules = { name: aName, save: aFunction, restore: aFunction };

/**
 * Lets trees hold instances of a class. Each subclass is registered on its own. Restoring an
 * instance of a class that is not registered fails with `UNSUPPORTED`, unless the template has
 * plain data at that path.
 *
 * @throws `INVALID_ARGUMENT` Another class has the name, or the class is one that trees hold
 *   anyway, such as `Map`.
 * @example
 * class Momentum {
 *   constructor(velocity) {
 *     this.velocity = velocity;
 *   }
 * }
 * registerClass(Momentum, {
 *   name: 'Momentum',
 *   save: ({ velocity }) => ({ velocity }),
 *   restore: ({ velocity }) => new Momentum(velocity),
 * });
 * await save('checkpoint', new Momentum(new Float32Array(4)));
 * (await restore('checkpoint')) instanceof Momentum; // => true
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
  checkOptions('registerClass()', codec, rules, ['name', 'save', 'restore']);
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
  setCodec(prototype, {
    name: codec.name,
    save: (instance) => codec.save(instance as Instance),
    restore: (state) => codec.restore(state as State),
  });
}

export function setCodec(prototype: object, codec: OwnCodec): void {
  byPrototype.set(prototype, codec);
  byName.set(codec.name, codec);
}

export function codecOf(instance: object): OwnCodec | undefined {
  return byPrototype.get(Object.getPrototypeOf(instance));
}

export function codecNamed(name: string): OwnCodec | undefined {
  return byName.get(name);
}
