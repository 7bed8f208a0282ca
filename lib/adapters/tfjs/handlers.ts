// IO handlers, for model.save() and tf.loadLayersModel(). A checkpoint gets the same tree and
// metadata that restore() and inspect() give for a model.json, so one loader reads both.
import { viewAs } from '../../base/dtype.js';
import { CheckpointError } from '../../base/error.js';
import { aBoolean, checkOptions } from '../../base/options.js';
import { byteSize } from '../../base/shape.js';
import { describe } from '../../base/text.js';
import { openCheckpoint } from '../../checkpoint/handle.js';
import { save } from '../../checkpoint/save.js';
import { type SaveOptions, saveRules } from '../../checkpoint/save-options.js';
import { writeDirectory } from '../../convert/output.js';
import { optimizerNotesOf } from '../../parsers/tfjs.js';
import type { Source } from '../../storage/location.js';
import { type Location, resolveLocation } from '../../storage/location.js';
import { Tensor, tensor } from '../../tree/tensor.js';
import { isTfDType } from './adapter.js';
import type { TfArtifacts, TfDType, TfHandler, TfLoaded, TfSaveResult } from './types.js';

const WEIGHTS_FILE = 'weights.bin';

/**
 * Makes a handler that [saves a whole model](docs/frameworks.md#saving-a-whole-model) as a
 * checkpoint. It loads from such a checkpoint, from any `model.json`, or from what {@link convert}
 * has made of either.
 *
 * @throws `MISMATCH` When loading: the source holds no architecture of TensorFlow.js.
 * @throws `UNSUPPORTED` When saving: a weight is quantized or holds strings. When loading:
 *   TensorFlow.js lacks a weight's dtype.
 * @example
 * import * as tf from '@tensorflow/tfjs';
 *
 * const model = tf.sequential({ layers: [tf.layers.dense({ inputShape: [3], units: 1 })] });
 * await model.save(checkpointHandler('model'));
 * (await tf.loadLayersModel(checkpointHandler('model'))).countParams(); // => 4
 */
export function checkpointHandler(
  source: Source,
  options: Omit<SaveOptions, 'metadata' | 'snapshot' | 'cast'> = {},
): TfHandler {
  const { metadata: _metadata, snapshot: _snapshot, cast: _cast, ...rules } = saveRules;
  checkOptions('checkpointHandler()', options, rules);
  return {
    async save(artifacts) {
      const { weightSpecs: weights = [], weightData: _, ...notes } = artifacts;
      const metadata = { ...notes, ...optimizerNotesOf([{ weights }]) };
      // The weights are a copy that TensorFlow.js has made for this call.
      const all = { ...options, metadata, snapshot: 'borrow' } as const;
      await save(source as Location, tensorsOf(artifacts), all);
      return saveResult();
    },
    load: () => load(source, options.signal),
  };
}

/**
 * Makes a handler that writes a directory with `model.json` and its weights, as browsers load it.
 * The write is atomic and durable.
 *
 * @throws `ALREADY_EXISTS` When saving: the directory is taken, and `overwrite` is not set or
 *   cannot replace it.
 * @example
 * import * as tf from '@tensorflow/tfjs';
 *
 * const model = tf.sequential({ layers: [tf.layers.dense({ inputShape: [3], units: 1 })] });
 * await model.save(modelJsonHandler('public/model'));
 * (await inspect('public/model')).format; // => 'tfjs'
 */
export function modelJsonHandler(
  directory: Location,
  options: Pick<SaveOptions, 'overwrite'> = {},
): TfHandler {
  checkOptions('modelJsonHandler()', options, { overwrite: aBoolean });
  const path = resolveLocation(directory);
  return {
    async save(artifacts) {
      const { weightSpecs: weights = [], weightData: _, ...notes } = artifacts;
      if (path.endsWith('.json')) {
        const message = `modelJsonHandler() takes the directory to write model.json in, not ${describe(path)}`;
        throw new CheckpointError('INVALID_ARGUMENT', message);
      }
      checkNamesDiffer(artifacts);
      const json = { ...notes, weightsManifest: [{ paths: [WEIGHTS_FILE], weights }] };
      await writeDirectory(path, options.overwrite ?? false, {
        [WEIGHTS_FILE]: bytesOf(artifacts),
        'model.json': Buffer.from(JSON.stringify(json)),
      });
      return saveResult();
    },
    load: () => load(path, undefined),
  };
}

const saveResult = (): TfSaveResult => ({
  modelArtifactsInfo: { dateSaved: new Date(), modelTopologyType: 'JSON' },
});

function bytesOf({ weightData = [] }: TfArtifacts): Buffer {
  return Array.isArray(weightData)
    ? Buffer.concat(weightData.map((part) => new Uint8Array(part)))
    : Buffer.from(weightData);
}

/** TensorFlow.js saves a layer twice if a model shares it with one inside it, and cannot load that. */
function checkNamesDiffer({ weightSpecs = [] }: TfArtifacts): void {
  const names = new Set<string>();
  for (const { name } of weightSpecs) {
    if (names.has(name)) {
      const message = `Cannot save the model: its weight ${describe(name)} is there twice; save it with TrainState`;
      throw new CheckpointError('UNSUPPORTED', message);
    }
    names.add(name);
  }
}

function tensorsOf(artifacts: TfArtifacts): Record<string, Tensor> {
  checkNamesDiffer(artifacts);
  const bytes = bytesOf(artifacts);
  const tensors = new Map<string, Tensor>();
  let end = 0;
  for (const { name, shape, dtype, quantization } of artifacts.weightSpecs ?? []) {
    if (!isTfDType(dtype) || quantization) {
      throw new CheckpointError(
        'UNSUPPORTED',
        `Cannot save the model as a checkpoint: its weight ${describe(name)} is quantized, or holds strings`,
      );
    }
    const start = end;
    end += byteSize({ shape, dtype });
    const part = bytes.subarray(start, end);
    // After a weight of single bytes, the next ones may be out of line.
    const data = viewAs(dtype, part.byteOffset % 4 === 0 ? part : new Uint8Array(part));
    tensors.set(name, tensor(data as never, { shape, dtype }));
  }
  return Object.fromEntries(tensors);
}

/** The entries of a model's metadata that are objects or arrays. */
const JSON_NOTES = [
  'modelTopology',
  'trainingConfig',
  'optimizerWeights',
  'userDefinedMetadata',
  'signature',
  'modelInitializer',
  'initializerSignature',
];

/** Parses those entries where they have become text, as they do in safetensors. */
function notesOf(metadata: object, context: string): Record<string, unknown> {
  const notes: Record<string, unknown> = { ...metadata };
  if (typeof notes.modelTopology !== 'string') return notes;
  for (const key of JSON_NOTES) {
    try {
      if (typeof notes[key] === 'string') notes[key] = JSON.parse(notes[key]);
    } catch (cause) {
      throw new CheckpointError('CORRUPT', `${context}: its ${key} is text that is no JSON`, {
        cause,
      });
    }
  }
  if (notes.convertedBy === 'null') notes.convertedBy = null;
  return notes;
}

/** The dtype of TensorFlow.js that stands for a weight's, after a conversion has cast that. */
function widen({ dtype }: { readonly dtype: string }): TfDType | undefined {
  if (/^b?float/.test(dtype)) return 'float32';
  if (/^u?int/.test(dtype)) return 'int32';
  return dtype === 'complex128' ? 'complex64' : undefined;
}

async function load(source: Source, signal: AbortSignal | undefined): Promise<TfLoaded> {
  await using checkpoint = await openCheckpoint(source, { signal });
  const context = `Cannot load a model from ${checkpoint.path}`;
  const { optimizerWeights = [], ...notes } = notesOf(checkpoint.metadata, context);
  if (
    typeof notes.modelTopology !== 'object' ||
    !notes.modelTopology ||
    !Array.isArray(optimizerWeights)
  ) {
    throw new CheckpointError(
      'MISMATCH',
      `${context}: it holds no architecture of TensorFlow.js; build the model, and restore it with TrainState`,
    );
  }
  const tensors = await checkpoint.restore<Record<string, unknown>>({ signal, cast: widen });
  // An optimizer takes its weights by position, and an object puts names such as "0" first.
  const ofOptimizer = new Set<string>(optimizerWeights);
  const names = [...Object.keys(tensors).filter((name) => !ofOptimizer.has(name)), ...ofOptimizer];
  const loaded: TfLoaded = { ...notes, weightSpecs: [], weightData: [] };
  for (const name of names) {
    const weight = tensors[name];
    if (!(weight instanceof Tensor) || !isTfDType(weight.dtype)) {
      throw new CheckpointError(
        'UNSUPPORTED',
        `${context}: its weight ${describe(name)} is no tensor of float32, int32, bool or complex64`,
      );
    }
    const group = ofOptimizer.has(name) ? 'optimizer' : undefined;
    loaded.weightSpecs.push({ name, shape: [...weight.shape], dtype: weight.dtype, group });
    const { buffer, byteOffset, byteLength } = weight.data;
    const isWhole = byteLength === buffer.byteLength;
    const own = isWhole ? buffer : buffer.slice(byteOffset, byteOffset + byteLength);
    if (byteLength > 0) loaded.weightData.push(own as ArrayBuffer);
  }
  return loaded;
}
