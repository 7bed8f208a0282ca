import type { DType } from '../base/dtype.js';
import type { ErrorCode } from '../base/error.js';
import type { Box } from '../base/shape.js';
import type { Document } from '../formats/orbax/layout.js';
import type { ArrayType } from '../formats/zarr/plan.js';
import type { DeviceBinding } from './device-binding.js';
import type { ReadBinding } from './read-binding.js';
import type { RunBinding } from './run-binding.js';
import type { ServiceBinding } from './service-binding.js';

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
  /** From the start. Present once done. */
  readonly releasedMs?: number;
  readonly elapsedMs?: number;
  /** Present once done, unless it failed. */
  readonly result?: T;
}

export interface Settings {
  readonly threads: number;
  readonly cores: readonly number[];
  readonly memoryBudget: number;
  readonly reserveBytes: number;
  readonly idleTimeoutMs?: number;
}

/** Part of a tensor, in device memory (by its handle) or in a view. */
export interface NativeShard extends Box {
  readonly memory: number | ArrayBufferView;
}

/** A whole tensor in a view, or parts of it. */
export type NativeArray = ArrayBufferView | readonly NativeShard[];

export interface ReplicaPolicy {
  readonly parallel: boolean;
  readonly replicaId: number;
  readonly minBytesPerSlice: number;
  readonly maxReplicas: number;
}

/** An array's type in a checkpoint, and how it lies in memory. */
export interface SavedType extends ArrayType {
  /** It cannot change until the save has ended. With a placement, its memory comes by `supply`. */
  readonly held: boolean;
  readonly cast?: { readonly from: DType; readonly to: DType };
}

export interface Slot extends Box {
  /** Numbered from 0 within the plan. */
  readonly device: number;
  /** Its process, for a device of a cluster. */
  readonly rank?: number;
}

/** What makes a save one of a cluster: native/save/save_request.h. */
export interface ClusterRequest {
  readonly service: string;
  readonly number: number;
  readonly isPrimary: boolean;
  readonly facts: readonly Uint8Array[];
}

export interface Saved {
  readonly storedBytes: number;
  readonly writtenBytes: number;
  readonly pinningRefused: boolean;
  /** From the start until it could use the disk, and until its last chunk was written. */
  readonly begunMs: number;
  readonly writtenMs: number;
}

/** One tree of a save. */
export interface SaveItem {
  /** Its directory within a step, or '' for a checkpoint on its own. */
  readonly name: string;
  readonly plan: number;
  readonly sources: readonly NativeArray[];
  readonly documents: readonly Document[];
}

/** What makes a save a step of a run. */
export interface SaveStep {
  /** None in a cluster, but on the primary. */
  readonly run: number | undefined;
  readonly incremental: boolean;
  readonly documents: readonly Document[];
}

/** The addon. native/binding/ implements it. */
export interface Binding extends ReadBinding, RunBinding, DeviceBinding, ServiceBinding {
  /** Whether memory can be kept alive when its buffer is transferred away. */
  readonly canPinBuffers: boolean;

  /** Comes first. `defaults` count only in the first thread of the process to attach. */
  attach(onChange: (operation: number) => void, defaults: Settings): void;
  /** Blocks until the engine is idle. */
  configure(settings: Settings): void;
  settings(): Settings;
  memoryStats(): { used: number; peak: number; pooled: number; stagingRoom: number };
  /** Empty where threads cannot be pinned. */
  allowedCores(): number[];

  /** A handle is gone once its status is `done`. */
  poll<T>(operation: Handle<T>): Status<T>;
  /** Blocks for at most `ms`, and tells whether the operation has got that far. */
  block(operation: number, until: 'released' | 'done', ms: number): boolean;
  abort(operation: number): void;

  createPlan(plan: {
    /** Each ends with a NUL. */
    readonly names: Buffer;
    readonly types: readonly SavedType[];
    readonly typeOf: Uint32Array;
    /** For each name after the arrays' own, the array that it is another name of. */
    readonly aliasOf: Uint32Array;
    /** For each type whose arrays are on devices, the box and the device of each shard. */
    readonly placements: readonly (readonly Slot[] | undefined)[];
    readonly replicas: ReplicaPolicy;
    /** The processes that save together, and this one. */
    readonly ranks: readonly number[];
    readonly rank: number;
    readonly documents: readonly Document[];
  }): { handle: number; stagedBytes: number; bytesByDevice: [device: number, bytes: number][] };
  /** Saves that use the plan go on. */
  dropPlan(plan: number): void;
  /** Unless `borrow` is set, blocks until the sources are released. */
  save(request: {
    readonly path: string;
    readonly overwrite: boolean;
    readonly borrow: boolean;
    /** A zstd level, or 0 to choose by sampling. */
    readonly level: number;
    readonly checkReplicas: boolean;
    readonly pinnedTransfer: boolean;
    readonly items: readonly SaveItem[];
    readonly step?: SaveStep;
    readonly cluster?: ClusterRequest;
  }): Handle<Saved>;
  /** Gives a save the memory of each slot of its held arrays, in order; or says why there is none. */
  supply(save: number, views: readonly ArrayBufferView[]): void;
  supply(save: number, code: ErrorCode, message: string): void;
  /** Sends a request to a service, and gives the texts of its reply. */
  ask(
    service: string,
    verb: string,
    texts: readonly string[],
    numbers: readonly number[],
  ): Handle<string[]>;

  /** For the benchmark: see native/probe/probes.h. */
  timeMemcpy(sources: readonly ArrayBufferView[], to: ArrayBufferView, threads: number): number;
  timeDurableWrite(directory: string, size: number, files: number): number;
  timeColdRead(directory: string): number;
  timeCodec(
    elements: ArrayBufferView,
    width: number,
  ): { encodeMs: number; decodeMs: number; storedBytes: number };
  timeMerge(plan: number, directory: string): number;
  warmFreeMemory(size: number): void;
  dropFromPageCache(path: string): boolean;
}
