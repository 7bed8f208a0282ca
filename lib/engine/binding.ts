import type { Document } from '../format/orbax.js';
import type { ArrayType } from '../format/zarr.js';
import type { ErrorCode } from '../support/error.js';

/** A number that stands for a native object, here one whose result is a `T`. */
export type Handle<T> = number & { readonly result?: T };

/** What the addon throws, and what a failed operation reports. */
export interface Failure {
  readonly code: ErrorCode;
  readonly message: string;
  /** 0 unless a system call failed. */
  readonly errno: number;
}

export interface Status<T> {
  /** The engine will not touch the caller's memory again. */
  readonly released: boolean;
  readonly done: boolean;
  readonly bytesDone: number;
  readonly failure?: Failure;
  /** Present once done. */
  readonly elapsedMs?: number;
  /** Present once done, unless it failed. */
  readonly result?: T;
}

export interface Settings {
  readonly threads: number;
  readonly cores: readonly number[];
  readonly memoryBudget: number;
  readonly idleTimeoutMs?: number;
}

export interface Damage {
  readonly file: string;
  readonly failure: Failure;
  /** The array whose values are lost, if any. */
  readonly array?: number;
}

/** An open checkpoint. `names`, `documentOf`, `chunkCounts` and `storedSizes` have an entry per array. */
export interface Opened {
  readonly handle: number;
  readonly tree: Buffer;
  readonly stepText: Buffer;
  /** Each ends with a NUL. */
  readonly names: string;
  /** Each distinct zarr.json. */
  readonly documents: readonly string[];
  readonly documentOf: Uint32Array;
  readonly chunkCounts: Uint32Array;
  readonly storedSizes: Float64Array;
  readonly storedBytes: number;
  readonly damage: readonly Damage[];
}

/** The addon. native/binding/ implements it. */
export interface Binding {
  /** Whether memory can be kept alive when its buffer is transferred away. */
  readonly canPinBuffers: boolean;

  /** Comes first. `defaults` count only in the first thread of the process to attach. */
  attach(onChange: (operation: number) => void, defaults: Settings): void;
  /** Blocks until the engine is idle. */
  configure(settings: Settings): void;
  settings(): Settings;
  memoryStats(): { used: number; peak: number; pooled: number };
  /** Empty where threads cannot be pinned. */
  allowedCores(): number[];

  /** A handle is gone once its status is `done`. */
  poll<T>(operation: Handle<T>): Status<T>;
  abort(operation: number): void;

  createPlan(plan: {
    /** Each ends with a NUL. */
    readonly names: Buffer;
    readonly types: readonly ArrayType[];
    readonly typeOf: Uint32Array;
    readonly documents: readonly Document[];
  }): number;
  /** Saves that use the plan go on. */
  dropPlan(plan: number): void;
  /** Unless `borrow` is set, blocks until the views are released. The result is the stored size. */
  save(request: {
    readonly path: string;
    readonly overwrite: boolean;
    readonly borrow: boolean;
    /** A zstd level, or 0 to choose by sampling. */
    readonly level: number;
    readonly plan: number;
    readonly views: readonly ArrayBufferView[];
    readonly documents: readonly Document[];
  }): Handle<number>;

  open(path: string): Handle<Opened>;
  close(checkpoint: number): void;
  read(request: {
    readonly checkpoint: number;
    /** One for each of the checkpoint's documents. */
    readonly types: readonly ArrayType[];
    /** One for each of its arrays, none overlapping. An array with no view is only checked. */
    readonly views: readonly (ArrayBufferView | undefined)[];
    readonly pastDamage: boolean;
    readonly freshTargets: boolean;
  }): Handle<Damage[]>;

  /** For the benchmark: see native/probe/probes.h. */
  timeMemcpy(sources: readonly ArrayBufferView[], to: ArrayBufferView, threads: number): number;
  timeDurableWrite(directory: string, size: number, files: number): number;
  timeColdRead(directory: string): number;
  warmFreeMemory(size: number): void;
  dropFromPageCache(path: string): boolean;
}
