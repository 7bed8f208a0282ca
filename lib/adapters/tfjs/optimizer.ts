// An optimizer's own getWeights() will not do: it is asynchronous, Adamax has none, and setWeights()
// works Adam's powers of beta out anew, to other bits. So this goes to the fields.
import { CheckpointError } from '../../base/error.js';
import { groupBy, mapValues } from '../../base/group.js';
import type { TensorSpec } from '../../base/shape.js';
import { UnreadTensor } from '../../checkpoint/self-matching.js';
import { optional } from '../../checkpoint/template.js';
import { Tensor } from '../../tree/tensor.js';
import { assignVariable, createVariable, isVariable, specOf } from './adapter.js';
import type { Tf, TfOptimizer, TfVariable } from './types.js';

interface Layout {
  /** The fields that hold one variable. */
  readonly scalars: readonly string[];
  /** The field of each kind of slot, under the suffix that TensorFlow.js gives its name. */
  readonly slots: Readonly<Record<string, string>>;
}

const layouts: Readonly<Record<string, Layout>> = {
  SGD: { scalars: [], slots: {} },
  Momentum: { scalars: [], slots: { momentum: 'accumulations' } },
  Adagrad: { scalars: [], slots: { accumulator: 'accumulatedGrads' } },
  Adadelta: {
    scalars: [],
    slots: { accum_grad: 'accumulatedGrads', accum_var: 'accumulatedUpdates' },
  },
  RMSProp: {
    scalars: [],
    slots: { rms: 'accumulatedMeanSquares', momentum: 'accumulatedMoments' },
  },
  Adam: {
    scalars: ['accBeta1', 'accBeta2'],
    slots: { m: 'accumulatedFirstMoment', v: 'accumulatedSecondMoment' },
  },
  Adamax: {
    scalars: ['accBeta1', 'iteration'],
    slots: { m: 'accumulatedFirstMoment', v: 'accumulatedWeightedInfNorm' },
  },
};

interface Slot {
  readonly originalName: string;
  readonly variable: TfVariable;
}

interface Fields {
  iterations_: number;
  learningRate: number;
  readonly centered?: boolean;
  setLearningRate?(rate: number): void;
  applyGradients(gradients: object): void;
  [field: string]: unknown;
}

export interface OptimizerTree<Leaf> {
  readonly name: string;
  readonly iterations: number;
  readonly learningRate: number;
  readonly scalars: Readonly<Record<string, Leaf>>;
  /** The model's trainable weights. */
  readonly trainable: readonly string[];
  /**
   * The trainable weights that `fit` leaves alone, since their layer was made with `trainable:
   * false`.
   */
  readonly frozen?: readonly string[];
  /**
   * The slots. There are none before the first step. `weight` is null for a variable that is not
   * the model's.
   */
  readonly slots: readonly {
    readonly weight: string | null;
    readonly values: Readonly<Record<string, Leaf>>;
  }[];
}

/** The name of the variable that a slot is for. It is empty if that is not known. */
const ownerOf = ({ originalName }: Slot): string =>
  originalName.slice(0, originalName.lastIndexOf('/'));

/** Puts each variable's slot at that variable's index. A variable that has none leaves a hole. */
function sortSlots(slots: Slot[], names: readonly string[]): void {
  const byOwner = groupBy(slots, ownerOf);
  if (!names.some((name) => byOwner.has(name))) return;
  const sorted = names.map((name) => byOwner.get(name)?.shift() ?? byOwner.get('')?.shift());
  slots.splice(0, slots.length, ...(sorted as Slot[]), ...[...byOwner.values()].flat());
}

/**
 * An OptimizerState holds one of the built-in optimizers, and the model's variables by their paths.
 */
export class OptimizerState {
  readonly name: string;
  readonly #optimizer: TfOptimizer & Fields;
  readonly #weights: ReadonlyMap<string, TfVariable>;
  readonly #fitted: readonly TfVariable[] | undefined;
  readonly #layout: Layout;

  /** @param fitted The variables that `fit` trains, in its order, if the model is compiled with this optimizer. */
  constructor(
    optimizer: TfOptimizer,
    weights: ReadonlyMap<string, TfVariable>,
    fitted: readonly TfVariable[] | undefined,
  ) {
    this.name = optimizer.getClassName();
    this.#optimizer = optimizer as TfOptimizer & Fields;
    this.#weights = weights;
    this.#fitted = fitted;
    const refuse = (what: string): CheckpointError =>
      new CheckpointError(
        'UNSUPPORTED',
        `TrainState knows the optimizers ${Object.keys(layouts).join(', ')}, but not ${what}; pass null for it, and save its variables beside tree()`,
      );
    if (!Object.hasOwn(layouts, this.name)) throw refuse(this.name);
    const { scalars, slots } = layouts[this.name];
    const more = this.#optimizer.centered ? { mg: 'accumulatedMeanGrads' } : undefined;
    this.#layout = { scalars, slots: { ...slots, ...more } };
    // A subclass inherits the name.
    const known = new Set([...scalars, ...Object.values(this.#layout.slots)]);
    const variables = new Set<unknown>(weights.values());
    const holdsState = (item: unknown, depth: number): boolean => {
      if (isVariable(item)) return !variables.has(item);
      const isPlain = item instanceof Map || Array.isArray(item) || item?.constructor === Object;
      const items =
        item instanceof Map ? [...item.values()] : isPlain ? Object.values(item as object) : [];
      return depth > 0 && items.some((one) => holdsState(one, depth - 1));
    };
    for (const [field, item] of Object.entries(optimizer))
      if (!known.has(field) && holdsState(item, 4))
        throw refuse(`the variables in optimizer.${field}`);
  }

  tree(): OptimizerTree<TfVariable> {
    const paths = new Map([...this.#weights].map(([path, { name }]) => [name, path]));
    const slots = mapValues(this.#layout.slots, (field) => this.#optimizer[field] as Slot[]);
    const [first = []] = Object.values(slots);
    // The slots that tf.loadLayersModel() makes have the names that the variables had when it was saved.
    const fitted = this.#fitted?.length === first.length ? this.#fitted : [];
    const { trainable, frozen } = this.#trainablePaths();
    return {
      name: this.name,
      iterations: this.#optimizer.iterations,
      learningRate: this.#optimizer.learningRate,
      scalars: Object.fromEntries(
        this.#layout.scalars.map((field) => [field, this.#optimizer[field] as TfVariable]),
      ),
      trainable,
      ...(frozen.length > 0 && { frozen }),
      slots: first.map((slot, i) => ({
        weight: paths.get(ownerOf(slot)) ?? paths.get(fitted[i]?.name) ?? null,
        values: mapValues(slots, (list) => list[i].variable),
      })),
    };
  }

  /** Older checkpoints have no `frozen`, so the slots have to tell what was trained. */
  trainsTheSameAs(saved: OptimizerTree<unknown>): boolean {
    const { trainable, frozen: paths } = this.#trainablePaths();
    const areSame = (a: readonly string[], b: readonly string[]): boolean =>
      String(a.toSorted()) === String(b.toSorted());
    if (!areSame(saved.trainable, trainable)) return false;
    if (saved.frozen) return areSame(saved.frozen, paths);
    const frozen = new Set<string | null>(paths);
    return !saved.slots.some(({ weight }) => frozen.has(weight));
  }

  /**
   * A template that `saved` must fit. It has the saved slots, which a new optimizer lacks.
   * With `likeOwn`, those that this optimizer has are its own variables.
   */
  template(saved: OptimizerTree<TensorSpec>, likeOwn = false): OptimizerTree<unknown> {
    const { frozen: _, slots, ...own } = this.tree();
    const ownSlots = new Map(likeOwn ? slots.map(({ weight, values }) => [weight, values]) : []);
    return {
      ...own,
      trainable: optional([]),
      ...(saved.frozen && { frozen: optional([]) }),
      slots: saved.slots.map(({ weight, values }) => {
        const variable = this.#weights.get(weight as string);
        const spec = variable ? specOf(variable) : Object.values(values ?? {})[0];
        const like = variable && ownSlots.get(weight);
        return {
          weight,
          values: like ?? mapValues(this.#layout.slots, () => spec && new UnreadTensor(spec)),
        };
      }),
    };
  }

  /** Takes the Tensors of a state. Its variables are the optimizer's own, and stay. */
  load(tf: Tf, saved: OptimizerTree<unknown>): void {
    const optimizer = this.#optimizer;
    for (const field of this.#layout.scalars) {
      const value = saved.scalars[field];
      if (value instanceof Tensor) assignVariable(tf, optimizer[field] as TfVariable, value);
    }
    if (!saved.slots.some(({ values }) => Object.values(values).some(isVariable)))
      this.#loadSlots(tf, saved.slots);
    optimizer.iterations_ = saved.iterations;
    if (optimizer.setLearningRate) optimizer.setLearningRate(saved.learningRate);
    else optimizer.learningRate = saved.learningRate;
  }

  /**
   * TensorFlow.js finds a slot by the index of its gradient. Only the next step shows the order of the
   * gradients, so the slots are sorted then. Until then they are in the order of `fit`.
   */
  #loadSlots(tf: Tf, saved: OptimizerTree<unknown>['slots']): void {
    const optimizer = this.#optimizer;
    const fields = Object.values(this.#layout.slots);
    const sort = (names: readonly string[]): void => {
      for (const field of fields) sortSlots(optimizer[field] as Slot[], names);
    };
    for (const [suffix, field] of Object.entries(this.#layout.slots)) {
      const slots = optimizer[field] as Slot[];
      for (const { variable } of slots.splice(0)) variable.dispose();
      for (const { weight, values } of saved) {
        slots.push({
          originalName: `${this.#weights.get(weight as string)?.name ?? ''}/${suffix}`,
          variable: createVariable(tf, values[suffix] as Tensor, false),
        });
      }
    }
    const owners = new Set(saved.map(({ weight }) => this.#weights.get(weight as string)));
    if (this.#fitted?.length === saved.length && this.#fitted.every((one) => owners.has(one)))
      sort(this.#fitted.map(({ name }) => name));
    if (saved.length === 0 || awaitingStep.has(optimizer)) return;
    const { applyGradients } = optimizer;
    awaitingStep.add(optimizer);
    const sorting = (gradients: object): void => {
      if (optimizer.applyGradients === sorting) optimizer.applyGradients = applyGradients;
      if (awaitingStep.delete(optimizer))
        sort(Array.isArray(gradients) ? gradients.map(({ name }) => name) : Object.keys(gradients));
      applyGradients.call(optimizer, gradients);
    };
    optimizer.applyGradients = sorting;
  }

  /** Only fit() goes by a layer's `trainable: false`; a loop of the user's own goes by the variables. */
  #trainablePaths(): { trainable: string[]; frozen: string[] } {
    const weights = [...this.#weights].filter(([, variable]) => variable.trainable);
    const fitted = this.#fitted && new Set(this.#fitted);
    return {
      trainable: weights.map(([path]) => path),
      frozen: weights
        .filter(([, variable]) => fitted?.has(variable) === false)
        .map(([path]) => path),
    };
  }
}

/** The optimizers whose slots have been loaded, and are to be sorted at their next step. */
const awaitingStep = new WeakSet<object>();
