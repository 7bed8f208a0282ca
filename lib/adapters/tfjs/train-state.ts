import { CheckpointError, invalidArgument } from '../../base/error.js';
import { mapValues } from '../../base/group.js';
import { anything, checkOptions } from '../../base/options.js';
import type { CommitFuture } from '../../checkpoint/commit-future.js';
import { restore } from '../../checkpoint/restore.js';
import { type RestoreOptions, restoreRules } from '../../checkpoint/restore-options.js';
import { save } from '../../checkpoint/save.js';
import type { SaveOptions } from '../../checkpoint/save-options.js';
import {
  type Arrangement,
  type MatchRequest,
  matchItself,
} from '../../checkpoint/self-matching.js';
import type { CheckpointManager } from '../../manager/manager.js';
import type { ResumeOptions } from '../../manager/options.js';
import type { Metrics } from '../../run/metrics.js';
import type { Location, Source } from '../../storage/location.js';
import { registerAdapter } from '../../tree/adapters.js';
import { isVariable, tfjsAdapter } from './adapter.js';
import { arrangeTemplate } from './as-template.js';
import { isLayer, type Weighted } from './layers.js';
import { CONTEXT, loadPart, loadWhole } from './loading.js';
import { ModelState, type TrainTree } from './model-state.js';
import type { Tf, TfCallback, TfFitArguments, TfLayer, TfOptimizer, TfTensor } from './types.js';

const ignore = (): void => {};

/**
 * Offers each epoch of `fit` to the manager. TensorFlow.js takes a list of callbacks for plain
 * objects or for instances of its own class, by the first one alone, so this serves as either.
 */
function fitCallback(
  manager: CheckpointManager,
  model: TfLayer,
  tree: () => unknown,
): TfCallback & Record<'setModel' | 'setParams', () => void> {
  // Only once fit() has ended is it known which epoch was the last.
  let unsaved: [step: number, metrics: Metrics] | undefined;
  const offer = (step: number, metrics: Metrics, final: boolean): void => {
    const commit = manager.maybeSave(step, tree(), { metrics, final });
    unsaved = commit || final ? undefined : [step, metrics];
  };
  return {
    setModel: ignore,
    setParams: ignore,
    onTrainBegin: ignore,
    onEpochBegin: ignore,
    onBatchBegin: ignore,
    onBatchEnd: ignore,
    onEpochEnd(epoch, logs = {}) {
      offer(epoch + 1, metricsOf(logs), false);
      if (manager.shouldStop) model.stopTraining = true;
    },
    async onTrainEnd() {
      await manager.wait();
      // Another callback may have saved that step.
      if (unsaved && manager.latestStep !== unsaved[0]) offer(...unsaved, true);
      await manager.wait();
    },
  };
}

/** An instance gets logs that still hold scalar tensors. */
function metricsOf(logs: Readonly<Record<string, number | TfTensor>>): Metrics {
  const numberOf = (value: number | TfTensor): number =>
    typeof value === 'number' ? value : (value.dataSync() as Float32Array)[0];
  return mapValues(logs, numberOf);
}

/** These are the options of {@link TrainState.load} and {@link TrainState.restore}. */
export interface LoadOptions {
  /**
   * Restores the layers that fit, and not the optimizer. A function gets the others before anything
   * changes, and may throw to refuse; with `true`, they are listed in a warning.
   */
  readonly partial?: RestoreOptions['partial'];
}

/** These are the options of {@link TrainState.resumeFit}. */
export type FitResumeOptions = Pick<ResumeOptions, 'from' | 'fallback' | 'signal' | 'onProgress'>;

/**
 * A TrainState saves and resumes a TensorFlow.js model [with its
 * optimizer](docs/frameworks.md#what-is-saved), bit for bit.
 *
 * @example
 * import * as tf from '@tensorflow/tfjs';
 *
 * const model = tf.sequential({ layers: [tf.layers.dense({ inputShape: [3], units: 1 })] });
 * model.compile({ optimizer: 'adam', loss: 'meanSquaredError' });
 * const manager = await CheckpointManager.open('run');
 * const resumed = await new TrainState(tf, model).resumeFit(manager);
 * await model.fit(tf.ones([8, 3]), tf.ones([8, 1]), { epochs: 2, verbose: 0, ...resumed });
 * await manager.close();
 * manager.steps; // => [1, 2]
 */
export class TrainState {
  readonly #tf: Tf;
  readonly #model: Weighted;
  readonly #optimizer: TfOptimizer | null | undefined;

  /**
   * Makes the state, and registers the adapter of TensorFlow.js.
   *
   * @param model A `LayersModel`, a layer, or variables in arrays and objects.
   * @param optimizer By default, the one that the model is compiled with at the time. `null` saves
   *   and restores the weights alone.
   */
  constructor(tf: Tf, model: Weighted, optimizer?: TfOptimizer | null) {
    const adapter = tfjsAdapter(tf);
    if (optimizer != null && typeof optimizer.getClassName !== 'function') {
      throw invalidArgument('The optimizer of a TrainState', 'a tf.Optimizer or null', optimizer);
    }
    this.#tf = tf;
    this.#model = model;
    this.#optimizer = optimizer;
    this.#state(); // Refuses now what the first save would, hours later.
    registerAdapter(adapter);
  }

  /**
   * Gives the tree to pass to a manager or to `save`. Call it for each save, and save all of it,
   * also with more beside it, as in `{ ...train.tree(), epoch }`. It holds the variables
   * themselves, so it costs little. It also serves [as a
   * template](docs/frameworks.md#tree-as-a-template).
   */
  tree(): TrainTree {
    const tree = this.#state().tree();
    const arrange = (request: MatchRequest): Arrangement =>
      arrangeTemplate(this.#state(), request, () => this.tree());
    for (const key of ['model', 'optimizer'] as const) {
      const item = tree[key];
      if (item && !isVariable(item)) matchItself(key, item, arrange);
    }
    return tree;
  }

  /** Saves `tree()`, as the function {@link save} does. */
  save(location: Location, options?: SaveOptions): CommitFuture {
    return save(location, this.tree(), options);
  }

  /**
   * Restores the model and its optimizer. Nothing changes unless the whole checkpoint is sound and
   * fits.
   *
   * @throws `MISMATCH` The [layers](docs/frameworks.md#how-layers-are-matched) or the optimizer do
   *   not fit, or a TrainState did not save the checkpoint.
   */
  async restore(
    source: Source,
    options: Pick<RestoreOptions, 'signal' | 'onProgress'> & LoadOptions = {},
  ): Promise<void> {
    const { partial, ...rest } = options;
    checkOptions('TrainState.restore()', { partial }, { partial: restoreRules.partial });
    this.load(await restore(source, rest), { partial });
  }

  /**
   * Restores the latest step of a run, and resolves to its number, or to `undefined` if the run is
   * empty.
   */
  async resume(
    manager: CheckpointManager,
    options?: FitResumeOptions & Pick<ResumeOptions, 'item'>,
  ): Promise<number | undefined> {
    if (typeof Object(manager).resume !== 'function')
      throw invalidArgument('The manager to resume from', 'an open CheckpointManager', manager);
    if (Object(options).partial) {
      const advice = 'to start from another model, use restore(path, { partial })';
      throw new CheckpointError('INVALID_ARGUMENT', `A run is resumed whole; ${advice}`);
    }
    const { step, state } = await manager.resume(undefined, options);
    if (step !== undefined) this.load(state);
    return step;
  }

  /**
   * Resumes, and gives the arguments with which `fit` or `fitDataset` goes on at the right epoch
   * and offers each epoch to the manager. A step's number is the count of finished epochs, and its
   * metrics are that epoch's logs.
   *
   * @throws `INVALID_ARGUMENT` The model is not a `LayersModel`.
   */
  async resumeFit(
    manager: CheckpointManager,
    options: FitResumeOptions = {},
  ): Promise<TfFitArguments> {
    const model = this.#model;
    if (!isLayer(model) || !model.layers)
      throw invalidArgument('The model of resumeFit()', 'a LayersModel', model);
    const { signal, onProgress } = restoreRules;
    checkOptions('resumeFit()', options, {
      from: anything,
      fallback: anything,
      signal,
      onProgress,
    });
    return {
      initialEpoch: (await this.resume(manager, options)) ?? 0,
      callbacks: [fitCallback(manager, model, () => this.tree())],
    };
  }

  /**
   * Takes over the tensors of a `tree()` that was restored without a template, as in
   * `train.load(await manager.restore('best'))`. Other keys are ignored.
   *
   * @throws `MISMATCH` The tree does not fit.
   */
  load(tree: unknown, options: LoadOptions = {}): void {
    checkOptions('TrainState.load()', options, { partial: restoreRules.partial });
    if (typeof tree !== 'object' || tree === null || !('model' in tree)) {
      throw new CheckpointError(
        'MISMATCH',
        `${CONTEXT}: the tree has no key "model", so TrainState did not save it; what model.save() wrote is for tf.loadLayersModel(checkpointHandler(path))`,
      );
    }
    if (options.partial) loadPart(this.#state(), tree, options.partial);
    else loadWhole(this.#state(), tree, this.#optimizer !== null);
  }

  #state(): ModelState {
    return new ModelState(this.#tf, this.#model, this.#optimizer);
  }
}
