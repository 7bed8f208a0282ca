import type { Metrics } from '../../formats/metrics.js';
import type { CheckpointManager } from '../../manager/manager.js';
import type { TfCallback, TfLayer, TfTensor } from './types.js';

const ignore = (): void => {};

/**
 * Offers each epoch of `fit` to the manager. TensorFlow.js takes a list of callbacks for plain
 * objects or for instances of its own class, by the first one alone, so this serves as either.
 */
export function fitCallback(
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
  return Object.fromEntries(Object.entries(logs).map(([name, value]) => [name, numberOf(value)]));
}
