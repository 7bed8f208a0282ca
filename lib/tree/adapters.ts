import { warnOf } from '../base/diagnostics.js';
import { dtypeNames, type TypedArray } from '../base/dtype.js';
import { callerError, invalidArgument } from '../base/error.js';
import { aFunction, aName, checkArgument, oneOf } from '../base/options.js';
import { byteSize, checkShape, formatSpec, sameShape, type TensorSpec } from '../base/shape.js';
import { canLend, engine } from '../engine/engine.js';
import { ShardedTensor, type TensorOnDevices } from './sharded.js';
import type { Tensor } from './tensor.js';
import { tensor } from './tensor.js';

/** A Loan holds the values of a framework's tensor for as long as a save needs them. */
export interface Loan {
  /**
   * The values in row-major order, as a [typed array](docs/dtypes.md#typed-arrays) or a
   * `DeviceTensor`. They must stay valid until `release` is called.
   */
  readonly data: TypedArray | TensorOnDevices;
  /**
   * Set this if nothing that the user does can change `data` before `release`. A save then does not
   * block for a copy.
   */
  readonly immutable?: boolean;
  /** @internal Whether `data`'s buffer is out of the user's reach, and so is never transferred. */
  readonly isPrivate?: boolean;
  /**
   * Gives a new view of the same values. Provide it if `data` is a view of WebAssembly memory: it
   * is called if that memory has grown during the save.
   */
  renew?(): TypedArray;
  /** Ends the loan. It is called once, however the save ends. */
  release?(): void;
}

/** An Adapter lets trees hold a framework's own tensors. They are stored as plain `Tensor`s. */
export interface Adapter<T extends object = object> {
  /** The adapter's name. A later adapter of the same name replaces this one. */
  readonly name: string;
  /**
   * Says whether an object is one of the framework's tensors. It is asked about objects that are of
   * no built-in kind and no registered class. If it is a type guard, `T` is inferred from it.
   */
  owns: ((value: object) => value is T) | { owns(value: object): boolean }['owns'];
  /** Gives a tensor's shape and dtype. It must neither read nor consume the tensor. */
  specOf(tensor: T): TensorSpec;
  /** Lends a tensor's values to a save. It must neither change nor consume the tensor. */
  lend(tensor: T): Loan;
  /** Makes a new tensor on the device of `like`. It may keep `values`. */
  create(values: Tensor, like: T): T | Promise<T>;
  /** Makes a new tensor on the framework's default device, for `as`. It may keep `values`. */
  createDefault?(values: Tensor): T | Promise<T>;
  /** Changes a tensor in place, for `into`. Returns false if it cannot; `create` is used then. */
  assign?(target: T, values: Tensor): boolean;
  /** Frees a tensor from `create`, if the restore fails after all. */
  dispose?(tensor: T): void;
  /** Counts one more reference to a tensor from `create`, for each further place that holds it. */
  retain?(tensor: T): void;
}

const adapters = new Map<string, Adapter>();

/**
 * Teaches `save`, `restore` and `devicePut` a framework's tensors, on this thread. For a class that
 * only holds tensors, use {@link registerClass}.
 *
 * @throws `INVALID_ARGUMENT` The adapter lacks a member that is not optional.
 * @example
 * class Vector {
 *   constructor(values) {
 *     this.values = values;
 *   }
 * }
 * registerAdapter({
 *   name: 'vector',
 *   owns: (value) => value instanceof Vector,
 *   specOf: ({ values }) => ({ shape: [values.length], dtype: 'float64' }),
 *   lend: ({ values }) => ({ data: values }),
 *   create: ({ data }) => new Vector(data),
 * });
 * await save('checkpoint', { v: new Vector(Float64Array.of(1, 2)) });
 * const { v } = await restore('checkpoint', { like: { v: new Vector(new Float64Array(2)) } });
 * v.values; // => Float64Array.of(1, 2)
 */
export function registerAdapter<T extends object>(adapter: Adapter<T>): void {
  if (typeof adapter !== 'object' || adapter === null)
    throw invalidArgument(
      'The argument of registerAdapter()',
      'an adapter, such as jaxAdapter(jax)',
      adapter,
    );
  checkArgument('The name of an adapter', adapter.name, aName);
  const optional = (['createDefault', 'assign', 'dispose', 'retain'] as const).filter(
    (name) => adapter[name] !== undefined,
  );
  for (const method of ['owns', 'specOf', 'lend', 'create', ...optional] as const)
    checkArgument(`The method ${method} of an adapter`, adapter[method], aFunction);
  adapters.set(adapter.name, adapter);
}

/** A framework's tensor. */
export interface Adapted extends TensorSpec {
  readonly adapter: Adapter;
  readonly object: object;
}

const aDType = oneOf(...dtypeNames);

export function adapt(object: object): Adapted | undefined {
  for (const adapter of adapters.values()) {
    if (!adapter.owns(object)) continue;
    const { shape, dtype } = adapter.specOf(object);
    checkShape(`The shape from the adapter ${adapter.name}`, shape);
    checkArgument(`The dtype from the adapter ${adapter.name}`, dtype, aDType);
    return { adapter, object, shape: [...shape], dtype };
  }
  return undefined;
}

const register = (framework: string, argument: string): string =>
  `import { ${framework}Adapter } from 'tensorkeep/${framework}' and call registerAdapter(${framework}Adapter(${argument}))`;

/** Properties that give an object away. They are not read, since a getter of jax-js counts. */
const signs: readonly [properties: readonly string[], advice: string][] = [
  [['aval', 'dataSync'], `for jax-js, ${register('jax', 'jax')}`],
  [['dataId', 'dataSync'], `for TensorFlow.js, ${register('tfjs', 'tf')}`],
  [['dims', 'type', 'data'], `for ONNX Runtime and Transformers.js, ${register('onnx', '')}`],
  [
    ['getClassName', 'getWeights'],
    "for a model or an optimizer of TensorFlow.js, use TrainState from 'tensorkeep/tfjs'",
  ],
  [
    ['mapAsync', 'usage'],
    "give a GPUBuffer a shape and a dtype with tensorFromWebGpu() from 'tensorkeep/webgpu'",
  ],
];

/** What to do about an object of a known framework that no adapter owns. */
export function adviceOnForeign(object: object): string | undefined {
  return signs.find(([properties]) => properties.every((name) => name in object))?.[1];
}

/** The bytes that all of this thread's saves hold in place of a copy. */
let heldBytes = 0;

/** The bytes of WebAssembly memory that this thread's loans keep from being reused. */
let wasmBytes = 0;

/** A WebAssembly memory ends at 4 GiB. Loans leave three quarters of what remains to the framework. */
const wasmRoomOf = ({ buffer }: TypedArray): number => (2 ** 32 - buffer.byteLength) / 4;

/** Whether a loan's memory on the host outlasts all that JavaScript may do while the engine reads it. */
const staysAllocated = ({ data, renew, isPrivate = false }: Loan): boolean =>
  (renew ? engine().canPinWasmMemory : isPrivate) || canLend(data as TypedArray);

/** Loans are what one call has borrowed from frameworks. */
export class Loans {
  /** Whether a framework needs its memory back before the caller goes on, even with `borrow`. */
  mustCopy = false;
  readonly #isSave: boolean;
  readonly #brief: Loan[] = [];
  readonly #held: Loan[] = [];
  /** The loans in WebAssembly's memory, by the views that they were lent as. */
  readonly #inWasm = new Map<unknown, Loan>();
  #budget: number | undefined;

  /**
   * A save keeps immutable values in place of a copy, up to the memory budget, and has to call
   * `renewed`. Other callers get views that stay valid.
   */
  constructor(isSave: boolean) {
    this.#isSave = isSave;
  }

  borrow({ adapter, object, shape, dtype }: Adapted): {
    tensor: Tensor | ShardedTensor;
    isHeld: boolean;
  } {
    const given = adapter.lend(object);
    const loan = given.renew && !this.#isSave ? copyOf(given) : given;
    this.#brief.push(loan);
    const { data, immutable = false } = loan;
    const lent = data instanceof ShardedTensor ? data : tensor(data, { shape, dtype } as object);
    if (lent.dtype !== dtype || !sameShape(lent.shape, shape))
      throw new Error(
        `the adapter ${adapter.name} lent ${formatSpec(lent)} for ${formatSpec({ shape, dtype })}`,
      );
    if (!this.#isSave || lent instanceof ShardedTensor) return { tensor: lent, isHeld: false };

    const bytes = byteSize(lent);
    const hasRoom = !loan.renew || wasmBytes + bytes <= wasmRoomOf(lent.data);
    this.#budget ??= engine().status().settings.memoryBudget;
    const isHeld =
      immutable && hasRoom && staysAllocated(loan) && heldBytes + bytes <= this.#budget;
    this.mustCopy ||= !hasRoom;
    if (loan.renew) this.#inWasm.set(lent.data, loan);
    this.#brief.pop();
    (isHeld ? this.#held : this.#brief).push(
      counted(loan, isHeld ? bytes : 0, loan.renew ? bytes : 0),
    );
    return { tensor: lent, isHeld };
  }

  /** The contents with new views for those that a growing memory has detached since they were lent. */
  renewed<T>(contents: readonly T[]): readonly (T | TypedArray)[] {
    if (this.#inWasm.size === 0) return contents;
    return contents.map(
      (data) => ((data as TypedArray).length === 0 && this.#inWasm.get(data)?.renew?.()) || data,
    );
  }

  /** Gives back what was only to be copied. */
  endBrief(): void {
    for (const loan of this.#brief.splice(0)) giveBack(loan);
  }

  end(): void {
    this.endBrief();
    for (const loan of this.#held.splice(0)) giveBack(loan);
    this.#inWasm.clear();
  }
}

/** The same loan, counted in this thread's totals until it is released. */
function counted(loan: Loan, held: number, inWasm: number): Loan {
  heldBytes += held;
  wasmBytes += inWasm;
  return {
    data: loan.data,
    release() {
      heldBytes -= held;
      wasmBytes -= inWasm;
      loan.release?.();
    },
  };
}

/** Gives a loan on the host back, for a copy of its values. */
function copyOf(loan: Loan): Loan {
  try {
    return { data: (loan.data as TypedArray).slice() };
  } finally {
    giveBack(loan);
  }
}

function giveBack(loan: Loan): void {
  try {
    loan.release?.();
  } catch (error) {
    // The failure must cost neither the checkpoint nor the other loans.
    warnOf(callerError("An adapter's release() failed", error));
  }
}
