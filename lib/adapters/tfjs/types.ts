// What the adapter uses of TensorFlow.js, so that the package compiles without it.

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

export interface TfVariable extends TfTensor {
  readonly name: string;
  readonly trainable: boolean;
  assign(value: TfTensor): void;
}

export interface TfEngine {
  /** The back ends in use. tf.findBackend() would start one that is not. */
  readonly registry: Readonly<Record<string, unknown>>;
  readonly state: { readonly tensorInfo: WeakMap<object, { readonly backend: unknown }> };
  makeTensor(values: unknown, shape: number[], dtype: string, backend?: unknown): TfTensor;
  makeTensorFromDataId(dataId: object, shape: number[], dtype: string, backend?: unknown): TfTensor;
}

/** The module `@tensorflow/tfjs`, or `@tensorflow/tfjs-core`. */
export interface Tf {
  readonly Tensor: abstract new (...args: never) => TfTensor;
  engine(): TfEngine;
  tidy(run: () => unknown): unknown;
  keep(tensor: TfTensor): unknown;
  complex(real: unknown, imag: unknown): TfTensor;
  real(tensor: unknown): TfTensor;
  imag(tensor: unknown): TfTensor;
  reshape(tensor: unknown, shape: number[]): TfTensor;
  stack(tensors: unknown[], axis: number): TfTensor;
}

export interface TfLayer {
  readonly weights: readonly {
    readonly id: number;
    readonly originalName: string;
    read(): TfTensor;
  }[];
  /** Of a model. */
  readonly layers?: readonly TfLayer[];
  readonly optimizer?: TfOptimizer;
}

export interface TfOptimizer {
  readonly iterations: number;
  getClassName(): string;
}
