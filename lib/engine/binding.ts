// The addon's objects. native/binding/ implements them.

import type { Shape } from '../base/shape.js';
import type {
  ArrayType,
  BoxInMemory,
  CacheUse,
  Damage,
  DecodedTreeFile,
  DiskUse,
  EngineCast,
  FoundFile,
  Held,
  Leftover,
  MemoryUse,
  Milestone,
  Moved,
  NamedRow,
  NativeArray,
  NativeOrbaxTree,
  NativeRowType,
  NativeShard,
  NativeTree,
  Opened,
  Pending,
  PlannedFile,
  Readers,
  ReplicaPolicy,
  RequestFields,
  RetentionRequest,
  RetentionResult,
  RunOptions,
  Saved,
  SavedType,
  SaveRequest,
  ServiceFailure,
  Settings,
  Slot,
  Status,
  StepFiles,
  StepOutline,
  TurnBuffers,
  WatchedLeaf,
} from './records.js';

/** A Binding is the engine, with an object for each of its subjects. */
export interface Binding {
  readonly operation: Operations;
  readonly tree: Trees;
  readonly save: Saves;
  readonly checkpoint: Checkpoints;
  readonly mapping: Mappings;
  readonly view: Views;
  readonly output: Outputs;
  readonly device: Devices;
  readonly run: Runs;
  readonly service: Services;

  /** Whether memory can be kept alive when its buffer is transferred away. */
  readonly canPinBuffers: boolean;
  /** Whether WebAssembly's memory, which cannot be transferred, can be kept alive when it grows. */
  readonly canPinWasmMemory: boolean;
  /** Limits and names that both sides go by. */
  readonly minMemoryBudget: number;
  readonly maxChunkBytes: number;
  readonly maxEncodedChunkBytes: number;
  /** The largest size of a chunk that is cast, in the larger of its two dtypes. */
  readonly maxCastChunkBytes: number;
  readonly maxTreeFileBytes: number;
  /** The largest size of each file that a listing of a run reads, such as the metrics. */
  readonly maxStepFileBytes: number;
  /** The files of a checkpoint: native/format/layout.h. */
  readonly fileNames: Readonly<
    Record<'seal' | 'tree' | 'manifest' | 'orbaxTree' | 'step' | 'metrics', string>
  >;

  /**
   * Comes first. `defaults` count only in the first thread of the process to attach. The first
   * element of `exitFlag` becomes 1 when this thread has run its last JavaScript, however it ends.
   */
  attach(
    onChange: (operation: Pending) => void,
    defaults: Settings,
    threadId: number,
    exitFlag?: Int32Array,
  ): void;
  /** Jobs that are running go on in the old memory, so wait for a `barrier` first. */
  configure(settings: Settings): void;
  status(device?: string): MemoryUse & {
    settings: Settings;
    /** Empty where threads cannot be pinned. */
    allowedCores: number[];
    pooled: number;
    /** The device's memory use by memory kind, if a device was named. */
    device: Record<string, MemoryUse>;
  };
  /** The spare memory of each device that has been asked for a snapshot. */
  spareMemory(): Record<string, { used: number; pooled: number }>;
  /** Ends when all that any thread has started so far has ended. Nothing if the engine is idle. */
  barrier(): Pending<void> | undefined;
  /**
   * Drops a plan, a checkpoint, a device's memory or a count of signals. Work that uses it goes on.
   * With `revoke`, the memory's buffer is detached.
   */
  release(handle: Held<string>, revoke?: boolean): void;
  countSignal(signal: number, forward: boolean): Held<'signal'>;
  signalCount(signal: number): number;
}

/** Operations are the jobs that this thread has started. */
interface Operations {
  /** A handle is gone once its status is `done`. */
  poll<T>(operation: Pending<T>): Status<T>;
  /**
   * Blocks for at most `ms`, and tells whether the operation has got that far. Throws if it would
   * be waiting for this thread itself.
   */
  block(operation: Pending, until: Milestone, ms: number): boolean;
  /** Has the listener hear of each task, and not only of the milestones. */
  reportProgress(operation: Pending): void;
  abort(operation: Pending, why?: ServiceFailure): void;
}

/** Trees are coded in the engine: native/format/tree_file.h. */
interface Trees {
  /** The JSON of a tree's structure. Its arrays have these names, in the order of their rows. */
  encode(tree: NativeTree<NativeRowType>, names: readonly string[]): Buffer;
  /** Parses a tree file. Each array gets a type of its own, whose number is that of its name. */
  decodeFile(bytes: Uint8Array): DecodedTreeFile & { readonly names: readonly string[] };
}

/** Saves follow a plan, which serves every tree of one structure. */
interface Saves {
  plan(plan: {
    readonly tree: NativeOrbaxTree;
    readonly types: readonly SavedType[];
    /** The box and the device of each shard, for each type whose arrays are on devices. */
    readonly placements: readonly (readonly Slot[] | undefined)[];
    readonly replicas: ReplicaPolicy;
    readonly onlyCompares?: true;
    readonly threads: number;
    /** The processes that save together, and this one. */
    readonly ranks: readonly number[];
    readonly rank: number;
  }): {
    handle: Held<'plan'>;
    bytesByDevice: [device: number, bytes: number][];
    /** The size of the tree's structure in the tree file. */
    structureBytes: number;
    /** The values that are stored as arrays. A save has their sources after those of the tensors. */
    scalarRows: Uint32Array;
    /** The leaves whose types ask to be reported. */
    names: NamedRow[];
  };
  /** Returns at once. Unless it borrows, none of the caller's code may run until it is released. */
  start(request: SaveRequest): Pending<Saved>;
  /** Gives a save the memory of each slot of its late arrays, in order. */
  supply(save: Pending, views: readonly ArrayBufferView[]): void;
}

/** Checkpoints are opened and read, whichever program wrote them. */
interface Checkpoints {
  /** Comes after this thread's saves to the path. Fails with `NOT_FOUND` if nothing is there. */
  open(path: string, bypassesCache: boolean, headBytes?: number): Pending<Opened>;
  read(request: {
    readonly checkpoint: Held<'checkpoint'>;

    /** Which arrays to read, and where each goes, none overlapping: `undefined` to only check it. */
    readonly arrays: Uint32Array;
    readonly targets: readonly (NativeArray | undefined)[];
    /** The cast of each target whose dtype is not the stored one. */
    readonly casts: readonly (EngineCast | undefined)[];
    readonly pastDamage: boolean;
    readonly freshTargets: boolean;
    /** With this, there is no operation if the cache has served the read at once. */
    readonly cache?: CacheUse;
    readonly held?: Held<'chunks'>;
  }): Pending<Damage[]> | undefined;
  /** Makes a record of the chunks that some tensors hold, so that reads into them skip those. */
  trackChunks(): Held<'chunks'>;
  /** Releasing the owner frees what the cache holds for it. */
  newCacheOwner(): Held<'cache'>;
  /** For each pair of numbers in `arrays`, which are of one type, gives the chunks that may differ. */
  compare(a: Held<'checkpoint'>, b: Held<'checkpoint'>, arrays: Uint32Array): Pending<number[][]>;
  /** `Files` in lib/format/files.ts says what the next four do. */
  findFiles(checkpoint: Held<'checkpoint'>, names: readonly string[]): Pending<FoundFile[]>;
  listFiles(checkpoint: Held<'checkpoint'>, directory: string): Pending<string[]>;
  /** Reads parts of files. `spans` has a row for each: a file's number, an offset and a length. */
  readFiles(checkpoint: Held<'checkpoint'>, spans: Float64Array): Pending<Buffer[]>;
  /**
   * The users who may read all of these open checkpoints, and the directory `run` unless it is ''.
   * With `only`, just those of their files count.
   */
  findReaders(
    checkpoints: readonly Held<'checkpoint'>[],
    run: string,
    only?: readonly string[],
  ): Pending<Readers>;
  /** `Files.addContents`. */
  addContents(checkpoint: Held<'checkpoint'>, name: string, bytes: Uint8Array): FoundFile;
  /** Expands as much of a zstd stream's start as there is and as fits, and gives that size. */
  expandZstd(input: Uint8Array, output: Uint8Array): number;
  /** Offers bytes, or a copy of them, as a file at `path` until the handle is released. */
  lendBytes(bytes: ArrayBufferView, inPlace: boolean): { handle: Held<'bytes'>; path: string };
  /**
   * Lists an OCDBT store. Each key ends with a NUL, and has a row in `values`: which of `files`, an
   * offset and a length.
   */
  listOcdbt(
    checkpoint: Held<'checkpoint'>,
  ): Pending<{ keys: string; values: Float64Array; files: FoundFile[] }>;
  /**
   * Makes it ready for `read`. Our own checkpoint takes a type for each of its documents. Another
   * program's also takes each array's type, and a row for each chunk: its array, its number in the
   * grid, its first byte, its file's number, its offset, its length and its CRC-32 or 0.
   */
  setArrays(
    checkpoint: Held<'checkpoint'>,
    types: readonly ArrayType[],
    typeOf?: Uint32Array,
    chunks?: Float64Array,
  ): void;
}

/** Mappings put arrays in memory without reading them: native/restore/mapped_arrays.h. */
interface Mappings {
  /** A buffer for each array that can be mapped. No two have a byte in common. */
  map(checkpoint: Held<'checkpoint'>, arrays: Uint32Array): Pending<(ArrayBuffer | undefined)[]>;
  /** Detaches the buffers that `map` has made, and leaves any others alone. */
  unmap(buffers: readonly (ArrayBufferLike | undefined)[]): void;
}

/** Views are worked on by the calling thread. */
interface Views {
  /** The numbers of the views that have a byte in common with another. Some may come twice. */
  findOverlaps(views: readonly ArrayBufferView[]): Uint32Array;
  /** The index of the first with enumerable keys beside its indices, or -1. Nothing without V8. */
  findProperties(objects: readonly object[]): number | undefined;
  /** Gives the view's whole pages back to the system. Their contents are lost. */
  discard(view: ArrayBufferView): void;
  /** Changes V8's count of the bytes outside its heap. */
  adjustExternalMemory(change: number): void;
  crc32c(view: ArrayBufferView): number;
  /** Gives the CRC32C of two runs of bytes in a row, from that of each. */
  combineCrc32c(first: number, second: number, secondSize: number): number;
  /** Casts on the calling thread. The views hold equally many elements, and may overlap. */
  cast(cast: EngineCast, from: ArrayBufferView, to: ArrayBufferView): void;
  /** Transposes on the calling thread. Axis i of the copy is axis `axes[i]` of the original. */
  transpose(
    shape: Shape,
    axes: readonly number[],
    itemSize: number,
    from: ArrayBufferView,
    to: ArrayBufferView,
  ): void;
  /** Copies the elements that two boxes of one tensor have in common, on the calling thread. */
  copyOverlap(from: BoxInMemory, to: BoxInMemory, itemSize: number): void;
  /** These four are those of native/codec/arithmetic.h, and run on the calling thread. */
  statistics(
    operand: Operand,
  ): [min: number, max: number, sum: number, finite: number, nans: number, infinities: number];
  distance(a: Operand, b: Operand, atol: number, rtol: number): [largest: number, count: number];
  weightedSum(terms: readonly Operand[], weights: readonly number[], sum: ArrayBufferView): void;
  matmul(left: Operand, right: Operand, product: Operand & { shape: Shape }, inner: number): void;
}

interface Operand {
  readonly dtype: string;
  readonly data: ArrayBufferView;
}

/** Outputs offer parts of files as device memory, and the caller releases each part. */
interface Outputs {
  /** Memory that takes a byte for each element, and packs it into `part`. The caller releases both. */
  packInto(part: Held<'memory'>, bits: number): Held<'memory'>;
  /** Prepares for safetensors files beside a path. Only `end` releases the result. */
  create(request: {
    readonly path: string;
    readonly overwrite: boolean;
    readonly isDirectory: boolean;
    /** Where the files wait if the storage takes them only from start to end. */
    readonly spoolDirectory: string;
    /** The names of all files that are going to be added. */
    readonly names: readonly string[];
    readonly readers?: Readers;
    /** The folder whose modes the files of the same names keep. */
    readonly original?: string;
  }): Held<'output'>;
  /** Closes the files before them, and gives the parts of one new file after the other. */
  addFiles(output: Held<'output'>, files: readonly PlannedFile[]): Pending<Held<'memory'>[]>;
  /** Publishes the files durably, or removes them. */
  end(output: Held<'output'>, commit: boolean): Pending<void>;
  /** The arrays as parts of their own files, or none unless all can be read there as they are. */
  findInSource(checkpoint: Held<'checkpoint'>, arrays: Uint32Array): Pending<Held<'memory'>[]>;
  /** Parts of a file with no name, which goes away with the last of them. */
  spill(directory: string, sizes: readonly number[]): Pending<Held<'memory'>[]>;
  /** Parts of the host's memory, in place of those of `spill`. */
  reserve(sizes: readonly number[]): Held<'memory'>[];
}

/** Devices hold and move memory. A device goes by its id. */
interface Devices {
  /** Options that are not given stay as they are. The defaults count if none ever was. */
  configure(
    device: string,
    options: {
      cores?: readonly number[];
      spillDirectory?: string;
      defaultThreads: number;
      defaultSpillDirectory: string;
    },
  ): void;
  allocate(
    device: string,
    size: number,
    kind: string,
  ): { handle: Held<'memory'>; asAsked: boolean };
  /** Operations keep `owner` alive until they have released the memory; the handle does not. */
  wrap(
    device: string,
    memory: ArrayBufferView | { pointer: bigint; size: number; stream: bigint; owner?: object },
  ): Held<'memory'>;
  /** Loads the driver once. `problem` is empty unless there is a driver that cannot be used. */
  openCuda(spillDirectory: string, isDefault: boolean): { count: number; problem: string };
  /** The memory as an ArrayBuffer. Call this at most once for a handle. */
  bufferOf(memory: Held<'memory'>): ArrayBuffer;
  transfer(
    moves: readonly {
      rank: number;
      itemSize: number;
      from: readonly NativeShard[];
      to: readonly NativeShard[];
    }[],
  ): Pending<void>;
  /** Takes a place in a device's order for a worker thread. The operation ends with the turn. */
  reserveTurn(
    device: string,
    memories: readonly Held<'memory'>[],
    threadId: number,
  ): { token: number; handle: Pending<void> };
  /** Moves this thread to `cores`, and blocks for at most `ms`. Once the turn has come, gives its memories. */
  awaitTurn(token: number, cores: readonly number[], ms: number): TurnBuffers | undefined;
  /** Detaches the buffers first. */
  endTurn(token: number, buffers?: TurnBuffers): void;
}

/** Runs are the directories that managers look after. */
interface Runs {
  /** Locks a run's directory. */
  open(path: string, options: RunOptions): Pending<Held<'run'>>;
  close(run: Held<'run'>): Pending<void>;
  /** Whether `open` would be refused. It creates nothing. */
  hasWriter(path: string): Pending<boolean>;
  /** The sound steps, and the watched leaves of the newest if they are known. */
  setSteps(
    run: Held<'run'>,
    steps: readonly { readonly path: string; readonly bank: number }[],
    watched: readonly WatchedLeaf[] | undefined,
  ): void;
  /** The text is '' if the file is absent or damaged. */
  readHistory(directory: string): Pending<string>;
  writeHistory(run: Held<'run'>, text: string): Pending<void>;
  /**
   * A stamp that changes with a local directory's entries, and its writer's list of changes as
   * `<writer>/<count>/<name>/...`. Either may be ''.
   */
  readChanges(directory: string): Pending<[stamp: string, changes: string]>;
  /** Gives the name of the file, or '' if the step is gone. */
  addMetrics(step: string, json: string): Pending<string>;
  list(directory: string): Pending<string[]>;
  stepExists(path: string): Pending<boolean>;
  readSteps(directory: string, paths: readonly string[]): Pending<StepFiles[]>;
  /** What lies in each step and is no part of it, relative to the step. */
  findForeignFiles(directory: string, steps: readonly StepOutline[]): Pending<string[][]>;
  /** The result lists the steps' foreign files, which are set aside. */
  removeSteps(run: Held<'run'>, steps: readonly StepOutline[]): Pending<Moved[]>;
  /** Moves whatever is at a path of the run out of the way. Gives its new path, or '' if it is absent. */
  setAside(run: Held<'run'>, path: string): Pending<string>;
  /** Copies a step to the mirror if there is one, looks for late metrics, and prunes. */
  retain(request: RetentionRequest): Pending<RetentionResult>;
  /** The use of each group of paths, and last that of all. `near` is any path on the same disk. */
  measureDiskUse(
    near: string,
    groups: readonly (readonly string[])[],
    except: readonly string[],
  ): Pending<DiskUse[]>;
  /** The leftovers of saves to paths directly in `directory`. */
  sweep(directory: string, dryRun: boolean): Pending<Leftover[]>;
}

/** Services are worker threads that serve the engine: native/system/service.h. */
interface Services {
  /** Announces a worker, from the parent's thread. Requests wait for the worker from now on. */
  expectWorker(service: string): number;
  /** Attaches a worker, as the first call on its thread. It is retired when that thread ends. */
  attachWorker(service: string, worker: number, onRequest: (request: number) => void): void;
  retireWorker(service: string, worker: number, why: ServiceFailure): void;
  hasWorker(service: string, worker: number): boolean;
  /** Gives nothing once the request has ended. `copyRequestBytes` then gives false. */
  takeRequest(service: string, worker: number, request: number): RequestFields | undefined;
  /** Copies from the request's input if it has one, or else to its output. */
  copyRequestBytes(service: string, request: number, offset: number, bytes: Uint8Array): boolean;
  /** Lends the request's bytes without a copy, where the runtime allows that. */
  lendRequestBytes(service: string, request: number): ArrayBuffer | undefined;
  /** Ends the request, and detaches the buffer that was lent. */
  answerRequest(
    service: string,
    request: number,
    answer: ServiceFailure | { texts: readonly string[]; numbers: readonly number[] },
    lent?: ArrayBuffer,
  ): void;
  /** Sends a request to a service, and gives the texts of its reply. */
  ask(
    service: string,
    verb: string,
    texts: readonly string[],
    numbers: readonly number[],
  ): Pending<string[]>;
  /** Configures a scheme for the whole process. Each request to the service `stores` has the settings. */
  configureStore(scheme: string, settings: string, leaseMs: number, maxConnections: number): void;
}
