// What the adapter uses of TensorFlow.js, so that the package compiles without it.

/**
 * A TfTensor is a `tf.Tensor`, as far as the adapter uses it.
 *
 * @opaque
 */
export interface TfTensor {
  readonly shape: readonly number[];
  readonly dtype: string;
  readonly size: number;
  readonly dataId: object;
  readonly isDisposed: boolean;
  dataSync(): unknown;
  variable(trainable?: boolean): TfVariable;
  dispose(): void;
}

/** A `tf.Variable`. */
export interface TfVariable extends TfTensor {
  readonly name: string;
  readonly trainable: boolean;
  assign(value: TfTensor): void;
}

interface TfEngine {
  /** The back ends in use. tf.findBackend() would start one that is not. */
  readonly registry: Readonly<Record<string, unknown>>;
  readonly state: { readonly tensorInfo: WeakMap<object, { readonly backend: unknown }> };
  makeTensor(values: unknown, shape: number[], dtype: string, backend?: unknown): TfTensor;
}

/**
 * Tf is the module `@tensorflow/tfjs`, or `@tensorflow/tfjs-core`.
 *
 * @opaque
 */
export interface Tf {
  readonly Tensor: abstract new (...args: never) => TfTensor;
  engine(): TfEngine;
  /**
   * The declared type in TensorFlow.js names its real class of tensors, which nothing here can
   * match.
   */
  // biome-ignore lint/suspicious/noExplicitAny: see above.
  tidy(run: () => any): unknown;
  keep(tensor: TfTensor): unknown;
  complex(real: unknown, imag: unknown): TfTensor;
  real(tensor: unknown): TfTensor;
  imag(tensor: unknown): TfTensor;
  reshape(tensor: unknown, shape: number[]): TfTensor;
  stack(tensors: unknown[], axis: number): TfTensor;
}

/** A `tf.layers.Layer`, or a `tf.LayersModel`. */
export interface TfLayer {
  readonly name: string;
  getClassName(): string | undefined;
  readonly weights: readonly {
    readonly id: number;
    readonly originalName: string;
    read(): TfTensor;
  }[];
  readonly trainableWeights?: TfLayer['weights'];
  readonly stateful?: boolean;
  /** The layers of a model. */
  readonly layers?: readonly TfLayer[];
  readonly optimizer?: TfOptimizer;
  stopTraining?: boolean;
}

/** A stateful RNN. It has no states until it is built. */
export interface TfRnn extends TfLayer {
  readonly states_: readonly TfTensor[];
  resetStates(states: TfTensor[]): void;
}

/**
 * A TfOptimizer is a `tf.Optimizer`.
 *
 * @opaque
 */
export interface TfOptimizer {
  readonly iterations: number;
  getClassName(): string;
}

export type TfDType = 'float32' | 'int32' | 'bool' | 'complex64';

interface TfWeightSpec<D = TfDType> {
  name: string;
  shape: number[];
  dtype: D;
  group?: 'model' | 'optimizer';
}

/** What a model gives to a handler, besides its topology and other notes. */
export interface TfArtifacts {
  readonly weightSpecs?: readonly (TfWeightSpec<string> & { quantization?: object })[];
  readonly weightData?: ArrayBuffer | ArrayBuffer[];
}

/** The weights as a handler gives them back. */
export interface TfLoaded {
  weightSpecs: TfWeightSpec[];
  weightData: ArrayBuffer[];
}

export interface TfSaveResult {
  modelArtifactsInfo: { dateSaved: Date; modelTopologyType: 'JSON' };
}

/**
 * A TfHandler is a `tf.io.IOHandler`, for `model.save` and `tf.loadLayersModel`.
 *
 * @opaque
 */
export interface TfHandler {
  save(artifacts: TfArtifacts): Promise<TfSaveResult>;
  load(): Promise<TfLoaded>;
}

type TfLogs = Record<string, number>;

/** A `tf.CustomCallbackArgs`. */
export interface TfCallback {
  onTrainBegin?(logs?: TfLogs): void | Promise<void>;
  onTrainEnd?(logs?: TfLogs): void | Promise<void>;
  onEpochBegin?(epoch: number, logs?: TfLogs): void | Promise<void>;
  onEpochEnd?(epoch: number, logs?: TfLogs): void | Promise<void>;
  onBatchBegin?(batch: number, logs?: TfLogs): void | Promise<void>;
  onBatchEnd?(batch: number, logs?: TfLogs): void | Promise<void>;
  onYield?(epoch: number, batch: number, logs: TfLogs): void | Promise<void>;
}

/** These arguments go into the options of `model.fit()` and `fitDataset()`. */
export interface TfFitArguments {
  /** The number of epochs that are finished. */
  initialEpoch: number;
  /** The callbacks that offer each epoch to the manager. */
  callbacks: TfCallback[];
}
