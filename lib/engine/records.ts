// The plain data that crosses the boundary to the addon. native/binding/convert.h is its other side.

import type { DType } from '../base/dtype.js';
import type { ErrorCode } from '../base/error.js';
import type { Box, Shape, TensorSpec } from '../base/shape.js';

/** A Pending is the handle of an operation whose result is a `T`. */
export type Pending<T = unknown> = number & { readonly result: T };

/** A Held is the handle of a native object of some kind, until it is released. */
export type Held<Kind extends string> = number & { readonly kind: Kind };

/** What the addon throws, and what a failed operation reports. */
export interface Failure {
  readonly code: ErrorCode;
  readonly message: string;
  /** 0 unless a system call failed. */
  readonly errno: number;
}

export type ServiceFailure = Omit<Failure, 'errno'>;

export interface Status<T> {
  /** The engine will not touch the caller's memory again. */
  readonly released: boolean;
  readonly done: boolean;
  /** The failure came from `abort`, and not from another process. */
  readonly aborted: boolean;
  readonly bytesDone: number;
  readonly failure?: Failure;
  /** The times from the start until the release and until the end. Present once done. */
  readonly releasedMs?: number;
  readonly elapsedMs?: number;
  /** Present once done, unless it failed. */
  readonly result?: T;
}

export type Milestone = 'released' | 'done';

/** The bytes that a device's tensors take of one kind of memory. */
export interface MemoryUse {
  /** The bytes in use now. */
  readonly used: number;
  /** The most bytes that have been in use. */
  readonly peak: number;
}

export interface Settings {
  readonly threads: number;
  readonly cores: readonly number[];
  readonly memoryBudget: number;
  readonly reserveBytes: number;
  readonly idleTimeoutMs?: number;
  readonly deviceSnapshotBudget?: number;
}

/** Part of a tensor, in device memory (by its handle) or in a view. */
export interface NativeShard extends Box {
  readonly memory: Held<'memory'> | ArrayBufferView;
  /** The rows that a read gathers into the view, whose shape the box then has. Only for a lone shard. */
  readonly rows?: Float64Array;
}

/** A CacheUse has a read keep chunks in the engine's cache. native/restore/read_job.h explains it. */
export interface CacheUse {
  readonly owner: Held<'cache'>;
  readonly readsAhead: boolean;
}

/** A whole tensor in a view, or parts of it. */
export type NativeArray = ArrayBufferView | readonly NativeShard[];

export interface ReplicaPolicy {
  readonly parallel: boolean;
  readonly replicaId: number;
  readonly minBytesPerSlice: number;
  readonly maxReplicas: number;
  /** How much of the replicas is compared: `auto` is all that the host can read, and a sample on a GPU. */
  readonly check: 'none' | 'auto' | 'all';
}

/** A metadata file of a checkpoint. */
export interface Document {
  readonly name: string;
  readonly parts: readonly Uint8Array[];
  /** The offset of 19 digits that the engine replaces by the time of the commit. */
  readonly timestampAt?: number;
}

/** How the chunks of an array are stored. native/codec/chunk_codec.h explains the fields. */
export interface Codec {
  readonly compression: 'none' | 'blosc' | 'zstd' | 'deflate' | 'varint';
  readonly check: 'none' | 'crc32c' | 'crc32' | 'zipDescriptor';
  readonly width: number;
  readonly isBigEndian: boolean;
  readonly headerBytes: number;
  readonly order: readonly number[];
  readonly strides?: readonly number[];
  readonly packing?: {
    readonly kind: 'bits' | 'float16' | 'scaledFloat32' | 'scaledInt32';
    readonly bits: number;
    readonly scale?: number;
    readonly offset?: number;
  };
}

/** How an array is cut and encoded, whichever program wrote it. */
export interface ArrayType extends TensorSpec {
  readonly chunkShape: Shape;
  readonly itemSize: number;
  readonly codec: Codec;
  /** The reason why a leaf cannot be read. Set if the array is only a stand-in for that leaf. */
  readonly unreadable?: string;
  /** The boxes that hold its chunks, if no one grid does. Chunk numbers count on from tile to tile. */
  readonly tiles?: readonly (ArrayType & { readonly start: Shape })[];
}

/** An array's type in a save, and how it lies in memory. */
export interface SavedType extends ArrayType {
  /** The text of the type's zarr.json. */
  readonly document: string;
  /**
   * How the bytes are read: from a snapshot (`copy`); in place, since they cannot change
   * (`inPlace`); or in place once `supply` has brought them (`late`).
   */
  readonly access: 'copy' | 'inPlace' | 'late';
  readonly cast?: EngineCast;
  /** How much of each chunk's start is compared between replicas. */
  readonly comparedBytes: number;
}

export interface Slot extends Box {
  /** Numbered from 0 within the plan. */
  readonly device: number;
  /** The rank of the device's process. Set only in a cluster. */
  readonly rank?: number;
}

/** The engine's form of a row's type: native/format/tree_file.h. */
export interface NativeRowType {
  readonly tag: 'array' | 'value' | 'ref' | 'instance' | 'keyed' | 'list';
  readonly kind?: string;
  /** The JSON of an instance's name, or of an array's sharding. */
  readonly detail?: string;
}

/** A tree's columns as they cross the boundary. */
export interface NativeTree<Type> {
  readonly types: readonly Type[];
  readonly typeOf: Uint32Array;
  readonly ends: Uint32Array;
  readonly indices: Uint32Array;
  /** A JSON array with each row's key. */
  readonly keys: string;
}

/** native/format/orbax_tree.h explains these two. */
export interface OrbaxRowType extends NativeRowType {
  readonly valueType?: string;
  readonly arrayType?: number;
  readonly sharding?: string;
  readonly isReported?: boolean;
}

export interface NativeOrbaxTree extends NativeTree<OrbaxRowType> {
  readonly keyTexts: readonly { readonly row: number; readonly json: string }[];
  readonly isRootALeaf: boolean;
  readonly isDescribed: boolean;
}

/** A leaf with its name in the store. A row that has several paths comes once for each. */
export interface NamedRow {
  readonly row: number;
  readonly name: string;
}

export interface DecodedRowType extends NativeRowType {
  readonly arrayType: number;
}

export interface DecodedTree extends NativeTree<DecodedRowType> {
  /** A JSON array. */
  readonly values: string;
}

export interface DecodedTreeFile {
  readonly tree: DecodedTree;
  readonly metadata: DecodedTree;
  /** The arrays that are PRNG keys, each with the JSON of its implementation's name. */
  readonly prngKeys: readonly { readonly array: number; readonly json: string }[];
  /** The JSON of the leaves that share memory. */
  readonly overlaps: string;
}

/** What makes a save one of a cluster: native/save/save_request.h. */
export interface ClusterRequest {
  readonly service: string;
  readonly number: number;
  readonly isPrimary: boolean;
  readonly facts: readonly Uint8Array[];
  readonly announcement: string;
}

export interface Saved {
  readonly storedBytes: number;
  readonly writtenBytes: number;
  readonly deviceSnapshotBytes: number;
  readonly pinningRefused: boolean;
  /** The text of the step's _STEP_NOTES. Set only for a step. */
  readonly stepNotes?: string;
  /** The primary's announcement. Set only on followers. */
  readonly announcement?: string;
  /** Why the base could not be used. */
  readonly baseFailure?: Failure;
  /** Damage in an earlier step, which the save has got round. */
  readonly inheritedDamage?: Failure;
  /**
   * The times from the start until the save could use the disk, and until its last chunk was
   * written.
   */
  readonly begunMs: number;
  readonly writtenMs: number;
}

/** A SaveItem is one tree of a save. */
interface SaveItem {
  /** The item's directory within a step, or '' for a checkpoint on its own. */
  readonly name: string;
  readonly plan: Held<'plan'>;
  readonly sources: readonly NativeArray[];
  readonly documents: readonly Document[];
}

/** What makes a save a step of a run. */
export interface SaveStep {
  /** The open run. In a cluster, only the primary has it. */
  readonly run: Held<'run'> | undefined;
  readonly incremental: boolean;
  /** The newest step that is to outlast this one's pruning, or ''. The two get no file in common. */
  readonly stayingStep?: string;
  /** The seed of the key under which the run's steps store their fingerprints. */
  readonly fingerprintSeed?: string;
  /** Members for the JSON of its _STEP_NOTES, each after a comma. */
  readonly moreNotes?: string;
  readonly documents: readonly Document[];
}

export interface SaveRequest {
  readonly path: string;
  readonly overwrite: boolean;
  readonly snapshot: 'copy' | 'borrow' | 'device';
  /** A zstd level, or 0 to choose by sampling. */
  readonly level: number;
  readonly pinnedTransfer: boolean;
  /** A checkpoint whose chunks need not be written again, or ''. */
  readonly base?: string;
  readonly readers?: Readers;
  readonly items: readonly SaveItem[];
  readonly step?: SaveStep;
  readonly cluster?: ClusterRequest;
}

export interface FoundFile {
  readonly name: string;
  readonly kind: 'absent' | 'directory' | 'file';
  /** What the engine knows it by. */
  readonly number: number;
  /** 0 unless it is a file. */
  readonly size: number;
}

/** native/codec/cast.h has the rules. Complex dtypes go only to each other. */
export interface EngineCast {
  readonly from: DType;
  readonly to: DType;
  readonly saturates?: boolean;
}

export interface Damage {
  readonly file: string;
  readonly failure: Failure;
  /** The array whose values are lost, if any. */
  readonly array?: number;
  /** Set if the file is sound, and a cast cannot hold its numbers. */
  readonly isOfCast?: true;
}

/** TurnBuffers are the memories of a turn on a device. An empty memory has no buffer. */
export type TurnBuffers = readonly (ArrayBuffer | undefined)[];

/** A FileHead is a file with its first bytes. */
export interface FileHead {
  readonly file: FoundFile;
  readonly bytes: Buffer;
}

/** What is at a path. `documentOf` and `storedSizes` have an entry for each array. */
export interface Opened {
  readonly handle: Held<'checkpoint'>;
  /** Unless it is tensorkeep's `own`, the rest is empty. A `file` is found in the directory above it. */
  readonly kind: 'own' | 'directory' | 'file';
  /** A step of a run has none. */
  readonly treeFile?: DecodedTreeFile;
  /** The head of a `file`. Set if `headBytes` has asked for it. */
  readonly head?: FileHead;
  readonly stepText: Buffer;
  /** The text of each distinct zarr.json. */
  readonly documents: readonly string[];
  readonly documentOf: Uint32Array;

  readonly storedSizes: Float64Array;
  readonly storedBytes: number;
  readonly damage: readonly Damage[];
}

/** A file to write: its first bytes, and the sizes of the parts that follow those. */
export interface PlannedFile {
  readonly name: string;
  readonly header: Buffer;
  readonly sizes: readonly number[];
}

/** Who besides the owner may read a file: native/storage/readers.h. */
export interface Readers {
  readonly group: boolean;
  readonly others: boolean;
  readonly groupId?: number;
}

/** A box of a tensor, and the memory that holds just that box. */
export type BoxInMemory = Box & { readonly memory: ArrayBufferView };

/** What can be learnt of a path without reading a tensor. native/format/step_reader.h explains it. */
export interface StepFiles {
  readonly kind: 'absent' | 'directory' | 'file' | 'brokenLink';
  readonly head?: Buffer;
  readonly size: number;
  readonly names: readonly string[];
  readonly directories: readonly { readonly name: string; readonly names: readonly string[] }[];
  readonly isSealed: boolean;
  readonly stepText: string;
  readonly metricsText: string;
  readonly notesText: string;
  readonly lateMetrics?: LateMetrics;
  readonly damage?: Failure;
  readonly loss?: Failure;
}

/** The metrics that were added to a step: each file's JSON by its name, or '' if it is damaged. */
export type LateMetrics = Readonly<Record<string, string>>;

/** native/run/divergence.h explains this. */
export interface WatchedLeaf {
  readonly name: string;
  readonly usual: number;
  readonly lastGoodStep: number | undefined;
  readonly isAbsent: boolean;
}

/** native/run/run.h explains these. */
export interface RunOptions {
  readonly isMirror: boolean;
  /** The run's mirror, or the mirror's run, or ''. Its readers limit a directory that is new. */
  readonly counterpart: string;
  readonly isFollower: boolean;
  readonly keepsLastFinite: boolean;
  readonly keepsAll: boolean;
}

/** native/commit/foreign_files.h explains this. */
export interface StepOutline {
  readonly path: string;
  readonly trees: readonly string[];
  readonly files: readonly string[];
}

/** A file or directory that was set aside. */
export interface Moved {
  readonly from: string;
  readonly to: string;
}

/** native/run/retention_job.h explains these two. */
export interface RetentionRequest {
  readonly run: Held<'run'>;
  readonly mirror: Held<'run'> | undefined;
  readonly step: string;
  /** The step's save, unless that has ended. */
  readonly after: Pending | undefined;
  readonly expired: readonly StepOutline[];
  readonly needed: readonly string[];
  readonly lateMetrics: readonly { readonly path: string; readonly count: number }[];
  readonly rankings: readonly {
    readonly best: readonly string[];
    readonly runnersUp: readonly string[];
  }[];
}

export interface RetentionResult {
  readonly mirrored: boolean;
  readonly skipped: boolean;
  readonly removed: readonly string[];
  readonly setAside: readonly Moved[];
  readonly missing: readonly string[];
  readonly damage: readonly Failure[];
  readonly lateMetrics: readonly { readonly path: string; readonly texts: LateMetrics }[];
  readonly pruneFailure?: Failure;
}

/** native/storage/disk_use.h explains this. */
export interface DiskUse {
  readonly bytes: number;
  readonly ownBytes: number;
}

/** What one save, or one removal, has lying about. */
export interface Leftover {
  readonly paths: readonly string[];
  /**
   * `dead`: removed, unless it is a dry run. `live`: its lock is held. `unknown`: there are no locks
   * here, or no permission. `displaced`: it has the only checkpoint of its path.
   */
  readonly state: 'dead' | 'live' | 'unknown' | 'displaced';
  /**
   * The size, without unfinished uploads. Set on a store, where the data files lie outside `paths`.
   */
  readonly bytes?: number;
}

export interface RequestFields {
  readonly verb: string;
  readonly texts: readonly string[];
  readonly numbers: readonly number[];
  /** The size of the bytes that come with it, and of the room for bytes that go back. */
  readonly inputSize: number;
  readonly outputSize: number;
  /** Whether the work that it serves has been aborted. The worker then hears of it again. */
  readonly isAborted: boolean;
}
