import { CheckpointError, invalidArgument, listProblems, type Problem } from '../../base/error.js';
import { Tensor } from '../../base/tensor.js';
import type { CheckpointManager } from '../../manager/manager.js';
import type { StepRestoreOptions } from '../../manager/options.js';
import { type RestoreOptions, restore } from '../../restore/restore.js';
import type { CommitFuture } from '../../save/commit-future.js';
import { save } from '../../save/save.js';
import type { SaveOptions } from '../../save/save-options.js';
import type { Location } from '../../storage/location.js';
import { registerAdapter } from '../../tree/adapters.js';
import { flatten } from '../../tree/flatten.js';
import { matchTemplate } from '../../tree/match.js';
import { formatPath } from '../../tree/node.js';
import { assignVariable, tfjsAdapter } from './adapter.js';
import { OptimizerState, type OptimizerTree } from './optimizer.js';
import type { Tf, TfOptimizer } from './types.js';
import { isLayer, variablesIn, type Weighted, type WeightTree, weightsOf } from './weights.js';

interface Saved {
  readonly model: unknown;
  readonly optimizer?: OptimizerTree<Tensor>;
}

const weightsAlone = 'or pass null as the optimizer to restore the weights alone';

/**
 * A TensorFlow.js model with its optimizer, saved and resumed as one. Registers the adapter.
 *
 * @example
 * const train = new TrainState(tf, model); // after model.compile()
 * train.save('runs/a');
 * await train.restore('runs/a'); // in another process, say
 */
export class TrainState {
  readonly #tf: Tf;
  readonly #model: Weighted;
  readonly #optimizer: TfOptimizer | null | undefined;

  /**
   * @param model A model, a layer, or variables in arrays and objects.
   * @param optimizer By default, the one that the model is compiled with at the time; null for none.
   */
  constructor(tf: Tf, model: Weighted, optimizer?: TfOptimizer | null) {
    const adapter = tfjsAdapter(tf);
    if (optimizer != null && typeof optimizer.getClassName !== 'function') {
      throw invalidArgument('The optimizer of a TrainState', 'a tf.Optimizer or null', optimizer);
    }
    this.#tf = tf;
    this.#model = model;
    this.#optimizer = optimizer;
    this.#parts(); // Refuses now what the first save would, hours later.
    registerAdapter(adapter);
  }

  /** What to pass to a manager or to `save`. It holds the variables themselves, so it costs little. */
  tree(): { model: unknown; optimizer?: unknown } {
    const { model, optimizer } = this.#parts();
    return optimizer ? { model, optimizer: optimizer.tree() } : { model };
  }

  save(location: Location, options?: SaveOptions): CommitFuture {
    return save(location, this.tree(), options);
  }

  /** Changes nothing unless the whole checkpoint is sound and fits. */
  async restore(
    location: Location,
    options?: Pick<RestoreOptions, 'signal' | 'onProgress'>,
  ): Promise<void> {
    this.load(await restore(location, options));
  }

  /** Restores the latest step of a run and resolves to its number, or to nothing if the run is empty. */
  async resume(
    manager: CheckpointManager,
    options?: Pick<StepRestoreOptions, 'item' | 'fallback' | 'signal' | 'onProgress'>,
  ): Promise<number | undefined> {
    const { step, state } = await manager.resume(undefined, options);
    if (step !== undefined) this.load(state);
    return step;
  }

  /** Takes over the tensors of a `tree()` that was restored without a template. Ignores other keys. */
  load(tree: unknown): void {
    if (typeof tree !== 'object' || tree === null || !('model' in tree)) {
      throw new CheckpointError(
        'MISMATCH',
        'Cannot restore the model: the tree has no key "model", so TrainState did not save it',
      );
    }
    const { model, optimizer } = this.#parts();
    const saved = tree as Saved;
    const problems = differences({ model: saved.model }, { model });
    if (this.#optimizer !== null) problems.push(...optimizerProblems(saved.optimizer, optimizer));
    if (problems.length > 0) {
      throw new CheckpointError(
        'MISMATCH',
        `Cannot restore the model: it does not fit, and was not touched.${listProblems(problems)}`,
        { problems },
      );
    }
    for (const [path, variable] of variablesIn(model)) {
      const values = path.reduce<unknown>((node, key) => Object(node)[key as string], saved.model);
      assignVariable(this.#tf, variable, values as Tensor);
    }
    optimizer?.load(this.#tf, saved.optimizer as OptimizerTree<Tensor>);
  }

  #parts(): { model: WeightTree; optimizer?: OptimizerState } {
    const model = weightsOf(this.#model);
    const compiled = isLayer(this.#model) ? this.#model.optimizer : undefined;
    const optimizer = this.#optimizer === undefined ? compiled : this.#optimizer;
    if (!optimizer) return { model };
    const weights = new Map(
      [...variablesIn(model, ['model'])].map(([path, variable]) => [formatPath(path), variable]),
    );
    return { model, optimizer: new OptimizerState(optimizer, weights) };
  }
}

function differences(saved: unknown, template: unknown): Problem[] {
  const { root, objects } = flatten(saved, 'Cannot restore the model');
  const stranger = objects.find((leaf) => !(leaf instanceof Tensor));
  if (stranger) {
    const expected = 'a Tensor, as restore() gives without a template';
    throw invalidArgument('Each tensor given to load()', expected, stranger);
  }
  return [...matchTemplate(root, template, 'like').problems];
}

function optimizerProblems(saved?: OptimizerTree<Tensor>, own?: OptimizerState): Problem[] {
  const problem = (message: string): Problem[] => [{ path: 'optimizer', message }];
  if (!saved && !own) return [];
  if (!own) return problem(`the model has none; compile it first, ${weightsAlone}`);
  if (saved?.name !== own.name || !Array.isArray(saved.slots)) {
    return problem(
      `the checkpoint has ${saved?.name ?? 'none'}, the model ${own.name}; use the same, ${weightsAlone}`,
    );
  }
  const template = own.template(saved);
  if (saved.slots.length > 0 && String(saved.trainable) !== String(template.trainable)) {
    return problem(`it trained other weights; freeze the same layers, ${weightsAlone}`);
  }
  return differences({ optimizer: saved }, { optimizer: template });
}
